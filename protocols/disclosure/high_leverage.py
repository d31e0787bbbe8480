"""At a site: the people whose leverage among its own rows is high, and those rows as the secret check takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers

# Added to the diagonal, relative to it, so that rounding cannot make an aliased direction negative.
_RIDGE = 2.0**-40


def with_ridge(moments: Floats) -> Floats:
    return np.asarray(moments + np.diag(np.diag(moments)) * _RIDGE)


class Finder:
    """Picks those people out of a block. It holds no rows, and so can travel to the site's own workers.

    No row has more than one of the columns in `levels`, so these are eliminated first. A row's leverage is then its
    share of its level's weight, plus the leverage of its other columns about their means in that level.
    """

    def __init__(self, moments: Floats, levels: slice, limit: float) -> None:
        self._levels, self._limit = levels, limit
        self._others = np.delete(np.arange(len(moments)), levels)
        weights, sums = np.diag(moments)[levels], moments[self._others, levels]
        inverses = np.divide(1, weights, out=np.zeros(len(weights)), where=weights > 0)
        # A row that is in none of the levels takes the last entry.
        self._inverses, self._means = np.append(inverses, 0), np.pad(sums * inverses, ((0, 0), (0, 1)))
        rest, squares = moments[np.ix_(self._others, self._others)], np.diag(moments)[self._others]
        self._scales = np.divide(1, np.sqrt(squares), out=np.zeros(len(squares)), where=squares > 0)
        within = (rest - self._means[:, :-1] @ sums.T) * np.outer(self._scales, self._scales)
        spectrum, axes = np.linalg.eigh(within + np.diag(squares == 0))
        spectrum = np.maximum(spectrum, _RIDGE)
        self._whitening, self._least = (axes * spectrum**-0.5).T * self._scales, spectrum[0]

    def may_find(self, peaks: Floats) -> bool:
        """`peaks` bounds one person's part in the squares of each column, of which the first is the ones."""
        reach = np.sqrt(peaks[self._others]) + np.sqrt(peaks[0]) * abs(self._means).max(axis=1)
        bound = min(((reach * self._scales) ** 2).sum() / self._least, ((abs(self._whitening) @ reach) ** 2).sum())
        return not peaks[0] * self._inverses.max() + bound <= self._limit

    def __call__(self, matrix: Floats, persons: Array | None, cells: Integers | None = None) -> list[Floats]:
        """For each such person, rows with the same products as theirs, and no more of them than there are columns.

        `matrix` lacks the columns in `levels`, and `cells` says which of those each row has.
        """
        whitened = self._whitening @ (matrix if cells is None else matrix - self._means.take(cells, axis=1) * matrix[0])
        leverages = np.einsum("ij,ij->j", whitened, whitened)
        if cells is not None:
            leverages += matrix[0] ** 2 * self._inverses.take(cells)
        starts = np.arange(len(leverages)) if persons is None else np.flatnonzero(np.diff(persons, prepend=-1))
        high = np.flatnonzero((leverages if persons is None else np.add.reduceat(leverages, starts)) > self._limit)
        stops = np.append(starts[1:], len(leverages))
        return [self._rows(matrix, cells, slice(starts[at], stops[at])) for at in high]

    def _rows(self, matrix: Floats, cells: Integers | None, own: slice) -> Floats:
        width = len(self._inverses) - 1
        rows = np.zeros((own.stop - own.start, len(matrix) + width))
        rows[:, self._others] = matrix[:, own].T
        if cells is not None:
            rows[:, self._levels] = (cells[own, None] == np.arange(width)) * matrix[0, own, None]
        return rows if len(rows) <= rows.shape[1] else np.asarray(np.linalg.qr(rows, mode="r"))


class LeverageInputs(NamedTuple):
    """A site's part in a secret check. A person's leverage is that of their rows, plus their entry in `known`."""

    moments: Floats
    """About `centre`, as are the rows."""
    centre: Floats
    rows: Floats
    """By person, row and column, padded with zeros."""
    known: Floats

    @classmethod
    def padded(cls, moments: Floats, centre: Floats, high: Sequence[Floats], people: int, rows: int) -> LeverageInputs:
        """A person with more rows than fit keeps the combinations of them that have most leverage at this site.

        The rest count with their leverage here, which is no less than their pooled one.
        """
        padded, known = np.zeros((people, rows, len(centre))), np.zeros(people)
        squares = np.diag(moments)
        roots = np.sqrt(np.where(squares > 0, squares, 1))
        if any(len(own) > rows for own in high):
            inverse = np.linalg.inv(moments / np.outer(roots, roots) + np.diag(squares == 0))
        for at, own in enumerate(high[:people]):
            if len(own) > rows:
                leverages, combinations = np.linalg.eigh((own / roots) @ inverse @ (own / roots).T)
                own, known[at] = combinations[:, -rows:].T @ own, leverages[:-rows].clip(0).sum()
            padded[at, : len(own)] = own
        return cls(moments, centre, padded, known)

    def keeping_to_itself(self, pooled: Bools) -> LeverageInputs:
        """In a larger model, where the site has coefficients of its own for the ones and all columns not `pooled`."""
        order, own = np.argsort(pooled, kind="stable"), int((~pooled).sum())
        squares = np.diag(self.moments)[order]
        roots = np.sqrt(np.where(squares > 0, squares, 1))
        scaled = self.moments[np.ix_(order, order)] / np.outer(roots, roots) + np.diag(squares == 0)
        factor = np.linalg.cholesky(scaled) * roots[:, None] * (squares > 0)[:, None]
        whitened = self.rows[..., order[:own]] @ np.linalg.inv(factor[:own, :own] + np.diag(squares[:own] == 0)).T
        moments, rows = np.zeros_like(self.moments), np.zeros_like(self.rows)
        moments[np.ix_(pooled, pooled)] = with_ridge(factor[own:, own:] @ factor[own:, own:].T)
        rows[..., pooled] = self.rows[..., pooled] - whitened @ factor[own:, :own].T
        return LeverageInputs(moments, np.zeros(len(moments)), rows, self.known + (whitened**2).sum(axis=(1, 2)))

    def with_own_intercept(self, site: int, sites: int, levels: Integers) -> LeverageInputs:
        """With a further column for each site's intercept, whose own part in a leverage does not count.

        The `levels` then need no centring, and so keep their zeros.
        """
        size, total = len(self.centre), self.moments[0, 0]
        source = np.append(np.arange(size), np.zeros(sites, np.intp))
        mine = np.append(np.ones(size), np.arange(sites) == site)
        moments = self.moments[np.ix_(source, source)] * np.outer(mine, mine)
        known = self.known - (self.rows[..., 0] ** 2).sum(axis=1) / (total or 1)
        centre = np.append(self.centre, np.zeros(sites))
        centre[levels] = 0
        return LeverageInputs(moments, centre, self.rows[..., source] * mine, known)
