"""A site's rows in their clusters, a block at a time.

A block holds all the rows of its people. So where the clusters are people, each block is fitted by itself, wherever it
lies. The rows of a larger cluster may be in any block. The site then keeps a few numbers for each cluster, and passes
over the blocks for each sum that it needs. A model is written once, against `Clusters.add_up`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols.arrays import Array, Floats, Integers
from protocols.formula.factors import Factor, Quantity, Split
from protocols.formula.terms import Column
from protocols.models.design import EvaluatedBlock, MatrixLayout
from protocols.models.glm.predictor import Predictor
from protocols.models.model import Model
from protocols.rows import Block, Pieces

_BLOCK_ROWS = 1 << 15


class Grouping(NamedTuple):
    """What makes a cluster: being one person's rows, sharing a value of `factor` at a site, or else the site itself."""

    label: str
    by_person: bool = False
    factor: Factor | None = None
    nested: bool = True
    """Otherwise a level names the same cluster at every site, and so must occur at only one."""

    @property
    def of_sites(self) -> bool:
        return not self.by_person and self.factor is None

    def keys(self, block: Block) -> Array:
        if self.factor is None:
            return persons_of(block) if self.by_person else np.zeros(block.size)
        return self.factor.codes(block) if isinstance(self.factor, Split) else self.factor.values(block)


def persons_of(block: Block) -> Array:
    return block.positions if block.persons is None else block.persons


class ClusterRows:
    """A block of rows, in order of their clusters. The last axis of an array is the rows, or those clusters."""

    def __init__(self, table: Floats, fixed: int, all_keys: Floats | None) -> None:
        """`all_keys` are those of the site's clusters, unless these are people."""
        if all_keys is not None and len(all_keys) > 1:
            places = np.searchsorted(all_keys, table[0]).astype(np.min_scalar_type(len(all_keys)))  # sorted by radix
            table = table.take(np.argsort(places, kind="stable"), axis=1)
        keys, persons, self.noise, self.response, self.offset, weights = table[:6]
        self.columns, self.random_columns = table[6 : 6 + fixed], table[6 + fixed :]
        self.starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        self.sizes, by_person = np.diff(self.starts, append=len(keys)), all_keys is None
        self.present = slice(None) if all_keys is None else np.searchsorted(all_keys, keys[self.starts])
        """Where these clusters are among the `Clusters`."""
        self._persons = None if by_person else (persons - persons.min()).astype(np.intp)
        # Noise makes copies of people: of a whole cluster, or of some rows within one.
        self.cluster_copies: Floats | float = self.noise if by_person else 1.0
        self.row_copies: Floats | float = 1.0 if by_person else self.noise
        self.prior_weights, self.weights = weights, weights * self.row_copies
        self._last: tuple[object, Any] = None, None

    def sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts, axis=-1)

    def peaks(self, values: Floats) -> Floats:
        return np.maximum.reduceat(values, self.starts, axis=-1)

    def to_rows(self, values: Floats) -> Floats:
        """From a value for each of the `Clusters`."""
        return np.repeat(values[..., self.present], self.sizes, axis=-1)

    def once(self, function: Callable[[ClusterRows], Sequence[Floats]]) -> Sequence[Floats]:
        """Its result for these rows, which is remembered until another function comes."""
        if self._last[0] is not function:
            self._last = function, function(self)
        found: Sequence[Floats] = self._last[1]
        return found

    def spreads(self, of_rows: Sequence[Floats], of_clusters: Sequence[Floats]) -> Floats:
        """For the guards: sums, and sums of the squares of each person's part. A larger cluster is nobody's part."""
        if self._persons is None:
            parts = np.array([*map(self.sums, of_rows), *of_clusters])
        else:
            parts = np.array([np.bincount(self._persons, each / self.row_copies) for each in of_rows])
            parts = np.pad(parts, ((0, len(of_clusters)), (0, 0)))
        return np.array([parts.sum(axis=1), np.einsum("ij,ij->i", parts, parts)])


class Clusters:
    """Some whole clusters: the people of one block, or all of a site's larger ones."""

    def __init__(self, rows: ClusterRows | Pieces[ClusterRows], sizes: Integers) -> None:
        self.rows, self.sizes = rows, sizes
        self.copies = rows.noise[rows.starts] if isinstance(rows, ClusterRows) else np.ones(len(sizes))
        self.modes: Floats | None = None
        """A model's guess at each cluster's random effects, for as long as the clusters are kept."""

    @functools.cached_property
    def count(self) -> float:
        """Of the rows, with their copies."""
        return float(self.add_up(lambda rows: [rows.noise.sum()], 0)[0])

    @functools.cached_property
    def extents(self) -> Floats:
        """The largest size of each random column in each cluster."""
        return self.add_up(lambda rows: [rows.peaks(abs(rows.random_columns))], 1, np.maximum)[0]

    def add_up(
        self, function: Callable[[ClusterRows], Sequence[Floats]], by_cluster: int, combine: np.ufunc = np.add
    ) -> Sequence[Floats]:
        """Combines a function's results over the blocks. The first so many have an entry for each cluster."""
        if isinstance(self.rows, ClusterRows):
            return function(self.rows)
        size, empty = len(self.sizes), 0.0 if combine is np.add else -np.inf

        def tabulate(blocks: Iterable[ClusterRows]) -> list[Floats]:
            tables: list[Floats] = []
            for rows in blocks:
                for at, each in enumerate(function(rows)):
                    if at == len(tables):
                        tables.append(np.full((*each.shape[:-1], size) if at < by_cluster else each.shape, empty))
                    place: Any = (..., rows.present) if at < by_cluster else ...
                    tables[at][place] = combine(tables[at][place], each)
            return tables

        return functools.reduce(
            lambda one, other: list(map(combine, one, other)), filter(None, self.rows.scan(tabulate))
        )


@dataclasses.dataclass(frozen=True)
class _TableReader:
    """Gives the table of `ClusterRows`. It holds no rows."""

    grouping: Grouping
    predictor: Predictor
    response: Quantity
    weights: Quantity | None
    random: MatrixLayout
    mixing: Floats
    unit: float | None
    kept_rows: Integers | None

    def __call__(self, block: Block) -> Floats:
        reading, ones, predictor, kept_rows = EvaluatedBlock(block), np.ones(block.size), self.predictor, self.kept_rows
        noise = predictor.noise(block) if predictor.noise else ones
        if predictor.noise and kept_rows is not None:
            # Under the weights of the model's moments, the rows that are cut would be the difference.
            noise = predictor.noise.noise.weights("clusters", block, predictor.noise.portions(reading))
        response, offset = (
            reading.values(self.response),
            reading.values(predictor.offset) if predictor.offset else 0 * ones,
        )
        table = np.vstack(
            [
                self.grouping.keys(block),
                persons_of(block),
                noise,
                *((response, offset) if self.unit is None else ((response - offset) / self.unit, 0 * ones)),
                reading.values(self.weights) if self.weights else ones,
                predictor.matrix(reading).written_out(),
                self.mixing @ self.random.matrix(reading).dense,
            ]
        )
        if kept_rows is not None:
            _, starts, sizes = np.unique(table[0], return_index=True, return_counts=True)
            table = table.compress(np.arange(block.size) < np.repeat(starts + kept_rows[sizes], sizes), axis=1)
        return table


class SiteClusters:
    """All of a site's clusters."""

    def __init__(
        self,
        model: Model,
        grouping: Grouping,
        census: Callable[[], tuple[Floats, Integers, Integers]],
        predictor: Predictor,
        kept_rows: Integers | None,
        random: Sequence[Column] = (),
        mixing: Floats | None = None,
        unit: float | None = None,
    ) -> None:
        """`mixing` makes the columns of Z from the `random` ones. A `unit` divides the response less its offset."""
        layout, mixing = MatrixLayout(random, dense=True), np.eye(len(random)) if mixing is None else mixing
        read = _TableReader(grouping, predictor, model.response, model.weights, layout, mixing, unit, kept_rows)
        fixed, width = predictor.size, predictor.size + len(random) + 10

        def people(block: Block) -> Clusters | None:
            table = read(block)
            return Clusters(rows := ClusterRows(table, fixed, None), rows.sizes) if table.size else None

        self._people = Pieces(*model.members, people, _BLOCK_ROWS, width) if grouping.by_person else None
        self.larger: list[Clusters] = []
        """One, unless the clusters are people or the site has nobody."""
        if not grouping.by_person and model.members.mask.any():
            keys, sizes, _ = census()
            blocks = Pieces(*model.members, lambda block: ClusterRows(read(block), fixed, keys), _BLOCK_ROWS, width)
            self.larger.append(Clusters(blocks, sizes))

    def total(self, function: Callable[[Clusters], Sequence[Any]], zeros: Sequence[Any]) -> list[Floats]:
        """The sums of a function's results. As in `Pieces`, it holds no rows."""

        def added(results: Iterable[Sequence[Any]]) -> list[Floats]:
            return functools.reduce(lambda one, other: list(map(np.add, one, other)), results, list(zeros))

        if self._people is None:
            return added(map(function, self.larger))
        return added(self._people.scan(lambda some: added(map(function, filter(None, some)))))
