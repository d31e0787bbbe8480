"""Shamir's secret sharing ("How to share a secret", 1979). The party in position i holds f(i + 1).

The points are consecutive, so finite differences do all the work. A polynomial has degree at most t exactly when its
differences of order t + 1 vanish. That rule checks the spare shares, and extends the shares back to f(0).
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence

from protocols.arrays import Array
from protocols.errors import Aborted, ProtocolError
from protocols.sharing.field import Field, RandomBytes


def split(field: Field, secrets: Array, degree: int, parties: int, draw: RandomBytes = os.urandom) -> list[Array]:
    """One array of elements for each party. Any `degree` of them are independent of the secrets."""
    first = [field.combine([(1, field.random((secrets.size,), draw))]) for _ in range(degree)]
    later = later_shares(field, field.array(secrets).reshape(-1), first, parties)
    return [each.reshape(secrets.shape) for each in (*first, *later)]


def later_shares(field: Field, secrets: Array, first: Sequence[Array], parties: int) -> list[Array]:
    """Those that follow from the `first`, which must be uniform and as many as the degree."""
    values, weights = [secrets, *first], [-each for each in _difference(len(first) + 1)[1:]]
    while len(values) <= parties:
        values.append(field.combine(list(zip(weights, reversed(values), strict=False))))
    return values[len(first) + 1 :]


def recombine(
    field: Field, shares: Sequence[Array], degree: int, names: Sequence[str] = (), evidence: Mapping[str, str] = {}
) -> Array:
    """The secrets as elements, from the shares of the parties in order. Every spare share is checked."""
    if len(shares) <= degree:
        raise ProtocolError("Too few shares arrived to rebuild a value. Run the request again.")
    if not _fit(field, shares, degree):
        suspects = [names[at] for at in _strays(field, shares, degree)] if names else []
        raise Aborted.by("shares", "The parties' shares are inconsistent", suspects, evidence)
    return field.combine([(-weight, share) for weight, share in zip(_difference(degree + 1)[1:], shares, strict=False)])


def _difference(order: int) -> list[int]:
    return [(-1) ** at * math.comb(order, at) for at in range(order + 1)]


def _fit(field: Field, shares: Sequence[Array], degree: int) -> bool:
    """Whether the shares lie on polynomials of this degree."""
    weights = _difference(degree + 1)
    runs = (list(zip(weights, shares[start:], strict=False)) for start in range(len(shares) - degree - 1))
    return all(field.is_zero(field.combine(run)) for run in runs)


def _strays(field: Field, shares: Sequence[Array], degree: int) -> tuple[int, ...]:
    """The positions of the wrong shares, if that is certain: the rest must fit, and hold `degree` + 1 honest ones."""
    for count in range(1, min(len(shares) - 2 * degree - 1, degree) + 1):
        for chosen in itertools.combinations(range(len(shares)), count):
            # A factor that is zero at the chosen points hides their shares, and raises the degree by their number.
            factors = [math.prod(at - each for each in chosen) for at in range(len(shares))]
            if _fit(field, [field.combine([term]) for term in zip(factors, shares, strict=True)], degree + count):
                return chosen
    return ()
