"""Looks up, in secret, the first place at which a falling sequence drops below zero. Nobody learns the place."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from protocols.arrays import Array
from protocols.mpc.comparison import is_negative, random_bits
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Shared, concatenate
from protocols.sharing.field import NARROW, Field


async def widen(engine: Engine, bits: Shared, field: Field, masks: Sequence[Shared] = ()) -> Shared:
    """Shared bits of the narrow field, in a wide one. They pass under a mask in both (Rotaru and Wood, 2019).

    `masks` may be made beforehand by `random_bits`, for this one use.
    """
    if bits.field == field:
        return bits
    narrow_mask, wide_mask = masks or await random_bits(engine, bits.shape, NARROW, field)
    flipped = await engine.reveal("masked", bits + narrow_mask - 2 * await engine.multiply(bits, narrow_mask))
    signs: Array = 1 - 2 * flipped
    return wide_mask * signs + flipped


async def at_first_negative(engine: Engine, falling: Shared, bits: int, tables: Shared) -> Shared:
    """The entries of each table where each row of `falling` is first negative, or zero if it never is.

    `falling` lies strictly between ±2**bits, and `tables` has its shape after a leading axis.
    """
    both = concatenate([falling[None].halved(-falling.fraction_bits), tables])
    return (await at_first(engine, both, lambda own: is_negative(engine, own[0], bits, tables.field)))[1:]


async def at_first(engine: Engine, tables: Shared, reached: Callable[[Shared], Awaitable[Shared]]) -> Shared:
    """The entries of each table at the first place of each row that is `reached`, or zero if none is.

    `reached` gives bits for some columns of the tables, best in their field, which must never fall along a row. The
    search finds a block and then a place in it, so a row of length n takes 2√n tests.
    """
    length = tables.shape[-1]
    side = math.isqrt(length - 1) + 1
    blocks = tables[..., np.minimum(np.arange(side * side), length - 1).reshape(side, side)]

    async def first(candidates: Shared) -> Shared:
        passed = await widen(engine, await reached(candidates), tables.field)
        return passed - concatenate([passed[:, :1] * 0, passed[:, :-1]], axis=1)

    chosen = await engine.reduce((blocks * (await first(blocks[..., -1]))[..., None]).sum(2))
    return await engine.reduce((chosen * await first(chosen)).sum(2))
