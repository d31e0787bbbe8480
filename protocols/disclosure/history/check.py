"""Runs one job past the history: finds whether its answer can be exact, and records it before anything is opened.

The sites first compare the job with their records. A repeat on unchanged data ends there, with the outcome that it had.
Otherwise each matrix passes if its new sets are all recorded already, or if every site clears it alone, or else by the
secret test. One that has `blind_spots` fails untested. The sites then write the record, and only when all have done so
may the job go on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from protocols import wire
from protocols.disclosure.history import hidden_groups, selection, site_sets
from protocols.disclosure.history.blind_spots import Doubts
from protocols.disclosure.history.catalogue import Catalogue
from protocols.disclosure.history.claims import Claim, Kind, MatrixKey
from protocols.disclosure.history.consequences import EVERYTHING, Consequences
from protocols.disclosure.history.ledger import ReleaseRecord
from protocols.disclosure.history.pooled_test import PooledTest
from protocols.disclosure.history.reconciliation import Reconciliation
from protocols.disclosure.history.site_side import MatrixOutline, SiteSide
from protocols.disclosure.history.standard import thresholds, views_without_a_site
from protocols.errors import InvalidRequest, Refused, Unavailable
from protocols.formula.constants import as_known
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.noise import COUNTED_DRAWS, SITE_VARIANCE, Approximate, Approximation, Noise, noise_scale
from protocols.job.party import Party, Pooled
from protocols.job.people import Group
from protocols.job.site import Site
from protocols.sharing.encoding import flags

RULE = "check_differencing"
_JOBS_NAMED = 5


class DifferencingConflict(Refused):
    """An exact answer, with earlier ones, would expose a few people, and an approximate one is not to be had."""


class LinkedComparison(Protocol):
    """For people who are linked across sites, whose sets no site knows. It runs while the history is locked."""

    recipe: str
    variables: Collection[str]
    """Those that link. Every answer counts as a sum of each, whatever it claims."""

    def changed_since(self, site: Site, job: str) -> bool: ...

    async def conflicts(self, party: Party, approved: bool) -> bool: ...


class _Findings(NamedTuple):
    """What every site says alike of a job, in public."""

    catalogue: bytes
    chosen: Sequence[str]
    earlier: Any
    """The outcome of the same request before, if there is one: what was approximate, and the scale of the noise."""
    outlines: Sequence[Any] = ()
    intricate: bool = False
    noise_scale: float = 0.0
    jobs: Sequence[str] = ()
    compound: bool = False


class _Note(NamedTuple):
    findings: Any
    name: str
    approved: bool
    site_sets: Any
    verdicts_left: bool
    doubts: Any = Doubts()
    assurances: Sequence[Any] = ()


class History(Part):
    """Records once, with all of its claims. After a job's last record the next may begin, and change the catalogue."""

    def __init__(
        self,
        plan: Plan,
        claims: Callable[..., Iterable[Claim]],
        *,
        adds_noise: bool = False,
        only_counts: Collection[Kind] = (),
        linked: LinkedComparison | None = None,
        further: str = "",
    ) -> None:
        """
        - `claims` lists the job's sums, from public arguments.
        - `adds_noise`: the analysis answers with `site.noise` where it must. Otherwise it is then refused.
        - `only_counts`: the kinds of matrix whose failure leaves the estimates exact.
        - `further` names a second record of the job, for sets that are known only once its other sums are open.
        """
        super().__init__(plan)
        self._claims, self._adds_noise, self._only_counts, self._linked = claims, adds_noise, only_counts, linked
        self._untested, self._further = False, further
        self._reconciliation, self._pooled_test = (
            Reconciliation(plan),
            PooledTest(plan, lambda key: self._own.matrix(key)),
        )

    # At the parties

    async def record(self, party: Party, **arguments: Any) -> Approximation:
        """Enters the claims in the history, and allows the job to open its sums, with the noise that this returns."""
        assert not party.recorded
        if party.policy.check_differencing:
            if self.plan.codebook.events and self.plan.codebook.id is None and not self._linked:
                raise Refused(
                    f"The rows are events, and the codebook has no id that tells which are one person's ({RULE}). "
                    "Use `cohort`, which links them. Or declare id and several_rows in the codebook.",
                    rule=RULE,
                )
            await party.settle_flags()  # a job with faulty rows ends here, and leaves no record
            async with party.network.turn():
                findings, party.approximation = await self._check(party, arguments)
                party.tell(self.settle)
            if self._is_last(party):
                party.network.leave_history()
            if party.approximation.affected and not (self._adds_noise and self.plan.request.allow_trimming):
                raise self._refusal(findings)
        await party.settle_flags()
        party.recorded = True
        return party.approximation

    def _is_last(self, party: Party) -> bool:
        further = [each for each in self.plan.parts if isinstance(each, History) and each._further]
        return party.in_last_stage and self is (further or [self])[-1]

    async def _check(self, party: Party, arguments: dict[str, Any]) -> tuple[_Findings, Approximation]:
        pooled = await self._compared(party, arguments)
        notes = [_Note(*each) for each in pooled.notes]
        consenting, compared = site_sets.check([note.site_sets for note in notes])
        findings = _Findings(*notes[0].findings)
        approved = all(note.approved for note in notes if note.name in {*findings.chosen, *compared})
        if findings.earlier:
            unchanged = not (await pooled.any("changed")).any()
            if unchanged and not (approved and findings.earlier[0]):
                return findings, self._repeated(party, findings)
            pooled = await party.sum(self.propose)
            notes = [_Note(*each) for each in pooled.notes]
            if unchanged and any(Doubts(*note.doubts).even_if_approved for note in notes):
                return findings, self._repeated(party, findings)
            findings = _Findings(*notes[0].findings)

        approved = approved and not any(Doubts(*note.doubts).even_if_approved for note in notes)
        outlines = {MatrixKey(*each[0]): MatrixOutline(MatrixKey(*each[0]), *each[1:]) for each in findings.outlines}
        known, cleared, following = await self._shortcuts(party, pooled, list(outlines))
        # A verdict can be made to turn on one person, so an analyst gets only so many that fail.
        self._untested = not (approved or (party.tests_history and all(note.verdicts_left for note in notes)))
        spoilt = EVERYTHING if self._untested or (findings.intricate and not approved) else ()
        new = {key: each for key, each in outlines.items() if key not in known}
        so_far = Consequences({key: each.selectors for key, each in new.items()}, self._only_counts, spoilt)
        if self._linked and await self._linked.conflicts(party, approved):
            so_far = so_far.after(conflicts=["linked"])
        redundant: dict[MatrixKey, list[int]] = {}
        if self._untested:
            so_far = so_far.after(new)
        elif not approved:
            blind = {MatrixKey(*key) for note in notes for keys in note.doubts for key in keys} - known
            so_far = so_far.after(blind, ["shown"] if following else [])
            doubtful = [each for key, each in new.items() if key not in cleared]
            views = views_without_a_site(party.policy, [note.name for note in notes], consenting, compared)
            so_far, redundant = await self._pooled_test.judge(party, doubtful, views, so_far)
        affected, entering = so_far.affected, so_far.entering()
        if affected and party.outcome != "suppressed":
            # Noise hides a typical member of a group, and not a stranger whom a compound condition adds to it.
            party.outcome = "suppressed" if findings.compound else "approximate"
        reserved = await party.sum(
            self.reserve,
            entering=sorted(entering),
            redundant=[(key, redundant[key]) for key in sorted(entering) if redundant.get(key)],
            approved=approved,
            affected=affected,
            assurances=[(note.name, note.assurances) for note in notes if note.assurances],
        )
        party.discard(reserved)  # it shares nothing, so its flag of overflow is not worth two hops
        return findings, _approximation(affected, findings.noise_scale, len(findings.chosen))

    def _repeated(self, party: Party, findings: _Findings) -> Approximation:
        party.repeated = True
        party.tell(self.repeat)
        return _approximation(findings.earlier[0], findings.earlier[1], len(findings.chosen))

    async def _compared(self, party: Party, arguments: dict[str, Any]) -> Pooled:
        def agreed(pooled: Pooled) -> bool:
            return all(note[0] == pooled.notes[0][0] for note in pooled.notes)

        if agreed(pooled := await party.sum(self.compare, arguments=arguments, last=self._is_last(party))):
            return pooled
        party.discard(pooled)
        await self._reconciliation.run(party)
        if agreed(pooled := await party.sum(self.compare, arguments=arguments, last=self._is_last(party))):
            return pooled
        raise Unavailable("The sites' histories disagree. Ask the custodians to check their versions.")

    async def _shortcuts(
        self, party: Party, pooled: Pooled, keys: Sequence[MatrixKey]
    ) -> tuple[set[MatrixKey], set[MatrixKey], bool]:
        """The matrices with no new set, those that each site clears alone, and whether a hidden group would follow."""
        tests = [pooled["agreement"]]
        if pooled["apart"].size:
            tests.append(await hidden_groups.newly_following(party, pooled["apart"], len(pooled.notes)))
        agreed, *none_follows = await party.verdicts("verdict: history", *tests)
        known, cleared = (set(itertools.compress(keys, each.all(axis=-1))) for each in agreed)
        return known, cleared, not all(each.all() for each in none_follows)

    def _refusal(self, findings: _Findings) -> Refused:
        # The jobs are chosen by their variables alone. Naming those that conflict would tell something of the people.
        others = f" Earlier jobs on these variables include {', '.join(findings.jobs)}." * bool(findings.jobs)
        cause = (
            "Its expressions, or its choice of quantiles, are too intricate to be compared with other requests"
            if findings.intricate
            else "You have had so many approximate answers that no new one is exact until `smpc site reinstate`"
            if self._untested
            else "An exact answer, alone or with earlier ones, could expose a few people or one site's. That can come "
            "from `where`, from groups, from missing values, from a change in a site's data, or from a site that is "
            "away or has lost its history"
        )
        remedy = "Leave out allow_trimming = False for an approximate answer, or have" if self._adds_noise else "Have"
        return DifferencingConflict(
            f"{cause} ({RULE}).{others} {remedy} the custodians approve the request for an exact one.",
            rule=RULE,
            earlier_jobs=findings.jobs,
        )

    # At a site

    def _name(self, site: Site) -> str:
        return f"{site.record}/{self._further}" if self._further else site.record

    @site_step
    def compare(self, site: Site, arguments: dict[str, Any], last: bool) -> Shares:
        site.had_last_turn = last
        site.ledger.lock(name := self._name(site))
        if any(record.job == name for record in site.ledger.records()):
            raise InvalidRequest("This job id belongs to an earlier release. Sign the request with a new one.")
        site.ledger.amend([found for each in site.ledger.to_rebuild() if (found := _rebuilt(site, each))])
        self._arguments, self._request, self._data = (
            arguments,
            self._request_digest(site, arguments),
            _data_digest(site),
        )
        catalogue = Catalogue.of(site.ledger)
        self._earlier = earlier = catalogue.latest.get(self._request)
        if earlier is None:
            return self.propose(site)
        outcome = (earlier.approximate, earlier.noise_scale)
        self._say(
            site, _Findings(catalogue.digest, site.chosen_sites, outcome, jobs=_jobs_on(catalogue, earlier.draws))
        )
        relinked = self._linked is not None and self._linked.changed_since(site, earlier.job)
        return {"changed": flags(site.name in site.chosen_sites and (earlier.data != self._data or relinked))}

    def precedents(self, site: Site, argument: str) -> tuple[ReleaseRecord, list[tuple[ReleaseRecord, Any]]]:
        """After `record`: the job's record, or the one that it repeats, and earlier ones with this argument's value."""
        own = self._record  # the catalogue is not to be touched, since another job may hold the history by now
        earlier = itertools.takewhile(lambda each: each.job != own.job, site.ledger.records())
        return own, [
            (each, value) for each in earlier if each.source and (value := wire.unpack(each.source)[2].get(argument))
        ]

    def _say(self, site: Site, findings: _Findings, *on_matrices: Any) -> None:
        site.note = _Note(
            findings, site.name, site.approved, site_sets.statement(site), site.verdicts_left, *on_matrices
        )

    def _request_digest(self, site: Site, arguments: dict[str, Any]) -> bytes:
        """The same for a request that asks for the same numbers, however its `where` is worded."""
        fields = self.plan.request.model_dump_json(exclude={"where", "sites", "allow_trimming", "conf_level"})
        where = selection.meaning(selection.Selector().read(Group(self.plan.everyone)), self.plan.codebook)
        # Linked people are chosen by the whole text.
        text = self.plan.request.where if self._linked else None
        context = site.chosen_sites, site.policy.min_count, site.policy.min_outside, self.plan.codebook.digest
        fields += "".join(map(repr, self.plan.request.known.items()))
        return hashlib.sha256(wire.pack((fields, where, text, arguments, context))).digest()

    def _unambiguous(self, claim: Claim) -> Claim:
        """Forms are compared across requests, by name."""
        forms = tuple(map(self.plan.expressions.unambiguous, claim.forms))
        return claim if forms == claim.forms else dataclasses.replace(claim, forms=forms)

    @site_step
    def propose(self, site: Site) -> Shares:
        catalogue = Catalogue.of(site.ledger)
        own = self._own = SiteSide(site, map(self._unambiguous, self._claims(**self._arguments)))
        if self._linked:
            own.proposal.draws = dict.fromkeys(sorted(self._linked.variables), 1) | own.proposal.draws
        scales = (noise_scale(catalogue.draws[name], new) for name, new in own.proposal.draws.items())
        self._noise_scale = max(scales, default=1.0)
        findings = _Findings(
            catalogue.digest,
            site.chosen_sites,
            None,
            [own.outline(key) for key in own.keys],
            own.proposal.intricate,
            self._noise_scale,
            _jobs_on(catalogue, own.proposal.draws),
            own.proposal.compound,
        )
        self._say(site, findings, own.doubts(self._linked.variables if self._linked else ()), own.assurances())
        return own.share()

    @site_step
    def reserve(
        self,
        site: Site,
        entering: Sequence[Any],
        redundant: Sequence[Any],
        approved: bool,
        affected: tuple[Approximate, ...],
        assurances: Sequence[Any],
    ) -> Shares:
        own, proposal, request = self._own, self._own.proposal, self.plan.request
        columns = {key: proposal.columns[key] for key in (MatrixKey(*each) for each in entering)}
        if not affected:
            columns |= {key: positions for key, positions in proposal.columns.items() if key not in own.keys}
        dependent = {MatrixKey(*each): places for each, places in redundant}
        # A matrix that is cleared with the job's sets is cleared without them. The reverse does not hold.
        left_out = proposal.columns.keys() - columns.keys()
        record = self._record = ReleaseRecord(
            name := self._name(site),
            len(site.ledger.records()),
            site.chosen_sites,
            site.terms.sites,
            self._request,
            draws={name: min(draws, COUNTED_DRAWS) * bool(affected) for name, draws in proposal.draws.items()},
            columns=columns,
            redundant={
                key: ids
                for key in own.keys
                if key in columns and (ids := own.redundant(name, key, dependent.get(key, ())))
            },
            hidden=proposal.hidden,
            wordings=own.wordings,
            forms={
                subject: new
                for subject, new in proposal.forms.items()
                if MatrixKey(*subject) in columns or "estimates" not in affected
            },
            standard=b"" if approved else own.standard,
            approximate=affected,
            noise_scale=self._noise_scale,
            recipe=self._linked.recipe if self._linked else "",
            assurances={
                name: [(key, cleared) for key, cleared in said if cleared or key not in left_out]
                for name, said in assurances
            },
            thresholds=thresholds(site.policy),
            source=wire.pack(
                (request.model_dump_json(exclude_none=True), self.address, self._arguments, list(request.known.items()))
            ),
            snapshot=site.ledger.snapshot,
            sets=own.numbers,
            data=self._data,
            seed=os.urandom(32),
        )
        site.ledger.reserve(record)
        site.noise = _noise(site, record)
        return {}

    @site_step
    def repeat(self, site: Site) -> Shares:
        assert self._earlier
        self._record, site.noise = self._earlier, _noise(site, self._earlier)
        return {}

    @site_step
    def settle(self, site: Site) -> Shares:
        site.ledger.settle(self._name(site))
        return {}


def _rebuilt(site: Site, record: ReleaseRecord) -> ReleaseRecord | None:
    """A forgotten record with its sets, if the rows are as they were. The seed of its noise is gone for good."""
    # Whatever keeps an old request from being read again, such as an analysis that is no longer installed, means noise.
    with contextlib.suppress(Exception):
        request, address, arguments, known = wire.unpack(record.source)
        then, plan = site.revisit(request, as_known(known))
        if isinstance(history := plan.parts[address], History) and then.ledger.has_rows_of(
            record, plan.request.dataset
        ):
            own = SiteSide(then, history._claims(**arguments))
            if own.wordings == list(record.wordings):
                data = b"" if record.approximate else _data_digest(then)
                return dataclasses.replace(
                    record, snapshot=then.ledger.snapshot, sets=own.numbers, data=data, recovery="rebuilt"
                )
    return None


def _approximation(affected: Any, scale: float, sites: int) -> Approximation:
    return Approximation(tuple(affected), SITE_VARIANCE * scale**2 * sites) if affected else Approximation()


def _noise(site: Site, record: ReleaseRecord) -> Noise | None:
    if not record.approximate:
        return None
    approximation = _approximation(record.approximate, record.noise_scale, len(record.sites))
    return Noise(record.seed, approximation.variance / len(record.sites) * (site.name in record.sites), approximation)


def _data_digest(site: Site) -> bytes:
    ledger = site.ledger
    versions = [(name, ledger.version(name, ledger.snapshot)) for name in sorted(site.stage_variables)]
    return hashlib.sha256(repr((ledger.number(site.people.eligible), versions)).encode()).digest()[:16]


def _jobs_on(catalogue: Catalogue, variables: Iterable[str]) -> list[str]:
    recent = (job for name in sorted(variables) for job in catalogue.jobs.get(name, [])[-_JOBS_NAMED:])
    return list(dict.fromkeys(recent))[:_JOBS_NAMED]
