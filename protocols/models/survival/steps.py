"""What every curve shows of its people: its times, its numbers at risk, and each group's size and events.

A curve is known to the analyst only at some times, and the people between two of them are a step. A line is one
group's curve for one cause. Among the times of the risk table, each line has a chain whose steps are safe groups, and
each group another chain for its numbers at risk. Unless the times are given, the `ladder` then cuts those steps finer.
An analysis adds the estimates at the times shown, and whatever guards they need besides.

A number at risk is most often hidden because a few people were censored since the last one shown. That last one, less
the events of the steps in between, is then nearly right. It holds nothing of the few, and stands in for the hidden one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.descriptive.ranks.search import comparable_counts
from protocols.disclosure.groups import decide, fewest_people, group_sizes, largest_cap, occupied, screen, small
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.suppression import hide_in_line
from protocols.errors import InvalidRequest
from protocols.formula.factors import Factor, Quantity, Split
from protocols.job.analysis import Part, Plan, Released, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.people import Group
from protocols.job.site import Site
from protocols.models.noise import count_noise
from protocols.models.survival import curves
from protocols.models.survival.at_risk import numbers_at_risk
from protocols.models.survival.curve_noise import falling, noise_variances
from protocols.models.survival.curve_reports import AtRisk, SurvivalPoint, with_interval
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.groups import COPY_BITS, Groups
from protocols.models.survival.ladder import TABLE_TIMES, Candidates, Ladder, covered
from protocols.models.survival.landmarks import ROUND_TIMES, between, choose_chains, events_by, latest, step_sizes
from protocols.models.survival.risk_sets import Copies
from protocols.mpc.comparison import Signs
from protocols.mpc.membership import Run
from protocols.mpc.shared import Shared
from protocols.rows import Block
from protocols.sharing.encoding import counts

MOST_TIMES = 200
MOST_ROWS = 2_500
_MOST_STEPS, _MOST_STEPS_IN_ALL = 60, 180
"""By default, in a line and in all groups. A plot shows no more, and each makes the history's later tests slower."""
_PEOPLE_FOR_ROOM = 100
_ROW_BITS = (10, 14, 18, 22, 30)
"""The precision depends on the number of rows. The parties learn only the first of these powers of two above it."""
_HEAVIER_BITS = 3  # by which the sum of the weights may exceed the rows

Times = Annotated[
    tuple[float, ...] | None,
    Field(
        min_length=1,
        max_length=MOST_TIMES,
        description="In the unit of the time variable. The default is round times, as fine as the events allow.",
    ),
]


class Shown(NamedTuple):
    """What is released, for the groups that have people. Their lines follow each other, cause by cause."""

    groups: Integers
    estimates: Bools
    """By line and time."""
    at_risk: Bools
    """By group and time of the risk table."""
    events: Bools
    """By line."""
    times: Floats
    tabled: Bools
    """Which times are those of the risk table."""
    about: Bools
    """Like `at_risk`: where a number stands in for a hidden one."""
    margin: int = 0
    """By which those can be off."""

    @property
    def estimated(self) -> Bools:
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
    table: dict[float, AtRisk]
    """By time."""


class Steps(Part):
    def __init__(
        self,
        plan: Plan,
        follow_up: FollowUp,
        times: Sequence[float] | None,
        cause: Split | None = None,
        needs: Sequence[Factor] = (),
        *,
        cut_by_censored: bool = False,
    ) -> None:
        """Level 0 of `cause` is censored. People who lack one of `needs` are left out.

        With `cut_by_censored`, the censored must be many on each side of a cut, and not only all who leave.
        """
        super().__init__(plan)
        if follow_up.by_site:
            raise InvalidRequest("A curve for each site would show that site's values. Take out strata(site).")
        self.follow_up, self._cause, self._given = follow_up, cause or follow_up.event, bool(times)
        self.grid, self.causes = follow_up.grid, len(self._cause.levels) - 1
        self.by = tuple(dict.fromkeys((*follow_up.groups(), *follow_up.strata)))
        self.groups = Groups(plan, follow_up, self.by, needs=(self._cause, *needs))
        if (len(set(times)) if times else TABLE_TIMES) * len(self.groups.names) * self.causes > MOST_ROWS:
            raise InvalidRequest(f"The result would have more than {MOST_ROWS:,} rows. Ask for fewer groups or times.")
        follow_up.check_slots(len(self.groups.names) * self.causes, "curves")
        self._cut_by_censored = cut_by_censored
        self._use(Candidates.given(np.unique(times or ())))

    @functools.cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self.follow_up)

    def _use(self, candidates: Candidates) -> None:
        self.times, self.tabled, self._sides = candidates
        self.up_to = self.grid.points_up_to(self.times)

    def _end_at(self, end: float) -> None:
        most = min(_MOST_STEPS, _MOST_STEPS_IN_ALL // len(self.groups.names))
        self._use(self._ladder.before(end, max(most, 1)))

    # At a site

    def declare(self, site: Site) -> Shares:
        sets = self.sets = self.groups.risk_sets(site)
        self._events = sets.exits_by(self._cause)
        shares = self.groups.declare(site)
        if self._given:
            return shares | self._count(site)
        events = self._events[1:].sum(axis=(0, 1))[None]
        running = events_by(events, self.grid.points_up_to(self._ladder.ends))[0]
        return shares | {"later events": group_sizes(site.policy, running[-1] - running[1:-1])}

    @site_step
    def count_up_to(self, site: Site, end: float) -> Shares:
        self._end_at(end)
        return self._count(site)

    def _count(self, site: Site) -> Shares:
        sets, people, rows = self.sets, self.groups.sizes(site), self.groups.rows(site)
        by_line = self.events_of_each_cause().reshape(-1, sets.shape[1])
        events = events_by(by_line, self.up_to[self.tabled])
        by_group = events.reshape(len(people), self.causes, -1)
        # Those still free of any event are a group too. A round time also leaves enough events for the time after it.
        rest = (people[:, None] - by_group.sum(axis=1)).repeat(self.causes, axis=0)
        leaving = self._events[0] if self._cut_by_censored else self._events.sum(axis=0)
        room = self.room(site)
        steps = np.stack(np.broadcast_arrays(between(events), rest[:, None]), axis=1)
        if not self._given:
            exits = events_by(self._events.sum(axis=0), self.up_to[self.tabled]).repeat(self.causes, axis=0)
            sizes = np.minimum(between(events), between(exits) // room).astype(np.int64)
            steps[:, 0, :, :-1], steps[:, 1, :, :-1] = sizes[..., :-1], sizes[:, None, :-1, -1]
        self._at_risk, risk_steps = numbers_at_risk(sets, self.times[self.tabled])
        self._totals = np.vstack([rows, by_group[..., -1].T])

        def on_each_side(table: Integers) -> Integers:
            return np.diff(events_by(table, self._sides.ravel())[:, 1:-1].reshape(len(table), -1, 3))

        left = on_each_side(leaving)
        cuts = np.minimum(on_each_side(by_line), left.repeat(self.causes, axis=0) // room).astype(np.int64)[
            :, ~self.tabled
        ]
        return {
            "event steps": step_sizes(site.policy, steps),
            "risk steps": step_sizes(site.policy, risk_steps),
            "cuts": group_sizes(site.policy, cuts),
            "leaving": group_sizes(site.policy, left),
            "at risk": counts(self._at_risk),
            "totals": counts(self._totals),
            "n": comparable_counts(site, rows.sum()),
            "staying": comparable_counts(site, np.column_stack([people, self._at_risk])),
            "events so far": comparable_counts(site, events_by(by_line, self.up_to)),
        }

    def room(self, site: Site) -> float:
        """How many of a site's people must leave in a default step for each that the rule on safe groups counts.

        With twice as many, later curves can divide a step in other ways. A small study has none to spare.
        """
        if self._given or not site.policy.check_differencing:
            return 1
        return min(max(site.people.count(self.groups.population) / _PEOPLE_FOR_ROOM, 1), 2)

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

    def copies(self, site: Site, shown: Shown, *finer: Split, weights: Quantity | None = None) -> Copies | None:
        """Each row's secret weight, if the estimates are to be approximate. Every step has noise of its own."""
        passed = np.zeros((len(self.groups.names), len(self.times) + 1), np.intp)
        passed[shown.groups, 1:] = shown.estimated.cumsum(axis=1)
        grid, stop, group_of, up_to = self.follow_up.grid, self.follow_up.stop, self.groups.compared.codes, self.up_to

        def codes(block: Block) -> Array:
            ends = np.searchsorted(up_to, grid.positions(stop.values(block)), "right")
            return np.asarray(passed[group_of(block), ends])

        step = Split("the step of the curve", stop.variables, tuple(map(str, range(passed.max() + 1))), codes)
        return self.groups.copies(site, step, *finer, *[self._cause] * (self.causes > 1), weights=weights)

    # At the parties

    async def screen(self, party: Party, declared: Pooled) -> Integers:
        """The groups that have people. This also settles the times."""

        async def over() -> Bools:
            later = [] if self._given else [small(party.policy, declared["later events"])]
            return (await decide(party, "verdict: small groups", *later))[0] if later else np.zeros(0, np.bool_)

        present, few_later = await party.together(lambda: self.groups.check(party, declared), over)
        self._population, self._pooled = declared["population"], declared
        if not self._given:
            self._end_at(end := float(self._ladder.ends[few_later.argmax()]))
            self._pooled = await party.sum(self.count_up_to, end=end)
        return np.flatnonzero(present)

    async def choose(
        self, party: Party, groups: Integers, thin: Callable[[Integers, Bools], Awaitable[Bools]] | None = None
    ) -> Shown:
        """`thin` takes the groups and their times, and drops those that fail an analysis's own guards.

        Such a curve can move where nobody has the event, so none of its steps may be empty.
        """
        # Only `counts` opens these, once the history has the job.
        bounds = self._pooled["n"] - (1 << np.array(_ROW_BITS[:-1]))
        both = await party.together(
            lambda: self._choose(party, groups, thin), lambda: Signs(party.engine).secretly_negative(bounds)
        )
        shown: Shown = both[0]
        self._fewer_rows = both[1]
        return shown

    async def _choose(
        self, party: Party, groups: Integers, thin: Callable[[Integers, Bools], Awaitable[Bools]] | None
    ) -> Shown:
        chains, tabled = functools.partial(choose_chains, party, self._population), self.tabled
        steps, cuts = (self._of_lines(name, groups) for name in ("event steps", "cuts"))
        # The last candidate is the end of all follow-up. It stands for the total of events, and gives way to any time.
        end = np.arange(tabled.sum() + 1) == tabled.sum()

        async def small_sides() -> list[Bools]:
            leaving = self._pooled["leaving"][:, groups if covering else groups[:0]]
            tests = [small(party.policy, each) for each in (cuts, leaving)]
            return [np.asarray(each.any(axis=2)) for each in await decide(party, "verdict: small groups", *tests)]

        covering = not self._given and len(groups) > 1 and party.policy.check_differencing
        chain, (unsafe, few_leave) = await party.together(
            lambda: chains(steps, np.tile(~end, (steps.shape[1], 1)), allow_empty=self._given and not thin), small_sides
        )
        estimates = np.zeros((len(chain), len(tabled)), np.bool_)
        estimates[:, tabled], estimates[:, ~tabled] = chain[:, :-1], ~unsafe
        if thin:
            estimates = await thin(groups, estimates)
        if covering:
            by_group = np.asarray(estimates.reshape(len(groups), self.causes, -1).any(axis=1))
            estimates &= covered(by_group, few_leave).repeat(self.causes, axis=0)
        chain[:, :-1] = estimates[:, tabled]
        last = chain & (chain.cumsum(axis=1) == chain.sum(axis=1, keepdims=True))
        (at_risk, about), totals = await party.together(
            lambda: self._risk_table(party, groups, estimates), lambda: chains(steps, last | end, allow_empty=True)
        )
        hidden = ~totals[:, -1].reshape(len(groups), -1)
        for axis in (0, 1):
            hidden = np.apply_along_axis(lambda unsafe: hide_in_line(unsafe).hidden, axis, hidden)
        return Shown(groups, estimates, at_risk, ~hidden.ravel(), self.times, tabled, about, _margin(party))

    async def _risk_table(self, party: Party, groups: Integers, estimates: Bools) -> tuple[Bools, Bools]:
        """The numbers at risk that are shown, and those for which another stands in."""
        # Two numbers at risk differ by the events of all causes, so each cause must have a step between them.
        by_group = estimates.reshape(len(groups), self.causes, -1)
        explained = by_group
        if self.causes > 1:
            rare, few = await self.rare_causes(party, groups)
            explained = explained | (rare & (not few)).reshape(len(groups), -1, 1)
        wanted = explained = np.asarray(explained.all(axis=1) & by_group.any(axis=1))[:, self.tabled]
        if not self._given:
            # Where a step is lacking, the censored must be many enough to hide its events.
            wanted = np.tile(_up_to_the_last(estimates)[self.tabled], (len(groups), 1))
        steps = self._pooled["risk steps"][:, groups]
        exact = await choose_chains(party, self._population, steps, wanted, allow_empty=(wanted == explained).all())
        about = wanted & ~exact
        if about.any():
            about[about] = await self._stand_ins(party, groups, by_group, exact, about)
        return exact, about

    async def _stand_ins(self, party: Party, groups: Integers, estimates: Bools, exact: Bools, holes: Bools) -> Bools:
        """Which holes have a stand-in that is close, where neither it nor the true number is small."""
        policy, margin, (lines, columns) = party.policy, _margin(party), np.nonzero(holes)
        own, causes, base = groups[lines], np.arange(self.causes)[:, None], latest(exact)[lines, columns]
        ends, steps = np.append(0, np.flatnonzero(self.tabled) + 1), latest(estimates)
        until, since = (
            self._pooled["events so far"][own * self.causes + causes, steps[lines, causes, ends[at]]].sum(0)
            for at in (columns + 1, base)
        )
        near = self._pooled["staying"][own, base] - (until - since)
        self._near = near.spread(holes.shape, holes)
        close, few, nearly_few = await decide(
            party,
            "verdict: small groups",
            [Run(near - self._pooled["staying"][own, columns + 1], range(-margin, margin + 1))],
            small(policy, self._pooled["risk steps"][:, own, 0, columns + 1]),
            [Run(near, range(-margin, fewest_people(policy)))],
        )
        return close & ~few & ~nearly_few

    def _of_lines(self, name: str, groups: Integers) -> Shared:
        return self._pooled[name][:, (groups[:, None] * self.causes + np.arange(self.causes)).ravel()]

    async def rare_causes(self, party: Party, groups: Integers) -> tuple[Bools, bool]:
        """The lines whose events are no safe group, or none, and whether any of those has some."""
        totals = self._of_lines("event steps", groups)[:, :, 0, self.tabled.sum() + 1]
        (rare,) = await screen(party, self._population, ["The analysis"], totals)
        return rare, (await occupied(party, totals[:, rare]))[0]

    async def counts(self, party: Party, shown: Shown) -> tuple[dict[str, Shared], int]:
        """Once the history has the job: the counts to release, and the bits of a bound on any sum of copies."""
        pooled, at_risk, shares = self._pooled, shown.at_risk, {}
        people_bits = _ROW_BITS[(await party.engine.reveal("verdict: ranks", self._fewer_rows) == 0).sum()]
        if party.approximation.affected:
            at_risk = at_risk | shown.about
            pooled = await party.sum(self.count_with_noise, groups=shown.groups, at_risk=at_risk)
        elif shown.about.any():
            shares["about"] = self._near * shown.about
        totals = np.vstack([np.ones(len(shown.groups), np.bool_), shown.events.reshape(len(shown.groups), -1).T])
        shares["at risk"] = pooled["at risk"][shown.groups] * at_risk
        shares["totals"] = pooled["totals"][:, shown.groups] * totals
        return shares, people_bits + (COPY_BITS + _HEAVIER_BITS) * party.approximation.estimates

    def claims(self, shown: Shown) -> Iterator[Claim]:
        follow_up, time = self.follow_up, self.follow_up.stop.variables
        totals, table = shown.events.reshape(len(shown.groups), -1), shown.times[shown.tabled]
        for line, (at, estimated) in enumerate(zip(shown.groups.tolist(), shown.estimated, strict=True)):
            group, counted = self.groups.group(at), shown.at_risk[line]
            yield Claim(group, follow_up.variables)
            for cause, has_total in enumerate(totals[line], 1):
                with_event = group.having(self._cause, [cause])
                yield from [Claim(with_event)] * bool(has_total)
                yield Claim(with_event, time, partial=True)  # the events by a time are a sum of the time over them
            for when in shown.times[estimated].tolist():
                yield from self.claims_at(group, when)
            for when in table[counted].tolist():
                yield Claim(group.having(follow_up.at_risk(when), [1]), time)
                if self.plan.codebook.several_rows:
                    yield Claim(group.having(follow_up.person_at_risk(when), [1]), time)
            for when in table[~counted & (estimated[shown.tabled] | shown.about[line])].tolist():
                yield Claim(group.having(follow_up.at_risk(when), [1]), time, hidden=True)

    def claims_at(self, group: Group, when: float) -> Iterator[Claim]:
        """For an estimate at this time."""
        follow_up = self.follow_up
        yield Claim(group.having(follow_up.ended_by(when), [1]), follow_up.event.variables, partial=True)
        # An estimate nearly gives the number at risk, so that is a sum of whatever chose the people.
        yield Claim(group.having(follow_up.at_risk(when), [1]), group.selectors, partial=True)

    def sides_of(self, group: Group, when: float) -> tuple[Group, Group]:
        """Those who have had the event by this time, and those who are at risk at it."""
        follow_up = self.follow_up
        ended = group.having(follow_up.ended_by(when), [1])
        return ended.having(follow_up.event, [1]), group.having(follow_up.at_risk(when), [1])

    # At the analyst

    def recall(self, fields: Sequence[Any]) -> Shown:
        """From a release. One of version 0.1 names no times, and has them all in its risk table."""
        groups, estimates, at_risk, events, *rest = fields
        times = self.times if self._given else self.grid.round_times(ROUND_TIMES)
        return Shown(
            groups, estimates, at_risk, events, *rest or (times, np.ones(len(times), np.bool_), at_risk & False)
        )

    def read(self, released: Released, shown: Shown) -> Iterator[GroupCounts]:
        totals, noisy = shown.events.reshape(len(shown.groups), -1), bool(released.approximation.affected)
        table, listed = shown.times[shown.tabled].tolist(), self._given | _up_to_the_last(shown.estimates)[shown.tabled]
        for line, (at, exact, about) in enumerate(zip(shown.groups, shown.at_risk, shown.about, strict=True)):
            (n, *events), at_risk = released.integers["totals"][:, line], released.integers["at risk"][line].copy()
            if noisy:
                n = max(n, 1)
                events = np.diff(np.maximum(events, 0).cumsum().clip(0, n), prepend=0).tolist()
                if not self.follow_up.start:
                    at_risk[exact | about] = falling(at_risk[exact | about])
                at_risk = at_risk.clip(0, n)
            elif about.any():
                at_risk[about] = released.integers["about"][line, about]
            name, margin = self.groups.names[at] if self.by else None, None if noisy else shown.margin
            cells = zip(table, _where(exact, at_risk), _where(about, at_risk), strict=True)
            rows = {
                time: AtRisk(group=name, time=time, n_risk=known, about=near, margin=None if near is None else margin)
                for time, known, near in itertools.compress(cells, listed)
            }
            yield GroupCounts(name, n, _where(totals[line], events), rows)

    def survival(
        self, released: Released, shown: Shown, level: float
    ) -> Iterator[tuple[GroupCounts, list[SurvivalPoint]]]:
        """Each group of a release that has a Kaplan-Meier curve's `survival` and `variance`."""
        integers, noise = released.integers, released.approximation
        estimates, variances = curves.read(integers["survival"], integers["variance"], released)
        for counted, own, spread, mask in zip(
            self.read(released, shown), estimates, variances, shown.estimates, strict=True
        ):
            if noise.estimates:
                spread[mask] += noise.variance * noise_variances(own[mask], spread[mask])
            yield (
                counted,
                [SurvivalPoint(**each) for each in self.points(counted, shown.times, own, spread, mask, level)],
            )

    def points(
        self,
        counted: GroupCounts,
        times: Floats,
        estimates: Floats,
        variances: Floats,
        shown: Bools,
        level: float,
        name: str = "survival",
        most: float = 1,
    ) -> Iterator[dict[str, Any]]:
        """The rows of one line, with its estimate under `name`. A hidden time has a row only if it was asked for."""
        for at, time in enumerate(times.tolist()):
            place = {"group": counted.group, "time": time}
            if shown[at]:
                interval = with_interval(estimates[at], variances[at], level, most)
                n_risk = counted.table[time].n_risk if time in counted.table else None
                yield place | {"n_risk": n_risk, name: estimates[at]} | interval
            elif self._given:
                yield place


def _margin(party: Party) -> int:
    return 2 * largest_cap(party.policy) - 1


def _up_to_the_last(estimates: Bools) -> Bools:
    """The times up to the last that any line shows."""
    return np.asarray(estimates[:, ::-1].sum(axis=0).cumsum()[::-1] > 0)


def _where(shown: Bools, values: Sequence[int] | Array) -> list[int | None]:
    return [int(value) if each else None for each, value in zip(shown, values, strict=True)]
