"""Fine-Gray models against crr() in R's cmprsk, and their guards."""

import numpy as np
import pytest

import smpc
from protocols.models.survival import pooled
from tests.conftest import FORGETFUL
from tests.support import cohort, registry
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

CRR = """
library(cmprsk)
describe <- function(time, terms, cause) {
  own <- droplevels(d[complete.cases(d[all.vars(terms)]), ])
  fit <- crr(own[[time]], own$cause, model.matrix(terms, own)[, -1, drop = FALSE], failcode = cause,
             cencode = "alive", gtol = 1e-12, maxiter = 50)
  list(n = fit$n, events = sum(own$cause == cause), competing_events = sum(!own$cause %in% c("alive", cause)),
       statistic = c(fit$coef %*% solve(fit$var, fit$coef)), vcov = data.frame(covariance = c(fit$var)),
       coefficients = data.frame(term = names(fit$coef), estimate = fit$coef, std_error = sqrt(diag(fit$var)),
                                 row.names = NULL))
}
"""
MODELS = [("months", "age + sex + stage", "cancer"), ("years", "treated * log(marker)", "other")]
FORMULA = "Surv(months, cause) ~ age + sex"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return registry.with_a_quiet_site(tmp_path_factory.mktemp("registry"))


def assert_equal_r(study, models):
    memory = MemoryConsortium(study, FORGETFUL)
    answers = ask_r(study, {model: "describe('{}', ~ {}, '{}')".format(*model) for model in models}, CRR)
    for (time, terms, cause), expected in answers.items():
        got = memory.run("fine_gray", formula=f"Surv({time}, cause) ~ {terms}", cause=cause, vcov=True)
        if got.covariance_hidden:
            del expected["vcov"]
        assert_matches(got.model_dump(), expected, 2e-6)
    return memory


@needs_r
def test_fits_equal_r(study):
    assert_equal_r(study, MODELS)


@needs_r
def test_quick_rounds_equal_r(study, monkeypatch):
    monkeypatch.setattr(pooled, "_DEAR_PRODUCTS", 0)
    assert_equal_r(study, MODELS[:1])


@needs_r
def test_a_strong_effect_secret_steps_and_censoring_of_everyone_left_equal_r(tmp_path):
    frame, rng = registry.generate(sizes=(120, 100, 80)), np.random.default_rng(3)
    frame["months"] = frame.months.clip(1, 9)
    frame.loc[frame.months == 9, "cause"] = "alive"
    frame["marker"] = 15 - frame.months * (frame.cause == "cancer") - 9 * (frame.cause != "cancer")
    frame["marker"] += rng.normal(0, 0.25, len(frame))
    # These two overlap in one person.
    frame["weight"] = np.where(frame.index % 10 == 0, frame.weight, 0)
    frame["treated"] = 1 * ((frame.index % 10 == 1) | (frame.index == 0))
    study = cohort.deal(tmp_path, frame, registry.VARIABLES)
    memory = assert_equal_r(study, [("months", "marker", "cancer"), ("months", "weight + treated", "cancer")])
    assert "Newton's step" in dict(memory.openings)


def test_nothing_for_a_time_is_opened(study):
    memory = MemoryConsortium(study, FORGETFUL)
    fit = memory.run("fine_gray", formula="Surv(years, cause) ~ age")
    assert fit.cause == "cancer"
    assert max(values.size for label, values in memory.openings if not label.startswith(("verdict", "masked"))) < 10


@pytest.mark.parametrize("rare", ["other", "alive"])
def test_a_few_competing_events_or_censored_people_are_refused(tmp_path, rare):
    frame = registry.generate(sizes=(100, 100, 100))
    frame.loc[frame.index[frame.cause == rare][2:], "cause"] = "cancer"
    with pytest.raises(smpc.Refused, match="min_count"):
        MemoryConsortium(cohort.deal(tmp_path, frame, registry.VARIABLES)).run("fine_gray", formula=FORMULA)


def test_both_causes_are_exact_and_one_person_fewer_is_close(study):
    memory = MemoryConsortium(study)
    first, other = (memory.run("fine_gray", formula=FORMULA, cause=cause) for cause in ("cancer", "other"))
    assert first.approximate == other.approximate == []
    second = memory.run("fine_gray", formula=FORMULA, where="serial != 17")
    assert second.approximate == ["counts", "estimates"]
    for exact, close in zip(first.coefficients, second.coefficients, strict=True):
        assert 0 < abs(close.estimate - exact.estimate) < 2.5 * exact.std_error
        assert 0.8 < close.std_error / exact.std_error < 1.6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"formula": FORMULA, "cause": "alive"}, "not among the causes"),
        ({"formula": "Surv(months, died) ~ age"}, "only one cause"),
        ({"formula": "Surv(entry, months, cause) ~ age"}, "neither delayed entry"),
        ({"formula": f"{FORMULA} + strata(site)"}, "nor strata"),
    ],
)
def test_mistakes_are_named(study, fields, message):
    with pytest.raises(smpc.InvalidRequest, match=message):
        MemoryConsortium(study).run("fine_gray", **fields)
