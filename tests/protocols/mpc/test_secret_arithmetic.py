"""The operations on shares, with the parties wired together in memory."""

import asyncio
import itertools
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocols.mpc.comparison import Signs, is_negative
from protocols.sharing.field import NARROW, field_with
from tests.support.memory import Wire, compute

WIDE = field_with(255)
committees = st.sampled_from([(3, 1), (4, 1), (5, 2), (7, 3)]).map(
    lambda pair: {"parties": pair[0], "threshold": pair[1]}
)


@given(
    committees,
    st.lists(st.integers(-9, 9), min_size=1, max_size=9),
    st.lists(st.integers(-9, 9), min_size=1, max_size=4),
)
def test_products_of_unequal_length(committee, long, short):
    async def function(mpc, *arrays):
        products = await mpc.products(*arrays)
        return [NARROW.signed(await mpc.reveal("test", product)) for product in products]

    assert compute(function, (NARROW, long), (NARROW, short), **committee) == [math.prod(long), math.prod(short)]


@pytest.mark.parametrize("size", [6, 3000])
@pytest.mark.parametrize("field", [NARROW, WIDE], ids=["narrow", "wide"])
def test_zero_test(field, size):
    values = np.arange(size) % 3 - 1
    (zeros,) = compute(lambda mpc, shared: mpc.are_zero("test", shared), (field, values))
    assert (zeros == (values == 0)).all()


@given(committees, st.integers(1, 200) | st.sampled_from([28, 29, 57, 58]), st.sampled_from([NARROW, WIDE]), st.data())
def test_sign_at_the_ends_of_the_range(committee, bits, field, data):
    values = [0, 1, -1, 2**bits - 1, 1 - 2**bits, data.draw(st.integers(1 - 2**bits, 2**bits - 1))]

    async def function(mpc, shared):
        return await mpc.reveal("test", await is_negative(mpc, shared, bits, field))

    assert compute(function, (WIDE, np.array(values, object)), **committee).tolist() == [value < 0 for value in values]


@pytest.mark.parametrize(("parties", "threshold"), [(3, 1), (4, 1), (5, 2), (7, 3)])
@pytest.mark.parametrize("mask", [None, 0, NARROW.modulus - 1, 2**30])
def test_signs_of_narrow_values_also_under_extreme_masks(parties, threshold, mask):
    values = np.append([0, 1, -1, 2**30 - 1, 1 - 2**30], np.random.default_rng(0).integers(1 - 2**30, 2**30, 200))

    async def function(mpc, shared):
        return await Signs(mpc).negative("test", shared)

    real = type(NARROW).random

    def drawn(field, shape, *draw):
        return (
            field.array(np.full(shape, mask)) if mask is not None and shape == (1, 205) else real(field, shape, *draw)
        )

    with mock.patch.object(type(NARROW), "random", drawn):
        assert (compute(function, (NARROW, values), parties=parties, threshold=threshold) == (values < 0)).all()


@pytest.mark.parametrize("size", [0, 4000])
def test_a_sign_in_a_wide_field_is_opened_only_under_a_random_flip(size):
    class Watched(Wire):
        def opened(self, label, values):
            seen.append(values)

    async def function(mpc, shared):
        return await mpc.reveal("test", await is_negative(mpc, shared, 5, WIDE))

    seen = []
    assert compute(function, (WIDE, np.full(size, -7)), wire=Watched).tolist() == [1] * size
    (flipped, *_) = (each for each in seen if each.dtype == np.int64)
    assert abs(flipped.sum() - size / 2) <= 4 * size**0.5


@given(committees, st.integers(1 - 2**95, 2**95 - 1), st.integers(1 - 2**95, 2**95 - 1))
def test_truncating_a_product(committee, left, right):
    async def function(mpc, shared):
        product = shared[:1] * shared[1:]
        return WIDE.signed(await mpc.reveal("test", await mpc.truncate(product, 48, 190)))

    (got,) = compute(function, (WIDE, np.array([left, right], object)), **committee)
    assert abs(got - (left * right >> 48)) <= math.comb(*committee.values())


@pytest.mark.parametrize("copies", [1, 100])
@pytest.mark.parametrize("bits", [127, 521])
def test_values_move_to_another_field(bits, copies):
    values = [0, -1, 2**70 - 1, 1 - 2**70] * copies

    async def function(mpc, shared):
        moved = await mpc.convert(shared, field_with(bits), 70)
        return moved.field.signed(await mpc.reveal("test", moved)).tolist()

    assert compute(function, (WIDE, np.array(values, object))) == values


def test_no_room_for_a_mask_is_an_error():
    for function in (lambda mpc, x: mpc.truncate(x, 48, 230), lambda mpc, x: is_negative(mpc, x, 230)):
        with pytest.raises(ValueError, match="no room"):
            compute(function, (WIDE, [1]))


def test_masks_are_fresh_at_each_use():
    async def function(mpc):
        return [(await mpc.reveal("test", mpc.random(WIDE, 4))).tolist() for _ in range(3)]

    assert len(set(itertools.chain(*compute(function), *compute(function)))) == 24


def test_computations_side_by_side_agree_however_each_party_interleaves_them():
    values = np.arange(-3, 4)

    async def function(mpc, wide, narrow):
        async def late_at(position, compute):
            for _ in range(50 * (mpc.position == position)):
                await asyncio.sleep(0)
            return await compute()

        async def signs():
            return await mpc.reveal("test", await is_negative(mpc, wide, 8))

        async def nested():
            return await mpc.together(signs, lambda: mpc.are_zero("test", narrow))

        return await mpc.together(*(lambda at=at: late_at(at, nested) for at in range(3)))

    for negative, (zero,) in compute(function, (WIDE, values), (NARROW, values)):
        assert (negative == (values < 0)).all() and (zero == (values == 0)).all()


def test_no_mask_serves_two_computations():
    async def function(mpc):
        async def draw():
            return await mpc.reveal("test", mpc.random(WIDE, 1))

        return [*await mpc.together(draw, draw, draw), *await mpc.together(draw, draw), await draw()]

    assert len(set(np.concatenate(compute(function)))) == 6


def test_side_by_side_the_earliest_computation_decides_the_error():
    async def function(mpc):
        async def fail(error, turns):
            for _ in range(turns):
                await asyncio.sleep(0)
            raise error

        await mpc.together(lambda: fail(KeyError, 20), lambda: fail(ValueError, 0))

    with pytest.raises(KeyError):
        compute(function)
