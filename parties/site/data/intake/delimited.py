"""CSV and its relatives.

Polars reads the pieces of a file that are regular. It pads short rows and takes only strict quoting, so the `csv`
module reads every other piece, row by row.
"""

from __future__ import annotations

import codecs
import contextlib
import csv
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NoReturn

import numpy as np
import polars as pl
import webencodings

from parties.site.data.intake.layout import TOP_ROWS, find_header, refuse_summary_row
from parties.site.data.intake.table import Batch, Misfits, Notation, SourceTable, Wanted, row_numbers
from parties.site.data.intake_settings import IntakeSettings
from protocols.arrays import Array
from protocols.errors import DataError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_PIECE_BYTES = (1 << 18, 1 << 23)
_SHORT_PIECES = 3
_CELLS_AT_ONCE = 1 << 16
_CACHED_BYTES = 1 << 18
_TAIL_BYTES = 1 << 14
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
log = logging.getLogger(__name__)


def open_table(path: Path, settings: IntakeSettings, expected: Collection[str]) -> SourceTable:
    pieces = _pieces(path, settings.encoding or "utf-8")
    first = _text(next(pieces, b""))
    hint = re.match(r'"?sep=([^\w\n"])"?\n', first, re.ASCII)
    # The hint is no row: Excel does not show it.
    first = first[hint.end() if hint else 0 :]
    sample = first[: _PIECE_BYTES[0]].split("\n", TOP_ROWS)[:-1] or first.split("\n", 1)[:1]
    separator, at = _find_dialect(sample, settings.separator or (hint[1] if hint else _SEPARATORS), expected)
    body = first.split("\n", at)[-1]
    reader = _Reader(path, separator, itertools.chain([body.encode()], pieces), rows_above=at)
    estimate = path.stat().st_size * (first.count("\n", 0, _PIECE_BYTES[0]) + 1) // (len(first[: _PIECE_BYTES[0]]) + 1)
    return SourceTable(
        reader.names,
        lambda wanted: _read_ahead(reader.batches(wanted)),
        estimate,
        point_is_usual=reader.point_is_usual,
        misfits=reader.misfits,
        notations=reader.notations,
        first_rows=[_fields(line, separator) for line in sample[at + 1 :]],
    )


def _pieces(path: Path, encoding: str) -> Iterator[bytes]:
    """Whole lines in UTF-8, which end in LF or CRLF, a share of the file at a time."""
    rest = b""
    for block in _in_utf8(path, encoding):
        data = rest + block
        # A carriage return at the very end may yet get its line feed.
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
        if end:
            yield _regular(data[:end])
        rest = data[end:]
    # Old DOS programs end a file with Ctrl-Z.
    if rest := rest.removesuffix(b"\x1a"):
        if not rest.endswith(b"\r"):
            log.warning("%s does not end with a line break. Check that it was not cut short.", path)
        yield _regular(rest + b"\n")


def _in_utf8(path: Path, encoding: str) -> Iterator[bytes]:
    # The first pieces are read slowly, for the header and for how numbers are written, so they are short.
    usual = int(np.clip(path.stat().st_size // 18, *_PIECE_BYTES))
    sizes = itertools.chain([_PIECE_BYTES[0]] * _SHORT_PIECES, itertools.repeat(usual))
    with path.open("rb") as file:
        start, codec = file.read(3), codecs.lookup(encoding)
        blocks = iter(lambda: _read_block(file, next(sizes)), b"")
        file.seek(3 if start == codecs.BOM_UTF8 else 0)
        if start == codecs.BOM_UTF8 or (codec.name == "utf-8" and start[:2] not in _UTF16_MARKS):
            yield from blocks
        else:
            texts, _ = webencodings.iter_decode(blocks, webencodings.Encoding(encoding, codec))
            yield from (text.encode(errors="surrogatepass") for text in texts)


def _regular(lines: bytes) -> bytes:
    """Bytes that are no text become U+FFFD, which fits no codebook."""
    if b"\r" in lines:
        octets = np.frombuffer(lines, np.uint8)
        pairs = zip(_cached(octets[:-1]), _cached(octets[1:]), strict=True)
        if lines.endswith(b"\r") or any(((own == ord("\r")) & (after != ord("\n"))).any() for own, after in pairs):
            lines = lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return lines if lines.isascii() else lines.decode(errors="replace").encode()


def _text(piece: bytes) -> str:
    return piece.decode(errors="replace").replace("\r\n", "\n")


def _read_block(file: BinaryIO, size: int) -> bytes:
    """Ends after a line feed if one is near, which saves copying the text to cut it."""
    start = file.tell()
    file.seek(start + size)
    size += len(file.readline(size))
    file.seek(start)
    return file.read(size)


def _find_dialect(lines: list[str], separators: str, expected: Collection[str]) -> tuple[str, int]:
    """The separator that shows the most expected names, or failing that the most even rows, and the header's line."""
    options: list[tuple[tuple[int, int, int], str, int]] = []
    for separator in separators:
        if options and not any(separator in line for line in lines):
            continue
        top = [_fields(line, separator) for line in lines]
        at, score = find_header(top, expected)
        width = len(top[at])
        even = sum(len(row) == width for row in top[at:]) if width > 1 else 0
        named = any(re.search(r"[^\W\d]", cell) for cell in top[at])
        options.append(((score if expected else named, even, width), separator, at))
    (_, _, width), separator, at = max(options, key=lambda option: option[0])
    return separator if width > 1 else _NO_SEPARATOR, at


def _fields(line: str, separator: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return []


class _Reader:
    def __init__(self, path: Path, separator: str, pieces: Iterator[bytes], rows_above: int) -> None:
        self._path, self._separator, self._row = path, separator, rows_above
        self._pieces, self._tail = map(self._remember_tail, pieces), b""
        self._unread = io.StringIO()
        self._left = 0
        self.misfits = Misfits()
        self.notations: dict[int, Notation | None] = {}
        self._record_lines: list[str] = []
        self._space_before_quote = re.compile(f'(^|\n|{re.escape(separator)}) +"'.encode())
        self._space_after_quote = re.compile(f'" +(?=\n|{re.escape(separator)})')
        self._csv = csv.reader(self._lines(), delimiter=separator, skipinitialspace=True, strict=True)
        self.names = self._record()
        self._named = max((at + 1 for at, name in enumerate(self.names) if name.strip()), default=0)
        self._width = 0
        self._has_na = False  # looking for NA slows the parser, so it waits for a reason
        self.point_is_usual = separator in (",", _NO_SEPARATOR)

    def batches(self, wanted: Wanted) -> Iterator[Batch]:
        # The first row of data settles the width, since some programs end every row but the header with a separator.
        while not self._width and (self._left or self._load(next(self._pieces, b""))):
            yield from self._by_row(wanted, most=1)
        for piece in itertools.chain([self._unread.read().encode()], self._pieces):
            if (frame := self._at_once(piece, wanted)) is None:
                self._load(piece)
                while self._left:
                    yield from self._by_row(wanted, most=max(_CELLS_AT_ONCE // self._width, 1))
            else:
                rows = range(self._row + 1, self._row + 1 + frame.height)
                self._row += frame.height
                columns = frame.get_columns()
                yield Batch(rows, {at: (columns[at],) for at in wanted})
        self._check_last_row()

    def _remember_tail(self, piece: bytes) -> bytes:
        self._tail = (self._tail + piece[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return piece

    def _check_last_row(self) -> None:
        lines = _text(self._tail).split("\n")[:-1]
        while lines and not any(map(str.strip, _fields(lines[-1], self._separator))):
            lines.pop()
            self._row -= 1
        rows = (row for line in reversed(lines) if len(row := _fields(line, self._separator)) == self._width)
        if lines and len(_fields(lines[-1], self._separator)) == self._width:
            refuse_summary_row(self._path, self._row, next(rows), rows)

    def _at_once(self, data: bytes, wanted: Wanted) -> pl.DataFrame | None:
        """The piece, if each line is one row that is not blank and has all its fields."""
        quoted = b'"' in data
        if not data or (quoted and b" " in data and b' "' in data and self._space_before_quote.search(data)):
            return None
        numeric = self._numeric(wanted)
        frame = self._parse(data, quoted, numeric)
        if frame is None and numeric and not self._has_na:
            self._has_na = True
            frame = self._parse(data, quoted, numeric)
        if frame is None and (frame := self._parse(data, quoted, {})) is None:
            return None
        if quoted and _count(data, "\n") != frame.height:
            return None
        # A short or blank row leaves the last column null.
        if frame.to_series(-1).has_nulls():
            # Polars refuses a long row, so the right number of separators means that no row is short.
            separators = _count(data, self._separator)
            if quoted:
                separators -= _count_in_texts(frame, self._separator)
            if separators != frame.height * (self._width - 1):
                return None
        frame = frame.with_columns(pl.col(pl.Float64, pl.Int64).cast(pl.Float64).fill_null(np.nan))
        return None if _may_have_blank_row(frame) else frame

    def _numeric(self, wanted: Wanted) -> dict[int, Notation]:
        """The columns that Polars is to parse. It takes one decimal mark at a time."""
        if self.point_is_usual:
            return {at: "." for at, plain in wanted.items() if plain}
        proven = {at: notation for at in wanted if (notation := self.notations.get(at))}
        return {at: each for at, each in proven.items() if each != "." or "," not in proven.values()}

    def _parse(self, data: bytes, quoted: bool, numeric: Mapping[int, Notation]) -> pl.DataFrame | None:
        kinds = {at: pl.Int64 if notation == "whole" else pl.Float64 for at, notation in numeric.items()}
        schema, commas = {str(at): kinds.get(at, pl.String) for at in range(self._width)}, "," in numeric.values()
        with contextlib.suppress(pl.exceptions.PolarsError):
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=self._separator,
                schema=schema,
                quote_char='"' if quoted else None,
                null_values={str(at): "NA" for at in numeric} if numeric and self._has_na else None,
                truncate_ragged_lines=False,
                decimal_comma=commas,
            )
            # Polars would take the point in 1.234 for a decimal mark too.
            if not (commas and b"." in data and _count(data, ".") != _count_in_texts(frame, ".")):
                return frame
        return None

    def _by_row(self, wanted: Wanted, most: int) -> Iterator[Batch]:
        records: list[list[str]] = []
        numbers = []
        while self._left and len(records) < most:
            record = self._record()
            if any(map(str.strip, record)) and self._fits(record):
                records.append(record)
                numbers.append(self._row)
        if records:
            columns = {at: (pl.Series([record[at] for record in records], dtype=pl.String),) for at in wanted}
            yield Batch(row_numbers(numbers), columns)

    def _fits(self, record: list[str]) -> bool:
        if not self._width and len(record) >= self._named and not any(map(str.strip, record[len(self.names) :])):
            self._width = len(record)
        if len(record) != self._width:
            width = self._width or len(self.names)
            advice = (
                "Complete or delete the row, and check that the file was not cut short"
                if len(record) < width
                else f"Put quotes around values that contain {self._separator!r}, and name every column"
            )
            problem = f"the table has {width} fields, but this row has {len(record)}"
            if not self.misfits.tolerated:
                self._fail(f"{problem}. {advice}")
            self.misfits.found.append((self._row, "".join(self._record_lines).rstrip("\n"), problem))
            return False
        if len(self._record_lines) > 1 and self._swallows_rows():
            self._fail("a quotation mark joins it to the next row. Remove the mark, or the line break in the value")
        return True

    def _swallows_rows(self) -> bool:
        """Two stray quotation marks, such as ditto marks, make one value of the whole rows between them."""
        lines = [line.rstrip("\n").split(self._separator) for line in self._record_lines]
        # In a narrow table, a note of two lines can have just as many separators by chance.
        telling = self._width > 5 or ('"' in lines[0] and '"' in lines[-1])
        return telling and all(len(fields) == self._width for fields in lines)

    def _record(self) -> list[str]:
        self._row += 1
        self._record_lines.clear()
        try:
            return next(self._csv, [])
        except csv.Error:
            self._fail("a quoted value is not closed properly. Correct it, and check that the file was not cut short")

    def _lines(self) -> Iterator[str]:
        """Runs on into the next piece only when a quoted value does."""
        while self._left or self._load(next(self._pieces, b"")):
            line = self._unread.readline()
            self._left -= len(line)
            self._record_lines.append(line)
            yield self._space_after_quote.sub('"', line) if '" ' in line else line

    def _load(self, piece: bytes) -> int:
        self._unread, self._left = io.StringIO(text := _text(piece)), len(text)
        return self._left

    def _fail(self, problem: str) -> NoReturn:
        raise DataError(f"{self._path}, row {self._row}: {problem}.") from None


def _count(data: bytes, character: str) -> int:
    """Several times as fast as `bytes.count`."""
    return sum(int(np.count_nonzero(block == ord(character))) for block in _cached(np.frombuffer(data, np.uint8)))


def _cached(octets: Array) -> Iterator[Array]:
    """In blocks that stay in a core's cache."""
    return (octets[start : start + _CACHED_BYTES] for start in range(0, len(octets), _CACHED_BYTES))


def _count_in_texts(frame: pl.DataFrame, character: str) -> int:
    return sum(column.str.join().item().count(character) for column in frame if column.dtype == pl.String)


def _may_have_blank_row(frame: pl.DataFrame) -> bool:
    blank = np.ones(frame.height, np.bool_)
    for column in sorted(frame, key=lambda column: column.dtype == pl.String):
        if column.dtype == pl.String:
            blank &= (column.str.strip_chars().fill_null("") == "").to_numpy()
        else:
            blank &= np.isnan(column.to_numpy())
        if not blank.any():
            return False
    return True


def _read_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Parses the next piece while this one is checked."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(batches, None))
        while batch := coming.result():
            coming = pool.submit(lambda: next(batches, None))
            yield batch
