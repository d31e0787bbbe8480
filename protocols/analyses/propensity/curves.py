"""Each arm's Kaplan-Meier curve under the propensity weights (Xie and Liu, 2005)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from protocols.disclosure.history.claims import Claim
from protocols.formula.factors import Quantity
from protocols.job.analysis import Part, Plan, Release, Released, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Population
from protocols.job.site import Site
from protocols.models.survival import curves
from protocols.models.survival.curve_reports import AtRisk, SurvivalPoint
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.steps import Shown, Steps
from protocols.models.survival.weighted import WeightedCurves


class ArmCurves(Part):
    def __init__(
        self, plan: Plan, formula: str, times: Sequence[float] | None, population: Population, weights: Quantity
    ) -> None:
        super().__init__(plan)
        self._steps = Steps(plan, FollowUp(plan, formula), times, needs=population.needs)
        self._weighted = WeightedCurves(self._steps, weights, robust=True)

    @site_step
    def count(self, site: Site) -> Shares:
        return self._steps.declare(site)

    async def choose(self, party: Party) -> Shown:
        return await self._steps.choose(party, await self._steps.screen(party, await party.sum(self.count)))

    def claims(self, shown: Sequence[Any], name: str) -> Iterator[Claim]:
        """No request can sum these weights, so their sums over the events and over those at risk do not cancel."""
        yield from self._steps.claims(Shown(*shown))
        yield from self._weighted.claims(Shown(*shown), name, ("hazards", "edges"))

    async def release(self, party: Party, shown: Shown) -> Release:
        """Once the sites have their weights."""
        party.progress("Estimating the curves")
        await self._weighted.inspect(party)
        shares, people_bits = await self._steps.counts(party, shown)
        shown = await self._weighted.thin(party, shown)
        fixed, fit, _ = await self._weighted.estimate(party, shown)
        shares["survival"], shares["variance"], bits = await curves.at_times(
            fixed, fit, self._steps.up_to, shown.estimates, people_bits
        )
        return Release(shares, {"shown": tuple(shown), "bits": bits}, suppressed=shown.hides)

    def read(self, released: Released, level: float) -> tuple[list[SurvivalPoint], list[AtRisk]]:
        arms = list(self._steps.survival(released, Shown(*released.public["shown"]), level))
        return [each for _, points in arms for each in points], [each for arm, _ in arms for each in arm.table.values()]
