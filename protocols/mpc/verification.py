"""Catches a party that cheats in a product, and keeps every opening sealed unless nobody has.

**What a cheat can do.** The engine multiplies by opening a masked product to all. A cheat can add an error of its
choice to the opened value, or show different values to different parties. The second is caught by comparing digests of
all that was opened, the *transcript*. The first is what this module is for.

**The check** is that of Chida et al. (2018), in which each value comes with a tag: its multiple by a secret key α. Here
tags are made only for the factors of a product, in the same hop as the product, under a key that is fresh for that hop
and never opened. Let z = P(x) be the claimed products, where P is linear in the tagged factors x, and let x′ = αx be
the claimed tags. Two more random secrets β and u get tags β′ and u′. With public random vectors ρ and σ, the *residue*

    T  =  α·ρz − ρP(x′)  +  β·(σx′ + u′) − β′·(σx + u)

is zero if nobody cheated, and each party can work out an additive share of it alone. With errors e, δ, η and υ in z,
x′, β′ and u′, it is α·ρe + β·(σδ + υ) − η·u, plus terms in which α, β and u do not occur. Those three are uniform and
secret. So after any error T is uniform, whatever the data are: a wrong tag fails even where its cofactor is zero, and
an abort tells nothing. ρ and σ are drawn from the transcript (Fiat and Shamir, 1986), which fixes the errors first.
Residues of different hops are independent, and are simply added. A product that must be zero is not opened at all: its
z is taken as zero, so any other value is an error e.

**The seal.** T is never opened. Instead each opening is a conditional disclosure of secrets (Gertner et al., 2000).
Each sender has a *lock*: a number that is zero if T is. The parties hide their shares of it under a fresh sharing of
zero. All but the sender publish theirs, and the sender encrypts its message under a hash of its own. The published
shares give that key only with the lock. The sharing of zero is drawn from the transcript too, so it adds up only if all
honest parties have the same one. After any cheat, then, nobody can read an honest party's message, and every honest
party aborts when it fails to.

**A cheat is a sender too,** and holds the one share of its own lock that is not published. That lock must not give the
others away, or the cheat could read every message and, speaking last, publish shares that cancel its error.

- With t = 1 every lock is T itself, and has one more share, its *veil*, which all but the sender draw from their key.
  A check then takes no hop of its own.
- With t > 1 a second cheat would know the veil. So the engine first shares T at degree t, which costs one hop, and each
  lock is T times a secret random number of its own.

**The narrow field** has too few elements for this. There α, β, u, ρ and σ lie in its extension of degree four, which
has 2**124, so a tag has four coordinates. Long arrays save half of that with a *short key*, whose last two coordinates
are zero. A short key could be found by search, so the next lock takes the hop of t > 1, and is four secret random
combinations of the coordinates of T. A cheat then has one guess at the key in each lane, right once in 2**62. With
t > 1 that hop is taken anyway, and all keys are short.

**Assumptions.** The hashes are treated as random oracles, the factors are proper shares of degree t, and the modulus
has no small prime factor. Modulo a number that has one, honest runs still pass, but the check is only as strong as that
factor is large.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from protocols.arrays import Array
from protocols.mpc.prss import KEY_BYTES, SPARE_BYTES, PseudorandomMasks, key_stream
from protocols.mpc.shared import Product, Shared
from protocols.sharing.field import FIELDS, Field, WeightedTerms

DIGEST_BYTES = 32
_ROOT = (0, 1, 0, 0)  # the coordinates of an extension field are those of its powers
_SHORT_KEY = 2
_MOST_UNDER_A_LONG_KEY = 1024
_NONCE = bytes(12)  # each key seals one message
_TAG_BYTES = 16


class ProductCheck:
    """The check of one hop's products."""

    def __init__(
        self, product: Product, zeros: Sequence[Product], masks: PseudorandomMasks, *, hop_is_due: bool
    ) -> None:
        """`hop_is_due` says that the next lock will take a hop whatever this key is."""
        self._field = own = product.field
        self._products, degree = (product, *zeros), own.degree
        self._factors = dict.fromkeys(factor for each in self._products for factor in each._factors)
        self._size = sum(each.size for each in self._factors)
        self.short = own.narrow and (hop_is_due or max(self._size, product.size) > _MOST_UNDER_A_LONG_KEY)
        drawn, coordinates = masks.scalars(own, 3 * degree), _SHORT_KEY if self.short else degree
        self._key = drawn[:coordinates] + [0] * (degree - coordinates)
        self._blinds = drawn[degree : 2 * degree], drawn[2 * degree :]
        blind_tags = [each for blind in self._blinds for each in own.extended_product(self._key, blind)]
        scalars = own.array([*drawn[:coordinates], *blind_tags])
        self._key_elements, self._blind_tags = scalars[:coordinates, None], scalars[coordinates:]
        self._tagged = own.concatenate([each._shares.reshape(-1) for each in self._factors] or [scalars[:0]])

    def tags(self) -> Array:
        """Flat shares of degree 2t: each coordinate of x′, and then β′ and u′."""
        own = self._field
        return own.concatenate([*(own.multiply(self._tagged, each) for each in self._key_elements), self._blind_tags])

    def residue(self, products: WeightedTerms, tags: Array, transcript: bytes) -> list[int]:
        """Shares of T at degree 2t, from the flat shares of degree t that the products and `tags` have become."""
        own, draw, key, (beta, u) = self._field, key_stream(transcript), self._key, self._blinds
        x_tags = tags[: -2 * own.degree].reshape(len(self._key_elements), self._size)
        beta_tag, u_tag = own.integers(tags[-2 * own.degree :]).reshape(2, -1).tolist()
        again = [self._with_tags(*each) for each in zip(self._key_elements, x_tags, strict=True)]
        by_rho = own.random_sums([*again, *(elements for _, elements in products)], draw)
        x, *by_sigma = own.random_sums([self._tagged, *x_tags], draw)
        of_terms = zip(products, by_rho[len(again) :], strict=True)
        z, times = _added(*([weight * each for each in sums] for (weight, _), sums in of_terms)), own.extended_product

        def joined(coordinates: Sequence[list[int]]) -> list[int]:
            return functools.reduce(lambda higher, each: _added(times(higher, _ROOT), each), coordinates[::-1])

        plus = _added(times(key, z), times(beta, _added(joined(by_sigma), u_tag)))
        minus = _added(joined(by_rho[: len(again)]), times(beta_tag, _added(x, u)))
        return [one - other for one, other in zip(plus, minus, strict=True)]

    def _with_tags(self, key: Array, flat: Array) -> Array:
        tags: dict[Shared | None, Array] = {None: key.reshape(())}
        start = 0
        for factor in self._factors:
            tags[factor] = flat[start : (start := start + factor.size)].reshape(factor.shape)
        return self._field.concatenate([each._with_tags(tags.__getitem__).reshape(-1) for each in self._products])


def _added(*vectors: Sequence[int]) -> list[int]:
    return [*map(sum, zip(*vectors, strict=True))]


@dataclass
class Ledger:
    """What one lane has done that no seal has confirmed yet."""

    transcript: bytes = bytes(DIGEST_BYTES)
    residues: dict[Field, list[int]] = field(default_factory=dict)
    """Additive shares of values that must be zero."""
    short_key: bool = False
    """Whether any of them was made under one."""
    settled: bool = True

    def record(self, *opened: bytes) -> None:
        digest = hashlib.sha256(self.transcript)
        for each in opened:
            digest.update(len(each).to_bytes(8))
            digest.update(each)
        self.transcript, self.settled = digest.digest(), False

    def add(self, own: Field, residues: Sequence[int]) -> None:
        both = zip(self.residues.get(own) or [0] * len(residues), residues, strict=True)
        self.residues = self.residues | {own: [(one + other) % own.modulus for one, other in both]}

    def clear(self) -> None:
        self.residues, self.short_key, self.settled = {}, False, True

    def fork(self) -> Ledger:
        """For a new lane, whose openings may rest on all that came before."""
        return replace(self)

    def join(self, other: Ledger) -> None:
        if not other.settled:
            self.record(other.transcript)
        self.short_key |= other.short_key
        for own, residues in other.residues.items():
            self.add(own, residues)


class Seal:
    """For one hop, in which every party sends all others the same message."""

    def __init__(
        self,
        locks: Mapping[Field, Sequence[Sequence[int]]],
        transcript: bytes,
        masks: PseudorandomMasks,
        position: int,
        parties: int,
    ) -> None:
        """`locks` has this party's summands, by field and sender."""
        locks = locks or {FIELDS[1]: [[0]] * parties}
        self._position, self._fields = position, [own for own, by_sender in locks.items() for _ in by_sender[0]]
        self._width = sum(own.width for own in self._fields)
        self._shares = [[value for each in locks.values() for value in each[sender]] for sender in range(parties)]
        """By sender, this party's shares of the lock."""
        lengths = [own.width + SPARE_BYTES for own in self._fields]
        for sign, draw in masks.pair_streams(parties):
            pads, start = hashlib.shake_256(draw(KEY_BYTES) + transcript).digest(parties * sum(lengths)), 0
            for shares in self._shares:
                for at, length in enumerate(lengths):
                    shares[at] += sign * int.from_bytes(pads[start : (start := start + length)])
        self._veils: dict[int, list[int]] = {}
        for holders, draw in masks.streams().items():
            sender, *accomplices = (each for each in range(parties) if each not in holders)
            if not accomplices:
                self._veils[sender] = veil = [int.from_bytes(draw(length)) for length in lengths]
                if position == holders[0]:
                    self._shares[sender] = [one + other for one, other in zip(self._shares[sender], veil, strict=True)]
        self.overhead = parties * self._width + _TAG_BYTES

    def _written(self, values: Sequence[int]) -> bytes:
        return b"".join(
            (each % own.modulus).to_bytes(own.width) for own, each in zip(self._fields, values, strict=True)
        )

    def _cipher(self, shares: Sequence[int]) -> AESGCM:
        return AESGCM(hashlib.sha256(self._written(shares)).digest())

    def close(self, payload: bytes) -> bytes:
        """This party's shares for every other sender, zeros in place of its own, and the encrypted payload."""
        self._own = payload
        published = b"".join(
            bytes(self._width) if sender == self._position else self._written(shares)
            for sender, shares in enumerate(self._shares)
        )
        return published + self._cipher(self._shares[self._position]).encrypt(_NONCE, payload, published)

    def open(self, messages: Sequence[bytes]) -> list[bytes] | None:
        """Every party's payload, from what `close` gave each. None if a residue is not zero."""
        try:
            return [self._own if at == self._position else self._read(messages, at) for at in range(len(messages))]
        except InvalidTag:
            return None

    def _read(self, messages: Sequence[bytes], sender: int) -> bytes:
        missing = list(self._veils.get(sender) or [0] * len(self._fields))
        for message in (*messages[:sender], *messages[sender + 1 :]):
            start = sender * self._width
            for at, own in enumerate(self._fields):
                missing[at] -= int.from_bytes(message[start : (start := start + own.width)])
        sealed, cut = memoryview(messages[sender]), len(messages) * self._width
        return self._cipher(missing).decrypt(_NONCE, sealed[cut:], sealed[:cut])
