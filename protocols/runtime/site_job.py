"""Runs one job at a site: checks its order and terms, runs the steps that t + 1 parties ask for, and answers."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from protocols.arrays import Array
from protocols.consortium.messages import Answer, Instruction, Order, Terms, Upload
from protocols.consortium.policy import Policy
from protocols.disclosure.history import site_sets
from protocols.disclosure.history.ledger import ReleaseLedger
from protocols.errors import ProtocolError, Refused, Unavailable
from protocols.formula.constants import KnownStatistics
from protocols.job.analysis import Analysis, Plan, Shares
from protocols.job.dealing import deal
from protocols.job.party import OVERFLOW, SIDE_BY_SIDE
from protocols.job.people import People
from protocols.job.site import Site
from protocols.rows import Rows
from protocols.runtime.orders import ConsortiumDefinition, chosen_sites, verify_version
from protocols.runtime.stages import Stage, knowing
from protocols.sharing.blur import blurring
from protocols.sharing.encoding import FLAGS, flags

if TYPE_CHECKING:
    from protocols.paillier.uploads import Uploader


class _Permitted(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        raise Refused(f"A site does not allow the use of {name} (access). Ask its custodian.", rule="access")


class SiteJob(Site):
    def __init__(
        self,
        name: str,
        definition: ConsortiumDefinition,
        own_policy: Policy,
        open_dataset: Callable[[str | None], tuple[Rows, ReleaseLedger]],
        terms: Terms,
        now: float,
        uploader: Uploader | None = None,
    ) -> None:
        """Checks, in this order: the analyst's signature, the request, the terms, this site's own policy, the sites."""
        self.name, self.terms = name, terms
        self.own_policy = own_policy
        self.policy = terms.policy
        self.order = definition.verify_order(terms.order, now)
        self._definition, self._uploader, self._open_dataset = definition, uploader, open_dataset
        self._analysis, self.variables = definition.plan_with_variables(self.order)
        self.request = self._analysis.request
        self.rows, self.ledger = rows, ledger = open_dataset(self.request.dataset)
        definition.verify_terms(terms, name, self.request)
        verify_version(terms, name)
        self.threshold = definition.manifest.threshold
        self.departed = frozenset(definition.manifest.departed)
        self.consortium_sites = frozenset(definition.manifest.site_names)
        unconsented = name in terms.consenting and not own_policy.allow_site_comparison
        if unconsented or not terms.policy.at_least_as_strict_as(own_policy):
            raise Unavailable(f"The job's policy is laxer than that of {name}, which may have just changed. Try again.")
        unchecked = () if terms.policy.check_differencing else ledger.records()
        excused = {*terms.sites, *terms.consenting, *self.departed}
        if absent := {each for record in unchecked for each in record.sites} - excused:
            # The site that asked for a history may be the one that is away.
            raise Refused(
                f"Earlier releases included {', '.join(sorted(absent))}, and results with and without a site reveal "
                "it (changing_sites). Wait until it is online, or have a custodian set check_differencing.",
                rule="changing_sites",
            )
        self.chosen_sites = chosen_sites(self._analysis.request, definition.manifest)
        if terms.policy.check_differencing:
            site_sets.check_early(self)
        # A site that the request leaves out still takes part, with nobody, so that its history is checked too.
        self._included = np.full(rows.size, name in self.chosen_sites)
        self.people = People(rows, self._included)
        self.unconfined = rows
        self.next_round, self._stages = 0, itertools.count(1)
        self.turn_to = self._turn_to
        self._turn_to(self._analysis)

    def _turn_to(self, main: Analysis[Any]) -> None:
        stage, self.noise = Stage.next_for(main), None
        self._analysis = stage.analysis if stage else main
        self.record = f"{self.order.job}/{next(self._stages)}" if stage else self.order.job
        self.stage_variables = stage.variables if stage else self.variables

    @property
    def running(self) -> str:
        """The name of the analysis whose steps are due."""
        return str(self._analysis.request.analysis)

    def confine(self, variables: Collection[str]) -> None:
        """Takes all other columns away, so that no step can read one, whatever its plan declared."""
        # The custodian has chosen the life table, and so the variables that place people in it.
        variables = {*variables, *(self.life_table.categories if self.life_table else ())}
        columns, texts = (
            _Permitted((name, column) for name, column in each.items() if name in variables)
            for each in (self.rows.columns, self.rows.texts)
        )
        self.rows = dataclasses.replace(self.rows, columns=columns, texts=texts)
        self.people = People(self.rows, self._included)

    def revisit(self, request: str, known: KnownStatistics) -> tuple[Site, Plan]:
        then = copy.copy(self)
        analysis, then.variables = self._definition.plan_with_variables(Order.model_construct(request=request))  # type: ignore[call-arg]
        analysis, then.stage_variables = knowing(analysis, known), then.variables
        then.rows, then.ledger = self._open_dataset(analysis.request.dataset)
        then.unconfined, then.people = then.rows, People(then.rows, np.ones(then.rows.size, np.bool_))
        return then, analysis.plan

    def follow(self, instruction: Instruction, digest: bytes) -> Mapping[str, Answer | Upload]:
        """Runs one step, and returns what to send to which party of the committee."""
        terms = instruction.terms if isinstance(instruction.terms, bytes) else instruction.terms.digest
        if terms != self.terms.digest or instruction.round != self.next_round:
            raise ProtocolError(f"{self.name} got a round out of order, twice, or under other terms.")
        self.next_round += 1
        parts = self._analysis.plan.parts
        step = getattr(parts[instruction.part], instruction.step, None) if instruction.part < len(parts) else None
        if step is None or not getattr(step, "is_site_step", False):
            raise ProtocolError(f"{self.name} does not know the step asked for. Check that all run the same version.")
        self.note, self.dealt, self.kept_list = None, (), None
        secret, rows = self.ledger.secret_number(-1).to_bytes(32), self.people.row_count(self._analysis.plan.everyone)
        with np.errstate(all="ignore"), blurring(secret, rows):
            contributions = step(self, **instruction.arguments)
        return self._answer(contributions, instruction, digest) if instruction.answered else {}

    def _answer(self, contributions: Shares, instruction: Instruction, digest: bytes) -> Mapping[str, Answer | Upload]:
        # An error would tell which site overflowed. A flag tells only that one did.
        contributions = contributions | {OVERFLOW: flags(not all(each.in_range for each in contributions.values()))}
        if self._uploader is None:
            return self._share(contributions, contributions, instruction.round, digest)
        apart = [name for name in contributions if (instruction.step, name) in SIDE_BY_SIDE]
        if contributions.keys() - apart == {OVERFLOW}:
            apart.append(OVERFLOW)  # with nothing else to add up, a round needs no decryption
        summed = {name: each for name, each in contributions.items() if name not in apart}
        return self._uploader.upload(self.terms, summed, self._share(contributions, apart, instruction.round, digest))

    def _share(self, contributions: Shares, names: Collection[str], number: int, digest: bytes) -> dict[str, Answer]:
        committee, threshold = self.terms.committee, self._definition.manifest.threshold
        dealt = deal({name: contributions[name] for name in names}, threshold, len(committee))
        flag_names = tuple(name for name, contribution in contributions.items() if contribution.encoding == FLAGS)
        return {
            party: Answer(
                job=self.order.job,
                round=number,
                instruction=digest,
                shares=dealt[position].shares,
                seed=dealt[position].seed,
                flags=flag_names,
                note=self.note,
                dealt=self.dealt[position] if self.dealt else b"",
            )
            for position, party in enumerate(committee)
        }
