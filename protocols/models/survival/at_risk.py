"""A site's numbers at risk at a curve's times, and the groups of people that any two of those numbers set apart.

End 0 stands for everyone, and end j + 1 for those at risk at time j.
"""

from __future__ import annotations

import numpy as np

from protocols.arrays import Array, Floats, Integers
from protocols.models.survival.landmarks import between, events_by
from protocols.models.survival.risk_sets import RiskSets, Stays

_PEOPLE_AT_ONCE = 1 << 14


def numbers_at_risk(sets: RiskSets, times: Floats) -> tuple[Integers, Integers]:
    """By line and time. Then by line, kind and two ends: those at risk, those who changed, and those unexplained."""
    grid, start, ends = sets.timeline.grid, sets.timeline.start, len(times) + 1
    before, up_to = grid.points_before(times), grid.points_up_to(times)
    last_of = np.tile(np.searchsorted(before, np.arange(grid.size), "right"), sets.shape[0])
    line_of = np.arange(sets.shape[0]).repeat(grid.size)

    def add(stays: Stays, of_rows: Floats, of_people: Floats) -> None:
        # Each row is at risk at the ends after `first` and up to `last`.
        lines, last = line_of.take(stays.exits), last_of.take(stays.exits)
        first = np.searchsorted(times, start.values(stays.block), "right") if start else np.zeros_like(lines)
        if (persons := stays.block.persons) is None:
            np.add.at(of_rows.reshape(-1), (lines * ends + first) * ends + last, 1.0)
        else:
            _add_people_at_both(of_people, lines, first, last, persons)

    of_rows, of_people = sets.stays.add_up(add, *[(sets.shape[0], ends, ends)] * 2)
    at_both = _rows_at_both(of_rows.astype(np.int64)) + of_people.astype(np.int64)
    at_risk = at_both[:, np.arange(ends), np.arange(ends)]
    changed = at_risk[:, :, None] + at_risk[:, None] - 2 * at_both

    # The curve accounts for the events up to each end. What is left of the change would stand alone.
    event_counts = sets.event_counts.reshape(sets.shape)
    earlier, by_then = (events_by(event_counts, points)[:, :-1] for points in (before, up_to))
    on_time = by_then - earlier
    # The events at one end cannot cover those at the other, since another number at risk may have given them.
    others = abs(changed - between(earlier))
    with_first, with_last = others + on_time[:, :, None], others + on_time[:, None]
    with_first[:, 0] = with_last[:, 0]
    kinds = np.broadcast_arrays(at_risk[:, None], changed, with_first, with_last)
    return at_risk[:, 1:], np.triu(np.stack(kinds, axis=1))


def _rows_at_both(table: Integers) -> Integers:
    """At [line, a, b], how many are at risk at a and at a later b, from the rows by line, `first` and `last`."""
    ends = np.arange(table.shape[1])
    entered = table.cumsum(axis=1)[:, np.maximum(ends - 1, 0)]
    entered[:, 0] = table.sum(axis=1)
    at_both: Integers = entered[..., ::-1].cumsum(axis=2)[..., ::-1]
    at_both[:, 0] = at_both[:, ends, ends]
    return at_both


def _add_people_at_both(at_both: Floats, lines: Integers, first: Integers, last: Integers, persons: Array) -> None:
    """As `_rows_at_both`. A person who goes on from one row to the next has not changed."""
    order = np.argsort(lines, kind="stable")
    present_lines, starts = np.unique(lines[order], return_index=True)
    for line, rows in zip(present_lines, np.split(order, starts[1:]), strict=True):
        numbers = np.unique(persons[rows], return_inverse=True)[1]
        cuts = np.searchsorted(numbers, np.arange(_PEOPLE_AT_ONCE, numbers.max(initial=0) + 1, _PEOPLE_AT_ONCE))
        for some, own in zip(np.split(rows, cuts), np.split(numbers % _PEOPLE_AT_ONCE, cuts), strict=True):
            changes = np.zeros((own.max(initial=-1) + 1, at_both.shape[1] + 1), np.float32)
            np.add.at(changes, (own, first[some] + 1), 1)
            np.add.at(changes, (own, np.maximum(last[some], first[some]) + 1), -1)
            present = changes.cumsum(axis=1)[:, :-1]
            present[:, 0] = 1
            at_both[line] += present.T @ present
