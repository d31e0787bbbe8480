"""Quantiles of variables by group, of type 7 in Hyndman and Fan (1996), as a section of a survey.

await quantiles.start_beside(party, guards)   # which examine the survey, and record `quantiles.shown_claims(shown)`
found = await quantiles.find(party, shown)    # `shown` is the occupied groups that the survey does not hide
quantiles.read(released)                      # at the analyst

Among n rows, the quantile a/b has the rank h = 1 + (n − 1)a/b. The search leaves the values at ⌊h⌋ and ⌈h⌉ shared, as
their numbers on the scale, and the parties release only the point between them. Floats are evenly spaced only between
two powers of two. Where the two values lie on either side of one, the analyst gets both.

In an approximate answer the sites add noise to each h, its fraction included, since that would tell n. It moves
in steps so fine that it hardly ever stops on a person, whom an analyst who knows the values could name. The parties
keep the moved rank as far from both ends as an exact one must be, and the analyst puts the values in order. Which
quantiles a group is large enough for then follows from its noisy size, with some room to move.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.consortium.codebook import Date, Number
from protocols.consortium.policy import Policy
from protocols.descriptive.guarded_sums import GuardedSums, Screening, SumSet, Verdicts
from protocols.descriptive.noisy_counts import rows_of_a_person
from protocols.descriptive.ranks import rule, spacing
from protocols.descriptive.ranks.scales import scale_of
from protocols.descriptive.ranks.search import PATH, OrderSearch, comparable_counts
from protocols.descriptive.ranks.selection import COUNT_BITS, NUMBER, ROWS, SEGMENT, Ranks
from protocols.descriptive.ranks.sorted_values import RankedVariable
from protocols.descriptive.variables import read_ranked
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.openings import RANKS
from protocols.errors import InvalidRequest, Refused
from protocols.formula.factors import Split
from protocols.formula.syntax import Call, Chain, Name, Node, bare, deparse
from protocols.job.analysis import SMALL_CELLS, Disclosure, Plan, Release, Released, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Partition, person_sums
from protocols.job.report import HIDDEN, show
from protocols.job.site import Site
from protocols.mpc.comparison import is_negative
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.rows import Block
from protocols.sharing.encoding import COUNTS, Contribution, Encoding, to_fixed

MOST_QUANTILES = 3_000
_MOVES = Encoding(COUNTS.integer_bits + 24, spare_bits=COUNTS.spare_bits - 24)  # in the field of the counts
_RANKS_IN_A_DRAW = 3
"""A person who comes or goes moves a rank by a fraction, so this many ranks tell as much as one count."""
_FINE_STEPS = 257  # a prime, so that the gap between two values does not cancel it
_VERDICT = "verdict: ranks"
_Found = TypeVar("_Found")
FEW_AROUND_NOTE = f"{HIDDEN} A quantile is hidden when its group has too few people on one side of it."


class Quantiles(SumSet):
    """Arrays run by variable, group and probability. With `overall`, one more group holds everyone."""

    def __init__(
        self, survey: GuardedSums, names: Sequence[str], probs: Sequence[float], *, overall: bool = False
    ) -> None:
        super().__init__(survey, [], optional=False)
        rule.reject_extremes(probs)
        self._probs, self._overall = probs, overall
        self.shape = (len(names), survey.groups.size + overall, len(probs))
        if math.prod(self.shape) > MOST_QUANTILES:
            raise InvalidRequest(
                f"The request has more than {MOST_QUANTILES:,} quantiles, counting each group's. Ask in several parts."
            )
        self._columns = []
        self._cleared: Integers | None = None
        """The groups' spacings, once all are known to be large enough."""
        for name in names:
            read = self.plan.expressions
            quantity, variable = read_ranked(read, name), read.describe(read.parse(name))
            assert isinstance(variable, Number | Date)
            variable = Number(type="number") if quantity.intricate else variable  # which leaves room for rounding
            groups = Partition(survey.groups.population.needing(quantity), survey.by)
            self._columns.append(RankedVariable(quantity, scale_of(variable), groups))
        self._search = OrderSearch(self.plan, self._columns, self.shape[1], 2 * len(probs))
        self._started: Shared | None = None
        """`_too_few` for every group, if the search has begun."""

    def disclosure(self, result: str, labels: Mapping[str, str]) -> Disclosure:
        """For an analysis that opens these other labels."""
        if not self._search.may_narrow:
            return Disclosure(result, {**labels, **RANKS} if self._columns else labels)
        path = "A range that holds each quantile, and a safe group of people."
        return Disclosure(result, {**labels, **RANKS, PATH: path}, [SMALL_CELLS, path])

    # Another section screens and claims the groups. This one only has its counts ride along with the survey's round.

    def contribute(self, site: Site) -> Shares:
        rows = np.array([site.people.row_counts(each.partition) for each in self._columns], np.int64)
        rows = rows.reshape(self.shape[0], self.shape[1] - self._overall)
        if self._overall:
            rows = np.column_stack([rows, rows.sum(axis=1)])
        return {
            **self.sizes.declare(site, np.zeros((3, 0), np.int64)),
            self.key("rows"): Contribution(COUNTS, rows, comparable_counts(site, rows).representable),
            **self._search.first_counts(site),
        }

    async def judge(self, party: Party, pooled: Pooled, screening: Screening) -> Verdicts:
        return {}

    async def start_beside(self, party: Party, guards: Callable[[Pooled], Awaitable[_Found]]) -> _Found:
        """Gathers the survey's sums for `guards`. Meanwhile it begins in secret, as if the answer will be exact."""
        pooled, steps = await party.sum(self.survey.add_up), []
        self._rows = pooled[self.key("rows")]
        if self._search.starts_early:
            (a, b), rows = self._ratios(moved=False), self._rows[..., None]
            margins = rows - rule.people_needed_for_each(party.policy.min_count, self._probs)
            steps = self._search.first_steps(party, pooled, _neighbours((rows - 1) * a, b), margins)
        results = await party.together(lambda: guards(pooled), *steps)
        if steps and not party.approximation.affected:
            (self._started,) = results[1]
        found: _Found = results[0]
        return found

    def shown_claims(self, shown: Bools) -> Iterator[Claim]:
        forms = tuple(map(rule.form, sorted(self._probs)))
        for at, cell in np.argwhere(shown).tolist():
            column = self._columns[at]
            groups = column.partition
            group = groups.cell([cell]) if groups.splits and cell < groups.size else Group(groups.population)
            for place, form in enumerate(forms):
                draw = f"{form} of {column.quantity.label}" + " overall" * (cell == groups.size)
                form += f" of {column.quantity.label}" * (
                    column.quantity.label.strip("`") not in column.quantity.variables
                )
                yield Claim(group, column.quantity.variables, (form,), partial=place % _RANKS_IN_A_DRAW > 0, draw=draw)

    async def require_all(self, party: Party) -> None:
        """Refuses unless every group is large enough for every quantile. An approximate answer hides those instead."""
        if party.approximation.affected:
            return
        apart = await self._spacings(party, everyone := np.ones(self.shape[:2], np.bool_))
        too_few = await self._too_few(party, everyone, apart)
        if not (await party.engine.are_zero(_VERDICT, too_few.reshape(1, -1).sum(1)))[0].all():
            needed = rule.people_needed(party.policy, self._probs, int(apart.max()))
            many = "more rows" if self.plan.codebook.several_rows else f"at least {needed:,} people"
            raise Refused(
                f"These quantiles need {many}, so that {party.policy.min_count} people lie on each side "
                f"of each one ({rule.RULE}). Ask for fewer quantiles or less extreme ones, or widen `where`.",
                rule=rule.RULE,
            )
        self._cleared = apart

    async def _spacings(self, party: Party, among: Bools) -> Integers:
        """How many ranks apart the quantiles of these groups must stay."""
        if not self.plan.codebook.several_rows:
            return np.full(np.count_nonzero(among), party.policy.min_count)
        return await spacing.find(party, (await party.sum(self.rows_per_person, among=among))["excess"])

    @site_step
    def rows_per_person(self, site: Site, among: Bools) -> Shares:
        excesses: list[Integers] = []
        for column, wanted in zip(self._columns, among, strict=True):
            groups, found = column.partition, []
            for partition in (groups, Partition(groups.population))[: 1 + self._overall]:
                nobody = spacing.excess(site.policy, np.zeros(0, np.intp), np.zeros(0), partition.size)
                blocks = site.rows.map(
                    functools.partial(_excess, site.policy, partition), site.people.mask(groups.population)
                )
                found += list(functools.reduce(np.add, blocks, nobody))
            excesses += itertools.compress(found, wanted)
        return {"excess": spacing.declare(site.policy, excesses)}

    async def find(self, party: Party, shown: Bools) -> Release:
        """Leaves out the quantiles of hidden groups, and those with too few people around them."""
        admitted, spacings, shares = np.zeros(self.shape, np.bool_), np.zeros(shown.shape, np.int64), {}
        if self._cleared is not None:
            admitted[shown], spacings[shown] = True, self._cleared
        elif shown.any():
            spacings[shown] = await self._spacings(party, shown)
            too_few = await self._too_few(party, shown, spacings[shown])
            admitted[shown] = await party.open(_VERDICT, too_few) == 0
        if admitted.any():
            shares["quantiles"] = await self._interpolated(party, admitted, spacings)
        return Release(shares, {"admitted": admitted}, suppressed=not admitted[shown].all())

    async def _too_few(self, party: Party, among: Bools, spacings: Integers) -> Shared:
        """A shared 1 for each quantile that one of these groups is too small for."""
        if self._started is not None:
            return self._started[among]
        needed = functools.cache(lambda apart: rule.people_needed_for_each(apart, self._probs))
        room = 1 + math.sqrt(party.approximation.variance) / party.policy.min_count
        people, bounds = self._rows[among][:, None], np.array([needed(math.ceil(each * room)) for each in spacings])
        if not party.approximation.affected:
            return await is_negative(party.engine, people - bounds, COUNT_BITS)
        # The analyst's probabilities set these bounds, so the true size meets only the one that any quantile needs.
        noisy = stack([self.survey.noisy_tables[Partition(each.partition.population)] for each in self._columns])
        margins = [people - (2 * spacings[:, None] + 1), noisy[:, : self.shape[1]][among][:, None] - bounds]
        short = await is_negative(party.engine, concatenate(margins, axis=1), COUNT_BITS + 2)
        return 1 - await party.engine.multiply(1 - short[:, :1], 1 - short[:, 1:])

    def _ratio(self, at: int, *, moved: bool) -> tuple[int, int]:
        """A probability as a/b."""
        a, b = rule.exact(self._probs[at]).as_integer_ratio()
        return (a * _FINE_STEPS, b * _FINE_STEPS) if moved and b < _FINE_STEPS else (a, b)

    def _ratios(self, *, moved: bool) -> Array:
        """a and b, for every quantile."""
        ratios = np.array([self._ratio(at, moved=moved) for at in range(self.shape[2])], object)
        return np.broadcast_to(ratios.T[:, None, None], (2, *self.shape))

    @site_step
    def rank_noise(self, site: Site, wanted: Integers) -> Shares:
        """In steps of 1/b: how far each rank moves, and by how much more than it must it stays from each end."""
        assert site.noise
        draws = site.noise.reals("ranks", (3, *self.shape))[:, *wanted.T] * rows_of_a_person(site)
        draws[1:] = abs(draws[1:])
        steps = np.array([self._ratio(at, moved=True)[1] for at in wanted[:, 2]], np.float64)
        return {"moves": Contribution(_MOVES, to_fixed(np.rint(draws * steps), 0))}

    async def _moved(self, party: Party, wanted: Integers, ranks: Shared, b: Array, apart: Array) -> Shared:
        """From b(h − 1), the same for an h with noise.

        A rank that stopped at a fixed distance from the end would give an exact order statistic, so it stops at a
        secret margin first. In a small group the two margins can cross, hence the second pass.
        """
        moves = (await party.sum(self.rank_noise, wanted=wanted))["moves"]
        ranks, highest = ranks + moves[0], (self._rows[wanted[:, 0], wanted[:, 1]] - 1 - apart) * b
        for margins in (moves[1:], 0):
            room = stack([ranks - apart * b, highest - ranks]) - margins
            beyond = await is_negative(party.engine, room, COUNT_BITS + 1 + int(b.max()).bit_length(), room.field)
            excess = await party.engine.multiply(beyond, room)
            ranks = ranks - excess[0] + excess[1]
        return ranks

    async def _interpolated(self, party: Party, admitted: Bools, spacings: Integers) -> Shared:
        """b times each quantile's number. Then d, the difference of its two values' segments, and d times each."""
        moved, wanted = bool(party.approximation.affected), np.argwhere(admitted)
        a, every_b = self._ratios(moved=moved)
        beyond_first, b = ((self._rows[..., None] - 1) * a)[admitted], every_b[admitted]
        if moved:
            beyond_first = await self._moved(party, wanted, beyond_first, b, spacings[*wanted.T[:2]].astype(object))
        ranks = _neighbours(beyond_first.spread(self.shape, admitted), every_b)
        found = await self._search.find(
            party, ranks, np.repeat(admitted.ravel(), 2), int(spacings.max()), started=self._started is not None
        )
        low, high = found[:, ::2], found[:, 1::2]
        # If the two values differ, the rows up to the lower one number ⌊h⌋.
        weight, apart = beyond_first - (low[ROWS] - 1) * b, high[SEGMENT] - low[SEGMENT]
        factors = stack([high[NUMBER] - low[NUMBER], low[NUMBER], high[NUMBER]])
        products = await party.engine.multiply(stack([weight, apart, apart]), factors)
        return stack([low[NUMBER] * b + products[0], apart, products[1], products[2]])

    def read(self, released: Released) -> Floats:
        """With NaN for what is left out."""
        values, admitted = np.full(self.shape, np.nan), np.argwhere(released.public["admitted"]).tolist()
        for place, (at, cell, which) in enumerate(admitted):
            scale, (total, apart, *both) = self._columns[at].scale, released.integers["quantiles"][:, place]
            number = Fraction(total, self._ratio(which, moved=bool(released.approximation.affected))[1])
            if apart:
                low, high = (each // apart for each in both)
                weight = float((number - low) / (high - low))
                values[at, cell, which] = scale.value(np.array([low, high])) @ [1 - weight, weight]
            else:
                values[at, cell, which] = scale.between(number)
        if released.approximation.affected:
            order = np.argsort(self._probs)
            for line in values.reshape(-1, len(order)):
                found = order[~np.isnan(line[order])]
                line[found] = np.sort(line[found])
        return values


def _neighbours(beyond_first: Shared, b: Array) -> Ranks:
    """⌊h⌋ and ⌈h⌉ of each quantile in turn, from b(h − 1)."""
    both = beyond_first[..., None] + np.stack([0 * b, b - 1], axis=-1)
    return Ranks(both.reshape(-1), np.repeat(b.ravel(), 2))


def _excess(policy: Policy, partition: Partition, block: Block) -> Integers:
    cells, rows = person_sums(block.persons, partition.codes(block), np.ones(block.size, np.int64))
    return spacing.excess(policy, cells, rows, partition.size)


def show_quantile(value: float | None, absent: str = HIDDEN, digits: int = 6) -> str:
    """With no trailing zeros, since a quantile is a measured value, and with all the digits of a whole number."""
    if value is None:
        return absent
    text = show(value, digits)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def reject_mixing(plan: Plan, name: str, where: str | None, by: str | None, remedy: str) -> None:
    """Rejects a condition or grouping that combines the variable with another one.

    Such a selector can put one chosen person between people with low and high values: `id == 17 | x < 2 | x > 98`.
    """
    read = plan.expressions
    parse, own = read.parse, read.quantity(read.parse(name)).variables
    for selector in [*(_conjuncts(parse(where)) if where and where.strip() else []), *([parse(by)] if by else [])]:
        factor = read.factor(selector)
        threshold = (
            factor.variables <= own and isinstance(factor, Split) and (factor.monotone or factor.operator == "is.na")
        )
        if factor.variables & own and len(factor.variables) > 1 and not threshold:
            raise InvalidRequest(
                f"Cannot use {deparse(selector)[:200]} for quantiles of {name}: combining {name} with another variable "
                f"could single out one person's value. {remedy}."
            )


def _conjuncts(node: Node) -> list[Node]:
    match inner := bare(node):
        case Chain() if inner.operator == "&":
            return [each for operand in inner.operands for each in _conjuncts(operand)]
        case Call("complete.cases", arguments) if all(isinstance(bare(each), Name) for each in arguments):
            return []
    return [node]
