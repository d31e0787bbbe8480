"""A generalised linear model as an `Objective`, for Fisher scoring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.consortium.policy import Policy
from protocols.errors import FitError, Refused, SmpcError
from protocols.job.analysis import Shares, site_step
from protocols.job.party import Party
from protocols.job.site import Site
from protocols.models.basis import Basis, likely_cause
from protocols.models.design import overlapping
from protocols.models.families import Binomial, Family, NegativeBinomial
from protocols.models.glm.predictor import Predictor
from protocols.models.glm.starts import chebyshev_step, starting_points, weight_derivatives
from protocols.models.glm.strata import OwnIntercept
from protocols.models.glm.tally import Trial, tally, tally_floors, tally_from_moments
from protocols.models.model import Admitted, Model
from protocols.models.objective import FitFailure, Objective, Point, Step, Tally
from protocols.models.optimiser import Fit, maximise

_FIRST_LOG_THETA = 0.5
# From so many entries and products of two values, the information costs more than the further rounds that spare it.
_DEAR_ENTRIES, _DEAR_PRODUCTS = 2000, 2e8


class GlmObjective(Objective):
    """A model, its null model and any other smaller ones. A point that is one longer than its basis ends in log θ."""

    quick_within, best_shrinkage = 1.0, 0.01

    def __init__(self, model: Model, family: Family) -> None:
        super().__init__(model.plan)
        self._model, self._family = model, family
        self.observed, self.quadratic = family.canonical, family.linear
        if not family.canonical:
            self.tolerance = 5e-9  # without Newton's method, the next step is not much shorter than the last
        # These let an analyst aim the working weights at someone in a reference level, which has no column to guard.
        aimable = model.weights or model.formula.offsets or not family.canonical
        self._levels = model.levels if aimable else []
        self.theta_search: Fit | None = None
        """At the parties: for a negative binomial model, the fit that found θ."""
        self.theta = math.nan

    def _set_up(self, bases: Sequence[Any]) -> None:
        self._entries = [
            np.triu(
                overlapping([self._model.columns[at] for at in kept]) | self._model.stratified | (mixed is not None)
            )
            for kept, _, mixed in bases
        ]

    def _has_theta(self, number: int, parameters: Floats) -> bool:
        return len(parameters) > len(self._entries[number])

    def entries(self, point: Point) -> Bools:
        """The information between θ and the coefficients is zero in expectation, and is taken to be."""
        entries = self._entries[point.number]
        if self._has_theta(point.number, point.at):
            entries = np.pad(entries, (0, 1))
            entries[-1, -1] = True
        return entries

    def floors(self, policy: Policy, point: Point) -> Floats:
        size = len(self._entries[point.number])
        return tally_floors(policy, size, len(point.at) > size, self._levels, self._model.could_be_tied)

    # At a site

    @site_step
    def prepare(self, site: Site, bases: Sequence[Any]) -> Shares:
        self._set_up(bases)
        self._predictors = [Predictor(self._model, *basis) for basis in bases]
        self._intercepts = [OwnIntercept(self._model.members, predictor) for predictor in self._predictors]
        return {}

    @site_step
    def hold_theta(self, site: Site, theta: float) -> Shares:
        self.theta = theta
        return {}

    def trial(self, number: int, at: Floats, informed: bool = False) -> Trial:
        predictor, with_theta, family = self._predictors[number], self._has_theta(number, at), self._family
        if isinstance(family, NegativeBinomial):
            family = family.at(float(np.exp(at[-1])) if with_theta else self.theta)
        intercept = self._intercepts[number].find(family, at[: predictor.size])
        return Trial(predictor, family, at[: predictor.size], intercept, self._levels, with_theta, informed)

    def tally(self, points: Sequence[Point]) -> list[Tally]:
        trials = [self.trial(*point) for point in points]
        # A test is the difference of two deviances, and needs their last digits.
        known = [] if self._predictors[2:] else [tally_from_moments(self._model, each) for each in trials]
        if known and all(known):
            return list(filter(None, known))
        return tally(self._model.members, trials, self._model.leeway)

    # At the parties

    def reach(self, point: Point) -> Floats:
        return self._bases[point.number].reach_of_z

    def withholds(self, point: Point) -> bool:
        """A lone slope too, in a linear model, or the parties could work out its residuals before their guard."""
        return super().withholds(point) or (self.secret and self.quadratic and point.number != 1 and point.at.size > 0)

    def first_step(self, point: Point, newton: Floats, information: Floats) -> Floats:
        return chebyshev_step(self._bases[point.number], self._derivatives[point.number], point.at, newton, information)

    def movement(self, step: Step) -> float:
        basis = self._bases[step.number]
        reach = np.sqrt(step.diagonal / basis.total_weight)
        if not self._family.link.has_units:
            reach[: len(basis.kept)] = basis.reach_of_z
        sizes = abs(step.change) * reach
        for run in basis.wide:  # nobody is in more than one level of a term
            sizes[run] *= np.arange(run.stop - run.start) == sizes[run].argmax()
        return math.fsum(sizes)

    def levels_off(self, step: Step, first: Step) -> bool:
        total_weight = self._bases[step.number].total_weight
        dispersion = first.deviance / total_weight if self._family.estimates_dispersion else 1.0
        fall_in_people = step.fall * self._n / total_weight
        if self._theta_grows(step) and fall_in_people < 1e-4:
            return True
        return self.movement(step) > 0.5 and fall_in_people < 1e-6 * dispersion

    def _theta_grows(self, step: Step) -> bool:
        return self._has_theta(step.number, step.change) and step.change[-1] > 0.5

    async def fit(self, party: Party, bases: Sequence[Basis], admitted: Admitted) -> list[Fit]:
        """`bases` are those of the model, of its null model, and of any others. Only the first fit must converge."""
        self._bases, self._n, self.secret = bases, admitted.n, admitted.moments.secret
        starts = await self._starting_points(party, bases)
        self._set_up(told := [(basis.kept, basis.centre, basis.whitening) for basis in bases])
        party.tell(self.prepare, bases=told)
        dense = math.comb(len(bases[0].kept) - sum(run.stop - run.start for run in bases[0].wide) + 1, 2)
        dear = dense >= _DEAR_ENTRIES and dense * admitted.n >= _DEAR_PRODUCTS
        self.quick_rounds = dear and self.observed and not (self.quadratic or self.secret)
        if isinstance(self._family, NegativeBinomial):
            # As in R, the smaller models keep the θ of the full one.
            start, flat = (np.append(point, _FIRST_LOG_THETA) for point in starts[0])
            search = self.theta_search = Fit(self, 0, start, flat)
            await self._converge(party, [search])
            (self.theta,) = await party.agree(np.exp(search.best[-1:]), 1e-12 * np.exp(search.best[-1]))
            party.tell(self.hold_theta, theta=self.theta)
            starts[0] = np.array([search.best[:-1]] * 2)
        # A linear model's information is among the moments.
        known = [basis.gram if self.quadratic else None for basis in bases]
        fits = [Fit(self, number, start, flat, known[number]) for number, (start, flat) in enumerate(starts)]
        await self._converge(party, fits)
        return fits

    async def _starting_points(self, party: Party, bases: Sequence[Basis]) -> list[Floats]:
        """For each basis: a guess at the estimate, and the point with no effects."""
        if self._model.stratified and not self._family.linear:
            # The pooled mean is not known, and each site will find its own level.
            self._derivatives: Floats = np.zeros((len(bases), 0))
            return [np.zeros((2, len(basis.kept))) for basis in bases]
        points = starting_points(self._family, bases)
        reach = np.concatenate([basis.reach_of_z for basis in bases])
        ends = np.cumsum([len(basis.kept) for basis in bases])[:-1]
        guesses = zip(bases, np.split(points[0], ends), strict=True)
        derivatives = np.array([weight_derivatives(self._family, *each) for each in guesses])
        margins = np.tile((1 + (abs(points) * reach).max(initial=0)) / reach, 2)
        agreed = await party.agree(np.append(points, derivatives), 1e-6 * np.append(margins, np.ones(derivatives.size)))
        self._derivatives = agreed[points.size :].reshape(derivatives.shape)
        return np.split(agreed[: points.size].reshape(points.shape), ends, axis=1)

    async def _converge(self, party: Party, fits: Sequence[Fit]) -> None:
        await maximise(party, self, fits)
        if failure := fits[0].failure:
            raise self._explain(fits[0], failure)

    def _explain(self, fit: Fit, failure: FitFailure) -> SmpcError:
        family, basis, cause = self._family, self._bases[0], f"The fit {failure.value}."
        if failure is FitFailure.CONCENTRATED and (family.linear or not fit.rounds):
            return Refused(
                "The fit's weights or residuals rest on one person or a few (max_dominance). "
                "Look for an extreme offset, weight or outcome, and transform or exclude it.",
                rule="max_dominance",
            )
        if failure is FitFailure.UNBOUNDED and self._theta_grows(fit.step):
            return FitError(
                "The fit has no finite estimate of theta. The counts vary no more than Poisson counts do. "
                'Use family = "poisson".'
            )
        if fit.left_range and isinstance(family, Binomial) and 1 not in family.link.poles:
            return FitError(
                f"{cause} With the {family.link.name} link, its best coefficients seem to give someone a risk outside "
                '0 to 1. For risk ratios use family = "poisson", and for risk differences "gaussian", '
                "with robust errors."
            )
        if fit.left_range and family.link.has_units and not family.linear:
            return FitError(f"{cause} Its best coefficients seem to give someone a negative mean. Use the log link.")
        if failure is FitFailure.OUT_OF_RANGE:
            return FitError(f"{cause} Look for an extreme offset or value, and rescale or exclude it.")
        culprit = likely_cause(self._model, basis.kept, basis.to_model @ fit.runaway[: len(basis.kept)], basis.reach)
        return FitError(
            f"{cause} The likely cause is {culprit}, which may separate the outcomes: predict them perfectly "
            "for some people. Drop that term, or merge its levels."
        )
