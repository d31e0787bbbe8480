"""Fields, Shamir sharing and fixed-point encoding."""

from fractions import Fraction

import gmpy2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from protocols.errors import ProtocolError
from protocols.mpc.shared import Shared, rebuild
from protocols.mpc.weights import finfields, thresha
from protocols.sharing import encoding, moments, shamir
from protocols.sharing.field import FIELDS, NARROW

committees = st.integers(1, 5).flatmap(lambda t: st.tuples(st.just(t), st.integers(2 * t + 1, 11)))


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: str(field.bits))
def test_every_modulus_is_prime(field):
    assert gmpy2.is_prime(field.modulus)


@given(st.sampled_from(FIELDS), committees, st.lists(st.integers(-(2**29), 2**29), min_size=1, max_size=8))
def test_mpyc_recombines_any_enough_shares(field, committee, values):
    threshold, parties = committee
    shares = shamir.split(field, field.array(values), threshold, parties)
    shares = [field.from_bytes(field.to_bytes(share), share.shape) for share in shares]
    last = [(point, field.integers(share).tolist()) for point, share in enumerate(shares, 1)][-threshold - 1 :]
    assert [field.signed(each) for each in thresha.recombine(finfields.GF(field.modulus), last)] == values
    assert field.signed(field.integers(shamir.recombine(field, shares, threshold))).tolist() == values


@given(st.sampled_from(FIELDS), committees, st.data())
def test_one_wrong_share_is_noticed(field, committee, data):
    threshold, parties = committee
    shares = shamir.split(field, field.array([7, 8]), threshold, parties)
    wrong = data.draw(st.integers(0, parties - 1))
    shares[wrong] = field.array(field.integers(shares[wrong]) + np.array([0, 1]))
    with pytest.raises(ProtocolError, match="inconsistent"):
        shamir.recombine(field, shares, threshold)


@pytest.mark.parametrize("field", [NARROW, encoding.REALS.field], ids=["narrow", "wide"])
def test_a_share_is_uniform_whatever_the_secret(field):
    for share in shamir.split(field, field.array(np.zeros(5000, int)), 1, 3, np.random.default_rng(1).bytes):
        assert stats.kstest(np.asarray(field.integers(share) / field.modulus, float), "uniform").pvalue > 0.001


@given(st.lists(st.floats(1e-50, 1e60) | st.floats(-1e60, -1e-50) | st.just(0.0), min_size=1, max_size=20))
def test_floats_come_back_to_the_last_bit(values):
    contribution = encoding.exact_reals(np.array([values]))
    assert contribution.in_range
    assert encoding.to_floats(contribution.integers, encoding.REALS.fraction_bits).tolist() == values


@pytest.mark.parametrize("bits", [(8, 10, 1), (40, 0), (60, 100), (220, 240), (100, 900)])
@pytest.mark.parametrize("parts", [0, 1, 3])
def test_floats_become_the_same_elements_with_and_without_integers(bits, parts):
    rng, own = np.random.default_rng(0), encoding.Encoding(*bits)
    values = np.ldexp(rng.uniform(-1, 1, (parts, 2, 400)), rng.integers(-bits[1] - 70, bits[0] - 1, (parts, 2, 400)))
    values[..., :6] = 0.0, -0.0, 5e-324, -1.0, 2.0 ** -bits[1], -np.nextafter(2.0 ** -bits[1], 0)
    contribution, expected = encoding.exact_reals(values, own), encoding.to_fixed(values, bits[1]).sum(0)
    assert contribution.in_range and (contribution.integers == expected).all()
    assert (own.field.integers(contribution.elements) == expected % own.field.modulus).all()


def test_parts_that_fit_and_whose_sum_does_not_are_flagged():
    assert not encoding.exact_reals(np.full((2, 1), 0.6 * 2.0**220)).in_range


@pytest.mark.parametrize("value", [1e67, -1e67, np.inf, np.nan])
def test_what_does_not_fit_is_flagged(value):
    assert not encoding.reals([1.0, value]).in_range


def test_digits_below_a_floats_precision_are_random():
    assert len({value % 2**64 for value in encoding.reals(np.full(100, 1.5)).integers}) == 100


@given(st.integers(0, 1000), st.floats(-1e12, 1e12), st.floats(1e-3, 1e3))
def test_pooled_variance_survives_any_shift(seed, shift, spread):
    parts = np.split(shift + spread * np.random.default_rng(seed).normal(size=60), [7, 30])
    pooled = 0
    for part in parts:
        rows = np.array([np.ones(len(part)), part - part[0]])
        pooled = pooled + moments.raw_moments(rows @ rows.T, np.array([0, part[0]])).integers
    about_mean = moments.moments_about(pooled, moments.means(pooled))

    exact = [Fraction(value) for part in parts for value in part]
    mean = sum(exact) / 60
    assert about_mean[0, 0] == 60
    squares = about_mean[1, 1] - about_mean[0, 1] ** 2 / 60
    assert squares == pytest.approx(float(sum((value - mean) ** 2 for value in exact)), rel=1e-12)


def test_a_narrow_mask_that_would_be_biased_is_drawn_again():
    draws = iter([bytes([2, 0, 0, 0]) + b"\xff" * 4, b"\xfe" + b"\xff" * 3, bytes([14, 0, 0, 0])])
    assert NARROW.integers(NARROW.random((2,), lambda _: next(draws))).tolist() == [2, 14]


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.bits)
@pytest.mark.parametrize(("size", "degree", "parties"), [(3, 1, 3), (300, 1, 3), (2100, 2, 5)])
def test_shares_add_up_as_they_are_sent(field, size, degree, parties):
    edges = np.resize(np.array([0, -1, 1, field.modulus // 2, -(field.modulus // 2)], object), size)
    secrets = [edges, -edges, edges, field.integers(field.random((size,), np.random.default_rng(1).bytes))]
    sent = [list(map(field.to_bytes, shamir.split(field, each, degree, parties))) for each in secrets]
    sums = [Shared.sum_of(field, messages, (size,)) for messages in zip(*sent, strict=True)]
    assert (rebuild(sums, degree) == field.signed(sum(secrets))).all()
    high_bits = field.integers(field.from_bytes(sent[0][0], (size,))) >> field.bits - 1
    assert abs(high_bits.sum() - size / 2) < 4 * size**0.5
