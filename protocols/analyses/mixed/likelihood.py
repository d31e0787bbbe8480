"""A mixed model's parameters, and what some clusters add to a round. `estimation` describes them."""

from __future__ import annotations

import math

import numpy as np

from protocols.analyses.mixed.laplace import Laplace
from protocols.arrays import Bools, Floats
from protocols.models.clusters.estimation import ClusterSums
from protocols.models.clusters.rows import ClusterRows, Clusters
from protocols.models.families import Binomial, Family, Gaussian
from protocols.models.objective import Point

SCORING, SURVEY, OBSERVED = range(3)
"""The numbers of points: a round of the fit, the residuals' squares alone, and the observed information."""
_DIFFERENCE = 1e-5


class MixedLikelihood:
    """It holds no rows, and so can travel to a site's own workers."""

    unit = 1.0
    """Of a linear model's response."""

    def __init__(self, family: Family, free: Bools, *, reml: bool) -> None:
        """`free` tells which random effects are correlated."""
        self._family, self._linear, self._reml, self.free = family, family.linear, reml, free
        self.entries = np.nonzero(np.tril(free))
        self.further_size = len(self.entries[0]) + self._linear

    def split(self, at: Floats) -> tuple[Floats, Floats, float]:
        """β, Λ and σ²."""
        size, factor = len(at) - self.further_size, np.zeros(self.free.shape)
        factor[self.entries] = at[size : len(at) - self._linear]
        return at[:size], factor, float(np.exp(2 * at[-1])) if self._linear else 1.0

    def directions(self, factor: Floats) -> Floats:
        """How D moves with each further parameter. σ moves by scaling everything, and moving D back."""
        rows, columns = self.entries
        halves = np.eye(len(factor))[rows][:, :, None] * factor.T[columns][:, None, :]
        halves = np.concatenate([halves, -(factor @ factor.T)[None]]) if self._linear else halves
        return np.asarray(halves + halves.swapaxes(1, 2))

    def nothing(self, point: Point) -> ClusterSums:
        size, effects = len(point.at), len(self.free)
        fixed, pairs = size - self.further_size, effects * (effects + 1) // 2
        further = np.zeros(pairs + self._reml * (1 + pairs) * fixed**2)
        spreads = np.zeros((2, 1 + effects + fixed * (not self._linear)))
        return ClusterSums(np.zeros(()), np.zeros(size), np.zeros((size, size)), further, spreads)

    def constant(self, clusters: Clusters) -> float:
        """What turns the deviance into minus twice the log likelihood. NaN, unless counts are whole."""
        family = self._family
        if self._linear or (isinstance(family, Binomial) and family.binary):
            return 0.0

        def add_up(rows: ClusterRows) -> list[Floats]:
            response, weights, eta = rows.response, rows.prior_weights, np.zeros(len(rows.response))
            parts = family.likelihood_part(eta, response, weights, None)
            if isinstance(family, Binomial):
                whole = abs(response * weights - np.round(response * weights)) + abs(weights - np.round(weights)) < 1e-7
                parts = np.where(whole, parts - weights * family.working(eta, response).deviance, math.nan)
            return [parts @ rows.noise]

        return float(clusters.add_up(add_up, 0)[0])

    def design_information(self, clusters: Clusters, fixed: int) -> Floats:
        """What the design alone tells of the variances, and of that of the rows."""
        factor = np.eye(len(self.free))
        directions = np.concatenate([self.directions(factor)[: len(self.entries[0])], 0 * factor[None]])
        point = Laplace(clusters, Gaussian(False), np.zeros(fixed), factor, 1.0)
        return point.information().along(directions, float(clusters.copies @ clusters.sizes))

    def _scores(self, clusters: Clusters, at: Floats) -> tuple[Laplace, Floats, Floats]:
        """With the slope in D."""
        coefficients, factor, variance = self.split(at)
        found = Laplace(clusters, self._family, coefficients, factor, variance)
        own, slope = found.scores()
        score = np.append(own, np.tensordot(self.directions(factor), slope))
        score[-1] += (found.misfit - clusters.count) * self._linear
        return found, score, slope

    def sums(self, clusters: Clusters, point: Point, reach: Floats) -> ClusterSums:
        (found, score, slope), (coefficients, factor, variance) = (
            self._scores(clusters, point.at),
            self.split(point.at),
        )
        if math.isfinite(found.deviance) and not self._linear:
            clusters.modes = found.modes
        size, expected, information = len(coefficients), found.information(), self.nothing(point).information
        if point.number == OBSERVED:
            widths = _DIFFERENCE / reach
            for at, width in enumerate(widths):
                information[at] = (score - self._scores(clusters, point.at + width * np.eye(len(score))[at])[1]) / width
            information = (information + information.T) / 2
        else:
            information[:size, :size] = expected.coefficients
            information[size:, size:] = expected.along(
                self.directions(factor), clusters.count if self._linear else None
            )
        deviance = found.deviance
        if self._linear and point.number != SURVEY:
            deviance += clusters.count * np.log(2 * math.pi * variance * self.unit**2)
        pairs = np.triu_indices(len(factor))
        further = [slope[pairs], *[expected.coefficients.ravel(), expected.falls[pairs].ravel()] * self._reml]
        return ClusterSums(np.asarray(deviance), score, information, np.concatenate(further), found.spreads())
