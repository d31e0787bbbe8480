"""A compute party's view of one job: sum, compute in secret, open with a label, and agree."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from protocols import limits, wire
from protocols.arrays import Array, Bools
from protocols.consortium.identity import Identity
from protocols.consortium.messages import Answer, Instruction, Outcome, Signed, Terms, Upload, Vector, Vote
from protocols.errors import DataError, ProtocolError, SmpcError
from protocols.job.dealing import written_out
from protocols.job.noise import Approximation
from protocols.mpc.engine import Engine, Peers
from protocols.mpc.lanes import MAIN, lane
from protocols.mpc.shared import Shared, stack
from protocols.sharing.field import field_with

if TYPE_CHECKING:
    from protocols.paillier.uploads import Aggregator

OVERFLOW = "overflow"
SIDE_BY_SIDE = {
    ("high_rows", "rows"),
    ("high_rows", "levels"),
    ("close_in", "lists"),
    ("list_rows", "rows"),
    ("share", "estimate"),
    ("matrices", "products"),
    ("matrices", "rows"),
    ("vouch", "functions"),
    ("survey", "events"),
    ("measure", "powers"),
    ("count", "own counts"),
    ("count", "own states"),
    ("count_noisy", "own counts"),
}
"""The steps and names of the arrays that `Pooled.each` takes. Paillier decrypts only sums, so these go as shares."""


class Overflow(DataError):
    """Some site could not encode a sum. Which sum is not opened."""


class Network(Peers, Protocol):
    """A job's links to the other parties and to the sites."""

    @property
    def cache(self) -> dict[Any, Any]:
        """This party's own, for what saves work in later jobs. It is lost at a restart."""

    def tell_sites(self, vote: Vote) -> None: ...

    async def answers(self, round: int) -> list[Answer]:
        """The answer of every site of the job, in order. It never returns fewer."""

    async def uploads(self, round: int) -> list[Upload]:
        """As `answers`, under Paillier."""

    def progress(self, text: str) -> None: ...

    def decrypting(self, done: int, total: int) -> None:
        """Is told how far a round of very many ciphertexts is."""

    def turn(self) -> AbstractAsyncContextManager[Any]:
        """Held by one of this party's jobs at a time."""

    def leave_history(self) -> None:
        """Is told that the job has made its last record, so that the next of a study can start."""


class Pooled:
    """This party's shares of what the sites sent in one round."""

    def __init__(self, party: Party, answers: Sequence[Answer], sums: dict[str, Shared] | None = None) -> None:
        self._party, self._answers = party, answers
        self._sums = sums or {}
        self.notes = [answer.note for answer in answers]
        self.dealt = [answer.dealt for answer in answers]
        self.flag_names = answers[0].flags
        self.raised: dict[str, Bools] = {}

    def each(self, name: str) -> Shared:
        """The sites' arrays side by side, for a secret check that a sum cannot make. Never open these."""
        if name in self._sums and name not in self._answers[0].shares:
            raise SmpcError(f"An analysis asked for each site's {name}, and only their sum came. Please report this.")
        return stack([Shared.from_vector(vector) for vector in self._vectors(name)])

    def _vectors(self, name: str) -> list[Vector]:
        vectors = [answer.shares.get(name) for answer in self._answers]
        kinds = {vector and (vector.field, vector.fraction_bits, vector.shape) for vector in vectors}
        if len(kinds) > 1 or None in kinds:
            raise ProtocolError("The sites' shares do not match in shape. Check that all run the same version.")
        return [vector for vector in vectors if vector]

    def __getitem__(self, name: str) -> Shared:
        """The sum over all sites of the job."""
        if name not in self._sums:
            vectors = self._vectors(name)
            first, contents = vectors[0], [vector.content for vector in vectors]
            self._sums[name] = Shared.sum_of(field_with(first.field), contents, first.shape, first.fraction_bits)
        return self._sums[name]

    async def any(self, name: str) -> Bools:
        """Whether any site raised a flag. Flags are opened along with the next verdict, to save a hop."""
        await self._party.settle_flags()
        return self.raised[name]


class Party:
    def __init__(
        self,
        identity: Identity,
        job: str,
        terms: Terms,
        network: Network,
        engine: Engine,
        aggregator: Aggregator | None = None,
    ) -> None:
        self.engine, self.network, self.policy = engine, network, terms.policy
        self.sites = len(terms.sites)
        self.together = engine.together
        self.approximation = Approximation()
        self.repeated = False
        """Whether the history found that the same request was answered on the same data."""
        self.outcome: Outcome = "answered"
        """What the history's verdicts cost the analyst, over all stages of the job."""
        self.tests_history = True
        """If not, a new answer is approximate whatever its sets."""
        self.in_last_stage = False
        """Whether the constants that the request takes from the data have been found."""
        self.recorded = False
        """Whether the people behind this job's sums have passed the guards and entered the sites' history."""
        self._identity, self._job, self._terms = identity, job, terms
        self._aggregator = aggregator
        self.answers_in_a_frame = len(terms.committee) if aggregator else 1
        """Under Paillier, a site's answers to all parties travel together."""
        self._rounds = itertools.count()
        self._unsettled: list[Pooled] = []

    def _instruct(self, step: Callable[..., Any], arguments: dict[str, Any], answered: bool) -> tuple[int, bytes]:
        _require_main_lane()
        number = next(self._rounds)
        if number > limits.ROUNDS:
            raise SmpcError(f"The job took more than {limits.ROUNDS} rounds. Simplify the request.")
        content = Instruction(
            job=self._job,
            terms=self._terms.digest if number else self._terms,
            round=number,
            part=step.__self__.address,  # type: ignore[attr-defined]
            step=step.__name__,
            arguments=arguments,
            answered=answered,
        ).encode()
        # t + 1 signatures suffice. With no answer to wait for, all sign, so that it reaches a site before any ending.
        if self.engine.position <= self.engine.threshold or not answered:
            signed = Signed(content=content, signature=self._identity.sign("instruction", content))
            self.network.tell_sites(Vote(kind="instruction", signed=signed))
        return number, hashlib.sha256(content).digest()

    def tell(self, step: Callable[..., Any], **arguments: Any) -> None:
        """Has every site run a step that shares nothing."""
        self._instruct(step, arguments, answered=False)

    async def sum(self, step: Callable[..., Any], **arguments: Any) -> Pooled:
        """Has every site run a step. Arguments are public and the same at every party: see `agree`. Two hops."""
        number, digest = self._instruct(step, arguments, answered=True)
        await self.engine.ready()
        if self._aggregator:
            network, uploads = self.network, await self.network.uploads(number)
            answers, sums = await self._aggregator.pool(self.engine, self._terms, digest, uploads, network.decrypting)
        else:
            answers, sums = await self.network.answers(number), {}
        if any(answer.instruction != digest for answer in answers):
            raise ProtocolError("A site answered another instruction than this party's. Run the request again.")
        self.engine.confirm(wire.pack([_public_part(answer) for answer in answers]))
        pooled = Pooled(self, list(map(written_out, answers)), sums)
        self._unsettled.append(pooled)
        return pooled

    def start_afresh(self) -> None:
        """For the next stage of the job, whose sums must pass the guards in their turn."""
        self.approximation, self.repeated, self.recorded = Approximation(), False, False

    def discard(self, pooled: Pooled) -> None:
        """Drops a round whose shares will not be used, flags and all."""
        self._unsettled = [other for other in self._unsettled if other is not pooled]

    async def verdicts(self, label: str, *tests: Shared) -> list[Bools]:
        """Which elements of these narrow-field arrays are zero. The sites' pending flags ride along. Two hops."""
        pending = []
        if lane.get() == MAIN:
            pending = [(pooled, name) for pooled in self._unsettled for name in pooled.flag_names]
            self._unsettled = []
        zeros = await self.engine.are_zero(label, *tests, *(pooled[name] for pooled, name in pending))
        for (pooled, name), lowered in zip(pending, zeros[len(tests) :], strict=True):
            pooled.raised[name] = ~lowered
            if name == OVERFLOW and not lowered.all():
                raise Overflow(
                    "A sum is too large or too small to share exactly. Values, after any transform, must be finite "
                    "and of a size between 1e-27 and 1e28. Rescale the variable, or exclude such rows with `where`."
                )
        return zeros[: len(tests)]

    async def settle_flags(self) -> None:
        _require_main_lane()
        if self._unsettled:
            await self.verdicts("verdict: flags")

    async def require_guards(self) -> None:
        await self.settle_flags()
        if not self.recorded:
            raise SmpcError("An analysis tried to open a value before its guards had passed. Please report this.")

    async def open(self, label: str, shared: Shared) -> Array:
        """Shows guarded pooled sums to all parties, as signed integers. One hop."""
        await self.require_guards()
        opened: Array = shared.field.signed(await self.engine.reveal(label, shared))
        return opened

    async def agree(self, own: Array, tolerance: Any) -> Array:
        """One value of a floating-point result for all parties, once each has found the others' close. One hop.

        It is their median, which lies between two honest parties' values. Where those round alike, a cheat has no say.
        """
        payloads = await self.engine.broadcast(own.astype("<f8").tobytes())
        if wrong := [at for at, each in enumerate(payloads) if len(each) != 8 * own.size]:
            raise self.engine.abort("length", "A party proposed a step of the wrong length", wrong)
        proposals = [np.frombuffer(each, "<f8").reshape(own.shape) for each in payloads]
        with np.errstate(all="ignore"):
            close = np.isclose(proposals, own, rtol=0, atol=tolerance, equal_nan=True)
        if far := [at for at, each in enumerate(close) if not each.all()]:
            raise self.engine.abort("agreement", f"{self._identity.name} could not confirm a proposed step", far)
        median = np.sort(proposals, axis=0)[(len(proposals) - 1) // 2]
        # Equal numbers must have equal bytes, also zeros and NaNs.
        return np.where(np.isnan(median), np.nan, median + 0.0)

    def progress(self, text: str) -> None:
        """Tells a waiting analyst how far the job is. The text must hold no value, not even a pooled one."""
        self.network.progress(text)


def _public_part(answer: Answer) -> Any:
    kinds = {name: (each.field, each.fraction_bits, each.shape) for name, each in answer.shares.items()}
    return answer.note, answer.flags, kinds


def _require_main_lane() -> None:
    if lane.get() != MAIN:
        raise SmpcError("An analysis asked the sites, or opened a sum, from a side computation. Please report this.")
