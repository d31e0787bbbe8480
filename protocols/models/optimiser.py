"""Maximises an `Objective`, in as few rounds as it can, since each is a pass over every site's rows.

The basic step is Newton's, and one that overshoots or fails a guard is shortened. Three devices save work:

- With the observed information in every round, the step is stretched as in Halley's method. The first has no earlier
  round to go by, so the objective may correct it.
- With only the expected information, Fisher scoring converges linearly. The rest of the curvature is learnt from how
  the score changed, by the structured quasi-Newton method of Dennis, Martínez and Tapia (1989).
- Where the information is dear, it is asked for only at the start and the end, and BFGS updates it in between.

Where the score and the information could rest on a few people, Newton's step is found on shares. The parties then see
only the step, the deviance, the fall in it that the step promises, and the information's trace. Of the three devices,
only the second has a counterpart, which needs nothing but the steps (Anderson, 1965).

All of it is done in the arithmetic of `elimination`, so every party arrives at the same coefficients, bit for bit.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols import limits
from protocols.arrays import Bools, Floats
from protocols.job.party import Party
from protocols.models.curvature import Curvature, SecretCurvature
from protocols.models.elimination import combine, dot, eliminate, solve
from protocols.models.objective import FitFailure, Objective, Point, PooledTally, Step
from protocols.mpc.shared import Shared, concatenate, unflatten
from protocols.sharing.encoding import to_floats

_BELOW_ROUNDING = 1e-5  # a movement whose effect on the deviance can be lost in its rounding
_NEAR = 0.01
_BLOCKED_ROUNDS = 5
_QUICK_ROUNDS = 10
_REMEMBERED_POINTS = 8
_LONGEST_ACCELERATION = 20
_LARGEST_UPDATE = 2.0  # relative to the expected information
_LONGEST_NUISANCE_STEP = 1.5


class Evaluation(NamedTuple):
    """An objective at one point, as the parties know it. A quick round gives only the score."""

    at: Floats
    deviance: float
    score: Floats
    information: Floats | None
    exact: bool
    """Whether every residual is zero, but for rounding."""
    secret: SecretCurvature | None = None
    """If given, it has the coefficients' part, and `score` and `information` are only of any nuisances."""

    def curvature(self, party: Party) -> Curvature:
        assert self.information is not None
        return self.secret or Curvature(party, self.score, self.information)


async def evaluate(party: Party, objective: Objective, points: Sequence[Point]) -> list[Evaluation | FitFailure]:
    found: list[Any] = await objective.pool(party, points)
    passed = {
        at: _withhold(party, objective, points[at], each.shares)
        for at, each in enumerate(found)
        if isinstance(each, PooledTally)
    }
    parts = [part for _, *own in passed.values() for part in own]
    opened = iter(await _open_each(party, objective.label, parts))
    for at, (secret, *_) in passed.items():
        point, sums, entries = points[at], next(opened), objective.entries(points[at])
        if secret:
            secret.scale(next(opened)[0])
            entries = entries[len(secret.exponents) :, len(secret.exponents) :]
        score, level, rest = np.split(sums, [len(entries), len(entries) + 1])
        information = _symmetric(rest, entries) if point.informed else None
        deviance = float(level[0]) if level.size else math.nan
        found[at] = Evaluation(point.at, deviance, score, information, found[at].exact, secret)
    return found


def _withhold(party: Party, objective: Objective, point: Point, sums: Shared) -> tuple[Any, ...]:
    """What stays secret of a round, followed by what is opened."""
    reach, parameters = objective.reach(point), len(point.at)
    if not objective.withholds(point):
        return None, sums
    size = len(reach)
    entries = objective.entries(point)[:size, :size]
    information = np.arange(entries.sum()) + parameters + 1
    secret = SecretCurvature(party, sums[:size], sums[information], entries, reach)
    return secret, sums[np.delete(np.arange(len(sums)), information)[size:]], secret.trace


async def _open_each(party: Party, label: str, parts: Sequence[Shared]) -> list[Floats]:
    """In one hop, though their fraction bits may differ."""
    opened = unflatten(await party.open(label, concatenate(parts)), parts) if parts else []
    return [to_floats(own, part.fraction_bits) for own, part in zip(opened, parts, strict=True)]


def _symmetric(values: Floats, entries: Bools) -> Floats:
    matrix = np.zeros(entries.shape)
    matrix[entries] = matrix.T[entries] = values
    return matrix


async def maximise(party: Party, objective: Objective, fits: Sequence[Fit]) -> None:
    """The fits share their rounds, which end if the first fails. A second must be the first's null model."""
    null = fits[1] if fits[1:] else None
    for number in range(fits[0].rounds + 1, limits.FIT_ROUNDS + 1):
        active = [fit for fit in fits if not (fit.converged or fit.failure)]
        if fits[0].failure or not active:
            return
        party.progress(f"Fitting, round {number}")
        await take_round(party, active, await evaluate(party, objective, [fit.point for fit in active]), null)
    if not fits[0].converged:
        fits[0].failure = fits[0].failure or FitFailure.SLOW


async def take_round(
    party: Party, fits: Sequence[Fit], found: Sequence[Evaluation | FitFailure], null: Fit | None = None
) -> None:
    """Chooses each fit's next trial. A first guess must be no worse than the `null` model."""
    accepted = []
    for fit, own in sorted(zip(fits, found, strict=True), key=lambda pair: pair[0] is not null):
        if fit.accepts(own, null.deviance if null and fit is not null else math.inf):
            accepted.append(fit)
    secrets = {
        fit: functools.partial(fit.last.secret.solve, fit.deviance, fit.may_see_fall, fit.anchor)
        for fit in accepted
        if fit.last.secret
    }
    solved = await party.together(*secrets.values()) if secrets else []
    steps = dict(zip(secrets, await _open_each(party, "Newton's step", solved), strict=True))
    for fit in accepted:
        fit.advance(steps.get(fit))


class Fit:
    """One model on its way to convergence."""

    last: Evaluation
    """The last point that was accepted."""
    curvature: Floats
    """The information there, or in a quick round an estimate of it."""
    step: Step
    """From there."""
    first: Step

    def __init__(
        self, objective: Objective, number: int, start: Floats, flat: Floats, information: Floats | None = None
    ) -> None:
        """`flat` is the point to fall back on, with no effects. A linear model may know its `information` already."""
        self._objective, self._number, self._known = objective, number, information
        self.trial, self.best, self.anchor = start, flat, objective.anchor
        self.deviance = self._movement = math.inf
        self.rounds = self._blocked = self._false_starts = 0
        self.converged = self.left_range = False
        self.failure: FitFailure | None = None
        self._informed = information is None
        self._levelled_off = False
        self._recent: list[Evaluation] = []
        self._secret_steps: list[Floats] = []
        self._barrier: Floats | None = None
        """The last trial that failed a guard, until the next step has allowed for it."""

    @property
    def point(self) -> Point:
        return Point(self._number, self.trial, self._informed)

    @property
    def may_see_fall(self) -> bool:
        """In a linear model, the first would give the deviance at the estimate before its guard has passed."""
        return not (self._objective.quadratic and self.rounds == 1)

    @property
    def runaway(self) -> Floats:
        """After a failure: the direction in which the coefficients were going."""
        return (
            self.step.change if self.rounds and self.failure in (FitFailure.UNBOUNDED, FitFailure.SLOW) else self.best
        )

    def accepts(self, found: Evaluation | FitFailure, null_deviance: float) -> bool:
        """If so, `advance` comes next. If not, a shorter step is the next trial."""
        if isinstance(found, FitFailure):
            if found is FitFailure.CONCENTRATED:
                self._blocked, self._barrier = self._blocked + 1, self.trial
            self.left_range |= found is FitFailure.OUT_OF_RANGE
            self._retreat(0.5, found)
            return False
        if share := self._overshoot(found, self.deviance if self.rounds else null_deviance):
            self._retreat(share, FitFailure.OUT_OF_RANGE)
            return False
        if found.information is None:
            self.curvature = self._known if self._known is not None else _updated(self.curvature, self.last, found)
        else:
            self.curvature = found.information
            for at in range(-self._objective.nuisances(self.point), 0):
                # Far from its estimate, the information on a scale can be tiny or negative.
                self.curvature[at, at] = max(self.curvature[at, at], abs(found.score[at]) / _LONGEST_NUISANCE_STEP)
        self.best, self.last, self.rounds = self.trial, found, self.rounds + 1
        self.deviance = self.deviance if math.isnan(found.deviance) else found.deviance
        self._recent = [*self._recent[1 - _REMEMBERED_POINTS :], found._replace(secret=None)]
        return True

    def _retreat(self, share: float, failure: FitFailure) -> None:
        """Tries a share of the step. A first guess is shortened twice, and then given up."""
        self._false_starts += not self.rounds
        if self._objective.quadratic or np.array_equal(self.trial, self.best) or self._blocked >= _BLOCKED_ROUNDS:
            self.failure = failure
        given_up = not self.rounds and self._false_starts > 2
        self.trial = self.best if given_up else self.best + (self.trial - self.best) * share

    def _overshoot(self, found: Evaluation, bar: float) -> float | None:
        """If the trial is worse than the last point, the share of its step to try instead."""
        if self._objective.quadratic or self._movement < _BELOW_ROUNDING or np.array_equal(self.trial, self.best):
            return None
        worse = found.deviance > bar + 1e-9 * abs(bar)
        if not (self._objective.quick_rounds and self.rounds):
            return 0.5 if worse else None
        # With no deviance to go by, the slopes at both ends of the step tell where the maximum lies.
        before, after = (dot(each.score, self.trial - self.best) for each in (self.last, found))
        worse |= after < -0.6 * before and self._movement > 10 * _BELOW_ROUNDING
        return min(max(before / (before - after), 0.1), 0.7) if worse else None

    def advance(self, solved: Floats | None) -> None:
        """`solved` is what was opened of a step that was found in secret."""
        secret, change, diagonal = self.last.secret, solve(self.curvature, self.last.score), np.diag(self.curvature)
        hidden = secret.read_step(solved) if secret and solved is not None else (np.zeros(0), 0.0)
        if change is None or hidden is None or not np.isfinite(change * self.last.score).all():
            self.failure = FitFailure.SINGULAR
            return
        change, fall = np.append(hidden[0], change), hidden[1] + max(dot(change, self.last.score), 0.0)
        if secret:
            diagonal, fall = np.append(secret.diagonal, diagonal), fall if self.may_see_fall else self.deviance
            if not self._objective.observed:
                self._secret_steps = [change, *self._secret_steps[: _REMEMBERED_POINTS - 1]]
                change = _extrapolated([each.at for each in self._recent[::-1]], self._secret_steps, np.sqrt(diagonal))
        elif self.rounds > 1 and not self._objective.observed:
            change = _accelerated(change, self._recent, _NEAR * self.first.deviance)
        elif self.rounds > 1 and not self._objective.quick_rounds:
            change = change * _halley(change, *self._recent[-2:])
        elif self.rounds == 1 and not self._false_starts:
            change = self._objective.first_step(self.point, change, self.curvature)
        self.step = Step(self._number, change, fall, diagonal, self.deviance)
        self.first = self.step if self.rounds == 1 else self.first
        self._move()

    def _move(self) -> None:
        objective, step = self._objective, self.step
        movement, levels_off = objective.movement(step), objective.levels_off(step, self.first)
        if objective.quadratic:
            # The fall is exact, but subtracting most of a deviance would lose its digits.
            self.converged = step.fall <= 1e-3 * self.deviance or self.last.exact or self.rounds > 2
        elif levels_off and self._informed and (self._levelled_off or not self.last.secret):
            # In secret the columns are not whitened, and one long step between two that nearly coincide gains little.
            self.failure = FitFailure.UNBOUNDED
        else:
            # Only the deviance of a smaller model is wanted, and the fall is right to about this share of itself.
            settled = self._number and objective.observed and step.fall * movement < 1e-15 * self.deviance
            self.converged = self._informed and movement < (_NEAR if settled else objective.tolerance)
        if objective.quick_rounds:
            shrinkage = min(movement / self._movement, 1) if self._movement else 1
            slow = self.rounds > _QUICK_ROUNDS or (self.rounds > 4 and shrinkage > 0.5)
            last = self.rounds > 1 and movement * max(shrinkage, objective.best_shrinkage) < objective.tolerance / 2
            self._informed = levels_off or slow or last or movement > objective.quick_within
        self._movement, self._levelled_off = movement, levels_off
        self.trial = self.best + step.change / max(movement / objective.longest_movement, 1)
        if self.converged:
            self.best, self.deviance = self.trial, self.deviance - step.fall
        elif self._barrier is not None:
            self._stop_short_of(self._barrier)
        self._barrier = None

    def _stop_short_of(self, barrier: Floats) -> None:
        """A step past a point that has just failed would use up another try, so it goes only half way there."""
        ahead, change = barrier - self.best, self.trial - self.best
        distance, along = (dot(ahead * self.step.diagonal, each) for each in (ahead, change))
        if along > distance > 0:
            self.trial = self.best + change * (distance / along / 2)


def _updated(curvature: Floats, old: Evaluation, new: Evaluation) -> Floats:
    """By the rule of Broyden, Fletcher, Goldfarb and Shanno."""
    moved, change = new.at - old.at, old.score - new.score
    if not (along := dot(change, moved)) > 0:
        return curvature
    expected = combine(moved, curvature)
    return curvature + np.outer(change, change) / along - np.outer(expected, expected) / dot(expected, moved)


def _halley(step: Floats, old: Evaluation, new: Evaluation) -> float:
    """How far to stretch Newton's step, judging by how the curvature changed on the way here."""
    if old.information is None or new.information is None:
        return 1.0
    last, along = new.at - old.at, combine(step, new.information)
    before, now = dot(combine(step, old.information), step), dot(along, step)
    if not (length := dot(combine(last, new.information), last)) * (before + now) > 0:
        return 1.0
    decay = dot(along, last) / length * 2 * (before - now) / (before + now)
    return 1 / (1 - min(max(decay, -1), 1) / 2)


def _accelerated(step: Floats, recent: Sequence[Evaluation], near: float) -> Floats:
    """By symmetric rank-one updates. Points that lie further apart than `near`, in deviance, would only mislead."""
    score, information = recent[-1].score, recent[-1].information
    assert information is not None
    kept, whitening, *_ = eliminate(information, np.zeros(len(score)))
    excess = np.zeros_like(information)  # the observed information less the expected
    for old, new in itertools.pairwise(recent):
        assert old.information is not None and new.information is not None
        moved = new.at - old.at
        if dot(combine(moved, information), moved) > near:
            continue
        unexplained = old.score - new.score - combine(moved, (old.information + new.information) / 2 + excess)
        along, whitened = dot(unexplained, moved), combine(unexplained[kept], whitening.T)
        if dot(whitened, whitened) < abs(along) * _LARGEST_UPDATE:
            excess += np.outer(unexplained, unexplained) / along
    better = solve(information + excess, score)
    return step if better is None or dot(better, score) > _LONGEST_ACCELERATION * dot(step, score) else better


def _extrapolated(tried: Sequence[Floats], steps: Sequence[Floats], scales: Floats) -> Floats:
    """From points and their scoring steps, newest first: mixes the points so that their steps would nearly cancel."""
    points, changes = np.array(tried), np.array(steps)
    gaps, moves = (changes[0] - changes[1:]) * scales, points[0] - points[1:]
    gram = np.array([[dot(one, other) for other in gaps] for one in gaps]).reshape(len(gaps), len(gaps))
    kept, whitening, *_ = eliminate(gram, 1e-6 * np.diag(gram))
    products = np.array([dot(gaps[at], changes[0] * scales) for at in kept])
    weights = combine(combine(products, whitening.T), whitening)
    mixed = changes[0] - combine(weights, (moves + gaps / scales)[kept])
    gain, plain = (dot(each * scales, changes[0] * scales) for each in (mixed, changes[0]))
    return np.asarray(mixed) if plain / _LONGEST_ACCELERATION < gain < plain * _LONGEST_ACCELERATION else steps[0]
