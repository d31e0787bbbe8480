"""A logistic fit on 1M rows and 20 covariates: beside its peers, with a long history, and a site's memory."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm

import smpc
from benchmarks.interfaces import INTERFACES, through
from benchmarks.support import UNLIMITED, deal_large
from tests.support import cohort

ROWS, NAMES = 1_000_000, [f"x{index}" for index in range(20)]
FORMULA = "y ~ " + " + ".join(NAMES)
REQUEST = {"analysis": "glm", "formula": FORMULA, "family": "binomial"}
FIT, HISTORY = "Logistic, 1M rows × 20", "Logistic, 1M rows × 20, on new people each time"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    rng = np.random.default_rng(11)
    x = rng.normal(size=(len(NAMES), ROWS)) + 0.4 * rng.normal(size=ROWS)
    y = rng.random(ROWS) < 1 / (1 + np.exp(1 - rng.normal(0, 0.2, len(NAMES)) @ x))
    variables = dict.fromkeys(NAMES, cohort.number(-100, 100)) | {"y": cohort.FLAG}
    return deal_large(tmp_path_factory.mktemp("large"), dict(zip(NAMES, x, strict=True)) | {"y": y * 1}, variables)


@pytest.fixture(scope="module")
def consortium(study):
    with smpc.local(study.files, study.codebook, UNLIMITED) as running:
        yield running


@pytest.fixture(scope="module")
def matrices(study):
    return study.pooled["y"].to_numpy(float), sm.add_constant(study.pooled[NAMES].to_numpy())


@pytest.mark.parametrize("interface", INTERFACES)
def test_smpc(race, consortium, interface):
    with through(interface, consortium) as run:
        assert race(FIT, f"smpc, {interface}", lambda: run(REQUEST))["n"] == ROWS


def test_smpc_new_release(race, consortium):
    spaces = itertools.count(1)

    def run():
        # Another text each time, or the history would take it for a repeat.
        return consortium.run(REQUEST | {"formula": FORMULA + " " * next(spaces)})

    assert race(FIT, "smpc, new release", run).n == ROWS


def test_statsmodels(race, matrices):
    assert race(FIT, "statsmodels Logit", lambda: sm.Logit(*matrices).fit(disp=0).bse).size == 21


def test_numpy(race, matrices):
    y, x = matrices[0], np.ascontiguousarray(matrices[1])

    def newton():
        beta, step = np.zeros(x.shape[1]), np.inf
        while np.abs(step).max() > 1e-8:
            score, information = 0, 0
            for start in range(0, ROWS, 8192):
                block = x[start : start + 8192]
                mean = 1 / (1 + np.exp(-block @ beta))
                scaled = block * np.sqrt(mean * (1 - mean))[:, None]
                score, information = score + (y[start : start + 8192] - mean) @ block, information + scaled.T @ scaled
            step = np.linalg.solve(information, score)
            beta += step
        return beta

    assert np.isfinite(race(FIT, "blocked NumPy Newton", newton)).all()


def test_r(race, r, study):
    r.load(study.files, study.variables)
    race(FIT, "R glm", lambda: r(f"glm({FORMULA}, binomial, d)"), rounds=2, warmup=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_site_memory(report, study, consortium, tmp_path):
    def peak(running):
        status = Path(f"/proc/{running.process_ids['site-1']}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    consortium.run(REQUEST)
    tiny = cohort.deal(tmp_path, study.pooled[:30].assign(site=cohort.sites(10, 10, 10)), study.variables)
    with smpc.local(tiny.files, tiny.codebook) as idle:
        beyond_start = peak(consortium) - peak(idle)
    report(f"A site's peak memory beyond start-up: {beyond_start / (ROWS / 3 * 21 * 8):.2f} × its table in float64")
    assert beyond_start > 0


def fit_on_new_people(consortium):
    bounds = itertools.count(1)
    return lambda: consortium.run(REQUEST | {"where": f"x0 > {-3 + 0.05 * next(bounds)}"})


def test_without_history(race, study):
    with smpc.local(study.files, study.codebook, UNLIMITED | {"check_differencing": False}) as running:
        assert race(HISTORY, "history checks off", fit_on_new_people(running), rounds=9).n > ROWS / 2


def test_with_1000_releases(race, consortium):
    """Every release shares variables with the fit, and each has sets of people of its own."""
    for index in range(1000):
        one, other = NAMES[index % 20], NAMES[(index + 1) % 20]
        where = f"{one} > {-1.5 + index / 400}"
        if index % 10 == 0:
            consortium.glm(f"y ~ {one} + {other}", "binomial", where=where)
        elif index % 2:
            consortium.summary([other], by="y", where=where)
        else:
            consortium.table("y", f"{other} > 0", where=where)
    assert race(HISTORY, "smpc, 1,000 releases", fit_on_new_people(consortium), rounds=9).n > ROWS / 2
