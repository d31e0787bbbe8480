"""Keeps columns on disk, in a private file that has no name.

The system frees such a file when it is closed or its process ends, so not even a crash leaves anyone's data behind.
"""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from parties.site.data.columns import OuterColumn
from protocols import wire
from protocols.arrays import Array
from protocols.errors import DataError
from protocols.rows import is_missing


class Spool:
    """It is read without mapping, so its pages count towards no limit on the process's memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._end, self._lock = folder, 0, threading.Lock()
        with self._explained():
            self._file = tempfile.TemporaryFile(dir=folder, prefix="spool-")  # noqa: SIM115

    def close(self) -> None:
        with contextlib.suppress(OSError):  # what could not be written is no longer wanted
            self._file.close()

    def column(self, dtype: DTypeLike) -> SpooledColumn:
        return (_SpooledTexts if np.dtype(dtype).kind == "T" else SpooledColumn)(self, dtype)

    def write(self, content: Array) -> int:
        """Returns where it starts."""
        with self._lock, self._explained():
            start = self._file.seek(self._end)
            self._end += self._file.write(np.ascontiguousarray(content).view(np.uint8).data)
            self._file.flush()
        return start

    def read(self, start: int, count: int, dtype: DTypeLike) -> Array:
        content = np.empty(count, dtype)
        with self._lock:
            self._file.seek(start)
            if self._file.readinto(content.view(np.uint8).data) != content.nbytes:
                raise OSError("The spool is shorter than what was written to it.")
        return content

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"Cannot write working data to {self._folder}: {error.strerror}. Make room there, or change `state`."
            ) from None


class SpooledColumn(OuterColumn):
    def __init__(self, spool: Spool, dtype: DTypeLike) -> None:
        super().__init__(dtype)
        self._spool = spool
        self._places: list[int] = []
        self.complete = self.dtype.kind in "fi"

    def append(self, values: Array) -> None:
        self._places.append(self._spool.write(self._stored(values)))
        self._add_piece(len(values))
        self.complete = self.complete and not is_missing(values).any()

    def _stored(self, values: Array) -> Array:
        return values.astype(self.dtype, copy=False)

    def _read(self, piece: int, start: int, stop: int) -> Array:
        return self._spool.read(self._places[piece] + start * self.dtype.itemsize, stop - start, self.dtype)


class _SpooledTexts(SpooledColumn):
    def __init__(self, spool: Spool, dtype: DTypeLike) -> None:
        super().__init__(spool, dtype)
        self._lengths: list[int] = []

    def _stored(self, values: Array) -> Array:
        packed = wire.pack(values.tolist())
        self._lengths.append(len(packed))
        return np.frombuffer(packed, np.uint8)

    def _read(self, piece: int, start: int, stop: int) -> Array:
        packed = self._spool.read(self._places[piece], self._lengths[piece], np.uint8)
        return np.array(wire.unpack(packed.tobytes())[start:stop], self.dtype)
