"""Sums of the pooled ranks of some variables, found with no rank, count or value opened.

A row's *centred rank* is the number of rows below it less the number above it. That is twice its midrank less n + 1.
Rank tests and Spearman's correlation need only the sums of these, of their squares and of their products, and the
squares carry the correction for ties.

Where the codebook's grid is small, the sites share a count for every point of it, and a running sum gives the ranks.
Otherwise they share their rows, each padded to the pooled number, and the parties shuffle and sort them in secret.

In an approximate answer every row counts twice over: once as it is, for the guard, and once with a secret weight.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from protocols import limits
from protocols.arrays import Bools, Floats, Integers
from protocols.consortium.codebook import Number
from protocols.descriptive.ranks.scales import AllFloats, ValueScale, scale_of
from protocols.errors import InvalidRequest
from protocols.formula.factors import Quantity
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.noise import Noise
from protocols.job.party import Party
from protocols.job.people import Partition
from protocols.job.site import Site
from protocols.mpc.comparison import is_negative
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Product, Shared, concatenate, flatten, side_by_side, stack, unflatten
from protocols.mpc.shuffle import Shuffle
from protocols.mpc.sorting import SHUFFLED, Sorting
from protocols.rows import Block
from protocols.sharing.encoding import Contribution, Encoding, counts
from protocols.sharing.field import Shape

TIES, ROWS = "verdict: ties", "rows to sort"
_OF_A_SORT = {
    ROWS: "The pooled number of rows, with noise in an approximate answer.",
    SHUFFLED: "The order of the rows after a secret shuffle, which is random.",
}
_SMALL_GRID = 1 << 16
_WEIGHT_BITS = 16
_SUM_BITS = 3 * 40 + 8
_ENTRIES = Encoding(64, spare_bits=140)
_PADDING_SPREADS = 4
_ANY_FLOAT = AllFloats(-math.inf, math.inf)
_Value = TypeVar("_Value")


class RankSums(NamedTuple):
    """Each is over the rows' weights, which are 1 in an exact answer."""

    sizes: Shared
    """By group."""
    sums: Shared
    """By group, of the first variable."""
    products: Shared
    """The upper triangle, with the squares."""


class Ties(NamedTuple):
    """What the guards need of the true rows. `squares` is (n³ − Σt³)/3 for n rows in sets of t equal values."""

    sizes: Shared
    squares: Shared
    """By variable and group, of the ranks within that group."""


def form(variable: Quantity) -> str:
    return f"rank of {variable.label}"


class Midranks(Part):
    def __init__(
        self, plan: Plan, groups: Partition, variables: Sequence[Quantity], scales: Sequence[ValueScale] = ()
    ) -> None:
        """By default, the `scales` are the codebook's."""
        super().__init__(plan)
        if plan.codebook.several_rows:
            raise InvalidRequest("Ranks need one row for a person. Use a data set that has one, or compare means.")
        self._groups, self._variables = groups, variables
        self._scales = scales or [_scale(plan, each) for each in variables]
        self._grid = tuple(high - low + 1 for low, high in (each.ends for each in self._scales))
        self.on_grid = len(variables) <= 2 and groups.size * math.prod(self._grid) <= _SMALL_GRID
        self.openings = {TIES: "Whether nearly everyone has the same value."} | ({} if self.on_grid else _OF_A_SORT)

    # At a site

    def _map(self, site: Site, function: Callable[..., _Value], *arguments: Any) -> Iterator[_Value]:
        """`function` takes the arguments, a block, and its rows' groups and numbers on the scales."""
        reading = functools.partial(_numbered, self._groups, self._variables, self._scales, function, arguments)
        return site.rows.map(reading, site.people.mask(self._groups.population))

    @site_step
    def count_on_grid(self, site: Site) -> Shares:
        shape, lows = (self._groups.size, *self._grid), [each.ends[0] for each in self._scales]
        tables = [sum(self._map(site, _tally, shape, lows, None), np.zeros(shape, np.int64))]
        if site.noise:
            points, portions = np.array(np.nonzero(tables[0])), np.zeros(shape)
            portions[*points] = _portions(points[0], points[1:], tables[0][*points])
            weigh = functools.partial(_weights, site.noise, f"ranks {self.address}", portions.ravel())
            tables.append(sum(self._map(site, _tally, shape, lows, weigh), np.zeros(shape, np.int64)))
        return {"counts": Contribution(_ENTRIES, np.array(tables))}

    def _read(self, site: Site) -> tuple[Integers, Integers, Integers]:
        """Each row's group and its numbers on the scales, and a row of weights for each way of counting.

        Only as many rows as a secret sort takes are ever read whole.
        """
        table = np.hstack([np.zeros((1 + len(self._variables), 0), np.int64), *self._map(site, _stacked)])
        weights = [np.ones(table.shape[1])]
        if site.noise:
            variances = site.noise.variance * _portions(table[0], table[1:], np.ones(table.shape[1], np.int64))
            weights.append(_whole(site.noise.factors(f"ranks {self.address}", variances)))
        return table[0], table[1:], np.array(weights, np.int64)

    def _rows_to_sort(self, site: Site) -> int:
        """In an approximate answer some rows of no weight join them, so that their number has noise too."""
        extra = abs(site.noise.counts(f"rows {self.address}", (1,), _PADDING_SPREADS)[0]) if site.noise else 0
        return site.people.count(self._groups.population) + int(extra)

    @site_step
    def count_rows(self, site: Site) -> Shares:
        return {"rows": counts(self._rows_to_sort(site))}

    @site_step
    def list_rows(self, site: Site, size: int) -> Shares:
        groups, numbers, weights = self._read(site)
        by_group = weights[:, None] * (groups == np.arange(self._groups.size)[:, None])
        rows = np.vstack([numbers, by_group.reshape(len(weights) * self._groups.size, -1)])
        table = np.vstack([np.arange(size) < self._rows_to_sort(site), np.pad(rows, ((0, 0), (0, size - len(groups))))])
        return {"rows": Contribution(_ENTRIES, table.astype(object))}

    # At the parties

    async def find(self, party: Party) -> tuple[RankSums, Ties]:
        """Once the history has recorded the job. The caller must judge the ties before it releases the sums."""
        gathered = await self.gather(party)
        await party.require_guards()
        return await self.add_up(party.engine, gathered)

    async def gather(self, party: Party) -> Shared:
        """The part of `find` that asks the sites: their pooled counts on the grid, or each one's padded rows."""
        if self.on_grid:
            return (await party.sum(self.count_on_grid))["counts"]
        (size,) = (await party.open(ROWS, (await party.sum(self.count_rows))["rows"])).tolist()
        columns = 1 + len(self._variables) + 2 * self._groups.size
        if size > limits.SORTED_ROWS or size * columns * party.sites > limits.SORTED_ENTRIES:
            raise InvalidRequest(
                f"There are too many rows to rank {' and '.join(each.label for each in self._variables)} by a secret "
                "sort. Rank variables with fewer possible values: declare min, max and decimals in the codebook."
            )
        return (await party.sum(self.list_rows, size=size)).each("rows")

    async def add_up(self, engine: Engine, gathered: Shared) -> tuple[RankSums, Ties]:
        """The rest of `find`, which can run beside other work."""
        if self.on_grid:
            weights = [gathered.sum(3), gathered.sum(2)] if self._variables[1:] else [gathered]
            ranks = [2 * each.cumsum(2) - each - each.sum(2)[..., None] for each in weights]
        else:
            keys, shared = await self._pooled_rows(engine, gathered)
            weights = [shared] * len(keys)
            ranks = [await _sorted_ranks(engine, keys[at], shared, _bits(each)) for at, each in enumerate(self._scales)]
        pooled, within = [each[-1].sum(0) for each in ranks], [each[0] for each in ranks]
        pairs = list(itertools.combinations_with_replacement(range(len(ranks)), 2))
        # Each sum of products of ranks is a sum of a rank times one of these.
        lefts = [own[-1].sum(0) * each for own, each in zip(weights, pooled, strict=True)]
        if crossed := self.on_grid and len(ranks) > 1:
            lefts.append(pooled[0] @ gathered[-1].sum(0))
        first = await _reduced(engine, *lefts, *(each * own[0] for own, each in zip(weights, within, strict=True)))
        products = [(first[2 if crossed and x != y else x] * pooled[y])[None].sum(1) for x, y in pairs]
        squares = [(each * own).sum(1) for own, each in zip(first[len(lefts) :], within, strict=True)]
        sums, *second = await _reduced(engine, weights[0][-1] @ pooled[0], concatenate(products), stack(squares))
        sizes = weights[0].sum(2)
        return RankSums(sizes[-1], sums, second[0]), Ties(sizes[0], second[1])

    async def _pooled_rows(self, engine: Engine, lists: Shared) -> tuple[Shared, Shared]:
        """The numbers by variable, and the weights by way of counting and group. No party knows a row's site."""
        size = lists.shape[-1]
        mixed = await Shuffle[Shared](engine, size * len(lists)).apply(side_by_side(lists))
        rows = mixed[1:, np.flatnonzero(await engine.reveal(SHUFFLED, mixed[0]))]
        return rows[: len(self._variables)], rows[len(self._variables) :].reshape(-1, self._groups.size, size)


def _scale(plan: Plan, variable: Quantity) -> ValueScale:
    declared = plan.codebook.variables.get(variable.label.strip("`"))
    return scale_of(declared) if isinstance(declared, Number) else _ANY_FLOAT


def _bits(scale: ValueScale) -> int:
    return max(map(abs, scale.ends)).bit_length()


def _numbered(
    groups: Partition,
    variables: Sequence[Quantity],
    scales: Sequence[ValueScale],
    function: Callable[..., _Value],
    arguments: Sequence[Any],
    block: Block,
) -> _Value:
    numbers = [scale.numbers(each.values(block)) for each, scale in zip(variables, scales, strict=True)]
    return function(*arguments, block, groups.codes(block), numbers)


def _stacked(block: Block, groups: Integers, numbers: Sequence[Integers]) -> Integers:
    return np.vstack([groups, *numbers])


def _tally(
    shape: Shape,
    lows: Sequence[int],
    weigh: Callable[[Block, Integers], Floats] | None,
    block: Block,
    cells: Integers,
    numbers: Sequence[Integers],
) -> Integers:
    for size, low, own in zip(shape[1:], lows, numbers, strict=True):
        cells = cells * size + (own - low)
    return np.bincount(cells, weigh and weigh(block, cells), math.prod(shape)).astype(np.int64).reshape(shape)


def _weights(noise: Noise, label: str, portions: Floats, block: Block, cells: Integers) -> Floats:
    return _whole(noise.weights(label, block, portions[cells]))


def _whole(weights: Floats) -> Floats:
    return np.asarray(np.rint(np.ldexp(weights, _WEIGHT_BITS)))


def _portions(groups: Integers, numbers: Integers, rows: Integers) -> Floats:
    """A row's largest part in its group's size, or in the squares of its ranks or of their products.

    Each entry stands for so many `rows` that are alike.
    """
    portions = np.zeros(len(groups))
    for chosen in (np.flatnonzero(groups == each) for each in np.unique(groups)):
        ranks, many = [np.ones(len(chosen))], rows[chosen]
        for own in numbers[:, chosen]:
            which = np.unique(own, return_inverse=True)[1]
            tied = np.bincount(which, many)
            ranks.append((2 * tied.cumsum() - tied - many.sum())[which])
        for one, other in itertools.combinations_with_replacement(range(len(ranks)), 2):
            if one != other or not one:
                squares = (ranks[one] * ranks[other]) ** 2
                portions[chosen] = np.maximum(portions[chosen], squares / (squares @ many or 1))
    return portions


async def _reduced(engine: Engine, *products: Product) -> list[Shared]:
    return unflatten(await engine.reduce(flatten(products)), products)


async def _sorted_ranks(engine: Engine, keys: Shared, weights: Shared, bits: int) -> Shared:
    """The centred rank of each row, by each set of weights."""
    sorting, keys, ordered = await Sorting.of(engine, keys, bits, weights.reshape(-1, keys.size))
    equal = await is_negative(engine, keys[1:] - keys[:-1] - 1, bits + 2, keys.field)
    # Going up the order gives the weight below each row, and going down the weight above.
    both, equal = stack([ordered, ordered[:, ::-1]]), stack([equal, equal[::-1]])[:, None]
    beyond = both.cumsum(2) - await _sums_within_runs(engine, both, equal)
    return (await sorting.undo(beyond[0] - beyond[1, :, ::-1])).reshape(*weights.shape)


async def _sums_within_runs(engine: Engine, values: Shared, joined: Shared) -> Shared:
    """Running sums that start again wherever a place is not `joined` to the last (Hillis and Steele, 1986)."""
    step = 1
    while step < values.shape[2]:
        carried = await engine.multiply(joined, values[..., :-step])
        values = concatenate([values[..., :step], values[..., step:] + carried], 2)
        joined, step = await engine.multiply(joined[..., step:], joined[..., :-step]), 2 * step
    return values


async def one_person_apart(party: Party, ties: Ties, groups: Bools) -> bool:
    """Whether in one of these groups all but one person are tied in a variable. A sum would give that one's rank."""
    # The squares are then n(n − 1), and with any other ties they are zero or larger.
    sizes, engine = ties.sizes[groups], party.engine
    gaps = ties.squares[:, groups] - await engine.multiply(sizes, sizes - 1)
    (found,) = await engine.are_zero(TIES, *await engine.products(gaps.reshape(gaps.size, 1)))
    return bool(found.any())


async def two_mostly_tied(party: Party, ties: Ties) -> bool:
    """Whether two variables are as tied as with one value for nine people in ten. The rest may overlap in a few."""
    size, engine = ties.sizes[None].sum(1), party.engine
    cube = await engine.multiply(await engine.multiply(size, size), size)
    tied = await is_negative(engine, 3000 * ties.squares.sum(1) - 271 * cube, _SUM_BITS + 12)
    number = tied[None].sum(1)
    (few,) = await engine.are_zero(TIES, await engine.multiply(number, number - 1))
    return not few.all()
