"""Builds a model matrix one block of rows at a time, so that a site never holds it whole.

Everything here but `Members` and `Design` is free of rows, and so can travel to a site's own workers.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.formula.factors import Quantity, Split
from protocols.formula.terms import INTERCEPT, Column, Term
from protocols.job.people import cell_codes
from protocols.models.matrix import Levels, Matrix
from protocols.rows import BLOCK_ROWS, Block, Rows

ONES = Column(INTERCEPT, Term(()), ())
_CELLS_PER_BLOCK = 1 << 18  # a block stays in a core's cache
_CELLS_WRITTEN_OUT = 1 << 22
_FEWEST_ROWS, _EFFICIENT_ROWS = 2048, 8192  # with fewer, calling NumPy for each column costs more than the cache saves
_FEWEST_WIDE_COLUMNS = 8  # from here on, adding up by level beats multiplying by indicators
_KEPT_CELLS = 4
_Value = TypeVar("_Value")


def column_of(quantity: Quantity) -> Column:
    return Column(quantity.label, Term((quantity,)), ())


class EvaluatedBlock:
    """A block, in which each expression is worked out once."""

    def __init__(self, block: Block) -> None:
        self.block, self.size = block, block.size
        self._values: dict[str, Floats] = {}
        self._codes: dict[str, Array] = {}
        self._cells: dict[tuple[str, ...], Integers] = {}

    def values(self, quantity: Quantity) -> Floats:
        if quantity.label not in self._values:
            self._values[quantity.label] = quantity.values(self.block)
        return self._values[quantity.label]

    def codes(self, split: Split) -> Array:
        if split.label not in self._codes:
            self._codes[split.label] = split.codes(self.block)
        return self._codes[split.label]

    def cells(self, splits: Sequence[Split]) -> Integers:
        if (key := tuple(split.label for split in splits)) not in self._cells:
            if len(self._cells) >= _KEPT_CELLS:
                del self._cells[next(iter(self._cells))]
            self._cells[key] = cell_codes(splits, map(self.codes, splits), self.size)
        return self._cells[key]

    def column(self, column: Column) -> Array | float:
        parts = [*map(self.values, column.quantities), *(self.codes(split) == level for split, level in column.levels)]
        return functools.reduce(np.multiply, parts) if parts else 1.0

    def array(self, column: Column) -> Array:
        """As `column`, with an entry for each row even if it is constant."""
        plain = len(quantities := column.quantities) == 1 and not column.levels
        values: Any = self.values(quantities[0]) if plain else self.column(column)
        return np.asarray(values) if getattr(values, "shape", ()) == (self.size,) else np.full(self.size, values)


def values_of(columns: Sequence[Column], block: Block) -> Iterator[Array | float]:
    """Each column in turn."""
    return map(EvaluatedBlock(block).column, columns)


def wide_terms(columns: Sequence[Column]) -> list[slice]:
    """The columns of each term that has many indicators, widest first. At most one of a term's is 1 in any row."""
    runs, start = [], 0
    for term, own in itertools.groupby(columns, lambda column: column.term):
        run = slice(start, start := start + len(list(own)))
        if not term.quantities and run.stop - run.start >= _FEWEST_WIDE_COLUMNS:
            runs.append(run)
    return sorted(runs, key=lambda run: run.start - run.stop)


def overlapping(columns: Sequence[Column], extra: int = 0) -> Bools:
    """For each two of the columns, and of so many further ones, whether both can be other than zero in one row."""
    pairs = np.ones((len(columns) + extra,) * 2, np.bool_)
    for run in wide_terms(columns):
        pairs[run, run] = np.eye(run.stop - run.start)
    return pairs


def sparing_wide_terms(columns: Sequence[Column], centre: Floats) -> Floats:
    """A centre that leaves wide terms their zeros. One that is the same for everyone must cancel exactly instead."""
    centre = centre.copy()
    for run in wide_terms(columns):
        centre[run] *= (centre[run] == 1).any()
    return centre


class MatrixLayout:
    """Turns a block into the matrix of some columns, less their `centre`."""

    def __init__(self, columns: Sequence[Column], centre: Floats | None = None, *, dense: bool = False) -> None:
        self.columns, self.centre = columns, np.zeros(len(columns)) if centre is None else centre
        self.wide = [] if dense else [run for run in wide_terms(columns) if not self.centre[run].any()]
        self._lookups = [_lookup(columns[run]) for run in self.wide]
        self._dense_at = np.delete(
            np.arange(len(columns)), [at for run in self.wide for at in range(run.start, run.stop)]
        )
        self._dense, self._shifts = [columns[at] for at in self._dense_at.tolist()], self.centre[self._dense_at]

    def block_rows(self, results: int = 0) -> int:
        """How many rows to take at a time, where each gives so many further numbers."""
        cached = max(_CELLS_PER_BLOCK // max(len(self._dense), results, 1), _EFFICIENT_ROWS)
        return max(
            min(cached, _CELLS_WRITTEN_OUT // (max(len(self.columns), results) + 1), BLOCK_ROWS // 4), _FEWEST_ROWS
        )

    def matrix(self, reading: EvaluatedBlock) -> Matrix:
        wide = [
            Levels(run, lookup.take(reading.cells(splits)))
            for run, (splits, lookup) in zip(self.wide, self._lookups, strict=True)
        ]
        return Matrix(map(reading.array, self._dense), self._shifts, reading.size, self._dense_at, wide)


def _lookup(columns: Sequence[Column]) -> tuple[list[Split], Integers]:
    """A term's splits, and for each of their cells the position of its column, or one past the last."""
    splits = [split for split, _ in columns[0].levels]
    shape = [len(split.levels) for split in splits]
    lookup = np.full(math.prod(shape), len(columns))
    levels = np.array([[level for _, level in column.levels] for column in columns])
    lookup[np.ravel_multi_index(tuple(levels.T), shape)] = np.arange(len(columns))
    return splits, lookup


def rough_centre(columns: Sequence[Column], reading: EvaluatedBlock) -> Floats:
    """The means of the measured columns in one block. That of a constant is exact."""
    values = (np.asarray(reading.column(each) if each.term.measured else 0.0) for each in columns)
    return np.array([min(max(each.mean(), each.min()), each.max()) for each in values])


class Members(NamedTuple):
    """A site's rows in a model."""

    rows: Rows
    mask: Bools

    def map(self, function: Callable[[EvaluatedBlock], _Value], size: int) -> Iterator[_Value]:
        """As `Rows.map`: the function may run in another process."""
        return self.rows.map(functools.partial(_read, function), self.mask, size)

    def total(self, function: Callable[[EvaluatedBlock], Floats], size: int, shape: int | tuple[int, ...]) -> Floats:
        return sum(self.map(function, size), np.zeros(shape))

    def of_first(self, function: Callable[[EvaluatedBlock], _Value], size: int) -> _Value | None:
        """As `map`, for the first block alone."""
        first = np.zeros(self.rows.size, np.bool_)
        for span in itertools.islice((span for span in self.rows.spans(size) if self.mask[span].any()), 1):
            first[span] = self.mask[span]
        return next(Members(self.rows, first).map(function, size), None)


def _read(function: Callable[[EvaluatedBlock], _Value], block: Block) -> _Value:
    with np.errstate(all="ignore"):
        return function(EvaluatedBlock(block))


class Design(NamedTuple):
    """For a fit that needs the rows in its own process, with every column written out."""

    rows: Rows
    members: Bools
    columns: Sequence[Column]

    def pieces(self, centre: Floats | None = None) -> Iterator[tuple[Block, Floats]]:
        layout = MatrixLayout(self.columns, centre, dense=True)
        for block in self.rows.blocks(self.members, layout.block_rows()):
            yield block, layout.matrix(EvaluatedBlock(block)).dense
