"""The groups that a curve or a log-rank test compares."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.disclosure.groups import group_sizes, occupied, population_sizes, screen, too_few_people
from protocols.formula.factors import Factor, Quantity, Split
from protocols.job.analysis import Plan, Shares
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Partition, person_sums
from protocols.job.site import Site
from protocols.models.design import Members
from protocols.models.noise import NoiseWeights, Tabulation
from protocols.models.survival.follow_up import FollowUp, crossed
from protocols.models.survival.risk_sets import Copies, RiskSets
from protocols.models.survival.spells import Spells
from protocols.rows import Block

COPY_BITS = 8
"""In an approximate answer, a weight of one is 2**COPY_BITS copies of a row, so that all sums are still counts."""


class Groups:
    """Each stratum has a line of risk sets for each group."""

    def __init__(
        self,
        plan: Plan,
        follow_up: FollowUp,
        by: Sequence[Split],
        strata: Sequence[Split] = (),
        needs: Sequence[Factor] = (),
    ) -> None:
        self._follow_up, self._by, self._everyone = follow_up, tuple(by), plan.everyone
        self.population = plan.everyone.needing(
            *follow_up.times, follow_up.event, *follow_up.formula.factors, *by, *strata, *needs
        )
        self.with_event = follow_up.with_event(self.population)
        self.names, self.label = crossed(by).levels, crossed(by).label
        self.compared = Partition(self.population, self._by)
        self.cells = Partition(self.population, (*strata, *by))
        self.shape = (self.cells.size // len(self.names), len(self.names))
        follow_up.check_slots(self.cells.size, "groups in strata" if strata else "groups")
        plan.partition(Partition(self.population, (*self.cells.splits, follow_up.event)))
        self._spells = Spells(plan, follow_up, self.population)

    def group(self, at: int) -> Group:
        return self.compared.cell(np.unravel_index(at, self.compared.shape))

    def cell(self, at: int) -> Group:
        return self.cells.cell(np.unravel_index(at, self.cells.shape))

    def risk_sets(self, site: Site) -> RiskSets:
        return RiskSets.of(self._follow_up, site, self.cells)

    def copies(self, site: Site, *steps: Split, weights: Quantity | None = None) -> Copies | None:
        """Each row's secret weight, if the estimates are to be approximate. `steps` divide the groups further."""
        if not (site.noise and site.noise.approximation.estimates):
            return None
        members = Members(site.rows, site.people.mask(self.population))
        cells = Tabulation((*self._by, *steps, self._follow_up.event), (weights,) if weights else ())
        # A weighted curve can share its job with a model, whose draws it must not repeat.
        seed = hashlib.sha256(b"curve" + site.noise.seed).digest() if weights else site.noise.seed
        weigh = NoiseWeights(dataclasses.replace(site.noise, seed=seed), members, [cells])
        return functools.partial(_whole_copies, weigh)

    def people(self, site: Site) -> Integers:
        """By stratum and group."""
        return site.people.counts(self.cells).reshape(self.shape)

    def sizes(self, site: Site) -> Integers:
        """The people in each group."""
        return site.people.counts(self.compared).reshape(-1)

    def rows(self, site: Site) -> Integers:
        """The same as `sizes`, unless people have several rows."""
        return site.people.row_counts(self.compared).reshape(-1)

    def classes(self, site: Site) -> Integers:
        """The people in each group with a row that is censored, and then with the event."""
        return site.people.counts(Partition(self.population, (self._follow_up.event, *self._by))).reshape(2, -1)

    def declare(self, site: Site) -> Shares:
        sizes = [self.sizes(site)]
        if site.people.several_rows:
            # A curve implies its number of people, so the number of rows tells how many more some of them have.
            repeaters = site.rows.map(functools.partial(_repeaters, self.compared), site.people.mask(self.population))
            sizes.append(sum(repeaters, np.zeros_like(sizes[0])))
        population = population_sizes(site.policy, [*map(site.people.count, (self._everyone, self.population))])
        return {"population": population, "groups": group_sizes(site.policy, np.array(sizes))}

    async def check(self, party: Party, declared: Pooled) -> Bools:
        """Which groups have people. An unsafe group refuses the request."""
        sizes = declared["groups"]
        (small,) = await screen(party, declared["population"], ["The analysis"], sizes)
        few = await occupied(party, *(sizes[:, kind, own] for kind, own in enumerate(small)))
        if any(few):
            what = "people" if few[0] else "people with more than one row"
            raise too_few_people(party.policy, f"Some level of {self.label}", "Merge levels, or change `where`.", what)
        await self._spells.require(party)
        return np.asarray(~small[0])


def _whole_copies(weigh: NoiseWeights, block: Block) -> Floats:
    copies = np.ldexp(weigh(block), COPY_BITS)
    # A draw's last digits round it at random, so that the least noise is not lost.
    return np.asarray(np.maximum(np.floor(copies + np.ldexp(copies, 24) % 1), 1))


def _repeaters(partition: Partition, block: Block) -> Integers:
    cells, rows = person_sums(block.persons, partition.codes(block), np.ones(block.size))
    return np.bincount(cells[rows > 1], minlength=partition.size)
