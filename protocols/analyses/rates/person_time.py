"""Events and person-years by group, age band and period, with every total.

The two are hidden separately. Person-years need safe groups of people at risk, and no person who carries the sum.
Events are counts like those of a table, so the people with one and those without must be safe groups as well.

In an approximate answer the events are a tally whose rest is the people without one. Each site scales the person-years
of each cell by a random factor, which moves them as far as a few of its people would.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.analyses.rates.hypercubes import hide_in_cube
from protocols.analyses.rates.lexis import ALWAYS, Span, TimeScale, at_risk, exit_band
from protocols.analyses.rates.person_years import AT_RISK, WITH_EVENT, WITHOUT_EVENT, RateCells
from protocols.arrays import Bools, Floats
from protocols.descriptive.guarded_sums import GuardedSums, Screening, SumSet, Verdicts, count_variance
from protocols.descriptive.noisy_counts import CountTable, states_of
from protocols.disclosure.concentration import Concentration, not_a_few
from protocols.disclosure.groups import too_few_people
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.suppression import Pattern
from protocols.errors import DataError, Refused
from protocols.formula.factors import Factor, Quantity, Split
from protocols.job.analysis import Release, Released, Shares
from protocols.job.noise import Noise
from protocols.job.party import Party, Pooled
from protocols.job.people import ROWS, Group, Partition, Population, variables_of, with_totals
from protocols.job.site import Site
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import REALS, Contribution, Encoding, counts, exact_reals, flags, reals, to_floats

_YEARS = Encoding(39, 48)
"""The range of `on_fixed_grid`, and a little more than its digits."""
_TYPICAL_YEAR = 2.0
"""The follow-up of the person behind a typical year, over the mean. This is its value for exponential times."""


class PersonTimeTable(NamedTuple):
    """The axes are the groups and then the scales, each with its total last. What is hidden is NaN."""

    n: int
    events: Floats
    years: Floats
    dispersion: Floats | float = 1.0
    """How many times the noise of an approximate answer raises the variance of each rate."""


class PersonTime(SumSet):
    def __init__(
        self, survey: GuardedSums, event: Split, time: Quantity, by: Sequence[Split], scales: Sequence[TimeScale]
    ) -> None:
        self._event, self._time, self._by, self._scales = event, time, by, scales
        needs: list[Factor] = [event, time, *(scale.at_entry for scale in scales)]
        self._population, self._measured = survey.groups.population.needing(*needs, *by), variables_of(needs[1:])
        self._axes = (*by, *(exit_band(time, scale) for scale in scales))
        self._layout = RateCells(event, time, by, scales)
        self._shape = self._layout.shape
        survey.plan.partition(Partition(self._population, (*self._axes, event)))
        self._concentration = Concentration(survey.plan, _YEARS)
        super().__init__(survey, [("The table of rates", self._population)], optional=False)

    # At a site

    def contribute(self, site: Site) -> Shares:
        headcounts, parts, squares, negative = self._layout.exposure(site.rows, site.people.mask(self._population))
        self._years, self._squares = parts.sum(axis=0), squares
        return {
            **self.sizes.declare(site, headcounts),
            self.key("n"): counts(headcounts[ROWS, AT_RISK, -1]),
            self.key("events"): counts(headcounts[ROWS, WITH_EVENT]),
            self.key("years"): exact_reals(parts),
            self.key("negative"): flags(negative),
            # Band edges are the analyst's choice, and could leave everyone but one or two a mere moment in a cell.
            **self._concentration.declare_each(self._years, np.inf, lambda: squares, not_a_few(site.policy)),
        }

    def contribute_noisy(self, site: Site, noise: Noise, verdicts: Verdicts, groups: Pattern) -> Shares:
        inner = (slice(-1),) * len(self._shape)
        years, squares = (each.reshape(self._shape)[inner].reshape(-1) for each in (self._years, self._squares))
        # The share of a cell's years that the person behind a typical year has.
        shares = np.divide(squares, years**2, out=np.zeros_like(years), where=years**2 > 0)
        cells = reals(years * noise.factors("years", noise.variance * shares**2))
        table = with_totals(cells.integers.reshape([size - 1 for size in self._shape]))
        return {self.key("years"): Contribution(REALS, table.reshape(-1), cells.representable)}

    # At the parties

    def suspects(self, pooled: Pooled, small: Bools) -> list[Shared]:
        sizes, doubts = self.sizes.of(pooled), self._concentration.doubts(pooled, ~small[AT_RISK])
        return [sizes[:, AT_RISK][:, small[AT_RISK]], sizes[:, WITH_EVENT:][:, small[WITH_EVENT:]], doubts]

    async def judge(self, party: Party, pooled: Pooled, screening: Screening) -> Verdicts:
        if (await pooled.any(self.key("negative"))).any():
            raise DataError(f"Some follow-up ({self._time.label}) is negative. Exclude those rows with `where`.")
        small, (few_at_risk, few_events, doubted) = screening.small, screening.occupied
        dominated = await self._concentration.compare(party, not_a_few(party.policy), ~small[AT_RISK] & doubted)
        hide_years = few_at_risk or bool(dominated.any())
        unsafe_years = (small[AT_RISK] | dominated) & hide_years
        unsafe_events = (small.any(axis=0) | dominated) & (hide_years or few_events)
        if unsafe_years[-1]:
            raise Refused(
                "The person-years rest on one person or a few (max_dominance). Widen `where`, or use it to exclude "
                "extreme follow-up.",
                rule="max_dominance",
            )
        if unsafe_events[-1]:
            raise too_few_people(party.policy, "The group with the event, or that without,", "Widen `where`.")
        # When no years are hidden, the empty cells are plain to see, and cannot cover a count.
        empty = small[AT_RISK] & (not hide_years)
        return {
            "years": self._layer(unsafe_years, empty, small[AT_RISK]),
            "events": self._layer(unsafe_events, empty, small[WITH_EVENT]),
            "nobody spared": bool(small[WITHOUT_EVENT, -1]),
        }

    def _layer(self, unsafe: Bools, empty: Bools, small: Bools) -> dict[str, Any]:
        pattern = Pattern(np.zeros(self._shape, np.bool_))
        if unsafe.any():
            pattern = hide_in_cube(unsafe.reshape(self._shape), empty.reshape(self._shape), len(self._by))
        return {
            "hidden": pattern.hidden,
            "occupied": ~small.reshape(self._shape),
            "covers": list(pattern.covers),
        }

    def release(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> Release:
        hidden = {name: verdicts[name]["hidden"].reshape(-1) for name in ("years", "events")}
        shares = {self.key(name): pooled[self.key(name)] * ~each for name, each in hidden.items()}
        return Release(
            shares | {self.key("n"): pooled[self.key("n")]},
            {self.key(f"hidden {name}"): each for name, each in hidden.items()},
            suppressed=any(each.any() for each in hidden.values()),
        )

    def tallies(self, verdicts: Verdicts, groups: Pattern) -> list[CountTable]:
        cases = Population((*self._population.conditions, self._event), self._population.needs)
        states = states_of(verdicts["events"]["hidden"], ~verdicts["events"]["occupied"])
        rest = self.survey.in_total(states_of(False, verdicts["nobody spared"]))
        return [CountTable(Partition(cases, self._axes), self.survey.in_total(states), rest, self._population)]

    def release_noisy(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> dict[str, Shared]:
        return {self.key("years"): pooled[self.key("years")] * ~verdicts["years"]["hidden"].reshape(-1)}

    # The sets of people, for the history

    def _group(self, cell: Sequence[int]) -> Group:
        """Those of a cell's groups, and of any bands that it names, whose follow-up ends there."""
        chosen = zip(self._axes, cell, strict=False)
        return Group(self._population, tuple((axis, (at,)) for axis, at in chosen if at < len(axis.levels)))

    def _with_event(self, cell: Sequence[int]) -> Group:
        return self._group(cell).having(self._event, [1])

    def _spans(self, bands: Sequence[int]) -> list[Span]:
        return [scale.span(band) for scale, band in zip(self._scales, bands, strict=True)]

    def _at_risk(self, cell: Sequence[int]) -> Group:
        group, spans = self._group(cell[: len(self._by)]), self._spans(cell[len(self._by) :])
        always = all(span == ALWAYS for span in spans)
        return group if always else group.having(at_risk(self._time, self._scales, spans), [1])

    def claims(self, verdicts: Verdicts, groups: Pattern) -> Iterator[Claim]:
        for name, people, measured in (
            ("years", self._at_risk, self._measured),
            ("events", self._with_event, frozenset()),
        ):
            layer = verdicts[name]
            for cell in np.argwhere(layer["occupied"] & ~layer["hidden"]).tolist():
                yield Claim(people(cell), measured, draw=name)
            yield from (Claim(people(cover), measured, hidden=True) for cover in layer["covers"])
        shown = verdicts["years"]["occupied"] & ~verdicts["years"]["hidden"]
        yield from self._exit_claims(shown)
        yield from self._edge_claims(shown)

    def _exit_claims(self, shown: Bools) -> Iterator[Claim]:
        """A cell's years are the sum of the time over those who leave in it, and what follows from ages and dates.

        An analyst can often tell who those are, as when nobody is followed for long enough to cross an edge.
        """
        time = self._time.variables
        for cell in np.argwhere(shown).tolist():
            # Where the time is not among a split's variables, its set is recorded as it is.
            bands = [
                (dataclasses.replace(axis, variables=axis.variables - time), (at,))
                for axis, at in zip(self._axes[len(self._by) :], cell[len(self._by) :], strict=True)
                if at < len(axis.levels)
            ]
            if bands:
                people = Group(self._population, (*self._group(cell[: len(self._by)]).levels, *bands))
                yield Claim(people, time, partial=True, draw="years")

    def _edge_claims(self, shown: Bools) -> Iterator[Claim]:
        """Two releases with different edges give the years between them, which begin with the year after one."""
        for group in np.ndindex(self._shape[: len(self._by)]):
            for axis, scale in enumerate(self._scales):
                bands = np.array([each.any() for each in np.moveaxis(shown[group], axis, 0)[:-1]])
                for edge in np.array(scale.edges[1:-1])[bands[:-1] & bands[1:]].tolist():
                    first_year = at_risk(self._time, [scale], [(edge, edge + 1)])
                    # With no variables of its own, the set is recorded as it is.
                    people = self._group(group).having(dataclasses.replace(first_year, variables=frozenset()), [1])
                    yield Claim(people, self._time.variables, kind="edges", partial=True, draw="years")

    # At the analyst

    def read(self, released: Released) -> PersonTimeTable:
        def layer(name: str, fraction_bits: int) -> Floats:
            values = to_floats(released.integers[self.key(name)], fraction_bits)
            return np.where(released.public[self.key(f"hidden {name}")], np.nan, values).reshape(self._shape)

        years = layer("years", REALS.fraction_bits)
        if not released.approximation.affected:
            return PersonTimeTable(released.integers[self.key("n")][0], layer("events", 0), years)
        (tally,), hidden = self.survey.noisy(released, self), released.public[self.key("hidden events")]
        events = np.where(hidden.reshape(self._shape), np.nan, tally.table.values[..., -1])
        n, cases = int(events.flat[-1] + tally.rest.values[-1]), np.fmax(events, 1)
        # A cell's people are not released. They are taken to have average follow-up, and are at least its cases.
        at_risk = np.fmax(years * n / years.flat[-1], cases)
        groups = with_totals(np.ones([size - 1 for size in self._shape[: len(self._by)]]))
        of_years = groups.reshape(groups.shape + (1,) * len(self._scales)) * (_TYPICAL_YEAR / at_risk) ** 2
        excess = count_variance(released) * (tally.variances()[..., -1] / cases + events * of_years)
        return PersonTimeTable(n, events, years, 1 + excess)
