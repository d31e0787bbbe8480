"""The values that a variable can take, numbered in order, so that a search can work on integers.

Only integer and correctly rounded arithmetic is used, so that every member finds the same points.
"""

from __future__ import annotations

import datetime
import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.consortium.codebook import Date, Number

# A value may be off its grid by a relative 1e-14, which must stay well under half a step.
_LARGEST_STEP = 1e13
_MANTISSA_BITS = 52
_MANY_POWERS = 8 << _MANTISSA_BITS  # of two, in one range
EPOCH = datetime.date(1970, 1, 1)


class ValueScale(Protocol):
    @property
    def ends(self) -> tuple[int, int]:
        """The numbers of the least and the greatest possible value."""

    def value(self, numbers: Integers) -> Floats: ...

    def numbers(self, values: Floats) -> Integers: ...

    def segments(self, numbers: Integers) -> Integers:
        """Between two numbers of one segment, the values are evenly spaced."""

    def between(self, number: Fraction) -> float:
        """The value at a point between two numbers."""

    def points(self, low: int, high: int, parts: int) -> Integers:
        """At most `parts` − 1 rising numbers, from `low` and below `high`, at which to cut that range."""


def _evenly(low: int, high: int, parts: int) -> Integers:
    step = (high - low) // parts + 1
    # The width of a range of floats can pass 2**63, but unsigned arithmetic wraps to the right numbers.
    offsets = np.arange(1, (high - low) // step + 1, dtype=np.uint64) * np.uint64(step)
    return (offsets + np.uint64((low - 1) % 2**64)).view(np.int64)


@dataclass(frozen=True)
class DecimalGrid:
    """Multiples of 10**-decimals."""

    ends: tuple[int, int]
    decimals: int

    def value(self, numbers: Integers) -> Floats:
        return np.asarray(numbers / float(10**self.decimals))

    def numbers(self, values: Floats) -> Integers:
        return np.asarray(np.rint(values * float(10**self.decimals)), np.int64)

    def segments(self, numbers: Integers) -> Integers:
        return np.zeros_like(numbers)

    def between(self, number: Fraction) -> float:
        return float(number / 10**self.decimals)

    def points(self, low: int, high: int, parts: int) -> Integers:
        return _evenly(low, high, parts)


def _numbered(values: Floats) -> Integers:
    return np.asarray(np.abs(values).view(np.int64) * np.where(values < 0, -1, 1))


@dataclass(frozen=True)
class AllFloats:
    """Every float64 in a range. Read as integers, the bits of positive floats rise with their values."""

    least: float
    greatest: float

    @property
    def ends(self) -> tuple[int, int]:
        low, high = _numbered(np.array([self.least, self.greatest], np.float64)).tolist()
        return low, high

    def value(self, numbers: Integers) -> Floats:
        return np.asarray(np.copysign(np.abs(numbers).view(np.float64), numbers))

    def numbers(self, values: Floats) -> Integers:
        return _numbered(values)

    def segments(self, numbers: Integers) -> Integers:
        return np.asarray(np.sign(numbers) * (np.abs(numbers) >> _MANTISSA_BITS))

    def between(self, number: Fraction) -> float:
        low, high = map(Fraction, self.value(np.array([math.floor(number), math.ceil(number)])).tolist())
        return float(low + (high - low) * (number % 1))

    def points(self, low: int, high: int, parts: int) -> Integers:
        if high - low < parts:
            return _evenly(low, high, parts)
        least, greatest = self.value(np.array([low, high])).tolist()
        if high - low > _MANY_POWERS and max(-least, greatest) < sys.float_info.max / 2:
            # Most floats in such a range are nearly zero, and most people's values are not. A few cuts allow for those.
            # The others are closest near zero, as cubes are, since a codebook's limits are often generous.
            few, nearest = max(parts // 16, 2), min(max(0.0, least), greatest)
            reaches = [end - nearest for end in (least, greatest) if end != nearest]
            steps = np.arange(1, each := (parts - few - 1) // len(reaches)) / max(each, 1)
            by_value = nearest + np.outer(reaches, steps * steps * steps)
            even = np.union1d(_numbered(by_value.ravel()), _evenly(low, high, few))
        elif (least, greatest) == (self.least, self.greatest) and high - low > _MANY_POWERS:
            # With no range to go by, most measurements still lie between 2**-8 and 2**32.
            even = _numbered(np.unique(np.ldexp(1.0, np.arange(parts - 3) * 40 // (parts - 3) - 8)))
        else:
            even = _evenly(low, high, parts - 2)
        # Measurements are mostly short decimals. Cutting on both sides of the shortest ends their search early.
        (likely,) = _numbered(np.array([_shortest_decimal(least, greatest)])).tolist()
        points = np.insert(even, even.searchsorted(likely), [likely - 1, likely])
        return np.asarray(points[(low <= points) & (points < high) & np.append(True, points[1:] > points[:-1])])


def _shortest_decimal(least: float, greatest: float) -> float:
    if least <= 0 <= greatest:
        return 0.0
    middle = least / 2 + greatest / 2
    rounded = (float(f"{middle:.{digits}e}") for digits in range(17))
    return next((value for value in rounded if least <= value <= greatest), least)


def scale_of(variable: Number | Date) -> ValueScale:
    if isinstance(variable, Date):
        first, last = variable.min or datetime.date.min, variable.max or datetime.date.max
        return DecimalGrid(((first - EPOCH).days, (last - EPOCH).days), 0)
    least = -sys.float_info.max if variable.min is None else variable.min
    greatest = sys.float_info.max if variable.max is None else variable.max
    if variable.decimals is not None and max(-least, greatest) * (steps := 10**variable.decimals) < _LARGEST_STEP:
        return DecimalGrid((math.floor(least * steps), math.ceil(greatest * steps)), variable.decimals)
    return AllFloats(least, greatest)
