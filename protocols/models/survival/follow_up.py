"""Reads `Surv(…) ~ terms + strata(…)`: who is followed from when to when, and on which grid of times."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from protocols.arrays import Array, Floats, Integers
from protocols.consortium.codebook import Category, Flag, Number
from protocols.errors import InvalidRequest
from protocols.formula.expressions import Expressions
from protocols.formula.factors import LOGICAL_LEVELS, Factor, Quantity, Split, logical_codes
from protocols.formula.levels import crossing
from protocols.formula.measures import has_safe_ranks, with_pieces
from protocols.formula.operations import sides_of
from protocols.formula.syntax import (
    Call,
    Chain,
    Literal,
    Name,
    Node,
    bare,
    bind,
    deparse,
    filled,
    number,
    number_text,
    rejection,
)
from protocols.formula.terms import read_formula
from protocols.job.analysis import Plan
from protocols.job.people import Population, variables_of
from protocols.rows import Block

GRID_POINTS = 50_000
SLOTS = 400_000
"""Points of the grid, times the strata or groups."""
_STATUS_CODES = 10
_ON_THE_GRID = 1e-13  # a time this close to a point, relative to its size, differs only by rounding
_USAGE = "Write Surv(time, event) ~ terms, or Surv(start, stop, event) ~ terms for delayed entry."


class TimeGrid:
    """Every value that the codebook allows a time to take."""

    def __init__(self, time: Quantity) -> None:
        numbers, names = time.range and time.range.multiples(), sorted(time.variables)
        how = (
            f"In the codebook, give {' and '.join(f'[variables.{name}]' for name in names)} min, max and decimals "
            "(none for a date), such as min = 0, max = 3650 and decimals = 0 for ten years in days. Times are never "
            "rounded for you, so sites must round their own to match, or the formula must, with round()."
        )
        if not (time.range and time.range.step and numbers is not None and time.measured):
            raise InvalidRequest(f"{time.label} has no time grid. {how}")
        self.step, self._first, self.size = time.range.step, numbers.start, len(numbers)
        if not 0 < self.size <= GRID_POINTS:
            raise InvalidRequest(
                f"The time grid of {time.label} has {self.size:,} points, and needs from 1 to {GRID_POINTS:,}. "
                f"Use fewer decimals, a coarser unit or a narrower range. {how}"
            )
        self._per_unit = float(1 / self.step)
        self.times: Floats = self.time(np.arange(self.size))

    def time(self, positions: Array) -> Floats:
        return np.asarray((positions + self._first) * float(self.step.numerator) / float(self.step.denominator))

    def positions(self, times: Floats) -> Integers:
        """Of times that lie on the grid."""
        return np.asarray(np.rint(times * self._per_unit).astype(np.intp) - self._first)

    def points_up_to(self, times: Floats) -> Integers:
        """How many points are at or before each time, which need not lie on the grid."""
        nearest, beyond = self._nearest(times)
        return nearest + (beyond >= 0)

    def points_before(self, times: Floats) -> Integers:
        nearest, beyond = self._nearest(times)
        return nearest + (beyond > 0)

    def _nearest(self, times: Floats) -> tuple[Integers, Floats]:
        """Each time's nearest point, and by how much it lies beyond that."""
        nearest = (np.rint(times * self._per_unit) - self._first).clip(0, self.size - 1)
        point = self.time(nearest)
        return nearest.astype(np.intp), np.where(abs(times - point) <= _ON_THE_GRID * abs(point), 0, times - point)

    def round_times(self, most: int) -> Floats:
        """At most so many multiples of 1, 2 or 5 times a power of ten, strictly inside the grid."""
        low, high = self._first * self.step, (self._first + self.size - 1) * self.step
        low = max(low, Fraction(0)) if high > 0 else low  # the time between two dates is seldom negative
        steps = (digit * Fraction(10) ** power for power in range(-16, 30) for digit in (1, 2, 5))
        step = next(step for step in steps if step >= self.step and high - low <= most * step)
        return np.array([float(at * step) for at in range(math.floor(low / step) + 1, math.ceil(high / step))])


class FollowUp:
    """As in R, a row whose start is not before its stop is dropped. That narrows `plan.everyone`."""

    def __init__(self, plan: Plan, text: str, *, by_site: bool = False) -> None:
        read = self._read = plan.expressions
        self.formula = read_formula(text, read, ("strata",), self._as_factor)
        self._start, self._stop, event = surv_arguments(self.formula.response)
        self.event_node = event_of(read, self._stop, event)
        self.event = read.condition(self.event_node)
        if not self.event.variables:
            raise InvalidRequest("The event is a constant. Name a flag, or a condition such as status == 2.")
        # An event that a number helps to define can be aimed at a person, so the history must see whom it chooses.
        drawn = event and not all(_is_status(plan.codebook.lookup(name)) for name in self.event.variables)
        self.stop = with_pieces(read.quantity(self._stop), *[self.event] * bool(drawn))
        self.start = with_pieces(read.quantity(self._start)) if self._start else None
        self.grid = TimeGrid(self.stop)
        self.times: tuple[Quantity, ...] = (self.stop, *([self.start] if self.start else []))
        self.variables = variables_of([*self.times, self.event])
        self._plain = all(each.interval or (len(each.variables) == 1 and each.turns <= 1) for each in self.times)
        """Whether each time is as good as one variable, in which a moment is a threshold that cannot be aimed."""
        self._settled = tuple(each for time in self.times for each in time.pieces if each != sides_of(self.event))
        if self.start:
            plan.everyone = Population((*plan.everyone.conditions, *self._in_order(self.start)))

        nodes = [node for call in self.formula.specials for node in _strata_arguments(call)]
        site = None if "site" in plan.codebook.variables else Name("site")
        self.by_site = by_site or site in nodes
        """Whether each site is a stratum, so that no risk set reaches beyond one site."""
        self.strata = tuple(dict.fromkeys(read.split(node) for node in nodes if node != site))

    def _in_order(self, start: Quantity) -> list[Split]:
        """The condition that a row starts before it stops."""
        assert self._start
        if not start.measured and start.constant is None:
            raise InvalidRequest(f"{start.label} must be a number, in the unit of {self.stop.label}.")
        match bare(self._stop):
            case Chain(first, (("+", length),)) if deparse(bare(first)) == deparse(bare(self._start)):
                return [self._read.condition(filled("A > 0", A=length))]
        condition = self._read.condition(filled("A < B", A=self._start, B=self._stop))
        named = all(isinstance(bare(each), Name) for each in (self._start, self._stop))
        dated = all(each.interval for each in self.times) and start.range and self.stop.range
        if named or (dated and start.range.step == self.stop.range.step):  # type: ignore[union-attr]
            return [dataclasses.replace(condition, fixed=True, choice=None, comparisons=2)]
        return [condition]

    def _as_factor(self, call: Call) -> Split:
        """For strata() in an interaction, with R's names for its levels."""
        if Name("site") in call.arguments and "site" not in self._read.codebook.variables:
            raise rejection(call, "an effect for each site would show that site's values. Use `meta_analysis`")
        splits = [self._read.split(node) for node in _strata_arguments(call)]
        short = all(isinstance(each := self._read.factor(node), Split) and not each.logical for node in call.arguments)
        names = [[level if short else f"{each.label}={level}" for level in each.levels] for each in splits]
        return crossing(deparse(call), splits, names, ", ")

    def groups(self) -> tuple[Split, ...]:
        """The right side, for an analysis that compares groups."""
        if self.formula.offsets:
            raise InvalidRequest("An offset has no meaning for groups. Take it out, or use `cox`.")
        factors = dict.fromkeys(factor for term in self.formula.terms for factor in term.factors)
        if {factor.label for factor in factors} & set(map(deparse, self.formula.specials)):
            raise InvalidRequest("Only a Cox model can have strata() in an interaction. Add it with +.")
        return tuple(map(self._as_groups, factors))

    def _as_groups(self, factor: Factor) -> Split:
        if isinstance(factor, Split):
            return factor
        return self._read.split(self._read.parse(factor.label))

    def check_slots(self, lines: int, what: str) -> None:
        if lines * self.grid.size > SLOTS:
            raise InvalidRequest(
                f"{lines:,} {what} on a time grid of {self.grid.size:,} points make more than {SLOTS:,} risk sets. "
                f"Merge levels, or give {self.stop.label} a coarser grid in the codebook."
            )

    @property
    def has_safe_ranks(self) -> bool:
        """Whether a median time is as anonymous as a variable's would be."""
        return has_safe_ranks(self._read, self._stop)

    def with_event(self, population: Population) -> Population:
        return Population((*population.conditions, self.event), population.needs)

    def ended_by(self, time: float) -> Split:
        """Whether a row's follow-up has ended by this time."""
        (points,) = self.grid.points_up_to(np.array([time]))
        stop, limit = self.stop, self._just_before(points)

        def codes(block: Block) -> Array:
            stops = stop.values(block)
            return logical_codes(stops < limit, np.isnan(stops))

        label = f"{self.stop.label} <= {number_text(time)}"
        if not self._plain:
            return dataclasses.replace(
                self._read.condition(filled("A < B", A=self._stop, B=number(limit))), label=label
            )
        return Split(
            label,
            self.stop.variables,
            LOGICAL_LEVELS,
            codes,
            logical=True,
            fixed=self.stop.interval,
            settles=self._settled,
        )

    def _just_before(self, point: int) -> float:
        return float(self.grid.time(np.array(point - 0.5)))

    def at_risk(self, time: float) -> Split:
        (points,) = self.grid.points_before(np.array([time]))
        start, stop, limit = self.start, self.stop, self._just_before(points)

        def codes(block: Block) -> Array:
            stops = stop.values(block)
            staying = stops > limit
            return logical_codes(staying & (start.values(block) < time) if start else staying, np.isnan(stops))

        label = f"{f'{self.start.label} < ' if self.start else ''}{number_text(time)} <= {self.stop.label}"
        if not self._plain:
            parts = {"A": self._stop, "B": number(limit), "C": self._start or self._stop, "D": number(time)}
            condition = self._read.condition(filled("A > B & C < D" if self._start else "A > B", **parts))
            return dataclasses.replace(condition, label=label)
        return Split(
            label, variables_of(self.times), LOGICAL_LEVELS, codes, logical=True, fixed=True, settles=self._settled
        )

    def person_at_risk(self, time: float) -> Split:
        """All rows of those who have one at risk. Between two times, this changes only by those who came or went."""
        row = self.at_risk(time)

        def codes(block: Block) -> Array:
            assert block.persons is not None
            return np.isin(block.persons, block.persons[row.codes(block) == 1]).astype(np.int8)

        return Split(f"any({row.label})", row.variables, row.levels, codes, logical=True, fixed=self._plain)


def crossed(splits: Sequence[Split]) -> Split:
    """One split with a level for each combination. With no splits, everyone is in one level."""
    if len(splits) == 1:
        return splits[0]
    names = [[f"{split.label}={level}" for level in split.levels] for split in splits]
    return crossing(", ".join(split.label for split in splits), splits, names, ", ")


def surv_arguments(node: Node) -> tuple[Node | None, Node, Node | None]:
    """The start, the stop and the event. With no event, as in R, everyone has it."""
    call = bare(node)
    if not (isinstance(call, Call) and call.function == "Surv" and call.operands):
        raise InvalidRequest(f"Cannot use {deparse(node)[:200]} as a survival outcome. {_USAGE}")
    bound = bind(call, ("time",), ("time2", "event", "type"))
    late = "time2" in bound and "event" in bound
    if bound.get("type") not in (None, Literal("counting" if late else "right")):
        raise rejection(call, f"only right censoring is available, with or without delayed entry. {_USAGE}")
    if late:
        return bound["time"], bound["time2"], bound["event"]
    return None, bound["time"], bound.get("event") or bound.get("time2")


def _is_status(variable: object) -> bool:
    if isinstance(variable, Number) and variable.min is not None and variable.max is not None:
        return variable.decimals == 0 and variable.max - variable.min < _STATUS_CODES
    return isinstance(variable, Flag | Category)


def event_of(read: Expressions, stop: Node, node: Node | None) -> Node:
    """The condition of the event in Surv()."""
    if node is None:
        return filled("!is.na(A)", A=stop)
    variable = read.describe(condition := read.yes_or_no(node))
    if isinstance(variable, Flag):
        return condition
    if not _is_status(variable):
        raise InvalidRequest(f"{deparse(node)} is not a flag. Write a condition that is true for those with the event.")
    last = variable.levels[-1] if isinstance(variable, Category) else float(getattr(variable, "max", 1))
    example = deparse(filled("A == B", A=node, B=Literal(last)))
    raise InvalidRequest(f"{deparse(node)} is not a flag. Say which value is the event, as in Surv(time, {example}).")


def _strata_arguments(call: Call) -> tuple[Node, ...]:
    if call.named or not call.arguments:
        raise InvalidRequest(f"Cannot use {deparse(call)[:200]}. Write it as strata(a) or strata(a, b).")
    return call.arguments
