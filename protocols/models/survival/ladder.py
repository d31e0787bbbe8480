"""The default times of a curve: round ones for its risk table, and finer ones between them.

The history records who had left by each time that is shown, and two times that nearly meet set a few people apart. So
every curve takes its times from the same rungs, each a multiple of the one below. In days and months they follow the
calendar, and so hold the times that analysts ask for by name, such as 90 days or five years.

The stretch between two times of the table is cut in two on the highest rung inside it, and so is each part. A cut can
be shown if both of its parts are safe. Any step then holds a part of the finer of its two ends, so it is safe whichever
other times are shown, and all cuts can be judged at once.

Shared times have a price. If all groups but one show a time, a curve of everyone gives that group's value there. So
another group hides the time too, as a cover does in a table.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.formula.durations import JULIAN_YEAR
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.landmarks import latest

TABLE_TIMES = 10
_DAYS = 360
"""On the ladder a year has twelve months of 30 days, and the last takes up the rest."""
# A year, the table's steps within it, and the rungs within it.
_CALENDARS = {
    "day": (_DAYS, (1, 2, 5, 10, 30, 90, 180), (1, 5, 10, 30, 90, 180)),
    "month": (12, (1, 2, 3, 6), (1, 3, 6)),
}


class Candidates(NamedTuple):
    times: Floats
    tabled: Bools
    """Which are those of the risk table. The others are cuts."""
    sides: Integers
    """For each time, the points of the grid up to the start of the stretch around it, up to itself, and to the end."""

    @classmethod
    def given(cls, times: Floats) -> Candidates:
        return cls(times, np.ones(len(times), np.bool_), np.zeros((len(times), 3), np.intp))


class Ladder:
    def __init__(self, follow_up: FollowUp) -> None:
        grid = self._grid = follow_up.grid
        first, self._last = grid.times[0], grid.times[-1]
        self._first = max(first, 0) if self._last > 0 else first  # the time between two dates is seldom negative
        unit = (follow_up.stop.unit or follow_up.stop.label).lower().removesuffix("s")
        self._year, steps, rungs = _CALENDARS.get(unit if 0 <= self._first <= 1 else "", (1, (), ()))
        powers = range(
            min(math.floor(math.log10(grid.step)), 0), max(math.ceil(math.log10(grid.step * grid.size)), 0) + 2
        )

        def sizes(digits: tuple[int, ...], within_a_year: tuple[int, ...]) -> list[Fraction]:
            decimals = (digit * Fraction(10) ** power for power in powers for digit in digits)
            every = [*(each * self._year if each >= 1 else each for each in decimals), *map(Fraction, within_a_year)]
            return sorted(each for each in every if each >= grid.step)

        self._steps, self._rungs = sizes((1, 2, 5), steps), sizes((1, 5), rungs)
        widest = self._steps.index(self._step_for(self._last))
        self.ends: Floats = np.unique(
            [self._last, *(time for step in self._steps[: widest + 1] for time in self._times(self._marks(step)[1:]))]
        ).clip(max=self._last)
        """Where a curve may end. The first with only a few events after it sets the scale of the table."""

    def _marks(self, step: Fraction) -> list[Fraction]:
        return [(math.floor(self._first / step + 1e-9) + at) * step for at in range(TABLE_TIMES + 1)]

    def _times(self, marks: Iterable[Fraction]) -> Floats:
        if self._year != _DAYS:
            return np.array([float(each) for each in marks])
        return np.array([math.floor(each // _DAYS * JULIAN_YEAR) + float(each % _DAYS) for each in marks])

    def _step_for(self, end: float) -> Fraction:
        return next(step for step in self._steps if self._times(self._marks(step)[-1:])[0] >= end)

    def before(self, end: float, most: int) -> Candidates:
        """With cuts for at most so many steps in all."""
        marks = self._marks(self._step_for(end))
        marks = marks[: max(int((self._times(marks) < end).sum()), 1) + 1]
        least = (end - self._first) / most
        cuts = [cut for low, high in itertools.pairwise(marks) for cut in self._cuts(low, high, least)]
        table = list(zip(marks, marks[1:], [*marks[2:], *marks[1:2] * (len(marks) == 2)], strict=False))
        every = self._times(itertools.chain(*table, *cuts)).reshape(-1, 3)
        tabled = np.arange(len(every)) < len(table)
        kept = np.flatnonzero(tabled | ((every[:, 1] > self._first) & (every[:, 1] < end)))
        kept = kept[np.argsort(every[kept, 1])]
        return Candidates(every[kept, 1], tabled[kept], self._grid.points_up_to(every[kept]))

    def _cuts(self, low: Fraction, high: Fraction, least: float) -> Iterator[tuple[Fraction, ...]]:
        """In order of time. No part is shorter than `least`."""
        for rung in reversed(self._rungs[: bisect.bisect_left(self._rungs, high - low)]):
            if high % rung == low % rung == 0:
                cut = (low + high) / 2 // rung * rung
                if cut - low >= least:
                    yield from self._cuts(low, cut, least)
                    yield low, cut, high
                    yield from self._cuts(cut, high, least)
                return


def covered(shown: Bools, thin: Bools) -> Bools:
    """The times that each group keeps. `thin` tells where only a few of its people leave on one side of a time.

    A time needs a cover if all who hide it are thin there. Covers only spare later curves their noise, so there are
    none if they would cost a group most of its curve.
    """
    kept, sparsest = shown.copy(), np.argsort(shown.sum(axis=1), kind="stable")
    exposed = np.flatnonzero(~shown.all(axis=0) & (shown | thin).all(axis=0))
    kept[sparsest[shown[sparsest][:, exposed].argmax(axis=0)], exposed] = False
    reach, whole = (latest(each)[:, -1] for each in (kept, shown))
    return kept if (2 * kept.sum(axis=1) >= shown.sum(axis=1)).all() and (3 * reach >= 2 * whole).all() else shown
