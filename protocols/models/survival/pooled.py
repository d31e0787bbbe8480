"""The partial likelihood of risk sets that span sites. `sample` defines the symbols.

Consecutive risk-set sums differ by one person's covariates, so they stay shared. The parties divide in secret, and open
only the totals over all times. A quick round needs first moments alone. Each round starts its reciprocals, and any
logarithms, from the last ones: a flag bounds how far anybody's η has *drifted* since, and so how far S0 has.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.errors import InvalidRequest
from protocols.job.analysis import Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.models.objective import FitFailure, Point, PooledTally, Tally
from protocols.models.survival import sandwich
from protocols.models.survival.likelihood import (
    PRECISION,
    PartialLikelihood,
    batches,
    in_fixed_point,
)
from protocols.models.survival.ranges import ORDINARY_COORDINATE_BITS, ORDINARY_LOG_RISK, Ranges
from protocols.models.survival.risk_sets import counts_in, encoding_in
from protocols.models.survival.sample import Coordinates
from protocols.models.survival.ties import Breslow, Efron, Ties, TieSums, disguised_ties
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Product, Shared, concatenate, side_by_side, stack
from protocols.sharing.encoding import flags, reals
from protocols.sharing.field import Field
from protocols.sharing.moments import upper

FIRST_MOMENTS = 2_000_000
SECOND_MOMENTS = 40_000_000
OPENED_BITS = 40
# A step is tested for moving nobody's η by more than these multiples of its standard deviation.
_DRIFTS = np.array([8.0, 128.0])
_LARGEST_DRIFT = 12.0


class _Logarithms(NamedTuple):
    """Of the last round that took them."""

    total: Shared
    """Of log S0 over the events."""
    inverses: Shared
    drift: float
    """Since then."""


class PooledRiskSets(PartialLikelihood):
    squares_hazards = False
    """Whether the field must have room for `baseline`."""
    _ranges: Ranges | None = None
    _efron_rule: Efron | None = None
    _ties: Ties
    _settled: bool = False
    """At a party: whether `_ties` has been chosen for the present ranges."""
    _logarithms: _Logarithms | None = None
    _inverses: Shared
    """At a party: 1/S0 in the last round that was evaluated, in the order of the rule for ties."""
    _scaled_means: Shared

    # At a site

    @site_step
    def survey(self, site: Site, point: Sequence[Any], change: Floats, drifts: Floats, ranges: Ranges) -> Shares:
        """The flags and the sums of a round. Moments beyond the first batch are left to `moments`."""
        sample, point, ranges = self.sample, Point(*point), Ranges(*ranges)
        spread = self._move(point.at)
        wide = spread > ORDINARY_LOG_RISK or sample.extents.max() >= 2.0**ORDINARY_COORDINATE_BITS
        drifted = sample.largest_change(change) > drifts
        unsummed = Tally(math.nan, np.zeros(0), None, self._guarded(point), math.isinf(spread))
        sums = {"risks": self._shared_sums(), "first": self._shared_sums(*self._batches(1)[0])}
        if point.informed:
            sums["second"] = self._shared_sums(*self._batches(2)[0])
        # Sums that would not fit are never used, since a flag is then raised.
        fits = math.isfinite(spread) and (ranges.wide or not wide)
        observed = np.where(fits, np.append(sample.event_sums, sample.event_predictor), 0)
        return {
            **{name: ranges.encode(np.where(fits, each, 0)) for name, each in sums.items()},
            "observed": reals(observed, encoding_in(ranges.field.bits, ranges.total + 8, PRECISION)),
            "wide": flags(wide),
            "drifted": flags(drifted),
        } | self.declare(site, [point], [unsummed])

    def _shared_sums(self, *factors: Integers) -> Floats:
        return (self.sample.moments(*factors) if factors else self.sample.risk_sums)[: self._sums_in_slot]

    def _exit_moments(self, rows: Integers, columns: Integers) -> Floats:
        censored, events = self.sample.exit_moments(self.sample.sets, rows, columns)
        return np.concatenate([censored[:1], events])

    def _batches(self, degree: int) -> list[tuple[Integers, ...]]:
        """The coordinates of the first or second moments, as many at a time as a message may hold."""
        factors = np.triu_indices(self.size) if degree == 2 else (np.arange(self.size),)
        batched = batches(len(factors[0]), self._sums_in_slot * self.slots)
        return [tuple(each[batch] for each in factors) for batch in batched]

    @site_step
    def events(self, site: Site, field_bits: int) -> Shares:
        counts = self.sample.sets.event_counts
        if self._efron and site.noise:
            counts = disguised_ties(site.noise, self.sample.sets)
        return {
            "events": counts_in(field_bits, counts if self._efron else counts == 0),
            "weights": in_fixed_point(self.sample.event_weights, field_bits, 40, PRECISION),
        }

    @site_step
    def moments(self, site: Site, ranges: Ranges, factors: tuple[Integers, ...]) -> Shares:
        return {"sums": Ranges(*ranges).encode(self._shared_sums(*factors))}

    @site_step
    def sums_over_events(self, site: Site, ranges: Ranges) -> Shares:
        ranges, sums = Ranges(*ranges), self.sample.sums_over_events().reshape(self.size, *self.shape).sum(axis=1)
        return {"sums": in_fixed_point(sums, ranges.field.bits, ranges.total, PRECISION)}

    @site_step
    def exit_moments(self, site: Site, ranges: Ranges, pairs: Integers) -> Shares:
        rows, columns = np.triu_indices(self.size + 1)
        return {"sums": Ranges(*ranges).encode(self._exit_moments(rows[pairs], columns[pairs]), power=2)}

    # At the parties

    @property
    def ranges(self) -> Ranges:
        assert self._ranges is not None
        return self._ranges

    @property
    def field(self) -> Field:
        return self.ranges.field

    @property
    def total_bits(self) -> int:
        return self.ranges.total

    async def start(self, party: Party, coordinates: Coordinates, people: int, *, robust: bool, secret: bool) -> None:
        if robust and self._follow_up.start:
            raise InvalidRequest(
                "Robust errors, which are the default for weights that are not whole numbers, cannot be had with "
                "delayed entry and risk sets that span sites. Add strata(site), or set robust to false."
            )
        await super().start(party, coordinates, people, robust=robust, secret=secret)
        self._robust = robust or self.squares_hazards
        self.quick_rounds = not self.secret  # BFGS would need the scores opened
        if self.slots * self.size > FIRST_MOMENTS or self.slots * self.size * (self.size + 1) // 2 > SECOND_MOMENTS:
            raise InvalidRequest(
                f"A model with {self.size} coefficients on {self.slots:,} risk sets (strata × points of the time grid) "
                "is too large to fit in secret. Add strata(site), drop terms, or declare a coarser time grid."
            )
        self._inverted_at = np.zeros(self.size)

    async def pool(self, party: Party, points: Sequence[Point]) -> list[PooledTally | FitFailure]:
        ((_, coefficients, full),) = points
        change = coefficients - self._inverted_at
        drifts = _DRIFTS * math.sqrt(math.fsum(change * change))
        ranges = self._ranges = self._ranges or Ranges.choose(self.people_bits, wide=False, robust=self._robust)
        pooled = await party.sum(
            self.survey, point=tuple(points[0]), change=change, drifts=drifts, ranges=tuple(ranges)
        )
        # This need not wait for the flags to confirm the ranges, since a site zeroes the sums that do not fit.
        ahead = [lambda: self._ties.gather(pooled["risks"])] * self._settled
        (failure,), *gathered_ahead = await party.together(lambda: self.guard(party, pooled, points), *ahead)
        if failure:
            return [failure]
        if (wide := bool((await pooled.any("wide")).any())) != ranges.wide:
            self._ranges, self._settled = Ranges.choose(self.people_bits, wide=wide, robust=self._robust), False
            return await self.pool(party, points)
        fixed, drift = FixedPoint(party.engine, PRECISION), await _least_drift(pooled, drifts)
        if not self._settled:
            self._ties, self._settled, drift = await self._choose_ties(party, fixed), True, math.inf
        gathered = gathered_ahead[0] if gathered_ahead else await self._ties.gather(pooled["risks"])
        self._surveyed, self._inverted_at = pooled, coefficients
        if self._logarithms:
            self._logarithms = self._logarithms._replace(drift=self._logarithms.drift + drift)

        # At the start of a plain fit every r is one, so S0 is a count.
        uneven = self._uneven or party.approximation.estimates
        span = (-ranges.risk, ranges.high) if uneven or coefficients.any() else (0, ranges.people)
        work: list[Callable[[], Awaitable[Any]]] = [
            lambda: self._derivatives(party, fixed, gathered, drift, span, full=full)
        ]
        if full:
            work.append(lambda: self._sum_of_logarithms(party, gathered[0], *span))
        (expected, sums, information), *logarithms = await party.together(*work)
        observed, bits = pooled["observed"], expected.fraction_bits
        totals = observed[:-1].with_fraction_bits(bits) - expected
        if full:
            self._logarithms = _Logarithms(logarithms[0], self._inverses, 0)
            log_likelihood = observed[-1:] - logarithms[0]
            deviance = (log_likelihood if sums.logs is None else log_likelihood + sums.logs) * -2
            totals = concatenate([totals, concatenate([deviance, information]).with_fraction_bits(bits).as_product()])
        return [PooledTally(await fixed.finish(totals, OPENED_BITS, ranges.total))]

    async def _sum_of_logarithms(self, party: Party, risks: Shared, low: int, high: int) -> Shared:
        known, fixed = self._logarithms, FixedPoint(party.engine, PRECISION)
        if known and 3 * known.drift + 2 < high - low:
            high = int(1.45 * known.drift) + 1
            risks, low = await fixed.rescale(risks * known.inverses, PRECISION + high, high + 1), -high
        else:
            known = None
        logs = self._ties.weights[None] @ (await fixed.logarithm(risks, low, high))[:, None]
        found = await party.together(lambda: fixed.rescale(logs[0], PRECISION, self.ranges.total), fixed.confirm)
        total: Shared = found[0]
        return known.total + total if known else total

    async def _derivatives(
        self, party: Party, fixed: FixedPoint, gathered: Shared, drift: float, span: tuple[int, int], *, full: bool
    ) -> tuple[Product, TieSums, Shared | None]:
        """The expected part of the score, the sums over ties, and in a full round the information, all confirmed."""
        ranges = self.ranges

        async def invert() -> None:
            if drift <= _LARGEST_DRIFT:
                self._inverses = await fixed.refine(gathered[0], self._inverses, _above_exp(drift), *span)
            else:
                self._inverses = await fixed.reciprocal(gathered[0], *span)

        async def fetch() -> None:
            self._first = concatenate([each async for each in self._moments(party, 1)], axis=1)

        await party.together(fetch, invert)
        sums = await self._ties.sums(fixed, gathered, self._inverses, ranges.people, full)

        async def by_slot() -> Shared | None:
            hazards = await fixed.rescale(sums.means * self._inverses, PRECISION + ranges.high, ranges.high + 6)
            others = [sums.squares, self._inverses[None]] if full and sums.squares is not None else []
            hazards, *others = await self._ties.scatter(hazards, *others)
            self._hazards = hazards * np.array([[1], [-1]])[: len(hazards)]
            if not others:
                return None
            self._squares, self._inverses_by_slot = others
            await self._find_means(fixed, self._first, self._squares, self._inverses_by_slot)
            return (await self._information(party, fixed, self._hazards[None], self._scaled_means[None]))[0]

        information, _ = await party.together(by_slot, fixed.confirm)
        return (side_by_side(self._first) @ self._hazards.reshape(-1, 1))[:, 0], sums, information

    async def _choose_ties(self, party: Party, fixed: FixedPoint) -> Ties:
        pooled = await party.sum(self.events, field_bits=self.field.bits)
        if not self._efron:
            return Breslow(pooled["weights"], *await party.engine.products(pooled.each("events")))
        if self._efron_rule is None:
            self._efron_rule = Efron(party, self.slots)
            await self._efron_rule.learn_sizes(party, pooled["events"])
        equal = self._model.weights is None and not party.approximation.affected
        await self._efron_rule.weigh(fixed, pooled["weights"], self.people_bits, equal=equal)
        return self._efron_rule

    async def _moments(self, party: Party, degree: int) -> AsyncIterator[Shared]:
        """Batch by batch, for the last round that was evaluated."""
        yield self._surveyed["first" if degree == 1 else "second"]
        for factors in self._batches(degree)[1:]:
            yield await self._fetch(party, self.moments, ranges=tuple(self.ranges), factors=factors)

    async def _find_means(self, fixed: FixedPoint, first: Shared, squares: Shared, inverses: Shared) -> None:
        """S1/S0 and E1/S0, and what they are multiplied by to give each slot's sum of squared means."""
        ranges = self.ranges
        means = self._means = await fixed.multiply(first, inverses, ranges.coordinate + 1)
        scaled = means[:1] * squares[0]
        if len(means) > 1:
            scaled = stack([scaled[0], means[1] * squares[2]]) - means[::-1] * squares[1]
        self._scaled_means = await fixed.rescale(scaled, PRECISION, 2 * ranges.people + ranges.coordinate + 4)

    async def _information(self, party: Party, fixed: FixedPoint, hazards: Shared, scaled_means: Shared) -> Shared:
        """An upper triangle for each entry along the first axis of `hazards` and `scaled_means`."""
        weights = hazards.reshape(len(hazards), -1)
        parts = [await party.engine.reduce(weights @ side_by_side(each).T) async for each in self._moments(party, 2)]
        squares, means = concatenate(parts, axis=1), side_by_side(self._means)
        centres = [side_by_side(scaled_means[at]) @ means.T for at in range(len(hazards))]
        centre = stack([each.rearranged(upper) for each in centres]).with_fraction_bits(squares.fraction_bits)
        return await fixed.rescale(-centre + squares, PRECISION, self.ranges.total)

    async def _drifts(self, fixed: FixedPoint) -> Shared:
        """Each jump of the hazard, times the mean of z. Under Efron's rule, a second row corrects for an own tie."""
        bound = self.ranges.high + self.ranges.people + self.ranges.coordinate + 6
        return await fixed.rescale(self._scaled_means * self._inverses_by_slot, self._hazards.fraction_bits, bound)

    async def baseline(self, fixed: FixedPoint) -> tuple[Shared, Shared, Shared]:
        """After a full round, by slot: the jumps of the hazard at z = 0, their variances, and the drifts."""
        high, inverses = self.ranges.high, self._inverses_by_slot
        squared = await fixed.rescale(inverses * inverses, PRECISION + 2 * high, 2 * high)
        variances = await fixed.rescale(squared * self._squares[:1], squared.fraction_bits, 2 * high + 6)
        return self._hazards[:1], variances, (await self._drifts(fixed))[0]

    def _exit_moments_from(self, party: Party) -> Callable[[Integers], Awaitable[Shared]]:
        return lambda pairs: self._fetch(party, self.exit_moments, ranges=tuple(self.ranges), pairs=pairs)

    async def _residual_products(self, party: Party, declared: Pooled) -> Shared:
        party.progress("Finding robust errors")
        fixed, ranges = FixedPoint(party.engine, PRECISION), self.ranges
        bits, drifts = self._hazards.fraction_bits, await self._drifts(fixed)
        averages = (await self._ties.averages(fixed, ranges.people)) * np.array([[1], [-1]])[: len(drifts)]
        means = await fixed.rescale((self._means * averages[:, None]).sum(0), bits, ranges.coordinate + 1)
        exit_moments = self._exit_moments_from(party)
        total = await sandwich.middle(fixed, ranges, self.shape[1], self._hazards, drifts, means, exit_moments)
        return await fixed.finish(total, OPENED_BITS, ranges.people + ranges.total + 4)

    async def score_by_time(self, party: Party, fixed: FixedPoint) -> Shared:
        observed = await self._fetch(party, self.sums_over_events, ranges=tuple(self.ranges))
        expected = (self._first * self._hazards[:, None]).reshape(-1, self.size, *self.shape).sum(2).sum(0)
        return observed - await fixed.rescale(expected, PRECISION, self.ranges.total)

    async def scaled_information(self, party: Party, fixed: FixedPoint, scales: Shared) -> Shared:
        ranges, by_slot = self.ranges, scales.rearranged(lambda places: np.tile(places, self.shape[0]))[:, None]
        hazards = await fixed.rescale(by_slot * self._hazards, self._hazards.fraction_bits, ranges.high + 7)
        means = await fixed.multiply(by_slot[:, None], self._scaled_means, 2 * ranges.people + ranges.coordinate + 5)
        return await self._information(party, fixed, hazards, means)


async def _least_drift(surveyed: Pooled, drifts: Floats) -> float:
    return float(drifts[~await surveyed.any("drifted")].min(initial=np.inf))


def _above_exp(value: float) -> float:
    """Just above exp(value), for values up to 12, by arithmetic that rounds alike everywhere."""
    power = 1 / (1 - value / 256)
    for _ in range(8):
        power *= power
    return power * (1 + 1e-12)
