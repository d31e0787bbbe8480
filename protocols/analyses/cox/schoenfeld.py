"""The test of proportional hazards of Grambsch and Therneau (1994), as cox.zph() makes it in survival 3.

It is the score test for adding z·g(t) to the model, where g is one less the Kaplan-Meier estimate just before t. That
curve stays shared, like each time's score and information. The parties open at most their totals.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.disclosure.concentration import Concentration, not_one
from protocols.disclosure.groups import group_sizes, population_sizes, screen
from protocols.disclosure.history.claims import Claim
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Group, Partition, variables_of
from protocols.job.site import Site
from protocols.models.curvature import Curvature, Matrix
from protocols.models.groups import partitions
from protocols.models.survival import curves
from protocols.models.survival.estimation import CoxEstimates, CoxEstimation
from protocols.models.survival.landmarks import ROUND_TIMES, between, choose_chains, step_sizes
from protocols.models.survival.likelihood import COORDINATE_BITS, PRECISION, SCALE_BITS
from protocols.models.survival.risk_sets import RiskSets, Stays, counts_in
from protocols.models.survival.sample import CoxPiece
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.encoding import counts

RESIDUAL_BITS = 32
_OPENED_BITS = 44
_MATRIX_BITS = 44
_TOTALS = "score and information of the test"


class Schoenfeld(Part):
    """Residuals are released only as means within bins. Each ends at a round time, with events of every level."""

    def __init__(self, cox: CoxEstimation) -> None:
        super().__init__(cox.plan)
        self._cox, self._follow_up, self._population = cox, cox.follow_up, cox.model.population
        self.times = cox.follow_up.grid.round_times(ROUND_TIMES)
        self._points = cox.follow_up.grid.points_up_to(self.times)
        self._levels = partitions(self._population, [(), *(term.splits for term in cox.follow_up.formula.terms)])
        self._concentration = Concentration(cox.plan)

    def claims(self, ends: Bools) -> Iterator[Claim]:
        events, measured = (
            Group(self._population).having(self._follow_up.event, [1]),
            variables_of(self._population.needs),
        )
        return (
            Claim(events.having(self._follow_up.ended_by(time), [1]), measured) for time in self.times[ends].tolist()
        )

    # At a site

    def _everyone(self, site: Site) -> RiskSets:
        return RiskSets.of(self._follow_up, site, Partition(self._population))

    @site_step
    def count(self, site: Site) -> Shares:
        levels, points, width = self._levels, self._points, len(self.times) + 2

        def add(stays: Stays, *tables: Floats) -> None:
            bins = 1 + np.searchsorted(points, stays.exits[stays.events], "right")
            for each, table in zip(levels, tables, strict=True):
                np.add.at(table, each.codes(stays.block)[stays.events] * width + bins, 1.0)

        tables = self._everyone(site).stays.add_up(add, *(each.size * width for each in levels))
        events = np.concatenate(tables).astype(np.int64).reshape(-1, width).cumsum(axis=1)
        later = np.broadcast_to((events[:, -1:] - events)[:, None], (len(events), width, width))
        people = np.concatenate([site.people.counts(each).reshape(-1) for each in self._levels])
        return {
            "population": population_sizes(site.policy, people[:1]),
            "levels": group_sizes(site.policy, people),
            "steps": step_sizes(site.policy, np.array([between(events), later])[..., :-1, :-1]),
        }

    @site_step
    def at_each_time(self, site: Site, field_bits: int) -> Shares:
        sets = self._everyone(site)
        return {"counts": counts_in(field_bits, np.stack([sets.event_counts, sets.counts_at_risk()]))}

    @site_step
    def weigh_bins(self, site: Site, ends: Bools) -> Shares:
        sample, size = self._cox.likelihood.sample, int(ends.sum()) + 1
        sets = sample.sets
        bin_of = np.searchsorted(self._points[ends], np.arange(sets.slots) % sets.shape[1], "right")

        def add(piece: CoxPiece, sums: Floats) -> None:
            bins, squares = bin_of.take(piece.stays.exits), (piece.z * piece.event_weights) ** 2
            sums += [[np.bincount(bins, row, size) for row in each] for each in (squares, squares**2)]

        (sums,) = sample.pieces.add_up(add, (2, sample.size, size))
        declared = self._concentration.declare(sums[0], np.inf, lambda: sums[1], not_one(site.policy))
        return declared | {"events": counts(np.bincount(bin_of, sets.event_counts, size).astype(np.int64))}

    # At the parties

    async def choose_bins(self, party: Party) -> Bools:
        """Which of `times` end a bin."""
        pooled = await party.sum(self.count)
        (empty,) = await screen(party, pooled["population"], ["The model"], pooled["levels"])
        steps = pooled["steps"][:, :, ~empty]
        steps = steps.reshape(len(steps), 1, 2 * int((~empty).sum()), -1)
        candidates = np.ones((1, len(self.times)), np.bool_)
        return np.asarray((await choose_chains(party, pooled["population"], steps, candidates, allow_empty=False))[0])

    async def test(self, party: Party) -> tuple[list[tuple[str, int]], Floats]:
        """The label and degrees of freedom of each term and of the whole model, and their statistics."""
        party.progress("Testing proportional hazards")
        likelihood, cox = self._cox.likelihood, self._cox
        fixed, fine = FixedPoint(party.engine, PRECISION), FixedPoint(party.engine, SCALE_BITS)
        by_time = (await party.sum(self.at_each_time, field_bits=likelihood.field.bits))["counts"]

        async def find_scales() -> Shared:
            hazards = await curves.hazards(fine, by_time[0], by_time[1], likelihood.people_bits)
            scale = (1 << SCALE_BITS) - (await curves.survival(fine, hazards))[:-1]
            return stack([scale, await fine.multiply(scale, scale, 1)])

        self._scores, scales = await party.together(lambda: likelihood.score_by_time(party, fixed), find_scales)
        information, score, _ = await party.together(
            lambda: likelihood.scaled_information(party, fixed, scales),
            lambda: fixed.rescale(scales[:1] @ self._scores.T, PRECISION, likelihood.total_bits),
            fine.confirm,
        )
        totals = concatenate([score[0], information.reshape(-1)])
        finished = await fixed.finish(totals, _OPENED_BITS, likelihood.total_bits)

        curvature, size = cox.curvature, likelihood.size
        with_time = (await curvature.take(_TOTALS, finished[:size], curvature.exponents))[None]
        both = await curvature.take_symmetric(_TOTALS, finished[size:].reshape(2, -1))
        regression = await curvature.product(both[0], curvature.inverse)
        excess = with_time - await curvature.product(curvature.score, regression.T)
        variance = both[1] - await curvature.product(regression, both[0])
        # Row j gives column j of the model in the fit's coordinates.
        columns = np.asarray(np.linalg.inv(cox.to_model).T, np.float64)
        groups = [(term.label, [each == term for each in cox.terms]) for term in dict.fromkeys(cox.terms)]
        groups.append(("GLOBAL", [True] * len(columns)))
        axes = await curvature.public(np.hstack([np.linalg.qr(columns[chosen].T)[0] for _, chosen in groups]))
        ends = np.cumsum([0, *(sum(chosen) for _, chosen in groups)]).tolist()
        tests = [
            functools.partial(_test, curvature, axes[:, a:b], excess, variance) for a, b in itertools.pairwise(ends)
        ]
        values, singular = (await curvature.show(*itertools.chain(*await party.together(*tests)))).reshape(-1, 2).T
        own = np.where(singular < 1, values * cox.mean_weight, np.nan)
        own /= [cox.inflation[chosen].mean() for _, chosen in groups]
        statistics = await party.agree(own, 1e-5 * (1 + np.nan_to_num(own)))
        return [(label, sum(chosen)) for label, chosen in groups], statistics

    async def residuals(self, party: Party, ends: Bools, fit: CoxEstimates) -> tuple[Bools, dict[str, Shared]]:
        """After `test`: each bin's events, and its part in each estimate, in standard errors. Bins may merge."""
        likelihood, cox, ends = self._cox.likelihood, self._cox, ends.copy()
        while ends.any():
            pooled = await party.sum(self.weigh_bins, ends=ends)
            among = np.ones((likelihood.size, ends.sum() + 1), np.bool_)
            dominated = (await self._concentration.find(party, pooled, not_one(party.policy), among)).any(axis=0)
            if not dominated.any():
                break
            ends[np.flatnonzero(ends)[np.minimum(np.flatnonzero(dominated), ends.sum() - 1)]] = False
        else:
            return ends, {}
        curvature = cox.curvature
        targets = np.ldexp(cox.to_model / fit.coefficients[1][:, None], -2 * curvature.exponents)
        influence = await curvature.product(await curvature.public(targets), curvature.inverse)
        by_bin = self._scores.sums_from(np.append(0, self._points[ends]), 1)
        parts = await curvature.as_shares(influence, likelihood.field, _MATRIX_BITS) @ by_bin
        bound = likelihood.people_bits + 2 * COORDINATE_BITS
        finished = await FixedPoint(party.engine, PRECISION).finish(parts, RESIDUAL_BITS, bound)
        return ends, {"residuals": finished, "events in bins": pooled["events"]}


async def _test(curvature: Curvature, axes: Matrix, excess: Matrix, variance: Matrix) -> tuple[Matrix, Matrix]:
    """The statistic along some orthonormal axes, and whether there is none, as when all events are tied."""
    score = await curvature.product(excess, axes)
    inverse, singular = await curvature.invert(await curvature.product(axes.T, await curvature.product(variance, axes)))
    return await curvature.inner(await curvature.product(score, inverse), score), singular
