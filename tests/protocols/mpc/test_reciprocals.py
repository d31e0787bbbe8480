"""Secret reciprocals and logarithms against NumPy's, at every place in their ranges and beyond."""

import numpy as np
import pytest

from protocols.errors import DataError
from protocols.mpc import reciprocals as module
from protocols.mpc.fixed import FixedPoint
from protocols.mpc.reciprocals import reciprocals, room_for_reciprocals
from protocols.sharing.encoding import to_fixed, to_floats
from protocols.sharing.field import field_with
from tests.support.memory import compute

PRECISION, DIGITS = 54, 46


def errors(span, *rounds, drift=np.inf, **committee):
    """Of the last round's reciprocals and logarithms. Each round starts from the one before."""
    low, high = span
    field = field_with(room_for_reciprocals(PRECISION, high - low, high - low + DIGITS + 2))

    async def run(engine, shared):
        fixed, known = FixedPoint(engine, PRECISION), None
        for values in shared.halved(DIGITS - low):
            known = await reciprocals(fixed, values, span, high + DIGITS, known, drift)
        await fixed.confirm()
        return [to_floats(field.signed(await engine.reveal("result", each)), each.fraction_bits) for each in known]

    inverses, logs = compute(run, (field, to_fixed(np.array(rounds, float), DIGITS - low)), **committee)
    return abs(inverses * rounds[-1] - 1).max(), abs(logs - np.log(rounds[-1])).max()


@pytest.fixture(params=["series", "rough logarithm"])
def way(request, monkeypatch):
    if request.param != "series":
        monkeypatch.setattr(module, "_STEPS_OF_ALL", 0)


@pytest.mark.parametrize("span", [(0, 1), (0, 4), (0, 7), (0, 11), (0, 16), (0, 25), (-18, 36), (-87, 111)])
def test_from_nothing(way, span):
    assert max(errors(span, 2.0 ** np.linspace(*span, 120))) < 2.0**-36


@pytest.mark.parametrize("drift", [0, 1e-7, 1e-3, 0.08, 0.7, 2.5, 5.5, 11, 40])
def test_from_values_that_have_drifted(way, drift):
    moves = np.exp(np.linspace(-1, 1, 60) * min(drift, 12))
    before = np.random.default_rng(0).uniform(0.2, 5e4, len(moves))
    assert max(errors((-20, 36), before, before * moves, drift=drift)) < 2.0**-36


def test_five_parties_agree():
    assert max(errors((0, 20), 2.0 ** np.linspace(0, 20, 30), parties=5, threshold=2)) < 2.0**-36


@pytest.mark.parametrize("value", [-1, 0, 2.0**-12, 2.0**9, 2.0**30])
def test_leaving_the_range_is_an_error(way, value):
    with pytest.raises(DataError, match="left the range"):
        errors((-5, 5), [1, 2, value])


@pytest.mark.parametrize("drift", [1e-3, 0.1, 2, 7])
@pytest.mark.parametrize("excess", [-2, -1.2, -1.01, 1.01, 1.2, 2])
def test_beyond_the_drift_the_result_is_right_or_an_error(drift, excess):
    try:
        worst = max(errors((-24, 24), [1, 3], [np.exp(drift * excess), 3], drift=drift))
    except DataError:
        return
    assert worst < 2.0**-34
