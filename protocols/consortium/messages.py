"""What members send each other. docs/architecture.md shows the order."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, TypeAdapter

from protocols import limits, wire
from protocols.consortium.policy import Policy
from protocols.document import Document, MemberName

JOB_PATTERN = r"^[0-9a-f]{32}$"
JobId = Annotated[str, Field(pattern=JOB_PATTERN)]
State = Literal["ready", "paused", "reloading", "faulty", "disk full", "needs recovery", "switching", "stopping"]
Outcome = Literal[
    "answered", "repeated", "approximate", "suppressed", "refused", "declined", "interrupted", "unfinished", "failed"
]
Decision = Literal["waiting", "approved", "access only", "outdated", "denied"]
BudgetsLeft = tuple[int, int, int, int]
"""Requests, refusals, results with hidden values, and approximate results."""
Problem = dict[str, Any]
_SHORT = 200
_Short = Annotated[str, Field(max_length=_SHORT)]


class Message(Document):
    def encode(self) -> bytes:
        return wire.pack(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        message: Self = wire.decode(_adapter(cls), data)
        return message


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class Order(Message):
    """An analyst's request, bound to one consortium, one job and one moment."""

    version: Literal[1] = 1
    manifest: bytes
    analyst: MemberName
    job: JobId
    issued: float
    timeout: float = Field(gt=0, le=limits.TIMEOUT_SECONDS)
    request: str = Field(max_length=limits.REQUEST_BYTES)
    wait: float = Field(0.0, ge=0, le=limits.QUEUE_DAYS * 86_400)
    """For a job that is queued: how many seconds after `issued` it may still begin."""

    def encode(self) -> bytes:
        return wire.pack(self.model_dump(exclude=None if self.wait else {"wait"}))


class Signed(Message):
    content: bytes
    signature: bytes


class Terms(Message):
    """What is fixed when a job starts."""

    order: Signed
    committee: tuple[MemberName, ...]
    sites: tuple[MemberName, ...]
    policy: Policy
    versions: dict[str, str] = Field(default_factory=dict)
    """Of smpc at each party and site. Each checks its own, and the receipt shows them."""
    consenting: tuple[MemberName, ...] = ()
    """The sites, present or not, whose signed policy allows results with and without them."""

    @functools.cached_property
    def digest(self) -> bytes:
        # Defaults are left out, so that a new policy key does not void existing receipts.
        return hashlib.sha256(wire.pack(self.model_dump(exclude_defaults=True))).digest()


class Instruction(Message):
    """One step for every site. The first of a job carries its terms; the others carry their digest."""

    job: JobId
    terms: Terms | bytes
    round: int = Field(ge=0, le=limits.ROUNDS)
    part: int = Field(ge=0)
    step: str
    arguments: dict[str, Any]
    answered: bool = True


class Ending(Message):
    job: JobId
    outcome: Outcome


class AbortReport(Message):
    """A member's word that it stopped a job for a failed check. Others log it, so its size is bounded."""

    SHORT: ClassVar[int] = _SHORT
    LONG: ClassVar[int] = 1000
    MOST_ITEMS: ClassVar[int] = 2 * limits.PARTIES

    job: JobId
    rule: _Short
    reason: str = Field(max_length=LONG)
    suspects: tuple[_Short, ...] = Field(max_length=MOST_ITEMS)
    evidence: dict[_Short, _Short] = Field(max_length=MOST_ITEMS)


class SitePolicy(Message):
    """What a site signs of its own policy."""

    site: MemberName
    manifest: bytes
    policy: Policy


class HistoryTally(Message):
    """Enough for a site to tell what it has lost of its history. It follows from the requests, but for `sealed`."""

    records: int = 0
    jobs: dict[str, int] = Field(default_factory=dict)
    """By variable, how many releases involved it. These never fall."""
    reserved: dict[str, int] = Field(default_factory=dict)
    """The same for the records that are not confirmed, and may yet be struck."""
    site_sets: tuple[tuple[tuple[str, ...], str], ...] = ()
    """Each choice of sites, with a job that made it."""
    sealed: bytes = b""
    """To the site itself: a digest of each data set, and the record since which it has been the same."""


class SiteMemo(Message):
    """What a site signs, so that it can have it back if its state folder is lost or goes back in time."""

    site: MemberName
    entries: int
    """The length of its audit log, which orders the memos."""
    synced: tuple[int, bytes]
    """The number and hash of an entry that no loss of power can take back."""
    spent: dict[MemberName, tuple[int, int, int, int]]
    revoked: tuple[MemberName, ...]
    paused: bool
    history: HistoryTally


class Vector(Message):
    """One party's shares of an array."""

    field: int
    """The bit length of the prime."""
    fraction_bits: int = Field(ge=0)
    shape: tuple[Annotated[int, Field(ge=0)], ...] = Field(max_length=4)
    content: bytes


class Parcel(Message):
    """What one party seals to the analyst."""

    terms: bytes
    trimmed: bool = False
    """Only in receipts of version 0.1, where sites left people out to make an answer approximate."""
    approximate: tuple[Literal["counts", "estimates"], ...] = ()
    noise_variance: float = Field(0.0, ge=0)
    shares: dict[str, Vector]
    public: bytes


class Delivery(Message):
    """A party's parcel, signed and then sealed."""

    party: MemberName
    sealed: bytes


class Reply(Message):
    """The body of a party's answer to the analyst."""

    terms: Terms
    deliveries: tuple[Delivery, ...]


class About(Message):
    """What a party tells anyone, so that a member who cannot get in can find out why."""

    version: str
    manifest: bytes
    edition: int
    time: float


class Pass(Message):
    """Shows a party that an HTTP request comes from a member."""

    member: MemberName
    manifest: bytes
    issued: float
    signature: bytes


class Presence(Message):
    version: str
    state: State
    obstacle: str | None = None
    """Why this member would stop any request of the one who asks, whatever its state."""
    budgets: BudgetsLeft | None = None
    studies: dict[str, Decision] = Field(default_factory=dict)
    """By code, those of the analyst who asks."""


class JobListing(Message):
    job: str = Field(pattern=JOB_PATTERN)
    begun: float = Field(ge=0, lt=1e11)
    analysis: str
    """Empty if the party has not kept the request."""
    outcome: Literal["queued", "running", "released", "refused", "failed"]


class JobListings(Message):
    """An analyst's latest jobs at one party."""

    jobs: tuple[JobListing, ...]


class LinkedMembers(Message):
    """A party itself, and the members that are linked to it."""

    members: dict[str, Presence]


# Frames, in the order in which they first appear on a link.


class Challenge(Message):
    nonce: bytes = Field(min_length=32, max_length=32)


class MemberAnnouncement(Message):
    """What a member says of itself when it links, and again whenever that changes."""

    kind: Literal["standing"] = "standing"
    state: State = "ready"
    policy: Signed | None = None
    """A site's `SitePolicy`, so that parties can apply the strictest."""
    obstacles: dict[MemberName, Annotated[str, Field(max_length=500)]] = Field(default_factory=dict)
    """By analyst, why a site would refuse all their requests."""
    budgets: dict[MemberName, BudgetsLeft] = Field(default_factory=dict)
    studies: dict[MemberName, dict[str, Decision]] = Field(default_factory=dict)
    """By analyst and code, what the site's custodian has decided."""


class Hello(Message):
    version: str = Field(max_length=40)
    manifest: bytes
    member: MemberName
    signature: bytes
    standing: MemberAnnouncement


class Welcome(Message):
    version: str = Field(max_length=40)
    problem: Problem | None = None


class RollCall(Message):
    """A leader asks the committee about the members that it cannot reach, before it leaves them out of a job."""

    kind: Literal["roll call"] = "roll call"
    job: JobId
    missing: tuple[MemberName, ...] = Field(max_length=limits.PARTIES + limits.SITES)


class Attendance(Message):
    """A party's answer to a roll call."""

    kind: Literal["attendance"] = "attendance"
    job: JobId
    missing: tuple[MemberName, ...]
    reachable: tuple[MemberName, ...]
    """Those of the missing that this party could use."""
    policies: tuple[Signed, ...]
    """The last that this party has had from each of the missing sites."""


class Start(Message):
    kind: Literal["start"] = "start"
    terms: Terms
    policies: tuple[Signed, ...] = ()
    """The sites' statements from which the terms' policy follows."""


class Exchange(Message):
    """One party's message to another, in one step of a secure computation."""

    kind: Literal["exchange"] = "exchange"
    job: JobId
    step: int
    payload: bytes


class Vote(Message):
    """A party's signature on an instruction, an ending, or its report of an abort."""

    kind: Literal["instruction", "ending", "abort"]
    signed: Signed


class Answer(Message):
    """A site's shares for one party."""

    kind: Literal["answer"] = "answer"
    job: JobId
    round: int
    instruction: bytes
    """The digest of the instruction that this answers."""
    shares: dict[str, Vector]
    seed: bytes = b""
    """If there is one, the shares are empty, and are drawn from it."""
    flags: tuple[str, ...]
    """The names of the shares that are flags."""
    note: Any = None
    """Public bookkeeping, which never depends on the site's rows."""
    dealt: bytes = b""
    """This party's share of the site's padded records, for linkage."""


class Upload(Message):
    """A site's ciphertexts, in place of an answer for each party. The party that gets it relays it to the others."""

    kind: Literal["upload"] = "upload"
    job: JobId
    round: int
    site: MemberName
    signed: Signed


class Finished(Message):
    kind: Literal["finished"] = "finished"
    job: JobId
    delivery: Delivery


class OutcomeQuery(Message):
    """Asks a party for its stored outcome of a job."""

    kind: Literal["recall"] = "recall"
    job: JobId


class Failure(Message):
    kind: Literal["failure"] = "failure"
    job: JobId
    problem: Problem


class StudyDelivery(Message):
    """An analyst's signed `Submission`, on its way from a party to a site."""

    kind: Literal["study"] = "study"
    signed: Signed


class Probe(Message):
    """Asks whether a silent member is alive, so that a timeout can name the one at fault."""

    kind: Literal["probe", "alive"]
    time: float | None = None
    """By the clock of the one who answers."""


class Checkpoint(Message):
    """A member's signature on the latest entry of its audit log."""

    kind: Literal["checkpoint"] = "checkpoint"
    member: MemberName
    number: int = Field(ge=1, lt=1 << 63)
    digest: bytes
    signature: bytes


class Checkpoints(Message):
    """A page of those that a party holds for one member."""

    checkpoints: tuple[Checkpoint, ...]
    last: int
    """Where the next page starts."""


class Deposit(Message):
    """A site leaves its `SitePolicy` and its `SiteMemo` with a party."""

    kind: Literal["deposit"] = "deposit"
    policy: Signed
    memo: Signed


class Holdings(Message):
    """What a party holds for a member, which it says first on each link."""

    kind: Literal["holdings"] = "holdings"
    checkpoint: Checkpoint | None = None
    """The one with the highest number."""
    memo: Signed | None = None


Frame = (
    MemberAnnouncement
    | RollCall
    | Attendance
    | Start
    | Exchange
    | Vote
    | Answer
    | Upload
    | Finished
    | OutcomeQuery
    | Failure
    | StudyDelivery
    | Probe
    | Checkpoint
    | Deposit
    | Holdings
)
FRAMES_IN_A_BUNDLE = 64


@functools.cache
def _frame_adapter() -> TypeAdapter[Frame]:
    return TypeAdapter(Annotated[Frame, Field(discriminator="kind")])


def decode_frame(data: bytes) -> Frame:
    return wire.decode(_frame_adapter(), data)


def decode_frames(data: bytes) -> Iterator[Frame]:
    """From one frame, or from a *bundle*: a list of encoded frames that were waiting to be sent at the same time."""
    content = wire.unpack(data)
    if isinstance(content, tuple) and len(content) <= FRAMES_IN_A_BUNDLE and set(map(type, content)) == {bytes}:
        return map(decode_frame, content)
    return iter([wire.validate(_frame_adapter(), content)])
