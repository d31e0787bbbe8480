"""Holds what arrives for one job until the job asks for it."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from protocols.errors import VERDICTS, ProtocolError, SmpcError


class Mailbox:
    def __init__(self) -> None:
        self.progress, self.recorded = "", asyncio.Event()
        self._letters: dict[tuple[str, Hashable], Any] = {}
        self._failures: dict[str, SmpcError] = {}
        self._stopped: SmpcError | None = None
        self._waiting: dict[asyncio.Event, set[tuple[str, Hashable]]] = {}

    def put(self, sender: str, topic: Hashable, content: Any) -> None:
        if self._letters.setdefault((sender, topic), content) != content:
            self.stop(ProtocolError(f"{sender} sent two different messages for one step."))
        for change, awaited in self._waiting.items():
            awaited.discard((sender, topic))
            if not awaited:
                change.set()

    def fail(self, member: str, error: SmpcError) -> None:
        """Nothing more will come from this member. What it has sent is still good."""
        self._failures.setdefault(member, error)
        self._wake_all()

    def stop(self, error: SmpcError) -> None:
        self._stopped = self._stopped or error
        self._wake_all()

    def _wake_all(self) -> None:
        for change in self._waiting:
            change.set()

    async def take(self, senders: Sequence[str], topic: Hashable, relying_on: Iterable[str] = ()) -> list[Any]:
        """A letter from each sender. Raises the failure of one that is awaited, or of a member they rely on."""
        while True:
            awaited = {(sender, topic) for sender in senders if (sender, topic) not in self._letters}
            if self._stopped:
                raise self._stopped
            if not awaited:
                return [self._letters.pop((sender, topic)) for sender in senders]
            for member, error in self._failures.items():
                # A party that has reached a verdict got these letters first. This one will reach it by itself.
                if (member, topic) in awaited or (member in relying_on and not isinstance(error, VERDICTS)):
                    raise error
            self._waiting[change := asyncio.Event()] = awaited
            try:
                await change.wait()
            finally:
                del self._waiting[change]
