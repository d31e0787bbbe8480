"""Counts the rows and people in each of a site's clusters, a block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.job.people import person_sums
from protocols.models.clusters.rows import Grouping
from protocols.models.design import Members
from protocols.rows import Block


class Census(NamedTuple):
    """A site's clusters. Where they are people, all who have as many rows share an entry, whose key is that number."""

    keys: Floats
    rows: Integers
    """Of one cluster."""
    people: Integers


def take_census(members: Members, grouping: Grouping) -> Census:
    def of_block(block: Block) -> Floats:
        sizes = block.by_person(np.ones(block.size, np.intp))
        keys, places = np.unique(
            sizes.repeat(sizes) if grouping.by_person else grouping.keys(block), return_inverse=True
        )
        return np.array([keys, np.bincount(places), np.bincount(person_sums(block.persons, places)[0])], np.float64)

    keys, rows, people = _merged(members.rows.scan(lambda blocks: _merged(map(of_block, blocks)), members.mask))
    return Census(keys, (keys if grouping.by_person else rows).astype(np.int64), people.astype(np.int64))


def _merged(tables: Iterable[Floats]) -> Floats:
    """Adds up the columns that have the same first entry. It does so whenever their number has doubled."""

    def merge(some: Sequence[Floats]) -> Floats:
        keys, *counts = np.hstack(some)
        keys, places = np.unique(keys, return_inverse=True)
        return np.array([keys, *(np.bincount(places, each, len(keys)) for each in counts)])

    held, waiting = [np.zeros((3, 0))], 0
    for table in tables:
        held.append(table)
        if (waiting := waiting + table.size) > held[0].size:
            held, waiting = [merge(held)], 0
    return merge(held)
