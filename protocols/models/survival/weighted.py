"""Kaplan-Meier curves of weighted people, with the errors that R's survfit() gives them.

Whole weights count as frequencies, and have Greenwood's variance. Others have the robust one, of the infinitesimal
jackknife: the sum over people of (w · ∂ log S/∂w)². With n and d the weights at risk and of the events at a point, let
g = d/(n(n − d)), and G be its sum over earlier points. Everyone at risk has the derivative G so far. It then falls by
1/n for those with the event, and rises by g for the others. So with D and Q the squared weights of these two groups,
the variance grows by D/n² + Q·g² − 2G·(D/n − Q·g). With delayed entry each person would have a G of their own.

The times are chosen as for an unweighted curve. Then steps that one heavy weight dominates are merged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.disclosure.concentration import Concentration, not_a_few, not_one
from protocols.disclosure.history.claims import Claim, Kind
from protocols.errors import DataError, InvalidRequest
from protocols.formula.factors import Quantity
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.models.survival import curves
from protocols.models.survival.groups import COPY_BITS
from protocols.models.survival.landmarks import latest, merge_steps
from protocols.models.survival.risk_sets import Copies, SlotSums, Stays, counts_in, encoding_in
from protocols.models.survival.steps import Shown, Steps
from protocols.mpc.comparison import is_negative
from protocols.mpc.fixed import MASK_ROOM, FixedPoint
from protocols.mpc.shared import Shared
from protocols.rows import Block
from protocols.sharing.encoding import Encoding, flags, reals
from protocols.sharing.field import field_with

OPENS = {"verdict: weights": "With robust errors: the sum of the weights, to a factor of 16."}
_SUM_BITS, _FRACTION_BITS, _PRECISION = 56, 24, 120
"""Weights are scaled to be at least one, and to have a sum below the first of these powers of two."""
_TOTAL_BITS = _SUM_BITS - 3  # noise can add the rest
_TOTAL = Encoding(64, 64)
_SCALES = np.arange(-60, 73, 4)


class WeightedCurves(Part):
    """An analysis awaits `inspect` once the weights are known, and then `thin` and `estimate`."""

    def __init__(self, steps: Steps, weights: Quantity, robust: bool | None) -> None:
        """As in R, the default for `robust` is whether some weight is not a whole number."""
        super().__init__(steps.plan)
        self._steps, self.weights, self._asked, self.robust = steps, weights, robust, bool(robust)
        self._of_steps, self._of_groups = Concentration(self.plan), Concentration(self.plan)
        self._require_one_start()

    def _require_one_start(self) -> None:
        if self.robust and self._steps.follow_up.start:
            raise InvalidRequest(
                "A weighted curve needs robust errors unless its weights are whole numbers, and those cannot be had "
                "with delayed entry. Follow everyone from time 0."
            )

    def claims(self, shown: Shown, name: str, kinds: tuple[Kind, Kind]) -> Iterator[Claim]:
        """`name` tells these weights from others. `kinds` are for their sums over the events and over those at risk."""
        steps, summed = self._steps, self.weights.variables
        event, forms = steps.follow_up.event, (name, f"{name}²")
        products = tuple(f"{event.label} × {each}" for each in forms)
        for at, estimated in zip(shown.groups.tolist(), shown.estimates, strict=True):
            group = steps.groups.group(at)
            yield from (Claim(group, summed, forms, kind, partial=True, draw="curve") for kind in kinds)
            for when in shown.times[estimated].tolist():
                yield Claim(group.having(steps.follow_up.ended_by(when), [1]), event.variables, products, partial=True)
                for people, kind in zip(steps.sides_of(group, when), kinds, strict=True):
                    yield Claim(people, summed, forms, kind, partial=True, draw="curve")

    # At a site

    def _sums(self, powers: Sequence[int], scale: int = 0, copies: Copies | None = None) -> Floats:
        """Over the events, the others at risk and all who leave: by power of the weight, group and point."""
        sets, values = self._steps.sets, self.weights.values

        def terms(stays: Stays) -> tuple[Stays, list[Floats]]:
            weights, times = np.ldexp(values(stays.block), scale), copies(stays.block) if copies else 1
            return stays, [weights**power * times for power in powers]

        sums = SlotSums(sets.timeline, sets.stays, terms, len(powers))
        at_risk, events = sums.totals()
        others = (at_risk - events).clip(0) * (sets.counts_at_risk() > sets.event_counts)
        return np.stack([events, others, sums.leaving().sum(axis=0)]).reshape(3, len(powers), *sets.shape)

    @site_step
    def survey(self, site: Site) -> Shares:
        values, groups = self.weights.values, self._steps.groups
        lines, size = groups.compared.codes, groups.compared.size

        def of_block(block: Block) -> tuple[float, bool, Floats]:
            weights = values(block)
            sums = np.array([np.bincount(lines(block), weights**power, size) for power in (1, 2)], np.float64)
            return weights.min(initial=np.inf), bool((weights % 1).any()), sums

        found = [(np.inf, False, np.zeros((2, size))), *site.rows.map(of_block, site.people.mask(groups.population))]
        least, fractional, sums = zip(*found, strict=True)
        self._least, (totals, squares) = min(least), np.sum(sums, axis=0)
        shares = {"faults": flags([self._least < 0, any(fractional)]), "total": reals([totals.sum()], _TOTAL)}
        return shares | self._of_groups.declare(totals, np.inf, lambda: squares, 2 * not_a_few(site.policy))

    @site_step
    def weigh_steps(self, site: Site, shown: Bools) -> Shares:
        """The weights and their squares: of each step's events, of all who leave in it, and of those who stay."""
        ends, before = np.append(0, self._steps.up_to), latest(shown)[:, :-1]
        events, others, leaving = self._sums((1, 2, 4))
        sums = np.zeros((3, 3, *shown.shape))
        for line, at in np.argwhere(shown):
            start, end = ends[before[line, at]], ends[at + 1]
            if start < end:
                within = (each[:, line, start:end].sum(axis=1) for each in (events, leaving))
                sums[:, :, line, at] = *within, others[:, line, end - 1]
        return self._of_steps.declare(sums[:, :2], np.inf, lambda: sums[:, 1:], not_one(site.policy))

    @site_step
    def at_each_time(self, site: Site, shown: Sequence[Any], scale: int, robust: bool, field_bits: int) -> Shares:
        chosen, steps = Shown(*shown), self._steps
        copies = steps.copies(site, chosen, weights=self.weights)
        sums = self._sums((1, 2)[: 1 + robust], scale, copies)[:2, :, chosen.groups]
        sums = np.maximum(sums, sums > 0)  # noise can take a weight below one
        room = _SUM_BITS - 1 - len(site.terms.sites).bit_length() * (not robust)
        shares = {
            "uneven": flags(
                np.ldexp(self._least, scale + COPY_BITS * bool(copies)) < 1 or sums[:, 0].max() >= 2.0**room
            ),
            "weights": reals(sums[:, 0], encoding_in(field_bits, _SUM_BITS, _FRACTION_BITS)),
            "counts": counts_in(field_bits, steps.sets.counts().reshape(2, *steps.sets.shape)[:, chosen.groups]),
        }
        if robust:
            shares["squares"] = reals(sums[:, 1], encoding_in(field_bits, 2 * _SUM_BITS, _FRACTION_BITS))
        return shares

    # At the parties

    async def inspect(self, party: Party) -> None:
        self._surveyed: Pooled = await party.sum(self.survey)
        negative, fractional = await self._surveyed.any("faults")
        if negative:
            raise DataError(f"Some weights are negative. Add `{self.weights.label} > 0` to `where`.")
        if fractional and self._asked is False:
            raise InvalidRequest("Weights that are not whole numbers are no frequencies. Leave out `robust`.")
        self.robust |= bool(fractional)
        self._require_one_start()

    async def uneven_groups(self, party: Party, shown: Shown) -> Bools:
        """Those in which one person could hold a third of the weight."""
        among = np.isin(np.arange(len(self._steps.groups.names)), shown.groups)
        found = await self._of_groups.find(party, self._surveyed, 2 * not_a_few(party.policy), among)
        return np.asarray(found[shown.groups])

    async def thin(self, party: Party, shown: Shown) -> Shown:
        async def dominated(times: Bools, asked: Bools) -> Bools:
            ends, among = np.zeros((2, len(self._steps.groups.names), len(shown.times)), np.bool_)
            ends[shown.groups], among[shown.groups] = times, asked
            declared, every = await party.sum(self.weigh_steps, shown=ends), np.tile(among, (3, 2, 1, 1))
            found = await self._of_steps.find(party, declared, not_one(party.policy), every)
            return np.asarray(found[:, :, shown.groups].any(axis=(0, 1)))

        return shown._replace(estimates=await merge_steps(shown.estimates, dominated))

    async def estimate(self, party: Party, shown: Shown) -> tuple[FixedPoint, curves.Curve, Shared]:
        """The curves, whose `spread` is robust if the errors are to be, and the true events and numbers at risk."""
        fixed, scale = FixedPoint(party.engine, _PRECISION), await self._scale(party) if self.robust else 0
        field = field_with(2 * _PRECISION + _SUM_BITS + 32 + MASK_ROOM)
        arguments = {"shown": tuple(shown), "scale": scale, "robust": self.robust, "field_bits": field.bits}
        pooled = await party.sum(self.at_each_time, **arguments)
        if (await pooled.any("uneven")).any():
            raise DataError(
                "The weights are too large, or too far apart: one is less than about 1e-14 of their sum. "
                "Rescale them, or leave out the smallest with `where`."
            )
        sums = pooled["weights"]
        if not self.robust:
            return fixed, await curves.curve(fixed, sums[0], sums.sum(0), _SUM_BITS), pooled["counts"]
        fit = await curves.product_limit(fixed, sums[0], sums.sum(0), _SUM_BITS)
        squares, high = pooled["squares"], _SUM_BITS + 1
        of_events = await fixed.multiply(squares[0], fit.over_at_risk, high)
        of_others = await fixed.multiply(squares[1], fit.terms, high)
        own = await fixed.multiply(of_events, fit.over_at_risk, 2) + await fixed.multiply(of_others, fit.terms, 2)
        crossed = await fixed.multiply(fit.greenwood[:, :-1], of_events - of_others, high + 16)
        return fixed, await fit._replace(terms=own - 2 * crossed).curve(fixed, 28), pooled["counts"]

    async def _scale(self, party: Party) -> int:
        """The power of two by which the sites multiply their weights."""
        total, bounds = (
            self._surveyed["total"],
            np.array([1 << int(each) + _TOTAL.fraction_bits for each in _SCALES], object),
        )
        below = await is_negative(party.engine, total[np.zeros(len(bounds), np.intp)] - bounds, _TOTAL.pooled_bits + 2)
        (reached,) = await party.verdicts("verdict: weights", below)
        return int(_TOTAL_BITS - COPY_BITS * party.approximation.estimates - _SCALES[reached.sum()])
