"""A site's running bound on leverage, against the leverages themselves."""

import contextlib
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
    monkeypatch.delattr(SetMatrix, "rows")
    for span, matrix, members in spans_after(near_repeats(np.random.default_rng(1), 60_000, 150), 60_000):
        assert span.clears(matrix, 0.24)
        if members.shape[1] > 60:
            assert span.ceiling >= leverages_and_rank(members)[0].max()
