"""A site's snapshot of its data, and the blocks in which steps read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from protocols.arrays import Array, Bits, Bools, Floats

MISSING_CODE = -1
BLOCK_ROWS = 1 << 16
_ROWS_AHEAD = 1 << 10
_VALUES_ALWAYS_KEPT = 1 << 25
_Value = TypeVar("_Value")
_Piece = TypeVar("_Piece")


@dataclass(frozen=True, repr=False, eq=False)
class Rows:
    """Numbers, flags and dates (days since 1970) are float64, with NaN for missing.

    Categories are positions in the codebook's levels, with `MISSING_CODE` for missing.
    At a large site the arrays are stand-ins for data on disk or in a cluster, so read them a block or span at a time.
    """

    size: int
    columns: Mapping[str, Array]
    ids: Bits | None = None
    """A 64-bit digest of each row's id, where the codebook names one."""
    persons: Array | None = None
    """With several rows for a person, each row's person: 0, 0, 1, 2, 2, … So a person's rows are adjacent."""
    texts: Mapping[str, Array] = field(default_factory=dict)
    """The identifiers that linkage rules use, as arrays of `StringDType`, with "" for missing."""
    faults: Mapping[tuple[str, str], tuple[int, int]] = field(default_factory=dict)
    """How many rows and people intake treated, by kind of fault and variable or rule."""
    first_position: int = 0
    """Among the site's rows, where these are only a part of them."""

    def spans(self, size: int = BLOCK_ROWS) -> Iterator[slice]:
        """Runs of about `size` rows, which never part a person's rows."""
        return self._spans_of(slice(0, self.size), size)

    def _spans_of(self, part: slice, size: int) -> Iterator[slice]:
        start = part.start
        while start < part.stop:
            stop = min(start + size, part.stop)
            while self.persons is not None and stop < part.stop:
                ahead = self.persons[stop - 1 : stop + _ROWS_AHEAD]
                same = int(np.searchsorted(ahead, ahead[0], "right"))
                stop += same - 1
                if same < len(ahead):
                    break
            yield slice(start, stop)
            start = stop

    def blocks(self, among: Bools | None = None, size: int = BLOCK_ROWS) -> Iterator[Block]:
        """The rows, or those in `among`, about `size` at a time. No block is empty."""
        for span in self.spans(size):
            chosen = None if among is None or among[span].all() else np.flatnonzero(among[span])
            if chosen is None or chosen.size:
                yield Block(self, span, chosen)

    def map(
        self, function: Callable[[Block], _Value], among: Bools | None = None, size: int = BLOCK_ROWS
    ) -> Iterator[_Value]:
        """`function` of each block, in order. It may run in another process, so it changes nothing outside itself."""
        return map(function, self.blocks(among, size))

    def scan(
        self, function: Callable[[Iterable[Block]], _Value], among: Bools | None = None, size: int = BLOCK_ROWS
    ) -> Iterator[_Value]:
        """As `map`, for a function of all the blocks that lie together. There is always at least one result."""
        yield function(self.blocks(among, size))

    @property
    def in_memory(self) -> bool:
        return all(isinstance(column, np.ndarray) for column in self.columns.values())


class Block:
    def __init__(self, rows: Rows, span: slice, chosen: Array | None) -> None:
        self._rows, self._span, self._chosen = rows, span, chosen
        self._columns: dict[str, Array] = {}
        self.size: int = span.stop - span.start if chosen is None else chosen.size

    def __getitem__(self, name: str) -> Array:
        if name not in self._columns:
            column = self._rows.columns[name][self._span]
            self._columns[name] = column if self._chosen is None else column.take(self._chosen)
        return self._columns[name]

    def unread(self) -> Block:
        """The same rows, without the copies of the columns that were read."""
        return Block(self._rows, self._span, self._chosen)

    def with_value(self, name: str, value: float) -> Block:
        """The same rows, as if each had this value of a variable."""
        other = self.unread()
        other._columns = self._columns | {name: np.full(self.size, value, self[name].dtype)}
        return other

    @property
    def positions(self) -> Array:
        """Among the site's rows."""
        start = self._rows.first_position + self._span.start
        return np.asarray(start + (np.arange(self.size) if self._chosen is None else self._chosen))

    @property
    def persons(self) -> Array | None:
        """As in `Rows`."""
        if (persons := self._rows.persons) is None:
            return None
        return persons[self._span] if self._chosen is None else persons[self._span].take(self._chosen)

    def by_person(self, values: Array) -> Array:
        """The sum of `values`, whose first axis is this block's rows, for each person."""
        return by_person(self.persons, values)


class Pieces(Generic[_Piece]):
    """Some of a site's rows, for many passes. Each block is first prepared into the piece that the passes work on.

    A piece of `width` numbers a row is kept if the rows are in memory, and it is small or not far above their size.
    Otherwise each pass prepares it again, where the rows lie. So no function that is given here may hold rows.
    """

    def __init__(
        self,
        rows: Rows,
        among: Bools,
        prepare: Callable[[Block], _Piece],
        size: int = BLOCK_ROWS,
        width: int | None = None,
    ) -> None:
        self._rows, self._among, self._prepare, self._size = rows, among, prepare, size
        self._kept: list[_Piece] | None = None
        room = max(2 * len(rows.columns) * rows.size, _VALUES_ALWAYS_KEPT)
        if width is not None and rows.in_memory and width * np.count_nonzero(among) <= room:
            self._kept = list(rows.map(prepare, among, size))

    def scan(self, function: Callable[[Iterable[_Piece]], _Value]) -> Iterator[_Value]:
        """As `Rows.scan`."""
        if self._kept is not None:
            return iter([function(self._kept)])
        prepare = self._prepare
        return self._rows.scan(lambda blocks: function(map(prepare, blocks)), self._among, self._size)

    def map(self, function: Callable[[_Piece], _Value]) -> list[_Value]:
        """For results that are small."""
        return [each for some in self.scan(lambda pieces: list(map(function, pieces))) for each in some]

    def add_up(self, add: Callable[..., None], *shapes: int | tuple[int, ...]) -> list[Floats]:
        """Tables of these shapes, to which `add(piece, *tables)` adds in place. They may be far larger than a piece."""

        def tabulate(pieces: Iterable[_Piece]) -> list[Floats]:
            tables = [np.zeros(shape) for shape in shapes]
            for piece in pieces:
                add(piece, *tables)
            return tables

        return functools.reduce(lambda one, other: list(map(np.add, one, other)), self.scan(tabulate))


def is_missing(column: Array) -> Bools:
    return np.asarray(np.isnan(column) if column.dtype.kind == "f" else column < 0)


def is_known_complete(column: Array) -> bool:
    """Whether a stand-in has found, as it was written, that no value is missing. That spares reading it."""
    return bool(getattr(column, "complete", False))


def by_person(persons: Array | None, values: Array) -> Array:
    """Adds up each person's rows, which lie along the first axis."""
    if persons is None or not len(persons):
        return values
    return np.add.reduceat(values, np.flatnonzero(np.diff(persons, prepend=-1)))


def to_bits(chosen: Bools) -> Bits:
    words = np.zeros((chosen.size + 63) // 64, "<u8")
    packed = np.packbits(chosen, bitorder="little")
    words.view(np.uint8)[: packed.size] = packed
    return words


def from_bits(bits: Bits, size: int) -> Bools:
    return np.unpackbits(bits.view(np.uint8), count=size, bitorder="little").view(np.bool_)


def count_bits(bits: Bits) -> int:
    return int(np.bitwise_count(bits).sum())
