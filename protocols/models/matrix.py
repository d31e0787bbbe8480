"""One block of a model matrix. A term with many levels is held as each row's level, and not as indicators."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Floats, Integers
from protocols.job.people import cell_sums, person_sums
from protocols.rows import Block


def cell_totals(block: Block, cells: Integers, values: Floats, size: int) -> Floats:
    """In each cell, the sum of some values, and the sum of the square of each person's part in that."""
    cells, parts = person_sums(block.persons, cells, values)
    return np.array([cell_sums(cells, each, size) for each in (parts, parts * parts)])


class Levels(NamedTuple):
    run: slice
    """The term's place among the model's columns."""
    cells: Integers
    """Which of them is 1 in each row, or one past the last if none is."""

    @property
    def width(self) -> int:
        return int(self.run.stop - self.run.start)

    def sums(self, values: Array | None) -> Array:
        return np.bincount(self.cells, values, self.width + 1)[:-1]

    def crossed(self, other: Levels, values: Floats | None) -> Array:
        rows, columns = self.width + 1, other.width + 1
        return np.bincount(self.cells * columns + other.cells, values, rows * columns).reshape(rows, columns)[:-1, :-1]


class Matrix:
    """The first axis is the model's columns, and the second the block's rows."""

    def __init__(
        self, columns: Iterable[Array], shifts: Floats, rows: int, dense_at: Integers, wide: Sequence[Levels] = ()
    ) -> None:
        """The `columns`, less their `shifts`, are those at `dense_at`."""
        from protocols.models.kernels import ShiftedColumns  # slow to load, and only sites need it

        self._columns, self.rows, self.dense_at, self.wide = ShiftedColumns(columns, shifts, rows), rows, dense_at, wide
        self._size = len(dense_at) + sum(term.width for term in wide)

    @classmethod
    def of(cls, values: Floats) -> Matrix:
        return cls(values, np.zeros(len(values)), values.shape[1], np.arange(len(values)))

    @property
    def dense(self) -> Floats:
        """A new array, of the columns outside the wide terms."""
        return self._columns.written_out()

    def about(self, point: Floats) -> Matrix:
        """Less a point, which is zero in the wide terms."""
        other = copy.copy(self)
        other._columns = self._columns.less(point[self.dense_at])
        return other

    def _in_order(self, of_dense: Array, of_wide: Sequence[Array]) -> Floats:
        if not self.wide:
            return of_dense
        result = np.empty((self._size, *of_dense.shape[1:]))
        result[self.dense_at] = of_dense
        for term, values in zip(self.wide, of_wide, strict=True):
            result[term.run] = values
        return result

    def written_out(self) -> Floats:
        return self._in_order(self.dense, [np.arange(term.width)[:, None] == term.cells for term in self.wide])

    def without_widest(self) -> Floats:
        """Every column but those of the widest term."""
        return np.delete(self.written_out(), self.wide[0].run, axis=0) if self.wide[1:] else self.dense

    def extremes(self) -> tuple[Floats, Floats]:
        counts, (low, high) = [term.sums(None) for term in self.wide], self._columns.extremes()
        return (
            self._in_order(low, [each == self.rows for each in counts]),
            self._in_order(high, [each > 0 for each in counts]),
        )

    def people_away_from(self, block: Block, point: Floats) -> Floats:
        """For each column, the number of people who have a row that differs from the point."""
        away = block.by_person((self.dense != point[self.dense_at, None]).T)
        of_wide = []
        for term in self.wide:
            ones = np.ones(len(term.cells))
            cells, rows, shares = person_sums(block.persons, term.cells, ones, 1 / _rows_of_person(block))
            some, every = (Levels(term.run, cells).sums(each) for each in (rows > 0, shares > 1 - 1e-9))
            of_wide.append(np.where(point[term.run] == 0, some, len(away) - every))
        return self._in_order(np.count_nonzero(away, axis=0), of_wide)

    def times(self, coefficients: Floats) -> Floats:
        """Each row's combination of the columns, for one vector of coefficients or a stack of them."""
        if not coefficients.size:
            return np.zeros((*coefficients.shape[:-1], self.rows))
        of_dense = coefficients[..., self.dense_at]
        result = self._columns.combined(of_dense) if of_dense.ndim == 1 else of_dense @ self.dense
        none = np.zeros((*coefficients.shape[:-1], 1))
        for run, cells in self.wide:
            result += np.concatenate([coefficients[..., run], none], axis=-1).take(cells, axis=-1)
        return result

    def squared_lengths(self, scales: Floats) -> Floats:
        """Of each row outside the wide terms, with the columns over their `scales`."""
        return self._columns.combined(scales[self.dense_at] ** -2.0, squared=True)

    def sums(self, values: Floats, *, squared: bool = False) -> Floats:
        """Of each column, or of its squares, times the values."""
        return self._in_order(self._columns.sums(values, squared=squared), [term.sums(values) for term in self.wide])

    def gram(self, weights: Floats | None) -> Floats:
        """The weighted sums of products of each two columns."""
        weights = np.ones(self.rows) if weights is None else weights
        if not self.wide:
            return self._columns.products(weights)
        gram = np.zeros((self._size, self._size))
        gram[np.ix_(self.dense_at, self.dense_at)] = self._columns.products(weights)
        for term in self.wide:
            np.fill_diagonal(gram[term.run, term.run], term.sums(weights))
            sums = self._columns.sums_by_cell(weights, term.cells, term.width + 1)[:, :-1]
            gram[self.dense_at, term.run], gram[term.run, self.dense_at] = sums, sums.T
        for one, other in itertools.combinations(self.wide, 2):
            gram[one.run, other.run] = one.crossed(other, weights)
            gram[other.run, one.run] = gram[one.run, other.run].T
        return gram

    def squared_parts(self, block: Block, weights: Floats, about: Floats) -> Floats:
        """For each column, the sum of the squares of each person's part in its weighted squares about a point."""
        if any(about[term.run].any() for term in self.wide):
            return Matrix.of(self.written_out()).squared_parts(block, weights, about)
        squares = self.about(about).dense
        squares *= squares
        squares *= weights
        parts = block.by_person(squares.T)
        return self._in_order(
            np.einsum("ij,ij->j", parts, parts),
            [cell_totals(block, term.cells, weights, term.width + 1)[1, :-1] for term in self.wide],
        )


def _rows_of_person(block: Block) -> Floats:
    """For each row, how many its person has."""
    rows = block.by_person(np.ones(block.size, np.intp))
    return np.repeat(rows, rows).astype(np.float64)
