"""A study that every custodian has read and approved is answered exactly, for as long as what they read holds."""

import re

import numpy as np
import pandas as pd
import pytest

import smpc
from parties import founding
from protocols import limits
from smpc._local import LocalConsortium
from smpc._local_founding import found
from tests.support.members import add_analysts, audit_of, command, configure, eventually, succeed

SITES = ("a", "b", "c")
MEASURES = [f"x{number}" for number in range(8)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each test has a measure of its own. One person, at site a, is 99, and one other there lacks `gappy`."""
    folder, random = tmp_path_factory.mktemp("approvals"), np.random.default_rng(1)
    for at, name in enumerate(SITES):
        rows = pd.DataFrame({key: random.normal(50, 5, 60).round(1) for key in (*MEASURES, "gappy")})
        rows["id"], rows["age"] = np.arange(60) + 100 * at, random.integers(40, 70, 60)
        if name == "a":
            rows.loc[0, "age"], rows.loc[1, "gappy"] = 99, None
        rows.to_csv(folder / f"{name}.csv", index=False)
    numbers = "".join(f'[variables.{key}]\ntype = "number"\n' for key in (*MEASURES, "gappy", "age"))
    (folder / "codebook.toml").write_text(f'id = "id"\n[variables.id]\ntype = "identifier"\n{numbers}')
    return folder


@pytest.fixture(scope="module")
def running(files):
    folder = found([files / f"{name}.csv" for name in SITES], files / "codebook.toml")
    add_analysts(folder, ["other"])
    with LocalConsortium(folder, 120) as consortium:
        yield consortium


def pooled(files):
    return pd.concat(pd.read_csv(files / f"{name}.csv") for name in SITES)


def mean_of(variable, **fields):
    return {"analysis": "summary", "variables": [variable], "allow_trimming": False, **fields}


def close_pair(variable):
    return {"title": variable, "analyses": {"All": mean_of(variable), "Young": mean_of(variable, where="age < 99")}}


def site(running, name, verb, *arguments):
    return succeed("site", verb, founding.config_path(running.folder, name), *arguments)


def decisions(running, code):
    return next(each.decisions for each in running.studies() if each.code == code)


def rule_against(consortium, request):
    with pytest.raises(smpc.Refused) as refused:
        consortium.run(request)
    return refused.value.rule


def test_a_study_reaches_a_site_that_was_offline_and_is_exact_once_all_have_read_and_approved(running, files):
    study = close_pair("x0")
    running.stop("c")
    submitted = running.submit_study(study)
    assert submitted.decisions == {"a": "waiting", "b": "waiting", "c": "offline"} and not submitted.approved
    running.restart("c")
    eventually(lambda: submitted.code in site(running, "c", "requests"))
    assert running.submit_study(study).code == submitted.code and len(running.studies()) == 1

    reviews = {name: site(running, name, "review", submitted.code) for name in ("a", "b")}
    assert "1 person (chosen by `age < 99`), on x0:\n    “All” and “Young”" in reviews["a"]
    assert "Among those with age < 99 (59 people here)" in reviews["a"] and "No two results" in reviews["b"]
    assert ["access only" in site(running, name, "approve", submitted.code) for name in SITES] == [False, False, True]
    eventually(lambda: decisions(running, submitted.code) == {"a": "approved", "b": "approved", "c": "access only"})
    running.run(study["analyses"]["All"])
    young = study["analyses"]["Young"]
    assert rule_against(running, young) == "check_differencing"

    site(running, "c", "review", submitted.code)
    site(running, "c", "approve", submitted.code)
    with smpc.connect(running.manifest_path, founding.key_path(running.folder, "other")) as other:
        assert other.studies() == [] and rule_against(other, young) == "check_differencing"
    result = running.run(young | {"allow_trimming": True})
    assert result.approximate == []
    assert result.records()[0]["mean"] == pytest.approx(pooled(files).query("age < 99").x0.mean())
    logged = [entry for entry in audit_of(running, "a") if entry.get("code") == submitted.code]
    assert [entry["event"] for entry in logged] == ["submitted", "reviewed", "approved"] and logged[-1]["exact"]
    assert "1 person" not in str(audit_of(running, "a")) and not list(running.folder.glob("*/state/review*"))


def test_an_approval_can_be_taken_back(running):
    running.approve(study := close_pair("x1"))
    running.run(study["analyses"]["All"])
    site(running, "b", "deny", code := running.submit_study(study).code)
    assert rule_against(running, study["analyses"]["Young"]) == "check_differencing"
    assert decisions(running, code)["b"] == "denied"


def test_a_release_after_the_review_cannot_be_subtracted_from_an_approved_one(running):
    running.approve([mean_of("x2"), mean_of("x3"), mean_of("x3", where="age < 99")])
    running.run(mean_of("x2", where="age < 99"))
    assert rule_against(running, mean_of("x2")) == "check_differencing"


def test_a_release_on_other_variables_leaves_an_approval_alone(running):
    running.approve(study := close_pair("x4"))
    running.run(mean_of("gappy"))
    assert [each.approximate for each in running.run_study(study).values()] == [[], []]


def test_an_approval_outlasts_a_reload_but_not_a_withdrawal(running, files):
    code = running.submit_study(study := close_pair("x5")).code
    running.approve(study)
    running.reload()
    assert len(running.run_study(study)) == 2
    site(running, "b", "review", code)
    pd.read_csv(files / "b.csv")[1:].to_csv(files / "b.csv", index=False)
    running.reload("b")
    assert rule_against(running, mean_of("x5")) == "check_differencing"
    assert decisions(running, code) == {"a": "approved", "b": "outdated", "c": "approved"}
    assert "(outdated)" in site(running, "b", "requests")
    assert "Read it again" in command("site", "approve", founding.config_path(running.folder, "b"), code).text

    review = site(running, "b", "review", code)
    assert "1 person (no longer in the data), on" in review and re.search(r"job \w+: on .*, analyst asked \{", review)
    site(running, "b", "approve", code)
    assert running.run(mean_of("x5")).records()[0]["mean"] == pytest.approx(pooled(files).x5.mean())


def test_a_review_names_missing_values_and_shows_an_analysts_text_as_text(running):
    forged = "\x1b[2J\nNo two results"
    fit = {"analysis": "glm", "formula": "x6 ~ gappy"}
    code = running.submit_study({"title": forged, "analyses": {forged: mean_of("x6"), "Fit": fit}}).code
    shown = site(running, "a", "review", code) + site(running, "a", "requests") + repr(running.studies())
    assert "1 person (no value of gappy), on" in shown and "formula: x6 ~ gappy" in shown
    assert "\x1b" not in shown and "\nNo two results" not in shown


def test_an_approved_study_gives_access_and_waiting_repeats_and_repeated_refusals_cost_nothing(running):
    def left():
        return running.status().budgets["b"]

    config = founding.config_path(running.folder, "a")
    configure(running.folder, "a", "approval = true")
    running.reload("a")
    code, before = running.submit_study(study := close_pair("x7")).code, left()
    with pytest.raises(smpc.Refused, match=f"waiting .* {code}"):
        running.run(mean_of("x7"))
    eventually(lambda: left() == before)
    site(running, "a", "approve", code)
    for _ in range(3):
        assert list(running.run_study(study).errors) == ["Young"]
    spent = {"requests": 2, "refusals": 1, "suppressions": 0, "approximations": 0}
    eventually(lambda: left() == {key: before[key] - spent[key] for key in spent})
    assert f"{left()['requests']:,} requests" in repr(running.status())
    config.write_text(config.read_text().replace("approval = true", ""))
    running.reload("a")


def test_only_the_latest_studies_wait_and_a_large_one_is_refused(running):
    drafts = [{"title": f"Draft {at}", "analyses": [mean_of("age")]} for at in range(limits.WAITING_STUDIES + 1)]
    codes = [running.submit_study(each).code for each in drafts]
    assert [each.code for each in running.studies()] == codes[:0:-1]
    assert re.findall(r"^(\w{16}) +analyst, waiting", site(running, "c", "requests"), re.MULTILINE) == codes[1:]
    with pytest.raises(smpc.InvalidRequest, match="in parts"):
        running.submit_study([mean_of("age", where="age > 1" + " " * 9000)] * 200)
