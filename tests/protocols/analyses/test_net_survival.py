"""Net survival against R's relsurv and a direct sum over the pooled rows, and its guards."""

import itertools

import numpy as np
import pandas as pd
import pytest

import smpc
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, needs_r

VARIABLES = {
    "serial": cohort.number(0, 10**4, 0),
    "age": cohort.number(0, 110, 2),
    "sex": cohort.category("male", "female"),
    "stage": cohort.category("local", "regional", "distant"),
    "diagnosis": {"type": "date"},
    "days": cohort.number(0, 1200, 0) | {"unit": "days"},
    "months": cohort.number(0, 40, 0) | {"unit": "months"},
    "start": cohort.number(0, 40, 0),
    "death": cohort.FLAG,
}
PLACED = {"age": "age", "entry": "diagnosis"}
R = """
suppressMessages(library(relsurv))
rates <- function(factor) outer(0:110, 2000:2015, function(age, year) factor * exp(0.09 * (age - 105)))
survivors <- function(factor) `dimnames<-`(exp(-rates(factor)), list(0:110, 2000:2015))
table <- transrate(survivors(1), survivors(0.6), c(2000, 2015))
"""
FIT = """
d$aged <- d$age * 365.241
fit <- rs.surv(Surv(days, death) ~ sex, d, table, rmap = list(age = aged, year = diagnosis), add.times = c(365, 1000))
"""


def rate(age, sex):
    return np.where(sex == "male", 1, 0.6) * np.exp(0.09 * (np.minimum(np.floor(age), 110) - 105))


def patients(n=900, seed=3):
    rng = np.random.default_rng(seed)
    age, sex = rng.uniform(30, 88, n).round(2), rng.choice(["male", "female"], n)
    death, leaving = 365 * rng.exponential(1 / (0.25 + rate(age, sex))), rng.uniform(0, 4000, n).clip(max=1190)
    days = np.ceil(np.minimum(death, leaving)).astype(int)
    columns = {"age": age, "sex": sex, "days": days, "months": -(-days // 30), "death": (death <= leaving) * 1}
    return pd.DataFrame(columns).assign(
        serial=np.arange(n),
        stage="local",
        site=[f"site-{at % 3 + 1}" for at in range(n)],
        diagnosis=(np.datetime64("2003-01-01") + rng.integers(0, 2000, n)).astype(str),
        start=rng.integers(0, 9, n) * (rng.random(n) < 0.5),
    )


def registry(folder, frame, policy=FORGETFUL):
    study = cohort.deal(folder, frame, VARIABLES)
    cells = itertools.product(range(111), range(2000, 2016), ("male", "female"))
    table = pd.DataFrame(cells, columns=["age", "year", "sex"])
    table.assign(rate=rate(table.age, table.sex)).to_csv(folder / "rates.csv", index=False)
    memory = MemoryConsortium(study, policy)
    memory.use_life_table(folder / "rates.csv")
    return study, memory


def by_hand(rows, month, late=False):
    """The estimate and its variance, with each weight from the expected hazard in steps of about an hour."""
    hours = (np.arange(720 * month) + 0.5) / 720 / 12
    hazards = rate(rows.age.to_numpy()[:, None] + hours, rows.sex.to_numpy()[:, None]).reshape(len(rows), month, -1)
    weights = np.exp(np.pad(hazards.mean(axis=2).cumsum(axis=1) / 12, [(0, 0), (1, 0)]))
    estimate, total = 1.0, 0.0
    for at in range(1, month + 1):
        at_risk = ((rows.months >= at) & (rows.start * late < at)).to_numpy()
        dead, risk = weights[at_risk & (rows.months == at) & (rows.death == 1), at], weights[at_risk].sum(axis=0)
        estimate *= 1 - dead.sum() / risk[at] + np.log(risk[at] / risk[at - 1])
        total += (dead**2).sum() / risk[at] ** 2
    return estimate, estimate**2 * total


@needs_r
def test_net_survival_equals_relsurv(tmp_path):
    frame = patients()
    frame.loc[frame.site == "site-3", "death"] = 0
    study, memory = registry(tmp_path, frame)
    got = memory.run("net_survival", formula="Surv(days, death) ~ sex", times=[365, 1000], **PLACED)
    call = FIT + "at <- fit$time %in% c(365, 1000); list(fit$surv[at], (fit$surv * fit$std.err)[at])"
    survival, errors = ask_r(study, {0: call}, R)[0]
    assert [row.survival for row in got.rows] == pytest.approx(survival, abs=3e-4)
    assert [row.std_error for row in got.rows] == pytest.approx(errors, rel=1e-3)
    assert len({each.digest for each in got.life_tables}) == 1 and len(got.life_tables) == 3


def test_a_period_analysis_and_a_standard_equal_the_sums_by_hand(tmp_path):
    _, memory = registry(tmp_path, frame := patients())
    got = memory.run("net_survival", formula="Surv(start, months, death) ~ 1", times=[12, 30], **PLACED)
    for row in got.rows:
        assert (row.survival, row.std_error**2) == pytest.approx(by_hand(frame, int(row.time), True), rel=1e-5)

    got = memory.run("net_survival", formula="Surv(months, death) ~ 1", times=[24], standard="ICSS1", **PLACED)
    bands = [by_hand(rows, 24) for _, rows in frame.groupby(np.digitize(frame.age, [45, 55, 65, 75]))]
    weights = np.array([0.07, 0.12, 0.23, 0.29, 0.29])
    expected = (np.array(bands) * np.transpose([weights, weights**2])).sum(axis=0)
    assert (got.rows[0].survival, got.rows[0].std_error ** 2) == pytest.approx(expected, rel=1e-5)


def test_a_fine_grid_with_delayed_entry_agrees_with_the_months_that_it_holds(tmp_path):
    frame = patients().assign(days=lambda rows: (rows.months * 30.437).round().clip(upper=1200).astype(int))
    frame = frame.assign(serial=(frame.start * 30.437).round().astype(int))
    got = registry(tmp_path, frame)[1].run(
        "net_survival", formula="Surv(serial, days, death) ~ 1", times=[731], **PLACED
    )
    assert got.rows[0].survival == pytest.approx(by_hand(frame, 24, True)[0], abs=2e-3)


def test_the_curve_ends_where_one_very_old_person_would_dominate_it(tmp_path):
    frame = patients()
    frame.loc[0, ["age", "sex", "months", "death"]] = 109, "male", 38, 1
    request = {"formula": "Surv(months, death) ~ sex", "times": [12, 39], **PLACED}
    rows = registry(tmp_path, frame)[1].run("net_survival", **request).rows
    assert [row.survival is None for row in rows] == [False, True, False, False]


def test_a_band_with_a_few_deaths_or_people_cannot_be_read_from_the_standardised_figure(tmp_path):
    frame = patients()
    frame.loc[frame.query("age < 45 and death == 1 and months <= 12").index[2:], "death"] = 0
    memory, request = registry(tmp_path, frame)[1], {"formula": "Surv(months, death) ~ 1", "times": [12, 36], **PLACED}
    rows = memory.run("net_survival", **request, standard=[{"age": 0, "weight": 99}, {"age": 45, "weight": 1}]).rows
    assert [row.survival is None for row in rows] == [True, False]
    assert all(row.survival for row in memory.run("net_survival", **request, standard="ICSS1").rows)
    (tmp_path / "again").mkdir()
    remembering = registry(tmp_path / "again", frame, {})[1]
    assert "estimates" in remembering.run("net_survival", **request, standard="ICSS1").approximate
    narrow = [{"age": age, "weight": 1} for age in (0, frame.age.nlargest(3).min())]
    assert [row.survival for row in memory.run("net_survival", **request, standard=narrow).rows] == [None, None]


def test_a_paper_is_exact_and_one_person_fewer_is_not(tmp_path):
    memory, request = registry(tmp_path, patients(), {})[1], {"times": [12, 30], **PLACED}
    exact = memory.run("net_survival", formula="Surv(months, death) ~ sex", **request)
    standardised = memory.run("net_survival", formula="Surv(months, death) ~ 1", standard="ICSS1", **request)
    assert exact.approximate == standardised.approximate == [] and all(row.survival for row in standardised.rows)
    noisy = memory.run("net_survival", formula="Surv(months, death) ~ sex", where="serial != 17", **request)
    assert "estimates" in noisy.approximate
    for one, other in zip(exact.rows, noisy.rows, strict=True):
        assert 1e-9 < abs(one.survival - other.survival) < 4 * other.std_error
        assert 0.8 < other.std_error / one.std_error < 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"age": "age + 100 * (serial == 17)"}, "no variable|not in the codebook"),
        ({"entry": "age"}, "no date"),
        ({"formula": "Surv(start, death) ~ 1"}, "unit"),
        ({"standard": [{"age": 50, "weight": 1}, {"age": 0, "weight": 1}]}, "rising order"),
        ({}, "no life table"),
    ],
)
def test_what_cannot_be_estimated_says_why(tmp_path, fields, words):
    memory = MemoryConsortium(cohort.deal(tmp_path, patients(90), VARIABLES), FORGETFUL)
    with pytest.raises(smpc.InvalidRequest, match=words):
        memory.run("net_survival", **{"formula": "Surv(months, death) ~ 1", **PLACED} | fields)


def test_a_registry_paper_with_nearly_complete_follow_up_has_exact_curves_and_full_risk_tables(tmp_path):
    frame, rng = patients(3000), np.random.default_rng(5)
    frame["stage"] = rng.choice(["local", "regional", "distant"], len(frame))
    hazard = frame.stage.map({"local": 0.15, "regional": 0.3, "distant": 0.6}) + rate(frame.age, frame.sex)
    days = np.ceil(365 * rng.exponential(1 / hazard.to_numpy(float))).astype(int)
    frame = frame.assign(days=np.minimum(days, 1200), death=(days <= 1200) * 1)
    frame.loc[:2, ["days", "death"]] = [[9, 0], [22, 0], [400, 0]]
    memory, curve = registry(tmp_path, frame, {})[1], {"times": [365, 1095], **PLACED}
    period = {"period": "year(diagnosis) >= 2006"}
    assert not memory.run("table_one", variables=["age", "stage"], by="sex").approximate
    curves = [
        memory.run("net_survival", formula="Surv(days, death) ~ sex", **PLACED),
        memory.run("net_survival", formula="Surv(days, death) ~ stage", **curve),
        memory.run("net_survival", formula="Surv(days, death) ~ period", define=period, **curve),
        memory.run("net_survival", formula="Surv(days, death) ~ 1", standard="ICSS1", **curve),
    ]
    for each in curves:
        assert not each.approximate and all(row.survival for row in each.rows)
        assert all(cell.n_risk or cell.about for cell in each.risk_table)
    assert len(curves[0].rows) > 40
    model = memory.run("excess_hazard", formula="Surv(days, death) ~ sex + stage", intervals=[0, 365, 1095], **PLACED)
    distant = next(each for each in model.coefficients if each.term == "stagedistant")
    assert distant.ratio_low < 4 < distant.ratio_high
