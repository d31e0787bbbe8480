"""Sets of people as bitmaps, stored once each and known by number."""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import sqlite3
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gmpy2
import numpy as np

from protocols.arrays import Bits, Bools, Integers
from protocols.disclosure.history.ledger import NOBODY
from protocols.rows import count_bits

SCHEMA = "CREATE TABLE sets (number INTEGER PRIMARY KEY, digest BLOB, content BLOB)"
_CACHE_BYTES = 1 << 23
_INTEGER_CACHE_BYTES = 3 << 26
_READ_AT_ONCE = 1 << 16
_LOT, _REMEMBERED_PAIRS = 12, 1 << 22
_UNKNOWN = -1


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
        if len(self._sets) > _LOT // 4 and (common := self._union.overlap(other)) in (0, self._union.size):
            return [min(each.size, common) for each in self._sets]
        return list(map(other.overlap, self._sets))


class SetStore:
    """A new set is written in the connection's open transaction, and lasts once that is committed.

    SQLite rolls that back by itself if the disk is full. Many caches know a set by its number, so it keeps that
    number, and is written again when it is next met.
    """

    def __init__(self, db: sqlite3.Connection, people: int) -> None:
        self._db, self._words = db, (people + 63) // 64
        self._numbers = {hashlib.sha256().digest(): NOBODY} | dict(db.execute("SELECT digest, number FROM sets"))
        self._unused = itertools.count(max(self._numbers.values()) + 1)
        self.members = functools.lru_cache(self._room_in(_CACHE_BYTES))(self._read)
        self._integer = functools.lru_cache(self._room_in(_INTEGER_CACHE_BYTES))(self._read_integer)
        self._counted: OrderedDict[int, Integers] = OrderedDict()
        """For recent sets, their overlaps by the other's number. The same sets meet in many variables' matrices."""

    def _room_in(self, size: int) -> int:
        return max(size // (8 * self._words + 200), 4)

    def number(self, bits: Bits) -> int:
        # Without its trailing zeros, a set stays the same when people are added after it.
        content = bits.tobytes().rstrip(b"\0")
        digest = hashlib.sha256(content).digest()
        if digest not in self._numbers:
            self._numbers[digest] = next(self._unused)
        if not self.has(number := self._numbers[digest]):
            bits = np.pad(bits, (0, self._words - len(bits)))
            # Only a nearly empty or nearly full set is worth the time to compress.
            level = int(abs(count_bits(bits) - 32 * len(bits)) > 30 * len(bits))
            self._db.execute("INSERT INTO sets VALUES (?, ?, ?)", [number, digest, zlib.compress(content, level)])
        return number

    def has(self, number: int) -> bool:
        return number == NOBODY or bool(self._db.execute("SELECT 1 FROM sets WHERE number = ?", [number]).fetchall())

    def _content(self, number: int) -> bytes:
        row = self._db.execute("SELECT content FROM sets WHERE number = ?", [number]).fetchone()
        return b"" if number == NOBODY else zlib.decompress(row[0])

    def _read(self, number: int) -> Bits:
        return np.frombuffer(self._content(number).ljust(8 * self._words, b"\0"), "<u8")

    def _read_integer(self, number: int) -> _Set:
        integer = gmpy2.mpz.from_bytes(self._content(number), "little")
        return _Set(integer, gmpy2.popcount(integer))

    def overlaps(self, numbers: Sequence[int], others: Sequence[int]) -> Integers:
        """Each pair is counted once, however often and in whichever order it is asked for."""
        rows, columns = ({number: at for at, number in enumerate(dict.fromkeys(each))} for each in (numbers, others))
        table, listed = np.full((len(rows), len(columns)), _UNKNOWN, np.int64), np.fromiter(rows, np.intp)
        for other, at in columns.items():
            if other in self._counted:
                table[:, at] = self._counted[other].take(listed, mode="clip")
        both = [number for number in columns if number in rows]
        square = np.ix_([rows[each] for each in both], [columns[each] for each in both])
        wanted = table == _UNKNOWN
        wanted[square] = np.triu(wanted[square] & wanted[square].T)
        self._count(table, wanted, list(rows), list(columns))
        table[square] = np.maximum(table[square], table[square].T)
        self._remember(table, listed, list(columns))
        return table[np.ix_([rows[each] for each in numbers], [columns[each] for each in others])]

    def _count(self, table: Integers, wanted: Bools, numbers: Sequence[int], others: Sequence[int]) -> None:
        """Fills in at least the wanted entries. It holds as many of the others as fit, and reads the sets past them."""
        columns, step = np.flatnonzero(wanted.any(axis=0)), self._room_in(_INTEGER_CACHE_BYTES // 4)
        for start in range(0, len(columns), step):
            held = columns[start : start + step]
            places = [held[at : at + _LOT] for at in range(0, len(held), _LOT)]
            lots = [_Lot([self._integer(others[at]) for at in own]) for own in places]
            needed = np.transpose([wanted[:, own].any(axis=1) for own in places])
            counts: list[list[int]] = [[] for _ in lots]
            for row, lot in np.argwhere(needed).tolist():
                counts[lot] += lots[lot].overlaps(self._integer(numbers[row]))
            for own, chosen, found in zip(places, needed.T, counts, strict=True):
                table[np.ix_(chosen, own)] = np.reshape(found, (-1, len(own)))

    def _remember(self, table: Integers, numbers: Integers, others: Sequence[int]) -> None:
        # The last entry stays unknown, and stands for all higher numbers.
        length = max(len(self._numbers), numbers.max(initial=0)) + 2
        room = max(_REMEMBERED_PAIRS // length, 1)
        for other, counts in zip(others[-room:], table.T[-room:], strict=True):
            known = self._counted.pop(other, np.full(1, _UNKNOWN))
            if len(known) < length:
                known = np.concatenate([known, np.full(length - len(known), _UNKNOWN)])
            known[numbers], self._counted[other] = counts, known
        while len(self._counted) > room:
            self._counted.popitem(last=False)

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
