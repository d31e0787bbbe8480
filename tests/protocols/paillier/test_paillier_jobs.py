"""Whole analyses under Paillier: in memory against the Shamir scheme, and through real daemons."""

import os
import re
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest

pytest.importorskip("phe")

import smpc
from parties.compute import recording
from parties.compute.hub import Hub, JobNetwork
from parties.compute.mailbox import Mailbox
from parties.files import read_definition
from parties.key_shares import read_share
from protocols.consortium import paillier_keys as keys
from protocols.consortium.messages import Answer, Upload
from protocols.consortium.proposals import Proposal
from protocols.errors import DataError, InvalidRequest, ProtocolError, Refused, Unavailable
from protocols.job.party import Pooled
from protocols.paillier.uploads import Encrypted
from protocols.sharing.exact import UNIT
from smpc._explanation import explain
from smpc._local import LocalConsortium
from smpc._local_founding import found
from smpc.cli.plain_words import cautions, describe
from tests.conftest import FORGETFUL
from tests.support import cohort, deviant, memory
from tests.support.members import events_of, eventually
from tests.support.memory import MemoryConsortium
from tests.support.paillier import SMALL, joined, key_shares, small_keys_allowed

TABLE = {"analysis": "table", "rows": "outcome", "columns": "sex"}
SURVIVAL = "Surv(visits, died) ~ sex"
REQUESTS = {
    "table": TABLE,
    "summary": {"analysis": "summary", "variables": ["stamp", "bmi"], "by": "sex"},
    "quantiles": {"analysis": "quantiles", "variable": "age"},
    "correlation": {"analysis": "correlation", "variables": ["age", "sbp"]},
    "logistic": {"analysis": "glm", "formula": "died ~ age + sex", "family": "binomial"},
    "meta-analysis": {"analysis": "meta_analysis", "formula": "sbp ~ age", "term": "age"},
    "Breslow": {"analysis": "cox", "formula": SURVIVAL, "ties": "breslow"},
}


@pytest.fixture(scope="module", autouse=True)
def small_keys(tmp_path_factory):
    """In this process and its children."""
    folder = tmp_path_factory.mktemp("small-keys")
    (folder / "sitecustomize.py").write_text(
        "from protocols import limits\nfrom protocols.consortium import paillier_keys as keys\n"
        f"limits.SMALLEST_KEY_BITS = keys.LOCAL_BITS = {SMALL}\n"
    )
    paths = [str(folder), str(Path(smpc.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    with small_keys_allowed(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
        yield


@pytest.fixture(scope="module")
def short_study(tmp_path_factory):
    """Few time points, since each costs ciphertexts."""
    frame = cohort.generate()
    frame["visits"] = frame.visits.clip(0, 7) + 1
    variables = cohort.VARIABLES | {"visits": cohort.number(0, 8, 0)}
    return cohort.deal(tmp_path_factory.mktemp("short"), frame, variables)


@pytest.fixture(scope="module")
def schemes(short_study):
    policy = FORGETFUL | {"share_site_estimates": True}
    return MemoryConsortium(short_study, policy), MemoryConsortium(short_study, policy, key_shares=key_shares())


def leaves(value):
    if isinstance(value, dict):
        return [leaf for name, each in value.items() if name not in ("job", "receipt") for leaf in leaves(each)]
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]


@pytest.mark.parametrize("name", REQUESTS)
def test_both_schemes_give_one_result_and_open_the_same(schemes, name):
    shamir, paillier = (leaves(each.run(**REQUESTS[name]).model_dump()) for each in schemes)
    assert paillier == [pytest.approx(each, rel=1e-7) if isinstance(each, float) else each for each in shamir]
    under_shamir, under_paillier = ({label for label, _ in each.openings} for each in schemes)
    assert under_paillier == under_shamir | {"masked"}


def test_signers_and_analysts_are_told_of_the_weaker_promise(schemes):
    for consortium, told in zip(schemes, (False, True), strict=True):
        definition = consortium.definition
        proposal = Proposal(manifest=definition.manifest, codebook=definition.codebook)
        texts = describe(proposal, None, None), cautions(proposal, definition), explain(TABLE, definition).caveats
        assert ["promises less" in " ".join(each) for each in texts] == [told] * 3


def test_the_history_refuses_a_difference(study):
    consortium = MemoryConsortium(study, key_shares=key_shares())
    assert consortium.run("summary", variables=["age"]).rows[0].mean == pytest.approx(study.pooled.age.mean())
    with pytest.raises(Refused):
        consortium.run("summary", variables=["age"], where="serial != 17", allow_trimming=False)


def test_a_round_with_no_sums_decrypts_nothing(study, monkeypatch):
    consortium, honest, rounds = MemoryConsortium(study, key_shares=key_shares()), memory.JobWire.uploads, {}

    async def watched(wire, round):
        uploads = await honest(wire, round)
        rounds[round] = Encrypted.decode(uploads[0].signed.content)
        return uploads

    monkeypatch.setattr(memory.JobWire, "uploads", watched)
    assert consortium.run(**TABLE).n == len(study.pooled.dropna(subset=["outcome", "sex"]))
    assert {bool(each.sums.ciphertexts) for each in rounds.values()} == {True, False}
    assert all([outline.name for outline in each.outlines] != ["overflow"] for each in rounds.values())


def test_leverage_is_checked_in_secret(tmp_path):
    """One person is extreme within their own site. Whether they are among everyone takes each site's rows."""
    rng, site = np.random.default_rng(3), cohort.sites(60, 60, 60)
    frame = cohort.generate(sizes=(60, 60, 60))[["site"]].assign(y=rng.normal(size=180))
    frame["usual"] = rng.normal(size=180) * np.where(site == "site-1", 0.01, 1)
    frame["twin"] = frame.usual + rng.normal(0, 0.01, 180)
    frame.loc[0, ["usual", "twin"]] = 1, 0
    study = cohort.deal(tmp_path, frame, {name: cohort.number(-50, 50) for name in ("y", "usual", "twin")})
    consortium = MemoryConsortium(study, FORGETFUL, key_shares=key_shares())
    consortium.run("glm", formula="y ~ usual")
    assert "verdict: leverage" in {label for label, _ in consortium.openings}
    with pytest.raises(Refused, match="max_leverage"):
        consortium.run("glm", formula="y ~ usual + twin")


def test_only_arrays_that_are_taken_side_by_side_go_as_shares(short_study, monkeypatch):
    """Taking one that went encrypted is an error, so these must also run."""
    sent, taken, init, each = set(), set(), Pooled.__init__, Pooled.each

    def receiving(self, party, answers, *rest):
        sent.update(answers[0].shares if rest and rest[0] else ())
        init(self, party, answers, *rest)

    monkeypatch.setattr(Pooled, "__init__", receiving)
    monkeypatch.setattr(Pooled, "each", lambda self, name: taken.add(name) or each(self, name))
    policy = FORGETFUL | {"share_site_estimates": True, "share_site_quality": True}
    consortium = MemoryConsortium(short_study, policy, key_shares=key_shares())
    consortium.run("quality", variables=["bmi"], by_site=True)
    for name in ("table", "meta-analysis"):
        consortium.run(**REQUESTS[name])
    assert sent == taken >= {"own counts", "estimate"}


def test_an_overflow_is_an_error(schemes):
    with pytest.raises(DataError, match="too large"):
        schemes[1].run("glm", formula="sbp ~ I(stamp^8)")


def resigned(uploads, consortium):
    forged = uploads[0].signed.model_copy(
        update={"signature": consortium.identities["party-1"].sign("upload", uploads[0].signed.content)}
    )
    return [uploads[0].model_copy(update={"signed": forged}), *uploads[1:]]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda uploads, earlier, consortium: uploads[:1], "lacks a site"),
        (lambda uploads, earlier, consortium: [uploads[0]] * 3, "signature of site-2"),
        (lambda uploads, earlier, consortium: resigned(uploads, consortium), "signature of site-1"),
        (lambda uploads, earlier, consortium: [uploads[0], *earlier[1:]], "another instruction"),
    ],
)
def test_nothing_is_decrypted_but_every_sites_signed_upload(schemes, monkeypatch, change, complaint):
    consortium, seen, honest = schemes[1], [], memory.JobWire.uploads

    async def watched(wire, round):
        seen.append(await honest(wire, round))
        return seen[-1]

    async def changed(wire, round):
        return change(await honest(wire, round), seen[0], consortium)

    monkeypatch.setattr(memory.JobWire, "uploads", watched)
    consortium.run(**TABLE)
    monkeypatch.setattr(memory.JobWire, "uploads", changed)
    with pytest.raises(ProtocolError, match=complaint):
        consortium.run(**TABLE)
    assert not consortium.openings


def test_a_large_round_shows_progress_and_an_estimate():
    network = JobNetwork(Hub(), "party-1", "0" * 32, None, Mailbox(), None)
    network.progress("Round 2")
    network.decrypting(0, 2000)
    network.decrypting(500, 2000)
    assert re.fullmatch(r"Round 2\. Decrypting 2,000 sums: 25%, about \d+ s left.*", network.mailbox.progress)
    network.decrypting(2000, 2000)
    assert network.mailbox.progress == "Round 2"


def test_without_phe_the_error_names_the_extra(study, monkeypatch):
    monkeypatch.setattr(keys.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InvalidRequest, match=r"smpc\[paillier\]"):
        smpc.local(study.files, study.codebook, scheme="paillier")


def test_the_shamir_scheme_never_loads_phe():
    modules = "smpc.cli, smpc._local, parties.compute.server, parties.site.daemon.service"
    code = f"import sys, {modules}; print('phe' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_real_daemons_relay_one_upload_and_need_every_party(study):
    folder = found(study.files, study.codebook, FORGETFUL, "paillier", parties=4)
    with (folder / "party-2" / "config.toml").open("a") as config:
        config.write("keep_uploads = true\n")
    programs = {"party-1": recording.PROGRAM, "party-3": deviant.PROGRAM, "site-2": deviant.PROGRAM}
    with LocalConsortium(folder, 60, programs) as consortium:
        result = consortium.summary(["age"])
        assert result.rows[0].mean == pytest.approx(study.pooled.age.mean(), rel=1e-12)

        received = recording.read_record(folder / "party-1").received
        assert not any(isinstance(frame, Answer) for _, frame in received)
        routes = {(frame.site, sender) for sender, frame in received if isinstance(frame, Upload)}
        assert routes == {("site-1", "site-1"), ("site-2", "party-2"), ("site-3", "party-3")}

        manifest = read_definition(consortium.manifest_path).manifest
        private = joined([read_share(folder / name, manifest, name) for name in manifest.party_names])
        with (folder / "party-2" / "state" / "uploads" / f"{result.job}.msgpack").open("rb") as file:
            kept = [Upload.model_validate(each) for each in msgpack.Unpacker(file)]
        assert [each.site for each in kept[:3]] == list(manifest.site_names)
        for each in kept:
            manifest.site(each.site).verify("upload", each.signed.content, each.signed.signature)
        content = Encrypted.decode(kept[0].signed.content)
        # The widest number comes first, and is the count among the moments.
        offset = 1 << max(each.bits for each in content.outlines)
        plaintext = private.raw_decrypt(int.from_bytes(content.sums.ciphertexts[: SMALL // 4]))
        assert plaintext % (2 * offset) - offset == int((study.pooled.site == "site-1").sum()) * UNIT**2

        for cheat, plan, rule, suspects in [
            ("party-3", "wrong message 2", "decryption", ()),  # its partial decryptions
            ("party-3", "wrong message 5", "decryption", ()),  # its part of their check
            ("site-2", "other ciphertexts", "upload", ("site-2",)),
        ]:
            with deviant.deviating(folder / cheat, plan), pytest.raises(smpc.Aborted) as caught:
                consortium.summary(["age"])
            assert (caught.value.rule, caught.value.suspects) == (rule, suspects)
            for name in (*manifest.party_names, *manifest.site_names):
                eventually(lambda name=name, job=caught.value.job: "aborted" in events_of(consortium, name, job))

        consortium.stop("party-4")
        with pytest.raises(Unavailable, match="party-4 is offline"):
            consortium.summary(["age"])
        next((folder / "party-4").glob("*.share")).unlink()
        with pytest.raises(InvalidRequest, match="no share"):
            consortium.restart("party-4")
