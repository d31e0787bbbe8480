"""Products of large matrices through their remainders by many small primes: a residue number system.

Long multiplication takes the square of the number of digits. Modulo primes of about 22 bits, it takes one product of
floats for each prime, and a sum of such products is still exact. The Chinese remainder theorem then gives the whole
sum x back: with M the product of the primes, and y the remainder of x·q/M by a prime q, x is Σ y·M/q less a multiple
of M. Since x is far below M, that multiple is the integer nearest Σ y/q. Both conversions are matrix products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from protocols.arrays import Array, Floats

_PRIME_BITS = 23
_OFFSET = 1 << 45  # above any sum of remainders times digits, so that no limb is negative
_NUMBERS_AT_ONCE = 1 << 15  # so that the work stays in the processor's cache
_FEWEST_ROWS = 16
LONGEST_INNER = (1 << 11) - 1


class ResidueSystem:
    """For integers of so many 32-bit `limbs`. The results are right up to a multiple of `modulus`."""

    def __init__(self, modulus: int, limbs: int, prime_bits: int) -> None:
        primes, whole, candidate = [], 1, (1 << prime_bits) + 1
        while whole.bit_length() < 64 * limbs + 58 - 2 * prime_bits:
            # Being coprime is all that the theorem asks.
            if math.gcd(candidate := candidate - 2, whole) == 1:
                primes.append(candidate)
                whole *= candidate
        self.size, self._primes = len(primes), np.array(primes, float)[:, None]
        self._inverses = 1 / self._primes
        powers = np.array([[pow(2, 16 * at, prime) for at in range(2 * limbs)] for prime in primes])
        scales = np.array([[pow(whole // prime, -1, prime)] for prime in primes])
        self._powers = powers.astype(float), powers * scales % self._primes
        offsets = sum(_OFFSET << 16 * at for at in range(2 * limbs))
        rows = [*(whole // prime for prime in primes), -whole, -offsets]
        data = b"".join((each % modulus).to_bytes(4 * limbs, "little") for each in rows)
        digits = np.frombuffer(data, "<u2").reshape(len(rows), -1).astype(float)
        digits[-1] += _OFFSET
        self._halves = digits[:, ::2].copy(), digits[:, 1::2].copy()

    def _centred(self, values: Floats, out: Floats) -> Floats:
        multiples = values * self._inverses
        np.rint(multiples, out=multiples)
        multiples *= self._primes
        np.subtract(values, multiples, out=out)
        return out

    def remainders(self, digits: Array, *, scaled: bool) -> Floats:
        """By prime, of integers whose digits lie on the last axis. One factor of each product must be `scaled`."""
        length = digits.shape[-1]
        sums = self._powers[scaled][:, :length] @ digits.reshape(-1, length).astype(np.float64).T
        return self._centred(sums, sums).reshape(self.size, *digits.shape[:-1])

    def limbs(self, products: Floats) -> Array:
        """A row for each sum of products of remainders, with its carries still to be made."""
        products = products.reshape(self.size, -1)
        rows = np.empty((self.size + 2, products.shape[1]))
        np.rint(self._inverses.T @ self._centred(products, rows[:-2]), out=rows[-2:-1])
        rows[-1] = 1
        limbs: Array = (rows.T @ self._halves[1]).astype(np.int64)
        limbs <<= 16
        limbs += (rows.T @ self._halves[0]).astype(np.int64)
        return limbs


_system = functools.cache(ResidueSystem)


def pays(height: int, inner: int, width: int, element_bytes: int) -> bool:
    """Whether the products saved outweigh the conversions of both factors and of the result."""
    return height * inner * width * element_bytes > 360 * (inner * (height + width) + 2 * height * width)


def inner_products(modulus: int, left: Array, right: Array) -> Iterator[Array]:
    """Of the rows of two stacks of matrices of elements. Gives the `limbs` of the results in order, in pieces."""
    (count, height, inner), width = left.shape, right.shape[1]
    left, right = (each.ravel().view("<u2").reshape(*each.shape, -1) for each in (left, right))
    # A sum of so many products of remainders must stay below 2**52.
    system = _system(modulus, left.shape[-1] // 2, min((54 - inner.bit_length()) // 2, _PRIME_BITS))
    rows_at_once = max(_NUMBERS_AT_ONCE // (system.size * max(inner, width)), _FEWEST_ROWS)
    at_once = max(rows_at_once // max(height, width), 1)
    for first in range(0, count, at_once):
        columns = system.remainders(right[first : first + at_once], scaled=True).swapaxes(-1, -2)
        for top in range(0, height, rows_at_once):
            rows = system.remainders(left[first : first + at_once, top : top + rows_at_once], scaled=False)
            yield system.limbs(rows @ columns)
