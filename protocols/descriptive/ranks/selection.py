"""Picks an order statistic out of shared counts or shared values. Nothing is opened but masked values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Array
from protocols.mpc.comparison import is_negative
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Shared, concatenate, flatten, stack, unflatten
from protocols.sharing.field import NARROW, Field

COUNT_BITS = 30
NUMBER, SEGMENT, ROWS, END = range(4)
"""Of a value: its number and its segment on the scale, and how many rows have it, or once found, lie up to it.

A site's list has a fourth attribute, which is 1 at the place after its last value.
"""
_COMPARISONS_IN_ALL, _MOST_LEVELS = 1 << 11, 4


class Ranks(NamedTuple):
    """Each is that of the first value whose count of rows up to it, times `denominators`, exceeds `thresholds`."""

    thresholds: Shared
    denominators: Array

    def take(self, chosen: Any) -> Ranks:
        return Ranks(self.thresholds[chosen], self.denominators[chosen])

    def reshape(self, *shape: int) -> Ranks:
        return Ranks(self.thresholds.reshape(*shape), self.denominators.reshape(shape))

    @property
    def bits(self) -> int:
        return COUNT_BITS + (int(self.denominators.max()) - 1).bit_length()

    def shortfall(self, counts: Shared) -> Shared:
        """With a row of counts for each rank: negative where the rank is reached."""
        return self.thresholds[..., None] - counts * self.denominators[..., None]


async def negative(engine: Engine, arrays: Sequence[Shared], bits: int, field: Field = NARROW) -> list[Shared]:
    """For several arrays at once, since a few hundred comparisons cost little more than one."""
    return unflatten(await is_negative(engine, flatten(arrays), bits, field), arrays)


def first_reached(reached: Shared) -> Shared:
    """A 1 for the part that holds the rank, from whether the end of each part but the last reaches it."""
    never = Shared.public(reached.field, np.zeros((*reached.shape[:-1], 1), np.int64))
    return concatenate([reached, never + 1], axis=-1) - concatenate([never, reached], axis=-1)


def _parts(length: int, levels: int) -> int:
    return next(parts for parts in itertools.count(1) if parts**levels >= length)


class LookUp:
    """Finds ranks in tables of running counts, all side by side.

    Each level cuts what is left of a table into parts, and takes the one that holds the rank by an inner product. More
    levels need fewer comparisons, and more hops.
    """

    def __init__(self, tables: Sequence[tuple[Shared, Ranks]]) -> None:
        """Each is a matrix with a table in each row, and a row of ranks for each table."""
        self._counts, self._ranks = [each for each, _ in tables], [each for _, each in tables]
        self._places = [each.thresholds.reshape(-1) * 0 for each in self._ranks]

        def comparisons(levels: int) -> int:
            return sum(levels * (_parts(each.shape[1], levels) - 1) * ranks.thresholds.size for each, ranks in tables)

        affordable = (each for each in range(1, _MOST_LEVELS) if comparisons(each) <= _COMPARISONS_IN_ALL)
        self._levels = next(affordable, _MOST_LEVELS)

    async def descend(self, engine: Engine, *margins: Shared) -> list[Shared]:
        """One level. Returns which of some other differences of counts are negative."""
        blocks = []
        for counts in self._counts:
            length = counts.shape[1]
            width = math.ceil(length / _parts(length, self._levels))
            blocks.append(counts[:, np.minimum(np.arange(0, length, width)[:, None] + np.arange(width), length - 1)])
        short = [ranks.shortfall(each[:, None, :-1, -1]) for each, ranks in zip(blocks, self._ranks, strict=True)]
        signs = await negative(engine, [*short, *margins], max(each.bits for each in self._ranks), short[0].field)
        chosen = list(map(first_reached, signs[: len(short)]))
        products = [own @ each for own, each in zip(chosen, blocks, strict=True)]
        for at, counts in enumerate(unflatten(await engine.reduce(flatten(products)), products)):
            parts, width = blocks[at].shape[1:]
            self._places[at] += (chosen[at] * (width * np.arange(parts))).sum(2).reshape(-1)
            self._counts[at], self._ranks[at] = counts.reshape(-1, width), self._ranks[at].reshape(-1, 1)
        self._levels -= 1
        return signs[len(short) :]

    async def finish(self, engine: Engine) -> tuple[Shared, Shared]:
        """Each rank's place in its table, and the count there."""
        while self._levels:
            await self.descend(engine)
        return concatenate(self._places), flatten(self._counts)


async def pooled_list(engine: Engine, lists: Shared) -> Shared:
    """Joins the sites' padded lists end to end, two at a time, where together they are no longer than one.

    `lists` runs by site, rank, place and attribute. So the comparisons that follow do not grow with the sites.
    """
    shifts = np.subtract.outer(*[np.arange(lists.shape[2])] * 2)
    while pairs := len(lists) // 2:
        first, second = lists[:pairs], lists[pairs : 2 * pairs]
        moves = first[..., END][..., shifts.clip(0)] * (shifts >= 0)
        joined = first * (np.arange(END + 1) != END) + await engine.reduce(moves @ second)
        lists = concatenate([joined, lists[2 * pairs :]])
    return lists[0]


async def from_list(engine: Engine, ranks: Ranks, values: Shared, later: Shared, bits: int, below: Shared) -> Shared:
    """By attribute, the value at each of a list's row of ranks. `values` run by list, place and attribute, in no order.

    `below` rows come before them all, and the `later` ones after. Numbers are from 0 to below 2**bits − 1. Every two
    values of a kind are compared, and equal ones stay in the order of their places.
    """
    length, values = values.shape[1], concatenate([values, later], axis=1)
    size, numbers, rows = values.shape[1], values[..., NUMBER], values[..., ROWS]
    places = np.arange(size)
    alike = np.equal.outer(places < length, places < length)
    first, second = np.nonzero(np.triu(alike, 1))
    in_order = await is_negative(engine, numbers[:, first] - numbers[:, second] - 1, bits, values.field)
    pairs, sides = np.zeros((size, size), np.intp), np.sign(np.subtract.outer(places, places))
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    no_later = in_order[:, pairs] * (sides * alike) + np.where(alike, sides <= 0, sides > 0) * 1
    up_to = await engine.reduce((no_later * rows[:, None]).sum(2)) + below[:, None]
    both = ranks.shortfall(concatenate([up_to, up_to - rows], axis=1)[:, None])
    reached = await is_negative(engine, both, ranks.bits, values.field)
    attributes = stack([numbers, values[..., SEGMENT], up_to])[:, :, None]
    return await engine.reduce((attributes * (reached[..., :size] - reached[..., size:])).sum(3))
