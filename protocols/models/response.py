"""The left side of a GLM's formula."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from protocols.arrays import Floats
from protocols.errors import InvalidRequest
from protocols.formula import forms
from protocols.formula.expressions import Expressions
from protocols.formula.factors import Factor, Quantity, Split, indicator
from protocols.formula.measures import cells_of_kinks
from protocols.formula.operations import combined, holds, is_monotone
from protocols.formula.ranges import BINARY
from protocols.formula.syntax import Call, Node, bare, bind, deparse, rejection
from protocols.models.families import Binomial, Family
from protocols.rows import Block


class Response:
    def __init__(self, node: Node, expressions: Expressions, family: type[Family], link: str | None = None) -> None:
        binomial = issubclass(family, Binomial)
        self.trials: Quantity | None = None
        """With cbind(successes, failures), their sum. The response is then the share of successes."""
        factor: Factor
        if isinstance(call := bare(node), Call) and call.function == "cbind":
            if not binomial:
                raise rejection(node, 'successes and failures need family = "binomial" or "quasibinomial"')
            factor, self.trials = _share_and_trials(call, expressions)
        else:
            factor = expressions.factor(node)
        if not factor.variables:
            raise InvalidRequest("The response is a constant. Name a variable on the left of ~.")
        if isinstance(factor, Split) and not factor.logical and not binomial:
            raise InvalidRequest(
                f'{factor.label} is a category, and a {family.name} response must be a number. Use family = "binomial".'
            )
        if isinstance(factor, Quantity) and not self.trials and (cells := cells_of_kinks(expressions, node)):
            factor = dataclasses.replace(factor, mixed=(*factor.mixed, *cells))
        self.factor = factor
        self.measured = isinstance(factor, Quantity) and factor.measured
        self.family = family(isinstance(factor, Split) or (factor.range == BINARY and not self.measured), link)
        self.splits = (factor,) if isinstance(factor, Split) else factor.splits
        """The classes of the outcome, each of which must be a safe group."""
        self.success: Split | None = None
        """The classes of a number that is a binary outcome if it only holds 0 and 1, whatever the codebook calls it."""
        if isinstance(factor, Quantity) and self.measured and binomial:
            self.success = holds(f"success in {factor.label}", factor, lambda values: values > 0, threshold=True)

    def as_number(self, present: Mapping[Split, Sequence[int]]) -> Quantity:
        """As in R, the first level that anybody has is a failure, and every other level a success."""
        factor = self.factor
        if isinstance(factor, Quantity):
            return factor
        if factor.logical:
            return indicator(factor)

        def values(block: Block) -> Floats:
            return np.asarray(factor.codes(block) != present[factor][0], np.float64)

        return Quantity(factor.label, factor.variables, values, splits=(factor,), measured=False)


def _share_and_trials(call: Call, expressions: Expressions) -> tuple[Quantity, Quantity]:
    bound = bind(call, ("successes", "failures"))
    counts = [expressions.quantity(bound[name]) for name in ("successes", "failures")]
    if any(count.measured for count in counts) and not all(count.linear for count in counts):
        counts = [dataclasses.replace(count, mixed=(*count.mixed, count)) for count in counts]  # they are added
    share = combined(deparse(call), lambda won, lost: won / (won + lost), counts, linear=False)
    trials = combined(f"the trials of {deparse(call)}", np.add, counts, linear=all(each.linear for each in counts))
    if not all(count.linear and count.form and is_monotone(count) for count in counts):
        return share, trials
    # A sum of two linear counts is linear, even in a variable that both name. With no trials, a row's weight is zero.
    form = forms.of_sum(*map(forms.of_variable, sorted(trials.variables)), forms.of_constant(0))
    return dataclasses.replace(share, needs=tuple(counts)), dataclasses.replace(trials, form=form)
