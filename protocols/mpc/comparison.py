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

`Signs` does the same for narrow values, under a uniform mask.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from protocols.arrays import Array, Bools, Integers
from protocols.mpc.adder import carry_out, two_addends
from protocols.mpc.engine import Engine
from protocols.mpc.prss import Holders
from protocols.mpc.shared import Product, Shared, concatenate, stack
from protocols.sharing.field import NARROW, STATISTICAL_BITS, Field, Shape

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
    parts = {holders: NARROW.array(cut(holders, each)) for holders, each in known.items() if holders != last}

    def last_addend(opened: Array) -> Integers:
        return windows.bits(cut(last, field.combine([(1, field.array(opened)), (1, known[last])])))

    propagate, generate = await _unmask(engine, masked, windows, parts, last_addend)
    return await _flipped_carry(engine, generate[:-1], propagate[:-1], propagate[-1:])


class _Windows:
    """Cuts numbers of `width` bits so that a window's sum over so many `terms` fits the narrow field.

    With no terms, there is one window, and its sum is taken modulo that field's prime.
    """

    def __init__(self, width: int, terms: int | None) -> None:
        self.width, self.cyclic, self._carry_bits = width, not terms, (terms - 1).bit_length() if terms else 0
        self._length = length = _WINDOW_BITS - self._carry_bits if terms else width
        self.lengths = np.diff([*range(0, width, length), width])
        count, places = len(self.lengths), np.arange(width)
        self._owners, self._shifts = places // length, (places % length)[:, None]
        of_bits = (self._owners == np.arange(count)[:, None]) << self._shifts.T
        carries = np.diag(1 << self.lengths) - np.eye(count, k=-1, dtype=np.int64)
        self.weights = np.hstack([of_bits, np.kron(carries, 1 << np.arange(self._carry_bits))])
        """Turns what `bits_and_carries` gives back into the sums of the windows."""

    def of(self, field: Field, elements: Array) -> Integers:
        """Row i holds window i of each element."""
        shifted = [field.to_bytes(field.shifted(elements, start)) for start in range(0, self.width, self._length)]
        words = np.frombuffer(b"".join(shifted), "<u4").reshape(len(shifted), len(elements), field.width // 4)
        return np.asarray(words[..., 0] & (1 << self.lengths[:, None]) - 1)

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


async def _unmask(
    engine: Engine,
    masked: Shared,
    windows: _Windows,
    parts: Mapping[Holders, Array],
    last_addend: Callable[[Array], Integers],
) -> tuple[Shared, Shared]:
    """Opens values less their mask, and adds that again. Gives where the sum propagates a carry, and generates one.

    `parts` has the windows of the dealers' keys. The last key's holders get their bits from `last_addend(opened)`.
    """
    opened, (addends, zeros) = await engine.together(
        lambda: engine.reveal("masked", masked), lambda: _dealt_sums(engine, windows, parts, masked.size)
    )
    last, gates = engine.masks.holder_sets[-1], _NumberGates(engine, zeros)
    own = last_addend(opened) if engine.position in last else None
    addends.append(engine.known_to(last, NARROW, own, (windows.width, masked.size)))
    first, *second = await two_addends(gates, addends, cyclic=windows.cyclic)
    return await gates.half_add(first, second[0] if second else first * 0)


async def _dealt_sums(
    engine: Engine, windows: _Windows, parts: Mapping[Holders, Array], size: int
) -> tuple[list[Shared], list[Product]]:
    """The bits of each dealer's sum, and products that are all zero only if those are right. One hop."""
    own = [(1, each) for holders, each in parts.items() if holders[0] == engine.position]
    to_deal = windows.bits_and_carries(NARROW.integers(NARROW.combine(own))) if own else None
    sums, zeros, shape = [], [], (windows.weights.shape[1], size)
    for dealer, dealt in enumerate(await engine.deal(NARROW, to_deal, shape, engine.threshold)):
        bits, carries = dealt[: windows.width], dealt[windows.width :]
        terms = {holders: each for holders, each in parts.items() if holders[0] == dealer}
        excess = NARROW.combine([(1, (windows.weights @ dealt)._shares), *engine.masks.shares(NARROW, terms, -1)])
        sums.append(bits)
        zeros += [bits * (bits - 1), carries * (carries - 1), Shared(NARROW, excess).as_product()]
    return sums, zeros


async def _flipped_carry(engine: Engine, generate: Shared, propagate: Shared, flip: Shared) -> Shared:
    """The carry y out of these places, XOR a row of bits f: one more place turns y into f + (1 − 2f)y."""
    return await carry_out(_NumberGates(engine), concatenate([generate, flip]), concatenate([propagate, 1 - 2 * flip]))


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
    """Of narrow values strictly between ±2**30 (Nishide and Ohta, 2007).

    The modulus p is odd, so x is negative exactly when 2x is odd. That is opened under a uniform mask, and the adder's
    carries wrap round, since 2**31 is 1. It leaves two addends a and b, of which not both can be p. So 2x is a + b,
    less p exactly when a + b + 1 carries out, and its parity is a₀ ⊕ b₀ ⊕ that carry.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def negative(self, label: str, values: Shared) -> Bools:
        """Opens the signs, and nothing else."""
        return np.asarray(await self._engine.reveal(label, await self.secretly_negative(values)) == 1)

    async def secretly_negative(self, values: Shared) -> Shared:
        """Shares of 1 or 0. Seven hops with three parties."""
        flat, step = values.reshape(values.size), _BITS_AT_ONCE // (NARROW.bits * len(self._engine.masks.holder_sets))
        pieces = [await self._odd(flat[start : start + step] * 2) for start in range(0, flat.size, step)]
        return concatenate(pieces or [flat]).reshape(*values.shape)

    async def _odd(self, values: Shared) -> Shared:
        engine, masks, windows = self._engine, self._engine.masks, _windows(NARROW.bits, None)
        known = {holders: NARROW.random((1, values.size), draw) for holders, draw in masks.streams().items()}
        masked = values + Shared(NARROW, NARROW.combine(masks.shares(NARROW, known, -1))[0])
        last = masks.holder_sets[-1]
        parts = {holders: each for holders, each in known.items() if holders != last}

        def last_addend(opened: Array) -> Integers:
            return windows.bits(NARROW.integers(NARROW.combine([(1, NARROW.array(opened)), (1, known[last])])))

        propagate, generate = await _unmask(engine, masked, windows, parts, last_addend)
        with_one = concatenate([generate[:1] + propagate[:1], generate[1:]])
        return await _flipped_carry(engine, with_one, propagate, propagate[:1])
