"""The Paillier protocols in memory, against stock phe and plain integers."""

import itertools
import math
import random

import gmpy2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

pytest.importorskip("phe")

import phe

from protocols.consortium.paillier_keys import PublicKey
from protocols.errors import Aborted, InvalidRequest, ProtocolError
from protocols.paillier import decryption
from protocols.paillier.batches import challenges, fold_ciphertexts
from protocols.paillier.cipher import Cipher, from_bytes
from protocols.paillier.decryption import KeyHolder
from protocols.paillier.generation import generate, share_exponent
from protocols.paillier.modulus import WHEEL, ModulusSearch, confirm, field_for
from protocols.paillier.packing import Extent, SlotLayout
from protocols.sharing.field import FIELDS, NARROW
from tests.support.memory import compute, compute_at_each
from tests.support.paillier import joined, key_shares, on_the_wheel, pool, rebuilt, small_keys_allowed

COMMITTEES = [(3, 1), (4, 1), (5, 2)]
EXTENTS = [Extent(20, (2, 9)), Extent(1, (3,)), Extent(200, (4,)), Extent(40, (0, 2)), Extent(40, (5,))]
IN_FIELDS = [NARROW, NARROW, FIELDS[2], FIELDS[1], FIELDS[1]]


def site_arrays(seed, extents=EXTENTS):
    """Half of the values lie at the ends of their range."""
    rng = random.Random(seed)

    def value(most):
        return rng.choice([most, -most, rng.randint(-most, most), 0])

    return [
        np.array([value(2**bits - 1) for _ in range(math.prod(shape))], object).reshape(shape)
        for bits, shape in extents
    ]


def encrypted(holders, sites, extents=EXTENTS):
    cipher = holders[0].cipher
    layout = SlotLayout(extents, cipher.key.bits, len(sites), math.comb(len(holders), (len(holders) - 1) // 2))
    return [[cipher.encrypt(each) for each in layout.pack_values(arrays)] for arrays in sites], layout


@pytest.fixture(scope="module")
def holders():
    return [KeyHolder(share) for share in key_shares(512)]


# Key generation


@pytest.mark.parametrize(("parties", "threshold"), COMMITTEES)
def test_the_key_is_an_ordinary_one_that_stock_phe_can_use(parties, threshold):
    with small_keys_allowed():
        shares = compute_at_each(
            lambda mpc: generate(mpc, 512, "0", lambda *_: None), parties=parties, threshold=threshold
        )
    private, cipher = joined(shares), Cipher(shares[0].key)
    assert {share.key.n for share in shares} == {private.p * private.q} and cipher.key.bits == 512
    assert all(gmpy2.is_prime(each) and each % 4 == 3 and each.bit_length() == 256 for each in (private.p, private.q))
    assert private.raw_decrypt(cipher.add([cipher.encrypt(2**500), cipher.encrypt(17)])) == 2**500 + 17


def test_every_share_is_needed_and_none_is_shown():
    shares = key_shares(512)
    n, exponents = shares[0].key.n, [int(share.exponent, 16) for share in shares]
    assert pow(5, n * sum(exponents), n) == 5
    assert all(pow(5, n * (sum(exponents) - own), n) != 5 for own in exponents)
    assert all(own.bit_length() > 512 + 16 for own in exponents)
    assert shares[0].exponent not in repr(shares[0])


def test_sieved_numbers_have_no_small_factor_and_no_party_holds_one():
    sieved = compute_at_each(lambda mpc: ModulusSearch(mpc, 512).sieved_parts(100), parties=5, threshold=2)
    parts = np.array([own.ravel() for own, _ in sieved])
    assert all(math.gcd(each, int(gmpy2.primorial(150))) == 1 and each >> 254 == 3 for each in parts.sum(0))
    assert stats.kstest([each % (101 * 103) / (101 * 103) for each in parts.ravel()], "uniform").pvalue > 1e-6


def confirmed(p, q, then=None):
    async def at_party(mpc, factors):
        found = await confirm(mpc, p * q, factors)
        return await then(mpc, found) if then else found

    return compute(at_party, (field_for(512), np.array([p, q], object)))


def test_the_biprimality_test_passes_only_two_primes():
    p, q, r = on_the_wheel(2**120), on_the_wheel(2**121), on_the_wheel(2**40)
    assert confirmed(p, q).n == p * q
    for composite in (on_the_wheel(2**120, lambda each: not gmpy2.is_prime(each)), r**3, r * (WHEEL * 2**66 + 1)):
        assert confirmed(p, composite) is None


def test_a_modulus_that_shares_a_factor_with_its_totient_is_dropped():
    p = on_the_wheel(2**100)
    q = next(each for k in itertools.count(2, WHEEL) if gmpy2.is_prime(each := k * p + 1))
    assert confirmed(p, q) and confirmed(p, q, share_exponent) is None


def test_key_generation_opens_only_candidates_and_masked_values():
    async def watched(mpc):
        return await generate(mpc, 512, "0", lambda *_: None), mpc._peers.openings

    with small_keys_allowed():
        shares, openings = zip(*compute_at_each(watched), strict=True)
    assert {label for label, _ in openings[0]} == {"candidate moduli", "masked"}
    n = shares[0].key.n
    assert [each for _, values in openings[0] for each in values if math.gcd(each, n) > n >> 300] == [n]


def test_small_keys_are_refused_outside_tests():
    with pytest.raises(InvalidRequest, match="from 2048"):
        compute(lambda mpc: generate(mpc, 1024, "0", lambda *_: None))
    with pytest.raises(InvalidRequest, match="2048"):
        PublicKey.parse(key_shares(512)[0].key.model_dump(), "The key")


def test_parties_must_ask_for_the_same_size():
    with pytest.raises(ProtocolError, match="different sizes"):
        compute(lambda mpc: generate(mpc, 3072 if mpc.position else 2048, "0", lambda *_: None))


# Packing and encryption


@given(
    st.lists(st.builds(Extent, st.integers(0, 300), st.tuples(st.integers(0, 30))), min_size=1, max_size=5),
    st.sampled_from([1, 2, 3, 4, 5, 64, 1000]),
    st.integers(3, 11),
    st.sampled_from([-1, 1]),
)
def test_slots_hold_the_largest_sums_under_the_largest_masks(extents, sites, parties, sign):
    layout = SlotLayout(extents, 512, sites, parties)
    values = [np.full(shape, sign * (2**bits - 1), object) for bits, shape in extents]
    masks = [np.full(shape, 2**bits - 1, object) for bits, (_, shape) in zip(layout.mask_bits, extents, strict=True)]
    totals = [sites * a + parties * b for a, b in zip(layout.pack_values(values), layout.pack(masks), strict=True)]
    assert all(total < 2**511 for total in totals)
    for found, value, mask in zip(layout.unpack_sums(totals), values, masks, strict=True):
        assert (found == sites * value + parties * mask).all()
        assert (mask + 1 >= 2**40 * 2 * sites * abs(value)).all()


def test_narrow_values_fill_the_room_beside_wide_ones():
    assert len(SlotLayout([Extent(20, (3,)), Extent(460, (12,))], 3072, 3, 3)) == 3
    assert len(SlotLayout([Extent(1, (2,)), Extent(460, (4,)), Extent(20, (14,))], 3072, 3, 3)) == 1


def test_an_enormous_round_is_refused_at_once():
    with pytest.raises(InvalidRequest, match="ciphertexts"):
        SlotLayout([Extent(460, (10**9,))], 3072, 3, 3)


def test_a_randomiser_is_used_once(holders):
    cipher = Cipher(holders[0].cipher.key, keeps_roots=True)
    cipher.stock_up()
    randomisers = [cipher.randomiser() for _ in range(1100)]
    assert len(set(randomisers)) == 1100
    assert all(pow(root, cipher.n, cipher.n_square) == power for power, _, root in randomisers[::50])


@pytest.mark.parametrize("count", [0, 1, 7, 8, 100, 600])
def test_a_fold_is_the_product_of_the_powers(count):
    rng, modulus, weights = random.Random(count), 2**521 - 1, challenges(count, "test")
    bases = [rng.randrange(modulus) for _ in weights]
    expected = math.prod(pow(base, weight, modulus) for base, weight in zip(bases, weights, strict=True))
    assert len(set(weights)) == count and fold_ciphertexts(bases, weights, modulus) == expected % modulus


# Decryption to shares


@pytest.mark.parametrize(("parties", "threshold"), COMMITTEES)
def test_the_shares_are_of_the_signed_sums(parties, threshold, monkeypatch):
    monkeypatch.setattr(decryption, "_AT_ONCE", 4)
    holders = [KeyHolder(share) for share in key_shares(512, parties, threshold)]
    sites = [site_arrays(seed) for seed in range(parties + 1)]
    shares, _ = pool(holders, *encrypted(holders, sites), IN_FIELDS, threshold)
    for found, parts in zip(rebuilt(shares, threshold), zip(*sites, strict=True), strict=True):
        assert found.shape == parts[0].shape and (found == sum(parts)).all()


def test_ciphertexts_of_stock_phe_are_decrypted(holders):
    layout, public = SlotLayout(EXTENTS, 512, 1, 3), phe.PaillierPublicKey(holders[0].cipher.n)
    ciphertexts = [public.raw_encrypt(each) for each in layout.pack_values(site_arrays(1))]
    found = rebuilt(pool(holders, [ciphertexts], layout, IN_FIELDS)[0])
    assert all((one == other).all() for one, other in zip(found, site_arrays(1), strict=True))


def test_what_is_decrypted_is_all_mask_and_the_shares_are_uniform(holders):
    extents = [Extent(20, (400,))]
    ciphertexts, layout = encrypted(holders, [[np.full(400, 3)]] * 3, extents)
    shares, [(label, opened)] = pool(holders, ciphertexts, layout, [NARROW])
    assert label == "masked"
    assert stats.kstest((opened / 2**63).astype(float), stats.irwinhall(3).cdf).pvalue > 1e-6
    assert (
        stats.kstest(np.frombuffer(shares[0][0].to_vector().content, "<u4") / NARROW.modulus, "uniform").pvalue > 1e-6
    )


def test_a_party_cannot_have_one_sites_ciphertext_decrypted(holders):
    ciphertexts, layout = encrypted(holders, [site_arrays(seed) for seed in range(3)])
    with pytest.raises(ProtocolError, match="same ciphertexts"):
        pool(holders, lambda position: ciphertexts if position else ciphertexts[:1], layout, IN_FIELDS)


@pytest.mark.parametrize("bad", [lambda n: 0, lambda n: n, lambda n: 1 + (n - 1) // 3 * 2 * n], ids=["0", "N", "large"])
def test_a_malformed_ciphertext_is_an_error(holders, bad):
    ciphertexts, layout = encrypted(holders, [site_arrays(seed) for seed in range(3)])
    ciphertexts[1][-1] = bad(holders[0].cipher.n)
    with pytest.raises(ProtocolError, match=r"decryption is wrong|does not fit"):
        pool(holders, ciphertexts, layout, IN_FIELDS)


@pytest.mark.parametrize("data", [b"", b"\x00\x01\x02", b"\xff\xff"])
def test_numbers_of_the_wrong_length_or_size_are_an_error(data):
    with pytest.raises(ProtocolError, match="wrong length or size"):
        from_bytes(data, 1000, 1)


@pytest.mark.parametrize("part", ["roots", "masks"])
@pytest.mark.parametrize("change", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: bytes(len(data))])
def test_a_malformed_partial_decryption_is_an_error(holders, part, change):
    def tamper(step, payload):
        if step:
            return payload
        message = decryption.PartialDecryptions.decode(payload)
        return message.model_copy(update={part: change(getattr(message, part))}).encode()

    with pytest.raises(Aborted, match="partial decryption"):
        pool(holders, *encrypted(holders, [site_arrays(1)] * 3), IN_FIELDS, tamper=tamper)


@pytest.mark.parametrize("sites", [3, 5, 100])
@pytest.mark.parametrize("bits", [1, 20, 40, 460])
def test_every_plaintext_leaves_room_to_notice_a_garbled_ciphertext(bits, sites):
    assert max(SlotLayout([Extent(bits, (300,)), Extent(1, (50,))], 2048, sites, 3).used_bits) <= 2047 - 24
