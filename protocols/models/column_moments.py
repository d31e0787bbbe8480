"""A site's first pass over a model's columns: their moments, their ranges, and what the guards need."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.disclosure.leverage import Finder
from protocols.formula.factors import Quantity
from protocols.formula.terms import Column
from protocols.job.people import Partition
from protocols.models.design import EvaluatedBlock, MatrixLayout, Members, rough_centre, sparing_wide_terms
from protocols.models.matrix import cell_totals


def level_totals(partitions: Sequence[Partition], reading: EvaluatedBlock, values: Floats) -> Floats:
    """`cell_totals` for each level of each term."""
    totals = (cell_totals(reading.block, reading.cells(each.splits), values, each.size) for each in partitions)
    return np.hstack([np.zeros((2, 0)), *totals])


class _Found(NamedTuple):
    low: Floats
    high: Floats
    gram: Floats
    levels: Floats
    heaviest: float
    """The largest weight of all of one person's rows."""
    negative_weight: bool

    def joined(self, other: _Found) -> _Found:
        return _Found(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.gram + other.gram,
            self.levels + other.levels,
            max(self.heaviest, other.heaviest),
            self.negative_weight or other.negative_weight,
        )


class _Reader(NamedTuple):
    """What each pass takes from one block."""

    layout: MatrixLayout
    weights: Quantity | None

    def _sizes(self, reading: EvaluatedBlock) -> Floats | None:
        return None if self.weights is None else abs(reading.values(self.weights))

    def _each_weight(self, reading: EvaluatedBlock) -> Floats:
        return np.ones(reading.size) if (sizes := self._sizes(reading)) is None else sizes

    def survey(
        self, centre: Floats, response: Column, levels: Sequence[Sequence[Partition]], reading: EvaluatedBlock
    ) -> _Found:
        matrix, weight = self.layout.matrix(reading), self._each_weight(reading)
        low, high = matrix.extremes()
        summed = weight, abs(reading.column(response) * weight)
        return _Found(
            low,
            high,
            matrix.about(centre).gram(weight),
            np.hstack([level_totals(each, reading, values) for each, values in zip(levels, summed, strict=True)]),
            reading.block.by_person(weight).max(),
            self.weights is not None and bool((reading.values(self.weights) < 0).any()),
        )

    def within_site(self, ends: Floats, reading: EvaluatedBlock) -> Floats:
        """The moments, and below them the number of people away from each end."""
        matrix = self.layout.matrix(reading)
        away = [matrix.people_away_from(reading.block, end) for end in ends - self.layout.centre]
        return np.vstack([matrix.gram(self._sizes(reading)), away])

    def squared_parts(self, about: Floats, reading: EvaluatedBlock) -> Floats:
        return self.layout.matrix(reading).squared_parts(reading.block, self._each_weight(reading), about)

    def high_leverage(self, find: Finder, reading: EvaluatedBlock) -> list[Floats]:
        matrix, sizes = self.layout.matrix(reading), self._sizes(reading)
        rows = matrix.without_widest()
        if sizes is not None:
            rows *= np.sqrt(sizes)
        return find(rows, reading.block.persons, matrix.wide[0].cells if matrix.wide else None)


class ColumnMoments:
    """Works on columns that start with the ones, with each row multiplied by the root of its weight."""

    def __init__(
        self,
        members: Members,
        columns: Sequence[Column],
        weights: Quantity | None,
        response_at: int,
        levels: tuple[Sequence[Partition], Sequence[Partition]],
    ) -> None:
        """`levels` are those in which the weights are summed, and those in which the response is."""
        self._members, self._columns, self._weights = members, columns, weights
        size, layout = len(columns), MatrixLayout(columns)
        self._block_rows = layout.block_rows()
        self.centre, self.origin = np.zeros(size), np.zeros(size)
        """`gram` is about the first, and moments are shared about the second."""
        sums = np.zeros((2, sum(each.size for partitions in levels for each in partitions)))
        found = _Found(np.zeros(size), np.zeros(size), np.zeros((size, size)), sums, 0.0, False)
        if (centre := members.of_first(functools.partial(rough_centre, columns), self._block_rows)) is not None:
            self.centre = centre
            survey = functools.partial(_Reader(layout, weights).survey, self.centre, columns[response_at], levels)
            found = functools.reduce(_Found.joined, members.map(survey, self._block_rows))
        self.low, self.high, self.gram, self._levels, self.heaviest, self.negative_weight = found

    def _reader(self, columns: int | None = None) -> _Reader:
        return _Reader(MatrixLayout(self._columns[:columns], self.centre[:columns]), self._weights)

    def centre_within_site(self) -> Integers:
        """Moves the origin to the site's own means. Returns how many people make each column vary, at the least."""
        self.origin = (self.centre + self.gram[0] / (self.gram[0, 0] or 1)).clip(self.low, self.high)
        self.origin[0] = 0
        self.centre, size = sparing_wide_terms(self._columns, self.origin), len(self._columns)
        within = functools.partial(self._reader().within_site, np.array([self.low, self.high]))
        sums = self._members.total(within, self._block_rows, (size + 2, size))
        self.gram = sums[:size]
        return np.asarray(sums[size:].min(axis=0), np.int64)

    def largest_squares(self, about: Floats) -> Floats:
        """A bound for each column, on one person's part in its squares."""
        return np.asarray(self.heaviest * np.maximum((self.low - about) ** 2, (self.high - about) ** 2))

    # For the guard on leverage, which takes the first so many columns

    def widest_term(self, columns: int) -> slice:
        return next(iter(self._reader(columns).layout.wide), slice(0, 0))

    def scan(self, columns: int, find: Finder) -> Iterator[list[Floats]]:
        return self._members.map(functools.partial(self._reader(columns).high_leverage, find), self._block_rows)

    # For the guard on concentration: each column's squares, then each level's weights, then each level's response.

    def totals(self) -> Floats:
        shift = self.centre - self.origin
        return np.append(np.diag(self.gram) + 2 * shift * self.gram[0] + shift**2 * self.gram[0, 0], self._levels[0])

    def peaks(self) -> Floats:
        return np.append(self.largest_squares(self.origin), self._levels[1] / self._levels[0])

    def squares(self) -> Floats:
        parts = functools.partial(self._reader().squared_parts, self.origin - self.centre)
        return np.append(self._members.total(parts, self._block_rows, len(self._columns)), self._levels[1])
