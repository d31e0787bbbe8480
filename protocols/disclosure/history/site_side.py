"""A site's part in one job's check: its sets, its matrices, and what it can show of them alone."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols import wire
from protocols.arrays import Array
from protocols.disclosure.history import hidden_groups, standard
from protocols.disclosure.history.blind_spots import BlindSpots, Doubts
from protocols.disclosure.history.catalogue import Catalogue, RecordedSet
from protocols.disclosure.history.claims import Claim, MatrixKey
from protocols.disclosure.history.ledger import ReleaseLedger, SetId
from protocols.disclosure.history.local_test import Spans
from protocols.disclosure.history.matrix import SetMatrix, SetVersion, is_trait
from protocols.disclosure.history.proposal import ProposedSets
from protocols.disclosure.history.selection import Evaluator, Selection, without_needs, wording
from protocols.job.analysis import Shares
from protocols.job.people import People
from protocols.job.site import Site
from protocols.sharing.encoding import SMALL_COUNTS, small_counts

_DIGEST_BITS = 64
_WORDING_BYTES = 4


class MatrixOutline(NamedTuple):
    """What the parties need to know of a matrix. It is public."""

    key: MatrixKey
    size: int
    """Its columns, old and new."""
    unchecked: int
    """How many of the first did not pass under today's standard. The rest are judged by what they add to these."""
    selectors: Sequence[str]
    recorded: int = 0
    """How many of its columns are old."""
    sets: bytes = b""
    """A digest of which sets they are, if that makes matrices equal unless values were corrected."""


def _wording(people: Selection) -> bytes:
    """A digest of its conditions, and then one of the values that it needs as well."""
    texts = (wording(without_needs(people)), wording(people))
    return b"".join(hashlib.sha256(text.encode()).digest()[:_WORDING_BYTES] for text in texts)


def _starts(digests: bytes) -> tuple[bytes, ...]:
    return digests, digests[:_WORDING_BYTES], b""


class SiteSide:
    def __init__(self, site: Site, claims: Iterable[Claim]) -> None:
        self._site, self._ledger = site, ledger = site, site.ledger
        self._catalogue = Catalogue.of(ledger)
        self.proposal = ProposedSets(claims, self._catalogue)
        self.keys = [] if self.proposal.intricate else [key for key in self.proposal.columns if key.kind != "shown"]
        """The matrices to test. The others gain the job's sets whenever its answer is exact."""
        evaluator = Evaluator(site.people)
        number = functools.cache(lambda people: ledger.number(evaluator.members(people)))
        self.numbers: list[int] = [number(evaluator.simplified(each)) for each in self.proposal.selections]
        self.wordings = list(map(_wording, self.proposal.selections))
        self._is_trait = functools.cache(lambda name: site.people.several_rows and is_trait(site.unconfined, name))
        self._blind_spots, self._cleared = BlindSpots(site, self._catalogue), functools.cache(self._clearance)
        self.standard = standard.digest(site.policy, site.terms.sites)

    _ledger: ReleaseLedger

    @functools.cached_property
    def _everyone(self) -> People:
        """With all variables, since an assurance may be about one that this job may not read."""
        site = self._site
        return site.people if site.rows is site.unconfined else People(site.unconfined, np.zeros(0, np.bool_))

    def _versions(self, key: MatrixKey) -> Callable[[int], int]:
        """From a snapshot to the version of the values that the matrix tells apart."""
        # How many gaps have been filled is no secret, and nor is how many records a cohort's sites have corrected.
        if key.missing or key.kind == "linked":
            return lambda _: 0
        return functools.partial(self._ledger.version, key.variable)

    def _recorded(self, key: MatrixKey, sets: Iterable[RecordedSet]) -> list[SetVersion]:
        version = self._versions(key)
        return [(number, version(record.snapshot)) for record, _, number in sets]

    def _new(self, key: MatrixKey) -> list[SetVersion]:
        version = self._versions(key)(self._ledger.snapshot)
        return [(self.numbers[at], version) for at in self.proposal.parts(key)]

    def matrix(self, key: MatrixKey) -> SetMatrix:
        columns = self._recorded(key, self._catalogue.columns(key)) + self._new(key)
        return SetMatrix(self._ledger, key.variable, columns, trait=self._is_trait(key.variable))

    def redundant(self, job: str, key: MatrixKey, dependent: Sequence[int]) -> list[SetId]:
        """The sets that later tests can leave out, given the columns that were found to follow from others."""
        parts = self.proposal.parts(key)
        found = [(job, at) for at in sorted(set(self.proposal.columns[key]).difference(parts))]
        # With a site away, sets that add up here may not do so there.
        if dependent and not any(self._blind_spots.lacks_a_site(each.record) for each in self._catalogue.sets(key)):
            ids = [each.id for each in self._catalogue.columns(key)] + [(job, at) for at in parts]
            found += [ids[at] for at in dependent]
        return found

    def outline(self, key: MatrixKey) -> MatrixOutline:
        old = self._catalogue.columns(key)
        unchecked = max((at for at, each in enumerate(old, 1) if each.record.standard != self.standard), default=0)
        absent = (at for at, each in enumerate(old[:unchecked]) if self._blind_spots.lacks_a_site(each.record))
        unchecked = next(absent, unchecked)
        selectors = sorted(self.proposal.selectors(key) - {key.variable})
        new = self.proposal.parts(key)
        # A trait has other rows than a measurement, and linked records have the columns of a second matrix too.
        plain = not (self._site.people.several_rows or key.kind == "linked")
        sets = hashlib.sha256(self._catalogue.digests[key] + wire.pack(new)).digest()[:16] * plain
        return MatrixOutline(key, len(old) + len(new), unchecked, selectors, len(old), sets)

    def doubts(self, linking: Collection[str]) -> Doubts:
        return self._blind_spots.doubts(self.proposal.columns, self._variables_with_hidden_groups(), linking)

    def assurances(self) -> list[tuple[MatrixKey, bool]]:
        """For the job's matrices with its sets, and for any others of which this site has not spoken yet."""
        site = self._site
        if not site.own_policy.allow_site_comparison:
            return []
        unassured = self._catalogue.unassured(site.name, standard.thresholds(site.policy))
        others = (key for key in unassured if key not in self.proposal.columns)
        keys = [*self.keys, *(key for key in others if key.variable in site.unconfined.columns)]
        doubted = self._blind_spots.forgotten(keys)
        return [(key, key not in doubted and self._cleared(key) is not None) for key in keys]

    def _as_recorded(self, key: MatrixKey) -> list[int] | None:
        """For each new set, a recorded one that is the same here, if all have one.

        Several may be, of which another site's rows rule some out. Those that are worded most alike are the safest
        guess.
        """
        if any(self.numbers[at] not in self._catalogue.numbers for at in self.proposal.parts(key)):
            return None
        places: dict[tuple[SetVersion, bytes], int] = {}
        recorded = self._catalogue.sets(key)
        for at, (each, version) in enumerate(zip(recorded, self._recorded(key, recorded), strict=True)):
            if self._blind_spots.hides(each.record):
                continue
            for start in _starts(each.record.wordings[each.position] if each.record.wordings else b""):
                places.setdefault((version, start), at)
        found = []
        for at, version in zip(self.proposal.parts(key), self._new(key), strict=True):
            matches = [places[version, start] for start in _starts(self.wordings[at]) if (version, start) in places]
            if not matches:
                return None
            found.append(matches[0])
        return found

    def _clearance(self, key: MatrixKey) -> bytes | None:
        """What must be the same at all sites for the matrix to pass, if it passes here."""
        policy = self._site.policy
        if key.missing and key.kind != "by site" and self._everyone.gaps(key.variable) is None:
            return b""
        matrix, spans = self.matrix(key), self._ledger.cache.setdefault(Spans, Spans())
        span = spans.of(matrix, len(matrix.columns) - len(self.proposal.parts(key)))
        if not span.clears(matrix, standard.strictest_limit(policy, key)):
            return None
        return span.dependencies if standard.guards_sites(policy, key) else b""

    def share(self) -> Shares:
        findings = [self._as_recorded(key) for key in self.keys] + [self._cleared(key) for key in self.keys]
        apart = [self._stand_apart(variable) for variable in self._variables_with_hidden_groups()]
        return {
            "agreement": small_counts(
                self._for_comparison(findings).reshape(2, len(self.keys), -1 if self.keys else 1)
            ),
            "apart": small_counts(np.hstack([np.zeros((2, 0)), *apart])),
        }

    def _for_comparison(self, findings: Sequence[Any]) -> Array:
        """Digests, weighted so that their sum over the sites is zero if they are all the same and none is None."""
        site = self._site
        taking_part = {name for sites in (*self._catalogue.site_sets, site.chosen_sites) for name in sites}
        names = [name for name in site.terms.sites if name in taking_part]
        bits = SMALL_COUNTS.integer_bits - len(names).bit_length()
        length = 4 * -(-_DIGEST_BITS // bits)

        def digest(found: Any) -> bytes:
            return (
                os.urandom(length)
                if found is None
                else hashlib.shake_128(wire.pack((site.order.job, found))).digest(length)
            )

        words = np.frombuffer(b"".join(map(digest, findings)), "<u4").astype(np.int64) % (1 << bits)
        if names == [site.name]:
            return np.asarray(words * np.repeat([found is None for found in findings], length // 4))
        return words * (0 if site.name not in names else len(names) - 1 if site.name == names[0] else -1)

    def _variables_with_hidden_groups(self) -> list[str]:
        shown = {key.variable for key in self.proposal.columns if key.kind == "shown"}
        return sorted({name for name in shown if self._catalogue.hidden.get(name)} | set(self.proposal.hidden))

    def _stand_apart(self, variable: str) -> Array:
        key = MatrixKey(variable, "shown")
        shown, hidden = self._catalogue.sets(key), self._catalogue.hidden.get(variable, [])
        now_shown, now_hidden = self.proposal.columns.get(key, []), self.proposal.hidden.get(variable, [])
        return hidden_groups.stand_apart(
            self._ledger,
            [each.number for each in shown],
            [self.numbers[at] for at in now_shown],
            [each.number for each in hidden],
            [self.numbers[at] for at in now_hidden],
        )
