"""A site's sums of Pohar Perme's weights: one over each person's expected survival, which grows with follow-up."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Bools, Floats, Integers
from protocols.consortium.life_table import Lifelines
from protocols.models.survival.risk_sets import Copies, RiskSets, Stays
from protocols.rows import Block

WEIGHT_BITS = 16
"""A weight stops growing at this power of two, which only somebody whose death was never recorded can reach."""
_KNOTS_A_YEAR = 12
_VALUES_AT_ONCE = 1 << 18


class _Batch(NamedTuple):
    """Some people of a block."""

    lifelines: Lifelines
    lines: Integers
    entries: Integers
    exits: Integers
    """These two are the edges at which they enter and leave the risk sets."""
    events: Bools
    copies: Floats

    def weights(self, years: Floats) -> Floats:
        return np.asarray(np.exp(np.minimum(self.lifelines.cumulative_hazard(years), WEIGHT_BITS * math.log(2))))


@dataclasses.dataclass(frozen=True)
class Weights:
    sets: RiskSets
    edges: Floats
    """Years since the start of follow-up: zero, and then each point of the grid."""
    lifelines: Callable[[Block], Lifelines]

    def _add_up(
        self, add: Callable[..., None], columns: int, copies: Copies | None, *shapes: tuple[int, ...]
    ) -> list[Floats]:
        """As `Pieces.add_up`, in batches that are small enough to have their weights at so many times."""
        lifelines, points, step = self.lifelines, self.sets.shape[1], max(_VALUES_AT_ONCE // columns, 1)

        def add_block(stays: Stays, *tables: Floats) -> None:
            whole, (lines, exits) = lifelines(stays.block), np.divmod(stays.exits, points)
            entries = np.zeros_like(lines) if stays.entries is None else stays.entries % points
            rest: Sequence[Array] = (
                lines,
                entries,
                exits + 1,
                stays.events,
                copies(stays.block) if copies else np.ones(len(lines)),
            )
            for start in range(0, len(lines), step):
                own = slice(start, start + step)
                some = Lifelines(whole.rates, whole.strata[own], whole.ages[own], whole.years[own])
                add(_Batch(some, *(each[own] for each in rest)), *tables)

        return self.sets.stays.add_up(add_block, *shapes)

    def sums(self, points: int, copies: Copies | None) -> Floats:
        """By line and point: the weights at risk, their growth since the last point, the deaths' and their squares.

        On a grid finer than months, a weight is worked out at monthly knots, and is linear between them.
        """
        lines_in_all, edges = self.sets.shape[0], self.edges[: points + 1]
        stride = max(int(1 / (_KNOTS_A_YEAR * np.diff(edges[1:]).max(initial=1e-9))), 1)
        knots = np.unique([0, *range(1, points, stride), points])
        piece = np.searchsorted(knots, np.arange(points + 1), "right") - 1  # that follows each edge
        columns, every_edge = np.arange(len(knots) - 1), self.edges

        def add(batch: _Batch, staying: Floats, leaving: Floats, deaths: Floats) -> None:
            """At both knots of a piece: the sums over those who stay through it, and by point over those who leave."""
            _, lines, entries, exits, events, times = batch
            weights, rows = batch.weights(edges[None, knots]) * times[:, None], np.arange(len(lines))
            last = np.minimum(exits - 1, points)
            through = (columns < piece[last][:, None]) & (columns >= piece[np.clip(entries - 1, 0, points)][:, None])
            cells = (lines[:, None] * len(knots) + columns)[through]
            for side in (0, 1):
                staying[side] += np.bincount(cells, weights[:, side:][:, columns][through], staying.shape[1])
                for point, sign in ((last, 1), (np.clip(entries - 1, 0, points), -1 * (entries > 0))):
                    own = sign * weights[rows, np.minimum(piece[point] + side, len(knots) - 1)]
                    np.add.at(leaving[side], lines * (points + 1) + point, own)
            at_exit = batch.weights(every_edge[exits, None])[:, 0] * events
            for power in (1, 2):
                np.add.at(deaths[power - 1], lines * (points + 1) + last, times * at_exit**power)

        by_knot, by_point = (2, lines_in_all * len(knots)), (2, lines_in_all * (points + 1))
        staying, leaving, deaths = self._add_up(add, len(knots), copies, by_knot, by_point, by_point)
        piece, later = piece[:-1], leaving.reshape(2, lines_in_all, -1)[..., ::-1].cumsum(axis=2)[..., ::-1]
        first, second = (
            staying.reshape(2, lines_in_all, -1)[..., piece] + later[..., :-1] - later[..., knots[piece + 1]]
        )
        starts, lengths = edges[knots[piece]], np.diff(edges[knots])[piece]
        slopes = (second - first) / np.where(lengths > 0, lengths, np.inf)
        anybody = self.sets.counts_at_risk().reshape(self.sets.shape)[:, :points] > 0
        at_risk = np.stack([first + slopes * (edges[1:] - starts), slopes * np.diff(edges)]) * anybody
        return np.concatenate([at_risk, deaths.reshape(2, lines_in_all, -1)[..., :-1]])

    def concentration(self, up_to: Integers, shown: Bools) -> Floats:
        """The sums, and then the sums of squares, of each person's parts in the steps that end at `shown` times.

        These are by kind, line and time. The kinds are a death's weight, its square, the weight at risk at the step's
        end, and a weight's growth within the step, which is the expected mortality.
        """
        ends = np.concatenate([[0], up_to])
        previous = np.pad(np.maximum.accumulate(shown * np.arange(1, len(ends)), axis=1), [(0, 0), (1, 0)])[:, :-1]
        edges = self.edges

        def add(batch: _Batch, sums: Floats) -> None:
            lines, entries, exits = batch.lines[:, None], batch.entries[:, None], batch.exits[:, None]
            weights, before = batch.weights(edges[ends.clip(entries, exits)]), previous[batch.lines]
            died = weights[:, 1:] * (batch.events[:, None] & (ends[before] < exits) & (exits <= up_to))
            at_risk = weights[:, 1:] * ((entries < up_to) & (up_to <= exits))
            growth = weights[:, 1:] - np.take_along_axis(weights, before, 1)
            cells = (lines * len(up_to) + np.arange(len(up_to))).ravel()
            for kind, terms in enumerate((died, died**2, at_risk, growth)):
                sums[:, kind] += [np.bincount(cells, terms.ravel() ** power, shown.size) for power in (1, 2)]

        (sums,) = self._add_up(add, len(ends), None, (2, 4, shown.size))
        return np.asarray(sums.reshape(2, 4, *shown.shape) * shown)
