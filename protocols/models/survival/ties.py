"""The parties' side of Breslow's and Efron's rules for tied events, on shares. `sample` defines the symbols.

Efron's sums over the d denominators of a slot are functions of the one ratio E0/S0, which lies between 0 and 1. They
are evaluated as Chebyshev series, whose coefficients depend on d. So the parties open the values of d, but only after
a shuffle that parts them from their times, and work in that order.

The values of d add up to the number of events. So where that is to have noise, the sites add decoys: slots whose events
have no weight, and which therefore change no sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple, Protocol

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.job.noise import SITE_VARIANCE, Noise
from protocols.job.party import Party
from protocols.models.survival.risk_sets import RiskSets
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.mpc.shuffle import Shuffle
from protocols.sharing.encoding import to_fixed

_SERIES_ERROR = 2.0**-38
_DECOYS = 32


def disguised_ties(noise: Noise, sets: RiskSets) -> Integers:
    """A site's events in each slot, and then in the decoys, which resemble its slots.

    Efron's sums change little with d. So if the estimates are approximate anyway, each d gets noise too.
    """
    sizes, used = sets.event_counts, np.flatnonzero(sets.event_counts)
    if noise.approximation.estimates:
        leaving = sets.leaving.sum(axis=0)
        sizes = sizes + abs(noise.reals("ties", sizes.shape) * np.sqrt(leaving / SITE_VARIANCE)).astype(np.int64)
    decoys = np.rint(abs(noise.reals("decoys", (_DECOYS,))) / 4).astype(np.int64)
    if used.size:
        uniform = np.array([*map(NormalDist().cdf, replace(noise, variance=1).reals("slots of decoys", (_DECOYS,)))])
        decoys += sizes[used[0] + np.rint(uniform * (used[-1] - used[0])).astype(np.intp)]
    return np.append(sizes, decoys)


class TieSums(NamedTuple):
    """With g = S0 / (S0 − q·E0), sums over each slot's denominators, times the mean weight of its events."""

    means: Shared
    """Of g, and for Efron's rule of qg."""
    squares: Shared | None = None
    """Of g², and for Efron's rule of qg² and q²g²."""
    logs: Shared | None = None
    """Of log g, added over all slots."""


class Ties(Protocol):
    """Divisions and logarithms are done in an order of the rule's choosing, in which S0 is never zero."""

    weights: Shared
    """The weight of each slot's events, in that order."""

    async def gather(self, risk_sums: Shared) -> Shared:
        """S0, and E0 where it is needed, in that order."""

    async def sums(self, fixed: FixedPoint, gathered: Shared, inverses: Shared, high: int, full: bool) -> TieSums:
        """For fewer than 2**high people, with `inverses` holding 1/S0."""

    async def scatter(self, *arrays: Shared) -> list[Shared]:
        """Matrices with a column for each slot, back in the order of time."""

    async def averages(self, fixed: FixedPoint, high: int) -> Shared:
        """The means of g, and for Efron's rule of qg, in the last call of `sums`. In the order of time."""


class Breslow:
    def __init__(self, weights: Shared, idle: Shared) -> None:
        """`idle` is 1 for the slots with no events, whose S0 does not matter."""
        self.weights, self._idle = weights, idle

    async def gather(self, risk_sums: Shared) -> Shared:
        return risk_sums + self._idle.with_fraction_bits(risk_sums.fraction_bits)

    async def sums(self, fixed: FixedPoint, gathered: Shared, inverses: Shared, high: int, full: bool) -> TieSums:
        return TieSums(self.weights[None], self.weights[None])

    async def scatter(self, *arrays: Shared) -> list[Shared]:
        return list(arrays)

    async def averages(self, fixed: FixedPoint, high: int) -> Shared:
        return Shared.public(self._idle.field, np.ones((1, len(self._idle)), object)).with_fraction_bits(
            fixed.precision
        )


class Efron:
    def __init__(self, party: Party, slots: int) -> None:
        self._real, self._slots = slots, slots + _DECOYS * bool(party.approximation.affected)
        self._shuffle = Shuffle(party.engine, self._slots)

    async def learn_sizes(self, party: Party, events: Shared) -> None:
        _, shuffled = await party.together(party.settle_flags, lambda: self._shuffle.apply(events))
        sizes = (await party.open("tie sizes, shuffled", shuffled)).astype(np.int64)
        self._order = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
        self._sizes = sizes[self._order]
        distinct, starts = np.unique(self._sizes, return_index=True)
        ends = [*starts[1:], len(self._sizes)]
        self._groups = [slice(*span) for size, *span in zip(distinct, starts, ends, strict=True) if size > 1]
        self._series = [efron_series(size) for size in distinct.tolist() if size > 1]
        if self._series:
            scales = [np.broadcast_to(abs(each).max(), each.shape) for each in self._series]
            agreed = await party.agree(np.hstack(self._series), 1e-12 * np.hstack(scales))
            self._series = np.hsplit(agreed, np.cumsum([each.shape[1] for each in self._series[:-1]], dtype=int))

    async def weigh(self, fixed: FixedPoint, weights: Shared, high: int, *, equal: bool) -> None:
        """Takes the weights of each slot's events, which are just their numbers if all are `equal`."""
        self._mean_weights = None
        if equal:
            self.weights = Shared.public(weights.field, self._sizes).with_fraction_bits(weights.fraction_bits)
            return
        self.weights = await self._in_order(weights, 0)
        self._mean_weights = await self._per_event(fixed, self.weights, high)

    async def _per_event(self, fixed: FixedPoint, sums: Shared, high: int) -> Shared:
        bits = fixed.precision + high
        return await fixed.rescale((sums * to_fixed(1 / self._sizes, bits)).halved(bits), fixed.precision, high + 5)

    async def averages(self, fixed: FixedPoint, high: int) -> Shared:
        return (await self.scatter(await self._per_event(fixed, self._plain_sums, high)))[0]

    async def gather(self, risk_sums: Shared) -> Shared:
        return await self._in_order(risk_sums, [[1], [0]])

    async def _in_order(self, values: Shared, of_decoys: int | list[list[int]]) -> Shared:
        if decoys := self._slots - self._real:
            filling = np.broadcast_to(of_decoys, (*values.shape[:-1], decoys)).astype(object)
            filled = Shared.public(values.field, filling).with_fraction_bits(values.fraction_bits)
            values = concatenate([values, filled], axis=-1)
        return (await self._shuffle.apply(values))[..., self._order]

    async def sums(self, fixed: FixedPoint, gathered: Shared, inverses: Shared, high: int, full: bool) -> TieSums:
        one, bound = 1 << fixed.precision, 2 * high + 2
        ratios = await fixed.multiply(gathered[1], inverses, 1)
        series = (ratios[None, : len(ratios) - _length(self._groups)] * 0)[[0] * (3 if full else 1)]
        if self._groups:
            arguments = [2 * ratios[group] - one for group in self._groups]
            tied = await fixed.chebyshev(arguments, [each[: len(series)] for each in self._series], bound)
            series = concatenate([series, *tied], axis=1)
        # Since g = 1 + ratio·qg, the other sums follow from those of qg and q²g².
        scaled = await fixed.multiply(series[:2], ratios, bound)
        rows = [scaled[0] + self._sizes.astype(object) * one, series[0]]
        if full:
            middle = series[0] + scaled[1]
            rows += [rows[0] + await fixed.multiply(middle, ratios, bound), middle, series[1], series[2]]
        sums = stack(rows)
        self._plain_sums = sums[:2]
        if self._mean_weights is not None:
            sums = await fixed.multiply(sums, self._mean_weights, bound)
        return TieSums(sums[:2], sums[2:5], sums[5:].sum(1)) if full else TieSums(sums)

    async def scatter(self, *arrays: Shared) -> list[Shared]:
        ends = np.cumsum([len(array) for array in arrays]).tolist()
        spread = concatenate(arrays).spread((ends[-1], self._slots), np.s_[:, self._order])
        restored = (await self._shuffle.undo(spread))[:, : self._real].halved(-spread.fraction_bits)
        return [
            restored[end - len(each) : end].halved(each.fraction_bits) for each, end in zip(arrays, ends, strict=True)
        ]


def _length(groups: Sequence[slice]) -> int:
    return sum(group.stop - group.start for group in groups)


def efron_series(size: int) -> Floats:
    """Chebyshev coefficients, in 2·E0/S0 − 1, of the sums of qg, q²g² and log g over the denominators of one tie.

    With s = √(1 − q) and ρ = (1 − s)/(1 + s), 1/g is (1 + s)²/4 times Poisson's kernel 1 − 2ρx + ρ², whose reciprocal,
    its square and its logarithm all have known series.
    """
    q = np.arange(1, size) / size
    s = np.sqrt(1 - q)
    rho = (1 - s) / (1 + s)
    length, tail = 1, 1.0
    while tail > _SERIES_ERROR:
        length, tail = length + 1, tail * float(rho[-1])
    weights = np.array([q / s, (q / s) ** 2, (q / s) ** 2 * (1 + rho**2) / (1 - rho**2), np.ones(size - 1)])
    series = np.zeros((3, length))
    series[:, 0] = weights[0].sum(), weights[2].sum(), -2 * np.log((1 + s) / 2).sum()
    for doubling in range(math.ceil(math.log2(length))):
        n = np.arange(2**doubling, min(2 ** (doubling + 1), length))
        alive = rho ** n[0] > 1e-18
        plain, rising, level, logs = 2 * weights[:, alive] @ rho[alive, None] ** n
        series[:, n] = plain, n * rising + level, logs / n
    return series
