"""Predicted curves and concordance against R's survival package, and their guards."""

from types import SimpleNamespace

import numpy as np
import pytest

import smpc
from protocols.analyses.cox.concordance import _rounded_share
from protocols.sharing.field import field_with
from tests.conftest import FORGETFUL
from tests.support import cohort, registry
from tests.support.memory import MemoryConsortium, compute
from tests.support.oracle import ask_r, assert_matches, needs_r

TIMES = [2, 4.5, 8]
MODELS = [
    ("Surv(months, died) ~ age + stage", {}, {"age": 70, "stage": "II"}),
    (
        "Surv(entry, months, died) ~ age + treated + strata(sex)",
        {"ties": "breslow", "weights": "copies"},
        {"age": 50, "treated": 1, "sex": "male"},
    ),
    (
        "Surv(months, died) ~ log(age) + sex + offset(marker/20)",
        {"weights": "weight"},
        {"age": 61, "sex": "female", "marker": 3},
    ),
]
PREDICT = """
library(survival)
describe <- function(fit, new, times) {
  s <- summary(survfit(fit, new), times = times)
  list(concordance = concordance(fit)$concordance, predictions = data.frame(
    time = s$time, survival = s$surv, std_error = s$std.err, conf_low = s$lower, conf_high = s$upper))
}
"""
PLAIN = {"formula": "Surv(months, died) ~ age + treated", "predict": {"age": 60, "treated": 1}}


def r_call(formula, options, profile):
    extras = "".join(
        f", {key} = {value!r}" if key == "ties" else f", {key} = {value}" for key, value in options.items()
    )
    new = ", ".join(f"{key} = {value!r}" for key, value in profile.items())
    fit = f"suppressWarnings(coxph({formula}, droplevels(d), eps = 1e-11, model = TRUE{extras}))"
    return f"describe({fit}, data.frame({new}), c{tuple(TIMES)})"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return registry.with_a_quiet_site(tmp_path_factory.mktemp("registry"))


@needs_r
def test_curves_and_concordance_equal_r(study):
    by_site, memory = "Surv(months, died) ~ age + sex + strata(site)", MemoryConsortium(study, FORGETFUL)
    calls = {at: r_call(*model) for at, model in enumerate(MODELS)}
    answers = ask_r(study, calls | {by_site: f"concordance(coxph({by_site}, d))$concordance"}, PREDICT)
    for at, (formula, options, profile) in enumerate(MODELS):
        got = memory.run("cox", formula=formula, **options, predict=profile, times=TIMES, concordance=True)
        assert_matches(got.model_dump()["predictions"], answers[at]["predictions"], 1e-6)
        assert got.concordance == pytest.approx(answers[at]["concordance"], abs=7e-4)
        assert got.concordance == round(got.concordance, 3)
    assert memory.run("cox", formula=by_site, concordance=True).concordance == pytest.approx(answers[by_site], abs=7e-4)


@needs_r
def test_a_strong_effect_with_heavy_ties_equals_r(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    time = 1 + (rng.exponential(size=300) / np.exp(6 * x)).argsort().argsort() // 30
    study = registry.small_study(tmp_path, 12, time=time, x=x, event=1 * (rng.random(300) < 0.9))
    model = "Surv(time, event) ~ x", {}, {"x": -0.2}
    expected = ask_r(study, {0: r_call(*model)}, PREDICT)[0]
    got = MemoryConsortium(study, FORGETFUL).run(
        "cox", formula=model[0], predict=model[2], times=TIMES, concordance=True
    )
    assert_matches(got.model_dump()["predictions"], expected["predictions"], 1e-5)
    assert got.concordance == pytest.approx(expected["concordance"], abs=7e-4)


def shown(tmp_path, times, terms="x", values=None, **changes):
    """Twelve people leave at each time from 1 to 10, nine of them by the event."""
    order = np.arange(120)
    columns = {"time": 1 + order // 12, "event": 1 * (order % 12 < 9), "x": np.random.default_rng(0).normal(size=120)}
    study = registry.small_study(tmp_path, 12, **columns | changes)
    formula = f"Surv({'start, ' * ('start' in changes)}time, event) ~ {terms}"
    fit = MemoryConsortium(study, FORGETFUL).run("cox", formula=formula, predict=values or {"x": 0}, times=times)
    return [row.time for row in fit.predictions if row.survival is not None]


def test_every_safe_step_is_shown_also_with_no_events(tmp_path):
    assert shown(tmp_path, [0, 1, 1.5, 2, 9]) == [0, 1, 1.5, 2, 9]


def test_a_step_with_one_event_is_hidden(tmp_path):
    order = np.arange(120)
    assert shown(tmp_path, [2, 3, 5], event=1 * (order % 12 < np.where(order // 12 == 2, 1, 9))) == [2, 5]


def test_a_step_in_which_one_person_of_a_level_leaves_is_hidden(tmp_path):
    arm = np.where(np.isin(np.arange(120), [*range(6), 25, *range(48, 54), *range(100, 109)]), "b", "a")
    assert shown(tmp_path, [2, 3, 5], "arm", {"arm": "a"}, arm=arm) == [2, 5]


def test_a_jump_from_a_risk_set_of_one_is_hidden_until_others_outweigh_it(tmp_path):
    time, start = 2 + np.arange(120) // 12, np.ones(120)
    time[0], start[0] = 1, 0
    assert shown(tmp_path, [2, 3, 10], time=time, start=start) == [10]


def test_a_curve_one_event_from_an_earlier_one_is_approximate(tmp_path):
    frame = registry.generate(sizes=(200, 200, 200))
    frame.loc[frame.months == 5, "months"] = 6
    frame.loc[frame.index[frame.died == 1][0], "months"] = 5
    memory = MemoryConsortium(cohort.deal(tmp_path, frame, registry.VARIABLES))
    memory.run("kaplan_meier", formula="Surv(months, died) ~ 1", times=[4])
    same, later = (memory.run("cox", **PLAIN, times=[time]) for time in (4, 5))
    assert (same.approximate, later.approximate) == ([], ["counts", "estimates"])
    (exact,), (close,) = same.predictions, later.predictions
    assert abs(close.survival - exact.survival) < 3 * exact.std_error
    assert close.std_error > 0.9 * exact.std_error


def test_two_curves_between_which_one_person_of_a_level_leaves_are_not_both_exact(tmp_path):
    order = np.arange(240)
    arm = np.where(np.isin(order, [*range(12), 50, *range(200, 212)]), "b", "a")
    memory = MemoryConsortium(
        registry.small_study(tmp_path, 12, time=1 + order // 24, event=1 * (order % 8 < 7), arm=arm)
    )
    fits = [memory.run("cox", formula="Surv(time, event) ~ arm", predict={"arm": "a"}, times=[time]) for time in (2, 3)]
    assert ["estimates" in each.approximate for each in fits] == [False, True]


def test_intervals_are_hidden_with_the_covariance(tmp_path):
    order = np.arange(120)
    columns = {"time": 1 + order // 12, "event": 1 * (order % 12 < 9), "a": order % 4, "b": (order + 3) % 4}
    columns["b"][0] = 0
    memory = MemoryConsortium(registry.small_study(tmp_path, 12, **columns), FORGETFUL)
    fit = memory.run("cox", formula="Surv(time, event) ~ I(a < 1) + I(b < 1)", predict={"a": 0, "b": 1}, times=[5])
    assert fit.covariance_hidden
    assert (fit.predictions[0].survival > 0, fit.predictions[0].std_error) == (True, None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"predict": [], "times": [1]}, "Give `predict` too"),
        ({"predict": {"age": 60}}, "lacks treated"),
        ({"formula": f"{PLAIN['formula']} + strata(sex)"}, "lacks sex"),
        ({"formula": f"{PLAIN['formula']} + strata(site)"}, "needs a baseline"),
    ],
)
def test_mistakes_are_named(study, fields, message):
    with pytest.raises(smpc.InvalidRequest, match=message):
        MemoryConsortium(study).run("cox", **PLAIN | fields)


@pytest.mark.parametrize("twice_concordant", [0, 1, 77, 79, 80, 81, 1000, 1918, 1919, 1921, 1998, 1999, 2000])
def test_the_concordance_is_rounded_to_the_nearest_step(twice_concordant):
    async def run(engine, sums):
        share = await _rounded_share(SimpleNamespace(engine=engine), sums[:1], sums[1:], 40)
        return (await engine.reveal("result", share)).tolist()

    assert compute(run, (field_with(100), [twice_concordant, 1000])) == [(twice_concordant + 1) // 2, 0]
