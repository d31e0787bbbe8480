"""A site follows only what t + 1 parties signed, once; an analyst accepts only what all parties signed."""

import contextlib
import time

import pytest

from parties import founding
from parties.site.custody.decisions import Custody
from protocols.consortium.identity import Identity
from protocols.consortium.messages import Attendance, Instruction, Order, Signed, Start, Terms, Vote
from protocols.consortium.policy import Policy
from protocols.errors import Aborted, InvalidRequest, ProtocolError, Refused, Unavailable
from protocols.job.analysis import Request
from protocols.job.party import Party
from protocols.mpc.shared import Shared
from protocols.runtime.aborts import AbortReports, sign_report
from protocols.runtime.ballots import Ballots
from protocols.runtime.conduct import sign_ending
from protocols.runtime.parcels import read_parcel, seal_parcel, unseal_parcel
from protocols.runtime.site_job import SiteJob
from protocols.runtime.terms import sign_policy, verify_start
from protocols.version import VERSION
from tests.support.memory import JobWire, MemoryConsortium

TABLE = {"analysis": "table", "rows": "sex"}


@pytest.fixture
def members(study):
    return MemoryConsortium(study, site_policies={"site-1": {"min_count": 8}})


@pytest.fixture
def first(members):
    """The genuine first instruction of a table."""
    votes, site = [], members.sites["site-1"]
    hear = site.hear
    site.hear = lambda party, vote: votes.append(vote) or hear(party, vote)
    members.run(**TABLE)
    members.restart("site-1")
    return Instruction.decode(votes[0].signed.content)


@pytest.fixture(scope="module")
def committees(study):
    return {parties: MemoryConsortium(study, parties=parties) for parties in (3, 4, 5)}


def vote(identity, instruction, purpose="instruction"):
    content = instruction.encode()
    return Vote(kind="instruction", signed=Signed(content=content, signature=identity.sign(purpose, content)))


def cosigned(members, instruction):
    answers = [
        members.sites["site-1"].hear(name, vote(members.identities[name], instruction))
        for name in ("party-1", "party-2")
    ]
    return answers[-1]


def test_one_signature_is_not_enough_however_often_it_is_sent(members, first):
    site, signed = members.sites["site-1"], vote(members.identities["party-1"], first)
    assert [site.hear("party-1", signed) for _ in range(3)] == [{}] * 3
    with pytest.raises(ProtocolError, match="valid signature of party-2"):
        site.hear("party-2", signed)
    assert len(site.hear("party-3", vote(members.identities["party-3"], first))) == 3


def test_a_replayed_instruction_is_not_answered(members, first):
    assert cosigned(members, first)
    assert not cosigned(members, first)


def test_a_round_is_answered_once_even_if_reworded(members, first):
    cosigned(members, first)
    second = first.model_copy(update={"round": 1, "terms": first.terms.digest})
    assert cosigned(members, second)
    with pytest.raises(ProtocolError, match="twice"):
        cosigned(members, second.model_copy(update={"arguments": {"again": True}}))


def test_a_request_is_not_answered_again_after_a_restart(members, first):
    order = Order.decode(first.terms.order.content)
    config = founding.config_path(members.folder, "site-1")
    Custody(config).budgets.open(order, Policy(), "site-1")
    with pytest.raises(InvalidRequest, match="already answered"):
        Custody(config).budgets.open(order, Policy(), "site-1")


def test_an_altered_instruction_loses_its_signature(members, first):
    genuine = vote(members.identities["party-1"], first).signed
    altered = Signed(content=first.model_copy(update={"step": "other"}).encode(), signature=genuine.signature)
    with pytest.raises(ProtocolError, match="valid signature"):
        members.sites["site-1"].hear("party-1", Vote(kind="instruction", signed=altered))


def test_signatures_on_different_instructions_do_not_add_up(members, first):
    site, other = members.sites["site-1"], first.model_copy(update={"arguments": {"x": 1}})
    assert not site.hear("party-1", vote(members.identities["party-1"], first))
    assert not site.hear("party-2", vote(members.identities["party-2"], other))


def test_a_signature_for_another_purpose_or_by_an_outsider_does_not_count(members, first):
    site = members.sites["site-1"]
    for party, signed in [
        ("party-1", vote(members.identities["party-1"], first, "result")),
        ("party-1", vote(Identity.generate("party-1"), first)),
        ("analyst", vote(members.identities["analyst"], first)),
    ]:
        with pytest.raises(ProtocolError):
            site.hear(party, signed)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"policy": Policy(min_count=2)}, ProtocolError, "laxer than the manifest"),
        ({"policy": Policy()}, Unavailable, "laxer than that of site-1"),
        ({"sites": ("site-1", "site-2")}, ProtocolError, "leaves out a site"),
        ({"committee": ("party-1", "party-2")}, ProtocolError, "fewer than 3"),
        ({"committee": ("party-1", "party-1", "party-2")}, ProtocolError, "does not match"),
    ],
)
def test_a_site_checks_the_terms_itself(members, first, change, error, words):
    terms = type(first.terms)(**dict(first.terms) | change)
    with pytest.raises(error, match=words):
        cosigned(members, first.model_copy(update={"terms": terms}))


@pytest.mark.parametrize(
    ("change", "signer", "error"),
    [
        ({"request": '{"analysis": "table", "rows": "stage"}'}, "party-1", Refused),
        ({"analyst": "party-1"}, "party-1", Refused),
        ({"issued": time.time() - 3600}, "analyst", InvalidRequest),
        ({"manifest": bytes(32)}, "analyst", InvalidRequest),
    ],
)
def test_a_site_checks_the_analysts_request_itself(members, first, change, signer, error):
    content = Order.decode(first.terms.order.content).model_copy(update=change).encode()
    order = Signed(content=content, signature=members.identities[signer].sign("request", content))
    with pytest.raises(error):
        cosigned(members, first.model_copy(update={"terms": type(first.terms)(**dict(first.terms) | {"order": order})}))


@pytest.mark.parametrize("step", ["finish", "__init__", "plan", "at_parties"])
def test_only_site_steps_can_be_asked_for(members, first, step):
    with pytest.raises(ProtocolError, match="does not know the step"):
        cosigned(members, first.model_copy(update={"part": 0, "step": step}))


def test_a_result_is_sealed_to_the_analyst(members):
    analyst_job, reply = members.ask(TABLE)
    impostor = members.identities["party-1"].model_copy(update={"name": "analyst"})
    with pytest.raises(ProtocolError, match="not sealed"):
        unseal_parcel(reply.deliveries[1], reply.terms.digest, impostor)
    assert analyst_job.finish(reply).n == 1800


def test_the_analyst_notices_a_wrong_missing_or_foreign_share(members):
    analyst_job, reply = members.ask(TABLE)
    one, two, three = reply.deliveries
    party, analyst = members.identities["party-3"], members.identities["analyst"]
    parcel = read_parcel(unseal_parcel(three, reply.terms.digest, analyst), reply.terms.digest, party.card, "analyst")
    shifted = {name: (Shared.from_vector(vector) + 1).to_vector() for name, vector in parcel.shares.items()}
    wrong = seal_parcel(parcel.model_copy(update={"shares": shifted}), party, analyst.card)
    for deliveries, words in [
        ((one, two, wrong), "inconsistent"),
        ((one, two), "lacks a party"),
        ((one, two, members.ask(TABLE)[1].deliveries[2]), "not sealed"),
        ((one, two, seal_parcel(parcel, Identity.generate("party-3"), analyst.card)), "valid signature"),
    ]:
        with pytest.raises(ProtocolError, match=words):
            analyst_job.finish(reply.model_copy(update={"deliveries": deliveries}))


@pytest.mark.parametrize(("opening", "outcome"), [(None, "failed"), (1, "interrupted")])
def test_a_job_that_is_cut_short_after_a_verdict_is_charged(members, monkeypatch, opening, outcome):
    def cancelled(*_):
        raise Unavailable("The job was cancelled.")

    monkeypatch.setattr(JobWire, "opened" if opening else "answers", cancelled)
    with pytest.raises(Unavailable):
        members.run(**TABLE)
    assert members.sites["site-1"].outcomes == [outcome]


def test_a_job_that_is_cut_short_after_its_guards_counts_as_one_with_hidden_values(members, first, monkeypatch):
    """A party may have seen which values would be hidden. Asking again costs no more."""

    async def cancelled(_):
        raise Unavailable("The job was cancelled.")

    monkeypatch.setattr(Party, "require_guards", cancelled)
    with pytest.raises(Unavailable):
        members.run(**TABLE | {"rows": "stage"})
    assert members.sites["site-1"].outcomes == ["unfinished"]
    budgets = Custody(founding.config_path(members.folder, "site-1")).budgets
    for job in ("a" * 32, "b" * 32):
        budgets.open(Order.decode(first.terms.order.content).model_copy(update={"job": job}), Policy(), "site-1")
        budgets.close(job, "unfinished")
    assert budgets.spent("analyst") == (2, 0, 1, 0)


def test_only_the_committee_ends_a_job_and_a_job_has_one_set_of_terms(study):
    members = MemoryConsortium(study, parties=4)
    ballots, terms = Ballots(members.definition.manifest), members.terms(job := members.analyst_job(TABLE))

    def signed_by(names, make):
        return [ballots.count(name, make(members.identities[name])) for name in names][-1]

    def begin(*committee):
        own = type(terms)(**dict(terms) | {"committee": committee})
        instruction = Instruction(job=job.job, terms=own, round=0, part=0, step="step", arguments={})
        return signed_by(committee[-2:], lambda party: vote(party, instruction))

    assert begin("party-1", "party-2", "party-3")
    with pytest.raises(Aborted, match="two sets of terms"):
        begin("party-1", "party-3", "party-4")
    assert not signed_by(["party-3", "party-4"], lambda party: sign_ending(party, job.job, "failed"))
    assert (
        signed_by(["party-1", "party-2"], lambda party: sign_ending(party, job.job, "refused"))[0].outcome == "refused"
    )


def test_a_cheat_cannot_use_up_an_ending_by_signing_it_as_an_instruction(members):
    ballots, terms = Ballots(members.definition.manifest), members.terms(job := members.analyst_job(TABLE))
    first, second, cheat = (members.identities[name] for name in terms.committee)
    for party in (first, second):
        ballots.count(
            party.name, vote(party, Instruction(job=job.job, terms=terms, round=0, part=0, step="step", arguments={}))
        )
    ending = sign_ending(first, job.job, "answered")
    mislabelled = Signed(content=ending.signed.content, signature=cheat.sign("instruction", ending.signed.content))
    assert not ballots.count(first.name, ending)
    assert not ballots.count(cheat.name, Vote(kind="instruction", signed=mislabelled))
    assert ballots.count(second.name, sign_ending(second, job.job, "answered"))[0].outcome == "answered"


@pytest.mark.parametrize(("parties", "misled"), [(size, at) for size in (3, 4, 5) for at in range(size)])
def test_a_site_cannot_send_the_parties_different_notes(committees, monkeypatch, parties, misled):
    honest = JobWire.answers

    async def answers(wire, round):
        *others, last = await honest(wire, round)
        return [*others, last.model_copy(update={"note": "other"}) if wire.position == misled else last]

    monkeypatch.setattr(JobWire, "answers", answers)
    with pytest.raises(Aborted, match="shown different values"):
        committees[parties].run(**TABLE)
    assert not committees[parties].openings


def test_one_party_cannot_fill_a_log_with_reports_of_aborts(members):
    reports, known, unknown = AbortReports(members.definition.manifest, lambda job: job == "a" * 32), "a" * 32, "b" * 32
    error = Aborted("x" * 10**6, suspects=["y" * 999] * 99, evidence={str(at): "z" * 999 for at in range(99)})

    def logged(party, job):
        entries = reports.hear(party, sign_report(members.identities[party], job, error))
        assert len(repr(entries)) < 25_000
        return [each["by"] for each in entries]

    assert [logged("party-1", known) for _ in range(2)] == [["party-1"], []]
    assert [logged(f"party-{at}", unknown) for at in (1, 1, 2, 3)] == [[], [], ["party-1", "party-2"], ["party-3"]]
    with pytest.raises(ProtocolError, match="valid signature of party-2"):
        reports.hear("party-2", sign_report(members.identities["party-1"], known, error))


def test_a_policy_that_a_site_has_replaced_stops_the_job_and_blames_nobody(members):
    manifest, job = members.definition.manifest, members.analyst_job(TABLE)
    now = {name: sign_policy(members.identities[name], manifest, own) for name, own in members.policies.items()}
    old = now | {"site-1": sign_policy(members.identities["site-1"], manifest, Policy(min_count=30))}

    def check(statements, least):
        versions = dict.fromkeys((*manifest.party_names, *manifest.site_names), VERSION)
        terms = Terms(**dict(members.terms(job)) | {"policy": Policy(min_count=least), "versions": versions})
        start, request = Start(terms=terms, policies=tuple(statements.values())), Request.model_construct()
        verify_start(members.definition, "party-2", "party-1", start, request, now, None)

    check(now, 8)
    with pytest.raises(Unavailable, match="has since changed") as caught:
        check(old, 30)
    assert not isinstance(caught.value, Aborted)


@pytest.mark.parametrize(
    ("claimed", "shown", "held", "finding"),
    [
        (True, [True], True, None),
        (False, [True, False], False, None),
        (True, [], None, "misstate which sites consent"),
        (True, [True], False, "leave out a site's policy"),
        (True, [True, False], False, "misstate which sites consent"),
    ],
)
def test_a_leader_cannot_make_up_or_revive_an_absent_sites_consent(members, claimed, shown, held, finding):
    manifest, (*present, absent) = members.definition.manifest, members.policies

    def signed(name, consents=False):
        return sign_policy(members.identities[name], manifest, Policy(allow_site_comparison=consents))

    versions = dict.fromkeys((*manifest.party_names, *present), VERSION)
    own = {"sites": present, "policy": Policy(), "versions": versions, "consenting": [absent] * claimed}
    terms = Terms(**dict(members.terms(members.analyst_job(TABLE))) | own)
    start = Start(terms=terms, policies=[*map(signed, present), *(signed(absent, each) for each in shown)])
    answer = Attendance(
        job="0" * 32, missing=[absent], reachable=(), policies=[signed(absent, bool(held))] * (held is not None)
    )
    with pytest.raises(Aborted, match=finding) if finding else contextlib.nullcontext():
        verify_start(
            members.definition, "party-2", "party-1", start, Request.model_construct(sites=present), {}, answer
        )


def test_a_job_that_fails_before_any_verdict_is_free(members, first):
    order = Order.decode(first.terms.order.content)
    budgets = Custody(founding.config_path(members.folder, "site-2")).budgets
    budgets.open(order, Policy(), "site-2")
    budgets.close(order.job, "unsettled"), budgets.close(order.job, "failed")
    assert budgets.spent("analyst") == (0, 0, 0, 0)


def test_a_job_without_an_agreed_ending_is_charged_until_it_has_one(members, first):
    order, budgets = (
        Order.decode(first.terms.order.content),
        Custody(founding.config_path(members.folder, "site-1")).budgets,
    )
    budgets.open(order, Policy(), "site-1")
    charges = []
    for outcome in ("unsettled", "unsettled", "answered", "refused"):
        budgets.close(order.job, outcome)
        charges.append(budgets.spent("analyst").refusals)
    assert charges == [1, 1, 0, 0]


def test_a_step_cannot_read_a_column_that_the_custodian_withholds(members, first):
    member = members.sites["site-1"]
    site = SiteJob("site-1", members.definition, member.policy, member.open, first.terms, time.time())
    assert site.variables == {"sex"}
    site.confine(["age"])
    with pytest.raises(Refused, match="use of sex"):
        site.follow(first, b"")
