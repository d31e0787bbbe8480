"""Series of requests against the rule in plain text, and attempts to solve their exact answers for anybody's value."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import smpc
from tests.support import cohort
from tests.support.history import PlainHistory, leverages_and_rank
from tests.support.memory import MemoryConsortium

KNOWN = {"age": (30, 80), "weight": (50, 110), "score": (0, 12)}


def made_up(rng, n):
    frame = pd.DataFrame({name: rng.integers(*ends, n) for name, ends in KNOWN.items()})
    frame = frame.assign(ill=rng.integers(2, size=n), lab=rng.normal(50, 5, n).round(1))
    return frame.assign(site=rng.choice(["site-1", "site-2", "site-3"], n))


def conjunction(rng, earlier):
    """New at random, or an earlier one with a bound moved a little, as an attacker would ask."""
    if earlier and rng.random() < 0.5:
        *rest, (name, sign, bound) = earlier[rng.integers(len(earlier))]
        return [*rest, (name, sign, bound + rng.integers(-2, 3))]
    names = rng.choice(list(KNOWN), rng.integers(1, 3), replace=False)
    return [(name, rng.choice([">", "<="]), int(np.mean(rng.integers(*KNOWN[name], 2)))) for name in names]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.long) for each in range(2, 20))])
def test_random_series_follow_the_model_and_recover_nobody(tmp_path, seed):
    rng, secret = np.random.default_rng(seed), ("lab", "ill")[seed % 2]
    frame = made_up(rng, 120)
    variables = {name: cohort.number(*ends, 0) for name, ends in KNOWN.items()}
    study = cohort.deal(tmp_path, frame, variables | {"ill": cohort.FLAG, "lab": cohort.number(0, 100, 1)})
    members, model = MemoryConsortium(study), PlainHistory(frame.site)
    asked, sets, sums, objections = [], [], [], 0
    while len(asked) < 16:
        each = conjunction(rng, asked)
        where = " & ".join(f"{name} {sign} {bound}" for name, sign, bound in each)
        chosen = frame.eval(where).to_numpy()
        if min(np.bincount(frame.ill[chosen], minlength=2)) < 10:
            continue
        asked.append(each)
        with contextlib.suppress(smpc.Refused):  # a class that lies nearly all at one site
            result = members.run("summary", variables=[secret], where=where)
            margin = model.margin(chosen)
            # The known variables have matrices too, so an answer can have noise for their sake.
            assert margin > -0.002 or result.approximate
            objections += margin < 0
            if not result.approximate:
                model.record(chosen)
                sets.append(chosen), sums.append(result.rows[0].n * result.rows[0].mean)

    matrix, truth = np.array(sets, float), frame[secret].to_numpy()
    assert objections and len(sets) >= 4
    np.testing.assert_allclose(matrix @ truth, sums, rtol=1e-9)
    assert leverages_and_rank(matrix.T)[0].max() < 1 / 4
    bounds = (0, 1) if secret == "ill" else (0, 100)
    for person in np.unique(matrix, axis=1, return_index=True)[1]:
        low, high = (linprog(sign * np.eye(120)[person], A_eq=matrix, b_eq=sums, bounds=bounds).fun for sign in (1, -1))
        assert -high - low > 0.99, "the exact answers fix this person's value"


@pytest.mark.parametrize("seed", range(2))
def test_with_one_variable_the_verdicts_are_the_models(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = made_up(rng, 90).assign(serial=rng.permutation(90))
    study = cohort.deal(tmp_path, frame[["site", "serial", "lab"]], dict.fromkeys(["serial", "lab"], cohort.number()))
    members, model, outcomes = MemoryConsortium(study), PlainHistory(frame.site), set()
    for low in rng.integers(0, 60, 12):
        chosen = frame.eval(where := f"serial >= {low} & serial < {low + rng.integers(18, 40)}").to_numpy()
        margin, result = model.margin(chosen), members.run("summary", variables=["lab"], where=where)
        assert abs(margin) < 0.002 or bool(result.approximate) == (margin < 0)
        outcomes.add(bool(result.approximate))
        if not result.approximate:
            model.record(chosen)
    assert outcomes == {False, True}


SERIAL = np.arange(1, 49)
VECTORS = {
    "steps": [(f"I(serial <= {each})", each >= SERIAL) for each in np.random.default_rng(23).permutation(SERIAL[:-1])],
    "spikes": [(f"I((serial - {each + 0.3})^-1)", 1 / (SERIAL - each - 0.3)) for each in SERIAL],
    "waves": [(f"log(serial + {each})", np.log(SERIAL + each)) for each in SERIAL],
}


@pytest.mark.parametrize(
    "name", ["waves", *(pytest.param(each, marks=pytest.mark.long) for each in ("steps", "spikes"))]
)
def test_the_covariance_attack_recovers_nobody(tmp_path, name):
    """Huth et al. (Bioinformatics 39, 2023) solve for x from its covariances with as many known vectors as people."""
    secret = np.random.default_rng(23).normal(50, 10, len(SERIAL))
    frame = pd.DataFrame({"x": secret, "serial": SERIAL, "site": [f"site-{each % 3 + 1}" for each in SERIAL]})
    members = MemoryConsortium(cohort.deal(tmp_path, frame, dict.fromkeys(["x", "serial"], cohort.number())))
    mean = members.run("summary", variables=["x"]).rows[0].mean
    vectors, sums = [np.ones(len(SERIAL))], [len(SERIAL) * mean]
    for term, vector in VECTORS[name]:
        with contextlib.suppress(smpc.Refused):
            slope = members.run("glm", formula=f"x ~ {term}", allow_trimming=False).coefficients[1].estimate
            vectors.append(vector)
            sums.append(slope * len(SERIAL) * np.var(vector) + mean * vector.sum())
    np.testing.assert_allclose(np.array(vectors, float) @ secret, sums, rtol=1e-8)
    assert len(vectors) <= len(SERIAL) / 3
    assert not np.isclose(np.linalg.lstsq(np.array(vectors, float), sums)[0], secret, rtol=1e-6).any()
