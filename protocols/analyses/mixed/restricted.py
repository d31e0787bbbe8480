"""What REML adds to the deviance, log det A for A = X′V⁻¹X, and its slopes, without opening A.

Scale A to have eigenvalues below one, and let E = I − A. Then A⁻¹ is the product of I + E^(2^k) over k. Each factor has
eigenvalues from 1 to 2, where a short Chebyshev series gives the logarithm, and so log det is a sum of traces.
"""

from __future__ import annotations

import math

import numpy as np

from protocols.arrays import Floats
from protocols.job.party import Party
from protocols.models.curvature import half_exponent, open_floats
from protocols.mpc.linear import LinearAlgebra, divided
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.encoding import to_fixed

LABEL = "REML's penalty"
_SQUARINGS = 35  # enough for the smallest eigenvalue that the optimiser accepts
_DEGREE = 10
_RATIO = 3 - 2 * math.sqrt(2)  # of one term of the series to the last
_OPENED_BITS = 56


async def penalty(party: Party, matrix: Shared, falls: Shared, reach: Floats) -> tuple[float, Floats]:
    """Of a matrix whose diagonal goes with `reach` squared. And the trace of its inverse times each of `falls`."""
    steps = np.arange(len(matrix))
    (trace,) = await open_floats(
        party, LABEL, divided(matrix[None, steps, steps], 2 * half_exponent(reach * reach)).sum(1)
    )
    return await _open(party, LABEL, matrix, falls, reach, trace * 1.001, matrix[0, :1] * 0)


async def log_determinant(party: Party, label: str, matrix: Shared, reach: Floats, trace: float, plus: Shared) -> float:
    """Opens it only with `plus` added. `trace` is a bound."""
    return (await _open(party, label, matrix, matrix[None][:0], reach, trace, plus))[0]


async def _open(
    party: Party, label: str, matrix: Shared, falls: Shared, reach: Floats, trace: float, plus: Shared
) -> tuple[float, Floats]:
    algebra, size = LinearAlgebra(party.engine, matrix.field), len(matrix)
    exponents, steps = half_exponent(reach * reach) + half_exponent(trace), np.arange(size)
    scaled = await algebra.product(divided(concatenate([matrix[None], falls]), np.add.outer(exponents, exponents)))

    identity = algebra.public(np.eye(size))
    powers, inverse = [identity - scaled[0]], identity
    for _ in range(_SQUARINGS):
        both = await algebra.product(concatenate([powers[-1], inverse]) @ powers[-1])
        powers, inverse = [*powers, both[:size]], inverse + both[size:]

    # T(i + j) = 2 T(i) T(j) − T(i − j) gives the first half of the polynomials, and the traces of them all.
    first = stack(powers[:-1]) * 2 - identity
    basis = [first * 0 + identity, first]
    for _ in range(_DEGREE // 2 - 1):
        basis.append(await algebra.product(basis[-1] @ first) * 2 - basis[-2])
    orders = range(1, _DEGREE + 1)
    products = concatenate([(basis[(n + 1) // 2] * basis[n // 2]).reshape(1, first.size).sum(1) for n in orders])
    lower = concatenate([basis[n % 2][:, steps, steps].reshape(1, _SQUARINGS * size).sum(1) for n in orders])
    with_falls = (scaled[1:] * inverse).reshape(len(falls), size * size).sum(1)
    found = await algebra.product(concatenate([products, with_falls]))
    traces, slopes = found[:_DEGREE], found[_DEGREE:]
    terms = np.array([-2 * math.prod([-_RATIO] * n) / n for n in orders])
    series = ((traces * 2 - lower) * to_fixed(terms, algebra.precision))[None].sum(1).halved(algebra.precision)
    answers = concatenate(
        [series.with_fraction_bits(plus.fraction_bits) - plus, slopes.with_fraction_bits(plus.fraction_bits)]
    )
    opened = await open_floats(party, label, await algebra.finish(answers, _OPENED_BITS, algebra.high))
    return math.log(4) * exponents.sum() + _SQUARINGS * size * math.log(4 * _RATIO) - opened[0], opened[1:]
