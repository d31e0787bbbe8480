"""Real daemons that meet bad input, strangers and missing members."""

import asyncio
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from unittest import mock

import httpx
import numpy as np
import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

import smpc
from parties import channel, endpoints, passes
from parties.channel import MemberLink
from parties.files import read_definition, write_identity
from parties.http_client import HttpClient
from protocols import limits, wire
from protocols.consortium.identity import Identity
from protocols.consortium.messages import Exchange, MemberAnnouncement, decode_frame, decode_frames
from protocols.errors import ProtocolError
from protocols.runtime.analyst import AnalystJob
from tests.conftest import FORGETFUL
from tests.support.members import identity_of

TABLE = {"analysis": "table", "rows": "sex"}


@pytest.fixture(scope="module")
def own(study):
    """A consortium whose members the tests may stop. Each test leaves it whole."""
    with smpc.local(study.files, study.codebook, FORGETFUL) as running:
        yield running


@pytest.fixture(scope="module")
def definition(own):
    return read_definition(own.manifest_path)


def test_sites_listen_on_no_port_and_parties_on_one_loopback_port(own):
    for name, pid in own.process_ids.items():
        listening = [each.laddr.ip for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
        assert listening == ["127.0.0.1"] * name.startswith("party")


def test_a_site_and_the_client_never_load_mpyc():
    code = "import sys, smpc, parties.site.daemon.service; smpc.local; sys.exit('mpyc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("member", ["site-2", "party-1", "party-3"])
def test_a_missing_member_is_named_and_may_return(own, member):
    own.stop(member)
    with pytest.raises(smpc.Unavailable, match=f"{member} is offline"):
        own.run(TABLE, timeout=2)
    own.restart(member)
    assert own.run(TABLE).n == 1800


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
@pytest.mark.parametrize("member", ["site-3", "party-1", "party-2"])
def test_a_frozen_member_is_named_at_the_deadline(own, member):
    own.run(TABLE)
    os.kill(own.process_ids[member], signal.SIGSTOP)
    try:
        with pytest.raises(smpc.Unavailable, match=f"^{member} did not answer within 2 s"):
            own.run(TABLE, timeout=2)
    finally:
        os.kill(own.process_ids[member], signal.SIGCONT)
    assert own.run(TABLE).n == 1800


def test_an_analysis_can_go_on_without_an_offline_site(study):
    with smpc.local(study.files, study.codebook, {"min_sites": 2}) as consortium:
        consortium.stop("site-3")
        assert consortium.table("sex", sites=["site-1", "site-2"]).n == 1500


@pytest.mark.parametrize(("parties", "threshold", "down"), [(4, 1, ["party-1"]), (5, 2, [])])
def test_other_committees_give_the_same_fit(study, own, parties, threshold, down):
    request = {"analysis": "glm", "formula": "died ~ age + sex", "family": "binomial", "where": "serial < 40"}
    with smpc.local(study.files, study.codebook, parties=parties, threshold=threshold) as consortium:
        consortium.stop(*down)
        got = consortium.run(request).to_pandas()
    np.testing.assert_allclose(got.std_error, own.run(request).to_pandas().std_error, rtol=1e-10)


def test_the_strictest_site_sets_the_threshold(study):
    policy, own = {"check_differencing": False}, {"site-2": {"min_count": 40}}
    with smpc.local(study.files, study.codebook, policy, site_policies=own) as consortium:
        assert consortium.summary("age", where="serial <= 40").rows[0].n == 40
        with pytest.raises(smpc.Refused, match="fewer than 40"):
            consortium.summary("years", where="serial > 1761")


@pytest.mark.parametrize(
    "body",
    [b"", b"\xc1", b"{}", wire.pack({"content": b"\x91" * 5000, "signature": b""}), bytes(3 * limits.REQUEST_BYTES)],
    ids=["empty", "reserved byte", "json", "deep", "huge"],
)
def test_a_malformed_request_gets_a_problem_document(own, definition, body):
    party = definition.manifest.parties[0]
    headers = {"Authorization": passes.issue(identity_of(own, "analyst"), definition.manifest, party.name, time.time())}
    with httpx.Client(verify=endpoints.pinned_context(party), trust_env=False) as client:
        response = client.post(f"https://{party.address}{endpoints.JOBS_PATH}", content=body, headers=headers)
    assert response.is_client_error
    assert response.headers["content-type"] == "application/problem+json"
    assert own.run(TABLE).n == 1800


def test_a_party_checks_what_the_client_would_have_rejected(own, definition):
    analyst_job = AnalystJob(identity_of(own, "analyst"), definition, TABLE, 10)
    analyst_job.request_text = '{"analysis": "glm", "formula": "age ~ system(\'ls\')"}'
    with pytest.raises(smpc.InvalidRequest, match="not a function"):
        HttpClient(definition.manifest, identity_of(own, "analyst")).submit(analyst_job.order(time.time()), 10)


def test_a_signed_request_runs_once_and_only_for_a_listed_analyst(own, definition):
    client = HttpClient(definition.manifest, identity_of(own, "analyst"))
    order = AnalystJob(identity_of(own, "analyst"), definition, TABLE, 10).order(time.time())
    assert client.submit(order, 10) == client.submit(order, 10)  # a second run would have fresh shares
    with pytest.raises(smpc.Refused, match="valid signature"):
        client.submit(AnalystJob(Identity.generate("analyst"), definition, TABLE, 10).order(time.time()), 10)


@pytest.mark.parametrize(
    "frame", [b"\xc1", b"", wire.pack({"kind": "answer"}), Exchange(job="0" * 32, step=0, payload=b"")]
)
def test_a_members_malformed_frame_closes_only_its_link(own, definition, frame):
    async def misbehave(link):
        await link._socket.send(frame if isinstance(frame, bytes) else frame.encode())
        with pytest.raises(ConnectionError):
            for _ in range(4):  # a party first says what it holds for the site
                await link._socket.receive()

    manifest = definition.manifest
    asyncio.run(
        channel.dial(manifest.parties[0], manifest, identity_of(own, "site-1"), MemberAnnouncement(), misbehave)
    )
    assert own.run(TABLE).n == 1800


def test_a_stranger_gets_no_link(own, definition):
    manifest, party = definition.manifest, definition.manifest.parties[0]

    async def babble():
        async with connect(
            f"wss://{party.address}{endpoints.LINK_PATH}", ssl=endpoints.pinned_context(party), proxy=None
        ) as link:
            await link.send("hello")
            with pytest.raises(ConnectionClosed):
                for _ in range(3):
                    await link.recv()

    asyncio.run(babble())
    for stranger in (Identity.generate("site-1"), identity_of(own, "analyst")):
        with pytest.raises(ProtocolError):
            asyncio.run(channel.dial(party, manifest, stranger, MemberAnnouncement(), None))
    with socket.create_connection(tuple(party.address.split(":"))) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert own.run(TABLE).n == 1800


def test_only_the_pinned_certificate_is_accepted(own, definition):
    one, other = definition.manifest.parties[:2]
    misplaced = one.model_copy(update={"address": other.address})
    with pytest.raises(ssl.SSLCertVerificationError):
        asyncio.run(
            channel.dial(misplaced, definition.manifest, identity_of(own, "site-1"), MemberAnnouncement(), None)
        )


def test_frames_that_wait_together_arrive_in_order_in_few_messages():
    frames = [Exchange(job="a" * 32, step=step, payload=bytes(70_000 * (step == 100))) for step in range(150)]
    messages = []

    async def write():
        link = MemberLink("peer", mock.Mock(send=mock.AsyncMock(side_effect=messages.append)), "", MemberAnnouncement())
        for frame in frames:
            link.send(frame)
        writer = asyncio.create_task(link._write())
        await asyncio.sleep(0)
        writer.cancel()

    asyncio.run(write())
    assert len(messages) == 4 and [frame for each in messages for frame in decode_frames(each)] == frames
    for wrong in ([], [5], [np.zeros(3)], [frames[0].encode()] * 65, [messages[0]]):
        with pytest.raises(ProtocolError):
            list(decode_frames(wire.pack(wrong)))


def test_damaged_frames_only_ever_raise_a_protocol_error():
    rng = np.random.default_rng(3)
    genuine = wire.pack(
        {
            "kind": "answer",
            "job": "0" * 32,
            "round": 1,
            "instruction": b"",
            "shares": {},
            "flags": [],
            "note": np.eye(2),
        }
    )
    rejected = 0
    for _ in range(3000):
        damaged = np.frombuffer(genuine, np.uint8).copy()
        damaged[rng.integers(len(damaged), size=2)] = rng.integers(256, size=2)
        try:
            decode_frame(damaged.tobytes())
        except ProtocolError:
            rejected += 1
    assert rejected > 1500


def test_connect_checks_the_manifest_codebook_and_key(own, tmp_path):
    with smpc.connect(own.manifest_path, identity=own.identity_path) as connected:
        assert connected.run(TABLE).n == 1800

    codebook, edited = own.folder / "codebook.toml", tmp_path / "edited.toml"
    edited.write_text(own.manifest_path.read_text().replace("[policy]", "[policy]\nmin_count = 1"))
    with pytest.raises(smpc.InvalidRequest, match="has not signed the manifest"):
        smpc.connect(edited, own.identity_path, codebook=codebook)
    edited.write_text(codebook.read_text().replace('"female"', '"f"'))
    with pytest.raises(smpc.InvalidRequest, match="not the codebook"):
        smpc.connect(own.manifest_path, own.identity_path, codebook=edited)
    write_identity(Identity.generate("analyst"), tmp_path / "new.key")
    with pytest.raises(smpc.InvalidRequest, match="lists no analyst"):
        smpc.connect(own.manifest_path, tmp_path / "new.key")
    assert sys.platform == "win32" or (tmp_path / "new.key").stat().st_mode & 0o077 == 0
