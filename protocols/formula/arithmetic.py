"""Arithmetic, powers and functions, with what the guards need to keep a term from hiding a probe for one person.

A term that is another plus something tiny gives away the sum of that something. So whatever is added to anything, or is
the argument of exp(), is `mixed` in: it must pass the rule on dominance by itself. A root, a logarithm, a divisor or
exp() of something that can turn could draw a kink or a step that no set of the history shows, and is `intricate`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from protocols.formula import forms, ranges
from protocols.formula.factors import Quantity
from protocols.formula.operations import (
    derived,
    distinct,
    is_monotone,
    shared_unit,
    singular_at_zero,
    steep_at_zero,
    with_movable_zero,
)
from protocols.formula.ranges import Range
from protocols.formula.reader import ExpressionReader
from protocols.formula.syntax import Call, Chain, Name, Node, bind, deparse, filled, rejection

OPERATORS: dict[str, np.ufunc] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
}
_LOWEST_POWER = 0.1
_TAME_DIGITS = 110
_GENTLE_EXPONENT = 20.0  # exp() of a wider range can make a sharp step, as in 1/(1 + exp(50 * (age - 60)))


def signed(read: ExpressionReader, call: Call) -> Quantity:
    operand = read.quantity(call.arguments[0])
    compute = np.negative if call.function == "-" else np.positive
    span = ranges.through(compute, operand.range, step=operand.range and operand.range.step)
    result = derived(call, compute, [operand], linear=operand.linear, form=operand.form, range=span, total=True)
    return dataclasses.replace(result, factored=operand.factored, exact=operand.exact)


def chained(read: ExpressionReader, chain: Chain) -> Quantity:
    operands = [read.quantity(operand) for operand in chain.operands]
    signs, span = [sign for sign, _ in chain.rest], operands[0].range
    for sign, operand in zip(signs, operands[1:], strict=True):
        span = ranges.of_operation(sign, OPERATORS[sign], span, operand.range)

    def compute(result: Any, *others: Any) -> Any:
        for sign, other in zip(signs, others, strict=True):
            result = OPERATORS[sign](result, other)
        return result

    result = (_product if chain.operator in ("*", "/") else _sum)(read, chain, compute, operands, span)
    return dataclasses.replace(result, exact="/" not in signs and all(each.exact for each in operands))


def _product(
    read: ExpressionReader, chain: Chain, compute: Any, operands: Sequence[Quantity], span: Range | None
) -> Quantity:
    factors = list(zip(["*", *(sign for sign, _ in chain.rest)], operands, strict=True))
    varying = [(sign, each) for sign, each in factors if each.constant is None]
    scaled = varying[0][1] if len(varying) == 1 and varying[0][0] == "*" else None
    for (sign, node), operand in zip(chain.rest, operands[1:], strict=True):
        if sign == "/" and operand.constant is None:
            read.note_pole(chain, node, "!= 0")
    marked = [_under_a_pole(each) if sign == "/" else each for sign, each in factors]
    form = forms.of_product(*(_as_divisor(each) if sign == "/" else each.form for sign, each in factors))
    result = derived(chain, compute, marked, linear=bool(scaled and scaled.linear), form=form, range=span)
    interval = bool(scaled and scaled.interval)
    return dataclasses.replace(result, factored=all(each.factored for each in operands), interval=interval)


def _sum(
    read: ExpressionReader, chain: Chain, compute: Any, operands: Sequence[Quantity], span: Range | None
) -> Quantity:
    linear, form = all(each.linear for each in operands), forms.of_sum(*(each.form for each in operands))
    total = derived(chain, compute, operands, linear=linear, form=form, range=span)
    parts = [part for each in operands for part in _ingredients(read, each)]
    signed = list(zip(["+", *(sign for sign, _ in chain.rest)], operands, strict=True))
    dates = sorted(sign for sign, each in signed if each.dated or each.calendar)
    only_dates = all(each.calendar or each.constant is not None for each in operands)
    return dataclasses.replace(
        with_movable_zero(total),
        mixed=distinct([*total.mixed, *parts]),
        dated=dates == ["+"] and any(each.dated for each in operands),
        interval=(dates == ["+", "-"] and only_dates)
        or [each.interval for each in operands if each.variables] == [True],
        calendar=dates == ["+"] and only_dates,
        unit="days" if dates == ["+", "-"] else shared_unit(operands),
    )


def _ingredients(read: ExpressionReader, quantity: Quantity) -> list[Quantity]:
    if quantity.linear:
        return [read.quantity(Name(name)) for name in sorted(quantity.variables)]
    return [quantity]


def _as_divisor(divisor: Quantity) -> forms.Form | None:
    if not divisor.measured and divisor.range and not divisor.range.holds(0):
        return divisor.form
    if divisor.constant is None:
        return forms.of_power(divisor.form, -1)
    return divisor.form if divisor.constant else None


def _is_tame(argument: Quantity) -> bool:
    """Whether it neither turns nor grows steeply, so that no function of it has a feature where the analyst wants."""
    form = argument.form
    if argument.linear or not argument.measured:
        return True
    return bool(form and form.digits <= _TAME_DIGITS and (not argument.nearness or forms.once_each(form.mentions)))


def _under_a_pole(argument: Quantity) -> Quantity:
    understood = argument.factored or not argument.nearness or _is_tame(argument)
    return dataclasses.replace(singular_at_zero(argument), intricate=argument.intricate or not understood)


def _of_one_argument(result: Quantity, argument: Quantity) -> Quantity:
    """A power or a logarithm lacks a value only where its argument is below some bound."""
    return dataclasses.replace(result, one_sided=argument.linear and bool(argument.form) and is_monotone(argument))


def _under_a_root(argument: Quantity, power: float) -> Quantity:
    """The root of a square has a kink. A root of a root is 1 for everyone except those at zero."""
    argument = steep_at_zero(argument)
    if argument.linear:
        return argument
    low = (argument.form.least_power if argument.form else 0) * abs(power) < _LOWEST_POWER
    turning = bool(argument.nearness) and not _is_tame(argument)
    return dataclasses.replace(argument, intricate=argument.intricate or low or turning)


def raised(read: ExpressionReader, node: Node, base: Node, exponent: Node) -> Quantity:
    argument, varying = read.quantity(base), read.quantity(exponent)
    if (power := varying.constant) is None:
        return _raised_by_person(read, node, argument, varying)
    # NumPy, like R, makes NA^0 equal 1, which would turn a missing value into a present one.
    if power == 0 or not np.isfinite(power):
        raise rejection(node, "the exponent must be a finite number other than zero")
    if abs(power) < _LOWEST_POWER and argument.constant is None:
        raise rejection(node, f"so high a root is nearly constant. Use a power of {_LOWEST_POWER} or more, or log()")
    if power < 0 and argument.constant is None:
        read.note_pole(node, base, "!= 0")
    argument = _under_a_pole(argument) if power < 0.5 else argument
    argument = _under_a_root(argument, power) if power % 1 else argument
    step = argument.range and argument.range.step
    span = ranges.through(
        lambda values: values**power, argument.range, step=step ** int(power) if step and power in (1, 2, 3) else None
    )
    if span and power < 0 and argument.range and argument.range.holds(0) and power % 1 == 0:
        span = Range(-np.inf, np.inf)  # a zero can have either sign
    form = forms.of_power(argument.form, power)
    result = derived(node, lambda values: values**power, [argument], linear=False, form=form, range=span)
    result = dataclasses.replace(result, factored=argument.factored, turns=argument.folded_turns)
    return _of_one_argument(result, argument)


def _power(base: Any, exponent: Any) -> Any:
    return np.where(np.isnan(base) | np.isnan(exponent), np.nan, base**exponent)


def _raised_by_person(read: ExpressionReader, node: Node, base: Quantity, exponent: Quantity) -> Quantity:
    if base.constant is not None:
        if not 0 < base.constant < np.inf or base.constant == 1:
            raise rejection(node, "the base must be a positive number other than 1")
        return _exponential(read, node, exponent, functools.partial(np.power, base.constant))
    # As in a formula for kidney function, whose exponent depends on sex.
    powers = exponent.range if not exponent.measured and exponent.range and not exponent.range.holds(0) else None
    lowest = min(abs(powers.low), abs(powers.high)) if powers else 0
    base = _under_a_root(_under_a_pole(base), lowest)
    span = ranges.through(_power, base.range, powers) if base.range and base.range.low >= 0 else None
    form = powers and forms.of_product(forms.of_power(base.form, -powers.reach), exponent.form)
    result = derived(node, _power, [base, exponent], linear=False, form=form, range=span)
    turns = base.folded_turns + exponent.turns if powers else np.inf
    return dataclasses.replace(result, intricate=result.intricate or lowest < _LOWEST_POWER, turns=turns)


def exponential(read: ExpressionReader, call: Call) -> Quantity:
    return _exponential(read, call, read.quantity(bind(call, ("x",))["x"]), np.exp)


def _exponential(read: ExpressionReader, node: Node, argument: Quantity, function: Callable[[Any], Any]) -> Quantity:
    span, form = ranges.through(function, argument.range), None
    if span and argument.form and 1e-30 < span.low <= span.high < min(span.low * math.exp(_GENTLE_EXPONENT), 1e30):
        steps = forms.of_steps(argument.form)
        form = steps and dataclasses.replace(steps, digits=30)
    result = derived(node, function, [argument], linear=False, form=form, range=span, total=True)
    mixed = distinct([*result.mixed, *_ingredients(read, argument)])
    return dataclasses.replace(result, mixed=mixed, intricate=result.intricate or not _is_tame(argument))


def applied(read: ExpressionReader, call: Call) -> Quantity:
    bound = bind(call, ("x",), ("base",) if call.function == "log" else ())
    argument, function = read.quantity(bound["x"]), FUNCTIONS[call.function]
    if "base" in bound:
        if not 0 < (base := read.number(bound["base"])) < np.inf or base == 1:
            raise rejection(call, "the base must be a positive number other than 1")
        function = functools.partial(_logarithm, base)
    if call.function == "sqrt":
        argument, form = _under_a_root(argument, 0.5), forms.of_power(argument.form, 0.5)
    else:
        form = None if call.function == "log1p" else forms.of_logarithm(argument.form)
        if call.function == "log1p":
            plus_one = _under_a_pole(read.quantity(filled("A + 1", A=bound["x"])))
            argument = dataclasses.replace(argument, mixed=plus_one.mixed, intricate=plus_one.intricate)
        else:
            argument = _under_a_pole(argument)
        if argument.constant is None:
            read.note_pole(call, bound["x"], "> -1" if call.function == "log1p" else "> 0")
    result = derived(
        call, function, [argument], linear=False, form=form, range=ranges.through(function, argument.range)
    )
    return _of_one_argument(result if call.function == "sqrt" else with_movable_zero(result), argument)


def _logarithm(base: float, values: Any) -> Any:
    return np.log(values) / np.log(base)


def as_number(read: ExpressionReader, call: Call) -> Quantity:
    inner = bind(call, ("x",))["x"]
    return dataclasses.replace(read.scores(inner) or read.quantity(inner), label=deparse(call), dated=False)
