"""A site's running bound on leverage, against the leverages themselves."""

import contextlib
import sqlite3

import numpy as np
import pytest

from parties.site.history import sets
from protocols.disclosure.history import matrix as matrices
from protocols.disclosure.history.high_rows import high_rows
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


def near_repeats(rng, people, width):
    """Thresholds `width` people apart, each whole and split by an outcome, after a few unrelated sets."""
    order, outcome = rng.permutation(people), rng.random(people) < 0.3
    yield list(rng.random((5, people)) < 0.5)
    for start in range(width, 21 * width, width):
        chosen = order >= start
        yield [chosen, chosen & outcome, chosen & ~outcome]


def spans_after(releases, people):
    """With each, its matrix and its sets."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute(sets.SCHEMA)
        store, spans, recorded = sets.SetStore(db, people), Spans(), []
        store.persons = None
        for new in releases:
            recorded += new
            matrix = SetMatrix(store, "x", [(store.number(to_bits(each)), 0) for each in recorded], trait=False)
            yield spans.of(matrix, len(recorded) - len(new)), matrix, np.transpose(recorded)


@pytest.mark.parametrize("seed", range(20))
def test_the_running_bound_holds_when_sets_gain_and_lose_a_few_people(seed):
    rng = np.random.default_rng(seed)
    people, releases = 300 if seed % 2 else 9000, []
    known = list(rng.random((3, people)) < 0.5)
    releases.append(known.copy())
    suspects = rng.choice(people, 80, replace=False)
    for _ in range(6):
        releases.append([known[at].copy() for at in rng.integers(len(known), size=rng.integers(1, 4))])
        for each in releases[-1]:
            each[rng.choice(suspects, rng.integers(1, 60), replace=False)] ^= True
        known += releases[-1]
    for span, matrix, members in spans_after(releases, people):
        if span.dependencies is not None:
            assert span.ceiling >= leverages_and_rank(members)[0].max()
            span.clears(matrix, 0)  # measures, so that no slack hides a fault in the next step


def test_near_repeats_on_different_people_are_cleared_without_reading_the_rows(monkeypatch):
    monkeypatch.delattr(SetMatrix, "_layers")
    for span, matrix, members in spans_after(near_repeats(np.random.default_rng(1), 60_000, 150), 60_000):
        assert span.clears(matrix, 0.24)
        if members.shape[1] > 60:
            assert span.ceiling >= leverages_and_rank(members)[0].max()


@pytest.mark.parametrize("rows_each", [1, 3])
@pytest.mark.parametrize("overlapping", [0, 25])
def test_looking_up_disjoint_sets_finds_the_same_people_as_multiplying(monkeypatch, rows_each, overlapping):
    """Two categories, in one of which somebody is alone. With many other sets, only the first stretch is looked up."""
    rng, size = np.random.default_rng(4), 5000
    first, second = rng.integers(40, size=size), np.where(np.arange(size) == 4321, 30, rng.integers(30, size=size))
    others = (rng.random((overlapping, size)) < 0.5) & (np.arange(size) > 2000)
    members = np.vstack([np.eye(40, dtype=bool)[first].T, np.eye(31, dtype=bool)[second].T, others])
    members = rng.permutation(members & (np.arange(size) % 50 > 0))
    monkeypatch.setattr(matrices, "_MOST_WORDS", 30)
    monkeypatch.setattr(matrices, "_ENTRIES_AT_ONCE", 1)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute(sets.SCHEMA)
        store = sets.SetStore(db, size)
        store.persons = None if rows_each == 1 else np.arange(size) // rows_each * rows_each
        matrix = SetMatrix(store, "x", [(store.number(to_bits(each)), 0) for each in members], trait=False)
        whitening = rng.normal(size=(60, len(members)))
        found = np.concatenate([each for *_, each in matrix.leverages(whitening)])
        np.testing.assert_allclose(found, ((whitening @ members) ** 2).sum(axis=0)[members.any(axis=0)], rtol=1e-9)
        looked_up = high_rows(matrix, matrix.products(), 0.24)
        monkeypatch.setattr(matrices, "_PRODUCTS_FOR_A_LOOK_UP", 1 << 30)
        for one, other in zip(looked_up, high_rows(matrix, matrix.products(), 0.24), strict=True):
            np.testing.assert_allclose(one, other)
    assert members[:, 4321].tolist() in looked_up.rows.tolist()


def test_a_length_that_is_looked_up_never_cancels_to_less_than_it_is():
    table = matrices._table_of_products(np.array([[1e9, -1e9], [0, 1]]))
    assert matrices._lengths(table, [np.array([0]), np.array([1])]) >= 1
