"""The sign of a shared integer.

`is_negative` takes a wide value and keeps the sign secret. The value is opened under a mask that is a sum of integers,
one from each key. The holders of a key know its integer, so they share its bits in the narrow field with no message.
An adder then takes the mask off again, bit by bit. This is the use of edaBits (Escudero et al., 2020), except that
nobody deals the bits, so they need no proof. `Signs` takes narrow values and opens their signs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from protocols.arrays import Array, Bools
from protocols.mpc.adder import carry_out, top_bit_of_sum
from protocols.mpc.engine import Engine
from protocols.mpc.prss import Holders
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.field import NARROW, STATISTICAL_BITS, Field, Shape

_SHIFTS = np.arange(NARROW.bits)[:, None]
_PLACES = NARROW.bits + 1
_BITS_AT_ONCE = 1 << 21


class _NumberGates:
    """Bits as the numbers 0 and 1 of the narrow field."""

    def __init__(self, engine: Engine) -> None:
        self.both = engine.multiply

    async def differ(self, left: Shared, right: Shared) -> Shared:
        return (await self.half_add(left, right))[0]

    async def half_add(self, left: Shared, right: Shared) -> tuple[Shared, Shared]:
        both = await self.both(left, right)
        return Shared(NARROW, NARROW.combine([(1, left._shares), (1, right._shares), (-2, both._shares)])), both

    async def full_add(self, first: Shared, second: Shared, third: Shared) -> tuple[Shared, Shared]:
        partial, carry = await self.half_add(first, second)
        total, other_carry = await self.half_add(partial, third)
        return total, carry + other_carry

    def merge(self, left: Shared, right: Shared) -> Shared:
        return left + right

    def zeros_like(self, bits: Shared) -> Shared:
        return bits * 0

    def concatenate(self, parts: Sequence[Shared]) -> Shared:
        return concatenate(parts)


async def is_negative(engine: Engine, values: Shared, bits: int) -> Shared:
    """Shares of 1 or 0 in the narrow field, for values strictly between ±2**bits. About 5 + log₂(bits) hops."""
    keys, width = len(engine.masks.holder_sets), bits + 1
    if (keys + 1) << width + STATISTICAL_BITS > values.field.modulus:
        raise ValueError("the field has no room for the mask")
    flat, step = values.reshape(values.size), max(_BITS_AT_ONCE // (keys * width), 1)
    # The top bit of value + 2**bits is set exactly when the value is not negative.
    tops = [await _top_bit(engine, flat[at : at + step] + (1 << bits), width) for at in range(0, flat.size or 1, step)]
    return (1 - concatenate(tops)).reshape(*values.shape)


async def _top_bit(engine: Engine, values: Shared, width: int) -> Shared:
    field, masks, sets = values.field, engine.masks, engine.masks.holder_sets
    known = masks.bounded(field, values.size, width + STATISTICAL_BITS)
    opened = await engine.reveal("masked", values + Shared(field, field.combine(masks.shares(field, known))))
    # To subtract is to add the complement and one. The first key's holders also add the opened value, and those ones.
    own = {holders: 1 - _bits_of(field, each, width) for holders, each in known.items() if holders != sets[0]}
    if sets[0] in known:
        own[sets[0]] = _bits_of(
            field, field.combine([(1, field.array(opened)), (-1, known[sets[0]])], len(sets) - 1), width
        )
    addends = [engine.known_to(holders, NARROW, own.get(holders), (width, values.size)) for holders in sets]
    return await top_bit_of_sum(_NumberGates(engine), addends)


def _bits_of(field: Field, elements: Array, width: int) -> Array:
    """Row i holds bit i of each element."""
    data = field.to_bytes(elements)
    octets = np.frombuffer(data, np.uint8).reshape(len(elements), field.width)
    return np.unpackbits(octets, axis=1, count=width, bitorder="little").T.astype(np.int64, order="C")


async def random_bits(engine: Engine, shape: Shape, *fields: Field) -> list[Shared]:
    """The same secret bits in each field: the XOR of one bit from each key."""
    size, streams = math.prod(shape), engine.masks.streams().items()
    drawn = {holders: np.frombuffer(draw(-(-size // 8)), np.uint8) for holders, draw in streams}
    own = {holders: np.unpackbits(each, count=size) for holders, each in drawn.items()}
    return [(await xor_of_known_bits(engine, field, own, size)).reshape(*shape) for field in fields]


async def xor_of_known_bits(engine: Engine, field: Field, own: Mapping[Holders, Array], size: int) -> Shared:
    """Of the bits that each set of holders knows, as a product of signs. `own` has those of this party's sets."""
    signs = {holders: 1 - 2 * bits.astype(np.int64) for holders, bits in own.items()}
    known = [engine.known_to(holders, field, signs.get(holders), (size,)) for holders in engine.masks.holder_sets]
    (sign,) = await engine.products(stack(known))
    return (1 - sign) * ((field.modulus + 1) // 2)


class Signs:
    """Opens the signs of narrow values strictly between ±2**30, and nothing else (Nishide and Ohta, 2007).

    The modulus is odd, so x is negative exactly when 2x is odd. With c = 2x + r opened under a uniform mask whose bits
    are shared, that parity is c₀ ⊕ r₀ ⊕ (c < r).
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._at_once = _BITS_AT_ONCE // (NARROW.bits * len(engine.masks.holder_sets))
        self._stock = Shared.public(NARROW, np.zeros((_PLACES + _PLACES // 2, 0), np.int64))
        """A column for each mask: its bits, the lowest once more, and then the product of each pair of those."""

    async def prepare(self, count: int) -> None:
        """Stocks masks for this many values, so that several calls of `negative` share these hops: five, for t = 1."""
        engine = self._engine
        while (lacking := min(count, self._at_once) - self._stock.shape[1]) > 0:
            (bits,) = await random_bits(engine, (NARROW.bits, lacking), NARROW)
            places = concatenate([bits, bits[:1]])
            masks = concatenate([places, await engine.multiply(places[::2], places[1::2])])
            # All ones is the modulus itself, which would make a mask of zero twice as likely as any other.
            (all_ones,) = await engine.are_zero("masked", bits.sum(0) - NARROW.bits)
            self._stock = concatenate([self._stock, masks[:, ~all_ones]], axis=1)

    async def negative(self, label: str, values: Shared) -> Bools:
        """Six or seven hops, once prepared."""
        return np.asarray(await self._engine.reveal(label, await self.secretly_negative(values)) == 1)

    async def secretly_negative(self, values: Shared) -> Shared:
        """Shares of 1 or 0."""
        flat, step = values.reshape(values.size), self._at_once
        pieces = [await self._odd(flat[start : start + step] * 2) for start in range(0, flat.size, step)]
        return concatenate(pieces or [flat]).reshape(*values.shape)

    async def _odd(self, values: Shared) -> Shared:
        await self.prepare(values.size)
        engine, mask, self._stock = self._engine, self._stock[:, : values.size], self._stock[:, values.size :]
        opened = await engine.reveal("masked", values + (1 << _SHIFTS.ravel()) @ mask[: NARROW.bits])
        flipped = await carry_out(_NumberGates(engine), *_paired_carries(opened, mask[:_PLACES], mask[_PLACES:]))
        low = opened & 1
        return flipped * (1 - 2 * low) + low


def _paired_carries(public: Array, shared_bits: Shared, shared_pairs: Shared) -> tuple[Shared, Shared]:
    """Whether each two places of r + ~c generate a carry, and whether they pass one on. c < r when one comes out.

    A place generates a·r and propagates b·r + a, for public a and b, so two places need only their bits' product.
    The extra place on top turns the carry y into r₀ + (1 − 2r₀)y, which is r₀ ⊕ y.
    """
    bits, pairs, ones = (
        NARROW.integers(shared_bits._shares),
        NARROW.integers(shared_pairs._shares),
        np.ones_like(public),
    )
    a = np.vstack([~public >> _SHIFTS & 1, ones])
    b = np.vstack([1 - 2 * a[:-1], -2 * ones])
    low, high = slice(0, None, 2), slice(1, None, 2)
    passed_bit = b[high] * pairs + a[high] * bits[low]
    generate = a[high] * bits[high] + a[low] * passed_bit
    propagate = b[low] * passed_bit + a[low] * (b[high] * bits[high] + a[high])
    return Shared(NARROW, NARROW.array(generate)), Shared(NARROW, NARROW.array(propagate))
