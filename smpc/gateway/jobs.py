"""Runs the gateway's jobs, a few at a time, and finds them again."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from parties.daemon import as_public_error
from protocols.errors import Busy, InvalidRequest, SmpcError, Unavailable
from smpc._consortium import CombinedJob, Consortium, Job
from smpc._results import Result
from smpc.gateway.archive import Archive
from smpc.gateway.documents import JobList, JobStatus, JobSummary, Problem, now_in_iso

_AT_ONCE, _UNFINISHED, _RESULTS_AT_HAND = 4, 256, 16
_Summary = TypeVar("_Summary", bound=JobSummary)
log = logging.getLogger(__name__)


@dataclass
class _Entry:
    """A job that has not ended."""

    job: Job | CombinedJob
    accepted: JobStatus
    work: Future[tuple[JobStatus, Result | None]] = field(init=False)
    ending: asyncio.Task[JobStatus] = field(init=False)
    cancelled: bool = False

    def status(self) -> JobStatus:
        return self.accepted.model_copy(update={"status": "running"}) if self.work.running() else self.accepted


class GatewayJobs:
    """To be used from the event loop."""

    def __init__(self, consortium: Consortium, archive: Archive) -> None:
        self._consortium, self._archive = consortium, archive
        self._threads, self._watchers = ThreadPoolExecutor(_AT_ONCE), ThreadPoolExecutor(_UNFINISHED)
        self._unfinished: dict[str, _Entry] = {}
        self._at_hand: OrderedDict[str, Result] = OrderedDict()
        self._closed = False

    def start(self, request: Any, timeout: float | None) -> tuple[JobStatus, asyncio.Future[JobStatus]]:
        """The job as it is now, and as it will end."""
        job = self._consortium.prepare(request, timeout=timeout)
        if self._closed:
            raise Unavailable("The gateway is stopping. Start it again, and repeat the request.")
        if len(self._unfinished) >= _UNFINISHED:
            raise Busy(f"{_UNFINISHED} jobs are waiting already. Try again when some have finished.", rule="queue")
        entry = _Entry(job, JobStatus(id=job.id, status="queued", started=now_in_iso(), request=request))
        self._archive.put(entry.accepted)
        entry.work = self._threads.submit(self._run, entry)
        entry.ending = asyncio.create_task(self._see_out(entry))
        self._unfinished[job.id] = entry
        return entry.status(), asyncio.shield(entry.ending)

    async def await_record(self, job: str) -> None:
        if entry := self._unfinished.get(job):
            await asyncio.get_running_loop().run_in_executor(self._watchers, entry.job.await_record, entry.work)
            if entry.work.done():  # a study must see a cancellation before it starts its next job
                await asyncio.wait([entry.ending])

    def _run(self, entry: _Entry) -> tuple[JobStatus, Result | None]:
        started, result = time.monotonic(), None
        try:
            result = entry.job.run()
            outcome: dict[str, Any] = {"status": "done", "result": result.to_dict(), "approximate": result.approximate}
        except Exception as error:
            problem = Problem(**as_public_error(error, "The gateway").to_problem())
            outcome = {"status": "cancelled"} if entry.cancelled else {"status": "failed", "error": problem}
        status = entry.accepted.model_copy(update=outcome | {"seconds": round(time.monotonic() - started, 3)})
        self._store(status, result)
        return status, result

    def _store(self, status: JobStatus, result: Result | None) -> None:
        try:
            self._archive.put(status, None if result is None else result.receipt())
        except SmpcError as error:  # whoever waits for the result must still get it
            log.error("Job %s was not stored. %s", status.id, error)

    async def _see_out(self, entry: _Entry) -> JobStatus:
        await asyncio.wait([asyncio.wrap_future(entry.work)])
        if entry.work.cancelled():
            status, result = entry.accepted.model_copy(update={"status": "cancelled"}), None
            self._store(status, None)
        else:
            status, result = entry.work.result()
        if result is not None:
            self._keep_at_hand(status.id, result)
        del self._unfinished[status.id]
        return status

    def _keep_at_hand(self, job: str, result: Result) -> Result:
        self._at_hand[job] = result
        if len(self._at_hand) > _RESULTS_AT_HAND:
            self._at_hand.popitem(last=False)
        return result

    async def status(self, job: str, wait: float = 0) -> JobStatus:
        if (entry := self._unfinished.get(job)) is None:
            if (stored := self._archive.get(job)) is None:
                raise HTTPException(404, "The gateway has no such job. It may have been deleted, or run elsewhere.")
            return _unless_abandoned(stored)
        await asyncio.wait([entry.ending], timeout=wait)
        progress = await asyncio.to_thread(entry.job.progress) if entry.work.running() else None
        if entry.work.done():
            return await asyncio.shield(entry.ending)
        return entry.status().model_copy(update={"progress": progress or None})

    def latest(self, count: int, before: str | None) -> JobList:
        found = self._archive.latest(count + 1, before)
        if before and not found and self._archive.get(before) is None:
            raise HTTPException(404, "The job in `before` has been deleted. List again from the newest.")
        return JobList(jobs=[self._current(each) for each in found[:count]], more=len(found) > count)

    def summary(self, job: str | None) -> JobSummary | None:
        stored = self._archive.summary(job) if job else None
        return self._current(stored) if stored else None

    def _current(self, stored: JobSummary) -> JobSummary:
        return self._unfinished[stored.id].status() if stored.id in self._unfinished else _unless_abandoned(stored)

    async def result(self, job: str) -> Result:
        """From memory, from the archive, or else from the parties."""
        if job in self._at_hand:
            return self._at_hand[job]
        if (receipt := self._archive.receipt(job)) is not None:
            return self._keep_at_hand(job, await asyncio.to_thread(Result.from_receipt, receipt))
        if job in self._unfinished:
            raise InvalidRequest("The job has not ended yet. Wait for it, and ask again.")
        return await asyncio.to_thread(self._consortium.fetch, job)

    async def receipt(self, job: str) -> dict[str, Any]:
        return self._archive.receipt(job) or (await self.result(job)).receipt()

    async def cancel(self, job: str) -> JobStatus:
        if (entry := self._unfinished.get(job)) is None:
            return await self.status(job)
        entry.cancelled = True
        entry.work.cancel()
        # A cancellation can overtake its job on the way to the parties, so it is repeated.
        while not entry.work.done():
            await asyncio.to_thread(entry.job.cancel)
            await asyncio.wait([entry.ending], timeout=1)
        return await asyncio.shield(entry.ending)

    async def forget(self, job: str) -> None:
        await self.cancel(job)
        self._archive.forget(job)
        self._at_hand.pop(job, None)

    async def close(self) -> None:
        self._closed = True
        # The waiting jobs go first, or they would start as the running ones end.
        await asyncio.gather(*map(self.cancel, reversed(list(self._unfinished))))


def _unless_abandoned(job: _Summary) -> _Summary:
    """A stored job that never ended is not this process's."""
    if job.status not in ("queued", "running"):
        return job
    error = Unavailable(
        "The gateway has no outcome for this job: it was stopped meanwhile, or another gateway is running the job. "
        f"If the parties finished it, `smpc fetch {job.id}` gets the result."
    )
    return job.model_copy(update={"status": "failed", "error": Problem(**error.to_problem(), job=job.id)})
