"""A study's jobs overlap, and its answers are those of running them one at a time."""

import asyncio
import itertools
import threading
from concurrent.futures import wait
from types import SimpleNamespace
from unittest import mock

import pytest

import smpc
from parties.site.daemon import jobs as site_jobs
from protocols import limits
from protocols.errors import Unavailable
from smpc._overlap import overlapping
from smpc.gateway.jobs import GatewayJobs
from tests.support import cohort
from tests.support.history import VARIABLES, people
from tests.support.members import audit_of, await_endings
from tests.support.memory import JobWire, MemoryConsortium

CALIBRATED = {"analysis": "glm", "formula": "ill ~ z", "family": "binomial", "calibration": True}
SCALED = {"analysis": "glm", "formula": "x ~ scale(y)"}


@pytest.fixture(scope="module")
def dealt(tmp_path_factory):
    return cohort.deal(tmp_path_factory.mktemp("overlap"), people(600), VARIABLES)


def test_the_earlier_of_two_close_requests_is_the_exact_one(dealt):
    slow = {"analysis": "glm", "formula": "ill ~ scale(y) + group", "family": "binomial", "robust": True}
    quick = {"analysis": "summary", "variables": ["ill"]}
    requests = [
        slow,
        quick | {"where": "serial != 9"},
        slow | {"where": "serial > 300"},
        quick | {"where": "serial > 301"},
    ]
    with smpc.local(dealt.files, dealt.codebook) as consortium:
        done = consortium.run_study(requests)
        await_endings(consortium)
        events = [each["event"] for each in audit_of(consortium, "site-1") if each["event"] in ("accepted", "ended")]
    assert [bool(each.approximate) for each in done.values()] == [False, True, False, True]
    assert max(itertools.accumulate(1 if each == "accepted" else -1 for each in events)) in (2, 3)


@pytest.mark.parametrize(("request_", "records"), [(SCALED | {"formula": "x ~ y"}, 1), (SCALED, 2), (CALIBRATED, 2)])
def test_the_next_may_start_only_after_a_jobs_last_record(dealt, monkeypatch, request_, records):
    members, seen = MemoryConsortium(dealt), []
    ledger = members.sites["site-1"].history
    monkeypatch.setattr(JobWire, "leave_history", lambda wire: seen.append(len(ledger.records())))
    members.ask(request_)
    assert seen == [records] * 3 and len(ledger.records()) == records


def test_a_site_judges_an_orders_time_before_the_job_waits_for_room(monkeypatch):
    clock, judged = [0.0], mock.Mock(side_effect=Unavailable("That is far enough."))

    async def long_wait(*_):
        clock[0] += 2 * limits.CLOCK_SKEW_SECONDS

    monkeypatch.setattr(site_jobs, "time", mock.Mock(time=lambda: clock[0], monotonic=lambda: clock[0]))
    monkeypatch.setattr(site_jobs, "SiteJob", judged)
    monkeypatch.setattr(site_jobs, "site_policy", mock.Mock())
    jobs = site_jobs.SiteJobs(mock.MagicMock(), {}, mock.AsyncMock(), mock.Mock())
    jobs._await_room, jobs._object = long_wait, mock.Mock()
    job = jobs._jobs["late"] = site_jobs._Job("late", mock.Mock(committee=()))
    asyncio.run(jobs._follow(job))
    assert clock[0] > 0 and judged.call_args.args[-2] == 0


def test_the_gateway_knows_that_a_job_has_ended_before_it_starts_the_next():
    job = mock.Mock(id="first", await_record=lambda work: wait([work]))
    job.run.side_effect = Unavailable("The job was cancelled.")

    async def ended():
        jobs = GatewayJobs(mock.Mock(prepare=lambda *_, timeout: job), mock.Mock())
        accepted, ending = jobs.start(SCALED, None)
        await jobs.await_record(accepted.id)
        return ending.done()

    assert all(asyncio.run(ended()) for _ in range(20))


def test_an_interrupt_keeps_each_finished_result_and_cancels_the_rest():
    stopped, outcomes = threading.Event(), []

    def interrupt(work):
        work.result()
        raise KeyboardInterrupt

    slow = SimpleNamespace(run=stopped.wait, await_record=lambda work: None, progress=str, cancel=stopped.set)
    quick = SimpleNamespace(run=lambda: "result", await_record=interrupt, progress=str)
    with pytest.raises(KeyboardInterrupt):
        outcomes.extend(overlapping([slow, quick, None]))
    assert stopped.is_set() and isinstance(outcomes[0], smpc.Unavailable) and outcomes[1:] == ["result"]
