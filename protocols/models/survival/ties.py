"""The parties' side of Breslow's and Efron's rules for tied events, on shares. `sample` defines the symbols.

Efron's denominators are S0/g, where g = 1/(1 − qρ) and ρ = E0/S0. So each of his sums is Breslow's, times a mean over
the tie that depends only on ρ and on the tie's size d. The parties open the values of d, but only after a shuffle that
parts them from their times. The means are Chebyshev series for ρ from 0 to 1, whose coefficients are public in the
shuffled order. Each round shuffles twice, and skips the slots that have no event. A short power series would do where ρ
is small, but whether it does can turn on two people in a late risk set, so the parties must not ask.

The values of d add up to the number of events. So where that is to have noise, the sites add decoys: slots whose events
have no weight, and which therefore change no sum.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.job.noise import SITE_VARIANCE, Noise
from protocols.job.party import Party
from protocols.models.survival.likelihood import PRECISION
from protocols.models.survival.ranges import Ranges
from protocols.models.survival.risk_sets import RiskSets
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Product, Shared, concatenate, flatten, unflatten
from protocols.mpc.shuffle import Shuffle

_ERROR_BITS = 38
_DECOYS, _SMALL_DECOYS = 32, 24


def disguised_ties(noise: Noise, sets: RiskSets) -> Integers:
    """A site's events in each slot, then in decoys that resemble its slots, and then in decoys that hide a lone event.

    Efron's sums change little with d. So if the estimates are approximate anyway, each d gets noise too.
    """

    def uniform(label: str, count: int) -> Floats:
        return np.array([*map(NormalDist().cdf, replace(noise, variance=1).reals(label, (count,)))])

    def blurred(label: str, events: Integers, leaving: Integers) -> Integers:
        if not noise.approximation.estimates:
            return events
        return events + abs(noise.reals(label, events.shape) * np.sqrt(leaving / SITE_VARIANCE)).astype(np.int64)

    leaving = sets.leaving.sum(axis=0)
    sizes = blurred("ties", sets.event_counts, leaving)
    decoys = np.rint(abs(noise.reals("decoys", (_DECOYS,))) / 4).astype(np.int64)
    # Each copies a slot between two random people's. The first and last of all would show in every decoy.
    one, other = (leaving.cumsum().searchsorted(uniform(each, _DECOYS) * leaving.sum()) for each in ("from", "to"))
    decoys += sizes[one + np.rint(uniform("slots of decoys", _DECOYS) * (other - one)).astype(np.intp)]
    # Among all sites, each of these has one event on average.
    lone = uniform("small decoys", _SMALL_DECOYS) < noise.variance / max(noise.approximation.variance, SITE_VARIANCE)
    return np.concatenate([sizes, decoys, blurred("small ties", lone * 1, lone * 1)])


class TieSums(NamedTuple):
    """Sums over each slot's denominators D, times the mean weight of its events."""

    hazards: Shared
    """Of 1/D, and for Efron's rule of q/D."""
    squares: Shared | None = None
    """In a full round: of 1/D², and for Efron's rule of q/D² and q²/D²."""
    logs: Shared | None = None
    """In a full round under Efron's rule: the plain mean of log g."""


class Breslow:
    """Also the base of Efron's rule. Each works in an order of its own choosing, in which S0 is never zero."""

    def __init__(self, ranges: Ranges, weights: Shared, idle: Shared) -> None:
        """`weights` are those of each slot's events. `idle` is 1 for the slots with none, whose S0 does not matter."""
        self._ranges, self.weights, self._idle = ranges, weights, idle

    async def gather(self, risk_sums: Shared) -> Shared:
        """S0, and E0 where it is needed, in the rule's order."""
        idle = self._idle.with_fraction_bits(risk_sums.fraction_bits)
        return concatenate([risk_sums[:1] + idle, risk_sums[1:]])

    async def scatter(self, *arrays: Shared) -> list[Shared]:
        """Matrices with a column for each slot, back in the order of time."""
        return list(arrays)

    async def expand(self, fixed: FixedPoint, gathered: Shared, inverses: Shared, *, full: bool) -> None:
        """The part of a round that can leave range checks behind. `sums` can then run beside their confirmation."""

    async def sums(self, fixed: FixedPoint, inverses: Shared, *, full: bool) -> TieSums:
        """A slot with no events gets zeros, but for one rounding."""
        ranges, weights = self._ranges, self.weights[None]
        parts = [(inverses * weights, ranges.hazard), *([(inverses * inverses, 2 * ranges.risk)] if full else [])]
        hazards, *squares = await _shortened(fixed, PRECISION, *parts)
        if not full:
            return TieSums(hazards)
        return TieSums(hazards, await fixed.rescale(squares[0] * weights, squares[0].fraction_bits, ranges.variance))

    async def averages(self, fixed: FixedPoint, inverses: Shared) -> Shared:
        """After a round: the plain means of 1/D, and for Efron's rule of q/D. In the order of time."""
        return inverses[None]


class Efron(Breslow):
    _means: Shared
    """Of g and qg. In a full round also of g², qg², q²g² and log g."""

    def __init__(self, ranges: Ranges, weights: Shared, ties: TieSizes) -> None:
        self._ranges, self.weights, self._ties = ranges, weights, ties
        distinct, starts = np.unique(ties.sizes, return_index=True)
        ends = [*starts[1:], len(ties.sizes)]
        self._single = int(np.count_nonzero(ties.sizes == 1))
        self._groups = [slice(*span) for size, *span in zip(distinct, starts, ends, strict=True) if size > 1]
        self._series = [efron_series(size) for size in distinct.tolist() if size > 1]

    async def agree(self, party: Party) -> None:
        if self._series:
            scales = [np.broadcast_to(abs(each).max(), each.shape) for each in self._series]
            agreed = await party.agree(np.hstack(self._series), 1e-12 * np.hstack(scales))
            self._series = np.hsplit(agreed, np.cumsum([each.shape[1] for each in self._series[:-1]], dtype=int))

    async def gather(self, risk_sums: Shared) -> Shared:
        return await self._ties.gather(risk_sums, [[1], [0]])

    async def scatter(self, *arrays: Shared) -> list[Shared]:
        return await self._ties.scatter(*arrays)

    async def _find_means(self, fixed: FixedPoint, ratios: Shared, rows: int) -> Shared:
        one, untied = 1 << fixed.precision, np.array([1, 0, 1, 0, 0, 0])[:rows, None].repeat(self._single, axis=1)
        means = [Shared.public(ratios.field, untied * one, fixed.precision)]
        if self._groups:
            centred, series = 2 * ratios - one, [each[:rows] for each in self._series]
            means += await fixed.chebyshev([centred[group] for group in self._groups], series, self._ranges.people + 2)
        return concatenate(means, axis=1)

    async def expand(self, fixed: FixedPoint, gathered: Shared, inverses: Shared, *, full: bool) -> None:
        async def means() -> Shared:
            return await self._find_means(fixed, await fixed.multiply(gathered[1], inverses, 1), 6 if full else 2)

        untied = functools.partial(Breslow.sums, self, fixed, inverses, full=full)
        self._means, self._untied = await fixed.engine.together(means, untied)

    async def sums(self, fixed: FixedPoint, inverses: Shared, *, full: bool) -> TieSums:
        ranges, means, (hazards, squares, _) = self._ranges, self._means, self._untied
        parts = [(means[:2] * hazards, ranges.hazard)]
        if squares is None:
            return TieSums(*await _shortened(fixed, fixed.precision, *parts))
        hazards, squares = await _shortened(fixed, fixed.precision, *parts, (means[2:5] * squares, ranges.variance))
        return TieSums(hazards, squares, means[5])

    async def averages(self, fixed: FixedPoint, inverses: Shared) -> Shared:
        averages = await _shortened(fixed, fixed.precision, (self._means[:2] * inverses, self._ranges.risk + 5))
        return (await self.scatter(*averages))[0]


async def _shortened(fixed: FixedPoint, drop: int, *parts: tuple[Product, int]) -> list[Shared]:
    """Products, each with the exponent that bounds it, with so many fraction bits fewer. One hop."""
    products = [each for each, _ in parts]
    flat = await fixed.engine.truncate(flatten(products), drop, max(each.fraction_bits + high for each, high in parts))
    pieces = zip(unflatten(flat, products), products, strict=True)
    return [piece.halved(each.fraction_bits - products[0].fraction_bits) for piece, each in pieces]


class TieSizes:
    """The number of events in each slot and decoy, in a shuffled order."""

    def __init__(self, party: Party, slots: int) -> None:
        self._real, self._slots = slots, slots + (_DECOYS + _SMALL_DECOYS) * bool(party.approximation.affected)
        self._shuffle = Shuffle(party.engine, self._slots)

    async def shuffle(self, events: Shared) -> None:
        self._shuffled = await self._shuffle.apply(events)

    async def open(self, party: Party) -> None:
        sizes = (await party.open("tie sizes, shuffled", self._shuffled)).astype(np.int64)
        self._order = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
        self.sizes = sizes[self._order]
        """Of the slots with events, from the smallest up."""

    async def rule(self, party: Party, ranges: Ranges, weights: Shared, *, equal: bool) -> Efron:
        """From the weights of each slot's events, which are just their numbers if all are `equal`."""
        if equal:
            weights = Shared.public(ranges.field, self.sizes).with_fraction_bits(PRECISION)
        else:
            weights = await self.gather(weights, 0)
        rule = Efron(ranges, weights, self)
        await rule.agree(party)
        return rule

    async def gather(self, values: Shared, of_decoys: int | list[list[int]]) -> Shared:
        if decoys := self._slots - self._real:
            filling = np.broadcast_to(of_decoys, (*values.shape[:-1], decoys)).astype(object)
            filled = Shared.public(values.field, filling).with_fraction_bits(values.fraction_bits)
            values = concatenate([values, filled], axis=-1)
        return (await self._shuffle.apply(values))[..., self._order]

    async def scatter(self, *arrays: Shared) -> list[Shared]:
        ends = np.cumsum([len(array) for array in arrays]).tolist()
        spread = concatenate(arrays).spread((ends[-1], self._slots), np.s_[:, self._order])
        restored = (await self._shuffle.undo(spread))[:, : self._real].halved(-spread.fraction_bits)
        return [
            restored[end - len(each) : end].halved(each.fraction_bits) for each, end in zip(arrays, ends, strict=True)
        ]


def efron_series(size: int) -> Floats:
    """Chebyshev coefficients, in x = 2ρ − 1, of the means of g, qg, g², qg², q²g² and log g over one tie.

    With s = √(1 − q) and k = (1 − s)/(1 + s), 1/g is (1 + s)²/4 times Poisson's kernel 1 − 2kx + k², whose reciprocal,
    its square and its logarithm all have known series.
    """
    q = np.arange(size) / size
    s = np.sqrt(1 - q)
    k = (1 - s) / (1 + s)
    length, tail = 1, 1.0
    while tail > 2.0**-_ERROR_BITS:
        length, tail = length + 1, tail * float(k[-1])
    plain, rising = (q ** np.arange(count)[:, None] / s ** (count - 1) for count in (2, 3))
    weights = np.vstack([plain, rising * (1 + k**2) / (1 - k**2), np.ones(size), rising]) / size
    series = np.zeros((6, length))
    series[:, 0] = *weights[:5].sum(axis=1), -2 * np.log((1 + s) / 2).mean()
    for doubling in range(math.ceil(math.log2(length))):
        n = np.arange(2**doubling, min(2 ** (doubling + 1), length))
        alive = k ** n[0] > 1e-18
        sums = 2 * weights[:, alive] * k[alive] ** n[0] @ np.vander(k[alive], len(n), increasing=True)
        series[:, n] = *sums[:2], *(sums[2:5] + n * sums[6:]), sums[5] / n
    return series
