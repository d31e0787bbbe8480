"""Refuses a model in which one person's leverage, x'(X'X)⁻¹x added up over their rows, is above `max_leverage`.

Leverage within a site bounds pooled leverage from above, so most models clear with one shared flag. Otherwise each site
shares the rows of its few high people, padded, and the parties invert the pooled X'X in secret. Two things keep that
matrix small. The levels of one term have nobody in common, so they are eliminated by a Schur complement. And a model in
which each site has its own slopes gives a bound from above, for which only the indicators need to be pooled.

Nothing but the verdict is opened. The padding is the most people who can be high, whatever a site holds. The columns
must be scaled for fixed point, and their scales are found and applied in secret.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols import limits
from protocols.arrays import Bools, Floats, Integers
from protocols.consortium.policy import Policy
from protocols.disclosure.high_leverage import Finder as Finder
from protocols.disclosure.high_leverage import LeverageInputs, with_ridge
from protocols.errors import Refused
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.mpc.comparison import is_negative
from protocols.mpc.engine import Engine
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.search import at_first_negative
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.encoding import REALS, Contribution, Encoding, exact_reals, flags
from protocols.sharing.moments import raw_moments, symmetric, upper

# Directions are resolved down to 2**-CONDITION_BITS of the largest. A column like 1.7e9 ± 30 takes 52 bits.
CONDITION_BITS, DIAGONAL_BITS, FRACTION_BITS = 96, 80, 160
_SCALED_BITS = 12
_LEVERAGE_BITS = 28
"""Fraction bits of a leverage when it is compared."""
_SCALED = Encoding(_SCALED_BITS, FRACTION_BITS, spare_bits=300)
# Before they are scaled, the moments need room to be multiplied by two scales.
_UNSCALED = Encoding(REALS.integer_bits, REALS.fraction_bits, spare_bits=600)
_MAGNITUDES = np.arange(-192, REALS.pooled_bits - REALS.fraction_bits + 8, 8)
_SCALE_BITS = 128
"""Fraction bits of a scale, which is a power of two."""
_LEVEL_EXPONENT = DIAGONAL_BITS // 4
"""Levels are divided by this power of two, which suits total weights from 2**-40 to 2**40."""
_NO_LEVELS = slice(0, 0)
_QUICK_COLUMNS = 24  # so many are inverted in about a second
# In numbers from one site. A person gets as many rows as fit the first, but a few at least if those fit the second.
_USUAL_PADDING, _LARGEST_PADDING, _FEW_ROWS = 1 << 15, 1 << 20, 4


def _limit(policy: Policy) -> float:
    # Just under, so that two people who share a direction between them count as above one half.
    return policy.max_leverage * (1 - 1e-4)


class _Shape(NamedTuple):
    """Of one secret check. It is public."""

    inverted: Integers
    """The positions of the columns whose moments are inverted as a matrix."""
    levels: Integers
    """The positions of those that are eliminated first."""
    own_slopes: bool
    own_intercepts: bool
    people: int
    rows: int


class Leverage(Part):
    """Works on the columns (1, x₁, …, xₚ), with each row multiplied by the root of its weight."""

    def _padding(self, policy: Policy, columns: int) -> tuple[int, int]:
        """The people that every site shares, and the rows of each."""
        # Leverages add up to at most the number of columns, which bounds how many can be high.
        people = math.ceil(columns / _limit(policy))
        usual, largest = (each // (people * columns) for each in (_USUAL_PADDING, _LARGEST_PADDING))
        rows = min(max(usual, _FEW_ROWS), largest, columns) if self.plan.codebook.several_rows else 1
        return people, max(rows, 1)

    # At a site

    def screen(
        self,
        policy: Policy,
        moments: Floats,
        centre: Floats,
        peaks: Floats,
        scan: Callable[[Finder], Iterable[list[Floats]]],
        levels: slice = _NO_LEVELS,
    ) -> Shares:
        """
        - `moments` are about `centre`, and `peaks` bounds one person's part in each column's squares.
        - `scan(find)` gives `find(matrix, block.persons)` for each block, with the matrix about `centre`.
        - `levels` are the indicators of one term, if `scan` gives each row's level in their place.
        """
        self._moments, self._centre = with_ridge(moments), centre
        self._high: list[Floats] = []
        if policy.max_leverage < 1 and moments[0, 0] > 0 and np.isfinite(moments).all():
            find = Finder(self._moments, levels, _limit(policy))
            if find.may_find(peaks):
                self._high = list(itertools.chain.from_iterable(scan(find)))
        return {f"leverage {self.address}": flags(len(self._high) > 0)}

    def _problem(self, site: Site, shape: _Shape) -> LeverageInputs:
        problem = LeverageInputs.padded(self._moments, self._centre, self._high, shape.people, shape.rows)
        if shape.own_slopes:
            return problem.keeping_to_itself(np.isin(np.arange(len(self._centre)), shape.inverted))
        if shape.own_intercepts:
            return problem.with_own_intercept(site.terms.sites.index(site.name), len(site.terms.sites), shape.levels)
        return problem

    @site_step
    def high_rows(self, site: Site, shape: Sequence[Any]) -> Shares:
        """The moments, with the levels last, and the high people's rows. Only the levels' rows are scaled."""
        inverted, levels, *_ = own = _Shape(*shape)
        problem, used, size = self._problem(site, own), np.append(inverted, levels), len(inverted)
        moments = symmetric(raw_moments(problem.moments, problem.centre, weighted=True).integers)[np.ix_(used, used)]
        rows = (problem.rows + problem.rows[..., :1] * problem.centre)[..., used]
        of_levels = np.ldexp(rows[..., size:], -_LEVEL_EXPONENT)
        by_person = [of_levels.reshape(own.people, -1), (of_levels**2).sum(axis=1), problem.known[:, None]]
        weights = np.ldexp(np.diag(problem.moments)[levels], -2 * _LEVEL_EXPONENT)
        fitting = (weights == 0) | ((weights >= 2.0**-DIAGONAL_BITS) & (weights * len(site.terms.sites) < 1))
        squares = np.diag(self._moments) + self._centre * (2 * self._moments[0] + self._centre * self._moments[0, 0])
        return {
            # A site's intercept is no larger than the ones.
            "squares": exact_reals(squares[np.where(inverted < len(squares), inverted, 0)][None], _UNSCALED),
            "moments": Contribution(_UNSCALED, moments[_entries(size, len(levels))]),
            "rows": exact_reals(rows[None, ..., :size]),
            "levels": exact_reals(np.hstack(by_person)[None], _SCALED),
            "extreme level": flags(not fitting.all()),
        }

    # At the parties

    async def check(
        self,
        party: Party,
        declared: Pooled,
        columns: int,
        *,
        with_ones: bool = True,
        own_intercepts: bool = False,
        levels: slice = _NO_LEVELS,
        indicators: Bools | None = None,
    ) -> None:
        """
        - Without `with_ones`, the model lacks the leading column.
        - With `own_intercepts`, each site's moments are about its own means.
        - `levels` are columns of which no row has more than one, and `indicators` all that carry no measured value.
        """
        used = np.arange(not with_ones, columns)
        if not (await declared.any(f"leverage {self.address}")).any() or not used.size:
            return
        padding = self._padding(party.policy, columns)
        wide = np.arange(columns)[levels]
        # Eliminating the levels needs them to be zero outside their own rows, and so not about a site's means.
        intercepts = columns + np.arange(len(declared.notes) if own_intercepts and wide.size else 0)
        exact = _Shape(np.append(np.setdiff1d(used, wide), intercepts), wide, False, intercepts.size > 0, *padding)
        for shape in _attempts(exact, indicators):
            if await self._clears(party, shape):
                return
        if not _within_limits(exact):
            raise Refused(
                "Some site has a person with high leverage among its own rows, and the pooled check for that takes at "
                f"most {limits.SECRET_LEVERAGE_PARAMETERS} parameters besides the largest category, and fewer with a "
                "strict policy (max_leverage). Merge rare levels, or drop terms.",
                rule="max_leverage",
            )
        raise Refused(
            f"One person would have a leverage above {party.policy.max_leverage} in this model, so the estimates "
            "would reveal their values (max_leverage). Look for terms that differ in only a person or two, for "
            "slopes within very small groups, and for extreme values that a transform would tame.",
            rule="max_leverage",
        )

    async def _clears(self, party: Party, shape: _Shape) -> bool:
        pooled = await party.sum(self.high_rows, shape=shape)
        if (await pooled.any("extreme level")).any():
            return False
        leverages = await _leverages(party, shape, *await _scaled(party, shape, pooled))
        limit = int(math.ldexp(_limit(party.policy), _LEVERAGE_BITS))
        high = await is_negative(party.engine, limit - leverages, CONDITION_BITS + _LEVERAGE_BITS + 8)
        (none_high,) = await party.verdicts("verdict: leverage", high.sum(0))
        return bool(none_high)


def _within_limits(shape: _Shape) -> bool:
    padded = shape.people * shape.rows * (len(shape.inverted) + len(shape.levels))
    return len(shape.inverted) <= limits.SECRET_LEVERAGE_PARAMETERS and padded <= _LARGEST_PADDING


def _attempts(exact: _Shape, indicators: Bools | None) -> Iterator[_Shape]:
    """The bound, where it is much quicker than the exact check or the only one possible, and then the exact check."""
    size = len(exact.inverted)
    if indicators is not None and indicators.any():
        bound = _Shape(np.flatnonzero(indicators), np.zeros(0, np.int64), True, False, exact.people, exact.rows)
        quicker = size > max(_QUICK_COLUMNS, 2 * len(bound.inverted))
        if _within_limits(bound) and (quicker or not _within_limits(exact)):
            yield bound
    if _within_limits(exact):
        yield exact


def _entries(inverted: int, levels: int) -> Bools:
    """The moments that are shared: an upper triangle, without the products of two different levels."""
    entries = np.triu(np.ones((inverted + levels,) * 2, np.bool_))
    entries[inverted:, inverted:] = np.eye(levels)
    return entries


async def _scales(engine: Engine, squares: Shared) -> Shared:
    """Powers of two that scale the columns so that the trace is below one."""
    if not squares.size:
        return squares.halved(_SCALE_BITS - squares.fraction_bits)
    bounds = 1 << (REALS.fraction_bits + _MAGNITUDES).astype(object)
    scales = 1 << (_SCALE_BITS - (_MAGNITUDES + len(squares).bit_length() + 2) // 2).astype(object)
    table = Shared.public(squares.field, np.tile(scales, (1, len(squares), 1)))
    found = await at_first_negative(engine, squares[:, None] - bounds, REALS.pooled_bits + 4, table)
    return found[0].halved(_SCALE_BITS)


async def _scaled(party: Party, shape: _Shape, pooled: Pooled) -> tuple[Shared, Shared, Shared]:
    """The pooled moments; and for every site's people, their rows and what they have of the levels."""
    engine, size, levels = party.engine, len(shape.inverted), len(shape.levels)
    scales = await _scales(engine, pooled["squares"])
    fixed, rows, of_levels = FixedPoint(engine, FRACTION_BITS), pooled.each("rows"), pooled.each("levels")

    async def moments() -> Shared:
        every = concatenate([scales, Shared.public(scales.field, [1 << _SCALE_BITS - _LEVEL_EXPONENT] * levels)])
        one, other = np.nonzero(_entries(size, levels))
        scaled = await fixed.multiply(pooled["moments"], await engine.multiply(every[one], every[other]), _SCALED_BITS)
        return await engine.convert(scaled, _SCALED.field, _SCALED_BITS + FRACTION_BITS)

    async def scaled_rows() -> Shared:
        flat = rows.reshape(len(rows) * shape.people * shape.rows, size)
        if not size:
            return flat.halved(FRACTION_BITS - flat.fraction_bits)
        return await fixed.multiply(flat, await engine.convert(scales, rows.field, 2 * _SCALE_BITS), _SCALED_BITS)

    found = await party.together(moments, scaled_rows)
    return found[0], found[1], of_levels.reshape(-1, of_levels.shape[-1])


async def _leverages(party: Party, shape: _Shape, pooled: Shared, rows: Shared, people: Shared) -> Shared:
    """Each row of `people` holds the levels of a person's `rows`, the squares of those, and their known part."""
    size, levels = len(shape.inverted), len(shape.levels)
    fixed, high = FixedPoint(party.engine, FRACTION_BITS), CONDITION_BITS + 8
    moments = pooled.spread((size + levels,) * 2, _entries(size, levels))
    matrix, sums = moments[:size, :size], moments[:size, size:]
    parts = []
    if levels:
        of_rows = people[:, : -levels - 1].reshape(-1, levels)
        inverses = await fixed.invert_diagonal(moments.rearranged(np.diag)[size:], DIAGONAL_BITS)
        means = await fixed.multiply(sums, inverses, high)
        explained = await fixed.rescale(concatenate([sums, of_rows]) @ means.T, FRACTION_BITS, high)
        matrix, rows = matrix - explained[:size], rows - explained[size:]
        parts.append(people[:, -levels - 1 : -1] @ inverses)
    if size:
        inverse = await fixed.invert(matrix.rearranged(lambda places: symmetric(upper(places))), CONDITION_BITS)
        solved = await fixed.rescale(rows @ inverse, FRACTION_BITS, high)
        parts.append((solved * rows).reshape(len(people), -1).sum(1))
    return await fixed.finish(stack(parts).sum(0) + people[:, -1] * (1 << FRACTION_BITS), _LEVERAGE_BITS, high)
