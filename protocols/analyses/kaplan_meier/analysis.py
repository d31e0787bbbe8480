"""Kaplan-Meier curves, as in R's summary(survfit()). The counts at each time, and the curve itself, stay shared.

On a short grid a curve costs little but its hops. So it is worked out *ahead*, beside the guards and the history, with
nothing opened. It is dropped if the estimates turn out to need noise, or the study to be too large for its arithmetic.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from pydantic import Field

from protocols.analyses.kaplan_meier.medians import HEADROOM, medians
from protocols.analyses.kaplan_meier.restricted_mean import RestrictedMean
from protocols.arrays import Bools
from protocols.consortium.codebook import Codebook
from protocols.descriptive.ranks import rule
from protocols.descriptive.ranks.quantiles import reject_mixing, show_quantile
from protocols.descriptive.ranks.search import comparable_counts
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.openings import CONCENTRATION, RANGES, RANKS
from protocols.errors import InvalidRequest
from protocols.formula.factors import Quantity
from protocols.formula.operations import holds
from protocols.formula.syntax import Name, deparse
from protocols.job.analysis import (
    Analysis,
    AnalysisResult,
    ConfidenceLevel,
    Disclosure,
    Record,
    Release,
    Released,
    Request,
    Row,
    Shares,
    site_step,
)
from protocols.job.charts import Captions, Chart, interval_name
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Population
from protocols.job.report import Grid, Report, show
from protocols.job.site import Site
from protocols.models import openings
from protocols.models.survival import curves, weighted
from protocols.models.survival.curve_reports import (
    AtRisk,
    SurvivalPoint,
    about_note,
    curve_tables,
    drawn_curves,
    hidden_in_point,
    hidden_note,
)
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.risk_sets import counts_in
from protocols.models.survival.steps import Shown, Steps, Times
from protocols.mpc.fixed import MASK_ROOM, FixedPoint
from protocols.mpc.shared import Shared
from protocols.sharing.field import field_with

_MEDIAN = (0.5,)
_MEDIANS = ("median", "median_low", "median_high")
_SLOTS_AHEAD, _ROW_BITS_AHEAD = 2048, 22


class KaplanMeierRequest(Request):
    """Survival at given times, overall or by group. Rows with a missing value are dropped, as in R."""

    positional = ("formula", "times")

    analysis: Literal["kaplan_meier"] = "kaplan_meier"
    formula: str
    """Such as `Surv(days, death) ~ 1`, or `Surv(entry, days, death) ~ stage` for groups and delayed entry."""
    times: Times = None
    restricted_mean: float | None = Field(None, title="Restricted mean up to")
    """A time, up to which each group's mean survival is given."""
    weights: str | None = None
    """A variable of case weights."""
    robust: bool | None = Field(None, title="Robust errors")
    """For a weighted curve. As in R, the default is to give them if some weight is not a whole number."""
    conf_level: ConfidenceLevel = 0.95


class CurveSummary(Record):
    group: str | None
    n: int
    events: int | None
    median: float | None
    """Null if the curve stays above one half, or if too few people lie on one side."""
    median_low: float | None = None
    median_high: float | None = None
    """Where the ends of the curve's interval reach one half. Null likewise, and in an approximate curve."""
    restricted_mean: float | None = None
    restricted_mean_std_error: float | None = None


class KaplanMeierResult(AnalysisResult):
    main_table = "rows"
    null_notes = MappingProxyType(dict.fromkeys(("median", "median_low", "median_high"), "Not reached, or hidden"))

    formula: str
    conf_level: float
    horizon: float | None = None
    """The time up to which the means are restricted."""
    weights: str | None = None
    robust: bool = False
    rows: list[SurvivalPoint]
    groups: list[CurveSummary]
    risk_table: list[AtRisk]

    def report(self) -> Report:
        grouped = int(self.groups[0].group is not None)
        headers = ["Median", interval_name(self.conf_level)]
        headers += [f"Mean up to {show_quantile(self.horizon)}", "SE"] * (self.horizon is not None)
        totals = []
        for each in self.groups:
            median, low, high = (show_quantile(getattr(each, name), "NA") for name in _MEDIANS)
            numbers = [median, f"{low} to {high}", show(each.restricted_mean), show(each.restricted_mean_std_error)]
            totals.append([*[each.group or ""] * grouped, show(each.n), show(each.events), *numbers[: len(headers)]])
        parts: list[Grid | str] = [
            *curve_tables(self.rows, self.risk_table, "Survival", self.conf_level),
            Grid([*["Group"] * grouped, "n", "Events", *headers], totals, grouped, headers),
        ]
        parts += hidden_note(parts)
        if any(getattr(each, name) is None for each in self.groups for name in _MEDIANS):
            parts.append("NA: not reached, or with too few people on one side. An approximate median has no interval.")
        parts += self._weighting(self.weights)
        return Report(f"Kaplan-Meier: {self.formula}", parts)

    def _weighting(self, weights: str | None) -> list[str]:
        errors = ", with robust errors" * self.robust
        return [f"Weighted by {weights}{errors}. Counts are of people, unweighted."] * bool(weights)

    def plot_survival(self, captions: Captions) -> Chart:
        sizes = {each.group: each.n for each in self.groups}
        curves = drawn_curves(self.formula, captions, self.rows, self.risk_table, sizes, "Survival")
        title = captions.curve_title("Survival", self.formula)
        note = f"Kaplan-Meier estimates, with pointwise {interval_name(self.conf_level)}s."
        notes = [note, *self._weighting(self.weights and captions.name(self.weights)), *about_note(self.risk_table)]
        return Chart(title, curves, notes, legend_title=captions.grouping(self.formula))

    def methods(self) -> str:
        method, variance = "weighted " * bool(self.weights), "a robust" if self.robust else "Greenwood's"
        curve = f"Survival was estimated by the {method}Kaplan-Meier method, "
        curve += f"with {variance} variance and log-scale intervals."
        return curve + "\nRestricted mean survival was the area under that curve." * (self.horizon is not None)

    def hidden_columns(self, table: str, row: Row) -> Collection[str]:
        if table in ("rows", "risk_table"):
            return hidden_in_point(row, self.risk_table)
        means = ["restricted_mean", "restricted_mean_std_error"] * (self.horizon is not None)
        return [*super().hidden_columns(table, row), *means]


class KaplanMeier(Analysis[KaplanMeierRequest]):
    request_type, result_type = KaplanMeierRequest, KaplanMeierResult
    title, topic = "Kaplan-Meier curves", "Survival"
    examples = ({"formula": "Surv(years, died) ~ stage"}, {"formula": "Surv(years, died) ~ 1", "times": [1, 5, 10]})

    def disclosure(self) -> Disclosure:
        result = "Pooled survival, its error and the number at risk at each released time. "
        return Disclosure(
            result + "Group sizes, events, medians with their intervals, and any restricted means.",
            CONCENTRATION | RANGES | RANKS | (weighted.OPENS if self._weighted else {}),
            [openings.SHOWN],
        )

    def __init__(self, request: KaplanMeierRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        self._follow_up = FollowUp(self.plan, request.formula)
        weights = self._read_weights()
        # With weights, a curve nearly gives their sum over the censored of each step.
        needs = [weights] if weights else []
        steps = self._steps = Steps(self.plan, self._follow_up, request.times, needs=needs, cut_by_censored=bool(needs))
        self._weighted = weighted.WeightedCurves(steps, weights, request.robust) if weights else None
        plain = (deparse(Name(name)) for name in codebook.variables)
        self._weights_can_be_aimed = bool(weights and weights.label not in plain)
        self._by, horizon = steps.by, request.restricted_mean
        self._mean = None if horizon is None else RestrictedMean(self.plan, self._follow_up, steps, horizon)
        self._ahead = not (weights or self._mean) and len(steps.groups.names) * steps.grid.size <= _SLOTS_AHEAD
        self._history = History(self.plan, self._claims, adds_noise=True, only_counts=["shown"])

    def _read_weights(self) -> Quantity | None:
        request, plan = self.request, self.plan
        if not (request.weights or "").strip():
            if request.robust:
                raise InvalidRequest("Only a weighted curve has robust errors. Give `weights`, or leave out `robust`.")
            return None
        if request.restricted_mean is not None:
            raise InvalidRequest("A weighted curve has no restricted mean. Leave out `restricted_mean` or `weights`.")
        weights = plan.expressions.quantity(plan.expressions.parse(request.weights or ""))
        # A weight of zero takes a person out of every sum, so the guards must not count them.
        nonzero = holds(f"nonzero {weights.label}", weights, lambda values: values != 0, threshold=True)
        plan.everyone = Population((*plan.everyone.conditions, nonzero))
        return weights

    def _median_can_be_aimed(self) -> bool:
        """A selector that mixes the time with another variable could put one chosen person in the middle."""
        follow_up, time = self._follow_up, self._follow_up.stop
        try:
            for condition in (self.request.where, deparse(follow_up.event_node)):
                reject_mixing(self.plan, time.label, condition, None, "")
        except InvalidRequest:
            return True
        mixing = any(split.variables & time.variables and len(split.variables) > 1 for split in self._by)
        return mixing or not follow_up.has_safe_ranks

    # At a site

    @site_step
    def count(self, site: Site) -> Shares:
        shares = self._steps.declare(site) | {"people": comparable_counts(site, self._steps.groups.sizes(site))}
        if self._ahead:
            # A site with more rows would take the sums out of range. The curve is then dropped in any case.
            sets, bits = self._steps.sets, _bits_ahead(len(site.terms.sites))
            table = sets.counts().reshape(2, *sets.shape) * (sets.leaving.sum() < 1 << _ROW_BITS_AHEAD)
            shares["counts"] = counts_in(_field_bits(_ROW_BITS_AHEAD, bits), table)
        return shares | (self._mean.declare(site) if self._mean else {})

    @site_step
    def at_each_time(self, site: Site, shown: Sequence[Any], field_bits: int) -> Shares:
        """The events and those at risk. If the curve is to have noise, these are weighted, and the true ones follow."""
        chosen, sets = Shown(*shown), self._steps.sets
        tables, horizon = [sets.counts()], [self._mean.before] if self._mean else []
        if (copies := self._steps.copies(site, chosen, *horizon)) is not None:
            tables.insert(0, sets.counts(copies))
        return {"counts": counts_in(field_bits, np.reshape(tables, (-1, *sets.shape))[:, chosen.groups])}

    # At the parties

    async def _admit(self, party: Party, pooled: Pooled) -> tuple[Shown, Bools, Bools]:
        """The guards and the history. Gives what is shown, and the groups that may have a median, and a mean."""
        steps = self._steps
        groups, needed = await steps.screen(party, pooled), np.array(rule.people_needed(party.policy, _MEDIAN))
        shown, median = await party.together(
            lambda: steps.choose(party, groups), lambda: rule.enough_people(party, pooled["people"][groups], needed)
        )
        median &= not self._median_can_be_aimed()
        if self._weighted:
            await self._weighted.inspect(party)
        means = await self._mean.choose(party, pooled, shown.groups) if self._mean else np.zeros_like(median)
        await self._history.record(party, shown=(*shown, median), means=means)
        return shown, median, means

    async def at_parties(self, party: Party) -> Release:
        steps, pooled = self._steps, await party.sum(self.count)
        fixed, spare = curves.arithmetic(party, _ROW_BITS_AHEAD), 0

        async def admit() -> tuple[Any, ...]:
            admitted = await self._admit(party, pooled)
            return *admitted, *await steps.counts(party, admitted[0])

        async def work_ahead() -> curves.Curve:
            return await curves.curve(fixed, pooled["counts"][0], pooled["counts"][1], _bits_ahead(party.sites))

        (shown, median, means, shares, people_bits), *ahead = await party.together(admit, *[work_ahead] * self._ahead)

        party.progress("Estimating the curves")
        if self._weighted:
            median = median & ~await self._weighted.uneven_groups(party, shown)
            median &= not (self._weights_can_be_aimed and party.policy.check_differencing)
            shown = await self._weighted.thin(party, shown)
            fixed, fit, counts = await self._weighted.estimate(party, shown)
        elif ahead and people_bits <= _ROW_BITS_AHEAD and not party.approximation.estimates:
            fit, counts = ahead[0].of_lines(shown.groups), pooled["counts"][:, shown.groups]
            spare = fixed.precision - curves.precision_for(people_bits)
        else:
            fixed, field_bits = curves.arithmetic(party, people_bits), _field_bits(people_bits, people_bits)
            by_time = (await party.sum(self.at_each_time, shown=tuple(shown), field_bits=field_bits))["counts"]
            estimate = functools.partial(self._estimate, fixed, by_time[0], by_time[1], people_bits)
            (_, (fit, whole)), counts = await party.together(party.settle_flags, estimate), by_time[-2:]
        (shares["median"], exists), (shares["survival"], shares["variance"], bits) = await party.together(
            lambda: self._medians(party, fixed, fit, counts, median),
            lambda: curves.at_times(fixed, fit, steps.up_to, shown.estimates, people_bits, spare),
        )
        if self._mean:
            area, variance = await self._mean.estimate(fixed, whole)
            shares["area"], shares["area variance"], _ = await curves.finish(
                fixed, area * means, variance * means, people_bits
            )
        robust = bool(self._weighted and self._weighted.robust)
        public = {"shown": (*shown, exists), "bits": bits, "means": means, "robust": robust}
        return Release(shares, public, suppressed=shown.hides or bool(self._mean and not means.all()))

    async def _estimate(
        self, fixed: FixedPoint, events: Shared, at_risk: Shared, people_bits: int
    ) -> tuple[curves.Curve, curves.ProductLimit | None]:
        """A restricted mean needs each time's part of the variance."""
        if not self._mean:
            return await curves.curve(fixed, events, at_risk, people_bits), None
        whole = await curves.product_limit(fixed, events, at_risk, people_bits)
        return await whole.curve(fixed), whole

    async def _medians(
        self, party: Party, fixed: FixedPoint, fit: curves.Curve, counts: Shared, tried: Bools
    ) -> tuple[Shared, Bools]:
        """The interval would not allow for the noise in an approximate curve, which therefore has none."""
        level = None if party.approximation.estimates else self.request.conf_level
        exists = np.zeros((len(_MEDIANS) if level else 1, len(tried)), np.bool_)
        if not tried.any():
            return Shared.public(counts.field, np.zeros(exists.shape, object)), exists
        found, exists[:, tried] = await medians(party, fixed, fit.of_lines(tried), counts[:, tried], level)
        return found.spread(exists.shape, np.s_[:, tried]), exists

    def _claims(self, shown: Sequence[Any], means: Bools) -> Iterator[Claim]:
        chosen, time = Shown(*shown[:-1]), self._follow_up.stop.variables
        yield from self._steps.claims(chosen)
        forms = *map(rule.form, _MEDIAN), f"the median's interval at {self.request.conf_level}"
        if self._weighted:
            name = self._weighted.weights.label
            forms = tuple(f"{each}, weighted by {name}" for each in forms)
            yield from self._weighted.claims(chosen, name, ("sums", "sums"))
        if self._weights_can_be_aimed:
            # Two expressions could differ in one chosen person's weight, and so show how their follow-up ended.
            yield Claim(Group(self._steps.groups.population), self._follow_up.variables, intricate=True)
        yield from (Claim(self._steps.groups.group(at), time, forms) for at in chosen.groups[shown[-1]].tolist())
        yield from self._mean.claims(chosen.groups[means]) if self._mean else ()

    def finish(self, released: Released) -> KaplanMeierResult:
        *chosen, has_median = released.public["shown"]
        shown = self._steps.recall(chosen)
        exists, positions = np.atleast_2d(has_median, released.integers["median"])
        groups, summaries = list(self._steps.survival(released, shown, self.request.conf_level)), []
        for line, (counted, _) in enumerate(groups):
            summary: dict[str, Any] = {"group": counted.group, "n": counted.n, "events": counted.events[0]}
            for name, own, position in zip(_MEDIANS, exists[:, line], positions[:, line], strict=False):
                summary[name] = float(self._follow_up.grid.time(position / 2)) if own else None
            if self._mean and released.public["means"][line]:
                summary |= self._mean.read(released, line, counted.n, shown.estimates[line].sum())
            summaries.append(CurveSummary.model_validate(summary))
        return KaplanMeierResult(
            analysis="kaplan_meier",
            formula=self.request.formula,
            conf_level=self.request.conf_level,
            horizon=self.request.restricted_mean,
            weights=self._weighted.weights.label if self._weighted else None,
            robust=released.public.get("robust", False),
            rows=[each for _, points in groups for each in points],
            groups=summaries,
            risk_table=[cell for each, _ in groups for cell in each.table.values()],
        )


def _bits_ahead(sites: int) -> int:
    """Of a bound on the counts from which a curve is worked out ahead."""
    return _ROW_BITS_AHEAD + (sites - 1).bit_length()


def _field_bits(people_bits: int, count_bits: int) -> int:
    return field_with(2 * curves.precision_for(people_bits) + max(count_bits + 24, HEADROOM) + MASK_ROOM).bits


ANALYSIS = KaplanMeier
