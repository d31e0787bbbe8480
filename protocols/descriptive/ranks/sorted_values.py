"""At a site: how many of a group's values lie up to each cut, and the first few distinct values between the cuts.

Values are their numbers on the variable's scale. Unless they can all be kept, each block of rows is sorted by itself,
and the blocks' answers merge.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.descriptive.ranks.scales import ValueScale
from protocols.formula.factors import Quantity
from protocols.job.people import Partition
from protocols.job.site import Site
from protocols.rows import Block

_VALUES_KEPT, _BLOCK_ROWS = 1 << 24, 1 << 17
_NOBODY = np.zeros(0, np.int64)
Asked = Sequence[tuple[int, Integers]]
"""Cells, each with its rising cuts. A part runs from above one cut up to the next."""


@dataclass(frozen=True)
class RankedVariable:
    """A variable's values in each cell of a partition. The cell after the last stands for all of them together."""

    quantity: Quantity
    scale: ValueScale
    partition: Partition


class CutValues(NamedTuple):
    up_to: Integers
    """The rows at or below each cut."""
    values: Integers
    """The lowest distinct values of each part, in order."""
    rows: Integers
    """How many have each of `values`."""

    def places(self, cuts: Integers) -> tuple[Integers, Integers]:
        """The part of each of `values`, and its place in that part."""
        parts = cuts.searchsorted(self.values) - 1
        return parts, np.arange(len(parts)) - parts.searchsorted(parts)


def _cut(ordered: Integers, cuts: Integers, listed: int) -> CutValues:
    up_to = ordered.searchsorted(cuts, "right")
    starts, stops, values, rows = up_to[:-1], up_to[1:], [ordered[:0]], [up_to[:0]]
    for _ in range(listed):
        starts, stops = starts[starts < stops], stops[starts < stops]
        values.append(ordered[starts])
        following = ordered.searchsorted(values[-1], "right")
        rows.append(following - starts)
        starts = following
    order = (found := np.concatenate(values)).argsort()
    return CutValues(up_to, found[order], np.concatenate(rows)[order])


def _merged(pieces: Sequence[CutValues], cuts: Integers, listed: int) -> CutValues:
    if len(pieces) == 1:
        return pieces[0]
    up_to, values, rows = zip(*pieces, strict=True)
    distinct, which = np.unique(np.concatenate(values), return_inverse=True)
    whole = CutValues(np.sum(up_to, axis=0), distinct, np.bincount(which, np.concatenate(rows)).astype(np.int64))
    kept = whole.places(cuts)[1] < listed
    return CutValues(whole.up_to, whole.values[kept], whole.rows[kept])


def _by_cell(column: RankedVariable, block: Block) -> list[Integers]:
    values, (order, sizes) = column.scale.numbers(column.quantity.values(block)), column.partition.in_order(block)
    return np.split(values if order is None else values.take(order), np.cumsum(sizes)[:-1])


def _sorted(cells: list[Integers]) -> list[Integers]:
    for cell in cells:
        cell.sort()
    return cells


def _coarse(quantity: Quantity, block: Block) -> Floats:
    """To three digits, since all the digits of one person's ratio would tell its numerator and its denominator."""
    values = np.clip(quantity.values(block), -1e300, 1e300)
    places = 2 - np.floor(np.log10(np.maximum(abs(values), 1e-300)))
    up, down = 10 ** np.maximum(places, 0), 10 ** np.maximum(-places, 0)
    return np.asarray(np.rint(values * up / down) * down / up)


def _cut_cells(asked: Asked, listed: int, cells: Sequence[Integers]) -> list[list[CutValues]]:
    return [[_cut(each, cuts, listed) for each in cells[cell : cell + 1] or cells] for cell, cuts in asked]


def _cut_block(column: RankedVariable, asked: Asked, listed: int, block: Block) -> list[list[CutValues]]:
    return _cut_cells(asked, listed, _sorted(_by_cell(column, block)))


def _tally(column: RankedVariable, shape: tuple[int, int], block: Block) -> Integers:
    places = column.scale.numbers(column.quantity.values(block)) - column.scale.ends[0]
    places = places.clip(0, shape[1] - 1, out=places) + column.partition.codes(block) * shape[1]
    return np.bincount(places, minlength=math.prod(shape)).reshape(shape)


def up_to_each_value(site: Site, column: RankedVariable) -> Integers:
    """By cell, for a scale that is short enough to be counted with no sorting."""
    shape = column.partition.size, column.scale.ends[1] - column.scale.ends[0] + 1
    blocks = site.rows.map(functools.partial(_tally, column, shape), site.people.mask(column.partition.population))
    return functools.reduce(np.add, blocks, np.zeros(shape, np.int64)).cumsum(1)


class SortedValues:
    """Sorted values are kept for the next round while there is room. Others are read again.

    A count with no lists is the last of its search, so it keeps nothing.
    """

    def __init__(self, columns: Sequence[RankedVariable]) -> None:
        self._columns = columns
        self._kept: dict[tuple[int, bool], list[Integers]] = {}

    def cut(self, site: Site, at: int, asked: Asked, listed: int) -> list[CutValues]:
        """Of the column `at`, with up to `listed` values of each part."""
        found: list[list[CutValues]] = [[] for _ in asked]
        for block in self._by_block(site, at, asked, listed):
            together = zip(found, block, asked, strict=True)
            found = [[_merged(so_far + pieces, cuts, listed)] for so_far, pieces, (_, cuts) in together]
        return [each[0] if each else _cut(_NOBODY, cuts, 0) for each, (_, cuts) in zip(found, asked, strict=True)]

    def _by_block(self, site: Site, at: int, asked: Asked, listed: int) -> Iterator[list[list[CutValues]]]:
        column = self._columns[at]
        if coarse := bool(site.noise and column.quantity.intricate):
            column = replace(
                column, quantity=replace(column.quantity, values=functools.partial(_coarse, column.quantity))
            )
        if (key := (at, coarse)) not in self._kept:
            members = site.people.mask(column.partition.population)
            if not listed or (len(self._kept) + 1) * site.rows.size > _VALUES_KEPT:
                return site.rows.map(functools.partial(_cut_block, column, asked, listed), members, _BLOCK_ROWS)
            blocks = site.rows.map(functools.partial(_by_cell, column), members, _BLOCK_ROWS)
            by_cell = zip([_NOBODY] * column.partition.size, *blocks, strict=True)
            self._kept[key] = _sorted(list(map(np.concatenate, by_cell)))
        return iter([_cut_cells(asked, listed, self._kept[key])])
