"""Sums of values and of their products, with no rounding, so that a pooled sum depends only on the pooled rows.

A sum in floating point carries the rounding errors of each site, and those show how the rows are dealt to the sites.
Here each value is first put on one public grid, of `UNIT` steps to 1, by a rule that looks at that value alone. A short
decimal such as 27.3 lies on the grid as it was written, because its binary error would tell its last digit in the sum.

The values are then cut into a few arrays of small whole numbers, as in the error-free matrix product of Ozaki, Ogita,
Oishi and Rump (2012). Sums of products of such digits stay below 2**53, so NumPy and BLAS find them exactly, in any
order. Only the totals become Python integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from protocols.arrays import Array, Bools, Floats
from protocols.sharing.encoding import REALS, Contribution, Encoding

DECIMALS = 6
_SCALE = 10**DECIMALS
_LARGEST_DECIMAL = 2.0**20
_FINEST = -(REALS.fraction_bits // 2 + DECIMALS)
"""The grid holds the multiples of 2**_FINEST."""
_SMALLEST, _LARGEST = 2.0**-94, 2.0**110


def unit(decimals: int = DECIMALS) -> int:
    """The steps of the grid from 0 to 1. A release states its `decimals`, and one that does not has none."""
    return int(10**decimals) << REALS.fraction_bits // 2


UNIT = unit()
# These sums are only released, so the field needs no room for a mask.
_PRODUCTS = Encoding(REALS.integer_bits + 2 * _SCALE.bit_length(), REALS.fraction_bits, spare_bits=1)


def _as_decimals(values: Floats) -> tuple[Floats, Bools]:
    """The values in millionths, and which of them are just that."""
    steps = np.rint(values * _SCALE)
    return steps, (steps / _SCALE == values) & (np.abs(values) < _LARGEST_DECIMAL)


def difference(first: Floats, second: Floats) -> Floats:
    """The difference of two short decimals is a short decimal too, which plain subtraction misses."""
    (one, is_short), (other, is_short_too) = _as_decimals(first), _as_decimals(second)
    return np.where(is_short & is_short_too, (one - other) / _SCALE, first - second)


def _largest(values: Floats) -> float:
    return float(max(values.max(), -values.min()))


def _cut(values: Floats, top: float, finest: int, worth: int) -> Iterator[tuple[Floats, int]]:
    """Digits of the values rounded to 2**finest, where 1 is `worth` so many steps. Each comes with its own worth.

    No magnitude is above `top`. With a `finest` of zero, the values are whole already.
    """
    bits = (55 - len(values).bit_length()) // 2 - 1
    while top > 2.0 ** (finest - 1):
        place = max(math.frexp(top)[1] - bits, finest)
        digits = values if place == finest == 0 else np.rint(scaled := values * 2.0**-place, out=scaled)
        yield digits, worth << place if place >= 0 else worth >> -place
        if place == finest:
            return
        values = np.subtract(values, rest := digits * 2.0**place, out=rest)
        top = _largest(values)


def _digits_of(values: Floats) -> Iterable[tuple[Floats, int]]:
    if not (top := _largest(values)) < _LARGEST:
        return ()  # `contribution` reports it
    if values[0].is_integer() and (np.rint(values) == values).all():
        return _cut(values, top, 0, UNIT)
    steps, short = _as_decimals(values)
    if short.all():
        return _cut(steps, top * _SCALE + 1, 0, UNIT // _SCALE)
    if not short.any():
        return _cut(values, top, _FINEST, UNIT)
    steps *= short
    return itertools.chain(_cut(steps, _largest(steps), 0, UNIT // _SCALE), _cut(values * ~short, top, _FINEST, UNIT))


def _integers(floats: Floats) -> Array:
    return floats.astype(np.int64).astype(object)


class ExactColumn:
    """The values of one block of rows, with zero for a missing one."""

    def __init__(self, values: Floats) -> None:
        self.digits = list(_digits_of(values)) or [(np.zeros(len(values)), 0)]

    def powers(self, add_up: Callable[[Floats], Floats]) -> tuple[Array, Array]:
        """The sums of x and of x², in `UNIT` and its square. `add_up` sums an array over any sets of the rows."""
        sums = sum(_integers(add_up(digits)) * worth for digits, worth in self.digits)
        squares = sum(
            _integers(add_up(one * other)) * (worth * other_worth * (1 + (one is not other)))
            for (one, worth), (other, other_worth) in itertools.combinations_with_replacement(self.digits, 2)
        )
        return np.asarray(sums), np.asarray(squares)


def products(columns: Iterable[ExactColumn]) -> Array:
    """The sum of the products of each two columns, in `UNIT` squared."""
    own = [column.digits for column in columns]
    digits, worths = zip(*itertools.chain(*own), strict=True)
    matrix, starts = np.stack(digits), np.cumsum([0, *map(len, own[:-1])])
    sums = _integers(matrix @ matrix.T)
    for _ in range(2):
        sums = np.add.reduceat(sums * np.array(worths, object), starts, axis=1).T
    return sums


def on_fixed_grid(values: Floats) -> tuple[Floats, Floats]:
    """For values of a known scale, such as years: two parts that add up to the nearest multiple of 2**-42.

    Each part can be summed in floats with no rounding, for up to 2**26 rows and a total of 2**39.
    """
    coarse = np.rint(values * 2.0**14) * 2.0**-14
    return coarse, np.rint((values - coarse) * 2.0**42) * 2.0**-42


def contribution(sums: Array, largest: Floats) -> Contribution:
    """Shares sums in `UNIT` squared. `largest` is the greatest magnitude among the values behind each, or some."""
    return Contribution(_PRODUCTS, sums, bool(((largest == 0) | ((largest > _SMALLEST) & (largest < _LARGEST))).all()))
