"""Where a fit starts, from the pooled moments alone.

If the linear predictor is normal, Stein's lemma makes a model's slopes a multiple of the least-squares slopes
(Brillinger, 1982), and the multiple and the intercept solve two equations (Erdogdu, Bayati and Dicker, 2016). A sum of
several terms is nearly normal, so this saves a round or two.

The same lemma gives the log likelihood's third derivatives, from the moments and a few means of the link's derivatives.
With those, the first step is Chebyshev's and not Newton's, which often saves another round. Where the columns are far
from normal the correction is no better than none, but it is only as large as the error of Newton's step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from protocols.arrays import Floats
from protocols.errors import FitError
from protocols.models.basis import Basis
from protocols.models.elimination import combine, dot, solve
from protocols.models.families import Family

_STEPS, _STEPS_OF_LEVEL = 12, 3
_NODES = np.linspace(-7, 7, 29)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_LARGEST_GROWTH = 3.0  # of the multiple. Near separation, the equations have no root.
# With a rarer outcome or a wider η, a few people in a tail matter more than the bell of the distribution.
_RAREST, _LARGEST_VARIANCE = 0.1, 2.0
_SHIFTS = np.linspace(-0.2, 0.2, 5)  # of η, for derivatives by differences
_LARGEST_CORRECTION = 0.1  # as a share of the step


def starting_points(family: Family, bases: Sequence[Basis]) -> Floats:
    """Two rows, with the bases side by side: a guess at the estimate, and the point with no effects."""
    mean, mean_offset = bases[0].means
    tangent = family.tangent(mean)
    if tangent is None:
        if mean < 0:
            raise FitError("The mean of the response is negative, which a log link cannot fit. Change the link.")
        raise FitError("Everyone in the analysis has the same outcome, so there is nothing to fit. Widen `where`.")
    # One scoring step from the point with no effects gives these.
    levels, multiples = np.repeat([tangent], len(bases), axis=0).T
    if not family.link.has_units:
        levels, multiples = _under_normality(family, mean, levels, multiples, np.array([b.variances for b in bases]).T)
    guesses, flats = [], []
    for basis, level, multiple in zip(bases, levels, multiples, strict=True):
        constant, response, offset = basis.regressions
        guesses.append(constant * (level - mean_offset) + response * multiple - offset)
        if basis.wide and basis.gram is not None and basis.kept[0] == 0 and not family.link.has_units:
            _bend_levels(family, basis, guesses[-1], level, multiple)
        flats.append(constant * (tangent[0] - mean_offset))
    return np.array([np.concatenate(guesses), np.concatenate(flats)])


def _bend_levels(family: Family, basis: Basis, guess: Floats, level: float, multiple: float) -> None:
    """Least squares give each level's mean, so the widest term's effects can follow the link, and not its tangent."""
    assert basis.gram is not None
    run, mean = basis.wide[0], basis.means[0]
    shares = basis.gram[0, run] / basis.total_weight
    gaps = np.append(0, basis.regressions[1, run]) - basis.regressions[1, run] @ shares
    between = np.append(1 - shares.sum(), shares) @ gaps**2
    variance = min(max(multiple**2 * (basis.variances[0] - between), 0) + max(basis.variances[1], 0), _LARGEST_VARIANCE)
    etas = level + np.linspace(-2, 2, 81)
    means = family.link.inverse(etas[:, None] + variance**0.5 * _NODES)[0] @ _WEIGHTS
    bends = np.interp(mean + gaps, means, etas) - (level + multiple * gaps)
    guess[0] += bends[0]
    guess[run] += bends[1:] - bends[0]


def _under_normality(
    family: Family, mean: float, levels: Floats, multiples: Floats, variances: Floats
) -> tuple[Floats, Floats]:
    """The mean of η and the multiple c for which E μ(η) is the mean response, and c · E μ′(η) is 1."""
    largest = multiples * _LARGEST_GROWTH
    common = min(abs(mean - pole) for pole in family.link.poles) > _RAREST
    variances[0] *= common & (multiples**2 * variances[0] < _LARGEST_VARIANCE)
    variances[1] *= (variances[1] > 0) & (variances[1] < _LARGEST_VARIANCE)
    for _ in range(_STEPS if variances.any() else 0):
        deviations = np.sqrt(multiples**2 * variances[0] + variances[1])
        # The level settles first. If both moved at once, they would swing ever wider under a log link.
        for _ in range(_STEPS_OF_LEVEL):
            etas = levels[:, None] + deviations[:, None] * _NODES
            means, slopes = (each @ _WEIGHTS for each in family.link.inverse(etas))
            levels = levels + (mean - means) / slopes
        multiples = np.minimum(1 / slopes, largest)
    return levels, multiples


def weight_derivatives(family: Family, basis: Basis, start: Floats) -> Floats:
    """The means of the working weight's first four derivatives in η, over its own mean, or else zeros."""
    if basis.gram is None or not basis.kept.size or basis.kept[0] or not family.canonical or family.link.has_units:
        return np.zeros(len(_SHIFTS) - 1)
    products = basis.gram @ start / basis.total_weight
    variance = max(start @ products - products[0] ** 2, 0) + max(basis.variances[1], 0)
    etas = products[0] + basis.means[1] + _SHIFTS[:, None] + min(variance, 2 * _LARGEST_VARIANCE) ** 0.5 * _NODES
    weights = family.link.inverse(etas)[1] @ _WEIGHTS
    taylor = np.polynomial.polynomial.polyfit(_SHIFTS, weights / weights[len(_SHIFTS) // 2], len(_SHIFTS) - 1)
    return np.asarray(taylor[1:] * np.cumprod(np.arange(1, len(_SHIFTS))))


def chebyshev_step(basis: Basis, derivatives: Floats, start: Floats, newton: Floats, information: Floats) -> Floats:
    """Newton's step leaves a score of −½ Σ w′(η) δ² z, where δ is a row's change in η. This step removes that too."""
    if basis.gram is None or not derivatives.any():
        return newton
    moments = basis.gram / basis.total_weight
    means, level = moments[0], dot(moments[0], newton)
    # The covariances of z with η and with δ, then that of δ with η, and the mean square of δ.
    with_eta, with_step = (combine(each, moments) - means * dot(means, each) for each in (start, newton))
    along, square = dot(with_eta, newton), dot(with_step, newton) + level * level
    plain, tilted = (
        dot(derivatives[at : at + 3], np.array([square, 2 * level * along, along * along])) for at in (0, 1)
    )
    left = means * plain + with_eta * tilted + with_step * 2 * (derivatives[0] * level + derivatives[1] * along)
    if (correction := solve(information, left * information[0, 0] / -2)) is None:
        return newton
    for run in basis.wide:
        # An indicator is far from normal: each level's own change bends with the link.
        effects = np.append(0, newton[run]) - dot(means[run], newton[run])
        squares = effects * effects
        bends = derivatives[0] / -2 * (squares - dot(np.append(1 - math.fsum(means[run]), means[run]), squares))
        correction[0] += bends[0]
        correction[run] += bends[1:] - bends[0]
    size, whole = (dot(combine(each, information), each) for each in (correction, newton))
    return newton + correction if size < _LARGEST_CORRECTION * _LARGEST_CORRECTION * whole else newton
