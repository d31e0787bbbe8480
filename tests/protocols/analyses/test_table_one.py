"""The baseline table against R, and how it hides what is too small."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact

import smpc
from protocols.descriptive.ranks.search import PATH
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.cheating import Run
from tests.support.descriptive import has_no_exact_answer, refusal
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

NUMBERS = ["age", "bmi", "crp", "stamp"]
CATEGORIES = ["sex", "smoker", "region", "sbp >= 140", "cut(years, c(0, 3, 8, 30))"]
DESCRIBE = """
describe <- function(x, by, equal) {
  x <- x[!is.na(by)]; by <- factor(by[!is.na(by)])
  columns <- unname(c(split(x, by), list(x)))
  if (is.factor(x)) {
    rows <- do.call(c, lapply(levels(x), function(level) lapply(columns, function(x) {
      list(level = level, n = sum(x %in% level), percent = 100 * mean(x == level, na.rm = TRUE),
           missing = sum(is.na(x)))
    })))
    test <- chisq.test(x, by)
  } else {
    rows <- lapply(columns, function(x) {
      q <- unname(quantile(x, na.rm = TRUE))
      list(n = sum(!is.na(x)), missing = sum(is.na(x)), mean = mean(x, na.rm = TRUE), sd = sd(x, na.rm = TRUE),
           q1 = q[2], median = q[3], q3 = q[4])
    })
    x <- x - min(x, na.rm = TRUE)
    test <- if (nlevels(by) == 2) t.test(x ~ by, var.equal = equal) else oneway.test(x ~ by, var.equal = equal)
  }
  list(rows = rows, test = list(statistic = test$statistic[[1]], df = test$parameter[[1]], p_value = test$p.value))
}
"""


def rows_of(result, variable):
    return [row for row in result.rows if row.variable == variable]


@needs_r
def test_every_figure_matches_r(consortium, study):
    designs = {"outcome": False, "died": True, "cut(year, c(2000, 2009, 2014, 2030))": False}
    designs["cut(trials, c(0, 9, 14, 50))"] = True
    calls = {
        (by, name): f"with(d, describe({name if name in NUMBERS else f'factor({name})'}, {by}, {str(equal).upper()}))"
        for by, equal in designs.items()
        for name in NUMBERS + CATEGORIES
    }
    expected = ask_r(study, calls, DESCRIBE)
    for by, equal in designs.items():
        result = consortium.table_one(NUMBERS + CATEGORIES, by, equal_variance=equal)
        for name, test in zip(NUMBERS + CATEGORIES, result.tests, strict=True):
            got = {"rows": [row.model_dump() for row in rows_of(result, name)], "test": test.model_dump()}
            assert_matches(got, expected[by, name], at=f"{name} by {by}")


def test_without_groups_or_medians(consortium, study):
    result = consortium.table_one(["age", "bmi", "sex"], medians="bmi")
    age, bmi, female, _ = result.rows
    assert (result.tests, [(each.group, each.n) for each in result.groups]) == ([], [(None, len(study.pooled))])
    assert (age.median, bmi.median) == (None, study.pooled.bmi.median())
    assert f"{female.n} ({female.percent:.1f}%)" in repr(result) and repr(result).count("Median") == 1
    assert len(consortium.table_one("sex").rows) == 2
    assert [row.median for row in consortium.table_one("age", "sex", medians=[]).rows] == [None] * 3


def test_an_empty_group_does_not_stop_the_tests(consortium, study):
    result = consortium.table_one(["age", "sex", "stage"], "stage")
    assert [each.n for each in result.groups] == [0, *study.pooled.groupby("stage").size(), study.pooled.stage.count()]
    assert [(each.variable, each.df) for each in result.tests] == [("age", 2), ("sex", 2)]


@pytest.fixture
def memory(tmp_path):
    """Three people are in arm c, two have a rare disease, and three a measurement of `scarce`."""
    serial = np.arange(243)
    frame = pd.DataFrame(
        {
            "site": [f"site-{at % 3}" for at in serial],
            "serial": serial,
            "arm": ["a"] * 120 + ["b"] * 120 + ["c"] * 3,
            "half": (serial >= 120).astype(int),
            "body weight": np.random.default_rng(1).normal(70, 9, 243),
            "scarce": np.where(serial < 3, 1.5, np.nan),
            "wealth": np.where(serial == 7, 1e9, 100.0 + serial),
            "rare": (serial < 2).astype(int),
            "uncommon": (serial < 6).astype(int),
            "patchy": np.where(serial == 15, np.nan, serial % 2),
        }
    )
    variables = dict.fromkeys(["serial", "body weight", "scarce", "wealth"], cohort.number())
    variables |= dict.fromkeys(["half", "rare", "uncommon", "patchy"], cohort.FLAG) | {"arm": cohort.category(*"abc")}
    return MemoryConsortium(cohort.deal(tmp_path, frame, variables))


def test_small_cells_are_hidden_and_the_rest_is_shown(memory):
    fields = {"variables": ["body weight", "scarce", "wealth", "rare", "uncommon", "patchy"], "by": "half"}
    draft = fields | {"variables": fields["variables"][::-1][:-1]}
    memory.approve([{"analysis": "table_one", **each} for each in (fields, draft)])
    result = memory.run("table_one", **fields)
    assert all(row.median for row in rows_of(result, "body weight"))
    for name in ("scarce", "wealth", "rare"):
        assert {(row.n, row.mean, row.median, row.percent) for row in rows_of(result, name)} == {(None,) * 4}
    assert [row.missing for row in rows_of(result, "patchy")[:3]] == [
        1,
        0,
        1,
    ]  # each is a column's n less the variable's
    tests = {each.variable: each for each in result.tests}
    assert [name for name, test in tests.items() if test.p_value is None] == ["scarce", "wealth", "rare", "uncommon"]

    assert all(label.startswith(("verdict: ", "masked", PATH)) for label, _ in memory.openings)
    assert len(memory.sites["site-0"].history.records()) == 1
    assert memory.sites["site-0"].outcomes == ["suppressed"]
    rows = result.model_dump()["rows"]
    assert_matches(memory.run("table_one", **fields).model_dump()["rows"], rows)
    next_draft = memory.run("table_one", **draft)
    assert rows_of(next_draft, "patchy") == rows_of(result, "patchy")


def test_empty_cells_are_shown_when_no_cell_is_small(memory):
    (test, _) = memory.run("table_one", variables=["uncommon", "body weight"], by="half").tests
    assert test.p_value == pytest.approx(fisher_exact([[114, 123], [6, 0]]).pvalue)


def traits(folder, target):
    """Only the first person can have any of the traits, so each variable asks one question about them."""
    serial = np.arange(90)
    columns = {f"t{at}": np.where(serial == 0, has, 0) for at, has in enumerate(target)}
    frame = pd.DataFrame({"site": [f"site-{at % 3}" for at in serial], "half": serial // 45, **columns})
    folder.mkdir()
    return MemoryConsortium(cohort.deal(folder, frame, dict.fromkeys(["half", *columns], cohort.FLAG)))


@pytest.mark.parametrize(
    ("analysis", "pattern", "by"),
    [("table_one", "t{}", None), ("table_one", "t{} > 0", "half"), ("summary", "t{}", "half")],
)
def test_many_variables_tell_one_bit_about_a_person(tmp_path, analysis, pattern, by):
    def answer(*target):
        members = traits(tmp_path / "".join(map(str, target)), target)
        result = members.run(analysis, variables=[pattern.format(at) for at in range(4)], by=by)
        return result.model_dump(exclude={"job"}), [(values == 0).tolist() for _, values in members.openings]

    assert answer(1, 0, 0, 0) == answer(0, 1, 1, 0) != answer(0, 0, 0, 0)


def test_bands_that_miss_a_person_tell_one_bit(tmp_path):
    variables = [f"cut(t{at}, c(-1, 0.5))" for at in range(3)]
    messages = {
        str(refusal(traits(tmp_path / str(at), target).run, "table_one", variables=variables))
        for at, target in enumerate([(1, 0, 0), (0, 1, 1)])
    }
    assert len(messages) == 1
    assert traits(tmp_path / "none", (0, 0, 0)).run("table_one", variables=variables).rows[0].n == 90


@pytest.mark.usefixtures("seeded_noise")
def test_a_small_group_and_its_cover_are_hidden_in_every_row(memory):
    result = memory.run("table_one", variables=["body weight", "patchy"], by="arm")
    # Exact counts would show the column of the one person who lacks `patchy`.
    assert result.approximate
    assert [each.n is None for each in result.groups] == [False, True, True, False]
    assert result.groups[3].n - result.groups[0].n == pytest.approx(123, abs=30)
    for row in result.rows:
        if row.group in ("b", "c"):
            assert row.model_dump(exclude_none=True).keys() <= {"variable", "level", "group", "missing"}
            assert not row.missing  # a zero follows from the other columns
    assert not memory.run("table_one", variables="body weight", by="arm").approximate
    assert has_no_exact_answer(memory.run, "quantiles", variable="body weight", where="arm == 'b'")


def test_quartiles_enter_the_history(memory):
    table = memory.run("table_one", variables="body weight", by="half")
    for where in ("serial != 130", "half == 1 & serial != 130"):
        assert has_no_exact_answer(memory.run, "quantiles", variable="body weight", probs=0.5, where=where)
    assert memory.run("quantiles", variable="body weight", probs=0.5).rows[0].value == table.rows[-1].median


def test_two_cuts_of_one_variable_cannot_isolate_anyones_other_value(memory):
    variables = ["serial > 50", "serial > 51"]
    assert has_no_exact_answer(memory.run, "table_one", variables=variables, by="half")
    assert memory.run("table_one", variables=["serial", "serial > 50", "serial > 150"], by="patchy").rows[-1].n == 92


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"variables": ["diagnosed"]}, "is a date"),
        ({"variables": ["1"]}, "a constant"),
        ({"variables": ["sex"], "by": "sex"}, "holds only `by`"),
        ({"variables": ["age", "sex"], "medians": ["sex"]}, "not one of the numbers"),
        ({"variables": ["bmi"], "by": "bmi > 30 | smoker == 1"}, "Set `medians`"),
    ],
)
def test_bad_requests(consortium, fields, message):
    with pytest.raises(smpc.InvalidRequest, match=message):
        consortium.table_one(**fields)


@pytest.mark.parametrize(("numbers", "hops"), [(["age", "bmi"], 30), (["age", "bmi", "crp", "years"], 75)])
def test_all_variables_share_their_hops(study, numbers, hops):
    request = {"analysis": "table_one", "variables": [*numbers, "stage"], "by": "sex"}
    run = Run().ask(MemoryConsortium(study, FORGETFUL), request)
    medians = [row.median for row in run.result.rows if row.group is None and row.level is None]
    assert medians == pytest.approx(study.pooled.dropna(subset="sex")[numbers].median().tolist(), rel=1e-13)
    assert run.hops <= hops
