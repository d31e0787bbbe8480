"""Sums of products of variables. They determine every regression among them, so they obey the rules for a model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.analyses.correlation.pair_sums import PairSums
from protocols.arrays import Array, Bools, Floats
from protocols.descriptive.guarded_sums import GuardedSums, Screening, SumSet, Verdicts, count_variance
from protocols.descriptive.noisy_counts import HIDDEN, SHOWN, CountTable
from protocols.descriptive.weighted_moments import design_effect, read_moments, weighted_moments
from protocols.disclosure.concentration import Concentration, not_one
from protocols.disclosure.groups import check_parameter_ratio, model_size, too_few_people
from protocols.disclosure.history.claims import Claim, can_be_aimed, mean_and_spread
from protocols.disclosure.leverage import Leverage
from protocols.disclosure.suppression import Pattern
from protocols.errors import Refused
from protocols.formula.factors import Quantity
from protocols.job.analysis import Release, Released, Shares
from protocols.job.noise import Noise
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Partition, variables_of
from protocols.job.site import Site
from protocols.mpc.shared import Shared, concatenate
from protocols.sharing import exact, moments
from protocols.sharing.encoding import REALS, Contribution

PAIRWISE_REMEDY = 'A variable that only a few people lack has this effect: try use = "complete.obs".'
_WORTH = 7.0
"""The mean of x²y² (x² + y²), which scales the noise in a correlation. It is 6 for normal values."""


class Pair(NamedTuple):
    """Two variables, by position, over the people who have both. A variable is paired with itself too."""

    x: int
    y: int
    n: int
    mean: float
    """Of x."""
    xx: float
    """This and the next two are sums of products about the means."""
    xy: float
    yy: float
    design_effect: float = 1.0
    """How many times the noise of an approximate answer raises the variance of the correlation."""


class CrossProducts(SumSet):
    def __init__(self, survey: GuardedSums, variables: Sequence[Quantity], *, pairwise: bool) -> None:
        plan, everyone = survey.plan, survey.groups.population
        self._variables, self._pairwise = variables, pairwise
        self._population = everyone if pairwise else everyone.needing(*variables)
        self._x, self._y = np.triu_indices(len(variables))
        self._pairs = list(zip(self._x.tolist(), self._y.tolist(), strict=True))
        self._drawn = [(x, y) for x, y in self._pairs if pairwise or x != y]
        """In an approximate answer, each of these has its own weights. With one set for all, enough variables would
        give as many sums as there are weights, and somebody who knew the other people could solve for them."""
        members = [(variables[x], variables[y]) for x, y in self._pairs]
        self._crossings = [
            Partition(self._population.needing(x, y), tuple(dict.fromkeys((*x.splits, *y.splits)))) for x, y in members
        ]
        for crossing in dict.fromkeys(self._crossings):
            plan.partition(crossing)
        self._concentration, self._leverage = Concentration(plan), Leverage(plan)
        # Two variables may agree but for one person only among the people who have both, which the joint check misses.
        self._pair_leverages = {at: Leverage(plan) for at, (x, y) in enumerate(members) if pairwise and x != y}
        populations = [("The correlation", self._population)]
        if pairwise:
            populations += [
                (x.label if x == y else f"The correlation of {x.label} and {y.label}", crossing.population)
                for (x, y), crossing in zip(members, self._crossings, strict=True)
            ]
        super().__init__(survey, populations, optional=False)

        # The classes of `PairSums` that make up each crossing's cells.
        flags = [at for at, variable in enumerate(variables) if not variable.measured]
        classes = {at: [at] for at in range(len(variables))}
        classes |= {at: [len(variables) + rank, len(variables) + len(flags) + rank] for rank, at in enumerate(flags)}
        self._cells = [
            [(each, each) for each in classes[x]] if x == y else list(itertools.product(classes[x], classes[y]))
            for x, y in self._pairs
        ]
        measured = np.array([variable.measured for variable in variables])
        self._watched = np.hstack(
            [np.triu(np.outer(measured, measured), 1), measured[:, None].repeat(len(variables) + 2 * len(flags), 1)]
        )
        if plan.codebook.several_rows:
            self._watched = np.hstack([self._watched, self._watched[:, len(variables) :]])
        self._columns = 1 + len(variables) * (2 if pairwise else 1)

    def contribute(self, site: Site) -> Shares:
        policy, everyone, size = site.policy, site.people.mask(self._population), len(self._variables)
        sums = PairSums(site.rows, everyone, self._variables)
        joint = moments.upper(sums.joint_moments()[: self._columns, : self._columns])
        centre = np.concatenate([[0], sums.centre, np.zeros(size)])[: self._columns]
        lacking = np.diag(sums.counts)[:size] < sums.n
        reach = np.maximum(sums.reach, abs(sums.centre) * lacking)
        peaks = np.concatenate([[1], reach**2, lacking], dtype=np.float64)[: self._columns]
        scan = functools.partial(sums.scan, everyone, range(size), self._columns)
        if site.people.several_rows:
            cells = np.hstack([site.people.headcounts(each).reshape(3, -1) for each in self._crossings])
        else:
            cells = np.stack([sums.counts[tuple(np.concatenate(self._cells).T)].astype(np.int64)] * 3)
        shares = {
            **self.sizes.declare(site, cells),
            self.key("moments"): exact.contribution(
                sums.pair_moments(self._x, self._y) if self._pairwise else joint, sums.largest
            ),
            **self._leverage.screen(policy, _about(joint, centre, peaks), centre, sums.per_person(peaks), scan),
            **self._concentration.declare(*sums.terms(), not_one(policy) * self._watched),
        }
        for at, (_, population) in enumerate(self.populations):
            shares[self.key(f"people {at}")] = model_size(policy, site.people.count(population), size)
        return shares | (self._screen_pairs(site, sums) if self._pairwise else {})

    def _screen_pairs(self, site: Site, sums: PairSums) -> Shares:
        centres = np.stack([np.zeros(len(self._x)), sums.centre[self._x], sums.centre[self._y]], axis=-1)
        triangles, shares = sums.pair_moments(self._x, self._y), Shares()
        for at, leverage in self._pair_leverages.items():
            pair, members = self._pairs[at], site.people.mask(self._crossings[at].population)
            peaks: Floats = np.append(1, sums.reach[list(pair)] ** 2)
            scan = functools.partial(sums.scan, members, pair, 3)
            matrix = _about(triangles[at], centres[at], peaks)
            shares |= leverage.screen(site.policy, matrix, centres[at], sums.per_person(peaks), scan)
        return shares

    def suspects(self, pooled: Pooled, small: Bools) -> list[Shared]:
        return [self.sizes.of(pooled)[:, small]]

    async def judge(self, party: Party, pooled: Pooled, screening: Screening) -> Verdicts:
        if screening.occupied[0]:
            group = "Some value of a flag, or of two flags together,"
            raise too_few_people(party.policy, group, "Drop the flag, or widen `where`.")
        people = concatenate([pooled[self.key(f"people {at}")] for at in range(len(self.populations))])
        await check_parameter_ratio(party, people, len(self._variables))
        dominated = await self._concentration.find(party, pooled, not_one(party.policy), self._watched)
        if dominated.any():
            raise Refused(
                f"One person holds most of a sum of squares or products of "
                f"{self._variables[int(dominated.any(axis=1).argmax())].label} (max_dominance). "
                "Take its log, or exclude extreme values with `where`.",
                rule="max_dominance",
            )
        await self._check_leverage(party, pooled)
        return {"empty": screening.small}

    async def _check_leverage(self, party: Party, pooled: Pooled) -> None:
        try:
            await self._leverage.check(party, pooled, self._columns)
            for leverage in self._pair_leverages.values():
                await leverage.check(party, pooled, 3)
        except Refused as refusal:
            if refusal.rule != "max_leverage":
                raise
            raise Refused(
                "One person stands so far from the others, in a variable or a combination of them, that the result "
                "would reveal their values (max_leverage). Drop variables that nearly coincide, take logs, or exclude "
                f"extreme values with `where`. {PAIRWISE_REMEDY * self._pairwise}".rstrip(),
                rule="max_leverage",
            ) from None

    def claims(self, verdicts: Verdicts, groups: Pattern) -> Iterator[Claim]:
        empty, numbers = iter(verdicts["empty"]), [each for each in self._variables if each.measured]
        for (x, y), crossing in zip(self._pairs, self._crossings, strict=True):
            pair = [self._variables[x], self._variables[y]]
            whole, draw = Group(crossing.population), str(self._source(x, y))
            for own, other in (pair, pair[::-1]):
                product = [f"{own.label} × {other.label}"] * (other.measured and x != y)
                yield Claim(whole, own.variables, (*mean_and_spread(own), *product), draw=draw, aimed=can_be_aimed(own))
            summed = [each for each in pair if each.measured] if self._pairwise else numbers * (x == y)
            for cell in np.ndindex(crossing.shape):
                if not next(empty) and cell and (self._pairwise or x == y or len(cell) == 2):
                    yield Claim(crossing.cell(cell), variables_of(summed), draw=draw)

    def release(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> Release:
        return Release({self.key("moments"): pooled[self.key("moments")]}, {"decimals": exact.DECIMALS})

    def _source(self, x: int, y: int) -> tuple[int, int]:
        """The pair whose weighted sums give this one's."""
        return (x, y) if self._pairwise or x != y else (0, max(x, 1))

    def tallies(self, verdicts: Verdicts, groups: Pattern) -> list[CountTable]:
        return [
            CountTable(Partition(each.population), np.full(2, SHOWN), np.full(2, HIDDEN)) for each in self._crossings
        ]

    def contribute_noisy(self, site: Site, noise: Noise, verdicts: Verdicts, groups: Pattern) -> Shares:
        sums = []
        for x, y in self._drawn:
            pair = [self._variables[x], self._variables[y]]
            sums.append(
                weighted_moments(site, noise, f"pair {x} {y}", Partition(self._population.needing(*pair)), pair)
            )
        integers, representable = np.vstack([each.integers for each in sums]), all(each.representable for each in sums)
        return {self.key("weighted"): Contribution(REALS, integers, representable)}

    def release_noisy(self, pooled: Pooled, verdicts: Verdicts, groups: Pattern) -> dict[str, Shared]:
        return {self.key("weighted"): pooled[self.key("weighted")]}

    def _read_noisy(self, released: Released) -> Iterator[Pair]:
        means, _, spreads = read_moments(released.integers[self.key("weighted")])
        tallies, places = self.survey.noisy(released, self), {pair: at for at, pair in enumerate(self._drawn)}
        sizes = {pair: int(tally.table.values[-1]) for pair, tally in zip(self._pairs, tallies, strict=True)}
        for x, y in self._pairs:
            source, n = self._source(x, y), min(sizes[x, y], sizes[x, x], sizes[y, y])
            at, sides = places[source], [source.index(x), source.index(y)]
            xx, xy, yy = moments.upper(n * spreads[at][np.ix_(sides, sides)]).tolist()
            yield Pair(
                x, y, n, float(means[at, sides[0]]), xx, xy, yy, design_effect(n, count_variance(released), _WORTH)
            )

    def read(self, released: Released) -> list[Pair]:
        if released.approximation.affected:
            return list(self._read_noisy(released))
        pooled = released.integers[self.key("moments")]
        if not self._pairwise:
            chosen = np.stack([np.zeros_like(self._x), self._x + 1, self._y + 1], axis=-1)
            pooled = moments.upper(moments.symmetric(pooled)[chosen[:, :, None], chosen[:, None, :]])
        one = exact.unit(released.public.get("decimals", 0)) ** 2
        n, means, _, centred = moments.centred(moments.symmetric(pooled), one)
        centred[:, [0, 1], [0, 1]] = centred[:, [0, 1], [0, 1]].clip(0)
        return [
            Pair(x, y, n[at], float(means[at, 0]), *moments.upper(centred[at]).tolist())
            for at, (x, y) in enumerate(self._pairs)
        ]


def _about(triangle: Array, centre: Floats, peaks: Floats) -> Floats:
    """Exact moments as floats, for the guard on leverage. A constant, whose peak is zero, lies just at its centre."""
    return np.asarray(moments.moments_about(triangle, centre, exact.UNIT**2) * np.outer(peaks > 0, peaks > 0))
