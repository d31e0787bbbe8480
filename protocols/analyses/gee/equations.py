"""The estimating equations of Liang and Zeger (1986), with geepack's moment estimates of the scale and correlation.

They are the score of no likelihood. So the fit starts at the estimate under independence, where a GLM's deviance has
guarded the way, and takes scoring steps from there. Its last parameter is the correlation α, whose step leads to the
mean product of a person's Pearson residuals, over their mean square.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.disclosure.concentration import not_one
from protocols.errors import FitError
from protocols.job.analysis import Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.models.clusters.estimation import ClusterEstimates, ClusterModel, ClusterSums
from protocols.models.clusters.rows import ClusterRows, Clusters, Grouping
from protocols.models.curvature import open_floats
from protocols.models.effects.request import EffectsRequest
from protocols.models.families import Family
from protocols.models.glm.final_round import FinalRound
from protocols.models.glm.request import Specification
from protocols.models.glm.scoring import GlmObjective
from protocols.models.objective import FitFailure, Point, Step
from protocols.sharing.encoding import reals
from protocols.sharing.moments import upper

MOMENTS = "moments of the residuals"


class _Parts(NamedTuple):
    slopes: Floats
    """Of each row's mean, over its standard deviation."""
    residuals: Floats
    shrinkage: Floats
    """The inverse of a person's correlation matrix is (I − shrinkage · 11′) / (1 − α)."""
    scores: Floats
    """Each person's."""


class _Equations(NamedTuple):
    """A site's side. It holds no rows."""

    family: Family
    unit: float
    exchangeable: bool

    def _parts(self, clusters: Clusters, at: Floats) -> tuple[ClusterRows, _Parts]:
        people = clusters.rows
        assert isinstance(people, ClusterRows)
        alpha, working = at[-1], self.family.working(at[:-1] @ people.columns + people.offset, people.response)
        roots, spans = np.sqrt(working.weight / self.unit), 1 + (people.sizes - 1) * alpha
        slopes, residuals = people.columns * roots, working.residual / self.unit / roots
        shrinkage = np.where((spans > 0) & (alpha < 1) & np.isfinite(working.deviance).all(), alpha / spans, math.nan)
        scores = people.sums(slopes * (residuals - people.to_rows(shrinkage * people.sums(residuals)))) / (1 - alpha)
        return people, _Parts(slopes, residuals, shrinkage, scores)

    def sums(self, clusters: Clusters, at: Floats) -> ClusterSums:
        (people, (slopes, residuals, shrinkage, scores)), copies = self._parts(clusters, at), clusters.copies
        totals, squares = people.sums(slopes), people.sums(residuals**2)
        information = slopes * people.noise @ slopes.T - totals * (shrinkage * copies) @ totals.T
        products = (people.sums(residuals) ** 2 - squares) * (people.sizes > 1) * self.exchangeable
        pairs = people.sizes * (people.sizes - 1) * self.exchangeable
        return ClusterSums(
            np.zeros(()),
            np.append(scores @ copies, 0),
            np.pad(information / (1 - at[-1]), (0, 1)),
            np.array([squares, people.sizes, products, pairs]) @ copies,
            people.spreads(list(slopes**2), [squares, abs(products)]),
        )

    def middle(self, clusters: Clusters, at: Floats) -> tuple[Floats, Floats]:
        """The products of people's scores, and the spreads of their squares."""
        people, (*_, scores) = self._parts(clusters, at)
        return scores * clusters.copies @ scores.T, people.spreads([], list(scores**2))


class EstimatingEquations(ClusterModel):
    other_causes = 'The correlation may be impossible for the people with most rows. Try correlation = "independence".'

    def __init__(self, plan: Plan, request: EffectsRequest, model: Specification, *, exchangeable: bool) -> None:
        super().__init__(plan, request, model, Grouping("person", by_person=True), robust=True)
        self._exchangeable, self._independent = exchangeable, GlmObjective(self.model, self.family)
        self._sandwich = FinalRound(
            self.model, model.response, self._independent, with_pearson=False, with_likelihood=False, clustered=True
        )

    def entries(self, point: Point) -> Bools:
        entries = super().entries(point)
        entries[:-1, -1] = False
        return entries

    def nothing(self, point: Point) -> ClusterSums:
        size = len(point.at)
        return ClusterSums(np.zeros(()), np.zeros(size), np.zeros((size, size)), np.zeros(4), np.zeros((2, size + 1)))

    # At a site

    @site_step
    def prepare(self, site: Site, basis: Sequence[Any], unit: float) -> Shares:
        """Variances are in this `unit`."""
        self.read(basis)
        self._equations = _Equations(self.family, unit, self._exchangeable)
        return {}

    def summing(self, point: Point) -> Callable[[Clusters], ClusterSums]:
        return functools.partial(self._equations.sums, at=point.at)

    @site_step
    def add_up_middle(self, site: Site, at: Floats) -> Shares:
        zeros = np.zeros((len(at) - 1,) * 2), np.zeros((2, len(at) - 1))
        products, spreads = self.clusters.total(functools.partial(self._equations.middle, at=at), zeros)
        declared = self._concentration.declare(spreads[0], np.inf, lambda: spreads[1], not_one(site.policy))
        return declared | {"products": reals(upper(products))}

    # At the parties

    def reach(self, point: Point) -> Floats:
        return self._reach

    def movement(self, step: Step) -> float:
        return float((abs(step.change) * np.sqrt(step.diagonal / self._n)).max())

    async def complete(self, party: Party, point: Point, pooled: Pooled) -> tuple[Floats, float, Floats]:
        squares, rows, products, pairs = await open_floats(party, MOMENTS, pooled["further"])
        self._scale, (_, score, information, _, _) = squares / rows, self.nothing(point)
        if self._exchangeable:
            score[-1] = self._n * (products / pairs / self._scale - point.at[-1])
        information[-1, -1] = self._n
        return score, self._n, information  # a deviance that never changes only gives the score's size

    async def run(self, party: Party) -> tuple[ClusterEstimates, float, float]:
        """With the scale and α."""
        admitted, basis = await self.admit(party, correlated=self._exchangeable)
        (independent,) = await self._independent.fit(party, [basis], admitted)
        if independent.last.exact:
            raise FitError("The model fits every outcome exactly, so it has no errors to estimate. Use glm.")
        self._n, self._reach = admitted.n, basis.reach_of_z
        unit = independent.deviance / admitted.n if self.family.estimates_dispersion else 1.0
        party.tell(self.prepare, basis=(basis.kept, basis.centre, basis.whitening), unit=unit)
        start = np.append(independent.best, 0.0)
        fit = await self.converge(party, basis, start, start)

        # The sandwich under independence has a guard on the residuals in each level, which no column need show.
        await self._sandwich.middle(party, fit.best[:-1])
        pooled = await party.sum(self.add_up_middle, at=fit.best)
        if await self._concentration.find_in(party, pooled, np.full(len(basis.kept), not_one(party.policy))):
            raise self.explain(FitFailure.CONCENTRATED, basis, None)
        curvature = fit.last.curvature(party)
        middle = await curvature.take_middle(pooled["products"])
        estimates = await self.estimates(party, admitted, basis, fit, curvature, middle)
        return estimates, float(self._scale * unit), float(fit.best[-1])
