"""Several guarded sets of sums, gathered in one site round and screened together.

survey = GuardedSums(plan, by)
means = Moments(survey, variables, optional=True)
stages = CellCounts(survey, [stage, *survey.by], optional=True)
history = History(plan, survey.claims, adds_noise=True)

findings = await survey.examine(party)            # at the parties
await history.record(party, findings=findings)
return await survey.release(party, findings)

means.read(released), stages.read(released)       # at the analyst

Where the history finds that the answer must be approximate, the first round's sums are dropped, and the sites are asked
once more, with noise. What the guards hid stays hidden. A section's counts then come from its `tallies`, and any other
sums from `contribute_noisy`.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Bools, Integers
from protocols.descriptive import noisy_counts
from protocols.descriptive.ingredients import Ingredients
from protocols.descriptive.noisy_counts import HIDDEN, SHOWN, CountTable, NoisyTable, NoisyTally
from protocols.disclosure.groups import below, capped, fewest_people, group_sizes, occupied, population_sizes, screen
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.sizes import Sizes
from protocols.disclosure.suppression import Pattern, hide_in_line, one_way_claims
from protocols.formula.factors import Split
from protocols.job.analysis import Part, Plan, Release, Released, Shares, site_step
from protocols.job.noise import Noise
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Partition, Population
from protocols.job.site import Site
from protocols.mpc.shared import Shared, concatenate
from protocols.sharing.encoding import REALS, counts, reals, to_floats

_UNIT_SPREAD = 0.25

Verdicts = Mapping[str, Any]
"""What the parties found out about one section. It is public, and the same at every party."""


class Findings(NamedTuple):
    """The argument of `GuardedSums.claims`. It reaches the sites as a plain sequence."""

    small_groups: Bools
    any_group: bool
    """Whether anybody is in a small group of `by`."""
    sections: Sequence[Verdicts]

    @property
    def groups(self) -> Pattern:
        """The groups that every section hides, so that none gives away a group's size."""
        return hide_in_line(self.small_groups & self.any_group)


class Screening(NamedTuple):
    """The survey's answers to one section's questions."""

    too_few: Bools
    """Which of `populations` fail a rule on counting people. Unless the section is optional, none does."""
    small: Bools
    """Which of the groups in `sizes` are empty or unsafe."""
    occupied: list[bool]
    """For each of `suspects`, whether anybody is in any of its groups."""
    groups_hidden: bool
    """Whether some group of the survey's `by` is unsafe."""
    empty_groups: Bools
    """The groups of `by` that are known to be empty."""
    hiding: bool
    """Whether anybody is in the `small_cells` of any section."""


class SumSet(Part, ABC):
    """One set of sums in a survey. The methods are listed in the order in which they run."""

    def __init__(self, survey: GuardedSums, populations: Sequence[tuple[str, Population]], optional: bool) -> None:
        """Each population has a name for refusals. An `optional` section hides what would otherwise be refused."""
        super().__init__(survey.plan)
        self.survey, self.populations, self.optional = survey, populations, optional
        self.sizes = Sizes(survey.plan)
        self.position = len(survey.sections)
        survey.sections.append(self)

    def key(self, name: str) -> str:
        """A name for shares or released values that no other section uses.

        Stored receipts hold these names, and so the numbers stay those of format 1, which had no `Ingredients`.
        """
        return f"{name} {self.address - self.survey.unnumbered}"

    @abstractmethod
    def contribute(self, site: Site) -> Shares:
        """The sums, and what `sizes` declares."""

    def small_cells(self, small: Bools) -> Bools:
        """The small groups that may be shown only if they are all empty, along with those of every other section.

        That is one verdict for a request. One for each variable would tell many facts about a person at once.
        """
        return np.zeros_like(small)

    def suspects(self, pooled: Pooled, small: Bools) -> list[Shared]:
        """Other sets of small groups, of each of which the parties may learn whether it is wholly empty."""
        return []

    @abstractmethod
    async def judge(self, party: Party, pooled: Pooled, screening: Screening) -> Verdicts:
        """Applies the section's other guards. May raise `Refused`."""

    def claims(self, verdicts: Verdicts, groups: Pattern) -> Iterable[Claim]:
        return []

    def release(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> Release:
        """The exact sums. An approximate answer takes only what is public of this."""
        return Release()

    def tallies(self, verdicts: Verdicts, groups: Pattern) -> list[CountTable]:
        """The counts that the section releases. At the analyst, `survey.noisy` has them in the same order."""
        return []

    def contribute_noisy(self, site: Site, noise: Noise, verdicts: Verdicts, groups: Pattern) -> Shares:
        """The section's other sums, for an approximate answer."""
        return {}

    def release_noisy(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> dict[str, Shared]:
        return {}


class GuardedSums(Part):
    def __init__(self, plan: Plan, by: Split | None = None) -> None:
        super().__init__(plan)
        self.by = () if by is None else (by,)
        self.groups = Partition(plan.everyone.needing(*self.by), self.by)
        if by is not None:
            plan.partition(self.groups)
        self.sections: list[SumSet] = []
        self._sizes, self._ingredients = Sizes(plan), Ingredients(plan)
        self.unnumbered = len(plan.parts) - self._ingredients.address
        self._read: tuple[Released, list[NoisyTally]] | None = None

    def in_total(self, states: Integers) -> Integers:
        """The states of a tally's counts, from those of its totals over the groups."""
        own = np.full((*np.shape(states), self.groups.size), HIDDEN) if self.by else np.asarray(states)[..., None]
        return np.concatenate([own, np.asarray(states)[..., None]], axis=-1)

    def by_group(self, states: Integers) -> Integers:
        """The same, from those of each group."""
        return np.concatenate([states, np.full_like(states[..., :1], HIDDEN) if self.by else states], axis=-1)

    def _populations(self, *, optional: bool) -> list[tuple[str, Population]]:
        listed = [each for section in self.sections if section.optional == optional for each in section.populations]
        if optional:
            return listed
        grouped = [(f"The grouping by {by.label}", self.groups.population) for by in self.by]
        return [("The request", self.plan.everyone), *grouped, *listed]

    @site_step
    def add_up(self, site: Site) -> Shares:
        required, optional = (
            np.array([site.people.count(each) for _, each in self._populations(optional=kind)], np.int64)
            for kind in (False, True)
        )
        shares = {
            "populations": population_sizes(site.policy, required),
            "optional populations": group_sizes(site.policy, optional),
            "optional sites": capped(optional > 0, 1),
            **self._sizes.declare(site, site.people.headcounts(self.groups).reshape(3, -1)),
        }
        for section in self.sections:
            shares |= section.contribute(site)
        return shares

    async def examine(self, party: Party, gathered: Pooled | None = None) -> Findings:
        """Applies every guard but the history's to what `add_up` gives, or has given. Opens verdicts only."""
        self._pooled = pooled = gathered or await party.sum(self.add_up)
        names, sections = [name for name, _ in self._populations(optional=False)], self.sections
        parts = [self._sizes, *(section.sizes for section in sections)]
        sizes, sites = [each.of(pooled) for each in parts], below(pooled["optional sites"], party.policy.min_sites)
        too_few, *screened, too_few_sites = await screen(
            party, pooled["populations"], names, pooled["optional populations"], *sizes, also=[sites]
        )
        small_groups, *small = [
            await part.with_dominated(party, pooled, each) for part, each in zip(parts, screened, strict=True)
        ]
        own = list(zip(sections, small, strict=True))
        cells = concatenate([section.sizes.of(pooled)[:, section.small_cells(each)] for section, each in own], axis=1)
        suspects = [section.suspects(pooled, each) for section, each in own]
        any_group, hiding, *found = await occupied(party, sizes[0][:, small_groups], cells, *itertools.chain(*suspects))
        failures, answers, verdicts = iter(too_few | too_few_sites), iter(found), []
        for (section, each), asked in zip(own, suspects, strict=True):
            failed = np.array([section.optional and next(failures) for _ in section.populations], np.bool_)
            screening = Screening(
                failed, each, [next(answers) for _ in asked], any_group, small_groups & (not any_group), hiding
            )
            verdicts.append(await section.judge(party, pooled, screening))
        await self._ingredients.check(party)
        return Findings(small_groups, any_group, verdicts)

    async def run(self, party: Party, history: History) -> Release:
        """The parties' whole work, for an analysis that has nothing to add. `history` takes `claims`."""
        findings = await self.examine(party)
        await history.record(party, findings=findings)
        return await self.release(party, findings)

    def claims(self, findings: Sequence[Any]) -> Iterator[Claim]:
        found = Findings(*findings)
        groups, whole = found.groups, Claim(Group(self.groups.population))
        unknown = ~self._sizes_released(found)
        if not unknown[-1]:
            yield whole
        for by in self.by:
            shown = one_way_claims(whole, by, found.small_groups | unknown[:-1], groups, total_known=True)
            yield from (claim for claim in shown if claim != whole)
        for section, verdicts in zip(self.sections, found.sections, strict=True):
            yield from section.claims(verdicts, groups)

    def _sizes_released(self, findings: Findings) -> Bools:
        """The groups, and their total, whose rows are all counted. A test, for one, counts only those with a value."""
        tallies = self._tallies(findings)[0]
        known = np.full(self.groups.size + 1, not tallies)
        for _, states, rest_states, whole in tallies:
            known |= (states[(-1,) * (states.ndim - 1)] != HIDDEN) & (rest_states != HIDDEN) & (whole is None)
        known[-1] |= known[:-1].all()
        return known

    def _tallies(self, findings: Findings) -> tuple[list[CountTable], list[list[int]]]:
        """Each once, and the places of each section's among them."""
        groups = findings.groups
        own = [each.tallies(verdicts, groups) for each, verdicts in zip(self.sections, findings.sections, strict=True)]
        tallies = noisy_counts.merged(itertools.chain(*own))
        places = {tally.cells: at for at, tally in enumerate(tallies)}
        return tallies, [[places[tally.cells] for tally in each] for each in own]

    @site_step
    def add_up_noisy(self, site: Site, findings: Sequence[Any]) -> Shares:
        found, noise, unit = Findings(*findings), site.noise, noisy_counts.rows_of_a_person(site)
        assert noise
        empty, shares = found.small_groups & (not found.any_group), Shares()
        tables = noisy_counts.add_noise(site, noise, self._tallies(found)[0], self.groups, empty, unit)
        for at, (table, rest) in enumerate(tables):
            shares |= {f"tally {at}": counts(table), f"rest {at}": counts(rest)}
        if site.people.several_rows:
            # Intervals need the size of the noise, but only roughly.
            shares["variance"] = reals(noise.variance * unit**2 * noise.factors("unit", np.array([_UNIT_SPREAD])))
        for section, verdicts in zip(self.sections, found.sections, strict=True):
            shares |= section.contribute_noisy(site, noise, verdicts, found.groups)
        return shares

    async def release(self, party: Party, findings: Findings) -> Release:
        """Once the history has recorded the job."""
        await party.require_guards()
        own, groups = list(zip(self.sections, findings.sections, strict=True)), findings.groups
        exact = joined(*(section.release(self._pooled, verdicts, groups) for section, verdicts in own))
        if not party.approximation.affected:
            return exact
        pooled, (tallies, places) = await party.sum(self.add_up_noisy, findings=findings), self._tallies(findings)
        await party.settle_flags()
        shares = {"variance": pooled["variance"]} if self.plan.codebook.several_rows else {}
        for at, tally in enumerate(tallies):
            for name, states in ((f"tally {at}", tally.states), (f"rest {at}", tally.rest_states)):
                shares[name] = pooled[name] * (states == SHOWN)
        for section, verdicts in own:
            shares |= section.release_noisy(pooled, verdicts, groups)
        self.noisy_tables = {tally.cells: pooled[f"tally {at}"] for at, tally in enumerate(tallies)}
        """At the parties, for a section that goes on with the noisy counts."""
        patterns = [(tally.states, tally.rest_states) for tally in tallies]
        public = {"states": patterns, "tallies": places, "fewest": fewest_people(party.policy)}
        return Release(shares, {**exact.public, **public}, exact.suppressed)

    # At the analyst

    def noisy(self, released: Released, section: SumSet) -> list[NoisyTally]:
        """A section's counts in an approximate answer."""
        if self._read is None or self._read[0] is not released:
            integers, fewest = released.integers, released.public["fewest"]
            tallies = [
                NoisyTally(
                    NoisyTable(integers[f"tally {at}"], states, fewest),
                    NoisyTable(integers[f"rest {at}"], rest, fewest),
                )
                for at, (states, rest) in enumerate(released.public["states"])
            ]
            noisy_counts.reconcile(tallies)
            self._read = released, tallies
        return [self._read[1][at] for at in released.public["tallies"][section.position]]


def count_variance(released: Released) -> float:
    """Of the noise in a count of rows. It is zero in an exact answer."""
    if "variance" in released.integers:
        return float(to_floats(released.integers["variance"], REALS.fraction_bits)[0])
    return released.approximation.variance


def joined(*releases: Release) -> Release:
    return Release(
        {name: shared for each in releases for name, shared in each.shares.items()},
        {name: value for each in releases for name, value in each.public.items()},
        suppressed=any(each.suppressed for each in releases),
    )
