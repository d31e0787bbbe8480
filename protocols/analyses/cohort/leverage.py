"""The history's rule for linked people: bounds everyone's leverage among the sets of all exact cohorts, in secret.

The sets are the columns of a matrix with a row for each person. As in `history.pooled_test`, the parties invert the
products G of the columns under a small ridge, and compare each row's a'(G + λ)⁻¹a with its limit. They do the same for
what is left when a site subtracts the sets that its own records give, and confirm that no combination holds only people
whom one site has to itself.

No site can pick out the rows that matter, so all are tested. To make that cheap, the inverse goes to the narrow field,
where a leverage fits though the steps towards it wrap round. And with many rows, the leverages of a few are added and
compared at once. They add up to the rank in all, so this raises a bound by little.

An earlier set may no longer be found as it was released, since people have left, or are spelled or linked otherwise.
What is missing from each count makes up one more row, which must keep the same limits.

The parties open one verdict. If it passes, they confirm that the ridge has hidden nobody in any view: as many
combinations must hold nobody there as seem to.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.analyses.cohort.linking import Linked
from protocols.analyses.cohort.overlaps import VIEWS, Cells, Counting
from protocols.arrays import Floats
from protocols.disclosure.history import standard
from protocols.disclosure.history.claims import MatrixKey
from protocols.disclosure.history.pooled_test import ADDED
from protocols.job.party import Party
from protocols.mpc.boolean import bits
from protocols.mpc.bordering import RIDGE_BITS
from protocols.mpc.comparison import Signs, is_negative
from protocols.mpc.conversion import to_wide
from protocols.mpc.dependencies import have_nullities
from protocols.mpc.engine import Engine
from protocols.mpc.fixed import MASK_ROOM, FixedPoint, room_to_invert
from protocols.mpc.membership import Test
from protocols.mpc.shared import Shared, concatenate, flatten, stack, unflatten
from protocols.sharing.encoding import to_fixed
from protocols.sharing.field import NARROW, field_with

LABEL = "verdict: history"
SETS = 128
PRODUCTS, ENTRIES = 1 << 18, 1 << 28
"""The most of sets² × sites, and of sets × padded rows × sites."""
_AS_COUNTS = MatrixKey("", "sums")
_FRACTION_BITS, _LONGEST_BLOCK = 23, 64
"""The leverages of a block add up to no more than its length, and must fit the narrow field."""
_FEWEST_BLOCKS, _BLOCKS_FOR_A_SET = 512, 32
_MARGIN_BITS = 2 * NARROW.bits + RIDGE_BITS + SETS.bit_length()
_ACCURACY_BITS = 16
_AT_ONCE = 1 << 20


class LinkedMatrix(NamedTuple):
    sets: Cells
    released: Shared
    """The count of each."""
    unchecked: int
    """How many of the first did not pass this test. The rest are judged by what they add to these."""


def is_affordable(sets: int, linked: Linked) -> bool:
    sites = len(linked.sites)
    return sets <= SETS and sets * sets * sites <= PRODUCTS and sets * linked.rows * sites <= ENTRIES


async def count_within(engine: Engine, test: Test) -> Shared:
    """Shares of the number of runs that hold. Nothing is opened."""
    ends = [stack([values - among.stop, values - among.start]) for values, among in test if among]
    below = await Signs(engine).secretly_negative(stack(ends))
    return (below[:, 0] - below[:, 1]).sum(0)


async def passes(party: Party, linked: Linked, matrix: LinkedMatrix, consenting: Collection[str], unless: Test) -> bool:
    """The sites that are `consenting` may have a combination to themselves. It fails anyway if `unless` holds."""
    engine, policy, size, old = party.engine, party.policy, len(matrix.released), matrix.unchecked
    overlaps = await Counting.overlaps(party, linked, matrix.sets)
    guarded = np.flatnonzero([policy.min_outside > 0 and name not in consenting for name in linked.sites])
    limits = [standard.pooled_limit(policy, _AS_COUNTS)]
    limits += [standard.limit_without_a_site(policy, _AS_COUNTS)] * len(overlaps.apart)
    bounds, views, every = np.minimum(limits, _LONGEST_BLOCK + 1), len(limits), np.arange(size)

    arithmetic = _Inversion(engine, 2 * size * linked.rows)
    products = concatenate([overlaps.size[None], overlaps.apart, overlaps.elsewhere[guarded]])
    products, missing = await arithmetic.widened(products, matrix.released - overlaps.size[every, every])
    inverses, before = await engine.together(
        *(functools.partial(arithmetic.inverted, each) for each in (products, products[:, :old, :old]))
    )

    nullities, lacking = _nullities(inverses), _nullities(before)
    fraction = nullities.fraction_bits
    solved = await engine.reduce(inverses[:views] @ missing[:, None])
    of_missing = await engine.reduce((solved[..., 0] * missing).sum(1))
    # The ridge lowers a view's leverages by no more than its nullity exceeds the true one, and the limits allow for it.
    slack = standard.SLACK - (size + 2) * 2.0**-_ACCURACY_BITS
    margins = [
        to_fixed(bounds, fraction) - of_missing.with_fraction_bits(fraction),
        int(standard.SLACK * 2**fraction) - (nullities[views:] - nullities[0]) + (lacking[views:] - lacking[0]),
        to_fixed(every.astype(np.float64) + slack, fraction) - nullities[:views, None],
    ]
    signs = await is_negative(engine, flatten(margins), fraction + _MARGIN_BITS)
    left_over, confined, seeming = unflatten(signs, margins)

    leverages = await _leverages(linked, matrix.sets, await arithmetic.narrowed(inverses[:views], before[:views]))
    failures = await _too_high(engine, leverages, bounds) + left_over.sum(0) + confined.sum(0)
    (passed,) = await party.verdicts(LABEL, (failures + await count_within(engine, unless)).reshape(1))
    if not passed.all():
        return False
    return await have_nullities(engine, LABEL, products[:views], seeming)


class _Inversion:
    """In a field that is wide enough for matrices whose eigenvalues are at most `largest`."""

    def __init__(self, engine: Engine, largest: int) -> None:
        self._engine, self._scale = engine, largest.bit_length()
        self._condition = self._scale + RIDGE_BITS
        self._fixed = FixedPoint(engine, precision := self._condition + _ACCURACY_BITS + 9)
        for_margins = MASK_ROOM + precision + self._condition + _MARGIN_BITS
        self._field = field_with(max(room_to_invert(precision, self._condition), for_margins))

    async def widened(self, symmetric: Shared, vector: Shared) -> tuple[Shared, Shared]:
        rows, columns = np.triu_indices(size := len(vector))
        places = np.empty((size, size), np.int64)
        places[rows, columns] = places[columns, rows] = np.arange(len(rows))
        parts = [symmetric[:, rows, columns], vector]
        upper, vector = unflatten(await to_wide(self._engine, flatten(parts), self._field), parts)
        return upper[:, places], vector

    async def inverted(self, products: Shared) -> Shared:
        scaled = products.halved(self._scale).with_fraction_bits(self._fixed.precision)
        return (await self._fixed.invert(scaled, self._condition, _ACCURACY_BITS, checked=False)).halved(self._scale)

    async def narrowed(self, *inverses: Shared) -> list[Shared]:
        """As integers, in units of 2**-_FRACTION_BITS."""
        rounded = await self._fixed.rescale(flatten(inverses), _FRACTION_BITS, RIDGE_BITS + 1)
        # Truncation adds half a unit on average for each set of holders but one, and a block would add that up.
        excess = (len(self._engine.masks.holder_sets) - 1) // 2
        narrow = await self._engine.truncate_to_narrow(rounded, 0, _FRACTION_BITS + RIDGE_BITS + 2)
        return unflatten(narrow.halved(-_FRACTION_BITS) - excess, inverses)


def _nullities(inverses: Shared) -> Shared:
    """How many combinations hold nobody."""
    every = np.arange(inverses.shape[-1])
    return inverses[:, every, every].sum(1).halved(RIDGE_BITS)


def _in_laps(lines: bits.SharedBits, first: int, blocks: int, entries: int) -> Iterator[bits.SharedBits]:
    """Deals rows out to the blocks in turn, from the `first`. Each piece is some whole laps, filled up with zeros."""
    rows = lines.shape[-1]
    padded = lines.window(-first, rows + -(first + rows) % blocks)
    return padded.pieces(blocks * max(_AT_ONCE // (blocks * entries), 1))


async def _leverages(linked: Linked, sets: Cells, inverses: Sequence[Shared]) -> Shared:
    """By inverse, view and block. The first view is of everyone, and the others are as in `Measures.apart`."""
    binary, engine, (views, size, _) = linked.binary, linked.binary.engine, inverses[0].shape
    people, sites = sets.people.shape[-1], len(linked.sites)
    rows = people + linked.rows // sites
    blocks = min(rows, max(_FEWEST_BLOCKS, _BLOCKS_FOR_A_SET * size, -(-rows // _LONGEST_BLOCK)))
    total = Shared.public(NARROW, np.zeros((len(inverses), views, blocks), np.int64))

    async def of_rows(matrices: Sequence[Shared], entries: Shared) -> Shared:
        parts = [entries[..., : each.shape[-1], :] for each in matrices]
        solved = [await engine.reduce(each @ own) for each, own in zip(matrices, parts, strict=True)]
        return await engine.reduce(stack([(each * own).sum(1) for each, own in zip(solved, parts, strict=True)]))

    # The people of whom a site has no record stay as they are.
    for piece in _in_laps(bits.concatenate([sets.people, ~await linked.at_each_site()]), 0, blocks, size * views):
        numbers = await binary.to_numbers(piece)
        counted = concatenate([numbers[:1] * 0 + 1, *[numbers[size:]] * VIEWS])
        terms = await of_rows(inverses, numbers[None, :size]) * counted
        total += await engine.reduce(terms.reshape(len(inverses), views, -1, blocks).sum(2))

    # From its own rows, it subtracts what it would find alone.
    lines = bits.concatenate([sets.at_sites[None], sets.own.swapaxes(0, 1)]).swapaxes(1, 2)
    for piece in _in_laps(lines, people % blocks, blocks, size * views):
        numbers = await binary.to_numbers(piece)
        left = (numbers[:1] - numbers[1:]).reshape(VIEWS * sites, size, -1)
        sums = (await of_rows([each[1:] for each in inverses], left)).reshape(len(inverses), views - 1, -1, blocks)
        total += sums.sum(2).spread(total.shape, np.s_[:, 1:])
    return total


async def _too_high(engine: Engine, leverages: Shared, limits: Floats) -> Shared:
    """The number of blocks above their limit, but for those to which the checked sets add little."""
    limit, allowance = (to_fixed(each[:, None], _FRACTION_BITS) for each in (limits, limits * ADDED))
    margins = stack([limit - leverages[0], allowance - (leverages[0] - leverages[1])])
    broken = (await Signs(engine).secretly_negative(margins)).reshape(2, 1, -1)
    return (await engine.reduce((broken[0] * broken[1]).sum(1)))[0]
