"""The secret arithmetic against exact arithmetic, above all at the ends of its ranges."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from protocols.errors import DataError
from protocols.mpc.fixed import FixedPoint, room_needed, room_to_invert
from protocols.mpc.shuffle import Shuffle
from protocols.sharing.encoding import to_fixed, to_floats
from protocols.sharing.field import field_with
from tests.support.memory import compute

PRECISION = 52
WIDE = field_with(255)
RANGES = st.tuples(st.integers(-90, 0), st.integers(1, 90))


def secretly(function, values, fraction_bits, field=WIDE, result_bits=None, high=8, **committee):
    """`await function(fixed, shared)` on floats, finished and opened."""

    async def run(mpc, shared):
        fixed = FixedPoint(mpc, PRECISION)
        result = await function(fixed, shared.halved(fraction_bits))
        result = await fixed.finish(result, result_bits or result.fraction_bits, high)
        return to_floats(field.signed(await mpc.reveal("result", result)), result.fraction_bits)

    return compute(run, (field, to_fixed(np.asarray(values, float), fraction_bits)), **committee)


def across(low, high, seed=0):
    inside = np.random.default_rng(seed).uniform(low, high, 20)
    return np.concatenate([2.0**inside, [2.0**low, 2.0**low * (1 + 1e-15), 2.0**high * (1 - 1e-15), 2.0**high]])


@given(st.integers(2, 200), st.integers(1, 199), st.sampled_from([(3, 1), (4, 1), (5, 2)]))
def test_truncation_holds_at_the_ends_of_its_range(bits, drop, committee):
    values = [2**bits - 1, 1 - 2**bits, 0, -1, 1]

    async def run(mpc, shared):
        return WIDE.signed(await mpc.reveal("result", await mpc.truncate(shared, drop, bits))), len(
            mpc.masks.holder_sets
        )

    got, slack = compute(run, (WIDE, np.array(values, object)), parties=committee[0], threshold=committee[1])
    assert all(abs(one - Fraction(value, 2**drop)) < slack for one, value in zip(got, values, strict=True))


@given(st.integers(100, 252), st.sampled_from([1, -1]))
def test_truncation_beyond_its_range_is_right_or_an_error(size, sign):
    async def run(mpc, shared):
        return WIDE.signed(await mpc.reveal("result", await mpc.truncate(shared, 50, 100)))

    try:
        (got,) = compute(run, (WIDE, np.array([sign << size], object)))
    except DataError:
        assert size > 120
    else:
        assert abs(got - (sign << (size - 50))) <= 3


def test_truncation_opens_values_under_forty_bits_of_mask():
    async def run(mpc, shared):
        await mpc.truncate(shared, 48, 96)
        return mpc._peers.openings

    ((label, opened),) = compute(run, (WIDE, np.full(400, 2**95, object)))
    assert label == "masked" and np.std(opened.astype(float)) > 2.0 ** (96 + 39)
    assert 150 < sum(opened % 2) < 250


@settings(max_examples=4)
@given(RANGES)
@example((-18, 36))
@example((-87, 100))
def test_reciprocal_across_its_range(ends):
    (low, high), field = ends, field_with(room_needed(PRECISION, ends[1] - ends[0]))
    values = across(low, high)
    got = secretly(lambda fixed, x: fixed.reciprocal(x, low, high), values, PRECISION - low, field, high=1 - low)
    np.testing.assert_allclose(got * values, 1, rtol=1e-14)


@pytest.mark.parametrize("high", [1, 7, 30, 60])
def test_reciprocal_of_counts_takes_zero(high):
    counts = np.array([0, 1, 2, 2**high - 1, 2**high], float)
    got = secretly(lambda fixed, x: fixed.reciprocal_of_counts(x, high), counts, 0, high=11)
    np.testing.assert_allclose(got[1:] * counts[1:], 1, rtol=1e-14)
    assert 0 < got[0] < 2**10


@pytest.mark.parametrize("value", [-1, 0, 2.0**-16, 2.0**11, 2.0**30])
def test_leaving_a_range_is_an_error(value):
    with pytest.raises(DataError, match="left the range"):
        secretly(lambda fixed, x: fixed.reciprocal(x, -10, 10), [1, 2, value], 62, high=11)


@settings(max_examples=8)
@given(st.floats(0, 5), st.sampled_from([1, -1]))
def test_just_outside_a_range_the_result_is_right_or_an_error(beyond, side):
    value = 2.0 ** (side * (10 + beyond))
    try:
        (got,) = secretly(lambda fixed, x: fixed.reciprocal(x, -10, 10), [value], 70, high=16)
    except DataError:
        assert beyond > 0
    else:
        assert got == pytest.approx(1 / value, rel=1e-13)


@pytest.mark.parametrize(("parties", "threshold"), [(3, 1), (5, 2), (7, 3)])
def test_a_range_check_passes_half_its_bound_and_never_the_whole(parties, threshold):
    def checked(size):
        async def check(fixed, values):
            fixed.expect_small(values[:1], 3)
            fixed.expect_small(values[1:], -20)
            return values

        return secretly(check, [-5.6, size * 2.0**-20], PRECISION, parties=parties, threshold=threshold)

    for _ in range(3):
        assert [checked(size)[0] for size in (0, 0.707)] == pytest.approx([-5.6] * 2)
        with pytest.raises(DataError, match="left the range"):
            checked(1)


@pytest.mark.parametrize("high", [1, 2, 3, 4, 7, 12, 33])
def test_reciprocals_hold_at_every_place_in_their_range(high):
    values = 2.0 ** np.linspace(0, high, 300)
    got = secretly(lambda fixed, x: fixed.reciprocal(x, 0, high), values, PRECISION, parties=5, threshold=2)
    np.testing.assert_allclose(got * values, 1, rtol=1e-14)


def series(coefficients):
    async def evaluate(fixed, values):
        return (await fixed.chebyshev([values, values[:2]], [coefficients, np.ones((1, 30))], 12))[0]

    return evaluate


@settings(max_examples=10)
@given(st.integers(1, 300))
def test_chebyshev_series_up_to_both_ends(length):
    rng = np.random.default_rng(length)
    coefficients, values = rng.normal(size=(2, length)) * 0.9 ** np.arange(length), [-1, 1, 0, *rng.uniform(-1, 1, 9)]
    got = secretly(series(coefficients), values, PRECISION, high=12)
    np.testing.assert_allclose(got, np.polynomial.chebyshev.chebval(values, coefficients.T), rtol=0, atol=1e-11)


def test_chebyshev_series_beyond_an_end_is_an_error():
    with pytest.raises(DataError, match="left the range"):
        secretly(series(np.ones((1, 50))), [0, 0, 1.02], PRECISION, high=40)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 37, 701])
def test_running_products(length):
    factors = np.stack(
        [np.ones(length), np.zeros(length), np.random.default_rng(length).uniform(0.5 ** (8 / (length + 7)), 1, length)]
    )
    got = secretly(lambda fixed, x: fixed.running_products(x), factors, PRECISION)
    np.testing.assert_allclose(got, factors.cumprod(axis=1), rtol=0, atol=1e-13 + 5e-16 * length)


def test_matrix_products_of_the_largest_and_smallest_values():
    matrix = np.array([[2.0**40, -(2.0**40), 1], [2.0**-26, 0, -(2.0**-26)]])

    async def squares(_, values):
        return values @ values.T

    got = secretly(squares, matrix, PRECISION, result_bits=70, high=82)
    np.testing.assert_allclose(got, matrix @ matrix.T, rtol=1e-15, atol=2.0**-67)


def solved(eigenvalues, right, condition_bits=16):
    axes = np.linalg.qr(np.random.default_rng(1).normal(size=(len(eigenvalues),) * 2))[0]
    matrix = axes * eigenvalues @ axes.T
    matrix, field = (matrix + matrix.T) / 2, field_with(room_to_invert(PRECISION, condition_bits))
    values = np.vstack([matrix, right])
    got = secretly(lambda fixed, x: fixed.solve(x[:-1], x[-1], condition_bits, 2), values, PRECISION, field, high=24)
    return got, np.linalg.solve(matrix + 2.0**-condition_bits * np.eye(len(matrix)), right)


@pytest.mark.parametrize("eigenvalues", [[0.5], [0, 1e-5, 0.01, 0.999], np.linspace(0.001, 0.9, 14)])
def test_solving_equals_numpy(eigenvalues):
    got, expected = solved(np.array(eigenvalues), np.linspace(-3, 3, len(eigenvalues)))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("eigenvalue", [-(2.0**-16), -0.001, 2.5])
def test_a_matrix_outside_its_range_is_an_error(eigenvalue):
    with pytest.raises(DataError, match="left the range"):
        solved(np.array([eigenvalue, 0.5, 0.1]), np.ones(3))


def test_a_diagonal_is_inverted_around_its_zeros():
    values = np.array([0, 2.0**-12, 0.3, 0.999])
    got = secretly(lambda fixed, x: fixed.invert_diagonal(x, 12), values, PRECISION, high=28)
    np.testing.assert_allclose(got[1:] * values[1:], 1, rtol=1e-10)
    with pytest.raises(DataError, match="left the range"):
        secretly(lambda fixed, x: fixed.invert_diagonal(x, 12), [2.0**-18], PRECISION, high=28)


@pytest.mark.parametrize(("parties", "threshold"), [(3, 1), (4, 1), (5, 2)])
def test_a_shuffle_keeps_columns_together_and_can_be_undone(parties, threshold):
    async def run(mpc, shared):
        shuffle = Shuffle(mpc, 50)
        mixed = await shuffle.apply(shared)
        unknown = sum(order is None for _, order in shuffle._passes)
        return await mpc.reveal("mixed", mixed), await mpc.reveal("back", await shuffle.undo(mixed)), unknown

    values = np.arange(100).reshape(2, 50)
    mixed, back, unknown = compute(run, (WIDE, values), parties=parties, threshold=threshold)
    assert (back == values).all() and (mixed[1] - mixed[0] == 50).all() and unknown
    assert sorted(mixed[0]) == list(range(50)) != mixed[0].tolist()
