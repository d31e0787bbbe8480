"""Kaplan-Meier curves and log-rank tests against R's survival package on the pooled rows."""

import numpy as np
import pytest
from scipy.stats import hypergeom

import smpc
from protocols.analyses.kaplan_meier import medians
from tests.conftest import FORGETFUL
from tests.support import r_survival, registry
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

CURVES = [
    ("Surv(days, died) ~ 1", [0, 90, 180.5, 365]),
    ("Surv(days, died) ~ stage", [100, 250]),
    ("Surv(months, cause == 'cancer') ~ sex + treated", [4, 8]),
    ("Surv(years, status) ~ treated", [0.29, 0.58]),
    ("Surv(entry, months, died) ~ sex", [2, 6, 10]),
]
TESTS = [
    "Surv(days, died) ~ stage",
    "Surv(months, died) ~ treated + strata(stage, sex)",
    "Surv(years, cause == 'other') ~ sex + treated",
    "Surv(months, died) ~ cut(age, c(0, 55, 65, 100)) + strata(site) + strata(sex)",
]


def r_curve(formula, times):
    return f"curve({formula}, c({', '.join(map(str, times))}))"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return registry.write(tmp_path_factory.mktemp("registry"))


@pytest.fixture(scope="module")
def memory(study):
    return MemoryConsortium(study, FORGETFUL)


@pytest.fixture(scope="module")
def answers(study):
    calls = {formula: r_curve(formula, times) for formula, times in CURVES}
    calls |= {("test", formula): f"test({formula})" for formula in TESTS}
    calls |= {("mean", formula): f"restricted({formula}, {times[-1]})" for formula, times in CURVES}
    return ask_r(study, calls, r_survival.CURVES)


@needs_r
@pytest.mark.parametrize(("formula", "times"), CURVES)
def test_curves_equal_r(memory, answers, formula, times):
    got = memory.run("kaplan_meier", formula=formula, times=times, restricted_mean=times[-1]).model_dump()
    assert_matches(got, answers["mean", formula], 1e-9)
    expected = answers[formula]
    for table, name in (("rows", "n_risk"), ("groups", "events")):
        hidden = [other for row, other in zip(got[table], expected[table], strict=True) if row[name] is None]
        assert len(hidden) <= len(got[table]) / 2 or len(got[table]) == 1  # a hidden total takes a cover with it
        for other in hidden:
            del other[name]
    assert_matches(got, expected, 1e-9)


@needs_r
def test_round_times_are_merged_until_each_has_enough_events(study, memory):
    formula = "Surv(days, cause == 'other') ~ sex"
    rows = memory.run("kaplan_meier", formula=formula).rows
    assert {row.group for row in rows} == {"female", "male"}
    for sex, people in study.pooled.groupby("sex"):
        own = [row for row in rows if row.group == sex]
        times = [row.time for row in own]
        assert 3 < len(times) < 19 and all(time % 10 == 0 for time in times)
        assert np.histogram(people.days[people.cause == "other"] - 0.5, [-1, *times, 999])[0].min() >= 5
    expected = ask_r(study, {0: r_curve(formula, times)}, r_survival.CURVES)[0]["rows"][len(times) :]
    np.testing.assert_allclose([row.survival for row in own], [row["survival"] for row in expected], rtol=1e-10)


@needs_r
@pytest.mark.parametrize("at_once", [0, 1000], ids=["by blocks", "at once"])
def test_the_ends_of_a_curve_and_its_median_equal_r(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(medians, "_TESTED_AT_ONCE", at_once)
    spread = [1, 2, 3, 4, 7, 8, 9, 10]
    arms = {
        "a: rests at one half, and ends at zero": (spread, [1] * 8),
        "b: never leaves one half": (spread, [1] * 4 + [0] * 4),
        "c: never reaches it": (spread, [1] * 3 + [0] * 5),
        "d: ties at both ends": ([0, 0, 0, 5, 5, 6, 10, 10], [1, 1, 0, 1, 1, 0, 1, 0]),
    }
    time, event = np.hstack(list(arms.values()))
    study = registry.small_study(tmp_path, 10, time=time, event=event, arm=np.repeat(list(arms), 8))
    formula, times = "Surv(time, event) ~ arm", [0, 4, 5, 10, 12]
    got = MemoryConsortium(study, registry.LAX).run("kaplan_meier", formula=formula, times=times)
    assert_matches(got.model_dump(), ask_r(study, {0: r_curve(formula, times)}, r_survival.CURVES)[0], 1e-9)


@needs_r
@pytest.mark.parametrize("formula", TESTS)
def test_log_rank_equals_r(memory, answers, formula):
    assert_matches(memory.run("log_rank", formula=formula).model_dump(), answers["test", formula], 1e-8)


def test_log_rank_with_delayed_entry_adds_up_hypergeometric_moments(study, memory):
    rows, excess, variance = study.pooled.query("entry < months"), 0, 0
    for month in set(rows.months[rows.died == 1]):
        at_risk = rows.query("entry < @month <= months")
        male, died = at_risk.sex == "male", (at_risk.months == month) & (at_risk.died == 1)
        mean, spread = hypergeom.stats(len(at_risk), male.sum(), died.sum())
        excess, variance = excess + (male & died).sum() - mean, variance + spread
    got = memory.run("log_rank", formula="Surv(entry, months, died) ~ sex")
    assert got.statistic == pytest.approx(excess**2 / variance, rel=1e-9)


@pytest.mark.parametrize(
    ("analysis", "request_", "error", "words"),
    [
        ("kaplan_meier", {"formula": "Surv(days, died) ~ age"}, smpc.InvalidRequest, "levels are needed"),
        ("kaplan_meier", {"formula": "Surv(days, died) ~ strata(site)"}, smpc.InvalidRequest, "each site"),
        ("kaplan_meier", {"formula": "Surv(exact, died) ~ 1"}, smpc.InvalidRequest, "no time grid"),
        ("log_rank", {"formula": "Surv(days, died) ~ 1"}, smpc.InvalidRequest, "from 2 to"),
        ("log_rank", {"formula": "Surv(days, died) ~ sex", "where": "sex == 'male'"}, smpc.FitError, "same level"),
        ("log_rank", {"formula": "Surv(months, died) ~ sex + strata(sex)"}, smpc.FitError, "nothing to compare"),
    ],
)
def test_what_cannot_be_estimated_says_why(memory, analysis, request_, error, words):
    with pytest.raises(error, match=words):
        memory.run(analysis, **request_)
