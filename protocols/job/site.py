"""What a step sees of its site. `protocols.runtime.site_job` fills it in, once the job has passed the site's checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from protocols.consortium.life_table import LifeTable
from protocols.consortium.messages import Order, Terms
from protocols.consortium.policy import Policy
from protocols.errors import ProtocolError
from protocols.formula.constants import KnownStatistics
from protocols.job.analysis import Plan, Request
from protocols.job.noise import Noise
from protocols.job.people import People
from protocols.rows import Rows


class Site:
    name: str
    order: Order
    terms: Terms
    threshold: int
    """The most parties that may pool what they see, or cheat."""
    request: Request
    policy: Policy
    """The strictest thresholds of the job's sites."""
    own_policy: Policy
    chosen_sites: tuple[str, ...]
    """The sites whose people are analysed. The others take part with nobody."""
    consortium_sites: frozenset[str]
    """All that the manifest lists."""
    departed: frozenset[str]
    """The former sites that signed their consent to results with and without them."""
    rows: Rows
    people: People
    unconfined: Rows
    """Only for a guard that finds earlier releases' people again, whose variables this analyst may lack."""
    life_table: LifeTable | None = None
    ledger: Any
    """The site's history. Only `protocols.disclosure`, a layer above, knows its type."""
    variables: frozenset[str]
    """All that the request names."""
    record: str
    """The name of the history's record: the job's id, with a number after it for a stage that finds constants."""
    stage_variables: frozenset[str]
    """All that the analysis now running names."""
    turn_to: Callable[[Any], None]
    """Goes on to the job's analysis, or to the next stage that it needs."""
    approval: Callable[[], bool] | None = None
    """If the custodian has approved an exact answer: whether that still holds, asked while the history is locked."""
    verdicts_left: bool = True
    """Whether this analyst may still learn if a new answer could be exact. If not, it is approximate untested."""
    had_last_turn: bool = False
    """Whether the job has got the history for the last time, and so will never wait for another job."""
    noise: Noise | None = None
    """Once the history has found that the answer must be approximate."""
    note: Any = None
    """Public bookkeeping to go with this round's answer. It must not depend on the rows."""
    dealt: Sequence[bytes] = ()
    """A share of padded records for each party of the committee, to go with this round's answer."""
    kept_list: Mapping[str, Sequence[str]] | None = None
    """What this round's step has left for the custodian."""

    @property
    def approved(self) -> bool:
        return self.approval is not None and self.approval()

    def revisit(self, request: str, known: KnownStatistics) -> tuple[Site, Plan]:
        """This site as another request would find it, with all its people. Only the history may use this."""
        raise NotImplementedError

    def keep_list(self, columns: Mapping[str, Sequence[str]]) -> None:
        """Hands the custodian a list of the site's own records. A request with a notice always needs their approval."""
        if not self.request.custodian_notice:
            raise ProtocolError(f"{self.name} was asked to list records for a request that does not say so.")
        if self.name in self.chosen_sites:
            self.kept_list = columns
