"""What the sites keep of a released cohort, so that a later job can tell how the data has changed under it.

Each site keeps keyed digests of the records behind each criterion, and an additive share of the true counts. With the
digests a later job finds the cohort again on the records that it saw, and counts the people whose records have changed.
With the shares it learns, in secret, how far what it finds is from what was released.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from protocols import wire
from protocols.analyses.cohort.criteria import EventTest
from protocols.analyses.cohort.evaluation import CohortEvaluation, Wording
from protocols.analyses.cohort.linking import Linking
from protocols.arrays import Array, Bits, Integers
from protocols.disclosure.groups import group_sizes, small
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party
from protocols.job.site import Site
from protocols.mpc.membership import Run, Test
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import SMALL_COUNTS, Contribution, flags, small_counts
from protocols.sharing.field import NARROW

_KEY_NUMBER = 1 << 32  # of the site's secret numbers
_HALF = SMALL_COUNTS.integer_bits


class Asked(NamedTuple):
    job: str
    wording: Wording
    counts: int
    """How many it released."""


class Change(NamedTuple):
    slight: Test
    """Holds if the records have changed for so few people, or at so few sites, that any count could show them."""
    released: Shared | None
    """The counts, unless a site has lost its share."""


class _Kept(NamedTuple):
    spellings: bytes
    fingerprints: Sequence[bytes]
    share: Integers
    stamps: Sequence[bytes]
    roll: bytes
    linkage: str
    """Digests that were made under other rules cannot be compared."""


def _in_halves(numbers: Array) -> Contribution:
    return small_counts(np.divmod(numbers, 1 << _HALF))


def _joined(halves: Shared) -> Shared:
    return halves[0] * (1 << _HALF) + halves[1]


def _key(site: Site) -> bytes:
    return site.ledger.secret_number(_KEY_NUMBER).to_bytes(32)  # type: ignore[no-any-return]


def _digests(kept: bytes) -> Bits:
    return np.frombuffer(kept, "<u8")


def _fewest_changed(before: Bits, now: Bits) -> int:
    """People can have equal fingerprints, if their records are the same and no rule links them."""
    _, which = np.unique(np.concatenate([before, now]), return_inverse=True)
    gains = np.bincount(which, np.repeat([-1, 1], [len(before), len(now)]))
    return int(max(gains[gains > 0].sum(), -gains[gains < 0].sum()))


class Changes(Part):
    def __init__(self, plan: Plan, linking: Linking, evaluation: CohortEvaluation) -> None:
        super().__init__(plan)
        self._linking, self._evaluation = linking, evaluation

    # At the parties

    async def keep(self, party: Party, question: str, counts: Shared) -> None:
        """Is called while the job holds the history, and before anything is released."""
        pads = _joined((await party.sum(self.share_pads, size=counts.size))["pads"])
        await party.sum(self.store, question=question, masked=await party.engine.reveal("masked", counts + pads))

    async def since(self, party: Party, earlier: Sequence[Asked]) -> dict[str, Change]:
        """By job, but for those from whose data no site has anybody. Only that is opened."""
        pooled = await party.sum(self.compare, earlier=earlier)
        related, found = await pooled.any("related"), {}
        released, by_criterion = _joined(pooled["released"]), pooled["by criterion"]
        for at, (job, wording, counts) in enumerate(earlier):
            criteria = len(self._evaluation.tests([wording])[0])
            slight = [Run(by_criterion[each], range(1, party.sites + 1)) for each in range(criteria)]
            slight += [Run(sizes, among[1:]) for sizes, among in small(party.policy, pooled["changed"][:, at])]
            if related[at]:
                found[job] = Change(slight, released[:counts] if all(note[at] for note in pooled.notes) else None)
            released, by_criterion = released[counts:], by_criterion[criteria:]
        return found

    # At a site

    def _spellings(self) -> bytes:
        """Changes with anything that could alter a link."""
        digests = np.ascontiguousarray(self._linking.spellings.digests.T).view("<u8")
        return hashlib.sha256(np.sort(digests[:, 0]).tobytes()).digest()

    def _by_test(self, site: Site, wording: Wording, digests: Callable[[EventTest, bool, bytes], Bits]) -> list[Bits]:
        tests, anchors = self._evaluation.tests([wording])
        return [digests(test, bool(test.anchor) or test in anchors, _key(site)) for test in tests]

    def _fingerprints(self, site: Site, question: str) -> list[Bits]:
        return self._by_test(site, Wording(question), self._evaluation.timelines(site).fingerprints)

    def _stamps(self, site: Site, question: str) -> list[Bits]:
        return self._by_test(site, Wording(question), self._evaluation.timelines(site).stamps)

    def _mark_seen(self, site: Site, past: Wording, kept: _Kept) -> None:
        """Prepares to find a cohort on the records that it saw."""
        now = self._stamps(site, past.question)
        seen = [np.isin(own, _digests(before)) for own, before in zip(now, kept.stamps, strict=True)]
        self._evaluation.timelines(site).seen.update(zip(self._evaluation.tests([past])[0], seen, strict=True))

    def _related(self, kept: _Kept, roll: Bits) -> bool:
        """Whether anybody here may have been here then."""
        if kept.linkage != repr(self.plan.codebook.linkage) or (not kept.roll and any(kept.fingerprints)):
            return True
        return bool(np.isin(roll, _digests(kept.roll)).any())

    @staticmethod
    def _kept(site: Site, job: str) -> _Kept | None:
        content = site.ledger.attachment(job) if site.name in site.chosen_sites else b""
        return _Kept(*wire.unpack(content)) if content else None

    def _changed(self, site: Site, question: str, kept: _Kept | None) -> list[int]:
        """For each criterion, the fewest people whose records here can have changed."""
        if kept is None:
            return [0] * len(self._evaluation.tests([Wording(question)])[0])
        before = map(_digests, kept.fingerprints)
        return list(map(_fewest_changed, before, self._fingerprints(site, question)))

    def any_since(self, site: Site, job: str, question: str) -> bool:
        kept = self._kept(site, job)
        return kept is None or kept.spellings != self._spellings() or any(self._changed(site, question, kept))

    @site_step
    def share_pads(self, site: Site, size: int) -> Shares:
        pads = np.frombuffer(os.urandom(8 * size), "<i8") & ((1 << 2 * _HALF) - 1)
        self._pads = pads * (site.name in site.chosen_sites)
        return {"pads": _in_halves(self._pads)}

    @site_step
    def store(self, site: Site, question: str, masked: Integers) -> Shares:
        if site.name in site.chosen_sites:
            share = (masked * (site.name == site.chosen_sites[0]) - self._pads) % NARROW.modulus
            kept = _Kept(
                self._spellings(),
                [each.tobytes() for each in self._fingerprints(site, question)],
                share,
                [np.unique(each[each != 0]).tobytes() for each in self._stamps(site, question)],
                self._evaluation.timelines(site).roll(_key(site)).tobytes(),
                repr(self.plan.codebook.linkage),
            )
            site.ledger.attach(site.order.job, wire.pack(kept))
        return {}

    @site_step
    def compare(self, site: Site, earlier: Sequence[Asked]) -> Shares:
        took_part = {record.job for record in site.ledger.records() if site.name in record.sites}
        changed, shares, site.note = [], [], []
        related, chosen = [], site.name in site.chosen_sites
        roll = self._evaluation.timelines(site).roll(_key(site)) if chosen else _digests(b"")
        for job, wording, counts in earlier:
            kept, past = self._kept(site, job), Wording(*wording)
            changed.append(self._changed(site, past.question, kept))
            if kept:
                self._mark_seen(site, past, kept)
            related.append(self._related(kept, roll) if kept else job in took_part)
            shares.append(kept.share if kept else np.zeros(counts, np.int64))
            site.note.append(kept is not None or job not in took_part)
        by_criterion, most = np.concatenate(changed), np.array([max(each) for each in changed])
        sites = len(site.terms.sites)
        # One criterion's records may all lie at one site, so only the changes as a whole must reach beyond it.
        return {
            "related": flags(related),
            # The sum exceeds the number of sites only if enough people have changed at one of them.
            "by criterion": small_counts((by_criterion > 0) + (by_criterion >= site.policy.min_count) * sites),
            "changed": group_sizes(site.policy, most, site.own_policy.allow_site_comparison),
            "released": _in_halves(np.concatenate(shares)),
        }
