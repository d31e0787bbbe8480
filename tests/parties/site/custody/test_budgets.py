"""Each budget runs out, an analyst who revises a study is not locked out, and what the first version spent counts."""

import contextlib
import sqlite3

import pytest

import smpc
from parties import founding
from parties.audit import RECORDS_NAME
from protocols.consortium.policy import Policy
from tests.support import cohort
from tests.support.history import VARIABLES, exact, noisy, people, refusal
from tests.support.members import await_endings, eventually, succeed


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    study = cohort.deal(tmp_path_factory.mktemp("budgets"), people(), VARIABLES)
    policy = {"request_budget": 8, "refusal_budget": 3, "suppression_budget": 2}
    with smpc.local(study.files, study.codebook, policy) as running:
        yield running


@pytest.fixture
def consortium(running):
    await_endings(running)
    running.reinstate()
    return running


def test_refusals_run_out_until_every_custodian_reinstates(consortium):
    exact(consortium.summary("y"))
    noisy(consortium.summary("y", where="serial != 250"))
    assert {refusal(consortium.summary, "y", where=f"serial < {end}").rule for end in (2, 3, 4)} == {"min_count"}
    await_endings(consortium)
    consortium.restart("site-1")
    for site in consortium.sites:
        assert refusal(consortium.summary, "y").rule == "refusal_budget"
        said = succeed("site", "reinstate", founding.config_path(consortium.folder, site), "analyst")
        assert "3 refused" in said
    assert exact(consortium.summary("y")).rows[0].n == 300
    # The budgets are new, and the history is not.
    noisy(consortium.summary("y", where="serial != 100"))


def test_different_requests_run_out_and_repeats_are_free(consortium):
    for start in (0, 0, 0, *range(30, 240, 30)):
        assert exact(consortium.summary("x", where=f"serial > {start}")).rows[0].n == 300 - start
        await_endings(consortium)
    assert refusal(consortium.summary, "x", where="serial > 240").rule == "request_budget"


def test_different_requests_with_hidden_cells_run_out(consortium):
    for top in (1000, 1000, 1000, 1001):
        assert consortium.table(f"cut(z, c(0, 24, 50, {top}))").cells[0].n is None
        await_endings(consortium)
    assert refusal(consortium.table, "group").rule == "suppression_budget"


def test_after_many_approximate_answers_all_are_approximate_and_none_is_refused(consortium):
    exact(consortium.summary("z"))
    for person in (40, 41, 42):
        noisy(consortium.summary("z", where=f"serial != {person}"))
        await_endings(consortium)
    noisy(consortium.summary("z", where="ill == 1"))
    await_endings(consortium)
    consortium.reinstate()
    exact(consortium.summary("z", where="ill == 0"))


def test_a_study_uses_its_budgets_to_the_last_though_its_jobs_overlap(consortium):
    conditions = [None, "serial != 40", "ill == 1", "ill == 0", "serial > 100"]
    done = consortium.run_study([{"analysis": "glm", "formula": "x ~ 1", "where": each} for each in conditions])
    assert not done.errors and [bool(each.approximate) for each in done.values()] == [False, True, False, False, False]


def test_a_study_with_many_revisions_uses_little_of_the_default_budgets(study):
    policy, revisions = Policy(), 6
    small = [{"analysis": "summary", "variables": ["age"], "where": f"serial <= {at}"} for at in range(5)]
    assert revisions * len(small) > policy.refusal_budget
    requests = [*small, {"analysis": "summary", "variables": ["stamp"]}]
    with smpc.local(study.files, study.codebook) as consortium:
        for revision in range(revisions):
            requests.append({"analysis": "summary", "variables": ["stamp"], "where": f"serial != {revision + 1}"})
            done = consortium.run_study(requests)
            assert [error.rule for error in done.errors.values()] == ["min_count"] * len(small)
            assert [bool(each.approximate) for each in done.values()] == [False] + [True] * (revision + 1)
        left = {
            "requests": policy.request_budget - len(requests),
            "refusals": policy.refusal_budget - len(small),
            "suppressions": policy.suppression_budget,
            "approximations": policy.suppression_budget - revisions,
        }
        eventually(lambda: consortium.status().budgets == dict.fromkeys(consortium.sites, left))


def test_budgets_and_approvals_of_the_first_format_open_whole(study):
    request = {"analysis": "table", "rows": "sex"}
    settings = {"site-1": {"approval": True}}
    with smpc.local(study.files, study.codebook, {"check_differencing": False}, site_settings=settings) as consortium:
        config = founding.config_path(consortium.folder, "site-1")
        with contextlib.suppress(smpc.Refused):
            consortium.run(request)
        succeed("site", "approve", config, succeed("site", "requests", config).split()[0])
        consortium.stop("site-1")
        with contextlib.closing(sqlite3.connect(config.parent / "state" / RECORDS_NAME)) as records, records:
            tables = {name for (name,) in records.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            first = {"audit", "jobs", "spent", "suppressed", "paused", "revoked", "approvals", "reloads"}
            for table in tables - first - {"sqlite_sequence"}:
                records.execute(f"DROP TABLE {table}")
            records.execute("INSERT OR REPLACE INTO spent VALUES ('analyst', 100, 20, 3)")
        consortium.restart("site-1")
        assert consortium.run(request).n == 1800
        assert consortium.status().budgets["site-1"] == {
            "requests": 9_899,
            "refusals": 5,
            "suppressions": 197,
            "approximations": 200,
        }
