"""A party's links to the other members, and each job's use of them."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from parties.channel import MemberLink
from parties.compute.mailbox import Mailbox
from protocols.arrays import Array
from protocols.consortium.messages import Answer, Exchange, Message, Probe, Terms, Upload, Vote


class Hub:
    def __init__(self) -> None:
        self.links: dict[str, MemberLink] = {}
        self.turn = asyncio.Lock()
        self.cache: dict[Any, Any] = {}
        self._change = asyncio.Event()

    def add(self, link: MemberLink) -> None:
        self.links[link.member] = link
        self._change.set()

    def send(self, members: Iterable[str], message: Message) -> None:
        """A missing link is no error here: whoever waits for the answer is told that the member has gone."""
        data = message.encode()
        for member in members:
            if link := self.links.get(member):
                link.send(data)

    def usable(self, member: str) -> bool:
        return member in self.links and self.links[member].standing.state in ("ready", "paused", "reloading")

    async def absent(self, members: Sequence[str], patience: float | None, spare: int = 0) -> list[str]:
        """The members that are offline, after waiting a while for all but `spare` of them."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while sum(member not in self.links for member in members) > spare:
                    self._change.clear()
                    await self._change.wait()
        return [member for member in members if member not in self.links]

    async def silent(self, members: Sequence[str], patience: float) -> list[str]:
        """The members that do not answer a probe."""
        links = {member: self.links[member] for member in members if member in self.links}
        for link in links.values():
            link.alive.clear()
            link.send(Probe(kind="probe"))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                for link in links.values():
                    await link.alive.wait()
        return [member for member in members if member not in links or not links[member].alive.is_set()]


@dataclass
class JobNetwork:
    """Implements `protocols.job.party.Network`."""

    hub: Hub
    name: str
    job: str
    terms: Terms
    mailbox: Mailbox
    keep: Callable[[str, Sequence[Upload]], None]
    openings: Counter[str] = field(default_factory=Counter)
    hops: int = 0
    _stage: str = ""
    _decrypting_since: float = 0.0

    @property
    def cache(self) -> dict[Any, Any]:
        return self.hub.cache

    def send(self, to: int, step: int, payload: bytes) -> None:
        self.hub.send([self.terms.committee[to]], Exchange(job=self.job, step=step, payload=payload))

    async def receive(self, senders: Sequence[int], step: int) -> list[bytes]:
        self.hops += 1
        return await self.mailbox.take([self.terms.committee[sender] for sender in senders], ("exchange", step))

    def opened(self, label: str, values: Array) -> None:
        self.openings[label] += values.size

    def tell_sites(self, vote: Vote) -> None:
        self.hub.send(self.terms.sites, vote)

    async def answers(self, round: int) -> list[Answer]:
        self.hops += 2
        return await self.mailbox.take(self.terms.sites, ("answer", round), relying_on=self.terms.committee)

    async def uploads(self, round: int) -> list[Upload]:
        self.hops += 3
        uploads = await self.mailbox.take(self.terms.sites, ("upload", round), relying_on=self.terms.committee)
        self.keep(self.job, uploads)
        return uploads

    def progress(self, text: str) -> None:
        self.mailbox.progress = self._stage = text

    def decrypting(self, done: int, total: int) -> None:
        text = f"Decrypting {total:,} sums"
        if done == 0:
            self._decrypting_since = time.monotonic()
        else:
            left = (time.monotonic() - self._decrypting_since) * (total - done) / done
            text += f": {done / total:.0%}, about {left:,.0f} s left in this round"
        self.mailbox.progress = ". ".join(filter(None, (self._stage, text if done < total else "")))

    def leave_history(self) -> None:
        self.mailbox.recorded.set()

    def turn(self) -> AbstractAsyncContextManager[Any]:
        # Sites act on no step without the first party's signature, so its queue orders the jobs for everyone.
        return self.hub.turn if self.name == self.terms.committee[0] else contextlib.nullcontext()
