"""A site's sums for one fit in one round of Fisher scoring."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.consortium.policy import Policy
from protocols.disclosure.concentration import not_a_few, not_one
from protocols.job.people import Partition
from protocols.models.column_moments import level_totals
from protocols.models.design import EvaluatedBlock, Members
from protocols.models.families import Family, NegativeBinomial
from protocols.models.glm.predictor import Outcomes, Predictor
from protocols.models.matrix import Matrix
from protocols.models.model import Model
from protocols.models.objective import DominanceSums, Tally
from protocols.sharing.encoding import REALS

_WEIGHTS, _DEVIANCE, _RESIDUALS = 0, 1, 2
_SPREADS = 3  # the weights, the deviance and the squared residuals
_THETA_SPREADS = 2  # the sizes of θ's score and information
_SMALLEST_DEVIANCE = 1e-5  # relative to the terms that cancel in it
# Residuals below these, on the scale of the link, are rounding. Only a linear fit converges to the last digit.
_LINEAR_ROUNDING, _ROUNDING = 2.0**-46, 1e-7


class _Sums(NamedTuple):
    score: Floats
    information: Floats
    """Only its diagonal, where the parties want no more."""
    columns: Floats
    """With strata(site), each column times the working weights."""
    on_theta: Floats
    """The score and the information."""
    spread: Floats
    """Sums, and the sums of the squares of each person's part."""
    levels: Floats
    heaviest: float

    @property
    def column_means(self) -> Floats:
        """Under the working weights. With strata(site), the site's intercept takes these out. Otherwise zero."""
        return np.asarray(self.columns / (self.spread[0, _WEIGHTS] or 1))

    def joined(self, other: _Sums) -> _Sums:
        sums = (np.add(one, another) for one, another in zip(self[:-1], other[:-1], strict=True))
        return _Sums._make([*sums, max(self.heaviest, other.heaviest)])


class Trial(NamedTuple):
    """A point to evaluate. It holds no rows."""

    predictor: Predictor
    family: Family
    coefficients: Floats
    intercept: float = 0.0
    """The site's own, with strata(site)."""
    levels: Sequence[Partition] = ()
    with_theta: bool = False
    with_information: bool = False

    def at(self, reading: EvaluatedBlock) -> tuple[Matrix, Outcomes]:
        matrix = self.predictor.matrix(reading)
        eta = self.predictor.eta(reading, matrix, self.coefficients, self.intercept)
        return matrix, self.predictor.outcomes(reading, eta)

    def without_noise(self) -> Trial:
        return self._replace(predictor=self.predictor.without_noise())

    def nothing(self) -> _Sums:
        size = len(self.coefficients)
        information = np.zeros((size, size) if self.with_information else size)
        spread = np.zeros((2, _SPREADS + _THETA_SPREADS * self.with_theta))
        levels = np.zeros((2, sum(partition.size for partition in self.levels)))
        return _Sums(np.zeros(size), information, np.zeros(size), np.zeros(2), spread, levels, 0.0)

    def add_up(self, reading: EvaluatedBlock) -> _Sums:
        matrix, outcomes = self.at(reading)
        residual, weight, deviance = outcomes.working(self.family)
        terms, on_theta = [weight, deviance, residual * residual], np.zeros(2)
        if self.with_theta:
            assert isinstance(self.family, NegativeBinomial)
            score, information, terms[_DEVIANCE] = outcomes.weigh(self.family.working_on_theta(*outcomes[:2]))
            on_theta += score.sum(), information.sum()
            terms += [abs(score), abs(information)]
        parts = list(map(reading.block.by_person, terms))
        score = matrix.sums(residual)
        columns = matrix.sums(weight) if self.predictor.stratified else np.zeros(len(score))
        return _Sums(
            score,
            matrix.gram(weight) if self.with_information else matrix.sums(weight, squared=True),
            columns,
            on_theta,
            np.array([[each.sum() for each in parts], [each @ each for each in parts]]),
            level_totals(self.levels, reading, weight),
            parts[_WEIGHTS].max(),
        )

    def squared_parts(self, about: Floats, reading: EvaluatedBlock) -> Floats:
        matrix, outcomes = self.at(reading)
        return matrix.squared_parts(reading.block, outcomes.working(self.family).weight, about)


def _add_up_each(trials: Sequence[Trial], reading: EvaluatedBlock) -> list[_Sums]:
    return [trial.add_up(reading) for trial in trials]


def add_up(members: Members, trials: Sequence[Trial]) -> list[_Sums]:
    """All from one reading of the rows."""
    totals = [trial.nothing() for trial in trials]
    size = min(trial.predictor.layout.block_rows() for trial in trials)
    for sums in members.map(functools.partial(_add_up_each, trials), size):
        totals = list(map(_Sums.joined, totals, sums))
    return totals


def tally(members: Members, trials: Sequence[Trial], leeway: float = 1.0) -> list[Tally]:
    tallies = [_tally(members, *each, leeway) for each in zip(trials, add_up(members, trials), strict=True)]
    if not trials[0].predictor.noise:
        return tallies
    plain = [trial.without_noise()._replace(with_information=trial.with_theta) for trial in trials]
    true = tally(members, plain, leeway)
    return [each._replace(guarded=own.guarded) for each, own in zip(tallies, true, strict=True)]


def tally_floors(
    policy: Policy, coefficients: int, with_theta: bool, levels: Sequence[Partition], could_be_tied: bool
) -> Floats:
    """For the spreads, the information's diagonal, and each level's weights."""
    count = _SPREADS + _THETA_SPREADS * with_theta + coefficients + sum(partition.size for partition in levels)
    floors = np.full(count, not_one(policy))
    if could_be_tied:
        # A stranger's leverage passes part of their residual to the others, so a floor near one would miss them.
        floors[:_SPREADS] = not_a_few(policy)
    floors[_WEIGHTS] = max((policy.min_count + 1) / 2, not_one(policy))
    return floors


def _tally(members: Members, trial: Trial, sums: _Sums, leeway: float = 1.0) -> Tally:
    predictor = trial.predictor
    wild = not all((abs(each) < math.ldexp(1, REALS.integer_bits - 1)).all() for each in (*sums[:4], sums.spread[0]))
    sums = trial.nothing() if wild else sums
    score, information, spread, levels = sums.score, sums.information, sums.spread.copy(), sums.levels
    if predictor.stratified:
        information = information - (np.outer if trial.with_information else np.multiply)(
            sums.columns, sums.column_means
        )
    diagonal = np.diag(information) if trial.with_information else information
    if trial.with_theta:
        score, information = np.append(score, sums.on_theta[0]), np.pad(information, (0, 1))
        information[-1, -1] = sums.on_theta[1]
    exact = bool(spread[0, _RESIDUALS] <= _rounding(trial) ** 2 * spread[1, _WEIGHTS])
    if exact:
        spread[:, [_DEVIANCE, _RESIDUALS]] = 0  # it does not matter who holds the rounding

    def squares() -> Floats:
        columns = np.zeros(predictor.size)
        if sums.heaviest:
            parts = functools.partial(trial.squared_parts, sums.column_means)
            columns = members.total(parts, predictor.layout.block_rows(), predictor.size)
        return np.concatenate([spread[1], columns / leeway, levels[1]])

    peaks = (
        spread[1] / spread[0],
        sums.heaviest * (predictor.extents + abs(sums.column_means)) ** 2,
        levels[1] / levels[0],
    )
    guarded = DominanceSums(np.concatenate([spread[0], diagonal, levels[0]]), np.concatenate(peaks), squares)
    return Tally(
        sums.spread[0, _DEVIANCE], score, information if trial.with_information else None, guarded, wild, exact
    )


def _rounding(trial: Trial) -> float:
    predictor, coefficients = trial.predictor, trial.coefficients
    if trial.family.linear:
        return _LINEAR_ROUNDING * predictor.largest_terms(coefficients)
    size = float(abs(coefficients) @ predictor.extents) + abs(trial.intercept)
    return _ROUNDING * (size if trial.family.link.has_units else 1)


def tally_from_moments(model: Model, trial: Trial) -> Tally | None:
    """A plain linear model needs no pass over the rows, unless its residuals are so small that it would lose digits."""
    predictor, survey = trial.predictor, model.survey
    if not trial.family.linear or trial.with_information or trial.levels or model.weights or model.total_offset:
        return None
    if model.stratified or model.noise or not model.informative:
        return None
    # Of z and the response, about the points that make the residual their combination by `signed`.
    used, signed = np.append(predictor.kept, len(model.columns)), np.append(-trial.coefficients, 1)
    shift = survey.centre[used] - np.append(predictor.layout.centre, 0)
    count, sums, gram = survey.gram[0, 0], survey.gram[0, used], survey.gram[np.ix_(used, used)]
    level, products = shift @ signed, gram @ signed
    residuals = sums @ signed + count * level
    deviance = signed @ products + level * (sums @ signed + residuals)
    if not deviance > _SMALLEST_DEVIANCE * (abs(signed) @ (np.sqrt(np.diag(gram)) + abs(shift) * count**0.5)) ** 2:
        return None
    score = (products + sums * level + shift * residuals)[:-1]
    diagonal = (np.diag(gram) + shift * (2 * sums + count * shift))[:-1]
    largest = (
        abs(signed) @ np.sqrt(survey.largest_squares(survey.centre)[used]) + abs(level) * survey.heaviest**0.5
    ) ** 2
    totals = np.array([count, deviance, deviance])
    spread = np.array([totals, totals * [survey.heaviest, largest, largest]])
    found = trial.nothing()._replace(score=score, information=diagonal, spread=spread, heaviest=survey.heaviest)
    own = _tally(model.members, trial, found)
    # These squares are only bounds, so the rows are read after all if a guard needs the true ones.
    guarded = own.guarded._replace(squares=lambda: tally(model.members, [trial])[0].guarded.squares())
    return own._replace(guarded=guarded, exact=False)
