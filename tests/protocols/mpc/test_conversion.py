"""Integers keep their values on the way between the narrow field and a wide one."""

import numpy as np
import pytest

from protocols.mpc.conversion import to_wide
from protocols.sharing.field import NARROW, field_with
from tests.support.memory import compute

WIDE = field_with(120)


@pytest.mark.parametrize(("parties", "threshold"), [(3, 1), (5, 2)])
def test_there_and_back(parties, threshold):
    most = (1 << 29) - 1
    values = np.array([0, 1, -1, most, -most, *np.random.default_rng(1).integers(-most, most, 195)]).reshape(2, -1)

    async def convert(engine, narrow):
        wide = await to_wide(engine, narrow, WIDE)
        back = await engine.truncate_to_narrow(wide * 1000, 0, 40)
        return WIDE.signed(await engine.reveal("", wide)), await engine.reveal("", back)

    wide, back = compute(convert, (NARROW, values), parties=parties, threshold=threshold)
    assert wide.tolist() == values.tolist()
    assert back.tolist() == (values * 1000 % NARROW.modulus).tolist()
