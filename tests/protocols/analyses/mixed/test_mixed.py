"""Mixed models against lme4 on the pooled rows, and what they need before they may tell clusters apart."""

import numpy as np
import pytest

import smpc
from tests.conftest import FORGETFUL
from tests.support import visits
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

CONSENT = {"share_site_estimates": True}
FITS = {
    "intercept": ("level ~ years + arm + (1 | id)", "gaussian", True),
    "logistic": ("ill ~ years + arm + (1 | id)", "binomial", True),
    "rates": ("count ~ years + offset(log(1 + years)) + (1 + years | id)", "poisson", True),
    "zero": ("flat ~ years + (1 | id)", "gaussian", False),
}
MORE_FITS = {
    "slope": ("level ~ years + (years | id)", "gaussian", False),
    "sites": ("level ~ age + (1 | site)", "gaussian", False),
    "trials": ("cbind(won, lost) ~ years + (1 | site:room)", "binomial", True),
    "uncorrelated": ("level ~ (1 | id) + years + (0 + years | id)", "gaussian", True),
    "wards": ("level ~ years + arm + (1 + arm | ward)", "gaussian", True),
    "three sites": ("level ~ years + (1 + years | site)", "gaussian", True),
    "mean": ("I(level * 1e6) ~ (1 | id)", "gaussian", True),
    "logistic slope": ("ill ~ years + (years | id)", "binomial", True),
    "logistic sites": ("ill ~ years + (1 | site)", "binomial", True),
    "close rows": ("I(100 * age + flat) ~ years + (1 | id)", "gaussian", True),
}
ORACLE = """
suppressMessages(library(lme4))
fit <- function(formula, family, reml) {
  tight <- list(rhoend = 1e-10)
  m <- if (family == "gaussian") lmer(formula, d, REML = reml, control = lmerControl("bobyqa", optCtrl = tight))
       else glmer(formula, d, family, control = glmerControl("bobyqa", optCtrl = tight, tolPwrss = 1e-13))
  if (family == "gaussian" && length(getME(m, "theta")) == 3) {  # lme4 can stop at a bound that is no maximum
    other <- lmer(formula, d, REML = reml, start = c(0.2, -0.02, 0.01),
                  control = lmerControl("bobyqa", optCtrl = tight))
    if (logLik(other) > logLik(m)) m <- other
  }
  v <- as.data.frame(VarCorr(m))
  own <- v[!is.na(v$var1) & is.na(v$var2), ]
  list(n = nobs(m), log_likelihood = c(logLik(m)), aic = AIC(m), singular = isSingular(m),
       residual_sd = if (family == "gaussian") sigma(m),
       random_effects = data.frame(term = own$var1, sd = own$sdcor * (own$sdcor > 1e-6)),
       random_correlations = data.frame(correlation = v$sdcor[!is.na(v$var2)]),
       coefficients = data.frame(term = names(fixef(m)), estimate = unname(fixef(m)),
                                 std_error = unname(sqrt(diag(as.matrix(vcov(m)))))))
}
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return visits.write(tmp_path_factory.mktemp("visits"))


@pytest.fixture(scope="module")
def members(study):
    return MemoryConsortium(study, FORGETFUL | CONSENT)


@pytest.fixture(scope="module")
def answers(study):
    known = {}

    def answer(name):
        fits = FITS if name in FITS else MORE_FITS
        if name not in known:
            calls = {key: f"fit({text}, '{family}', {str(reml).upper()})" for key, (text, family, reml) in fits.items()}
            known.update(ask_r(study, calls, ORACLE + "d$room <- factor(d$room); d$site <- factor(d$site)"))
        return known[name]

    return answer


@needs_r
@pytest.mark.parametrize("name", [*FITS, *(pytest.param(each, marks=pytest.mark.long) for each in MORE_FITS)])
def test_a_fit_is_lme4s(members, answers, name):
    formula, family, reml = (FITS | MORE_FITS)[name]
    result = members.run("mixed", formula=formula, family=family, reml=reml)
    # lme4 finds the errors of the other families by coarse differences.
    assert_matches(result.model_dump(), answers(name), 2e-5 if family == "gaussian" else 5e-4)
    assert ("estimated at zero" in str(result.report())) == (name == "zero")
    if name in ("intercept", "logistic"):
        between = answers(name)["random_effects"][0]["sd"] ** 2
        within = answers(name)["residual_sd"] ** 2 if family == "gaussian" else np.pi**2 / 3
        assert result.icc == pytest.approx(between / (between + within), rel=1e-3)


@pytest.mark.parametrize(
    ("formula", "where"),
    [("level ~ (1 | site)", None), ("level ~ (1 | ward)", "room < 2"), ("level ~ (1 | site:room)", "room == 0")],
)
def test_sites_and_few_clusters_need_every_sites_consent(study, formula, where):
    members = MemoryConsortium(study, FORGETFUL, {"site-1": CONSENT, "site-2": CONSENT})
    with pytest.raises(smpc.Refused, match=r"share_site_estimates.*strata\(site\)"):
        members.run("mixed", formula=formula, where=where)
    assert all(label.startswith(("verdict", "masked")) for label, _ in members.openings)


def test_many_clusters_need_no_consent_and_are_exact(tmp_path):
    study = visits.write(tmp_path, people=180, sizes=np.full(180, 2))
    result = MemoryConsortium(study).run("mixed", formula="ill ~ (1 | ward)", family="binomial")
    assert result.random_effects[0].group == "ward" and not result.approximate


def test_consent_does_not_cover_a_cluster_of_a_few_people(members):
    with pytest.raises(smpc.Refused, match="fewer than 5 people"):
        members.run("mixed", formula="level ~ (1 | ward)", where="room < 2 | serial == 29")


@pytest.mark.long
@pytest.mark.parametrize("group", ["id", "site"])
def test_a_second_fit_without_one_person_is_approximate_and_close(study, group):
    members, request = MemoryConsortium(study, CONSENT), {"formula": f"ill ~ age + (1 | {group})", "family": "binomial"}
    first, second = members.run("mixed", **request), members.run("mixed", **request, where="serial != 17")
    assert not first.approximate and "estimates" in second.approximate
    for one, other in zip(first.coefficients, second.coefficients, strict=True):
        assert 0 < abs(one.estimate - other.estimate) < 2 * one.std_error


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("level ~ age", smpc.InvalidRequest, "needs a random term"),
        ("level ~ years + (years || id)", smpc.InvalidRequest, "uncorrelated"),
        ("level ~ (1 | id) + (1 | site)", smpc.InvalidRequest, "same grouping"),
        ("level ~ (1 | site/ward)", smpc.InvalidRequest, "after the bar"),
        ("level ~ (years | id)", smpc.InvalidRequest, "Add years"),
        ("level ~ 0 + arm + (1 | id)", smpc.InvalidRequest, "fixed intercept"),
        ("level ~ (1 | room)", smpc.InvalidRequest, "site:room"),
        ("level ~ (1 | arm)", smpc.InvalidRequest, "several sites"),
        ("level ~ years + (1 | id) + (years | id)", smpc.InvalidRequest, "named once"),
        ("level ~ arm + (arm | id)", smpc.FitError, "cannot tell the variances apart"),
        ("I(2 * years) ~ years + (1 | id)", smpc.FitError, "exactly|hardly vary"),
    ],
)
def test_a_mistake_names_its_remedy(members, formula, error, words):
    with pytest.raises(error, match=words):
        members.run("mixed", formula=formula)


def test_counts_must_be_whole(members):
    with pytest.raises(smpc.DataError, match="whole counts"):
        members.run("mixed", formula="cost ~ (1 | id)", family="poisson")


@pytest.mark.long
@pytest.mark.parametrize(
    ("formula", "family"),
    [("I(years > 4) ~ years + (1 | id)", "binomial"), ("age ~ years + (1 | id)", "gaussian")],
)
def test_a_model_with_no_maximum_is_an_error(members, formula, family):
    with pytest.raises((smpc.FitError, smpc.Refused)):
        members.run("mixed", formula=formula, family=family)
