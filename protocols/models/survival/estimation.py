"""A Cox model from its guards to its estimates."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.errors import FitError, InvalidRequest, Refused
from protocols.formula.factors import Quantity
from protocols.formula.terms import Term
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Partition, Population
from protocols.job.site import Site
from protocols.models.basis import Basis, likely_cause, whitened_basis
from protocols.models.curvature import Curvature, Matrix
from protocols.models.effects.estimands import Effects, Estimands
from protocols.models.effects.guard import CovarianceGuard
from protocols.models.effects.request import EffectsRequest
from protocols.models.elimination import eliminate
from protocols.models.families import Binomial
from protocols.models.groups import Crossing
from protocols.models.model import Admitted, Model
from protocols.models.noise import count_noise, most_rows
from protocols.models.objective import FitFailure, Point
from protocols.models.optimiser import Evaluation, Fit, evaluate, maximise, take_round
from protocols.models.response import Response
from protocols.models.survival.follow_up import FollowUp, crossed
from protocols.models.survival.likelihood import PartialLikelihood
from protocols.models.survival.pooled import PooledRiskSets
from protocols.models.survival.sample import Coordinates
from protocols.models.survival.spells import Spells
from protocols.sharing.encoding import counts, flags

TiesName = Literal["efron", "breslow"]
_NO_INFORMATION, _LITTLE_INFORMATION = 1e-10, 1e-8  # for each event, in coordinates of unit variance


class CoxEstimates(NamedTuple):
    """All that the analyst gets of a fit, the same at every party."""

    terms: Sequence[str]
    kept: Integers
    """The positions in `terms` of the columns that are not aliased."""
    coefficients: Floats
    """Two rows: estimates and standard errors."""
    n: int
    events: int
    log_likelihoods: Floats
    """With no effects, and at the estimates."""
    tests: Floats
    """The likelihood-ratio, Wald and score statistics."""
    iterations: int
    robust: bool
    effects: Sequence[Any] = ()
    """An `Effects`."""

    @property
    def table(self) -> tuple[Sequence[str], Integers, Floats]:
        return self.terms, self.kept, self.coefficients


class CoxEstimation(Part):
    """The guards are those of a logistic model for the event, with a term for the strata."""

    # What the parties know of a fit beyond its estimates
    solution: Floats
    """The coefficients of the coordinates."""
    basis: Basis
    """The coordinates are its last ones, after those of the strata."""
    curvature: Curvature
    """At the estimate."""
    middle: tuple[Matrix, int] | None
    """Of the sandwich, if the errors are robust."""
    to_model: Floats
    """Turns the coefficients of the coordinates into those of the columns that are not aliased."""
    terms: Sequence[Term]
    """Of those columns."""
    mean_weight: float
    """The sites divide their weights by it."""
    inflation: Floats
    """The factor by which any noise inflates the variance of each estimate."""

    def __init__(
        self,
        plan: Plan,
        outcome: str | FollowUp,
        ties: TiesName,
        weights: str | Quantity | None = None,
        robust: bool | None = None,
        *,
        by_site: bool = False,
        effects: EffectsRequest | None = None,
        whole_covariance: bool = False,
        population: Population | None = None,
        crossings: Iterable[Crossing] = (),
        likelihood: Callable[[Model, FollowUp, Partition], PartialLikelihood] | None = None,
    ) -> None:
        """
        - `robust`: as in R, the default is whether some weight is not a whole number.
        - `whole_covariance`: the result needs it, whatever the `effects` do.
        - `likelihood` makes a partial likelihood other than Cox's own.

        See `Model` for the rest.
        """
        super().__init__(plan)
        read = plan.expressions
        follow_up = FollowUp(plan, outcome, by_site=by_site) if isinstance(outcome, str) else outcome
        self.follow_up, self._robust, formula = follow_up, robust, follow_up.formula
        if not formula.terms:
            raise InvalidRequest("The formula has nothing to estimate. Add a term, or use `kaplan_meier`.")
        self.estimands = Estimands(effects, formula, intercept=False) if effects else None
        self._needs_all = whole_covariance or bool(self.estimands and self.estimands.need_all)
        strata = []
        if follow_up.strata:
            whole = crossed(follow_up.strata)
            strata.append(dataclasses.replace(whole, label=f"strata({whole.label})", logical=False))
            follow_up.check_slots(len(whole.levels), "strata")
        self._strata_terms = [Term((each,)) for each in strata]
        # The baseline hazard takes the place of an intercept, whatever the formula says.
        terms, factors = (*self._strata_terms, *formula.terms), (*formula.factors, *follow_up.times, *strata)
        self.model = Model(
            plan,
            dataclasses.replace(formula, intercept=True, terms=terms, factors=factors),
            # Under the log link, a site at which everyone has the event still counts as bearing on the estimates.
            Response(follow_up.event_node, read, Binomial, "log"),
            read.quantity(read.parse(weights)) if isinstance(weights, str) else weights,
            population=population,
            crossings=crossings,
            stratified=follow_up.by_site,
            covariance_within=() if self._needs_all else None,
            timed=True,
            robust=weights is not None if robust is None else robust,
        )
        self._guard = CovarianceGuard(self.model)
        own = functools.partial(PartialLikelihood if follow_up.by_site else PooledRiskSets, efron=ties == "efron")
        self.strata = Partition(self.model.population, tuple(strata))
        self.spells = Spells(plan, follow_up, self.model.population)
        """Its check comes before the model's history is recorded."""
        self.likelihood = (likelihood or own)(self.model, follow_up, self.strata)

    @site_step
    def count_events(self, site: Site) -> Shares:
        population, weights = self.model.population, self.model.weights
        fractional = weights is not None and any(
            site.rows.map(lambda block: bool((weights.values(block) % 1).any()), site.people.mask(population))
        )
        with_event = self.follow_up.with_event(population)
        events = site.people.row_count(with_event)
        return {
            "events": counts(events + count_noise(site, "events", with_event)),
            "some": flags(events),
            "fractional": flags(fractional),
        }

    async def fit(self, party: Party, admitted: Admitted) -> CoxEstimates:
        pooled = await party.sum(self.count_events)
        (events,) = await party.open("pooled count", pooled["events"])
        robust = bool((await pooled.any("fractional")).any()) if self._robust is None else self._robust
        events = min(max(events, 1), admitted.n)
        if not (await pooled.any("some")).any():
            raise FitError("Nobody in the analysis has the event, so there is nothing to fit. Widen `where`.")
        model, first = self.model, 1 + sum(column.term in self._strata_terms for column in self.model.columns)
        basis, null = await self._start(party, admitted, first, events, robust=robust)
        kept, reach = basis.kept[basis.kept >= first], basis.reach[basis.kept >= first]
        fit = Fit(self.likelihood, 0, null.at, null.at)
        await take_round(party, [fit], [null])
        await maximise(party, self.likelihood, [fit])
        if fit.failure:
            culprit = likely_cause(model, kept, self.to_model @ fit.runaway, reach)
            raise FitError(
                f"The fit {fit.failure.value}. The likely cause is {culprit}, whose coefficient may be infinite, as "
                "when a level has no events or a variable predicts their order. Drop that term, or merge its levels."
            )
        self.curvature, self.terms = fit.last.curvature(party), [model.columns[at].term for at in kept]
        self.solution, self.basis = fit.best, basis

        if self.estimands:
            hidden = self._needs_all and not await self._guard.allows(party, admitted)
            self.estimands.aim(model, admitted, basis, kept, hidden=hidden)
        coefficients, tests, effects = await self._summarise(party, fit, robust=robust)
        self.inflation = admitted.inflation[kept]
        coefficients[1] *= np.sqrt(self.inflation)
        tests /= self.inflation.mean()  # the first-order correction of Rao and Scott (1981)
        levels = np.array([null.deviance, fit.deviance]) * -self.mean_weight / 2
        own_numbers = np.concatenate([coefficients.ravel(), levels, tests])
        scales = np.concatenate([np.tile(coefficients[1], 2), np.ones(5)])
        agreed = await party.agree(own_numbers, 1e-7 * (abs(own_numbers) + scales))
        return CoxEstimates(
            terms=[column.name for column in model.columns[first:]],
            kept=kept - first,
            coefficients=agreed[:-5].reshape(2, -1),
            n=admitted.n,
            events=events,
            log_likelihoods=agreed[-5:-3],
            tests=agreed[-3:],
            iterations=fit.rounds - 1,
            robust=robust,
            effects=effects,
        )

    async def _start(
        self, party: Party, admitted: Admitted, first: int, events: int, *, robust: bool
    ) -> tuple[Basis, Evaluation]:
        """The basis, which starts with the strata, and the likelihood with no effects.

        As in R, a column that varies only outside the risk sets is aliased. The first round finds those.
        """
        aliased: list[int] = []
        aliases = []
        party.progress("Fitting, round 1")
        while True:
            basis = whitened_basis(self.model, admitted.moments, aliased)
            own = basis.kept >= first
            if not own.any():
                raise FitError(
                    "No term of the model varies among the people at risk within a stratum. "
                    "Change the terms or the strata."
                )
            # The strata come first among the columns, so whitening centres the others within them.
            assert basis.whitening is not None
            whitening, people = basis.whitening[own], most_rows(admitted.n, party.approximation)
            self.mean_weight = basis.total_weight / admitted.n if self.model.weights else 1.0
            coordinates = Coordinates(basis.kept, basis.centre, whitening, self.mean_weight, basis.means[1])
            await self.likelihood.start(party, coordinates, people, robust=robust, secret=admitted.moments.secret)
            (null,) = await evaluate(party, self.likelihood, [Point(0, np.zeros(own.sum()), True)])
            if isinstance(null, FitFailure):
                raise Refused(
                    "The fit's working weights rest on one person or a few (max_dominance). "
                    "Look for an extreme offset, weight or covariate, and transform or exclude it.",
                    rule="max_dominance",
                )
            assert null.information is not None
            information = await null.secret.capped(_LITTLE_INFORMATION * events) if null.secret else null.information
            informed, _, relations, _ = eliminate(information, np.full(own.sum(), _NO_INFORMATION * events))
            aliases += [basis.aliases, relations @ whitening @ np.eye(len(self.model.columns))[basis.kept]]
            if len(informed) == own.sum():
                self.to_model = whitening[:, own].T
                return dataclasses.replace(basis, aliases=np.vstack(aliases)), null
            aliased += np.delete(basis.kept[own], informed).tolist()

    async def _summarise(self, party: Party, fit: Fit, *, robust: bool) -> tuple[Floats, Floats, Effects]:
        """Estimates and errors, the three tests of the whole model, and whatever else was asked."""
        curvature = self.curvature
        middle = await curvature.take_middle(await self.likelihood.residual_products(party)) if robust else None
        self.middle = middle
        weight = 1.0 if robust else self.mean_weight  # a sandwich is the same however the weights are scaled
        tests = [
            self.mean_weight * max(fit.first.deviance - fit.deviance, 0),
            weight * await curvature.wald(fit.best, middle),
            self.mean_weight * fit.first.fall,
        ]
        errors = await curvature.errors(self.to_model, middle) / weight**0.5
        effects = Effects()
        if self.estimands:
            effects = await self.estimands.estimate(party, self.to_model, fit.best, curvature, middle, 1 / weight)
        return np.array([self.to_model @ fit.best, errors]), np.array(tests), effects
