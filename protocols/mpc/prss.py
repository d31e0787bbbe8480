"""Shared randomness with no communication: pseudorandom secret sharing (Cramer, Damgård and Ishai, 2005).

Each set of n − t parties, its *holders*, has one key that is fresh for the job. Any t parties miss one such key. The
holders of a number share it by multiplying it with a public polynomial of degree t, which is 1 at zero, and 0 at the
t other parties. A sum of such numbers over all keys is therefore shared at degree t, and unknown to any t parties.
Nothing is sent, so nobody can deal a wrong share. Each pair of parties also has a key, for shares of zero.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from protocols.arrays import Array, Integers
from protocols.mpc.lanes import lane
from protocols.sharing.field import Field, RandomBytes, WeightedTerms

KEY_BYTES = 32
SPARE_BYTES = 16
"""So many random bytes more than an element has make it uniform under any modulus."""
Holders = tuple[int, ...]
_ZEROS = memoryview(bytes(1 << 24))  # never written, so it takes no memory


class Lagrange(Protocol):
    """See `weights.lagrange`."""

    def __call__(self, modulus: int, points: tuple[int, ...], at: int, *, binary: bool = False) -> Sequence[int]: ...


class Mask(NamedTuple):
    """Secret numbers in two forms, each as terms to add up."""

    shares: WeightedTerms
    summand: WeightedTerms
    """Those of the first t + 1 parties add up to the numbers. Only a sharing of zero makes them fit to be sent."""


def key_stream(key: bytes, number: int = 0) -> RandomBytes:
    """AES in counter mode. Each number gives a stream of its own."""
    cipher = Cipher(algorithms.AES(key), modes.CTR(number.to_bytes(8) + bytes(8))).encryptor()

    def draw(length: int) -> bytes:
        return cipher.update(_ZEROS[:length] if length <= len(_ZEROS) else bytes(length))

    return draw


class PseudorandomMasks:
    def __init__(self, position: int, parties: int, threshold: int, lagrange: Lagrange) -> None:
        self._position, self._parties, self._lagrange = position, parties, lagrange
        self.holder_sets = list(itertools.combinations(range(parties), parties - threshold))
        groups = {*self.holder_sets, *itertools.combinations(range(parties), 2)}
        self._groups = sorted(group for group in groups if position in group)
        self._own_sets = [holders for holders in self.holder_sets if position in holders]
        self._keys = {group: os.urandom(KEY_BYTES) for group in self._groups if group[0] == position}
        self._lanes: dict[int, dict[Holders, RandomBytes]] = {}
        self._weights: dict[tuple[int, Holders], tuple[int, int, int]] = {}

    def _dealt(self, dealer: int, recipient: int) -> list[Holders]:
        return [group for group in self._groups if group[0] == dealer and recipient in group]

    def keys_for(self, recipient: int) -> bytes:
        return b"".join(self._keys[group] for group in self._dealt(self._position, recipient))

    def accept_keys(self, dealer: int, keys: bytes) -> bool:
        """Whether they are as many as they should be."""
        dealt = self._dealt(dealer, self._position)
        self._keys |= {group: keys[KEY_BYTES * at : KEY_BYTES * (at + 1)] for at, group in enumerate(dealt)}
        return len(keys) == KEY_BYTES * len(dealt)

    def fingerprint(self, other: int) -> bytes:
        """Of the keys that this party and another should both hold."""
        return hashlib.sha256(b"".join(self._keys[group] for group in self._groups if other in group)).digest()

    def _streams(self) -> dict[Holders, RandomBytes]:
        if (number := lane.get()) not in self._lanes:
            self._lanes[number] = {group: key_stream(self._keys[group], number) for group in self._groups}
        return self._lanes[number]

    def streams(self) -> dict[Holders, RandomBytes]:
        """For each set of holders that this party is in. They run on through a lane, so all holders must draw alike."""
        streams = self._streams()
        return {holders: streams[holders] for holders in self._own_sets}

    def pair_streams(self, members: int) -> list[tuple[int, RandomBytes]]:
        """A stream with each other of the first so many parties. One of the two has the sign 1, and the other −1."""
        own, streams = self._position, self._streams()
        others = range(members) if own < members else ()
        return [(1, streams[own, each]) if own < each else (-1, streams[each, own]) for each in others if each != own]

    def weight(self, field: Field, holders: Holders) -> int:
        """This party's share of a 1 that these holders know."""
        return self._weights_of(field, holders)[0]

    def _weights_of(self, field: Field, holders: Holders) -> tuple[int, int, int]:
        """`weight`, a small factor that makes it a small integer at every party, and that integer."""
        if (key := (field.modulus, holders)) not in self._weights:
            others = [party + 1 for party in range(self._parties) if party not in holders]
            weight, factor = self._lagrange(field.modulus, (0, *others), self._position + 1)[0], math.prod(others)
            self._weights[key] = weight, factor, field.signed(weight * factor)
        return self._weights[key]

    def shares(self, field: Field, known: Mapping[Holders, Array], sign: int = 1) -> WeightedTerms:
        """Terms that add up to this party's shares of the sum of what all sets of holders know."""
        return [(sign * self.weight(field, holders), elements) for holders, elements in known.items()]

    def sum_of(self, field: Field, known: Mapping[Holders, Array]) -> Mask:
        """Of what all sets of holders know."""
        summand = [(1, elements) for holders, elements in known.items() if holders[0] == self._position]
        return Mask(self.shares(field, known), summand)

    def uniform(self, field: Field, size: int) -> Mask:
        shares, summand = [], []
        for holders, draw in self.streams().items():
            (_, factor, weight), elements = self._weights_of(field, holders), field.random((size,), draw)
            shares.append((weight, elements))
            if holders[0] == self._position:
                summand.append((factor, elements))
        return Mask(shares, summand)

    def scalars(self, field: Field, count: int) -> list[int]:
        """Shares of a few uniform elements."""
        totals, length = [0] * count, field.width + SPARE_BYTES
        for holders, draw in self.streams().items():
            weight, data = self._weights_of(field, holders)[2], draw(count * length)
            for at in range(count):
                totals[at] += weight * int.from_bytes(data[at * length : (at + 1) * length])
        return [each % field.modulus for each in totals]

    def bounded(self, field: Field, size: int, bits: int) -> dict[Holders, Array]:
        """For each key that this party holds, uniform integers below 2**bits."""
        return {holders: field.random_below(bits, (size,), draw) for holders, draw in self.streams().items()}

    def zero(self, field: Field, size: int, members: int) -> WeightedTerms:
        """Terms that add up to zero over the first so many parties, and are otherwise uniform."""
        return [(sign, field.random((size,), draw)) for sign, draw in self.pair_streams(members)]

    def permutations(self, size: int) -> list[tuple[Holders, Integers | None]]:
        """Each set of holders, with a random order that only they know."""

        def order(draw: RandomBytes) -> Integers:
            # Lots of 128 bits never tie.
            return np.lexsort(np.frombuffer(draw(16 * size), "<u8").reshape(2, size))

        own = self.streams()
        return [(holders, order(own[holders]) if holders in own else None) for holders in self.holder_sets]
