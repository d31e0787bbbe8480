"""Runs jobs in order, and starts each as soon as the one before has entered the history.

Only the history makes an answer depend on earlier ones. So the answers are those of running one job at a time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from protocols import limits
from protocols.errors import SmpcError, Unavailable
from smpc._progress import showing
from smpc._results import Result

AT_ONCE = 3
INTERRUPTED = "The study was interrupted. Run it again."


class Runnable(Protocol):
    def run(self) -> Result: ...
    def await_record(self, work: Future[Result]) -> None: ...
    def progress(self) -> str: ...
    def cancel(self) -> None: ...


def shared_timeout(timeout: float) -> float:
    """For a job that shares the members' time with others."""
    return min(AT_ONCE * timeout, limits.TIMEOUT_SECONDS)


def _outcome(work: Future[Result]) -> Result | SmpcError:
    try:
        return work.result()
    except SmpcError as error:
        return error


def overlapping(jobs: Iterable[Runnable]) -> Iterator[Result | SmpcError]:
    """Their outcomes, in order. An interrupt cancels those under way."""
    running: deque[tuple[Runnable, Future[Result]]] = deque()

    def oldest() -> Result | SmpcError:
        job, work = running[0]
        with showing(job.progress):
            outcome = _outcome(work)
        running.popleft()
        return outcome

    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        for job in jobs:
            running.append((job, work := threads.submit(job.run)))
            with showing(job.progress):
                job.await_record(work)
            while running and (len(running) == AT_ONCE or running[0][1].done()):
                yield oldest()
        while running:
            yield oldest()
    except KeyboardInterrupt:
        left = list(running)
        while any(work.done() for _, work in left):
            _, work = left.pop(0)
            yield _outcome(work) if work.done() else Unavailable(INTERRUPTED)
        raise
    finally:
        for job, work in running:
            if not work.done():
                job.cancel()
        threads.shutdown(wait=False)
