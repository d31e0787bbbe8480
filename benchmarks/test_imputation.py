"""A logistic model of 200,000 people with three incomplete covariates, against mice with the same models and cycles."""

import numpy as np
import pytest

import smpc
from benchmarks.catalogue import POLICY, TERMS, VARIABLES, write_registry
from tests.support import cohort

ROWS, M = 200_000, 5
METHODS = {"bmi": "norm", "cholesterol": "norm", "diabetes": "logreg"}
REQUEST = {"analysis": "glm", "formula": f"died ~ {TERMS}", "family": "binomial", "impute": {"m": M}}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("gaps"), np.random.default_rng(2)
    frame = write_registry(folder, ROWS).pooled[["died", *TERMS.split(" + ")]]
    frame = frame.assign(**{name: frame[name].mask(rng.random(ROWS) < 0.1 + 0.1 * frame.died) for name in METHODS})
    variables = {name: VARIABLES[name] for name in frame}
    return cohort.deal(folder, frame.assign(site=[f"site-{at % 3 + 1}" for at in range(ROWS)]), variables)


@pytest.fixture(scope="module")
def consortium(study):
    with smpc.local(study.files, study.codebook, POLICY) as running:
        yield running


def test_smpc(race, consortium):
    result = race("imputed glm", "smpc, new release", lambda: consortium.run(REQUEST), rounds=1, warmup=0)
    assert result.n == ROWS


def test_mice(race, study, r):
    r.load(study.files, study.variables)
    r("loadNamespace('mice'); d$site <- NULL; d$diabetes <- factor(d$diabetes)")
    methods = ", ".join(repr(METHODS.get(name, "")) for name in study.variables)
    sets = f"mice::mice(d, {M}, c({methods}), maxit = 10, printFlag = FALSE)"
    race("imputed glm", "R", lambda: r(f"mice::pool(with({sets}, glm(died ~ {TERMS}, binomial)))"), rounds=1, warmup=0)
