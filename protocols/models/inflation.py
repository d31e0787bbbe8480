"""A regression model's secret weights, and the factors by which they inflate the variances of its estimates.

Weights of variance V add about ΣV·h² to an estimate's variance of Σh², where h is a person's influence on it. For h the
sites take a stand-in that needs no fit: the person's outcome times their values in the term, each about the site's
mean, and what any collinearity adds to that. The parties learn only the ratio of the two sums, in each level of each
term, and only to a factor of √2. It has noise of its own, since it is nearly a level's size.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from protocols.arrays import Floats
from protocols.formula.factors import Quantity
from protocols.formula.operations import distinct
from protocols.formula.terms import Column, Term
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import cell_sums
from protocols.job.site import Site
from protocols.models.collinearity import CollinearParts
from protocols.models.design import EvaluatedBlock, Members
from protocols.models.groups import Crossing
from protocols.models.noise import NoiseWeights, Spread, Tabulation, find_spreads
from protocols.models.response import Response
from protocols.mpc.comparison import is_negative
from protocols.sharing.encoding import COUNTS, Encoding, exact_reals

_UNIT = 256
_STEPS = np.array([math.isqrt(1 << power) for power in range(4, 29)])
"""The ratios that are told apart, in units: from 1/64 to 64."""
_STEP_BITS = 15
_SUMS = Encoding(60, 16, COUNTS.spare_bits + _STEP_BITS)
_LARGEST_PART = 2.0**20


def cells_of(terms: Sequence[Term], response: Response, overlaps: Sequence[Crossing]) -> list[Tabulation]:
    """Each term's levels within each class of the outcome, with the values of both. An overlap counts as a term."""
    classes = [*response.splits, *filter(None, [response.success])]
    outcome = _measured(Term((response.factor,)))
    every = (Term(()), *terms, *(Term(tuple(splits)) for splits in overlaps))
    return [Tabulation(distinct([*term.splits, *classes]), (*_measured(term), *outcome)) for term in every]


def _measured(term: Term) -> Iterator[Quantity]:
    return (column for each in term.quantities if each.measured for column in each.basis or (each,))


def _shape(term: Term) -> tuple[int, ...]:
    return tuple(len(split.levels) for split in term.splits)


def _influences(
    weights: NoiseWeights,
    whole: Spread,
    collinear: CollinearParts,
    terms: Sequence[Term],
    timed: bool,
    reading: EvaluatedBlock,
) -> Floats:
    """ΣV·h² and Σh², for each level of each term. The first value of `whole` is the outcome."""
    outcome = whole.cells.values[0]
    parts = whole.parts(reading, reading.cells(()), {})
    squares = {value: part * whole.rows[0] for value, part in zip(whole.cells.values, parts, strict=True)}
    # A censored person's residual is their cumulative hazard, whose mean is the share of events.
    residuals = np.maximum(reading.values(outcome), whole.means[0, 0] ** 2) if timed else squares[outcome]
    portions = weights.portions(reading)
    variances = weights.noise.variance * portions * weights.noise.weights("inflation", reading.block, portions)
    sums = []
    for term, further in zip(terms, collinear.influences(reading, terms), strict=True):
        influences, codes = residuals, reading.cells(term.splits)
        for factor in term.quantities:
            if factor.measured:
                own = np.mean([squares[each] for each in factor.basis], axis=0) if factor.basis else squares[factor]
                influences = influences * own
        influences = np.minimum(influences + residuals * further, _LARGEST_PART)
        sums.append([cell_sums(codes, each, math.prod(_shape(term))) for each in (variances * influences, influences)])
    return np.hstack(sums)


class Inflation(Part):
    def __init__(self, plan: Plan, terms: Sequence[Term], *, timed: bool) -> None:
        super().__init__(plan)
        self._terms, self._timed = [Term(()), *terms], timed

    def prepare(self, members: Members, columns: Sequence[Column], response: Quantity, weights: NoiseWeights) -> None:
        """At a site."""
        self._members, self._columns, self._response, self._weights = members, columns, response, weights

    @site_step
    def add_up(self, site: Site) -> Shares:
        values = distinct([self._response, *itertools.chain(*map(_measured, self._terms))])
        (whole,) = find_spreads(self._members, [Tabulation((), values)])
        collinear = CollinearParts(self._members, self._columns)
        add_up = functools.partial(_influences, self._weights, whole, collinear, self._terms, self._timed)
        size = sum(math.prod(_shape(term)) for term in self._terms)
        return {"sums": exact_reals(self._members.total(add_up, collinear.block_rows, (2, size))[None], _SUMS)}

    async def factors(self, party: Party, columns: Sequence[Column]) -> Floats:
        """For each column, the larger of the factors of its own level and of the levels that it is compared with."""
        sums = (await party.sum(self.add_up))["sums"]
        margins = sums[1][:, None] * _STEPS[None, :-1] - sums[0][:, None] * _UNIT
        beyond = await is_negative(party.engine, margins, _SUMS.pooled_bits + _STEP_BITS)
        (within,) = await party.verdicts("verdict: noise", beyond.reshape(-1))
        steps = (~within).reshape(len(margins), -1).sum(axis=1)
        by_level = 1 + _STEPS[steps] * (steps > 0) / _UNIT

        factors, start, of_intercept = np.ones(len(columns)), 0, by_level[0]
        for term in self._terms:
            table = by_level[start : (start := start + math.prod(_shape(term)))].reshape(_shape(term))
            own = {at: _levels_of(column) for at, column in enumerate(columns) if column.term == term}
            references = table.copy()
            for at, levels in own.items():
                factors[at], references[levels] = table[levels].max(), 1
            factors[list(own)] = np.maximum(factors[list(own)], references.max())
            # A main effect is the effect in the reference levels of whatever it interacts with.
            parts = [bool(each.term.factors) and set(each.term.factors) < set(term.factors) for each in columns]
            factors[parts] = np.maximum(factors[parts], references.max())
            of_intercept = max(of_intercept, references.max(), table.max() if term.quantities else 1)
        factors[0] = of_intercept
        return factors


def _levels_of(column: Column) -> tuple[int | slice, ...]:
    chosen = dict(column.levels)
    return tuple(chosen.get(split, slice(None)) for split in column.term.splits)
