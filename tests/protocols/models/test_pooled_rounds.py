"""What the secret rounds of a survival analysis cost, and that what they carry over changes no answer."""

import types
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

from protocols.analyses.kaplan_meier import analysis as kaplan_meier
from protocols.job.noise import Approximation, Noise
from protocols.models.survival import curves, pooled, ties
from tests.conftest import FORGETFUL
from tests.support import cohort, r_survival, registry
from tests.support.cheating import Run
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

FORMULA = "Surv(months, died) ~ x + treated"


def write(folder, effect, size=240):
    rng = np.random.default_rng(1)
    x, treated = rng.normal(size=size), rng.random(size) < 0.5
    death, leaving = rng.exponential(20, size) / np.exp(effect * x - 0.3 * treated), rng.uniform(10, 40, size)
    columns = {"x": x, "treated": treated * 1, "months": np.ceil(np.minimum(death, leaving)), "died": death < leaving}
    frame = pd.DataFrame(columns).astype({"months": int, "died": int}).assign(site=cohort.sites(*[size // 3] * 3))
    variables = {"x": cohort.number(), "months": cohort.number(0, 40, 0), "treated": cohort.FLAG, "died": cohort.FLAG}
    return cohort.deal(folder, frame, variables)


def assert_fitted(result, study, rule="efron"):
    rows = study.pooled
    expected = PHReg(rows.months, rows[["x", "treated"]], rows.died, ties=rule).fit()
    assert [each.estimate for each in result.coefficients] == pytest.approx(expected.params, rel=1e-7)
    assert [each.std_error for each in result.coefficients] == pytest.approx(expected.bse, rel=1e-6)
    assert result.log_likelihood == pytest.approx(expected.llf, rel=1e-10)


def test_hops_of_a_fit_and_of_a_test(tmp_path):
    consortium = MemoryConsortium(study := write(tmp_path, 0.5), FORGETFUL)
    fit = Run().ask(consortium, {"analysis": "cox", "formula": FORMULA})
    assert_fitted(fit.result, study)
    assert fit.hops <= 85 + 26 * (fit.result.iterations - 1)
    test = Run().ask(consortium, {"analysis": "log_rank", "formula": "Surv(months, died) ~ treated"})
    assert test.result.df == 1 and test.hops <= 52
    curve = Run().ask(consortium, {"analysis": "kaplan_meier", "formula": "Surv(months, died) ~ 1", "times": [9]})
    assert curve.result.groups[0].median_high and curve.hops <= 58


def test_a_curve_that_is_worked_out_ahead_is_the_same_and_has_no_more_digits(tmp_path, monkeypatch):
    consortium = MemoryConsortium(write(tmp_path, 0.5), FORGETFUL)
    request = {"analysis": "kaplan_meier", "formula": "Surv(months, died) ~ treated", "times": [9, 20]}
    monkeypatch.setattr(curves, "read", reading := mock.Mock(wraps=curves.read))
    ahead = Run().ask(consortium, request)
    monkeypatch.setattr(kaplan_meier, "_ROW_BITS_AHEAD", 3)  # so that the study is too large for it
    afterwards = Run().ask(consortium, request)
    assert ahead.hops < afterwards.hops and ahead.result.groups == afterwards.result.groups
    assert_matches(*({"rows": each.result.model_dump()["rows"]} for each in (ahead, afterwards)), 1e-12)
    assert len({tuple(call.args[2].public["bits"]) for call in reading.call_args_list}) == 1


def test_a_round_that_outgrows_its_ranges_is_asked_for_again(tmp_path, monkeypatch):
    """Here the first step leaves the ordinary ranges, and with it the field of the reciprocals and logarithms."""
    monkeypatch.setattr(pooled, "ORDINARY_LOG_RISK", 0.5)
    consortium, asked, survey = MemoryConsortium(study := write(tmp_path, 0.5), FORGETFUL), [], pooled.Ranges.choose

    def choose(people_bits, *, wide, robust):
        asked.append(wide)
        return survey(people_bits, wide=wide, robust=robust)

    monkeypatch.setattr(pooled.Ranges, "choose", choose)
    assert_fitted(consortium.run("cox", formula=FORMULA), study)
    assert asked == [False] * 3 + [True] * 3


def test_a_first_step_that_moves_an_outlier_far_reaches_the_same_fit(tmp_path, monkeypatch):
    """Only the ranges then bound the drift."""
    monkeypatch.setattr(pooled, "_DRIFTS", np.array([0.1]))
    assert_fitted(MemoryConsortium(study := write(tmp_path, 2), FORGETFUL).run("cox", formula=FORMULA), study)


def test_quick_rounds_reach_the_same_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(pooled, "_DEAR_PRODUCTS", 0)
    consortium = MemoryConsortium(study := write(tmp_path, 0.5), FORGETFUL)
    assert_fitted(consortium.run("cox", formula=FORMULA), study)
    assert {values.size for label, values in consortium.openings if label.startswith("score")} == {2, 2 + 1 + 3}


@pytest.mark.parametrize(("effect", "rule"), [(0.1, "efron"), (0.7, "breslow"), (2.5, "efron")])
def test_quick_rounds_reach_the_same_fit_at_any_effect(tmp_path, monkeypatch, effect, rule):
    monkeypatch.setattr(pooled, "_DEAR_PRODUCTS", 0)
    result = MemoryConsortium(study := write(tmp_path, effect), FORGETFUL).run("cox", formula=FORMULA, ties=rule)
    assert_fitted(result, study, rule)


@pytest.mark.parametrize("rule", ["efron", "breslow"])
def test_no_round_shows_an_event_with_nobody_else_at_risk(tmp_path, monkeypatch, rule):
    """It is no part of the likelihood. A score that is only close would be off by a multiple of that person's row."""
    monkeypatch.setattr(pooled, "_DEAR_PRODUCTS", 0)
    rng, scores, field = np.random.default_rng(2), [], pooled.Ranges.choose(9, wide=False, robust=False).field
    x, z, time, event = *rng.normal(size=(2, 300)), rng.integers(1, 20, 300), rng.integers(0, 2, 300)
    for died in (0, 1):
        time[0], event[0] = 20, died
        (folder := tmp_path / str(died)).mkdir()
        consortium = MemoryConsortium(registry.small_study(folder, 20, time=time, event=event, x=x, z=z), FORGETFUL)
        consortium.run("cox", formula="Surv(time, event) ~ x + z", ties=rule)
        rounds = [values for label, values in consortium.openings if label.startswith("score")]
        assert 2 in map(len, rounds)
        scores.append(np.array([field.signed(each) for each in np.concatenate(rounds)]))
    assert abs(scores[0] - scores[1]).max() < 1e-7 * 2**pooled.OPENED_BITS


def write_large(folder, last_tie=(0, 0), size=6000):
    """`last_tie` has the events at a late time, and those who outlast them."""
    rng = np.random.default_rng(3)
    x, treated = rng.normal(size=size), rng.integers(0, 2, size)
    death, leaving = (
        rng.exponential(150, size) / np.exp(0.4 * x - 0.3 * treated),
        rng.uniform(0, 400, size).clip(1, 120),
    )
    months, died = np.ceil(np.minimum(death, leaving)).astype(int), 1 * (death < leaving)
    months[: sum(last_tie)], died[: sum(last_tie)] = 122, np.repeat([1, 0], last_tie)
    columns = {"x": x, "treated": treated, "arm": rng.choice(["a", "b"], size), "w": rng.uniform(0.2, 3, size)}
    return registry.small_study(folder, 125, time=months, event=died, start=rng.integers(0, months) // 3, **columns)


@needs_r
def test_large_ties_give_the_fits_of_r(tmp_path):
    study, tested = write_large(tmp_path), {"test_proportional_hazards": True}
    models = {
        "describe(Surv(start, time, event) ~ x + treated + strata(arm), zph = TRUE)": (
            {"formula": "Surv(start, time, event) ~ x + treated + strata(arm)"} | tested
        ),
        "describe(Surv(time, event) ~ x * treated, weights = w)": (
            {"formula": "Surv(time, event) ~ x * treated", "weights": "w"}
        ),
    }
    consortium = MemoryConsortium(study, FORGETFUL)
    for call, expected in ask_r(study, {each: each for each in models}, r_survival.COX).items():
        assert_matches(consortium.run("cox", **models[call]).model_dump(), expected, 5e-7)


@needs_r
@pytest.mark.parametrize("last_tie", [(2, 0), (12, 0), (6, 30)])
def test_a_late_tie_that_holds_much_of_its_risk_set_costs_no_further_round(tmp_path, last_tie):
    """The parties would otherwise see that those few people had the event."""
    study, formula = write_large(tmp_path, last_tie), "Surv(time, event) ~ x + treated"
    fit = Run().ask(MemoryConsortium(study, FORGETFUL), {"analysis": "cox", "formula": formula})
    (expected,) = ask_r(study, {0: f"describe({formula})"}, r_survival.COX).values()
    assert_matches(fit.result.model_dump(), expected, 5e-7)
    assert fit.result.log_likelihood == pytest.approx(expected["log_likelihood"], rel=1e-11)
    assert fit.hops <= 112 + 26 * (fit.result.iterations - 1)


@pytest.mark.parametrize("sites", [3, 12])
def test_decoys_hide_a_lone_late_event_from_the_parties(sites):
    """Every other tie is large, and the last person is far from them. No count of small ties tells much."""

    def small_ties(late, seed):
        leaving = np.zeros((sites, 2, 100), np.int64)
        leaving[:, :, :10], leaving[0, :, -1] = 30, late
        approximation, sizes = Approximation(("counts", "estimates"), 3 * sites), 0
        for site, own in enumerate(leaving):
            noise = Noise(repr((late, seed, site)).encode(), 3, approximation)
            sizes += ties.disguised_ties(noise, types.SimpleNamespace(leaving=own, event_counts=own[1]))
        return [np.count_nonzero((low <= sizes) & (sizes <= high)) for low, high in ((1, 1), (1, 9), (1, 25 * sites))]

    died, *others = (np.array([small_ties(late, seed) for seed in range(150)]) for late in ((0, 1), (1, 0), (0, 0)))
    for other in others:
        assert (abs(died.mean(0) - other.mean(0)) < 0.7 * other.std(0)).all()
