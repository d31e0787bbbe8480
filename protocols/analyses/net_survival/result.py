"""The result of `net_survival`."""

from __future__ import annotations

from collections.abc import Collection

from protocols.job.analysis import AnalysisResult, Record, Row
from protocols.job.charts import Captions, Chart, interval_name
from protocols.job.report import Grid, Report, show
from protocols.models.survival.curve_reports import (
    AtRisk,
    SurvivalPoint,
    about_note,
    curve_tables,
    drawn_curves,
    hidden_in_point,
    hidden_note,
)
from protocols.models.survival.expected import LifeTableUsed


class DeathTotal(Record):
    group: str | None
    n: int
    events: int | None


class NetSurvivalResult(AnalysisResult):
    main_table = "rows"

    formula: str
    conf_level: float
    standard: str | None
    """The name of the age standard, or "given"."""
    rows: list[SurvivalPoint]
    groups: list[DeathTotal]
    risk_table: list[AtRisk]
    life_tables: list[LifeTableUsed]

    @property
    def _subject(self) -> str:
        return "Age-standardised net survival" if self.standard else "Net survival"

    def report(self) -> Report:
        grouped = int(self.groups[0].group is not None)
        totals = [[*[each.group or ""] * grouped, show(each.n), show(each.events)] for each in self.groups]
        parts = [
            *curve_tables(self.rows, self.risk_table, "Net survival", self.conf_level),
            Grid([*["Group"] * grouped, "n", "Deaths"], totals, grouped),
        ]
        tables = ", ".join(f"{each.site} {each.digest[:8]}" for each in self.life_tables)
        return Report(f"{self._subject}: {self.formula}", [*parts, *hidden_note(parts), f"Life tables: {tables}."])

    def plot_survival(self, captions: Captions) -> Chart:
        sizes = {each.group: each.n for each in self.groups}
        curves = drawn_curves(self.formula, captions, self.rows, self.risk_table, sizes, "Net survival")
        note = f"Pohar Perme estimates, with pointwise {interval_name(self.conf_level)}s."
        title = captions.curve_title(self._subject, self.formula)
        return Chart(title, curves, [note, *about_note(self.risk_table)], legend_title=captions.grouping(self.formula))

    def methods(self) -> str:
        standardised = f", and standardised for age with the {self.standard} weights" * bool(self.standard)
        return f"Net survival was estimated by the Pohar Perme method, with each site's life table{standardised}."

    def hidden_columns(self, table: str, row: Row) -> Collection[str]:
        if table in ("rows", "risk_table"):
            return hidden_in_point(row, self.risk_table)
        return super().hidden_columns(table, row)
