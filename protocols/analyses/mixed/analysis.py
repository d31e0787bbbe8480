"""Linear, logistic and Poisson models with random effects, as lme4's lmer() and glmer() fit them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import Field

from protocols.analyses.mixed import blur, restricted, sites
from protocols.analyses.mixed.estimation import SLOPES, MixedModel, Variances
from protocols.analyses.mixed.formula import read_mixed_formula
from protocols.consortium.codebook import Codebook
from protocols.formula.terms import INTERCEPT
from protocols.job.analysis import Analysis, ConfidenceLevel, Disclosure, Record, Release, Released, Request
from protocols.job.charts import Captions, Chart
from protocols.job.party import Party
from protocols.job.report import Grid, Report, show
from protocols.models import openings
from protocols.models.clusters.estimation import OPENS, ClusterEstimates
from protocols.models.effects.estimands import Effects
from protocols.models.effects.request import EffectsRequest
from protocols.models.effects.results import EffectsResult, read_effects
from protocols.models.glm.request import specify
from protocols.models.inference import Coefficient, Wald, coefficient_table
from protocols.models.plots import coefficient_chart

_MODELS = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}
_METHODS = {"REML": "restricted maximum likelihood", "ML": "maximum likelihood", "Laplace": "Laplace's approximation"}


class _MixedFit(Request):
    formula: str
    """In lme4's spelling, such as `sbp ~ years + age + (1 + years | id)` or `died ~ age + (1 | site)`."""
    family: Literal["gaussian", "binomial", "poisson"] = "gaussian"
    reml: bool = Field(True, title="REML")
    """Fits a linear model by restricted maximum likelihood. Turn it off to compare models with other fixed terms."""
    conf_level: ConfidenceLevel = 0.95


class MixedRequest(EffectsRequest, _MixedFit):
    """Random intercepts and slopes for a person, a cluster or the site. One for the site may have noise."""

    positional = ("formula", "family")

    analysis: Literal["mixed"] = "mixed"


class RandomEffect(Record):
    group: str
    term: str
    variance: float
    sd: float


class RandomCorrelation(Record):
    term: str
    other: str
    correlation: float | None
    """Null if either variance is zero."""


class MixedResult(EffectsResult):
    main_table = "coefficients"

    formula: str
    family: str
    method: Literal["REML", "ML", "Laplace"]
    ratio_name: str | None
    conf_level: float
    coefficients: list[Coefficient]
    random_effects: list[RandomEffect]
    random_correlations: list[RandomCorrelation]
    residual_sd: float | None
    icc: float | None
    """The intraclass correlation of a model with only a random intercept. In a logistic one, on the latent scale."""
    singular: bool
    """Whether a variance is zero, or the random effects are perfectly correlated."""
    n: int
    """Rows."""
    log_likelihood: float
    aic: float
    iterations: int
    blur: float | None = None
    """With a random effect for sites that have not consented: the noise in each estimate, in its standard errors."""

    def report(self) -> Report:
        rows = [[f"{each.group}: {each.term}", show(each.variance), show(each.sd)] for each in self.random_effects]
        if self.residual_sd is not None:
            rows.append(["Residual", show(self.residual_sd**2), show(self.residual_sd)])
        parts = coefficient_table(self.coefficients, self.ratio_name, self.conf_level)
        parts += [Grid(["Random effect", "Variance", "SD"], rows), *self._notes(), *self.effect_tables()]
        return Report(f"{self.formula}  ({_MODELS[self.family]} mixed model, {self.method})", parts)

    def _notes(self) -> Iterator[str]:
        for pair in self.random_correlations:
            yield f"Correlation of {pair.term} and {pair.other}: {show(pair.correlation, absent='NA')}."
        icc = "" if self.icc is None else f" Intraclass correlation {show(self.icc)}."
        yield f"n = {show(self.n)} rows. Log likelihood {show(self.log_likelihood, 6)}. AIC {show(self.aic, 6)}.{icc}"
        if self.blur:
            of_errors = math.hypot(self.blur / 4, blur.DEVIANCE_NOISE / 2 / self.n * (self.family == "gaussian"))
            yield (
                f"To hide each site, estimates and variances have random noise of {self.blur:.1g} standard errors, "
                f"which the intervals allow for. The standard errors have noise of {of_errors:.1g} of their size, "
                f"and the log likelihood of {max(self.blur, blur.DEVIANCE_NOISE / 2):.1g}."
            )
        if zeros := [each.term for each in self.random_effects if not each.variance]:
            yield (
                f"The variance of {' and '.join(zeros)} is estimated at zero: in this, the clusters differ no more "
                "than chance would make them. The fit is that of the model without it."
            )
        elif self.singular:
            yield "The random effects are perfectly correlated, so the data support fewer of them. Drop a slope."

    def methods(self) -> str:
        effects = ["intercept" if each.term == INTERCEPT else f"slope of {each.term}" for each in self.random_effects]
        return (
            f"{self.ratio_name or 'Coefficient'}s come from {_MODELS[self.family]} mixed models of the complete cases, "
            f"with a random {' and '.join(effects)} for each {self.random_effects[0].group}, fitted by "
            f"{_METHODS[self.method]}, with Wald intervals.{self.effect_methods()}"
        ) + (
            f"\nTo hide each site, estimates had random noise of {self.blur:.1g} standard errors." if self.blur else ""
        )

    def plot_coefficients(self, captions: Captions) -> Chart:
        spreads = ", ".join(f"{captions.term(each.term)} {show(each.sd)}" for each in self.random_effects)
        note = f"n = {show(self.n)} rows. SD of the random effects: {spreads}."
        return coefficient_chart(self, captions, self.ratio_name, note)


class Mixed(Analysis[MixedRequest]):
    request_type, result_type = MixedRequest, MixedResult
    title, topic = "Mixed model", "Compare and model"
    examples = ({"formula": "sbp ~ age + sex + (1 | site)"},)

    def disclosure(self) -> Disclosure:
        opens = OPENS | {
            self._estimation.label: "Each round's deviance, and the trace of its information.",
            SLOPES: "Each round's pooled score for the variances and covariances of the random effects.",
        }
        if isinstance(self._estimation, sites.SiteInterceptModel):
            opens |= sites.OPENS
        if self._reml:
            opens[restricted.LABEL] = "Each round's trace and determinant of the information, and the latter's slopes."
        result = "The estimates, their errors, the variances and the likelihood. No cluster's own effect."
        of_sites = (
            "If the clusters are sites, or few, and every site consents: enough to work out EACH SITE'S size and means."
        )
        facts = [of_sites] * (not self._estimation.grouping.by_person)
        return Disclosure(result + self._estimation.estimands.disclosure, opens, [openings.ROUNDS], facts, facts)

    def __init__(self, request: MixedRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        formula = read_mixed_formula(request.formula, self.plan.expressions, codebook)
        self._model = specify(self.plan.expressions, formula.fixed, request.family)
        self._reml = request.reml and request.family == "gaussian"
        kind = sites.SiteInterceptModel if sites.has_only_site_intercepts(formula) else MixedModel
        self._estimation = kind(self.plan, request, self._model, formula, reml=self._reml)

    async def at_parties(self, party: Party) -> Release:
        fit, variances = await self._estimation.run(party)
        return Release(public={"fit": fit, "variances": variances}, suppressed=Effects(*fit.effects).hidden)

    def finish(self, released: Released) -> MixedResult:
        fit, found = ClusterEstimates(*released.public["fit"]), Variances(*released.public["variances"])
        request, group, linear = self.request, self._estimation.grouping.label, self.request.family == "gaussian"
        wald = Wald(request.conf_level, with_ratios=self._model.ratio_name is not None)
        terms, variances, correlations = found.terms, found.covariance.diagonal(), list(_correlations(found))
        residual = {"gaussian": found.residual_sd**2, "binomial": math.pi**2 / 3}.get(request.family)
        return MixedResult(
            analysis="mixed",
            formula=request.formula,
            family=request.family,
            method="REML" if self._reml else "ML" if linear else "Laplace",
            ratio_name=self._model.ratio_name,
            conf_level=request.conf_level,
            coefficients=wald.coefficients(fit.terms, fit.kept, fit.coefficients),
            random_effects=[
                RandomEffect(group=group, term=term, variance=variance, sd=math.sqrt(variance))
                for term, variance in zip(terms, variances, strict=True)
            ],
            random_correlations=correlations,
            residual_sd=found.residual_sd if linear else None,
            icc=variances[0] / (variances[0] + residual) if residual and list(terms) == [INTERCEPT] else None,
            singular=found.singular,
            n=fit.n,
            log_likelihood=found.log_likelihood,
            aic=2 * (len(fit.kept) + len(terms) + len(correlations) + linear - found.log_likelihood),
            iterations=fit.iterations,
            blur=found.blur,
            **read_effects(fit.effects, wald, fit.terms, fit.kept),
        )


def _correlations(found: Variances) -> Iterator[RandomCorrelation]:
    spreads = np.sqrt(found.covariance.diagonal())
    for one, other in itertools.combinations(range(len(spreads)), 2):
        if found.blocks[one] == found.blocks[other]:
            both = spreads[one] * spreads[other]
            value = float(np.clip(found.covariance[one, other] / both, -1, 1)) if both else None
            yield RandomCorrelation(term=found.terms[one], other=found.terms[other], correlation=value)


ANALYSIS = Mixed
