"""A site's part in the likelihood of a mixed model, by Laplace's method, which is exact for a linear one.

In a cluster, η = Xβ + ZΛu, where u is standard normal and D = ΛΛ′ is the covariance of the random effects (Bates et
al., 2015). The site finds the most likely u of each cluster, which never leaves it. With the working weights W there,
and S = Z′WZ, the cluster's deviance is that of its rows, plus |u|², plus log det(I + Λ′SΛ). Its slope in β and D is
exact, and allows for how u and W move. Its information is that of the linear model with variance V = W⁻¹ + ZDZ′.

Small matrices have the clusters along their last axis.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.models.clusters.rows import Clusters
from protocols.models.families import Binomial, Family

_SETTLED = 1e-10
_MOST_STEPS = 200


def _times(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ijm,j...m->i...m", left, right))


def _invert(matrices: Floats) -> tuple[Floats, Floats]:
    """Positive definite ones, by sweeping. With the logarithms of their determinants."""
    swept, logarithms = matrices.copy(), np.zeros(matrices.shape[-1])
    for at in range(len(swept)):
        pivot, row = swept[at, at].copy(), swept[at] / swept[at, at]
        swept -= swept[:, at, None] * row
        swept[at], swept[:, at] = row, row
        swept[at, at] = -1 / pivot
        logarithms += np.log(pivot)
    return -swept, logarithms


class Laplace:
    """Some clusters at one point."""

    def __init__(
        self, clusters: Clusters, family: Family, coefficients: Floats, factor: Floats, variance: float, modes: Floats
    ) -> None:
        """`factor` is Λ, `variance` that of a linear model's residuals, and `modes` a guess at each u."""
        self._clusters, self._family, z = clusters, family, clusters.random_columns
        fixed, prior = coefficients @ clusters.columns + clusters.offset, clusters.weights / variance
        scaled, products = factor.T @ z, z[:, None] * z
        for _ in range(_MOST_STEPS):
            self._eta = fixed + (scaled * clusters.to_rows(modes)).sum(axis=0)
            residuals, self.weights, deviances = (each * prior for each in family.working(self._eta, clusters.response))
            self._gram = clusters.sums(products * self.weights)
            inner = np.einsum("ai,abm,bj->ijm", factor, self._gram, factor) + np.eye(len(z))[:, :, None]
            inverse, logarithms = _invert(inner)
            slope = clusters.sums(scaled * residuals) - modes
            step = _times(inverse, slope)
            change = (scaled * clusters.to_rows(step)).sum(axis=0)
            if family.linear or not abs(change).max() > _SETTLED:
                break
            # A step of this length always gains, under a logit or log link (Sun and Tran-Dinh, 2019).
            longest = np.maximum(np.maximum.reduceat(abs(change), clusters.starts), 1e-300)
            modes = modes + step * (np.log1p(longest) / longest)
        else:
            logarithms += math.nan
        misfits = clusters.sums(deviances) + (modes * modes - slope * step).sum(axis=0)
        self.misfit, self.deviance = misfits @ clusters.copies, (misfits + logarithms) @ clusters.copies
        self.modes, self.residuals = modes + step, residuals - self.weights * change
        self._spread = np.einsum("ai,ijm,bj->abm", factor, inverse, factor)  # of the random effects, given the data
        self._unexplained = np.eye(len(z))[:, :, None] - _times(self._gram, self._spread)
        self._precision = _times(self._unexplained, self._gram)  # Z′V⁻¹Z
        self.pulls = clusters.sums(z * self.residuals)
        """The slope of each cluster's own log likelihood in its random effects."""

    def scores(self) -> tuple[Floats, Floats]:
        """The slopes of the log likelihood in β, and in D."""
        clusters, z, residuals = self._clusters, self._clusters.random_columns, self.residuals
        copies, pulls = clusters.copies, self.pulls
        in_covariance = (pulls * copies @ pulls.T - self._precision @ copies) / 2
        if not self._family.linear:
            growth = -np.tanh(self._eta / 2) if isinstance(self._family, Binomial) else 1.0  # of log W
            bends = self.weights * growth * (_times(clusters.to_rows(self._spread), z) * z).sum(axis=0) / 2
            totals = clusters.sums(z * bends)
            undone = (z * clusters.to_rows(_times(self._spread, totals))).sum(axis=0)
            residuals = residuals - bends + self.weights * undone
            across = _times(self._unexplained, totals) * copies @ pulls.T
            in_covariance -= (across + across.T) / 2
        return clusters.columns @ (residuals * clusters.to_rows(copies)), in_covariance

    def information(self) -> Information:
        clusters, copies, weighted = self._clusters, self._clusters.copies, self._clusters.columns * self.weights
        across = np.array([clusters.sums(weighted * each) for each in clusters.random_columns])
        explained = sum(one * copies @ other.T for one, other in zip(across, _times(self._spread, across), strict=True))
        rest, precision = _times(self._unexplained, across), self._precision
        return Information(
            weighted * clusters.to_rows(copies) @ clusters.columns.T - explained,
            np.tensordot(precision * copies, precision, (2, 2)).swapaxes(1, 2) / 2,
            precision @ copies,
            np.tensordot(rest * copies, rest, (2, 2)).swapaxes(1, 2),
            rest,
        )


class Information(NamedTuple):
    coefficients: Floats
    """X′V⁻¹X."""
    covariance: Floats
    """Between two entries of D."""
    with_scale: Floats
    """Between an entry of D, and the logarithm of a factor on all standard deviations."""
    falls: Floats
    """How fast `coefficients` falls with each entry of D."""
    crossed: Floats
    """Each cluster's Z′V⁻¹X."""

    def along(self, directions: Floats, rows: float | None) -> Floats:
        """For parameters that move D in these directions. With `rows`, the last also scales all standard deviations."""
        own = np.einsum("kab,abcd,lcd->kl", directions, self.covariance, directions)
        if rows is not None:
            mixed = np.tensordot(directions, self.with_scale)
            own[-1] += mixed
            own[:, -1] += mixed
            own[-1, -1] += 2 * rows
        return np.asarray(own)
