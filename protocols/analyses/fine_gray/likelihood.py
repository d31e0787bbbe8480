"""The partial likelihood of Fine and Gray (1999), on the machinery of a pooled Cox model with Breslow's ties.

Someone with a competing event at s stays in each later risk set t, with the weight G(t)/G(s). G is the pooled chance of
being uncensored just before a time. It would show each censoring, so it stays shared and no site can apply it. Sites
share two sums for each time instead: A over those at risk in the usual sense, and K over the competing events. A risk
set's sum is then A(t) + G(t)·Σ K(s)/G(s) over s < t.

Swapping the two sums spares most of that work. Σ S(t)·dΛ(t) is Σ A(t)·dΛ(t) + Σ K(s)·ρ(s), where ρ(s) is
Σ G(t)·dΛ(t)/G(s) over t > s. So A and K take the places that S and E have under Efron's rule.

The guards on each round need no such precision. They judge each site's own risk sets, in which a competing event stays
to the end with its full weight.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.formula.factors import Split
from protocols.job.analysis import Shares
from protocols.job.party import Party, Pooled
from protocols.job.people import Partition
from protocols.job.site import Site
from protocols.models.model import Model
from protocols.models.survival import curves, sandwich
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.likelihood import PRECISION, in_fixed_point
from protocols.models.survival.pooled import OPENED_BITS, PooledRiskSets
from protocols.models.survival.risk_sets import RiskSets, Timeline, counts_in
from protocols.models.survival.ties import Breslow
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.rows import Block

_CENSORED, _EVENT, _COMPETING = range(3)
# A residual has a part in r and a part in w for each way to leave. Their products take moments times r², rw and w².
_PAIRS = sandwich.Pairs(
    [2 * way + part for way in range(3) for part in (0, 0, 1, 1)],
    [2 * way + part for way in range(3) for part in (0, 1, 0, 1)],
    [3 * way + kind for way in range(3) for kind in (0, 1, 1, 2)],
)


class CensoringWeights(Breslow):
    """Breslow's rule, on risk sets that carry the competing events along. Arrays have the times on their last axis."""

    async def learn(self, party: Party, counts: Shared, no_competing: Shared) -> None:
        """`counts` has the censored and those at risk."""
        ranges = self._ranges
        fixed = self._fixed = FixedPoint(party.engine, PRECISION + ranges.people)
        self.over_at_risk = await fixed.reciprocal_of_counts(counts[1], ranges.people)
        self.censoring_hazard = await fixed.multiply(counts[0], self.over_at_risk, 1)
        self._uncensored = (await curves.survival(fixed, self.censoring_hazard))[:-1]
        # G is at least 1/n while anybody is at risk. After that it may be zero, but its reciprocal is never used.
        never_zero = self._uncensored + no_competing.with_fraction_bits(self._uncensored.fraction_bits)
        self._inverses = await fixed.reciprocal(never_zero, -ranges.people - 1, 2)
        await fixed.confirm()

    async def _times(self, values: Shared, factors: Shared) -> Shared:
        bound = self._ranges.high + self._ranges.people + self._ranges.coordinate + 8
        return await self._fixed.rescale(values * factors, values.fraction_bits, bound)

    async def earlier(self, competing: Shared) -> Shared:
        """Σ K(s)/G(s) over s < t."""
        scaled = await self._times(competing, self._inverses)
        return scaled.cumsum(-1) - scaled

    async def whole(self, sums: Shared) -> Shared:
        """The sums over each risk set, from A and K. The first axis stays."""
        return sums[:1] + await self._times(await self.earlier(sums[1:]), self._uncensored)

    async def later(self, steps: Shared) -> tuple[Shared, Shared]:
        """Σ G(t)·steps(t) over t ≥ s, and the same over t > s divided by G(s)."""
        weighted = await self._times(steps, self._uncensored)
        tails = weighted[..., ::-1].cumsum(-1)[..., ::-1]
        return tails, await self._times(tails - weighted, self._inverses)

    async def gather(self, risk_sums: Shared) -> Shared:
        return await super().gather(await self.whole(risk_sums))

    async def hazards(self, fixed: FixedPoint, risk_sums: Shared) -> Shared:
        """dΛ, and then ρ, where Efron's rule would have its correction."""
        jumps = await super().hazards(fixed, risk_sums)
        return concatenate([jumps, (await self.later(jumps))[1]])


class SubdistributionLikelihood(PooledRiskSets):
    needs_room = True
    _ties: CensoringWeights

    def __init__(self, competing: Split, model: Model, follow_up: FollowUp, strata: Partition) -> None:
        super().__init__(model, follow_up, strata, efron=False)
        self._competing, self._sums_in_slot = competing, 2

    # At a site

    def _risk_sets(self, site: Site, members: Bools) -> RiskSets:
        event, competing = self._follow_up.event, self._competing

        def way_of(block: Block) -> Integers:
            return np.asarray(_EVENT * (event.codes(block) == 1) + _COMPETING * (competing.codes(block) == 1))

        self._by_way = RiskSets(Timeline.of(self._follow_up, way_of, 3), site, members)
        plain = Timeline.of(self._follow_up, self._strata.codes, 1)
        return RiskSets(dataclasses.replace(plain, never_leaving=competing), site, members)

    def _shared_sums(self, *factors: Integers) -> Floats:
        leaving = self.sample.slot_sums(self._by_way, *factors).leaving().sum(axis=0).reshape(-1, 3, self.slots)
        sums = np.array([self.sample.sets.remaining(leaving.sum(axis=1), None), leaving[:, _COMPETING]])
        return sums if factors else sums[:, 0]

    def _exit_moments(self, rows: Integers, columns: Integers) -> Floats:
        leaving = self.sample.exit_moments(self._by_way, rows, columns).sum(axis=0)
        return np.asarray(np.moveaxis(leaving.reshape(3, len(rows), 3, -1), 2, 0).reshape(9, len(rows), -1))

    def _events(self, site: Site, field_bits: int) -> Shares:
        """Any secret weights leave G alone. It moves the estimates far less than they do."""
        leaving = self._by_way.leaving.sum(axis=0).reshape(3, -1)
        at_risk = self.sample.sets.remaining(leaving.sum(axis=0), None)
        return {
            "events": counts_in(field_bits, leaving[[_EVENT, _COMPETING]] == 0),
            "weights": in_fixed_point(self.sample.event_weights, field_bits, 40, PRECISION),
            "counts": counts_in(field_bits, np.array([leaving[_CENSORED], at_risk])),
        }

    # At the parties

    async def _choose_ties(self, party: Party, pooled: Pooled) -> CensoringWeights:
        (idle,) = await party.engine.products(pooled.each("events"))
        rule = CensoringWeights(self.ranges, pooled["weights"], idle[0])
        await rule.learn(party, pooled["counts"], idle[1])
        return rule

    async def _whole(self, first: Shared) -> Shared:
        return await self._ties.whole(first)

    async def _residual_products(self, party: Party, declared: Pooled) -> Shared:
        """A person's residual is their score residual, plus their influence on the score by way of G."""
        party.progress("Finding robust errors")
        fixed, ranges, rule = FixedPoint(party.engine, PRECISION), self.ranges, self._ties
        bits, bound = self._hazards.fraction_bits, ranges.people + ranges.coordinate + 16
        # The first row is of Λ, and the others are of the drift H.
        steps = concatenate([self._hazards[:1], self._drifts[0]])
        so_far, (tails, carried) = steps.cumsum(1), await rule.later(steps)
        earlier = await rule.earlier(concatenate([self._surveyed["risks"][1:], self._first[1]]))
        # How the score changes with the hazard of censoring at each time: q(u) in the paper.
        changes = await fixed.rescale(earlier[1:] * tails[:1] - earlier[:1] * tails[1:], bits, bound)
        if_censored = await fixed.rescale(changes * rule.over_at_risk, bits, bound)
        expected = (await fixed.rescale(if_censored * rule.censoring_hazard, bits, bound)).cumsum(1)

        one = Shared.public(self.field, np.ones(self.slots, object)).with_fraction_bits(bits)
        parts: Sequence[tuple[Shared, Shared]] = [
            (-so_far[0], so_far[1:]),
            (one * 0, if_censored - expected),
            (-so_far[0], so_far[1:]),
            (one, -expected - await self._event_means(fixed)),
            (-(so_far + carried)[0], (so_far + carried)[1:]),
            (one * 0, -expected),
        ]
        slopes, levels = map(stack, zip(*parts, strict=True))
        total = await sandwich.products(fixed, ranges, slopes, levels, _PAIRS, self._exit_moments_from(party))
        return await fixed.finish(total, OPENED_BITS, ranges.people + ranges.total + 10)
