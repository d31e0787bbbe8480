"""Symmetric matrices that are too telling to open: their inverses, and what little a fit must know of them.

A matrix is first divided by public powers of two, so that its eigenvalues lie from 0 to below 1. Newton and Schulz's
iteration inverts a small one in few hops, but takes some thirty products of the whole. So a large matrix is cut in two,
and inverted through a Schur complement. Rows that have nothing off the diagonal, such as the levels of one term, go
first and cost next to nothing.
"""

from __future__ import annotations

import math

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.mpc.comparison import is_negative
from protocols.mpc.engine import Engine
from protocols.mpc.fixed import MASK_ROOM, FixedPoint, room_to_invert
from protocols.mpc.shared import Product, Shared, concatenate, flatten
from protocols.sharing.encoding import to_fixed
from protocols.sharing.field import Field

_ACCURACY_BITS = 30
_CONDITION_BITS = range(36, 45)
_LARGEST_BLOCK = 16
_CAP_SQUARINGS = 4
_THRESHOLDS = 14
_SHORTFALL_BITS = 40


def _precision(condition_bits: int) -> int:
    return condition_bits + _ACCURACY_BITS + 8


LEAST_FIELD_BITS = room_to_invert(_precision(_CONDITION_BITS[0]), _CONDITION_BITS[0])


class LinearAlgebra(FixedPoint):
    """It resolves eigenvalues down to about 2**-30, or 2**-38 where the field has room."""

    def __init__(self, engine: Engine, field: Field) -> None:
        self._condition = max(bits for bits in _CONDITION_BITS if room_to_invert(_precision(bits), bits) <= field.bits)
        super().__init__(engine, _precision(self._condition))
        self._field = field
        self.high = min(field.bits - MASK_ROOM - 2 * self.precision, 100)
        """All values lie between ±2**high."""

    def public(self, values: Floats) -> Shared:
        """For values that are the same at every party, bit for bit."""
        return Shared.public(self._field, to_fixed(values, self.precision), self.precision)

    async def load(self, values: Shared, entries: Bools, exponents: Integers) -> Shared:
        """The matrix with these `entries` of its upper triangle. Row and column j are divided by 2**exponents[j]."""
        rows, columns = np.nonzero(entries)
        scaled = await self.rescale(divided(values, exponents[rows] + exponents[columns]), self.precision, 1)
        return _mirrored(scaled, len(entries), rows, columns)

    async def product(self, values: Product | Shared) -> Shared:
        return await self.rescale(values, self.precision, self.high)

    async def inverse(self, matrix: Shared, apart: slice = slice(0, 0)) -> Shared:
        """The rows in `apart` must be zero in each other's columns. See `singularity` for whether it is right."""
        every = np.arange(len(matrix))
        order = np.append(every[apart], np.delete(every, apart))
        inverse, back = await self._inverse(matrix[np.ix_(order, order)], len(every[apart])), np.argsort(order)
        return inverse[np.ix_(back, back)]

    async def _inverse(self, matrix: Shared, diagonal: int = 0) -> Shared:
        size = len(matrix)
        if size <= _LARGEST_BLOCK:
            # `invert` adds a ridge ε. With Y = εX, a factor (1 + Y)(1 + Y²) takes it out again, up to Y⁴.
            inverse = await self.invert(matrix, self._condition, _ACCURACY_BITS)
            error = await self.rescale(inverse.halved(self._condition), self.precision, 1)
            for _ in range(2):
                both = await self.product(concatenate([inverse, error]) @ error)
                inverse, error = inverse + both[:size], both[size:]
            return inverse
        cut = diagonal or size // 2
        corner, across, steps = matrix[:cut, :cut], matrix[:cut, cut:], np.arange(cut)
        if diagonal:
            reciprocals = await self.invert_diagonal(corner[steps, steps], self._condition)
            first = reciprocals.spread((cut, cut), (steps, steps))
            if cut == size:
                return first
            slopes = await self.product(reciprocals[:, None] * across)
        else:
            first = await self._inverse(corner)
            slopes = await self.product(first @ across)
        rest = await self._inverse(matrix[cut:, cut:] - await self._symmetric(across.T @ slopes))
        side = await self.product(slopes @ rest)
        top = concatenate([first + await self._symmetric(side @ slopes.T), -side], 1)
        return concatenate([top, concatenate([-side.T, rest], 1)])

    async def nearby(self, matrix: Shared, other: Shared) -> tuple[Shared, Shared] | None:
        """From the inverse of an `other` matrix: this one's, and the logarithm of the ratio of their determinants.

        Both are series in R = I − matrix · other, to the 16th power. It opens whether R is small enough for that, with
        eigenvalues below 0.3, and gives None if not. That takes seven hops, and the rest four.
        """
        size = len(matrix)
        identity = self.public(np.eye(size))
        first = identity - await self.product(matrix @ other)
        powers = concatenate([first, await self.product(first @ first)])
        if not await self.is_small((powers[size:] * powers[size:].T).reshape(1, size * size).sum(1), -7):
            return None
        for _ in range(2):
            powers = concatenate([powers, await self.product(powers @ powers[-size:])])
        powers, steps = powers.reshape(8, size, size), np.arange(size)
        half, later = other @ (identity + powers[:-1].sum(0)), (powers * powers[-1].T).sum(2).sum(1)
        both = await self.product(flatten([half, later]))
        inverse, traces = both[:-8].reshape(size, size), concatenate([powers[:, steps, steps].sum(1), both[-8:]])
        logarithm = (to_fixed(-1 / np.arange(1, 17), self.precision)[None] @ traces).halved(self.precision)
        return inverse + await self.product(inverse @ powers[-1]), logarithm

    async def _symmetric(self, products: Product) -> Shared:
        """As `product`, at half the cost."""
        rows, columns = np.triu_indices(len(products))
        return _mirrored(await self.product(products[rows, columns]), len(products), rows, columns)

    async def singularity(self, inverse: Shared) -> Shared:
        """At least 1 if `inverse` is too large to be right. It has so few digits that it is otherwise only noise."""
        return await self.rescale(_trace(inverse).halved(self._condition - 6), 10, 10 + len(inverse).bit_length())

    async def shortfall(self, matrix: Shared, cap: float, apart: slice = slice(0, 0)) -> Shared | None:
        """By what share the matrix falls short of `cap` in each direction, or None if it does so nowhere.

        An eigenvalue λ becomes (1 + λ/16·cap)**-16. That is 1 − λ/cap for a small one, and is rounded away from
        75·cap on. So it tells which combinations of the columns are nearly zero for everyone, and nothing of the rest.
        """
        ridge = self.public(np.array([math.ldexp(cap, _CAP_SQUARINGS)]))
        ridged = (matrix + ridge * np.eye(len(matrix), dtype=np.int64)).halved(1)
        inverse = await self.inverse(await self.product(ridged), apart)
        scale = to_fixed(np.array(math.ldexp(cap, _CAP_SQUARINGS - 1)), self.precision)
        margin = (1 << 2 * self.precision - 2) - _trace(inverse) * scale
        found = await is_negative(self.engine, margin, 2 * self.precision + len(matrix).bit_length() + 1)
        if (await self.engine.are_zero("verdict: collinearity", found))[0].all():
            return None
        short = await self._symmetric(inverse * ridge.halved(1))
        for _ in range(_CAP_SQUARINGS):
            short = await self._symmetric(short @ short)
        return await self.finish(short, _SHORTFALL_BITS, 1)


def _mirrored(values: Shared, size: int, rows: Integers, columns: Integers) -> Shared:
    steps = np.arange(size)
    return values.spread((size, size), (rows, columns))[np.minimum.outer(steps, steps), np.maximum.outer(steps, steps)]


def _trace(matrix: Shared) -> Shared:
    steps = np.arange(len(matrix))
    return matrix[None, steps, steps].sum(1)


def divided(values: Shared, exponents: Integers) -> Shared:
    """Each value over its own power of two, with no communication."""
    top = int(exponents.max())
    return (values * _powers(top - exponents)).halved(top)


def _powers(exponents: Integers) -> Array:
    return np.asarray(1 << exponents.astype(object), object)


async def root_exponents(engine: Engine, squares: Shared, high: int) -> Integers:
    """Opens for each value below 2**high the least e for which it is below 4**e. About 35 hops."""
    lowest = (53 - squares.fraction_bits) // 2
    found, step = np.full(len(squares), lowest), math.ceil(((high + 1) // 2 + 1 - lowest) / (_THRESHOLDS + 1))
    while True:
        tried = np.minimum(found[:, None] + step * np.arange(1, _THRESHOLDS + 1) - 1, (high + 1) // 2)
        bounds = _powers(2 * tried + squares.fraction_bits)
        below = await is_negative(engine, squares[:, None] - bounds, high + squares.fraction_bits + 2)
        found = found + step * (_THRESHOLDS - await engine.reveal("verdict: column scales", below.sum(1)))
        if step == 1:
            return np.asarray(found, np.int64)
        step = math.ceil(step / (_THRESHOLDS + 1))
