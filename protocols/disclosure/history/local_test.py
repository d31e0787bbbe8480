"""What a site can show from its own rows: that nobody's leverage is high, and how its sets depend on each other.

Leverage among one site's rows bounds the pooled leverage from above. If, besides, the same combinations of sets are
empty at every site, then none holds people at one site only. The sites compare digests of those combinations in secret.

A `Span` grows by one column at a time, as in Cholesky's method, so that a long history costs a request one reading of
its sets. A column that is in the span already must be so exactly, in integers: floating point could miss a person whom
only enormous coefficients isolate.

New columns add to each person's leverage the square of their residual on the old ones. A span keeps a running bound on
that sum, and reads the rows only when the bound reaches the limit. A set that nearly repeats an old one adds much, but
only for the few people in whom the two differ, and the next such set has other people. So the running bound is kept
for each of many *bins* of people.
"""

from __future__ import annotations

import copy
import hashlib
import math
from collections import OrderedDict
from collections.abc import Hashable

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.disclosure.history.matrix import SetMatrix

_DENOMINATOR = 2520  # every number up to 10 divides it
_LARGEST_COEFFICIENT = 1 << 8
_NEGLIGIBLE = 0.03
_SKETCH, _SKETCH_FACTOR = 64, 4
_REMEMBERED_BYTES = 1 << 27
_BINS = 1 << 13
_DIFFERING_ENTRIES = 1 << 17
_ROUNDING = 1.001


class _Factor:
    """The pivots' products, and the inverse of their Cholesky factor. A span shares these with its extensions."""

    def __init__(self) -> None:
        self.rank = 0
        self.products: Integers = np.zeros((0, 0), np.int64)
        self.whitening: Floats = np.zeros((0, 0))

    @property
    def nbytes(self) -> int:
        return self.products.nbytes + self.whitening.nbytes

    def grown(self, rank: int, overlaps: Integers, whitening: Floats) -> _Factor:
        """With one more pivot after the first so many. It is a copy if another has taken that place."""
        own = self if rank == self.rank else copy.copy(self)
        if own is not self or rank == len(self.products):
            room = (0, rank // 8 + 16)
            own.products = np.pad(self.products[:rank, :rank], room)
            own.whitening = np.pad(self.whitening[:rank, :rank], room)
        own.products[rank, : rank + 1] = own.products[: rank + 1, rank] = overlaps
        own.whitening[rank, : rank + 1], own.rank = whitening, rank + 1
        return own


class Span:
    def __init__(self) -> None:
        self.size = 0
        self.pivots: Integers = np.zeros(0, np.int64)
        """The columns that do not follow from earlier ones."""
        self.factor = _Factor()
        self._measured, self._bound = 0, 0.0
        """So many pivots give nobody a leverage above this bound."""
        self._pending: Floats = np.zeros(1)
        """The most that the other pivots add: for everybody, or for each bin."""
        self._tight = True
        self.dependencies: bytes | None = b""
        """A digest of how the other columns follow. None if that is not certain."""

    @property
    def _whitening(self) -> Floats:
        return self.factor.whitening[: len(self.pivots), : len(self.pivots)]

    @property
    def ceiling(self) -> float:
        """Nobody's leverage is higher."""
        return self._bound + float(self._pending.max())

    @property
    def nbytes(self) -> int:
        """Roughly, with its key and without its factor."""
        return 1000 + 100 * self.size + self._pending.nbytes

    def extended(self, matrix: SetMatrix) -> Span:
        """To all columns of a matrix that begins with this span's."""
        span = copy.copy(self)
        span.size, added = len(matrix.columns), 0.0
        for at, column in enumerate(matrix.products(self.size).T, self.size):
            if span.dependencies is None:
                break
            rank, overlaps = len(span.pivots), column[span.pivots]
            whitened = span._whitening @ overlaps
            weights, rest = whitened @ span._whitening, column[at] - whitened @ whitened
            if rest < 0.25:
                exact = _dependency(span.factor.products[:rank, :rank], overlaps, column[at], weights)
                span.dependencies = exact and hashlib.sha256(span.dependencies + b"%d" % at + exact).digest()
                continue
            span.pivots = np.append(span.pivots, at)
            span.factor = span.factor.grown(rank, column[span.pivots], np.append(-weights, 1) / math.sqrt(rest))
            residual = max(1 - weights[weights < 0].sum(), weights[weights > 0].sum())
            added += (matrix.most_rows * residual) ** 2 / rest
        if added:
            closer = span._added_by_near_repeats(matrix, self) if added > _NEGLIGIBLE**2 else math.inf
            span._pending, span._tight = self._pending + np.minimum(added, closer), False
        return span

    def _added_by_near_repeats(self, matrix: SetMatrix, start: Span) -> Floats | float:
        """By bin, a bound on what the pivots since `start` add. It is infinite unless each is close to an old one.

        A new set has the same residual as its difference from an old one. That residual is the difference less its
        projection on the old span. By Cauchy and Schwarz, a person's entry in the projection is at most its length
        times the root of their old leverage.
        """
        old, rank = len(start.pivots), len(self.pivots)
        if not old or matrix.most_rows > 1:
            return math.inf
        sizes = self.factor.products.diagonal()
        distances = sizes[old:rank, None] + sizes[:old] - 2 * self.factor.products[old:rank, :old]
        if (rank - old) * distances.min(axis=1).sum() > _DIFFERING_ENTRIES:
            return math.inf
        slots, differences = matrix.differences(self.pivots[old:], self.pivots[distances.argmin(axis=1)])
        whitened = self._whitening[old:, old:] @ differences
        # The whitened residuals are orthonormal, so any length beyond 1 is the projection's.
        projected = max(np.linalg.eigvalsh(whitened @ whitened.T)[-1] * _ROUNDING - 1, 0)
        own = np.bincount(slots % _BINS, (whitened**2).sum(axis=0), _BINS)
        return np.asarray((np.sqrt(own) + np.sqrt(projected * (start._bound + start._pending))) ** 2 * _ROUNDING)

    def clears(self, matrix: SetMatrix, limit: float) -> bool:
        """Whether everyone's leverage is below the limit. It reads the rows only if the running bound is not enough."""
        if self.dependencies is None:
            return False
        rank = len(self.pivots)
        if self.ceiling >= limit and 0 < self._measured < rank:
            self._bound += self._highest(matrix, self._whitening[self._measured :], _NEGLIGIBLE)
            self._measured, self._pending = rank, np.zeros(1)
        if self.ceiling >= limit and not self._tight:
            self._measured, self._pending = rank, np.zeros(1)
            if rank > 2 * _SKETCH:
                # A random projection shrinks a row's leverage by the factor allowed here less than once in 10**10.
                sketch = np.random.default_rng().normal(0, _SKETCH**-0.5, (_SKETCH, rank))
                self._bound = _SKETCH_FACTOR * self._highest(matrix, sketch @ self._whitening, 0)
            if rank <= 2 * _SKETCH or self._bound >= limit:
                self._bound, self._tight = self._highest(matrix, self._whitening, 0), True
        return self.ceiling < limit

    def _highest(self, matrix: SetMatrix, whitening: Floats, negligible: float) -> float:
        """A bound on anybody's leverage in these rows of the whitening.

        A new set is mostly explained by a few old ones. The others are not read, up to a `negligible` effect.
        """
        effects = np.linalg.norm(whitening, axis=0) * matrix.most_rows
        order = np.argsort(effects)
        skipped = min(int(effects[order].cumsum().searchsorted(negligible)), len(order) - 1)
        read = order[skipped:]
        highest = matrix.restricted(self.pivots[read]).by_person(whitening[:, read].astype(np.float32)).max()
        return float((math.sqrt(highest) + effects[order[:skipped]].sum()) ** 2 * _ROUNDING)


def _dependency(products: Integers, overlaps: Integers, size: int, weights: Floats) -> bytes | None:
    """The weights as exact fractions, if the column really is that combination of the pivots."""
    if abs(weights).max(initial=0) > _LARGEST_COEFFICIENT:
        return None
    whole = np.rint(weights * _DENOMINATOR).astype(np.int64)
    if (products @ whole != _DENOMINATOR * overlaps).any() or overlaps @ whole != _DENOMINATOR * size:
        return None
    return b":" + whole.tobytes()


class Spans:
    """Remembers recent spans, since many variables have the same sets, and each request adds only a few."""

    def __init__(self) -> None:
        self._recent: OrderedDict[Hashable, Span] = OrderedDict()
        self._added = 0
        """Roughly the bytes, since they were last counted."""

    def of(self, matrix: SetMatrix, recorded: int) -> Span:
        """`recorded` is the number of the matrix's columns that are not new."""
        key = (matrix.layout, matrix.columns)
        if (span := self._recent.pop(key, None)) is None:
            start = self._recent.get((matrix.layout, matrix.columns[:recorded]))
            if start is None:
                # The recorded sets get a span of their own, since the new ones may fail or turn out redundant.
                start = (
                    self.of(matrix.restricted(np.arange(recorded)), 0) if 0 < recorded < len(matrix.columns) else Span()
                )
            span = start.extended(matrix)
            self._added += span.nbytes + span.factor.nbytes * (span.factor is not start.factor)
        self._recent[key] = span
        if self._added > _REMEMBERED_BYTES // 16:
            self._trim()
        return span

    def _trim(self) -> None:
        """Forgets the oldest, beyond what fits."""
        used, kept, counted, self._added = 0, 0, set(), 0
        for span in reversed(self._recent.values()):
            used += span.nbytes + span.factor.nbytes * (span.factor not in counted)
            counted.add(span.factor)
            kept += not kept or used <= _REMEMBERED_BYTES
        while len(self._recent) > kept:
            self._recent.popitem(last=False)
