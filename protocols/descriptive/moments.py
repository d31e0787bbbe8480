"""The count, mean and spread of variables by group, with unsafe groups and their covers hidden."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Integers
from protocols.consortium.policy import Policy
from protocols.descriptive.guarded_sums import Findings, GuardedSums, Screening, SumSet, Verdicts, count_variance
from protocols.descriptive.noisy_counts import CountTable, NoisyTally, states_of
from protocols.descriptive.power_sums import MISSING, ONES, PRESENT, ZEROS, PowerSums
from protocols.descriptive.significance import Sample
from protocols.descriptive.spread import SiteSpread, held_by_one, tieable
from protocols.descriptive.weighted_moments import design_effect, read_moments, weighted_moments
from protocols.disclosure.concentration import Concentration, not_one
from protocols.disclosure.groups import capped, too_few_people, too_few_values
from protocols.disclosure.history.claims import Claim, can_be_aimed, mean_and_spread
from protocols.disclosure.sizes import mostly_one_person
from protocols.disclosure.suppression import Pattern, hide_in_line, one_way_claims
from protocols.errors import Refused
from protocols.formula.factors import Quantity, Split
from protocols.job.analysis import Release, Released, Shares, site_step
from protocols.job.noise import Noise
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Partition
from protocols.job.site import Site
from protocols.mpc.shared import Shared, concatenate
from protocols.sharing import exact, moments
from protocols.sharing.encoding import Contribution, counts


class Described(NamedTuple):
    """One variable in one group. What is hidden is None."""

    sample: Sample | None
    missing: int | None


class Moments(SumSet):
    _sums: PowerSums

    def __init__(
        self,
        survey: GuardedSums,
        variables: Sequence[Quantity],
        *,
        total_of: Moments | None = None,
        total_known: bool = False,
        optional: bool = False,
        complete: bool = False,
        whole: bool = False,
        lenient: bool = False,
    ) -> None:
        """Each variable drops its own missing values, or if `complete`, those of all. One section takes many variables.

        A variable that too few people have is hidden if the section is `optional`. A `lenient` one never refuses.
        A test needs the section `whole`: it then refuses where it would hide a group, and counts no missing values.
        For an overall column, add a second section as the `total_of` the first, and set `total_known` on that.
        """
        plan, everyone = survey.plan, survey.groups.population
        self.variables, self._total_known = variables, total_known
        self._whole, self._lenient = whole, lenient
        self._total_of, self._groups = total_of, Partition(everyone) if total_of else survey.groups
        self._by = self._groups.splits
        if not self._by:
            plan.partition(self._groups)  # it is behind the counts of missing values
        self._candidates = everyone.needing(*variables) if complete else everyone
        populations = [self._candidates.needing(each) for each in variables]
        self._measured = [plan.partition(Partition(each, self._by)) for each in populations]
        self._is_number = np.array([[variable.measured] for variable in variables])
        self._concentration = Concentration(plan)
        self._tieable = tieable(variables, Partition(self._candidates, self._by))
        names = [f"The {'test' if whole else 'summary'} of {each.label}" for each in variables]
        super().__init__(survey, list(zip(names, populations, strict=True)), optional or lenient)

    def contribute(self, site: Site) -> Shares:
        people, floors = site.people, not_one(site.policy) * self._is_number
        by_group = self._total_of._sums if self._total_of else None
        sums = self._sums = PowerSums(site.rows, people.mask(self._candidates), self.variables, self._groups, by_group)
        everyone = people.row_counts(self._groups).reshape(-1)
        headcounts = sums.headcounts(everyone)
        if people.several_rows:
            doubts = self._concentration.declare_each(
                sums.by_person[:, 0], np.inf, lambda: sums.by_person[:, 1], floors
            )
        else:
            # Whoever does not dominate the squares with one row cannot dominate the magnitudes either.
            doubts = self._concentration.declare_each(
                sums.squares[None], sums.largest**2, lambda: sums.by_person[1:, 1], floors
            )
        if watched := list(itertools.compress(self.variables, self._tieable)):
            self._spread = SiteSpread(site.rows, people.mask(self._candidates), watched, self._groups)
            doubts[self.key("uneven")] = capped(self._spread.doubtful(site.policy), 1)
        return {
            **self.sizes.declare(site, headcounts),
            **doubts,
            self.key("missing"): counts(everyone - sums.n),
            self.key("moments"): exact.contribution(sums.moments, sums.largest),
        }

    def small_cells(self, small: Bools) -> Bools:
        cells = small.copy()
        cells[:, MISSING] = False
        # Without groups, a variable with too few people is hidden whole, and gives no cause to hide anything else.
        return cells & ~small[:, :1] if self.optional and not self._by else cells

    def _watched(self, small: Bools) -> Bools:
        """The sums that would be shown unless one person dominates them."""
        shown = ~small[:, :MISSING].any(axis=1) & self._is_number
        return np.stack([shown] * (1 + self.plan.codebook.several_rows))

    def suspects(self, pooled: Pooled, small: Bools) -> list[Shared]:
        missing, watched = self.sizes.of(pooled)[:, :, MISSING], self._watched(small)
        doubts = self._concentration.doubts(pooled, watched)
        if self._tieable.any():
            doubts = concatenate([doubts, pooled[self.key("uneven")][watched[0, self._tieable]][None]], axis=1)
        return [
            doubts,
            *(missing[:, at][:, each] for at, each in enumerate(small[:, MISSING])),
        ]

    @site_step
    def spreads(self, site: Site, among: Bools) -> Shares:
        return self._spread.share(among[self._tieable])

    async def judge(self, party: Party, pooled: Pooled, screening: Screening) -> Verdicts:
        small, too_few, (doubted, *any_missing) = screening.small, screening.too_few[:, None], screening.occupied
        watched = self._watched(small) & ~too_few & doubted
        dominated = np.asarray((await self._concentration.compare(party, not_one(party.policy), watched)).any(axis=0))
        if party.policy.max_dominance < 1 and (among := watched[0] & self._tieable[:, None]).any():
            dominated[among] |= await held_by_one(party, await party.sum(self.spreads, among=among))
        suspect = small[:, :MISSING].any(axis=1)
        doubtful = suspect & ~screening.empty_groups if self._by else suspect
        hiding = screening.hiding or (self._lenient and not self._by)
        unsafe = too_few | dominated | (suspect & np.any(dominated | (doubtful & hiding), axis=1, keepdims=True))
        if too_few.all() and not self._lenient:
            raise too_few_values("Each of the variables has values for too few people, or nearly only at one site")
        if not self._by and not self._lenient and (unsafe & ~too_few).any():
            if (crowded := small[:, PRESENT] & ~too_few).any():
                raise mostly_one_person(party.policy, self.populations[int(crowded.argmax())][0])
            raise _refusal(party.policy, list(itertools.compress(self.variables, (unsafe & ~too_few)[:, 0])))
        if self._whole and (unsafe.any() or screening.groups_hidden):
            raise _group_refusal(party.policy, self.variables[int(unsafe.any(axis=1).argmax())], self._by[0])
        few_missing = small[:, MISSING] & np.array(any_missing)[:, None]
        return {"empty": small[:, PRESENT], "unsafe": unsafe, "few missing": few_missing, "small": small}

    def occupied_groups(self, findings: Findings) -> int:
        """At the parties: how many groups have a value of the first variable, in a section that is `whole`."""
        return int((~findings.sections[self.position]["empty"][0]).sum())

    def _patterns(self, verdicts: Verdicts, groups: Pattern) -> list[Pattern]:
        return [hide_in_line(each, groups.hidden if self._by else None) for each in verdicts["unsafe"]]

    def claims(self, verdicts: Verdicts, groups: Pattern) -> Iterator[Claim]:
        patterns = self._patterns(verdicts, groups)
        for at, (variable, pattern) in enumerate(zip(self.variables, patterns, strict=True)):
            group, forms = Group(self._measured[at].population), mean_and_spread(variable)
            whole = Claim(group, variable.variables, forms, draw=variable.label, aimed=can_be_aimed(variable))
            if self._by:
                empty, total_known = verdicts["empty"][at], self._total_known and not pattern.hidden.all()
                yield from one_way_claims(whole, self._by[0], empty, pattern, total_known=total_known)
            elif not pattern.hidden.any():
                yield whole

    def _hidden(self, verdicts: Verdicts, groups: Pattern) -> tuple[Bools, Bools]:
        """By variable and group: the sums, and the counts of missing values."""
        hidden = np.array([pattern.hidden for pattern in self._patterns(verdicts, groups)])
        return hidden, hidden | verdicts["few missing"] | self._whole

    def hidden(self, findings: Findings) -> Bools:
        """At the parties: by variable and group."""
        return self._hidden(findings.sections[self.position], findings.groups)[0]

    def shown(self, findings: Findings) -> Bools:
        """Likewise, the groups that have people and are not hidden."""
        return np.asarray(~self.hidden(findings) & ~findings.sections[self.position]["empty"])

    def release(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> Release:
        hidden, withheld = self._hidden(verdicts, groups)
        sums, missing = self.key("moments"), self.key("missing")
        return Release(
            {sums: pooled[sums] * ~hidden[..., None], missing: pooled[missing] * ~withheld},
            {self.key("hidden"): hidden, self.key("withheld"): withheld, "decimals": exact.DECIMALS},
            suppressed=bool(withheld.any()) and not self._whole,
        )

    def _placed(self, states: Integers) -> Integers:
        return self.survey.by_group(states) if self._by else self.survey.in_total(states[..., 0])

    def tallies(self, verdicts: Verdicts, groups: Pattern) -> list[CountTable]:
        """A flag's mean follows from its counts of zeros and ones."""
        (hidden, withheld), tallies = self._hidden(verdicts, groups), []
        for at, (variable, small) in enumerate(zip(self.variables, verdicts["small"], strict=True)):
            cells = Partition(self._measured[at].population, () if variable.measured else variable.splits)
            states = states_of(hidden[at], small[PRESENT] if variable.measured else small[[ZEROS, ONES, PRESENT]])
            # A test counts no missing values, but where there are none, its counts are the groups' sizes.
            none = small[MISSING] & ~verdicts["few missing"][at] & ~hidden[at]
            tallies.append(CountTable(cells, self._placed(states), self._placed(states_of(withheld[at] & ~none, none))))
        return tallies

    def contribute_noisy(self, site: Site, noise: Noise, verdicts: Verdicts, groups: Pattern) -> Shares:
        shares = {}
        for at, variable in enumerate(self.variables):
            if variable.measured:
                # An overall column has the weights of its groups.
                cells = Partition(self._measured[at].population, self.survey.by)
                sums = weighted_moments(site, noise, f"weights {variable.label}", cells, [variable])
                integers = sums.integers if self._by else sums.integers.sum(axis=0, keepdims=True)
                shares[self.key(f"weighted {at}")] = Contribution(sums.encoding, integers, sums.representable)
        return shares

    def release_noisy(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> dict[str, Shared]:
        hidden = self._hidden(verdicts, groups)[0]
        names = {at: self.key(f"weighted {at}") for at, variable in enumerate(self.variables) if variable.measured}
        return {name: pooled[name] * ~hidden[at, :, None] for at, name in names.items()}

    def _read_noisy(self, released: Released, at: int, tally: NoisyTally) -> Iterator[Described]:
        own, (table, rest) = slice(-1) if self._by else slice(-1, None), tally
        counted, missing = table.values[..., own], rest.values[own].tolist()
        variance = count_variance(released)
        if not self._by:
            variance *= int(table.live.reshape(-1, table.live.shape[-1]).any(axis=0).sum())
        if self.variables[at].measured:
            samples = _number_samples(counted, released.integers[self.key(f"weighted {at}")], variance)
        else:
            samples = [_flag_sample(ones, n, variance) for _, ones, n in counted.T.tolist()]
        hidden, withheld = (released.public[self.key(name)][at] for name in ("hidden", "withheld"))
        for group, sample in enumerate(samples):
            yield Described(None if hidden[group] else sample, None if withheld[group] else missing[group])

    def read(self, released: Released) -> list[list[Described]]:
        """By variable, then by group."""
        if released.approximation.affected:
            return [list(self._read_noisy(released, *each)) for each in enumerate(self.survey.noisy(released, self))]
        pooled, missing = (released.integers[self.key(name)] for name in ("moments", "missing"))
        hidden, withheld = (released.public[self.key(name)] for name in ("hidden", "withheld"))
        one = exact.unit(released.public.get("decimals", 0)) ** 2
        n, means, remainders, squares = (
            each.reshape(hidden.shape) for each in moments.centred(moments.symmetric(pooled), one)
        )

        def described(*at: int) -> Described:
            mean = float(means[at]) if n[at] else math.nan
            sample = Sample(n[at], mean, max(float(squares[at]), 0), float(remainders[at]))
            return Described(None if hidden[at] else sample, None if withheld[at] else missing[at])

        return [[described(row, group) for group in range(self._groups.size)] for row in range(len(self.variables))]


def _number_samples(sizes: Integers, weighted: Array, variance: float) -> list[Sample]:
    means, remainders, spreads = (each.ravel().tolist() for each in read_moments(weighted))
    return [
        Sample(n, mean if n else math.nan, n * spread, remainder, design_effect(n, variance))
        for n, mean, spread, remainder in zip(sizes.tolist(), means, spreads, remainders, strict=True)
    ]


def _flag_sample(ones: int, n: int, variance: float) -> Sample:
    if not 0 < ones < n:
        return Sample(n, ones / n if n else math.nan, 0.0)
    mean = ones / n
    squares = ones * (1 - mean)
    return Sample(n, mean, squares, 0.0, design_effect(n, variance, (mean**2 + (1 - mean) ** 2) * n / squares))


def _refusal(policy: Policy, variables: Sequence[Quantity]) -> Refused:
    """Flags are named together: which of them has a few people and which has none is not known."""
    if name := next((each.label for each in variables if each.measured), None):
        return Refused(
            f"One person holds over {policy.max_dominance:.0%} of the sum of {name}, its squares or its spread "
            "(max_dominance). Exclude extreme values with `where`, or count bands with `table`.",
            rule="max_dominance",
        )
    cases = " or with ".join(f"{each.label} = {value}" for each in variables for value in (0, 1))
    return too_few_people(policy, f"The group with {cases}", "Widen `where`.")


def _group_refusal(policy: Policy, variable: Quantity, by: Split) -> Refused:
    """One message for every cause, since a summary would not tell them apart either."""
    name = variable.label
    other = f"one person with most of the sum of {name} (max_dominance)"
    other = other if variable.measured else f"too few with one value of {name}"
    remedy = f"Or it has {other}. Merge levels, or leave the level out with `where`."
    return too_few_people(policy, f"Some level of {by.label}", remedy)
