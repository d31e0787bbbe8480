"""Chooses the cells to hide, so that no small one follows from the rest, the totals and the row count.

The choice depends only on which cells are small, which is all that the parties know. Each small cell is put on a cycle
of hidden cells along which it could rise by `min_count` with every shown number unchanged (Cox's network model, 1995).
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.disclosure.history.claims import Claim
from protocols.formula.factors import Split
from protocols.job.people import Group

Cell = tuple[int, ...]
_CELL_COST, _TOTAL_COST = 1.0, 4.0
# Another small cell could be a zero that the analyst knows of, so it makes a poor cover.
_SMALL_COST = 1e4
_STEP_COST = 2.0**-10  # so that shorter cycles win among those that are hidden already


@dataclass
class Pattern:
    hidden: Bools
    covers: dict[Cell, set[Cell]] = field(default_factory=lambda: defaultdict(set))
    """For each safe cell that is hidden, the small cells that it protects."""


def hide_in_line(small: Bools, hidden: Bools | None = None) -> Pattern:
    """For cells that add up to a known total: the small ones, those `hidden` already, and a safe one."""
    pattern = Pattern(small.copy() if hidden is None else small | hidden)
    if small.any() and not small.all():
        positions = np.flatnonzero(~small)
        distances = abs(positions - small.argmax())
        cover = int(positions[np.lexsort((distances, ~pattern.hidden[positions]))[0]])
        pattern.hidden[cover] = True
        pattern.covers[(cover,)] = {(int(position),) for position in np.flatnonzero(small)}
    return pattern


def hide_in_groups(small: Bools, hidden: Bools, empty: Bools) -> Pattern:
    """As `hide_in_table`, where the columns are groups whose sizes are shown too, but for those `hidden`.

    Groups known to be `empty` cover nothing. The hidden ones act as one column, since their joint size is known.
    """
    columns = [[at] for at in np.flatnonzero(~hidden & ~empty).tolist()]
    if hidden.any():
        columns.append(np.flatnonzero(hidden).tolist())
    # A lone column is the same as the totals.
    merged = [small[:, each].all(axis=1) if columns[1:] else small[:, -1] for each in columns]
    columns.append([len(hidden)])
    found = hide_in_table(np.column_stack([*merged, small[:, -1]]), sizes_known=True)
    pattern = Pattern(np.zeros_like(small))
    for at, own in enumerate(columns):
        pattern.hidden[:, own] = found.hidden[:, at, None]
    for (row, at), protected in found.covers.items():
        cells: set[Cell] = {(other, column) for other, place in protected for column in columns[place]}
        pattern.covers[row, min(columns[at], key=lambda each: bool(small[row, each]))] = cells
    return pattern


def hide_in_table(small: Bools, *, sizes_known: bool = False) -> Pattern:
    """For a two-way table whose last row and column are its totals. The grand total stays known.

    With `sizes_known`, a safe total of a column cannot rise, since it may be all of its group.
    """
    pattern = Pattern(small.copy())
    # Totals are treated first as a one-way table would be, so that the two agree on what they hide.
    pattern.hidden[:-1, -1] = hide_in_line(small[:-1, -1]).hidden
    pattern.hidden[-1, :-1] = hide_in_line(small[-1, :-1]).hidden
    cycles = _Cycles(small, pattern.hidden, sizes_known)
    for row, column in np.argwhere(small).tolist():
        cycle = cycles.cheapest(row, column)
        if cycle is None:
            pattern.hidden[:] = True
            pattern.hidden[-1, -1] = False
            break
        for cell in cycle:
            if not pattern.hidden[cell]:
                pattern.hidden[cell] = True
                cycles.now_hidden(cell)
            if not small[cell]:
                pattern.covers[cell].add((row, column))
    return pattern


class _Cycles:
    """Finds cycles on which a small cell rises, and only safe cells fall.

    Rows and columns are nodes: side 0 and side 1. Going from a row to a column raises the inner cell between them and
    lowers a total, and the way back does the opposite.
    """

    def __init__(self, small: Bools, hidden: Bools, sizes_known: bool) -> None:
        is_total: Bools = np.zeros(small.shape, np.bool_)
        self._is_total = is_total
        is_total[-1], is_total[:, -1] = True, True
        rise = np.where(small, _SMALL_COST, np.where(hidden, 0.0, np.where(is_total, _TOTAL_COST, _CELL_COST)))
        rise[small & is_total] = 0
        rise[-1, -1] = np.inf
        fall = np.where(small, np.inf, rise)
        rise[-1, sizes_known & ~small[-1]] = np.inf
        self._costs = np.where(is_total, fall, rise) + _STEP_COST, np.where(is_total, rise, fall).T + _STEP_COST
        self._paths = functools.cache(self._paths_from)

    def now_hidden(self, cell: Cell) -> None:
        for costs in (self._costs[0], self._costs[1].T):
            if costs[cell] < np.inf:
                costs[cell] = _STEP_COST
        self._paths.cache_clear()

    def _paths_from(self, side: int, start: int) -> tuple[list[Floats], list[Integers]]:
        """By Bellman and Ford: each node's distance, and the node before it."""
        distance = [np.full(size, np.inf) for size in self._is_total.shape]
        previous = [np.zeros(size, np.intp) for size in self._is_total.shape]
        distance[side][start], nearer = 0, np.array([start])
        while nearer.size:
            through = distance[side][nearer, None] + self._costs[side][nearer]
            side, least, origins = 1 - side, through.min(axis=0), nearer
            nearer = np.flatnonzero(least < distance[side])
            distance[side][nearer], previous[side][nearer] = least[nearer], origins[through[:, nearer].argmin(axis=0)]
        return distance, previous

    def cheapest(self, row: int, column: int) -> list[Cell] | None:
        """The other cells of the cycle: a path from where this cell's own edge ends to where it starts."""
        ends, start_side = (row, column), 0 if self._is_total[row, column] else 1
        distance, previous = self._paths(start_side, ends[start_side])
        side, node = 1 - start_side, ends[1 - start_side]
        if np.isinf(distance[side][node]):
            return None
        cells: list[Cell] = []
        while (side, node) != (start_side, ends[start_side]):
            before = int(previous[side][node])
            cells.append((node, before) if side == 0 else (before, node))
            side, node = 1 - side, before
        return cells


def one_way_claims(whole: Claim, split: Split, small: Bools, pattern: Pattern, *, total_known: bool) -> Iterator[Claim]:
    """The shown cells of a line whose total is `whole`, and the safe cells that are hidden to cover the others."""
    if total_known or not pattern.hidden.any():
        yield whole
    for level in np.flatnonzero(~pattern.hidden & ~small).tolist():
        yield dataclasses.replace(whole, group=whole.group.having(split, [level]))
    for cover in pattern.covers:
        yield dataclasses.replace(whole, group=whole.group.having(split, cover), hidden=True)


def two_way_claims(whole: Claim, splits: Sequence[Split], small: Bools, pattern: Pattern) -> Iterator[Claim]:
    """The shown cells and totals, and the safe cells that are hidden to cover the others."""

    def claim(cell: Sequence[int], *, hidden: bool = False) -> Claim:
        chosen = tuple((split, (at,)) for split, at in zip(splits, cell, strict=True) if at < len(split.levels))
        return dataclasses.replace(whole, group=Group(whole.group.population, chosen), hidden=hidden)

    yield from map(claim, np.argwhere(~pattern.hidden & ~small).tolist())
    for cover in pattern.covers:
        # A hidden total is often known from a one-way table. Its cells are hidden too, so that does no harm.
        if cover[0] < len(small) - 1 and cover[1] < small.shape[1] - 1:
            yield claim(cover, hidden=True)
