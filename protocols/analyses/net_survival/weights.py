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
_VALUES_AT_ONCE = 1 << 17


class _Batch(NamedTuple):
    """Some people of one line, in the order in which they leave. So few batches need weights at late times."""

    lifelines: Lifelines
    line: int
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
                entries,
                exits + 1,
                stays.events,
                copies(stays.block) if copies else np.ones(len(lines)),
            )
            order = np.argsort(stays.exits)
            starts = np.union1d(np.arange(0, len(lines), step), np.flatnonzero(np.diff(lines[order])) + 1)
            for own in np.split(order, starts)[1:]:
                some = Lifelines(whole.rates, whole.strata[own], whole.ages[own], whole.years[own])
                add(_Batch(some, lines[own[0]], *(each[own] for each in rest)), *tables)

        return self.sets.stays.add_up(add_block, *shapes)

    def sums(self, points: int, copies: Copies | None) -> Floats:
        """By line and point: the weights at risk, their growth since the last point, the deaths' and their squares.

        On a grid finer than months, a weight is worked out at monthly knots, and is linear between them.
        """
        lines_in_all, edges = self.sets.shape[0], self.edges[: points + 1]
        stride = max(int(1 / (_KNOTS_A_YEAR * np.diff(edges[1:]).max(initial=1e-9))), 1)
        knots = np.unique([0, *range(1, points, stride), points])
        piece = np.searchsorted(knots, np.arange(points + 1), "right") - 1  # that follows each edge
        every_edge = self.edges

        def add(batch: _Batch, staying: Floats, leaving: Floats, deaths: Floats) -> None:
            """At both knots of a piece: the sums over those who stay through it, and by point over those who leave."""
            _, line, entries, exits, events, times = batch
            before, last = np.clip(entries - 1, 0, points), np.minimum(exits - 1, points)
            weights, rows = batch.weights(edges[None, knots[: piece[last[-1]] + 2]]), np.arange(len(exits))
            columns = np.arange(weights.shape[1] - 1)
            through = ((columns < piece[last][:, None]) & (columns >= piece[before][:, None])) * times[:, None]
            for side in (0, 1):
                staying[side, line, columns] += np.einsum("ij,ij->j", weights[:, side : side + len(columns)], through)
                for point, sign in ((last, 1), (before, -1 * (entries > 0))):
                    own = sign * times * weights[rows, np.minimum(piece[point] + side, len(columns))]
                    np.add.at(leaving[side, line], point, own)
            at_exit = batch.weights(every_edge[exits, None])[:, 0] * events
            for power in (1, 2):
                np.add.at(deaths[power - 1, line], last, times * at_exit**power)

        by_knot, by_point = (2, lines_in_all, len(knots)), (2, lines_in_all, points + 1)
        staying, leaving, deaths = self._add_up(add, len(knots), copies, by_knot, by_point, by_point)
        piece, later = piece[:-1], leaving[..., ::-1].cumsum(axis=2)[..., ::-1]
        first, second = staying[..., piece] + later[..., :-1] - later[..., knots[piece + 1]]
        starts, lengths = edges[knots[piece]], np.diff(edges[knots])[piece]
        slopes = (second - first) / np.where(lengths > 0, lengths, np.inf)
        anybody = self.sets.counts_at_risk().reshape(self.sets.shape)[:, :points] > 0
        at_risk = np.stack([first + slopes * (edges[1:] - starts), slopes * np.diff(edges)]) * anybody
        return np.concatenate([at_risk, deaths[..., :-1]])

    def concentration(self, up_to: Integers, shown: Bools) -> Floats:
        """The sums, and then the sums of squares, of each person's parts in the steps that end at `shown` times.

        These are by kind, line and time. The kinds are a death's weight, its square, the weight at risk at the step's
        end, and a weight's growth within the step, which is the expected mortality.
        """
        edges = self.edges

        def add(batch: _Batch, sums: Floats) -> None:
            entries, exits = batch.entries[:, None], batch.exits[:, None]
            steps = np.flatnonzero(shown[batch.line])
            steps = steps[: up_to[steps].searchsorted(batch.exits[-1], "right") + 1]
            bounds = np.append(0, up_to[steps])
            weights = batch.weights(edges[bounds.clip(entries, exits)])
            died = weights[:, 1:] * (batch.events[:, None] & (bounds[:-1] < exits) & (exits <= bounds[1:]))
            at_risk = weights[:, 1:] * ((entries < bounds[1:]) & (bounds[1:] <= exits))
            for kind, terms in enumerate((died, died**2, at_risk, np.diff(weights))):
                sums[:, kind, batch.line, steps] += terms.sum(0), np.einsum("ij,ij->j", terms, terms)

        (sums,) = self._add_up(add, len(up_to) + 1, None, (2, 4, *shown.shape))
        return sums
