"""A Cox model of multiply imputed data. In their stack each imputation is a stratum, with risk sets of its own."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.consortium.policy import Policy
from protocols.disclosure.history.claims import Claim
from protocols.formula.factors import Factor
from protocols.formula.syntax import deparse
from protocols.job.analysis import Plan, Release, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Partition
from protocols.job.site import Site
from protocols.models.imputation.completion import Completion, copies, stacked
from protocols.models.imputation.request import Impute, not_with_imputation
from protocols.models.imputation.rubin import Combination, between_variances, described
from protocols.models.inference import Wald
from protocols.models.model import Model
from protocols.models.objective import Point
from protocols.models.survival.estimation import CoxEstimates, CoxEstimation, TiesName
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.likelihood import PRECISION, PartialLikelihood, in_fixed_point
from protocols.models.survival.pooled import PooledRiskSets
from protocols.models.survival.ranges import Ranges
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import reals


class StackedLikelihood(PartialLikelihood):
    def __init__(self, model: Model, follow_up: FollowUp, strata: Partition, *, efron: bool, m: int) -> None:
        follow_up.check_slots(strata.size * m, "imputations, times any strata,")
        super().__init__(model, follow_up, Partition(strata.population, (*strata.splits, copies(m))), efron=efron)
        self._m = m

    def _lines(self) -> Integers:
        strata = self._strata.splits[:-1]
        present = np.array(self._model.present[strata[0]] if strata else [0])
        return np.asarray(present[:, None] * self._m + np.arange(self._m)).ravel()

    def floors(self, policy: Policy, point: Point) -> Floats:
        """The sums over events, which come last, count each person m times."""
        floors = super().floors(policy, point)
        floors[1 + self.size :] *= self._m
        return floors

    def _by_imputation(self, by_slot: Any) -> Any:
        return by_slot.reshape(self.size, -1, self._m, self.shape[1]).sum(3).sum(1).T

    @site_step
    def own_scores(self, site: Site) -> Shares:
        return {"sums": reals(self._by_imputation(self.sample.score_by_slot()))}

    async def score_of_each(self, party: Party) -> Shared:
        """After the last round."""
        return await self._fetch(party, self.own_scores)


class StackedRiskSets(StackedLikelihood, PooledRiskSets):
    def _events(self, site: Site, field_bits: int) -> Shares:
        """Any noise in the sizes of ties is the same in each imputation, or their mean would have less."""
        shares = super()._events(site, field_bits)
        sizes = shares["events"].integers[: self.slots].reshape(-1, self._m, self.shape[1])
        shares["events"].integers[: self.slots] = sizes[:, :1].repeat(self._m, axis=1).ravel()
        return shares

    @site_step
    def observed_scores(self, site: Site, ranges: Ranges) -> Shares:
        ranges, sums = Ranges(*ranges), self._by_imputation(self.sample.sums_over_events())
        return {"sums": in_fixed_point(sums, ranges.field.bits, ranges.total, PRECISION)}

    async def score_of_each(self, party: Party) -> Shared:
        observed = await self._fetch(party, self.observed_scores, ranges=tuple(self.ranges))
        expected = self._by_imputation((self._first * self._hazards[:, None]).sum(0))
        return observed - await FixedPoint(party.engine, PRECISION).rescale(expected, PRECISION, self.ranges.total)


class ImputedCox:
    def __init__(self, plan: Plan, text: str, ties: TiesName, options: Impute) -> None:
        follow_up, self._options = FollowUp(plan, text), options
        formula = follow_up.formula
        if formula.offsets:
            raise not_with_imputation("an offset in a Cox model")
        if {each.label for each in formula.factors} & set(map(deparse, formula.specials)):
            raise not_with_imputation("strata() in an interaction")
        kind = StackedLikelihood if follow_up.by_site else StackedRiskSets
        likelihood = functools.partial(kind, efron=ties == "efron", m=options.m)
        self._cox = CoxEstimation(stacked(plan), follow_up, ties, robust=False, likelihood=likelihood)
        outcome: list[Factor] = [follow_up.event, *follow_up.times, *follow_up.strata]
        self._completion = Completion(plan, options, self._cox.model, formula, outcome, self._claims)

    def _claims(self, small: Sequence[Bools]) -> Iterator[Claim]:
        yield from self._cox.model.claims(small)
        yield from self._cox.model.hazard_claims(small)

    async def release(self, party: Party) -> Release:
        cox, completion = self._cox, self._completion
        fit = await cox.fit(party, await completion.admit(party))
        between = np.zeros(len(fit.kept))
        if completion.imputed:
            assert isinstance(cox.likelihood, StackedLikelihood)
            scores = await cox.likelihood.score_of_each(party)
            between = await between_variances(party, cox.curvature, scores, cox.to_model)
        return Release(public={"fit": tuple(fit), "between": between, "imputed": completion.imputed})

    def fields(self, level: float, fit: Sequence[Any], between: Floats, imputed: Sequence[str]) -> dict[str, Any]:
        """Of the result. As in mice, the complete data's degrees of freedom are the events less the coefficients."""
        found, m = CoxEstimates(*fit), self._options.m
        (estimates, errors), events = found.coefficients, round(found.events / m)
        combination = Combination(m, estimates, errors**2 * m, between, events - len(found.kept))
        return {
            "coefficients": combination.coefficients(Wald(level, with_ratios=True), found.terms, found.kept),
            "n": round(found.n / m),
            "events": events,
            "null_log_likelihood": found.log_likelihoods[0] / m,
            "log_likelihood": found.log_likelihoods[1] / m,
            "aic": None,
            "tests": [],
            "robust": False,
            "iterations": found.iterations,
            "imputation": described(self._options, imputed),
        }
