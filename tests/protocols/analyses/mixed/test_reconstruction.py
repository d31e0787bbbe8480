"""Tries to rebuild the sites from one linear fit with `(1 | site)`, in plain NumPy.

The attacker knows one site, the pooled moments, and perhaps every site's size and the moments within sites, which fits
with strata(site) give. A *twin* is another consortium that fits all this, and the answer to within one standard
deviation of its noise. A site is hidden if a twin moves its total by as much as `min_outside` people's values would.
"""

import numpy as np
import pytest
from scipy import optimize

from protocols.analyses.mixed import blur

PEOPLE = 3
SIZES = [600, 1100, 480, 370, 290, 220, 170, 130, 100, 800, 75]
"""The attacker's is the first."""


class Attacker:
    def __init__(self, sizes, coefficients, noise, *, with_other_answers, knows_sizes=True, seed=0, spread=0.1):
        rng = np.random.default_rng(seed)
        sites = [rng.normal(size=(n, coefficients)) + spread * rng.normal(size=coefficients) for n in sizes]
        self.sizes, self.means = np.array(sizes, float), np.array([each.mean(0) for each in sites])
        self.within = np.pad(sum((each - each.mean(0)).T @ (each - each.mean(0)) for each in sites), (1, 0))
        self.with_other_answers, self.knows_sizes = with_other_answers, knows_sizes
        self.between = self.moments(self.means, self.sizes)
        self.ratio = optimize.brentq(lambda ratio: self.answer(self.sizes, self.means, ratio)[0], 1e-7, 100)
        self.truth = self.answer(self.sizes, self.means, self.ratio)
        deviance = max(2 * noise, blur.DEVIANCE_NOISE)
        errors = np.exp(self.truth[1 + coefficients : -2] / 2)
        self.noise = np.r_[noise, noise * errors, [noise / 2] * coefficients, deviance, deviance]

    @staticmethod
    def moments(means, weights):
        rows = np.concatenate([np.ones((*weights.shape, 1)), means], -1)
        return (rows * weights[..., None]).swapaxes(-1, -2) @ rows

    def answer(self, sizes, means, ratio):
        """REML's score in its standard deviations, estimates, log variances, and the two parts of the deviance."""
        weights = sizes / (1 + ratio * sizes)
        within = self.within + (0 if self.with_other_answers else self.between - self.moments(means, sizes))
        whole, squares = within + self.moments(means, weights), self.moments(means, weights**2)
        inverse = np.linalg.inv(whole[..., :-1, :-1])
        estimates = (inverse @ whole[..., :-1, -1:])[..., 0]
        both = np.concatenate([-estimates, np.ones((*estimates.shape[:-1], 1))], -1)
        residual, pulls = (np.einsum("...i,...ij,...j", both, each, both) for each in (whole, squares))
        df = self.sizes.sum() - estimates.shape[-1]
        score = weights.sum(-1) - df * pulls / residual - (inverse * squares[..., :-1, :-1]).sum((-1, -2))
        penalty = np.log1p(ratio * sizes).sum(-1) - np.linalg.slogdet(inverse)[1]
        parts = [(score / np.sqrt(2 * (weights**2).sum(-1)))[..., None], estimates, np.log(inverse.diagonal(0, -1, -2))]
        return np.concatenate([*parts, df * np.log(residual)[..., None], penalty[..., None]], -1)

    def misfits(self, changes, site, shift, of_size=False):
        """In units of the noise. The changes are in each other site's log size and means."""
        changes = np.pad(changes.reshape(len(changes), len(self.sizes) - 1, -1), ((0, 0), (1, 0), (0, 0)))
        sizes = self.sizes * np.exp(changes[..., 0].clip(-3, 3) * (not self.knows_sizes))
        means = self.means + changes[..., 1:] / np.sqrt(self.sizes)[:, None]
        known = (self.moments(means, sizes) - self.between)[:, : None if self.with_other_answers else 1]
        moved = (sizes - self.sizes)[:, site] if of_size else (means - self.means)[:, site, -1] * self.sizes[site]
        answer = (self.answer(sizes, means, self.ratio) - self.truth) / self.noise
        return np.c_[known.reshape(len(sizes), -1) * 1e4, answer, (moved - shift) * 100]

    def has_twin(self, *aim):
        """By Levenberg and Marquardt's method, corrected for each step's bend. The equations tighten by stages."""
        size = self.means[1:].size + len(self.sizes) - 1
        for start in range(3):
            at = np.random.default_rng(start).normal(size=size) * 0.3 * start
            stages = [1e-9, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
            for _ in range(80):
                misfit, *nearby = self.misfits(np.vstack([at, at + 1e-6 * np.eye(size)]), *aim)
                if abs(misfit).max() < 1:
                    return True
                slopes = np.nan_to_num(nearby - misfit).T / 1e-6
                weights = 1 / np.maximum(np.linalg.norm(slopes, axis=1) * stages[-1], 1)
                if abs(misfit * weights).max() < 0.5 and stages[1:]:
                    stages.pop()
                    continue
                left, values, right = np.linalg.svd(slopes * weights[:, None], full_matrices=False)
                damped = values / (values**2 + values[0] ** 2 * 0.1 ** np.arange(1, 13)[:, None])
                trials = at - damped * (misfit * weights @ left) @ right
                trials = np.vstack([trials, trials - damped * (self.misfits(trials, *aim) * weights @ left) @ right])
                at = trials[np.nan_to_num(((self.misfits(trials, *aim) * weights) ** 2).sum(1), nan=np.inf).argmin()]
        return False

    def exposed(self, people=PEOPLE, of_size=False):
        """The sizes of the sites that are not hidden."""
        with np.errstate(all="ignore"):
            return [
                size
                for site, size in enumerate(self.sizes[1:], 1)
                if not any(self.has_twin(site, sign * people**0.5, of_size) for sign in (1, -1))
            ]


@pytest.mark.parametrize(("coefficients", "needed"), [(1, 10), (2, 9), (3, 9), (5, 10), (7, 11), (30, 19)])
def test_the_sites_that_a_sharp_answer_needs(coefficients, needed):
    found = [blur.sites_for_a_sharp_answer(coefficients, with_history=each) for each in (False, True)]
    assert found == [6, needed]


@pytest.mark.parametrize("spread", [0.1, 0.3])
@pytest.mark.parametrize("coefficients", [1, 3, pytest.param(7, marks=pytest.mark.long)])
@pytest.mark.parametrize("history", [False, True])
def test_a_sharp_answer_hides_each_of_enough_sites(coefficients, history, spread):
    sizes = SIZES[: blur.sites_for_a_sharp_answer(coefficients, with_history=history)]
    options = {"with_other_answers": history, "spread": spread}
    assert Attacker(sizes, coefficients, blur.SHARP, knows_sizes=history, **options).exposed() == []
    assert Attacker(sizes, coefficients, blur.SHARP, knows_sizes=False, **options).exposed(of_size=True) == []


@pytest.mark.parametrize(
    ("sizes", "coefficients", "others"),
    [
        (SIZES[:4], 3, False),
        (SIZES[:6], 3, True),
        ([600, 1100, 480, *[200] * 7], 3, True),
        ([600, 1100, *[200] * 7], 1, False),
    ],
    ids=["four", "six", "equal sizes", "one apart"],
)
def test_only_a_rough_answer_hides_the_largest_of_these_sites(sizes, coefficients, others):
    sharp, rough = (
        Attacker(sizes, coefficients, each, with_other_answers=others, spread=0.2) for each in (blur.SHARP, blur.ROUGH)
    )
    assert max(sizes) in sharp.exposed()
    assert rough.exposed() == []


@pytest.mark.parametrize("coefficients", [1, 3])
@pytest.mark.parametrize("sites", blur.ANSWERS)
def test_the_mean_of_all_the_rough_answers_on_an_outcome_hides_each_site(sites, coefficients):
    free = blur.ANSWERS[sites]
    worth = sum(min(free / number, 1) ** 2 for number in range(1, free * blur.MOST_GROWTH + 1))
    assert Attacker(SIZES[:sites], coefficients, blur.ROUGH / worth**0.5, with_other_answers=True).exposed() == []
