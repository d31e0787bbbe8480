"""Known ways of reading one person's value, rewritten with the functions of the grammar and with `define`."""

import pandas as pd
import pytest

import smpc
from tests.support import cohort
from tests.support.history import VARIABLES, exact, mean, noisy, people
from tests.support.memory import MemoryConsortium

BOUNDED = {name: cohort.number(0, 100, 3) for name in ("x", "y", "z", "patchy")} | {
    "serial": cohort.number(1, 400, 0),
    "wealth": cohort.number(),
    "months": cohort.number(0, 30, 0),
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    frame = people()
    frame = frame.assign(wealth=frame.z.where(frame.serial != 20, 1e7), months=1 + frame.serial * 7 % 24)
    return cohort.deal(tmp_path_factory.mktemp("probes"), frame, VARIABLES | BOUNDED)


@pytest.fixture
def members(study):
    return MemoryConsortium(study)


def gives_nothing_exact(members, analysis, **fields):
    try:
        return "estimates" in members.run(analysis, **fields).approximate
    except (smpc.Refused, smpc.DataError):
        return True


@pytest.mark.parametrize(
    "where",
    [
        *("!target", "ifelse(serial == 20, 0, 1) == 1", "abs(serial - 20) > 0.5", "pmin(abs(serial - 20), 1) == 1"),
        *("floor(serial/20) != ceiling(serial/20) | serial > 20", "exp(-(serial - 20)^2) < 0.5", "serial %% 381 != 20"),
        *("complete.cases(ifelse(target, NA, z))", "!is.na(na_if(serial, 20))", "!is.na(factor(target, FALSE))"),
        *("ifelse(target, 'in', 'out') == 'out'", "case_when(target ~ FALSE, TRUE ~ TRUE)", "!isTRUE(target)"),
        "as.integer(interaction(target, group)) %in% c(1, 3, 5)",
    ],
)
def test_everyone_but_one(members, where):
    exact(mean(members))
    noisy(mean(members, where=where, define={"target": "serial == 20"}))


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize(
    "where",
    [
        *("ifelse(target, ill != {0}, TRUE)", "pmin(target, ill == {0}) == 0", "target + (ill == {0}) < 2"),
        "!is.na(ifelse(target & ill == {0}, NA, z))",
        pytest.param("abs(serial - 20) + abs(ill - {0}) > 0.5", marks=pytest.mark.long),
        "round(abs(serial - 20) + abs(ill - {0})) != 0",
    ],
)
def test_the_verdict_does_not_turn_on_one_persons_value(members, where, value):
    exact(members.run("table", rows="ill"))
    noisy(mean(members, where=where.format(value), define={"target": "serial == 20"}))


@pytest.mark.parametrize(
    "term",
    [
        *("pmin(serial, {0})", "pmax(serial - {0}, 0)", "abs(serial - {0})", "ifelse(serial > {0}, x, z)"),
        *("floor((serial + 600 - {0})/600)", "round(serial/(2 * {0} + 1))", "I(serial %/% ({0} + 1))"),
        *("sqrt((serial - {0}.5)^2)", "I(1/(1 + exp(serial - {0}.5)))", "I(z + (serial > {0}))"),
        *("as.integer(cut(serial, c(0, {0}, 400)))", "exp(0.5 * log((serial - {0}.5)^2))"),
    ],
)
@pytest.mark.parametrize(
    ("analysis", "left"), [("glm", "y"), pytest.param("cox", "Surv(months, ill)", marks=pytest.mark.long)]
)
def test_terms_that_differ_in_one_person(members, analysis, left, term):
    model = {"formula": f"{left} ~ u" + " + strata(site)" * (analysis == "cox")}
    if not gives_nothing_exact(members, analysis, **model, define={"u": term.format(160)}):
        assert gives_nothing_exact(members, analysis, **model, define={"u": term.format(161)})


@pytest.mark.parametrize(
    "measure",
    ["y * (serial > {0})", "ill == 1 & serial > {0}", "y * pmin(serial, {0})", "ifelse(serial > {0}, y, 0)"],
)
def test_measures_that_differ_in_one_person(members, measure):
    exact(mean(members, measure.format(160)))
    noisy(mean(members, measure.format(161)))


@pytest.mark.parametrize(
    "measure",
    [
        *("wealth + 1e9", "x + 1e-9 * wealth", "ifelse(serial == 20, y, 5)", "pmax(wealth, 1e6)", "exp(wealth/1e9)"),
        *("ifelse(serial > 19, ifelse(serial < 21, y, 5), 5)", "y * (serial - 20)/(serial - 20 + 1e-9)"),
        "ifelse(serial < 100, wealth, 1e9)",
    ],
)
@pytest.mark.parametrize("analysis", ["summary", "correlation"])
def test_a_measure_cannot_hide_one_person_among_constants(members, analysis, measure):
    with pytest.raises(smpc.Refused):
        members.run(analysis, variables=[measure, "z"])
    assert all(label.startswith(("verdict", "masked")) for label, _ in members.openings)


@pytest.mark.parametrize(
    "variable", ["y + 1000 * serial", "ill - serial", "ill * serial", "ifelse(x > 75, 50, x)", "abs(x - 50)", "x %% 10"]
)
def test_a_quantile_cannot_name_its_person(members, variable):
    for request in ({"variable": variable}, {"variable": "z", "where": f"z > median({variable})"}):
        with pytest.raises(smpc.InvalidRequest, match="tell whose"):
            members.run("quantiles", **request)


def test_the_quantile_of_a_ratio_has_too_few_digits_to_tell_its_factors(members):
    request = {"analysis": "quantiles", "variable": "y/serial", "probs": [0.5], "where": "serial <= 299"}
    result = members.run(**request)
    steps = 1000 * 514 * result.rows[0].value  # three digits, and a noisy median moves in steps of 1/514 of a rank
    assert result.approximate and steps == pytest.approx(round(steps), abs=1e-6)
    members.approve([request])
    frame = people().query("serial <= 299")
    assert exact(members.run(**request)).rows[0].value == pytest.approx((frame.y / frame.serial).median())


def test_a_median_time_cannot_name_its_person(study):
    members = MemoryConsortium(study, {"check_differencing": False})
    assert members.run("kaplan_meier", formula="Surv(ill + 2 * serial) ~ 1", times=[100]).groups[0].median is None


def test_constants_are_releases_like_any_other(members):
    exact(members.run("glm", formula="y ~ I(z - mean(x))"))
    noisy(mean(members, where="serial != 20"))
    second = members.run("glm", formula="patchy ~ I(serial - mean(x))", where="serial != 20")
    assert "estimates" in second.approximate
    assert float(second.constants["mean(x)"]) != pytest.approx(people().query("serial != 20").x.mean(), rel=1e-9)
    with pytest.raises(smpc.Refused, match="max_dominance"):
        members.run("glm", formula="y ~ I(z - mean(wealth))")
    assert "constants" not in dict(members.openings)


@pytest.mark.parametrize(
    ("inner", "outcome"),
    [("ifelse(serial == 21, NA, x)", "suppressed"), ("x - patchy", "approximate"), ("x", "answered")],
)
def test_a_constant_with_noise_counts_against_the_budget(members, inner, outcome):
    exact(mean(members))
    members.run("summary", variables=["z"], where=f"mean({inner}) > -1000")
    assert {site.outcomes[-1] for site in members.sites.values()} == {outcome}


def test_a_request_gives_one_verdict_on_its_constants(members):
    exact(mean(members))
    where = "mean(ifelse(serial == 21, NA, x)) > 0 & median(y) > 0"
    assert float(members.run("summary", variables=["z"], where=where).constants["median(y)"]) != people().y.median()


@pytest.mark.parametrize("variable", ["(serial - 14.5)^-1", "(x - 50)^2", "1/(50 - x)", "log(abs(x - 50))"])
def test_a_function_that_turns_has_no_ranks(members, variable):
    with pytest.raises(smpc.InvalidRequest, match="rising or falling"):
        members.run("rank_test", variable=variable, by="ill")


@pytest.mark.parametrize("variable", ["serial * 1.09e307", "serial + 1e17", "log(serial) + 1e14", "exp(50 * serial)"])
def test_ties_that_rounding_or_overflow_makes_are_not_exact(members, variable):
    assert gives_nothing_exact(members, "rank_test", variable=variable, by="ill")


@pytest.mark.parametrize("variable", ["log(x + 1)", "sqrt(x)", "100 - x", "1/(x + 1)", "(x + 1)^2", "pmin(x, 60)"])
def test_rising_and_falling_functions_have_exact_medians(members, study, variable):
    x = study.pooled.x
    expected = pd.eval(variable.replace("^", "**")) if "pmin" not in variable else x.clip(upper=60)
    result = members.run("quantiles", variable=variable, probs=[0.5])
    assert not result.approximate
    assert result.rows[0].value == pytest.approx(expected.median())


@pytest.mark.parametrize(
    "measure",
    [
        *("ceiling(serial/16)^(x/1000)", "ceiling(x * (serial/17)^100/30)", "ceiling(serial/16) * x - x + 5"),
        *("(ceiling(serial/16) * x + y)/(x + y)", "round((ceiling(serial/16) * x + y)/(x + y), 9)"),
        *("(pmax(serial, 16) * x + y)/(16 * x + y)", "(ceiling((serial + z/1e4)/16.5) * x + y)/(x + y)"),
    ],
)
def test_a_measure_that_is_constant_for_all_but_one_is_refused(members, measure):
    """Noise would not help, since the weights cancel between its mean and its spread."""
    with pytest.raises((smpc.Refused, smpc.InvalidRequest)):
        mean(members, measure, where="serial <= 17")


@pytest.mark.parametrize("measure", ["round(x/y, 1)", "pmin(x * y, 4000)", "pmin(x, 50) * y", "x * y - z * y + 5"])
def test_ordinary_measures_of_several_variables_have_means(members, study, measure):
    assert mean(members, measure).rows[0].n == pytest.approx(len(study.pooled), abs=15)


@pytest.mark.parametrize(
    ("terms", "aimed"),
    [
        *((each, True) for each in ("I((serial - 298.4)^2)", "I(x + 0.31 * y)", "x + offset(serial/99)")),
        *((each, False) for each in ("I(x/25) + y", "x + I(x^2) + log(y + 1)")),
    ],
)
def test_an_order_of_risks_that_can_be_aimed_has_no_exact_concordance(members, terms, aimed):
    fit = members.run("glm", formula=f"ill ~ {terms}", family="binomial", concordance=True)
    assert bool(fit.approximate) == aimed
