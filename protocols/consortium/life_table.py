"""A population's death rates by age, calendar year and categories, and what they expect of people under follow-up."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from protocols import wire
from protocols.arrays import Floats, Integers
from protocols.rows import Block

DAYS_IN_A_YEAR = 365.2425


@dataclass(frozen=True, eq=False)
class LifeTable:
    first_age: int
    first_year: int
    categories: Mapping[str, tuple[int, ...]]
    """Each variable, with the codes of the levels that the table has, in rising order."""
    rates: Floats
    """Deaths per person-year, by combination of those levels, age and year."""

    @functools.cached_property
    def digest(self) -> str:
        outline = wire.pack((self.first_age, self.first_year, dict(self.categories), self.rates.shape))
        return hashlib.sha256(outline + self.rates.astype("<f8").tobytes()).hexdigest()

    def lifelines(self, block: Block, ages: Floats, entries: Floats) -> Lifelines:
        """For rows that have every category. `ages` are in years, on the dates `entries`."""
        strata = np.zeros(block.size, np.intp)
        for name, codes in self.categories.items():
            strata = strata * len(codes) + np.searchsorted(codes, block[name])
        return Lifelines(self.rates, strata, ages - self.first_age, entries / DAYS_IN_A_YEAR + 1970 - self.first_year)


@dataclass(frozen=True)
class Lifelines:
    """People's paths through a table. Beyond its ages or years, the nearest applies.

    Times are years since entry, with a row for each person or one for all, and any number of columns.
    """

    rates: Floats
    strata: Integers
    ages: Floats
    years: Floats
    """These two count from the table's first."""

    def hazard(self, times: Floats) -> Floats:
        """Per year."""
        _, ages, years = self.rates.shape
        age = np.clip(self.ages[:, None] + times, 0, ages - 1).astype(np.intp)
        year = np.clip(self.years[:, None] + times, 0, years - 1).astype(np.intp)
        return np.asarray(self.rates.take((self.strata[:, None] * ages + age) * years + year))

    def cumulative_hazard(self, times: Floats) -> Floats:
        """In each year of follow-up the rate changes twice: on the birthday, and on New Year's Day."""
        whole = times.astype(np.intp)
        people, years, fractions = len(self.ages), whole.max(initial=0) + 1, times - whole
        first, second = np.sort([-self.ages % 1, -self.years % 1], axis=0)[..., None]
        # So it is a line in each of three pieces of a year.
        starts = (np.arange(years)[:, None] + np.stack([0 * first, first, second], axis=2)).reshape(people, 3 * years)
        lengths = np.diff(starts, append=years)
        slopes = self.hazard(starts + lengths / 2)
        intercepts = (slopes * lengths).cumsum(axis=1) - slopes * (starts + lengths)
        pieces = np.arange(people)[:, None] * 3 * years + 3 * whole
        pieces += (fractions >= first).view(np.int8) + (fractions >= second).view(np.int8)
        return np.asarray(intercepts.take(pieces) + slopes.take(pieces) * times)
