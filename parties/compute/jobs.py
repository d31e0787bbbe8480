"""A party's part in jobs. Each runs at most once here, and its outcome is stored before anyone is told of it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from parties.channel import MemberLink
from parties.compute.hub import Hub, JobNetwork
from parties.compute.mailbox import Mailbox
from parties.compute.store import Store, name_of
from parties.compute.studies import StudyShelf
from parties.daemon import as_public_error, in_spare_time
from parties.endpoints import ELSEWHERE
from parties.monitor import Counters
from protocols import limits
from protocols.consortium import audit
from protocols.consortium.identity import Identity
from protocols.consortium.messages import (
    Answer,
    Attendance,
    Checkpoint,
    Delivery,
    Deposit,
    Exchange,
    Failure,
    Finished,
    Frame,
    Holdings,
    MemberAnnouncement,
    Order,
    OutcomeQuery,
    RollCall,
    Signed,
    SitePolicy,
    Start,
    Upload,
    Vote,
)
from protocols.errors import VERDICTS, Aborted, Busy, ProtocolError, SmpcError, Unavailable, from_problem
from protocols.job.analysis import Analysis
from protocols.runtime.aborts import AbortReports, as_abort, hearsay, sign_report
from protocols.runtime.conduct import conduct, sign_ending
from protocols.runtime.orders import ConsortiumDefinition
from protocols.runtime.terms import read_policy, verify_start

if TYPE_CHECKING:
    from protocols.paillier.uploads import Aggregator

PATIENCE_SECONDS = 2.0
_EARLY_JOBS = 1024
log = logging.getLogger(__name__)


@dataclass
class RunningJob:
    analyst: str
    mailbox: Mailbox
    task: asyncio.Task[Delivery | SmpcError]


class PartyJobs:
    """Implements `parties.channel.LinkHandler` and `parties.monitor.Monitored`."""

    network_type = JobNetwork

    def __init__(
        self, identity: Identity, definition: ConsortiumDefinition, store: Store, aggregator: Aggregator | None = None
    ) -> None:
        self.identity, self.definition, self.store = identity, definition, store
        self.hub, self.counters, self.standing = Hub(), Counters(), MemberAnnouncement()
        self.studies = StudyShelf(store.log, definition.manifest)
        self.other_parties = [name for name in definition.manifest.party_names if name != identity.name]
        self.running: dict[str, RunningJob] = {}
        # Letters can overtake the message that starts their job.
        self._early: OrderedDict[str, Mailbox] = OrderedDict()
        self._attendances: OrderedDict[tuple[str, str], Attendance] = OrderedDict()
        """This party's answers to roll calls, by leader and job."""
        self._reports = AbortReports(definition.manifest, store.knows)
        self._collectors: dict[Mailbox, str] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self._aggregator = aggregator
        self._stock_up()

    def _stock_up(self) -> None:
        if self._aggregator:
            in_spare_time(self._aggregator.cipher.stock_up, lambda: not self.running)

    def connected(self, link: MemberLink) -> None:
        if old := self.hub.links.get(link.member):
            self.disconnected(old)
            old.close()
        self.hub.add(link)
        link.send(self.store.holdings(link.member))
        if link.member in self.other_parties:
            link.send(self.standing)
            link.send(self.store.log.checkpoint())
        else:
            for delivery in self.studies.deliveries():
                link.send(delivery)

    def disconnected(self, link: MemberLink) -> None:
        if self.hub.links.get(link.member) is link:
            del self.hub.links[link.member]
            for mailbox in (*(job.mailbox for job in self.running.values()), *self._collectors):
                mailbox.fail(link.member, offline([link.member]))

    def received(self, link: MemberLink, frame: Frame) -> None:
        from_party = link.member in self.other_parties
        match frame:
            case Exchange() if from_party:
                self._mailbox(frame.job).put(link.member, ("exchange", frame.step), frame.payload)
            case Start() if from_party:
                self._spawn(self._join(link.member, Order.decode(frame.terms.order.content), frame))
            case RollCall() if from_party:
                link.send(self._attend(link.member, frame))
            case Attendance() if from_party:
                for collector in self._collecting(frame.job):
                    collector.put(link.member, "attendance", frame)
            case Vote(kind="abort") if from_party:
                self._log_report(link.member, frame)
            case OutcomeQuery() if from_party:
                self._spawn(self._report(link.member, frame.job))
            case Finished() if from_party:
                for collector in self._collecting(frame.job):
                    collector.put(link.member, "finished", frame.delivery)
            case Answer() if not from_party:
                self._mailbox(frame.job).put(link.member, ("answer", frame.round), frame)
            case Upload() if self._aggregator and (from_party or frame.site == link.member):
                if not from_party:
                    self.hub.send(self.other_parties, frame)
                self._mailbox(frame.job).put(frame.site, ("upload", frame.round), frame)
            case Failure():
                error = from_problem(frame.problem)
                error = hearsay(link.member, error) if isinstance(error, Aborted) else error
                error.objection = not from_party
                for mailbox in (self._mailbox(frame.job), *self._collecting(frame.job)):
                    mailbox.fail(link.member, error)
            case Checkpoint() if frame.member == link.member:
                if audit.signer_of(frame, self.definition.manifest.cards_of(link.member)) is None:
                    raise ProtocolError(f"{link.member} sent a checkpoint that it had not signed.")
                self.store.hold(frame)
            case Deposit() if not from_party:
                self.store.keep_deposit(link.member, frame)
            case Holdings() if from_party:
                self._notice_loss(link.member, frame.checkpoint)
            case _:
                raise ProtocolError(f"A frame of kind {frame.kind!r} cannot come from {link.member}.")

    def _notice_loss(self, holder: str, checkpoint: Checkpoint | None) -> None:
        """No guard rests on a party's records, so it goes on."""
        genuine = checkpoint and audit.is_genuine(checkpoint, self.definition.manifest.cards_of(self.identity.name))
        if checkpoint and genuine and not self.store.log.accounts_for(checkpoint.number, checkpoint.digest):
            log.error("The state folder is older than what %s holds of it. Run `smpc recover`.", holder)

    def last_policies(self, members: Iterable[str]) -> dict[Signed, SitePolicy]:
        """Of the sites among some members, present or former, as far as this party has a valid one."""
        found = {}
        for name in members:
            if (deposit := self.store.deposits.get(name)) or self.hub.usable(name):
                signed = deposit.policy if deposit else self.hub.links[name].standing.policy
                with contextlib.suppress(Aborted):
                    if signed and (statement := read_policy(self.definition.manifest, signed, name, "")).site == name:
                        found[signed] = statement
        return found

    def _attend(self, leader: str, call: RollCall) -> Attendance:
        reachable, policies = tuple(filter(self.hub.usable, call.missing)), self.last_policies(call.missing)
        answer = Attendance(job=call.job, missing=call.missing, reachable=reachable, policies=tuple(policies))
        self._attendances[leader, call.job] = answer
        if len(self._attendances) > _EARLY_JOBS:
            self._attendances.popitem(last=False)
        return answer

    def announced_policy(self, site: str) -> Signed:
        """Of a site that is linked. It is checked here, so that this party is not blamed for passing it on."""
        signed = self.hub.links[site].standing.policy
        read_policy(self.definition.manifest, signed, site, self.identity.name)
        assert signed
        return signed

    def _log_report(self, party: str, report: Vote) -> None:
        for entry in self._reports.hear(party, report):
            self.store.log.note("aborted", **entry)

    def report_abort(self, job: str, error: Aborted) -> None:
        """To every member, also those that have no part in the job."""
        report = sign_report(self.identity, job, error)
        self.hub.send(list(self.hub.links), report)
        self._log_report(self.identity.name, report)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def _mailbox(self, job: str) -> Mailbox:
        if job in self.running:
            return self.running[job].mailbox
        if job not in self._early and self.store.knows(job):
            return Mailbox()
        if len(self._early) >= _EARLY_JOBS and job not in self._early:
            self._early.popitem(last=False)
        return self._early.setdefault(job, Mailbox())

    def _collecting(self, job: str) -> list[Mailbox]:
        return [mailbox for mailbox, awaited in self._collectors.items() if awaited == job]

    @contextlib.contextmanager
    def collector(self, job: str) -> Iterator[Mailbox]:
        """Receives the other parties' attendance or outcomes of a job, for one request of the analyst's."""
        self._collectors[mailbox := Mailbox()] = job
        try:
            yield mailbox
        finally:
            del self._collectors[mailbox]

    def require_room(self, analyst: str) -> None:
        if len(self.running) >= limits.RUNNING_JOBS:
            raise Busy(f"{self.identity.name} is running {limits.RUNNING_JOBS} jobs. Try again shortly.", rule="queue")
        if sum(job.analyst == analyst for job in self.running.values()) >= limits.RUNNING_JOBS_PER_ANALYST:
            raise Busy(f"{analyst} has {limits.RUNNING_JOBS_PER_ANALYST} jobs under way. Wait for them.", rule="queue")

    def begin(self, order: Order, leader: str, start: Start, analysis: Analysis[Any]) -> None:
        self.require_room(order.analyst)
        self.store.begin(order, start.terms)
        mailbox = self._early.pop(order.job, Mailbox())
        task = self._spawn(self._take_part(order, leader, start, analysis, mailbox))
        self.running[order.job] = RunningJob(order.analyst, mailbox, task)

    async def outcome(self, job: str) -> Delivery | SmpcError:
        """This party's, once the job has ended here."""
        if job in self.running:
            return await asyncio.shield(self.running[job].task)
        if (stored := self.store.find(job)) and stored.outcome:
            return stored.outcome
        return Unavailable(f"{self.identity.name} has no result of this job. Run the request again.")

    async def _report(self, party: str, job: str) -> None:
        outcome = await self.outcome(job)
        if isinstance(outcome, Delivery):
            self.hub.send([party], Finished(job=job, delivery=outcome))
        else:
            self.hub.send([party], Failure(job=job, problem=outcome.to_problem()))

    async def _join(self, leader: str, order: Order, start: Start) -> None:
        stored, terms = self.store.find(order.job), start.terms
        if stored and stored.terms and stored.terms.digest != terms.digest:
            error = Unavailable("This job has begun already, under other terms. Fetch it instead.", rule=ELSEWHERE)
            self.hub.send([leader], Failure(job=order.job, problem=error.to_problem()))
            return
        try:
            if stored is None:
                self.definition.verify_order(terms.order, time.time())
                self.begin(order, leader, start, self.definition.plan(order))
        except Exception as fault:
            public = as_public_error(fault, self.identity.name)
            try:
                self.store.decline(order, public)
            finally:
                self.hub.send(self.other_parties, Failure(job=order.job, problem=public.to_problem()))
        else:
            await self._report(leader, order.job)

    async def _check_start(self, order: Order, leader: str, start: Start, analysis: Analysis[Any]) -> None:
        name, terms, manifest = self.identity.name, start.terms, self.definition.manifest
        attendance = self._attendances.pop((leader, order.job), None)
        listed = {*terms.committee, *terms.sites}
        members = [each for each in (*self.other_parties, *manifest.site_names) if each in listed]
        absent = await self.hub.absent(members, min(PATIENCE_SECONDS, order.timeout / 4))
        if leader != name:
            announced = {each: link.standing.policy for each in terms.sites if (link := self.hub.links.get(each))}
            verify_start(self.definition, name, leader, start, analysis.request, announced, attendance)
        if absent:
            raise offline(absent)
        if attendance and (reachable := [each for each in attendance.reachable if each not in members]):
            self.store.log.note("left out", job=order.job, by=leader, members=reachable)

    async def _confirmed(self, claim: SmpcError, sites: Sequence[str], mailbox: Mailbox) -> SmpcError:
        """Another party says that the job was refused. If a site did refuse, it has told this party too."""
        try:
            await asyncio.wait_for(mailbox.take(sites, "objection"), PATIENCE_SECONDS)
        except SmpcError as objection:
            return objection
        except TimeoutError:
            pass
        return unfounded(claim, self.identity.name)

    async def _take_part(
        self, order: Order, leader: str, start: Start, analysis: Analysis[Any], mailbox: Mailbox
    ) -> Delivery | SmpcError:
        name, terms, started = self.identity.name, start.terms, time.monotonic()
        others = [other for other in terms.committee if other != name]
        network = self.network_type(self.hub, name, order.job, terms, mailbox, self.store.keep)
        outcome: Delivery | SmpcError
        try:
            async with asyncio.timeout(order.timeout):
                try:
                    await self._check_start(order, leader, start, analysis)
                except BaseException:
                    network.tell_sites(sign_ending(self.identity, order.job, "failed"))
                    raise
                try:
                    outcome = await conduct(
                        self.identity, self.definition, order, terms, analysis, network, self._aggregator
                    )
                except VERDICTS as error:
                    if error.relayed and not error.objection:
                        raise await self._confirmed(error, terms.sites, mailbox) from None
                    raise
        except TimeoutError:
            outcome = Unavailable("The job did not finish in time. Allow it more with `timeout`.")
        except asyncio.CancelledError:
            outcome = Unavailable(f"{name} was stopped during the job. Run the request again.")
        except Exception as error:
            outcome = as_abort(as_public_error(error, name), name).with_traceback(None)
        if isinstance(outcome, Aborted):
            self.report_abort(order.job, outcome)
        del self.running[order.job]
        self._stock_up()
        try:
            self.store.end(order.job, order.analyst, outcome)
        except Exception as error:
            outcome = as_public_error(error, name)
        if isinstance(outcome, SmpcError):
            self.hub.send(others, Failure(job=order.job, problem=outcome.to_problem()))
        seconds = round(time.monotonic() - started, 3)
        self.counters.add("jobs_total", outcome=name_of(outcome))
        self.counters.add("job_seconds_total", seconds)
        fields = {"job": order.job, "analyst": order.analyst, "analysis": analysis.request.analysis, "seconds": seconds}
        fields |= {"outcome": name_of(outcome), "hops": network.hops, "opened": dict(network.openings)}
        log.info("A job has ended.", extra=fields)
        return outcome

    def ailment(self) -> str | None:
        if self.standing.state != "ready":
            return self.standing.state
        return (
            "too few parties" if self.gauges()["linked_parties"] + 1 < self.definition.manifest.needed_online else None
        )

    def gauges(self) -> Mapping[str, float]:
        parties = sum(name in self.hub.links for name in self.other_parties)
        return {
            "manifest_edition": self.definition.manifest.edition,
            "linked_parties": parties,
            "linked_sites": len(self.hub.links) - parties,
            "running_jobs": len(self.running),
            "audit_entries": len(self.store.log),
        }


def unfounded(claim: SmpcError, finder: str) -> Aborted:
    """Parties reach a verdict together. One that reports a verdict alone must not pass it off as a fact of the data."""
    finding = f"A party reported an error ({claim.title.lower()}) that {finder} could not confirm"
    return Aborted.by("verdict", finding, evidence={"found by": finder})


def offline(members: Sequence[str]) -> Unavailable:
    verb = "is" if len(members) == 1 else "are"
    return Unavailable(f"{', '.join(members)} {verb} offline. Ask the operator to start the daemon, then try again.")
