"""Runs parties in lockstep, where each message takes one tick of a clock that skips all waiting. One may cheat.

A cheat is the real code, except at one step. It can alter its message before it is sealed, and then believes the
altered one itself, so that nothing but the check of the products gives it away.
"""

import asyncio
import contextlib
import inspect
import random
import selectors
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from protocols.consortium.messages import Instruction, Order, Reply, Signed
from protocols.errors import Aborted, ProtocolError
from protocols.mpc.engine import Engine
from protocols.mpc.lanes import Numbering, lane
from protocols.mpc.shared import Shared
from protocols.mpc.verification import DIGEST_BYTES, Seal
from protocols.mpc.weights import lagrange
from protocols.runtime import conduct
from protocols.sharing import shamir
from protocols.sharing.field import as_integers
from tests.support.memory import JobWire, Wire

WAYS = ("to all", "to one", "in transit", "cut short")
KEYS, FINGERPRINTS, INSTRUCTION, RESULT = 0, 1, "instruction", "result"
STALLED = "stalled"
_PATIENCE = 10**6


class Cheat(NamedTuple):
    position: int
    step: int | str
    way: str = "to all"
    seed: int = 0
    alter: object = None
    """A function of the payload, in place of one flipped bit."""


class Opening(NamedTuple):
    label: str
    values: object
    step: int


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class _Post(defaultdict):
    def __init__(self):
        super().__init__(_Link)


class _Link(asyncio.Queue):
    def put_nowait(self, message):
        asyncio.get_running_loop().call_later(1, super().put_nowait, message)


class _Watched:
    """Mixed into a wire."""

    def send(self, to, step, payload):
        if step in (KEYS, FINGERPRINTS):
            payload = self.run.greeting(self.position, to, step, payload)
        super().send(to, step, payload)

    async def receive(self, senders, step):
        payloads = await super().receive(senders, step)
        self.run.steps[self.position, lane.get()] = step
        return payloads

    def opened(self, label, values):
        self.openings.append(Opening(label, as_integers(values), self.run.steps.get((self.position, lane.get()), 0)))


class _Wire(_Watched, Wire):
    pass


class _JobWire(_Watched, JobWire):
    def tell_sites(self, vote):
        if vote.kind == "instruction" and self.run.due(self.position, INSTRUCTION, (INSTRUCTION,)):
            content = Instruction.decode(vote.signed.content).model_copy(update={"step": "another"}).encode()
            signature = self.consortium.identities[self.name].sign("instruction", content)
            vote = vote.model_copy(update={"signed": Signed(content=content, signature=signature)})
        asyncio.get_running_loop().call_later(1, super().tell_sites, vote)


class Run:
    """Afterwards, `outcomes` holds each party's result, its error, or STALLED."""

    def __init__(self, cheat=None):
        self.cheat, self.cheated, self.steps = cheat, False, {}
        self.kinds = defaultdict(lambda: defaultdict(list))
        """By party and kind of message, the steps at which it sent one. A kind is the engine's calls that led to it."""
        self._rng, self._numbers, self._sealed = random.Random(cheat and cheat.seed), defaultdict(Numbering), None

    def due(self, position, step, kind):
        self.kinds[position][kind].append(step)
        due = self.cheat is not None and self.cheat[:2] == (position, step)
        self.cheated |= due
        return due

    def _altered(self, payload):
        if self.cheat.alter:
            return self.cheat.alter(payload)
        if self.cheat.way == "cut short" or not payload:
            return payload[:-1] or b"?"
        at = self._rng.randrange(len(payload))
        return payload[:at] + bytes([payload[at] ^ 1 << self._rng.randrange(7)]) + payload[at + 1 :]

    def greeting(self, position, to, step, payload):
        due = self.due(position, step, ("keys" if step == KEYS else "fingerprints",))
        aimed = due and (self.cheat.way != "to one" or to == (position + 1) % len(self.wires))
        return self._altered(payload) if aimed else payload

    def _sent(self, engine, payloads, sealed):
        way, others = self.cheat.way, [at for at in range(engine.parties) if at != engine.position and payloads[at]]
        if way in ("in transit", "cut short"):
            return [self._altered(each) if at in others else each for at, each in enumerate(payloads)]
        aimed = range(engine.parties) if way == "to all" else [self._rng.choice(others)]
        if sealed:
            seal, close, plain = sealed
            wrong = payloads[0][:DIGEST_BYTES] + close(seal, self._altered(plain))
            if way == "to one":
                close(seal, plain)
            return [wrong if at in aimed else each for at, each in enumerate(payloads)]
        start = DIGEST_BYTES * (len(set(payloads)) == 1 and len(payloads[0]) > DIGEST_BYTES)
        wrong = {each: each[:start] + self._altered(each[start:]) for each in payloads}
        return [wrong[each] if at in aimed and each else each for at, each in enumerate(payloads)]

    def _lockstep(self, wires, at_party):
        exchange, close = Engine.exchange, Seal.close

        def closing(seal, payload):
            self._sealed = seal, close, payload
            return close(seal, payload)

        async def exchanging(engine, payloads, senders):
            sealed, self._sealed = self._sealed, None
            step = next(self._numbers[engine.position]) + 2 * (lane.get() == 0)
            sends = engine.position in (range(senders) if isinstance(senders, int) else senders)
            if sends and any(payloads[at] for at in range(engine.parties) if at != engine.position):  # noqa: SIM102
                if self.due(engine.position, step, () if self.cheat else _kind()):
                    payloads = self._sent(engine, payloads, sealed)
            return await exchange(engine, payloads, senders)

        async def outcome(wire):
            try:
                result = await asyncio.wait_for(at_party(wire), _PATIENCE)
            except TimeoutError:
                return STALLED
            except Exception as error:
                return error
            self.hops = round(asyncio.get_running_loop().time())
            return result

        async def everyone():
            outcomes = await asyncio.gather(*map(outcome, wires))
            await asyncio.sleep(2)  # for the sites to hear the ending
            return outcomes

        self.wires, selector = wires, _SkippingSelector()
        for wire in wires:
            wire.run = self
        with (
            contextlib.closing(asyncio.SelectorEventLoop(selector)) as loop,
            mock.patch.object(Engine, "exchange", exchanging),
            mock.patch.object(Seal, "close", closing),
        ):
            loop.time = lambda: selector.now
            self.outcomes = loop.run_until_complete(everyone())
        return self

    def compute(self, function, *arrays, parties=3):
        """As `memory.compute`, with the highest threshold that the parties allow."""
        post, names, threshold = _Post(), [f"party-{at + 1}" for at in range(parties)], (parties - 1) // 2
        shares = [(field, shamir.split(field, field.array(values), threshold, parties)) for field, values in arrays]

        async def at_party(wire):
            engine = Engine(wire.position, names, threshold, wire, lagrange)
            engine.greet()
            await engine.ready()
            return await function(engine, *(Shared(field, each[wire.position]) for field, each in shares))

        return self._lockstep([_Wire(position, post) for position in range(parties)], at_party)

    def ask(self, consortium, request):
        """Also leaves the analyst's `result`: None if a share is missing, or perhaps an error."""
        job, post, seal_parcel = consortium.analyst_job(request), _Post(), conduct.seal_parcel
        terms, definition = consortium.terms(job), consortium.definition
        order = Order.decode(terms.order.content)

        def sealing(parcel, identity, analyst):
            if self.due(terms.committee.index(identity.name), RESULT, (RESULT,)):
                parcel = self._wrong_parcel(parcel)
            return seal_parcel(parcel, identity, analyst)

        def at_party(wire):
            identity = consortium.identities[wire.name]
            return conduct.conduct(identity, definition, order, terms, definition.plan(order), wire)

        with mock.patch.object(conduct, "seal_parcel", sealing):
            self._lockstep([_JobWire(at, post, consortium, terms) for at in range(len(terms.committee))], at_party)
        self.result = None
        if not any(each == STALLED or isinstance(each, Exception) for each in self.outcomes):
            try:
                self.result = job.finish(Reply(terms=terms, deliveries=tuple(self.outcomes)))
            except ProtocolError as error:
                self.result = error
        return self

    def _wrong_parcel(self, parcel):
        names = [name for name, vector in parcel.shares.items() if vector.content]
        if self.cheat.way == "in transit" or not names:
            return parcel.model_copy(update={"public": self._altered(parcel.public)})
        vector = parcel.shares[name := self._rng.choice(names)]
        change = {"fraction_bits": vector.fraction_bits + 1} if self.cheat.way == "to one" else {}
        wrong = vector.model_copy(update=change or {"content": self._altered(vector.content)})
        return parcel.model_copy(update={"shares": parcel.shares | {name: wrong}})

    @property
    def honest(self):
        return [at for at in range(len(self.wires)) if self.cheat is None or at != self.cheat.position]

    @property
    def aborts(self):
        return [self.outcomes[at] for at in self.honest if isinstance(self.outcomes[at], Aborted)]

    def opened_after_the_cheat(self):
        """The numbers that honest parties opened at a later step of the cheat's lane."""
        step = self.cheat.step
        later = range(step + 1, (step >> 32) + 1 << 32) if isinstance(step, int) else ()
        openings = [each for at in self.honest for each in self.wires[at].openings if each.step in later]
        # Bits do not depend on the prime fields' products, and their own check works by opening masked octets.
        return [each for each in openings if each.values.dtype not in (bool, "uint8")]


def _kind():
    frame, names = inspect.currentframe(), []
    while frame := frame.f_back:
        path = Path(frame.f_code.co_filename)
        if path.parts[-3:-1] == ("protocols", "mpc") or path.parent.name == "boolean" or path.name == "party.py":
            names.append(frame.f_code.co_name)
    return tuple(dict.fromkeys(name for name in reversed(names) if name not in ("together", "aside", "<lambda>")))
