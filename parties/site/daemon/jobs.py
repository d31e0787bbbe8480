"""Follows the parties' co-signed instructions, one job beside another, as far as the custodian allows."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import gc
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from parties import channel, daemon, monitor
from parties.audit import abridged, error_details, request_details
from parties.channel import MemberLink
from parties.disk import DiskFull
from parties.site import access
from parties.site.access import MAIN
from parties.site.custody import located
from parties.site.custody.budgets import UNSETTLED
from parties.site.custody.decisions import Custody
from parties.site.daemon.approving import approval_of
from parties.site.daemon.snapshot import Snapshot
from protocols import limits
from protocols.consortium.messages import Ending, Failure, Instruction, Order, Terms, Vote
from protocols.consortium.paillier_keys import require_phe
from protocols.consortium.policy import site_policy
from protocols.errors import Aborted, ProtocolError, SmpcError, Unavailable
from protocols.runtime.aborts import AbortReports, as_abort, log_entry, sign_report
from protocols.runtime.ballots import Ballots
from protocols.runtime.site_job import SiteJob

_LINK_SECONDS = 2.0
_MANY_ROWS = 2_000_000
"""Past this, a job's masks matter. They lie in cycles of few objects, which the collector is slow to notice."""
log = logging.getLogger(__name__)


@dataclass
class _Job:
    id: str
    terms: Terms
    inbox: asyncio.Queue[tuple[Instruction, bytes] | SmpcError | None] = field(default_factory=asyncio.Queue)
    task: asyncio.Task[None] = field(init=False)
    snapshot: Snapshot | None = None
    """Set when the job is accepted."""
    site: SiteJob | None = None
    ended_at: set[str] = field(default_factory=set)
    answered: bool = False
    outcome: str | None = None


class SiteJobs:
    def __init__(
        self,
        custody: Custody,
        links: Mapping[str, MemberLink],
        current: Callable[[], Awaitable[Snapshot]],
        deposit: Callable[[], None],
    ) -> None:
        """`current` gives the snapshot for a new job, or says why the site takes none. `deposit` precedes answers."""
        self._custody, self._links, self._current, self._deposit = custody, links, current, deposit
        self._name, self._definition, self._manifest = (
            custody.identity.name,
            custody.definition,
            custody.definition.manifest,
        )
        self._ballots, self.counters = Ballots(self._manifest), monitor.Counters()
        self._reports = AbortReports(self._manifest, self._ballots.knows)
        self._jobs: dict[str, _Job] = {}
        # Steps run in threads, so that the links stay responsive during a long pass over the rows.
        self._threads = ThreadPoolExecutor(limits.RUNNING_JOBS)
        self._uploader = None
        if self._manifest.scheme == "paillier":
            require_phe()
            from protocols.paillier.uploads import Uploader

            self._uploader = Uploader(custody.identity, self._manifest)

    def tasks(self) -> list[asyncio.Task[None]]:
        return [job.task for job in self._jobs.values()]

    def stock_up(self) -> None:
        if self._uploader:
            daemon.in_spare_time(self._uploader.cipher.stock_up, lambda: not self._jobs)

    def hear(self, party: str, vote: Vote) -> None:
        if vote.kind == "abort":
            for entry in self._reports.hear(party, vote):
                self._custody.log.note("aborted", **entry)
            return
        try:
            carried = self._ballots.count(party, vote)
        except Aborted as error:
            error.evidence["found by"] = self._name
            self._tell_parties(Instruction.decode(vote.signed.content).job, error)
            return
        match carried:
            case Ending() as ending, _:
                self._custody.budgets.close(ending.job, ending.outcome)
                if job := self._jobs.get(ending.job):
                    job.outcome = ending.outcome
                    job.inbox.put_nowait(None)
            case Instruction() as instruction, digest:
                if isinstance(instruction.terms, Terms) and instruction.job not in self._jobs:
                    job = self._jobs[instruction.job] = _Job(instruction.job, instruction.terms)
                    job.task = asyncio.create_task(self._follow(job))
                if job := self._jobs.get(instruction.job):
                    job.inbox.put_nowait((instruction, digest))
            case None if vote.kind == "ending" and (job := self._jobs.get(Ending.decode(vote.signed.content).job)):
                # Parties that disagree on how a job ended must not leave it holding the history.
                job.ended_at.add(party)
                if len(job.ended_at.intersection(job.terms.committee)) > self._manifest.threshold:
                    job.inbox.put_nowait(None)

    def lose(self, party: str) -> None:
        for job in self._jobs.values():
            if party in job.terms.committee:
                job.inbox.put_nowait(None)

    async def end_for_reload(self) -> None:
        if running := [job for job in self._jobs.values() if job.snapshot]:
            for job in running:
                job.inbox.put_nowait(self._reloading())
            await asyncio.wait([job.task for job in running])

    def _reloading(self) -> Unavailable:
        return Unavailable(f"{self._name} reloaded its data or settings during the job. Run the request again.")

    async def _follow(self, job: _Job) -> None:
        loop, expiry, started = asyncio.get_running_loop(), None, time.monotonic()
        try:
            await self._await_links(job.terms)
            arrival = time.time()  # the wait for room can be longer than an order stays fresh
            await self._await_room(job.terms)
            site = job.site = self._accept(job, snapshot := await self._current(), arrival)
            expiry = loop.call_later(site.order.timeout + channel.PING_SECONDS, job.inbox.put_nowait, None)
            while step := await job.inbox.get():
                if isinstance(step, SmpcError):
                    raise step
                answers = await loop.run_in_executor(self._threads, site.follow, *step)
                if answers or site.kept_list is not None:
                    self._require_permission(site, snapshot)
                if site.kept_list is not None:
                    self._custody.log.record("located", job=job.id, analyst=site.order.analyst)
                    await asyncio.to_thread(located.keep, self._custody.state, job.id, site.kept_list)
                if answers:
                    job.answered = True
                    self._deposit()
                for party, answer in answers.items():
                    if link := self._links.get(party):
                        link.send(answer)
        except MemoryError:
            self._object(
                job, Unavailable(f"{self._name} ran out of memory. Run fewer jobs at once, or ask its custodian.")
            )
        except Exception as error:
            self._object(job, as_abort(daemon.as_public_error(error, self._name), self._name))
        finally:
            if expiry:
                expiry.cancel()
            del self._jobs[job.id]
            self.stock_up()
            # No verdict can be reached without this site's answer.
            outcome = job.outcome or (UNSETTLED if job.answered else "failed")
            seconds = round(time.monotonic() - started, 3)
            if job.snapshot:
                job.snapshot.history.unlock(job.id)
                if site.rows.size > _MANY_ROWS:
                    loop.call_soon(gc.collect)
                self._custody.budgets.close(job.id, outcome)
            outcome = outcome if job.snapshot else "declined"
            self.counters.add("jobs_total", outcome=outcome)
            self.counters.add("job_seconds_total", seconds)
            log.info("A job has ended.", extra={"job": job.id, "outcome": outcome, "seconds": seconds})

    async def _await_links(self, terms: Terms) -> None:
        """A party that has just started can be in a job before this site has reached it again."""
        deadline = time.monotonic() + _LINK_SECONDS
        while absent := [party for party in terms.committee if party not in self._links]:
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"{self._name} cannot reach {', '.join(absent)}. Have its custodian run `smpc doctor`."
                )
            await asyncio.sleep(0.02)

    async def _await_room(self, terms: Terms) -> None:
        """A study's jobs overlap. Where memory or a budget is short, each waits here for those before it to end."""
        analyst = Order.decode(terms.order.content).analyst
        for job in list(self._jobs.values()):
            if job.snapshot and job.site and job.site.had_last_turn and job.site.order.analyst == analyst:
                policy = site_policy(self._manifest.policy, job.snapshot.config.policy)
                if job.site.rows.size > _MANY_ROWS or self._custody.budgets.could_run_out(analyst, policy):
                    await asyncio.wait([job.task])

    def _accept(self, job: _Job, snapshot: Snapshot, arrival: float) -> SiteJob:
        """The decision is on disk before the job's first step runs."""
        policy = site_policy(self._manifest.policy, snapshot.config.policy)
        site = SiteJob(self._name, self._definition, policy, snapshot.open, job.terms, arrival, self._uploader)
        site.life_table = snapshot.life_table
        if site.order.job != job.id:
            raise ProtocolError("The instruction's job is not the one that the analyst signed.")
        if (variables := self._require_permission(site, snapshot)) is not None:
            site.confine(variables)
        site.approval = approval_of(site, self._custody, snapshot)
        site.verdicts_left = self._custody.budgets.has_verdicts_left(site.order.analyst, policy)
        details = {
            "included": self._name in site.chosen_sites,
            "dataset": site.request.dataset or MAIN,
            "variables": sorted(site.variables),
            "snapshot": site.ledger.snapshot,
        }
        with self._custody.log.transaction():
            self._custody.log.record("accepted", **_particulars(job), **details)
            self._custody.budgets.open(site.order, policy, self._name, site.ledger.snapshot)
            self._custody.approvals.note_job(site.order)
        job.snapshot = snapshot
        return site

    def _require_permission(self, site: SiteJob, snapshot: Snapshot) -> Collection[str] | None:
        """The variables that the job may read, or None for all."""
        if self._custody.reload_asked():
            raise self._reloading()
        if site.approval:
            self._custody.approvals.require_not_withdrawn(site.order)
        # A site that the request leaves out adds nobody. It takes part only to guard what it has released before.
        if self._name not in site.chosen_sites:
            return None
        analyst, request, config = site.order.analyst, site.request, snapshot.config
        self._custody.require_leave(analyst)
        dataset, today = request.dataset or MAIN, datetime.datetime.now(datetime.UTC).date()
        ruled = snapshot.frozen.get(dataset, dataset)
        grant = access.covering(config.allow, self._name, analyst, request.analysis, site.variables, today, ruled)
        if site.running != request.analysis:  # a term's constants come from a summary or from quantiles
            access.covering(config.allow, self._name, analyst, site.running, site.stage_variables, today, ruled)
        if dataset not in snapshot.rows:
            raise access.no_such_dataset(config.allow, self._name, analyst, dataset, snapshot.rows)
        if config.approval or request.custodian_notice:
            self._custody.approvals.require(site.order, site.variables)
            return site.variables
        return grant.variables

    def _object(self, job: _Job, error: SmpcError) -> None:
        if not isinstance(error, Aborted):  # which a cheat can bring about, after it has seen a verdict
            job.outcome = job.outcome or "failed"
        if isinstance(error, DiskFull):
            self._custody.log.disk.failed()
        try:
            details = {"job": job.id} if job.snapshot else abridged(_particulars(job))
            self._custody.log.note("withdrew" if job.snapshot else "declined", **details, **error_details(error))
        finally:
            self._tell_parties(job.id, error)

    def _tell_parties(self, job: str, error: SmpcError) -> None:
        for link in self._links.values():
            link.send(Failure(job=job, problem=error.to_problem()))
        if isinstance(error, Aborted):
            self._custody.log.note("aborted", **log_entry(self._name, sign_report(self._custody.identity, job, error)))


def _particulars(job: _Job) -> dict[str, Any]:
    with contextlib.suppress(ProtocolError):
        order = Order.decode(job.terms.order.content)
        return {"job": job.id, "analyst": order.analyst, **request_details(order, job.terms)}
    return {"job": job.id}
