"""The partial likelihood of risk sets that span sites. `sample` defines the symbols.

Consecutive risk-set sums differ by one person's covariates, so they stay shared. The parties divide in secret, and open
only the totals over all times. Where second moments are dear, the rounds between the first and the last are *quick*,
and do without them. Each round starts its reciprocals and logarithms from the last ones: a flag bounds how far
anybody's η has *drifted* since, and so how far S0 has.

A quick round's score must be exact too. The parties can work out the true one from the last round, and so would see any
error by itself. That of a tangent to 1/S0, say, lies in the risk sets' means of z, and the smallest have the largest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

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
from protocols.models.survival.ranges import ORDINARY_COORDINATE_BITS, ORDINARY_LOG_RISK, SERIES_PRECISION, Ranges
from protocols.models.survival.risk_sets import counts_in, encoding_in
from protocols.models.survival.sample import Coordinates
from protocols.models.survival.ties import Breslow, TieSizes, disguised_ties
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.reciprocals import Reciprocals, reciprocals
from protocols.mpc.shared import Product, Shared, concatenate, flatten, side_by_side, stack, unflatten
from protocols.sharing.encoding import flags, reals
from protocols.sharing.field import Field
from protocols.sharing.moments import upper

FIRST_MOMENTS = 2_000_000
SECOND_MOMENTS = 40_000_000
OPENED_BITS = 40
# A step is tested for moving nobody's η by more than these multiples of its standard deviation.
_DRIFTS = np.array([8.0, 128.0])
# Second moments are dear beyond this many products at the sites, where one that is shared counts as some hundreds.
_DEAR_PRODUCTS, _SHARING_COST = 1 << 24, 200


class PooledRiskSets(PartialLikelihood):
    needs_room = False
    """Whether the rounds themselves need the field of robust errors."""
    _ranges: Ranges | None = None
    _sizes: TieSizes | None = None
    _ties: Breslow
    _settled: bool = False
    """At a party: whether `_ties` has been chosen for the present ranges."""
    _hazards: Shared
    _drifts: Shared
    _reciprocals: Reciprocals | None = None
    """At a party: of the last round that was evaluated, in the order of the rule for ties."""

    # At a site

    @site_step
    def survey(
        self, site: Site, point: Sequence[Any], change: Floats, drifts: Floats, ranges: Ranges, with_events: bool
    ) -> Shares:
        """The flags and the sums of a round. Moments beyond the first batch are left to `moments`."""
        sample, point, ranges = self.sample, Point(*point), Ranges(*ranges)
        spread = self._move(point.at)
        wide = spread > ORDINARY_LOG_RISK or sample.extents.max() >= 2.0**ORDINARY_COORDINATE_BITS
        wide |= (sample.event_weights > math.exp(ORDINARY_LOG_RISK) * sample.risk_sums[1]).any()  # see `Ranges.hazard`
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
            **(self._events(site, ranges.field.bits) if with_events else {}),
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

    def _events(self, site: Site, field_bits: int) -> Shares:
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
        products = self.size * (self.size + 1) // 2 * (people + _SHARING_COST * self._sums_in_slot * self.slots)
        self.quick_rounds = products > _DEAR_PRODUCTS and not self.secret  # BFGS would need the scores opened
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
        ranges = self._ranges = self._ranges or Ranges.choose(self.people_bits, wide=False, robust=self.needs_room)
        pooled = await party.sum(
            self.survey,
            point=tuple(points[0]),
            change=change,
            drifts=drifts,
            ranges=tuple(ranges),
            with_events=not self._settled,
        )
        # These need not wait for the flags to confirm the ranges, since a site zeroes the sums that do not fit.
        sizes = TieSizes(party, self.slots) if self._efron and not self._sizes else None
        ahead: list[Callable[[], Awaitable[Any]]] = []
        if sizes:
            ahead.append(lambda: sizes.shuffle(pooled["events"], pooled["risks"]))
        if self._settled:
            ahead.append(lambda: self._ties.gather(pooled["risks"]))
        (failure,), *done_ahead = await party.together(lambda: self.guard(party, pooled, points), *ahead)
        if failure:
            return [failure]
        if (wide := bool((await pooled.any("wide")).any())) != ranges.wide:
            self._ranges, self._settled = Ranges.choose(self.people_bits, wide=wide, robust=self.needs_room), False
            return await self.pool(party, points)
        if sizes:
            await sizes.open(party)
            self._sizes = sizes
        if self._settled:
            (gathered,) = done_ahead
        else:
            self._ties, self._settled, self._reciprocals = await self._choose_ties(party, pooled), True, None
            gathered = await self._ties.gather(pooled["risks"])

        # At the start of a plain fit every r is one, so S0 is a count. After that, the ranges too bound the drift.
        plain, drift = not (self._uneven or party.approximation.estimates), await _least_drift(pooled, drifts)
        span = (0, ranges.people) if plain and not coefficients.any() else (-ranges.risk, ranges.high)
        if plain and not self._inverted_at.any():
            drift = min(drift, 0.693 * ranges.risk)
        self._surveyed, self._inverted_at = pooled, coefficients
        return [PooledTally(await self._totals(party, gathered, span, drift, full=full))]

    async def _fetch_first(self, party: Party) -> None:
        self._first = concatenate([each async for each in self._moments(party, 1)], axis=1)

    def _score(self, hazards: Shared) -> Product:
        expected = (side_by_side(self._first) @ hazards.reshape(-1, 1))[:, 0]
        return self._surveyed["observed"][:-1].with_fraction_bits(expected.fraction_bits) - expected

    async def _choose_ties(self, party: Party, pooled: Pooled) -> Breslow:
        if self._sizes:
            equal = self._model.weights is None and not party.approximation.affected
            return await self._sizes.rule(party, self.ranges, pooled["weights"], equal=equal)
        return Breslow(self.ranges, pooled["weights"], *await party.engine.products(pooled.each("events")))

    async def _totals(
        self, party: Party, gathered: Shared, span: tuple[int, int], drift: float, *, full: bool
    ) -> Shared:
        """What a round opens, with its ranges confirmed."""
        fixed, ranges, ties = FixedPoint(party.engine, SERIES_PRECISION), self.ranges, self._ties

        async def invert() -> Reciprocals:
            both = await party.together(
                lambda: reciprocals(fixed, gathered[0], span, ranges.inverse_bits, self._reciprocals, drift),
                lambda: ties.agree(party),
            )
            found: Reciprocals = both[0]
            await ties.expand(fixed, gathered, found.inverses, full=full)
            return found

        async def add_up() -> Shared:
            await ties.square(fixed, found.inverses)
            return await fixed.rescale(await self._add_up(party, fixed, found.logs, full), OPENED_BITS, ranges.total)

        _, found = await party.together(lambda: self._fetch_first(party), invert)
        totals: Shared = (await party.together(add_up, fixed.confirm))[0]
        self._reciprocals = found
        return totals

    async def _add_up(self, party: Party, fixed: FixedPoint, logs: Shared, full: bool) -> Product:
        """The score, and in a full round the deviance and the information."""
        ties, ranges = self._ties, self.ranges
        hazards = functools.partial(ties.hazards, fixed, self._surveyed["risks"])
        if not full:
            return self._score(await hazards())

        async def drifts() -> Shared:
            """Each jump of the hazard, times the mean of z. Under Efron's rule a second row corrects for an own tie."""
            self._whole_first = await self._whole(self._first)
            return await fixed.rescale(ties.over_squares(self._whole_first), ranges.inverse_bits, ranges.drift)

        self._drifts, self._hazards = await party.together(drifts, hazards)
        score, logged = self._score(self._hazards), ties.weights[None] @ ties.logs(logs)
        deviance = (logged - self._surveyed["observed"][-1:].with_fraction_bits(logged.fraction_bits)) * 2
        (information,) = await self._information(party, self._hazards[None], self._drifts[None])
        return concatenate([score, deviance.with_fraction_bits(score.fraction_bits), information])

    async def _whole(self, first: Shared) -> Shared:
        """S1, and E1 where it is needed, from what the sites shared."""
        return first

    async def _moments(self, party: Party, degree: int) -> AsyncIterator[Shared]:
        """Batch by batch, for the last round that was evaluated."""
        yield self._surveyed["first" if degree == 1 else "second"]
        for factors in self._batches(degree)[1:]:
            yield await self._fetch(party, self.moments, ranges=tuple(self.ranges), factors=factors)

    async def _information(self, party: Party, hazards: Shared, drifts: Shared) -> Product:
        """An upper triangle for each entry along the first axis of `hazards` and `drifts`."""
        weights, last = hazards.reshape(len(hazards), -1), len(self._batches(2)) - 1
        parts: list[Product] = []
        async for each in self._moments(party, 2):
            squares = weights @ side_by_side(each).T
            # A product would keep its batch in memory.
            parts.append(squares if len(parts) == last else (await party.engine.reduce(squares)).as_product())
        first = side_by_side(self._whole_first).T
        return concatenate(parts, axis=1) - stack([(side_by_side(each) @ first).rearranged(upper) for each in drifts])

    async def with_room(self, party: Party, *arrays: Shared) -> list[Shared]:
        """Sums of hazards, their variances or drifts, in a field that can hold their squares. One hop."""
        ranges = self.ranges._replace(robust=True)
        if ranges.field == self.field:
            return list(arrays)
        bits = max(each.fraction_bits for each in arrays) + ranges.people + max(ranges.drift, ranges.variance)
        moved = unflatten(await party.engine.convert(flatten(arrays), ranges.field, bits), arrays)
        return [each.halved(own.fraction_bits - each.fraction_bits) for each, own in zip(moved, arrays, strict=True)]

    def baseline(self) -> tuple[Shared, Shared, Shared]:
        """After a full round, by slot: the jumps of the hazard at z = 0, their variances, and the drifts."""
        return self._hazards[:1], self._ties.squares[:1], self._drifts[0]

    async def _event_means(self, fixed: FixedPoint) -> Shared:
        """By coordinate and slot: the mean of z with which an event there is compared."""
        assert self._reciprocals
        averages = await self._ties.averages(fixed, self._reciprocals.inverses)
        means = (self._whole_first * averages[:, None]).sum(0)
        return await fixed.rescale(means, self._hazards.fraction_bits, self.ranges.coordinate + 1)

    def _exit_moments_from(self, party: Party) -> Callable[[Integers], Awaitable[Shared]]:
        ranges = tuple(self.ranges._replace(robust=True))
        return lambda pairs: self._fetch(party, self.exit_moments, ranges=ranges, pairs=pairs)

    async def _residual_products(self, party: Party, declared: Pooled) -> Shared:
        party.progress("Finding robust errors")
        fixed, ranges = FixedPoint(party.engine, SERIES_PRECISION), self.ranges
        hazards, drifts, means = await self.with_room(
            party, self._hazards, self._drifts, await self._event_means(fixed)
        )
        total = await sandwich.middle(
            fixed, ranges, self.shape[1], hazards, drifts, means, self._exit_moments_from(party)
        )
        finished = await fixed.finish(total, OPENED_BITS, high := ranges.people + ranges.total + 4)
        return await party.engine.convert(finished, self.field, OPENED_BITS + high)  # that of the information

    async def score_by_time(self, party: Party, fixed: FixedPoint) -> Shared:
        observed = await self._fetch(party, self.sums_over_events, ranges=tuple(self.ranges))
        expected = (self._first * self._hazards[:, None]).reshape(-1, self.size, *self.shape).sum(2).sum(0)
        return observed - await fixed.rescale(expected, PRECISION, self.ranges.total)

    async def scaled_information(self, party: Party, fixed: FixedPoint, scales: Shared) -> Shared:
        ranges, by_slot = self.ranges, scales.rearranged(lambda places: np.tile(places, self.shape[0]))[:, None]
        both = concatenate([self._hazards, self._drifts.reshape(-1, self.slots)])
        scaled, rows = await fixed.rescale(by_slot * both, both.fraction_bits, ranges.drift), len(self._hazards)
        drifts = scaled[:, rows:].reshape(len(scales), *self._drifts.shape)
        return await fixed.rescale(await self._information(party, scaled[:, :rows], drifts), PRECISION, ranges.total)


async def _least_drift(surveyed: Pooled, drifts: Floats) -> float:
    return float(drifts[~await surveyed.any("drifted")].min(initial=np.inf))
