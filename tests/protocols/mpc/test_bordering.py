"""Inverses of counts under a ridge, against exact fractions."""

import numpy as np
import pytest
from gmpy2 import mpq

from protocols.mpc import bordering
from protocols.mpc.bordering import FIELD, entries, places
from protocols.sharing.field import NARROW
from tests.support.memory import compute

RIDGE = mpq(1, 2**bordering.RIDGE_BITS)


def sets(size, largest):
    """Kinds of people and how many each has. Some sets are sums of others, and one differs from another by a person."""
    rng = np.random.default_rng(size)
    kinds = rng.integers(2, size=(3 * size, size))
    people = np.append(1, rng.integers(1, largest // len(kinds), len(kinds) - 1))
    for at in range(3, size, 4):
        kinds[:, at] = kinds[:, at - 1] * (1 - kinds[:, at - 2])
        kinds[:, at - 3] = kinds[:, at - 1] * kinds[:, at - 2]
    kinds[:, -1] = kinds[:, 0]
    kinds[0, -1] ^= 1
    return kinds, kinds.T @ (kinds * people[:, None])


def exact_inverse(counts):
    identity = np.eye(len(counts), dtype=int).astype(object)
    both = np.hstack([counts.astype(object) + identity * RIDGE, identity])
    for at in range(len(counts)):
        line = both[at] / both[at, at]
        both -= np.outer(both[:, at], line)
        both[at] = line
    return both[:, len(counts) :]


@pytest.mark.parametrize(
    ("sizes", "largest", "parties", "rough"),
    [
        ([1], 10, 3, False),
        ([26], 2000, 3, False),
        ([2, 3, 4, 5, 6, 7, 8, 9, 14], 2**30, 3, False),
        ([19, 21], 2**30, 3, False),
        ([4, 9], 2**30, 5, False),
        ([26, 29], 2**30, 3, True),
        ([5, 25], 2**30, 3, True),
    ],
)
def test_an_inverse_resolves_one_person_and_the_ridge_however_it_was_built(sizes, largest, parties, rough):
    kinds, counts = sets(sizes[-1], largest)

    async def invert(engine, products):
        matrix, corner = bordering.with_ridge(products), None
        for size in sizes:
            last = size == sizes[-1]
            (corner,) = await bordering.inverses(engine, [matrix[:, : entries(size)]], [corner], rough=rough and last)
        return FIELD.signed(await engine.reveal("test", corner))[0] * mpq(1, 2**corner.fraction_bits)

    triangle = counts[np.tril_indices(len(counts))][None]
    found = compute(invert, (FIELD, triangle), parties=parties, threshold=parties // 2)[places(len(counts))]
    error = found - exact_inverse(counts)
    assert abs(error.trace() * RIDGE) < 1e-3
    assert abs(((kinds @ error) * kinds).sum(axis=1)).max() < 1e-6


def test_stacks_of_different_sizes_share_a_call():
    matrices = [sets(size, 500)[1] for size in (2, 5, 6, 12)]

    async def invert(engine, *stacks):
        ridged = [bordering.with_ridge(each) for each in stacks]
        found = await bordering.joined(
            engine, await bordering.borders(engine, ridged, [None] * len(ridged), rough=True)
        )
        narrow = await bordering.rounded(engine, found, 15, bordering.LARGEST_INVERSE, narrow=True)
        return [NARROW.signed(await engine.reveal("test", each)) / 2**15 for each in narrow]

    stacks = [(FIELD, np.outer([1, 2], each[np.tril_indices(len(each))])) for each in matrices]
    for counts, found in zip(matrices, compute(invert, *stacks), strict=True):
        for times, own in enumerate(found, 1):
            expected = exact_inverse(times * counts).astype(float)
            np.testing.assert_allclose(own[places(len(counts))], expected, atol=1e-4 + 1e-4 * abs(expected).max())
