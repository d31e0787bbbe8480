"""What a party does for the analyst who comes to it: start a job, and collect every party's sealed result."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from parties.compute.jobs import PATIENCE_SECONDS, PartyJobs, offline, unfounded
from parties.compute.mailbox import Mailbox
from parties.compute.store import StoredJob
from parties.daemon import first_of, until
from parties.disk import DiskFull
from parties.endpoints import ELSEWHERE
from protocols import limits
from protocols.consortium.messages import (
    Attendance,
    Delivery,
    JobListings,
    LinkedMembers,
    Order,
    OutcomeQuery,
    Presence,
    Reply,
    RollCall,
    Signed,
    SiteMemo,
    Start,
    Terms,
)
from protocols.errors import VERDICTS, Aborted, Busy, InvalidRequest, ProtocolError, Refused, SmpcError, Unavailable
from protocols.job.analysis import Analysis
from protocols.runtime.orders import chosen_sites, verify_time
from protocols.runtime.terms import consenting, former_members, joint_policy, left_out, read_policy
from protocols.version import VERSION

_ARRIVAL_SECONDS = 0.1


class Reception:
    def __init__(self, jobs: PartyJobs) -> None:
        self._jobs, self._hub, self._store, self._definition = jobs, jobs.hub, jobs.store, jobs.definition
        self._name = jobs.identity.name

    def _require_analyst(self, member: str) -> None:
        if member not in (card.name for card in self._definition.manifest.analysts):
            raise Refused(f"{member} is not an analyst. Use an analyst's key file.", rule="identity")

    def _find(self, analyst: str, job: str) -> StoredJob | None:
        self._require_analyst(analyst)
        stored = self._store.find(job)
        queued = None if stored else self._store.queued_order(job)
        if (stored.analyst if stored else Order.decode(queued.content).analyst if queued else analyst) != analyst:
            raise Refused("That job is another analyst's. Ask them for the result.", rule="identity")
        return stored

    def _own_order(self, analyst: str, signed: Signed) -> Order:
        order = self._definition.verify_order(signed, None)
        if order.analyst != analyst:
            raise Refused("The request was signed by another analyst. Sign your own.", rule="identity")
        return order

    def queue(self, analyst: str, signed: Signed) -> None:
        """See `parties.compute.queueing`."""
        verify_time((order := self._own_order(analyst, signed)).issued, time.time())
        request = self._definition.plan(order).request
        self._store.enqueue(order, signed, request.analysis, chosen_sites(request, self._definition.manifest))

    async def run(self, analyst: str, signed: Signed) -> Reply:
        """A request that has come before gets the outcome of its first run."""
        order = self._own_order(analyst, signed)
        if not self._store.knows(order.job):
            started = asyncio.get_running_loop().time()
            try:
                verify_time(order.issued, time.time(), order.wait)
                if self._jobs.standing.state == "stopping":
                    raise Unavailable(f"{self._name} is stopping. Try again shortly.", rule=ELSEWHERE)
                if self._store.log.disk.full:
                    raise Unavailable(str(DiskFull(self._name)), rule=ELSEWHERE)
                self._jobs.require_room(analyst)
                analysis = self._definition.plan(order)
                start = await self.draw_up_terms(order, signed, analysis)
                if fresh := not self._store.knows(order.job):
                    self._jobs.begin(order, self._name, start, analysis)
            except SmpcError as error:
                self._jobs.counters.add("turned_away_total", reason="queue" if isinstance(error, Busy) else "declined")
                self._store.decline(order, error)
                if isinstance(error, Aborted):
                    self._jobs.report_abort(order.job, error)
                raise
            if fresh:
                return await self._lead(order, start, started)
        stored = self._find(analyst, order.job)
        if stored and stored.terms and stored.terms.order != signed:
            raise InvalidRequest("This job's id has been used for another request. Sign a new one.")
        return await self.fetch(analyst, order.job)

    async def _lead(self, order: Order, start: Start, started: float) -> Reply:
        terms = start.terms
        others, reserve = self._others(terms), _reserve(order)
        with self._jobs.collector(order.job) as collector:
            self._hub.send(others, start)
            try:
                async with asyncio.timeout_at(started + order.timeout - reserve):
                    own = await self._jobs.outcome(order.job)
                    if not isinstance(own, SmpcError):
                        return await self._reply(order.job, terms, own, collector)
            except TimeoutError:
                own = await self._overdue(order, [*others, *terms.sites])
                self._stop(order.job, own)
            if not isinstance(own, Unavailable):
                await _await_endings(others, collector, reserve)
        raise own

    async def fetch(self, analyst: str, job: str) -> Reply:
        stored = self._find(analyst, job)
        if stored is None and self._store.queued_order(job):
            raise Unavailable(
                f"Job {job} is queued until its sites are ready. `smpc status` shows them.", rule="queued"
            )
        if stored is None:
            days = f"{limits.KEPT_SECONDS / 86_400:g} days"
            raise InvalidRequest(f"No job {job} is stored. Check the id. Jobs are kept for {days}.", rule=ELSEWHERE)
        own = await self._jobs.outcome(job)
        if isinstance(own, SmpcError):
            raise own
        assert stored.terms is not None
        others = self._others(stored.terms)
        absent = await self._hub.absent(others, PATIENCE_SECONDS)
        with self._jobs.collector(job) as collector:
            for name in absent:
                collector.fail(name, offline([name]))
            self._hub.send(others, OutcomeQuery(job=job))
            try:
                async with asyncio.timeout(Order.decode(stored.terms.order.content).timeout):
                    return await self._reply(job, stored.terms, own, collector)
            except TimeoutError:
                raise Unavailable(f"A party did not send its share of job {job}. Fetch it again later.") from None

    async def _reply(self, job: str, terms: Terms, own: Delivery, collector: Mailbox) -> Reply:
        try:
            deliveries = await collector.take(self._others(terms), "finished")
        except VERDICTS as error:
            self._jobs.report_abort(job, abort := unfounded(error, self._name))
            raise abort from None
        except Unavailable as error:
            if error.relayed:
                raise
            raise Unavailable(f"{error} The result may be stored already: fetch job {job}.") from None
        deliveries.insert(terms.committee.index(self._name), own)
        return Reply(terms=terms, deliveries=tuple(deliveries))

    def _others(self, terms: Terms) -> list[str]:
        return [name for name in terms.committee if name != self._name]

    def _stop(self, job: str, error: SmpcError) -> None:
        if running := self._jobs.running.get(job):
            running.mailbox.stop(error)

    def cancel(self, analyst: str, job: str) -> None:
        error = Unavailable("The job was cancelled.")
        if self._find(analyst, job):
            self._stop(job, error)
        else:
            self._store.end(job, analyst, error)  # the request may still be on its way

    def progress(self, analyst: str, job: str) -> str:
        running = self._find(analyst, job) and self._jobs.running.get(job)
        return running.mailbox.progress if running else ""

    async def is_recorded(self, analyst: str, job: str) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ARRIVAL_SECONDS):  # the question can overtake its job
                await until(lambda: bool(self._find(analyst, job)), _ARRIVAL_SECONDS / 10)
            if running := self._jobs.running.get(job):
                ended = asyncio.wait([running.task], timeout=PATIENCE_SECONDS)
                await first_of(running.mailbox.recorded.wait(), ended)
                return running.mailbox.recorded.is_set()
        return False

    def listing(self, analyst: str, most: int) -> JobListings:
        self._require_analyst(analyst)
        return self._store.listing(analyst, self._jobs.running, most)

    async def roll(self, asker: str) -> LinkedMembers:
        """An analyst learns of its own obstacles, and any other member of those that stop every analyst."""
        analysts = [card.name for card in self._definition.manifest.analysts]
        concerned = [asker] if asker in analysts else analysts
        silent, linked = await self._hub.silent(list(self._hub.links), PATIENCE_SECONDS), {}
        unconsenting = self._lacking_consents()
        for name, link in self._hub.links.items():
            obstacles = [link.standing.obstacles.get(analyst) for analyst in concerned]
            obstacle = obstacles[0] if all(obstacles) else None
            if abs(link.clock_ahead) > limits.CLOCK_SKEW_SECONDS:
                apart = f"{abs(link.clock_ahead):,.0f} s apart"
                obstacle = f"The clocks of {name} and {self._name} are {apart}. Synchronise both with NTP."
            if name in silent:
                obstacle = f"{name} is linked, but does not answer. Ask its operator to check it."
            obstacle = obstacle or unconsenting.get(name)
            own = {"budgets": link.standing.budgets.get(asker), "studies": link.standing.studies.get(asker, {})}
            linked[name] = Presence(version=link.version, state=link.standing.state, obstacle=obstacle, **own)
        return LinkedMembers(members={self._name: Presence(version=VERSION, state=self._jobs.standing.state), **linked})

    def _lacking_consents(self) -> dict[str, str]:
        """The sites that earlier releases left out, and that a request of all sites would now reveal."""
        manifest, left = self._definition.manifest, set[str]()
        for site in self._store.deposits.keys() & manifest.site_names:
            with contextlib.suppress(ProtocolError):
                for sites, _ in SiteMemo.decode(self._store.deposits[site].memo.content).history.site_sets:
                    left |= set(manifest.site_names).difference(sites)
        statements = self._jobs.last_policies(manifest.site_names if left else ()).values()
        if not joint_policy(manifest, statements).check_differencing:
            return {}
        remedy = "Leave it out with `sites`, or have its custodian set allow_site_comparison."
        lacking = left.difference(consenting(statements))
        return {name: f"Earlier results left out {name} (changing_sites). {remedy}" for name in lacking}

    async def draw_up_terms(self, order: Order, signed: Signed, analysis: Analysis[Any]) -> Start:
        """See `protocols.runtime.terms` for what the other parties then check."""
        patience = _reserve(order)
        manifest, hub, other_parties = self._definition.manifest, self._hub, self._jobs.other_parties
        needed, spare = chosen_sites(analysis.request, manifest), len(manifest.parties) - manifest.needed_online
        await hub.absent(other_parties, patience / 2, spare)
        absent_sites = await hub.absent(needed, patience / 2)
        absent_parties = [name for name in other_parties if not hub.usable(name)]
        if absent := absent_sites + absent_parties * (len(absent_parties) > spare):
            full = [name for name in absent if name in hub.links and hub.links[name].standing.state == "disk full"]
            choices = " Or queue the request, or leave the site out with `sites`." * (absent == absent_sites)
            raise DiskFull(full[0]) if full else Unavailable(f"{offline(absent)}{choices}")
        committee = tuple(name for name in manifest.party_names if name not in absent_parties)
        sites = tuple(name for name in manifest.site_names if name in needed or hub.usable(name))
        versions = {name: VERSION if name == self._name else hub.links[name].version for name in (*committee, *sites)}
        policies = {self._jobs.announced_policy(name): name for name in sites}
        statements = {each: read_policy(manifest, each, site, self._name) for each, site in policies.items()}
        former = consenting(self._jobs.last_policies(former_members(manifest) - manifest.departed.keys()).values())
        if missing := left_out(manifest, versions) + former:
            statements |= self._jobs.last_policies(missing)
            others = [name for name in committee if name != self._name]
            for party, answer in zip(others, await self._call_roll(order, others, missing), strict=True):
                offered = {each: read_policy(manifest, each, party, self._name) for each in answer.policies}
                statements |= {each: statement for each, statement in offered.items() if statement.site in missing}
        policy, consents = joint_policy(manifest, statements.values()), consenting(statements.values())
        terms = Terms(
            order=signed, committee=committee, sites=sites, policy=policy, versions=versions, consenting=consents
        )
        return Start(terms=terms, policies=tuple(statements))

    async def _call_roll(self, order: Order, others: Sequence[str], missing: tuple[str, ...]) -> list[Attendance]:
        with self._jobs.collector(order.job) as collector:
            self._hub.send(others, RollCall(job=order.job, missing=missing))
            try:
                async with asyncio.timeout(order.timeout - 2 * _reserve(order)):
                    return await collector.take(others, "attendance")
            except VERDICTS as error:
                raise unfounded(error, self._name) from None
            except TimeoutError:
                raise await self._overdue(order, others) from None

    async def _overdue(self, order: Order, members: Sequence[str]) -> Unavailable:
        silent = await self._hub.silent(members, _reserve(order) / 2)
        cause = f"{', '.join(silent)} did not answer" if silent else "The job did not finish"
        remedy = "Ask its operator to check it." if silent else "Allow it more time with `timeout`."
        return Unavailable(f"{cause} within {order.timeout:g} s. {remedy}")


def _reserve(order: Order) -> float:
    """Time that is kept back to find out who is silent, and still answer within the deadline."""
    return min(PATIENCE_SECONDS, order.timeout / 4)


async def _await_endings(others: Sequence[str], collector: Mailbox, patience: float) -> None:
    """Lets every party tell the sites of a refusal, before the analyst can ask again."""
    for other in others:
        with contextlib.suppress(SmpcError, TimeoutError):
            await asyncio.wait_for(collector.take([other], "finished"), patience / len(others))
