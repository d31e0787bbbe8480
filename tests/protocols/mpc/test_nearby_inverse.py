"""An inverse and a determinant from those of a matrix nearby, against NumPy."""

import numpy as np
import pytest

from protocols.mpc.linear import LinearAlgebra
from protocols.sharing.encoding import REALS, to_fixed, to_floats
from tests.support.memory import compute


@pytest.mark.parametrize(("change", "near"), [(0.0, True), (0.2, True), (-0.2, True), (0.35, False), (1e6, False)])
def test_it_is_right_or_declines(change, near):
    rng = np.random.default_rng(1)
    root = rng.normal(size=(5, 5)) * np.logspace(-4, -1, 5)
    axes = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    old, new = (root @ (axes * [1 + each, 1, 1, 1, 1 + each / 1e7]) @ axes.T @ root.T for each in (0, change))
    scale = 2 * np.trace(new)
    old, new = old / scale, new / scale

    async def invert(engine, *matrices):
        algebra = LinearAlgebra(engine, REALS.field)
        found = await algebra.nearby(*(each.halved(algebra.precision) for each in matrices))
        return found and [
            to_floats(REALS.field.signed(await engine.reveal("test", each)), each.fraction_bits) for each in found
        ]

    bits = LinearAlgebra(None, REALS.field).precision
    found = compute(invert, *((REALS.field, to_fixed(each, bits)) for each in (new, np.linalg.inv(old))))
    assert bool(found) == near
    if near:
        np.testing.assert_allclose(found[0], np.linalg.inv(new), rtol=1e-6)
        assert found[1][0] == pytest.approx(np.log1p(change) + np.log1p(change / 1e7), abs=1e-7)
