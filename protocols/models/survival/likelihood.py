"""Cox's partial likelihood as an `Objective`, where no risk set reaches beyond one site.

It is then a plain sum over sites. `pooled` extends it to risk sets that span sites. In both, a round is opened only if
neither the working weights nor a coordinate's information rest on a few people.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.consortium.policy import Policy
from protocols.disclosure.concentration import Concentration, not_a_few, not_one
from protocols.errors import Refused
from protocols.job.analysis import Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.people import Partition
from protocols.job.site import Site
from protocols.models.elimination import combine, dot
from protocols.models.model import Model
from protocols.models.noise import count_noise
from protocols.models.objective import DominanceSums, Objective, Point, Step, Tally
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.risk_sets import Copies, RiskSets, Timeline, encoding_in, not_a_few_events
from protocols.models.survival.sample import Coordinates, CoxSample
from protocols.mpc.fixed import MASK_ROOM, FixedPoint
from protocols.mpc.shared import Shared, concatenate
from protocols.sharing import moments
from protocols.sharing.encoding import REALS, Contribution, exact_reals, reals
from protocols.sharing.field import Field, field_with

PRECISION = 48
LARGEST_LOG_RISK = 60.0
SCALE_BITS = 56
COORDINATE_BITS = 30
_VALUES_AT_ONCE = 1 << 17


def in_fixed_point(values: Floats, field_bits: int, integer_bits: int, fraction_bits: int) -> Contribution:
    """For values that only enter a secret computation, so that their last digits need no disguise."""
    return exact_reals(values[None], encoding_in(field_bits, integer_bits, fraction_bits))


def batches(count: int, values_in_each: int) -> Iterator[Integers]:
    """Positions up to `count`, few enough at a time to keep messages and memory small."""
    step = max(_VALUES_AT_ONCE // values_in_each, 1)
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


class PartialLikelihood(Objective):
    label = "score, information, log likelihood"
    tolerance, longest_movement = 1e-7, 3.0

    sample: CoxSample
    """At a site."""
    _true: CoxSample
    """The same without any secret weights, for the guards."""

    def __init__(self, model: Model, follow_up: FollowUp, strata: Partition, *, efron: bool) -> None:
        super().__init__(model.plan)
        self._model, self._follow_up, self._strata, self._efron = model, follow_up, strata, efron
        self._sums_in_slot = 1 + efron
        """Of each moment, where risk sets span sites."""
        self._residual_concentration = Concentration(model.plan)
        self._uneven = model.weights is not None or bool(model.formula.offsets)
        # Only weights and offsets let an analyst aim the working weights at someone in a reference level.
        self._levels = model.levels if self._uneven else []

    def _lines(self) -> Integers:
        """The strata that have people."""
        strata = self._strata.splits
        return np.array(self._model.present[strata[0]] if strata else [0])

    def _set_up(self, coordinates: Coordinates, people: int) -> None:
        self.people_bits, self._present = people.bit_length(), self._lines()
        self.size, self.shape = len(coordinates.whitening), (len(self._present), self._follow_up.grid.size)
        self.slots = math.prod(self.shape)

    def floors(self, policy: Policy, point: Point) -> Floats:
        """For the working weights; their sums in each coordinate and level; at first, the others of `_guarded`."""
        first = not point.at.any()
        one, cells = not_one(policy), sum(partition.size for partition in self._levels)
        chosen = [not_a_few(policy)] * 2 * (first and self._uneven) + [not_a_few_events(policy)] * self.size * first
        return np.array([not_a_few_events(policy), *[one] * (self.size + cells), *chosen])

    # At a site

    @site_step
    def prepare(self, site: Site, coordinates: Sequence[Any], people: int, secret: bool) -> Shares:
        self._set_up(Coordinates(*coordinates), people)
        self.secret = secret
        members = site.people.mask(self._model.population)
        sets = self._risk_sets(site, members)

        def sample(copies: Copies | None) -> CoxSample:
            given = self._model, site.rows, members, sets, Coordinates(*coordinates)
            return CoxSample(*given, efron=self._efron, copies=copies, levels=() if copies else self._levels)

        self.sample = self._true = sample(None)
        if noise := self._model.noise:
            self.sample = sample(noise)
        if site.noise:
            # Each event adds the logarithm of a number at risk, so the log likelihood would count them.
            events = count_noise(site, "log likelihood", self._follow_up.with_event(self._model.population))[0]
            rounding = site.noise.reals("log likelihood, rest", ())
            self.sample.shift_log_likelihood(float(events * math.log(people) + rounding))
        return {}

    def _risk_sets(self, site: Site, members: Bools) -> RiskSets:
        line_of, stratum_of = np.searchsorted(self._present, np.arange(self._strata.size)), self._strata.codes
        timeline = Timeline.of(self._follow_up, lambda block: line_of.take(stratum_of(block)), self.shape[0])
        return RiskSets(timeline, site, members)

    def _move(self, coefficients: Floats) -> float:
        """The largest size of log r, or infinity if the sums would be out of range."""
        spread = max(each.move_to(coefficients, LARGEST_LOG_RISK) for each in {self.sample, self._true})
        return spread if self.sample.extents.max() < 2.0**COORDINATE_BITS else math.inf

    def tally(self, points: Sequence[Point]) -> list[Tally]:
        (point,) = points
        spread, sums = self._move(point.at), self.sample.evaluate()
        return [Tally(*sums, self._guarded(point), math.isinf(spread))]

    def _guarded(self, point: Point) -> DominanceSums:
        sample, first = self._true, not point.at.any()
        working = sample.working_weights()
        further = [working.levels]
        if first:
            further += [*([sample.weights_and_risks()] if self._uneven else []), sample.information_by_event()]
        totals, others = np.hstack(further)
        peaks = np.append(working.peak * np.append(1, sample.extents**2), others / totals)

        def squares() -> Floats:
            own = sample.squared_working_weights()
            own[1:] /= 1 if first else self._model.leeway
            return np.append(own, others)

        return DominanceSums(np.concatenate([[working.total], working.columns, totals]), peaks, squares)

    @site_step
    def square_residuals(self, site: Site) -> Shares:
        """Within this site's own risk sets. Where those are not the model's, they only serve the guard."""
        products, fourths = self._true.residual_squares()
        declared = self._residual_concentration.declare(
            np.diag(products), np.inf, lambda: fourths, not_one(site.policy)
        )
        if self.sample is not self._true:
            products, _ = self.sample.residual_squares()
        return declared | ({"products": reals(moments.upper(products))} if self._follow_up.by_site else {})

    def _by_time(self, values: Floats) -> Shares:
        by_time = values.reshape(len(values), *self.shape).sum(axis=1)
        return {"sums": in_fixed_point(by_time, self.field.bits, self.total_bits, PRECISION)}

    @site_step
    def scores(self, site: Site) -> Shares:
        return self._by_time(self.sample.score_by_slot())

    @site_step
    def informations(self, site: Site, pairs: Integers) -> Shares:
        rows, columns = np.triu_indices(self.size)
        return self._by_time(self.sample.information_by_slot(rows[pairs], columns[pairs]))

    # At the parties

    async def start(self, party: Party, coordinates: Coordinates, people: int, *, robust: bool, secret: bool) -> None:
        self._set_up(coordinates, people)
        self.secret = secret and self.size > 1
        indicators = [not self._model.columns[at].term.measured for at in coordinates.kept[-self.size :]]
        self._to_indicators = coordinates.whitening[:, -self.size :][:, indicators]
        party.tell(self.prepare, coordinates=tuple(coordinates), people=people, secret=self.secret)

    def movement(self, step: Step) -> float:
        """The standard deviation of the change in η, or the change for those in a rare level if that is more."""
        # In secret the coordinates are correlated, so the information is the better measure.
        variance = step.fall / step.diagonal[0] if self.secret else dot(step.change, step.change)
        return max(math.sqrt(variance), float(abs(combine(step.change, self._to_indicators)).max(initial=0)))

    def levels_off(self, step: Step, first: Step) -> bool:
        """Far along a ray on which the likelihood has no maximum, steps stay long and gain nothing."""
        long = max(self.movement(step), math.sqrt(dot(step.change, step.change))) > 0.3
        return long and step.fall < 1e-3 * min(1, dot(step.change**2, first.diagonal))

    async def residual_products(self, party: Party) -> Shared:
        """After a round with the information: the upper triangle of the middle of the sandwich variance."""
        declared, floors = await party.sum(self.square_residuals), np.full(self.size, not_one(party.policy))
        if await self._residual_concentration.find_in(party, declared, floors):
            raise Refused(
                "The robust errors would rest on one person's residual (max_dominance). "
                "Tame extreme weights or covariates, or set robust to false.",
                rule="max_dominance",
            )
        return await self._residual_products(party, declared)

    async def _residual_products(self, party: Party, declared: Pooled) -> Shared:
        return declared["products"]

    async def _fetch(self, party: Party, step: Callable[..., Shares], **arguments: Any) -> Shared:
        """Large sums. Settling their flags at once lets the party drop the sites' answers."""
        pooled = await party.sum(step, **arguments)
        await party.settle_flags()
        return pooled["sums"]

    # For the test of proportional hazards, after a round with the information. Results have `PRECISION` fraction bits.

    @property
    def field(self) -> Field:
        if self.secret:
            return REALS.field  # that of the information
        return field_with(PRECISION + SCALE_BITS + self.total_bits + MASK_ROOM)

    @property
    def total_bits(self) -> int:
        """A sum over slots of the score or the information lies between ±2**total_bits."""
        return self.people_bits + 2 * COORDINATE_BITS + 2

    async def score_by_time(self, party: Party, fixed: FixedPoint) -> Shared:
        """The sums of Schoenfeld's residuals, by coordinate and point of the grid."""
        return await self._fetch(party, self.scores)

    async def scaled_information(self, party: Party, fixed: FixedPoint, scales: Shared) -> Shared:
        """The information's upper triangle with each time's part scaled, for each row of `scales`.

        These lie between 0 and 1, and have `SCALE_BITS` fraction bits.
        """
        parts = []
        for pairs in batches(self.size * (self.size + 1) // 2, self.slots):
            parts.append(
                await party.engine.reduce(scales @ (await self._fetch(party, self.informations, pairs=pairs)).T)
            )
        return await fixed.rescale(concatenate(parts, axis=1), PRECISION, self.total_bits)
