"""A site's sums for every pair of variables, over the people who have both. One pass of matrix products gives them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.disclosure.leverage import Finder
from protocols.formula.factors import Quantity
from protocols.rows import Block, Rows
from protocols.sharing.exact import UNIT, ExactColumn, products

_CELLS_PER_BLOCK = 1 << 17
_FEWEST_ROWS = 8192


class PairSums:
    """A missing value counts as zero. A class is the people who have a variable, or one value of a flag.

    Class i is that of variable i. The zeros of each flag follow, and then their ones.
    """

    def __init__(self, rows: Rows, members: Bools, variables: Sequence[Quantity]) -> None:
        self._rows, self._members, self._variables = rows, members, variables
        size, classes = len(variables), len(variables) + 2 * len(_flags(variables))
        self.n = int(np.count_nonzero(members))
        self.counts = np.zeros((classes, classes))
        self._sums, self._squares = np.zeros((2, size, classes), object)
        """Of each variable within each class. These and the products are exact, in `UNIT` squared."""
        self._products = np.zeros((size, size), object)
        self.magnitudes = np.zeros((size, size + classes))
        """The sums of |xy|, and then of x² within each class. No person may dominate these."""
        low, high = np.full((2, size), np.nan)
        totals = self.counts, self._sums, self._squares, self._products, self.magnitudes
        for *sums, least, most in rows.map(functools.partial(_of_block, variables), members, _block_rows(variables)):
            for total, own in zip(totals, sums, strict=True):
                total += own
            low, high = np.fmin(low, least), np.fmax(high, most)
        low, high = np.nan_to_num([low, high], posinf=np.inf, neginf=-np.inf)
        self.largest = np.maximum(-low, high)
        means = np.diag(self._sums) / (np.maximum(np.diag(self.counts)[:size], 1).astype(int).astype(object) * UNIT**2)
        self.centre = means.astype(np.float64)
        self.reach = np.maximum(self.centre - low, high - self.centre)
        """The farthest that any value lies from `centre`."""

    def _total(self, function: Callable[[Sequence[Quantity], Block], Floats], zeros: Floats) -> Floats:
        variables = self._variables
        return sum(self._rows.map(functools.partial(function, variables), self._members, _block_rows(variables)), zeros)

    def terms(self) -> tuple[Floats, Floats | float, Callable[[], Floats]]:
        """For `Concentration`: `magnitudes`, a bound on any one person's part, and the sums of those parts squared.

        With several rows for a person, the sums of |x| within each class follow.
        """
        if self._rows.persons is not None:
            size = len(self.centre)
            totals, squares = self._total(_by_person, np.zeros((2, size, size + 2 * len(self.counts))))
            return totals, np.inf, lambda: squares
        top = self.largest
        peaks = np.hstack([np.outer(top, top), np.outer(top**2, np.ones(len(self.counts)))])
        return self.magnitudes, peaks, lambda: self._total(_squared_terms, np.zeros_like(self.magnitudes))

    @property
    def _exact_counts(self) -> Array:
        return np.asarray(self.counts.astype(np.int64).astype(object) * UNIT**2)

    def pair_moments(self, x: Integers, y: Integers) -> Array:
        """The upper triangles of the exact moment matrices of (1, x, y)."""
        counts, sums, squares = self._exact_counts, self._sums, self._squares
        return np.stack(
            [counts[x, y], sums[x, y], sums[y, x], squares[x, y], self._products[x, y], squares[y, x]], axis=-1
        )

    def joint_moments(self) -> Array:
        """The exact moment matrix of 1, each variable, and an indicator that each is missing."""
        size, n = len(self.centre), self.n * UNIT**2
        counts, sums = self._exact_counts[:size, :size], self._sums[:, :size]
        first = np.concatenate([np.array([n], object), np.diag(sums), n - np.diag(counts)])
        by_absent = np.diag(sums)[:, None] - sums
        both_absent = n - np.add.outer(np.diag(counts), np.diag(counts)) + counts
        body = np.block([[self._products, by_absent], [by_absent.T, both_absent]])
        return np.vstack([first, np.column_stack([first[1:], body])])

    def per_person(self, peaks: Floats) -> Floats:
        """Bounds on one person's part in some sums, from those on one row's."""
        return peaks if self._rows.persons is None else np.full_like(peaks, np.inf)

    def scan(self, members: Bools, chosen: Sequence[int], columns: int, find: Finder) -> Iterator[list[Floats]]:
        """For `Leverage`: the rows behind the first `columns` of `joint_moments`, for some variables and people."""
        variables, centre = [self._variables[at] for at in chosen], self.centre[list(chosen), None]

        def of_block(block: Block) -> list[Floats]:
            values, absent = _values(variables, block)
            return find(np.vstack([np.ones(block.size), values - centre, absent])[:columns], block.persons)

        return self._rows.map(of_block, members, _block_rows(variables))


def _block_rows(variables: Sequence[Quantity]) -> int:
    return max(_CELLS_PER_BLOCK // len(variables), _FEWEST_ROWS)


def _flags(variables: Sequence[Quantity]) -> list[int]:
    return [at for at, variable in enumerate(variables) if not variable.measured]


def _values(variables: Sequence[Quantity], block: Block) -> tuple[Floats, Bools]:
    values = np.stack([variable.values(block) for variable in variables])
    absent = np.isnan(values)
    values[absent] = 0
    return values, absent


def _classes(variables: Sequence[Quantity], values: Floats, absent: Bools) -> tuple[Floats, Integers]:
    """Indicator rows, and which of them is each class's. Complete variables share the first."""
    lacking, flags = absent.any(axis=1), _flags(variables)
    rows = np.vstack([np.ones(values.shape[1]), ~absent[lacking], ~absent[flags] - values[flags], values[flags]])
    return rows, np.append(lacking.cumsum() * lacking, np.arange(lacking.sum() + 1, len(rows)))


def _squared_terms(variables: Sequence[Quantity], block: Block) -> Floats:
    values, absent = _values(variables, block)
    return _magnitudes(values**2, *_classes(variables, values, absent))


def _by_person(variables: Sequence[Quantity], block: Block) -> Floats:
    values, absent = _values(variables, block)
    (rows, which), sizes, sums = _classes(variables, values, absent), np.abs(values), []
    for own in sizes:
        products, squares, plain = (block.by_person((each * own).T) for each in (sizes, rows * own, rows))
        parts = np.hstack([products, squares[:, which], plain[:, which]])
        sums.append([parts.sum(axis=0), np.square(parts).sum(axis=0)])
    return np.array(sums).swapaxes(0, 1)


def _of_block(variables: Sequence[Quantity], block: Block) -> tuple[Array, ...]:
    """The counts, sums, squares, products and magnitudes. Then the least and the greatest values."""
    values, absent = _values(variables, block)
    rows, which = _classes(variables, values, absent)
    columns = list(map(ExactColumn, values))
    # One matrix product has all the sums over the first class, which is often the only one.
    moments = products([ExactColumn(rows[0]), *columns])
    sums, squares = np.zeros((2, len(columns), len(rows)), object)
    sums[:, 0], squares[:, 0] = moments[0, 1:] // UNIT, np.diag(moments)[1:]
    for at, column in enumerate(columns if len(rows) > 1 else ()):
        sums[at, 1:], squares[at, 1:] = column.powers(lambda terms: rows[1:] @ terms)
    present = np.where(absent, np.nan, values) if absent.any() else values
    return (
        (rows @ rows.T)[np.ix_(which, which)],
        sums[:, which] * UNIT,
        squares[:, which],
        moments[1:, 1:],
        _magnitudes(np.abs(values), rows, which),
        np.fmin.reduce(present, axis=1),
        np.fmax.reduce(present, axis=1),
    )


def _magnitudes(values: Floats, rows: Floats, which: Integers) -> Floats:
    return np.hstack([values @ values.T, ((values * values) @ rows.T)[:, which]])
