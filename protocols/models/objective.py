"""What a regression model must supply to be fitted: its log likelihood, score and information, as sums over rows.

In each round the optimiser names some points. Every site adds up a `Tally` at each, and shares it. The parties check in
secret that no sum rests on a few people, and hand the pooled shares to the optimiser. A new model implements `tally`,
`floors` and `movement`. The log likelihood travels as a deviance: minus twice itself, plus any constant.
"""

from __future__ import annotations

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.consortium.policy import Policy
from protocols.disclosure.concentration import Concentration
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.models.curvature import Anchor
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import flags, reals


class FitFailure(enum.Enum):
    CONCENTRATED = "came to rest on a few people, and was stopped"
    SINGULAR = "lost all information on a coefficient"
    UNBOUNDED = "has no finite estimate"
    OUT_OF_RANGE = "found no coefficients that keep every mean within its range"
    SLOW = "did not converge"


class Point(NamedTuple):
    """What the sites are asked to evaluate."""

    number: int
    """Which model, where several share their rounds."""
    at: Floats
    informed: bool
    """Whether the information is wanted."""


class DominanceSums(NamedTuple):
    """Sums of terms that must not rest on a few people, as `Concentration.declare` takes them."""

    totals: Floats
    peaks: Floats
    squares: Callable[[], Floats]


class Tally(NamedTuple):
    """A site's sums at one point."""

    deviance: float
    score: Floats
    information: Floats | None
    guarded: DominanceSums
    out_of_range: bool = False
    exact: bool = False
    """Whether every residual is zero, but for rounding."""


class PooledTally(NamedTuple):
    """A party's shares of the pooled tally, once its guards have passed."""

    shares: Shared
    """The score, the deviance unless the round is a quick one, and then any `Objective.entries` of the information."""
    exact: bool = False


class Step(NamedTuple):
    """A step that the optimiser is about to take."""

    number: int
    change: Floats
    fall: float
    """In deviance, as the information promises it."""
    diagonal: Floats
    """Of the information."""
    deviance: float


class Objective(Part, ABC):
    label = "score, information, deviance"
    """Under which a round's sums are opened."""
    observed = True
    """Whether the information is the observed one, so that the steps are Newton's."""
    quadratic = False
    """Whether one step reaches the estimate."""
    quick_rounds = False
    """Whether a round without the information is much cheaper. It may lack the deviance too."""
    quick_within = math.inf
    """After a longer movement, the last information is too stale for a quick round."""
    best_shrinkage = 0.0
    """A quick round is not expected to shorten the step by a smaller factor than this."""
    tolerance = 2e-8
    """The movement at which a fit has converged. The relative error of its last information is about as much."""
    longest_movement = math.inf
    secret = False
    """Whether the score and the information must stay shared, as `PooledMoments.secret` tells."""
    anchor: Anchor | None = None
    """For an objective with one fit and many secret rounds."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._concentration = Concentration(plan)

    @abstractmethod
    def tally(self, points: Sequence[Point]) -> list[Tally]:
        """At a site."""

    @abstractmethod
    def floors(self, policy: Policy, point: Point) -> Floats:
        """The effective number of people that each of a tally's `guarded` sums needs."""

    @abstractmethod
    def movement(self, step: Step) -> float:
        """How far a step moves a typical person's linear predictor, on a scale that has no units."""

    def levels_off(self, step: Step, first: Step) -> bool:
        """Far along a ray on which the likelihood has no maximum, steps stay long and gain nothing."""
        return self.movement(step) > 0.5 and step.fall < 1e-6

    def first_step(self, point: Point, newton: Floats, information: Floats) -> Floats:
        """From the start, where a model may know better than Newton's method. Every party must get the same bits."""
        return newton

    def reach(self, point: Point) -> Floats:
        """The typical size of each coefficient's column. Any further parameters are `nuisances`."""
        return np.ones(len(point.at))

    def nuisances(self, point: Point) -> int:
        """The last parameters may be logarithms of scales, which share no information with the others."""
        return len(point.at) - len(self.reach(point))

    def withholds(self, point: Point) -> bool:
        """Whether this point's step is found in secret. A lone coefficient's information is its trace, and opened."""
        return self.secret and len(self.reach(point)) > 1

    def entries(self, point: Point) -> Bools:
        """Those of the information that are shared: its upper triangle, but for any that must be zero."""
        return np.triu(np.ones((len(point.at),) * 2, np.bool_))

    # At a site

    @site_step
    def add_up(self, site: Site, points: Sequence[Any]) -> Shares:
        points = [Point(*each) for each in points]
        tallies, sums = self.tally(points), []
        for point, own in zip(points, tallies, strict=True):
            information = np.zeros(0) if own.information is None else own.information[self.entries(point)]
            sums.append(np.concatenate([own.score, [own.deviance], information]))
        inexact = flags([not each.exact for each in tallies])
        return {"sums": reals(np.concatenate(sums)), "inexact": inexact} | self.declare(site, points, tallies)

    def declare(self, site: Site, points: Sequence[Point], tallies: Sequence[Tally]) -> Shares:
        """What `guard` needs."""
        totals, peaks, squares = zip(*(each.guarded for each in tallies), strict=True)
        return {"out of range": flags([each.out_of_range for each in tallies])} | self._concentration.declare(
            np.concatenate(totals),
            np.concatenate(peaks),
            lambda: np.concatenate([each() for each in squares]),
            np.concatenate([self.floors(site.policy, point) for point in points]),
        )

    # At the parties

    async def pool(self, party: Party, points: Sequence[Point]) -> list[PooledTally | FitFailure]:
        """One round. Nothing but verdicts is opened."""
        pooled = await party.sum(self.add_up, points=points)
        failures, inexact = await self.guard(party, pooled, points), await pooled.any("inexact")
        ends = np.cumsum([0, *(len(each.at) + 1 + self.entries(each).sum() * each.informed for each in points)])
        return [
            failure or PooledTally(pooled["sums"][ends[at] : ends[at + 1]], not inexact[at])
            for at, failure in enumerate(failures)
        ]

    async def guard(self, party: Party, declared: Pooled, points: Sequence[Point]) -> list[FitFailure | None]:
        """A step that overshoots can put the weight on a few people. Its sums are then never opened."""
        floors = [self.floors(party.policy, point) for point in points]
        owners = np.repeat(np.arange(len(points)), [len(each) for each in floors])
        wild = await declared.any("out of range")
        found = await self._concentration.find_in(party, declared, np.concatenate(floors) * ~wild[owners], owners)
        return [
            FitFailure.OUT_OF_RANGE if wild[at] else FitFailure.CONCENTRATED if at in found else None
            for at in range(len(points))
        ]
