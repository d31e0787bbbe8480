"""What runs at a worker of the site's own Dask cluster. Each function returns its error instead of raising it.

An error's text can quote the data. Dask would copy it into logs, while the site passes it on only to the custodian.
"""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parties.site.data.intake import ParquetPart, load_rows, partitions
from parties.site.data.intake_settings import IntakeSettings, Source
from protocols import wire
from protocols.arrays import Array, Bits
from protocols.consortium.codebook import Codebook
from protocols.errors import DataError
from protocols.rows import Block, Rows, from_bits
from protocols.version import VERSION

Listing = list[tuple[Source | ParquetPart, int, int]]
"""Each partition, with its size and the time of its last change."""


class Changed(Exception):
    """A partition is no longer what the snapshot read."""


@dataclass(repr=False)
class Failed:
    error: Exception


class Task:
    """A task. Dask looks for keys and tasks in plain arguments, but not in this."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self, *inputs: Any) -> Any:
        for each in inputs:
            if isinstance(each, Failed):
                return each
        try:
            with np.errstate(all="ignore"):
                return self._function(*inputs, *self._arguments)
        except Exception as error:
            return Failed(error)


def list_partitions(source: Path, version: str) -> Listing:
    if version != VERSION:
        raise DataError(f"A Dask worker runs smpc {VERSION}, and the site {version}. Install the same version.")
    listing: Listing = []
    for part in partitions(source):
        try:
            status = Path(str(part)).stat()
        except OSError as error:
            raise DataError(f"A Dask worker cannot read {part}: {error.strerror}.") from None
        listing.append((part, status.st_size, status.st_mtime_ns))
    return listing


class _Warnings(logging.Handler):
    """Intake's, from this thread only."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.texts.append(record.getMessage())


class Loaded:
    """A validated partition. Dask keeps it, and makes it again if its worker is lost."""

    def __init__(self, part: Source | ParquetPart, codebook: Codebook, settings: IntakeSettings) -> None:
        notes, handler = logging.getLogger("parties.site.data.intake"), _Warnings()
        notes.propagate = False
        notes.addHandler(handler)
        try:
            self.rows = rows = load_rows(part, codebook, settings)
        finally:
            notes.removeHandler(handler)
        self.warnings, digest = handler.texts, hashlib.sha256(VERSION.encode())
        self._arrays = [*rows.columns.values(), *rows.texts.values(), *([] if rows.ids is None else [rows.ids])]
        for array in self._arrays:
            digest.update(wire.pack(array.tolist()) if array.dtype.kind == "T" else np.ascontiguousarray(array).data)
        self.digest = digest.digest()

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def verified(self, digest: bytes) -> Rows:
        if digest != self.digest:
            raise Changed
        return self.rows


@dataclass(repr=False)
class PartitionOutline:
    outline: Rows
    """With its size, ids, persons and faults, and with empty columns and texts."""
    digest: bytes
    warnings: list[str]


def survey(loaded: Loaded) -> PartitionOutline:
    def emptied(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array[:0].copy() for name, array in arrays.items()}

    rows = loaded.rows
    outline = dataclasses.replace(rows, columns=emptied(rows.columns), texts=emptied(rows.texts))
    return PartitionOutline(outline, loaded.digest, loaded.warnings)


def read(loaded: Loaded, digest: bytes, name: str, span: slice) -> Array:
    rows = loaded.verified(digest)
    return (rows.columns if name in rows.columns else rows.texts)[name][span]


def apply(
    loaded: Loaded,
    digest: bytes,
    function: Callable[[Iterable[Block]], Any],
    names: Collection[str],
    among: Bits | None,
    size: int,
    first_position: int,
    first_person: int,
) -> Any:
    """`Rows.scan`, with only the named columns."""
    rows = loaded.verified(digest)
    persons = None if rows.persons is None else rows.persons + first_person
    rows = Rows(rows.size, {name: rows.columns[name] for name in names}, persons=persons, first_position=first_position)
    return function(rows.blocks(None if among is None else from_bits(among, rows.size), size))
