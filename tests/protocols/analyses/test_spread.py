"""A stranger among people who share a value, whose own the mean and SD would give."""

import numpy as np
import pytest

import smpc
from tests.support import cohort
from tests.support.history import VARIABLES, mean, people
from tests.support.memory import MemoryConsortium

STRANGER = "(serial <= {0} & x == 50.1) | serial == 200"
OPEN = {"check_differencing": False}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    frame = people()
    frame = frame.assign(x=frame.x.where(frame.serial > 60, 50.1), z=1e9 + frame.z.where(frame.serial > 60, 0) / 1000)
    return cohort.deal(tmp_path_factory.mktemp("spread"), frame, VARIABLES)


@pytest.mark.parametrize("tied", [5, 9, 60])
@pytest.mark.parametrize("variable", ["x", "z", "ifelse(serial < 250, x, y)"])
def test_a_stranger_among_tied_people_is_refused(study, variable, tied):
    members = MemoryConsortium(study)
    with pytest.raises(smpc.Refused, match="max_dominance"):
        mean(members, variable, STRANGER.format(tied))
    assert all(label.startswith(("verdict", "masked")) for label, _ in members.openings)


@pytest.mark.parametrize("family", ["gaussian", "Gamma"])
@pytest.mark.parametrize(
    ("formula", "where"),
    [
        ("x ~ 1", STRANGER.format(5)),
        ("x ~ sqrt(sqrt(serial))", STRANGER.format(60)),
        ("I(ceiling(serial/60) * y - y + 5) ~ 1", "serial > 55 & serial <= 61"),
    ],
)
def test_nor_does_a_model_give_the_strangers_value(study, family, formula, where):
    with pytest.raises((smpc.Refused, smpc.FitError, smpc.InvalidRequest)):
        MemoryConsortium(study).run("glm", formula=formula, family=family, where=where)


def test_an_outcome_can_help_to_choose_the_people_of_a_model(study):
    fit = MemoryConsortium(study, OPEN).run("glm", formula="y ~ 1", where="y > 55 | ill == 1")
    assert fit.coefficients[0].estimate == pytest.approx(study.pooled.query("y > 55 | ill == 1").y.mean())


def test_a_group_with_a_stranger_is_hidden(study):
    rows = mean(MemoryConsortium(study), by=f"I({STRANGER.format(30)})").rows
    assert [row.mean for row in rows] == [None, None]


def test_people_who_all_share_a_value_have_a_mean(study):
    (row,) = mean(MemoryConsortium(study, OPEN), where="(serial <= 6 & x > 0) | (serial == 9 & y > 0)").rows
    assert (row.n, row.mean, row.sd) == (7, 50.1, 0)


@pytest.mark.parametrize("several_rows", [False, True])
def test_the_verdict_is_that_of_the_pooled_rows(tmp_path, several_rows):
    rng, frame = np.random.default_rng(3), people(360)
    frame = frame.assign(x=100 + rng.lognormal(0, 1.2, len(frame)).round(3), serial=(frame.serial - 1) // 9)
    if several_rows:
        frame = frame.loc[frame.index.repeat(rng.integers(1, 3, len(frame)))].reset_index(drop=True)
        frame = frame.assign(x=(frame.x + rng.random(len(frame))).round(3))
    settings = {"id": "person", "several_rows": True} if several_rows else {}
    members, verdicts = MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES, **settings), OPEN), []
    for serial, own in list(frame.groupby("serial"))[:16]:
        parts = ((own.x - own.x.mean()) ** 2).groupby(own.person).sum()
        verdicts.append(((parts / parts.sum()) ** 2).sum() > (0.9 * (1 - 1 / len(own))) ** 2)
        if verdicts[-1]:
            with pytest.raises(smpc.Refused, match="spread"):
                mean(members, where=f"serial == {serial} | y < 0")
        else:
            assert mean(members, where=f"serial == {serial} | y < 0").rows[0].sd == pytest.approx(own.x.std())
    assert 0 < sum(verdicts) < len(verdicts) / 2


def test_the_other_measurement_of_a_pair_cannot_choose_a_stranger(study):
    with pytest.raises(smpc.Refused, match="max_dominance"):
        MemoryConsortium(study).run("t_test", variable="x", paired_with=f"ifelse({STRANGER.format(60)}, y, NA)")


@pytest.mark.parametrize(
    ("arm", "where"),
    [(f"I({STRANGER.format(60)})", None), ("ill", f"ill != {people().ill[199]} | {STRANGER.format(60)}")],
)
def test_nor_does_a_table_of_balance_give_the_strangers_value(study, arm, where):
    with pytest.raises(smpc.Refused, match="spread of a covariate"):
        MemoryConsortium(study).run("propensity", treatment=f"{arm} ~ x", formula="y", where=where, estimand="ATT")


def test_a_compound_condition_can_choose_the_people_of_a_table_of_balance(study):
    fit = MemoryConsortium(study).run("propensity", treatment="ill ~ x", formula="y", where="x > 50 | group == 'a'")
    assert not fit.approximate
    treated = study.pooled.query("(x > 50 | group == 'a') & ill == 1")
    assert fit.balance[0].mean_treated == pytest.approx(treated.x.mean())


@pytest.mark.parametrize("term", ["I(y * (1 + ceiling(serial/16)/1000))", "y:I(1 + ceiling(serial/16)/1000)"])
def test_a_term_cannot_copy_the_outcome_for_all_but_a_stranger(study, term):
    with pytest.raises((smpc.Refused, smpc.FitError)):
        MemoryConsortium(study, OPEN).run("glm", formula=f"y ~ {term} + sqrt(serial)", where="serial <= 17")


@pytest.mark.parametrize(
    ("formula", "where"),
    [("x ~ 1", "{0}"), ("x ~ I({0})", ""), ("x ~ I({0}) + I(2 * x):I(as.numeric(!({0})))", "")],
)
def test_a_stranger_in_a_model_or_a_level_is_refused_before_noise_could_share_out_their_residual(study, formula, where):
    members, inside = MemoryConsortium(study), STRANGER.format(5)
    with pytest.raises(smpc.Refused, match="spread of x"):
        members.run("glm", formula=formula.format(inside), where=where.format(inside) or None, robust=True)
    assert all(label.startswith(("verdict", "masked")) for label, _ in members.openings)


def test_a_change_can_be_fitted_on_its_baseline_in_each_group(study):
    assert not MemoryConsortium(study).run("glm", formula="I(y - x) ~ x * ill").approximate


AIMED = "ill * (1 + pmax(serial, 102) - 2 * pmax(serial, 103) + pmax(serial, 104))"
KINKED = "y * pmax(serial, 150)"


@pytest.mark.parametrize(
    "measure", [AIMED, "ill * pmax(serial, 299)", "ill * (1 + (group == 'a') * pmax(serial, 294))", "y * pmin(x, 24)"]
)
@pytest.mark.parametrize("analysis", ["summary", "correlation", "glm"])
def test_kinks_cannot_give_one_person_a_value_of_their_own(study, analysis, measure):
    fields = {"formula": f"I({measure}) ~ 1"} if analysis == "glm" else {"variables": [measure, "serial"]}
    with pytest.raises(smpc.Refused):
        MemoryConsortium(study).run(analysis, **fields)


def test_a_formula_for_kidney_function_and_a_relative_change_are_ordinary(study):
    members, rows = MemoryConsortium(study), study.pooled
    knee = "ifelse(ill == 1, 45, 55)"
    (row,) = mean(members, f"142 * pmin(y/{knee}, 1)^-0.3 * pmax(y/{knee}, 1)^-1.2 * 0.9938^x").rows
    ratio = rows.y / np.where(rows.ill, 45, 55)
    assert row.mean == pytest.approx((142 * ratio ** np.where(ratio < 1, -0.3, -1.2) * 0.9938**rows.x).mean(), rel=0.03)
    fit = MemoryConsortium(study).run("glm", formula="I((y - x)/x) ~ 1")
    assert fit.coefficients[0].estimate == pytest.approx(((rows.y - rows.x) / rows.x).mean())


@pytest.mark.parametrize(
    ("analysis", "fields", "outcome"),
    [
        ("summary", {"variables": [KINKED]}, "suppressed"),
        ("correlation", {"variables": [KINKED, "z - y"]}, "suppressed"),
        ("glm", {"formula": f"I({KINKED}) ~ 1"}, "suppressed"),
        ("summary", {"variables": ["x * y", "x - y", "pmin(x, 60)"]}, "approximate"),
        ("glm", {"formula": "I(y - x) ~ x * ill"}, "approximate"),
    ],
)
def test_a_measure_that_can_be_aimed_is_charged_as_a_compound_condition_is(study, analysis, fields, outcome):
    members = MemoryConsortium(study)
    mean(members, "y")
    assert members.run(analysis, where="serial != 5", **fields).approximate
    assert members.sites["site-1"].outcomes[-1] == outcome
