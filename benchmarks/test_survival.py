"""Survival analyses of 200,000 people with 10 covariates over 3,650 days, each beside R's coxph on the pooled rows.

`fine_gray` and `excess_hazard` also run beside their own oracles. The time of `crr` grows with the square of the rows,
and would be most of an hour. So it gets a twentieth of them, which gives a lower bound.
"""

import numpy as np
import pytest

import smpc
from benchmarks.support import UNLIMITED, deal_large
from smpc.demo_data import LIFE_TABLE
from tests.support.cohort import FLAG, category, number, with_life_table

ROWS, DAYS = 200_000, 3_650
MEASURED = [f"x{index}" for index in range(1, 8)]
MODEL = f"Surv(days, death) ~ {' + '.join(MEASURED)} + smoker + diabetes + arm"
WORK = {
    "Cox, strata(site)": {"analysis": "cox", "formula": f"{MODEL} + strata(site)"},
    "Cox, pooled": {"analysis": "cox", "formula": MODEL},
    "Cox, pooled, Breslow": {"analysis": "cox", "formula": MODEL, "ties": "breslow"},
    "Cox, pooled, with Schoenfeld test": {"analysis": "cox", "formula": MODEL, "test_proportional_hazards": True},
    "Kaplan-Meier by arm": {"analysis": "kaplan_meier", "formula": "Surv(days, death) ~ arm"},
    "Cumulative incidence by arm, monthly": {
        "analysis": "cumulative_incidence",
        "formula": "Surv(months, cause) ~ arm",
    },
    "Net survival by arm, monthly": {
        "analysis": "net_survival",
        "formula": "Surv(months, death) ~ arm",
        "age": "age",
        "entry": "diagnosis",
        "time_unit": "months",
    },
    "Fine-Gray, monthly": {"analysis": "fine_gray", "formula": MODEL.replace("days, death", "months, cause")},
    "Excess hazard": {"analysis": "excess_hazard", "formula": "Surv(days, death) ~ smoker + diabetes + arm"}
    | {"age": "age", "entry": "diagnosis", "time_unit": "days", "intervals": [0, 730, 1826, DAYS]},
    "Weibull": {"analysis": "parametric_survival", "formula": MODEL},
    "Cox, monthly, with predict and concordance": {"analysis": "cox", "formula": MODEL.replace("days", "months")}
    | {"predict": dict.fromkeys([*MEASURED, "smoker", "diabetes"], 0) | {"arm": "treated"}, "concordance": True},
    "Log-rank": {"analysis": "log_rank", "formula": "Surv(days, death) ~ arm"},
}
ORACLES = {
    "Fine-Gray, monthly": (
        "crr",
        10_000,
        f"cmprsk::crr(s$months, as.integer(s$cause) - 1, model.matrix(~ {MODEL.split('~')[1]}, s)[, -1])",
    ),
    "Net survival by arm, monthly": (
        "rs.surv",
        20_000,
        "relsurv::rs.surv(Surv(months * 30.44, death) ~ arm, s, life, "
        "rmap = list(age = age * 365.241, sex = 1, year = as.Date(diagnosis)))",
    ),
    "Excess hazard": (
        "rsadd",
        ROWS,
        "relsurv::rsadd(Surv(days, death) ~ smoker + diabetes + arm, s, life, int = c(0, 2, 5, 10), "
        "rmap = list(age = age * 365.241, sex = 1, year = as.Date(diagnosis)))",
    ),
}
# The rates of `with_life_table`.
LIFE = """alive <- matrix(exp(-exp(0:99 / 12 - 10)), 100, 2, dimnames = list(0:99, 2000:2001))
life <- relsurv::transrate(alive, alive, c(2000, 2001))"""


def write_registry(folder):
    rng = np.random.default_rng(1)
    measured, (smoker, diabetes, treated) = rng.normal(size=(7, ROWS)), rng.random((3, ROWS)) < [[0.3], [0.1], [0.5]]
    eta = np.linspace(-0.4, 0.5, 7) @ measured + 0.5 * smoker + 0.3 * diabetes - 0.3 * treated
    death, leaving = rng.exponential(3000, ROWS) / np.exp(eta), rng.uniform(0, 2 * DAYS, ROWS).clip(max=DAYS)
    columns = dict(zip(MEASURED, measured.round(4), strict=True)) | {
        "smoker": smoker * 1,
        "diabetes": diabetes * 1,
        "arm": np.where(treated, "treated", "control"),
        "days": np.ceil(np.minimum(death, leaving)).astype(int),
        "death": (death <= leaving) * 1,
    }
    columns |= {
        "months": -(-columns["days"] // 31),
        "cause": np.where(columns["death"], rng.choice(["cancer", "other"], ROWS), "alive"),
        "age": rng.integers(40, 85, ROWS),
        "diagnosis": (np.datetime64("2000-01-01") + rng.integers(0, DAYS, ROWS)).astype(str),
    }
    variables = dict.fromkeys(MEASURED, number()) | dict.fromkeys(("smoker", "diabetes", "death"), FLAG)
    variables |= {"months": number(0, 120, 0), "cause": category("alive", "cancer", "other")}
    variables |= {"age": number(0, 100, 0), "diagnosis": {"type": "date"}}
    return deal_large(folder, columns, variables | {"arm": category("control", "treated"), "days": number(0, DAYS, 0)})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return with_life_table(write_registry(tmp_path_factory.mktemp("registry")))


@pytest.fixture(scope="module")
def consortium(study):
    table = study.codebook.with_name(LIFE_TABLE)
    with smpc.local(study.files, codebook=study.codebook, policy=UNLIMITED, life_table=table) as running:
        yield running


@pytest.fixture(scope="module")
def pooled(study, r):
    r("library(survival)")
    r.load(study.files, study.variables)
    return r


@pytest.mark.parametrize("work", WORK)
def test_smpc(race, consortium, work):
    result = race(f"{work}, {ROWS:,} rows", "smpc, new release", lambda: consortium.run(WORK[work]), rounds=1, warmup=0)
    sizes = {getattr(each, "group", ""): each.n for each in getattr(result, "groups", [result])}
    assert sum(sizes.values()) == pytest.approx(ROWS, abs=10 * (result.noise or 0))


@pytest.mark.parametrize("work", WORK)
def test_r(race, pooled, work):
    race(f"{work}, {ROWS:,} rows", "R, coxph", lambda: pooled(f"coxph({MODEL}, d)"), rounds=1)


@pytest.mark.parametrize("work", ORACLES)
def test_oracle(race, pooled, work):
    name, rows, call = ORACLES[work]
    pooled(f"loadNamespace('cmprsk'); {LIFE}; s <- d[1:{rows}, ]")
    race(f"{work}, {ROWS:,} rows", f"R, {name} on {rows:,} rows", lambda: pooled(call), rounds=1, warmup=0)
