"""Arithmetic on Shamir shares, secure with abort while at most t of n ≥ 2t + 1 parties deviate.

Every party makes the same calls in the same order. Each method states its cost in hops: one-way trips of a message.
A sealed message takes one more for each field with unchecked products, if t > 1, or after narrow products
of over a thousand elements.
Only three kinds of message carry anything that depends on a secret.

1. **A product under a uniform mask** (Damgård and Nielsen, 2007). The first 2t + 1 parties each send all others one
   summand, hidden by a sharing of zero. The sum is uniform whatever errors came before, even if parties were shown
   different values, so it needs no check first. A cheat can add an error to it, which `verification` catches later.
2. **A product under a bounded mask**, for truncation. After an error this could show a secret, so it travels under
   the seal of `verification`: it can be read only if nobody has cheated so far. It is then checked like the first.
3. **Shares of degree t**, to open a value. These are sealed too, and every recipient checks every share. The honest
   parties' shares alone fix the value, so a wrong share can only cause an abort.

Masks, random bits and permutations come from keys that the parties compare (see `prss`), so nobody deals them. What a
party does `deal` travels under a uniform mask. Sites are trusted to deal proper shares. An abort need not be unanimous:
a cheat can see an opened value and then stop others from seeing it.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from protocols.arrays import Array, Bools, Integers
from protocols.errors import Aborted, DataError
from protocols.mpc.lanes import MAIN, Branches, Numbering, lane
from protocols.mpc.prss import Holders, Lagrange, Mask, PseudorandomMasks
from protocols.mpc.shared import Product, Shared, Tags, concatenate, flatten, unflatten
from protocols.mpc.verification import DIGEST_BYTES, Ledger, ProductCheck, Seal
from protocols.sharing import shamir
from protocols.sharing.field import NARROW, STATISTICAL_BITS, Field, Shape, WeightedTerms

_BYTES_AT_ONCE = 1 << 24


class Peers(Protocol):
    """Private, authenticated links to the other parties of a job, by position in the committee."""

    def send(self, to: int, step: int, payload: bytes) -> None: ...

    async def receive(self, senders: Sequence[int], step: int) -> list[bytes]: ...

    def opened(self, label: str, values: Array) -> None:
        """Is told of every value that this party comes to see, except those under uniform masks in products.

        They may be a field's elements, which `as_integers` reads.
        """


class Engine:
    def __init__(self, position: int, names: Sequence[str], threshold: int, peers: Peers, lagrange: Lagrange) -> None:
        self.position, self.names, self.parties, self.threshold = position, names, len(names), threshold
        self.lagrange = lagrange
        self.masks = PseudorandomMasks(position, self.parties, threshold, lagrange)
        self.revealed = False
        """Whether this party has given its share of anything to be opened, so that another may have seen a verdict."""
        self._peers = peers
        self._others = [other for other in range(self.parties) if other != position]
        self._multipliers = 2 * threshold + 1
        self._steps, self._lanes, self._ledgers = Numbering(), Branches(), {MAIN: Ledger()}
        self._last_step = 0
        self._greeting: tuple[bytes, int, int] | None = None
        self._hearing = asyncio.Lock()

    # Setting up, and running side by side

    def greet(self, terms: bytes = b"") -> None:
        """Sends the other parties this job's keys, and a digest of its terms as this party has them."""
        self._greeting = terms, step, _ = terms, next(self._steps), next(self._steps)
        for other in self._others:
            self._peers.send(other, step, terms + self.masks.keys_for(other))

    async def ready(self) -> None:
        """Waits for the keys, and compares them with their other holders. Two hops from `greet`."""
        async with self._hearing:
            if self._greeting is None:
                return
            terms, self._last_step, second = self._greeting
            for other, greeting in zip(self._others, await self._receive(self._others, self._last_step), strict=True):
                if not greeting.startswith(terms):
                    raise self.abort("terms", "The parties disagree on the job's terms")
                if not self.masks.accept_keys(other, greeting.removeprefix(terms)):
                    raise self.abort("keys", "A party sent the wrong number of keys", [other])
            own = [self.masks.fingerprint(other) for other in self._others]
            for other, fingerprint in zip(self._others, own, strict=True):
                self._peers.send(other, second, fingerprint)
            if await self._receive(self._others, second) != own:
                raise self.abort("keys", "The parties hold different keys for their masks")
            self._greeting = None

    async def together(self, first: Callable[[], Awaitable[Any]], *others: Callable[[], Awaitable[Any]]) -> list[Any]:
        """Runs independent computations side by side, so that they take the hops of the longest.

        Only the first may ask the sites for anything. If several fail, all parties raise the error of the earliest.
        What the later ones have computed by then is unchecked, and must not be used.
        """
        if not (numbers := self._lanes.start(len(others))):
            return [await each() for each in (first, *others)]

        async def aside(number: int, compute: Callable[[], Awaitable[Any]]) -> Any:
            lane.set(number)
            await self.ready()
            return await compute()

        lanes = dict(zip(numbers, others, strict=True))
        self._ledgers |= {number: self._ledger.fork() for number in lanes}
        tasks = [asyncio.create_task(aside(*each)) for each in lanes.items()]
        try:
            results = [await first()]
            for number, task in zip(lanes, tasks, strict=True):
                results.append(await task)
                self._ledger.join(self._ledgers.pop(number))
            return results
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def _ledger(self) -> Ledger:
        return self._ledgers[lane.get()]

    # Messages

    async def exchange(self, payloads: Sequence[bytes] | None, senders: int | Sequence[int]) -> list[bytes]:
        """Each of `senders`, or of the first so many parties, sends a payload to each party, itself too. One hop.

        Nothing here is checked or sealed.
        """
        step = next(self._steps)
        senders = range(senders) if isinstance(senders, int) else senders
        others = [sender for sender in senders if sender != self.position]
        if self.position not in senders:
            return await self._receive(others, step)
        assert payloads is not None
        for recipient in self._others:
            self._peers.send(recipient, step, payloads[recipient])
        received = await self._receive(others, step)
        received.insert(senders.index(self.position), payloads[self.position])
        return received

    async def _receive(self, senders: Sequence[int], step: int) -> list[bytes]:
        received = await self._peers.receive(senders, step)
        self._last_step = step
        return received

    async def broadcast(self, payload: bytes) -> list[bytes]:
        """Every party's payload, of any length. One hop. If a party sent different ones, the next hop aborts."""
        payloads = await self._publish(payload, [None] * self.parties)
        self.confirm(*payloads)
        return payloads

    def confirm(self, *public: bytes) -> None:
        """Notes what all parties must have alike. If they do not, the next hop aborts."""
        self._ledger.record(*public)

    async def _publish(self, payload: bytes, lengths: Sequence[int | None]) -> list[bytes]:
        """The payloads of the first parties, which must have these lengths and this party's transcript. One hop."""
        transcript = self._ledger.transcript
        messages = await self.exchange([transcript + payload] * self.parties, len(lengths))
        if any(not each.startswith(transcript) for each in messages):
            raise self.abort("transcript", "The parties were shown different values", messages=messages)
        payloads = [each[DIGEST_BYTES:] for each in messages]
        if wrong := [at for at, each in enumerate(payloads) if lengths[at] not in (None, len(each))]:
            raise self.abort("length", "A party sent shares of the wrong length", wrong, messages)
        return payloads

    async def _disclose(self, payload: bytes, lengths: Sequence[int]) -> tuple[list[bytes], list[bytes]]:
        """As `_publish` for all parties, but readable only if nobody has cheated. Also gives the sealed messages."""
        ledger = self._ledger
        locks = {field: await self._locks(field, residues) for field, residues in ledger.residues.items()}
        seal = Seal(locks, ledger.transcript, self.masks, self.position, self.parties)
        messages = await self._publish(seal.close(payload), [seal.overhead + each for each in lengths])
        if (payloads := seal.open(messages)) is None:
            raise self.abort("products", "The check of the secret products failed", messages=messages)
        ledger.clear()
        return payloads, messages

    async def _locks(self, field: Field, residues: list[int]) -> list[list[int]]:
        """For each sender, summands of numbers that are zero if the residues are, and else too long to guess.

        Unless the residues will do as they are, these are secret random combinations of them, which take one hop.
        """
        if not self._lock_takes_a_hop(field):
            return [residues] * self.parties
        mask, weight = self.masks.uniform(field, len(residues)), self._weight(field)
        opened = await self._add_up(field, [[(1, field.array(residues)), *mask.summand]], sealed=False)
        blinds = self.random(field, self.parties, len(residues), len(residues))._shares
        shares = field.combine([(1, opened), *_times(-1, mask.shares)])
        combined = field.integers(field.matmul(blinds, shares))
        return [[weight * each for each in row] for row in combined.tolist()]

    def _lock_takes_a_hop(self, field: Field) -> bool:
        return self.threshold > 1 or (field.narrow and self._ledger.short_key)

    def _weight(self, field: Field) -> int:
        """Turns this party's share of degree up to 2t into a summand."""
        weights = self.lagrange(field.modulus, tuple(range(1, self._multipliers + 1)), 0)
        return weights[self.position] if self.position < self._multipliers else 0

    async def _add_up(self, field: Field, parts: Sequence[WeightedTerms], *, sealed: bool) -> Array:
        """Opens flat sums of the first 2t + 1 parties' summands, and nothing else of them. One hop for each 16 MB.

        Takes this party's summands, and gives the sums one after the other. Only they enter the transcript.
        """
        count, sizes, whole = self._multipliers, [len(terms[0][1]) for terms in parts], b""
        if self.position < count:
            hidden = ([*terms, *self.masks.zero(field, len(terms[0][1]), count)] for terms in parts)
            whole = b"".join([field.to_bytes(field.combine(terms)) for terms in hidden])
        sums = []
        for span in _spans(field, sum(sizes)):
            payload, size = whole[span.start * field.width : span.stop * field.width], span.stop - span.start
            lengths = [size * field.width] * count
            if sealed:
                payloads, _ = await self._disclose(payload, lengths + [0] * (self.parties - count))
            else:
                payloads = await self._publish(payload, lengths)
            sums.append(field.combine([(1, field.terms_from_bytes(each, (size,))) for each in payloads[:count]]))
            self.confirm(field.to_bytes(sums[-1]))
        return field.concatenate(sums)

    async def _open(self, field: Field, shares: Array) -> Array:
        """Elements, from flat shares of degree t. One hop for each 16 MB."""
        values = []
        for span in _spans(field, len(shares)):
            payload = field.to_bytes(shares[span])
            payloads, messages = await self._disclose(payload, [len(payload)] * self.parties)
            parts = [field.terms_from_bytes(each, (span.stop - span.start,)) for each in payloads]
            try:
                values.append(shamir.recombine(field, parts, self.threshold, self.names))
            except Aborted as error:
                error.evidence = self._evidence(messages)
                raise
        return values[0] if len(values) == 1 else field.concatenate(values)

    async def verify(self) -> None:
        """Aborts unless all that came before was done honestly. As an opening, or no hop if one has just been made."""
        if not self._ledger.settled:
            await self._disclose(b"", [0] * self.parties)

    def abort(self, check: str, finding: str, suspects: Iterable[int] = (), messages: Sequence[bytes] = ()) -> Aborted:
        """The error to raise. `messages`, by sender, must be hard to guess, since their digests will be logged."""
        return Aborted.by(check, finding, [self.names[at] for at in suspects], self._evidence(messages))

    def _evidence(self, messages: Sequence[bytes]) -> dict[str, str]:
        digests = {
            f"message of {name}": hashlib.sha256(each).hexdigest()
            for name, each in zip(self.names, messages, strict=False)
        }
        # The transcript begins each message, and keeps it from being guessed. So it is not given away itself.
        found = {"found by": self.names[self.position], "step": str(self._last_step)}
        return found | {"transcript": hashlib.sha256(self._ledger.transcript).hexdigest()} | digests

    def note_opened(self, label: str, values: Array) -> None:
        """Every value that this party comes to see goes through here."""
        self._peers.opened(label, values)

    # Inputs

    def random(self, field: Field, *shape: int) -> Shared:
        """Uniform elements that no t parties know. No hop."""
        return Shared(field, field.combine(self.masks.uniform(field, math.prod(shape)).shares).reshape(shape))

    def known_to(self, holders: Holders, field: Field, integers: Array | None, shape: Shape) -> Shared:
        """Integers that all holders of one key know, and the other parties pass as None. No hop."""
        if integers is None:
            return Shared.public(field, np.zeros(shape, np.int64))
        return Shared.public(field, integers) * self.masks.weight(field, holders)

    async def deal(self, field: Field, own: Array | None, shape: Shape, dealers: int) -> list[Shared]:
        """Each of the first `dealers` parties shares an array of its own choice. One hop.

        A dealer publishes its array less a mask from its own keys, so the shares have degree t whatever it sends.
        Nothing bounds the values, so they must not be truncated or compared.
        """
        streams, size, payload = self.masks.streams().items(), math.prod(shape), b""
        masks = [
            {holders: field.random(shape, draw) for holders, draw in streams if dealer in holders}
            for dealer in range(dealers)
        ]
        if self.position < dealers:
            assert own is not None
            terms = [(1, field.array(own)), *((-1, each) for each in masks[self.position].values())]
            payload = field.to_bytes(field.combine(terms))
        payloads = await self._publish(payload, [size * field.width] * dealers)
        self.confirm(*payloads)
        return [
            Shared(field, field.combine([(1, field.terms_from_bytes(each, shape)), *self.masks.shares(field, mask)]))
            for each, mask in zip(payloads, masks, strict=True)
        ]

    # Products

    async def _open_product(self, product: Product, bounded: Mask | None, zeros: Sequence[Product] = ()) -> Array:
        """Opens flat products under a mask, and notes their check. One hop.

        Under a `bounded` mask they are sealed, and it returns the opened values. Otherwise the mask is uniform, and it
        takes that off again and returns shares of degree t.
        """
        field, weight, ledger = product.field, self._weight(product.field), self._ledger
        check = ProductCheck(product, zeros, self.masks, hop_is_due=self._lock_takes_a_hop(field))
        flat, hidden = product._shares.reshape(-1), check.tags()
        if bounded:
            parts = [[(weight, flat), *bounded.summand]]
        else:
            parts, hidden = [], field.concatenate([flat, hidden])
        mask = self.masks.uniform(field, len(hidden))
        opened = await self._add_up(field, [*parts, [(weight, hidden), *mask.summand]], sealed=bool(bounded))
        tags = field.combine([(1, opened[-len(hidden) :]), *_times(-1, mask.shares)])
        if bounded:
            result = opened[: len(flat)]
        else:
            result, tags = tags[: len(flat)].copy(), tags[len(flat) :]
        residue = check.residue([(1, result), *_times(-1, bounded.shares if bounded else ())], tags, ledger.transcript)
        ledger.add(field, [weight * each for each in residue])
        ledger.short_key |= check.short
        return result

    async def reduce(self, product: Product, zeros: Sequence[Product] = ()) -> Shared:
        """Ordinary shares of products. One hop.

        `zeros` cost only their tags. Unless all are zero, the next opening aborts, as after a wrong product. That
        tells whether they are, so they must be zero whenever all parties are honest, and rest on no other secret.
        """
        shares = await self._open_product(product, None, zeros)
        return Shared(product.field, shares.reshape(product.shape), product.fraction_bits)

    async def multiply(self, left: Shared, right: Shared) -> Shared:
        """Elementwise, with broadcasting. One hop."""
        return await self.reduce(left * right)

    async def products(self, *factors: Shared) -> list[Shared]:
        """For integers: the product of each array along its first axis. They share log₂(longest axis) hops."""
        pending = list(factors)
        while any(len(array) > 1 for array in pending):
            lefts = [array[: len(array) // 2] for array in pending]
            rights = [array[len(array) // 2 : len(array) // 2 * 2] for array in pending]
            paired = await self.multiply(flatten(lefts), flatten(rights))
            pending = [
                concatenate([pairs, array[len(array) // 2 * 2 :]])
                for array, pairs in zip(pending, unflatten(paired, lefts), strict=True)
            ]
        return [array[0] for array in pending]

    async def permute(self, shared: Shared, holders: Holders, order: Integers | None) -> Shared:
        """Puts the last axis in an order that only these holders know. One hop.

        This is a product with a permutation matrix that the holders share, and is checked like any other.
        """
        field, weight = shared.field, self.masks.weight(shared.field, holders)

        def moved(shares: Array) -> Array:
            return field.combine([(weight, shares if order is None else shares[..., order])])

        def with_tags(tags: Tags) -> Array:
            return moved(tags(shared))

        return await self.reduce(Product(field, moved(shared._shares), shared.fraction_bits, (shared,), with_tags))

    async def truncate(self, values: Shared | Product, drop: int, bits: int) -> Shared:
        """Divides by 2**drop, to within a unit for each set of holders (Catrina and Saxena, 2010). As an opening.

        The values must lie strictly between ±2**bits. Beyond that the mask hides less, and the result is still right
        or else an error, up to a quarter of the modulus.
        """
        shares = await self._divide(values, max(bits, drop), lambda each: values.field.shifted(each, drop))
        return Shared(values.field, shares.reshape(values.shape), values.fraction_bits - drop)

    async def truncate_to_narrow(self, values: Shared | Product, drop: int, bits: int) -> Shared:
        """As `truncate`, but gives the results' remainders in the narrow field."""
        field = values.field
        places = np.array([pow(2, 16 * at, NARROW.modulus) for at in range(field.width // 2)])

        def remainders(elements: Array) -> Array:
            digits = np.frombuffer(field.to_bytes(field.shifted(elements, drop)), "<u2")
            return NARROW.array(digits.reshape(-1, len(places)) @ places)

        shares = await self._divide(values, max(bits, drop), remainders, NARROW)
        return Shared(NARROW, shares.reshape(values.shape), values.fraction_bits - drop)

    async def quotients(self, values: Shared | Product, divisors: Array, bits: int) -> Shared:
        """As `truncate`, for a vector and any positive integers.

        A result is at least the quotient rounded down, and above that by at most one for each set of holders.
        """
        field = values.field
        return Shared(
            field, await self._divide(values, bits, lambda each: field.array(field.integers(each) // divisors))
        )

    async def _divide(
        self, values: Shared | Product, bits: int, divide: Callable[[Array], Array], into: Field | None = None
    ) -> Array:
        field, masks = values.field, self.masks
        mask_bits = bits + 1 + STATISTICAL_BITS
        opened_bits = mask_bits + len(masks.holder_sets).bit_length()
        if opened_bits + 2 > field.bits:
            raise ValueError("the field has no room for the mask")
        known = masks.bounded(field, values.size, mask_bits)
        # Only a mask that is 40 bits short from every key could leave a negative value below zero.
        mask = masks.sum_of(field, known)
        if isinstance(values, Product):
            opened = await self._open_product(values, mask)
        else:
            opened = await self._open(field, field.combine([(1, values._shares.reshape(-1)), *mask.shares]))
        self.note_opened("masked", opened)
        if not field.is_zero(field.shifted(opened, opened_bits)):
            await self.verify()  # so that a cheat cannot pass off its error as one in the data
            raise out_of_range()
        into = into or field
        quotients = masks.shares(into, {holders: divide(each) for holders, each in known.items()}, -1)
        return into.combine([(1, divide(opened)), *quotients])

    async def convert(self, values: Shared, field: Field, bits: int) -> Shared:
        """The same values, strictly between ±2**bits, in another wide field. They pass under a mask, as an opening."""
        masks, mask_bits = self.masks, bits + 1 + STATISTICAL_BITS
        opened_bits = mask_bits + len(masks.holder_sets).bit_length()
        if opened_bits + 2 > min(field.bits, values.field.bits):
            raise ValueError("the field has no room for the mask")
        known = masks.bounded(values.field, values.size, mask_bits)
        mask = Shared(values.field, values.field.combine(masks.shares(values.field, known), 1 << bits))
        opened = await self.reveal("masked", values.reshape(values.size) + mask)
        if (opened >> opened_bits).any():
            raise out_of_range()
        known = {holders: field.array(values.field.integers(each)) for holders, each in known.items()}
        shares = field.combine([(1, field.array(opened)), *masks.shares(field, known, -1)], -(1 << bits))
        return Shared(field, shares.reshape(values.shape), values.fraction_bits)

    # Openings

    async def reveal(self, label: str, shared: Shared) -> Array:
        """Opens integers below the modulus to all parties. One hop.

        For masked values and verdicts only. An analysis opens its sums with `Party.open`, which asks for the guards.
        """
        if not isinstance(shared, Shared):
            raise TypeError("a product must be reduced before it is opened")
        self.revealed = True
        elements = await self._open(shared.field, shared._shares.reshape(-1))
        values = shared.field.integers(elements).reshape(shared.shape)
        self.note_opened(label, values)
        return values

    async def are_zero(self, label: str, *arrays: Shared) -> list[Bools]:
        """Tells the parties which elements are zero, and nothing else, by opening random multiples. Two hops."""
        flat = flatten(arrays)
        # A mask in the narrow field is itself zero once in 2**31, so a zero needs two masks to count.
        masks = self.random(flat.field, 1 + flat.field.narrow, flat.size)
        opened = await self.reveal(label, await self.reduce((flat * masks).reshape(masks.size)))
        return unflatten(np.asarray((opened.reshape(masks.shape) == 0).all(axis=0)), arrays)

    async def summands(self, shared: Shared) -> Array:
        """Integers that add up to the values over all parties, and of which any n − 1 are uniform. As `verify`."""
        await self.verify()
        field, zero = shared.field, self.masks.zero(shared.field, shared.size, self.parties)
        own = field.combine([(self._weight(field), shared._shares.reshape(-1)), *zero])
        return field.integers(own).reshape(shared.shape)


def _times(factor: int, terms: WeightedTerms) -> WeightedTerms:
    return [(factor * weight, elements) for weight, elements in terms]


def _spans(field: Field, size: int) -> list[slice]:
    step = _BYTES_AT_ONCE // field.width
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


def out_of_range() -> DataError:
    return DataError(
        "A number left the range of the secret arithmetic, so no result is given. "
        "Look for extreme values or weights, and transform or exclude them."
    )
