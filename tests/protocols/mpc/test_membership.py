"""The test of shared integers for short ranges."""

import numpy as np
import pytest

from protocols.mpc.membership import Run, zero_within
from protocols.sharing.field import NARROW
from tests.support.memory import compute

VALUES = np.arange(-3, 60)
RANGES = [range(start, start + length) for start in (0, 1) for length in (*range(1, 16), 31, 50)]


@pytest.mark.parametrize(("parties", "threshold"), [(3, 1), (4, 1), (5, 2)])
def test_verdicts_are_those_of_the_plain_values(parties, threshold):
    async def decide(mpc, values):
        tests = [[Run(values, each)] for each in RANGES] + [[Run(values, range(3)), Run(values * 2, range(40, 47))]]
        return await mpc.are_zero("verdict: test", *await zero_within(mpc, tests))

    *single, either = compute(decide, (NARROW, VALUES), parties=parties, threshold=threshold)
    assert [VALUES[each].tolist() for each in single] == list(map(list, RANGES))
    assert VALUES[either].tolist() == [0, 1, 2, 20, 21, 22, 23]


def test_what_is_opened_is_uniform_but_for_the_verdict():
    async def watch(mpc, values):
        await mpc.are_zero("verdict: test", *await zero_within(mpc, [[Run(values, range(6))]]))
        return [opened for _, opened in mpc._peers.openings]

    (verdicts,) = compute(watch, (NARROW, np.repeat([2, 7], 2000)))
    verdicts = verdicts.reshape(2, -1)
    assert not verdicts[:, :2000].any()
    for opened in verdicts[:, 2000:]:
        assert np.histogram(opened, 4, (0, NARROW.modulus))[0].min() > 0.18 * len(opened)
