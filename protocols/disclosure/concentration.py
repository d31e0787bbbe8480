"""Finds sums that rest on one person or a few.

A sum S of non-negative terms rests on S² / Σ term² people in effect (Kish's effective sample size). One person with a
share a brings that to at most 1 / a², so a floor on it bounds every share. The floor holds for the pooled sum whenever
it holds at each site, so most checks end with one shared flag. Otherwise the pooled sums are compared in secret.

A term is one person's part of the sum. With several rows for a person, add those up first: see `people.person_sums`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.consortium.policy import Policy
from protocols.disclosure.groups import capped
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.mpc.comparison import is_negative
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import Encoding, flags, reals

_ANY_SUM = Encoding(220, 220)
_FLOOR_BITS = 24
_SLACK = 1 - 1e-6  # so that rounding does not fail exactly as many equal terms as the floor


def not_one(policy: Policy) -> float:
    """The floor that keeps one person's share within `max_dominance`."""
    return 1 / policy.max_dominance**2


def not_a_few(policy: Policy) -> float:
    """The floor that fewer than `min_count` people cannot reach, however evenly they share a sum."""
    return max(policy.min_count - 0.5, not_one(policy))


class Concentration(Part):
    def __init__(self, plan: Plan, scale: Encoding = _ANY_SUM) -> None:
        """`scale` holds every digit of the sums that can be released. A secret comparison costs in proportion to it."""
        super().__init__(plan)
        self._margin_bits = 2 * scale.pooled_bits + _FLOOR_BITS + 1
        room = self._margin_bits + scale.spare_bits
        squared = Encoding(2 * scale.integer_bits, 2 * scale.fraction_bits)
        self._of_totals, self._of_squares = (
            replace(each, spare_bits=room - each.pooled_bits) for each in (scale, squared)
        )

    def declare(self, totals: Floats, peaks: Any, squares: Callable[[], Floats], floors: Any) -> Shares:
        """At a site. `peaks` bounds each sum's largest term, which usually spares the pass that `squares` needs."""
        return {f"concentrated {self.address}": flags(self._doubtful(totals, peaks, squares, floors).any())}

    def declare_each(self, totals: Floats, peaks: Any, squares: Callable[[], Floats], floors: Any) -> Shares:
        """As `declare`, for `doubts` and `compare`: a sum that is hidden anyway then raises no doubt."""
        return {f"doubts {self.address}": capped(self._doubtful(totals, peaks, squares, floors), 1)}

    def _doubtful(self, totals: Floats, peaks: Any, squares: Callable[[], Floats], floors: Any) -> Bools:
        self._totals, self._squares = totals, functools.cache(squares)
        floors = floors * _SLACK
        clear = (peaks * floors <= totals) | (totals == 0) | (floors == 0)
        if not clear.all():
            clear |= self._squares() * floors <= totals**2
        return np.asarray(~clear | ~(totals < 2.0**self._of_totals.integer_bits))  # or infinite sums would pass

    @site_step
    def sums(self, site: Site, among: Bools) -> Shares:
        return {
            "totals": reals(self._totals[among], self._of_totals),
            "squares": reals(self._squares()[among], self._of_squares),
        }

    def doubts(self, declared: Pooled, among: Bools) -> Shared:
        """At the parties: what to put to `occupied`. Only if it finds some need the sums in `among` be compared."""
        return declared[f"doubts {self.address}"][among][None]

    async def compare(self, party: Party, floors: Any, among: Bools) -> Bools:
        """Which of the sums in `among` rest on fewer people than their floor. About 20 hops."""
        found = np.zeros(among.shape, np.bool_)
        if among.any():
            (spread,) = await party.verdicts("verdict: concentration", await self._below_floor(party, floors, among))
            found[among] = ~spread
        return found

    async def find(self, party: Party, declared: Pooled, floors: Any, among: Bools) -> Bools:
        """As `compare`, at no cost unless a site's `declare` raised a doubt."""
        return await self.compare(party, floors, among & await self._doubted(declared))

    async def find_in(self, party: Party, declared: Pooled, floors: Floats, kinds: Any = 0) -> set[int]:
        """As `find`, but tells only which kinds hold such a sum. A verdict for each could carry many bits."""
        among, kinds = floors > 0, np.broadcast_to(kinds, floors.shape)
        if not await self._doubted(declared) or not among.any():
            return set()
        below, listed = await self._below_floor(party, floors, among), np.unique(kinds[among])
        (spread,) = await party.verdicts("verdict: concentration", (below * (kinds[among] == listed[:, None])).sum(1))
        return set(listed[~spread].tolist())

    async def _doubted(self, declared: Pooled) -> bool:
        return bool((await declared.any(f"concentrated {self.address}")).any())

    async def _below_floor(self, party: Party, floors: Any, among: Bools) -> Shared:
        pooled = await party.sum(self.sums, among=among)
        scaled_floors = (np.broadcast_to(floors, among.shape)[among] * _SLACK * 2**_FLOOR_BITS).astype(np.int64)
        squared = await party.engine.multiply(pooled["totals"], pooled["totals"])
        margin = squared * (1 << _FLOOR_BITS) - pooled["squares"] * scaled_floors
        return await is_negative(party.engine, margin, self._margin_bits)
