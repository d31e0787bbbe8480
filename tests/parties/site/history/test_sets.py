"""The overlaps of stored sets."""

import sqlite3

import numpy as np
import pytest

from parties.site.history import sets
from protocols.rows import to_bits


@pytest.mark.parametrize("first", [0, 20, 45, 54, 55])
def test_overlaps_of_cells_nested_sets_and_others(first):
    rng, db = np.random.default_rng(1), sqlite3.connect(":memory:")
    db.execute(sets.SCHEMA)
    cells, times = rng.integers(25, size=500), rng.random(500)
    members = np.array(
        [*(cells == at for at in range(26)), *(times < at / 14 for at in range(15)), *(rng.random((14, 500)) < 0.3)]
    )
    store = sets.SetStore(db, 500)
    numbers = [store.number(to_bits(each)) for each in members]
    np.testing.assert_array_equal(store.overlaps(numbers, numbers[first:]), members.astype(int) @ members[first:].T)
    db.close()
