"""Follow-up on the Lexis diagram: split across age bands and calendar periods, as R's survival::pyears() splits it.

Everything here is in years. A band holds its lower edge on entry, and an event on an edge belongs to the band before.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.consortium.codebook import Date, Number
from protocols.descriptive.variables import read_measure
from protocols.errors import InvalidRequest
from protocols.formula.durations import JULIAN_YEAR, TimeUnit, unit_of, units_in_a_year
from protocols.formula.expressions import Expressions
from protocols.formula.factors import LOGICAL_LEVELS, Quantity, Split
from protocols.formula.measures import has_safe_ranks
from protocols.job.people import variables_of
from protocols.rows import Block

Span = tuple[float, float]
"""An interval on one scale. Its ends may be infinite."""

_INSTANT = 1e-9  # so that rounding cannot carry anyone across an edge
ALWAYS: Span = (-np.inf, np.inf)


def _in_years(quantity: Quantity, unit: TimeUnit | None, default: TimeUnit | None) -> Quantity:
    if (per_year := units_in_a_year(quantity, unit, default)) == 1:
        return quantity
    label, values = (
        f"{quantity.label} [{unit_of(quantity, unit, default)}]",
        lambda block: quantity.values(block) / per_year,
    )
    return dataclasses.replace(quantity, label=label, values=values, needs=(quantity,), form=None, range=None)


def _timed(read: Expressions, text: str) -> Quantity:
    """The history takes each edge of a band for a threshold in one variable, or in the time between two dates."""
    quantity = read_measure(read, text)
    return quantity if has_safe_ranks(read, read.parse(text)) else dataclasses.replace(quantity, intricate=True)


def read_duration(read: Expressions, text: str, unit: TimeUnit | None, default: TimeUnit | None = None) -> Quantity:
    """A number, in `unit` or else the codebook's or its definition's, or one date minus another."""
    if not isinstance(read.describe(read.parse(text)), Number):
        raise InvalidRequest(f"Cannot use {text[:200]} as a length of time. Give a number, or one date minus another.")
    quantity = _timed(read, text)
    return _in_years(quantity, unit, default)


@dataclass(frozen=True)
class TimeScale:
    """Age or calendar time, cut at whole years. The first and last bands are open, so nobody's time is left out."""

    name: Literal["age", "period"]
    at_entry: Quantity
    cuts: tuple[int, ...]
    edges: tuple[float, ...]
    """The cuts on the scale of `at_entry`, between −∞ and ∞."""

    @property
    def levels(self) -> tuple[str, ...]:
        inner = [f"{low}-{high - 1}" if high - low > 1 else str(low) for low, high in itertools.pairwise(self.cuts)]
        return (f"<{self.cuts[0]}", *inner, f"{self.cuts[-1]}+")

    def span(self, band: int) -> Span:
        """The position after the last band stands for them all."""
        return ALWAYS if band > len(self.cuts) else (self.edges[band], self.edges[band + 1])

    def first_bands(self, entry: Floats) -> Integers:
        return self.edges_passed(entry + _INSTANT, np.less).astype(np.intp)

    def edges_passed(self, times: Floats, short_of: np.ufunc) -> Array:
        """With so few edges, a comparison with each is several times quicker than a binary search."""
        passed = np.full(len(times), len(self.cuts), np.int16)
        for edge in self.edges[1:-1]:
            passed -= short_of(times, edge)
        return passed


def age_scale(read: Expressions, text: str, cuts: Sequence[int]) -> TimeScale:
    return TimeScale("age", read_duration(read, text, None, "years"), tuple(cuts), (-np.inf, *map(float, cuts), np.inf))


def period_scale(read: Expressions, text: str, cuts: Sequence[int]) -> TimeScale:
    node = read.parse(text)
    if isinstance(variable := read.describe(node), Date):
        at_entry = _in_years(_timed(read, text), None, "days")
        edges = [(datetime.date(year, 1, 1) - datetime.date(1970, 1, 1)).days / JULIAN_YEAR for year in cuts]
    elif isinstance(variable, Number):
        at_entry, edges = _timed(read, text), list(map(float, cuts))
    else:
        raise InvalidRequest(f"Cannot use {text[:200]} as the time of entry. Give a date, or a number that is a year.")
    return TimeScale("period", at_entry, tuple(cuts), (-np.inf, *edges, np.inf))


class LexisSpells(NamedTuple):
    """At most one stay in a cell for each row."""

    rows: Integers
    cells: Integers
    lengths: Floats
    events: Bools


def split_follow_up(
    block: Block, scales: Sequence[TimeScale], time: Floats, groups: Integers, events: Bools
) -> Iterator[LexisSpells]:
    """Everyone's first spell, then their second, and so on. A cell is a flat index over group and bands."""
    entries = [scale.at_entry.values(block) for scale in scales]
    bands = [scale.first_bands(entry) for scale, entry in zip(scales, entries, strict=True)]
    ends = [np.array(scale.edges[1:]) for scale in scales]
    elapsed: Array = np.zeros(1)
    rows = np.arange(block.size)
    while time.size:
        cells = groups
        for own, band in zip(ends, bands, strict=True):
            cells = cells * len(own) + band
        crossings = [own.take(band) - entry for own, band, entry in zip(ends, bands, entries, strict=True)]
        until = functools.reduce(np.minimum, crossings, time)
        going = until < time - _INSTANT
        yield LexisSpells(rows, cells, np.where(going, until, time) - elapsed, events & ~going)
        on = np.flatnonzero(going)
        elapsed, time, groups, events = until.take(on), time.take(on), groups.take(on), events.take(on)
        rows, entries = rows.take(on), [entry.take(on) for entry in entries]
        bands = [band.take(on) + (at.take(on) <= elapsed + _INSTANT) for band, at in zip(bands, crossings, strict=True)]


def exit_band(time: Quantity, scale: TimeScale) -> Split:
    """The band in which each person's follow-up ends. It means nothing for people who lack a value."""

    def codes(block: Block) -> Array:
        entry = scale.at_entry.values(block)
        # An instant of follow-up keeps a person with none in the band of entry.
        last = entry + np.maximum(time.values(block) - _INSTANT, _INSTANT)
        return scale.edges_passed(last, np.less_equal)

    label = f"{scale.name} {scale.at_entry.label} + {time.label} cut at {scale.cuts}"
    return Split(label, variables_of([time, scale.at_entry]), scale.levels, codes, fixed=True)


def at_risk(time: Quantity, scales: Sequence[TimeScale], spans: Sequence[Span]) -> Split:
    """Whether a person is followed within these spans, one for each scale. With no follow-up, entry counts."""
    bounded = [(scale.at_entry, span) for scale, span in zip(scales, spans, strict=True) if span != ALWAYS]

    def codes(block: Block) -> Array:
        """Two spans overlap in follow-up if each one does, and neither ends before the other begins."""
        length, inside = np.maximum(time.values(block), 2 * _INSTANT), np.ones(block.size, np.bool_)
        entries = [(at_entry.values(block), *span) for at_entry, span in bounded]
        for entry, low, high in entries:
            inside &= (entry < high - _INSTANT) & (entry + length > low + _INSTANT)
        for (entry, low, high), (other, other_low, other_high) in itertools.combinations(entries, 2):
            apart = other - entry
            inside &= (apart > other_low - high + _INSTANT) & (apart < other_high - low - _INSTANT)
        return inside.view(np.int8)

    label = f"{time.label} within {[(at_entry.label, span) for at_entry, span in bounded]}"
    return Split(
        label, variables_of([time, *(each for each, _ in bounded)]), LOGICAL_LEVELS, codes, logical=True, fixed=True
    )
