"""Calibration by bins against R by hand, and what keeps a bin from being aimed."""

import numpy as np
import pandas as pd
import pytest

import smpc
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

REQUEST = {"analysis": "glm", "formula": "died ~ age + sex", "family": "binomial", "calibration": True}
BY_HAND = """
bins <- function(formula, edges) {
  fit <- glm(formula, binomial, d, control = list(epsilon = 1e-13))
  bin <- cut(fitted(fit), c(0, edges, 1))
  n <- c(table(bin)); events <- c(tapply(fit$y, bin, sum))
  ends <- mapply(function(x, n) prop.test(x, n, correct = FALSE)$conf.int, events, n)
  list(deciles = unname(quantile(fitted(fit), 1:9 / 10, type = 1)),
       rows = data.frame(n, events, predicted = c(tapply(fitted(fit), bin, mean)), observed = events / n,
                         conf_low = ends[1, ], conf_high = ends[2, ], row.names = NULL))
}
"""


@needs_r
def test_bins_are_near_the_deciles_and_equal_r(study):
    members = MemoryConsortium(study)
    formulas = [REQUEST["formula"], "outcome ~ log(crp) + smoker + factor(year) + age"]
    results = [members.run(**REQUEST | {"formula": each}) for each in formulas]
    edges = [[each.above for each in result.calibration[1:]] for result in results]
    calls = {text: f"bins({text}, c({', '.join(map(str, own))}))" for text, own in zip(formulas, edges, strict=True)}
    answers = list(ask_r(study, calls, BY_HAND).values())
    assert not results[0].approximate
    assert_matches([each.model_dump() for each in results[0].calibration], answers[0]["rows"], 1e-6)
    assert edges[0] == pytest.approx(np.unique(np.ceil(np.array(answers[0]["deciles"]) * 40) / 40), abs=0.026)
    assert members.sites["site-1"].outcomes[0] == "answered"
    second = MemoryConsortium(study, FORGETFUL).run(**REQUEST | {"formula": formulas[1]})
    assert_matches([each.model_dump() for each in second.calibration], answers[1]["rows"], 1e-6)


def test_a_small_study_has_bins_that_are_safe_in_either_class(tmp_path):
    result = MemoryConsortium(cohort.write(tmp_path, sizes=(50, 40, 30)), FORGETFUL).run(**REQUEST)
    assert 1 < len(result.calibration) < 8 and sum(each.n for each in result.calibration) == result.n
    assert min(min(each.events, each.n - each.events) for each in result.calibration) >= 6


def test_a_bin_is_in_the_history_so_a_count_of_nearly_the_same_people_has_noise(study):
    members, rows = MemoryConsortium(study), study.pooled.dropna(subset=["died", "crp"])
    lowest = members.run(**REQUEST | {"formula": "died ~ crp"}).calibration[0]
    one_more = np.sort(rows.crp)[lowest.n : lowest.n + 2].mean()
    probe = {"analysis": "summary", "variables": ["died"], "where": f"crp <= {one_more}"}
    assert members.run(**probe).approximate
    assert not MemoryConsortium(study).run(**probe).approximate


@pytest.mark.parametrize(
    "fields", [{"formula": "died ~ crp", "where": "smoker == 1"}, {"formula": "died ~ crp + smoker"}]
)
def test_a_bins_size_is_a_sum_of_the_flags_that_choose_its_people(study, fields):
    members, crp = MemoryConsortium(study), study.pooled.crp[study.pooled.smoker.notna()]
    fit = members.run(**REQUEST | fields)
    (intercept, slope, *smoking), edge = [each.estimate for each in fit.coefficients], fit.calibration[2].up_to
    high = (np.log(edge / (1 - edge)) - intercept) / slope
    low = high - smoking[0] / slope if smoking else -1
    probe = {"analysis": "table", "rows": "smoker", "where": f"crp > {low} & crp <= {crp[crp > high].min()}"}
    assert not fit.approximate and members.run(**probe).approximate
    assert not MemoryConsortium(study).run(**probe).approximate


def test_a_term_that_can_be_turned_gives_exact_estimates_and_noisy_bins_that_a_repeat_shares(study):
    request = REQUEST | {"formula": "died ~ age + I(log(crp + 0.371))"}
    members, exact = MemoryConsortium(study), MemoryConsortium(study, FORGETFUL).run(**request)
    result = members.run(**request)
    assert result.approximate == ["counts"] and result.calibration == members.run(**request).calibration
    assert result.coefficients[1].estimate == pytest.approx(exact.coefficients[1].estimate)
    gaps = [one.events - other.events for one, other in zip(result.calibration, exact.calibration, strict=True)]
    assert 0 < max(map(abs, gaps)) < 20
    with pytest.raises(smpc.Refused, match="allow_trimming"):
        members.run(**request, allow_trimming=False)


def test_the_bins_of_an_approximate_fit_do_not_add_up_to_its_people(study):
    members, request = MemoryConsortium(study), REQUEST | {"where": "serial != 17"}
    members.run(**REQUEST | {"calibration": False})
    result, exact = members.run(**request), MemoryConsortium(study, FORGETFUL).run(**request)
    assert "estimates" in result.approximate
    totals = [[(each.n, each.events) for each in own.calibration] for own in (result, exact)]
    assert totals[0] != totals[1] and all(each.conf_low < each.observed < each.conf_high for each in result.calibration)


@pytest.mark.parametrize(
    "fields", [{"formula": "sbp ~ age", "family": "gaussian"}, {"weights": "bmi"}, {"formula": "share ~ age"}]
)
def test_it_needs_a_plain_binary_outcome(study, fields):
    with pytest.raises(smpc.InvalidRequest, match="`calibration` is for"):
        MemoryConsortium(study).run(**REQUEST | fields)


def test_the_bins_of_two_measurements_have_noise_since_a_line_less_one_person_would_place_them(study):
    result = MemoryConsortium(study).run(**REQUEST | {"formula": "died ~ age + crp"})
    assert result.approximate == ["counts"]


def _with_a_target(folder, **values):
    """Every tenth person is vaccinated, and far less likely to die. `values` has a serial number and its value."""
    serial = np.arange(1, 361)
    vaccinated = (serial % 10 == 0).astype(int)
    died = np.where(vaccinated, np.isin(serial, [10, 20, 30, 40, 50, 160, 170, 180, 190, 320]), serial % 7 < 6)
    frame = pd.DataFrame({"site": [f"site-{each % 3 + 1}" for each in serial], "serial": serial})
    frame = frame.assign(vaccinated=vaccinated, dose=vaccinated * 9 + serial % 4 / 4, died=died.astype(int))
    for name, (target, value) in values.items():
        frame.loc[frame.serial == target, name] = value
    folder.mkdir()
    variables = {"serial": cohort.number(0, 1000, 0), "vaccinated": cohort.FLAG, "died": cohort.FLAG}
    variables["dose"] = cohort.number(0, 10)
    return MemoryConsortium(cohort.deal(folder, frame, variables))


def test_the_edges_of_an_approximate_answer_do_not_turn_on_one_person(tmp_path):
    """With the target, the vaccinated are a tenth. A true decile would then give them a bin of their own."""
    for value in (0, 1):
        members = _with_a_target(tmp_path / str(value), vaccinated=(300, value))
        assert not members.run("table", rows="vaccinated", where="serial < 300").approximate
        result = members.run(**REQUEST | {"formula": "died ~ vaccinated", "where": "serial <= 300"})
        assert "estimates" in result.approximate and len(result.calibration) == 2


def test_merged_bins_count_as_hidden_values_since_one_person_can_decide_that(tmp_path):
    """Five of the first 15 vaccinated people died, so the target decides whether they have a bin."""
    for value in (0, 1):
        members = _with_a_target(tmp_path / str(value), died=(150, value))
        result = members.run(**REQUEST | {"formula": "died ~ dose", "where": "serial <= 150"})
        assert (result.calibration[0].n < 25) == value and members.sites["site-1"].outcomes == ["suppressed"]
