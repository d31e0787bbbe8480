"""Reads an expression as the kind of thing that its place calls for: a number, levels, a condition or a list."""

from __future__ import annotations

import dataclasses
import datetime
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from protocols import limits
from protocols.formula.constants import KnownStatistics, PooledConstants
from protocols.formula.dates import FIRST_DAY, LAST_DAY, date_text, days_of
from protocols.formula.definitions import as_definitions, defined_nodes, spelled_out, with_definitions
from protocols.formula.factors import Factor, Quantity, Split, indicator, logical_codes
from protocols.formula.operations import tested
from protocols.formula.ranges import BINARY, Range
from protocols.formula.syntax import (
    Call,
    Chain,
    Defined,
    Literal,
    Name,
    Node,
    bare,
    bind,
    deparse,
    filled,
    number,
    number_text,
    parse,
    rejection,
)
from protocols.formula.variables import Category, Date, Flag, Number, Vocabulary

_CODES = 20  # a number with at most so many values is a code, and makes groups by itself
_LARGEST_BOUND = 1e15
_CONSTANTS: dict[str, float | bool] = {"T": True, "F": False, "pi": math.pi}
_MISSING = {"NA", "NA_real_", "NA_integer_", "NA_character_"}


class ExpressionReader(ABC):
    """The grammar's functions read their arguments through this. `Expressions` adds the table of those functions."""

    def __init__(
        self, codebook: Vocabulary, define: Mapping[str, Any] | None = None, known: KnownStatistics | None = None
    ) -> None:
        """Without `known`, which may be empty, nothing can be taken from the data."""
        self.codebook, self.definitions = codebook, as_definitions(define)
        self.defined = defined_nodes(self.definitions, codebook.variables)
        self.constants = None if known is None else PooledConstants(known)
        self.open_cases = 0
        """How many choices deep `choices.by_cases` is."""
        self._sequence_room = limits.GROUPS
        self.poles: dict[str, str] = {}
        """The conditions that keep the expressions read so far finite, each with an expression that needs it."""

    @property
    def provisional(self) -> bool:
        """Whether stand-ins have been used for some constant."""
        return bool(self.constants and self.constants.wanted)

    def parse(self, text: str) -> Node:
        """Outside a formula, a variable's name needs no backticks, however it is spelled."""
        named = text in self.codebook.variables or text in self.defined
        return with_definitions(Name(text) if named else parse(text), self.defined)

    def unambiguous(self, label: str) -> str:
        """A label with the meaning of its defined names and pooled constants, which the next request may change."""
        used = (
            each for name, each in self.defined.items() if re.search(rf"(?<![\w.]){re.escape(name)}\d*(?![\w.])", label)
        )
        label = "; ".join([label, *sorted(f"{deparse(node)} = {deparse(spelled_out(node))}" for node in used)])
        stated = self.constants.stated if self.constants and "(" in label else {}
        return "; ".join([label, *(text for call, text in stated.items() if call in label or self.defined)])

    def as_written(self, node: Node) -> Node:
        """What is behind brackets and defined names. T, F and pi are constants, unless they are variables."""
        if isinstance(node := bare(node), Name) and node.text in _CONSTANTS.keys() - self.codebook.variables.keys():
            return Literal(_CONSTANTS[node.text])
        return node

    def is_na(self, node: Node) -> bool:
        return isinstance(node := bare(node), Name) and node.text in _MISSING - self.codebook.variables.keys()

    @abstractmethod
    def scores(self, node: Node) -> Quantity | None:
        """The numbers of a factor's levels, or None if it is no factor."""

    @abstractmethod
    def number_levels(self, node: Node) -> Split:
        """A level for each value that a number can take."""

    @abstractmethod
    def pooled_items(self, call: Call, open_ends: bool) -> list[Node]: ...

    @abstractmethod
    def factor(self, node: Node) -> Factor: ...

    def quantity(self, node: Node) -> Quantity:
        factor = self.factor(node)
        if isinstance(factor, Quantity):
            return factor
        if not factor.logical:
            raise rejection(
                node, "it is a category, and a number is needed here. Compare it with a level, or use a table"
            )
        return indicator(factor)

    def split(self, node: Node) -> Split:
        """Levels to group or tabulate by."""
        factor = self.factor(node)
        if isinstance(factor, Split):
            return factor
        if isinstance(bare(node), Name) and factor.splits:
            return dataclasses.replace(factor.splits[0], label=factor.label)
        if 0 < _value_count(factor) <= _CODES:
            return dataclasses.replace(self.number_levels(node), label=factor.label)
        listable = 0 < _value_count(factor) <= limits.GROUPS
        how = f"Write cut({factor.label}, c(…))" + f" or factor({factor.label})" * listable
        raise rejection(node, f"it is a number, and levels are needed here. {how}")

    def describe(self, node: Node) -> Number | Category | Flag | Date:
        """What the codebook would say of the expression."""
        if isinstance(node, Name) and node.text not in self.defined:
            return self.codebook.lookup(node.text)
        factor, own = self.factor(node), self.definitions.get(node.text) if isinstance(node, Name | Defined) else None
        label = own.label if own else None
        if isinstance(factor, Split) and not factor.logical:
            return Category.model_construct(type="category", levels=factor.levels, label=label)
        if isinstance(factor, Split) or (factor.range == BINARY and not factor.measured):
            return Flag(type="flag", label=label)
        span = factor.range or Range(-math.inf, math.inf)
        low, high = (each if abs(each) < _LARGEST_BOUND else None for each in span[:2])
        if factor.dated and span.step == 1 and days_of(FIRST_DAY) <= span.low <= span.high <= days_of(LAST_DAY):
            first, last = (datetime.date.fromisoformat(date_text(each)) for each in span[:2])
            return Date(type="date", label=label, min=first, max=last)
        return Number(type="number", label=label, min=low, max=high, decimals=span.decimals, unit=factor.unit)

    def yes_or_no(self, node: Node) -> Node:
        """As a condition, if it is a number that is coded 0 and 1, or 1 and 2 as R's survival package allows."""
        factor = self.factor(node)
        if isinstance(factor, Quantity) and factor.range in (BINARY, Range(1, 2, Fraction(1))):
            plain_flag = not factor.measured and isinstance(bare(node), Name)
            return node if plain_flag else filled("A == B", A=node, B=Literal(factor.range.high))
        return node

    def note_pole(self, node: Node, argument: Node, finite_if: str) -> None:
        """`node` is infinite unless `argument` meets the comparison, which the codebook's range may rule out."""
        if not ((span := self.quantity(argument).range) and span.low > 0):
            self.poles.setdefault(f"{deparse(argument)} {finite_if}", deparse(node))

    def condition(self, node: Node) -> Split:
        factor = self.factor(node)
        if isinstance(factor, Split) and factor.logical:
            return factor
        if isinstance(factor, Quantity) and not factor.measured:
            if not isinstance(bare(node), Name):
                nonzero = self.condition(filled("A != 0", A=node))
                # Splits with one label are taken for the same, and `split` gives this label to the number's values.
                return dataclasses.replace(nonzero, label=factor.label) if factor.range == BINARY else nonzero
            values = factor.values
            return tested(
                node, lambda block: logical_codes((found := values(block)) != 0, np.isnan(found)), factor, equality=True
            )
        raise rejection(node, "a condition is needed here. Compare it with something, as in age >= 50")

    def number(self, node: Node) -> float:
        value = self.quantity(node).constant
        if value is None:
            raise rejection(node, "a fixed number is needed here")
        return value

    def switch(self, node: Node) -> bool:
        return bool(self.number(node))

    def numbers(self, node: Node) -> list[float]:
        return [self.number(item) for item in self.items(node)]

    def items(self, node: Node, *, open_ends: bool = False) -> list[Node]:
        """The members of a list. With `open_ends`, the least and the greatest value of the data are infinite."""
        match node := bare(node):
            case Call("c"):
                return [item for each in node.operands for item in self.items(each, open_ends=open_ends)]
            case Call("as.Date", (Call("c") as inner,), ()):
                return [Call("as.Date", (item,)) for item in self.items(inner)]
            case Call("unique" | "unname" as function, (inner,), ()):
                found = self.items(inner, open_ends=open_ends)
                return found if function == "unname" else list({deparse(each): each for each in found}.values())
            case Call("quantile" | "min" | "max"):
                return self.pooled_items(node, open_ends)
            case Call("paste0", (Literal(str(start)), inner), ()):
                return [Literal(start + number_text(each)) for each in self.numbers(inner)]
            case Chain(start, ((":", stop),)):
                return self._sequence(node, self.number(start), self.number(stop), 1.0)
            case Call("seq"):
                bound = bind(node, ("from", "to"), ("by", "length.out", "length"))
                ends = self.number(bound["from"]), self.number(bound["to"])
                if count := bound.get("length.out") or bound.get("length"):
                    return self._sequence(node, *ends, (ends[1] - ends[0]) / max(self.number(count) - 1, 1e-9))
                return self._sequence(node, *ends, self.number(bound.get("by", Literal(1.0))))
            case Chain() if node.operator in ("+", "-", "*", "/"):
                return self._elementwise(node, [self.items(each) for each in node.operands])
        return [node]

    def _elementwise(self, chain: Chain, lists: list[list[Node]]) -> list[Node]:
        if len(sizes := {len(each) for each in lists} - {1}) > 1:
            raise rejection(chain, "its lists differ in length")
        if not sizes:
            return [chain]
        (size,), signs = sizes, [sign for sign, _ in chain.rest]
        if size * len(lists) > limits.EXPRESSION_PARTS:
            raise rejection(chain, "it is too long. Write the list itself")
        rows = zip(*(each * size if len(each) == 1 else each for each in lists), strict=True)
        return [number(self.number(Chain(first, tuple(zip(signs, others, strict=True))))) for first, *others in rows]

    def _sequence(self, node: Node, start: float, stop: float, step: float) -> list[Node]:
        if not (0 < step < math.inf and 0 <= (stop - start) / step < self._sequence_room):
            raise rejection(node, f"sequences must rise, and hold at most {limits.GROUPS} numbers in one request")
        length = int((stop - start) / step + 1e-10) + 1
        self._sequence_room -= length
        return [Literal(min(start + index * step, stop)) for index in range(length)]


def _value_count(quantity: Quantity) -> int:
    return len((quantity.range and quantity.range.multiples()) or ()) if quantity.variables else 0
