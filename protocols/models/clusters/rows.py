"""A site's rows in order of their clusters. They stay in memory for the fit, which passes over them many times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Floats, Integers
from protocols.formula.factors import Factor, Split
from protocols.formula.terms import Column
from protocols.models.design import EvaluatedBlock, MatrixLayout
from protocols.models.glm.predictor import Predictor
from protocols.models.model import Model
from protocols.rows import Block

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


class Clusters:
    """Some whole clusters. The last axis of an array is the rows, or the clusters."""

    def __init__(self, table: Floats, fixed: int, by_person: bool) -> None:
        keys, persons, noise, self.response, self.offset, weights = table[:6]
        self.columns, self.random_columns = table[6 : 6 + fixed], table[6 + fixed :]
        self.starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        self.sizes = np.diff(self.starts, append=len(keys))
        self._persons = None if by_person else np.unique(persons, return_inverse=True)[1]
        # Noise makes copies of people: of a whole cluster, or of some rows within one.
        self.copies = noise[self.starts] if by_person else np.ones(len(self.starts))
        self.row_copies = np.ones(len(keys)) if by_person else noise
        self.prior_weights, self.weights = weights, weights * self.row_copies
        self.count = float(noise.sum())

    def sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts, axis=-1)

    def to_rows(self, values: Floats) -> Floats:
        return np.repeat(values, self.sizes, axis=-1)

    def spreads(self, of_rows: Sequence[Floats], of_clusters: Sequence[Floats]) -> Floats:
        """For the guards: sums, and sums of the squares of each person's part. A larger cluster is nobody's part."""
        if self._persons is None:
            parts = np.array([*map(self.sums, of_rows), *of_clusters])
        else:
            parts = np.array([np.bincount(self._persons, each / self.row_copies) for each in of_rows])
            parts = np.pad(parts, ((0, len(of_clusters)), (0, 0)))
        return np.array([parts.sum(axis=1), np.einsum("ij,ij->i", parts, parts)])


def read_clusters(
    model: Model, grouping: Grouping, predictor: Predictor, random: Sequence[Column], kept_rows: Integers | None
) -> list[Clusters]:
    """People come a block at a time. The rows of other clusters may lie anywhere, and are sorted."""
    layout = MatrixLayout(random, dense=True)

    def tables() -> Iterator[Floats]:
        for block in model.members.rows.blocks(model.members.mask, _BLOCK_ROWS):
            reading, ones = EvaluatedBlock(block), np.ones(block.size)
            noise = model.noise(block) if model.noise else ones
            if model.noise and kept_rows is not None:
                # Under the weights of the model's moments, the rows that are cut would be the difference.
                noise = model.noise.noise.weights("clusters", block, model.noise.portions(reading))
            table = np.vstack(
                [
                    grouping.keys(block),
                    persons_of(block),
                    noise,
                    reading.values(model.response),
                    reading.values(model.total_offset) if model.total_offset else 0 * ones,
                    reading.values(model.weights) if model.weights else ones,
                    predictor.matrix(reading).written_out(),
                    layout.matrix(reading).dense,
                ]
            )
            if kept_rows is not None:
                _, starts, sizes = np.unique(table[0], return_index=True, return_counts=True)
                table = table.compress(np.arange(block.size) < np.repeat(starts + kept_rows[sizes], sizes), axis=1)
            yield table

    found = [table for table in tables() if table.size]
    if found and not grouping.by_person:
        whole = np.hstack(found)
        found = [whole.take(np.argsort(whole[0], kind="stable"), axis=1)]
    return [Clusters(table, predictor.size, grouping.by_person) for table in found]
