"""A site's sums over the people who are at risk, and over those who have the event, at each point of the time grid.

A slot is one point of the grid in one line: a stratum or a group. Arrays run over all slots, line after line.

No array here runs over a site's rows. A `Timeline` places one block of rows in their slots, and each pass adds it
to tables by slot, wherever the rows lie. What is at risk in a slot then follows from what leaves and enters.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.consortium.policy import Policy
from protocols.disclosure.concentration import not_one
from protocols.formula.factors import Quantity, Split
from protocols.job.people import Partition
from protocols.job.site import Site
from protocols.models.survival.follow_up import FollowUp, TimeGrid
from protocols.rows import Block, Pieces
from protocols.sharing.encoding import COUNTS, Contribution, Encoding

Copies = Callable[[Block], Floats]
"""For how many rows each row of a block stands."""
_Piece = TypeVar("_Piece")


def encoding_in(field_bits: int, integer_bits: int, fraction_bits: int = 0) -> Encoding:
    """An encoding that lands in the field of a secret computation."""
    return Encoding(integer_bits, fraction_bits, field_bits - Encoding(integer_bits, fraction_bits).pooled_bits)


def counts_in(field_bits: int, counts: Integers) -> Contribution:
    return Contribution(encoding_in(field_bits, COUNTS.integer_bits), counts.astype(np.int64))


def not_a_few_events(policy: Policy) -> float:
    """The floor on the effective number of events behind an estimate. Those with nothing to compare do not count."""
    return max((policy.min_count + 1) / 2, not_one(policy))


class Stays(NamedTuple):
    """Where the rows of a block are at risk."""

    block: Block
    entries: Integers | None
    """The first slot of each, with delayed entry."""
    exits: Integers
    """The last."""
    events: Bools


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Places rows in slots. It holds no rows, and so can travel to a site's own workers."""

    grid: TimeGrid
    start: Quantity | None
    stop: Quantity
    event: Split
    line_of: Callable[[Block], Integers]
    lines: int
    never_leaving: Split | None = None
    """The rows that meet this condition stay at risk to the end."""

    @classmethod
    def of(cls, follow_up: FollowUp, line_of: Callable[[Block], Integers], lines: int) -> Timeline:
        return cls(follow_up.grid, follow_up.start, follow_up.stop, follow_up.event, line_of, lines)

    @property
    def slots(self) -> int:
        return self.lines * self.grid.size

    def __call__(self, block: Block) -> Stays:
        grid, entries = self.grid, None
        stops, firsts = grid.positions(self.stop.values(block)), self.line_of(block) * grid.size
        if self.start:
            entries = firsts + np.minimum(grid.points_up_to(self.start.values(block)), stops)
        if self.never_leaving:
            stops[self.never_leaving.codes(block) == 1] = grid.size - 1
        return Stays(block, entries, firsts + stops, self.event.codes(block) == 1)

    def remaining(self, leaving: Array, entering: Array | None) -> Array:
        """What is at risk in each slot, from what leaves after it and what enters at it."""
        changes = leaving.reshape(-1, self.lines, self.grid.size).copy()
        if entering is not None:
            changes[..., :-1] -= entering.reshape(changes.shape)[..., 1:]
        return changes[..., ::-1].cumsum(axis=-1)[..., ::-1].reshape(leaving.shape)

    def while_at_risk(self, values: Floats) -> Callable[[Stays], Floats]:
        """A function that gives, for each row, the sums of `values` over the slots in which it is at risk."""
        sizes = abs(values[values != 0])
        quanta = _quanta(sizes.max(initial=0), sizes.min(initial=1), self.slots) if self.start else []
        parts = list(_exact_parts(values, quanta))
        running = [part.reshape(-1, self.grid.size).cumsum(axis=1).reshape(values.shape) for part in parts]
        earlier = list(map(np.subtract, running, parts)) if self.start else []

        def sums(stays: Stays) -> Floats:
            found = [each.take(stays.exits, axis=-1) for each in running]
            if stays.entries is not None:
                for own, each in zip(found, earlier, strict=True):
                    own -= each.take(stays.entries, axis=-1)
            return np.asarray(functools.reduce(np.add, found))

        return sums


class SlotSums:
    """Several values of each row, added up by the slots at which it enters and leaves.

    With delayed entry a risk set is a difference of two running sums, which could lose all its digits. So values are
    cut into parts that add up with no rounding (Rump, Ogita and Oishi, 2008), down to the `least` that matters.
    """

    def __init__(
        self,
        timeline: Timeline,
        pieces: Pieces[_Piece],
        terms: Callable[[_Piece], tuple[Stays, Iterable[Floats | float]]],
        count: int,
        peak: float = 0,
        least: float = 1,
        rows: int = 0,
    ) -> None:
        """`terms` gives a piece's stays and its `count` values. None exceeds `peak`, in any of the site's `rows`."""
        slots, late = timeline.slots, timeline.start is not None
        quanta = _quanta(peak, least, rows) if late else []

        def add(piece: _Piece, tables: Floats) -> None:
            stays, values = terms(piece)
            ends = stays.exits + slots * stays.events
            for own, each in zip(tables, values, strict=True):
                for table, part in zip(own, _exact_parts(each, quanta), strict=True):
                    np.add.at(table, ends, part)
                    if stays.entries is not None:
                        np.add.at(table[2 * slots :], stays.entries, part)

        (tables,) = pieces.add_up(add, (count, len(quanta) + 1, (2 + late) * slots))
        self._timeline, self._tables = timeline, tables.reshape(count, -1, 2 + late, slots).transpose(2, 1, 0, 3)

    def leaving(self) -> Floats:
        """The sums over those who are censored, and then over those with the event, by value and slot."""
        return np.asarray(self._tables[:2].sum(axis=1))

    def totals(self) -> Floats:
        """The sums over those at risk, and then over those with the event, by value and slot."""
        censored, events, *entering = self._tables
        at_risk = self._timeline.remaining(censored + events, entering[0] if entering else None)
        return np.stack([at_risk.sum(axis=0), events.sum(axis=0)])


class RiskSets:
    """The counts of some of a site's rows, by slot."""

    def __init__(self, timeline: Timeline, site: Site, members: Bools) -> None:
        self.timeline, self.shape, self.slots = timeline, (timeline.lines, timeline.grid.size), timeline.slots
        self.stays, self.remaining = Pieces(site.rows, members, timeline), timeline.remaining
        self._sums: dict[Copies | None, SlotSums] = {}
        self.leaving: Integers = self._add_up(None).leaving()[:, 0].astype(np.int64)
        """Those who are censored, and then those with the event."""
        self.event_counts: Integers = self.leaving[1]

    @classmethod
    def of(cls, follow_up: FollowUp, site: Site, lines: Partition) -> RiskSets:
        """With a line for each cell."""
        return cls(Timeline.of(follow_up, lines.codes, lines.size), site, site.people.mask(lines.population))

    def _add_up(self, copies: Copies | None) -> SlotSums:
        def terms(stays: Stays) -> tuple[Stays, list[Floats | float]]:
            return stays, [copies(stays.block) if copies else 1.0]

        if copies not in self._sums:
            self._sums[copies] = SlotSums(self.timeline, self.stays, terms, 1)
        return self._sums[copies]

    def counts(self, copies: Copies | None = None) -> Integers:
        """The events, and then those at risk. Each row may stand for a whole number of `copies`."""
        return self._add_up(copies).totals()[::-1, 0].astype(np.int64)

    def counts_at_risk(self, copies: Copies | None = None) -> Integers:
        return np.asarray(self.counts(copies)[1])

    def exits_by(self, split: Split, copies: Copies | None = None) -> Integers:
        """Those who leave, by their level of a split, line and point."""
        slots = self.slots

        def add(stays: Stays, table: Floats) -> None:
            cells = split.codes(stays.block).astype(np.intp) * slots + stays.exits
            np.add.at(table, cells, copies(stays.block) if copies else 1.0)

        return self.stays.add_up(add, len(split.levels) * slots)[0].astype(np.int64).reshape(-1, *self.shape)


def _quanta(peak: float, least: float, terms: int) -> list[float]:
    quanta, bound = [], peak * terms
    while bound > least:
        quanta.append(math.ldexp(1, math.frexp(bound)[1] - 51))
        bound = quanta[-1] * terms
    return quanta


def _exact_parts(values: Any, quanta: list[float]) -> Iterator[Floats]:
    for quantum in quanta:
        rounder = 1.5 * 2.0**52 * quantum
        part = (values + rounder) - rounder
        values = values - part
        yield part
    yield values
