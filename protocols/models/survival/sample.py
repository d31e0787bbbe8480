"""One site's people in a Cox model, and the partial likelihood of their own risk sets.

With r = w·exp(η), S0, S1 and S2 are the sums of r, rz and rzz' over a risk set, and E0, E1 and E2 those over its d
events. Efron's rule has a denominator S0 − q·E0 for each q = 0, 1/d, …, (d − 1)/d, and Breslow's has q = 0 throughout.

Only sums by slot are kept. Whatever belongs to a row is worked out in a pass over the pieces, which may run at a site's
own workers. So the functions of a pass take what they need from local names, and never from the sample.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Bools, Floats, Integers
from protocols.formula.factors import Quantity
from protocols.job.people import Partition
from protocols.models.column_moments import level_totals
from protocols.models.design import EvaluatedBlock, MatrixLayout
from protocols.models.model import Model
from protocols.models.survival.risk_sets import Copies, RiskSets, SlotSums, Stays, Timeline
from protocols.rows import Block, Pieces, Rows, by_person

_DENOMINATORS_AT_ONCE = 1 << 14


class Coordinates(NamedTuple):
    """A fit works on z = `whitening` @ (x[kept] − `centre`), which has unit variance within strata."""

    kept: Integers
    centre: Floats
    whitening: Floats
    mean_weight: float
    mean_offset: float


@dataclasses.dataclass(eq=False)
class CoxPiece:
    """A block of rows. They lie along the last axis of each array."""

    stays: Stays
    z: Floats
    weights: Floats | float
    """The one place where a row's weight enters the rounds."""
    offsets: Floats | float
    copies: Floats | float
    """The secret weights of an approximate fit, which are a factor of `weights`."""
    _last: tuple[Floats, Floats] | None = None

    def risks(self, coefficients: Floats | None) -> Floats:
        """Without coefficients, every r is one."""
        if coefficients is None:
            return np.ones(self.z.shape[1])
        if self._last is None or self._last[0] is not coefficients:
            self._last = coefficients, np.exp(coefficients @ self.z + self.offsets) * self.weights
        return self._last[1]

    @property
    def event_weights(self) -> Floats:
        return np.asarray(self.weights * self.stays.events)

    def by_person(self, values: Floats) -> Floats:
        return by_person(self.stays.block.persons, values.T).T


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Turns a block into a piece."""

    timeline: Timeline
    layout: MatrixLayout
    coordinates: Coordinates
    weights: Quantity | None
    offset: Quantity | None
    copies: Copies | None
    line_means: Floats | None = None

    def __call__(self, block: Block) -> CoxPiece:
        reading, stays, coordinates = EvaluatedBlock(block), self.timeline(block), self.coordinates
        z = coordinates.whitening @ self.layout.matrix(reading).dense
        if self.line_means is not None:
            z -= self.line_means[:, stays.exits // self.timeline.grid.size if self.timeline.lines > 1 else [0]]
        copies = self.copies(block) if self.copies else 1.0
        weights = reading.values(self.weights) / coordinates.mean_weight * copies if self.weights else copies
        offsets = reading.values(self.offset) - coordinates.mean_offset if self.offset else 0.0
        return CoxPiece(stays._replace(block=block.unread()), z, weights, offsets, copies)

    def pieces(self, rows: Rows, members: Bools) -> Pieces[CoxPiece]:
        return Pieces(rows, members, self, self.layout.block_rows(), len(self.coordinates.whitening) + 4)

    def centred_within_lines(self, pieces: Pieces[CoxPiece], rows: int) -> _Reader:
        """Changes nothing of a site's own likelihood, and leaves only the variation that it rests on."""
        lines, points = self.timeline.lines, self.timeline.grid.size

        def add(piece: CoxPiece, sums: Floats, offsets: Floats) -> None:
            line_of = piece.stays.exits // points
            for table, values in zip(sums, [np.ones(len(line_of)), *piece.z], strict=True):
                weighted = values * piece.weights
                table += np.bincount(line_of, weighted, lines) if lines > 1 else weighted.sum()
            offsets += np.sum(piece.offsets)

        sums, offsets = pieces.add_up(add, (len(self.coordinates.whitening) + 1, lines), ())
        mean_offset = self.coordinates.mean_offset + float(offsets) / max(rows, 1)
        means = sums[1:] / np.where(sums[0] > 0, sums[0], 1)
        return dataclasses.replace(
            self, line_means=means, coordinates=self.coordinates._replace(mean_offset=mean_offset)
        )


class WorkingWeights(NamedTuple):
    """Sums of each row's expected events within this site's risk sets, which are the working weights of a Cox model."""

    total: float
    peak: float
    """The most that one person has."""
    columns: Floats
    """Times each coordinate's square."""
    levels: Floats
    """As `level_totals`."""


class CoxSample:
    """Weights are scaled to a pooled mean of one. `move_to` must come before any sum that depends on η."""

    def __init__(
        self,
        model: Model,
        rows: Rows,
        members: Bools,
        sets: RiskSets,
        coordinates: Coordinates,
        *,
        efron: bool,
        copies: Copies | None = None,
        levels: Sequence[Partition] = (),
    ) -> None:
        """`copies` are the secret weights of an approximate fit. The working weights are summed in `levels` too."""
        self.sets, self.size, self._efron, self._levels = sets, len(coordinates.whitening), efron, levels
        self._rows = int(sets.leaving.sum())
        columns, shift = (
            [model.columns[at] for at in coordinates.kept],
            coordinates.centre + model.origin[coordinates.kept],
        )
        layout = MatrixLayout(columns, shift, dense=True)
        reader = _Reader(sets.timeline, layout, coordinates, model.weights, model.total_offset, copies)
        if model.stratified:
            reader = reader.centred_within_lines(Pieces(rows, members, reader, layout.block_rows()), self._rows)
        self.pieces = reader.pieces(rows, members)
        self._survey()
        # With this, the log likelihood differs from that of the unscaled weights only by their mean, as a factor.
        self._event_constant -= float(self.event_weights.sum() * np.log(coordinates.mean_weight))

    def _survey(self) -> None:
        """Finds what no round changes: the largest size of each coordinate, and sums over the events."""
        size, slots = self.size, self.sets.slots

        def survey(pieces: Iterable[CoxPiece]) -> tuple[Floats, Floats, Floats]:
            extents, sums, weights = np.zeros(size), np.zeros(size + 1), np.zeros(slots)
            for piece in pieces:
                own = piece.event_weights
                extents = np.maximum(extents, np.maximum(piece.z.max(axis=1), -piece.z.min(axis=1)))
                sums += np.append(piece.z @ own, (piece.offsets * own).sum())
                np.add.at(weights, piece.stays.exits, own)
            return extents, sums, weights

        def join(one: Sequence[Floats], other: Sequence[Floats]) -> tuple[Floats, Floats, Floats]:
            return np.maximum(one[0], other[0]), one[1] + other[1], one[2] + other[2]

        self.extents, sums, self.event_weights = functools.reduce(join, self.pieces.scan(survey))
        self.event_sums, self._event_constant = sums[:-1], float(sums[-1])

    def shift_log_likelihood(self, by: float) -> None:
        """At every point alike, so that no estimate or test changes."""
        self._event_constant += by

    def largest_change(self, change: Floats) -> float:
        """In anybody's η."""
        return float(max(self.pieces.map(lambda piece: abs(change @ piece.z).max()), default=0) if change.any() else 0)

    def move_to(self, coefficients: Floats, limit: float) -> float:
        """Returns the largest size of log r. If that is beyond `limit`, the sample is left with every r equal to 1."""
        at = coefficients.copy()
        extremes = np.array([(1, 1), *self.pieces.map(lambda piece: ((r := piece.risks(at)).min(), r.max()))])
        self._least, self._peak, spread = extremes.min(), extremes.max(), float(abs(np.log(extremes)).max())
        self.at: Floats | None = at
        """For `CoxPiece.risks`."""
        self.event_predictor = float(at @ self.event_sums) + self._event_constant
        if not spread <= limit:
            self.at, self._least, self._peak, self.event_predictor, spread = None, 1, 1, 0.0, np.inf
        sums = self._slot_sums(self.sets.timeline, [(), *((each,) for each in range(self.size))]).totals()
        self.risk_sums, self._first = sums[:, 0], sums[:, 1:]
        """S0 and E0, and then S1 and E1."""
        self._hazards = self._over_denominators(lambda q, inverses: (inverses, q * inverses), 2)
        self._working: WorkingWeights | None = None
        return spread

    def _over_denominators(self, terms: Callable[[Floats, Floats], Sequence[Floats]], count: int) -> Floats:
        """For each slot, the means of some terms in q and one over the denominator, times the weight of its events."""
        slots = np.flatnonzero(self.sets.event_counts)
        sizes = self.sets.event_counts[slots] if self._efron else np.ones_like(slots)
        ends, total, means = sizes.cumsum(), int(sizes.sum()), np.zeros((count, self.sets.slots))
        for start in range(0, total, _DENOMINATORS_AT_ONCE):
            stop = min(start + _DENOMINATORS_AT_ONCE, total)
            own = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
            firsts = (ends[own] - sizes[own]).clip(start)
            lengths = np.diff(firsts, append=stop)
            q = (np.arange(start, stop) - (ends[own] - sizes[own]).repeat(lengths)) / sizes[own].repeat(lengths)
            at_risk, tied = self.risk_sums[:, slots[own]].repeat(lengths, axis=1)
            means[:, slots[own]] += np.add.reduceat(terms(q, 1 / (at_risk - q * tied)), firsts - start, 1) / sizes[own]
        return np.asarray(means * self.event_weights)

    # Sums by slot

    def moments(self, *factors: Integers) -> Floats:
        """S0 and E0 for no list of coordinates, S1 and E1 for one, or S2 and E2 for the pairs of two."""
        if len(factors) < 2:
            return self._first[:, factors[0]] if factors else self.risk_sums[:, None]
        return self.slot_sums(self.sets, *factors).totals()

    def slot_sums(self, sets: RiskSets, *factors: Integers) -> SlotSums:
        """The terms of `moments`, in any risk sets of these people."""
        return self._slot_sums(sets.timeline, list(zip(*factors, strict=True)) or [()])

    def _slot_sums(self, timeline: Timeline, products: Sequence[tuple[int, ...]]) -> SlotSums:
        """Of r times each product of coordinates."""
        at, stays = self.at, self._stays_in(timeline)

        def values(piece: CoxPiece) -> Iterator[Floats]:
            for leading, alike in itertools.groupby(products, lambda product: product[:-1]):
                common = functools.reduce(np.multiply, (piece.z[each] for each in leading), piece.risks(at))
                yield from (common * piece.z[product[-1]] if product else common for product in alike)

        peak = self._peak * self.extents.max(initial=1) ** len(products[-1])
        return SlotSums(
            timeline,
            self.pieces,
            lambda piece: (stays(piece), values(piece)),
            len(products),
            peak,
            self._least,
            self._rows,
        )

    def _stays_in(self, timeline: Timeline) -> Callable[[CoxPiece], Stays]:
        if timeline is self.sets.timeline:
            return lambda piece: piece.stays
        return lambda piece: timeline(piece.stays.block.unread())

    def sums_over_events(self) -> Floats:
        """Of w·z, by coordinate and slot."""
        sums = SlotSums(
            self.sets.timeline, self.pieces, lambda piece: (piece.stays, piece.z * piece.weights), self.size
        )
        return np.asarray(sums.leaving()[1])

    def exit_moments(self, sets: RiskSets, rows: Integers, columns: Integers) -> Floats:
        """For the censored and the events: sums of pairs from (1, z) times r², rw and w², by slot of exit."""
        at, stays = self.at, self._stays_in(sets.timeline)

        def values(piece: CoxPiece) -> Iterator[Floats]:
            r, w, both = piece.risks(at), piece.weights, [np.ones(piece.z.shape[1]), *piece.z]
            for factor in (r * r / piece.copies, r * w / piece.copies, w * w / piece.copies):
                yield from (both[row] * both[column] * factor for row, column in zip(rows, columns, strict=True))

        sums = SlotSums(sets.timeline, self.pieces, lambda piece: (stays(piece), values(piece)), 3 * len(rows))
        return sums.leaving().reshape(2, 3, len(rows), -1)

    # The likelihood of this site's own risk sets

    def _expected(self) -> Callable[[CoxPiece], Floats]:
        """Gives each row's working weight."""
        at, hazard, own_tie = self.at, self.sets.timeline.while_at_risk(self._hazards[0]), self._hazards[1]
        return lambda piece: (
            piece.risks(at) * (hazard(piece.stays) - own_tie.take(piece.stays.exits) * piece.stays.events)
        )

    def _weigh(self, *, products: bool) -> Floats:
        """Finds the `working_weights`, and returns their sums times the squares of z, or times all its `products`."""
        expected, levels, size = self._expected(), self._levels, self.size

        def weigh(pieces: Iterable[CoxPiece]) -> tuple[float, float, Floats, Floats]:
            total, peak, squares = 0.0, 0.0, np.zeros((size,) * (1 + products))
            in_levels = np.zeros((2, sum(each.size for each in levels)))
            for piece in pieces:
                own = expected(piece)
                total, peak = total + own.sum(), np.maximum(peak, piece.by_person(own).max())
                squares += (scaled := piece.z * np.sqrt(abs(own))) @ scaled.T if products else piece.z * piece.z @ own
                in_levels += level_totals(levels, EvaluatedBlock(piece.stays.block.unread()), own)
            return total, peak, squares, in_levels

        totals, peaks, squares, in_levels = map(np.array, zip(*self.pieces.scan(weigh), strict=True))
        found: Floats = squares.sum(axis=0)
        self._working = WorkingWeights(
            totals.sum(), peaks.max(), np.diag(found) if products else found, in_levels.sum(0)
        )
        return found

    def working_weights(self) -> WorkingWeights:
        if self._working is None:
            self._weigh(products=False)
        assert self._working
        return self._working

    def squared_working_weights(self) -> Floats:
        """The sums of the squares of each person's parts in their `total`, and then in their `columns`."""
        expected = self._expected()

        def add(piece: CoxPiece, sums: Floats) -> None:
            own = expected(piece)
            sums += (piece.by_person(np.vstack([own, piece.z * piece.z * own])) ** 2).sum(axis=1)

        return self.pieces.add_up(add, 1 + self.size)[0]

    def weights_and_risks(self) -> Floats:
        """The sums of the events' weights and of people's risks, and then the sums of their squares."""
        at = self.at

        def add(piece: CoxPiece, sums: Floats) -> None:
            parts = piece.event_weights, piece.by_person(piece.risks(at))
            sums += [[each.sum() for each in parts], [each @ each for each in parts]]

        return self.pieces.add_up(add, (2, 2))[0]

    def _squared_means(self, first: Floats) -> Floats:
        """What, multiplied by S1 and E1 and added up, gives each slot's squared means of z."""
        plain, once, twice = self._over_denominators(lambda q, inv: (inv**2, q * inv**2, (q * inv) ** 2), 3)
        return np.stack([plain * first[0] - once * first[1], twice * first[1] - once * first[0]])

    def evaluate(self) -> tuple[float, Floats, Floats]:
        """The deviance, the score and the information."""
        first, logarithms = self._first, self._over_denominators(lambda _, inverses: [np.log(inverses)], 1)
        return (
            -2 * (self.event_predictor + float(logarithms.sum())),
            self.event_sums - first[0] @ self._hazards[0] + first[1] @ self._hazards[1],
            self._weigh(products=True) - (self._squared_means(first) @ first.transpose(0, 2, 1)).sum(axis=0),
        )

    def information_by_event(self) -> Floats:
        """For each coordinate, the sum over events of its variance in their risk sets, and the sum of the squares."""
        every, slots = np.arange(self.size), np.flatnonzero(self.sets.event_counts)
        means, squares = (self.moments(*[every] * n)[0][:, slots] / self.risk_sums[0, slots] for n in (1, 2))
        variances = squares - means**2
        parts = np.where(variances > 1e-12 * (1 + squares), variances, 0) * self.event_weights[slots]
        return np.array([parts.sum(axis=1), (parts**2 / self.sets.event_counts[slots]).sum(axis=1)])

    def residual_squares(self) -> tuple[Floats, Floats]:
        """The sums of products, and of fourth powers, of the weighted score residuals (Lin and Wei, 1989)."""
        at, first, expected = self.at, self._first, self._expected()
        drift, own_tie = self._squared_means(first)
        drift_of = self.sets.timeline.while_at_risk(drift)
        means = first[0] * self._hazards[0] - first[1] * self._hazards[1]
        means /= np.where(self.event_weights > 0, self.event_weights, 1)

        def add(piece: CoxPiece, products: Floats, fourth_powers: Floats) -> None:
            stays, z, risks = piece.stays, piece.z, piece.risks(at)
            at_event = piece.weights * (z - means[:, stays.exits]) + risks * own_tie[:, stays.exits]
            residuals = at_event * stays.events + risks * drift_of(stays) - z * expected(piece)
            residuals = piece.by_person(residuals / np.sqrt(piece.copies))
            products += residuals @ residuals.T
            fourth_powers += ((residuals * residuals) ** 2).sum(axis=1)

        products, fourth_powers = self.pieces.add_up(add, (self.size, self.size), self.size)
        return products, fourth_powers

    def score_by_slot(self) -> Floats:
        first = self._first
        return np.asarray(self.sums_over_events() - first[0] * self._hazards[0] + first[1] * self._hazards[1])

    def information_by_slot(self, rows: Integers, columns: Integers) -> Floats:
        needed, where = np.unique(np.concatenate([rows, columns]), return_inverse=True)
        first, second = self.moments(needed), self.moments(rows, columns)
        means = (self._squared_means(first)[:, where[: len(rows)]] * first[:, where[len(rows) :]]).sum(axis=0)
        return np.asarray(second[0] * self._hazards[0] - second[1] * self._hazards[1] - means)
