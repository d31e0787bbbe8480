"""Arithmetic in machine code against Python's integers, above all where carries run far."""

import itertools
import random
import subprocess
import sys

import numpy as np
import pytest

from protocols.mpc.shared import Shared
from protocols.sharing.field import FIELDS, NARROW

each_field = pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.bits)


def sample(field, seed, *shape):
    """Integers, and the same as elements in the form that a message gives."""
    rng, p = random.Random(seed), field.modulus
    edges = [0, 1, 2, p - 1, p - 2, p - 40, p // 2, 2**16, (2**32 - 1) % p, 2**64 % p, (p - 2**32) % p]
    chosen = [rng.choice(edges) if rng.random() < 0.7 else rng.randrange(p) for _ in range(int(np.prod(shape)))]
    integers = np.array(chosen, object).reshape(shape)
    return integers, field.from_bytes(field.to_bytes(field.array(integers)), shape)


def assert_same(field, elements, expected):
    assert field.integers(elements).tolist() == np.asarray(expected % field.modulus).tolist()


@each_field
@pytest.mark.parametrize("size", [0, 3, 4, 703])
def test_weighted_sums_and_products(field, size):
    (a, x), (b, y), p = sample(field, 1, size), sample(field, 2, size), field.modulus
    for one, other, constant in [(1, 1, 0), (1, -1, 0), (-1, -1, -1), (-65535, 3, p), (p // 3, p // 2, 7), (0, 0, 0)]:
        assert_same(field, field.combine([(one, x), (other, y)], constant), one * a + other * b + constant)
    assert_same(field, field.multiply(x, y), a * b)
    assert_same(field, field.multiply(x[:, None], y[:2]), a[:, None] * b[:2])
    assert_same(field, field.multiply(field.array([[-3]]), y), -3 * b[None])


@each_field
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 2500), (2500, 2)),
        ((70, 3), (3, 9)),
        ((600,), (600,)),
        ((1, 2100), (2100, 3)),
        ((2, 3, 99), (99,)),
        ((2, 3, 9), (2, 9, 4)),
        ((3, 9), (2, 9, 5)),
        ((7, 1, 1), (7, 1, 1)),
        ((1, 1), (7, 1, 1)),
        ((7, 1, 3), (7, 3, 1)),
        ((5, 9, 9), (2, 5, 9, 9)),
        ((150, 2), (2, 40)),
        ((30, 12, 12), (30, 12, 12)),
        ((2, 40, 48), (48, 48)),
        ((2, 60, 70), (70, 64)),
        ((0, 3), (3, 2)),
        ((2, 0), (0, 2)),
        ((0, 2, 3), (3, 2)),
    ],
)
def test_matrix_products(field, left, right):
    (a, x), (b, y) = sample(field, 3, *left), sample(field, 4, *right)
    assert_same(field, field.matmul(x, y), a @ b)


def test_every_shape_around_the_lanes_reaches_a_kernel_that_fits_it():
    for count, height, inner, width in itertools.product([1, 3, 4, 5], repeat=4):
        for lefts, rights in ((count,), (count,)), ((), (count,)), ((count,), ()):
            (a, x), (b, y) = sample(NARROW, 3, *lefts, height, inner), sample(NARROW, 4, *rights, inner, width)
            assert_same(NARROW, NARROW.matmul(x, y), a @ b)


@each_field
@pytest.mark.parametrize("inner", [255, 256, 1023, 2047, 2048])
def test_remainders_of_the_longest_sums_stay_exact(field, inner):
    """Equal terms add up with no cancelling, and some of these numbers have a remainder near half of each prime."""
    (a, x), (b, y) = sample(field, 6, 32, 1), sample(field, 7, 1, 32)
    assert_same(field, field.matmul(x.repeat(inner, 1), y.repeat(inner, 0)), inner * a * b)


@each_field
@pytest.mark.parametrize("size", [0, 3, 9000])
def test_random_sums_use_the_same_long_coefficients_for_each_line(field, size):
    (a, x), (b, y), p = sample(field, 8, size), sample(field, 9, size), field.modulus
    last = field.array((np.arange(size) == size - 1) * 1)
    lines = [x, y, field.array(5 * a - b), last]
    one, other, mixed, coefficient = np.array(field.random_sums(lines, np.random.default_rng(0).bytes), object)
    assert not ((5 * one - other - mixed) % p).any()
    assert sum(int(each % p).bit_length() for each in coefficient) > 110 or not size


@each_field
@pytest.mark.parametrize("size", [2, 7])
def test_terms_may_be_any_bytes(field, size):
    top, p = 2 ** (8 * field.width) - 1, field.modulus
    x = field.terms_from_bytes(b"\xff" * field.width * size, (size,))
    for weight in (1, -1, p // 2, -(p // 2), 2**64 - 1, -(2**64)):
        assert_same(field, field.combine([(weight, x)] * 300, -1), np.full(size, 300 * weight * top - 1, object))
    assert_same(field, field.multiply(x, x), np.full(size, top * top, object))
    assert_same(field, field.matmul(x, np.tile(x, (size, 1))), np.full(size, size * top * top, object))


def test_arrays_that_do_not_fit_never_reach_machine_code():
    field, (_, x), (_, other) = FIELDS[2], sample(FIELDS[2], 1, 2, 3), sample(FIELDS[1], 1, 2, 3)
    for wrong in (
        lambda: field.combine([(1, x), (1, other)]),
        lambda: field.combine([(1, x), (1, x.T)]),
        lambda: field.combine([(1, np.zeros(3, object))]),
        lambda: field.multiply(other, x),
        lambda: field.multiply(x, other),
        lambda: field.matmul(x, x),
        lambda: field.running_sums(other, 0),
        lambda: field.matmul(field.array([1, 2]), np.array([1, -2])),
        lambda: field.matmul(field.array([1, 2]), np.array([1, 2], object)),
        lambda: field.shifted(other, 1),
        lambda: field.random_below(100, (5,), lambda _: bytes(60)),
    ):
        with pytest.raises(ValueError, match=r"fit|outside|broadcast"):
            wrong()


def test_an_analyst_rebuilds_a_result_without_the_compiler():
    program = """
import sys
import smpc.cli, protocols.runtime.analyst
from protocols.mpc.shared import Shared, rebuild
from protocols.sharing.field import FIELDS
for field in FIELDS:
    vectors = [Shared.public(field, [-5 + 3 * at]).to_vector() for at in (1, 2, 3)]
    assert rebuild([Shared.from_vector(each) for each in vectors], 1).tolist() == [-5]
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="prctl")
def test_a_system_that_forbids_executable_memory_gets_a_remedy():
    program = """
import ctypes
from protocols.sharing.field import NARROW
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, from Linux 6.3
    raise SystemExit(77)
NARROW.combine([(2, NARROW.array([1]))])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    if run.returncode == 77:
        pytest.skip("this kernel cannot forbid it")
    assert run.returncode == 1 and "MemoryDenyWriteExecute" in run.stderr.splitlines()[-1]


def test_the_narrow_field_extends_to_a_field():
    """Rabin's test of the polynomial: it divides x**p⁴ − x, and shares no factor with x**p² − x."""

    def power(base, exponent):
        result = [1, 0, 0, 0]
        for bit in f"{exponent:b}":
            result = NARROW.extended_product(result, result)
            result = [each % p for each in (NARROW.extended_product(result, base) if bit == "1" else result)]
        return result

    p, x = NARROW.modulus, [0, 1, 0, 0]
    conjugate = power(x, p**2)
    assert power(x, p**4) == x and power([a - b for a, b in zip(conjugate, x, strict=True)], p**4 - 1) == [1, 0, 0, 0]


@each_field
def test_machine_words_become_elements(field):
    words = np.tile([0, 1, -1, 18, -19, 2**32, -(2**32), 2**63 - 1, -(2**63)], (20, 1)).T
    assert_same(field, field.array(words), words.astype(object))
    assert_same(field, field.array(words.astype(np.int8)), words.astype(np.int8).astype(object))


@each_field
def test_sums_along_an_axis(field):
    integers, elements = sample(field, 5, 40, 30)
    shared, starts = Shared(field, elements).T, np.array([0, 3, 3, 9, 4, 29])
    for axis in (0, -1):
        assert_same(field, shared.sum(axis)._shares, integers.T.sum(axis))
        assert_same(field, shared.cumsum(axis)._shares, integers.T.cumsum(axis))
        assert_same(field, shared.sums_from(starts, axis)._shares, np.add.reduceat(integers.T, starts, axis))
    assert_same(field, shared[:0].sum(0)._shares, np.zeros(40, object))
    assert_same(field, shared[0].sum(0)._shares, integers[:, 0].sum())


@pytest.mark.parametrize(
    "index",
    [
        np.array([[1, -1], [0, 0]]),
        np.array(1),
        np.array([True, False, True]),
        np.s_[:, np.array([[3], [0]])],
        np.s_[:, :, np.zeros(0, int)],
        np.s_[1:, np.array([2])],
        np.s_[..., np.array([4, 0])],
        np.s_[np.array([0, 2]), np.array([1, 3])],
        (),
    ],
)
def test_shares_are_indexed_as_arrays_are(index):
    integers, elements = sample(FIELDS[2], 1, 3, 4, 5)
    assert_same(FIELDS[2], Shared(FIELDS[2], elements)[index]._shares, integers[index])


@each_field
def test_thousands_of_the_largest_terms_do_not_overflow(field):
    top, weight = field.modulus - 1, field.modulus // 2
    largest = field.concatenate([field.array([top] * 130)])
    assert_same(field, field.combine([(weight, largest)] * 1100), np.full(130, 1100 * weight * top, object))
    long = np.tile(largest, 200)
    assert_same(field, field.matmul(long, long), len(long) * top * top)


@each_field
@pytest.mark.parametrize("size", [2, 300])
def test_numbers_beyond_the_modulus_are_reduced_on_arrival(field, size):
    for number in (field.modulus, 2 ** (8 * field.width) - 1):
        data = number.to_bytes(field.width, "little") * size
        assert_same(field, field.from_bytes(data, (size,)), np.full(size, number, object))


@pytest.mark.parametrize("field", FIELDS[1:], ids=lambda field: field.bits)
@pytest.mark.parametrize("bits", [1, 16, 47, 126])
def test_bounded_masks_fill_their_range_and_shift(field, bits):
    drawn = field.random_below(bits, (400,), np.random.default_rng(0).bytes)
    integers = field.integers(drawn)
    assert 150 < (integers >> bits - 1 == 1).sum() < 250 and max(integers) < 2**bits
    for drop in (0, 5, 32, 200):
        assert_same(field, field.combine([(-5, field.shifted(drawn, drop))]), -5 * (integers >> drop))
