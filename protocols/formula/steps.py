"""Functions that move in steps: round(), floor() and their kin, %/%, %%, and the year and month of a date.

Two such functions can differ in one person, as floor(x) and floor(x + 0.001) may. The history finds that out if each
lies in the span of its recorded sets. A set for each step would do, but the outer steps hold few people. So the steps
are numbered, and there is a set for each binary digit of that number.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from protocols.arrays import Array, Floats
from protocols.formula import forms, ranges
from protocols.formula.dates import FIRST_DAY, LAST_DAY, days_of
from protocols.formula.factors import LOGICAL_LEVELS, Quantity, Split, logical_codes
from protocols.formula.operations import derived, distinct
from protocols.formula.reader import ExpressionReader
from protocols.formula.syntax import Call, Chain, Literal, Name, Node, bare, bind, deparse, rejection
from protocols.rows import Block

WHOLE: dict[str, Callable[[Any], Any]] = {"floor": np.floor, "ceiling": np.ceil, "trunc": np.trunc}
_MOST_DIGITS = 16


def _stepped(node: Node, function: Callable[[Any], Any], argument: Quantity, step: Fraction) -> Quantity:
    span = ranges.through(function, argument.range, step=step)
    result = derived(
        node, function, [argument], linear=False, form=forms.of_steps(argument.form), range=span, total=True
    )
    if result.constant is not None:
        return result
    return dataclasses.replace(
        _with_digits(result, argument),
        stepped=argument.variables,
        interval=argument.interval,
        exact=step % 1 == 0,
    )


def _with_digits(steps: Quantity, argument: Quantity) -> Quantity:
    numbers = steps.range and steps.range.multiples()
    if not numbers or len(numbers) > 1 << _MOST_DIGITS or (argument.conditions and not argument.interval):
        return dataclasses.replace(steps, intricate=True)
    assert steps.range and steps.range.step
    size, first = float(steps.range.step), numbers.start

    def digit(place: int) -> Split:
        def codes(block: Block) -> Array:
            values = np.rint(steps.values(block) / size) - first
            missing = np.isnan(values)
            values[missing] = 0
            return logical_codes((values.astype(np.int32) >> place) & 1 == 1, missing)

        label = f"digit {place} of {steps.label}"
        # No variable of an interval can be given more weight than the other.
        return Split(label, steps.variables, LOGICAL_LEVELS, codes, True, needs=(steps,), fixed=argument.interval)

    digits = [digit(place) for place in range(max(len(numbers) - 1, 1).bit_length())]
    family = tuple((each, 1) for each in digits)
    return dataclasses.replace(steps, pieces=distinct([*steps.pieces, family]))


def _to_multiples(call: Call, function: Callable[[Any], Any], argument: Quantity, step: Fraction) -> Quantity:
    own = argument.range and argument.range.step
    # A product or quotient can fall just short of the multiple that it stands for.
    if own is not None and own % step == 0 and (argument.exact or call.function == "round"):
        return dataclasses.replace(argument, label=deparse(call), dated=False)
    return dataclasses.replace(_stepped(call, function, argument, step), unit=argument.unit)


def whole(read: ExpressionReader, call: Call) -> Quantity:
    inner = bind(call, ("x",))["x"]
    argument = (read.scores(inner) if call.function == "as.integer" else None) or read.quantity(inner)
    return _to_multiples(call, WHOLE.get(call.function, np.trunc), argument, Fraction(1))


def _round(digits: int, values: Floats) -> Floats:
    """As R since 4.0: the nearer of the two candidates as they are stored, and the even one in a tie."""
    if not digits:
        return np.rint(values)
    sizes, scale = np.abs(values), 10.0**digits
    below = np.floor(sizes * scale)
    low, high = below / scale, np.ceil(sizes * scale) / scale
    down = (sizes - low < high - sizes) | ((sizes - low == high - sizes) & (below % 2 == 0))
    return np.asarray(np.copysign(np.where(sizes * scale < 1e15, np.where(down, low, high), sizes), values))


def rounded(read: ExpressionReader, call: Call) -> Quantity:
    bound = bind(call, ("x",), ("digits",))
    if (digits := read.number(bound.get("digits", Literal(0.0)))) not in range(-12, 13):
        raise rejection(call, "digits must be a whole number from -12 to 12")
    step = Fraction(10) ** -int(digits)
    return _to_multiples(call, functools.partial(_round, int(digits)), read.quantity(bound["x"]), step)


def divided(read: ExpressionReader, chain: Chain, left: Node, sign: str, right: Node) -> Quantity:
    argument, divisor = read.quantity(left), read.number(right)
    if not 0 < divisor < math.inf or not (argument.range and argument.range.reach < math.inf):
        raise rejection(chain, f"{sign} takes a number that is always finite, and a fixed positive one")
    quotient = _stepped(Chain(left, (("%/%", right),)), lambda values: values // divisor, argument, Fraction(1))
    if sign == "%/%":
        return quotient
    step = ranges.either(argument.range, ranges.of_constant(divisor))
    span = ranges.Range(0.0, divisor, step and step.step)
    rest = derived(chain, lambda values: values % divisor, [argument], linear=False, form=None, range=span)
    return dataclasses.replace(rest, pieces=quotient.pieces, intricate=quotient.intricate, turns=math.inf)


def _months(days: Floats) -> Floats:
    """Since January 1970."""
    missing = np.isnan(days)
    dates = np.floor(np.where(missing, 0, days)).astype(np.int64).astype("datetime64[D]")
    return np.where(missing, np.nan, dates.astype("datetime64[M]").astype(np.float64))


def _year(days: Floats) -> Floats:
    return np.asarray(np.floor(_months(days) / 12) + 1970)


def calendar(read: ExpressionReader, call: Call) -> Quantity:
    date = read.quantity(inner := bind(call, ("x",))["x"])
    if not (date.dated and date.range and days_of(FIRST_DAY) <= date.range.low <= date.range.high <= days_of(LAST_DAY)):
        raise rejection(call, "a date is needed here. If it is a sum, give its variables min and max in the codebook")
    if call.function == "year":
        return _stepped(call, _year, date, Fraction(1))
    span = ranges.Range(1.0, 12.0, Fraction(1))
    month = derived(call, lambda days: _months(days) % 12 + 1, [date], linear=False, form=None, range=span)
    if month.constant is not None:
        return month
    turns = 1 if isinstance(bare(inner), Name) else math.inf
    return dataclasses.replace(_with_digits(month, date), turns=turns, stepped=date.variables)
