"""What a site leaves with the parties, and what it takes back from them when its state has gone back in time.

The site signs a memo of its budgets, its revocations and the size of its history, and deposits it whenever that
changes: before a new release can be opened, as soon as a verdict is charged, and otherwise within a moment. A party can
hold back a memo, but cannot forge one, and one honest party has the latest.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from parties.site.custody.decisions import Custody
from protocols import wire
from protocols.consortium import audit
from protocols.consortium.messages import Checkpoint, HistoryTally, Holdings, Signed, SiteMemo
from protocols.errors import ProtocolError

_TABLE = "lost_history (tally BLOB)"
_MEMO, _DATA = "site memo", "state of the data"
UnchangedSince = dict[str, tuple[bytes, int]]


def seal_data_state(custody: Custody, unchanged_since: UnchangedSince) -> bytes:
    return custody.identity.card.seal(_DATA, b"", wire.pack(unchanged_since))


def sign_memo(custody: Custody, history: HistoryTally) -> Signed:
    log = custody.log
    content = SiteMemo.model_construct(
        site=custody.identity.name,
        entries=len(log),
        synced=log.synced,
        spent=dict(custody.budgets.all_spent()),
        revoked=tuple(name for (name,) in log.db.execute("SELECT analyst FROM revoked")),
        paused=custody.paused,
        history=history,
    ).encode()
    return Signed(content=content, signature=custody.identity.sign(_MEMO, content))


def _genuine(custody: Custody, signed: Signed | None) -> SiteMemo | None:
    """An earlier key will do, since the key may have been lost with the rest."""
    for card in custody.definition.manifest.cards_of(custody.identity.name) if signed else ():
        with contextlib.suppress(ProtocolError):
            assert signed
            card.verify(_MEMO, signed.content, signed.signature)
            return SiteMemo.decode(signed.content)
    return None


def is_behind(custody: Custody, history: HistoryTally, held: Holdings) -> bool:
    """Whether a party has this site's own word of something that the site no longer knows."""
    cards, log, checkpoint = custody.definition.manifest.cards_of(custody.identity.name), custody.log, held.checkpoint
    if (
        checkpoint
        and audit.is_genuine(checkpoint, cards)
        and not log.accounts_for(checkpoint.number, checkpoint.digest)
    ):
        return True
    if (memo := _genuine(custody, held.memo)) is None:
        return False
    return not log.accounts_for(*memo.synced) or bool(Counter(memo.history.jobs) - Counter(history.jobs))


def recover(
    custody: Custody, checkpoints: Sequence[Checkpoint], holdings: Iterable[Holdings]
) -> tuple[int, int] | None:
    """Returns the entries that the audit log has lost, if any. The history follows at the daemon's next load."""
    log, memos = custody.log, [memo for each in holdings if (memo := _genuine(custody, each.memo))]
    custody.record_stops()
    budgets, approvals = custody.budgets, custody.approvals
    log.add_tables([_TABLE])
    with log.transaction():
        ahead = [memo for memo in memos if not log.accounts_for(*memo.synced) or memo.entries > len(log)]
        latest = max(ahead or memos, key=lambda memo: memo.entries, default=None)
        marks = [(each.number, each.digest) for each in checkpoints] + [memo.synced for memo in memos]
        if lost := log.recover(marks):
            # An approval may have been taken back in the entries that are lost.
            approvals.withdraw_all()
        if latest and ahead:
            budgets.put_back(latest.spent)
            log.db.executemany("INSERT OR IGNORE INTO revoked VALUES (?)", [[name] for name in latest.revoked])
            log.db.executemany("INSERT INTO paused VALUES (?)", [[time.time()]] * latest.paused)
        if latest:
            jobs = Counter[str]()
            for memo in memos:
                jobs |= Counter(memo.history.jobs)
            log.db.execute("DELETE FROM lost_history")
            log.db.execute(
                "INSERT INTO lost_history VALUES (?)", [latest.history.model_copy(update={"jobs": jobs}).encode()]
            )
    return lost


def hand_over_history(custody: Custody, recover: Callable[[HistoryTally, UnchangedSince], None]) -> None:
    """Gives the daemon what a recovery has found of the history, once."""
    log = custody.log
    log.add_tables([_TABLE])
    for (content,) in log.db.execute("SELECT tally FROM lost_history").fetchall():
        tally, unchanged_since = HistoryTally.decode(content), {}
        with contextlib.suppress(ProtocolError):  # it may have been sealed to a key that is lost too
            unchanged_since = wire.unpack(custody.identity.unseal(_DATA, b"", tally.sealed))
        recover(tally, unchanged_since)
        with log.transaction():
            log.db.execute("DELETE FROM lost_history WHERE tally = ?", [content])
