"""A member's requests to the parties over HTTPS. Any party will do, and asking twice does nothing twice."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx

from parties import endpoints, passes
from protocols import limits
from protocols.consortium.identity import Identity
from protocols.consortium.manifest import Manifest, PartyCard
from protocols.consortium.messages import (
    About,
    Checkpoint,
    Checkpoints,
    Holdings,
    JobListings,
    LinkedMembers,
    Reply,
    Signed,
)
from protocols.consortium.studies import SubmissionListings
from protocols.errors import ProtocolError, SmpcError, Unavailable, from_problem

_CONNECT_SECONDS = 5.0
_GLANCE_SECONDS = 2.0
_ATTEMPTS = 3
_UNREACHED = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class HttpClient:
    def __init__(self, manifest: Manifest, identity: Identity, proxy: str | None = None) -> None:
        self._manifest, self._identity = manifest, identity
        self.parties = manifest.parties
        """In the order in which they are tried."""
        pool = httpx.Limits(max_connections=None, keepalive_expiry=endpoints.KEEP_ALIVE_SECONDS)
        try:
            self._clients = {
                party.name: httpx.Client(
                    base_url=f"https://{party.address}",
                    verify=endpoints.pinned_context(party),
                    proxy=endpoints.proxy_for(party, proxy),
                    trust_env=False,
                    limits=pool,
                )
                for party in manifest.parties
            }
        except (ValueError, httpx.InvalidURL):
            raise Unavailable("The proxy setting is not valid. Write it as http://host:port.") from None

    def ask(
        self,
        party: PartyCard,
        method: str,
        path: str,
        body: bytes | None = None,
        timeout: float = _CONNECT_SECONDS,
        most_bytes: float = math.inf,
    ) -> bytes:
        content = bytearray()
        with self._clients[party.name].stream(
            method,
            path,
            content=body,
            headers={"Authorization": passes.issue(self._identity, self._manifest, party.name, time.time())},
            timeout=httpx.Timeout(timeout, connect=min(_CONNECT_SECONDS, timeout / 2)),
        ) as response:
            for chunk in response.iter_raw():  # no party compresses, and a small answer could unpack to any size
                content += chunk
                if len(content) > most_bytes:
                    raise ProtocolError(f"{party.name} sent over {most_bytes:,} bytes. Ask its operator.")
        if response.is_success:
            return bytes(content)
        try:
            raise from_problem(dict(json.loads(content)))
        except (ValueError, TypeError, RecursionError):
            raise ProtocolError(f"{party.name} answered with HTTP {response.status_code}. Ask its operator.") from None

    def submit(self, order: Signed, timeout: float) -> Reply:
        return self._await_reply("POST", endpoints.JOBS_PATH, order.encode(), timeout)

    def fetch(self, job: str, timeout: float) -> Reply:
        return self._await_reply("GET", f"{endpoints.JOBS_PATH}/{job}", None, timeout)

    def _await_reply(self, method: str, path: str, body: bytes | None, timeout: float) -> Reply:
        deadline, faults = time.monotonic() + timeout, {}
        answer: SmpcError | None = None
        for party in self.parties:
            for _ in range(_ATTEMPTS):
                if (left := deadline - time.monotonic()) <= 0:
                    break
                try:
                    return Reply.decode(self.ask(party, method, path, body, left))
                except SmpcError as error:
                    if error.rule == endpoints.ELSEWHERE:
                        error.rule = None
                    elif error.rule != endpoints.EDITION:
                        raise
                    answer = answer if isinstance(answer, Unavailable) else error
                    break
                except httpx.HTTPError as error:
                    faults[party.name] = f"{party.name} at {party.address} ({error})"
                    if isinstance(error, (*_UNREACHED, httpx.TimeoutException)):
                        self.parties = (*(other for other in self.parties if other is not party), party)
                    if isinstance(error, _UNREACHED):
                        break
                    if isinstance(error, httpx.TimeoutException):
                        cause = f"{party.name} did not answer within {timeout:g} s"
                        raise Unavailable(f"{cause}. Ask its operator, or fetch the job's result later.") from None
        raise answer or Unavailable(f"No party can be reached: {'; '.join(faults.values())}. Run `smpc doctor`.")

    def _ask_any(self, method: str, path: str) -> bytes:
        for party in self.parties:
            with contextlib.suppress(httpx.HTTPError, SmpcError):
                return self.ask(party, method, path)
        return b""

    def cancel(self, job: str) -> None:
        """One party is enough, since the job cannot go on without it."""
        self._ask_any("DELETE", f"{endpoints.JOBS_PATH}/{job}")

    def progress(self, job: str) -> str:
        return self._ask_any("GET", f"{endpoints.JOBS_PATH}/{job}/progress").decode(errors="replace")[:200]

    def is_recorded(self, job: str) -> bool:
        """Whether a running job has made its last entry in the history. The party waits a little for that."""
        return bool(self._ask_any("GET", f"{endpoints.JOBS_PATH}/{job}/recorded"))

    def _get(self, party: PartyCard, path: str) -> bytes:
        return self._ask_one(party, "GET", path)

    def _ask_one(self, party: PartyCard, method: str, path: str, body: bytes | None = None) -> bytes:
        try:
            return self.ask(party, method, path, body)
        except httpx.HTTPError as error:
            raise Unavailable(endpoints.explain_fault(party, error)) from None

    def about(self, party: PartyCard) -> About:
        return About.decode(self._get(party, endpoints.ABOUT_PATH))

    def hears_of_later_edition(self) -> bool:
        """Whether any party claims one. It proves nothing, but it is cheap."""

        def claims(party: PartyCard) -> bool:
            with contextlib.suppress(httpx.HTTPError, SmpcError):
                about = self.ask(party, "GET", endpoints.ABOUT_PATH, None, _GLANCE_SECONDS, limits.STRANGER_BYTES)
                return About.decode(about).edition > self._manifest.edition
            return False

        threads = ThreadPoolExecutor(len(self.parties))
        asked = [threads.submit(claims, party) for party in self.parties]
        threads.shutdown(wait=False)
        with contextlib.suppress(TimeoutError):
            return any(each.result() for each in as_completed(asked, _GLANCE_SECONDS))
        return False

    def roll(self, party: PartyCard) -> LinkedMembers:
        return LinkedMembers.decode(self._get(party, endpoints.ROLL_PATH))

    def jobs(self, party: PartyCard, last: int) -> JobListings:
        return JobListings.decode(self._get(party, f"{endpoints.JOBS_PATH}?last={last}"))

    def queue(self, order: Signed) -> None:
        """The first party that can be reached keeps it."""
        *others, last = self.parties
        for party in others:
            with contextlib.suppress(httpx.HTTPError, Unavailable):
                self.ask(party, "POST", endpoints.QUEUE_PATH, order.encode())
                return
        self._ask_one(last, "POST", endpoints.QUEUE_PATH, order.encode())

    def cancel_at(self, party: PartyCard, job: str) -> None:
        self._ask_one(party, "DELETE", f"{endpoints.JOBS_PATH}/{job}")

    def holdings(self, party: PartyCard) -> Holdings:
        return Holdings.decode(self._get(party, endpoints.HOLDINGS_PATH))

    def submit_study(self, party: PartyCard, signed: Signed) -> None:
        self._ask_one(party, "POST", endpoints.STUDIES_PATH, signed.encode())

    def studies(self, party: PartyCard) -> SubmissionListings:
        return SubmissionListings.decode(self._get(party, endpoints.STUDIES_PATH))

    def checkpoints(self, party: PartyCard, member: str) -> Iterator[Checkpoint]:
        """All that a party holds of a member's audit log."""
        last = 0
        while True:
            query = httpx.QueryParams(member=member, after=last)
            page = Checkpoints.decode(self._get(party, f"{endpoints.CHECKPOINTS_PATH}?{query}"))
            yield from page.checkpoints
            if page.last <= last:
                return
            last = page.last

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
