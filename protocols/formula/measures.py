"""Expressions whose own values are summed or ranked, with no model to watch the conditions in them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from typing import Literal

import numpy as np

from protocols.arrays import Floats
from protocols.formula import ranges
from protocols.formula.factors import Quantity, Split
from protocols.formula.operations import distinct, is_monotone, sides_of
from protocols.formula.reader import ExpressionReader
from protocols.formula.syntax import Call, Chain, Name, Node, bare, names_in, rejection
from protocols.formula.variables import Number
from protocols.rows import Block, Rows

_MOST_CELLS = 256
_POINTS, _NEAR, _FAR = 512, 1e-6, 1e15
_FEWEST_VALUES = 21  # with fewer, a product's digits could tell which one a person has


def with_pieces(quantity: Quantity, *more: Split) -> Quantity:
    """The same values. The history is to record each level of the flags and conditions in it, and of `more`."""
    if not (splits := (*quantity.splits, *more)) or (quantity.label.strip("`") in quantity.variables and not more):
        return quantity
    return dataclasses.replace(quantity, pieces=distinct([*quantity.pieces, *map(sides_of, splits)]))


def summed(read: ExpressionReader, node: Node) -> Quantity:
    """It is either a yes or no, with one split whose levels are its 0 and 1, or a number with none."""
    quantity = read.quantity(node)
    if not quantity.variables:
        raise rejection(node, "it is a constant. Name a variable")
    if isinstance(bare(node), Name) or not isinstance(read.factor(node), Quantity):
        return with_pieces(quantity)
    if quantity.range == ranges.BINARY and not quantity.measured:
        return dataclasses.replace(summed(read, Chain(node, (("==", read.parse("1")),))), label=quantity.label)
    if (size := math.prod(len(each.levels) for each in quantity.splits)) > _MOST_CELLS:
        raise rejection(node, f"its conditions make over {_MOST_CELLS} combinations. Simplify it")
    cells = itertools.product(*(range(len(each.levels)) for each in quantity.splits)) if size > 1 else ()
    return dataclasses.replace(
        with_pieces(quantity),
        splits=(),
        measured=True,
        needs=(quantity,),
        form=None if quantity.splits else quantity.form,
        # Dates lie too far from their origin for one of them to dominate.
        mixed=(
            *(each for each in quantity.mixed if not each.dated),
            *(_cell(quantity, each) for each in cells),
            *cells_of_kinks(read, node),
        ),
    )


def cells_of_kinks(read: ExpressionReader, node: Node) -> list[Quantity]:
    """Each combination of the sides of its kinks, steps and conditions, if it combines those with another variable.

    A combination that held one person could give them a value that nobody else can have. Noise does not hide that:
    under any weights, the mean square of zeros and ones is their mean.
    """
    operands = inner.operands if isinstance(inner := bare(node), Call | Chain) else []
    varying = [each for each in operands if names_in(each) & read.codebook.variables.keys()]
    if len(varying) == 1:
        return cells_of_kinks(read, varying[0])
    if not varying or not isinstance(whole := read.factor(node), Quantity):
        return []
    if len(whole.variables) < 2 or whole.interval or whole.dated or not (whole.pieces or whole.stepped):
        return []
    splits = distinct([*whole.splits, *(split for family in whole.pieces for split, _ in family)])
    if (whole.stepped and whole.intricate) or math.prod(len(each.levels) for each in splits) > _MOST_CELLS:
        raise rejection(
            node,
            "its steps and kinks cannot be checked. Round last, use fewer of them, "
            "or give the rounded variable a narrow min and max in the codebook",
        )
    crossed = dataclasses.replace(whole, label=f"the pieces of {whole.label}", splits=splits)
    cells = itertools.product(*(range(len(each.levels)) for each in splits))
    # A model checks only its measured parts for dominance.
    return [dataclasses.replace(_cell(crossed, each), measured=True) for each in cells]


def _cell(quantity: Quantity, levels: tuple[int, ...]) -> Quantity:
    def values(block: Block) -> Floats:
        inside = [split.codes(block) == level for split, level in zip(quantity.splits, levels, strict=True)]
        return np.asarray(np.all(inside, axis=0), np.float64)

    return Quantity(f"cell {levels} of {quantity.label}", quantity.variables, values, measured=False)


def has_safe_ranks(read: ExpressionReader, node: Node) -> bool:
    """Whether the value at a rank is as anonymous as a variable's own.

    The median of `lab + 1000 * id` would name its person, and a function that turns could bring the highest value to
    the middle. Neither holds for a monotone function of one variable, or the gap between two dates or measurements.
    """
    quantity = read.quantity(node)
    if len(quantity.variables) == 1 and not quantity.splits:
        return _course(read, quantity) == "safe"
    if len(quantity.variables) == 1 and quantity.choice:  # such as ifelse(x == 999, NA, x)
        return sum(each.variables != frozenset() for each in quantity.choice) == 2 and _only_drops(read, quantity)
    match bare(node):
        case Chain(left, (("-", right),)) if isinstance(bare(left), Name) and isinstance(bare(right), Name):
            one, other = (read.quantity(each) for each in (left, right))
            alike = (one.range, one.unit) == (other.range, other.unit) and _is_fine(one)
            return quantity.interval or (alike and bool(one.range and one.range.reach < ranges.UNBOUNDED))
    return quantity.interval


def _course(read: ExpressionReader, quantity: Quantity) -> Literal["safe", "ties", "turns"]:
    """Of a function of one variable. It `ties` if it may level off where the history cannot see, as by overflow.

    With no zero that an analyst can move, and no overflow, its pieces show where it is level. Any other function has
    at most one turn, and is tried across the variable's range.
    """
    if quantity.turns > 1:
        return "turns"
    if quantity.form and not quantity.nearness:
        return "safe"
    (name,) = quantity.variables
    points = _across(read.quantity(Name(name)).range or ranges.Range(-math.inf, math.inf))
    values = np.concatenate([quantity.values(each) for each in Rows(len(points), {name: points}).blocks()])
    values = values[~np.isnan(values)]
    rises, falls = values[1:] > values[:-1], values[1:] < values[:-1]
    return "turns" if rises.any() and falls.any() else "safe" if (rises | falls).all() else "ties"


def _across(span: ranges.Range) -> Floats:
    """Rising values of a variable: both ends, points of every size, and near neighbours."""
    low, high, step = max(span.low, -_FAR), min(span.high, _FAR), float(span.step or _NEAR)
    sizes = np.geomspace(step, _FAR, _POINTS)
    points = np.concatenate([np.linspace(low, high, _POINTS), sizes, -sizes])
    near = np.maximum(step, abs(points) * _NEAR)
    return np.unique(np.clip(np.rint(np.concatenate([points - near, points, points + near]) / step) * step, low, high))


def _only_drops(read: ExpressionReader, quantity: Quantity) -> bool:
    assert quantity.choice
    kept = [each for each in quantity.choice[1:] if isinstance(each, Quantity) and not math.isnan(each.constant or 0)]
    if len(kept) != 1 or kept[0].splits or not kept[0].variables:
        return False
    return _course(read, kept[0]) == "safe"


def _is_fine(quantity: Quantity) -> bool:
    values = quantity.range and quantity.range.multiples()
    return quantity.measured and (values is None or len(values) >= _FEWEST_VALUES)


def ranked(read: ExpressionReader, node: Node) -> Quantity:
    """For quantiles. Those of a product or ratio are intricate, since its digits can tell its factors."""
    quantity = read.quantity(node)
    if not quantity.measured:
        raise rejection(node, "a flag, a condition or a constant has no quantiles or ranks. Count it with `table`")
    if isinstance(bare(node), Name):
        return quantity

    def values(block: Block) -> Floats:
        return np.clip(quantity.values(block), -sys.float_info.max, sys.float_info.max)

    if has_safe_ranks(read, node):
        return dataclasses.replace(with_pieces(quantity), values=values, mixed=())
    if len(quantity.variables) == 1 and not quantity.splits and _course(read, quantity) == "ties":
        return dataclasses.replace(with_pieces(quantity), values=values, mixed=(), intricate=True)
    factors = [read.quantity(Name(name)) for name in quantity.variables]
    numbers = all(
        isinstance(read.codebook.lookup(each.label.strip("`")), Number) and _is_fine(each) for each in factors
    )
    if not (numbers and is_monotone(quantity) and not quantity.nearness and not quantity.pieces):
        raise rejection(
            node,
            "a quantile or a rank is one person's, and this expression could tell whose. Use a rising or falling "
            "function of one variable, the time between two dates, or a product or ratio of measurements",
        )
    return dataclasses.replace(quantity, values=values, mixed=(), intricate=True)
