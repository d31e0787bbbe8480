"""What every model of clusters does: its guards, its rounds, and its table of coefficients.

The parameters are the coefficients, and then those of the correlation. The information multiplies values from different
rows of a cluster, and the guards on a model know only of overlaps within a row. So every step is taken in secret. A
round opens a few sums over everybody, from which the parties complete the score and information of the correlation.
"""

from __future__ import annotations

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.consortium.policy import Policy
from protocols.disclosure.concentration import not_one
from protocols.disclosure.groups import group_sizes, unsafe
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.errors import FitError, InvalidRequest, Refused, SmpcError
from protocols.job.analysis import Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.people import Group
from protocols.job.site import Site
from protocols.models import openings
from protocols.models.basis import Basis, choose_bases, likely_cause
from protocols.models.clusters.guard import VERDICT, ClusterGuard
from protocols.models.clusters.rows import Clusters, Grouping, SiteClusters
from protocols.models.curvature import Anchor, Curvature, Matrix
from protocols.models.effects.estimands import Estimands
from protocols.models.effects.guard import CovarianceGuard
from protocols.models.effects.request import EffectsRequest
from protocols.models.glm.predictor import Predictor
from protocols.models.glm.request import Specification
from protocols.models.model import Admitted, Model, people_of
from protocols.models.objective import DominanceSums, FitFailure, Objective, Point, PooledTally, Tally
from protocols.models.optimiser import Fit, maximise
from protocols.sharing.encoding import REALS, reals, to_fixed
from protocols.sharing.moments import upper

COLUMNS = 100
OPENS = openings.MODEL | {
    VERDICT: "Whether the clusters are few, which of their sizes are rare, and whether they lie within sites.",
    "Newton's step": "Each round's step, and the fall in deviance that it promises.",
    "verdict: ranges": "Whether the arithmetic kept its ranges, and a round's information is near the last one's.",
    "errors and tests": "The result's errors and tests, and the correlations in a tested term.",
}


class ClusterSums(NamedTuple):
    deviance: Floats
    score: Floats
    information: Floats
    further: Floats
    """For `complete`."""
    spreads: Floats
    """From `ClusterRows.spreads`."""


class ClusterEstimates(NamedTuple):
    """All that the analyst gets of the coefficients, the same at every party."""

    terms: Sequence[str]
    kept: Integers
    coefficients: Floats
    """Two rows: estimates and standard errors."""
    effects: Sequence[Any]
    n: int
    iterations: int


class ClusterModel(Objective):
    secret, observed = True, False
    tolerance, longest_movement = 1e-6, 3.0
    other_causes = ""
    """Of a fit that fails, besides a term that separates the outcomes."""
    clusters: SiteClusters
    """At a site."""
    constant = 0.0
    """At a site: the part of its deviance that no parameter changes."""

    def __init__(
        self, plan: Plan, request: EffectsRequest, model: Specification, grouping: Grouping, *, robust: bool
    ) -> None:
        super().__init__(plan)
        if model.stratified:
            raise InvalidRequest(f"{request.analysis} does not take strata(site). Drop it, or use glm.")
        formula, response = model.formula, model.response
        self.family, self.grouping, self.anchor = response.family, grouping, Anchor()
        self.estimands = Estimands(request, formula, intercept=formula.intercept)
        classes = (*response.splits, *filter(None, [response.success]))
        population = people_of(plan, formula, response, model.weights)
        self.model = Model(
            plan,
            formula,
            response,
            model.weights,
            population=population.needing(grouping.factor) if grouping.factor else population,
            robust=robust,
            covariance_within=classes if self.estimands.need_all else None,
        )
        self._cluster_guard, self._covariance_guard = ClusterGuard(self.model, grouping), CovarianceGuard(self.model)
        self._history = History(plan, self.claims, adds_noise=True)

    @abstractmethod
    def summing(self, point: Point) -> Callable[[Clusters], ClusterSums]:
        """At a site: a function that holds no rows. The sums are not finite if the point is out of range."""

    @abstractmethod
    def nothing(self, point: Point) -> ClusterSums:
        """Zeros of the same shapes."""

    @abstractmethod
    async def complete(self, party: Party, point: Point, pooled: Pooled) -> tuple[Floats, float, Floats]:
        """What to add to the score, the deviance and the information of a round that has passed its guards."""

    def claims(self, small: Sequence[Bools], exposed: bool, blurred: Sequence[str] = ()) -> Iterator[Claim]:
        """If the answer is to be `blurred`, that names the variables of its outcome."""
        model, everyone = self.model, Group(self.model.population)
        for claim in model.claims(small):
            yield claim
            if self.grouping.of_sites and not blurred:
                yield dataclasses.replace(claim, kind="by site")
        if factor := self.grouping.factor:
            yield Claim(everyone, factor.variables)
        if exposed and not self.grouping.of_sites:
            yield Claim(everyone, model.response.variables, intricate=True)

    def floors(self, policy: Policy, point: Point) -> Floats:
        return np.full(self.nothing(point).spreads.shape[1], not_one(policy))

    def withholds(self, point: Point) -> bool:
        return True

    # At a site

    def read(self, basis: Sequence[Any], *random: Any) -> None:
        """`random` are the last arguments of `SiteClusters`."""
        guard, predictor = self._cluster_guard, Predictor(self.model, *basis)
        self.clusters = SiteClusters(self.model, self.grouping, guard.census, predictor, guard.kept_rows, *random)

    def tally(self, points: Sequence[Point]) -> list[Tally]:
        (point,) = points
        sums = ClusterSums(*self.clusters.total(self.summing(point), self.nothing(point)))
        sums = sums._replace(deviance=sums.deviance + self.constant)
        wild = not all((abs(each) < math.ldexp(1, REALS.integer_bits - 1)).all() for each in sums)
        sums = self.nothing(point) if wild else sums
        self._further, (totals, squares) = sums.further, sums.spreads
        guarded = DominanceSums(totals, squares / totals, lambda: squares / self.model.leeway)
        return [Tally(float(sums.deviance), sums.score, sums.information, guarded, wild)]

    @site_step
    def add_up_clusters(self, site: Site, points: Sequence[Any]) -> Shares:
        return self.add_up(site, points) | {"further": reals(self._further)}

    @site_step
    def count_overlaps(self, site: Site, size: int) -> Shares:
        """The clusters in which two columns both vary. Only there is their product no sum within rows."""
        by_person = self.grouping.by_person

        def overlaps(each: Clusters) -> list[Floats]:
            high, low = each.add_up(lambda rows: [rows.peaks(rows.columns), rows.peaks(-rows.columns)], 2, np.maximum)
            varying = high > -low
            return [varying * (1.0 if by_person else each.sizes) @ varying.T]

        (total,) = self.clusters.total(overlaps, [np.zeros((size, size))])
        return {"sizes": group_sizes(site.policy, upper(total).astype(np.int64))}

    # At the parties

    async def admit(self, party: Party, *, correlated: bool = True) -> tuple[Admitted, Basis]:
        model = self.model
        await model.screen(party)
        if len(model.columns) > COLUMNS:
            raise InvalidRequest(f"This model can have {COLUMNS} coefficients. Merge levels, or drop interactions.")
        pooled = await model.check(party)
        exposed = correlated and await self._cluster_guard.exposed(party)
        await self._history.record(
            party,
            small=model.screened.small,
            exposed=exposed,
            blurred=sorted(model.outcome) * self._cluster_guard.blurred,
        )
        if exposed and self.grouping.by_person and party.approximation.estimates:
            await self._cluster_guard.hide_rare_sizes(party)
        admitted = await model.open(party, pooled)
        (basis,) = choose_bases(model, admitted.moments, [()])
        if not len(basis.kept):
            raise FitError("Every column of the model is zero for everyone. Change the formula, or widen `where`.")
        return admitted, basis

    async def pool(self, party: Party, points: Sequence[Point]) -> list[PooledTally | FitFailure]:
        pooled = await party.sum(self.add_up_clusters, points=points)
        (failure,), (point,) = await self.guard(party, pooled, points), points
        if failure:
            return [failure]
        score, deviance, information = await self.complete(party, point, pooled)
        own = np.concatenate([score, [deviance], information[self.entries(point)]])
        added = await party.agree(own, 1e-9 * (1 + abs(own).max()))
        return [PooledTally(pooled["sums"] + to_fixed(added, REALS.fraction_bits))]

    async def converge(self, party: Party, basis: Basis, start: Floats, flat: Floats) -> Fit:
        fit = Fit(self, 0, start, flat)
        await maximise(party, self, [fit])
        if fit.failure:
            raise self.explain(fit.failure, basis, fit.runaway if fit.rounds else None)
        return fit

    def explain(self, failure: FitFailure, basis: Basis, direction: Floats | None) -> SmpcError:
        if failure is FitFailure.CONCENTRATED and (direction is None or self.family.linear):
            return Refused(
                "The fit's weights or residuals rest on one person or a few (max_dominance). "
                "Look for an extreme offset or outcome, and transform or exclude it.",
                rule="max_dominance",
            )
        cause = ""
        if direction is not None and not self.family.linear:
            culprit = likely_cause(self.model, basis.kept, basis.to_model @ direction[: len(basis.kept)], basis.reach)
            cause = f" If {culprit} predicts the outcome perfectly for some people, drop it or merge its levels."
        return FitError(f"The fit {failure.value}.{cause} {self.other_causes}")

    async def estimates(
        self,
        party: Party,
        admitted: Admitted,
        basis: Basis,
        fit: Fit,
        curvature: Curvature,
        middle: tuple[Matrix, int] | None = None,
        unit: float = 1.0,
    ) -> ClusterEstimates:
        """The fit's coefficients are in this `unit` of the response."""
        table = await self.table(party, admitted.inflation, basis, fit.best, curvature, middle, unit)
        hidden = self.estimands.need_all and not await self._may_show_covariance(party, admitted, len(basis.kept))
        self.estimands.aim(self.model, admitted, basis, basis.kept, hidden=hidden)
        to_model = _to_model(basis, curvature, unit)
        effects = await self.estimands.estimate(party, to_model, fit.best[: to_model.shape[1]], curvature, middle)
        return self.with_table(table, basis, effects, admitted.n, fit.rounds)

    async def table(
        self,
        party: Party,
        inflation: Floats,
        basis: Basis,
        at: Floats,
        curvature: Curvature,
        middle: tuple[Matrix, int] | None = None,
        unit: float = 1.0,
    ) -> Floats:
        to_model, solution = _to_model(basis, curvature, unit), at[: len(curvature.exponents)]
        errors = await curvature.errors(to_model, middle) * np.sqrt(inflation[basis.kept])
        table = np.array([to_model @ solution, np.where(errors > 0, errors, math.nan)])
        return await party.agree(table, 1e-7 * (abs(to_model) @ abs(solution) + errors))

    def with_table(self, table: Floats, basis: Basis, effects: Sequence[Any], n: int, rounds: int) -> ClusterEstimates:
        terms = [column.name for column in self.model.columns[self.model.first :]]
        return ClusterEstimates(terms, basis.kept - self.model.first, table, effects, n, rounds)

    async def _may_show_covariance(self, party: Party, admitted: Admitted, size: int) -> bool:
        if not await self._covariance_guard.allows(party, admitted):
            return False
        return not (await unsafe(party, (await party.sum(self.count_overlaps, size=size))["sizes"])).any()


def _to_model(basis: Basis, curvature: Curvature, unit: float) -> Floats:
    return np.pad(basis.to_model * unit, ((0, 0), (0, len(curvature.exponents) - len(basis.kept))))
