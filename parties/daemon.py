"""What both daemons need to run as a process: logging, signals, and a word to whoever started them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from pathlib import Path
from typing import Any

from parties.audit import now_as_text
from parties.disk import DiskFull, is_lack_of_room
from protocols.errors import SmpcError

SUPERVISED = "--supervised"
DRAIN_SECONDS = 10
FLUSH_SECONDS = 0.1
"""For the last frames to leave."""
WATCH_SECONDS = 0.2
_LOG_FIELDS = ("peer", "job", "analyst", "analysis", "outcome", "seconds", "hops", "opened")
Serve = Callable[[Path, Callable[[], None]], Coroutine[Any, Any, None]]
log = logging.getLogger(__name__)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": now_as_text(), "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= {name: getattr(record, name) for name in _LOG_FIELDS if hasattr(record, name)}
        if record.exc_info and record.exc_info[0]:
            # An exception's text could hold data. Its kind and place cannot.
            entry |= {"error": record.exc_info[0].__name__, "trace": "".join(traceback.format_tb(record.exc_info[2]))}
        return json.dumps(entry)


async def told_to_stop() -> None:
    loop, told = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(told.set))
    await told.wait()
    log.info("Stopping. Jobs under way have %d s to finish.", DRAIN_SECONDS)


async def drain(tasks: Callable[[], Collection[asyncio.Task[Any]]]) -> None:
    """Gives the jobs under way a while to finish, and then cancels them."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            while running := tasks():
                await asyncio.wait(running)
    for task in tasks():
        task.cancel()
    await asyncio.gather(*tasks(), return_exceptions=True)


@contextlib.asynccontextmanager
async def in_background(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """If any of it fails, so does the daemon."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
        yield
        for task in tasks:
            task.cancel()


async def first_of(*waits: Awaitable[object]) -> None:
    """Returns when one of them does, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


async def until(condition: Callable[[], bool], pause: float = WATCH_SECONDS) -> None:
    while True:
        if condition():
            return
        await asyncio.sleep(pause)


def in_spare_time(work: Callable[[Callable[[], bool]], None], idle: Callable[[], bool]) -> None:
    """Runs `work(idle)` in a thread that does not hold up a stop."""
    threading.Thread(target=work, args=(idle,), daemon=True).start()


async def keep_tidy(tidy: Callable[[], None]) -> None:
    while True:
        with contextlib.suppress(DiskFull):
            tidy()
        await asyncio.sleep(3600)


def run(serve: Serve, config: Path, ready: Callable[[], None] = lambda: None) -> None:
    """Serves until told to stop. Everything that must last is on disk before it is acted on, so any stop is safe."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("httpx").setLevel(logging.WARNING)
    # A job makes many short-lived objects. By default they would set off full collections over the whole history.
    gc.freeze()
    gc.set_threshold(20_000)
    try:
        if sys.platform == "win32":
            asyncio.run(serve(config, ready))
        else:
            import uvloop

            uvloop.run(serve(config, ready))
    except Exception as error:
        if is_lack_of_room(error):
            raise DiskFull("this member") from None
        raise


def main(serve: Serve) -> None:
    """For `python -m`. A supervised daemon reports on standard output, and stops when standard input closes."""

    def report(content: dict[str, Any]) -> None:
        print(json.dumps(content), flush=True)

    def stop_with_supervisor() -> None:
        while os.read(0, 1):
            pass
        os._exit(0)

    if SUPERVISED in sys.argv:
        threading.Thread(target=stop_with_supervisor, daemon=True).start()
    try:
        run(serve, Path(sys.argv[1]), functools.cache(lambda: report({"ready": True})))
    except SmpcError as error:
        report({"problem": error.to_problem()})
        sys.exit(1)


def as_public_error(error: BaseException, member: str) -> SmpcError:
    """An error fit to leave this member. The text of an unexpected one could hold data, so it is not even logged."""
    if is_lack_of_room(error):
        return DiskFull(member)
    if isinstance(error, SmpcError):
        return error
    log.error("An internal error.", exc_info=error)
    return SmpcError(f"{member} met an internal error. Its operator can find the place in the log.")
