"""What the parties keep between jobs, and share between variables, saves work and changes no verdict."""

import numpy as np
import pandas as pd
import pytest

import smpc
from protocols.disclosure.history import pooled_test
from protocols.disclosure.history.claims import MatrixKey
from protocols.mpc import bordering
from tests.support import cohort
from tests.support.history import VARIABLES, PlainHistory, exact, mean, noisy, people
from tests.support.memory import MemoryConsortium

# Each site has two or three people in the last band, and so cannot clear these sets alone.
BANDS = "cut(serial, c(0, 20, 40, 60, 112, 120))"


@pytest.fixture
def keeping(monkeypatch):
    """Inverses as small as these would not be worth keeping."""
    monkeypatch.setattr(bordering, "pays_to_grow", lambda stacks: True)


@pytest.fixture
def members(tmp_path, keeping):
    members = MemoryConsortium(cohort.deal(tmp_path, people(120), VARIABLES))
    exact(mean(members, by=BANDS))
    exact(mean(members, where="serial > 85"))
    noisy(mean(members, where="serial > 86"))
    return members


@pytest.fixture
def corners(monkeypatch):
    """The size of the kept inverse from which each test of a matrix began, or None."""
    seen, inverses = [], bordering.inverses

    async def watched(engine, matrices, corners, **options):
        seen.extend(corner and bordering.size_of(corner) for corner in corners if not options)
        return await inverses(engine, matrices, corners, **options)

    monkeypatch.setattr(bordering, "inverses", watched)
    return seen


def alter(members, parties, change):
    for name in parties:
        for kept in members.caches[name].values():
            kept.update({key: change(each) for key, each in kept.items()})


def same_verdicts(members):
    noisy(mean(members, where="serial > 87"))
    exact(mean(members, where="serial > 72"))


def test_a_request_starts_from_the_recorded_sets(members, corners):
    same_verdicts(members)
    assert corners and None not in corners


def test_a_party_that_restarts_has_all_start_afresh(members, corners):
    members.caches["party-2"].clear()
    same_verdicts(members)
    assert corners[0] is None and corners[-1]


def test_shares_from_different_computations_are_not_mixed(members, corners):
    alter(members, ["party-3"], lambda each: each._replace(origin=b"x" * 16, inverse=each.inverse * 0))
    same_verdicts(members)
    assert corners[0] is None


def test_the_inverse_of_other_sets_is_not_used(members, corners):
    alter(
        members, members.caches, lambda each: each._replace(fingerprint=each.fingerprint + 1, inverse=each.inverse * 0)
    )
    same_verdicts(members)
    assert corners[0] is None


@pytest.mark.parametrize("party", ["party-1", "party-2", "party-3"])
def test_a_party_that_alters_its_share_is_caught(members, party):
    alter(members, [party], lambda each: each._replace(inverse=each.inverse + 1))
    with pytest.raises(smpc.Aborted):
        mean(members, where="serial > 87")
    assert "dependent sets" not in dict(members.openings)


def test_a_corner_that_lacks_recorded_sets_gives_the_same_verdicts(members, corners, monkeypatch):
    monkeypatch.setattr(bordering, "pays_to_grow", lambda stacks: False)
    same_verdicts(members)
    noisy(mean(members, where="serial > 74"))
    assert not corners


def test_a_matrix_is_not_tested_once_another_failure_has_settled_it(tmp_path, monkeypatch):
    monkeypatch.setattr(pooled_test, "_ENTRIES_WORTH_WAITING", 0)
    tested, broken = [], pooled_test._broken

    async def watched(engine, problems):
        tested.extend({key.variable for each in problems for key in each.keys} for _ in range(engine.position == 0))
        return await broken(engine, problems)

    monkeypatch.setattr(pooled_test, "_broken", watched)
    members = MemoryConsortium(cohort.deal(tmp_path, people(120), VARIABLES))
    exact(mean(members, "y", "serial > 85"))
    exact(mean(members, "x", by="cut(serial, c(0, 20, 40, 85, 120))"))
    tested.clear()
    noisy(mean(members, "y", "serial > 86 & x > 0"))
    assert tested == [{"x"}]


class TestEqualMatrices:
    """In this model, x and y have the same sets."""

    def fit(self, members, where=None):
        return members.run("glm", formula=f"x ~ y + {BANDS}", where=where)

    def test_they_share_one_test_and_each_records_its_sets(self, tmp_path, keeping):
        members = MemoryConsortium(cohort.deal(tmp_path, people(120), VARIABLES))
        exact(self.fit(members))
        noisy(self.fit(members, "serial > 1"))
        (kept,) = members.caches["party-1"].values()
        assert {key.variable for key, *_ in kept} & {"x", "y"} == {"x"}
        noisy(mean(members, "y", "serial > 62"))

    @pytest.mark.parametrize("change", [0, 1])
    def test_a_corrected_variable_has_a_test_of_its_own(self, tmp_path, change):
        members = MemoryConsortium(cohort.deal(tmp_path, people(120), VARIABLES, id="person"))
        exact(self.fit(members))
        corrected = people(120).assign(y=lambda rows: rows.y + change * (rows.serial == 100))
        cohort.deal(tmp_path, corrected, VARIABLES, id="person")
        members.restart(*members.sites)
        (noisy if change else exact)(self.fit(members, "serial > 10"))

    def test_all_of_them_may_be_corrected(self, tmp_path):
        frame = people(120)
        members = MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES, id="person"))
        exact(mean(members, "x + y", by=BANDS))
        frame.loc[frame.serial == 100, ["x", "y"]] += 1
        cohort.deal(tmp_path, frame, VARIABLES, id="person")
        members.restart(*members.sites)
        noisy(mean(members, "x + y", by=BANDS))


@pytest.mark.parametrize("consents", [False, True])
@pytest.mark.parametrize("elsewhere", [2, 5])
def test_large_coefficients_do_not_hide_a_pair_outside_a_site(tmp_path, elsewhere, consents):
    """The sets cancel in every large cell, under weights of 1, -1, -1, 2, -2, -2 and so on to 16 and -16.

    That leaves a few people who are in the first set only, and whose leverage the ridge lowers by 5% if they are two.
    """
    cells = [cell for at in range(0, 12, 3) for cell in ([at, at + 1], [at, at + 2], [at + 1, at + 2, at + 3])]
    kinds = np.array([np.isin(range(14), cell) for cell in (*cells, [12, 13], [0])], int)
    frame = pd.DataFrame(np.repeat(kinds, [90] * 13 + [4 + elsewhere], axis=0)).add_prefix("set")
    frame["x"] = np.random.default_rng(1).normal(50, 10, len(frame))
    frame["site"] = [f"site-{each}" for each in [1, 2, 3] * 390 + [1] * 4 + [2, 3, 2, 3, 3][:elsewhere]]
    *earlier, last = names = list(frame.columns[13::-1])
    study = cohort.deal(tmp_path, frame, dict.fromkeys(names, cohort.FLAG) | {"x": cohort.number()})
    members = MemoryConsortium(study, site_policies={"site-1": {"allow_site_comparison": consents}})
    for name in earlier:
        exact(mean(members, where=f"{name} == 1"))
    assert (PlainHistory(frame.site).margin(frame[names]) > 0) == (elsewhere > 2)
    (exact if elsewhere > 2 else noisy)(mean(members, where=f"{last} == 1"))


@pytest.mark.parametrize(
    ("seed", "size", "requests"),
    [(0, 150, 30), pytest.param(1, 600, 150, marks=pytest.mark.long)],
)
def test_a_series_with_restarts_and_corrections_follows_the_plain_rule(tmp_path, seed, size, requests):
    """Bands end a few people away from earlier ones. A corrected person has two rows, and may be judged strictly."""
    rng = np.random.default_rng(seed)
    frame = people(size).assign(site=rng.choice(["site-1", "site-2", "site-3"], size))
    members = MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES, id="person"))
    models = {name: PlainHistory(np.tile(frame.site, 2), np.tile(np.arange(size), 2)) for name in "xy"}
    corrected, bands, outcomes = {name: np.zeros(size, bool) for name in models}, [(0, size)], set()
    for step in range(requests):
        if rng.random() < 0.15:
            members.caches[f"party-{rng.integers(3) + 1}"].clear()
        if step > requests // 2 and rng.random() < 0.2:
            person = rng.choice(np.flatnonzero(~(corrected["x"] | corrected["y"])))
            for name in rng.choice(["x", "y", "xy"]):
                frame.loc[person, name], corrected[name][person] = frame.loc[person, name] + 1, True
            cohort.deal(tmp_path, frame, VARIABLES, id="person")
            members.restart(*members.sites)
        low = high = 0
        while high - low < 25 or (low, high) in bands:
            ends = rng.choice(np.ravel(bands), 2) + rng.integers(-9, 10, 2) * (rng.random(2) < 0.6)
            low, high = sorted(np.clip([ends[0], rng.integers(size) if rng.random() < 0.3 else ends[1]], 0, size))
        bands.append((low, high))
        chosen = frame.eval(where := f"serial > {low} & serial <= {high}").to_numpy()
        result = mean(members, "x + y", where)
        entered = members.sites["site-1"].history.records()[-1].columns
        for name, model in models.items():
            column = np.concatenate([chosen & ~corrected[name], chosen & corrected[name]])
            margin, passed = model.margin(column), MatrixKey(name, "sums") in entered
            assert margin > -0.002 if passed else margin < 0.002 or corrected[name].any()
            assert passed or result.approximate
            outcomes.add((passed, corrected[name].any()))
            if passed:
                model.record(column)
    assert len(outcomes) == 4
