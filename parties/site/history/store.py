"""The site's durable history of releases, shared by all analysts."""

from __future__ import annotations

import functools
import hashlib
import hmac
import secrets
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parties.site.access import MAIN
from parties.site.data.columns import stretches
from parties.site.history import format_1, register, sets
from parties.site.history.losses import Losses
from parties.site.history.stored_arrays import StoredArray
from parties.site.history.versions import move, moves_in
from parties.storage import open_database
from protocols import wire
from protocols.arrays import Bits
from protocols.consortium.codebook import Codebook
from protocols.disclosure.history.ledger import NOBODY, ReleaseRecord
from protocols.errors import Unavailable
from protocols.rows import Rows, from_bits, to_bits

_SCHEMA = f"""
{register.SCHEMA};
{sets.SCHEMA};
CREATE TABLE secret (secret BLOB);
CREATE TABLE postings (job TEXT PRIMARY KEY, confirmed INTEGER, content BLOB)
"""
_LOCK_SECONDS = 60.0


def _in_order(record: ReleaseRecord) -> tuple[int, str]:
    return record.sequence, record.job


class StoredHistory:
    """One for all of a site's data sets, since they can hold the same people.

    Only the job that holds the lock touches the database.
    """

    def __init__(
        self,
        folder: Path,
        codebook: Codebook,
        datasets: Mapping[str, Rows],
        separate: Collection[str] = (),
        frozen: Mapping[str, str] = {},
    ) -> None:
        """`separate` names the data sets whose people are in no other, and `frozen` each frozen version's source."""
        self._db = open_database(
            folder / "history.sqlite", 2, _SCHEMA, survive_power_loss=True, upgrades={1: format_1.upgrade}
        )
        try:
            with self._db:
                query = "INSERT INTO secret SELECT ? WHERE NOT EXISTS (SELECT * FROM secret)"
                self._db.execute(query, [secrets.token_bytes(32)])
            self.register = register.Register(self._db, codebook, folder)
            rows_stored = self._db.execute("SELECT confirmed, content FROM postings")
            self._records = sorted((_from_row(*row) for row in rows_stored), key=_in_order)
            self._follow_moves()  # those that a crash has left
            for name, rows in datasets.items():
                # A frozen version holds people of its source, and of no other data set.
                apart = datasets.keys() - {name, frozen[name]} if name in frozen else {*separate, *frozen}
                self.register.enter(name, rows, datasets, apart)
                self._follow_moves()
        except BaseException:
            self.close()
            raise
        (self._secret,) = self._db.execute("SELECT secret FROM secret").fetchone()
        self.sets = sets.SetStore(self._db, self.register.size)
        self.persons = self.register.persons() if codebook.several_rows else None
        self.version = functools.cache(self.register.last_revision)
        self._revised_sets: dict[tuple[str, int, int], int] = {}
        self.cache: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self._holder: str | None = None
        self.losses = Losses(self._db, self._records)
        self._forgotten = [record for record in self._records if record.forgotten]
        self.digests = {
            name: hashlib.sha256(codebook.digest.encode() + self.register.digest_of(name)).digest() for name in datasets
        }
        """Of each data set, with the codebook by which it is read."""
        self.ledgers = {name: DatasetLedger(self, name, rows.size) for name, rows in datasets.items()}

    def _follow_moves(self) -> None:
        """Rewrites the sets of earlier releases, where the register has found that one slot stood for two rows."""
        if not (moves := self.register.moves[:]).size:
            return
        store, size = sets.SetStore(self._db, self.register.size), self.register.size

        @functools.cache
        def moved(snapshot: int, number: int) -> int:
            return store.number(to_bits(move(from_bits(store.members(number), size), *moves_in(moves, snapshot))))

        with self._db:
            for record in self._records:
                record.sets = [moved(record.snapshot, number) for number in record.sets]
                self._db.execute("UPDATE postings SET content = ? WHERE job = ?", [_content(record), record.job])
            self.register.moves.replace(moves[:0])

    def close(self) -> None:
        """Sets that no record has used are not kept."""
        self._db.close()

    def lock(self, job: str) -> None:
        if self._holder != job and not self._lock.acquire(timeout=_LOCK_SECONDS):
            raise Unavailable("A site's history is held by another job. Try again shortly.")
        self._holder = job

    def unlock(self, job: str) -> None:
        if self._holder and job in (self._holder, self._holder.partition("/")[0]):  # or one of its stages
            self._holder = None
            self._lock.release()

    def records(self) -> Sequence[ReleaseRecord]:
        return self._records

    def revised(self, variable: str, one: int, other: int) -> int:
        if one == other:
            return NOBODY
        key = variable, min(one, other), max(one, other)
        if key not in self._revised_sets or not self.sets.has(self._revised_sets[key]):
            self._revised_sets[key] = self.sets.number(to_bits(self.register.revised(*key)))
        return self._revised_sets[key]

    def reserve(self, record: ReleaseRecord) -> None:
        self._write("INSERT INTO postings VALUES (?, ?, ?)", record.job, record.confirmed, _content(record))
        if self._records and _in_order(record) < _in_order(self._records[-1]):
            self._records = sorted([*self._records, record], key=_in_order)
        else:
            self._records.append(record)
        self.losses.count(record)
        self._forgotten += [record] * record.forgotten

    def to_rebuild(self) -> Sequence[ReleaseRecord]:
        records, self._forgotten = self._forgotten, []
        return records

    def amend(self, records: Sequence[ReleaseRecord]) -> None:
        if amended := {record.job: record for record in records}:
            rows = [(_content(record), record.job) for record in records]
            self._db.executemany("UPDATE postings SET content = ? WHERE job = ?", rows)
            self._db.commit()
            self._records = [amended.get(record.job, record) for record in self._records]

    def unchanged_since(self) -> dict[str, tuple[bytes, int]]:
        """For each data set: its digest, and a `sequence` from which on all its records were made from these rows."""
        until, found = self.losses.until, {}
        unsure = max([-1 if until is None else until, *(each.sequence for each in self._records if each.forgotten)])
        for name, ledger in self.ledgers.items():
            first = next((each.sequence for each in self._records if each.snapshot == ledger.snapshot), None)
            digest, since = self.losses.unchanged_since.get(name, (b"", 0))
            if digest != self.digests[name]:
                since = max(len(self._records) if first is None else first, unsure + 1)
            found[name] = self.digests[name], since
        return found

    def strike(self, job: str) -> None:
        if any(record.job == job for record in self._records):
            self._attachment(job).replace(np.empty(0))
            self._write("DELETE FROM postings WHERE job = ?", job)
            self._records = [record for record in self._records if record.job != job]
            self.losses.strike(job)

    def settle(self, job: str) -> None:
        self.lock(job)
        if self._records and (record := self._records[-1]).job == job:
            self._write("UPDATE postings SET confirmed = 1 WHERE job = ?", job)
            record.confirmed = True
            self.losses.count(record)
        self.unlock(job)

    def attach(self, job: str, content: bytes) -> None:
        self._attachment(job).replace(np.frombuffer(content, np.uint8))
        self._db.commit()

    def attachment(self, job: str) -> bytes:
        return self._attachment(job)[:].tobytes()

    def _attachment(self, job: str) -> StoredArray:
        return StoredArray(self._db, "attachment", job, np.uint8)

    def _write(self, statement: str, *values: object) -> None:
        # No rollback on failure: the open transaction also holds new sets, which the job may still use.
        self._db.execute(statement, values)
        self._db.commit()

    def secret_number(self, index: int) -> int:
        return int.from_bytes(hmac.digest(self._secret, b"number %d" % index, "sha256"))


class DatasetLedger:
    """The history as it bears on one data set's rows. Implements `ReleaseLedger`."""

    def __init__(self, history: StoredHistory, dataset: str, rows: int) -> None:
        self._history, self._dataset, self._rows = history, dataset, rows
        self.snapshot, self._slots = history.register.snapshot_of(dataset), history.register.slots_of(dataset)
        self.persons, self.secret_number = history.persons, history.secret_number
        self.lock, self.unlock, self.records = history.lock, history.unlock, history.records
        self.reserve, self.strike, self.settle = history.reserve, history.strike, history.settle
        self.attach, self.attachment, self.cache = history.attach, history.attachment, history.cache
        self.members, self.stretches, self.overlaps = (
            history.sets.members,
            history.sets.stretches,
            history.sets.overlaps,
        )
        self.version, self.revised = history.version, history.revised
        self.to_rebuild, self.amend = history.to_rebuild, history.amend
        self.site_sets, self.lost_variables = history.losses.site_sets, history.losses.variables

    def lost_until(self) -> int | None:
        return self._history.losses.until

    def has_rows_of(self, record: ReleaseRecord, dataset: str | None) -> bool:
        losses, name = self._history.losses, dataset or MAIN
        digest, since = losses.unchanged_since.get(name, (b"", 0))
        same = name == self._dataset and digest == self._history.digests[name]
        return same and losses.until is not None and since <= record.sequence <= losses.until

    def by_slot(self, rows: Bits) -> Bits:
        size = self._history.register.size
        if self._slots is None:
            return rows if 64 * len(rows) >= size else np.pad(rows, (0, -(-size // 64) - len(rows)))
        chosen, by_slot = from_bits(rows, self._rows), np.zeros(size, np.bool_)
        for stretch in stretches(self._rows):
            by_slot[self._slots[stretch].astype(np.intp)] = chosen[stretch]
        return to_bits(by_slot)

    def number(self, rows: Bits) -> int:
        return self._history.sets.number(self.by_slot(rows))


def _content(record: ReleaseRecord) -> bytes:
    return wire.pack(record.plain())


def _from_row(confirmed: int, content: bytes) -> ReleaseRecord:
    record = ReleaseRecord.from_plain(wire.unpack(content))
    record.confirmed = bool(confirmed)
    return record
