"""The tests of Wilcoxon (1945) and of Kruskal and Wallis (1952), as R's wilcox.test() and kruskal.test() give them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.descriptive.ranks import midranks
from protocols.descriptive.ranks.midranks import Midranks
from protocols.descriptive.significance import Alternative
from protocols.descriptive.weighted_moments import design_effect
from protocols.disclosure.history.claims import Claim
from protocols.formula.factors import Quantity
from protocols.job.analysis import Plan, Release, Released
from protocols.job.party import Party
from protocols.job.people import Partition
from protocols.mpc.shared import Shared

WILCOXON, KRUSKAL_WALLIS = "Wilcoxon rank sum test", "Kruskal-Wallis rank sum test"
_EXACT_BELOW = 50
_SIDE_BY_SIDE = 8  # which bounds a party's memory
_WORTH = 2.0
"""The mean of z² max(1, z²) for ranks, as in `design_effect`."""


class RankComparison(NamedTuple):
    method: str
    statistic: float
    df: int | None
    p_value: float
    mean_ranks: list[float]


class RankSumTest:
    def __init__(self, plan: Plan, groups: Partition, variable: Quantity) -> None:
        self._groups, self._variable, self._ranks = groups, variable, Midranks(plan, groups, [variable])
        self.openings = self._ranks.openings
        self._names = [f"{name} of ranks {self._ranks.address}" for name in midranks.RankSums._fields]

    def claims(self, occupied: Bools) -> Iterator[Claim]:
        form = midranks.form(self._variable)
        for at in np.flatnonzero(occupied):
            yield Claim(self._groups.cell([at]), self._variable.variables, (form,), partial=True, draw=form)

    async def release(self, party: Party, occupied: Bools) -> Release | None:
        """For groups that are all safe or empty, once their claims are recorded. None if one person stands apart."""
        return (await self.release_each(party, [(self, occupied)]))[0]

    @staticmethod
    async def release_each(party: Party, tests: Sequence[tuple[RankSumTest, Bools]]) -> list[Release | None]:
        """As `release`, with several tests side by side."""
        releases = []
        for start in range(0, len(tests), _SIDE_BY_SIDE):
            tasks = [
                functools.partial(test._release, party, await test._ranks.gather(party), occupied)
                for test, occupied in tests[start : start + _SIDE_BY_SIDE]
            ]
            await party.require_guards()
            releases += await party.together(*tasks)
        return releases

    async def _release(self, party: Party, gathered: Shared, occupied: Bools) -> Release | None:
        sums, ties = await self._ranks.add_up(party.engine, gathered)
        if await midranks.one_person_apart(party, ties, occupied):
            return None
        return Release(dict(zip(self._names, sums, strict=True)))

    def was_released(self, released: Released) -> bool:
        return self._names[0] in released.integers

    def read(
        self, released: Released, counts: Sequence[int], alternative: Alternative = "two.sided", correct: bool = True
    ) -> RankComparison | None:
        """`counts` are the rows of the groups that have any. None if all values are equal."""
        from scipy.special import chdtrc, ndtr

        weights, sums, (squares,) = (released.integers[name].tolist() for name in self._names)
        if not squares:
            return None
        total, sizes, n = sum(weights), np.array(counts, np.float64), sum(counts)
        # Ranks as fractions of all, from −1 to 1, mean the same for weights as for people.
        means = np.array([own / (weight * total) for own, weight in zip(sums, weights, strict=True) if weight])
        means, spread = means - sizes @ means / n, squares / total**3
        noise = released.approximation.variance
        inflation = np.array([design_effect(each, noise, _WORTH) for each in counts])
        mean_ranks = ((n + 1 + means * n) / 2).tolist()
        if len(counts) > 2:
            precisions = sizes / inflation
            statistic = float((n - 1) / n * precisions @ (means - np.average(means, weights=precisions)) ** 2 / spread)
            df = len(counts) - 1
            return RankComparison(KRUSKAL_WALLIS, statistic, df, float(chdtrc(df, statistic)), mean_ranks)

        pairs = math.prod(counts)
        statistic = round(pairs * (1 + means[0] - means[1])) / 2
        if not noise and max(counts) < _EXACT_BELOW and 3 * squares == n**3 - n:
            chances = _exact_distribution(*counts)
            tails = chances[: int(statistic) + 1].sum(), chances[int(statistic) :].sum()
        else:
            error = pairs / 2 * math.sqrt(n / (n - 1) * spread * (inflation / sizes).sum())
            tails = tuple(ndtr((side * (statistic - pairs / 2) + correct / 2) / error) for side in (1, -1))
        p_value = {"less": tails[0], "greater": tails[1], "two.sided": min(2 * min(tails), 1)}[alternative]
        return RankComparison(WILCOXON, statistic, None, float(p_value), mean_ranks)


def _exact_distribution(first: int, second: int) -> Floats:
    """Of the statistic with no ties: the coefficients of a Gaussian binomial, found in integers."""
    ways = np.zeros(first * second + 1, object)
    ways[0] = 1
    for step in range(1, first + 1):
        ways[second + step :] = ways[second + step :] - ways[: -(second + step)]
        for start in range(step):
            ways[start::step] = np.cumsum(ways[start::step])
    return np.asarray(ways / math.comb(first + second, first), np.float64)
