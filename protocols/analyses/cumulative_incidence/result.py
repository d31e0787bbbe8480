"""The result of `cumulative_incidence`."""

from __future__ import annotations

from collections.abc import Collection

from protocols.job.analysis import AnalysisResult, Record, Row
from protocols.job.charts import Captions, Chart, Curve, interval_name
from protocols.job.report import Grid, Report, show, show_p, show_p_clause
from protocols.models.survival.curve_reports import (
    AtRisk,
    about_note,
    curve_tables,
    drawn_curves,
    hidden_in_point,
    hidden_note,
)


class IncidencePoint(Record):
    group: str | None
    cause: str
    time: float
    n_risk: int | None = None
    estimate: float | None = None
    std_error: float | None = None
    conf_low: float | None = None
    conf_high: float | None = None


class CauseTotal(Record):
    group: str | None
    cause: str
    n: int
    events: int | None


class GrayTest(Record):
    """Null where the groups cannot be compared, or only at a few events."""

    cause: str
    statistic: float | None = None
    df: int | None = None
    p_value: float | None = None


class CumulativeIncidenceResult(AnalysisResult):
    main_table = "rows"

    formula: str
    conf_level: float
    rows: list[IncidencePoint]
    groups: list[CauseTotal]
    tests: list[GrayTest]
    risk_table: list[AtRisk]

    def report(self) -> Report:
        grouped = int(self.groups[0].group is not None)
        totals = [[each.cause, *[each.group or ""] * grouped, show(each.n), show(each.events)] for each in self.groups]
        parts = [
            *curve_tables(self.rows, self.risk_table, "Incidence", self.conf_level, "estimate"),
            Grid(["Cause", *["Group"] * grouped, "n", "Events"], totals, 1 + grouped),
        ]
        if self.tests:
            tests = [
                [
                    each.cause,
                    show(each.statistic),
                    show(each.df),
                    show(None) if each.df is None else show_p(each.p_value),
                ]
                for each in self.tests
            ]
            parts.append(Grid(["Cause", "Gray's χ²", "df", "p"], tests))
        return Report(f"Cumulative incidence: {self.formula}", [*parts, *hidden_note(parts)])

    def plot_incidence(self, captions: Captions) -> Chart:
        curves: list[Curve] = []
        p_values = {each.cause: each.p_value for each in self.tests}
        for cause in dict.fromkeys(each.cause for each in self.groups):
            rows = [each for each in self.rows if each.cause == cause]
            p_value = p_values.get(cause)
            heading = cause if p_value is None else f"{cause} (Gray's test: {show_p_clause(p_value)})"
            sizes = {each.group: each.n for each in self.groups}
            own = drawn_curves(self.formula, captions, rows, self.risk_table, sizes, "Cumulative incidence", "estimate")
            curves += [each._replace(start=0.0, heading=heading) for each in own]
        note = f"Aalen-Johansen estimates, with pointwise {interval_name(self.conf_level)}s."
        title = captions.curve_title("Cumulative incidence", self.formula)
        return Chart(title, curves, [note, *about_note(self.risk_table)], legend_title=captions.grouping(self.formula))

    def methods(self) -> str:
        estimated = "Cumulative incidence under competing risks was estimated by the Aalen-Johansen method"
        return estimated + ", and compared by Gray's test" * bool(self.tests) + "."

    def hidden_columns(self, table: str, row: Row) -> Collection[str]:
        if table in ("rows", "risk_table"):
            return hidden_in_point(row, self.risk_table, "estimate")
        return row.keys() if table == "tests" else super().hidden_columns(table, row)
