"""Generalised linear models, as R's glm() and MASS::glm.nb() fit them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from protocols.analyses.glm import calibration, marginal
from protocols.analyses.glm.categories import MultinomialLogit, ProportionalOdds
from protocols.analyses.glm.concordance import Concordance, read_concordance
from protocols.analyses.glm.imputed import ImputedGlm
from protocols.analyses.glm.request import GlmRequest
from protocols.analyses.glm.result import (
    GlmResult,
    MarginalEffect,
    MarginalMean,
    OutcomeCoefficient,
    Prediction,
    TermTest,
)
from protocols.consortium.codebook import Codebook
from protocols.descriptive.guarded_sums import joined
from protocols.errors import InvalidRequest
from protocols.formula.factors import Split
from protocols.job.analysis import Analysis, Disclosure, Plan, Release, Released, Request
from protocols.job.party import Party
from protocols.models import openings
from protocols.models.effects.estimands import Effects, Estimands
from protocols.models.effects.request import EffectsRequest, named_terms
from protocols.models.effects.results import read_effects
from protocols.models.families import Gaussian
from protocols.models.glm.estimation import GlmEstimates, GlmEstimation
from protocols.models.glm.profiles import Profiles
from protocols.models.glm.request import specify
from protocols.models.imputation.completion import with_imputation
from protocols.models.inference import Wald, finite
from protocols.models.likelihood.estimation import LikelihoodEstimates


class Glm(Analysis[GlmRequest]):
    request_type, result_type = GlmRequest, GlmResult
    title, topic = "Regression (GLM)", "Compare and model"
    examples = (
        {"formula": "diabetes ~ age + sex + bmi", "family": "binomial"},
        {"formula": "stage ~ age + log(crp)", "family": "ordinal"},
        {"formula": "sbp ~ age + smoking", "tests": True, "predict": [{"age": 60, "smoking": "never"}]},
    )

    def disclosure(self) -> Disclosure:
        result = "The estimates, their errors and the fit's statistics. No cross-products, and nothing of any round."
        if self._imputed:
            return with_imputation(Disclosure(result, openings.GLM, [openings.ROUNDS]))
        if self._categories:
            return Disclosure(result + self._categories.disclosure, openings.LIKELIHOOD, [openings.ROUNDS])
        result += self._estimands.disclosure
        opens = openings.GLM | (marginal.OPENINGS if self._marginal else {})
        opens |= calibration.OPENINGS if self._calibration else {}
        opens |= self._concordance.openings if self._concordance else {}
        return Disclosure(result, opens, [openings.ROUNDS, "With robust errors, the estimates' pooled covariance."])

    def __init__(self, request: GlmRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        self._imputed = ImputedGlm(self.plan, request, request.impute) if request.impute else None
        if self._imputed:
            return
        self._categories = _category_model(self.plan, request)
        if self._categories:
            return
        model = self._model = specify(
            self.plan.expressions, request.formula, request.family, request.link, request.weights
        )
        if request.tests and request.robust:
            raise InvalidRequest(
                "Likelihood-ratio tests trust the family's variance, and robust errors do not. Drop one."
            )
        if request.predict and model.stratified:
            raise InvalidRequest(
                "A prediction needs an intercept, and with strata(site) each site keeps its own. Drop one."
            )
        self._tested = named_terms(model.formula, request.tests)
        self._estimands = Estimands(request, model.formula, intercept=model.formula.intercept and not model.stratified)
        profiles = Profiles(request.predict, model.formula, codebook) if request.predict else None
        self._estimation = GlmEstimation(
            self.plan,
            model,
            robust=request.robust,
            cluster=request.cluster,
            tested=self._tested,
            profiles=profiles,
            estimands=self._estimands,
            with_covariance=bool(request.marginal),
        )
        self._marginal = marginal.Standardisation(self._estimation, request.marginal) if request.marginal else None
        self._concordance = Concordance(self._estimation) if request.concordance else None
        self._calibration = calibration.Calibration(self._estimation) if request.calibration else None

    async def at_parties(self, party: Party) -> Release:
        if self._imputed:
            return await self._imputed.release(party)
        if self._categories:
            found = await self._categories.run(party)
            public = found._asdict() | {"levels": self._categories.levels}
            return Release(public=public, suppressed=Effects(*found.effects).hidden)
        fit = await self._estimation.run(party)
        further = {"marginal": await self._marginal.find(party, fit)} if self._marginal else {}
        release = Release(public=fit._asdict() | further, suppressed=Effects(*fit.effects).hidden)
        return joined(release, *[await each.release(party) for each in (self._concordance, self._calibration) if each])

    def finish(self, released: Released) -> GlmResult:
        if self._imputed:
            return self._imputed.finish(**released.public)
        if self._categories:
            return _of_categories(self.request, self._categories.outcome, **released.public)
        public = dict(released.public)
        edges = public.pop("edges", None)
        standardised = [marginal.Standardised(*each) for each in public.pop("marginal", ())]
        fit, request, family = GlmEstimates(**public), self.request, self._model.response.family
        df = fit.df_residual if family.estimates_dispersion and not request.robust else None
        wald = Wald(request.conf_level, df, with_ratios=self._model.ratio_name is not None)
        effects = read_effects(fit.effects, wald, fit.terms, fit.kept)
        if not fit.effects:  # a receipt of version 0.1
            effects["covariance_hidden"] = bool((np.isnan(fit.predictions[1]) & ~np.isnan(fit.predictions[0])).any())
        return GlmResult(
            analysis="glm",
            formula=request.formula,
            family=family.name,
            link=family.link.name,
            robust=request.robust,
            clustered=self._estimation.clustered,
            ratio_name=self._model.ratio_name,
            conf_level=request.conf_level,
            coefficients=wald.coefficients(*fit.table),
            n=fit.n,
            deviance=fit.deviances[0],
            df_residual=fit.df_residual,
            null_deviance=finite(fit.deviances[1]),
            df_null=fit.df_residual + fit.df_dropped[1],
            aic=finite(fit.aic),
            dispersion=finite(fit.dispersion),
            theta=finite(fit.theta),
            theta_std_error=finite(fit.theta_error),
            iterations=fit.iterations,
            tests=list(self._tests(fit)),
            predictions=list(self._predictions(fit, wald)),
            concordance=read_concordance(released),
            calibration=calibration.read_calibration(released, edges, Wald(request.conf_level)),
            **_marginal_fields(standardised, wald),
            **effects,
        )

    def _tests(self, fit: GlmEstimates) -> Iterator[TermTest]:
        """As drop1(fit, test = "LRT")."""
        if not self._tested:
            return
        from scipy import special  # slow to load

        full = fit.deviances[0]
        smaller, factors = fit.deviances[2:], fit.inflation or [1.0] * len(self._tested)
        for term, deviance, df, factor in zip(self._tested, smaller, fit.df_dropped[2:], factors, strict=True):
            with np.errstate(all="ignore"):
                gaussian = isinstance(self._model.response.family, Gaussian)
                statistic = np.maximum(
                    fit.n * np.log(deviance / full) if gaussian else (deviance - full) / fit.dispersion, 0
                )
                statistic /= factor
            p_value = finite(special.chdtrc(df, statistic)) if df and math.isfinite(statistic) else None
            yield TermTest(
                term=term.label, df=df, deviance=finite(deviance), statistic=finite(statistic), p_value=p_value
            )

    def _predictions(self, fit: GlmEstimates, wald: Wald) -> Iterator[Prediction]:
        """Intervals are symmetric on the scale of the link."""
        family, critical = self._model.response.family, wald.critical
        plain = family.linear and not (self.request.robust or self._model.weights)
        for values, eta, error in zip(self.request.predict, *fit.predictions, strict=True):
            with np.errstate(all="ignore"):
                mean, low, high = family.link.inverse(eta + np.array([0, -critical * error, critical * error]))[0]
            if family.link.name == "inverse":
                low, high = high, low if low > 0 else math.inf
            margin = critical * math.sqrt(error**2 + fit.dispersion) if plain else math.nan
            numbers = {
                "estimate": mean,
                "conf_low": low,
                "conf_high": high,
                "linear_predictor": eta,
                "std_error": error,
            }
            numbers |= {"prediction_low": eta - margin, "prediction_high": eta + margin}
            yield Prediction(values=values, **{name: finite(value) for name, value in numbers.items()})


def _marginal_fields(standardised: Sequence[marginal.Standardised], wald: Wald) -> dict[str, Any]:
    means, effects, plain = [], [], wald._replace(with_ratios=False)
    for name, levels, (own, differences, log_ratios) in standardised:
        means += [
            MarginalMean(variable=name, level=level, **row) for level, row in zip(levels, plain.rows(*own), strict=True)
        ]
        rows = zip(levels, plain.rows(*differences), wald._replace(with_ratios=True).rows(*log_ratios), strict=True)
        for level, difference, ratio in itertools.islice(rows, 1, None):
            term = name if tuple(levels) == ("0", "1") else name + level
            effects.append(MarginalEffect(term=term, **ratio | difference))
    return {"marginal_means": means or None, "marginal_effects": effects or None}


def _category_model(plan: Plan, request: GlmRequest) -> ProportionalOdds | MultinomialLogit | None:
    if request.family not in ("ordinal", "multinomial"):
        return None
    lacking = {"robust", "cluster", "tests", "predict", "marginal", "concordance", "calibration"} | (
        {"link"} if request.link != "logit" else set()
    )
    if request.family == "multinomial":
        lacking |= EffectsRequest.model_fields.keys() - Request.model_fields.keys()
    for name in sorted(name for name in lacking if getattr(request, name)):
        raise InvalidRequest(f"The {request.family} family does not take `{name}`. Leave it out.")
    if request.family == "ordinal":
        return ProportionalOdds(plan, request.formula, request.weights, request)
    return MultinomialLogit(plan, request.formula, request.weights)


def _of_categories(request: GlmRequest, outcome: Split, levels: Sequence[int], **estimates: Any) -> GlmResult:
    fit, wald = LikelihoodEstimates(**estimates), Wald(request.conf_level, with_ratios=True)
    names, fields = [outcome.levels[at] for at in levels], read_effects(fit.effects, wald, fit.terms, fit.kept)
    equations = [wald.coefficients(fit.terms, fit.kept, each) for each in fit.coefficients]
    if request.family == "ordinal":
        cuts = list(map("|".join, itertools.pairwise(names)))
        thresholds = Wald(request.conf_level).coefficients(cuts, np.arange(len(cuts)), fit.further)
        fields |= {"coefficients": equations[0], "thresholds": thresholds}
    else:
        rows = ((name, each) for name, own in zip(names[1:], equations, strict=True) for each in own)
        coefficients = [OutcomeCoefficient(outcome=name, **dict(each)) for name, each in rows]
        fields |= {"coefficients": coefficients, "reference_outcome": names[0]}
    parameters = len(equations) * len(fit.kept) + fit.further.shape[1]
    return GlmResult(
        **request.model_dump(include={"analysis", "formula", "family", "robust", "conf_level"}),
        **dict.fromkeys(("null_deviance", "dispersion", "theta", "theta_std_error")),
        link="logit",
        clustered=False,
        ratio_name="Odds ratio",
        n=fit.n,
        deviance=fit.deviance,
        df_residual=fit.n - parameters,
        df_null=fit.n - len(names) + 1,
        aic=fit.deviance + 2 * parameters,
        iterations=fit.iterations,
        tests=[],
        predictions=[],
        **fields,
    )


ANALYSIS = Glm
