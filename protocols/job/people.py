"""Public descriptions of sets of people, and their evaluation on a site's rows.

A set is one of rows. Where a person has several rows, its people are those with at least one row in it.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np

from protocols.arrays import Array, Bits, Bools, Floats, Integers
from protocols.formula.factors import Factor, Split
from protocols.rows import Block, Rows, count_bits, from_bits, is_known_complete, is_missing, to_bits

_REMEMBERED_BYTES = range(1 << 21, 1 << 27)
_FEW_CELLS = 48  # up to here, intersecting bitmaps is quicker than a tally of codes
PEOPLE, ROWS, SQUARES = range(3)
"""The first axis of a headcount: distinct people, rows, and the sum of each person's rows squared."""
_gaps: dict[int, Bits | None] = {}
"""The rows with no value, if any, for each column by its `id`. A column never changes, so jobs share these."""


def variables_of(factors: Iterable[Factor]) -> frozenset[str]:
    return frozenset().union(*(factor.variables for factor in factors))


@dataclass(frozen=True)
class Population:
    """The people for whom every condition is true, and every needed value is present."""

    conditions: tuple[Split, ...] = ()
    needs: tuple[Factor, ...] = ()

    # A model's hundreds of claims share one population, so its hash is worked out once.

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.conditions, self.needs))

    def needing(self, *factors: Factor) -> Population:
        return Population(self.conditions, tuple(dict.fromkeys((*self.needs, *factors))))


@dataclass(frozen=True)
class Group:
    """The people of a population who have one of the given levels of each split."""

    population: Population
    levels: tuple[tuple[Split, tuple[int, ...]], ...] = ()

    def having(self, split: Split, levels: Iterable[int]) -> Group:
        return Group(self.population, (*self.levels, (split, tuple(map(int, levels)))))

    @functools.cached_property
    def selectors(self) -> frozenset[str]:
        """The variables whose values choose the people."""
        return variables_of([*self.population.conditions, *(split for split, _ in self.levels)])


@dataclass(frozen=True)
class Partition:
    """A population, crossed by some splits that it needs."""

    population: Population
    splits: tuple[Split, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(split.levels) for split in self.splits)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def cell(self, levels: Iterable[SupportsInt]) -> Group:
        chosen = zip(self.splits, levels, strict=True)
        return Group(self.population, tuple((split, (int(level),)) for split, level in chosen))

    def codes(self, block: Block) -> Integers:
        """The cell of each row of a block of members."""
        return cell_codes(self.splits, (split.codes(block) for split in self.splits), block.size)

    def in_order(self, block: Block) -> tuple[Integers | None, Integers]:
        """The positions that put a block of members in order of their cells, if it needs any, and the cells' rows."""
        if not self.splits:
            return None, np.array([block.size])
        cells = self.splits[0].codes(block) if len(self.splits) == 1 else self.codes(block)
        cells = cells.astype(np.uint8 if self.size <= 256 else np.uint16)  # NumPy sorts these by radix
        order = np.argsort(cells, kind="stable")
        starts = cells.searchsorted(np.arange(self.size, dtype=cells.dtype), sorter=order)
        return order, np.diff(starts, append=block.size)


def cell_codes(splits: Sequence[Split], codes: Iterable[Array], size: int) -> Integers:
    """Each row's cell, as a flat index."""
    cells = np.zeros(size, np.intp)
    for split, own in zip(splits, codes, strict=True):
        cells *= len(split.levels)
        cells += own
    return cells


def cell_sums(cells: Integers, values: Floats | None, size: int) -> Array:
    """The sum of `values` in each cell, or with none, the number of rows."""
    if size == 1:
        return np.array([len(cells) if values is None else values.sum()])
    return np.bincount(cells, values, size)


def person_sums(persons: Array | None, cells: Integers, *terms: Array) -> tuple[Array, ...]:
    """Adds up each person's rows within each cell. Returns the cell of each such sum, then the sums of each term."""
    if persons is None or not len(cells):
        return cells, *terms
    keys = (persons - persons.min()).astype(np.int64) * (int(cells.max()) + 1) + cells
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return cells[order[starts]], *(np.add.reduceat(each[order], starts) for each in terms)


def headcount(persons: Array | None, cells: Integers, size: int) -> Integers:
    """`PEOPLE`, `ROWS` and `SQUARES` in each cell. No block parts a person, so blocks' headcounts add up."""
    if persons is None:
        return np.tile(cell_sums(cells, None, size), (3, 1))
    cells, rows = person_sums(persons, cells, np.ones(len(cells)))
    return np.array([cell_sums(cells, each, size) for each in (None, rows, rows * rows)], np.int64)


def with_totals(inner: Array, axes: Iterable[int] | None = None) -> Array:
    for axis in range(inner.ndim) if axes is None else axes:
        inner = np.concatenate([inner, inner.sum(axis, keepdims=True)], axis)
    return inner


def _among(codes: Array, levels: Sequence[int]) -> Bools:
    if len(levels) == 1:
        return np.asarray(codes == levels[0])
    if levels and max(levels) - min(levels) < len(set(levels)):
        return np.asarray((codes >= min(levels)) & (codes <= max(levels)))  # a run of levels needs no look-up
    return np.isin(codes, levels)


def lacking(name: str, block: Block) -> Bools:
    return is_missing(block[name])


class People:
    """Finds sets of people in one snapshot. Nobody outside `eligible` is in any set."""

    def __init__(self, rows: Rows, eligible: Bools) -> None:
        self.rows, self.eligible = rows, to_bits(eligible)
        self.several_rows = rows.persons is not None
        # Codes take a byte or two for each row, and sets a bit. Together they stay well below the table's size.
        room = min(max(len(rows.columns) * rows.size, _REMEMBERED_BYTES.start), _REMEMBERED_BYTES.stop)
        arrays = max(room // (rows.size + 1), 2)
        self._codes = functools.lru_cache(arrays)(self._codes_of)
        remember = functools.lru_cache(4 * arrays)
        self._bits, self.having = remember(self._bits_of), remember(self._having_of)
        self._present = remember(self._present_of)

    def _gather(self, function: Callable[[Block], Array]) -> Array:
        """A value for each row, with no second copy of the whole."""
        whole, start = np.zeros(0, np.int8), 0
        for piece in self.rows.map(function):
            if not start:
                whole = np.empty(self.rows.size, piece.dtype)
            whole[start : start + len(piece)] = piece
            start += len(piece)
        return whole

    def _codes_of(self, split: Split) -> Array:
        return self._gather(split.codes)

    def _having_of(self, split: Split, levels: tuple[int, ...]) -> Bits:
        return to_bits(_among(self._codes(split), levels))

    def _present_of(self, factor: Factor) -> Bits:
        return to_bits(self._codes(factor) >= 0 if isinstance(factor, Split) else self._gather(factor.present))

    def gaps(self, name: str) -> Bits | None:
        """The rows that lack a variable, if any does."""
        if is_known_complete(column := self.rows.columns[name]):
            return None
        if (key := id(column)) not in _gaps:
            found = to_bits(self._gather(functools.partial(lacking, name)))
            weakref.finalize(column, _gaps.pop, key, None)
            _gaps[key] = found if found.any() else None
        return _gaps[key]

    def lacking(self, names: Iterable[str]) -> Bits:
        """The rows that lack any of these variables."""
        found = [gaps for name in names if (gaps := self.gaps(name)) is not None]
        return functools.reduce(np.bitwise_or, found, np.zeros_like(self.eligible))

    def _bits_of(self, population: Population) -> Bits:
        plain = {factor.label for factor in population.needs if factor.label in factor.variables}
        bits = self.eligible & ~self.lacking(plain)
        for condition in population.conditions:
            bits &= self.having(condition, (1,))
        for factor in population.needs:
            if factor.label not in plain:
                bits &= self._present(factor)
        return bits

    # Sets

    def members(self, group: Group) -> Bits:
        bits = self._bits(group.population)
        for split, levels in group.levels:
            bits = bits & self.having(split, levels)
        return bits

    def mask(self, population: Population) -> Bools:
        return from_bits(self._bits(population), self.rows.size)

    # Numbers of rows, for statistics

    def row_count(self, population: Population) -> int:
        return count_bits(self._bits(population))

    def row_counts(self, partition: Partition) -> Integers:
        if partition.size > _FEW_CELLS:
            return np.asarray(self._headcounts(partition)[ROWS])
        cells = (self.members(partition.cell(cell)) for cell in np.ndindex(partition.shape))
        return np.array([count_bits(each) for each in cells], np.int64).reshape(partition.shape)

    # Numbers of distinct people, for guards. A person can be in several cells, so these do not add up.

    def count(self, population: Population) -> int:
        return int(self.counts(Partition(population)))

    def counts(self, partition: Partition) -> Integers:
        return np.asarray(self.headcounts(partition)[PEOPLE])

    def headcounts(self, partition: Partition, *, totals: bool = False) -> Integers:
        """`PEOPLE`, `ROWS` and `SQUARES` in each cell. With `totals`, each axis has its total last."""
        if not self.several_rows:
            rows = self.row_counts(partition)
            return np.stack([with_totals(rows) if totals else rows] * 3)
        if not totals:
            return self._headcounts(partition)
        table = np.zeros((3, *(size + 1 for size in partition.shape)), np.int64)
        for kept in itertools.product((True, False), repeat=len(partition.splits)):
            face = Partition(partition.population, tuple(itertools.compress(partition.splits, kept)))
            table[:, *(slice(-1) if each else -1 for each in kept)] = self._headcounts(face)
        return table

    def headcounts_outside(self, partition: Partition, inner: Population) -> Integers:
        """As `headcounts`, of the rows that are not in `inner`, which is a part of the population."""
        if not self.several_rows:
            return self.headcounts(partition) - self.headcounts(Partition(inner, partition.splits))
        return self._headcounts(partition, ~self._bits(inner))

    def _headcounts(self, partition: Partition, among: Bits | None = None) -> Integers:
        bits = self._bits(partition.population)
        mask = from_bits(bits if among is None else bits & among, self.rows.size)
        # What is remembered here spares a pass over the data.
        codes, persons = [self._codes(split) for split in partition.splits], self.rows.persons
        table = np.zeros((3, partition.size), np.int64)
        for span in self.rows.spans():
            chosen = np.flatnonzero(mask[span])
            cells = cell_codes(partition.splits, (each[span].take(chosen) for each in codes), len(chosen))
            table += headcount(None if persons is None else persons[span].take(chosen), cells, partition.size)
        return table.reshape(3, *partition.shape)
