"""What the parties keep between jobs, and share between variables, saves work and changes no verdict."""

import pytest

import smpc
from protocols.mpc import bordering
from tests.support import cohort
from tests.support.history import VARIABLES, exact, mean, noisy, people
from tests.support.memory import MemoryConsortium

# Each site has two or three people in the last band, and so cannot clear these sets alone.
BANDS = "cut(serial, c(0, 20, 40, 60, 112, 120))"


@pytest.fixture
def members(tmp_path):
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


class TestEqualMatrices:
    """In this model, x and y have the same sets."""

    def fit(self, members, where=None):
        return members.run("glm", formula=f"x ~ y + {BANDS}", where=where)

    def test_they_share_one_test_and_each_records_its_sets(self, tmp_path):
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
