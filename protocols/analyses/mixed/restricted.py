"""What REML adds to the deviance, log det A for A = X′V⁻¹X, and its slopes, without opening A.

Scale A to have eigenvalues below one, and let E = I − A. Then A⁻¹ is the product of I + E^(2^k) over k. Each factor has
eigenvalues from 1 to 2, where a short Chebyshev series gives the logarithm, and so log det is a sum of traces.
"""

from __future__ import annotations

import math

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.job.party import Party
from protocols.models.curvature import Anchor, half_exponent, open_floats
from protocols.mpc.linear import LinearAlgebra, divided
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.encoding import to_fixed

LABEL = "REML's penalty"
_SQUARINGS = 35  # enough for the smallest eigenvalue that the optimiser accepts
_DEGREE = 10
_RATIO = 3 - 2 * math.sqrt(2)  # of one term of the series to the last
_OPENED_BITS = 56


class Penalty:
    """Of the rounds of one fit. A matrix near an earlier one takes a shorter series, from that one's inverse."""

    def __init__(self) -> None:
        self._anchor, self._at_anchor = Anchor(), 0.0

    async def find(self, party: Party, matrices: Shared, reach: Floats) -> tuple[float, Floats]:
        """Of the first, whose diagonal goes with `reach` squared. And the trace of its inverse times each other."""
        algebra, steps, exponents = (
            LinearAlgebra(party.engine, matrices.field),
            np.arange(len(reach)),
            half_exponent(reach**2),
        )
        (trace,) = await open_floats(party, LABEL, divided(matrices[:1, steps, steps], 2 * exponents).sum(1))
        exponents = exponents + half_exponent(trace * 1.001)
        scaled = await algebra.product(divided(matrices, np.add.outer(exponents, exponents)))
        near = await self._anchor.nearby(algebra, scaled[0], exponents)
        inverse, logarithm = near or await _by_squaring(algebra, scaled[0])
        slopes = (scaled[1:] * inverse).sum(2).sum(1)
        answers = await algebra.finish(concatenate([logarithm.as_product(), slopes]), _OPENED_BITS, algebra.high)
        opened = await open_floats(party, LABEL, answers)
        self._anchor.keep(inverse, exponents)
        self._at_anchor = opened[0] + (self._at_anchor if near else _constant(exponents))
        return self._at_anchor, opened[1:]


async def log_determinant(party: Party, label: str, matrix: Shared, reach: Floats, trace: float, plus: Shared) -> float:
    """Opens it only with `plus` added. `trace` is a bound."""
    algebra, exponents = LinearAlgebra(party.engine, matrix.field), half_exponent(reach**2) + half_exponent(trace)
    _, logarithm = await _by_squaring(
        algebra, await algebra.product(divided(matrix, np.add.outer(exponents, exponents)))
    )
    total = await algebra.finish(logarithm.with_fraction_bits(plus.fraction_bits) + plus, _OPENED_BITS, algebra.high)
    return _constant(exponents) + float((await open_floats(party, label, total))[0])


def _constant(exponents: Integers) -> float:
    return float(math.log(4) * exponents.sum() + _SQUARINGS * len(exponents) * math.log(4 * _RATIO))


async def _by_squaring(algebra: LinearAlgebra, matrix: Shared) -> tuple[Shared, Shared]:
    """The inverse, and the log determinant but for a `_constant`."""
    size, steps = len(matrix), np.arange(len(matrix))
    identity = algebra.public(np.eye(size))
    powers, inverse = [identity - matrix], identity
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
    terms = np.array([2 * math.prod([-_RATIO] * n) / n for n in orders])
    series = (await algebra.product(products) * 2 - lower) * to_fixed(terms, algebra.precision)
    return inverse, series[None].sum(1).halved(algebra.precision)
