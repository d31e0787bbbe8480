"""Weighted Kaplan-Meier curves against R's survfit(), and their guards."""

import numpy as np
import pytest

import smpc
from tests.conftest import FORGETFUL
from tests.support import cohort, registry
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

R = """
library(survival)
weighted <- function(formula, w, times, ...) {
  environment(formula) <- environment()
  s <- summary(suppressWarnings(survfit(formula, d, weights = w, ...)), times = times)
  totals <- rbind(s$table)
  list(rows = data.frame(survival = s$surv, std_error = s$std.err, conf_low = s$lower, conf_high = s$upper),
       groups = data.frame(median = totals[, "median"], median_low = totals[, "0.95LCL"],
                           median_high = totals[, "0.95UCL"], row.names = NULL))
}
"""
CASES = [
    ("Surv(months, died) ~ sex", "weight", None),
    ("Surv(months, died) ~ treated", "weight/1e9", None),
    ("Surv(months, died) ~ 1", "copies", True),
    ("Surv(entry, months, died) ~ sex", "copies", None),
]
CURVE = {"formula": "Surv(months, died) ~ 1", "weights": "weight", "times": [2, 4, 6, 8]}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return registry.with_a_quiet_site(tmp_path_factory.mktemp("registry"))


@needs_r
def test_curves_errors_and_medians_equal_r(study):
    calls = {case: f"weighted({case[0]}, d${case[1]}, c(2, 5, 9){', robust = TRUE' * bool(case[2])})" for case in CASES}
    memory = MemoryConsortium(study, FORGETFUL)
    for (formula, weights, robust), expected in ask_r(study, calls, R).items():
        got = memory.run("kaplan_meier", formula=formula, weights=weights, robust=robust, times=[2, 5, 9])
        assert_matches(got.model_dump(), expected, 1e-8)
        assert got.robust == ("entry" not in formula)


@needs_r
def test_the_curves_of_a_propensity_analysis_equal_r_and_are_exact_under_the_default_policy(study):
    treatment, memory = "treated ~ age + sex", MemoryConsortium(study)
    got = memory.run("propensity", treatment=treatment, formula="Surv(months, died)", times=[3, 6, 9])
    call = f"""{{p <- fitted(glm({treatment}, binomial, d, epsilon = 1e-12))
      weighted(Surv(months, died) ~ treated, 1 / ifelse(d$treated == 1, p, 1 - p), c(3, 6, 9))}}"""
    assert_matches({"rows": got.model_dump()["curves"]}, {"rows": ask_r(study, {0: call}, R)[0]["rows"]}, 1e-6)
    assert not got.approximate and [each.group for each in got.risk_table[::3]] == [arm.level for arm in got.arms]

    near = memory.run(
        "propensity", treatment=treatment, formula="Surv(months, died)", times=[3, 6, 9], where="serial != 17"
    )
    assert "estimates" in near.approximate
    assert all(
        1e-9 < abs(a.survival - b.survival) < 4 * b.std_error for a, b in zip(got.curves, near.curves, strict=True)
    )


@pytest.mark.parametrize("died", [0, 1])
def test_a_step_that_one_heavy_weight_dominates_is_not_shown(tmp_path, died):
    frame = registry.generate()
    frame.loc[0, ["months", "died", "weight"]] = 5, died, 10
    frame.loc[1:, "weight"] /= 30
    memory = MemoryConsortium(cohort.deal(tmp_path, frame, registry.VARIABLES), FORGETFUL)
    result = memory.run("kaplan_meier", **CURVE)
    assert {row.survival for row in result.rows} == {None}
    assert None not in [row.survival for row in memory.run("kaplan_meier", **CURVE, where="weight < 10").rows]


def test_a_heavy_step_is_merged_with_the_next_and_a_heavy_person_is_not_the_median(tmp_path):
    time, event = [10] * 6 + [20] * 150 + [90] * 90, [1] * 156 + [0] * 90
    memory = MemoryConsortium(registry.small_study(tmp_path, 100, time=time, event=event, w=[9] + [1] * 245), FORGETFUL)
    request = {"formula": "Surv(time, event) ~ 1", "times": [10, 20]}
    result = memory.run("kaplan_meier", **request, weights="w")
    assert [row.survival for row in result.rows] == [None, pytest.approx(90 / 254)] and result.groups[0].median == 20
    assert memory.run("kaplan_meier", **request, weights="w^3").groups[0].median is None


def test_a_variable_of_weights_is_exact_and_one_that_is_aimed_at_a_person_is_not(study):
    memory = MemoryConsortium(study)
    exact = memory.run("kaplan_meier", **CURVE)
    assert not exact.approximate and exact.groups[0].median
    for change in ({"weights": "weight + 1e-9 / (serial - 17.01)^2"}, {"where": "serial != 17"}):
        near = memory.run("kaplan_meier", **CURVE | change)
        assert "estimates" in near.approximate and (near.groups[0].median is None) == ("weights" in change)
        for one, other in zip(exact.rows, near.rows, strict=True):
            assert 1e-6 < abs(one.survival - other.survival) < 4 * other.std_error < 8 * one.std_error


def test_people_of_no_weight_are_not_counted(study):
    result = MemoryConsortium(study, FORGETFUL).run("kaplan_meier", **CURVE | {"weights": "copies - 1"})
    assert result.groups[0].n == np.count_nonzero(study.pooled.copies > 1)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weights": "weight - 1"}, smpc.DataError, "negative"),
        ({"weights": "ifelse(age > 60, 1e-20, weight)"}, smpc.DataError, "too far apart"),
        ({"formula": "Surv(entry, months, died) ~ 1"}, smpc.InvalidRequest, "delayed entry"),
        ({"robust": False}, smpc.InvalidRequest, "no frequencies"),
        ({"restricted_mean": 5}, smpc.InvalidRequest, "no restricted mean"),
        ({"weights": None, "robust": True}, smpc.InvalidRequest, "Only a weighted"),
    ],
)
def test_what_cannot_be_estimated_says_why(study, change, error, words):
    with pytest.raises(error, match=words):
        MemoryConsortium(study, FORGETFUL).run("kaplan_meier", **CURVE | change)


def test_a_variable_of_weights_is_exact_if_its_name_needs_backticks(tmp_path):
    frame = registry.generate().assign(**{"design weight": lambda rows: rows.weight})
    study = cohort.deal(tmp_path, frame, registry.VARIABLES | {"design weight": cohort.number()})
    result = MemoryConsortium(study).run("kaplan_meier", **CURVE | {"weights": "`design weight`"})
    assert not result.approximate and result.groups[0].median
