"""The parties' side of Breslow's and Efron's rules for tied events, on shares. `sample` defines the symbols.

Efron's denominators are S0 − q·E0. The parties invert just one *middle* denominator M = S0 − E0 + σ·E0 of each tie, and
write the others as M/g. Each of his sums is then Breslow's, times a mean over the tie that depends only on y = σ·E0/M
and on the tie's size d. The parties open the values of d, but only after a shuffle that parts them from their times.
The means are Chebyshev series for y from 0 to 1, whose coefficients are public in the shuffled order. With σ = 1/√d
every g lies within a factor √d of one, so a series' length grows only with the fourth root of d. A short power series
would do where y is small, but whether it does can turn on two people in a late risk set, so the parties must not ask.

Only the sums over squared denominators are shuffled back. Those over the denominators follow, since 1/D is D/D².

The values of d add up to the number of events. So where that is to have noise, the sites add decoys: slots whose events
have no weight, and which therefore change no sum.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.job.noise import SITE_VARIANCE, Noise
from protocols.job.party import Party
from protocols.models.survival.likelihood import PRECISION
from protocols.models.survival.ranges import MIDDLE_BITS, Ranges
from protocols.models.survival.risk_sets import RiskSets
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Product, Shared, concatenate, stack
from protocols.mpc.shuffle import Shuffle

_ERROR_BITS, _NODES = 40, 16
_DECOYS, _SMALL_DECOYS = 32, 24
_DECOY_SUMS = [[1], [0]]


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


class Breslow:
    """Also the base of Efron's rule. Each works in an order of its own choosing, in which S0 is never zero.

    Its sums run over each slot's denominators D, and are times the mean weight of the slot's events.
    """

    squares: Shared
    """The sums of 1/D², and for Efron's rule of q/D² and q²/D². In the order of time."""
    _jumps: Shared

    def __init__(self, ranges: Ranges, weights: Shared, idle: Shared) -> None:
        """`weights` are those of each slot's events. `idle` is 1 for the slots with none, whose S0 does not matter."""
        self._ranges, self.weights, self._idle = ranges, weights, idle

    async def gather(self, risk_sums: Shared) -> Shared:
        """What is to be inverted, and in further rows whatever `expand` needs. In the rule's order."""
        return risk_sums + self._idle.with_fraction_bits(risk_sums.fraction_bits)

    async def agree(self, party: Party) -> None:
        """On any public numbers that `expand` needs."""

    async def expand(self, fixed: FixedPoint, gathered: Shared, inverses: Shared, *, full: bool) -> None:
        """The part of a round that can leave range checks behind. The rest can then run beside their confirmation."""

    async def square(self, fixed: FixedPoint, inverses: Shared) -> None:
        """Finds the `squares`. A slot with no events gets zeros, but for one rounding."""
        ranges = self._ranges
        high = ranges.hazard + 1  # Efron's middle denominator can be as little as 2**-MIDDLE_BITS of E0
        self._jumps = await fixed.rescale(inverses * self.weights[None], ranges.inverse_bits, high)
        self.squares = await fixed.rescale(self._jumps * inverses, ranges.square_bits, ranges.variance)

    def logs(self, logs: Shared) -> Shared:
        """In a full round: the plain means of log D, from the logarithms of what was inverted."""
        return logs

    async def hazards(self, fixed: FixedPoint, risk_sums: Shared) -> Shared:
        """After `square`: the sums of 1/D, and for Efron's rule of −q/D. In the order of time."""
        return self._jumps

    def over_squares(self, moments: Shared) -> Product:
        """The sums of (S − qE)/D², and for Efron's rule of −q(S − qE)/D². `moments` has S and E, by coordinate."""
        return moments * self.squares[0]

    async def averages(self, fixed: FixedPoint, inverses: Shared) -> Shared:
        """After a round: the plain means of 1/D, and for Efron's rule of −q/D. In the order of time."""
        return inverses[None]


class Efron(Breslow):
    _means: Shared
    """Of g², qg² and q²g². In a full round also of log g."""

    def __init__(self, ranges: Ranges, weights: Shared, ties: TieSizes, *, true_sizes: bool) -> None:
        """Unless they are the `true_sizes`, σ is one. A smaller σ could then take M out of its range."""
        self._ranges, self.weights, self._ties = ranges, weights, ties
        distinct, starts = np.unique(ties.sizes, return_index=True)
        ends = [*starts[1:], len(ties.sizes)]
        self._single = int(np.count_nonzero(ties.sizes == 1))
        self._groups = [slice(*span) for size, *span in zip(distinct, starts, ends, strict=True) if size > 1]
        roots = np.sqrt(ties.sizes) if true_sizes else np.ones(len(ties.sizes))
        self._sigmas = np.ceil(2**MIDDLE_BITS / roots).astype(np.int64)
        firsts = [each.start for each in self._groups]
        self._series = [efron_series(int(ties.sizes[at]), self._sigmas[at] / 2**MIDDLE_BITS) for at in firsts]
        self._agreed = not self._series

    async def agree(self, party: Party) -> None:
        if not self._agreed:
            scales = [np.broadcast_to(abs(each).max(), each.shape) for each in self._series]
            agreed = await party.agree(np.hstack(self._series), 1e-12 * np.hstack(scales))
            self._series = np.hsplit(agreed, np.cumsum([each.shape[1] for each in self._series[:-1]], dtype=int))
            self._agreed = True

    async def gather(self, risk_sums: Shared) -> Shared:
        at_risk, tied = await self._ties.gather(risk_sums, _DECOY_SUMS)
        part: Shared = (tied * self._sigmas).halved(MIDDLE_BITS)
        return stack([(at_risk - tied).with_fraction_bits(part.fraction_bits) + part, part])

    async def _find_means(self, fixed: FixedPoint, rows: slice) -> Shared:
        untied = np.array([1, 0, 1, 0, 0, 0])[rows, None].repeat(self._single, axis=1)
        means = [Shared.public(self._centred.field, untied << fixed.precision, fixed.precision)]
        if self._groups:
            groups, series = [self._centred[each] for each in self._groups], [each[rows] for each in self._series]
            means += await fixed.chebyshev(groups, series, self._ranges.people + 2)
        return concatenate(means, axis=1)

    async def expand(self, fixed: FixedPoint, gathered: Shared, inverses: Shared, *, full: bool) -> None:
        async def means() -> Shared:
            self._centred = 2 * await fixed.multiply(gathered[1], inverses, 1) - (1 << fixed.precision)
            return await self._find_means(fixed, slice(2, 5 + full))

        self._means, _ = await fixed.engine.together(means, functools.partial(super().square, fixed, inverses))

    async def square(self, fixed: FixedPoint, inverses: Shared) -> None:
        ranges, products = self._ranges, self._means[:3] * self.squares
        self.squares = await self._ties.scatter(await fixed.rescale(products, ranges.square_bits, ranges.variance))

    def logs(self, logs: Shared) -> Shared:
        return logs - self._means[3]

    async def hazards(self, fixed: FixedPoint, risk_sums: Shared) -> Shared:
        ranges = self._ranges
        return await fixed.rescale(self.over_squares(risk_sums[:, None])[:, 0], ranges.inverse_bits, ranges.hazard)

    def over_squares(self, moments: Shared) -> Product:
        return moments * self.squares[::2, None] - moments[::-1] * self.squares[1]

    async def averages(self, fixed: FixedPoint, inverses: Shared) -> Shared:
        means: Shared = await self._find_means(fixed, slice(2)) * np.array([[1], [-1]])
        return await self._ties.scatter(
            await fixed.rescale(means * inverses, inverses.fraction_bits, self._ranges.risk + 5)
        )


class TieSizes:
    """The number of events in each slot and decoy, in a shuffled order."""

    def __init__(self, party: Party, slots: int) -> None:
        self._real, self._slots = slots, slots + (_DECOYS + _SMALL_DECOYS) * bool(party.approximation.affected)
        self._shuffle = Shuffle(party.engine, self._slots)

    async def shuffle(self, events: Shared, risk_sums: Shared) -> None:
        """The first round's risk sums share these hops, and then wait for `gather`."""
        both = await self._shuffle.apply(concatenate([events[None], self._with_decoys(risk_sums, _DECOY_SUMS)]))
        self._shuffled = both[0]
        self._ahead = {risk_sums: both[1:].halved(risk_sums.fraction_bits)}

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
        return Efron(ranges, weights, self, true_sizes=not party.approximation.estimates)

    def _with_decoys(self, values: Shared, of_decoys: int | list[list[int]]) -> Shared:
        filling = np.broadcast_to(of_decoys, (*values.shape[:-1], self._slots - self._real)).astype(object)
        return concatenate([values, Shared.public(values.field, filling << values.fraction_bits)], axis=-1)

    async def gather(self, values: Shared, of_decoys: int | list[list[int]]) -> Shared:
        if (shuffled := self._ahead.pop(values, None)) is None:
            shuffled = await self._shuffle.apply(self._with_decoys(values, of_decoys))
        return shuffled[..., self._order]

    async def scatter(self, values: Shared) -> Shared:
        """A matrix with a column for each tie, back in the order of time."""
        spread = values.spread((len(values), self._slots), np.s_[:, self._order])
        return (await self._shuffle.undo(spread))[:, : self._real]


def _quadrature(size: int) -> tuple[Floats, Floats]:
    """Nodes and weights for the mean over 1, …, size of a function that is smooth away from zero.

    Each run from a power of two to the next gets Gauss's rule for equally spaced points, found as by Golub and Welsch
    (1969). So a tie of millions costs a party what one of some hundreds does.
    """
    exact = np.arange(1.0, min(size + 1, _NODES))
    nodes, weights = [exact], [np.ones(len(exact))]
    start = _NODES
    while (count := min(start, size + 1 - start)) > 0:
        n = np.arange(1.0, min(count, _NODES))
        points, vectors = np.linalg.eigh(np.diag(n * np.sqrt((count**2 - n**2) / (16 * n**2 - 4)), -1))
        nodes.append(start + (count - 1) / 2 + points)
        weights.append(count * vectors[0] ** 2)
        start *= 2
    return np.concatenate(nodes), np.concatenate(weights) / size


def efron_series(size: int, sigma: float) -> Floats:
    """Chebyshev coefficients, in x = 2y − 1, of the means of g, qg, g², qg², q²g² and log g over one tie.

    With s = √((1 − q)/σ) and k = (1 − s)/(1 + s), 1/g is (1 + s)²/4 times Poisson's kernel 1 − 2kx + k², whose
    reciprocal, its square and its logarithm all have known series.
    """
    left, masses = _quadrature(size)
    q, s = 1 - left / size, np.sqrt(left / size / sigma)
    k, ends = (1 - s) / (1 + s), np.sqrt(np.array([1 / size, 1]) / sigma)
    length, tail, slowest = 1, 1.0, float(abs((1 - ends) / (1 + ends)).max())
    while tail > 2.0**-_ERROR_BITS:
        length, tail = length + 1, tail * slowest
    plain, rising = (q ** np.arange(count)[:, None] / s ** (count - 1) for count in (2, 3))
    weights = np.vstack([plain, rising * (1 + k**2) / (1 - k**2), np.ones(len(q)), rising]) * masses
    series = np.zeros((6, length))
    series[:, 0] = *weights[:5].sum(axis=1), -2 * np.log((1 + s) / 2) @ masses
    for doubling in range(math.ceil(math.log2(length))):
        n = np.arange(2**doubling, min(2 ** (doubling + 1), length))
        alive = abs(k) ** n[0] > 1e-18
        sums = 2 * weights[:, alive] * k[alive] ** n[0] @ np.vander(k[alive], len(n), increasing=True)
        series[:, n] = *sums[:2], *(sums[2:5] + n * sums[6:]), sums[5] / n
    return series
