"""How the columns of shared matrices depend on each other, exactly. The matrices hold the products of integer vectors.

A random multiple of a matrix shows which combinations of its columns are zero, and nothing else. It is opened in the
narrow field, where that is quickest. A combination may be zero there only by a multiple of the modulus, so the parties
then confirm in the matrix's own field that each one's sum of squares is zero. If not, they use that field throughout.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from protocols.arrays import Array
from protocols.mpc.conversion import to_wide
from protocols.mpc.engine import Engine, out_of_range
from protocols.mpc.shared import Shared, concatenate, flatten, unflatten
from protocols.sharing.field import NARROW, Field

_DENOMINATOR = 2520  # every number up to 10 divides it
_LARGEST_WEIGHT = 1 << 24  # so that sums of their products fit a machine word


async def dependent_columns(engine: Engine, label: str, matrices: Sequence[Shared], bits: int) -> list[list[int]]:
    """Opens those that follow from earlier ones, and how. The entries lie below 2**bits. About 9 hops."""
    narrow = unflatten(await engine.truncate_to_narrow(flatten(matrices), 0, bits), matrices)
    found = await _null_spaces(engine, label, narrow)
    squares = []
    for matrix, (_, weights) in zip(matrices, found, strict=True):
        # Whatever these integers are, a sum of squares of zero proves that the column follows from earlier ones.
        whole = NARROW.signed(NARROW.integers(weights) * _DENOMINATOR).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        squares.append(matrix.reshape(1, matrix.size) @ (whole @ whole.T).ravel())
    (exact,) = await engine.are_zero(label, concatenate(squares))
    if doubtful := np.flatnonzero(~exact).tolist():
        for at, again in zip(
            doubtful, await _null_spaces(engine, label, [matrices[at] for at in doubtful]), strict=True
        ):
            found[at] = again
    return [columns for columns, _ in found]


async def _null_spaces(engine: Engine, label: str, matrices: Sequence[Shared]) -> list[tuple[list[int], Array]]:
    field = matrices[0].field
    mixed = await engine.reduce(flatten([engine.random(field, *each.shape) @ each for each in matrices]))
    return [_null_space(field, field.array(each)) for each in unflatten(await engine.reveal(label, mixed), matrices)]


def _null_space(field: Field, rows: Array) -> tuple[list[int], Array]:
    """The columns that follow from earlier ones, and for each the weights that cancel. By Gauss and Jordan's method."""
    (unused, width), pivots, dependent = rows.shape, [], []
    weights = np.zeros((width, width), rows.dtype)
    for column in range(width):
        # The rows are random, so the first is a pivot unless all that are unused hold a zero. A used one goes last.
        if unused and (pivot := field.integers(rows[:1, 0]).item()):
            row = field.combine([(pow(pivot, -1, field.modulus), rows[:1, 1:])])
            rest = field.combine([(1, rows[1:, 1:]), (-1, field.matmul(rows[1:, :1], row))])
            rows, unused = field.concatenate([rest, row]), unused - 1
            pivots.append(column)
        else:
            weights[[*pivots, column], column] = field.concatenate([rows[unused:, 0], field.array([-1])])
            rows = rows[:, 1:]
            dependent.append(column)
    return dependent, weights[:, dependent]


async def have_nullities(engine: Engine, label: str, matrices: Shared, marks: Shared) -> bool:
    """Whether every matrix has as many dependent columns as its row of narrow `marks` has ones. It never has more.

    Its columns, with a random one for each mark, then fall just short of spanning a space with one more dimension. A
    spare random column makes up for that, so random combinations of them all are uniform either way, and are opened.
    Where those cancel, the spare column's weights cancel too only if the others fell short. So one bit shows, and
    neither which matrix failed nor any rank, which would tell what a site can work out alone.
    """
    field, (views, size, _) = matrices.field, matrices.shape
    columns = engine.random(field, views, size + 1, size + 1)
    mixing, weights = (engine.random(field, views, rows, size + 2) for rows in (size, size + 1))
    marked = await engine.reduce(columns[..., :size] * (await to_wide(engine, marks, field))[:, None])
    own = (matrices @ mixing).spread((views, size + 1, size + 2), np.s_[:, :size])
    probes = await engine.reduce(own + concatenate([marked, columns[..., size:]], axis=2) @ weights)
    cancelling = [_null_space(field, field.array(each))[1] for each in await engine.reveal("masked", probes)]
    if any(each.shape[1] > 1 for each in cancelling):
        raise out_of_range()  # which takes a site whose products are those of no people
    # Each matrix that fails adds a uniform number.
    spare = weights[:, size].reshape(1, -1) @ field.concatenate(cancelling)
    return not (await engine.reveal(label, spare)).any()
