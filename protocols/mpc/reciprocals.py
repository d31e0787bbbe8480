"""Reciprocals and logarithms of shared values, found together, and cheaply again once the values have moved a little.

Both come from a *guess* y whose logarithm is known exactly. The product r = xy lies within a public factor of one.
There 1/r and log r are Chebyshev series in the same argument, so they share all their products, and 1/x = y/r and
log x = log r − log y. The result is itself such a guess, for the next values.

A series' length grows with the root of r's range. Where that would cost too much, the guess is first brought close: a
rough logarithm ℓ of r takes one product for every 1.5 bits of the range, and the new guess is y·exp(−ℓ).

Public constants come from integers, or from +, −, ×, ÷ and square roots of floats, which round alike at every party.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.mpc.fixed import MASK_ROOM, FixedPoint, series_steps
from protocols.mpc.shared import Shared, stack
from protocols.sharing.encoding import to_fixed

_LN2 = Fraction("0.693147180559945309417232121458")
_SERIES_ERROR = 2.0**-41
_SLOPE_BITS = 12
_LEAST_DRIFT, _LONGEST_DRIFT = 2.0**-11, 5.6
# A series may take so many baby steps at any size. More pay where the values are few, since they save hops.
_FEWEST_STEPS, _STEPS_OF_ALL = 10, 12_000
# The logistic map u ← 23/8·u(1 − u), in eighths: the logarithm of its rate, and the point at which it settles.
_RATE, _LOG_RATE, _SETTLED = 23, 1.056052674249314, 15 / 23
_ROUGH_BITS, _ROUGH_ERROR = 20, 0.072
_EXP_TERMS, _EXP_REACH = 16, 3


class Reciprocals(NamedTuple):
    inverses: Shared
    logs: Shared
    """Of the values, with the computation's precision."""


def room_for_reciprocals(precision: int, span: int, bits: int) -> int:
    """The bits of a field for `reciprocals`, if neither its inputs nor its results have more than `bits` in all."""
    series = max(3 * precision + 10, 2 * precision + span + 5, 2 * (span + _ROUGH_BITS) + 12)
    return MASK_ROOM + max(series, max(precision + bits, 2 * bits - span + _SLOPE_BITS) + span // 2 + 4)


async def reciprocals(
    fixed: FixedPoint,
    values: Shared,
    span: tuple[int, int],
    fraction_bits: int,
    known: Reciprocals | None = None,
    drift: float = math.inf,
) -> Reciprocals:
    """For a vector between the powers of two in `span`. Results are good to 2**-36, given the `fraction_bits`.

    `known` are those of other values, whose logarithms differ from these by at most `drift`.
    """
    low, high = span
    top, reach = 2 - low, (high - low + 1) // 2
    if known is None or drift > reach * _LN2:
        middle, ones = low + reach, np.ones(values.shape, np.int64)
        logs = Shared.public(values.field, ones, fixed.precision) * round(middle * _LN2 * 2**fixed.precision)
        known = Reciprocals(Shared.public(values.field, ones).halved(middle), logs)
        drift = float(reach * _LN2)
    if drift > _LONGEST_DRIFT or _series(drift).steps > _FEWEST_STEPS + _STEPS_OF_ALL // values.size:
        known, drift = await _approach(fixed, values, known, math.ceil(drift / _LN2), fraction_bits, top), _ROUGH_ERROR
    centre, slope, _, coefficients = _series(drift)
    ratios = values * known.inverses
    ratios = ratios.with_fraction_bits(max(ratios.fraction_bits, fixed.precision))
    shifted = (int(Fraction(centre) * 2**ratios.fraction_bits) - ratios) * slope
    arguments = await fixed.rescale(shifted.halved(_SLOPE_BITS), fixed.precision, 1)
    ((factors, logs),) = await fixed.chebyshev([arguments], [coefficients], 9)
    return Reciprocals(await fixed.rescale(factors * known.inverses, fraction_bits, top), known.logs + logs)


class _Series(NamedTuple):
    """Of 1/r and log r, in the argument (centre − r)·slope, where the slope has `_SLOPE_BITS` fraction bits."""

    centre: float
    slope: int
    steps: int
    coefficients: Floats


@functools.lru_cache(16)
def _series(drift: float) -> _Series:
    """For r within exp(±drift). It is a multiple of Poisson's kernel 1 − 2ρx + ρ², whose series are known."""
    largest = _above_exp(max(drift, _LEAST_DRIFT))
    slope = int(2 ** (_SLOPE_BITS + 1) / (largest - 1 / largest))
    width = 2**_SLOPE_BITS / slope
    centre = math.sqrt(1 + width * width)
    rho, powers = width / (centre + 1), [1.0]
    while 2 * powers[-1] * rho * largest > _SERIES_ERROR * (1 - rho):
        powers.append(powers[-1] * rho)
    while len(powers) < series_steps(len(powers)).terms:  # these cost nothing
        powers.append(powers[-1] * rho)
    terms, orders = np.array(powers[1:]), np.arange(1, len(powers))
    logs = np.append(math.fsum(terms * terms / orders), -2 * terms / orders)
    return _Series(centre, slope, math.isqrt(len(powers)), np.array([np.append(1, 2 * terms), logs]))


def _above_exp(value: float) -> float:
    """Just above exp(value), for values up to a few."""
    power = 1 / (1 - value / 4096)
    for _ in range(12):
        power *= power
    return power * (1 + 1e-9)


async def _approach(
    fixed: FixedPoint, values: Shared, known: Reciprocals, reach: int, fraction_bits: int, top: int
) -> Reciprocals:
    """A close guess, from one that is within 2**reach. About 4/3·reach + 12 hops.

    The logistic map multiplies a small u by its rate, until u settles. Adding up how far u still has to go counts
    those steps, and gives ℓ ≈ −log u, to within 0.07 for u ≤ 1/4.
    """
    span = 2 * reach + 2
    bits, steps, longest = span + _ROUGH_BITS, span * 21 // 32 + 1, 2 * math.ceil((span * _LN2 + Fraction(1, 8)) / 2)
    iterates = [await fixed.rescale((values * known.inverses).halved(reach + 2), bits, 0)]
    for _ in range(steps):
        grown = iterates[-1] * (_RATE * ((1 << bits) - iterates[-1]))
        iterates.append(await fixed.rescale(grown.halved(3), bits, 1))
    # The weight of the last iterate, and the constant, were fitted to make the largest error least.
    weights = to_fixed(np.append(np.full(steps, -_LOG_RATE / _SETTLED), -0.8125) * 2 / longest, _ROUGH_BITS)
    constant = (steps * _LOG_RATE + 0.8125 * _SETTLED + 0.6262) * 2 / longest - 1
    centred = (weights @ stack(iterates)).halved(_ROUGH_BITS) + int(math.ldexp(constant, bits + _ROUGH_BITS))
    # From −1 to 1, as ℓ goes from 0 to its longest.
    arguments = await fixed.rescale(centred, fixed.precision, 1)

    halvings = ((longest - 1) // _EXP_REACH).bit_length()
    ((growth,),) = await fixed.chebyshev([arguments], [_exp_series(Fraction(longest, 2 << halvings))], 5)
    for _ in range(halvings):
        growth = await fixed.multiply(growth, growth, span + 1)
    inverses = await fixed.rescale(growth.halved(reach + 2) * known.inverses, fraction_bits, top)
    constant_log = round(((reach + 2) * _LN2 - longest // 2) * 2**fixed.precision)
    return Reciprocals(inverses, known.logs - arguments * (longest // 2) + constant_log)


@functools.cache
def _exp_series(half: Fraction) -> Floats:
    """Chebyshev coefficients of exp(half·(x + 1)), from those of each power of x + 1."""
    scales = [(half / 2) ** power / math.factorial(power) for power in range(2 * _EXP_TERMS)]
    sums = [
        sum(scale * math.comb(2 * power, power + order) for power, scale in enumerate(scales)) * (2 if order else 1)
        for order in range(_EXP_TERMS)
    ]
    return np.array([sums], np.float64)
