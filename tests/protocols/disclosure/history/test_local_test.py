"""A site's running bound on leverage, against the leverages themselves."""

import sqlite3

import numpy as np
import pytest

from parties.site.history import sets
from protocols.disclosure.history.local_test import Spans
from protocols.disclosure.history.matrix import SetMatrix
from protocols.rows import to_bits
from tests.support.history import leverages_and_rank


@pytest.mark.parametrize("seed", range(3))
def test_a_growing_history_is_cleared_exactly_when_its_leverages_are_low(seed):
    """A set that is not cleared is left out, so that the next one takes its place in the shared factor."""
    rng, db = np.random.default_rng(seed), sqlite3.connect(":memory:")
    db.execute(sets.SCHEMA)
    values, store, spans = rng.random((3, 3000)), sets.SetStore(db, 3000), Spans()
    store.persons, recorded, outcomes = None, [], set()
    for _ in range(90):
        new = values[rng.integers(3)] < rng.random()
        if rng.random() < 0.3:
            new &= values[rng.integers(3)] < rng.random()
        matrix = SetMatrix(store, "x", [(store.number(to_bits(each)), 0) for each in (*recorded, new)], trait=False)
        highest = leverages_and_rank(np.transpose([*recorded, new]))[0].max()
        cleared = spans.of(matrix, len(recorded)).clears(matrix, 0.24)
        assert highest < 0.24 if cleared else highest > 0.23
        recorded += [new] * int(cleared)
        outcomes.add(cleared)
    assert outcomes == {False, True}
    db.close()
