"""Keeps the parties' copy of the site's policy and memo up to date, unless a party shows that the site is behind."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from parties.channel import MemberLink
from parties.site.custody import recovery
from parties.site.custody.decisions import Custody
from parties.site.history.losses import Losses
from parties.site.history.store import StoredHistory
from protocols.consortium.messages import Checkpoint, Deposit, Holdings, Signed

log = logging.getLogger(__name__)


class Deposits:
    """Nothing goes to a party before it has said what it holds, or an old state could replace a newer one there."""

    _losses: Losses

    def __init__(self, custody: Custody, links: Mapping[str, MemberLink]) -> None:
        self._custody, self._links = custody, links
        self.held: dict[str, Holdings] = {}
        """By party that is linked."""
        self._ahead: dict[str, Holdings] = {}
        self._sealed = b""
        self._sent: object = None
        self._tally: object = None
        self._charged: object = None

    @property
    def behind(self) -> bool:
        return bool(self._ahead)

    def follow(self, history: StoredHistory) -> None:
        """Each time that the history has been opened, and before any job uses it."""
        recovery.hand_over_history(self._custody, history.losses.recover)
        self._losses, self._sealed = history.losses, recovery.seal_data_state(self._custody, history.unchanged_since())
        self._ahead = {party: held for party, held in self._ahead.items() if self._is_ahead(held)}
        self._sent = None

    def _is_ahead(self, held: Holdings) -> bool:
        return recovery.is_behind(self._custody, self._losses.tally, held)

    def compare(self, party: str, held: Holdings) -> None:
        self.held[party], self._sent = held, None
        if self._is_ahead(held):
            if not self.behind:
                log.error("The state folder is older than what %s holds of it. Run `smpc recover`.", party)
            self._ahead[party] = held
        self.publish(self._custody.log.checkpoint())

    def publish(self, message: Checkpoint | Deposit) -> None:
        for party in () if self.behind else self.held:
            self._links[party].send(message)

    def hasten(self, policy: Signed) -> None:
        """Deposits at once if a release has been reserved, or a verdict charged. The rest can wait for `update`."""
        tally = self._losses.tally
        if (tally.reserved and tally is not self._tally) or self._verdicts() != self._charged:
            self.update(policy)

    def _verdicts(self) -> dict[str, tuple[int, ...]]:
        return {name: spent[1:] for name, spent in self._custody.budgets.all_spent().items()}

    def update(self, policy: Signed) -> None:
        if not self.held or self.behind:
            return
        tally = self._losses.tally
        if self._sent != (moment := (len(self._custody.log), tally, policy)):
            self._sent, self._tally, self._charged = moment, tally, self._verdicts()
            memo = recovery.sign_memo(self._custody, tally.model_copy(update={"sealed": self._sealed}))
            self.publish(Deposit(policy=policy, memo=memo))
