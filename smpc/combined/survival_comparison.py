"""Kaplan-Meier curves with the log-rank test written among them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from protocols.analyses.kaplan_meier.analysis import KaplanMeierRequest, KaplanMeierResult
from protocols.errors import InvalidRequest
from protocols.formula.syntax import deparse
from protocols.job.charts import Captions, Chart
from protocols.job.report import Report, show_p_clause, show_test
from smpc.combined.combination import Combination


class SurvivalComparisonRequest(KaplanMeierRequest):
    """Kaplan-Meier curves by group, with the log-rank test. Any `strata()` apply to the test alone."""

    analysis: Literal["survival_comparison"] = "survival_comparison"  # type: ignore[assignment]


class SurvivalComparisonResult(KaplanMeierResult):
    method: str
    statistic: float
    df: int
    p_value: float

    def report(self) -> Report:
        report, test = super().report(), show_test("χ²", self.statistic, self.df, self.p_value)
        return Report(report.title, [*report.parts, f"{self.method}: {test}."])

    def plot_survival(self, captions: Captions) -> Chart:
        return super().plot_survival(captions)._replace(test=f"{self.method}: {show_p_clause(self.p_value)}")


class SurvivalComparison(Combination[SurvivalComparisonRequest]):
    request_type, result_type = SurvivalComparisonRequest, SurvivalComparisonResult
    title, topic = "Curves with a log-rank test", "Survival"
    examples = ({"formula": "Surv(years, died) ~ stage"},)

    def components(self) -> dict[str, dict[str, Any]]:
        if self.request.weights:
            raise InvalidRequest("The log-rank test takes no weights. Use `kaplan_meier`, and `cox` for a test.")
        formula = self.request.formula
        if (parts := self.captions.parts(formula)) and parts.specials and parts.factors:
            formula = f"{deparse(parts.response)} ~ {' + '.join(map(deparse, parts.factors))}"
        return {
            "curves": self.asked | {"analysis": "kaplan_meier", "formula": formula},
            "test": {"analysis": "log_rank", "formula": self.request.formula},
        }

    def compose(self, results: Mapping[str, Any]) -> SurvivalComparisonResult:
        curves, test = results["curves"], results["test"]
        method = "Log-rank test" if curves.formula == test.formula else "Stratified log-rank test"
        numbers = {key: getattr(test, key) for key in ("statistic", "df", "p_value")}
        return SurvivalComparisonResult(**dict(curves) | {"analysis": "survival_comparison"}, method=method, **numbers)


COMBINATION = SurvivalComparison
