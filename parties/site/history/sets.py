"""Sets of people as bitmaps, stored once each and known by number."""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gmpy2
import numpy as np

from protocols.arrays import Bits, Integers
from protocols.disclosure.history.ledger import NOBODY
from protocols.rows import count_bits

SCHEMA = "CREATE TABLE sets (number INTEGER PRIMARY KEY, digest BLOB, content BLOB)"
_CACHE_BYTES = 1 << 23
_INTEGER_CACHE_BYTES = 3 << 26
_READ_AT_ONCE = 1 << 16
_LOT, _REMEMBERED_PAIRS = 12, 1 << 15


class _Set(NamedTuple):
    members: Any
    """As one large integer."""
    size: int

    def overlap(self, other: _Set) -> int:
        # GMP counts the bits in which two sets differ with no copy, several times as fast as NumPy.
        return int(self.size + other.size - gmpy2.hamdist(self.members, other.members)) // 2


class _Lot:
    """A few sets. Most cells of a table have nobody in common with any of them, or hold them all."""

    def __init__(self, sets: Sequence[_Set]) -> None:
        union = functools.reduce(operator.or_, (each.members for each in sets))
        self._sets, self._union = sets, _Set(union, gmpy2.popcount(union))

    def overlaps(self, other: _Set) -> list[int]:
        common = self._union.overlap(other)
        if common in (0, self._union.size):
            return [min(each.size, common) for each in self._sets]
        return list(map(other.overlap, self._sets))


class SetStore:
    """A new set is written in the connection's open transaction, and lasts once that is committed."""

    def __init__(self, db: sqlite3.Connection, people: int) -> None:
        self._db, self._words = db, (people + 63) // 64
        self._numbers = {hashlib.sha256().digest(): NOBODY} | dict(db.execute("SELECT digest, number FROM sets"))
        self.members = functools.lru_cache(self._room_in(_CACHE_BYTES))(self._read)
        self._integer = functools.lru_cache(self._room_in(_INTEGER_CACHE_BYTES))(self._read_integer)
        # A request's few new sets meet the same old ones in the matrices of many variables.
        self._overlap = functools.lru_cache(_REMEMBERED_PAIRS)(self._count_overlap)

    def _room_in(self, size: int) -> int:
        return max(size // (8 * self._words + 200), 4)

    def number(self, bits: Bits) -> int:
        # Without its trailing zeros, a set stays the same when people are added after it.
        content = bits.tobytes().rstrip(b"\0")
        digest = hashlib.sha256(content).digest()
        if digest not in self._numbers:
            bits = np.pad(bits, (0, self._words - len(bits)))
            # Only a nearly empty or nearly full set is worth the time to compress.
            level = int(abs(count_bits(bits) - 32 * len(bits)) > 30 * len(bits))
            query = "INSERT INTO sets (digest, content) VALUES (?, ?) RETURNING number"
            ((self._numbers[digest],),) = self._db.execute(query, [digest, zlib.compress(content, level)]).fetchall()
        return self._numbers[digest]

    def _content(self, number: int) -> bytes:
        row = self._db.execute("SELECT content FROM sets WHERE number = ?", [number]).fetchone()
        return b"" if number == NOBODY else zlib.decompress(row[0])

    def _read(self, number: int) -> Bits:
        return np.frombuffer(self._content(number).ljust(8 * self._words, b"\0"), "<u8")

    def _read_integer(self, number: int) -> _Set:
        integer = gmpy2.mpz.from_bytes(self._content(number), "little")
        return _Set(integer, gmpy2.popcount(integer))

    def _count_overlap(self, one: int, other: int) -> int:
        return self._integer(one).overlap(self._integer(other))

    def overlaps(self, numbers: Sequence[int], others: Sequence[int]) -> Integers:
        table, step = np.zeros((len(numbers), len(others)), np.int64), self._room_in(_INTEGER_CACHE_BYTES // 4)
        if len(others) <= min(step, _LOT):
            table.flat[:] = list(itertools.starmap(self._overlap, itertools.product(numbers, others)))
            return table
        for start in range(0, len(others), step):
            held = list(map(self._integer, others[start : start + step]))
            lots = [_Lot(held[at : at + _LOT]) for at in range(0, len(held), _LOT)]
            table[:, start : start + step] = np.reshape(
                [[count for lot in lots for count in lot.overlaps(own)] for own in map(self._integer, numbers)],
                (len(numbers), len(held)),
            )
        return table

    def stretches(self, number: int, words: int) -> Iterator[Bits]:
        """The set, so many words at a time. A large site cannot hold a long history's sets whole."""
        starts = range(0, self._words, words)
        if number == NOBODY or 8 * self._words <= _READ_AT_ONCE:
            members = self.members(number)
            yield from (members[start : start + words] for start in starts)
            return
        inflater, read = zlib.decompressobj(), 0
        for start in starts:
            content, length = b"", 8 * min(words, self._words - start)
            while len(content) < length and not inflater.eof:
                if not (piece := inflater.unconsumed_tail):
                    with self._db.blobopen("sets", "content", number, readonly=True) as blob:
                        blob.seek(read)
                        read += len(piece := blob.read(_READ_AT_ONCE))
                content += inflater.decompress(piece, length - len(content))
            yield np.frombuffer(content.ljust(length, b"\0"), "<u8")
