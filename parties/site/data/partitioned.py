"""Rows that lie at the workers of a Dask cluster. The site itself keeps only their ids and persons."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from parties.site.data import partition
from parties.site.data.cluster import Cluster
from parties.site.data.columns import OuterColumn
from parties.site.data.intake.persons import find_repeats
from parties.site.data.partition import Task
from parties.site.data.spool import Spool
from protocols.arrays import Array, Bools
from protocols.errors import DataError
from protocols.rows import BLOCK_ROWS, Block, Rows, to_bits

_ROWS_FETCHED = 1 << 19
_Value = TypeVar("_Value")
notes = logging.getLogger("parties.site.data.intake")


class _Part(NamedTuple):
    span: slice
    digest: bytes
    first_person: int


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PartitionedRows(Rows):
    """No block spans two partitions."""

    cluster: Cluster
    parts: Sequence[_Part]

    def spans(self, size: int = BLOCK_ROWS) -> Iterator[slice]:
        return itertools.chain.from_iterable(self._spans_of(part.span, size) for part in self.parts)

    def blocks(self, among: Bools | None = None, size: int = BLOCK_ROWS) -> Iterator[Block]:
        self.cluster.run_if_unchanged()
        return super().blocks(among, size)

    def map(
        self, function: Callable[[Block], _Value], among: Bools | None = None, size: int = BLOCK_ROWS
    ) -> Iterator[_Value]:
        return itertools.chain.from_iterable(self.scan(lambda blocks: list(map(function, blocks)), among, size))

    def scan(
        self, function: Callable[[Iterable[Block]], _Value], among: Bools | None = None, size: int = BLOCK_ROWS
    ) -> Iterator[_Value]:
        """Each worker scans its own partitions, one at a time."""

        def calls() -> Iterator[tuple[Task, int]]:
            for index, (span, digest, first_person) in enumerate(self.parts):
                if among is None or among[span].any():
                    bits = None if among is None or among[span].all() else to_bits(among[span])
                    firsts = span.start, first_person
                    yield Task(partition.apply, digest, function, list(self.columns), bits, size, *firsts), index

        results = self.cluster.run_if_unchanged(calls())
        return results if self.size and (among is None or among.any()) else iter([function(())])


class _RemoteColumn(OuterColumn):
    def __init__(self, cluster: Cluster, parts: Sequence[_Part], name: str, dtype: DTypeLike) -> None:
        super().__init__(dtype)
        self._cluster, self._parts, self._name = cluster, parts, name
        self._fetched: tuple[int, int, Array] = -1, 0, np.empty(0)
        for part in parts:
            self._add_piece(part.span.stop - part.span.start)

    def _read(self, piece: int, start: int, stop: int) -> Array:
        held, first, values = self._fetched
        if held != piece or not first <= start <= stop <= first + len(values):
            call = Task(
                partition.read, self._parts[piece].digest, self._name, slice(start, max(stop, start + _ROWS_FETCHED))
            )
            _, first, values = self._fetched = piece, start, next(self._cluster.run([(call, piece)]))
        return values[start - first : stop - first]


def load_partitions(cluster: Cluster, spool: Spool) -> Rows:
    cluster.open()
    parts: list[_Part] = []
    ids, persons = spool.column(np.uint64), spool.column(np.int32)
    distinct = spool.column(np.uint64)  # each person's id once
    faults: dict[tuple[str, str], tuple[int, int]] = {}
    size = 0
    for survey in cluster.run((Task(partition.survey), index) for index in range(len(cluster.listing))):
        own = survey.outline
        parts.append(_Part(slice(size, size := size + own.size), survey.digest, len(distinct)))
        if own.persons is not None:
            persons.append(own.persons + len(distinct))
        if own.ids is not None:
            ids.append(own.ids)
            distinct.append(own.ids if own.persons is None else own.ids[np.diff(own.persons, prepend=-1) > 0])
        for key, (rows, people) in own.faults.items():
            before = faults.get(key, (0, 0))
            faults[key] = before[0] + rows, before[1] + people
        for text in survey.warnings if own.size or own.faults else ():  # an empty file among others is usual
            notes.warning("%s", text)
    cluster.run_if_unchanged()
    if len(ids) not in (0, size):
        raise DataError(f"Some files beside {cluster.listing[0][0]} have ids, and some do not. Export them alike.")
    repeats, originals = find_repeats(np.asarray(distinct), keep_last=False)
    if repeats.size:
        places = np.searchsorted([part.first_person for part in parts], [originals[0], repeats[0]], "right") - 1
        one, other = (cluster.listing[at][0] for at in places)
        raise DataError(
            f"{one} and {other} have an id in common, and {repeats.size:,} ids repeat across files in all. "
            "With Dask, all of a person's rows must be in one file. Partition the data by person."
        )

    cluster.serving = True

    def remote(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: _RemoteColumn(cluster, parts, name, each.dtype).as_array() for name, each in arrays.items()}

    return PartitionedRows(
        size,
        remote(own.columns),
        ids.as_array() if len(ids) or (not size and own.ids is not None) else None,
        persons.as_array() if len(persons) else None,
        remote(own.texts),
        faults,
        cluster=cluster,
        parts=parts,
    )
