"""A party that deviates in the engine is caught before anything that depends on it is opened."""

import asyncio
import itertools
import math
from unittest import mock

import numpy as np
import pytest

from protocols.errors import Aborted, ProtocolError, from_problem
from protocols.mpc.comparison import Signs, _windows, is_negative
from protocols.mpc.lanes import lane
from protocols.mpc.membership import Run as Among
from protocols.mpc.membership import zero_within
from protocols.mpc.search import widen
from protocols.mpc.shuffle import Shuffle
from protocols.mpc.verification import DIGEST_BYTES, Seal
from protocols.sharing.field import NARROW, field_with
from tests.support.cheating import KEYS, STALLED, WAYS, Cheat, Run

WIDE = field_with(255)
VALUES = np.array([3, 0, -5, 1])
FIRST = 2  # the step after the keys
both_fields = pytest.mark.parametrize("field", [NARROW, WIDE], ids=["narrow", "wide"])


async def opened(engine, shared):
    return shared.field.signed(await engine.reveal("result", shared)).tolist()


async def products(engine, narrow, wide):
    squares = await engine.together(lambda: engine.multiply(narrow, narrow), lambda: engine.reduce(wide[None] @ wide))
    return [await opened(engine, each) for each in squares]


async def one_product_used_again(engine, narrow, wide):
    squares = narrow * narrow
    return await opened(engine, await engine.reduce(squares + squares[::-1]) - await engine.reduce(squares))


async def truncations(engine, narrow, wide):
    scaled = await engine.truncate(wide * (1 << 40), 20, 50)
    return [round(each / 2**20) for each in await opened(engine, await engine.truncate(scaled * scaled, 20, 50))]


async def zero_tests(engine, narrow, wide):
    return [(await engine.are_zero("verdict", each))[0].tolist() for each in (narrow, wide)]


async def membership(engine, narrow, wide):
    return (await engine.are_zero("verdict", *await zero_within(engine, [[Among(narrow, range(1, 6))]])))[0].tolist()


async def comparison(engine, narrow, wide):
    return await opened(engine, await widen(engine, await is_negative(engine, wide, 3), WIDE))


async def wide_comparison(engine, narrow, wide):
    return await opened(engine, await is_negative(engine, wide, 3, WIDE))


async def narrow_signs(engine, narrow, wide):
    return (await Signs(engine).negative("verdict", narrow)).tolist()


async def shuffle(engine, narrow, wide):
    return sorted(await opened(engine, await Shuffle(engine, len(wide)).apply(wide)))


async def conversion(engine, narrow, wide):
    return await opened(engine, await engine.convert(wide, field_with(127), 4))


async def nested(engine, narrow, wide):
    async def squares():
        return await engine.together(*[lambda: engine.multiply(wide[:2].repeated([0, 0, 1, 0]), wide)] * 2)

    found = await engine.together(squares, squares, squares)
    return await opened(engine, sum(itertools.chain(*found)))


EXPECTED = {
    nested: [54, 0, 0, 18],
    products: [[9, 0, 25, 1], [35]],
    one_product_used_again: [1, 25, 0, 9],
    truncations: [9, 0, 25, 1],
    zero_tests: [[False, True, False, False]] * 2,
    membership: [True, False, False, True],
    comparison: [0, 0, 1, 0],
    wide_comparison: [0, 0, 1, 0],
    narrow_signs: [False, False, True, False],
    shuffle: [-5, 0, 1, 3],
    conversion: VALUES.tolist(),
}


def run_of(function, cheat=None, parties=3):
    return Run(cheat).compute(function, (NARROW, VALUES), (WIDE, VALUES), parties=parties)


@pytest.mark.parametrize("parties", [3, 4, 5])
@pytest.mark.parametrize("function", EXPECTED, ids=lambda each: each.__name__)
@pytest.mark.parametrize("thinning", [11, pytest.param(1, marks=pytest.mark.long)], ids=["sample", "all"])
def test_every_altered_message_ends_in_an_abort(function, parties, thinning):
    honest = run_of(function, parties=parties)
    assert honest.outcomes == [EXPECTED[function]] * parties
    steps = [(at, step) for at, kinds in honest.kinds.items() for step in sorted({*itertools.chain(*kinds.values())})]
    cheats = [Cheat(*each, way, seed) for seed, (each, way) in enumerate(itertools.product(steps, WAYS))]
    for cheat in cheats[:: thinning if parties == 3 or thinning == 1 else 3 * thinning]:
        run = run_of(function, cheat, parties)
        assert run.cheated and run.aborts, cheat
        assert not run.opened_after_the_cheat(), cheat
        for outcome in (run.outcomes[at] for at in run.honest):
            assert isinstance(outcome, Aborted) or outcome in (STALLED, EXPECTED[function]), cheat
        assert all(each.suspects in ((), (f"party-{cheat.position + 1}",)) for each in run.aborts), cheat


def adding(field, errors):
    """Adds to some elements of a message."""

    def alter(payload):
        values = field.integers(field.from_bytes(payload, (len(payload) // field.width,))).copy()
        for at, error in errors.items():
            values[at] += error
        return field.to_bytes(field.array(values))

    return alter


async def product_of_halves(engine, values):
    return await opened(engine, await engine.multiply(*values.reshape(2, -1)))


@pytest.mark.parametrize(("field", "key", "parties"), [(NARROW, 4, 3), (NARROW, 2, 5), (WIDE, 1, 3)])
@pytest.mark.parametrize("cofactor", [0, 7])
def test_each_product_and_tag_is_checked_whatever_the_secrets(field, key, parties, cofactor):
    """A wrong tag changes nothing where its cofactor is zero. Were that to pass, the cheat would learn it."""
    sent = 2 + 2 * key + 2 * field.degree
    for errors in [*({at: 1} for at in range(sent)), {0: 1, 1: -1}, {2: 1, 3: -1}, {0: 1, 2: 1}]:
        cheat = Cheat(1, FIRST, alter=adding(field, errors))
        run = Run(cheat).compute(product_of_halves, (field, [4, 4, cofactor, cofactor]), parties=parties)
        assert [each.rule for each in run.aborts] == ["products"] * (parties - 1), errors


@both_fields
@pytest.mark.parametrize("at", [0, 2999])
def test_one_error_among_thousands_is_found(field, at):
    run = Run(Cheat(0, FIRST, alter=adding(field, {at: 1}))).compute(product_of_halves, (field, np.arange(6000)))
    assert [each.rule for each in run.aborts] == ["products"] * 2


@pytest.mark.parametrize("aside", [False, True])
@pytest.mark.parametrize(("size", "hops"), [(2, 0), (3000, 1)])
def test_a_residue_under_a_short_key_is_never_a_lock_by_itself(size, hops, aside):
    """Its 62 bits could be found by search. The hop that blinds it is owed by a later product, and by the main lane."""

    async def twice(engine, values):
        async def square():
            return await engine.multiply(values, values)

        squares = (await engine.together(engine.verify, square))[1] if aside else await square()
        return await opened(engine, await engine.multiply(squares[:1], squares[:1]))

    run = Run().compute(twice, (NARROW, np.full(size, 3)))
    assert run.outcomes == [[81]] * 3 and run.hops == FIRST + 3 + hops


def test_an_error_that_is_taken_back_after_an_unknown_permutation_still_aborts():
    """With one element the guess at where it went is always right, and the shuffled value too."""

    async def shuffled(engine, values):
        exchange, errors = engine.exchange, iter([1, 0, -1, 0])

        async def cheating(payloads, senders):
            if error := next(errors):
                payloads = [each[:DIGEST_BYTES] + adding(WIDE, {0: error})(each[DIGEST_BYTES:]) for each in payloads]
            return await exchange(payloads, senders)

        if engine.position == 1:
            engine.exchange = cheating
        return await opened(engine, await Shuffle(engine, 1).apply(values))

    assert [each.rule for each in Run().compute(shuffled, (WIDE, [9])).aborts] == ["products"] * 3


@both_fields
def test_after_its_cheat_a_party_cannot_read_what_the_others_send(field):
    """Not even if it ignores the checks. The cheat's own seal opens in an honest run."""
    real = Seal.open
    for cheat, readable in [(None, True), (Cheat(2, FIRST, alter=adding(field, {0: 1})), False)]:
        seen = []

        def watching(seal, messages, seen=seen):
            seen.append(real(seal, messages))
            return seen[-1]

        with mock.patch.object(Seal, "open", watching):
            Run(cheat).compute(product_of_halves, (field, [4, 5]))
        assert [each is not None for each in seen] == [readable] * 3


@both_fields
@pytest.mark.parametrize("parties", [3, 4, 5])
@pytest.mark.parametrize("position", [0, 2])
def test_a_cheat_that_speaks_last_cannot_work_out_the_residue_and_cancel_it(field, parties, position):
    """The others publish their shares of the cheat's own key. With its share, those must not add up to the residue."""
    closed, close, tried = {}, Seal.close, []

    def closing(seal, payload):
        closed[seal._position] = seal, payload, (message := close(seal, payload))
        return message

    async def rushing(engine, values):
        exchange = engine.exchange

        async def speaking_last(payloads, senders):
            if position in closed:
                await asyncio.sleep(0.5)
                seal, payload, _ = closed.pop(position)
                start = position * seal._width
                for at, own in enumerate(seal._fields):
                    span = slice(start, start := start + own.width)
                    residue = seal._shares[position][at] + sum(int.from_bytes(m[span]) for *_, m in closed.values())
                    for shares in seal._shares:
                        shares[at] -= residue
                tried.append(len(closed))
                payloads = [payloads[0][:DIGEST_BYTES] + close(seal, payload)] * parties
            return await exchange(payloads, senders)

        if engine.position == position:
            engine.exchange = speaking_last
        return await product_of_halves(engine, values)

    with mock.patch.object(Seal, "close", closing):
        run = Run(Cheat(position, FIRST, alter=adding(field, {0: 1})))
        run.compute(rushing, (field, [4, 5]), parties=parties)
    assert tried == [parties - 1]
    assert [getattr(each, "rule", each) for each in run.outcomes] == ["products"] * parties


def test_a_huge_error_cannot_lift_a_secret_above_the_next_mask():
    async def twice(engine, values):
        return await engine.truncate(await engine.multiply(values[:1], values[:1]) * values[1:], 8, 30)

    run = Run(Cheat(0, FIRST, alter=adding(WIDE, {0: 1 << 150}))).compute(twice, (WIDE, [1, 58]))
    assert len(run.aborts) == 2 and not any(wire.openings for wire in run.wires)


def test_a_cheat_cannot_pass_its_error_off_as_one_in_the_data():
    async def truncated(engine, values):
        return await engine.truncate(values * values, 8, 30)

    run = Run(Cheat(0, FIRST, alter=adding(WIDE, {0: 1 << 150}))).compute(truncated, (WIDE, [3]))
    assert [each.rule for each in run.aborts] == ["products"] * 2


def test_an_error_before_or_inside_a_side_computation_closes_its_seals():
    async def inside(engine, values):
        _, square = await engine.together(engine.verify, lambda: engine.multiply(values, values))
        return await opened(engine, square)

    async def before(engine, values):
        square = await engine.multiply(values, values)
        return await engine.together(lambda: engine.multiply(values, values), lambda: opened(engine, square))

    for function, step in [(inside, 1 << 32), (before, FIRST)]:
        run = Run(Cheat(0, step, alter=adding(WIDE, {0: 1}))).compute(function, (WIDE, [3]))
        assert len(run.aborts) == 2 and not any(wire.openings for wire in run.wires)


def test_side_computations_have_their_own_side_computations_and_never_share_a_lane():
    lanes = []

    async def tree(engine, values, depth=3):
        if not depth:
            lanes.append((engine.position, lane.get()))
            return await engine.multiply(values, values)
        return sum(await engine.together(*[lambda: tree(engine, values, depth - 1)] * 2))

    async def total(engine, values):
        return await opened(engine, await tree(engine, values))

    run = Run().compute(total, (WIDE, [3]))
    # Only the leaf that is three lanes deep waits for its sibling.
    assert run.outcomes == [[72]] * 3 and run.hops == FIRST + 3 and len(set(lanes)) == 3 * 7


@pytest.mark.parametrize("parties", [4, 5])
def test_a_dealer_of_unequal_keys_is_found_out_before_any_share_is_sent(parties):
    run = run_of(products, Cheat(0, KEYS, "to one", alter=lambda keys: bytes(len(keys))), parties)
    assert [each.rule for each in run.aborts] == ["keys"] * (parties - 1)


def test_a_dealer_chooses_its_value_but_must_give_all_the_same():
    async def dealt(engine):
        parts = await engine.deal(WIDE, np.array([10 + engine.position]), (1,), 2)
        return [await opened(engine, each) for each in parts]

    assert Run().compute(dealt).outcomes == [[[10], [11]]] * 3
    assert Run(Cheat(1, FIRST, alter=adding(WIDE, {0: 5}))).compute(dealt).outcomes == [[[10], [16]]] * 3
    assert len(Run(Cheat(1, FIRST, "to one", alter=adding(WIDE, {0: 5}))).compute(dealt).aborts) == 2


def flipping_a_bit(dealt, windows):
    dealt[3] ^= 1


def with_a_digit_that_is_no_bit(dealt, windows):
    dealt[:2] += np.array([[2], [-1]])


def with_a_carry_that_is_no_bit(dealt, windows):
    """A wrong top bit, and a fraction of a carry that makes up for it."""
    change = 1 - 2 * dealt[windows.width - 1]
    dealt[windows.width - 1] += change
    dealt[-windows._carry_bits] -= change * pow(2, -1, NARROW.modulus)


@pytest.mark.parametrize(("parties", "dealer"), [(3, 0), (5, 0), (5, 1)])
@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize("lie", [flipping_a_bit, with_a_digit_that_is_no_bit, with_a_carry_that_is_no_bit])
def test_a_dealer_that_lies_about_the_bits_of_its_mask_is_caught_before_the_sign_is_opened(parties, dealer, size, lie):
    async def signs(engine, values):
        deal = engine.deal

        async def lying(field, own, shape, dealers):
            windows, wrong = _windows(41, math.comb(parties - 1, parties // 2)), own.copy()
            lie(wrong, windows)
            adds_up = not (windows.weights @ (wrong - own).astype(object) % NARROW.modulus).any()
            assert adds_up == (lie is not flipping_a_bit)
            return await deal(field, wrong, shape, dealers)

        if engine.position == dealer:
            engine.deal = lying
        return await opened(engine, await is_negative(engine, values, 40))

    run = Run().compute(signs, (WIDE, np.arange(size)), parties=parties)
    assert [each.rule for each in run.aborts] == ["products"] * parties
    assert {each.label for wire in run.wires for each in wire.openings} == {"masked"}


@pytest.mark.parametrize(("field", "hops"), [(NARROW, 2 + 4), (WIDE, 3 + 4)], ids=["narrow", "wide"])
def test_the_hops_of_a_comparison(field, hops):
    run = Run().compute(lambda engine, values: is_negative(engine, values, 15, field), (WIDE, VALUES))
    assert run.hops == FIRST + hops


@pytest.mark.parametrize(("parties", "named"), [(3, ()), (4, ("party-2",)), (5, ()), (6, ("party-2",))])
def test_a_wrong_share_is_named_where_enough_others_agree(parties, named):
    run = Run(Cheat(1, FIRST, alter=adding(WIDE, {1: 1}))).compute(opened, (WIDE, VALUES), parties=parties)
    assert [(each.rule, each.suspects) for each in run.aborts] == [("shares", named)] * (parties - 1)


def test_an_abort_reaches_other_members_with_its_evidence():
    first, second = run_of(products, Cheat(2, FIRST, "cut short")).aborts
    relayed = from_problem(first.to_problem())
    assert isinstance(relayed, Aborted) and isinstance(relayed, ProtocolError) and "came from party-3" in str(relayed)
    assert (relayed.rule, relayed.suspects, relayed.evidence) == ("length", ("party-3",), first.evidence)
    assert (first.evidence["found by"], first.evidence["step"]) == ("party-1", str(FIRST))
    assert first.evidence["message of party-3"] == second.evidence["message of party-3"]


def test_a_party_cannot_read_a_factor_from_the_summands():
    """With no sharing of zero, the shares of x² + mask would lie on a parabola whose curvature gives x's slope."""
    secret, seen = 1234, {}

    async def square(engine, values):
        exchange = engine.exchange

        async def listening(payloads, senders):
            seen["summands"] = await exchange(payloads, senders)
            return list(seen["summands"])

        if engine.position == 0:
            engine.exchange, seen["share"] = listening, int.from_bytes(values.to_vector().content, "little")
        await engine.multiply(values, values)

    Run().compute(square, (WIDE, [secret]))
    one, two, three = (int.from_bytes(each[DIGEST_BYTES:][: WIDE.width], "little") for each in seen["summands"])
    # The summands are the shares times Lagrange's weights 3, −3 and 1.
    assert (one + 2 * two + 3 * three - 6 * (seen["share"] - secret) ** 2) % WIDE.modulus


def test_a_product_cannot_be_opened_or_multiplied_as_it_is():
    async def misuse(engine, values):
        for wrong in (lambda: values * values * values, lambda: values * (values * values)):
            with pytest.raises(TypeError, match="must be reduced"):
                wrong()
        await engine.reveal("result", values * values)

    assert all(isinstance(each, TypeError) for each in Run().compute(misuse, (WIDE, [1])).outcomes)
