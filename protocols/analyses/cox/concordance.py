"""Harrell's concordance (1982): how often the person with the event has a higher risk than one who outlasts them.

Sites put the linear predictor in public bins, and share two tables by slot and bin: the events, and for each bin the
others at risk who rank below it. One secret inner product then counts the pairs, across sites too. People in one bin
count as tied. Only the ratio leaves the parties, to the analyst, and rounded: a further digit could tell the order of
one pair.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.disclosure.history.claims import Claim
from protocols.errors import InvalidRequest
from protocols.job.analysis import Part, Release, Released, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Group
from protocols.job.site import Site
from protocols.models.survival.estimation import CoxEstimation
from protocols.models.survival.likelihood import batches, in_fixed_point
from protocols.models.survival.sample import CoxPiece
from protocols.mpc.comparison import is_negative
from protocols.mpc.fixed import MASK_ROOM
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.field import field_with

_STEPS, _STRIDE = 1000, 40
_CELLS, _FEWEST_BINS, _MOST_BINS = 1 << 17, 101, 1001
_MOST_SLOTS = 20_000
_WEIGHT_BITS = 14


class Concordance(Part):
    def __init__(self, cox: CoxEstimation) -> None:
        super().__init__(cox.plan)
        self._cox, slots = cox, cox.strata.size * cox.follow_up.grid.size
        if slots > _MOST_SLOTS:
            raise InvalidRequest(
                f"`concordance` takes at most {_MOST_SLOTS:,} risk sets (strata × points of the time grid), and this "
                f"model has {slots:,}. Merge strata, or use a coarser time."
            )
        # An odd number keeps the mean, which many people may share, off an edge.
        self.bins = min(max(_CELLS // slots | 1, _FEWEST_BINS), _MOST_BINS)

    def claims(self) -> Iterator[Claim]:
        model, event = self._cox.model, self._cox.follow_up.event
        numbers = [*model.formula.offsets, *self._cox.follow_up.times, *filter(None, [model.weights])]
        labels = [event.label, *(term.label for term in model.formula.terms), *(each.label for each in numbers)]
        form = f"concordance of {', '.join(labels)}"
        yield Claim(
            Group(model.population), event.variables, (form,), kind="hazards", partial=True, intricate=model.has_a_dial
        )

    # At a site

    @site_step
    def rank(self, site: Site, spread: float) -> Shares:
        """The bins are quantiles of Student's t with two degrees of freedom, whose tails leave room for skew."""
        sample = self._cox.likelihood.sample
        sets, at, count, slots = sample.sets, sample.at, self.bins, sample.sets.slots

        def add(piece: CoxPiece, events: Floats, leaving: Floats, entering: Floats) -> None:
            scores, stays = np.log(piece.risks(at) / piece.weights) / spread, piece.stays
            firsts = ((1 + scores / np.sqrt(2 + scores**2)) / 2 * count).astype(np.intp).clip(0, count - 1) * slots
            np.add.at(events, firsts + stays.exits, piece.event_weights)
            np.add.at(leaving, firsts + stays.exits, piece.weights)
            if stays.entries is not None:
                np.add.at(entering, firsts + stays.entries, piece.weights)

        self._events, leaving, entering = np.reshape(sample.pieces.add_up(add, *[count * slots] * 3), (3, count, -1))
        others = sets.remaining(leaving, entering) - self._events
        self._twice_below, self._others = 2 * others.cumsum(axis=0) - others, others.sum(axis=0)
        return {}

    @site_step
    def tables(self, site: Site, slots: Integers, encoding: tuple[int, int, int]) -> Shares:
        """The last row has the totals, which count all pairs."""
        events = np.vstack([own := self._events[:, slots], own.sum(axis=0)])
        others = np.vstack([self._twice_below[:, slots], self._others[slots]])
        return {"sums": in_fixed_point(np.array([events, others]), *encoding)}

    @site_step
    def own_pairs(self, site: Site, encoding: tuple[int, int, int]) -> Shares:
        sums = [(self._events * self._twice_below).sum(), self._events.sum(axis=0) @ self._others]
        return {"sums": in_fixed_point(np.array(sums), *encoding)}

    # At the parties

    async def release(self, party: Party) -> Release:
        """After the fit."""
        party.progress("Finding the concordance")
        cox, likelihood = self._cox, self._cox.likelihood
        slopes = cox.solution + cox.basis.regressions[2, -len(cox.solution) :]
        own = np.array([math.sqrt(slopes @ slopes + max(cox.basis.variances[1], 0)) or 1])
        party.tell(self.rank, spread=float((await party.agree(own, 1e-6 * own))[0]))

        high = likelihood.people_bits + 3
        fraction = _WEIGHT_BITS * (cox.model.weights is not None or party.approximation.estimates)
        bits = 2 * (high + fraction) + _STEPS.bit_length() + 1
        field = field_with(bits + MASK_ROOM)
        if cox.follow_up.by_site:
            sums = (await party.sum(self.own_pairs, encoding=(field.bits, 2 * high, 2 * fraction)))["sums"]
        else:
            parts = []
            for slots in batches(likelihood.slots, 2 * self.bins):
                pooled = await party.sum(self.tables, slots=slots, encoding=(field.bits, high, fraction))
                await party.settle_flags()
                events, others = pooled["sums"][0], pooled["sums"][1]
                products = [events[own].reshape(1, -1) @ others[own].reshape(-1) for own in (np.s_[:-1], np.s_[-1])]
                parts.append(await party.engine.reduce(concatenate(products)))
            sums = stack(parts).sum(0)
        return Release({"concordance": await _rounded_share(party, sums[:1], sums[1:], bits)})


async def _rounded_share(party: Party, twice_concordant: Shared, pairs: Shared, bits: int) -> Shared:
    """In whole steps, and then whether there are no pairs. A secret truncation would round at random."""

    def margins(steps: Integers) -> Shared:
        return twice_concordant * _STEPS - pairs * (2 * steps + 1)

    # First whole strides, and then the steps within one.
    ends = np.arange(_STRIDE, _STEPS, _STRIDE)
    short = await is_negative(party.engine, margins(ends - 1), bits, pairs.field)
    passed = (len(ends) - short[None].sum(1)) * _STRIDE
    within = margins(np.arange(_STRIDE)) - await party.engine.multiply(pairs, passed * 2)
    below = await is_negative(party.engine, concatenate([within, pairs - 1]), bits, pairs.field)
    return concatenate([passed + _STRIDE - below[None, :-1].sum(1), below[-1:]])


def read_concordance(released: Released) -> float | None:
    steps, no_pairs = released.integers.get("concordance", (0, 1))
    return None if no_pairs else int(steps) / _STEPS
