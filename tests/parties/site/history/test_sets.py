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


@pytest.mark.parametrize(("cache_bytes", "pairs"), [(1 << 20, 1 << 20), (1, 1), (20_000, 500)])
def test_overlaps_asked_again_in_any_order_as_the_store_grows(monkeypatch, cache_bytes, pairs):
    monkeypatch.setattr(sets, "_INTEGER_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(sets, "_REMEMBERED_PAIRS", pairs)
    rng, db = np.random.default_rng(2), sqlite3.connect(":memory:")
    db.execute(sets.SCHEMA)
    members, store = rng.random((70, 200)) < rng.choice([0, 0.005, 0.5, 1], (70, 1)), sets.SetStore(db, 200)
    for known in range(1, 70):
        chosen = [members[rng.integers(known, size=rng.integers(40))] for _ in range(2)]
        found = store.overlaps(*([store.number(to_bits(each)) for each in some] for some in chosen))
        np.testing.assert_array_equal(found, chosen[0].astype(int) @ chosen[1].T)
    db.close()


def test_a_pair_is_counted_once(monkeypatch):
    rng, db, counted = np.random.default_rng(3), sqlite3.connect(":memory:"), []
    db.execute(sets.SCHEMA)
    overlap, store = sets._Set.overlap, sets.SetStore(db, 200)
    monkeypatch.setattr(sets._Set, "overlap", lambda *pair: counted.append(pair) or overlap(*pair))
    numbers = [store.number(to_bits(each)) for each in rng.random((120, 200)) < 0.5]
    store.overlaps(numbers * 2, numbers)
    store.overlaps(numbers[::-1], numbers[5:])
    assert 0.5 * 120**2 < len(counted) < 0.6 * 120**2
    db.close()


def test_a_full_disk_gives_no_set_anothers_number():
    rng, db = np.random.default_rng(4), sqlite3.connect(":memory:")
    db.execute(sets.SCHEMA)
    members, store = rng.random((3, 20_000)) < 0.5, sets.SetStore(db, 20_000)
    lost = store.number(to_bits(members[0]))
    store.overlaps([lost], [lost])
    db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(sqlite3.OperationalError, match="full"):
        store.number(to_bits(members[1]))
    assert not db.execute("SELECT * FROM sets").fetchall()
    db.execute("PRAGMA max_page_count = 1000")
    numbers = [store.number(to_bits(each)) for each in members[::-1]][::-1]
    for each in (store, sets.SetStore(db, 20_000)):
        np.testing.assert_array_equal(each.overlaps(numbers, numbers), members.astype(int) @ members.T)
    db.close()
