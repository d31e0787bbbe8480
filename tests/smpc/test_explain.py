"""`explain` says what the analyses really open."""

import tomllib

import numpy as np
import pandas as pd
import pytest
import tomli_w

import smpc
from protocols.runtime import registry
from smpc import demo_data
from tests.protocols.analyses.test_several_rows import consortium_of, visits
from tests.support import cohort, linkage
from tests.support.analyst import InMemory, awkward_study, demo_study, linked

# Verdicts and masks depend on the data. Of the other labels, only these may be listed and then not opened.
IN_SECRET = {"aliased columns", "Newton's step", "errors and tests"}
ONLY_SOMETIMES = {
    "glm": IN_SECRET | {"pooled count", "dispersion, likelihood, robust variances"},
    "propensity": IN_SECRET | {"dispersion, likelihood, robust variances"},
    "gee": IN_SECRET | {"pooled count"},
    "mixed": IN_SECRET | {"pooled count", "estimates, with noise"},
    "cox": IN_SECRET,
    "fine_gray": IN_SECRET,
    **dict.fromkeys(("parametric_survival", "excess_hazard"), frozenset({"aliased columns", "pooled count"})),
}
COX = {"analysis": "cox", "formula": "Surv(days, died) ~ age + sex"}
VARIANTS = [
    COX | {"ties": "breslow"},
    COX | {"robust": True, "test_proportional_hazards": True},
    COX | {"weights": "bmi", "formula": "Surv(days, died) ~ age + strata(site)"},
    {"analysis": "glm", "formula": "visits ~ age + strata(site)", "family": "negative_binomial", "robust": True},
    {"analysis": "glm", "formula": "died ~ age + odd + region", "family": "binomial", "where": 'odd != "rare"'},
    {"analysis": "summary", "variables": ["crp"], "by": "odd"},
    {"analysis": "quantiles", "variable": "bmi", "by": "odd", "probs": [0.02, 0.5]},
    {"analysis": "table_one", "variables": ["age", "odd"], "by": "sex", "medians": []},
    {"analysis": "meta_analysis", "formula": "Surv(days, died) ~ age", "term": "age"},
]
POLICY = demo_data.POLICY | {"check_differencing": False}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """With follow-up in whole years, since a survival analysis costs by the times that the codebook allows."""
    study = demo_study(tmp_path_factory.mktemp("demo"))
    codebook = tomllib.loads(study.codebook.read_text())
    codebook["variables"]["years"] |= {"decimals": 0, "max": 17}
    study.codebook.write_text(tomli_w.dumps(codebook))
    for file in study.files:
        (rows := pd.read_csv(file)).assign(years=rows.years.astype(int) + 1).to_csv(file, index=False)
    return InMemory(study, POLICY)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return awkward_study(tmp_path_factory.mktemp("awkward"))


def assert_explained(consortium, request):
    told = set(consortium.explain(request).labels)
    result = consortium.run(request)
    opened = {label for label, _ in consortium.memory.openings}
    assert opened <= told
    values = {label for label in told - opened if not label.startswith(("verdict", "masked"))}
    if "strata(site)" in request.get("formula", ""):  # ties are then each site's own affair
        values.discard("tie sizes, shuffled")
    values.discard("dependent sets")  # only where the history needs its secret test
    assert values <= ONLY_SOMETIMES.get(request["analysis"], set())
    return result


@pytest.mark.parametrize(
    "analysis", [pytest.param(each, marks=[pytest.mark.long] * (each == "cohort")) for each in registry.NAMES]
)
def test_the_examples_open_what_is_told(demo, analysis):
    examples = registry.analysis_type(analysis).examples
    assert examples
    for example in examples:
        result = assert_explained(demo, {"analysis": analysis, **example})
    assert not set(result.to_dict()) & set(dir(smpc.Result)), "a method hides a field"


def test_options_open_what_is_told(awkward):
    consortium = InMemory(awkward, POLICY)
    for request in VARIANTS:
        assert_explained(consortium, request)


@pytest.mark.parametrize("model", [{"analysis": "glm", "formula": "sbp ~ age + bmi"}, COX], ids=["glm", "cox"])
def test_imputation_opens_what_is_told(awkward, model):
    consortium = InMemory(awkward, POLICY)
    request = model | {"formula": model["formula"] + " + smoker", "impute": {"m": 5}}
    assert consortium.run(request).imputation.variables
    assert {label for label, _ in consortium.memory.openings} <= set(consortium.explain(request).labels)


@pytest.mark.parametrize("settings", [{}, {"scoring": linkage.SCORING}], ids=["rules", "scores"])
def test_a_cohort_opens_what_is_told(tmp_path, settings):
    assert_explained(linked(tmp_path, **settings), {"analysis": "cohort", **linkage.TABLE})


def test_a_secret_check_of_leverage_opens_what_is_told(tmp_path):
    """One person is extreme within their own site, which so cannot clear them alone."""
    rng, site = np.random.default_rng(3), cohort.sites(60, 60, 60)
    frame = pd.DataFrame({"site": site, "y": rng.normal(size=180), "x": rng.normal(size=180)})
    frame.loc[frame.site == "site-1", "x"] *= 0.01
    frame.loc[0, "x"] = 1
    consortium = InMemory(cohort.deal(tmp_path, frame, dict.fromkeys("xy", cohort.number(-50, 50))), POLICY)
    assert_explained(consortium, {"analysis": "glm", "formula": "y ~ x"})
    assert "verdict: leverage" in {label for label, _ in consortium.memory.openings}


@pytest.mark.parametrize(
    "asked",
    [
        {"analysis": "quantiles", "variable": "x", "probs": [0.5]},
        {"analysis": "table_one", "variables": ["x", "y"], "medians": "x"},
        {"analysis": "summary", "variables": ["y"], "by": "flag"},
        {"analysis": "rates", "event": "flag", "time": "years"},
        {"analysis": "correlation", "variables": ["x", "y"]},
        {"analysis": "glm", "formula": "y ~ x"},
    ],
    ids=lambda asked: asked["analysis"],
)
def test_several_rows_for_a_person_open_what_is_told(tmp_path, asked):
    assert_explained(InMemory(None, memory=consortium_of(tmp_path, visits(heavy=6))), asked)


def test_the_history_opens_what_is_told(awkward):
    consortium = InMemory(awkward)
    for where in ("age > 50", "age > 60"):
        assert_explained(consortium, {"analysis": "summary", "variables": "sbp", "where": where})
    assert "verdict: history" in {label for label, _ in consortium.memory.openings}


def test_it_speaks_of_this_policy_and_sends_nothing(awkward):
    consortium = InMemory(awkward, {"min_count": 11, "check_differencing": False})
    consortium.close()
    told = consortium.explain({"analysis": "table", "rows": "sex", "where": "age > 50", "sites": ["site-1", "site-2"]})
    assert told.variables == ["age", "sex"]
    for words in ("at least 11 people", "NOT compared", "WILL BE REFUSED"):
        assert words in " ".join(told.rules) and words in told.to_html()
    with pytest.raises(smpc.InvalidRequest, match="Did you mean 'sex'"):
        consortium.explain({"analysis": "table", "rows": "sx"})
