"""Survival analyses of people with several rows: R's answers, and guards that count people."""

import numpy as np
import pandas as pd
import pytest

import smpc
from protocols.models.survival import at_risk
from tests.conftest import FORGETFUL
from tests.support import cohort, r_survival, registry
from tests.support.cohort import FLAG, category, number
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

VARIABLES = {"id": {"type": "identifier"}, "start": number(0, 60, 0), "stop": number(0, 60, 0), "died": FLAG}
VARIABLES |= {"age": number(), "dose": number(), "arm": category("a", "b"), "visit": number(0, 99, 0)}
SPAN = "Surv(start, stop, died)"


def deal(folder, frame):
    return cohort.deal(folder, frame, VARIABLES, id="id", several_rows=True)


def in_spells(ends, died, every, **columns):
    """Cuts each person's follow-up at the multiples of `every`."""
    frame = pd.DataFrame({"end": ends, "died": died, "every": every, **columns}).rename_axis("id").reset_index()
    frame["site"] = [f"site-{at % 3 + 1}" for at in frame.id]
    frame = frame.loc[frame.index.repeat(-(-frame.end // frame.every))].reset_index(drop=True)
    frame["visit"] = frame.groupby("id").cumcount()
    frame["start"] = frame.visit * frame.every
    frame["stop"] = np.minimum(frame.start + frame.every, frame.end)
    frame["died"] *= frame.stop == frame.end
    frame["dose"] = np.random.default_rng(2).gamma(4, size=len(frame))
    return frame.drop(columns=["end", "every"]).sample(frac=1, random_state=1)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    people = registry.generate()
    arm = np.where(people.treated, "b", "a")
    return deal(tmp_path_factory.mktemp("spells"), in_spells(people.months, people.died, 3, age=people.age, arm=arm))


@needs_r
def test_time_varying_covariates_give_the_answers_of_r(study):
    pooled, by_site = f"{SPAN} ~ age + dose + arm", f"{SPAN} ~ age + dose + strata(site)"
    calls = {
        "pooled": f"describe({pooled}, zph = TRUE)",
        "clustered": f"describe({by_site}, cluster = id)",
        "curve": f"curve({SPAN} ~ arm, c(4, 8))",
    }
    answers, memory = ask_r(study, calls, r_survival.COX + r_survival.CURVES), MemoryConsortium(study, FORGETFUL)
    fit = memory.run("cox", formula=pooled, test_proportional_hazards=True)
    assert_matches(fit.model_dump(), answers["pooled"], 5e-7)
    assert_matches(memory.run("cox", formula=by_site, robust=True).model_dump(), answers["clustered"], 5e-7)
    curve = memory.run("kaplan_meier", formula=f"{SPAN} ~ arm", times=[4, 8]).model_dump()
    assert_matches(curve["rows"], answers["curve"]["rows"], 1e-9)


@needs_r
def test_predictions_and_concordance_from_spells_equal_r(study):
    formula = f"{SPAN} ~ age + dose"
    call = f"""fit <- coxph({formula}, d, eps = 1e-11)
        s <- summary(survfit(fit, data.frame(age = 60, dose = 1)), times = c(4, 8))
        list(c = concordance(fit)$concordance, rows = data.frame(survival = s$surv, std_error = s$std.err))"""
    expected = ask_r(study, {0: call}, "library(survival)")[0]
    options = {"predict": {"age": 60, "dose": 1}, "times": [4, 8], "concordance": True}
    fit = MemoryConsortium(study, FORGETFUL).run("cox", formula=formula, **options)
    assert_matches(fit.model_dump()["predictions"], expected["rows"], 1e-6)
    assert fit.concordance == pytest.approx(expected["c"], abs=7e-4)


def test_cutting_follow_up_into_rows_leaves_the_log_rank_test_as_it_was(study, tmp_path):
    whole = MemoryConsortium(registry.write(tmp_path), FORGETFUL).run(
        "log_rank", formula="Surv(months, died) ~ treated"
    )
    cut = MemoryConsortium(study, FORGETFUL).run("log_rank", formula=f"{SPAN} ~ arm")
    assert cut.statistic == pytest.approx(whole.statistic, rel=1e-9)


@pytest.mark.parametrize("analysis", ["cox", "kaplan_meier", "log_rank"])
def test_rows_that_overlap_or_follow_an_event_are_refused(study, analysis):
    memory = MemoryConsortium(study, FORGETFUL)
    for outcome in ("Surv(stop, died)", "Surv(start, stop, died == 0)"):
        with pytest.raises(smpc.Refused, match="several_rows"):
            memory.run(analysis, formula=f"{outcome} ~ arm")
    assert memory.run(analysis, formula="Surv(stop, died) ~ arm", where="visit == 0")


@pytest.mark.parametrize("analysis", ["cox", "kaplan_meier", "log_rank"])
def test_many_rows_of_three_people_are_no_group(tmp_path, analysis):
    few, rng = np.arange(300) < 3, np.random.default_rng(1)
    ends, died = np.where(few, 50, rng.integers(5, 60, 300)), few | (rng.random(300) < 0.5)
    frame = in_spells(ends, died * 1, np.where(few, 1, 20), age=50, arm=np.where(few, "b", "a"))
    with pytest.raises(smpc.Refused, match="min_count"):
        MemoryConsortium(deal(tmp_path, frame)).run(analysis, formula=f"{SPAN} ~ arm")


def test_a_number_at_risk_is_hidden_if_one_person_left_while_the_rest_began_new_rows(tmp_path):
    ends = np.repeat([5, 10, 15, 25, 40], [30, 30, 1, 30, 30])
    died = np.repeat([1, 0, 0, 1, 0], [30, 30, 1, 30, 30])
    memory = MemoryConsortium(deal(tmp_path, in_spells(ends, died, 3, age=50, arm="a")))
    rows = memory.run("kaplan_meier", formula=f"{SPAN} ~ 1", times=[12, 20]).rows
    assert [row.n_risk for row in rows] == [61, None]
    assert "counts" in memory.run("kaplan_meier", formula=f"{SPAN} ~ 1", times=[21]).approximate


def test_people_at_risk_at_two_times_are_counted_once(monkeypatch):
    monkeypatch.setattr(at_risk, "_PEOPLE_AT_ONCE", 7)
    rng = np.random.default_rng(1)
    persons, lines = np.repeat(np.arange(40), 3), rng.integers(0, 2, 120)
    cuts = np.sort(rng.integers(0, 6, (40, 6)), axis=1)
    first, last = cuts[:, ::2].ravel(), cuts[:, 1::2].ravel()
    at_risk._add_people_at_both(found := np.zeros((3, 6, 6)), lines, first, last, persons)
    for line, a, b in np.ndindex(found.shape):
        one, other = (set(persons[(lines == line) & ((first < at) & (at <= last) | (at == 0))]) for at in (a, b))
        assert found[line, a, b] == len(one & other)
