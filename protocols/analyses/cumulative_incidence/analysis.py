"""The cumulative incidence of each cause under competing risks. The counts at each time stay shared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from protocols.analyses.cumulative_incidence import aalen_johansen, gray
from protocols.analyses.cumulative_incidence.result import (
    CauseTotal,
    CumulativeIncidenceResult,
    GrayTest,
    IncidencePoint,
)
from protocols.arrays import Bools, Floats
from protocols.consortium.codebook import Codebook
from protocols.disclosure.concentration import Concentration
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.openings import CONCENTRATION, RANGES, RANKS
from protocols.errors import InvalidRequest
from protocols.job.analysis import Analysis, ConfidenceLevel, Disclosure, Release, Released, Request, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, variables_of
from protocols.job.site import Site
from protocols.models import openings
from protocols.models.survival import curves
from protocols.models.survival.causes import competing_risks
from protocols.models.survival.curve_noise import noise_variances
from protocols.models.survival.groups import COPY_BITS
from protocols.models.survival.risk_sets import counts_in, not_a_few_events
from protocols.models.survival.steps import Shown, Steps, Times
from protocols.mpc.fixed import MASK_ROOM
from protocols.sharing.encoding import to_floats
from protocols.sharing.field import field_with

_TEST_BITS = 36


class CumulativeIncidenceRequest(Request):
    """The probability of each cause by given times, where causes compete. Rows with a missing value are dropped."""

    positional = ("formula", "times")

    analysis: Literal["cumulative_incidence"] = "cumulative_incidence"
    formula: str
    """Such as `Surv(days, cause) ~ sex`. The cause is a category whose first level means censored."""
    times: Times = None
    test: bool = Field(True, title="Gray's test")
    """Whether to compare the groups, for each cause. There is no test with delayed entry."""
    conf_level: ConfidenceLevel = 0.95


class CumulativeIncidence(Analysis[CumulativeIncidenceRequest]):
    request_type, result_type = CumulativeIncidenceRequest, CumulativeIncidenceResult
    title, topic = "Cumulative incidence", "Survival"
    examples = ({"formula": "Surv(years, cause) ~ sex", "times": [2, 4, 6, 8, 10]},)

    def disclosure(self) -> Disclosure:
        result = (
            "Each cause's pooled incidence, its error and the number at risk at each released time. "
            "Group sizes and events, and the scores and covariances of Gray's test."
        )
        return Disclosure(result, CONCENTRATION | RANGES | RANKS, [openings.SHOWN])

    def __init__(self, request: CumulativeIncidenceRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        follow_up, self._cause = competing_risks(self.plan, request.formula)
        steps = self._steps = Steps(self.plan, follow_up, request.times, self._cause)
        self._testing = request.test and bool(steps.by) and not follow_up.start
        if self._testing:
            if (groups := len(steps.groups.names)) > gray.MOST_GROUPS:
                raise InvalidRequest(
                    f"Gray's test takes {gray.MOST_GROUPS} groups. Merge levels, or set test to false."
                )
            follow_up.check_slots(groups * (groups - 1) * steps.causes, "comparisons in Gray's test")
        self._concentration = Concentration(self.plan)
        self._history = History(self.plan, self._claims, adds_noise=True, only_counts=["shown"])

    # At a site

    @site_step
    def count(self, site: Site) -> Shares:
        shares = self._steps.declare(site)
        if not self._testing:
            return shares
        # Each event's part in each group's variance, much as in a log-rank test, within this site's own risk sets.
        sets, events = self._steps.sets, self._steps.events_of_each_cause().sum(axis=0)
        at_risk = sets.counts_at_risk().reshape(sets.shape)
        portions = at_risk / np.maximum(at_risk.sum(axis=0), 1)
        totals, squares = ((portions * (1 - portions)) ** power @ events.T for power in (1, 2))
        return shares | self._concentration.declare(totals, np.inf, lambda: squares, not_a_few_events(site.policy))

    @site_step
    def at_each_time(self, site: Site, shown: Sequence[Any], points: int, field_bits: int) -> Shares:
        """The events of each cause, and then those at risk."""
        steps, chosen = self._steps, Shown(*shown)
        copies = steps.copies(site, chosen)
        at_risk = steps.sets.counts_at_risk(copies).reshape(1, *steps.sets.shape)
        table = np.concatenate([steps.events_of_each_cause(copies).swapaxes(0, 1), at_risk])
        return {"counts": counts_in(field_bits, table[:, chosen.groups, :points])}

    # At the parties

    async def at_parties(self, party: Party) -> Release:
        steps, pooled = self._steps, await party.sum(self.count)
        shown = await steps.choose(party, await steps.screen(party, pooled))
        testing = self._testing and len(shown.groups) > 1
        tested = await self._safe_to_test(party, pooled, shown) if testing else np.zeros(steps.causes, np.bool_)
        approximation = await self._history.record(party, shown=tuple(shown), tested=tested)
        shares, people_bits = await steps.counts(party, shown)

        party.progress("Estimating the curves")
        fixed = curves.arithmetic(party, people_bits)
        headroom = gray.headroom(people_bits) if tested.any() else people_bits + 24
        field = field_with(2 * fixed.precision + headroom + MASK_ROOM)
        up_to = steps.up_to * shown.estimates.any(axis=0)
        points = steps.grid.size if tested.any() else int(up_to.max(initial=1))
        table = (await party.sum(self.at_each_time, shown=tuple(shown), points=points, field_bits=field.bits))["counts"]
        fit = await curves.product_limit(fixed, table[:-1].sum(0), table[-1], people_bits)
        found = await aalen_johansen.incidence(fixed, fit, table[:-1])
        variances = await aalen_johansen.variances(fixed, fit, found, up_to)
        if tested.any():
            party.progress("Comparing the groups")
            unit = 1 << COPY_BITS * approximation.estimates
            scores = await gray.scores(fixed, fit, found, table, tested, people_bits, unit)
            shares["scores"] = await fixed.finish(scores, _TEST_BITS, headroom)
        mask = self._by_cause(shown)
        shares["estimate"], shares["variance"], bits = await curves.finish(
            fixed, found.curves[..., up_to] * mask, variances * mask, people_bits
        )
        public = {"shown": tuple(shown), "bits": bits, "tested": tested}
        return Release(shares, public, suppressed=shown.hides or (testing and not tested.all()))

    def _by_cause(self, shown: Shown) -> Bools:
        return shown.estimates.reshape(len(shown.groups), self._steps.causes, -1).swapaxes(0, 1)

    async def _safe_to_test(self, party: Party, pooled: Pooled, shown: Shown) -> Bools:
        """A score is close to the group's events, so those must be safe or none, and no variance may rest on a few."""
        small, few = await self._steps.rare_causes(party, shown.groups)
        small = small.reshape(len(shown.groups), -1)
        safe = ~(small.any(axis=0) if few else small.all(axis=0))
        among = np.zeros((len(self._steps.groups.names), self._steps.causes), np.bool_)
        among[shown.groups] = safe
        concentrated = await self._concentration.find(party, pooled, not_a_few_events(party.policy), among)
        return np.asarray(safe & ~concentrated.any(axis=0))

    def _claims(self, shown: Sequence[Any], tested: Bools) -> Iterator[Claim]:
        chosen, groups, cause = Shown(*shown), self._steps.groups, self._cause
        yield from self._steps.claims(chosen)
        if not tested.any():
            return
        everyone = Group(groups.population)
        for group in (everyone, *(groups.group(at) for at in chosen.groups.tolist() if at)):
            yield Claim(group, cause.variables, kind="hazards")
        # A score is also a sum of the grouping over those with the cause.
        for level in (np.flatnonzero(tested) + 1).tolist():
            yield Claim(everyone.having(cause, [level]), variables_of(self._steps.by), kind="hazards", partial=True)

    # At the analyst

    def finish(self, released: Released) -> CumulativeIncidenceResult:
        shown, integers, noise = Shown(*released.public["shown"]), released.integers, released.approximation
        estimates, variances = curves.read(integers["estimate"], integers["variance"], released)
        counted, level, rows, totals = list(self._steps.read(released, shown)), self.request.conf_level, [], []
        for at, (cause, masks) in enumerate(zip(self._cause.levels[1:], self._by_cause(shown), strict=True)):
            for line, (group, mask) in enumerate(zip(counted, masks, strict=True)):
                own, spread = estimates[at, line], variances[at, line]
                if noise.estimates:
                    # A survival curve has two cells with noise in each of its steps, and this one has more.
                    cells = (self._steps.causes + 1) / 2 * (shown.estimated[line].sum() + 1) / (mask.sum() + 1)
                    spread[mask] += noise.variance * cells * noise_variances(1 - own[mask], spread[mask])
                for point in self._steps.points(group, shown.times, own, spread, mask, level, "estimate"):
                    none_yet = {"std_error": 0.0} if point.get("estimate") == 0 else {}
                    rows.append(IncidencePoint(cause=cause, **point, **none_yet))
                totals.append(CauseTotal(group=group.group, cause=cause, n=group.n, events=group.events[at]))
        tests = self._tests(released, shown, np.array([each.n for each in counted], np.float64), estimates)
        return CumulativeIncidenceResult(
            analysis="cumulative_incidence",
            formula=self.request.formula,
            conf_level=level,
            rows=rows,
            groups=totals,
            risk_table=[cell for each in counted for cell in each.table.values()],
            tests=list(tests) if self._testing and len(counted) > 1 else [],
        )

    def _tests(self, released: Released, shown: Shown, sizes: Floats, estimates: Floats) -> Iterator[GrayTest]:
        from scipy.special import chdtrc  # only the analyst needs SciPy, which is slow to load

        noise, tested = released.approximation, released.public["tested"]
        for at, cause in enumerate(self._cause.levels[1:]):
            if not tested[at]:
                yield GrayTest(cause=cause)
                continue
            sums = to_floats(released.integers["scores"][tested[:at].sum()], _TEST_BITS + COPY_BITS * noise.estimates)
            score, covariance = sums[0], (sums[1:] + sums[1:].T) / 2
            if np.linalg.eigvalsh(covariance)[0] < 1e-6:
                yield GrayTest(cause=cause)
                continue
            if noise.estimates:
                # In each step, an event of this cause has a residual of up to one, and any other exit one of about F.
                squares = (shown.estimated.sum(axis=1) + 1) * (
                    1 + self._steps.causes * estimates[at].max(initial=0) ** 2
                )
                contrasts = (np.eye(len(sizes)) - sizes / sizes.sum())[:, :-1]
                covariance += noise.variance * contrasts.T * squares @ contrasts
            statistic = float(score @ np.linalg.solve(covariance, score))
            yield GrayTest(cause=cause, statistic=statistic, df=len(score), p_value=chdtrc(len(score), statistic))


ANALYSIS = CumulativeIncidence
