"""Moves shared integers from the narrow field to a wide one. Each is opened under a mask that both fields hold."""

from __future__ import annotations

import numpy as np

from protocols.mpc.comparison import random_bits
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Shared
from protocols.sharing.field import NARROW, Field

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
