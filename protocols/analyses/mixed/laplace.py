"""A site's part in the likelihood of a mixed model, by Laplace's method, which is exact for a linear one.

In a cluster, η = Xβ + ZΛu, where u is standard normal and D = ΛΛ′ is the covariance of the random effects (Bates et
al., 2015). The site finds the most likely u of each cluster, which never leaves it. With the working weights W there,
and S = Z′WZ, the cluster's deviance is that of its rows, plus |u|², plus log det(I + Λ′SΛ). Its slope in β and D is
exact, and allows for how u and W move. Its information is that of the linear model with variance V = W⁻¹ + ZDZ′.

Small matrices have the clusters along their last axis. Whatever belongs to rows is in a function for `add_up`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.models.clusters.rows import ClusterRows, Clusters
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


def _working(
    family: Family, coefficients: Floats, effects: Floats, variance: float, rows: ClusterRows
) -> Sequence[Floats]:
    """Each row's η, residual, working weight and deviance."""
    eta = coefficients @ rows.columns + rows.offset + _along_z(rows, effects)
    return [eta, *(each * (rows.weights / variance) for each in family.working(eta, rows.response))]


def _along_z(rows: ClusterRows, effects: Floats) -> Floats:
    return np.asarray((rows.random_columns * rows.to_rows(effects)).sum(axis=0))


def _sums_for_a_step(working: Callable[[ClusterRows], Sequence[Floats]], rows: ClusterRows) -> Sequence[Floats]:
    (_, residuals, weights, deviances), z = rows.once(working), rows.random_columns
    return [rows.sums(each) for each in (z[:, None] * (z * weights), z * residuals, deviances)]


class Laplace:
    """Some clusters at one point."""

    def __init__(
        self, clusters: Clusters, family: Family, coefficients: Floats, factor: Floats, variance: float
    ) -> None:
        """`factor` is Λ, and `variance` that of a linear model's residuals. The clusters may have a guess at each u."""
        self._clusters, self._family, size = clusters, family, len(factor)
        modes = np.zeros((size, len(clusters.sizes))) if clusters.modes is None else clusters.modes
        for _ in range(_MOST_STEPS):
            self._working = functools.partial(_working, family, coefficients, factor @ modes, variance)
            self._gram, pulls, deviances = clusters.add_up(functools.partial(_sums_for_a_step, self._working), 3)
            inner = np.einsum("ai,abm,bj->ijm", factor, self._gram, factor) + np.eye(size)[:, :, None]
            inverse, logarithms = _invert(inner)
            slope = factor.T @ pulls - modes
            step = _times(inverse, slope)
            self._change = factor @ step
            if family.linear:
                break
            longest = np.maximum((abs(self._change) * clusters.extents).sum(axis=0), 1e-300)  # bounds the change in η
            if not longest.max() > _SETTLED:
                break
            # A step of this length always gains, under a logit or log link (Sun and Tran-Dinh, 2019).
            modes = modes + step * (np.log1p(longest) / longest)
        else:
            logarithms += math.nan
        misfits = deviances + (modes * modes - slope * step).sum(axis=0)
        self.misfit, self.deviance = misfits @ clusters.copies, (misfits + logarithms) @ clusters.copies
        self.modes = modes + step
        self._spread = np.einsum("ai,ijm,bj->abm", factor, inverse, factor)  # of the random effects, given the data
        self._unexplained = np.eye(size)[:, :, None] - _times(self._gram, self._spread)
        self._precision = _times(self._unexplained, self._gram)  # Z′V⁻¹Z
        self.pulls = pulls - _times(self._gram, self._change)
        """The slope of each cluster's own log likelihood in its random effects."""

    def _rows(self) -> Callable[[ClusterRows], Sequence[Floats]]:
        """Gives each row's η, residual after the last step, and working weight."""
        working, change = self._working, self._change

        def terms(rows: ClusterRows) -> Sequence[Floats]:
            eta, residuals, weights, _ = rows.once(working)
            return eta, residuals - weights * _along_z(rows, change), weights

        return terms

    def scores(self) -> tuple[Floats, Floats]:
        """The slopes of the log likelihood in β, and in D."""
        clusters, family, spread, terms, working = (
            self._clusters,
            self._family,
            self._spread,
            self._rows(),
            self._working,
        )
        copies, pulls = clusters.copies, self.pulls

        def add_up(rows: ClusterRows) -> Sequence[Floats]:
            (eta, residuals, weights), z, totals = terms(rows), rows.random_columns, []
            if not family.linear:
                growth = -np.tanh(eta / 2) if isinstance(family, Binomial) else 1.0  # of log W
                bends = weights * growth * (_times(rows.to_rows(spread), z) * z).sum(axis=0) / 2
                residuals, totals = residuals - bends, [rows.sums(z * bends)]
            return *totals, rows.columns @ (residuals * rows.cluster_copies)

        *totals, score = clusters.add_up(add_up, int(not family.linear))
        in_covariance = (pulls * copies @ pulls.T - self._precision @ copies) / 2
        if totals:
            undone = _times(spread, totals[0]) * copies
            score += clusters.add_up(lambda rows: [rows.columns @ (rows.once(working)[2] * _along_z(rows, undone))], 0)[
                0
            ]
            across = _times(self._unexplained, totals[0]) * copies @ pulls.T
            in_covariance -= (across + across.T) / 2
        return score, in_covariance

    def spreads(self) -> Floats:
        """Of the squares of the residuals, of the columns unless the model is linear, and of the `pulls`."""
        terms, linear, pulls = self._rows(), self._family.linear, self.pulls

        def add_up(rows: ClusterRows) -> Sequence[Floats]:
            _, residuals, weights = terms(rows)
            parts = [] if linear else list(rows.columns**2 * weights)
            return [rows.spreads([residuals**2 / rows.row_copies, *parts], list(pulls[:, rows.present] ** 2))]

        return self._clusters.add_up(add_up, 0)[0]

    def information(self) -> Information:
        copies, working = self._clusters.copies, self._working

        def add_up(rows: ClusterRows) -> Sequence[Floats]:
            weighted = rows.columns * rows.once(working)[2]
            across = np.array([rows.sums(weighted * each) for each in rows.random_columns])
            return across, weighted * rows.cluster_copies @ rows.columns.T

        across, products = self._clusters.add_up(add_up, 1)
        explained = sum(one * copies @ other.T for one, other in zip(across, _times(self._spread, across), strict=True))
        rest, precision = _times(self._unexplained, across), self._precision
        return Information(
            products - explained,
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
