"""A GLM's corrected first step, and its rounds without the information, change its cost and not its result."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import smpc
from protocols.models.glm import scoring
from protocols.models.optimiser import Fit
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.memory import MemoryConsortium
from tests.support.oracle import assert_matches

WARDS, NUMBERS = [f"w{at:02}" for at in range(12)], [f"x{at}" for at in range(5)]
TERMS, SIZES = " + ".join(NUMBERS), (12_000, 10_000, 8_000)
FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    rng, size = np.random.default_rng(5), sum(SIZES)
    frame = pd.DataFrame(rng.normal(3, 1, (size, len(NUMBERS))), columns=NUMBERS)
    eta, wards = (frame - 3) @ rng.normal(0, 0.3, len(NUMBERS)), rng.integers(len(WARDS), size=size)
    skewed = rng.lognormal(0, 0.6, size)
    frame = frame.assign(
        site=cohort.sites(*SIZES),
        ward=np.take(WARDS, wards),
        skewed=skewed,
        ill=(rng.logistic(eta) > 1) * 1,
        visits=rng.poisson(np.exp(eta)),
        stays=rng.poisson(np.exp(eta + rng.normal(0, 0.4, len(WARDS))[wards])),
        rare=(rng.logistic(2 * eta + skewed) > 5) * 1,
        bursts=rng.poisson(np.exp(eta / eta.std() * 1.1)),
        parted=(eta > 0) * 1,
    )
    variables = dict.fromkeys([*NUMBERS, "skewed", "visits", "stays", "bursts"], cohort.number())
    variables |= dict.fromkeys(["ill", "rare", "parted"], cohort.FLAG) | {"ward": cohort.category(*WARDS)}
    return cohort.deal(tmp_path_factory.mktemp("spared"), frame, variables)


@pytest.fixture(scope="module")
def members(study):
    return MemoryConsortium(study, FORGETFUL)


def make_information_dear(monkeypatch):
    monkeypatch.setattr(scoring, "_DEAR_ENTRIES", 0)
    monkeypatch.setattr(scoring, "_DEAR_PRODUCTS", 0)


def assert_as_statsmodels(fit, study, formula, family):
    expected = smf.glm(formula, study.pooled, family=FAMILIES[family]).fit(method="newton", tol=1e-12, disp=0)
    found = np.array(sorted((each.estimate, each.std_error) for each in fit.coefficients))
    np.testing.assert_allclose(found, sorted(zip(expected.params, expected.bse, strict=True)), rtol=3e-8)


@pytest.mark.parametrize(
    ("formula", "family"),
    [(f"ill ~ {TERMS}", "binomial"), (f"visits ~ {TERMS}", "poisson"), (f"stays ~ {TERMS} + ward", "poisson")],
)
def test_the_first_step_lands_far_closer_than_newtons(members, study, monkeypatch, formula, family):
    steps, advance = {}, Fit.advance

    def note(fit, solved):
        advance(fit, solved)
        if len(fit.trial) > 1:
            steps[fit.rounds] = fit.step.fall**0.5

    monkeypatch.setattr(Fit, "advance", note)
    assert_as_statsmodels(members.run("glm", formula=formula, family=family), study, formula, family)
    corrected = steps[2]
    monkeypatch.setattr(scoring, "chebyshev_step", lambda basis, derivatives, start, newton, information: newton)
    members.run("glm", formula=formula, family=family)
    assert corrected < steps[2] / 4


@pytest.mark.parametrize(
    ("formula", "family"), [(f"rare ~ {TERMS} + skewed", "binomial"), (f"stays ~ {TERMS} + ward", "poisson")]
)
def test_quick_rounds_end_with_the_exact_information(members, study, monkeypatch, formula, family):
    make_information_dear(monkeypatch)
    fit = members.run("glm", formula=formula, family=family)
    assert_as_statsmodels(fit, study, formula, family)
    sizes = [values.size for label, values in members.openings if label == scoring.GlmObjective.label]
    assert min(sizes) == len(fit.coefficients) + 1 < sizes[-1]


@pytest.mark.parametrize(
    "fields",
    [
        {"formula": f"rare ~ {TERMS} + strata(site)", "family": "binomial", "robust": True},
        {"formula": "visits ~ x0 + x1 + offset(log(skewed))", "family": "quasipoisson", "tests": True},
    ],
)
def test_quick_rounds_change_no_result(members, monkeypatch, fields):
    expected = members.run("glm", **fields).model_dump(exclude={"job", "iterations"})
    make_information_dear(monkeypatch)
    assert_matches(members.run("glm", **fields).model_dump(), expected)


def test_a_poisson_fit_with_strong_effects_starts_near_its_estimate(members, study):
    fit = members.run("glm", formula=(formula := f"bursts ~ {TERMS}"), family="poisson")
    assert_as_statsmodels(fit, study, formula, "poisson")
    assert fit.iterations <= 3


def test_quick_rounds_do_not_hide_separation(members, monkeypatch):
    make_information_dear(monkeypatch)
    with pytest.raises(smpc.FitError, match="separate"):
        members.run("glm", formula=f"parted ~ {TERMS}", family="binomial")
