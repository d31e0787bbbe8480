"""Each analyst's budgets at this site. The list of jobs also keeps a signed request from being used twice."""

from __future__ import annotations

import hashlib
import sqlite3
import time
from collections.abc import Mapping
from typing import NamedTuple

from parties.audit import AuditLog
from protocols import limits
from protocols.consortium.messages import Order, Outcome
from protocols.consortium.policy import Policy
from protocols.errors import InvalidRequest, Refused, Unavailable

SCHEMA = """
CREATE TABLE jobs (job TEXT PRIMARY KEY, analyst TEXT, request BLOB, issued REAL, outcome TEXT) WITHOUT ROWID;
CREATE TABLE spent (analyst TEXT PRIMARY KEY, requests INTEGER, refusals INTEGER, suppressions INTEGER);
CREATE TABLE suppressed (analyst TEXT, request BLOB, PRIMARY KEY (analyst, request)) WITHOUT ROWID
"""
_LATER_TABLES = (
    "job_snapshots (job TEXT PRIMARY KEY, snapshot INTEGER)",
    "approximated (analyst TEXT PRIMARY KEY, answers INTEGER)",
    "refused (analyst TEXT, request BLOB, snapshot INTEGER, PRIMARY KEY (analyst, request, snapshot))",
)
UNSETTLED = "unsettled"
"""The parties have not agreed on how the job ended. It counts as a refusal until they do."""
_CHARGED = ("refused", "interrupted", UNSETTLED)
_FREE = ("repeated", "declined", "failed")
"""The analyst has learnt nothing new: it had this answer before, or the job ended before any verdict."""


class BudgetUse(NamedTuple):
    requests: int = 0
    refusals: int = 0
    suppressions: int = 0
    approximations: int = 0

    @classmethod
    def allowed_by(cls, policy: Policy) -> BudgetUse:
        return cls(policy.request_budget, policy.refusal_budget, policy.suppression_budget, policy.suppression_budget)


class Budgets:
    def __init__(self, log: AuditLog) -> None:
        self._log, self._db = log, log.db
        self._running: dict[str, str] = {}
        log.add_tables(_LATER_TABLES)

    def spent(self, analyst: str) -> BudgetUse:
        return self.all_spent().get(analyst, BudgetUse())

    def all_spent(self) -> dict[str, BudgetUse]:
        query = "SELECT spent.*, coalesce(answers, 0) FROM spent LEFT JOIN approximated USING (analyst)"
        return {name: BudgetUse(*use) for name, *use in self._db.execute(query)}

    def put_back(self, spent: Mapping[str, tuple[int, int, int, int]]) -> None:
        for name, (*use, approximations) in spent.items():
            self._db.execute("REPLACE INTO spent VALUES (?, ?, ?, ?)", [name, *use])
            self._db.execute("REPLACE INTO approximated VALUES (?, ?)", [name, approximations])

    def left(self, analyst: str, policy: Policy) -> BudgetUse:
        pairs = zip(BudgetUse.allowed_by(policy), self.spent(analyst), strict=True)
        return BudgetUse(*(max(budget - used, 0) for budget, used in pairs))

    def _under_way(self, analyst: str) -> int:
        return list(self._running.values()).count(analyst)

    def has_verdicts_left(self, analyst: str, policy: Policy) -> bool:
        """Whether a new answer can still be exact. Each job under way may yet turn out approximate."""
        return self.left(analyst, policy).approximations > self._under_way(analyst)

    def could_run_out(self, analyst: str, policy: Policy) -> bool:
        """Whether the jobs under way may yet use up any budget."""
        return min(self.left(analyst, policy)) <= self._under_way(analyst)

    def require_left(self, analyst: str, policy: Policy, site: str, running: int = 0) -> None:
        spent = self.spent(analyst)
        for rule, used in zip(("request_budget", "refusal_budget", "suppression_budget"), spent, strict=False):
            budget = getattr(policy, rule)
            if used >= budget:
                raise Refused(
                    f"{analyst} has used up the {rule} of {budget} at {site}. "
                    "Its custodian can renew it with `smpc site reinstate`.",
                    rule=rule,
                )
            # Any job under way may yet be refused, so asking many at once must not overdraw the budget.
            if rule != "request_budget" and used + running >= budget:
                raise Unavailable(f"{analyst} has as many jobs under way as the {rule} has left. Wait for them.")

    def open(self, order: Order, policy: Policy, site: str, snapshot: int = 0) -> None:
        self.require_left(order.analyst, policy, site, self._under_way(order.analyst))
        request = hashlib.sha256(order.request.encode()).digest()
        try:
            with self._log.transaction():
                row = [order.job, order.analyst, request, order.issued + order.wait]
                self._db.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, NULL)", row)
                self._db.execute("INSERT OR REPLACE INTO job_snapshots VALUES (?, ?)", [order.job, snapshot])
                self._db.execute(
                    "INSERT INTO spent VALUES (?, 1, 0, 0) ON CONFLICT DO UPDATE SET requests = requests + 1",
                    [order.analyst],
                )
        except sqlite3.IntegrityError:
            raise InvalidRequest(f"{site} has already answered this signed request. Sign a new one.") from None
        self._running[order.job] = order.analyst

    def close(self, job: str, outcome: Outcome | str) -> None:
        """Charges the job and logs its outcome, once. Nothing is sent on the strength of this, so it needs no sync."""
        self._running.pop(job, None)
        self._log.write_or_defer(lambda: self._charge(job, outcome))

    def _charge(self, job: str, outcome: Outcome | str) -> None:
        row = self._db.execute("SELECT analyst, request, outcome FROM jobs WHERE job = ?", [job]).fetchone()
        if row is None or row[2] not in (None, UNSETTLED) or row[2] == outcome:
            return
        analyst, request, before = row
        with self._log.transaction(sync=False):
            self._db.execute("UPDATE jobs SET outcome = ? WHERE job = ?", [outcome, job])
            free = outcome in _FREE or (outcome == "refused" and self._refused_before(job, analyst, request))
            self._db.execute(
                "UPDATE spent SET requests = max(requests - ?, 0), refusals = max(refusals + ?, 0) WHERE analyst = ?",
                [free, (outcome in _CHARGED and not free) - (before in _CHARGED), analyst],
            )
            # Running a study again shows the same hidden cells, and tells nothing new.
            if outcome in ("suppressed", "unfinished"):
                new = self._db.execute("INSERT OR IGNORE INTO suppressed VALUES (?, ?)", [analyst, request]).rowcount
                self._db.execute("UPDATE spent SET suppressions = suppressions + ? WHERE analyst = ?", [new, analyst])
            if outcome == "approximate":
                count = "INSERT INTO approximated VALUES (?, 1) ON CONFLICT DO UPDATE SET answers = answers + 1"
                self._db.execute(count, [analyst])
            self._log.record("ended", job=job, analyst=analyst, outcome=outcome)

    def _refused_before(self, job: str, analyst: str, request: bytes) -> bool:
        """On the same data. This also notes the refusal."""
        query = "SELECT snapshot FROM job_snapshots WHERE job = ?"
        row = [analyst, request, *(self._db.execute(query, [job]).fetchone() or [None])]
        return not self._db.execute("INSERT OR IGNORE INTO refused VALUES (?, ?, ?)", row).rowcount

    def recover(self) -> None:
        """Closes the jobs that were under way when the daemon last stopped."""
        for (job,) in self._db.execute("SELECT job FROM jobs WHERE outcome IS NULL").fetchall():
            self.close(job, "unknown")

    def tidy(self) -> None:
        with self._log.transaction(sync=False):
            self._db.execute("DELETE FROM jobs WHERE issued < ?", [time.time() - 2 * limits.TIMEOUT_SECONDS])
            self._db.execute("DELETE FROM job_snapshots WHERE job NOT IN (SELECT job FROM jobs)")

    def reinstate(self, analyst: str) -> BudgetUse:
        """Renews all of an analyst's budgets. Returns what had been spent."""
        with self._log.transaction():
            spent = self.spent(analyst)
            self.put_back({analyst: BudgetUse()})
            self._log.record("reinstated", analyst=analyst, **spent._asdict())
        return spent
