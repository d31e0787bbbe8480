"""A mixed model from its guards to its estimates.

The parameters are β, the entries of a lower triangle Λ with D = ΛΛ′, and in a linear model log σ. Any Λ is allowed, so
a variance of zero is an ordinary maximum. The expected information on Λ vanishes there, and all the curvature is 2G,
where G is the slope of the log likelihood in D. The parties open G, and add 2|G| to the information. That is exact at
such a boundary, vanishes at a maximum inside it, and keeps every step uphill.

Everything is scaled to be near one: a linear model's response by its spread, and each random slope's column by its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.analyses.mixed.formula import MixedFormula
from protocols.analyses.mixed.likelihood import OBSERVED, SCORING, SURVEY, MixedLikelihood
from protocols.analyses.mixed.restricted import Penalty
from protocols.arrays import Floats, Integers
from protocols.errors import DataError, FitError, InvalidRequest
from protocols.formula.terms import INTERCEPT
from protocols.job.analysis import Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.models.basis import Basis
from protocols.models.clusters.estimation import ClusterEstimates, ClusterModel, ClusterSums
from protocols.models.clusters.rows import Clusters
from protocols.models.curvature import Curvature, open_floats
from protocols.models.effects.request import EffectsRequest
from protocols.models.glm.request import Specification
from protocols.models.glm.starts import starting_points
from protocols.models.model import Admitted
from protocols.models.objective import FitFailure, Point, Step
from protocols.models.optimiser import Evaluation, evaluate
from protocols.sharing.encoding import flags
from protocols.sharing.moments import symmetric

RANDOM_EFFECTS = 6
SLOPES = "score of the variances"
_ZERO = 1e-4  # as in lme4's isSingular()
_ROUNDING = 1e-10


class Variances(NamedTuple):
    terms: Sequence[str]
    blocks: Integers
    """Which random term of the formula each belongs to."""
    covariance: Floats
    residual_sd: float
    singular: bool
    log_likelihood: float
    blur: float | None = None


class MixedModel(ClusterModel):
    other_causes = "The data may not support so many random effects, or the outcome may hardly vary within clusters."

    def __init__(
        self, plan: Plan, request: EffectsRequest, model: Specification, formula: MixedFormula, *, reml: bool
    ) -> None:
        # As with a sandwich, the variances sum the outcomes over the overlaps of the terms.
        super().__init__(plan, request, model, formula.grouping, robust=True)
        self._random, self._reml, self._linear, self._unit = formula.random, reml, self.family.linear, 1.0
        self._penalty = Penalty()
        if not model.formula.intercept:
            raise InvalidRequest("A mixed model needs its fixed intercept. Take the 0 or -1 out of the formula.")
        fixed = {frozenset(each.label for each in term.factors) for term in model.formula.terms}
        for term in (term for each in formula.random for term in each.terms):
            if frozenset(each.label for each in term.factors) not in fixed:
                raise InvalidRequest(f"A random slope varies about a fixed one. Add {term.label} to the fixed terms.")

    def _lay_out(self) -> None:
        """Finds the random effects among the model's columns, once its levels are known."""
        names = [column.name for column in self.model.columns]
        columns = [
            [INTERCEPT] * each.intercept + [c.name for c in each.columns(self.model.present)] for each in self._random
        ]
        self._terms = [name for own in columns for name in own]
        if len(set(self._terms) & set(names)) < len(self._terms) or len(self._terms) > RANDOM_EFFECTS:
            raise InvalidRequest(
                f"There can be {RANDOM_EFFECTS} random effects, each named once and each a column of the fixed part. "
                f"These are: {', '.join(self._terms)[:200]}. Drop some, or give a category its intercept."
            )
        self._places = [names.index(name) for name in self._terms]
        self._blocks = np.repeat(np.arange(len(columns)), list(map(len, columns)))
        self._likelihood = MixedLikelihood(self.family, np.equal.outer(self._blocks, self._blocks), reml=self._reml)
        self._further_size = self._likelihood.further_size

    def nothing(self, point: Point) -> ClusterSums:
        return self._likelihood.nothing(point)

    # At a site

    @site_step
    def prepare(self, site: Site, basis: Sequence[Any], reach: Floats, mixing: Floats) -> Shares:
        """`mixing` makes the columns of Z from the model's own."""
        self._lay_out()
        self._reach, self._reading = reach, (basis, [self.model.columns[at] for at in self._places], mixing)
        self.read(*self._reading)
        likelihood, size = self._likelihood, len(self._likelihood.entries[0]) + 1
        constant, information = self.clusters.total(
            lambda each: (likelihood.constant(each), likelihood.design_information(each, len(reach))),
            (0.0, np.zeros((size, size))),
        )
        # Whether this site's design alone tells all the variances apart, and from that of the rows.
        self.constant, roots = float(constant), np.sqrt(np.diag(information))
        identifies = (roots > 0).all() and np.linalg.eigvalsh(information / np.outer(roots, roots))[0] > 1e-9
        return {"findings": flags([math.isnan(self.constant), bool(identifies)])}

    @site_step
    def rescale(self, site: Site, unit: float) -> Shares:
        self._likelihood.unit = unit
        del self.clusters
        self.read(*self._reading, unit)
        return {}

    def summing(self, point: Point) -> Callable[[Clusters], ClusterSums]:
        return functools.partial(self._likelihood.sums, point=point, reach=self.reach(point))

    # At the parties

    def reach(self, point: Point) -> Floats:
        return np.append(self._reach, np.ones(self._further_size))

    def movement(self, step: Step) -> float:
        sizes = abs(step.change) * np.append(self._reach, np.ones(self._further_size))
        return min(math.fsum(sizes), 2 * sizes.max())

    async def complete(self, party: Party, point: Point, pooled: Pooled) -> tuple[Floats, float, Floats]:
        (_, score, information, _, _), deviance = self.nothing(point), 0.0
        if point.number != SCORING:
            return score, deviance, information
        (coefficients, factor, _), pairs = self._likelihood.split(point.at), math.comb(len(self._terms) + 1, 2)
        size, slope = len(coefficients), symmetric(await open_floats(party, SLOPES, pooled["further"][:pairs]))
        if self._reml:
            matrices = pooled["further"][pairs:].reshape(1 + pairs, size, size)
            deviance, falls = await self._penalty.find(party, matrices, self._reach)
            slope += symmetric(falls) / 2
            score[size:] = np.tensordot(self._likelihood.directions(factor), symmetric(falls) / 2)
            score[-1] += size
        values, vectors = np.linalg.eigh(slope * self._likelihood.free)
        (rows, columns), own = self._likelihood.entries, slice(size, len(score) - self._linear)
        information[own, own] = (
            2 * (vectors * abs(values) @ vectors.T)[np.ix_(rows, rows)] * np.equal.outer(columns, columns)
        )
        return score, deviance, information

    async def run(self, party: Party) -> tuple[ClusterEstimates, Variances]:
        admitted, basis = await self.admit(party)
        self._lay_out()
        self._reach, self._mixed = basis.reach_of_z, self._mixing(admitted, basis)
        told = (basis.kept, basis.centre, basis.whitening)
        pooled = await party.sum(self.prepare, basis=told, reach=self._reach, mixing=self._mixed)
        fractional, identified = await pooled.any("findings")
        if fractional:
            raise DataError(f"A {self.family.name} mixed model needs whole counts. For shares, write cbind(yes, no).")
        if not identified:
            raise FitError(
                "The data cannot tell the variances apart. Clusters have too few rows for so many random effects, or a "
                "slope's variable does not vary within them. Drop a random effect."
            )
        return await self.fit(party, admitted, basis)

    async def fit(self, party: Party, admitted: Admitted, basis: Basis) -> tuple[ClusterEstimates, Variances]:
        fit = await self.converge(party, basis, *await self._starts(party, admitted, basis))
        curvature = fit.last.curvature(party) if self._linear else await self._observed(party, basis, fit.best)
        estimates = await self.estimates(party, admitted, basis, fit, curvature, unit=self._unit)
        return estimates, await self._variances(party, basis, fit.best, fit.deviance)

    def _mixing(self, admitted: Admitted, basis: Basis) -> Floats:
        """A slope's column may be centred only if its effect is correlated with an intercept's."""
        if aliased := [name for name, at in zip(self._terms, self._places, strict=True) if at not in basis.kept]:
            raise FitError(f"{aliased[0]} is aliased with the columns before it. Drop its random slope.")
        centres, gram = admitted.moments.centre[self._places], admitted.moments.gram
        squares, mixing = np.diag(gram)[self._places] / gram[0, 0], np.eye(len(self._terms))
        for at, block in enumerate(self._blocks):
            if self._random[block].intercept:
                mixing[at, self._places.index(0)] -= centres[at]
            else:
                squares[at] += centres[at] * centres[at]
        return np.asarray(mixing / np.sqrt(squares)[:, None])

    async def _evaluate(self, party: Party, basis: Basis, number: int, at: Floats) -> Evaluation:
        (found,) = await evaluate(party, self, [Point(number, at, informed=True)])
        if isinstance(found, FitFailure):
            raise self.explain(found, basis, None)
        return found

    async def _starts(self, party: Party, admitted: Admitted, basis: Basis) -> Floats:
        """A guess, and a point to fall back on."""
        starts = starting_points(self.family, [basis])
        starts = await party.agree(starts, 1e-6 * (1 + (abs(starts) * self._reach).max()) / self._reach)
        (rows, columns), spread = self._likelihood.entries, 0.7 if self.grouping.by_person else 0.2
        further = (rows == columns) * np.where(np.array(self._places)[rows] == 0, spread, spread / 2)
        if self._linear:
            survey = await self._evaluate(party, basis, SURVEY, np.pad(starts[0], (0, self._further_size)))
            self.take_unit(party, survey.deviance / admitted.n, starts[0])
            starts, further = starts / self._unit, np.append(further, -spread * spread)
        return np.hstack([starts, [further, further]])

    def take_unit(self, party: Party, variance: float, coefficients: Floats) -> None:
        """From a linear model's residuals."""
        self._unit = math.sqrt(max(variance, 0))
        if not self._unit > _ROUNDING * (abs(coefficients) * self._reach).max():
            raise FitError("The fixed terms fit every outcome exactly, so there is no variance to divide. Use glm.")
        party.tell(self.rescale, unit=self._unit)

    async def _observed(self, party: Party, basis: Basis, at: Floats) -> Curvature:
        """As in lme4, the errors of a logistic or Poisson model allow for the uncertainty in its variances."""
        found = await self._evaluate(party, basis, OBSERVED, at)
        assert found.secret
        step = await open_floats(party, "Newton's step", await found.secret.solve(found.deviance, False, self.anchor))
        if found.secret.read_step(step) is None:
            raise self.explain(FitFailure.SINGULAR, basis, at)
        return found.secret

    async def _variances(self, party: Party, basis: Basis, at: Floats, deviance: float) -> Variances:
        coefficients, factor, variance = self._likelihood.split(at)
        small = abs(factor) < _ZERO * math.sqrt(variance)
        singular = bool(small.diagonal().any())
        factor = self._mixed.T @ np.where(
            small & (small.all(axis=1, keepdims=True) | np.eye(len(small), dtype=bool)), 0, factor
        )
        if self._reml:  # its likelihood depends on the scale of the columns
            scale = np.linalg.slogdet(basis.to_model * self._unit)[1]
            deviance -= 2 * scale + len(coefficients) * math.log(2 * math.pi)
        covariance = factor @ factor.T * self._unit**2
        own = np.append(covariance, [math.sqrt(variance) * self._unit, -deviance / 2])
        sizes = np.append(np.outer(*[np.sqrt(covariance.diagonal())] * 2), [own[-2], 1 + abs(deviance)])
        agreed = await party.agree(own, 1e-7 * sizes)
        return Variances(self._terms, self._blocks, agreed[:-2].reshape(factor.shape), agreed[-2], singular, agreed[-1])
