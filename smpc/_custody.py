"""What a custodian is told of their site, by the `smpc site` commands and by the site's console alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from parties.site.custody.approvals import Application
from parties.site.custody.budgets import BudgetUse
from parties.site.custody.changes import latest_changes
from parties.site.custody.decisions import Custody
from parties.site.daemon.snapshot import intake_warnings
from protocols.consortium.policy import site_policy
from protocols.limits import APPROVAL_DAYS

UNDECIDED = ("waiting", "outdated")
"""The decisions that call for the custodian."""


class AnalystStanding(NamedTuple):
    name: str
    access: str
    """Allowed, revoked, or no rule."""
    spent: BudgetUse
    budgets: BudgetUse


def standings(custody: Custody) -> Iterator[AnalystStanding]:
    manifest = custody.definition.manifest
    policy = site_policy(manifest.policy, custody.config.policy)
    budgets = BudgetUse.allowed_by(policy)
    for name in (card.name for card in manifest.analysts):
        rules = sum(grant.analysts is None or name in grant.analysts for grant in custody.config.allow)
        access = "revoked" if custody.is_revoked(name) else "allowed" if rules else "no rule"
        yield AnalystStanding(name, access, custody.budgets.spent(name), budgets)


def reload_site(custody: Custody, *, confirm: bool) -> list[str]:
    if custody.reload(confirm=confirm):
        warnings = (f"Warning: {text}" for text in intake_warnings(custody.state))
        lines = [*warnings, *latest_changes(custody.state), "The site has reloaded."]
    else:
        lines = ["The daemon is not running. It will read everything anew when it starts."]
    return lines + caution_on_rules(custody)


def caution_on_rules(custody: Custody) -> list[str]:
    if "allow" not in custody.config.model_fields_set:
        return ["There is no [[allow]] rule, so every analyst in the manifest may run everything."]
    return [] if custody.config.allow else ["The list of rules is empty, so no analyst may run anything."]


def reinstate_analyst(custody: Custody, analyst: str) -> str:
    spent = custody.reinstate(analyst)
    return (
        f"Reinstated {analyst}, who had made {spent.requests} requests: "
        f"{spent.refusals} refused, {spent.suppressions} with hidden values, and {spent.approximations} approximate."
    )


def approve_application(custody: Custody, code: str) -> tuple[Application, bool, list[str]]:
    """The application, whether its answers may now be exact, and what that means."""
    application = custody.approvals.judge(code, approve=True)
    exact = custody.approvals.decision(application.digest) == "approved"
    meaning = (
        f"Approved for exact answers, for {APPROVAL_DAYS} days or until this site's data change."
        if exact
        else f"Approved for {APPROVAL_DAYS} days, for access only: answers may be approximate."
    )
    return application, exact, [*(f"Note: {notice}" for notice in application.notices), meaning]


def deny_application(custody: Custody, code: str) -> str:
    application = custody.approvals.judge(code, approve=False)
    return f"Denied the {'study' if application.is_study else 'request'} of {application.analyst}."
