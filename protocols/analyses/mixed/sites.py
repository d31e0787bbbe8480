"""Fits a random intercept for the site so that nobody sees more than the answer.

The optimiser's rounds would give sums at several variances, and so every site's size and means. Here the sites add up
at many variances side by side, and the parties find on shares the slope of the profile deviance at each. They open only
its signs, which follow from the estimate: first on a coarse scale, and then between two of its levels, where the slope
is a polynomial through a few nodes. The step in β is interpolated there too, and opened under the noise of `blur`.

A linear model needs one such step from the pooled fit. The others need a few, each with noise of its own that is
larger than its error. A last round at the estimate gives the errors and the likelihood.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from protocols.analyses.mixed import blur
from protocols.analyses.mixed.estimation import MixedModel, Variances
from protocols.analyses.mixed.formula import MixedFormula
from protocols.analyses.mixed.laplace import Laplace
from protocols.analyses.mixed.likelihood import OBSERVED, SCORING
from protocols.analyses.mixed.restricted import log_determinant
from protocols.arrays import Floats, Integers
from protocols.disclosure.concentration import not_one
from protocols.errors import FitError
from protocols.job.analysis import Plan, Request, Shares, site_step
from protocols.job.party import Party
from protocols.job.site import Site
from protocols.models.basis import Basis
from protocols.models.clusters.estimation import ClusterEstimates
from protocols.models.clusters.guard import no_consent
from protocols.models.curvature import SecretCurvature, half_exponent, open_floats
from protocols.models.effects.request import EffectsRequest
from protocols.models.glm.request import Specification
from protocols.models.glm.scoring import GlmObjective
from protocols.models.model import Admitted
from protocols.models.objective import FitFailure, Point
from protocols.mpc.comparison import is_negative
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.shared import Shared, concatenate, stack
from protocols.sharing.encoding import flags, reals, to_fixed
from protocols.sharing.moments import symmetric, upper

SIGNS, ESTIMATES = "verdict: variance of the sites", "estimates, with noise"
OPENS = {
    SIGNS: "Without the sites' consent: on which side of some values their variance lies.",
    ESTIMATES: "Without it: each step of the coefficients, the residual variance and the likelihood, all with noise.",
}
_LOWEST, _RATIO = 2.0**-10, 8.0
"""The variance at level 0, over the pooled fit's of a mean, and its ratio from one level to the next."""
_HIGHEST, _HIGHEST_IF_NOT_LINEAR = 2.0**14, 2.0**7
_NODES = (
    np.array([0, 31, 120, 256, 423, 601, 768, 904, 993, 1024]) / 1024
)  # Chebyshev's, as fractions that round alike anywhere
_CUTS = 32
_PRECISION, _CONDITION, _ACCURACY, _HIGH, _COMPARED = 80, 42, 30, 50, 40
_SLACK = 64  # by which a site's own effect may raise the information, unless the model is linear
_STEPS, _GAIN = 20, 32
_SLOPE, _FALL, _RESIDUAL = range(3)
"""The first columns of a profile. Then come the step, and its noise."""


class _BlurredCurvature(SecretCurvature):
    factors: Shared

    async def show(self, *parts: Shared) -> Floats:
        return await super().show(await self._algebra.product(concatenate(parts) * self.factors))


class SiteInterceptModel(MixedModel):
    """With every site's consent, it is an ordinary mixed model."""

    def __init__(
        self, plan: Plan, request: EffectsRequest, model: Specification, formula: MixedFormula, *, reml: bool
    ) -> None:
        super().__init__(plan, request, model, formula, reml=reml)
        self._pooled = GlmObjective(self.model, self.family)
        self._blur = blur.SiteBlur(self.model, self._history, linear=self._linear)
        self._cluster_guard.without_consent = self._admit_without_consent

    # At a site

    @site_step
    def add_up_levels(
        self, site: Site, at: Floats, variances: Floats, exponents: Integers, label: str, noise: float
    ) -> Shares:
        """Two matrices for each variance: the deviance as a quadratic in (−step, 1), and its fall with the log."""
        size, draws = len(at), self._blur.normals(label, len(at) + 1) * noise
        matrices, further = np.zeros((len(variances), 2, size + 1, size + 1)), np.zeros((len(variances), size + 1))
        spreads = np.zeros(
            (len(variances), *self.nothing(Point(0, np.pad(at, (0, self._further_size)), True)).spreads.shape)
        )
        scales = np.ldexp(1.0, -np.append(exponents, 0))
        for each in self.clusters.larger:  # one, unless the site has nobody
            for row, variance in enumerate(variances):
                found = Laplace(each, self.family, at, np.sqrt([[variance]]), 1.0)
                (score, slope), expected = found.scores(), found.information()
                each.modes = found.modes / math.sqrt(_RATIO) if math.isfinite(found.deviance) else 0 * found.modes
                whole = np.block([[expected.coefficients, score[:, None]], [score, found.misfit]])
                pulls = np.append(expected.crossed, found.pulls)
                falls = np.outer(pulls, pulls)
                falls[-1, -1] = 2 * slope.item() + expected.with_scale.item()
                matrices[row] = np.array([whole, falls * variance]) * np.outer(scales, scales)
                values, vectors = np.linalg.eigh(np.nan_to_num(matrices[row, 0, :-1, :-1]))
                further[row, :-1] = vectors * np.sqrt(abs(values)) @ vectors.T @ draws[:-1]
                further[row, -1] = variance * expected.with_scale.item() * (1 + math.sqrt(2) * draws[-1])
                spreads[row] = found.spreads()
        largest = 1 if self._linear else 1 / len(site.terms.sites)
        wild = not ((abs(matrices) < 2.0**_HIGH).all() and matrices[:, 0, :-1, :-1].trace(0, 1, 2).max() < largest)
        sums, (totals, squares) = (
            np.hstack([upper(matrices).reshape(len(further), -1), further]),
            spreads.swapaxes(0, 1),
        )
        return {"sums": reals(np.where(wild, 0, sums)), "out of range": flags(wild)} | self._concentration.declare(
            totals.ravel(), np.inf, lambda: squares.ravel() / self.model.leeway, not_one(site.policy)
        )

    # At the parties

    async def _admit_without_consent(self, party: Party) -> None:
        for name in sorted(EffectsRequest.model_fields.keys() - Request.model_fields.keys()):
            if getattr(self.plan.request, name):
                raise no_consent(f"With `{name}`, a random effect for site")
        await self._blur.admit(party)

    async def fit(self, party: Party, admitted: Admitted, basis: Basis) -> tuple[ClusterEstimates, Variances]:
        if not self._cluster_guard.blurred:
            return await super().fit(party, admitted, basis)
        noise, self._basis, self._n = await self._blur.choose(party, len(basis.kept)), basis, admitted.n
        (pooled,) = await self._pooled.fit(party, [basis], admitted)
        if self._linear:
            self.take_unit(party, math.nan if pooled.last.exact else pooled.deviance / admitted.n, pooled.best)
        # Scales come from the pooled fit, since one that came from any other round would be an equation.
        self._information = math.fsum(pooled.step.diagonal / self._reach**2)
        self._bound = 4 * self._information * (1 if self._linear else _SLACK * party.sites)
        self._df = admitted.n - len(basis.kept) * self._reml
        coefficients, ratio, variance, steps = await self._search(party, pooled.best / self._unit, noise)

        at = np.append(coefficients, [math.sqrt(ratio * variance), *[math.log(variance) / 2] * self._linear])
        at = await party.agree(at, 1e-9 * (1 + abs(at)))
        curvature, deviance = await self._close(
            party, at, math.ldexp(self._bound, 2 * int(half_exponent(1 / variance))), noise
        )
        inflated = admitted.inflation * (1 + noise * noise)
        table = await self.table(party, inflated, basis, at, curvature, unit=self._unit)
        if noise >= blur.ROUGH and not party.approximation.estimates:
            party.approximation = party.approximation._replace(affected=("estimates",))
        variances = await self._variances(party, basis, at, deviance)
        return self.with_table(table, basis, (), admitted.n, steps), variances._replace(blur=noise)

    async def _search(self, party: Party, at: Floats, final: float) -> tuple[Floats, float, float, int]:
        """The coefficients, the sites' variance over that of the residuals, the latter, and the steps taken."""
        size, noise, level = len(at), final if self._linear else max(final, blur.ROUGH), -1
        leftover = 4 * (size + 4)  # a step's noise leaves a fall of about its square for each coefficient
        near = 1 + leftover * noise * noise
        for steps in range(1, _STEPS + 1):
            level, ratio, found = await self._at_best_variance(party, at, level, f"step {steps}", noise)
            step, variance = found[3 : 3 + size], 1.0
            if self._linear:
                spread = np.array([max(2 * final, blur.DEVIANCE_NOISE) / self._df])
                factor = await self._blur.noise(party, "residuals", spread)
                variance = float((await self._open(party, found[_RESIDUAL, None], factor))[0]) / self._df
                if not variance > 2.0**-_ACCURACY:
                    raise self.explain(FitFailure.UNBOUNDED, self._basis, None)
            step = step.with_fraction_bits(step.fraction_bits + _COMPARED)
            step += (found[3 + size :] * int(math.ldexp(math.sqrt(variance), _COMPARED))).halved(_COMPARED)
            change = np.ldexp(await self._open(party, step), -self._exponents)
            if self._linear:
                return at + change, ratio, variance, steps
            (far,) = await self._negative(party, int(math.ldexp(near, _PRECISION)) - found[_FALL, None])
            movement = float((abs(change) * self._reach).max())
            at = at + change / max(movement, 1)
            if not far and movement <= 1:
                if noise == final:
                    return at, ratio, variance, steps
                near, noise = leftover * noise * noise, max(noise / _GAIN, final)
        raise self.explain(FitFailure.SLOW, self._basis, None)

    @property
    def _exponents(self) -> Integers:
        return half_exponent(self._reach**2) + half_exponent(self._bound)

    def _variance_at(self, level: float) -> float:
        return float(_LOWEST * _RATIO**level * len(self._reach) / self._information)

    async def _at_best_variance(
        self, party: Party, at: Floats, level: int, label: str, noise: float
    ) -> tuple[int, float, Shared]:
        """The level below it, the variance, and the profile there. It first looks above the given `level`, if any."""

        async def profile(variances: Sequence[float]) -> Shared:
            return await self._profile(party, at, np.array(variances), label, noise)

        async def last_fall(slopes: Shared) -> int:
            return int(np.flatnonzero(await self._negative(party, slopes)).max(initial=-1))

        guessed = level >= 0
        if not guessed:
            highest = _HIGHEST if self._linear else _HIGHEST_IF_NOT_LINEAR
            levels = int(np.frexp(highest / self._variance_at(0))[1]) // 3 + 2
            level = await last_fall((await profile([self._variance_at(each) for each in range(levels)]))[:, _SLOPE])
            if level == levels - 1:
                raise FitError(f"The variance of the sites has no finite estimate. {self.other_causes}")
            if level < 0:
                return level, 0.0, (await profile([0.0]))[0]
        table = await profile([self._variance_at(level + each) for each in _NODES])
        low, width = 0.0, 1.0
        while width > noise / _CUTS:
            cuts = low + width * np.arange(_CUTS + 1) / _CUTS
            last = await last_fall(await _interpolated(party, table[:, _SLOPE, None], cuts))
            if guessed and width == 1 and last in (-1, _CUTS):
                return await self._at_best_variance(party, at, -1, label, noise)
            low, width = cuts[min(max(last, 0), _CUTS - 1)], width / _CUTS
        best = low + width / 2
        return level, self._variance_at(level + best), (await _interpolated(party, table, np.array([best])))[0]

    async def _profile(self, party: Party, at: Floats, variances: Floats, label: str, noise: float) -> Shared:
        """A row for each variance. Its slope is in the variance's logarithm, and has a positive factor."""
        variances, size, fixed = (
            await party.agree(variances, 1e-9 * variances),
            len(at),
            FixedPoint(party.engine, _PRECISION),
        )
        pooled = await party.sum(
            self.add_up_levels, at=at, variances=variances, exponents=self._exponents, label=label, noise=noise
        )
        if (await pooled.any("out of range")).any():
            raise self.explain(FitFailure.OUT_OF_RANGE, self._basis, None)
        floors = np.tile(self.floors(party.policy, Point(0, np.pad(at, (0, self._further_size)), True)), len(variances))
        if await self._concentration.find_in(party, pooled, floors):
            raise self.explain(FitFailure.CONCENTRATED, self._basis, None)

        async def rounded(values: Any) -> Shared:
            return await fixed.rescale(values, _PRECISION, 2 * _HIGH)

        sums, places = await rounded(pooled["sums"]), symmetric(np.arange(math.comb(size + 2, 2)))
        whole, falls, further = sums[:, places], sums[:, places + places.max() + 1], sums[:, -size - 1 :]
        inverse, score = await fixed.invert(whole[:, :-1, :-1], _CONDITION, _ACCURACY), whole[:, :-1, -1]
        steps = await rounded(inverse @ concatenate([score[..., None], further[:, :-1, None]], 2))
        step = steps[..., 0]
        moved = concatenate([-step, step[:, :1] * 0 + (1 << _PRECISION)], 1)
        traces = (inverse * falls[:, :-1, :-1]).sum(2).sum(1)
        products = await rounded(
            concatenate([stack([(score * step).sum(1), traces]).T, (falls @ moved[..., None])[..., 0]], 1)
        )
        fall, costs, gains = (
            products[:, 0],
            further[:, -1] - products[:, 1] * int(self._reml),
            (products[:, 2:] * moved).sum(1),
        )
        residual = whole[:, -1, -1] - fall
        slopes = (
            residual * costs - gains * self._df if self._linear else costs.with_fraction_bits(2 * _PRECISION) - gains
        )
        checked = await fixed.finish(slopes, _PRECISION, 2 * _HIGH)
        return concatenate([stack([checked, fall, residual]).T, step, steps[..., 1]], 1)

    async def _negative(self, party: Party, values: Shared) -> Floats:
        coarse = await FixedPoint(party.engine, _PRECISION).rescale(values, _COMPARED, 2 * _HIGH)
        return await party.engine.reveal(SIGNS, await is_negative(party.engine, coarse, _COMPARED + _HIGH))

    async def _open(self, party: Party, values: Shared, noise: Shared | None = None) -> Floats:
        """`noise` is relative."""
        fixed = FixedPoint(party.engine, _PRECISION)
        blurred = values if noise is None else values * await _factors(party, noise)
        return await open_floats(party, ESTIMATES, await fixed.rescale(blurred, _COMPARED, 2 * _HIGH))

    async def _close(self, party: Party, at: Floats, bound: float, noise: float) -> tuple[SecretCurvature, float]:
        """The curvature and the deviance at the estimate. `bound` is above the information's trace."""
        point, size = Point(SCORING if self._linear else OBSERVED, at, informed=True), len(self._reach)
        pooled = await party.sum(self.add_up_clusters, points=[point])
        if failure := (await self.guard(party, pooled, [point]))[0]:
            raise self.explain(failure, self._basis, None)
        spreads = np.append(np.full(size, noise / 2), max(2 * noise, blur.DEVIANCE_NOISE))
        drawn, sums = await self._blur.noise(party, "errors", spreads), pooled["sums"]
        # Away from the maximum, the curvature in the variance is no guide to its error.
        used = size + (not self._linear and noise < blur.ROUGH and bool(at[size]))
        rows, columns = np.nonzero(self.entries(point))
        information = sums[len(at) + 1 :][(rows < used) & (columns < used)]
        entries = self.entries(point)[:used, :used]
        curvature = _BlurredCurvature(party, sums[:used], information, entries, self.reach(point)[:used])
        curvature.scale(bound)
        curvature.factors = await _factors(party, drawn[:size])
        if (await open_floats(party, "errors and tests", (await curvature.solve(self._n, with_fall=False))[-1:]))[
            0
        ] >= 1:
            raise self.explain(FitFailure.SINGULAR, self._basis, None)
        deviance = sums[len(at), None] + drawn[size:]
        if not self._reml:
            return curvature, float((await self._open(party, deviance))[0])
        matrix = pooled["further"][1:].reshape(2, size, size)[0]
        return curvature, await log_determinant(party, ESTIMATES, matrix, self._reach, bound, deviance)


async def _factors(party: Party, noise: Shared) -> Shared:
    return await FixedPoint(party.engine, _PRECISION).rescale(noise, _PRECISION, 2) + (1 << _PRECISION)


async def _interpolated(party: Party, table: Shared, places: Floats) -> Shared:
    """By Lagrange's formula, from a row for each node. A lone column gives a vector."""
    weights = [
        [math.prod((place - other) / (node - other) for other in _NODES if other != node) for node in _NODES]
        for place in places
    ]
    values = (to_fixed(np.array(weights), 60) @ table).halved(60)
    values = await FixedPoint(party.engine, _PRECISION).rescale(values, _PRECISION, 2 * _HIGH)
    return values[:, 0] if table.shape[1] == 1 else values


def has_only_site_intercepts(formula: MixedFormula) -> bool:
    return formula.grouping.of_sites and not any(each.terms for each in formula.random)
