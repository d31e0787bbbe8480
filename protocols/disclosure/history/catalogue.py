"""What all the records add up to: each matrix's columns, the hidden groups, and the noisy sums so far."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from protocols import wire
from protocols.disclosure.history.claims import Kind, MatrixKey
from protocols.disclosure.history.ledger import ReleaseLedger, ReleaseRecord, SetId


class RecordedSet(NamedTuple):
    record: ReleaseRecord
    position: int
    number: int

    @property
    def id(self) -> SetId:
        return self.record.job, self.position


class Catalogue:
    """It holds nothing that differs between sites, but for the numbers of the sets and what a site has forgotten."""

    def __init__(self, records: Sequence[ReleaseRecord]) -> None:
        self._records, self.size = records, 0
        self.digest = b""
        self._sets: dict[MatrixKey, list[RecordedSet]] = defaultdict(list)
        self._redundant: dict[MatrixKey, set[SetId]] = defaultdict(set)
        self.digests: dict[MatrixKey, bytes] = defaultdict(bytes)
        """Equal for matrices that have gained and lost the same sets."""
        self.numbers: set[int] = set()
        """Of all sets that any record has."""
        self.hidden: dict[str, list[RecordedSet]] = defaultdict(list)
        self.forms: dict[tuple[str, Kind], dict[str, int]] = defaultdict(dict)
        self.draws: Counter[str] = Counter()
        self.jobs: dict[str, list[str]] = defaultdict(list)
        """By variable, those that involved it."""
        self.latest: dict[bytes, ReleaseRecord] = {}
        """By the digest of a request."""
        self.site_sets: dict[tuple[str, ...], str] = {}
        """Each choice of sites so far, with a job that made it."""
        self.assured: dict[str, dict[MatrixKey, bool]] = defaultdict(dict)
        """By site: whether it clears a matrix alone, if it has said so since the matrix last gained its people."""
        self.assured_under: dict[str, tuple[float, ...]] = {}
        self.has_forgotten = False

    @classmethod
    def of(cls, ledger: ReleaseLedger) -> Catalogue:
        """Reads only the records that are new since the last call."""
        records, catalogue = ledger.records(), ledger.cache.get(cls)
        if catalogue is None or catalogue._records is not records:
            catalogue = ledger.cache[cls] = cls(records)
        for record in records[catalogue.size :]:
            catalogue._add(record)
        return catalogue

    def _add(self, record: ReleaseRecord) -> None:
        self.size += 1
        self.numbers.update(record.sets)
        self.digest = hashlib.sha256(self.digest + record.job.encode()).digest()
        for key, positions in record.columns.items():
            self._sets[key] += [RecordedSet(record, at, record.sets[at]) for at in positions]
            self.digests[key] = hashlib.sha256(self.digests[key] + wire.pack((record.job, positions))).digest()
        for key, ids in record.redundant.items():
            self._redundant[key].update(ids)
            self.digests[key] = hashlib.sha256(self.digests[key] + wire.pack(ids)).digest()
        for variable, positions in record.hidden.items():
            self.hidden[variable] += [RecordedSet(record, at, record.sets[at]) for at in positions]
        for subject, forms in record.forms.items():
            self.forms[subject] |= forms
        self.draws.update(record.draws)
        for variable in record.draws:
            self.jobs[variable].append(record.job)
        self.latest[record.request], self.site_sets[record.sites] = record, record.job
        self.has_forgotten |= record.forgotten
        for name in self.assured.keys() & set(record.sites):
            for key in record.columns:
                self.assured[name].pop(key, None)
                if key.kind == "sums":
                    self.assured[name].pop(key._replace(kind="linked"), None)
        for name, assurances in record.assurances.items():
            if self.assured_under.get(name) != record.thresholds:
                self.assured[name], self.assured_under[name] = {}, record.thresholds
            self.assured[name].update((MatrixKey(*key), cleared) for key, cleared in assurances)

    def unassured(self, site: str, thresholds: tuple[float, ...]) -> list[MatrixKey]:
        assured = self.assured[site] if self.assured_under.get(site) == thresholds else {}
        return [key for key in self._sets if key not in assured and key.kind != "shown"]

    def has(self, key: MatrixKey) -> bool:
        return bool(self._sets.get(key))

    def sets(self, key: MatrixKey) -> list[RecordedSet]:
        """All that were ever recorded in the matrix. Linked records can cancel against any sums, so those count too."""
        own = self._sets.get(key, [])
        if key.kind != "linked":
            return own
        return sorted(self._sets.get(key._replace(kind="sums"), []) + own, key=lambda each: each.record.sequence)

    def columns(self, key: MatrixKey) -> list[RecordedSet]:
        """Those that are not known to follow from the others."""
        redundant = self._redundant.get(key)
        return [each for each in self.sets(key) if each.id not in redundant] if redundant else self.sets(key)
