"""Finds order statistics of pooled values, and leaves them shared. The group's size, and so each rank, stays secret.

Where a variable has few possible values, the sites share how many of their rows lie up to each, and the parties look
the rank up in secret. Nothing is opened then.

A longer range is first narrowed, after Aggarwal, Mishra and Pinkas (2004). The sites share their counts up to some
public cuts, and how many distinct values they have in each part. The parties find the part that holds the rank in
secret, and open it only if it holds more values than a short list takes, which is at least a safe group. It is then the
next range. Otherwise they learn only that the part is short of that. The sites share the lists of every part, padded,
and the parties pick the right part and the right value in secret. So nobody sees a range with less than a safe group.

A quantile lies between two neighbouring ranks. Among a few sites, only the lower is narrowed down. Each site's list
then ends with its first value beyond the part, and the upper rank is picked from the same lists. Those last values must
be compared with each other, so among many sites it is cheaper to search for each rank by itself.

The first counts do not depend on the guards' verdicts. So in a search for a few hundred ranks or fewer, they come with
the guards' own, and the parties take the first secret step while they check those. That step is dropped if the ranks
then get noise.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Integers
from protocols.consortium.policy import Policy
from protocols.descriptive.ranks.scales import AllFloats
from protocols.descriptive.ranks.selection import (
    COUNT_BITS,
    END,
    NUMBER,
    LookUp,
    Ranks,
    first_reached,
    from_list,
    negative,
    pooled_list,
)
from protocols.descriptive.ranks.sorted_values import CutValues, RankedVariable, SortedValues, up_to_each_value
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.mpc.comparison import is_negative, random_bits
from protocols.mpc.engine import Engine
from protocols.mpc.search import widen
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.encoding import Contribution, Encoding
from protocols.sharing.field import NARROW

PATH = "search path"
# The narrow field, with no room reserved for the largest consortium: `comparable_counts` makes it for the actual one.
_COMPARABLE = Encoding(COUNT_BITS, spare_bits=-9)
_COUNTS, _NUMBERS = Encoding(COUNT_BITS), Encoding(64)
MOST_PEOPLE = (1 << COUNT_BITS) - 1

# The more ranks are sought, the fewer the parts of a range, and the shorter a range that is looked up whole.
_PARTS_IN_ALL, _FEWEST_PARTS, _MOST_PARTS = 1536, 16, 64
_LOOKED_UP_IN_ALL, _SHORTEST_LOOKED_UP, _LONGEST_LOOKED_UP = 1 << 19, 1 << 7, 1 << 13
# A value that many sites have is on each one's list. A list's comparisons grow with the square of its length.
_MOST_SITES_LISTED, _LONGEST_LIST = 8, 64
_MOST_SITES_FOLLOWING = 6
_MOST_STARTED_EARLY = 512  # ranks. Those of groups that turn out to be empty or hidden are wasted work.


def comparable_counts(site: Site, counts: Any) -> Contribution:
    """Numbers of people whose pooled sums `Signs` can compare."""
    integers = np.atleast_1d(np.asarray(counts, np.int64))
    return Contribution(_COMPARABLE, integers, bool((integers <= MOST_PEOPLE // len(site.terms.sites)).all()))


class _Choice(NamedTuple):
    """Shared, by rank and part of its range."""

    chosen: Shared
    """Whether the part holds the rank."""
    full: Shared
    """Whether it does, and has more values than a list takes."""
    below: Shared
    """The rows before it."""

    def take(self, chosen: Any) -> _Choice:
        return _Choice(*(each[chosen] for each in self))


def _listed(policy: Policy, sites: int, safe_rows: int = 0) -> int:
    return max(policy.min_count, min(safe_rows, _LONGEST_LIST), min(sites + 1, _MOST_SITES_LISTED))


class OrderSearch(Part):
    """A range is a row of four integers: the column, the cell, and the numbers of its least and greatest value."""

    def __init__(self, plan: Plan, columns: Sequence[RankedVariable], cells: int, ranks: int) -> None:
        """For so many ranks in each cell of each column, in pairs. Flat arrays of ranks run in that order."""
        super().__init__(plan)
        self._columns, self._sorted, self._shape = columns, SortedValues(columns), (len(columns), cells, ranks)
        whole = [(at, cell, *each.scale.ends) for at, each in enumerate(columns) for cell in range(cells)]
        self._whole, count = np.array(whole, np.int64).reshape(-1, 4), math.prod(self._shape)
        self._long = self._too_long(self._whole, count)
        self.may_narrow = bool(self._long.any())
        self.starts_early = 0 < count <= _MOST_STARTED_EARLY and not plan.codebook.several_rows
        narrowed = max(ranks * int(self._long.sum()), 1)
        self._parts = min(max(_PARTS_IN_ALL // narrowed, _FEWEST_PARTS), _MOST_PARTS)

    def _together(self, sites: int) -> int:
        """How many ranks share a range. A grid's narrowed range is looked up, which needs each rank to be within it."""
        floats = all(isinstance(self._columns[at].scale, AllFloats) for at in self._whole[self._long, 0])
        return 2 if floats and sites <= _MOST_SITES_FOLLOWING else 1

    def _too_long(self, ranges: Integers, ranks: int) -> Bools:
        """To be looked up whole, in a search for so many ranks."""
        longest = min(max(_LOOKED_UP_IN_ALL // max(ranks, 1), _SHORTEST_LOOKED_UP), _LONGEST_LOOKED_UP)
        segments = self._segments(ranges)
        return np.asarray((_lengths(ranges) > longest) | (segments[:, 0] != segments[:, 1]), np.bool_)

    def _segments(self, ranges: Integers) -> Integers:
        """Of both ends."""
        return np.array([self._columns[each[0]].scale.segments(each[2:]) for each in ranges]).reshape(-1, 2)

    def _cuts(self, own: Sequence[int], parts: int) -> Integers:
        """From just below a range to its end. With no `parts`, each value is one. Spare parts are empty."""
        at, _, low, high = own
        if not parts:
            return np.arange(low - 1, high + 1)
        points = self._columns[at].scale.points(low, high, parts)
        return np.concatenate([[low - 1], points, np.full(parts - len(points), high)])

    # At a site

    def _cut(
        self, site: Site, ranges: Integers, parts: int, listed: int, *, beyond: bool = False
    ) -> Iterator[tuple[int, Integers, CutValues]]:
        """The ranges come in order of their columns. With `beyond`, a last part holds all greater values."""
        for at, own in itertools.groupby(ranges.tolist(), lambda each: each[0]):
            end = np.array(self._columns[at].scale.ends[1:] * beyond, np.int64)
            asked = [(each[1], np.append(self._cuts(each, parts), end)) for each in own]
            for (_, cuts), found in zip(asked, self._sorted.cut(site, at, asked, listed), strict=True):
                yield at, cuts, found

    def first_counts(self, site: Site) -> Shares:
        """For `first_steps`."""
        if not self.starts_early:
            return {}
        short = itertools.compress(self._columns, ~self._long[:: self._shape[1]])
        shares = _counts_of_values([up_to_each_value(site, each).ravel() for each in short])
        listed = _listed(site.policy, len(site.terms.sites))
        return shares | (self.count_parts(site, self._whole[self._long], listed) if self.may_narrow else {})

    @site_step
    def count_parts(self, site: Site, ranges: Integers, listed: int) -> Shares:
        found = [(cuts, each) for _, cuts, each in self._cut(site, ranges, self._parts, listed + 1)]
        distinct = [np.bincount(each.places(cuts)[0], minlength=self._parts) for cuts, each in found]
        return {
            "up to each cut": Contribution(_COUNTS, np.array([each.up_to for _, each in found])),
            "distinct": Contribution(_COUNTS, np.array(distinct)),
        }

    @site_step
    def close_in(self, site: Site, short: Integers, sparse: Integers, listed: int) -> Shares:
        """The counts up to each value of the `short` ranges, and the lists of each part of the `sparse` ones.

        A list counts its numbers from the start of its part, which makes them shorter to compare.
        """
        lists = np.zeros((len(sparse), self._parts, listed + 1, END + 1), object)
        for own, (at, cuts, found) in zip(
            lists, self._cut(site, sparse, self._parts, listed, beyond=True), strict=True
        ):
            parts, places = found.places(cuts)
            values = np.column_stack([found.values, self._columns[at].scale.segments(found.values), found.rows])
            inner, following = parts < self._parts, found.values.searchsorted(cuts[1:-1], "right")
            followed = np.flatnonzero(following < len(values))
            for part, place, taken in ((parts[inner], places[inner], inner), (followed, listed, following[followed])):
                own[part, place, :END] = values[taken].astype(object)
                own[part, place, NUMBER] -= cuts[part].astype(object) + 1
            own[np.arange(self._parts), np.bincount(parts[inner], minlength=self._parts), END] = 1
        lists = lists[:, :, : listed - 1 + self._together(len(site.terms.sites))]
        shares = _counts_of_values([each.up_to[1:] for *_, each in self._cut(site, short, 0, 0)])
        return shares | ({"lists": Contribution(_NUMBERS, lists)} if lists.size else {})

    # At the parties

    def first_steps(
        self, party: Party, pooled: Pooled, ranks: Ranks, margins: Shared
    ) -> list[Callable[[], Awaitable[list[Shared]]]]:
        """To run side by side, and beside the guards. They open nothing but masked values.

        The first also gives which of some other differences of counts are negative.
        """
        by_cell, together = ranks.reshape(-1, self._shape[2]), self._together(party.sites)

        async def look_up(*also: Shared) -> list[Shared]:
            short, (_, cells, _), groups = self._whole[~self._long], self._shape, self._columns[0].partition.size
            sizes, own = _lengths(short[::cells]).tolist(), by_cell.take(~self._long).reshape(-1, *self._shape[1:])
            tables, ends = [], (groups * each for each in itertools.accumulate(sizes))
            for at, (size, end) in enumerate(zip(sizes, ends, strict=True)):
                counts = pooled["up to each value"][end - groups * size : end].reshape(groups, size)
                # A last cell may hold everyone.
                tables.append((concatenate([counts, counts.sum(0)[None]])[:cells], own.take(at)))
            self._first_look_up = LookUp(tables)
            return await self._first_look_up.descend(party.engine, *also)

        async def choose(*also: Shared) -> list[Shared]:
            which = np.repeat(np.arange(self._long.sum()), self._shape[2] // together)
            own, listed = by_cell.take(self._long).reshape(-1), _listed(party.policy, party.sites)
            self._first_choice, signs = await _choose(party, pooled, which, own.take(np.s_[::together]), listed, *also)
            return signs

        first, *other = [choose] * self.may_narrow + [look_up] * (not self._long.all())
        return [lambda: first(margins), *other]

    async def find(self, party: Party, ranks: Ranks, wanted: Bools, safe_rows: int, *, started: bool) -> Shared:
        """By attribute of `selection`, the value at each rank that is `wanted`. `safe_rows` hold a safe group.

        If `started`, these are the ranks that `first_steps` had.
        """
        await party.require_guards()
        ranges, long = self._whole.repeat(self._shape[2], axis=0), self._long.repeat(self._shape[2])
        rest, together = wanted & long if started else wanted, self._together(party.sites)
        first = self._first_choice.take(wanted[long][::together]) if started and rest.any() else None
        listed, count = _listed(party.policy, party.sites, safe_rows), int(wanted.sum())

        async def search() -> Shared:
            own = ranks.take(rest).reshape(-1, together)
            return await self._search(party, ranges[rest][::together], own, count, listed, first)

        async def look_up() -> Shared:
            return (await self._looked_up(party.engine, self._first_look_up, ranges[~long]))[:, wanted[~long]]

        sought = [np.flatnonzero(each) for each in (rest, wanted & ~rest)]
        found: list[Shared] = await party.together(*itertools.compress([search, look_up], map(len, sought)))
        return concatenate(found, axis=1)[:, np.argsort(np.concatenate(sought))]

    async def _narrow(
        self, party: Party, ranges: Integers, ranks: Ranks, count: int, listed: int, first: _Choice | None
    ) -> list[tuple[Integers, _Choice]]:
        """Changes the ranges until each is short or sparse. Returns the sparse ones' places and choices."""
        stops, active = [], np.flatnonzero(self._too_long(ranges, count))
        while active.size:
            party.progress("searching for quantiles")
            if first:
                choice, first = first.take(active), None
            else:
                distinct, which = np.unique(ranges[active], axis=0, return_inverse=True)
                pooled = await party.sum(self.count_parts, ranges=distinct, listed=listed)
                choice, _ = await _choose(party, pooled, which.ravel(), ranks.take((active, 0)), listed)
            opened = await party.engine.reveal(PATH, choice.full) == 1
            stop = ~opened.any(axis=1)
            stops.append((active[stop], choice.take(stop)))
            for row, part in zip(active := active[~stop], np.nonzero(opened)[1], strict=True):
                ranges[row, 2:] = self._cuts(ranges[row].tolist(), self._parts)[part : part + 2] + np.array([1, 0])
            if ranks.denominators.shape[1] == 1:  # or the upper rank may lie beyond the range, and only lists reach it
                active = active[self._too_long(ranges[active], count)]
        return stops

    async def _search(
        self, party: Party, ranges: Integers, ranks: Ranks, count: int, listed: int, first: _Choice | None
    ) -> Shared:
        """Narrows each range for the first of its row of ranks, and then closes in on them all."""
        engine, together = party.engine, ranks.denominators.shape[1]
        bits = int(self._too_long(ranges, count).sum()), self._parts
        stops, *masks = await party.together(
            lambda: self._narrow(party, ranges, ranks, count, listed, first),
            *[lambda: random_bits(engine, bits, NARROW, _COUNTS.field)] * bool(bits[0]),
        )
        stopped = np.concatenate([np.zeros(0, np.intp), *(each for each, _ in stops)])
        sparse = np.isin(np.arange(len(ranges)), stopped)

        async def widened() -> Shared:
            narrow = concatenate([each.chosen for _, each in stops])
            return await widen(engine, narrow, _COUNTS.field, [each[: len(narrow)] for each in masks[0]])

        short, which_short = np.unique(ranges[~sparse], axis=0, return_inverse=True)
        distinct, which = np.unique(ranges[stopped], axis=0, return_inverse=True)
        pooled, *chosen = await party.together(
            lambda: party.sum(self.close_in, short=short, sparse=distinct, listed=listed),
            *[widened] * bool(stopped.size),
        )
        sizes, starts = short[:, 3] - short[:, 2] + 1, np.zeros(len(ranges), np.intp)
        starts[~sparse] = (np.cumsum(sizes) - sizes)[which_short.ravel()]
        # Ranges are padded to the longest of their batch, so those of a like length go together.
        kinds = np.array([(length.bit_length() + 1) // 2 for length in _lengths(ranges)])
        batches = [np.flatnonzero((kinds == kind) & ~sparse) for kind in np.unique(kinds[~sparse])]

        def table(batch: Integers) -> tuple[Shared, Ranks]:
            last = (ranges[batch, 3] - ranges[batch, 2])[:, None]
            places = starts[batch, None] + np.minimum(np.arange(last.max() + 1), last)
            return pooled["up to each value"][places], ranks.take(batch)

        tasks = []
        if batches:
            look_up, own = LookUp(list(map(table, batches))), ranges[np.concatenate(batches)]
            tasks.append(functools.partial(self._looked_up, engine, look_up, own.repeat(together, axis=0)))
        if stopped.size:
            lists, below = pooled.each("lists")[:, which.ravel()], concatenate([each.below for _, each in stops])
            tasks.append(
                functools.partial(self._pick, engine, ranges[stopped], ranks.take(stopped), lists, chosen[0], below)
            )
        found: list[Shared] = (await party.together(party.settle_flags, *tasks))[1:]
        by_range = concatenate([each.reshape(END, -1, together) for each in found], axis=1)
        return by_range[:, np.argsort(np.concatenate([*batches, stopped]))].reshape(END, -1)

    async def _looked_up(self, engine: Engine, look_up: LookUp, ranges: Integers) -> Shared:
        places, rows = await look_up.finish(engine)
        return stack([places + ranges[:, 2], Shared.public(rows.field, self._segments(ranges)[:, 0]), rows])

    async def _pick(
        self, engine: Engine, ranges: Integers, ranks: Ranks, lists: Shared, chosen: Shared, below: Shared
    ) -> Shared:
        """From every site's list of the `chosen` part."""
        cuts = np.array([self._cuts(each, self._parts) for each in ranges.tolist()]).astype(object)
        sites, count, parts, *rest = lists.shape
        by_part = lists.rearranged(lambda each: np.moveaxis(each, 0, 2).reshape(count, parts, -1))
        own = (await engine.reduce(chosen[:, None] @ concatenate([by_part, below[..., None]], axis=2)))[:, 0]
        by_site = own[:, :-1].rearranged(lambda each: each.reshape(count, sites, *rest).swapaxes(0, 1))
        followed = ranks.denominators.shape[1] - 1
        values = await pooled_list(engine, by_site[:, :, : rest[0] - followed])
        later = by_site[: sites * followed, :, -1].rearranged(lambda each: each.swapaxes(0, 1))
        ends = np.array([self._columns[at].scale.ends[1] for at in ranges[:, 0]], object)
        longest = (ends - cuts[:, 0] if followed else np.diff(cuts)).max()
        found = await from_list(engine, ranks, values, later, int(longest).bit_length(), own[:, -1])
        return concatenate([found[:1] + (chosen * (cuts[:, :-1] + 1)).sum(1)[:, None], found[1:]])


def _counts_of_values(tables: Sequence[Integers]) -> Shares:
    return {"up to each value": Contribution(_COUNTS, np.concatenate(tables))} if tables else {}


def _lengths(ranges: Integers) -> Array:
    """That of a range of floats can pass 2**63."""
    return np.asarray(ranges[:, 3].astype(object) - ranges[:, 2] + 1)


async def _choose(
    party: Party, pooled: Pooled, which: Integers, ranks: Ranks, listed: int, *margins: Shared
) -> tuple[_Choice, list[Shared]]:
    """From what `count_parts` gave. `which` has each rank's range. Also finds which `margins` are negative."""
    counts = pooled["up to each cut"][which]
    (reached, *signs), full = await party.together(
        lambda: negative(party.engine, [ranks.shortfall(counts[:, 1:-1]), *margins], ranks.bits),
        lambda: is_negative(party.engine, listed - pooled["distinct"], (party.sites * (listed + 1)).bit_length()),
    )
    chosen = first_reached(reached)
    return _Choice(chosen, await party.engine.multiply(chosen, full.repeated(which)), counts[:, :-1]), signs
