"""Exact pooled quantiles of one variable, overall or by group.

A quantile is the value of one or two people. So whoever knows everyone's values learns that these people meet `where`
and `by`, and enough quantiles would list the group. Where other variables choose the people, only a fixed list of
probabilities is therefore exact without approval, which bounds what any number of requests can list of one group.
"""

from __future__ import annotations

import dataclasses
import datetime
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from protocols.arrays import Bools
from protocols.consortium.codebook import Codebook
from protocols.descriptive.guarded_sums import Findings, GuardedSums, joined
from protocols.descriptive.ranks import rule
from protocols.descriptive.ranks.presence import PresentCounts
from protocols.descriptive.ranks.quantiles import FEW_AROUND_NOTE, Quantiles, reject_mixing, show_quantile
from protocols.descriptive.ranks.scales import EPOCH
from protocols.descriptive.results import DescriptiveResult
from protocols.descriptive.variables import read_ranked
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.job.analysis import (
    COUNTS,
    Analysis,
    Disclosure,
    Record,
    Release,
    Released,
    Request,
    Row,
)
from protocols.job.charts import Boxes, Captions, Chart, with_size
from protocols.job.party import Party, Pooled
from protocols.job.report import HIDDEN, HIDDEN_NOTE, Grid, Report, show

_LOWER_HALF = {*(Fraction(each, 1000) for each in (1, 5, 10, 20, 25, 30, *range(50, 501, 50))), Fraction(1, 3)}
_USUAL = _LOWER_HALF | {1 - each for each in _LOWER_HALF}
_MOST_EXACT = 15

Probabilities = Annotated[
    tuple[Annotated[float, Field(ge=0, le=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value),
]


class QuantilesRequest(Request):
    """The median, quartiles or any other quantiles, exactly as R's quantile() gives them with na.rm."""

    positional = ("variable", "probs")

    analysis: Literal["quantiles"] = "quantiles"
    variable: str
    """A number or a date, the time between two dates, or an expression such as `log(crp)`."""
    probs: Probabilities = Field((0.25, 0.5, 0.75), min_length=1, max_length=999, title="Probabilities")
    """Probabilities between 0 and 1. The minimum and the maximum are never released."""
    by: str | None = None
    """A category, a flag, a condition, or bands such as `cut(age, c(0, 50, 120))`."""


class QuantileRow(Record):
    variable: str
    group: str | None
    prob: float
    value: float | None
    """For a date, days since 1970."""
    date: datetime.date | None
    """For a date, the day on which `value` falls."""


class GroupRow(Record):
    group: str | None
    n: int | None
    missing: int | None
    iqr: float | None
    """The distance between the quartiles, if the request has both."""


class QuantilesResult(DescriptiveResult):
    main_table = "rows"

    variable: str
    by: str | None
    rows: list[QuantileRow]
    groups: list[GroupRow]

    def _report(self) -> Report:
        width, spread = len(self.rows) // len(self.groups), any(each.iqr is not None for each in self.groups)
        headers = [*[self.by or ""] * bool(self.by), "n", "Missing"]
        headers += [*(f"{100 * row.prob:.7g}%" for row in self.rows[:width]), *["IQR"] * spread]
        lines, few_around = [], False
        for at, group in enumerate(self.groups):
            rows, absent = self.rows[at * width : (at + 1) * width], "" if group.n == 0 else HIDDEN
            values = [str(row.date or show_quantile(row.value, absent)) for row in rows]
            counts = [*[group.group or ""] * bool(self.by), show(group.n), show(group.missing)]
            lines.append([*counts, *values, *[show_quantile(group.iqr, absent)] * spread])
            few_around |= bool(group.n) and HIDDEN in values
        notes = [HIDDEN_NOTE] * any(each.missing is None for each in self.groups) + [FEW_AROUND_NOTE] * few_around
        title = f"Quantiles of {self.variable}" + (f" by {self.by}" if self.by else "")
        return Report(title, [Grid(headers, lines, int(bool(self.by))), *notes])

    def methods(self) -> str:
        return "Quantiles are those of the pooled values, as R's quantile() gives them by default."

    def plot_boxes(self, captions: Captions) -> Chart:
        labels = [with_size(captions.level(self.by, each.group or "All"), each.n) for each in self.groups]
        by_group = itertools.groupby(self.rows, lambda row: row.group)
        found = [{} if group in self._empty else {row.prob: row.value for row in rows} for group, rows in by_group]
        panel = Boxes(labels, found, captions.axis(self.variable), self._dated)
        return Chart(
            f"Quantiles of {captions.name(self.variable)}" + captions.by(self.by), [panel], [_box_note(self._probs)]
        )

    @cached_property
    def _empty(self) -> set[str | None]:
        return {each.group for each in self.groups if each.n == 0}

    @cached_property
    def _probs(self) -> list[float]:
        return sorted({row.prob for row in self.rows})

    @cached_property
    def _dated(self) -> bool:
        return any(row.date for row in self.rows)

    def hidden_columns(self, table: str, row: Row) -> Collection[str]:
        if table == "rows":
            return () if row["group"] in self._empty else ["value", *["date"] * self._dated]
        return [*COUNTS, *["iqr"] * ({0.25, 0.75} <= set(self._probs) and row.get("n") != 0)]


def _box_note(probs: Sequence[float]) -> str:
    boxed = {0.25, 0.75} <= set(probs)
    others = [f"{100 * prob:g}%" for prob in probs if prob != 0.5 and not (boxed and prob in (0.25, 0.75))]
    listed = ", ".join(others) if len(others) <= 8 else f"{others[0]} to {others[-1]}"
    parts = [
        *["Box: quartiles."] * boxed,
        *["Heavy stroke: median."] * (0.5 in probs),
        *[f"Light strokes: {listed}."] * bool(others),
    ]
    return " ".join([*parts, "The minimum and the maximum are never released."])


class QuantilesAnalysis(Analysis[QuantilesRequest]):
    request_type, result_type = QuantilesRequest, QuantilesResult
    title, topic = "Quantiles", "Describe"
    examples = ({"variable": "crp", "by": "stage"}, {"variable": "sbp", "probs": [0.05, 0.25, 0.5, 0.75, 0.95]})

    def disclosure(self) -> Disclosure:
        result = "Each group's pooled count and quantiles, but no extreme."
        return self._quantiles.disclosure(result, {})

    def __init__(self, request: QuantilesRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        read, name = self.plan.expressions, request.variable
        self._probs = list({rule.exact(prob): prob for prob in request.probs}.values())
        self._survey = GuardedSums(self.plan, None if request.by is None else read.split(read.parse(request.by)))
        self._quantiles = Quantiles(self._survey, [name], self._probs)
        self._presence = PresentCounts(self._survey, read_ranked(read, name))
        self._history = History(self.plan, self._claims, adds_noise=True)
        self._unusual = len(self._probs) > _MOST_EXACT or not _USUAL.issuperset(map(rule.exact, self._probs))
        self.intricate = self._unusual and bool(request.where or request.by)
        remedy = "Give it a condition of its own, joined to the rest with &"
        reject_mixing(self.plan, name, request.where, request.by, remedy)

    async def at_parties(self, party: Party) -> Release:
        async def guards(pooled: Pooled) -> tuple[Findings, Bools]:
            findings = await self._survey.examine(party, pooled)
            shown = self._presence.shown(findings.sections[-1], findings.groups)[None]
            await self._history.record(party, findings=findings, shown=shown)
            return findings, shown

        findings, shown = await self._quantiles.start_beside(party, guards)
        # Any sooner, refusals could count a hidden group, since the analyst's probabilities set the bound.
        await self._require_people(party)
        return joined(await self._survey.release(party, findings), await self._quantiles.find(party, shown))

    async def _require_people(self, party: Party) -> None:
        """Groups lose the quantiles that they are too small for. A single population gets all or a refusal."""
        if not self._survey.by:
            await self._quantiles.require_all(party)

    def _claims(self, findings: Sequence[Any], shown: Bools) -> Iterator[Claim]:
        yield from self._survey.claims(findings)
        for claim in self._quantiles.shown_claims(shown):
            yield dataclasses.replace(claim, intricate=self._unusual and not claim.group.selectors <= claim.measured)

    def finish(self, released: Released) -> QuantilesResult:
        name, by = self.request.variable, next(iter(self._survey.by), None)
        is_date = self.plan.expressions.quantity(self.plan.expressions.parse(name)).dated
        levels: Sequence[str | None] = by.levels if by else [None]
        # A stored receipt may hold the values themselves.
        table = released.public["values"] if "values" in released.public else self._quantiles.read(released)[0]
        rows, groups = [], []
        for level, values, n, missing in zip(levels, table.tolist(), *self._presence.read(released), strict=True):
            found = {prob: value for prob, value in zip(self._probs, values, strict=True) if not np.isnan(value)}
            for prob in self._probs:
                day = EPOCH + datetime.timedelta(math.floor(found[prob])) if is_date and prob in found else None
                rows.append(QuantileRow(variable=name, group=level, prob=prob, value=found.get(prob), date=day))
            iqr = found.get(0.75, math.nan) - found.get(0.25, math.nan)
            groups.append(GroupRow(group=level, n=n, missing=missing, iqr=iqr if math.isfinite(iqr) else None))
        label = by.label if by else None
        return QuantilesResult(
            several_rows=self.plan.codebook.several_rows,
            analysis="quantiles",
            variable=name,
            by=label,
            rows=rows,
            groups=groups,
        )


ANALYSIS = QuantilesAnalysis
