"""Links between members: WebSockets over TLS 1.3.

The dialler accepts only the party's certificate from the manifest, then proves itself by signing the party's challenge.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol

from websockets.asyncio.client import connect
from websockets.asyncio.connection import Connection
from websockets.exceptions import WebSocketException

from parties import passes
from parties.endpoints import EDITION, LINK_PATH, explain_fault, pinned_context, proxy_for
from protocols import limits, wire
from protocols.consortium.identity import Identity
from protocols.consortium.manifest import Manifest, PartyCard
from protocols.consortium.messages import (
    FRAMES_IN_A_BUNDLE,
    Challenge,
    Frame,
    Hello,
    MemberAnnouncement,
    Message,
    Probe,
    Welcome,
    decode_frames,
)
from protocols.errors import ProtocolError, SmpcError, from_problem
from protocols.version import VERSION, compatible

PING_SECONDS = 20.0
_HANDSHAKE_SECONDS = 10.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.02, 1.0
_BUNDLED_BYTES = 1 << 16  # a longer frame gains nothing in a bundle
log = logging.getLogger(__name__)


class Socket(Protocol):
    """Both methods raise `ConnectionError` once the other side has gone."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes: ...


class MemberLink:
    """An authenticated connection to one member. Frames arrive in the order in which they were sent."""

    def __init__(self, member: str, socket: Socket, version: str, standing: MemberAnnouncement) -> None:
        self.member, self.version, self.standing, self._socket = member, version, standing, socket
        self._outbox: deque[bytes] = deque()
        self._posted = asyncio.Event()
        self.alive = asyncio.Event()
        self.clock_ahead = 0.0
        """By how many seconds, at the member's last answer to a probe."""
        self._lifetime = asyncio.timeout(None)

    def close(self) -> None:
        if not self._lifetime.expired():
            self._lifetime.reschedule(0)

    def send(self, message: Message | bytes) -> None:
        self._outbox.append(message if isinstance(message, bytes) else message.encode())
        self._posted.set()

    async def _write(self) -> None:
        """Frames that wait together, as those of a job's lanes do, share the cost of one message."""
        outbox = self._outbox
        with contextlib.suppress(ConnectionError):
            while True:
                while not outbox:
                    self._posted.clear()
                    await self._posted.wait()
                frames = [outbox.popleft()]
                while outbox and len(frames) < FRAMES_IN_A_BUNDLE and len(frames[0]) + len(outbox[0]) < _BUNDLED_BYTES:
                    frames.append(outbox.popleft())
                await self._socket.send(wire.pack(frames) if frames[1:] else frames[0])

    def _hear(self, frame: Frame, member: LinkHandler) -> None:
        if frame.kind == "standing":
            self.standing = frame
        elif frame.kind == "probe":
            self.send(Probe(kind="alive", time=time.time()))
        elif frame.kind == "alive":
            self.clock_ahead = frame.time - time.time() if frame.time else 0.0
            self.alive.set()
        else:
            member.received(self, frame)

    async def serve(self, member: LinkHandler) -> None:
        """Passes frames to `member` until the link closes. A malformed frame closes it, and harms nothing else."""
        writer = asyncio.create_task(self._write())
        try:
            async with self._lifetime:
                member.connected(self)
                log.info("Linked to %s.", self.member, extra={"peer": self.member})
                while True:
                    for frame in decode_frames(await self._socket.receive()):
                        self._hear(frame, member)
        except (ConnectionError, TimeoutError):
            log.info("The link to %s closed.", self.member, extra={"peer": self.member})
        except ProtocolError as error:
            log.warning("Closing the link to %s: %s", self.member, error)
        finally:
            writer.cancel()
            member.disconnected(self)


class LinkHandler(Protocol):
    @property
    def standing(self) -> MemberAnnouncement: ...

    def connected(self, link: MemberLink) -> None: ...

    def received(self, link: MemberLink, frame: Frame) -> None: ...

    def disconnected(self, link: MemberLink) -> None: ...


def verify_version(member: str, version: str, own: str) -> None:
    if not compatible(version):
        raise ProtocolError(f"{member} runs smpc {version}, and {own} runs {VERSION}. Install the same version.")


def _proof(manifest: Manifest, party: str, member: str, nonce: bytes, standing: MemberAnnouncement) -> bytes:
    # Naming the party keeps it from passing the proof on to another.
    return wire.pack((manifest.digest, party, member, nonce, standing))


async def admit(socket: Socket, manifest: Manifest, party: str, recognise: Callable[[str], None]) -> MemberLink:
    """The listening party's side of the handshake. `recognise` is told who the peer is before it may say more."""
    nonce = secrets.token_bytes(32)
    await socket.send(Challenge(nonce=nonce).encode())
    try:
        hello = Hello.decode(await socket.receive())
        verify_version(hello.member, hello.version, party)
        passes.verify_manifest(hello.manifest, manifest, party)
        # Each party dials those listed before it.
        dials_us = hello.member in manifest.party_names[manifest.party_names.index(party) + 1 :]
        card = manifest.party(hello.member) if dials_us else manifest.site(hello.member)
        card.verify("greeting", _proof(manifest, party, hello.member, nonce, hello.standing), hello.signature)
    except SmpcError as error:
        await socket.send(Welcome(version=VERSION, problem=error.to_problem()).encode())
        raise
    recognise(hello.member)
    await socket.send(Welcome(version=VERSION).encode())
    return MemberLink(hello.member, socket, hello.version, hello.standing)


class WebSocket:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def send(self, data: bytes) -> None:
        try:
            await self._connection.send(data)
        except WebSocketException:
            raise ConnectionError from None

    async def receive(self) -> bytes:
        try:
            return await self._connection.recv(decode=False)
        except WebSocketException:
            raise ConnectionError from None


async def dial(
    party: PartyCard,
    manifest: Manifest,
    identity: Identity,
    standing: MemberAnnouncement,
    use: Callable[[MemberLink], Awaitable[None]],
    proxy: str | None = None,
) -> None:
    """Connects to a party once, and holds the link for as long as `use` runs."""
    # A party reads little until it knows who speaks.
    standing = standing.model_copy(update={"obstacles": {}, "budgets": {}, "studies": {}})
    async with connect(
        f"wss://{party.address}{LINK_PATH}",
        ssl=pinned_context(party),
        proxy=proxy_for(party, proxy),
        compression=None,
        max_size=limits.FRAME_BYTES,
        open_timeout=_HANDSHAKE_SECONDS,
        ping_interval=PING_SECONDS,
        ping_timeout=PING_SECONDS,
        close_timeout=1,
    ) as connection:
        socket = WebSocket(connection)
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            nonce = Challenge.decode(await socket.receive()).nonce
            signature = identity.sign("greeting", _proof(manifest, party.name, identity.name, nonce, standing))
            hello = Hello(
                version=VERSION, manifest=manifest.digest, member=identity.name, signature=signature, standing=standing
            )
            await socket.send(hello.encode())
            welcome = Welcome.decode(await socket.receive())
            if welcome.problem:
                raise from_problem(welcome.problem)
        await use(MemberLink(party.name, socket, welcome.version, MemberAnnouncement()))


async def keep_linked(
    party: PartyCard,
    manifest: Manifest,
    identity: Identity,
    member: LinkHandler,
    proxy: str | None,
    saw_mismatch: Callable[[], None] = lambda: None,
) -> None:
    """Holds a link to a party, and dials again whenever it breaks."""
    delay, reported = _FIRST_RETRY_SECONDS, ""
    while True:
        try:
            await dial(party, manifest, identity, member.standing, lambda link: link.serve(member), proxy)
            delay, reported = _FIRST_RETRY_SECONDS, ""
        except (OSError, EOFError, WebSocketException, SmpcError) as error:
            if isinstance(error, SmpcError) and error.rule == EDITION:
                saw_mismatch()
            if (explanation := explain_fault(party, error)) != reported:
                reported = explanation
                log.warning("%s Trying again until it works.", reported, extra={"peer": party.name})
        await asyncio.sleep(delay)
        delay = min(delay * 1.1, _LAST_RETRY_SECONDS)
