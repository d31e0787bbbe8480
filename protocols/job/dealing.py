"""How a site's arrays become one share for each party.

Any t shares of a polynomial of degree t are uniform. So of long arrays, the first t parties each get only a fresh seed,
from which both ends draw that party's shares (Cramer, Damgård and Ishai, 2005). That spares t in n of a site's upload.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

from protocols import limits
from protocols.arrays import Array
from protocols.consortium.messages import Answer, Vector
from protocols.errors import ProtocolError
from protocols.mpc.prss import KEY_BYTES, key_stream
from protocols.sharing import shamir
from protocols.sharing.encoding import Contribution
from protocols.sharing.field import Field, field_with

_LONG_BYTES = 1 << 14


class Dealt(NamedTuple):
    """For one party."""

    shares: dict[str, Vector]
    seed: bytes


def deal(contributions: Mapping[str, Contribution], threshold: int, parties: int) -> list[Dealt]:
    by_field: dict[Field, dict[str, Array]] = {}
    for name, each in contributions.items():
        by_field.setdefault(each.encoding.field, {})[name] = each.elements
    long = sum(each.nbytes for arrays in by_field.values() for each in arrays.values()) > _LONG_BYTES
    dealt = [Dealt({}, os.urandom(KEY_BYTES) if long and at < threshold else b"") for at in range(parties)]
    for field, arrays in by_field.items():
        # Most arrays are short, and cost little more to split together than one does alone.
        secrets = field.concatenate([each.reshape(-1) for each in arrays.values()])
        if long:
            first = [_drawn(field, secrets.size, each.seed) for each in dealt[:threshold]]
            shares = [secrets[:0]] * threshold + shamir.later_shares(field, secrets, first, parties)
        else:
            shares = shamir.split(field, secrets, threshold, parties)
        for own, share in zip(dealt, shares, strict=True):
            start = 0
            for name, elements in arrays.items():
                own.shares[name] = Vector(
                    field=field.bits,
                    fraction_bits=contributions[name].encoding.fraction_bits,
                    shape=elements.shape,
                    content=field.to_bytes(share[start : (start := start + elements.size)]),
                )
    return dealt


def written_out(answer: Answer) -> Answer:
    """With the shares that its seed stands for, if it has one."""
    if not answer.seed:
        return answer
    by_field: dict[Field, dict[str, int]] = {}
    for name, each in answer.shares.items():
        by_field.setdefault(field_with(each.field), {})[name] = math.prod(each.shape)
    length = sum(field.width * sum(sizes.values()) for field, sizes in by_field.items())
    if len(answer.seed) != KEY_BYTES or length > limits.FRAME_BYTES:
        raise ProtocolError("A site sent a seed or shares of the wrong length. Check that all run the same version.")
    shares = dict(answer.shares)
    for field, sizes in by_field.items():
        share, start = field.combine([(1, _drawn(field, sum(sizes.values()), answer.seed))]), 0
        for name, size in sizes.items():
            content = field.to_bytes(share[start : (start := start + size)])
            shares[name] = shares[name].model_copy(update={"content": content})
    return answer.model_copy(update={"shares": shares, "seed": b""})


def _drawn(field: Field, size: int, seed: bytes) -> Array:
    return field.random((size,), key_stream(seed, field.bits))
