"""What the parties keep between jobs saves work, and can change no verdict."""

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
