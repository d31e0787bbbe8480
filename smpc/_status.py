"""Who is online, as the parties see it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from parties.carriers import Carriers
from parties.editions import OpenProposal, awaited, open_proposals, signed_so_far
from parties.http_client import HttpClient
from parties.member_files import MemberFiles
from protocols.consortium.manifest import Manifest, PartyCard
from protocols.consortium.proposals import Proposal
from protocols.errors import SmpcError, Unavailable
from smpc._printable import columns, printable

_Answer = TypeVar("_Answer")
_BUDGETS = {
    "requests": "requests",
    "refusals": "refusals",
    "suppressions": "results with hidden values",
    "approximations": "approximate results",
}


@dataclasses.dataclass(frozen=True)
class Member:
    name: str
    role: str
    state: str
    version: str
    note: str


@dataclasses.dataclass(frozen=True)
class ListedProposal:
    edition: int
    fingerprint: str
    drawn_up_by: list[str]
    yet_to_sign: list[str]

    def __str__(self) -> str:
        source = f", drawn up by {', '.join(self.drawn_up_by)}" * bool(self.drawn_up_by)
        signers = f"Yet to sign: {', '.join(self.yet_to_sign)}." if self.yet_to_sign else "All have signed."
        return f"Proposed: edition {self.edition} ({self.fingerprint}){source}. {signers}"


@dataclasses.dataclass(frozen=True)
class Status:
    consortium: str
    members: list[Member]
    obstacle: str | None
    """Why an analysis of all sites cannot run, if it cannot."""
    budgets: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    """By site, the `requests`, `refusals`, `suppressions` and `approximations` that this analyst has left."""
    proposals: list[ListedProposal] = dataclasses.field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def roll_call(self) -> str:
        rows = [("Member", "Role", "State", "Version", ""), *map(dataclasses.astuple, self.members)]
        if not self.members:
            return printable(self.consortium)
        lines = [self.consortium, "", *columns(rows), *[""] * bool(self.proposals), *map(str, self.proposals)]
        if self.budgets:
            least = (f"{min(each[key] for each in self.budgets.values()):,} {name}" for key, name in _BUDGETS.items())
            lines += ["", f"Left of your budgets, at the site with least: {', '.join(least)}."]
        return printable("\n".join(lines))

    def __repr__(self) -> str:
        return f"{self.roll_call()}\n\n{printable(self.obstacle or 'Analyses can run.')}"


def ask_parties(manifest: Manifest, ask: Callable[[PartyCard], _Answer]) -> dict[str, _Answer]:
    """The answers of those that give one. Raises if none does."""

    def attempt(party: PartyCard) -> _Answer | SmpcError:
        try:
            return ask(party)
        except SmpcError as error:
            return error

    with ThreadPoolExecutor(len(manifest.parties)) as threads:
        outcomes = dict(zip(manifest.party_names, threads.map(attempt, manifest.parties), strict=True))
    if answers := {party: each for party, each in outcomes.items() if not isinstance(each, SmpcError)}:
        return answers
    raise Unavailable(f"No party answers. {outcomes[manifest.party_names[0]]} Run `smpc doctor` for more.")


def _listed(each: OpenProposal) -> ListedProposal:
    manifest = each.proposal.manifest
    return ListedProposal(manifest.edition, manifest.fingerprint, each.drafters, manifest.unsigned)


def _heading(manifest: Manifest) -> str:
    return f"{manifest.name}, edition {manifest.edition}, {manifest.fingerprint}"


def await_edition(files: MemberFiles, pending: Proposal) -> Status:
    """For a member that has only agreed to a proposal."""
    with Carriers(files, pending.manifest) as carriers:
        signed = signed_so_far(carriers, pending)
        silence = "" if carriers.bulletins else f" No party takes signatures yet. {carriers.silence}"
    proposals = [_listed(OpenProposal(signed, []))]
    return Status(_heading(pending.manifest), [], awaited(signed.manifest) + silence, {}, proposals)


def _survey(files: MemberFiles, manifest: Manifest) -> tuple[list[ListedProposal], dict[str, int]]:
    """The open proposals, and the members who are under another edition than this one."""
    with Carriers(files, manifest) as carriers:
        editions = {name: at for each in carriers.bulletins.values() for name, at in each.behind.items()}
        editions |= {party.name: len(each.editions) for party, each in carriers.bulletins.items() if each.editions}
        proposals = list(map(_listed, open_proposals(carriers, manifest)))
    return proposals, {name: edition for name, edition in editions.items() if edition != manifest.edition}


def take_roll(files: MemberFiles, manifest: Manifest, client: HttpClient) -> Status:
    """Raises `Unavailable` if no party answers. Where the parties differ, the worst account holds."""
    with ThreadPoolExecutor(1) as thread:
        survey = thread.submit(_survey, files, manifest)
        rolls = {party: roll.members for party, roll in ask_parties(manifest, client.roll).items()}
        proposals, other_editions = survey.result()
    members, ready, budgets = [], set(), {}
    for role, names in (("party", manifest.party_names), ("site", manifest.site_names)):
        for name in names:
            accounts = [roll[name] for roll in rolls.values() if name in roll]
            seen = min(accounts, key=lambda each: each.state == "ready", default=None)
            unlinked = [party for party, roll in rolls.items() if seen and name not in roll]
            notes = [f"not linked to {', '.join(unlinked)}"] * bool(unlinked)
            # Only a party itself can say that it is linked to every site.
            notes += ["does not answer this machine"] * (role == "party" and seen is not None and name not in rolls)
            notes += [f"under edition {other_editions[name]}"] if name in other_editions and not seen else []
            state, version = (seen.state, seen.version) if seen else ("offline", "")
            members.append(Member(name, role, state, version, "; ".join(notes)))
            if seen and seen.budgets:
                budgets[name] = dict(zip(_BUDGETS, seen.budgets, strict=True))
            if state == "ready" and not notes:
                ready.add(name)
    stated = (each.obstacle for roll in rolls.values() for each in roll.values() if each.obstacle)
    obstacle = _obstacle(manifest, members, ready) or next(stated, None)
    return Status(_heading(manifest), members, obstacle, budgets, proposals)


def _obstacle(manifest: Manifest, members: list[Member], ready: set[str]) -> str | None:
    causes = "".join(f" Disk full at {member.name}." for member in members if member.state == "disk full")
    causes += "".join(f" {each.name} is {each.note}." for each in members if each.note.startswith("under edition"))
    causes += "".join(f" {each.name} {each.note}." for each in members if each.note.startswith("does not answer"))
    if (parties := len(ready.intersection(manifest.party_names))) < manifest.needed_online:
        needed = f"{manifest.needed_online} parties that are ready and linked"
        return f"An analysis needs {needed}, and {parties} are.{causes}"
    if absent := [name for name in manifest.site_names if name not in ready]:
        return f"An analysis of all sites needs {', '.join(absent)} too. Ask the custodian.{causes}"
    return None
