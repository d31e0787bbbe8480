"""Finds, in secret, where a curve and the ends of its interval first reach one half, as R's survfit() does.

Four searches run as one: for where the curve reaches one half, for where it leaves that level, and for the lower end
and the upper. On a long grid each first finds a block and then a place in it, so n points take about 2√n tests.
"""

from __future__ import annotations

import functools
import itertools
import math
from fractions import Fraction

import numpy as np

from protocols.arrays import Array, Bools
from protocols.job.party import Party
from protocols.models.survival.curve_reports import critical_value
from protocols.models.survival.curves import Curve
from protocols.mpc.comparison import is_negative
from protocols.mpc.engine import Engine
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Product, Shared, concatenate, stack

_HALF_TOLERANCE_BITS = 26  # R takes a curve within the root of the machine's epsilon of one half to be at one half
_COMPARED_BITS = 48
_DOUBLINGS = 4
_CONSTANT_BITS, _LEVEL_BITS = 26, 32
HEADROOM = _CONSTANT_BITS + 9
"""The bits that the field needs above a product of two numbers, for a curve whose `high` is 1."""
_TESTED_AT_ONCE = 400  # up to so many points, testing them all costs less than the hops of a second stage
_SURVIVAL, _SPREAD, _PLACE, _AT_RISK, _EVENTS, _LEFT = range(6)


async def medians(
    party: Party, fixed: FixedPoint, fit: Curve, counts: Shared, level: float | None
) -> tuple[Shared, Bools]:
    """Twice the positions on the grid of each median and its interval's ends, or zero, and which may be shown.

    `counts` has the events and those at risk. Each of these times has `min_count` people on each side, and an end is
    that many events from the median, or none. With no `level`, there is no interval.
    """
    engine, least, (events, at_risk) = party.engine, party.policy.min_count, counts
    (lines, length), places = events.shape, np.broadcast_to(np.arange(events.shape[1]), events.shape)
    curve = [each[:, 1:].halved(-fixed.precision) for each in (fit.survival, fit.spread)]
    # By table, search, line and point. Until they have their blocks, the searches share one row.
    tables = stack([*curve, Shared.public(counts.field, places), at_risk, events.cumsum(1), at_risk - events])[:, None]
    first = functools.partial(_first, fixed, high=fit.high, level=level, least=least)
    if lines * length > _TESTED_AT_ONCE:
        side = math.isqrt(length - 1) + 1
        blocks = tables[..., np.minimum(np.arange(side * side), length - 1).reshape(side, side)]
        chosen = (await first(blocks[..., -1]))[:, :, None] @ blocks
        # Where no block is chosen all is zero, and so is whatever is then found.
        tables = await engine.reduce(chosen[..., 0, :])
    reaching, leaving, *ends = (await engine.reduce((tables * await first(tables)).sum(3))).rearranged(
        lambda each: each.swapaxes(0, 1)
    )
    # As in R, a curve that rests at one half has its median midway between reaching that level and leaving it.
    positions = [reaching[_PLACE] + leaving[_PLACE], *(2 * end[_PLACE] for end in ends)]
    few = np.arange(least + 1)[:, None]
    # Each time's factors hold a zero if it has too few people on one side, or too few events between it and the median.
    factors = [[leaving[_AT_RISK] - few, reaching[_EVENTS] - few]]
    for end, sign in zip(ends, (-1, 1), strict=False):
        gap = (end[_EVENTS] - reaching[_EVENTS]) * sign
        factors.append([end[_LEFT] - few[:-1], end[_EVENTS] - few, gap - few[1:-1]])
    masked = await engine.products(*(concatenate([*own, engine.random(counts.field, 1, lines)]) for own in factors))
    shown = await engine.reveal("verdict: ranks", stack(masked)) != 0
    return stack(positions) * shown, shown


async def _first(fixed: FixedPoint, tables: Shared, *, high: int, level: float | None, least: int) -> Shared:
    """By search, line and column: one where the search ends, and zero elsewhere.

    The upper end can rise again once few people are left, so its search stops there, at a time that is then not shown.
    """
    engine, bits = fixed.engine, fixed.precision
    curve, half, tolerance = tables[_SURVIVAL].halved(bits), 1 << bits - 1, 1 << bits - _HALF_TOLERANCE_BITS
    # If the searches share one row, each of these slices takes that row.
    margins = [curve[:1] - (half + tolerance), curve[-3 if level else -1 :] - (half - tolerance)]
    products = [each.as_product() for each in margins]
    if level:
        z_squared = round(math.ldexp(critical_value(level) ** 2, _LEVEL_BITS))
        width = (tables[_SPREAD, -2:] * z_squared).halved(bits + _LEVEL_BITS)
        distances = await _distances(fixed, curve[-2:])
        products.append(distances - width.with_fraction_bits(distances.fraction_bits))
        high += (z_squared >> _LEVEL_BITS).bit_length()
    finest = products[-1].fraction_bits
    rounded = await fixed.rescale(
        concatenate([each.with_fraction_bits(finest) for each in products]), _COMPARED_BITS, high
    )
    compared = concatenate([rounded, *[tables[_LEFT, -1:] - least] * bool(level)])
    signs = await is_negative(engine, compared, _COMPARED_BITS + high + 1, tables.field)
    near, below = signs[:1], signs[1 : (after := 1 + len(margins[1]))]

    # A curve that never leaves one half has its median where it got there.
    rests = near * (1 - below[:1, :, -1:])
    if not level:
        reached = concatenate([near, below + await engine.reduce(rests)])
    else:
        inside, few = signs[after:-1], signs[-1:]
        below_lower = below[-2:][:1]
        rested, both, going_on = await engine.reduce(
            concatenate([rests, below_lower * inside[:1], inside[-1:] * (1 - few)])
        )
        ends = stack([below_lower[0] + inside[0] - both, await engine.multiply(below[-1], 1 - going_on)])
        reached = concatenate([near, below[:1] + rested, 1 - await _all_so_far(engine, 1 - ends)])
    return reached - concatenate([reached[..., :1] * 0, reached[..., :-1]], axis=-1)


async def _all_so_far(engine: Engine, bits: Shared) -> Shared:
    step = 1
    while step < bits.shape[-1]:
        earlier = await engine.multiply(bits[..., step:], bits[..., :-step])
        bits, step = concatenate([bits[..., :step], earlier], axis=-1), 2 * step
    return bits


async def _distances(fixed: FixedPoint, curve: Shared) -> Product:
    """S·log²(2S). With Greenwood's sum G, the interval holds one half where that is at most z²·S·G.

    The series in 2S − 1 is good to 1e-9 from S = 0.2 to 0.8, and to 1e-5 from 0.1 to 0.9. Beyond, it stays above 0.1.
    """
    powers = (2 * curve - (1 << fixed.precision)).reshape(1, curve.size)
    for _ in range(_DOUBLINGS):
        powers = concatenate([powers, await fixed.multiply(powers, powers[-1], 1)])
    early, late = _series(fixed.precision)
    tail: Product = (late @ powers).halved(_CONSTANT_BITS) * powers[-1]
    head: Shared = (early @ powers).halved(fixed.precision + _CONSTANT_BITS)
    return (tail + head).reshape(*curve.shape)


@functools.cache
def _series(precision: int) -> tuple[Array, Array]:
    """The first half of the coefficients of (1 + u)·log²(1 + u)/2 from u on, and with fewer digits the second."""
    half = 1 << _DOUBLINGS
    harmonic = itertools.accumulate((Fraction(1, n) for n in range(1, 2 * half)), initial=Fraction(0))
    of_square = [Fraction(0), *((-1) ** n * each / n for n, each in enumerate(harmonic, 1))]
    terms = [one + other for one, other in itertools.pairwise(of_square)]
    early, late = ([round(each * 2**bits) for each in terms] for bits in (precision + _CONSTANT_BITS, _CONSTANT_BITS))
    return np.array(early[:half], object), np.array(late[half:], object)
