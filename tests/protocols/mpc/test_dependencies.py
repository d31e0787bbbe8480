import numpy as np
import pytest

from protocols.mpc.bordering import FIELD
from protocols.mpc.dependencies import dependent_columns, have_nullities
from protocols.sharing.field import NARROW
from tests.support.cheating import Run


def dependent(*matrices, bits=30, parties=3):
    async def find(engine, *shared):
        return await dependent_columns(engine, "dependent sets", shared, bits)

    run = Run().compute(find, *((FIELD, each) for each in matrices), parties=parties)
    opened = [each.values for each in run.wires[0].openings if each.label == "dependent sets"]
    return run.outcomes[0], len(opened)


@pytest.mark.parametrize("parties", [3, 5])
def test_dependent_columns_are_those_that_add_no_rank(parties):
    rng = np.random.default_rng(parties)
    sets = [rng.integers(0, 2, (40, rank)) @ rng.integers(-1, 2, (rank, 9)) for rank in (1, 2, 4, 6, 12)]
    sets += [np.zeros((3, 2), int)]
    ranks = [[np.linalg.matrix_rank(each[:, : at + 1]) for at in range(each.shape[1])] for each in sets]
    expected = [np.flatnonzero(np.diff([0, *each]) == 0).tolist() for each in ranks]
    assert dependent(*(each.T @ each for each in sets), parties=parties)[0] == expected


@pytest.mark.parametrize(("multiple", "divisor", "openings"), [(3, 8, 2), (1, 11, 3), (20_000, 1, 3)])
def test_only_unusual_weights_take_the_wide_field(multiple, divisor, openings):
    sets = np.array([[divisor, multiple]])
    assert dependent(sets.T @ sets) == ([[1]], openings)


def test_a_column_that_follows_only_by_a_multiple_of_the_narrow_modulus_is_independent():
    sets = np.array([[1 << 15, 1], [1, 1 << 16]])
    assert sets[0, 0] * sets[1, 1] - 1 == NARROW.modulus
    assert dependent(sets.T @ sets, bits=33) == ([[]], 3)


@pytest.mark.parametrize("parties", [3, 5])
@pytest.mark.parametrize("surplus", [(0, 0, 0, 0), (1, 0, 0, 0), (0, 2, 0, 0), (1, 1, 1, 0)])
def test_the_count_of_dependencies_opens_one_bit_and_no_view_or_rank(surplus, parties):
    ranks = np.array([4, 3, 1, 0])
    sets = np.random.default_rng(0).integers(0, 9, (4, 4, 4)) * (np.arange(4) < ranks[:, None])[..., None]
    marks = np.arange(4) < (4 - ranks + surplus)[:, None]

    async def counted(engine, matrices, marks):
        return await have_nullities(engine, "verdict", matrices, marks)

    run = Run().compute(counted, (FIELD, sets.swapaxes(1, 2) @ sets), (NARROW, marks * 1), parties=parties)
    assert run.outcomes == [not any(surplus)] * parties
    *masked, probes, verdict = run.wires[0].openings
    assert {each.label for each in (*masked, probes)} == {"masked"} and verdict.values.size == 1
    assert all(np.linalg.matrix_rank(each / FIELD.modulus) == 5 for each in probes.values.astype(float))
