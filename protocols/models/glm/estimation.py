"""A generalised linear model from its guards to its estimates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.errors import FitError, InvalidRequest
from protocols.formula.terms import Term
from protocols.job.analysis import Plan
from protocols.job.party import Party
from protocols.job.people import Population
from protocols.models.basis import Basis, choose_bases
from protocols.models.curvature import Curvature, correlations_of
from protocols.models.effects.estimands import Effects, Estimands
from protocols.models.effects.guard import CovarianceGuard
from protocols.models.elimination import invert
from protocols.models.families import Gaussian
from protocols.models.glm.final_round import NO_PAIRS, FinalRound, FinalSums
from protocols.models.glm.profiles import Profiles
from protocols.models.glm.request import Specification
from protocols.models.glm.scoring import GlmObjective
from protocols.models.glm.tally import Trial
from protocols.models.groups import Crossing
from protocols.models.model import Admitted, Model
from protocols.models.optimiser import Fit

SUMS_FOR_TESTS = 500_000
_NO_VARIANCE = 1e-12


class GlmEstimates(NamedTuple):
    """All that the analyst gets of a fit, the same at every party. NaN stands for what is undefined or hidden."""

    terms: Sequence[str]
    kept: Integers
    """The positions in `terms` of the columns that are not aliased."""
    coefficients: Floats
    """Two rows: estimates and standard errors."""
    predictions: Floats
    """Likewise, on the scale of the link."""
    n: int
    df_residual: int
    deviances: Floats
    """Of the model, of its null model, and of the model without each tested term."""
    df_dropped: Sequence[int]
    """How many coefficients each of those lacks."""
    aic: float
    dispersion: float
    theta: float
    theta_error: float
    iterations: int
    inflation: Sequence[float] = ()
    """If there is noise: the factor by which it inflates each tested term's statistic."""
    effects: Sequence[Any] = ()
    """An `Effects`."""

    @property
    def table(self) -> tuple[Sequence[str], Integers, Floats]:
        return self.terms, self.kept, self.coefficients


class GlmEstimation:
    solution: Floats
    """At the parties, after `fit`: the coefficients of the basis."""
    basis: Basis
    covariance_hidden: bool

    def __init__(
        self,
        plan: Plan,
        specification: Specification,
        *,
        robust: bool = False,
        cluster: bool | None = None,
        tested: Sequence[Term] = (),
        profiles: Profiles | None = None,
        estimands: Estimands | None = None,
        population: Population | None = None,
        crossings: Iterable[Crossing] = (),
        coefficients_only: bool = False,
        with_covariance: bool = False,
    ) -> None:
        """
        - `cluster`: robust errors take a person's rows together. The default is to, where people have several.
        - `coefficients_only` spares the sums that only AIC would need.
        - `with_covariance`: `errors` will be asked for.

        See `Model` for the rest.
        """
        if cluster and not (robust and plan.codebook.several_rows):
            raise InvalidRequest(
                "Clustering by person needs `robust`, and a codebook with several_rows. Set those, or drop `cluster`."
            )
        self.clustered = robust and plan.codebook.several_rows and cluster is not False
        self.specification, self._robust, self._tested, self._profiles = specification, robust, tested, profiles
        response = specification.response
        self._family, self._estimands = response.family, estimands
        self._needs_all = with_covariance or profiles is not None or bool(estimands and estimands.need_all)
        classes = (*response.splits, *filter(None, [response.success])) if robust else ()
        self.model = Model(
            plan,
            specification.formula,
            response,
            specification.weights,
            stratified=specification.stratified,
            population=population,
            tested=tested,
            crossings=crossings,
            robust=robust,
            covariance_within=classes if self._needs_all else None,
        )
        self._guard = CovarianceGuard(self.model)
        self._objective = GlmObjective(self.model, self._family)
        self._closing = FinalRound(
            self.model,
            response,
            self._objective,
            with_pearson=not (coefficients_only and robust),
            with_likelihood=not coefficients_only,
            clustered=self.clustered,
        )

    def fitted(self, solution: Floats) -> Trial:
        """At a site, after `fit`."""
        return self._objective.trial(0, solution)

    async def run(self, party: Party) -> GlmEstimates:
        return await self.fit(party, await self.model.admit(party))

    async def fit(self, party: Party, admitted: Admitted) -> GlmEstimates:
        model, bases = self.model, self._bases(admitted)
        fits = await self._objective.fit(party, bases, admitted)
        fit, basis = fits[0], bases[0]
        self.solution, self.basis = fit.best, basis

        hidden = self.covariance_hidden = self._needs_all and not await self._guard.allows(party, admitted)
        estimands, aimed, pairs = self._estimands, basis.to_model[:0], NO_PAIRS
        if estimands:
            estimands.aim(model, admitted, basis, basis.kept, hidden=hidden)
            aimed, pairs = estimands.weights @ basis.to_model, estimands.pairs

        # Each estimate is a row of `targets` times the coefficients: first the model's own, then the predictions.
        rows, offsets, estimable = self._prediction_rows(basis)
        targets = np.vstack([basis.to_model, rows])
        with_error = np.append(np.ones(len(basis.kept), np.bool_), estimable & (not hidden))
        wanted = np.vstack([aimed, targets[with_error]])
        errors, correlations, closed = await self._unscaled_errors(party, fit, wanted, pairs, admitted.n)
        df_residual = admitted.n - len(basis.kept) - admitted.strata
        dispersion = self._dispersion(fit, closed, df_residual)
        self._fitted = fit, admitted, dispersion
        table = np.full((2, len(targets)), math.nan)
        table[0] = targets @ fit.best + np.append(np.zeros(len(basis.kept)), np.where(estimable, offsets, math.nan))
        errors *= 1 if self._robust else math.sqrt(dispersion)
        effects, (own_errors, errors) = Effects(hidden=hidden), np.split(errors, [len(aimed)])
        if estimands:
            effects = await estimands.release(party, basis.to_model, fit.best, own_errors, correlations)
        inflation = admitted.inflation
        errors *= np.sqrt(np.append(inflation[basis.kept], np.full(len(rows), inflation.max())))[with_error]
        table[1, with_error] = np.where(errors > 0, errors, math.nan)  # with no spread, a test would be 0/0

        search, theta = self._objective.theta_search, self._objective.theta
        theta_error = theta * math.sqrt(inflation.max() / search.step.diagonal[-1]) if search else math.nan
        own = np.append(table, [self._aic(fit, closed, admitted, basis.total_weight), theta_error])
        sizes = np.append([abs(targets) @ abs(fit.best), table[1]], [admitted.n, 0])
        agreed = await party.agree(own, 1e-7 * np.nan_to_num(sizes + abs(own)))
        coefficients, predictions = np.split(agreed[:-2].reshape(2, -1), [len(basis.kept)], axis=1)
        return GlmEstimates(
            terms=[column.name for column in model.columns[model.first :]],
            kept=basis.kept - model.first,
            coefficients=coefficients,
            predictions=predictions,
            n=admitted.n,
            df_residual=df_residual,
            deviances=np.array(list(map(_deviance, fits))),
            df_dropped=[len(basis.kept) - len(each.kept) for each in bases],
            aic=agreed[-2],
            dispersion=dispersion,
            theta=theta,
            theta_error=agreed[-1],
            iterations=(search or fit).rounds,
            inflation=[
                float(inflation[[column.term == term for column in model.columns]].max(initial=1))
                for term in self._tested
                if party.approximation.estimates
            ],
            effects=effects,
        )

    async def errors(self, party: Party, targets: Floats) -> Floats:
        """After `fit`, unless the covariance is hidden: those of combinations of the `solution`."""
        fit, admitted, dispersion = self._fitted
        errors, *_ = await self._unscaled_errors(party, fit, targets, NO_PAIRS, admitted.n)
        return errors * math.sqrt((1 if self._robust else dispersion) * admitted.inflation.max())

    @property
    def deviance(self) -> float:
        """After `fit`."""
        return self._fitted[0].deviance

    def curvature(self, party: Party) -> Curvature:
        """After `fit`, at the `solution`."""
        fit = self._fitted[0]
        return fit.last.secret or Curvature(party, fit.last.score, fit.curvature)

    def _bases(self, admitted: Admitted) -> list[Basis]:
        model = self.model
        if len(self._tested) > (most := SUMS_FOR_TESTS // math.comb(len(model.columns) + 2, 2)):
            raise InvalidRequest(f"A model of this size can test {most} terms at a time. Name them in `tests`.")
        dropped = [(), model.formula.terms, *([term] for term in self._tested)]
        bases = choose_bases(model, admitted.moments, dropped)
        if not len(bases[0].kept):
            same = "the same for everyone at a site" if model.stratified else "zero for everyone"
            raise FitError(f"Every column of the model is {same}. Change the formula, or widen `where`.")
        return bases

    def _prediction_rows(self, basis: Basis) -> tuple[Floats, Floats, Bools]:
        if self._profiles is None:
            return np.zeros((0, len(basis.kept))), np.zeros(0), np.zeros(0, np.bool_)
        rows, offsets, seen = self._profiles.rows(self.model)
        return basis.transform(rows), offsets, seen & basis.estimable(rows)

    async def _unscaled_errors(
        self, party: Party, fit: Fit, targets: Floats, pairs: Integers, n: int
    ) -> tuple[Floats, Floats, FinalSums]:
        """Standard errors for a dispersion of one, or robust ones, and the correlations of `pairs` of targets."""
        curvature, exact = fit.last.secret, fit.last.exact
        covariance = np.zeros(0) if curvature else invert(fit.curvature)
        errors = (
            await curvature.errors(targets) if curvature else np.sqrt(((targets @ covariance) * targets).sum(axis=1))
        )
        # In units of the model's own errors, the variances have an ordinary size whatever the columns' scales.
        targets = targets / np.where(errors > 0, errors, 1)[:, None]
        if not self._robust or exact:
            if curvature:
                correlations = await curvature.correlations(targets, pairs)
            else:
                paired = targets[: pairs.max(initial=0) + 1]
                correlations = (paired @ covariance @ paired.T)[tuple(pairs)]
            return (
                errors * (not self._robust),
                correlations,
                await self._closing.run(party, fit.best, targets[:0], exact),
            )
        if curvature:
            closed = await self._closing.run(party, fit.best, targets[:0])
            middle = await curvature.take_middle(await self._closing.middle(party, fit.best))
            variances = (await curvature.errors(targets, middle)) ** 2
            correlations = await curvature.correlations(targets, pairs, middle)
        else:
            influences = await party.agree(targets @ covariance, 1e-7 * np.sqrt(np.diag(covariance)))
            closed = await self._closing.run(party, fit.best, influences, pairs=pairs)
            variances, correlations = closed.variances, correlations_of(closed.variances, closed.covariances, pairs)
        # An estimate can rest only on people with no residuals, as in a level where everyone has the same outcome.
        varying = variances > _NO_VARIANCE * fit.deviance / n
        return errors * np.sqrt(np.where(varying, variances, 0)), correlations * varying[pairs].all(axis=0), closed

    def _dispersion(self, fit: Fit, closed: FinalSums, df_residual: int) -> float:
        if not self._family.estimates_dispersion:
            return 1.0
        pearson = _deviance(fit) if isinstance(self._family, Gaussian) or fit.last.exact else closed.pearson
        return float(pearson / df_residual) if df_residual > 0 else math.nan

    def _aic(self, fit: Fit, closed: FinalSums, admitted: Admitted, total_weight: float) -> float:
        penalty = 2 * (len(fit.best) + admitted.strata)
        if search := self._objective.theta_search:
            return search.deviance + penalty + 2
        if not self._family.has_likelihood:
            return math.nan
        return self._family.misfit(_deviance(fit), closed.likelihood_part, admitted.n, total_weight) + penalty


def _deviance(fit: Fit) -> float:
    if not fit.converged:
        return math.nan
    return 0.0 if fit.last.exact else max(fit.deviance, 0.0)
