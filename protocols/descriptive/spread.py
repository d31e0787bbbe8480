"""Finds groups in which one person holds most of the spread about the mean.

If everyone else in a group has the same value, its mean and SD give the last person's. Noise does not help, since that
person's weight cancels between the two. An analyst can bring this about with a compound condition, as in
`lab == 5 | id == 17`, or with a measure of several variables that is constant for all but one.

As in `concentration`, the test is on the sum of everybody's squared share. A person's part of the spread is a
quadratic in the pooled mean, which no site knows. So sites share the coefficients of the sums of those parts and of
their squares, and the parties evaluate both in secret. That is seldom needed: whatever the pooled mean, a person's
share is at most their leverage at their own site.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from protocols.arrays import Array, Bools, Floats
from protocols.consortium.policy import Policy
from protocols.disclosure.history.selection import Selector, compounded
from protocols.formula.factors import Quantity
from protocols.job.analysis import Shares
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Partition, cell_sums, person_sums
from protocols.job.site import Site
from protocols.mpc.comparison import is_negative
from protocols.mpc.shared import Shared, stack
from protocols.rows import Block, Rows
from protocols.sharing.encoding import Contribution, Encoding, to_fixed

_VERDICT = "verdict: concentration"
_FRACTION_BITS, _VALUE_BITS, _ROW_BITS, _LIMIT_BITS = 120, 214, 34, 24
_MARGIN_BITS = 4 * (_VALUE_BITS + 2) + 6 * _ROW_BITS + _LIMIT_BITS
_COEFFICIENTS = Encoding(4 * (_VALUE_BITS + 1) + 2 * _ROW_BITS, spare_bits=300)


def tieable(variables: Sequence[Quantity], groups: Partition) -> Bools:
    """The variables that an analyst could make the same for all of a group but one."""
    population = Selector().read(Group(groups.population))
    compound = bool(compounded(population)) or any(len(each.variables) > 1 for each in groups.splits)
    return np.array([each.measured and (compound or len(each.variables) > 1) for each in variables], np.bool_)


class SiteSpread:
    """A site's squares about its own means. Arrays end in the variable and the group."""

    def __init__(self, rows: Rows, members: Bools, variables: Sequence[Quantity], groups: Partition) -> None:
        shape = len(variables), groups.size
        sums, ends = np.zeros((2, *shape)), np.full((2, *shape), -np.inf)
        for block_sums, block_ends in rows.map(functools.partial(_extents, variables, groups), members):
            sums, ends = sums + block_sums, np.maximum(ends, block_ends)
        # Tied values must lie exactly at their centre, which a rounded mean need not do.
        self._centres = np.where(sums[0] > 0, np.clip(sums[1] / np.maximum(sums[0], 1), -ends[0], ends[1]), 0)
        self._sums, self._peaks = np.zeros((8, *shape)), np.zeros((2, *shape))
        for block_sums, peaks in rows.map(functools.partial(_parts, variables, groups, self._centres), members):
            self._sums, self._peaks = self._sums + block_sums, np.maximum(self._peaks, peaks)

    def doubtful(self, policy: Policy) -> Bools:
        squares, _, rows = self._sums[:3]
        n = np.maximum(rows, 1)
        leverage = self._peaks[0] / np.where(squares > 0, squares, 1) + self._peaks[1] / n
        return np.asarray(leverage > (policy.max_dominance * (1 - 1 / n)) ** 2)

    def share(self, among: Bools) -> Shares:
        centres = to_fixed(self._centres[among], _FRACTION_BITS)
        polynomials = {"parts": self._sums[:3, among], "squared parts": self._sums[3:, among]}
        return {name: Contribution(_COEFFICIENTS, _about_zero(each, centres)) for name, each in polynomials.items()}


def _extents(variables: Sequence[Quantity], groups: Partition, block: Block) -> tuple[Floats, Floats]:
    """The counts and sums, and then the highest negated values and the highest values."""
    cells, shape = groups.codes(block), (2, len(variables), groups.size)
    sums, ends = np.zeros(shape), np.full(shape, -np.inf)
    for at, variable in enumerate(variables):
        present = ~np.isnan(values := variable.values(block))
        own, values = cells[present], values[present]
        sums[:, at] = [cell_sums(own, each, groups.size) for each in (None, values)]
        for end, signed in zip(ends[:, at], (-values, values), strict=True):
            np.maximum.at(end, own, signed)
    return sums, ends


def _parts(variables: Sequence[Quantity], groups: Partition, centres: Floats, block: Block) -> tuple[Floats, Floats]:
    """If the mean lies d above the centre, a person's part is a + bd + cd².

    This gives the coefficients of the parts' sum and of the sum of their squares, and then the largest a and c.
    """
    cells = groups.codes(block)
    sums, peaks = np.zeros((8, *centres.shape)), np.zeros((2, *centres.shape))
    for at, variable in enumerate(variables):
        present = ~np.isnan(gaps := variable.values(block) - centres[at, cells])
        gaps = np.where(present, gaps, 0)
        own, a, b, c = person_sums(block.persons, cells, gaps * gaps, -2 * gaps, present * 1.0)
        terms = (a, b, c, a * a, 2 * a * b, b * b + 2 * a * c, 2 * b * c, c * c)
        sums[:, at] = [cell_sums(own, each, groups.size) for each in terms]
        for peak, each in zip(peaks[:, at], (a, c), strict=True):
            np.maximum.at(peak, own, each)
    return sums, peaks


def _about_zero(coefficients: Floats, centres: Array) -> Array:
    """The same polynomials in the mean itself. Floats would lose a small spread in the shift."""
    powers = range(len(coefficients))
    whole = [to_fixed(coefficients[power], _FRACTION_BITS * (powers[-1] - power)) for power in powers]
    return np.stack(
        [
            sum(whole[old] * math.comb(old, power) * (-centres) ** (old - power) for old in powers[power:])
            for power in powers
        ]
    )


def share_spreads(site: Site, variables: Sequence[Quantity], partitions: Sequence[Partition]) -> Shares:
    """In every cell of each partition."""
    each = [
        SiteSpread(site.rows, site.people.mask(cells.population), variables, cells).share(
            np.ones((len(variables), cells.size), np.bool_)
        )
        for cells in partitions
    ]
    return {name: Contribution(_COEFFICIENTS, np.hstack([own[name].integers for own in each])) for name in each[0]}


async def held_by_one(party: Party, pooled: Pooled) -> Bools:
    return ~(await party.verdicts(_VERDICT, await _strangers(party, pooled)))[0]


async def any_held_by_one(party: Party, pooled: Pooled) -> bool:
    """One verdict for all, since each group could tell a fact."""
    return not (await party.verdicts(_VERDICT, (await _strangers(party, pooled))[None].sum(1)))[0].all()


async def _strangers(party: Party, pooled: Pooled) -> Shared:
    """Where one of n people holds over `max_dominance` of 1 − 1/n of the spread, which is the most that one can."""
    engine, (squares, linear, n) = party.engine, (pooled["parts"][power] for power in range(3))
    # The mean is total / rows. Both sides of the comparison are multiplied by rows⁴, so that nothing is divided.
    total, rows = -linear, n * 2
    first = await engine.multiply(stack([rows, rows, total, n]), stack([rows, total, total, squares]))
    spread = first[3] * 4 - first[2]
    left, right = [0, 0, 0, 1, 2], [0, 1, 2, 2, 2]
    second = await engine.multiply(
        stack([*(first[at] for at in left), spread]), stack([*(first[at] for at in right), n - 1])
    )
    third = await engine.multiply(second, stack([*(pooled["squared parts"][power] for power in range(5)), second[5]]))
    margin = third[5] * round(party.policy.max_dominance**2 * 2**_LIMIT_BITS) - third[:5].sum(0) * (1 << _LIMIT_BITS)
    return await is_negative(engine, margin, _MARGIN_BITS)
