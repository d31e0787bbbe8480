"""The sign of a shared integer.

`is_negative` takes a wide value and keeps the sign secret. The value is opened under a mask that is a sum of integers,
one from each key, and an adder in the narrow field takes the mask off again, bit by bit. This is the use of edaBits
(Escudero et al., 2020). The adder has t + 1 addends. Each of the first t parties adds up the integers of the keys of
which it is the first holder, and deals the bits of that sum. One key is then left. Its holders add the opened value to
their integer, and share the bits with no message.

A dealer may lie. So it also deals the carries between *windows* of its sum, which are short enough not to wrap in the
narrow field. The holders of each key share the windows of their integer with no message. If all that was dealt is bits,
and each window adds up, the sum is right. The engine checks both along with the adder's first products, as products
that must be zero. They involve only what the dealer knows, so a failure tells it nothing.

`Signs` takes narrow values and opens their signs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from protocols.arrays import Array, Bools, Integers
from protocols.mpc.adder import carry_out, two_addends
from protocols.mpc.engine import Engine
from protocols.mpc.prss import Holders
from protocols.mpc.shared import Product, Shared, concatenate, stack
from protocols.sharing.field import NARROW, STATISTICAL_BITS, Field, Shape

_SHIFTS = np.arange(NARROW.bits)[:, None]
_PLACES = NARROW.bits + 1
_BITS_AT_ONCE = 1 << 21
_WINDOW_BITS = NARROW.bits - 1  # with its carries


class _NumberGates:
    """Bits as the numbers 0 and 1 of the narrow field."""

    def __init__(self, engine: Engine, zeros: Sequence[Product] = ()) -> None:
        """`zeros` are checked with the first products."""
        self._engine, self._zeros = engine, zeros

    async def both(self, left: Shared, right: Shared) -> Shared:
        zeros, self._zeros = self._zeros, ()
        return await self._engine.reduce(left * right, zeros)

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


async def is_negative(engine: Engine, values: Shared, bits: int, field: Field = NARROW) -> Shared:
    """Shares of 1 or 0 in `field`, for values strictly between ±2**bits.

    With three parties it takes 2 + log₂(bits + 1) hops, and for a wide field one opening more.
    """
    keys, width = len(engine.masks.holder_sets), bits + 1
    if (keys + 1) << width + STATISTICAL_BITS > values.field.modulus:
        raise ValueError("the field has no room for the mask")
    flat, step = values.reshape(values.size), max(_BITS_AT_ONCE // (keys * width), 1)
    signs = [await _signs(engine, flat[at : at + step], width, field) for at in range(0, flat.size or 1, step)]
    return concatenate(signs).reshape(*values.shape)


async def _signs(engine: Engine, values: Shared, width: int, field: Field) -> Shared:
    """For a wide field, each key flips the sign at random. It is opened so, and flipped back in that field."""
    if field == NARROW:
        return await _top_bit(engine, values, width, {})
    flips = _known_bits(engine, values.size)

    async def flipped() -> Array:
        return await engine.reveal("masked", await _top_bit(engine, values, width, flips))

    opened, mask = await engine.together(flipped, lambda: xor_of_known_bits(engine, field, flips, values.size))
    signs: Shared = mask * (1 - 2 * opened) + opened
    return signs


async def _top_bit(engine: Engine, values: Shared, width: int, flips: Mapping[Holders, Array]) -> Shared:
    """Of the values modulo 2**width."""
    field, masks, last = values.field, engine.masks, engine.masks.holder_sets[-1]
    known = masks.bounded(field, values.size, width + STATISTICAL_BITS)
    windows = _windows(width, sum(holders[0] == 0 for holders in masks.holder_sets))

    def cut(holders: Holders, elements: Array) -> Integers:
        parts = windows.of(field, elements)
        if flips:
            parts[-1] ^= flips[holders].astype(np.int64) << windows.lengths[-1] - 1
        return parts

    above_zero = (len(masks.holder_sets) << width + STATISTICAL_BITS) + (1 << width)
    masked = values + Shared(field, field.combine(masks.shares(field, known, -1), above_zero))
    parts = {holders: cut(holders, each) for holders, each in known.items() if holders != last}
    opened, (addends, zeros) = await engine.together(
        lambda: engine.reveal("masked", masked), lambda: _dealt_sums(engine, windows, parts, values.size)
    )
    own = (
        windows.bits(cut(last, field.combine([(1, field.array(opened)), (1, known[last])]))) if last in known else None
    )
    addends.append(engine.known_to(last, NARROW, own, (width, values.size)))
    if len(addends := await two_addends(gates := _NumberGates(engine, zeros), addends)) == 1:
        return addends[0][-1]
    propagate, generate = await gates.half_add(*addends)
    # The top place turns the carry y into p + (1 − 2p)y, which is p ⊕ y.
    top = propagate[-1:]
    return await carry_out(gates, concatenate([generate[:-1], top]), concatenate([propagate[:-1], 1 - 2 * top]))


class _Windows:
    """Cuts numbers of `width` bits so that a window's sum over so many `terms` fits the narrow field."""

    def __init__(self, width: int, terms: int) -> None:
        self.width, self._carry_bits = width, (terms - 1).bit_length()
        self._length = length = _WINDOW_BITS - self._carry_bits
        self.lengths = np.diff([*range(0, width, length), width])
        count, places = len(self.lengths), np.arange(width)
        self._owners, self._shifts = places // length, (places % length)[:, None]
        carries = np.diag(1 << self.lengths) - np.eye(count, k=-1, dtype=np.int64)
        self.weights = np.hstack(
            [
                (self._owners == np.arange(count)[:, None]) << self._shifts.T,
                np.kron(carries, 1 << np.arange(self._carry_bits)),
            ]
        )
        """Turns what `bits_and_carries` gives back into the sums of the windows."""

    def of(self, field: Field, elements: Array) -> Integers:
        """Row i holds window i of each element."""
        shifted = [field.to_bytes(field.shifted(elements, start)) for start in range(0, self.width, self._length)]
        words = np.frombuffer(b"".join(shifted), "<u4").reshape(len(shifted), len(elements), field.width // 4)
        return words[..., 0] & (1 << self.lengths[:, None]) - 1

    def bits(self, windows: Integers) -> Integers:
        return windows[self._owners] >> self._shifts & 1

    def bits_and_carries(self, sums: Integers) -> Integers:
        """The bits of the whole sum, and then those of the carry out of each window."""
        totals = sums.copy()
        for at in range(1, len(totals)):
            totals[at] += totals[at - 1] >> self._length
        carries = totals[:, None] >> (self.lengths[:, None] + np.arange(self._carry_bits))[..., None] & 1
        return np.concatenate([self.bits(totals), *carries])


_windows = functools.lru_cache(maxsize=256)(_Windows)


async def _dealt_sums(
    engine: Engine, windows: _Windows, parts: Mapping[Holders, Integers], size: int
) -> tuple[list[Shared], list[Product]]:
    """The bits of each dealer's sum, and products that are all zero only if those are right. One hop."""
    own = [each for holders, each in parts.items() if holders[0] == engine.position]
    to_deal = windows.bits_and_carries(np.sum(own, axis=0)) if own else None
    sums, zeros = [], []
    for dealer, dealt in enumerate(
        await engine.deal(NARROW, to_deal, (windows.weights.shape[1], size), engine.threshold)
    ):
        bits, carries = dealt[: windows.width], dealt[windows.width :]
        terms = {holders: NARROW.array(each) for holders, each in parts.items() if holders[0] == dealer}
        excess = NARROW.combine([(1, (windows.weights @ dealt)._shares), *engine.masks.shares(NARROW, terms, -1)])
        sums.append(bits)
        zeros += [bits * (bits - 1), carries * (carries - 1), Shared(NARROW, excess).as_product()]
    return sums, zeros


def _known_bits(engine: Engine, size: int) -> dict[Holders, Array]:
    """Random bits from each key that this party holds."""
    drawn = {holders: draw(-(-size // 8)) for holders, draw in engine.masks.streams().items()}
    return {holders: np.unpackbits(np.frombuffer(each, np.uint8), count=size) for holders, each in drawn.items()}


async def random_bits(engine: Engine, shape: Shape, *fields: Field) -> list[Shared]:
    """The same secret bits in each field: the XOR of one bit from each key."""
    own = _known_bits(engine, size := math.prod(shape))
    bits = await engine.together(*(functools.partial(xor_of_known_bits, engine, field, own, size) for field in fields))
    return [each.reshape(*shape) for each in bits]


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
