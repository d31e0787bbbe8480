"""A site's sums of the powers of variables by group. Each block gives its own, wherever it lies, and they add up."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.formula.factors import Quantity
from protocols.job.people import Partition, cell_sums, headcount, person_sums
from protocols.rows import Block, Rows
from protocols.sharing.exact import UNIT, ExactColumn

# The sizes checked for each variable and group. The mean of a flag is a table of its zeros and ones.
PRESENT, ZEROS, ONES, MISSING = range(4)


class PowerSums:
    """Arrays end in the variable and the group."""

    def __init__(
        self,
        rows: Rows,
        members: Bools,
        variables: Sequence[Quantity],
        groups: Partition,
        by_group: PowerSums | None = None,
    ) -> None:
        """The sums are exact, so those of a single group can come from the same ones `by_group`, with no pass."""
        self._rows, self._members, self._variables, self._groups = rows, members, variables, groups
        shape = len(variables), groups.size
        sums, self.largest = np.zeros((3, *shape), object), np.zeros(shape)
        if by_group:
            sums, self.largest = by_group._sums.sum(-1, keepdims=True), by_group.largest.max(-1, keepdims=True)
        else:
            for block_sums, largest in rows.map(functools.partial(_power_sums, variables, groups), members):
                sums += block_sums
                np.maximum(self.largest, largest, out=self.largest)
        self._sums: Array = sums
        self.n, self.squares = sums[0].astype(np.int64), (sums[2] / UNIT**2).astype(np.float64)
        self.moments = np.stack([sums[0] * UNIT**2, sums[1] * UNIT, sums[2]], axis=-1)
        """The exact sums of 1, x and x², in `UNIT` squared."""

    @functools.cached_property
    def by_person(self) -> Floats:
        """For |x| and then x²: its sum, and the sum of each person's part squared. It takes another pass."""
        blocks = self._rows.map(functools.partial(_person_powers, self._variables, self._groups), self._members)
        return functools.reduce(np.add, blocks, np.zeros((2, 2, *self.n.shape)))

    def headcounts(self, everyone: Integers) -> Integers:
        """By variable, kind of size and group, given the rows of each group."""
        if self._rows.persons is None:
            flag = np.array([[not variable.measured] for variable in self._variables])
            zeros, ones = (np.where(flag, each, self.n) for each in (self.n - self.squares, self.squares))
            return np.stack([np.stack([self.n, zeros, ones, everyone - self.n], axis=1).astype(np.int64)] * 3)
        blocks = self._rows.map(functools.partial(_headcounts, self._variables, self._groups), self._members)
        return functools.reduce(np.add, blocks, np.zeros((3, len(self.n), 4, self._groups.size), np.int64))


def _power_sums(variables: Sequence[Quantity], groups: Partition, block: Block) -> tuple[Array, Floats]:
    """The counts, sums and sums of squares, and then the largest magnitudes."""
    # Sums over runs are several times quicker than scattered ones, so the rows are put in order of their groups.
    order, sizes = groups.in_order(block)
    occupied = np.flatnonzero(sizes)
    sizes = sizes[occupied]
    starts = np.cumsum(sizes) - sizes
    sums, largest = np.zeros((3, len(variables), groups.size), object), np.zeros((len(variables), groups.size))
    for at, variable in enumerate(variables):
        values = variable.values(block).copy() if order is None else variable.values(block).take(order)
        absent = np.flatnonzero(np.isnan(values))
        values[absent] = 0
        sums[0, at, occupied] = (sizes - np.diff(absent.searchsorted(starts), append=len(absent))).tolist()
        sums[1:, at, occupied] = ExactColumn(values).powers(lambda terms: np.add.reduceat(terms, starts))
        largest[at, occupied] = np.maximum.reduceat(np.abs(values), starts)
    return sums, largest


def _person_powers(variables: Sequence[Quantity], groups: Partition, block: Block) -> Floats:
    cells, sums = groups.codes(block), np.zeros((2, 2, len(variables), groups.size))
    for at, variable in enumerate(variables):
        sizes = np.fmax(np.abs(variable.values(block)), 0)
        own, *powers = person_sums(block.persons, cells, sizes, sizes * sizes)
        sums[:, :, at] = [[cell_sums(own, part, groups.size) for part in (each, each * each)] for each in powers]
    return sums


def _headcounts(variables: Sequence[Quantity], groups: Partition, block: Block) -> Integers:
    cells, persons, found = groups.codes(block), block.persons, []
    assert persons is not None
    for variable in variables:
        values = variable.values(block)
        absent = np.isnan(values)
        kinds = [~absent, absent] if variable.measured else [~absent, values == 0, values == 1, absent]
        counted = [headcount(persons[each], cells[each], groups.size) for each in kinds]
        found.append(counted[:1] * (4 - len(counted)) + counted)
    return np.moveaxis(np.array(found), 2, 0)
