"""Net survival, as in relsurv's rs.surv(). Sites weight their own people, and the sums at each time stay shared.

Two standards that differ in one band give that band's curve. So the history records each band of each group as if its
curve were shown. One lopsided standard nearly gives a band's curve too, so then each band's steps must be safe.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from protocols.analyses.net_survival import pohar_perme
from protocols.analyses.net_survival.result import DeathTotal, NetSurvivalResult
from protocols.analyses.net_survival.standards import AgeWeight, StandardName, read_standard
from protocols.analyses.net_survival.weights import WEIGHT_BITS, Weights
from protocols.arrays import Bools, Integers
from protocols.consortium.codebook import Codebook, Number
from protocols.disclosure.concentration import Concentration, not_one
from protocols.disclosure.groups import group_sizes, screen
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.openings import CONCENTRATION, RANGES, RANKS
from protocols.errors import InvalidRequest
from protocols.formula.durations import TimeUnit, units_in_a_year
from protocols.formula.factors import Split
from protocols.formula.syntax import Name, deparse
from protocols.job.analysis import Analysis, ConfidenceLevel, Disclosure, Release, Released, Request, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Partition
from protocols.job.site import Site
from protocols.models import openings
from protocols.models.survival import curves
from protocols.models.survival.curve_noise import noise_variances
from protocols.models.survival.curve_reports import SurvivalPoint
from protocols.models.survival.expected import Age, Entry, ExpectedMortality, tables_used
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.ladder import TABLE_TIMES
from protocols.models.survival.landmarks import between, choose_chains, events_by, merge_steps, step_sizes
from protocols.models.survival.risk_sets import RiskSets, encoding_in
from protocols.models.survival.steps import MOST_ROWS, Shown, Steps, Times
from protocols.mpc.fixed import MASK_ROOM
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import reals, to_fixed
from protocols.sharing.field import field_with

_FRACTION_BITS = 44
_BALANCED = (0.05, 0.61)  # the weights of published standards lie within these
_FEWEST_DEATHS = 6  # in a step, under the default policy


class NetSurvivalRequest(Request):
    """Survival if the disease were the only cause of death, against each site's life table (Pohar Perme)."""

    positional = ("formula", "times")

    analysis: Literal["net_survival"] = "net_survival"
    formula: str
    """Such as `Surv(days, death) ~ sex`, with deaths of any cause. A period analysis has delayed entry."""
    age: Age
    entry: Entry
    times: Times = None
    time_unit: TimeUnit | None = None
    """Needed where the codebook gives the time no unit."""
    standard: StandardName | tuple[AgeWeight, ...] | None = Field(None, title="Age standard")
    """ICSS1, ICSS2 or ICSS3, or a list of bands, each with the `age` at which it begins and its `weight`."""
    conf_level: ConfidenceLevel = 0.95


class NetSurvival(Analysis[NetSurvivalRequest]):
    request_type, result_type = NetSurvivalRequest, NetSurvivalResult
    title, topic = "Net survival", "Survival"
    examples = ({"formula": "Surv(years, died) ~ stage", "age": "age", "entry": "entry_date", "times": [2, 5, 10]},)

    def disclosure(self) -> Disclosure:
        result = "Pooled net survival, its error and the number at risk at each released time. Group sizes and deaths."
        tables = "The digest of each site's life table, and its categories."
        return Disclosure(result, CONCENTRATION | RANGES | RANKS, [openings.SHOWN, tables], [tables])

    def __init__(self, request: NetSurvivalRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        follow_up = self._follow_up = FollowUp(self.plan, request.formula)
        if not isinstance(codebook.lookup(request.age), Number):
            # An expression could move one chosen person to another age, and so show their weight.
            raise InvalidRequest("Give as `age` a number of the codebook: the age in years when follow-up starts.")
        self._expected = ExpectedMortality(self.plan, deparse(Name(request.age)), request.entry)
        self._bands: tuple[Split, ...] = ()
        self._standard = [1.0]
        if request.standard is not None:
            (ages, self._standard), read = read_standard(request.standard), self.plan.expressions
            breaks = ", ".join(map(repr, ages))
            self._bands = (
                read.split(read.parse(f"cut({deparse(Name(request.age))}, c({breaks}, Inf), right = FALSE)")),
            )
        self._lopsided = bool(self._bands) and not all(_BALANCED[0] < each < _BALANCED[1] for each in self._standard)
        self._steps_by_band = self._lopsided or bool(self._bands and not request.times)
        steps = self._steps = Steps(self.plan, follow_up, request.times, needs=(*self._expected.needs, *self._bands))
        self._expected.population = steps.groups.population
        self._cells = self.plan.partition(Partition(steps.groups.population, (*steps.by, *self._bands)))
        follow_up.check_slots(self._cells.size, "age bands in groups")
        if self._cells.size * (len(steps.times) or TABLE_TIMES) > MOST_ROWS:
            raise InvalidRequest(f"Groups, age bands and times make over {MOST_ROWS:,} estimates. Ask for fewer.")
        self._edges = np.concatenate(
            [[0], follow_up.grid.times.clip(0) / units_in_a_year(follow_up.stop, request.time_unit)]
        )
        self._concentration = Concentration(self.plan)
        self._history = History(self.plan, self._claims, adds_noise=True, only_counts=["shown"])

    def _lines(self, groups: Integers) -> Integers:
        """The bands of these groups, among all cells."""
        return np.asarray((groups[:, None] * len(self._standard) + np.arange(len(self._standard))).ravel())

    # At a site

    @site_step
    def count(self, site: Site) -> Shares:
        return self._steps.declare(site)

    @site_step
    def count_bands(self, site: Site) -> Shares:
        steps, sets = self._steps, RiskSets.of(self._follow_up, site, self._cells) if self._bands else self._steps.sets
        self._weights = Weights(sets, self._edges, self._expected.lifelines(site))
        at_risk = np.pad(sets.counts_at_risk().reshape(sets.shape), [(0, 0), (0, 1)])
        shares = {"risk sets": group_sizes(site.policy, at_risk[:, steps.grid.points_before(steps.times)])}
        if self._steps_by_band:
            deaths = between(events_by(sets.event_counts.reshape(sets.shape), steps.up_to)[:, :-1])
            deaths = (deaths // (1 if self._lopsided else steps.room(site))).astype(np.int64)
            shares["band steps"] = step_sizes(site.policy, deaths.reshape(-1, len(self._standard), *deaths.shape[1:]))
        return shares

    @site_step
    def weigh(self, site: Site, shown: Bools) -> Shares:
        sums, bands = self._weights.concentration(self._steps.up_to, shown), len(self._standard)
        if not self._lopsided:  # a step's deaths are then those of all bands
            sums[:, :2] = sums[:, :2].reshape(2, 2, -1, bands, shown.shape[1]).sum(axis=3).repeat(bands, axis=2)
        totals, squares = sums
        return self._concentration.declare(totals, np.inf, lambda: squares, not_one(site.policy))

    @site_step
    def at_each_time(self, site: Site, shown: Sequence[Any], points: int, people_bits: int, field_bits: int) -> Shares:
        chosen = Shown(*shown)
        sums = self._weights.sums(points, self._steps.copies(site, chosen, *self._bands))
        encoding = encoding_in(field_bits, people_bits + 2 * WEIGHT_BITS + 1, _FRACTION_BITS)
        return {"sums": reals(sums[:, self._lines(chosen.groups)], encoding)}

    # At the parties

    async def at_parties(self, party: Party) -> Release:
        steps, pooled = self._steps, await party.sum(self.count)
        groups = await steps.screen(party, pooled)
        shown = await steps.choose(party, groups, functools.partial(self._thin, party, pooled["population"]))
        await self._history.record(party, shown=tuple(shown), tables=self._tables)
        shares, people_bits = await steps.counts(party, shown)

        party.progress("Estimating the curves")
        fixed, high = curves.arithmetic(party, people_bits), 2 * pohar_perme.HIGH + 16
        field = field_with(2 * fixed.precision + max(people_bits + WEIGHT_BITS + 26, high) + MASK_ROOM)
        up_to = steps.up_to * shown.estimates.any(axis=0)
        sizes = {"points": int(up_to.max(initial=1)), "people_bits": people_bits, "field_bits": field.bits}
        sums = (await party.sum(self.at_each_time, shown=tuple(shown), **sizes))["sums"]
        estimates, variances = await pohar_perme.net_survival(fixed, sums, up_to, people_bits)

        def standardised(values: Shared, weights: Sequence[float]) -> Shared:
            by_band = values.reshape(len(shown.groups), len(weights), -1)
            weighted = by_band * to_fixed(np.array(weights), _FRACTION_BITS)[:, None]
            return weighted.sum(1).halved(_FRACTION_BITS) * shown.estimates

        estimates = standardised(estimates, self._standard)
        variances = standardised(variances, [weight * weight for weight in self._standard])
        shares["survival"], shares["variance"], bits = await curves.finish(
            fixed, estimates, variances, people_bits, high // 2
        )
        return Release(shares, {"shown": tuple(shown), "bits": bits, "tables": self._tables}, suppressed=shown.hides)

    async def _thin(self, party: Party, population: Shared, groups: Integers, times: Bools) -> Bools:
        """A curve moves with the ages of those at risk, so they must be many, and no one person may dominate a step."""
        self._tables, bands, lines = await self._expected.tables(party), len(self._standard), self._lines(groups)
        pooled = await party.sum(self.count_bands)
        (small,) = await screen(party, population, ["The analysis"], pooled["risk sets"][:, lines])
        times = times & ~small.reshape(len(groups), bands, -1).any(axis=1)
        if self._steps_by_band:
            chains = await choose_chains(party, population, pooled["band steps"][:, groups], times, allow_empty=True)
            # Safe steps in each band spare the answer its noise, but that is not worth nearly all of the curve.
            tabled = times & self._steps.tabled
            times = chains if self._lopsided or 2 * chains.sum() >= tabled.sum() else tabled

        async def dominated(times: Bools, asked: Bools) -> Bools:
            ends, among = np.zeros((2, self._cells.size, times.shape[1]), np.bool_)
            ends[lines], among[lines] = times.repeat(bands, axis=0), asked.repeat(bands, axis=0)
            declared = await party.sum(self.weigh, shown=ends)
            found = await self._concentration.find(party, declared, not_one(party.policy), np.stack([among] * 4))
            return np.asarray(found[:, lines].reshape(4, len(groups), bands, -1).any(axis=(0, 2)))

        return await merge_steps(times, dominated)

    def _claims(self, shown: Sequence[Any], tables: Sequence[Sequence[Any]]) -> Iterator[Claim]:
        chosen, steps, follow_up = Shown(*shown), self._steps, self._follow_up
        yield from steps.claims(chosen)
        every = chosen.estimates.repeat(len(self._standard), axis=0)
        for line, times in zip(self._lines(chosen.groups).tolist(), every, strict=True):
            if not times.any():
                continue
            cell = self._cells.cell(np.unravel_index(line, self._cells.shape))
            (expected,) = self._expected.claims(tables, [cell])
            yield from (expected, Claim(cell, follow_up.variables, partial=True))
            for when in chosen.times[times].tolist():
                yield from steps.claims_at(cell, when) if self._bands else ()
                # The weights of the dead and of those at risk are sums of whatever places people in the life table.
                # An estimate gives neither sum apart, and they do not cancel to the weights of the censored.
                dead, at_risk = steps.sides_of(cell, when)
                yield Claim(dead, expected.measured, kind="hazards", partial=True)
                yield Claim(at_risk, expected.measured, kind="edges", partial=True)

    # At the analyst

    def finish(self, released: Released) -> NetSurvivalResult:
        shown, noise, level = Shown(*released.public["shown"]), released.approximation, self.request.conf_level
        estimates, variances = curves.read(released.integers["survival"], released.integers["variance"], released)
        rows, totals, standard = [], [], self.request.standard
        groups = list(self._steps.read(released, shown))
        for line, counted in enumerate(groups):
            own, spread, mask = estimates[line], variances[line], shown.estimates[line]
            if noise.estimates:
                added = noise_variances(own[mask], spread[mask], _FEWEST_DEATHS)
                spread[mask] += noise.variance * len(self._standard) * added
            rows += [
                SurvivalPoint(**each)
                for each in self._steps.points(counted, shown.times, own, spread, mask, level, most=np.inf)
            ]
            totals.append(DeathTotal(group=counted.group, n=counted.n, events=counted.events[0]))
        return NetSurvivalResult(
            analysis="net_survival",
            formula=self.request.formula,
            conf_level=level,
            standard=standard if standard is None or isinstance(standard, str) else "given",
            rows=rows,
            groups=totals,
            risk_table=[cell for each in groups for cell in each.table.values()],
            life_tables=tables_used(released.public["tables"]),
        )


ANALYSIS = NetSurvival
