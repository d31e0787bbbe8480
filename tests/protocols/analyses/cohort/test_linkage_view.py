"""What one site and one party see of a linkage, and what they can do with it together."""

import collections
import contextlib
import functools
import hashlib
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from protocols.analyses.cohort.spellings import Spellings
from protocols.errors import Refused
from protocols.mpc.boolean import aes
from protocols.mpc.boolean.circuits import numbers_of
from protocols.mpc.prss import PseudorandomMasks
from tests.support import linkage, memory
from tests.support.linkage import RULES, SCORING, TABLE

SIZES = {"linkage_rows": 240, "linkage_events": 260}


def recorded(consortium, **request):
    """Runs a cohort. `letters` has every (sender, recipient, bytes), and `orders` each party's of the tokens."""
    view = SimpleNamespace(letters=[], orders={})
    send, hear, encrypt, permutations = (
        memory.Wire.send,
        memory.MemorySite.hear,
        aes.encrypt,
        PseudorandomMasks.permutations,
    )

    def sending(wire, to, step, payload):
        view.letters.append((wire.name, wire.terms.committee[to], payload))
        send(wire, to, step, payload)

    def hearing(site, party, vote):
        view.letters.append((party, site.name, vote.encode()))
        answers = hear(site, party, vote)
        for to, answer in answers.items():
            view.letters += [(site.name, to, answer.encode()), (site.name, to, answer.dealt)]
        return answers

    async def encrypting(binary, key, blocks):
        """Opens the key, which no real job does."""
        view.key = numbers_of(await binary.reveal("masked", key), np.uint8).tobytes()
        return await encrypt(binary, key, blocks)

    def shuffling(masks, size):
        passes = permutations(masks, size)
        view.orders.setdefault(masks, [order for _, order in passes])
        return passes

    with (
        mock.patch.object(memory.Wire, "send", sending),
        mock.patch.object(memory.MemorySite, "hear", hearing),
        mock.patch.object(aes, "encrypt", encrypting),
        mock.patch.object(PseudorandomMasks, "permutations", shuffling),
        contextlib.suppress(Refused),
    ):
        consortium.run("cohort", **request)
    view.opened = consortium.openings
    opened = np.hstack([values for label, values in view.opened if label == "pseudonyms"])
    view.pseudonyms = [bytes(column) for column in opened.T]
    view.clusters = sizes(dict(view.opened)["clusters"].tolist())
    return view


def sizes(labels):
    """How many groups of each size above one there are."""
    return collections.Counter(size for size in collections.Counter(labels).values() if size > 1)


def seen(folder, frame, linked_by=None, **request):
    """All that a party sees of the linkage, but for the random values and their order."""
    (folder := folder / os.urandom(4).hex()).mkdir()
    view = recorded(linkage.consortium(folder, frame, SIZES, linked_by), **request)
    return {
        "lengths": sorted((sender, to, len(payload)) for sender, to, payload in view.letters),
        "labels": [(label, values.shape) for label, values in view.opened],
        "tokens": sizes(view.pseudonyms),
        "clusters": view.clusters,
    }


def tokens_at(consortium, name):
    """The dictionary: every token that the site can make for a person it knows, by rule, byte and row."""
    codebook = consortium.definition.codebook
    return Spellings(consortium.sites[name].rows, codebook, codebook.linkage, name).rules


def blocks_of(tokens):
    return [bytes(column) for rule in tokens for column in rule.T]


def xor(one, other):
    return (int.from_bytes(one) ^ int.from_bytes(other)).to_bytes(16)


def confirmed(key, dictionary, pseudonyms):
    guesses = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(b"".join(dictionary))
    return len(pseudonyms.intersection(np.frombuffer(guesses, "V16").tolist()))


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    frame = linkage.generate(500, errors=0)
    return linkage.consortium(tmp_path_factory.mktemp("view"), frame, SIZES)


@pytest.fixture(scope="module")
def view(consortium):
    return recorded(consortium, **TABLE)


@pytest.mark.parametrize("position", range(3))
def test_a_site_and_a_party_can_confirm_no_pseudonym(consortium, view, position):
    allies, pseudonyms = {"site-1", f"party-{position + 1}"}, set(view.pseudonyms)
    letters = [payload for sender, to, payload in view.letters if payload and allies & {sender, to}]
    dictionary = list(set(blocks_of(tokens_at(consortium, "site-1"))))

    # With the whole key, which nobody has, the attack confirms everyone.
    assert confirmed(view.key, dictionary, pseudonyms) == len(dictionary) > 300

    # The start of every message as a key, which covers all their seeds.
    keys = {each[at : at + 16] for each in letters for at in range(0, min(len(each), 128) - 15, 16)} | {bytes(16)}
    assert len(keys) > 1000
    assert not any(confirmed(each, dictionary[:8], pseudonyms) for each in keys)

    # No other site's tokens are in their view.
    everything = b"".join(payload for sender, to, payload in view.letters if to in allies)
    lines = np.packbits(tokens_at(consortium, "site-2")[0] & 1, -1)
    assert not any(line[:16].tobytes() in everything for line in lines)

    # The pseudonyms are not the tokens, their hashes, or the tokens under one mask.
    assert pseudonyms.isdisjoint([*dictionary, *(hashlib.sha256(each).digest()[:16] for each in dictionary)])
    masks = collections.Counter(xor(token, each) for token in dictionary[:20] for each in pseudonyms)
    assert max(masks.values()) == 1

    # Nor does its place give one away: this party lacks one of the three orders.
    size = len(RULES) * 3 * SIZES["linkage_rows"]
    own = set(
        np.frombuffer(
            Cipher(algorithms.AES(view.key), modes.ECB()).encryptor().update(b"".join(dictionary)), "V16"
        ).tolist()
    )

    def found_by(orders):
        """Of the pseudonyms that these orders place at the first site, the share that are of its tokens."""
        origin = functools.reduce(lambda rows, order: rows if order is None else rows[order], orders, np.arange(size))
        at_site = np.flatnonzero(origin % (3 * SIZES["linkage_rows"]) < 50)
        return np.mean([view.pseudonyms[at] in own for at in at_site])

    by_party = list(view.orders.values())
    assert found_by([next(each for each in orders if each is not None) for orders in zip(*by_party, strict=True)]) == 1
    assert found_by(by_party[position]) < 0.7


def test_each_job_has_a_fresh_key(consortium, view):
    assert set(view.pseudonyms).isdisjoint(recorded(consortium).pseudonyms)


def test_the_pattern_of_matches_does_not_depend_on_the_request(consortium, view):
    other = recorded(consortium, where='event == "birth"')
    assert (sizes(view.pseudonyms), view.clusters) == (sizes(other.pseudonyms), other.clusters)


def test_only_pseudonyms_clusters_masked_values_and_verdicts_are_opened(tmp_path):
    linked_by = {"rules": RULES, "scoring": SCORING}
    consortium = linkage.consortium(tmp_path, linkage.generate(500), {"check_differencing": True}, linked_by)
    consortium.run("cohort")
    consortium.run("cohort", **TABLE)
    opened = {label.split(":")[0] for label, _ in consortium.openings}
    assert opened == {"pseudonyms", "clusters", "masked", "verdict"}


def test_padding_and_missing_components_look_like_people_who_match_nobody(tmp_path):
    frame, strangers = linkage.generate(450, errors=0), linkage.generate(40, seed=9, errors=0, events=0)
    nameless = strangers.assign(number="", first="", last="")
    views = [seen(tmp_path, pd.concat([frame, extra]), **TABLE) for extra in (strangers[:0], strangers, nameless)]
    assert views[0] == views[1] == views[2]


def patients(*records):
    """Some ordinary people, and these records: a site, a patient's number, and a last name."""
    rows = [
        (f"site-{site}", number, f"Z{number}", "Ada", last, f"199{number}-01-01", "2020-01-01", "birth", "")
        for site, number, last in records
    ]
    ordinary = linkage.generate(90, errors=0)
    return pd.concat([ordinary, pd.DataFrame(rows, columns=ordinary.columns)])


SEVEN = [(1, 1, f"Byron{'e' * more}") for more in range(7)]


def test_a_patient_with_seven_spellings_looks_like_any_other(tmp_path):
    """A site that is allied with a party wants to know whether its first patient, or its second, is at site 2."""
    first_is = seen(tmp_path, patients(*SEVEN, (1, 2, "King"), (2, 1, "Byron")))
    second_is = seen(tmp_path, patients(*SEVEN, (1, 2, "King"), (2, 2, "King")))
    spelled_once = seen(tmp_path, patients(SEVEN[0], (1, 2, "King"), (2, 1, "Byron")))
    assert first_is == second_is == spelled_once
    assert max(first_is["clusters"]) == max(first_is["tokens"]) == 3


@pytest.mark.parametrize("linked_by", [{"rules": RULES}, {"scoring": SCORING}])
def test_clusters_are_alike_however_many_spellings_match(tmp_path, linked_by):
    at_both = [(site, number, last) for _, number, last in SEVEN for site in (1, 2)]
    many, one = (seen(tmp_path, patients(*records), linked_by) for records in (at_both, at_both[:2]))
    assert many["clusters"] == one["clusters"]


def test_a_refused_cohort_shows_what_the_consent_says(tmp_path):
    """That is the number of people at two and at three sites."""
    frame = linkage.generate(300, errors=0)
    consortium = linkage.consortium(tmp_path, frame, SIZES | {"min_count": 100})
    view = recorded(consortium, criteria={"ill": linkage.ILL}, require=["ill"])
    assert consortium.sites["site-1"].outcomes == ["refused"]
    assert view.clusters == sizes(frame.drop_duplicates(["person", "site"]).person)
    assert "at two sites, at three" in consortium.definition.codebook.linkage.still_seen[0]
    assert "refused" in consortium.definition.codebook.linkage.still_seen[0]
