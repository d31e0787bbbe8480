"""Linear algebra on opened sums that gives the same bits at every party.

BLAS and LAPACK add in an order that depends on the processor. All but `invert` is elementwise IEEE arithmetic or an
exactly rounded sum, so the parties can sign the same coefficients without comparing them first.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats

_FEWEST_APART = 8
_ROUNDING = 2.0**-24  # the root of a generous bound on the relative error of a pooled sum of products


def dot(left: Floats, right: Floats) -> float:
    return math.fsum((left * right).tolist())


def combine(weights: Floats, rows: Floats) -> Floats:
    """`weights @ rows`, with the rows added one after another."""
    return np.asarray(functools.reduce(np.add, rows * weights[:, None], np.zeros(rows.shape[1])))


def solve(matrix: Floats, vector: Floats) -> Floats | None:
    """None, unless the matrix is positive definite."""
    if matrix.all() or (apart := _apart(matrix)).sum() < _FEWEST_APART:
        return _solve(matrix, vector)
    # The levels of a category go first, since they then fill in none of their zeros.
    pivots, rows = np.diag(matrix)[apart], np.column_stack([matrix[:, ~apart], vector])
    if not (pivots > 0).all():
        return None
    own = rows[apart] / pivots[:, None]
    rest = functools.reduce(np.subtract, map(np.outer, rows[apart, :-1], own), rows[~apart])
    if (others := _solve(rest[:, :-1], rest[:, -1])) is None:
        return None
    solution = np.empty(len(vector))
    solution[~apart], solution[apart] = others, own[:, -1] - combine(others, own[:, :-1].T)
    return solution


def _apart(matrix: Floats) -> Bools:
    """Columns of which no two have a product."""
    chosen, barred = np.zeros((2, len(matrix)), np.bool_)
    for at in np.argsort(np.count_nonzero(matrix, axis=1), kind="stable").tolist():
        if not barred[at]:
            chosen[at] = True
            barred |= matrix[at] != 0
    return np.asarray(chosen)


def _solve(matrix: Floats, vector: Floats) -> Floats | None:
    rows = np.column_stack([matrix, vector])
    for at, row in enumerate(rows):
        if not row[at] > 0:
            return None
        rows[at + 1 :, at + 1 :] -= (row[at + 1 : -1, None] / row[at]) * row[at + 1 :]
    solution = rows[:, -1].copy()
    for at in reversed(range(len(rows))):
        solution[at] /= rows[at, at]
        solution[:at] -= rows[:at, at] * solution[at]
    return solution


def invert(matrix: Floats) -> Floats:
    """Of a positive definite matrix, by LAPACK. So what follows from it must pass through `Party.agree`."""
    scales = np.outer(*[np.diag(matrix) ** -0.5] * 2)
    return np.asarray(np.linalg.inv(matrix * scales) * scales)


class Elimination(NamedTuple):
    kept: list[int]
    """The columns that are not aliased with those before them."""
    whitening: Floats
    """A lower triangle that makes those orthonormal."""
    relations: Floats
    """For each of the others, a combination of the columns that is zero."""
    inflation: float
    """The most by which cancellation magnifies the rounding of a kept column."""


def eliminate(gram: Floats, floors: Floats, noise: Floats | float = 0.0) -> Elimination:
    """Gram-Schmidt, left to right as in R. A column is aliased if what is left of its squares is below its floor.

    So it is if rounding could explain what is left, or any further `noise` in the roots of the columns' squares.
    """
    size, norms = len(gram), np.sqrt(np.maximum(np.diag(gram), 0))
    rest, mixing = gram.copy(), np.eye(size)
    kept, inflation = [], 1.0
    for at in range(size):
        if (pivot := rest[at, at]) > max(dot(abs(mixing[at]), norms * _ROUNDING + noise) ** 2, floors[at]):
            kept.append(at)
            inflation = max(inflation, dot(parts := mixing[at] * norms, parts) / pivot)
            ratios = rest[at + 1 :, at, None] / pivot
            mixing[at + 1 :, : at + 1] -= ratios * mixing[at, : at + 1]
            rest[at + 1 :, at + 1 :] -= ratios * rest[at, at + 1 :]
    whitening = mixing[np.ix_(kept, kept)] / np.sqrt(np.diag(rest)[kept])[:, None]
    return Elimination(kept, whitening, np.delete(mixing, kept, axis=0), inflation)
