"""A fit's score and information at one point, and what a result needs of them, whether or not they may be opened.

Errors and tests are written once, against `Curvature`. There the matrices are opened as they come. `SecretCurvature`
does the same on shares, and opens only the answers. Both work in coordinates that public powers of two have scaled, so
that the information has a trace below one.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.job.party import Party
from protocols.models.elimination import invert
from protocols.mpc.linear import LinearAlgebra, divided
from protocols.mpc.shared import Shared, concatenate
from protocols.sharing import moments
from protocols.sharing.encoding import to_fixed, to_floats
from protocols.sharing.field import Field

Matrix = Any
"""Floats in a `Curvature`, and `Shared` in a `SecretCurvature`."""
_OPENED_BITS = 56
_LARGEST_SCORE_BITS = 24
_SINGULAR = 1e-10
_LARGEST_ANCHOR = 40  # beyond this, Schur complements take fewer products
_TRUNCATION = 2.0**-30  # its noise would tie an aliased column to all the others


def half_exponent(value: Any) -> Integers:
    """The least e for which the value is below 4**e."""
    return np.asarray((np.frexp(value)[1] + 1) // 2, np.int64)


async def open_floats(party: Party, label: str, shared: Shared) -> Floats:
    return to_floats(await party.open(label, shared), shared.fraction_bits)


def correlations_of(variances: Floats, covariances: Floats, pairs: Integers) -> Floats:
    """Zero where a variance is."""
    return np.asarray(covariances / np.sqrt(np.where(variances > 0, variances, np.inf))[pairs].prod(axis=0))


class Curvature:
    exponents: Integers
    """Coordinate j of a score is divided by 2**exponents[j]."""
    score: Matrix
    """One row."""
    information: Matrix
    inverse: Matrix

    def __init__(self, party: Party, score: Floats, information: Floats) -> None:
        self._party, self.exponents = party, np.full(len(score), half_exponent(np.trace(information)))
        self.score = np.ldexp(score, -self.exponents)[None]
        self.information = np.ldexp(information, -np.add.outer(self.exponents, self.exponents))
        self.inverse = invert(self.information)

    async def take(self, label: str, sums: Shared, exponents: Integers) -> Matrix:
        """Guarded sums, each divided by its power of two."""
        return np.ldexp(await open_floats(self._party, label, sums), -exponents)

    async def public(self, values: Floats) -> Matrix:
        return values

    async def product(self, left: Matrix, right: Matrix) -> Matrix:
        return left @ right

    async def inner(self, left: Matrix, right: Matrix) -> Matrix:
        """Of each row with the same row of the other."""
        return (left * right).sum(1)

    async def invert(self, matrix: Matrix) -> tuple[Matrix, Matrix]:
        """For eigenvalues below one: the inverse, and a number that is at least 1 if there is none."""
        singular = np.linalg.eigvalsh(matrix)[0] <= _SINGULAR / len(self.exponents)
        return np.zeros_like(matrix) if singular else invert(matrix), np.array([float(singular)])

    async def show(self, *parts: Matrix) -> Floats:
        """Vectors that the result shows, end to end."""
        return np.concatenate(parts)

    async def as_shares(self, matrix: Matrix, field: Field, fraction_bits: int) -> Shared:
        agreed = await self._party.agree(matrix, 1e-6 * abs(matrix).max())
        return Shared.public(field, to_fixed(agreed, fraction_bits), fraction_bits)

    async def take_symmetric(self, label: str, triangles: Shared, extra: int = 0) -> Matrix:
        """Matrices like the information, from their upper triangles, and further divided by 4**extra."""
        exponents = moments.upper(np.add.outer(self.exponents, self.exponents)) + 2 * extra
        places = moments.symmetric(np.arange(len(exponents)))
        return (await self.take(label, triangles, exponents))[..., places]

    async def take_middle(self, triangle: Shared) -> tuple[Matrix, int]:
        """The middle of a sandwich variance, and the `extra` that brings its trace below one."""
        return await self.take_symmetric("products of residuals", triangle), 0

    async def errors(self, targets: Floats, middle: tuple[Matrix, int] | None = None) -> Floats:
        """The standard error of each row's combination of the coefficients, for a dispersion of one, or robust."""
        sizes, influences, others = await self._halves(targets, middle)
        variances = await self.show(await self.inner(influences, others))
        return np.asarray(np.ldexp(sizes * np.sqrt(np.maximum(variances, 0)), middle[1] if middle else 0))

    async def correlations(self, targets: Floats, pairs: Integers, middle: tuple[Matrix, int] | None = None) -> Floats:
        """Of the combinations in these `pairs` of rows. It also shows the variances of the rows up to those."""
        if not pairs.size:
            return np.zeros(0)
        steps = np.arange(pairs.max() + 1)
        _, influences, others = await self._halves(targets[steps], middle)
        left, right = np.hstack([[steps, steps], pairs])
        shown = await self.show((await self.product(influences, others.T))[left, right])
        return correlations_of(shown[: len(steps)], shown[len(steps) :], pairs)

    async def _halves(self, targets: Floats, middle: tuple[Matrix, int] | None) -> tuple[Floats, Matrix, Matrix]:
        """The size of each row, and two matrices whose rows' inner products are the covariances, in those units."""
        rows = np.ldexp(targets, -self.exponents)
        sizes = np.maximum(abs(rows).sum(axis=1), np.finfo(float).tiny)
        public = await self.public(rows / sizes[:, None])
        influences = await self.product(public, self.inverse)
        return sizes, influences, await self.product(influences, middle[0]) if middle else public

    async def wald(self, coefficients: Floats, middle: tuple[Matrix, int] | None = None) -> float:
        row = np.ldexp(coefficients, self.exponents)[None]
        size = abs(row).sum() or 1.0
        public = await self.public(row / size)
        score = await self.product(public, self.information)
        if middle is None:
            return float(size**2 * (await self.show(await self.inner(score, public)))[0])
        inverse, _ = await self.invert(middle[0])
        (statistic,) = await self.show(await self.inner(await self.product(score, inverse), score))
        return math.ldexp(size**2 * statistic, -2 * middle[1])


class Anchor:
    """The inverse from a fit's last round. The next matrix is often near that one, and then costs less."""

    def __init__(self) -> None:
        self._inverse: Shared | None = None

    def keep(self, inverse: Shared, exponents: Integers) -> None:
        self._inverse, self._exponent = inverse if len(inverse) <= _LARGEST_ANCHOR else None, int(exponents[0])

    async def nearby(self, algebra: LinearAlgebra, matrix: Shared, exponents: Integers) -> tuple[Shared, Shared] | None:
        """As `LinearAlgebra.nearby`. The exponents may differ from the anchor's by a constant."""
        if self._inverse is None or not 0 <= (shift := int(exponents[0]) - self._exponent + 1) <= 2:
            return None
        other = (self._inverse * 4**shift).halved(2)
        return await algebra.nearby(matrix, await algebra.product(other) if shift != 1 else self._inverse)


class SecretCurvature(Curvature):
    """Made in two stages, since a trial point may be rejected once its `trace` and deviance are opened."""

    def __init__(self, party: Party, score: Shared, information: Shared, entries: Bools, reach: Floats) -> None:
        """`information` holds the `entries` of a matrix whose diagonal is about `reach` squared, up to a factor."""
        self._party, self._algebra = party, LinearAlgebra(party.engine, score.field)
        self._sums, self._entries, self.exponents = (score, information), entries, half_exponent(reach * reach)
        self.trace = self._trace(information, entries)
        # A term's levels have no entries among themselves, and `inverse` makes use of the longest such run.
        lone = np.flatnonzero(~np.diag(entries, 1))
        run = max(np.split(lone, np.flatnonzero(np.diff(lone) > 1) + 1), key=len)
        self._apart = slice(run[0], run[-1] + 2) if run.size else slice(0, 0)

    def _trace(self, values: Shared, entries: Bools) -> Shared:
        """A sum to which everybody contributes."""
        rows, columns = np.nonzero(entries)
        return divided(values[None, rows == columns], 2 * self.exponents).sum(1)

    def scale(self, trace: float) -> None:
        self.diagonal = np.ldexp(trace / len(self.exponents), 2 * self.exponents)
        """An estimate of the information's."""
        self.exponents = self.exponents + half_exponent(trace)

    async def _load_information(self) -> None:
        self.information = await self._algebra.load(self._sums[1], self._entries, self.exponents)

    async def solve(self, deviance: float, with_fall: bool, anchor: Anchor | None = None) -> Shared:
        """Newton's step, the fall in deviance that it promises, and whether there is none. See `read_step`."""
        # The score is seldom much above the root of the deviance.
        self._unit, algebra = int(half_exponent(abs(deviance))), self._algebra
        await self._load_information()
        score = (await self.take("", self._sums[0], self.exponents + self._unit))[None]
        near = anchor and await anchor.nearby(algebra, self.information, self.exponents)
        self.score = score.halved(-self._unit)
        self.inverse = near[0] if near else await algebra.inverse(self.information, self._apart)
        if anchor:
            anchor.keep(self.inverse, self.exponents)
        step = await self.product(score, self.inverse)
        answers = concatenate([step[0], await self.inner(step, score) * int(with_fall)])
        singularity = (await algebra.singularity(self.inverse)).with_fraction_bits(_OPENED_BITS)
        return concatenate([await algebra.rescale(answers, _OPENED_BITS, algebra.high), singularity])

    def read_step(self, opened: Floats) -> tuple[Floats, float] | None:
        if opened[-1] >= 1:
            return None
        return np.ldexp(opened[:-2], self._unit - self.exponents), math.ldexp(max(opened[-2], 0), 2 * self._unit)

    async def capped(self, cap: float) -> Floats:
        """The information with its eigenvalues cut off at `cap`, for coordinates that are all of one scale."""
        own, size = math.ldexp(cap, -2 * int(self.exponents[0])), len(self.exponents)
        if own * 16 >= 1 or not self.diagonal[0] > 0:
            return np.zeros((size, size))
        await self._load_information()
        return cap * await capped_share(self._party, self._algebra, self.information, own)

    async def take(self, label: str, sums: Shared, exponents: Integers) -> Shared:
        return await self._algebra.rescale(divided(sums, exponents), self._algebra.precision, _LARGEST_SCORE_BITS)

    async def public(self, values: Floats) -> Shared:
        return self._algebra.public(await self._party.agree(values, 1e-9 * abs(values).max()))

    async def product(self, left: Shared, right: Shared) -> Shared:
        return await self._algebra.product(left @ right)

    async def inner(self, left: Shared, right: Shared) -> Shared:
        return await self._algebra.product((left * right).sum(1))

    async def invert(self, matrix: Shared) -> tuple[Shared, Shared]:
        inverse = await self._algebra.inverse(matrix)
        return inverse, (await self._algebra.singularity(inverse)).with_fraction_bits(self._algebra.precision)

    async def show(self, *parts: Shared) -> Floats:
        finished = await self._algebra.finish(concatenate(parts), _OPENED_BITS, self._algebra.high)
        return await open_floats(self._party, "errors and tests", finished)

    async def as_shares(self, matrix: Shared, field: Field, fraction_bits: int) -> Shared:
        return await self._algebra.rescale(matrix, fraction_bits, self._algebra.high)

    async def take_middle(self, triangle: Shared) -> tuple[Shared, int]:
        whole = np.triu(np.ones(self._entries.shape, np.bool_))
        (trace,) = await open_floats(self._party, "errors and tests", self._trace(triangle, whole))
        return await self.take_symmetric("", triangle, extra := int(half_exponent(trace))), extra


async def capped_share(
    party: Party, algebra: LinearAlgebra, matrix: Shared, cap: float, apart: slice = slice(0, 0)
) -> Floats:
    """The identity, unless columns are nearly aliased. In those directions, the matrix over `cap`."""
    short, identity = await algebra.shortfall(matrix, cap, apart), np.eye(len(matrix))
    if short is None:
        return identity
    share = identity - moments.symmetric(
        await open_floats(party, "aliased columns", short[np.triu_indices(len(short))])
    )
    return np.where(abs(share) > _TRUNCATION, share, 0.0)
