"""One variable's matrix at a site: a column for each set, and a row for each value that somebody has had.

A value that was corrected is a new row, which only the sets of later snapshots hold. A trait, such as height, is the
same in all of a person's rows, so they are one row, whose entries count them. Whoever has several rows is judged by
their sum.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from protocols.arrays import Array, Bits, Floats, Integers
from protocols.disclosure.history.ledger import NOBODY, Sets
from protocols.job.people import lacking
from protocols.rows import Block, Rows, from_bits

_ENTRIES_AT_ONCE = 1 << 22
_WORDS_AT_ONCE = 1 << 21
_MOST_WORDS = 1 << 13
_PRODUCTS_FOR_A_LOOK_UP = 64
_CANCELLATION = 1e-12  # bounds the relative rounding of a sum of products of the whitening's columns
_SLIPS = 0.02  # the share of people in whom a trait may still vary, as by errors of entry


SetVersion = tuple[int, int]
"""The number of a set, and the version of the values that were summed over it."""


def is_trait(rows: Rows, name: str) -> bool:
    repeated, varying = sum(rows.map(functools.partial(_repeats, name)), np.zeros(2))
    return bool(repeated and varying <= _SLIPS * repeated)


def _repeats(name: str, block: Block) -> Integers:
    """The people with several values, and those whose values differ."""
    assert block.persons is not None
    present = ~lacking(name, block)
    persons, values = block.persons[present], block[name][present]
    again = persons[1:] == persons[:-1]
    return np.array([len(np.unique(persons[1:][each])) for each in (again, again & (values[1:] != values[:-1]))])


class SetMatrix:
    def __init__(self, sets: Sets, variable: str, columns: Sequence[SetVersion], *, trait: bool) -> None:
        self._sets, self._variable, self.columns, self._trait = sets, variable, tuple(columns), trait
        self._versions = sorted({version for _, version in columns})
        self.corrected = len(self._versions) > 1
        self.layout = (trait, variable if self.corrected else "")
        """Matrices with the same layout and columns are equal."""

    def restricted(self, places: Integers) -> SetMatrix:
        columns = [self.columns[at] for at in places.tolist()]
        return SetMatrix(self._sets, self._variable, columns, trait=self._trait)

    @functools.cached_property
    def most_rows(self) -> int:
        """A bound on one person's rows, and on any entry."""
        persons = self._sets.persons
        return len(self._versions) * (1 if persons is None else int(np.bincount(persons).max(initial=1)))

    def _layers(self, words: int) -> Iterator[tuple[int, Bits]]:
        """For a stretch of slots and each version of their values: where it starts, and the columns' bits."""
        pairs = list(itertools.combinations(self._versions, 2))
        numbers = [number for number, _ in self.columns]
        numbers += [self._sets.revised(self._variable, *pair) for pair in pairs]
        versions = [version for _, version in self.columns]
        for at, stretch in enumerate(zip(*(self._sets.stretches(each, words) for each in numbers), strict=True)):
            members = np.array(stretch[: len(versions)])
            if not pairs:
                yield at * words, members
                continue
            differs = dict(zip(pairs, stretch[len(versions) :], strict=True))
            differs |= {pair[::-1]: bits for pair, bits in differs.items()}
            for index, version in enumerate(self._versions):
                differs[version, version] = np.zeros_like(stretch[0])
                unseen = [differs[earlier, version] for earlier in self._versions[:index]]
                if (new := functools.reduce(np.bitwise_and, unseen, ~differs[version, version])).any():
                    yield at * words, members & new & ~np.array([differs[own, version] for own in versions])

    def rows(self) -> Iterator[tuple[Array, Array | None]]:
        """Entries by column and row, and each row's person unless each has one row. Rows of zeros are left out."""
        persons = self._sets.persons
        if self._trait and persons is not None:
            yield from self._rows_by_person(persons)
            return
        for start, bits in self._layers(self._words_at_once):
            yield self._unpacked(start, bits)

    @property
    def _words_at_once(self) -> int:
        return max(_ENTRIES_AT_ONCE // 64 // len(self.columns), 16)

    def _unpacked(self, start: int, bits: Bits) -> tuple[Array, Array | None]:
        used, entries = _used(bits), np.unpackbits(bits.view(np.uint8), axis=1, bitorder="little")
        return entries if len(used) == entries.shape[1] else entries.take(used, axis=1), self._owners(64 * start + used)

    def _owners(self, slots: Integers) -> Array | None:
        persons = self._sets.persons
        return persons[slots] if persons is not None else slots if self.corrected else None

    def _rows_by_person(self, persons: Array) -> Iterator[tuple[Array, Array]]:
        # A person's slots can lie anywhere, so each pass over all slots gathers the next range of people.
        people = np.flatnonzero(persons == np.arange(len(persons), dtype=persons.dtype))
        step = max(4 * _ENTRIES_AT_ONCE // len(self.columns), 1)
        for version, first in itertools.product(self._versions, range(0, len(people), step)):
            owners = people[first : first + step]
            entries = np.zeros((len(self.columns), len(owners)), np.int32)
            new = (persons >= owners[0]) & (persons <= owners[-1])
            for earlier in self._versions[: self._versions.index(version)]:
                new &= self._differs(earlier, version, len(persons))
            for row, (number, own) in zip(entries, self.columns, strict=True):
                held = new & from_bits(self._sets.members(number), len(persons))
                held &= ~self._differs(own, version, len(persons))
                row += np.bincount(owners.searchsorted(persons[held]), minlength=len(owners))
            used = entries.any(axis=0)
            yield entries[:, used], owners[used]

    def _differs(self, one: int, other: int, size: int) -> Array:
        number = NOBODY if one == other else self._sets.revised(self._variable, one, other)
        return from_bits(self._sets.members(number), size)

    def products(self, first: int = 0) -> Integers:
        """Of every column with each column from `first` on."""
        if not (self._trait or self.corrected):
            numbers = [number for number, _ in self.columns]
            return self._sets.overlaps(numbers, numbers[first:])
        products = np.zeros((len(self.columns), len(self.columns) - first), np.int64)
        for entries, _ in self.rows():
            reals = entries.astype(np.float64)
            products += (reals @ reals[first:].T).astype(np.int64)
        return products

    def differences(self, places: Integers, others: Integers) -> tuple[Integers, Integers]:
        """Some columns less others, where everyone has one row: the slots that are not all zero, and their entries."""
        slots, signs = [], []
        for pair in zip(places.tolist(), others.tolist(), strict=True):
            one, other = (self._sets.members(self.columns[at][0]) for at in pair)
            words = np.flatnonzero(one != other)
            signed = np.subtract(*(from_bits(each[words], 64 * len(words)) for each in (one, other)), dtype=np.int8)
            differing = np.flatnonzero(signed)
            slots.append(64 * words[differing // 64] + differing % 64)
            signs.append(signed[differing])
        used = np.unique(np.concatenate(slots))
        entries = np.zeros((len(places), len(used)), np.int64)
        for line, own, sign in zip(entries, slots, signs, strict=True):
            line[used.searchsorted(own)] = sign
        return used, entries

    def leverages(self, whitening: Array) -> Iterator[tuple[Callable[[Array], Array], Array | None, Floats]]:
        """As `rows`, with the squared length of each row after `whitening`. Entries are given for chosen rows.

        Of sets that have nobody in common, such as the levels of a category, a row is in at most one. Where the sets
        make a few such families, a row's length is looked up for each two of its sets, and errs upwards.
        """

        def multiplied(entries: Array, owners: Array | None) -> tuple[Callable[[Array], Array], Array | None, Floats]:
            whitened = whitening @ entries.astype(whitening.dtype)
            return functools.partial(entries.take, axis=1), owners, np.einsum("ij,ij->j", whitened, whitened)

        if self._trait and self._sets.persons is not None:
            yield from itertools.starmap(multiplied, self.rows())
            return
        table, step = functools.cache(lambda: _table_of_products(whitening)), self._words_at_once
        most = math.isqrt(whitening.size // _PRODUCTS_FOR_A_LOOK_UP)
        for start, bits in self._layers(max(min(_WORDS_AT_ONCE // len(self.columns), _MOST_WORDS), step)):
            if families := _disjoint_families(bits, most):
                used = _used(bits)
                codes = [_codes(bits, each)[used] for each in families]
                yield functools.partial(_entries, bits, used), self._owners(64 * start + used), _lengths(table(), codes)
                continue
            most = 0  # the next stretch would be no better
            for at in range(0, bits.shape[1], step):
                yield multiplied(*self._unpacked(start + at, bits[:, at : at + step]))

    def by_person(self, whitening: Array) -> Array:
        """Everyone's leverage. Where people have several rows, it is at the place of their number."""
        peaks, totals = [np.zeros(1)], None
        for _, owners, leverages in self.leverages(whitening):
            if owners is None:
                peaks.append(leverages.max(initial=0, keepdims=True))
                continue
            if totals is None:
                totals = np.zeros(64 * len(self._sets.members(NOBODY)), np.float32)
            np.add.at(totals, owners, leverages.astype(np.float32))
        return np.concatenate(peaks) if totals is None else totals


def _used(bits: Bits) -> Integers:
    return np.flatnonzero(from_bits(np.bitwise_or.reduce(bits), 64 * bits.shape[1]))


def _entries(bits: Bits, slots: Integers, chosen: Array) -> Array:
    own = slots[chosen]
    return np.asarray(bits.view(np.uint8).take(own // 8, axis=1) >> (own % 8).astype(np.uint8) & 1)


def _disjoint_families(bits: Bits, most: int) -> list[list[int]] | None:
    """Puts each set into the first family that has none of its people, unless that takes too many families."""
    unions = np.zeros((most, bits.shape[1]), bits.dtype)
    families: list[list[int]] = []
    for at, own in enumerate(bits):
        if (first := next((place for place, each in enumerate(unions) if not (each & own).any()), None)) is None:
            return None
        if first == len(families):
            families.append([])
        families[first].append(at)
        unions[first] |= own
    return families


def _codes(bits: Bits, family: Sequence[int]) -> Integers:
    """For each slot, the one set of the family that holds it, or one past the last set. It is found bit by bit."""
    sets, size = np.array([len(bits), *family]), 64 * bits.shape[1]
    places = np.zeros(size, np.min_scalar_type(len(family)))
    for digit in reversed(range(len(family).bit_length())):
        places += places
        places += from_bits(np.bitwise_or.reduce(bits[sets[np.arange(len(sets)) >> digit & 1 == 1]]), size)
    return np.asarray(sets.take(places))


def _table_of_products(whitening: Array) -> Floats:
    """Of each two columns, and last of none. Each is raised by more than its rounding, which could cancel."""
    columns = np.pad(whitening.astype(np.float64), ((0, 0), (0, 1)))
    norms = np.linalg.norm(columns, axis=0)
    return np.asarray(columns.T @ columns + np.outer(norms, norms * _CANCELLATION))


def _lengths(table: Floats, codes: Sequence[Integers]) -> Floats:
    lengths = np.zeros(len(codes[0]))
    for at, own in enumerate(codes):
        lengths += table.diagonal().take(own)
        for other in codes[:at]:
            lengths += 2 * table.take(own * len(table) + other)
    return lengths
