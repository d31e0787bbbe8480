"""Estimating equations against geepack on the pooled rows, and the guards that all models of clusters share."""

import numpy as np
import pytest

import smpc
from tests.conftest import FORGETFUL
from tests.support import visits
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

FITS = {
    "linear": ("level ~ years * arm + age", "gaussian", None, "exchangeable"),
    "independent": ("ill ~ years + arm", "binomial", None, "independence"),
    "logistic": ("ill ~ years + age", "binomial", None, "exchangeable"),
    "rates": ("count ~ arm + offset(log(1 + years))", "poisson", None, "exchangeable"),
    "gamma": ("cost ~ age", "gamma", "inverse", "exchangeable"),
    "mean": ("I(level / 1e6) ~ 1", "gaussian", None, "exchangeable"),
}
ORACLE = """
library(geepack)
fit <- function(formula, family, corstr) {
  d <- d[complete.cases(d[all.vars(formula)]), ]
  environment(formula) <- environment()
  m <- geeglm(formula, family, d, id = serial, corstr = corstr, control = geese.control(epsilon = 1e-12, maxit = 100))
  list(n = nrow(d), dispersion = unname(m$geese$gamma), alpha = if (corstr != "independence") unname(m$geese$alpha),
       coefficients = data.frame(term = names(coef(m)), estimate = unname(coef(m)),
                                 std_error = sqrt(diag(m$geese$vbeta))),
       vcov = data.frame(covariance = c(m$geese$vbeta)))
}
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return visits.write(tmp_path_factory.mktemp("visits"))


@pytest.fixture(scope="module")
def members(study):
    return MemoryConsortium(study, FORGETFUL)


@pytest.fixture(scope="module")
def answers(study):
    calls = {
        name: f"fit({formula}, {family.replace('gamma', 'Gamma')}({link or ''}), '{correlation}')"
        for name, (formula, family, link, correlation) in FITS.items()
    }
    return ask_r(study, calls, ORACLE)


@needs_r
@pytest.mark.parametrize("name", FITS)
def test_a_fit_is_geepacks(members, answers, name):
    fields = dict(zip(("formula", "family", "link", "correlation"), FITS[name], strict=True))
    assert_matches(members.run("gee", **fields, vcov=True).model_dump(), answers[name], 2e-5)


def test_a_covariance_that_rests_on_one_persons_two_visits_is_hidden(members):
    result = members.run("gee", formula="level ~ early + late", correlation="exchangeable", vcov=True)
    assert result.covariance_hidden and {each.covariance for each in result.vcov} == {None}
    assert all(each.std_error for each in result.coefficients)


def test_a_correlation_from_a_few_people_is_refused(members):
    with pytest.raises(smpc.Refused, match="several rows for one person"):
        members.run("gee", formula="level ~ age", correlation="exchangeable", where="visit == 0 | serial < 4")


@pytest.mark.parametrize(("leavers", "approximate"), [(1, True), (0, False), (30, False)])
def test_a_lone_leaver_of_a_balanced_study_makes_the_answer_approximate(tmp_path, leavers, approximate):
    """The estimate and the plain mean would be two equations for that person's outcome and everybody else's."""
    study = visits.write(tmp_path, people=120, sizes=np.where(np.arange(120) < leavers, 2, 3))
    request = {"formula": "level ~ 1", "correlation": "exchangeable"}
    members = MemoryConsortium(study)
    (mean,), (exact,) = (
        each.run("gee", **request).coefficients for each in (members, MemoryConsortium(study, FORGETFUL))
    )
    assert ("estimates" in members.run("gee", **request).approximate) == approximate
    assert (abs(mean.estimate - exact.estimate) > 1e-6) == approximate
    assert abs(mean.estimate - exact.estimate) < exact.std_error


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"formula": "cbind(won, lost) ~ age", "family": "binomial"}, "no cbind"),
        ({"formula": "level ~ age + strata(site)"}, "does not take strata"),
    ],
)
def test_a_mistake_names_its_remedy(members, fields, words):
    with pytest.raises(smpc.InvalidRequest, match=words):
        members.run("gee", **fields)


@pytest.mark.parametrize(("sizes", "expected"), [([1], {3}), ([5, 2], {3}), ([2] * 30 + [5, 1], {2, 3})])
def test_no_round_of_an_approximate_fit_has_a_rare_size(tmp_path, sizes, expected):
    members = MemoryConsortium(visits.write(tmp_path, people=90, sizes=np.array(sizes + [3] * (90 - len(sizes)))))
    members.run("gee", formula="ill ~ 1", family="binomial", correlation="exchangeable")
    fits = [site.job._analysis._equations for site in members.sites.values()]
    people = sum(fit.clusters.total(lambda each: [np.bincount(each.sizes, minlength=6)], [0])[0] for fit in fits)
    assert set(np.flatnonzero(people)) == expected
