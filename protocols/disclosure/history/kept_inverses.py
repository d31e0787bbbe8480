"""The shares that a party keeps between jobs: for each matrix, the inverse of its recorded sets' products.

They only save work. They lie in memory, and one is used only if every party holds it from the same computation, and if
the sites' fingerprints of the products are as they were. It is kept only once its computation has been verified, so a
party that alters its share is caught as it would be within a job.
"""

from __future__ import annotations

import hashlib
import os
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from protocols.arrays import Integers
from protocols.job.party import Party
from protocols.mpc.bordering import FIELD, size_of
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import SMALL_COUNTS

WORDS = 4
"""Of a fingerprint."""
_ORIGIN_BYTES = 16
_REMEMBERED_BYTES = 1 << 27


def fingerprints(position: int, products: Integers) -> Integers:
    """At a site: one for each leading corner of its products."""
    digest, found = hashlib.sha256(b"%d:" % position), []
    for at, line in enumerate(products.astype("<i8"), 1):
        digest.update(line[:at].tobytes())
        found.append(digest.digest()[: 4 * WORDS])
    return np.frombuffer(b"".join(found), "<u4").astype(np.int64).reshape(-1, WORDS) % (1 << SMALL_COUNTS.integer_bits)


class _Kept(NamedTuple):
    inverse: Shared
    fingerprint: Shared
    origin: bytes


class KeptInverses:
    """For one test. Each inverse has a public name, and comes with the pooled `fingerprints` of its matrix."""

    def __init__(self, party: Party, fingerprints: Mapping[Hashable, Shared]) -> None:
        self._party, self._fingerprints = party, fingerprints
        committee = KeptInverses, tuple(party.engine.names), party.engine.threshold
        self._kept: OrderedDict[Hashable, _Kept] = party.network.cache.setdefault(committee, OrderedDict())

    async def recall(self, label: str) -> dict[Hashable, Shared]:
        """Those that can be used, for all the columns that have fingerprints or for the first few. Three hops."""
        held = {name: self._kept.get(name) for name in self._fingerprints}
        for name in (name for name, each in held.items() if each):
            self._kept.move_to_end(name)
        origins = [each.origin if each else bytes(_ORIGIN_BYTES) for each in held.values()]
        said = await self._party.engine.broadcast(b"".join(origins) + os.urandom(_ORIGIN_BYTES))
        self._origin = hashlib.sha256(b"".join(said)).digest()[:_ORIGIN_BYTES]
        common = {
            name: each
            for at, (name, each) in enumerate(held.items())
            if each
            and size_of(each.inverse) <= len(self._fingerprints[name])
            and all(payload.startswith(each.origin, at * _ORIGIN_BYTES) for payload in said)
        }
        if not common:
            return {}
        changes = (
            each.fingerprint - self._fingerprints[name][size_of(each.inverse) - 1] for name, each in common.items()
        )
        same = await self._party.verdicts(label, *changes)
        return {name: each.inverse for (name, each), words in zip(common.items(), same, strict=True) if words.all()}

    def keep(self, inverses: Mapping[Hashable, Shared]) -> None:
        """Only after an opening, which verifies them."""
        for name, inverse in inverses.items():
            # Indexing with an array makes a copy, which does not hold on to the rest of a message.
            own, fingerprint = inverse[np.arange(len(inverse))], self._fingerprints[name][-1, np.arange(WORDS)]
            self._kept[name] = _Kept(own, fingerprint, self._origin)
            self._kept.move_to_end(name)
        excess = sum(each.inverse.size for each in self._kept.values()) - _REMEMBERED_BYTES // FIELD.width
        while excess > 0:
            excess -= self._kept.popitem(last=False)[1].inverse.size
