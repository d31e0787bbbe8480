"""The effect of a treatment, with people weighted by their propensity scores, and the balance that this achieves."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from protocols.analyses.propensity.balance import Arms, Balance, read_arms
from protocols.analyses.propensity.curves import ArmCurves
from protocols.analyses.propensity.scores import Estimand, ScoreWeights
from protocols.arrays import Bools
from protocols.consortium.codebook import Codebook
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.openings import RANKS
from protocols.errors import FitError, InvalidRequest
from protocols.formula.factors import Split
from protocols.formula.operations import distinct
from protocols.formula.syntax import Chain, deparse, parse
from protocols.formula.terms import Formula, Term
from protocols.job.analysis import Analysis, AnalysisResult, Disclosure, Record, Release, Released, Row
from protocols.job.captions import FormulaParts
from protocols.job.charts import Captions, Chart, Dots, interval_name
from protocols.job.party import Party
from protocols.job.people import Population
from protocols.job.report import Grid, Report, show
from protocols.models import openings
from protocols.models.glm.estimation import GlmEstimation
from protocols.models.glm.request import ModelRequest, Specification, specify
from protocols.models.groups import Crossing
from protocols.models.inference import Coefficient, Wald, coefficient_table, finite, robust_errors
from protocols.models.model import people_of
from protocols.models.overlap_claims import DECODABLE_CELLS
from protocols.models.plots import coefficient_chart
from protocols.models.survival import weighted
from protocols.models.survival.curve_reports import (
    AtRisk,
    SurvivalPoint,
    about_note,
    curve_tables,
    drawn_curves,
    hidden_in_point,
    hidden_note,
)
from protocols.models.survival.estimation import CoxEstimates, CoxEstimation, TiesName
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.steps import Times


class PropensityRequest(ModelRequest):
    """Fits a logistic model of the treatment, weights people by it, and estimates the effect with robust errors."""

    positional = ("treatment", "formula", "family")

    analysis: Literal["propensity"] = "propensity"
    treatment: str
    """The treatment model, such as `statin ~ age + sex + bmi`."""
    formula: str
    """The outcome, such as `death` or `Surv(years, death)`, or its model, such as `death ~ statin + age`."""
    estimand: Estimand = "ATE"
    """The average effect in everyone, in the treated, or in those who could have had either treatment."""
    ties: TiesName = "efron"
    """For a survival outcome."""
    curves: bool = Field(False, title="Weighted curves")
    """For a survival outcome: also each arm's weighted Kaplan-Meier curve. Giving `times` implies it."""
    times: Times = None


class Arm(Record):
    arm: Literal["control", "treated"]
    level: str
    n: int
    effective_n: float
    """After weighting: (Σw)² / Σw²."""


class CovariateBalance(Record):
    term: str
    mean_control: float
    mean_treated: float
    smd: float | None
    """The standardised mean difference."""
    weighted_mean_control: float
    weighted_mean_treated: float
    weighted_smd: float | None


class PropensityResult(AnalysisResult):
    main_table = "balance"

    treatment: str
    formula: str
    family: str
    """For a survival outcome, `cox`."""
    link: str
    estimand: str
    ratio_name: str | None
    conf_level: float
    n: int
    events: int | None = None
    """Of a survival outcome."""
    clustered: bool
    """Whether the errors are clustered by person."""
    effect: Coefficient
    coefficients: list[Coefficient]
    """Of the weighted outcome model."""
    treatment_coefficients: list[Coefficient]
    arms: list[Arm]
    balance: list[CovariateBalance]
    curves: list[SurvivalPoint] | None = None
    """Weighted, with the arm's level as the group."""
    risk_table: list[AtRisk] | None = None

    def report(self) -> Report:
        def difference(value: float | None) -> str:
            return "NA" if value is None else f"{round(value, 3) + 0:.3f}"

        rows = [
            [
                each.term,
                *(show(each.mean_control), show(each.mean_treated), difference(each.smd)),
                *(show(each.weighted_mean_control), show(each.weighted_mean_treated), difference(each.weighted_smd)),
            ]
            for each in self.balance
        ]
        headers = ["Covariate", "Control", "Treated", "SMD", "Weighted control", "Weighted treated", "Weighted SMD"]
        sizes = (
            f"{arm.arm.title()} ({arm.level}): n = {show(arm.n)}, effective {show(arm.effective_n)}."
            for arm in self.arms
        )
        model = f"{self.family}, {self.link} link" if self.events is None else "Cox model"
        curves = (
            []
            if self.curves is None
            else curve_tables(self.curves, self.risk_table or [], "Weighted survival", self.conf_level)
        )
        return Report(
            f"{self.estimand}: {self.formula}  ({model}, {robust_errors(self.clustered)})",
            [
                *coefficient_table([self.effect], self.ratio_name, self.conf_level),
                f"Weighted by {self.treatment}." + ("" if self.events is None else f" {show(self.events)} events."),
                " ".join(sizes),
                Grid(headers, rows),
                *curves,
                *hidden_note(curves),
            ],
        )

    def methods(self) -> str:
        model = "" if self.events is None else " in a Cox model,"
        return (
            f"The {self.estimand} was estimated{model} by weighting with a propensity score from logistic regression, "
            f"with {robust_errors(self.clustered)}. Balance was judged by standardised mean differences."
        ) + "\nSurvival in each arm was estimated by the weighted Kaplan-Meier method." * (self.curves is not None)

    def hidden_columns(self, table: str, row: Row) -> Collection[str]:
        if table in ("curves", "risk_table"):
            return hidden_in_point(row, self.risk_table or [])
        return super().hidden_columns(table, row)

    def plot_coefficients(self, captions: Captions) -> Chart:
        weights = f"{captions.outcome(self.treatment)} given {', '.join(captions.factors(self.treatment))}"
        note = f"n = {show(self.n)}. {self.estimand}, weighted by the propensity for {weights}."
        return coefficient_chart(self, captions, self.ratio_name, note)

    def plot_balance(self, captions: Captions) -> Chart:
        terms = [captions.term(each.term) for each in self.balance]
        series = [[each.smd for each in self.balance], [each.weighted_smd for each in self.balance]]
        panel = Dots(terms, series, "Standardised mean difference, treated − control", "constant", 0.1)
        notes = [f"The dashed lines are at ±{panel.margin}."]
        return Chart(f"Balance in {self.treatment}", [panel], notes, ["Unweighted", "Weighted"])

    def plot_survival(self, captions: Captions) -> Chart:
        if not self.curves:
            return Chart("", [])
        formula, table = _by_arm(self.formula, self.treatment), self.risk_table or []
        sizes: dict[str | None, int] = {arm.level: arm.n for arm in self.arms}
        note = (
            f"Kaplan-Meier estimates with {self.estimand} weights, and robust pointwise "
            f"{interval_name(self.conf_level)}s. Numbers at risk are unweighted."
        )
        curves = drawn_curves(formula, captions, self.curves, table, sizes, "Survival")
        title = captions.curve_title("Weighted survival", formula)
        return Chart(title, curves, [note, *about_note(table)], legend_title=captions.grouping(formula))


class Propensity(Analysis[PropensityRequest]):
    request_type, result_type = PropensityRequest, PropensityResult
    title, topic = "Propensity weighting", "Compare and model"
    examples = (
        {"treatment": "statin ~ age + sex + diabetes", "formula": "died", "family": "binomial"},
        {"treatment": "statin ~ age + sex + diabetes", "formula": "Surv(years, died)"},
    )

    def disclosure(self) -> Disclosure:
        result = "Both models' estimates, and each arm's size, sum of weights, and covariate means and variances."
        told = [openings.ROUNDS, "The pooled covariance of the estimates.", "Its own people's scores."]
        if isinstance(self._outcome, GlmEstimation):
            return Disclosure(result, openings.GLM, told)
        opens = (
            openings.GLM | openings.COX | openings.RESIDUALS | (openings.TIES if self.request.ties == "efron" else {})
        )
        if self._curves:
            result += " Each arm's weighted survival, its error and the number at risk at each released time."
            opens, told = opens | RANKS | weighted.OPENS, [*told, openings.SHOWN]
        return Disclosure(f"{result} The number of events.", opens, told)

    def __init__(self, request: PropensityRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        plan, read = self.plan, self.plan.expressions
        treatment = specify(read, request.treatment, "binomial")
        self._arms = _arms_of(treatment)
        left = read.parse(request.formula)
        is_model = isinstance(left, Chain) and left.operator == "~"
        self._formula = request.formula if is_model else f"{deparse(left)} ~ {deparse(treatment.formula.response)}"
        outcome: FollowUp | Specification
        if (parts := FormulaParts.of(read.parse(self._formula))) and parts.follow_up:
            outcome = self._follow_up()
            population = plan.everyone.needing(outcome.event, *outcome.times, *outcome.strata)
            population = population.needing(*outcome.formula.factors, *outcome.formula.offsets)
            self._term = _treatment_term(treatment, dataclasses.replace(outcome.formula, intercept=True))
        else:
            outcome = specify(read, self._formula, request.family, request.link)
            population = people_of(plan, outcome.formula, outcome.response, outcome.weights)
            self._term = _treatment_term(treatment, outcome.formula)

        # Both models are of the people who have every value of both.
        population = population.needing(*people_of(plan, treatment.formula, treatment.response, None).needs)
        self._treatment = GlmEstimation(plan, treatment, population=population, coefficients_only=True)
        self._weights = ScoreWeights(self._treatment, request.estimand)
        self._outcome = self._weighted(outcome, population)
        first, second = self._treatment.model, self._outcome.model
        first.noisy_with = second.noisy_with = (first, second)
        second.weighted_by = [Term((self._arms, *term.factors)) for term in _terms_of(treatment)]
        self._balance = Balance(self._treatment.model, self._arms, self._weights.quantity)
        self._curves = None
        if request.curves or request.times:
            if not isinstance(outcome, FollowUp):
                raise InvalidRequest(
                    "Curves need a survival outcome, such as Surv(years, died). Leave out `curves` and `times`."
                )
            by_arm = _by_arm(self._formula, request.treatment)
            self._curves = ArmCurves(plan, by_arm, request.times, population, self._weights.quantity)
        self._history = History(plan, self._claims, adds_noise=True)

    def _follow_up(self) -> FollowUp:
        request, follow_up = self.request, FollowUp(self.plan, self._formula)
        if request.family != "gaussian" or request.link or request.cluster is not None:
            raise InvalidRequest("A survival outcome has a Cox model. Leave out `family`, `link` and `cluster`.")
        if follow_up.start and not follow_up.by_site:
            raise InvalidRequest(
                "Weighting needs robust errors, which cannot be had with delayed entry and risk sets that span sites. "
                "Add strata(site) to `formula`."
            )
        return follow_up

    def _weighted(self, outcome: FollowUp | Specification, population: Population) -> CoxEstimation | GlmEstimation:
        plan, weights = self.plan, self._weights.quantity
        if isinstance(outcome, FollowUp):
            crossings = self._crossings([outcome.event])
            return CoxEstimation(
                plan, outcome, self.request.ties, weights, robust=True, population=population, crossings=crossings
            )
        return GlmEstimation(
            plan,
            outcome.weighted_by(weights),
            robust=True,
            cluster=self.request.cluster,
            population=population,
            crossings=self._crossings([*outcome.response.splits, *filter(None, [outcome.response.success])]),
            coefficients_only=True,
        )

    def _crossings(self, classes: Crossing) -> Iterator[Crossing]:
        """The groups behind the balance table, and behind each weight where there are only a few."""
        terms = _terms_of(self._treatment.specification)
        yield from ((self._arms, *term.splits) for term in terms)
        splits = distinct(split for term in terms for split in term.splits)
        yield from ((split,) for split in (self._arms, *splits))
        if (
            not any(term.measured for term in terms)
            and math.prod(len(each.levels) for each in splits) <= DECODABLE_CELLS
        ):
            yield (self._arms, *splits, *classes)

    def _claims(
        self, of_treatment: Sequence[Bools], of_outcome: Sequence[Bools], shown: Sequence[Any] = ()
    ) -> Iterator[Claim]:
        yield from self._treatment.model.claims(of_treatment)
        yield from self._outcome.model.claims(of_outcome)
        if isinstance(self._outcome, CoxEstimation):
            yield from self._outcome.model.hazard_claims(of_outcome)
        if self._curves:
            yield from self._curves.claims(shown, f"{self.request.estimand} weights of {self.request.treatment}")

    async def at_parties(self, party: Party) -> Release:
        treatment, outcome = self._treatment.model, self._outcome.model
        await treatment.screen(party)
        if len(treatment.present[self._arms]) < 2:
            raise FitError("Everyone in the analysis has the same treatment, so there is no comparison. Widen `where`.")
        await outcome.screen(party)
        if isinstance(self._outcome, CoxEstimation):
            await self._outcome.spells.require(party)
        pooled = await treatment.check(party)
        shown = await self._curves.choose(party) if self._curves else None
        small = {"of_treatment": treatment.screened.small, "of_outcome": outcome.screened.small}
        await self._history.record(party, **small, shown=tuple(shown or ()))
        if party.approximation.affected:
            party.tell(outcome.take_columns, screened=outcome.screened)
        scores = await self._treatment.fit(party, await treatment.open(party, pooled))

        await self._weights.assign(party)
        balance = await self._balance.shares(party)
        effect = await self._outcome.fit(party, await outcome.open(party, await outcome.check(party)))
        at = [column.term for column in outcome.columns[-len(effect.terms) :]].index(self._term)
        covariates = [(column.name, not column.term.measured) for column in self._balance.columns]
        events = {"events": effect.events} if isinstance(effect, CoxEstimates) else {}
        public = {"treatment": scores.table, "outcome": effect.table, **events}
        curves = await self._curves.release(party, shown) if self._curves and shown else Release()
        public |= {"effect": at, "covariates": covariates, **curves.public}
        return Release({**balance, **curves.shares}, public, curves.suppressed)

    def finish(self, released: Released) -> PropensityResult:
        request, outcome, arms = self.request, self._outcome, read_arms(released.integers)
        n, events = int(arms.n.sum()), released.public.get("events")
        if isinstance(outcome, GlmEstimation):
            family, ratio_name = outcome.specification.response.family, outcome.specification.ratio_name
            name, link, clustered = family.name, family.link.name, outcome.clustered
        else:
            name, link, ratio_name, clustered = "cox", "log", "Hazard ratio", self.plan.codebook.several_rows
        wald = Wald(request.conf_level, with_ratios=ratio_name is not None)
        coefficients = wald.coefficients(*released.public["outcome"])
        curves, table = self._curves.read(released, request.conf_level) if self._curves else (None, None)
        return PropensityResult(
            analysis="propensity",
            treatment=request.treatment,
            formula=self._formula,
            family=name,
            link=link,
            estimand=request.estimand,
            ratio_name=ratio_name,
            conf_level=request.conf_level,
            n=n,
            events=events and min(events, n),
            clustered=clustered,
            effect=coefficients[released.public["effect"]],
            coefficients=coefficients,
            treatment_coefficients=Wald(request.conf_level, with_ratios=True).coefficients(
                *released.public["treatment"]
            ),
            arms=[
                Arm(
                    arm="treated" if at else "control", level=level, n=int(arms.n[at]), effective_n=arms.effective_n[at]
                )
                for at, level in enumerate(self._arms.levels)
            ],
            balance=list(self._balance_rows(arms, released.public["covariates"])),
            curves=curves,
            risk_table=table,
        )

    def _balance_rows(self, arms: Arms, covariates: Sequence[tuple[str, bool]]) -> Iterator[CovariateBalance]:
        """Both differences are over the same SD, from before weighting."""
        for at, (name, binary) in enumerate(covariates):
            plain, weighted = arms.means[:, at], arms.weighted_means[:, at]
            variances = arms.squares[:, at] / (arms.totals - (not binary))
            variance = variances[1] if self.request.estimand == "ATT" else variances.mean()
            deviation = math.sqrt(variance) if variance > 0 else math.nan
            yield CovariateBalance(
                term=name,
                mean_control=plain[0],
                mean_treated=plain[1],
                smd=finite((plain[1] - plain[0]) / deviation),
                weighted_mean_control=weighted[0],
                weighted_mean_treated=weighted[1],
                weighted_smd=finite((weighted[1] - weighted[0]) / deviation),
            )


def _by_arm(outcome: str, treatment: str) -> str:
    """The formula of the curves."""
    first, second = (parse(each) for each in (outcome, treatment))
    assert isinstance(first, Chain) and isinstance(second, Chain)
    return f"{deparse(first.first)} ~ {deparse(second.first)}"


def _terms_of(model: Specification) -> list[Term]:
    return [*model.formula.terms, *(Term((offset,)) for offset in model.formula.offsets)]


def _arms_of(treatment: Specification) -> Split:
    response = treatment.response
    if not response.family.binary or len(response.splits[0].levels) != 2:
        raise InvalidRequest(
            f"The treatment {response.factor.label} must be a flag, a category with two levels, or a condition. "
            'Write, say, I(dose > 0) or I(drug == "a").'
        )
    if not treatment.formula.terms:
        raise InvalidRequest("The treatment model has no covariates to balance. Add the confounders to it.")
    return response.splits[0]


def _treatment_term(treatment: Specification, outcome: Formula) -> Term:
    factor = treatment.response.factor
    terms = [term for term in outcome.terms if any(each.variables & factor.variables for each in term.factors)]
    if terms != [Term((factor,))] or not outcome.intercept:
        raise InvalidRequest(
            f"The outcome model needs an intercept, and {factor.label} as a term of its own and in no other. "
            "For the effect in a subgroup, use `where`."
        )
    return terms[0]


ANALYSIS = Propensity
