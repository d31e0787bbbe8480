"""The noise in an approximate fit, curve or test.

Each site gives every person a secret weight of mean one, and the analysis is that of the weighted people. A person's
weight varies the more, the fewer people share some cell with them, or the further their value lies from the others'.
So every sum over a cell moves about as much as it would if a few people came or went. `collinearity` does the same for
the differences between a model's terms.

In a Cox model, or under a log link, risks are exponential in the covariates. One outlier can then move an estimate by
several standard errors, and noise that hid them would leave nothing of it. So there a plain covariate counts only up to
a distance that is typical of the whole site, which no request can change.

A weight counts as a frequency: it enters each sum once, even a sum of squares. The sum of a cell's squared weights,
with that of the weights, would give away its true size. Counts are reported with draws of their own, for a like reason.
The guards go on judging the true data.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Floats, Integers
from protocols.formula.factors import Quantity, Split
from protocols.job.noise import Approximation, Noise
from protocols.job.people import PEOPLE, ROWS, SQUARES, Partition, Population, cell_sums, headcount
from protocols.job.site import Site
from protocols.models.design import EvaluatedBlock, Members
from protocols.rows import BLOCK_ROWS, Block, Pieces

_TYPICAL_SQUARES = 3
_DIGIT_BITS = 16
_REMEMBERED_ROWS, _BLOCK_ROWS = 1 << 21, BLOCK_ROWS // 4


def count_noise(site: Site, label: str, population: Population, parts: int = 1) -> Integers:
    """What to add to the parts of a count of rows. They add up to one draw, so their total is as close as each."""
    if site.noise is None:
        return np.zeros(parts, np.int64)
    people = site.people.headcounts(Partition(population))
    draws = site.noise.reals(label, (parts + 1,)) * math.sqrt(people[SQUARES] / people[PEOPLE] if people.any() else 1)
    running = np.cumsum(draws[1:] - draws[1:].mean() + draws[0] / parts)
    return np.asarray(np.diff(np.rint(running), prepend=0), np.int64)


def most_rows(n: int, approximation: Approximation) -> int:
    """A bound on the true number of rows, and on the sum of their weights, from a count that may have noise."""
    return 2 * n + math.ceil(20 * math.sqrt(approximation.variance)) if approximation.affected else n


class Tabulation(NamedTuple):
    """The cells of some splits, and the measured values that are summed in each."""

    splits: tuple[Split, ...]
    values: tuple[Quantity, ...] = ()


class Spread(NamedTuple):
    """A site's people in some cells, and for each value its means and its squares about them."""

    cells: Tabulation
    people: Floats
    rows: Floats
    means: Floats
    squares: Floats

    def parts(self, reading: EvaluatedBlock, codes: Integers, bounds: Mapping[Quantity, float]) -> Iterable[Floats]:
        """For each value, each row's part in the squares of its cell. A square counts up to any bound on it."""
        for value, means, squares in zip(self.cells.values, self.means, self.squares, strict=True):
            own = np.square(reading.values(value) - _of_rows(means, codes))
            own = np.minimum(own, bounds[value]) if value in bounds else own
            yield own / _of_rows(np.where(squares > 0, squares, np.inf), codes)


def _of_rows(of_cells: Floats, codes: Integers) -> Floats:
    """One cell's value stands for all rows."""
    return of_cells if len(of_cells) == 1 else of_cells.take(codes)


def bounds_on_outliers(site: Site, quantities: Iterable[Quantity]) -> dict[Quantity, float]:
    """For each plain variable, a few times its mean square among all of the site's people.

    Those at the median do not count, so that the few who differ from a common value are not taken for outliers.
    """
    bounds = {}
    for each in quantities:
        if each.measured and each.linear and len(each.variables) == 1:
            values = Pieces(site.rows, site.people.mask(Population().needing(each)), each.values, width=1)
            if blocks := values.map(lambda own: (len(own), own.mean(), own.var())):
                sizes, means, variances = np.array(blocks).T
                squares = sizes @ (variances + (means - sizes @ means / sizes.sum()) ** 2)
                if differing := sizes.sum() - _rows_at_the_median(values, int(sizes.sum())):
                    bounds[each] = float(_TYPICAL_SQUARES * squares / differing)
    return bounds


def _rows_at_the_median(values: Pieces[Floats], size: int) -> int:
    """Finds the lower middle value a digit at a time, in the order of its bits (radix selection)."""

    def tally(shift: int, leading: int, own: Floats, counts: Floats) -> None:
        bits = (own + 0.0).view(np.int64)  # adding zero turns −0 into 0
        keys = (bits ^ (bits >> 63 | np.int64(-(2**63)))).view(np.uint64) >> shift
        np.add.at(counts, keys[keys >> _DIGIT_BITS == leading].astype(np.intp) % len(counts), 1.0)

    leading, below = 0, 0
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        (counts,) = values.add_up(functools.partial(tally, shift, leading), 1 << _DIGIT_BITS)
        digit = int(np.searchsorted(counts.cumsum(), (size - 1) // 2 - below, "right"))
        leading, below = leading << _DIGIT_BITS | digit, below + int(counts[:digit].sum())
    # If the two middle values differ, the median lies between them.
    return int(counts[digit]) * (below + int(counts[digit]) > size // 2)


def _headcounts(spreads: Sequence[Spread], reading: EvaluatedBlock) -> list[Floats]:
    """For each: the people, the rows, and then each value's sums."""

    @functools.cache  # a model's numbers all have the same cells
    def counts(splits: tuple[Split, ...], size: int) -> Integers:
        return headcount(reading.block.persons, reading.cells(splits), size)[[PEOPLE, ROWS]]

    @functools.cache
    def sums(splits: tuple[Split, ...], size: int, value: Quantity) -> Floats:
        return cell_sums(reading.cells(splits), reading.values(value), size)

    return [
        np.array([*counts(splits, len(people)), *(sums(splits, len(people), each) for each in values)], np.float64)
        for (splits, values), people, *_ in spreads
    ]


def _squares(spreads: Sequence[Spread], reading: EvaluatedBlock) -> list[Floats]:
    tables = [np.zeros(each.squares.shape) for each in spreads]
    for ((splits, values), _, _, means, _), table in zip(spreads, tables, strict=True):
        codes = reading.cells(splits)
        for value, own, line in zip(values, means, table, strict=True):
            line += cell_sums(codes, np.square(reading.values(value) - _of_rows(own, codes)), len(own))
    return tables


def find_spreads(members: Members, cells: Iterable[Tabulation]) -> list[Spread]:
    """In two passes over the rows."""
    spreads = []
    for each in cells:
        zeros = np.zeros((len(each.values) + 1, math.prod(len(split.levels) for split in each.splits)))
        spreads.append(Spread(each, zeros[0], zeros[0], zeros[1:], zeros[1:]))

    def totals(of_block: Callable[..., list[Floats]], further: int) -> Iterable[tuple[Spread, Floats]]:
        sums = [np.zeros((further + len(each.means), len(each.people))) for each in spreads]
        for found in members.map(functools.partial(of_block, spreads), BLOCK_ROWS):
            sums = list(map(np.add, sums, found))
        return zip(spreads, sums, strict=True)

    spreads = [
        each._replace(people=sums[0], rows=sums[1], means=sums[2:] / np.maximum(sums[1], 1))
        for each, sums in totals(_headcounts, 2)
    ]
    return [each._replace(squares=sums) for each, sums in totals(_squares, 0)]


class NoiseWeights:
    """A site's secret weights. It holds no rows, and so can travel to the site's own workers."""

    def __init__(
        self,
        noise: Noise,
        members: Members,
        cells: Iterable[Tabulation],
        bounds: Mapping[Quantity, float] | None = None,
        further: Iterable[Callable[[EvaluatedBlock], Floats]] = (),
        *,
        by_rows: bool = False,
    ) -> None:
        """Each of `further` gives the rows' parts in some other sum that is to be hidden.

        With `by_rows`, a person's part in a cell is at least their share of its rows.
        """
        self._further, self._by_rows = list(further), by_rows
        self._known: Floats | None = None
        self.noise, self._spreads, self._bounds = noise, find_spreads(members, dict.fromkeys(cells)), bounds or {}

    def __call__(self, block: Block) -> Floats:
        if self._known is not None and not np.isnan(known := self._known.take(block.positions)).any():
            return known
        return self.noise.weights("weights", block, self.portions(EvaluatedBlock(block)))

    def remember(self, members: Members) -> None:
        """For many passes, where the rows are few and at hand. A weight takes far longer than a pass's own work."""
        rows = members.rows
        if rows.in_memory and rows.persons is None and rows.size <= _REMEMBERED_ROWS:
            known = np.full(rows.size, np.nan)
            known[members.mask] = np.concatenate([[], *members.map(lambda each: self(each.block), _BLOCK_ROWS)])
            self._known = known

    def portions(self, reading: EvaluatedBlock) -> Floats:
        """Each person's largest part in any cell's size or squares. It is the same in all of their rows."""
        block, portions = reading.block, np.zeros(reading.size)
        starts = None if block.persons is None else np.flatnonzero(np.diff(block.persons, prepend=-1))

        def for_each_person(combine: np.ufunc, values: Floats) -> Floats:
            if starts is None:
                return values
            return np.repeat(combine.reduceat(values, starts), np.diff(starts, append=block.size))

        counted = set()
        for spread in self._spreads:
            codes = reading.cells(spread.cells.splits)
            if spread.cells.splits not in counted:
                counted.add(spread.cells.splits)
                np.maximum(portions, 1 / _of_rows(spread.people, codes), out=portions)
            if self._by_rows:
                np.maximum(portions, for_each_person(np.add, 1 / spread.rows[codes]), out=portions)
            for parts in spread.parts(reading, codes, self._bounds):
                np.maximum(portions, for_each_person(np.add, parts), out=portions)
        for parts_in in self._further:
            np.maximum(portions, for_each_person(np.add, parts_in(reading)), out=portions)
        return for_each_person(np.maximum, np.minimum(portions, 1))

    def times(self, weights: Quantity | None) -> Quantity:
        """These weights, or their product with the request's own."""
        if weights is None:
            return Quantity("the noise", frozenset(), self)
        return Quantity("the noisy weights", weights.variables, lambda block: self(block) * weights.values(block))


def of_each_person(persons: Array | None, weights: Floats) -> Floats:
    """From the weights of their rows."""
    return weights if persons is None else weights[np.diff(persons, prepend=-1) != 0]
