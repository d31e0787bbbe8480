"""Runs one job at a compute party, from its terms to the parcel sealed for the analyst."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from protocols import wire
from protocols.consortium.identity import Identity
from protocols.consortium.messages import Delivery, Ending, Order, Outcome, Parcel, Signed, Terms, Vote
from protocols.errors import VERDICTS, DataError, Refused
from protocols.job.analysis import Analysis, Release
from protocols.job.party import Network, Overflow, Party
from protocols.mpc.engine import Engine
from protocols.mpc.weights import lagrange
from protocols.runtime.orders import ConsortiumDefinition
from protocols.runtime.parcels import seal_parcel
from protocols.runtime.stages import run_with_constants

if TYPE_CHECKING:
    from protocols.paillier.uploads import Aggregator


async def conduct(
    identity: Identity,
    definition: ConsortiumDefinition,
    order: Order,
    terms: Terms,
    analysis: Analysis[Any],
    network: Network,
    aggregator: Aggregator | None = None,
) -> Delivery:
    threshold = definition.manifest.threshold
    engine = Engine(terms.committee.index(identity.name), terms.committee, threshold, network, lagrange)
    party = Party(identity, order.job, terms, network, engine, aggregator)
    outcome: Outcome = "failed"
    try:
        engine.greet(terms.digest)
        release = await _release(party, analysis)
        await party.require_guards()
        await engine.verify()
        # That values are hidden is a verdict that an analyst can make turn on one person.
        outcome = "repeated" if party.repeated else "suppressed" if release.suppressed else party.outcome
    except BaseException as error:
        outcome = _outcome_of(error, party)
        raise
    finally:
        network.tell_sites(sign_ending(identity, order.job, outcome))
    parcel = Parcel(
        terms=terms.digest,
        approximate=party.approximation.affected,
        noise_variance=party.approximation.variance,
        shares={name: shared.to_vector() for name, shared in release.shares.items()},
        public=wire.pack(dict(release.public)),
    )
    return seal_parcel(parcel, identity, definition.manifest.analyst(order.analyst))


def sign_ending(identity: Identity, job: str, outcome: Outcome) -> Vote:
    content = Ending(job=job, outcome=outcome).encode()
    return Vote(kind="ending", signed=Signed(content=content, signature=identity.sign("ending", content)))


def _with_likely_cause(overflow: Overflow, poles: dict[str, str]) -> DataError:
    """The cause is read off the request. A verdict on each expression would carry many bits."""
    if not poles:
        return overflow
    suspects = " or ".join(dict.fromkeys(poles.values()))
    return DataError(
        f"Most likely {suspects} is infinite for someone, as log(0) and 1/0 are. "
        f"Exclude such rows by adding `{' & '.join(poles)}` to `where`. If that is not the cause: {overflow}"
    )


def _outcome_of(error: BaseException, party: Party) -> Outcome:
    """What this party knows at first hand. A cheat and any one honest party can carry an ending between them.

    Nothing is opened until every honest party has sent its share. So if a cheat has seen a verdict, and then broken
    the job off to spare an analyst its cost, no honest party signs that the job merely failed.
    """
    if isinstance(error, VERDICTS) and not error.relayed:
        return "refused"
    if isinstance(error, Refused) and not party.engine.revealed:
        return "declined"
    if not party.engine.revealed or (party.recorded and party.repeated):
        return "failed"
    return "unfinished" if party.recorded else "interrupted"


async def _release(party: Party, analysis: Analysis[Any]) -> Release:
    try:
        return await run_with_constants(party, analysis)
    except Overflow as overflow:
        raise _with_likely_cause(overflow, analysis.plan.expressions.poles) from None
