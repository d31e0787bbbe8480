"""Survival at given times for given covariates, as R's survfit() gives it for a Cox model.

The cumulative hazard of a profile z is exp(η)·Λ. Its variance is exp(2η) times the sum of Λ's own variance and of
(zΛ − H)′V(zΛ − H), where H adds up the risk sets' means of z over the jumps of Λ, and V is the estimates' covariance
(Tsiatis, 1981). Enough profiles therefore give Λ, H and V themselves. So the guards are on those, whatever the
profiles are, and the analyst gets their shares at the times shown.

A step of H tells who is at risk in each level. Between two times shown, the events must be a safe group, and so must
those of each level who leave and who stay. No one jump may dominate a step, and no one person its last risk set.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Floats
from protocols.disclosure.concentration import Concentration, not_one
from protocols.disclosure.groups import group_sizes, occupied, population_sizes, screen
from protocols.disclosure.history.claims import Claim
from protocols.errors import InvalidRequest
from protocols.formula.factors import Split
from protocols.formula.operations import distinct
from protocols.job.analysis import Part, Record, Release, Released, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Group, Partition, cell_sums, variables_of
from protocols.job.site import Site
from protocols.models.glm.profiles import Profile, Profiles
from protocols.models.noise import Tabulation
from protocols.models.survival.estimation import CoxEstimation
from protocols.models.survival.landmarks import ROUND_TIMES, between, choose_chains, step_sizes
from protocols.models.survival.likelihood import PRECISION
from protocols.models.survival.pooled import PooledRiskSets
from protocols.models.survival.risk_sets import RiskSets, Stays, not_a_few_events
from protocols.models.survival.sample import CoxPiece
from protocols.mpc.comparison import is_negative
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Shared, concatenate
from protocols.rows import Block
from protocols.sharing.encoding import to_fixed, to_floats

MOST_PROFILES, MOST_TIMES = 100, 60
_MOST_STEPS = 1_000_000
"""Pairs of times, times the levels in all strata."""
_SHOWN_BITS, _FLOOR_BITS = 34, 10
_ROUNDING_BITS = 24  # of the secret rounding in a sum over all slots


class PredictedSurvival(Record):
    values: Profile
    time: float
    survival: float | None = None
    std_error: float | None = None
    conf_low: float | None = None
    conf_high: float | None = None


class _Known(NamedTuple):
    """What the parties know of the predictions."""

    shown: Bools
    """For each stratum that is wanted, and each time."""
    etas: Floats
    """For each profile. NaN if the data cannot tell."""
    scaled: Floats
    """Each profile's z, times a root of V."""
    scale: float
    """Of Λ's own variance."""
    bits: int


class Predictions(Part):
    def __init__(self, cox: CoxEstimation, profiles: Sequence[Profile], times: Sequence[float] | None) -> None:
        super().__init__(cox.plan)
        if not isinstance(cox.likelihood, PooledRiskSets):
            raise InvalidRequest(
                "A prediction needs a baseline, and with strata(site) each site keeps its own. Drop one."
            )
        self._cox, self._likelihood, self._follow_up = cox, cox.likelihood, cox.follow_up
        self._values, self._given = profiles, bool(times)
        self._profiles = Profiles(profiles, cox.model.formula, cox.plan.codebook)
        self._strata, self._line_of = np.unique(self._profiles.cells(cox.strata), return_inverse=True)
        self._times = np.unique(times) if times else cox.follow_up.grid.round_times(ROUND_TIMES)
        self._points = cox.follow_up.grid.points_up_to(self._times)
        crossings = [(), *(each.splits for each in cox.model.levels)]
        within = distinct(distinct([*cox.strata.splits, *splits]) for splits in crossings)
        self._levels = [Partition(cox.model.population, splits) for splits in within]
        if sum(each.size for each in self._levels) * (len(self._times) + 1) ** 2 > _MOST_STEPS:
            raise InvalidRequest("The model has too many levels to predict at so many times. Ask for fewer `times`.")
        self._concentration = Concentration(cox.plan)

    def claims(self, shown: Bools) -> Iterator[Claim]:
        follow_up, model = self._follow_up, self._cox.model
        time, event = variables_of(follow_up.times), follow_up.event.variables
        summed = variables_of([*model.population.needs]) - follow_up.variables
        for stratum, own in zip(self._strata.tolist(), shown, strict=True):
            group = self._cox.strata.cell([stratum] * len(self._cox.strata.splits))
            cells = list(self._cells_in(stratum))
            if own.any():
                yield Claim(group.having(follow_up.event, [1]), time, partial=True)
                yield from (Claim(cell, time, partial=True) for cell in cells)
            for when in self._times[own].tolist():
                ended = follow_up.ended_by(when)
                yield from (Claim(cell.having(ended, [1]), event, partial=True) for cell in cells)
                yield Claim(group.having(follow_up.at_risk(when), [1]), summed | group.selectors, partial=True)

    def _cells_in(self, stratum: int) -> Iterator[Group]:
        for each in self._levels:
            cells = np.arange(each.size).reshape(self._cox.strata.size, -1)[stratum]
            yield from (each.cell(np.unravel_index(at, each.shape)) for at in cells)

    # At a site

    @site_step
    def count(self, site: Site) -> Shares:
        population, strata, width = self._cox.model.population, self._cox.strata, len(self._times) + 1
        levels, points = self._levels, self._points

        def add(stays: Stays, *tables: Floats) -> None:
            # A row is at risk just after the times from `first` up to, but not including, `last`.
            last = np.searchsorted(points, stays.exits, "right")
            first = 0 if stays.entries is None else np.searchsorted(points, stays.entries)
            for each, (entering, leaving, events) in zip(levels, tables, strict=True):
                cells = each.codes(stays.block) * width
                np.add.at(entering, cells + first, 1.0)
                np.add.at(leaving, cells + last, 1.0)
                np.add.at(events, (cells + last)[stays.events], 1.0)

        everyone = RiskSets.of(self._follow_up, site, Partition(population))
        tables = everyone.stays.add_up(add, *((3, each.size * width) for each in levels))
        # By stratum and level: none, and then the rows up to each time. The first level is the whole stratum.
        table = np.concatenate([each.reshape(3, strata.size, -1, width)[:, self._strata] for each in tables], axis=2)
        entered, ended, events = (table.cumsum(axis=3) - table).astype(np.int64)
        # A row that ends may go on in the person's next one, but an event is one person's.
        left, staying = events if site.people.several_rows else ended, entered - ended
        steps = [between(events[:, :1]), between(left), staying[:, :, None].repeat(width, axis=2)]
        people = [site.people.counts(each).reshape(strata.size, -1)[self._strata] for each in self._levels]
        return {
            "population": population_sizes(site.policy, [site.people.count(population)]),
            "levels": group_sizes(site.policy, np.hstack(people)),
            "steps": step_sizes(site.policy, np.hstack(steps)),
        }

    @site_step
    def take_steps(self, site: Site, shown: Bools) -> Shares:
        """Any secret weights must then hide the events and the levels of each step."""
        passed = np.zeros((self._cox.strata.size, len(self._times) + 1), np.intp)
        passed[self._strata, 1:] = shown.cumsum(axis=1)
        grid, stop, strata, points = self._follow_up.grid, self._follow_up.stop, self._cox.strata, self._points

        def codes(block: Block) -> Array:
            ends = np.searchsorted(points, grid.positions(stop.values(block)), "right")
            return np.asarray(passed[strata.codes(block), ends])

        step = Split("the step of the curve", stop.variables, tuple(map(str, range(passed.max() + 1))), codes)
        measured = distinct(each for term in self._cox.model.formula.terms for each in term.quantities if each.measured)
        cells = [(*strata.splits, self._follow_up.event), *(each.splits for each in self._levels[1:])]
        self._cox.model.further_cells = [
            Tabulation((step, *splits), () if at else measured) for at, splits in enumerate(cells)
        ]
        return {}

    @site_step
    def weigh_risk_sets(self, site: Site) -> Shares:
        sample, strata, points = self._likelihood.sample, self._cox.strata, self._points
        at, size = sample.at, self._follow_up.grid.size

        def add(piece: CoxPiece, sums: Floats) -> None:
            stays, risks = piece.stays, piece.risks(at)
            cells, last = strata.codes(stays.block.unread()), stays.exits % size
            first = 0 if stays.entries is None else stays.entries % size
            for time, point in enumerate(points):
                own = risks * ((first <= point) & (point <= last))
                sums[..., time] += [cell_sums(cells, each, strata.size) for each in (own, own * own)]

        (sums,) = sample.pieces.add_up(add, (2, strata.size, len(points)))
        totals, squares = sums[:, self._strata]
        return self._concentration.declare(totals, np.inf, lambda: squares, not_one(site.policy))

    # At the parties

    async def choose_times(self, party: Party) -> Bools:
        """For each stratum that is wanted, the times that the rules on groups allow."""
        pooled = await party.sum(self.count)
        (small,) = await screen(party, pooled["population"], ["The model"], pooled["levels"])
        # The model has no small level but an empty one. Within a stratum it may, and then nothing is shown there.
        (some,) = await occupied(party, pooled["levels"][:, small]) if self._cox.strata.splits else [False]
        empty = small & (not some)
        # An empty level would hide every time, so the stratum's events stand in for it.
        kinds = np.arange(1 + 2 * small.shape[1]) * ~np.hstack([empty[:, :1], empty, empty])
        steps = pooled["steps"][:, np.arange(len(kinds))[:, None], kinds]
        candidates = np.tile(~small[:, :1], len(self._times))
        shown = await choose_chains(party, pooled["population"], steps, candidates, allow_empty=self._given)
        party.tell(self.take_steps, shown=shown)
        return shown

    async def release(self, party: Party, shown: Bools, *, with_errors: bool) -> Release:
        """After the fit."""
        party.progress("Predicting survival")
        cox, ranges, fixed = self._cox, self._likelihood.ranges, FixedPoint(party.engine, PRECISION)
        splits = cox.strata.splits
        lines = np.searchsorted(cox.model.present[splits[0]], self._strata) if splits else self._strata

        def by_time(steps: Shared) -> Shared:
            running = steps.reshape(len(steps), *self._likelihood.shape)[:, lines * shown.any(axis=1)].cumsum(2)
            return concatenate([running[..., :1] * 0, running], axis=2)[..., self._points]

        (hazards,), (variances,), drifts = await self._likelihood.with_room(
            party, *map(by_time, self._likelihood.baseline())
        )
        declared = await party.sum(self.weigh_risk_sets)
        shown = shown & ~await self._concentration.find(party, declared, not_one(party.policy), shown)
        while (uneven := await self._rest_on_a_jump(party, fixed, hazards, variances, shown)).any():
            shown = shown & ~uneven

        rows, offsets, seen = self._profiles.rows(cox.model)
        size, basis = len(cox.solution), cox.basis
        z = basis.transform(rows)[:, -size:]
        root = await self._root_of_covariance(party) if with_errors else np.zeros((0, size))
        own = np.column_stack([z @ cox.solution + offsets - basis.means[1], z @ root.T])
        own[~(seen & basis.estimable(rows) & shown[self._line_of].any(axis=1))] = math.nan
        agreed = await party.agree(own, 1e-7 * (1 + np.nan_to_num(abs(own))))

        # More digits would spell out the risk sets behind a sum.
        bits, bound = _SHOWN_BITS + ranges.people + ranges.risk * ranges.wide, ranges.high + ranges.coordinate + 16
        shares = {"hazards": await fixed.finish(hazards * shown, bits, bound)}
        if with_errors:
            turned = (to_fixed(root, PRECISION) @ (drifts * shown).reshape(size, -1)).halved(PRECISION)
            shares["drifts"] = await fixed.finish(turned.reshape(*drifts.shape), bits, bound + ranges.people)
            shares["variances"] = await fixed.finish(variances * shown, 2 * bits - _SHOWN_BITS, 2 * ranges.high)
        known = _Known(shown, agreed[:, 0], agreed[:, 1:], 1 / cox.mean_weight, bits)
        return Release(shares, {"predictions": tuple(known)}, suppressed=not shown[self._line_of].all())

    async def _rest_on_a_jump(
        self, party: Party, fixed: FixedPoint, hazards: Shared, variances: Shared, shown: Bools
    ) -> Bools:
        """A step's square over its variance is its effective number of events. A tiny risk set makes that small."""
        lines, times = np.nonzero(shown)
        found, high, bits = np.zeros_like(shown), self._likelihood.ranges.high, variances.fraction_bits
        if lines.size:
            follows = np.append(False, np.diff(lines) == 0)
            rises, spreads = (
                each[lines, times] - each[lines, np.roll(times, 1)] * follows for each in (hazards, variances)
            )
            squares = await fixed.rescale(rises * rises, bits, 2 * high + 2)
            floor = int(math.ldexp(not_a_few_events(party.policy), _FLOOR_BITS)) - 1
            margins = (squares + (1 << _ROUNDING_BITS)) * (1 << _FLOOR_BITS) - spreads * floor
            below = await is_negative(party.engine, margins, bits + 2 * high + 2 + floor.bit_length())
            found[lines, times] = ~(await party.verdicts("verdict: concentration", below))[0]
        return found

    async def _root_of_covariance(self, party: Party) -> Floats:
        """F with F′F = V, turned so that it tells nothing of the coordinates but the model's own covariance."""
        cox = self._cox
        axes, pairs = np.eye(len(cox.solution)), np.array(np.triu_indices(len(cox.solution), 1))
        errors, correlations = await cox.curvature.errors(axes, cox.middle), axes.copy()
        correlations[tuple(pairs)] = await cox.curvature.correlations(axes, pairs, cox.middle)
        errors *= math.sqrt(cox.inflation.max() / (1 if cox.middle else cox.mean_weight))
        sizes, vectors = np.linalg.eigh(correlations, "U")
        root = (vectors * np.sqrt(np.maximum(sizes, 0))).T * errors
        turn, triangle = np.linalg.qr(root @ cox.to_model.T)
        root = (turn * np.where(np.diag(triangle) < 0, -1, 1)).T @ root
        return await party.agree(root, 1e-6 * errors.max())

    # At the analyst

    def read(self, released: Released, level: float) -> Iterator[PredictedSurvival]:
        known, integers = _Known(*released.public["predictions"]), released.integers

        def floats(name: str, bits: int) -> Floats:
            """The last few bits are the noise of secret rounding, which must not keep zero from being exact."""
            return to_floats(integers[name] * (abs(integers[name]) > 1 << 10), bits)

        hazards, critical = floats("hazards", known.bits), -NormalDist().inv_cdf((1 - level) / 2)
        if with_errors := "variances" in integers:
            drifts, own = floats("drifts", known.bits), floats("variances", 2 * known.bits - _SHOWN_BITS)
            variances = own * known.scale + self._noise_variances(released, hazards, own, known.shown)
        for values, line, eta, scaled in zip(self._values, self._line_of, known.etas, known.scaled, strict=True):
            risk = math.exp(min(eta, 300))
            for at, time in enumerate(self._times.tolist()):
                numbers: dict[str, Any] = {}
                if known.shown[line, at] and not math.isnan(eta):
                    hazard = risk * hazards[line, at]
                    numbers["survival"] = math.exp(-hazard)
                    if with_errors:
                        apart = scaled * hazards[line, at] - drifts[:, line, at]
                        error = risk * math.sqrt(variances[line, at] + apart @ apart)
                        low, high = (math.exp(min(sign * critical * error - hazard, 0)) for sign in (-1, 1))
                        numbers |= {"std_error": math.exp(-hazard) * error, "conf_low": low, "conf_high": high}
                if self._given or known.shown[line, at]:
                    yield PredictedSurvival(values=values, time=time, **numbers)

    def _noise_variances(self, released: Released, hazards: Floats, variances: Floats, shown: Bools) -> Floats:
        """The weights move each step's events in each level as they would a count, and one event adds 1/S0 to Λ."""
        added = np.zeros(shown.shape)
        for line, own in enumerate(shown & released.approximation.estimates):
            rises, spreads = (np.diff(each[line, own], prepend=0) for each in (hazards, variances))
            added[line, own] = np.cumsum((spreads / np.where(rises > 0, rises, np.inf)) ** 2)
        levels = max(each.size for each in self._levels) // self._cox.strata.size
        return added * released.approximation.variance * (1 + levels)
