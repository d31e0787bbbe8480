"""The result of `glm`, and how it reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from protocols.analyses.glm.request import Profile
from protocols.job.analysis import Record
from protocols.job.charts import Agreement, Captions, Chart, Forest, ForestLine, interval_name
from protocols.job.report import HIDDEN, Grid, Report, show, show_interval, show_p
from protocols.models.effects.results import EffectsResult
from protocols.models.imputation.rubin import Imputation, ImputedCoefficient, people_analysed
from protocols.models.inference import Coefficient, coefficient_table, robust_errors
from protocols.models.plots import coefficient_chart, coefficient_forest


class TermTest(Record):
    term: str
    df: int
    deviance: float | None
    """Of the model without the term. Null if that model could not be fitted."""
    statistic: float | None
    p_value: float | None


class Prediction(Record):
    values: Profile
    estimate: float | None
    """The mean response. Null if the data cannot tell, as for a level that nobody has."""
    conf_low: float | None
    conf_high: float | None
    linear_predictor: float | None
    std_error: float | None
    """Of the linear predictor."""
    prediction_low: float | None = None
    """In a plain linear model, the interval for one new person's outcome."""
    prediction_high: float | None = None


class OutcomeCoefficient(Coefficient):
    outcome: str
    """In a multinomial model: the level whose odds, against the first, the equation is for."""


class MarginalMean(Record):
    variable: str
    level: str
    estimate: float | None
    std_error: float | None
    conf_low: float | None
    conf_high: float | None


class MarginalEffect(Coefficient):
    """The estimate is a level's standardised mean less that of the first level, and the ratio is of the same two."""


class CalibrationBin(Record):
    above: float
    up_to: float
    """The bin has those whose predicted risk lies between these two."""
    n: int
    events: int
    predicted: float
    observed: float
    conf_low: float
    conf_high: float


class GlmResult(EffectsResult):
    main_table = "coefficients"

    formula: str
    family: str
    link: str
    robust: bool
    clustered: bool
    """Whether the robust errors are clustered by person."""
    ratio_name: str | None
    conf_level: float
    coefficients: list[Coefficient | OutcomeCoefficient | ImputedCoefficient]
    thresholds: list[Coefficient] | None = None
    """Of an ordinal model: logit P(y ≤ k) is threshold k less the linear predictor."""
    reference_outcome: str | None = None
    """Of a multinomial model."""
    n: int
    deviance: float
    df_residual: int
    null_deviance: float | None
    df_null: int
    aic: float | None
    dispersion: float | None
    theta: float | None
    """Of a negative binomial model, whose variance is μ + μ²/θ."""
    theta_std_error: float | None
    iterations: int
    tests: list[TermTest]
    predictions: list[Prediction]
    marginal_means: list[MarginalMean] | None = None
    marginal_effects: list[MarginalEffect] | None = None
    concordance: float | None = None
    """The area under the ROC curve, if it was asked for and need not be hidden."""
    calibration: list[CalibrationBin] | None = None
    """Likewise."""
    imputation: Imputation | None = None
    """With it, the deviances are means over the imputations."""

    @property
    def _equations(self) -> dict[str, list[Coefficient]]:
        """Under their headings, of which a lone one needs none."""
        by_outcome = itertools.groupby(self.coefficients, lambda each: getattr(each, "outcome", None))
        return {f"{level} against {self.reference_outcome}" if level else "": list(own) for level, own in by_outcome}

    def report(self) -> Report:
        parts: list[Grid | str] = []
        for heading, own in self._equations.items():
            parts += [*[f"{heading}:"] * bool(heading), *coefficient_table(own, self.ratio_name, self.conf_level)]
        if self.thresholds:
            rows = [[each.term, show(each.estimate), show(each.std_error, absent="")] for each in self.thresholds]
            parts.append(Grid(["Threshold", "Estimate", "SE"], rows))
        parts.append(self._fit_statistics())
        parts += self.imputation.tables(self.coefficients) if self.imputation else ()
        if self.tests:
            rows = [[t.term, show(t.df), show(t.statistic, absent="NA"), show_p(t.p_value)] for t in self.tests]
            parts.append(Grid(["Term dropped", "df", "Likelihood ratio χ²", "p"], rows))
        if self.predictions:
            parts += self._prediction_table()
        if self.concordance is not None:
            parts.append(f"Area under the ROC curve {self.concordance:.3f}.")
        parts += [*self._calibration_table(), *self._marginal_tables(), *self.effect_tables()]
        errors = f", {robust_errors(self.clustered)}" * self.robust
        return Report(f"{self.formula}  ({self.family}, {self.link} link{errors})", parts)

    def _fit_statistics(self) -> str:
        if self.imputation:
            return f"n = {show(self.n)}."
        of_categories = self.thresholds or self.reference_outcome
        null = "" if of_categories else f" (null {show(self.null_deviance, 6, 'NA')} on {show(self.df_null)})"
        text = (
            f"n = {show(self.n)}. Deviance {show(self.deviance, 6)} on {show(self.df_residual)} df{null}. "
            f"AIC {show(self.aic, 6, 'NA')}."
        )
        if self.theta is not None:
            return f"{text} Theta {show(self.theta)} (SE {show(self.theta_std_error, absent='NA')})."
        return text if self.dispersion in (1, None) else f"{text} Dispersion {show(self.dispersion)}."

    def _calibration_table(self) -> Iterator[Grid]:
        rows = [
            [
                f"{100 * each.above:g}% to {100 * each.up_to:g}%",
                *map(show, (each.n, each.events, each.predicted, each.observed)),
                show_interval(each.conf_low, each.conf_high, ""),
            ]
            for each in self.calibration or ()
        ]
        if rows:
            yield Grid(["Risk", "n", "Events", "Predicted", "Observed", interval_name(self.conf_level)], rows)

    def _marginal_tables(self) -> Iterator[Grid]:
        if self.marginal_means is None or self.marginal_effects is None:
            return
        name, absent = interval_name(self.conf_level), HIDDEN * self.covariance_hidden
        means = [
            [each.variable, each.level, show(each.estimate), show_interval(each.conf_low, each.conf_high, absent)]
            for each in self.marginal_means
        ]
        yield Grid(["Variable", "Level", "Standardised mean", name], means, 2)
        effects = [
            [
                *(each.term, show(each.estimate), show_interval(each.conf_low, each.conf_high, absent)),
                *(
                    show_p(each.p_value),
                    show(each.ratio, absent=""),
                    show_interval(each.ratio_low, each.ratio_high, absent),
                ),
            ]
            for each in self.marginal_effects
        ]
        yield Grid(["Term", "Difference", name, "p", "Ratio", f"Its {name}"], effects)

    def _prediction_table(self) -> Iterator[Grid | str]:
        names = list(self.predictions[0].values)
        rows = []
        for each in self.predictions:
            absent = HIDDEN if each.estimate is not None and self.covariance_hidden else ""
            numbers = [show(each.estimate, absent="NA"), show_interval(each.conf_low, each.conf_high, absent)]
            rows.append([*(str(each.values[name]) for name in names), *numbers])
        yield Grid([*names, "Predicted mean", interval_name(self.conf_level)], rows, len(names))
        if any(each.estimate is None for each in self.predictions):
            yield "NA: nobody in the analysis has this level or combination, so the data cannot tell."

    def methods(self) -> str:
        errors = f", and {robust_errors(self.clustered)}" * self.robust
        people = people_analysed(self.imputation)
        model = f"generalised linear models of {people} ({self.family.replace('_', ' ')}, {self.link} link)"
        if self.thresholds or self.reference_outcome:
            model = f"{'proportional odds' if self.thresholds else 'multinomial logistic'} models of the complete cases"
        further = "\nTerms were tested by likelihood ratio." * bool(self.tests) + self.effect_methods()
        further += "\nMeans were standardised to all the people, with errors by the delta method." * bool(
            self.marginal_means
        )
        further += "\nCalibration was assessed in bins near the deciles of risk, with Wilson intervals." * bool(
            self.calibration
        )
        further += self.imputation.methods() if self.imputation else ""
        return f"{self.ratio_name or 'Coefficient'}s come from {model}, with Wald intervals{errors}.{further}"

    def plot_coefficients(self, captions: Captions) -> Chart:
        chart = coefficient_chart(self, captions, self.ratio_name, f"n = {show(self.n)}.")
        if self.reference_outcome is None:
            return chart
        forests = [
            coefficient_forest(own, captions, self.ratio_name, self.conf_level)._replace(title=heading)
            for heading, own in self._equations.items()
        ]
        return chart._replace(panels=forests)

    def plot_calibration(self, captions: Captions) -> Chart:
        points = [(each.predicted, each.observed, each.conf_low, each.conf_high) for each in self.calibration or ()]
        note = f"n = {show(self.n)}. Bins of the predicted risk, with the {interval_name(self.conf_level)} of each."
        panel = Agreement(points, ("Predicted risk", "Observed risk"))
        return Chart(captions.model_title("Calibration", self.formula), [panel], [note])

    def plot_predictions(self, captions: Captions) -> Chart:
        lines = []
        for each in self.predictions or ():
            label = ", ".join(f"{captions.axis(name)}: {value}" for name, value in each.values.items())
            lines.append(ForestLine(label, each.estimate, each.conf_low, each.conf_high, "not estimable"))
        bare = self.covariance_hidden
        panel = Forest(lines, "Predicted mean", f"Mean ({interval_name(self.conf_level)})")
        title = captions.model_title("Predicted means", self.formula)
        return Chart(title, [panel], ["Intervals are hidden, to protect a small group." * bare])
