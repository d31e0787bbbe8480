"""Moves shared integers between the narrow field and a wide one. Each is opened under a mask that both fields hold."""

from __future__ import annotations

import numpy as np

from protocols.mpc.comparison import random_bits
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Shared
from protocols.sharing.field import NARROW, STATISTICAL_BITS, Field

_TOP = NARROW.bits - 1
_OFFSET = 1 << (_TOP - 1)


async def to_wide(engine: Engine, values: Shared, field: Field) -> Shared:
    """For narrow values strictly between ±2**29. The mask is uniform, and its bits are shared in both fields.

    The shifted value is below half the modulus. So its sum with the mask wraps round exactly when the mask's top bit is
    set and the sum's is not.
    """
    while True:
        narrow, wide = await random_bits(engine, (NARROW.bits, values.size), NARROW, field)
        # All ones is the modulus itself, which would make a mask of zero twice as likely as any other.
        if not (await engine.are_zero("masked", narrow.sum(0) - NARROW.bits))[0].any():
            break
    places = 1 << np.arange(NARROW.bits)
    opened = await engine.reveal("masked", values.reshape(values.size) + _OFFSET + places @ narrow)
    wraps = wide[_TOP] * ((1 - (opened >> _TOP)) * NARROW.modulus)
    result: Shared = wraps - places @ wide + (opened - _OFFSET)
    return result.reshape(*values.shape)


async def to_narrow(engine: Engine, values: Shared, bits: int) -> Shared:
    """The remainders, by the narrow modulus, of the integers that stand for wide values. Those lie between ±2**bits."""
    field, masks = values.field, engine.masks
    known = masks.bounded(field, values.size, bits + 1 + STATISTICAL_BITS)
    mask = Shared(field, field.combine(masks.shares(field, known), 1 << bits), values.fraction_bits)
    opened = await engine.reveal("masked", values.reshape(values.size) + mask)
    result = Shared.public(NARROW, (opened - (1 << bits)) % NARROW.modulus)
    for holders in masks.holder_sets:
        own = field.integers(known[holders]) % NARROW.modulus if holders in known else None
        result -= engine.known_to(holders, NARROW, own, (values.size,))
    return result.reshape(*values.shape)
