"""Inverts shared matrices of counts under a small ridge, from the inverse of a leading corner if that is known.

This is the bordering method. If H inverts the corner, and B and D are the further columns above and on the diagonal,
then C = HB are their regression weights, and the Schur complement S = D − B′C is all that is left to invert. The whole
inverse has H + C S⁻¹ C′ in the corner, −C S⁻¹ beside it, and S⁻¹ below. A large S is itself inverted by halves, and a
small one by the iteration of Newton and Schulz.

An inverse may be bordered hundreds of times, and a complement of counts up to 2³⁰ must still resolve the ridge. So
every step is made to err as if the matrix had been slightly different. That is why the iteration keeps both triangles
of the inverse, and why a symmetric result is the mean of its two triangles. Only a *rough* inverse, which is never
bordered, makes do with one.

Matrices come in *stacks*, with a row for each matrix. A row holds the lower triangle line by line, so that a leading
corner is the start of it. All the stacks of one call share every message.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Integers
from protocols.mpc.engine import Engine
from protocols.mpc.fixed import GAIN_BITS, newton_gains
from protocols.mpc.shared import Product, Shared, concatenate, flatten, unflatten
from protocols.sharing.field import field_with

COUNT_BITS, RIDGE_BITS = 30, 13
"""The matrices have no negative eigenvalue, and entries below 2**COUNT_BITS. The ridge is 2**-RIDGE_BITS."""
FIELD = field_with(255)
_MATRIX_BITS, _WEIGHT_BITS, _INVERSE_BITS, _ITERATE_BITS = 32, 80, 100, 70
"""Fraction bits."""
LARGEST_INVERSE, _LARGEST_WEIGHT = RIDGE_BITS + 1, (COUNT_BITS + RIDGE_BITS) // 2 + 2
ROUGH_BITS, _SPARE_BITS = 20, 8
_ROUGH_INVERSE_BITS = 84
"""Fraction bits of a rough inverse's border. So few leave room in the field to scale the whole inverse."""
_LARGEST_BLOCK, _BAND = 16, 24
# What a hop costs, and what a further stack costs in each hop, in entries of the matrices that are being iterated.
_ENTRIES_OF_A_HOP, _ENTRIES_OF_A_STACK = 1000, 100


def entries(size: int) -> int:
    return size * (size + 1) // 2


def size_of(stack: Shared | Product) -> int:
    return math.isqrt(2 * stack.shape[-1])


@functools.cache
def places(size: int) -> Integers:
    """Where each entry of a matrix lies in its row of a stack."""
    steps = np.arange(size)
    later = np.maximum.outer(steps, steps)
    return np.asarray(later * (later + 1) // 2 + np.minimum.outer(steps, steps))


@functools.lru_cache(maxsize=256)
def _triangle(size: int) -> tuple[Integers, ...]:
    return np.nonzero(np.tri(size, dtype=np.bool_))


def _identity(size: int, bits: int) -> Shared:
    return Shared.public(FIELD, np.equal(*_triangle(size)).astype(np.int64)) * (1 << bits)


def _symmetric(matrices: Product) -> Product:
    count, size, _ = matrices.shape
    (rows, columns), lines = _triangle(size), matrices.reshape(count, size * size)
    return (lines[:, rows * size + columns] + lines[:, columns * size + rows]).halved(1)


def _lower_triangles(left: Shared, right: Shared) -> Product:
    """Of `left` times the transpose of `right`, as a stack. Bands of rows leave out most of the other triangle."""
    count, size, _ = left.shape
    bands, columns = [], _transposed(right)
    for start in range(0, size, _BAND):
        stop = min(start + _BAND, size)
        band = left.repeated(np.s_[:, start:stop]) @ columns.repeated(np.s_[..., :stop])
        bands.append(band.reshape(count, -1)[:, np.flatnonzero(np.tri(stop - start, stop, start))])
    return concatenate(bands, axis=1)


def with_ridge(counts: Shared) -> Shared:
    """A stack of integers, as the functions below take it."""
    return counts.with_fraction_bits(_MATRIX_BITS) + _identity(size_of(counts), _MATRIX_BITS - RIDGE_BITS)


async def rounded(
    engine: Engine, arrays: Sequence[Product], fraction_bits: int, high: int, *, narrow: bool = False
) -> list[Shared]:
    """Values between ±2**high, with so many fraction bits, and with no bias for a long sum to gather. One hop."""
    finest = max(fraction_bits + 1, *(each.fraction_bits for each in arrays))
    flat, drop = flatten([each.with_fraction_bits(finest) for each in arrays]), finest - fraction_bits
    # Truncation adds half a unit on average for each set of holders but one.
    bias = len(engine.masks.holder_sets) - 1 << drop - 1
    truncate = engine.truncate_to_narrow if narrow else engine.truncate
    return unflatten(await truncate(flat - bias, drop, finest + high), arrays)


async def inverses(
    engine: Engine, matrices: Sequence[Shared], corners: Sequence[Shared | None], *, rough: bool = False
) -> list[Shared]:
    """`corners` has an earlier result for the first columns of each stack, if there is one.

    A `rough` inverse is good to 2**-ROUGH_BITS, and must not be bordered.
    """
    pairs = list(zip(matrices, corners, strict=True))
    growing = [(matrix, corner) for matrix, corner in pairs if corner is None or corner.shape != matrix.shape]
    found = await borders(engine, [each for each, _ in growing], [each for _, each in growing], rough=rough)
    grown = iter(await _rounded_inverses(engine, await joined(engine, found)))
    return [next(grown) if corner is None or corner.shape != matrix.shape else corner for matrix, corner in pairs]


class Border(NamedTuple):
    """What an inverse needs beyond its corner's. To find it takes most of the hops, and `joined` few."""

    last: Shared
    """The inverse of the complement."""
    rough: bool
    corner: Shared | None
    weights: Shared | None


async def borders(
    engine: Engine, matrices: Sequence[Shared], corners: Sequence[Shared | None], *, rough: bool
) -> list[Border]:
    """For matrices that are larger than their corners."""
    known = {at: corner for at, corner in enumerate(corners) if corner is not None}
    across, complements = {}, list(matrices)
    for at, corner in known.items():
        old, grid = size_of(corner), places(size_of(matrices[at]))
        across[at] = matrices[at][:, grid[:old, old:]]
        complements[at] = matrices[at][:, grid[old:, old:][_triangle(len(grid) - old)]]
    weights = {}
    if known:
        products = [_whole(known[at]) @ across[at] for at in known]
        weights = dict(zip(known, await rounded(engine, products, _WEIGHT_BITS, _LARGEST_WEIGHT), strict=True))
        products = [_symmetric(_transposed(across[at]) @ weights[at]) for at in known]
        for at, explained in zip(known, await rounded(engine, products, _MATRIX_BITS, COUNT_BITS + 1), strict=True):
            complements[at] -= explained
    lasts = await _by_halves(engine, complements, rough)
    return [Border(last, rough, corners[at], weights.get(at)) for at, last in enumerate(lasts)]


async def joined(engine: Engine, found: Sequence[Border]) -> list[Product]:
    """The whole inverses, before their last rounding. One hop."""
    products = [each.weights @ _whole(each.last) for each in found if each.weights is not None]
    bits = _ROUGH_INVERSE_BITS if all(each.rough for each in found) else _INVERSE_BITS
    sides, wholes = iter(await _rounded_inverses(engine, products, bits)), []
    for last, rough, corner, weights in found:
        if corner is None or weights is None:
            wholes.append(last.as_product())
            continue
        side = next(sides)
        added = _lower_triangles(side, weights) if rough else _symmetric(side @ _transposed(weights))
        lines = concatenate([-_transposed(side).with_fraction_bits(_INVERSE_BITS), _whole(last)], axis=2)
        border = lines[:, np.tri(lines.shape[1], lines.shape[2], size_of(corner), np.bool_)]
        rest = concatenate([corner, border], axis=1).with_fraction_bits(added.fraction_bits)
        wholes.append(added.spread(rest.shape, np.s_[:, : corner.shape[1]]) + rest)
    return wholes


def pays_to_grow(stacks: Iterable[tuple[int, int, int]]) -> bool:
    """Whether corners are worth the hops of bringing them up to date, rather than leaving their gaps to the border.

    Each stack is given by its number of matrices, the columns that its corner lacks, and its further ones.
    """
    return sum(count * gap * (gap + 2 * further) for count, gap, further in stacks) > _ENTRIES_OF_A_HOP // 2


def _whole(stack: Shared) -> Shared:
    return stack[:, places(size_of(stack))]


def _transposed(matrices: Shared) -> Shared:
    return matrices.rearranged(lambda grid: grid.swapaxes(1, 2))


async def _rounded_inverses(engine: Engine, products: Sequence[Product], bits: int = _INVERSE_BITS) -> list[Shared]:
    return await rounded(engine, products, bits, LARGEST_INVERSE) if products else []


async def _by_halves(engine: Engine, matrices: Sequence[Shared], rough: bool) -> list[Shared]:
    """Halving takes twice the hops, and half the products."""
    if not matrices:
        return []
    sizes = [size_of(each) for each in matrices]
    savings = [len(each) * (size // 2) * (size - size // 2) * 2 for each, size in zip(matrices, sizes, strict=True)]
    if max(sizes) <= _LARGEST_BLOCK and sum(savings) <= _ENTRIES_OF_A_HOP:
        return await _iterated(engine, matrices, rough)
    firsts = [
        each[:, : entries(size // 2)] if saving > _ENTRIES_OF_A_STACK // 2 else each
        for each, size, saving in zip(matrices, sizes, savings, strict=True)
    ]
    if all(first is each for first, each in zip(firsts, matrices, strict=True)):
        return await _iterated(engine, matrices, rough)
    return await inverses(engine, matrices, await _by_halves(engine, firsts, False), rough=rough)


async def _iterated(engine: Engine, matrices: Sequence[Shared], rough: bool) -> list[Shared]:
    """Pads stacks of about the same size to one, so that each step takes few calls."""
    groups: list[list[int]] = []
    for at in sorted(range(len(matrices)), key=lambda at: -matrices[at].shape[1]):
        count, length = matrices[at].shape
        if groups and 2 * count * (matrices[groups[-1][0]].shape[1] - length) <= _ENTRIES_OF_A_STACK:
            groups[-1].append(at)
        else:
            groups.append([at])
    stacks = []
    for group in groups:
        filling = _identity(size_of(matrices[group[0]]), _MATRIX_BITS)
        padding = {at: np.tile(np.arange(matrices[at].shape[1], len(filling)), (len(matrices[at]), 1)) for at in group}
        stacks.append(concatenate([concatenate([matrices[at], filling[padding[at]]], axis=1) for at in group]))
    found = {}
    for group, stack in zip(groups, await _newton_schulz(engine, stacks, rough), strict=True):
        start = 0
        for at in group:
            found[at] = stack[start : (start := start + len(matrices[at])), : matrices[at].shape[1]]
    return [found[at] for at in range(len(matrices))]


async def _newton_schulz(engine: Engine, stacks: Sequence[Shared], rough: bool) -> list[Shared]:
    """Each step multiplies X, and Y = XA, by a multiple of 2 − Y, until Y is the identity. About 28 hops."""
    scale = COUNT_BITS + (max(map(size_of, stacks)) - 1).bit_length()
    condition = scale + RIDGE_BITS
    # The state holds every Y as a stack, and then every X whole. These say where the entries of each lie.
    of_y = unflatten(np.arange(length := sum(each.size for each in stacks)), stacks)
    of_y = [own[:, places(size_of(each))] for own, each in zip(of_y, stacks, strict=True)]
    ends = length + np.cumsum([own.size for own in of_y])
    of_x = [np.arange(end - own.size, end).reshape(own.shape) for own, end in zip(of_y, ends, strict=True)]
    of_both = [np.concatenate(pair, axis=2) for pair in zip(of_y, of_x, strict=True)]
    wanted, diagonal = np.zeros(ends[-1], np.intp), np.zeros(ends[-1], np.int64)
    start = 0
    for y, x, both in zip(of_y, of_x, of_both, strict=True):
        sources, every = np.arange(start, start := start + both.size).reshape(both.shape), np.arange(y.shape[-1])
        rows, columns = _triangle(len(every))
        wanted[y[:, rows, columns]], wanted[x] = sources[:, rows, columns], sources[..., len(every) :]
        diagonal[y[:, every, every]] = diagonal[x[:, every, every]] = 1
    identity = Shared.public(FIELD, diagonal) * (1 << _ITERATE_BITS)
    state = concatenate([flatten(stacks).halved(scale).with_fraction_bits(_ITERATE_BITS), identity[length:]])
    twice = identity[:length] * 2
    *steps, last = newton_gains(condition, ROUGH_BITS if rough else condition + _SPARE_BITS)
    for gain in steps:
        factors = ((state[:length] - twice) * -gain).halved(GAIN_BITS)
        stepped = flatten([factors.repeated(y) @ state.repeated(both) for y, both in zip(of_y, of_both, strict=True)])
        drop = _ITERATE_BITS + GAIN_BITS
        state = await engine.truncate(stepped[wanted], drop, drop + _ITERATE_BITS + condition + 2)
    factors = ((state[:length] - twice) * -last).halved(GAIN_BITS + scale)
    lasts = [_symmetric(factors.repeated(y) @ state.repeated(x)) for y, x in zip(of_y, of_x, strict=True)]
    return await _rounded_inverses(engine, lasts)
