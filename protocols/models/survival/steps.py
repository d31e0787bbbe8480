"""What every curve shows of its people: its times, its numbers at risk, and each group's size and events.

A curve is known to the analyst only at some times, and the people between two of them are a step. A line is one
group's curve for one cause. Each line has a chain of times whose steps are safe groups, and each group another chain
for its numbers at risk. An analysis adds the estimates at those times, and whatever guards they need besides.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.descriptive.ranks import rule
from protocols.descriptive.ranks.search import comparable_counts
from protocols.disclosure.groups import occupied, screen
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.suppression import hide_in_line
from protocols.errors import InvalidRequest
from protocols.formula.factors import Factor, Split
from protocols.job.analysis import Part, Plan, Released, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.people import Group
from protocols.job.site import Site
from protocols.models.noise import count_noise
from protocols.models.survival.at_risk import numbers_at_risk
from protocols.models.survival.curve_noise import falling
from protocols.models.survival.curve_reports import with_interval
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.groups import COPY_BITS, Groups
from protocols.models.survival.landmarks import ROUND_TIMES, between, choose_chains, events_by, step_sizes
from protocols.models.survival.risk_sets import Copies
from protocols.mpc.shared import Shared
from protocols.rows import Block
from protocols.sharing.encoding import counts

MOST_TIMES = 200
MOST_ROWS = 2_500
_ROW_BITS = (10, 14, 18, 22, 30)
"""The precision depends on the number of rows. The parties learn only the first of these powers of two above it."""
_HEAVIER_BITS = 3  # by which the sum of the weights may exceed the rows

Times = Annotated[
    tuple[float, ...] | None,
    Field(
        min_length=1,
        max_length=MOST_TIMES,
        description="In the unit of the time variable. The default is round times, as many as the events allow.",
    ),
]


class Shown(NamedTuple):
    """What is released, for the groups that have people. Their lines follow each other, cause by cause."""

    groups: Integers
    estimates: Bools
    """By line and time."""
    at_risk: Bools
    """By group and time."""
    events: Bools
    """By line."""

    @property
    def times(self) -> Bools:
        """By group: where any of its lines has an estimate."""
        return np.asarray(self.estimates.reshape(len(self.groups), -1, self.estimates.shape[1]).any(axis=1))

    @property
    def hides(self) -> bool:
        return not (self.estimates.all() and self.at_risk.all() and self.events.all())


class GroupCounts(NamedTuple):
    """One group's counts, as the analyst reads them. Hidden ones are None."""

    group: str | None
    n: int
    events: list[int | None]
    """By cause."""
    at_risk: list[int | None]


class Steps(Part):
    def __init__(
        self,
        plan: Plan,
        follow_up: FollowUp,
        times: Sequence[float] | None,
        cause: Split | None = None,
        needs: Sequence[Factor] = (),
    ) -> None:
        """Level 0 of `cause` is censored. People who lack one of `needs` are left out."""
        super().__init__(plan)
        if follow_up.by_site:
            raise InvalidRequest("A curve for each site would show that site's values. Take out strata(site).")
        self._follow_up, self._cause, self._given = follow_up, cause or follow_up.event, bool(times)
        self.grid, self.causes = follow_up.grid, len(self._cause.levels) - 1
        self.by = tuple(dict.fromkeys((*follow_up.groups(), *follow_up.strata)))
        self.groups = Groups(plan, follow_up, self.by, needs=(self._cause, *needs))
        self.times: Floats = np.unique(times) if times else follow_up.grid.round_times(ROUND_TIMES)
        if len(self.times) * len(self.groups.names) * self.causes > MOST_ROWS:
            raise InvalidRequest(f"The result would have more than {MOST_ROWS:,} rows. Ask for fewer groups or times.")
        follow_up.check_slots(len(self.groups.names) * self.causes, "curves")
        self.up_to = follow_up.grid.points_up_to(self.times)

    # At a site

    def declare(self, site: Site) -> Shares:
        sets = self.sets = self.groups.risk_sets(site)
        self._events = sets.exits_by(self._cause)
        people, rows = self.groups.sizes(site), self.groups.rows(site)
        events = events_by(self.events_of_each_cause().reshape(-1, sets.shape[1]), self.up_to)
        by_group = events.reshape(len(people), self.causes, -1)
        # Those still free of any event are a group too. A round time also leaves enough events for the time after it.
        rest = (people[:, None] - by_group.sum(axis=1)).repeat(self.causes, axis=0)
        if not self._given:
            rest[:, :-1] = events[:, -1:] - events[:, :-1]
        steps = np.stack(np.broadcast_arrays(between(events), rest[:, None]), axis=1)
        self._at_risk, risk_steps = numbers_at_risk(sets, self.times)
        self._totals = np.vstack([rows, by_group[..., -1].T])
        return self.groups.declare(site) | {
            "event steps": step_sizes(site.policy, steps),
            "risk steps": step_sizes(site.policy, risk_steps),
            "at risk": counts(self._at_risk),
            "totals": counts(self._totals),
            "n": comparable_counts(site, rows.sum()),
        }

    def events_of_each_cause(self, copies: Copies | None = None) -> Integers:
        """By group, cause and point of the grid."""
        return (self.sets.exits_by(self._cause, copies) if copies else self._events)[1:].swapaxes(0, 1)

    @site_step
    def count_with_noise(self, site: Site, groups: Integers, at_risk: Bools) -> Shares:
        """The noise is in those who leave between two times. One draw for each time would average out over a curve."""
        for at, counted in zip(groups.tolist(), at_risk, strict=True):
            staying = count_noise(site, f"leaving {at}", self.groups.population, int(counted.sum()) + 1).cumsum()[::-1]
            self._at_risk[at, counted] += staying[1:]
            self._totals[0, at] += staying[0]
            for cause in range(self.causes):
                label = f"events {at}" + f" of {cause}" * bool(cause)
                self._totals[cause + 1, at] += count_noise(site, label, self.groups.with_event)[0]
        return {"at risk": counts(self._at_risk), "totals": counts(self._totals)}

    def copies(self, site: Site, shown: Shown, *finer: Split) -> Copies | None:
        """Each row's secret weight, if the estimates are to be approximate. Every step has noise of its own."""
        passed = np.zeros((len(self.groups.names), len(self.times) + 1), np.intp)
        passed[shown.groups, 1:] = shown.times.cumsum(axis=1)
        grid, stop, group_of, up_to = self._follow_up.grid, self._follow_up.stop, self.groups.compared.codes, self.up_to

        def codes(block: Block) -> Array:
            ends = np.searchsorted(up_to, grid.positions(stop.values(block)), "right")
            return np.asarray(passed[group_of(block), ends])

        step = Split("the step of the curve", stop.variables, tuple(map(str, range(passed.max() + 1))), codes)
        return self.groups.copies(site, step, *finer, *[self._cause] * (self.causes > 1))

    # At the parties

    async def choose(
        self, party: Party, pooled: Pooled, thin: Callable[[Integers, Bools], Awaitable[Bools]] | None = None
    ) -> Shown:
        """`thin` takes the groups and their chains, and drops the times that fail an analysis's own guards.

        Such a curve can move where nobody has the event, so none of its steps may be empty.
        """
        groups = np.flatnonzero(await self.groups.check(party, pooled))
        chains = functools.partial(choose_chains, party, pooled["population"])
        steps = self._steps_of(pooled, groups)
        # The last candidate is the end of all follow-up. It stands for the total of events, and gives way to any time.
        end = np.arange(len(self.times) + 1) == len(self.times)
        estimates = await chains(steps, np.tile(~end, (steps.shape[1], 1)), allow_empty=self._given and not thin)
        if thin:
            estimates[:, :-1] = await thin(groups, estimates[:, :-1])
        last = estimates & (estimates.cumsum(axis=1) == estimates.sum(axis=1, keepdims=True))
        hidden = ~(await chains(steps, last | end, allow_empty=True))[:, -1].reshape(len(groups), -1)
        for axis in (0, 1):
            hidden = np.apply_along_axis(lambda small: hide_in_line(small).hidden, axis, hidden)
        # Two numbers at risk differ by the events of all causes, so each cause must have a step between them.
        explained = estimates[:, :-1]
        if self.causes > 1:
            small, few = await self.rare_causes(party, pooled, groups)
            explained = explained | (small & (not few))[:, None]
        shown = Shown(groups, estimates[:, :-1], explained, ~hidden.ravel())
        candidates = explained.reshape(len(groups), self.causes, -1).all(axis=1) & shown.times
        return shown._replace(at_risk=await chains(pooled["risk steps"][:, groups], candidates, allow_empty=True))

    def _steps_of(self, pooled: Pooled, groups: Integers) -> Shared:
        return pooled["event steps"][:, (groups[:, None] * self.causes + np.arange(self.causes)).ravel()]

    async def rare_causes(self, party: Party, pooled: Pooled, groups: Integers) -> tuple[Bools, bool]:
        """The lines whose events are no safe group, or none, and whether any of those has some."""
        totals = self._steps_of(pooled, groups)[:, :, 0, len(self.times) + 1]
        (small,) = await screen(party, pooled["population"], ["The analysis"], totals)
        return small, (await occupied(party, totals[:, small]))[0]

    async def counts(self, party: Party, pooled: Pooled, shown: Shown) -> tuple[dict[str, Shared], int]:
        """Once the history has the job: the counts to release, and the bits of a bound on any sum of copies."""
        people_bits = _ROW_BITS[(await rule.enough_people(party, pooled["n"], 1 << np.array(_ROW_BITS[:-1]))).sum()]
        if party.approximation.affected:
            pooled = await party.sum(self.count_with_noise, groups=shown.groups, at_risk=shown.at_risk)
        totals = np.vstack([np.ones(len(shown.groups), np.bool_), shown.events.reshape(len(shown.groups), -1).T])
        shares = {
            "at risk": pooled["at risk"][shown.groups] * shown.at_risk,
            "totals": pooled["totals"][:, shown.groups] * totals,
        }
        return shares, people_bits + (COPY_BITS + _HEAVIER_BITS) * party.approximation.estimates

    def claims(self, shown: Shown) -> Iterator[Claim]:
        follow_up, time = self._follow_up, self._follow_up.stop.variables
        totals = shown.events.reshape(len(shown.groups), -1)
        for at, times, at_risk, events in zip(shown.groups.tolist(), shown.times, shown.at_risk, totals, strict=True):
            group = self.groups.group(at)
            yield Claim(group, follow_up.variables)
            for cause, counted in enumerate(events, 1):
                with_event = group.having(self._cause, [cause])
                yield from [Claim(with_event)] * bool(counted)
                yield Claim(with_event, time, partial=True)  # the events by a time are a sum of the time over them
            for when, counted in zip(self.times[times].tolist(), at_risk[times], strict=True):
                yield from self.claims_at(group, when, counted=bool(counted))
                yield from [Claim(group.having(follow_up.at_risk(when), [1]), time, hidden=True)] * (not counted)

    def claims_at(self, group: Group, when: float, *, counted: bool = False) -> Iterator[Claim]:
        """For an estimate at this time, and if it is `counted`, the number at risk."""
        follow_up, time = self._follow_up, self._follow_up.stop.variables
        yield Claim(group.having(follow_up.ended_by(when), [1]), follow_up.event.variables, partial=True)
        # An estimate nearly gives the number at risk, so that is a sum of whatever chose the people.
        risk_set = group.having(follow_up.at_risk(when), [1])
        yield Claim(risk_set, time) if counted else Claim(risk_set, group.selectors, partial=True)
        if self.plan.codebook.several_rows and counted:
            yield Claim(group.having(follow_up.person_at_risk(when), [1]), time)

    # At the analyst

    def read(self, released: Released, shown: Shown) -> Iterator[GroupCounts]:
        totals = shown.events.reshape(len(shown.groups), -1)
        for line, (at, counted) in enumerate(zip(shown.groups, shown.at_risk, strict=True)):
            (n, *events), at_risk = released.integers["totals"][:, line], released.integers["at risk"][line].copy()
            if released.approximation.affected:
                n = max(n, 1)
                events = np.diff(np.maximum(events, 0).cumsum().clip(0, n), prepend=0).tolist()
                if not self._follow_up.start:
                    at_risk[counted] = falling(at_risk[counted])
                at_risk = at_risk.clip(0, n)
            name = self.groups.names[at] if self.by else None
            yield GroupCounts(name, n, _where(totals[line], events), _where(counted, at_risk))

    def points(
        self,
        counted: GroupCounts,
        estimates: Floats,
        variances: Floats,
        shown: Bools,
        level: float,
        name: str = "survival",
        most: float = 1,
    ) -> Iterator[dict[str, Any]]:
        """The rows of one line, with its estimate under `name`. A hidden time has a row only if it was asked for."""
        for at, time in enumerate(self.times.tolist()):
            place = {"group": counted.group, "time": time}
            if shown[at]:
                interval = with_interval(estimates[at], variances[at], level, most)
                yield place | {"n_risk": counted.at_risk[at], name: estimates[at]} | interval
            elif self._given:
                yield place


def _where(shown: Bools, values: Sequence[int] | Array) -> list[int | None]:
    return [int(value) if each else None for each, value in zip(shown, values, strict=True)]
