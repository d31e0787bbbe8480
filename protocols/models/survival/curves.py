"""The product-limit estimate of Kaplan and Meier (1958), on shared counts with a column for each point of the grid."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.job.analysis import Released
from protocols.job.party import Party
from protocols.models.survival.groups import COPY_BITS
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Product, Shared, concatenate, stack
from protocols.sharing.encoding import to_floats


class Curve(NamedTuple):
    """By line, with a leading column for the start, so that column j is after j points of the grid."""

    survival: Shared
    spread: Shared
    """The variance of the estimate, divided by the estimate."""
    high: int
    """The exponent of two that bounds `spread`."""

    def of_lines(self, lines: Integers | Bools) -> Curve:
        return Curve(self.survival[lines], self.spread[lines], self.high)


class ProductLimit(NamedTuple):
    """By line and point of the grid, with n at risk and d events. The reciprocal of zero is arbitrary."""

    over_at_risk: Shared
    over_survivors: Shared
    """1/(n − d)."""
    survival: Shared
    """With a leading column of ones, so that column j is the estimate after j points of the grid."""
    terms: Shared
    """d/(n(n − d)), which is arbitrary where the estimate falls to zero."""

    @property
    def greenwood(self) -> Shared:
        """The variance of the logarithm of `survival`."""
        return running_sums(self.terms)

    async def curve(self, fixed: FixedPoint, high: int = 1) -> Curve:
        """With Greenwood's own `terms`, the spread is at most one."""
        return Curve(self.survival, await fixed.multiply(self.survival, self.greenwood, high), high)


def precision_for(people_bits: int) -> int:
    """A variance can be as small as 1/n²."""
    return max(2 * people_bits + 30, 64)


def arithmetic(party: Party, people_bits: int) -> FixedPoint:
    return FixedPoint(party.engine, precision_for(people_bits))


async def product_limit(fixed: FixedPoint, events: Shared, at_risk: Shared, people_bits: int) -> ProductLimit:
    over = await fixed.reciprocal_of_counts(stack([at_risk, at_risk - events]), people_bits)
    hazard = await fixed.multiply(events, over[0], 1)
    curve, terms = await fixed.engine.together(
        lambda: survival(fixed, hazard), lambda: fixed.multiply(hazard, over[1], 11)
    )
    return ProductLimit(over[0], over[1], curve, terms)


async def curve(fixed: FixedPoint, events: Shared, at_risk: Shared, people_bits: int) -> Curve:
    """As `ProductLimit.curve`, with half the reciprocals.

    Where ε² = 0, the product of all (1 − h) + ε·h/n is S + ε·S·Σ d/(n(n − d)), so nothing is divided by n − d.
    """
    over = await fixed.reciprocal_of_counts(at_risk, people_bits)
    hazard = await fixed.multiply(events, over, 1)
    slopes = await fixed.multiply(hazard, over, 1)
    factors = stack([(1 << fixed.precision) - _after_zero(hazard), _after_zero(slopes)])
    both = await fixed.running_products(factors, 1, _dual_product)
    return Curve(both[0], both[1], 1)


def _dual_product(left: Shared, right: Shared) -> Product:
    (value, slope), (by, by_slope) = left, right
    return stack([by * value, by * slope + by_slope * value])


async def at_times(
    fixed: FixedPoint, fit: Curve, up_to: Integers, shown: Bools, people_bits: int, spare: int = 0
) -> tuple[Shared, Shared, tuple[int, int]]:
    """As `finish`, for the estimates after so many points of the grid."""
    estimates = fit.survival[:, up_to] * shown
    variances = await fixed.multiply(fit.spread[:, up_to], estimates, fit.high)
    return await finish(fixed, estimates, variances, people_bits, spare=spare)


async def finish(
    fixed: FixedPoint, estimates: Shared, variances: Shared, people_bits: int, high: int = 1, spare: int = 0
) -> tuple[Shared, Shared, tuple[int, int]]:
    """For release, with the fraction bits of each. Too many digits would give away the counts behind them.

    The arithmetic may have `spare` bits more than these people need.
    """
    bits = max(people_bits + 30, 48), fixed.precision - spare - 4
    return await fixed.finish(estimates, bits[0], high), await fixed.finish(variances, bits[1], 2 * high), bits


def read(estimates: Array, variances: Array, released: Released) -> tuple[Floats, Floats]:
    """At the analyst, what `finish` gave. The release has its fraction bits as `bits`."""
    bits = released.public["bits"]
    values, spreads = to_floats(estimates, bits[0]), to_floats(variances, bits[1])
    # The last few bits are the noise of secret rounding, which must not keep 0 and 1 from being exact.
    values = np.where(abs(values - values.round()) < 2.0 ** (10 - bits[0]), values.round() + 0.0, values)
    return values, np.ldexp(spreads.clip(0), COPY_BITS * released.approximation.estimates)


async def hazards(fixed: FixedPoint, events: Shared, at_risk: Shared, people_bits: int) -> Shared:
    """d/n, which is zero where nobody is at risk."""
    return await fixed.multiply(events, await fixed.reciprocal_of_counts(at_risk, people_bits), 1)


async def survival(fixed: FixedPoint, hazard: Shared) -> Shared:
    """With a leading column of ones, so that column j is the estimate after j points of the grid."""
    return await fixed.running_products((1 << fixed.precision) - _after_zero(hazard))


def running_sums(values: Shared) -> Shared:
    """Laid out like `survival`."""
    return _after_zero(values).cumsum(-1)


def _after_zero(values: Shared) -> Shared:
    return concatenate([values[..., :1] * 0, values], axis=-1)
