"""At a site: finds a core of people over whom each combination of a model's products is either spread or zero.

Suppose that a function in the span of the products is zero for all but m people. Their block of the hat matrix then has
an eigenvalue of 1. So one of them has a leverage of at least 1/m, and by Gershgorin's theorem m entries in their row
that add up to 1. Such people are set aside, up to m times over, and the function is then zero in the core that is left.
The core serves if no person's value of any function outweighs the core's beyond `max_dominance`. A large site takes its
core from a sample.

The work grows with the cube of the products, so a wide model is taken apart in two ways.

- Within one level of a category, a function is a quadratic in the other columns. In any other level it differs from
  that only by a linear function. So the largest level gives a core for the quadratics, and each level one for its
  linear functions.
- Numbers that are unrelated by the formula and have no common value are tested a few at a time, each time with all the
  other columns. The products between such batches are only counted: as in the history, a group may give a third as many
  sums as it has people.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.consortium.policy import Policy
from protocols.formula.factors import Factor
from protocols.formula.ranges import BINARY
from protocols.formula.terms import Column
from protocols.job.people import variables_of
from protocols.models.design import EvaluatedBlock, MatrixLayout, Members, wide_terms
from protocols.models.elimination import eliminate
from protocols.rows import by_person

_QUICK_PRODUCTS, _MOST_PRODUCTS = 300, 1400
_FEWEST_SAMPLED, _ROWS_FOR_EACH_PRODUCT, _LARGEST_SAMPLE = 1024, 6, 1 << 24
_SAMPLED_FOR_BATCHES = _ROWS_FOR_EACH_PRODUCT * _QUICK_PRODUCTS
_PRODUCTS_AT_ONCE = 1 << 18
_RIDGE = 1e-12
_EMPTY = 1e-9  # of a product's squares, in a direction that holds nobody
_ALIASED = 1e-13
_SLACK = 0.95  # so as to find functions that are only nearly zero for everyone else
_COMMON = 0.1  # the share of people at one value from which it counts as a level
_PEOPLE_FOR_EACH_SUM = 3


def sites_needed(policy: Policy) -> int:
    """A function that is spread over the cores of so many sites rests on a safe group."""
    return 2 if policy.min_outside else 1


class _Products(NamedTuple):
    """Forms the products for a block. It holds no rows."""

    mixing: Floats
    left: Integers
    right: Integers

    def of(self, matrix: Floats) -> Floats:
        mixed = self.mixing @ matrix
        return np.asarray(mixed[self.left] * mixed[self.right])

    def bounds(self, extents: Floats) -> Floats:
        mixed = abs(self.mixing) @ extents
        return np.asarray(mixed[self.left] * mixed[self.right])

    def bound_on_length(self, extents: Floats, norms: Floats) -> float:
        """On a row's sum of squares of the products over their `norms`. It is the closer one where many columns mix."""
        scales, linear = np.ones(len(extents)), self.left == 0  # any scales give a bound, and these a close one
        scales[self.right[linear]] = norms[linear]
        length = np.linalg.norm(np.nan_to_num(self.mixing * extents / scales[:, None]), 2) ** 2 * len(extents)
        # The square of that length holds each product of two different columns twice.
        gains = (scales[self.left] * scales[self.right] / norms) ** 2 / (1 + (self.left != self.right))
        return float(length**2 * gains.max())

    def highest_leverage(self, layout: MatrixLayout, directions: Floats, reading: EvaluatedBlock) -> float:
        return float(_leverages(directions, self.of(layout.matrix(reading).dense), reading.block.persons).max())


def _highest_fourth_power(layout: MatrixLayout, mixing: Floats, reading: EvaluatedBlock) -> float:
    """Of a row's length, which bounds the sum of the squares of its products."""
    mixed = mixing @ layout.matrix(reading).dense
    return float(by_person(reading.block.persons, np.einsum("ij,ij->j", mixed, mixed) ** 2).max())


def _highest_plain_power(layout: MatrixLayout, scales: Floats, reading: EvaluatedBlock) -> float:
    """The same for columns that are only scaled, which takes far less arithmetic."""
    return float(by_person(reading.block.persons, layout.matrix(reading).squared_lengths(scales) ** 2).max())


class Core(NamedTuple):
    at: Integers
    """The positions of its columns."""
    products: _Products
    directions: Floats
    """Combinations of the products, whose squares add up to about 1 at the site. One that holds nobody is enormous."""
    complete: bool
    """Whether every combination holds somebody."""
    level: Floats | None = None
    """For the linear functions within one level: its indicator, as a combination of all the columns."""

    def add_function(self, matrix: Floats, weights: Floats) -> None:
        """Adds a combination of the directions to the matrix of a quadratic form in all the columns."""
        (mixing, left, right), own = self.products, weights @ self.directions
        if self.level is None:
            matrix[np.ix_(self.at, self.at)] += (mixing[left].T * own) @ mixing[right]
        else:
            matrix[:, self.at] += np.outer(self.level, own @ mixing[right])


class _NoCore(Exception):
    pass


class CoreSearch:
    def __init__(self, policy: Policy, members: Members, columns: Sequence[Column], centre: Floats, extents: Floats):
        """`columns` start with the ones, and lie within `extents` of `centre`."""
        self._members, self._columns, self._centre, self._extents = members, columns, centre, extents
        self._rows, self._sites = int(np.count_nonzero(members.mask)), sites_needed(policy)
        self._few = max(policy.min_outside, math.ceil(policy.min_count / self._sites)) - 1
        self._limit = (policy.max_dominance / max(1 - policy.max_dominance, 0.01)) ** 2
        self._sample: tuple[Integers, Integers, Floats, Array | None] | None = None
        """Some columns and rows, and what `_read` gave for them."""
        self._pairs = _distinct_pairs(columns)
        self._measured = np.array([column.term.measured for column in columns])

    def cores(self, people: int) -> list[Core]:
        """Between them they cover every product. There are none if some function rests on a few of the `people`."""
        every, wide = np.arange(len(self._columns)), wide_terms(self._columns)
        if wide and self._count(every) > _QUICK_PRODUCTS:
            try:
                return self._by_level(wide[0], people)
            except _NoCore:
                pass  # the largest level may be too small to stand for all
        try:
            return self._quadratic(every, self._members.mask, people)
        except _NoCore:
            return []

    def _count(self, at: Integers) -> int:
        return int(self._pairs[np.ix_(at, at)].sum())

    def _layout(self, at: Integers) -> MatrixLayout:
        return MatrixLayout([self._columns[each] for each in at], self._centre[at], dense=True)

    def _read(self, at: Integers, rows: Integers) -> tuple[Floats, Array | None]:
        if self._sample and np.array_equal(rows, self._sample[1]) and np.isin(at, self._sample[0]).all():
            return self._sample[2][self._sample[0].searchsorted(at)], self._sample[3]
        chosen, layout = np.zeros_like(self._members.mask), self._layout(at)
        chosen[rows] = True
        size = layout.block_rows() * min(self._rows // len(rows), 16)
        blocks = Members(self._members.rows, chosen).map(functools.partial(_read, layout), size)
        matrices, persons = zip(*blocks, strict=True)
        return np.hstack(matrices), None if persons[0] is None else np.concatenate(persons)

    def _quadratic(self, at: Integers, among: Bools, people: int) -> list[Core]:
        """Cores for the products of some columns, drawn from the rows `among`, which hold for all rows."""
        rows = np.flatnonzero(among)
        batches = self._batches(at, people) if self._count(at) > _QUICK_PRODUCTS else [at]
        if max(map(self._count, batches)) > _MOST_PRODUCTS:
            raise _NoCore
        return [self._core(each, rows, *_spanning_pairs([self._columns[one] for one in each])) for each in batches]

    def _batches(self, at: Integers, people: int) -> list[Integers]:
        per_sum, rows = _PEOPLE_FOR_EACH_SUM / self._sites, np.flatnonzero(self._members.mask)
        if people < per_sum * self._count(at):
            raise _NoCore
        # Most often the batches have this sample too, which spares a streamed site a reading of every column.
        chosen = rows[:: len(rows) // _SAMPLED_FOR_BATCHES | 1]
        sample, persons = self._read(at, chosen)
        self._sample = at, chosen, sample, persons
        ordered, run = np.sort(sample), math.ceil(_COMMON * sample.shape[1])
        diffuse = _unrelated(self._columns)[at] & (ordered[:, run:] != ordered[:, :-run]).all(axis=1)
        others, size = at[~diffuse], max(math.isqrt(2 * _QUICK_PRODUCTS) - int((~diffuse).sum()), 8)
        if diffuse.sum() <= size:
            return [at]
        # A group that the other columns pick out gives a sum for each column.
        self._core(others, rows, *_linear(len(others)), limit=1 / (per_sum * len(at)))
        return [np.union1d(others, each) for each in np.array_split(at[diffuse], math.ceil(diffuse.sum() / size))]

    def _core(self, at: Integers, rows: Integers, left: Integers, right: Integers, limit: float | None = None) -> Core:
        fewest = _SAMPLED_FOR_BATCHES if self._sample else _FEWEST_SAMPLED
        for stride in _strides(len(rows), max(fewest, _ROWS_FOR_EACH_PRODUCT * len(left)), len(left)):
            matrix, persons = self._read(at, rows[::stride])
            if (mixing := _decorrelating(self._measured[at], matrix)) is None:
                continue
            products = _Products(mixing, left, right)
            core, doubtful = self._peel(at, products, products.of(matrix), persons, self._rows, limit or self._limit)
            if core and not (doubtful.any() and self._exceeds(core, doubtful, matrix, limit or self._limit)):
                return core
        raise _NoCore

    def _exceeds(self, core: Core, doubtful: Bools, sample: Floats, limit: float) -> bool:
        """Whether anyone's leverage in these directions is above the limit. Mostly a bound tells, with no products."""
        (mixing, left, right), directions, layout = core.products, core.directions[doubtful], self._layout(core.at)
        norms = np.linalg.norm([mixing @ sample, sample], axis=2)
        scales, own_scales = np.where(norms == 0, 1, norms)
        gain = np.linalg.norm(directions * scales[left] * scales[right], 2) ** 2
        stretch = np.linalg.norm(mixing * own_scales / scales[:, None], 2) ** 4
        for factor, lengths in (
            (gain * stretch, functools.partial(_highest_plain_power, layout, own_scales)),
            (gain, functools.partial(_highest_fourth_power, layout, mixing / scales[:, None])),
        ):
            if all(factor * each <= limit for each in self._members.map(lengths, layout.block_rows())):
                return False
        highest = functools.partial(core.products.highest_leverage, layout, directions)
        return not max(self._members.map(highest, _PRODUCTS_AT_ONCE // len(left))) <= limit

    def _by_level(self, run: slice, people: int) -> list[Core]:
        size, members = len(self._columns), self._members
        at, layout = np.delete(np.arange(size), run), MatrixLayout(self._columns[run])
        cells = np.concatenate(list(members.map(functools.partial(_cells, layout), _PRODUCTS_AT_ONCE)))
        counts = np.bincount(cells, minlength=run.stop - run.start + 1)
        if ((counts > 0) & (counts <= self._few)).any():
            return []  # the level's indicator is such a function
        of_level = np.split(np.flatnonzero(members.mask)[np.argsort(cells, kind="stable")], np.cumsum(counts)[:-1])
        largest = np.zeros_like(members.mask)
        largest[of_level[counts.argmax()]] = True
        cores = self._quadratic(at, largest, people)

        # One set of residuals serves all levels.
        mixing = self._core(at, np.flatnonzero(members.mask), *_linear(len(at))).products.mixing
        products, indicators = _Products(mixing, *_linear(len(at))), np.eye(size)[run]
        indicators = np.vstack([indicators, np.eye(size)[0] - indicators.sum(axis=0)])
        pending, wanted = list(range(len(counts))), _ROWS_FOR_EACH_PRODUCT * len(at)
        while pending:
            samples = {level: of_level[level][:: counts[level] // wanted | 1] for level in pending}
            rows = np.sort(np.concatenate(list(samples.values())))
            if len(rows) * len(at) > _LARGEST_SAMPLE:
                raise _NoCore
            matrix, persons = self._read(at, rows)
            pending, wanted, mixed = [], wanted * 8, mixing @ matrix
            in_sample = [np.searchsorted(rows, own) for own in samples.values()]
            plain = (
                [None] * len(samples)
                if persons is not None
                else self._plain(at, products, mixed, in_sample, counts[list(samples)])
            )
            for (level, own), places, core in zip(samples.items(), in_sample, plain, strict=True):
                if core:
                    cores.append(core._replace(level=indicators[level]))
                    continue
                core, doubtful = self._peel(
                    at, products, mixed[:, places], _among(persons, places), counts[level], self._limit
                )
                if core and not doubtful.any():
                    cores.append(core._replace(level=indicators[level]))
                elif len(own) < counts[level]:
                    pending.append(level)
                else:
                    raise _NoCore
        return cores

    def _plain(
        self, at: Integers, products: _Products, values: Floats, places: Sequence[Integers], rows: Integers
    ) -> list[Core | None]:
        """For many samples of `values` at once: the core of `_peel`, if it sets nobody aside and has no doubt."""
        lengths, bounds = np.array(list(map(len, places))), products.bounds(self._extents[at])
        samples = np.zeros((len(places), len(values), lengths.max()))
        for sample, own in zip(samples, places, strict=True):
            sample[:, : len(own)] = values[:, own]
        norms, strides = _norms(samples, bounds), np.maximum(rows, 1) / np.maximum(lengths, 1)
        samples /= norms[..., None]
        sizes, directions = _directions(samples)
        highest = np.square(directions @ samples).sum(axis=1).max(axis=1, initial=0)
        spread = (highest <= self._limit * strides) & (highest * self._few <= _SLACK)
        spread &= (strides <= 1) | (((bounds / norms) ** 2).sum(axis=1) <= sizes[:, 0] * self._limit * strides / 2)
        directions /= (norms * np.sqrt(strides)[:, None])[:, None]
        return [
            Core(at, products, own, bool(least > _EMPTY)) if clear else None
            for own, least, clear in zip(directions, sizes[:, 0], spread, strict=True)
        ]

    def _peel(
        self, at: Integers, products: _Products, sample: Floats, persons: Array | None, rows: int, limit: float
    ) -> tuple[Core | None, Bools]:
        """From a sample of so many `rows`: any core, and the directions in which the other rows need a look."""
        norms = _norms(sample, bounds := products.bounds(self._extents[at]))
        sample, rows_of = sample / norms[:, None], by_person(persons, np.ones(sample.shape[1], np.intp))
        stride, core = max(rows, 1) / max(sample.shape[1], 1), np.ones(len(rows_of), np.bool_)
        for _ in range(self._few + 1):
            of_core = np.repeat(core, rows_of)
            own = sample if core.all() else sample[:, of_core]
            sizes, directions = _directions(own)
            leverages = _leverages(directions, sample, persons)
            if leverages.max(initial=0) > limit * stride:
                return None, np.zeros(0, np.bool_)
            if (heavy := core & (leverages * self._few > _SLACK)).any():
                of_heavy = np.repeat(heavy, rows_of)
                hat = own.T @ (directions.T @ (directions @ sample[:, of_heavy]))
                squares = by_person(_among(persons, of_heavy), by_person(_among(persons, of_core), hat * hat).T)
                heavy[heavy] = np.sqrt(np.sort(squares)[:, -self._few :]).sum(axis=1) > _SLACK
            if not heavy.any():
                break
            core &= ~heavy
        # In most directions the ranges of the columns show that no row can be beyond the limit.
        allowed = sizes * (limit * stride / 2 if stride > 1 else np.inf)
        if (doubtful := ((bounds / norms) ** 2).sum() > allowed).any():
            doubtful &= ~(products.bound_on_length(self._extents[at], norms) <= allowed)
        return Core(at, products, directions / (norms * math.sqrt(stride)), bool(sizes[0] > _EMPTY)), doubtful


def _norms(samples: Floats, bounds: Floats) -> Floats:
    """Of each product. One that is zero in a sample takes its bound."""
    norms = np.sqrt(np.einsum("...j,...j->...", samples, samples))
    return np.where(norms > 0, norms, np.where(bounds > 0, bounds, 1))


def _directions(samples: Floats) -> tuple[Floats, Floats]:
    """The squares along each axis of a sample, the least first, and the combinations whose squares add up to 1."""
    sizes, axes = np.linalg.eigh(samples @ samples.mT)
    sizes = np.maximum(sizes, 0) + _RIDGE
    return sizes, axes.mT / np.sqrt(sizes)[..., None]


def _strides(rows: int, wanted: int, products: int) -> Iterator[int]:
    """Of ever larger samples, since a small one may miss a rare level."""
    while rows // (stride := rows // wanted | 1) * products <= _LARGEST_SAMPLE:
        yield stride
        if stride == 1:
            return
        wanted *= 4


def _linear(columns: int) -> tuple[Integers, Integers]:
    return np.zeros(columns, np.int64), np.arange(columns)


def _is_indicator(column: Column) -> bool:
    """Whether, whatever the data, its square is a combination of itself and the ones."""
    quantities = column.quantities
    if len(quantities) == 1 and not column.levels and not quantities[0].measured:
        return [len(split.levels) for split in quantities[0].splits] == [2]
    return all(not each.measured and each.label in each.variables for each in quantities)


def _distinct_pairs(columns: Sequence[Column]) -> Bools:
    """An upper triangle, without the square of an indicator or the product of two levels of a term."""
    terms = {column.term: at for at, column in enumerate(columns)}
    owners = np.array([at if each.quantities else terms[each.term] for at, each in enumerate(columns)])
    needless = (owners[:, None] == owners) & np.array([_is_indicator(each) for each in columns])
    needless[0, 0] = False
    return np.asarray(np.triu(~needless))


def _spanning_pairs(columns: Sequence[Column]) -> tuple[Integers, Integers]:
    """The `_distinct_pairs`, less those that an interaction makes zero or a repeat, as a × a:x repeats a × x.

    Such a relation holds whatever the data, so it is no reason for the secret test. Of equal products the first is
    kept, in the order in which `_decorrelating` mixes the columns, so the mixed products still span them all.
    """
    order = np.argsort([column.term.measured for column in columns], kind="stable").tolist()
    pairs, factors, seen = _distinct_pairs(columns), list(map(_factors, columns)), set()
    for rank, one in enumerate(order):
        for other in order[: rank + 1]:
            levels, numbers = factors[one][0] | factors[other][0], tuple(sorted(factors[one][1] + factors[other][1]))
            if (levels, numbers) in seen or len(dict(levels)) < len(levels):
                pairs[one, other] = pairs[other, one] = False
            seen.add((levels, numbers))
    left, right = np.nonzero(pairs)
    return left, right


def _factors(column: Column) -> tuple[frozenset[tuple[Factor, int]], list[str]]:
    """The levels and flags that a column is the product of, which squaring does not change, and its other numbers."""
    flags = [each for each in column.quantities if each.range == BINARY and not each.measured]
    numbers = [each.label for each in column.quantities if each not in flags]
    return frozenset([*column.levels, *((each, 1) for each in flags)]), numbers


def _unrelated(columns: Sequence[Column]) -> Bools:
    """The numbers that come from one variable, which is in no other column. No formula can tie those together."""
    variables = [variables_of(column.term.factors) for column in columns]
    uses = collections.Counter(name for own in variables for name in own)
    return np.array(
        [
            column.term.measured and not column.term.splits and [uses[name] for name in own] == [1]
            for column, own in zip(columns, variables, strict=True)
        ]
    )


def _read(layout: MatrixLayout, reading: EvaluatedBlock) -> tuple[Floats, Array | None]:
    return layout.matrix(reading).dense, reading.block.persons


def _cells(layout: MatrixLayout, reading: EvaluatedBlock) -> Array:
    return layout.matrix(reading).wide[0].cells.astype(np.int16)


def _decorrelating(measured: Bools, matrix: Floats) -> Floats | None:
    """Replaces each measured column by its residual, lest what sets it apart be lost in the rounding of products.

    None if one has no residual, since nothing then tells how small a residual may be at another site.
    """
    mixing, kept = np.eye(len(measured)), np.argsort(measured, kind="stable")
    if not measured.any():
        return mixing
    # Dependent indicators would take up rows of the triangle, so they are found first, and exactly.
    indicators = kept[~measured[kept]]
    own = matrix[indicators]
    kept = np.append(indicators[eliminate(own @ own.T, np.zeros(len(own))).kept], kept[measured[kept]])
    if len(kept) > matrix.shape[1]:
        return None
    triangle = np.asarray(np.linalg.qr(matrix[kept].T, mode="r"))
    if not (abs(np.diag(triangle)) > _ALIASED * np.linalg.norm(matrix[kept], axis=1)).all():
        return None
    mixing[np.ix_(kept[measured[kept]], kept)] = np.linalg.inv(triangle).T[measured[kept]]
    return mixing


def _leverages(directions: Floats, products: Floats, persons: Array | None) -> Floats:
    whitened = directions @ products
    return by_person(persons, np.einsum("ij,ij->j", whitened, whitened))


def _among(persons: Array | None, rows: Array) -> Array | None:
    return None if persons is None else persons[rows]
