"""Real arithmetic on shares: products, reciprocals, polynomials and inverse matrices,
with no bit decomposition.

Every function states the range of its input, as exponents of two. It leaves a check on that range behind, and `finish`
makes all the checks before it hands over a result. So a value outside its range ends in an error.
Public constants come from integers, or from +, −, × and ÷ on floats, which round alike at every party.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Floats
from protocols.mpc.engine import Engine, out_of_range
from protocols.mpc.lanes import lane
from protocols.mpc.shared import Product, Shared, concatenate, flatten, stack, unflatten
from protocols.sharing.field import STATISTICAL_BITS

MASK_ROOM = STATISTICAL_BITS + 12
"""The bits that a field needs above the largest product, with as many parties as there can be."""
GAIN_BITS = 12
_ZERO_GROWTH = 10  # bits by which the "reciprocal" of zero can outgrow that of the smallest input
_GUARD_BITS = 10
_SCANNED_AT_ONCE = 1024
_PRODUCTS_OF_A_CALL = 256  # so many products cost as much as one more call on an array
_Times = Callable[[Shared, Shared], Product]


def room_needed(precision: int, span: int) -> int:
    """The bits of a field in which `reciprocal` can take inputs from 2**low to 2**(low + span)."""
    guarded = precision + _GUARD_BITS
    return MASK_ROOM + max(span + 2 * guarded + 6, 3 * guarded + 2, 2 * span + 48)


def room_to_invert(precision: int, condition_bits: int) -> int:
    """The bits of a field in which `invert` can work."""
    return MASK_ROOM + 2 * precision + condition_bits + GAIN_BITS + 2


class _Check(NamedTuple):
    lane: int
    squares: Product
    bound: int


class _NewtonStep(NamedTuple):
    """y ← y·(constant − slope·xy) / 2**bits, where xy is at `least` this much."""

    constant: int
    slope: int
    bits: int
    least: float


class SeriesSteps(NamedTuple):
    """A series is a sum over `giants` polynomials T(j·babies), each times a short series of `babies` terms."""

    babies: int
    giants: int

    @property
    def terms(self) -> int:
        return self.babies * self.giants

    @property
    def cost(self) -> int:
        """The products and tags for one value. A giant step is tagged again in the last sum."""
        return self.babies + 2 * self.giants + (self.babies - 1).bit_length() + (self.giants - 2).bit_length()


class FixedPoint:
    """One computation, in one wide field. Results are good to a few times 2**-precision."""

    def __init__(self, engine: Engine, precision: int) -> None:
        self.engine, self.precision = engine, precision
        self._checks: list[_Check] = []

    async def rescale(self, values: Shared | Product, fraction_bits: int, high: int) -> Shared:
        """Ordinary shares with so many fraction bits, of values or products between ±2**high. One hop."""
        values = values.with_fraction_bits(max(values.fraction_bits, fraction_bits + 1))
        return await self.engine.truncate(values, values.fraction_bits - fraction_bits, values.fraction_bits + high)

    async def multiply(self, left: Shared, right: Shared, high: int) -> Shared:
        """Products between ±2**high, with `precision` fraction bits. One hop."""
        return await self.rescale(left * right, self.precision, high)

    def expect_small(self, values: Shared, high: int) -> None:
        """Notes for `confirm` that the mean square of these values must be below 4**high. Half is sure to pass."""
        flat = values.reshape(1, values.size)
        self._checks.append(
            _Check(lane.get(), (flat @ flat.T)[0], max(flat.size, 1) << 2 * (values.fraction_bits + high))
        )

    async def confirm(self) -> None:
        """Raises unless all ranges so far were kept. Five hops for three parties, or none if there is nothing to check.

        Each sum of squares is divided so that it gives one of a few small integers exactly if it is small enough.
        This can run beside other work, if that adds no check.
        """
        if not await self._all_small():
            raise out_of_range()

    async def is_small(self, squares: Product, high: int) -> bool:
        """Opens whether one sum of squares is below 2**high. Half is sure to pass. No other check may be waiting."""
        assert not self._checks
        self._checks = [_Check(lane.get(), squares, 1 << squares.fraction_bits + high)]
        return await self._all_small()

    async def _all_small(self) -> bool:
        if not self._checks:
            return True
        # Lanes interleave differently at each party.
        checks, self._checks, engine = sorted(self._checks, key=lambda each: each.lane), [], self.engine
        squares, passing = concatenate([each.squares for each in checks]), 2 * len(engine.masks.holder_sets) + 1
        divisors = np.array([each.bound // passing for each in checks], object)
        sizes = await engine.quotients(squares, divisors, squares.field.bits - MASK_ROOM)
        factors = concatenate([sizes - np.arange(passing)[:, None], engine.random(sizes.field, 1, len(sizes))])
        (breaches,) = await engine.products(factors)
        return not (await engine.reveal("verdict: ranges", breaches[None].sum(1))).any()

    async def finish(self, values: Shared | Product, fraction_bits: int, high: int) -> Shared:
        """As `rescale`, once all ranges are confirmed. A result's last bits would betray its parts, so keep few."""
        await self.confirm()
        return await self.rescale(values, fraction_bits, high)

    async def reciprocal(self, values: Shared, low: int, high: int) -> Shared:
        """1/x for x from 2**low to 2**high, with `precision + high` fraction bits.

        A span of up to 2**16 takes about (high − low) / 2 + 7 hops, and each further bit one more.
        """
        return await self._newton(values, low, high)

    async def reciprocal_of_counts(self, counts: Shared, high: int) -> Shared:
        """As `reciprocal`, for integers from 0 to 2**high. Zero gives some number below 2**_ZERO_GROWTH."""
        return await self._newton(counts, 0, high, or_zero=True)

    async def _newton(self, values: Shared, low: int, high: int, or_zero: bool = False) -> Shared:
        """It starts from 2**-high.

        A step multiplies the guess y by a factor that follows from xy. Multiplying xy by it in the same hop gives the
        next xy (Goldschmidt, 1964), but rounding then goes uncorrected. So xy is worked out anew while it is too small
        to have digits to spare, and before the last step.
        """
        one, bits, top = 1 << self.precision, self.precision + high, 2 - low + or_zero * _ZERO_GROWTH
        guess, near_one = Shared.public(values.field, np.ones(values.shape, object), high), None
        if values.fraction_bits + high <= self.precision:
            near_one = values.halved(high).with_fraction_bits(self.precision)
        enough = len(self.engine.masks.holder_sets) * 2.0 ** (5 - self.precision // 2)
        steps = _newton_steps(2.0 ** (low - high), 1.0, self.precision)
        for left, step in zip(range(len(steps) - 1, -1, -1), steps, strict=True):
            known = await self.multiply(values, guess, 2) if near_one is None else near_one
            factor, near_one = (step.constant * one - step.slope * known).halved(step.bits), None
            if (left > 1 and step.least >= enough) or (or_zero and not left):
                guess = guess.with_fraction_bits(max(guess.fraction_bits, bits))
                # Both keep their own fraction bits.
                larger = max(top, 2 + self.precision - guess.fraction_bits)
                both = await self.rescale(stack([guess, known]) * factor, guess.fraction_bits, larger)
                guess, near_one = both[0], both[1].halved(self.precision - both.fraction_bits)
            else:
                guess = await self.rescale(guess * factor, bits, top)
        # The last step adds xy(1 − xy), which is small for zero too.
        self.expect_small(one - known if near_one is None else near_one - known, 1 - self.precision // 2)
        return guess

    async def chebyshev(self, groups: Sequence[Shared], coefficients: Sequence[Floats], high: int) -> list[Shared]:
        """Chebyshev series in values from −1 to 1, with results between ±2**high. About log₂(degree) + 2 hops.

        Each group is a vector with `precision` fraction bits, and has a matrix with a row of coefficients for each
        series. Degree n takes 2√n products, by the baby and giant steps of Paterson and Stockmeyer (1973).
        """
        bands = _bands([len(each) for each in groups], coefficients)
        joined = [concatenate([groups[at] for at in own]) for _, own in bands]
        babies = await self._chebyshev_basis(joined, [steps.babies for steps, _ in bands])
        giants = await self._chebyshev_basis([each[-1] for each in babies], [steps.giants - 1 for steps, _ in bands])
        self.expect_small(flatten([each[-1] for each in giants]), 1)
        sums, places = [], {}
        for band, ((steps, own), baby, giant) in enumerate(zip(bands, babies, giants, strict=True)):
            parts, start, baby = [], 0, baby[:-1]
            tables = baby.field.from_floats(_in_steps([coefficients[at] for at in own], steps), self.precision)
            for at, table in zip(own, tables, strict=True):
                places[at] = band, (span := slice(start, start := start + len(groups[at])))
                parts.append(table.reshape(-1, steps.babies) @ baby[:, span])
            inner = concatenate(parts, axis=1).reshape(-1, steps.giants, start).halved(self.precision)
            sums.append((giant[1:] * inner[:, 1:]).sum(1) + inner[:, 0] * (1 << self.precision))
        results = await self._rescale_each(sums, high)
        return [results[band][:, span] for _, (band, span) in sorted(places.items())]

    async def _chebyshev_basis(self, groups: Sequence[Shared], degrees: Sequence[int]) -> list[Shared]:
        """T₀ to Tₙ of each group, by T(n + k) = 2·T(n)·T(k) − T(n − k)."""
        one = 1 << self.precision
        bases = [stack([each * 0 + one, each]) for each in groups]
        while growing := [(at, n) for at, basis in enumerate(bases) if (n := degrees[at] + 1 - len(basis)) > 0]:
            doubled = [(bases[at][1 : 1 + n] * bases[at][-1]).halved(-1) for at, n in growing]
            for (at, _), new in zip(growing, await self._rescale_each(doubled, 2), strict=True):
                bases[at] = concatenate([bases[at], new - bases[at][-2::-1][: len(new)]])
        return bases

    async def _rescale_each(self, arrays: Sequence[Product], high: int) -> list[Shared]:
        return unflatten(await self.rescale(flatten(arrays), self.precision, high), arrays)

    async def running_products(self, factors: Shared, high: int = 1, times: _Times = Shared.__mul__) -> Shared:
        """Along the last axis, for factors with `precision` fraction bits. Up to 2 log₂(length) hops.

        The product of any run of them lies between ±2**high. `times` may be another product that commutes.
        """
        length = factors.shape[-1]
        if length < 2 or factors.size <= _SCANNED_AT_ONCE:
            return await self._scan(factors, high, times)
        pairs = await self.rescale(times(factors[..., : length - 1 : 2], factors[..., 1::2]), self.precision, high)
        odd = await self.running_products(pairs, high, times)
        even = await self.rescale(times(odd[..., : (length - 1) // 2], factors[..., 2::2]), self.precision, high)
        places = np.concatenate([[0], np.arange(1, length, 2), np.arange(2, length, 2)])
        return concatenate([factors[..., :1], odd, even], axis=-1)[..., np.argsort(places)]

    async def _scan(self, factors: Shared, high: int, times: _Times) -> Shared:
        """As `running_products`, in half the hops and more products (Sklansky, 1960)."""
        places = np.arange(factors.shape[-1])
        for level in range(max(len(places) - 1, 0).bit_length()):
            later = places[places >> level & 1 == 1]
            before = factors[..., (1 << level) - 1 :: 2 << level].repeated((..., later >> level + 1))
            grown = await self.rescale(times(factors[..., later], before), self.precision, high)
            sources = places.copy()
            sources[later] = len(places) + np.arange(len(later))
            factors = concatenate([factors, grown], axis=-1)[..., sources]
        return factors

    async def invert(
        self, matrix: Shared, condition_bits: int, accuracy_bits: int = 24, *, checked: bool = True
    ) -> Shared:
        """(A + 2**-condition_bits · I)⁻¹, for symmetric A in the last two axes, with eigenvalues from 0 to below 1.

        This is the iteration of Newton and Schulz, in about condition_bits / 2 + 6 hops. The result is good to about
        2**-accuracy_bits of its size, for which `precision` must exceed the sum of both exponents by 8. A caller that
        knows the eigenvalues to be in range may leave it not `checked`.
        """
        size, one = matrix.shape[-1], 1 << self.precision
        identity = np.eye(size, dtype=np.int64).astype(object) * one
        ridged, (rows, columns) = matrix + (identity >> condition_bits), np.triu_indices(size)
        places = np.empty((size, size), np.int64)
        places[rows, columns] = places[columns, rows] = np.arange(len(rows))
        # The first is always the second times the matrix, which saves a hop in each step.
        both: Shared = stack([ridged, ridged * 0 + identity])[..., rows, columns]
        gains, twice = (
            [*newton_gains(condition_bits, accuracy_bits)],
            Shared.public(matrix.field, 2 * identity[rows, columns]),
        )
        for done, gain in enumerate(gains, 1):
            factor = ((both[0] - twice) * -gain).halved(GAIN_BITS).repeated((..., places))
            stepped = factor @ both[int(done == len(gains)) :][..., places]
            both = await self.rescale(stepped[..., rows, columns], self.precision, condition_bits + 2)
        inverse = both[-1][..., places]
        if checked:
            self.expect_small(await self.rescale(inverse @ ridged, self.precision, 2) - identity, 2 - accuracy_bits)
        return inverse

    async def solve(
        self, matrix: Shared, right: Shared, condition_bits: int, high: int, accuracy_bits: int = 24
    ) -> Shared:
        """`invert` times a vector or matrix between ±2**high, with `precision` fraction bits."""
        inverse = await self.invert(matrix, condition_bits, accuracy_bits)
        return await self.rescale(inverse @ right, self.precision, condition_bits + high + len(matrix).bit_length())

    async def invert_diagonal(self, values: Shared, condition_bits: int) -> Shared:
        """As `invert` with no ridge, for values from 2**-condition_bits to below 1, or zero.

        Zero gives some number below 2**(condition_bits + 16).
        """
        one = 1 << self.precision
        both = stack([values, values * 0 + one])
        for gain in newton_gains(condition_bits, self.precision - 8):
            step = ((2 * one - both[0]) * gain).halved(GAIN_BITS)
            both = await self.multiply(step, both, condition_bits + 16)
        self.expect_small(await self.multiply(both[0], one - both[0], 3), 8 - self.precision // 2)
        return both[1]


def newton_gains(condition_bits: int, accuracy_bits: int) -> Iterator[int]:
    """Steps x ← gain·x·(2 − x) / 2**GAIN_BITS that bring every x from 2**-condition_bits to 1 close to 1."""
    bits = condition_bits + accuracy_bits + 8
    one = 1 << bits
    low = one >> condition_bits
    while one - low > one >> accuracy_bits:
        high = 2 * one - low
        # Chebyshev's scaling (Pan and Schreiber, 1991) quadruples the lowest value. The top stays clear of 2.
        gain = min((2 * one * one << GAIN_BITS) // (one * one + low * high), (2 << GAIN_BITS) - 16)
        yield gain
        low = gain * low * high >> (bits + GAIN_BITS)


def _newton_steps(least: float, most: float, precision: int) -> list[_NewtonStep]:
    """Those that bring xy to 1 from between `least` and `most`.

    Chebyshev's scaling (Pan and Schreiber, 1991) gains two bits of range a step, where Newton's own step gains one.
    """
    steps, unit = [], 1 << GAIN_BITS
    while (error := max(1 - least, most - 1)) > 2.0**-5:
        # The parabola keeps clear of zero at the top of the range, so that rounding cannot push a value below it.
        ends = most + max(least, most / 64)
        slope = int(2 * unit / (ends * ends / 4 + least * (ends - least)))
        constant = math.ceil(slope * ends)
        steps.append(_NewtonStep(constant, slope, GAIN_BITS, least))
        least, most = (
            min(each * (constant - slope * each) for each in (least, most)) / unit,
            constant * constant / (4 * slope * unit),
        )
    steps.append(plain := _NewtonStep(2, 1, 0, least))
    while (error := error * error) > 2.0**-precision:
        steps.append(plain)
    return steps


@functools.cache
def series_steps(terms: int) -> SeriesSteps:
    """The cheapest for so many terms. Baby steps that double to the end waste no hop."""
    choices = (SeriesSteps(1 << at, max(-(-terms >> at), 2)) for at in range(1, terms.bit_length() + 1))
    return min(choices, key=lambda steps: steps.cost)


def _bands(sizes: Sequence[int], coefficients: Sequence[Floats]) -> list[tuple[SeriesSteps, list[int]]]:
    """Groups of series that share their calls, and their steps. A small group takes more steps to join others."""
    bands: list[tuple[SeriesSteps, list[int]]] = []
    wasted = 0
    for at in sorted(range(len(sizes)), key=lambda at: -coefficients[at].shape[1]):
        steps = series_steps(coefficients[at].shape[1])
        if bands and len(coefficients[at]) == len(coefficients[bands[-1][1][0]]):
            wasted += sizes[at] * (bands[-1][0].cost - steps.cost)
            if wasted <= _PRODUCTS_OF_A_CALL:
                bands[-1][1].append(at)
                continue
        bands.append((steps, [at]))
        wasted = 0
    return bands


def _in_steps(coefficients: Sequence[Floats], steps: SeriesSteps) -> Array:
    """Coefficients of T(j·babies)·T(i) at [group, series, j, i], from those of T(n)."""
    padded = np.zeros((len(coefficients), len(coefficients[0]), steps.terms))
    for row, own in zip(padded, coefficients, strict=True):
        row[:, : own.shape[1]] = own
    table = padded.reshape(*padded.shape[:2], steps.giants, steps.babies)
    for giant in range(steps.giants - 1, 0, -1):
        table[..., giant - 1, 1:] -= table[..., giant, :0:-1]
        table[..., giant, 1:] *= 2
    return table
