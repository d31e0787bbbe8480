"""The log-rank test (Mantel, 1966), as in R's survdiff(). The counts at each time stay shared."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, Literal

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.consortium.codebook import Codebook
from protocols.disclosure.concentration import Concentration
from protocols.disclosure.groups import group_sizes, occupied, screen, too_few_people
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import BUT_HAZARDS, Claim
from protocols.errors import FitError, InvalidRequest, Refused
from protocols.job.analysis import (
    Analysis,
    AnalysisResult,
    Disclosure,
    Record,
    Release,
    Released,
    Request,
    Row,
    Shares,
    site_step,
)
from protocols.job.charts import Captions, Chart, Dots
from protocols.job.noise import Approximation
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, variables_of
from protocols.job.report import HIDDEN_NOTE, Grid, Report, show, show_p_clause, show_test
from protocols.job.site import Site
from protocols.models import openings
from protocols.models.event_claims import sums_over_events
from protocols.models.noise import count_noise, most_rows
from protocols.models.survival import secret_statistic
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.groups import COPY_BITS, Groups
from protocols.models.survival.risk_sets import counts_in, encoding_in, not_a_few_events
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Product, concatenate, stack
from protocols.sharing.encoding import counts, reals, to_floats

MOST_GROUPS = 200
_FIELD_BITS, _PRECISION, _RELEASED_BITS, _TOTAL_BITS = 255, 52, 40, 42
_FEWEST_CENSORED = 0.1
_DOUBLINGS = 6  # of the terms in the series for 1/(n − 1), which is then exact even for n = 2


class LogRankRequest(Request):
    """Tests whether groups differ in survival. Rows with a missing value are dropped, as in R."""

    positional = ("formula",)

    analysis: Literal["log_rank"] = "log_rank"
    formula: str
    """Such as `Surv(days, death) ~ treatment + strata(stage)`. `strata(site)` compares within sites."""


class LogRankRow(Record):
    group: str
    n: int
    observed: int | None
    expected: float | None
    observed_minus_expected: float | None
    variance: float | None


class LogRankResult(AnalysisResult):
    main_table = "rows"

    formula: str
    rows: list[LogRankRow]
    n: int
    statistic: float
    df: int
    p_value: float

    def report(self) -> Report:
        lines = [
            [row.group, *map(show, (row.n, row.observed, row.expected, row.observed_minus_expected))]
            for row in self.rows
        ]
        notes = [HIDDEN_NOTE] * any(row.observed is None for row in self.rows)
        grid = Grid(["Group", "n", "Observed", "Expected", "O − E"], lines, estimates=["O − E"])
        test = show_test("χ²", self.statistic, self.df, self.p_value)
        return Report(f"Log-rank test: {self.formula}", [grid, test, *notes])

    def methods(self) -> str:
        return f"Survival was compared by the {'stratified ' * ('strata(' in self.formula)}log-rank test."

    def plot_events(self, captions: Captions) -> Chart:
        series: list[list[float | None]] = [[row.expected for row in self.rows], [row.observed for row in self.rows]]
        panel = Dots([captions.group(self.formula, row.group) for row in self.rows], series, "Events")
        title = captions.curve_title("Observed and expected events", self.formula)
        return Chart(title, [panel], [f"Log-rank test: {show_p_clause(self.p_value)}."], ["Expected", "Observed"])

    def hidden_columns(self, table: str, row: Row) -> Collection[str]:
        return row.keys() if table == "rows" else super().hidden_columns(table, row)


class LogRank(Analysis[LogRankRequest]):
    request_type, result_type = LogRankRequest, LogRankResult
    title, topic = "Log-rank test", "Survival"
    examples = ({"formula": "Surv(years, died) ~ stage + strata(sex)"},)

    def disclosure(self) -> Disclosure:
        result = "Each group's pooled size, observed and expected events, and the test."
        return Disclosure(result, openings.CURVES, [openings.SHOWN])

    def __init__(self, request: LogRankRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        follow_up = self._follow_up = FollowUp(self.plan, request.formula)
        self._groups = Groups(self.plan, follow_up, follow_up.groups(), follow_up.strata)
        if not 2 <= len(self._groups.names) <= MOST_GROUPS:
            raise InvalidRequest(
                f"The test compares from 2 to {MOST_GROUPS} groups. Name them as in Surv(days, death) ~ treatment."
            )
        self._concentration, self._history = (
            Concentration(self.plan),
            History(self.plan, self._claims, adds_noise=True, only_counts=BUT_HAZARDS),
        )

    @site_step
    def count(self, site: Site) -> Shares:
        self._sets, people = self._groups.risk_sets(site), self._groups.people(site)
        censored, events = self._groups.classes(site)
        self._totals = np.array([self._groups.rows(site), events])
        # Within a site, two groups are compared on no more people than the smaller has in each stratum.
        meetings = np.array([np.minimum(people, own[:, None]).sum(axis=0) for own in people.T])
        return self._groups.declare(site) | {
            "classes": group_sizes(site.policy, np.array([events, censored])),
            "all events": group_sizes(site.policy, np.array([site.people.count(self._groups.with_event)])),
            "meetings": group_sizes(site.policy, meetings if self._follow_up.by_site else people),
            **self._share_totals(),
            **self._declare_variances(site),
        }

    def _share_totals(self) -> Shares:
        return {"totals": counts(self._totals), "n": counts(self._totals[0].sum())}

    @site_step
    def count_with_noise(self, site: Site, present: Bools) -> Shares:
        self._totals[0, present] += count_noise(site, "n", self._groups.population, int(present.sum()))
        self._totals[1, present] += count_noise(site, "events", self._groups.with_event, int(present.sum()))
        return self._share_totals()

    def _declare_variances(self, site: Site) -> Shares:
        """Each event's part in each group's variance, within this site's own risk sets."""
        shape = (*self._groups.shape, -1)
        at_risk, d = self._sets.counts_at_risk().reshape(shape), self._sets.event_counts.reshape(shape).sum(1)[:, None]
        n = np.maximum(at_risk.sum(axis=1, keepdims=True), 1)
        parts = at_risk / n * (1 - at_risk / n) * (n - d) / np.maximum(n - 1, 1)
        totals, squares = ((d * parts**power).sum(axis=(0, 2)) for power in (1, 2))
        return self._concentration.declare(totals, np.inf, lambda: squares, not_a_few_events(site.policy))

    @site_step
    def at_each_time(self, site: Site, present: Bools) -> Shares:
        shape, copies = (*self._groups.shape, -1), self._groups.copies(site)
        events, at_risk = (
            np.moveaxis(each.reshape(shape)[:, present], 1, 0).reshape(present.sum(), -1)
            for each in self._sets.counts(copies)
        )
        if not self._follow_up.by_site:
            return {"at risk": counts_in(_FIELD_BITS, at_risk), "events": counts_in(_FIELD_BITS, events)}
        n, d = at_risk.sum(axis=0).astype(float), events.sum(axis=0)
        portions = at_risk / np.maximum(n, 1)
        overlaps = portions * (d * (n - d + _spare(copies is not None)) / np.maximum(n - 1, 1)) @ portions.T
        sums = np.vstack([events.sum(axis=1) - portions @ d, overlaps])
        return {"sums": reals(sums, encoding_in(_FIELD_BITS, _TOTAL_BITS, _PRECISION))}

    async def at_parties(self, party: Party) -> Release:
        pooled = await party.sum(self.count)
        present = await self._groups.check(party, pooled)
        if present.sum() < 2:
            raise FitError(f"Everyone in the analysis has the same level of {self._groups.label}. Widen `where`.")
        classes = pooled["classes"]
        sizes = classes, pooled["meetings"], pooled["all events"]
        small, rare, few_in_all = await screen(party, pooled["population"], ["The analysis"], *sizes)
        few_events, few_censored = await occupied(party, classes[:, 0, small[0]], classes[:, 1, small[1]])
        if few_events and few_in_all.any():
            raise too_few_people(party.policy, "The analysis", "Widen `where`.", "events")
        await self._check_meetings(party, pooled, rare, present)
        if (await self._concentration.find(party, pooled, not_a_few_events(party.policy), present)).any():
            raise Refused(
                f"Some level of {self._groups.label} is compared with the others at only a few events "
                "(max_dominance). Merge levels or strata, or change `where`.",
                rule="max_dominance",
            )
        approximation = await self._history.record(party, present=present, with_events=~small[0], cells=~rare)
        if approximation.affected:
            pooled = await party.sum(self.count_with_noise, present=present)

        (n,) = await party.open("pooled count", pooled["n"])
        party.progress("Comparing the groups")
        fixed, by_time = FixedPoint(party.engine, _PRECISION), await party.sum(self.at_each_time, present=present)
        weighted = approximation.estimates
        bits = most_rows(max(int(n), 1), approximation).bit_length() + COPY_BITS * weighted
        sums = by_time["sums"] if self._follow_up.by_site else await _sums(fixed, by_time, bits, _spare(weighted))
        in_secret = few_events and not weighted
        rounded = await fixed.finish(sums, _PRECISION - 1 if in_secret else _RELEASED_BITS, _TOTAL_BITS)
        # The variances need only the rest of the matrix. With its diagonal, a row would add up to the expected events.
        rounded *= 1 - np.eye(len(rounded), len(rounded) - 1, -1, np.int64)
        shares = await secret_statistic.chi_square(party.engine, rounded, bits) if in_secret else {"sums": rounded}
        hidden = few_events or few_censored
        shares["totals"] = pooled["totals"] * np.array([[True], [not hidden]])
        return Release(
            shares, {"present": present, "events hidden": hidden, "few events": few_events}, suppressed=hidden
        )

    async def _check_meetings(self, party: Party, pooled: Pooled, rare: Bools, present: Bools) -> None:
        """Groups are compared within strata, so what links two of them must not be a few people."""
        linked = _linked(~rare if self._follow_up.by_site else ~rare.T @ ~rare, present)
        if not linked.all() and any(await occupied(party, pooled["meetings"][:, rare])):
            raise Refused(
                f"The levels of {self._groups.label} share strata through too few people, or only within one site "
                "(min_count, min_outside). Merge strata or levels.",
                rule="min_count",
            )

    def _claims(self, present: Bools, with_events: Bools, cells: Bools) -> Iterator[Claim]:
        groups, event = self._groups, self._follow_up.event
        yield Claim(Group(groups.population), event.variables, kind="hazards")
        yield from sums_over_events(groups.population, event, variables_of(groups.compared.splits), self.plan.codebook)
        for at in np.flatnonzero(present).tolist():
            yield Claim(groups.group(at), event.variables)
            yield from [Claim(groups.group(at).having(event, [1]))] * bool(with_events[at])
        # As in a Cox model, people who lack a value count as in the first group.
        compared = [groups.group(at) for at in np.flatnonzero(present).tolist() if at]
        if self._follow_up.strata and not self._follow_up.by_site:
            compared += [groups.cell(at) for at in np.flatnonzero(cells).tolist() if at]
        yield from (Claim(group, event.variables, kind="hazards") for group in compared)

    def finish(self, released: Released) -> LogRankResult:
        from scipy.special import chdtrc  # only the analyst needs SciPy, which is slow to load

        integers, present, hidden = released.integers, released.public["present"], released.public["events hidden"]
        approximation, (n, observed) = released.approximation, integers["totals"][:, present].astype(np.int64)
        if approximation.affected:
            n = np.maximum(n, 1)
            observed = observed.clip(0, n)
        if "sums" in integers:
            sums = to_floats(integers["sums"], _RELEASED_BITS + COPY_BITS * approximation.estimates)
            noise = _noise_covariance(approximation, n, n if hidden else observed) * approximation.estimates
            excess, variances, statistic, df = _test(sums, noise)
        else:
            statistic, df = secret_statistic.read(integers)
        if not df:
            raise FitError(
                "No event happens while two groups are at risk in the same stratum, so there is nothing to compare. "
                "Check the event and the strata."
            )
        rows = []
        for at, group in enumerate(np.flatnonzero(present)):
            row: dict[str, Any] = dict.fromkeys(["observed", "expected", "observed_minus_expected", "variance"])
            if not released.public.get("few events"):
                row |= {"observed_minus_expected": excess[at], "variance": max(variances[at], 0)}
            if not hidden:
                row |= {"observed": int(observed[at]), "expected": max(observed[at] - excess[at], 0)}
            rows.append(LogRankRow(group=self._groups.names[group], n=int(n[at]), **row))
        return LogRankResult(
            analysis="log_rank",
            formula=self.request.formula,
            rows=rows,
            n=sum(row.n for row in rows),
            statistic=statistic,
            df=df,
            p_value=float(chdtrc(df, statistic)),
        )


def _test(sums: Floats, noise: Floats) -> tuple[Floats, Floats, float, int]:
    """Each group's observed less expected events and their variance, the statistic, and its degrees of freedom."""
    excess, overlaps = sums[0], (sums[1:] + sums[1:].T) / 2
    variance = np.diag(overlaps.sum(axis=1)) - overlaps
    sizes, axes = np.linalg.eigh(variance)
    axes = axes[:, sizes > 1e-8 + 1e-12 * sizes[-1]]
    variance += noise
    along = excess @ axes
    return excess, np.diag(variance), float(along @ np.linalg.solve(axes.T @ variance @ axes, along)), len(along)


def _spare(weighted: bool) -> int:
    """With weights, n − 1 people can be none. So (n − d + 1)/n corrects for ties, in the place of (n − d)/(n − 1)."""
    return weighted << COPY_BITS


def _noise_covariance(approximation: Approximation, n: Floats, events: Floats) -> Floats:
    """What the weights add to the covariance of observed less expected events.

    They move each group's events, and its censored people, as they would a count. A censored person's squared residual
    is their squared cumulative hazard, as if all left at one time. All squared residuals add up to the events.
    """
    censored = np.clip(1 - events / n, _FEWEST_CENSORED, 1 - 1e-6)
    of_censored = np.log(censored) ** 2
    of_events = 1 - of_censored * censored / (1 - censored)
    contrasts = np.eye(len(n)) - n / n.sum()
    return np.asarray(approximation.variance * contrasts.T * (of_events + of_censored) @ contrasts)


async def _sums(fixed: FixedPoint, by_time: Pooled, people_bits: int, spare: int) -> Product:
    """A row of observed less expected events, and then the matrix of Σ d(n − d)/(n − 1) · p(g) · p(h).

    p(g) is group g's portion of the n at risk. With y = 1/n, the division by n − 1 is a product with
    y(1 + y)(1 + y²)(1 + y⁴)…, which is much cheaper than a second reciprocal. A time with one person at risk has no
    two groups, and drops out.
    """
    at_risk, events, one = by_time["at risk"], by_time["events"], 1 << _PRECISION
    n, d, high = at_risk.sum(0), events.sum(0), people_bits + _DOUBLINGS + 1
    inverse = await fixed.reciprocal_of_counts(n, people_bits)
    spread = (d * (n - d + spare)).with_fraction_bits(inverse.fraction_bits)
    both = await fixed.rescale(concatenate([at_risk * inverse, spread[None]]), _PRECISION, 2 * high)
    portions = both[:-1]
    # The portions add up to one, or to zero where nobody is at risk and the reciprocal means nothing.
    factors, power = await fixed.multiply(stack([both[-1], portions.sum(0)]), inverse, high)
    for _ in range(_DOUBLINGS - 1):
        added, power = await fixed.multiply(stack([factors, power]), power, high)
        factors += added
    factors = await fixed.multiply(factors, power + one, high)
    overlaps = (await fixed.multiply(portions, factors, high)) @ portions.T
    excess = portions.sum(0)[None] @ events.T - d[None] @ portions.T
    return concatenate([excess.with_fraction_bits(overlaps.fraction_bits), overlaps])


def _linked(met: Bools, present: Bools) -> Bools:
    """Which groups are joined by some path of meetings."""
    linked = met[np.ix_(present, present)] | np.eye(present.sum(), dtype=np.bool_)
    for _ in range(len(linked).bit_length()):
        linked = linked @ linked
    return linked


ANALYSIS = LogRank
