"""At a site: the different rows of a matrix whose leverage among its own rows is high. The others need no test."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Floats, Integers
from protocols.disclosure.history.matrix import SetMatrix
from protocols.mpc.bordering import RIDGE_BITS

_ROUNDING = 1e-4  # of a leverage in single precision


class HighRows(NamedTuple):
    """The highest come first."""

    rows: Integers
    parts: Floats
    """How much of the limit each row may take. A person with several rows gives each a part."""
    leverages: Floats
    """At this site, divided by the parts."""


def high_rows(matrix: SetMatrix, products: Integers, limit: float) -> HighRows:
    spectrum, axes = np.linalg.eigh(products.astype(np.float64))
    spectrum = np.where(spectrum > 1e-13 * spectrum[-1], spectrum, 0)
    whitening = (axes / np.sqrt(spectrum + 2.0**-RIDGE_BITS)).T
    quick, near = whitening.astype(np.float32), limit * (1 - _ROUNDING)
    totals = functools.cache(lambda: matrix.by_person(quick))
    parts: dict[tuple[int, ...], float] = {}
    owned: dict[int, list[Array]] = {}
    for entries, owners, leverages in matrix.leverages(quick):
        if owners is None:
            parts |= dict.fromkeys(map(tuple, entries(np.flatnonzero(leverages >= near)).T.tolist()), 1.0)
            continue
        high = np.flatnonzero(totals()[owners] >= near)
        for owner, row in zip(owners[high].tolist(), entries(high).T, strict=True):
            owned.setdefault(owner, []).append(row)
    for own in owned.values():
        rows, repeats = np.unique(np.array(own), axis=0, return_counts=True)
        added = repeats * ((rows @ whitening.T) ** 2).sum(axis=1)
        # The rows that add little here add no more among all sites, and need no test.
        tested = added > limit / (4 * len(rows))
        allowance = (1 - added[~tested].sum() / limit) / tested.sum()
        for row, times in zip(map(tuple, rows[tested].tolist()), repeats[tested].tolist(), strict=True):
            parts[row] = min(parts.get(row, 1.0), allowance / times)
    rows, shares = np.array(list(parts), np.int64).reshape(-1, len(products)), np.array(list(parts.values()))
    leverages = ((rows @ whitening.T) ** 2).sum(axis=1) / shares
    order = np.argsort(-leverages)
    return HighRows(rows[order], shares[order], leverages[order])
