"""A random intercept for sites that have not consented: against lme4, and what anybody sees of it."""

import numpy as np
import pandas as pd
import pytest

import smpc
from protocols.analyses.mixed import blur, sites
from protocols.disclosure.history.catalogue import Catalogue
from protocols.job.party import Party
from smpc.exports.methods import paragraphs
from smpc.exports.sections import Section
from tests.conftest import FORGETFUL
from tests.protocols.analyses.mixed.test_mixed import CONSENT, ORACLE
from tests.support import cohort
from tests.support.analyst import InMemory
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, needs_r

SIX, NINE = (400, 260, 170, 120, 90, 60), (400, 300, 230, 175, 135, 100, 75, 57, 43)
FITS = {
    "REML": ("level ~ age + arm + (1 | site)", "gaussian", True),
    "logistic": ("ill ~ age + (1 | site)", "binomial", True),
    "zero": ("flat ~ age + (1 | site)", "gaussian", False),
}
MORE_FITS = {
    "ML": ("I(1e6 * level) ~ age + I(age^2) + offset(age) + (1 | site)", "gaussian", False),
    "far apart": ("I(flat + 30 * effect) ~ age + (1 | site)", "gaussian", True),
    "rates": ("count ~ age + arm + offset(log(age)) + (1 | site)", "poisson", True),
    "trials": ("cbind(won, 6 - won) ~ age + (1 | site)", "binomial", True),
    "logistic zero": ("I(serial %% 2 == 0) ~ age + (1 | site)", "binomial", True),
}


def write(folder, sizes, seed=3):
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    effect, arm, noise = rng.normal(size=len(sizes))[site], rng.integers(3, size=len(site)), rng.normal(size=len(site))
    age = (rng.normal(60, 9, len(site)) + 3 * rng.normal(size=len(sizes))[site]).round()
    eta = 0.04 * (age - 60) + 0.3 * arm + 0.6 * effect
    columns = {
        "serial": np.arange(len(site)),
        "age": age,
        "effect": effect,
        "level": 130 + 5 * eta + 6 * noise,
        "flat": noise - 0.9 * pd.Series(noise).groupby(site).transform("mean"),
        "count": rng.poisson(np.exp(eta)),
        "won": rng.binomial(6, 1 / (1 + np.exp(-eta))),
        "ill": (rng.logistic(size=len(site)) < eta) * 1,
    }
    variables = dict.fromkeys(columns, cohort.number()) | {"arm": cohort.category(*"abc"), "ill": cohort.FLAG}
    frame = pd.DataFrame(columns | {"site": cohort.sites(*sizes), "arm": np.array(list("abc"))[arm]})
    return cohort.deal(folder, frame, variables)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write(tmp_path_factory.mktemp("six"), SIX)


@pytest.fixture(scope="module")
def answers(study):
    fits = (FITS | MORE_FITS).items()
    return ask_r(
        study, {key: f"fit({text}, '{kind}', {str(reml).upper()})" for key, (text, kind, reml) in fits}, ORACLE
    )


def assert_close(result, expected, noise):
    """Within five times the stated noise."""
    # The residual variance has noise of its own. lme4 finds the errors of the other families by coarse differences.
    further = 0.25 / result.n if result.residual_sd else 2e-3
    for own, other in zip(result.coefficients, expected["coefficients"], strict=True):
        assert own.estimate == pytest.approx(other["estimate"], abs=5 * noise * other["std_error"])
        assert own.std_error == pytest.approx(other["std_error"], rel=2 * noise + further)
    assert result.random_effects[0].sd == pytest.approx(expected["random_effects"][0]["sd"], rel=5 * noise + further)
    assert result.log_likelihood == pytest.approx(expected["log_likelihood"], abs=0.3 + 5 * noise)
    assert result.singular == expected["singular"] and result.n == expected["n"]
    if result.residual_sd:
        assert result.residual_sd == pytest.approx(expected["residual_sd"], rel=1e-3)


@needs_r
@pytest.mark.parametrize("name", [*FITS, *(pytest.param(each, marks=pytest.mark.long) for each in MORE_FITS)])
def test_six_sites_that_keep_no_history_get_lme4s_answer(study, answers, name):
    formula, family, reml = (FITS | MORE_FITS)[name]
    result = MemoryConsortium(study, FORGETFUL).run("mixed", formula=formula, family=family, reml=reml)
    assert not result.approximate and result.blur < 2e-4
    assert_close(result, answers[name], result.blur)
    if name == "logistic":
        exact = MemoryConsortium(study, FORGETFUL | CONSENT).run("mixed", formula=formula, family=family)
        errors = [[each.std_error for each in own.coefficients] for own in (result, exact)]
        assert errors[0] == pytest.approx(errors[1], rel=3e-4) and exact.blur is None


@needs_r
@pytest.mark.parametrize("name", ["REML", pytest.param("logistic", marks=pytest.mark.long)])
def test_by_default_they_get_a_rough_one_which_a_repeat_does_not_sharpen(study, answers, name):
    members, (formula, family, _) = MemoryConsortium(study), FITS[name]
    result = members.run("mixed", formula=formula, family=family)
    assert result.approximate == ["estimates"] and result.blur == blur.ROUGH
    assert "0.1 standard errors" in str(result.report())
    assert_close(result, answers[name], blur.ROUGH)
    again = members.run("mixed", formula=formula, family=family, conf_level=0.9)
    for one, other, true in zip(result.coefficients, again.coefficients, answers[name]["coefficients"], strict=True):
        assert (one.estimate, one.std_error) == pytest.approx((other.estimate, other.std_error), rel=1e-7)
        assert one.estimate != pytest.approx(true["estimate"], rel=1e-7)


def test_noise_grows_with_each_answer_on_four_sites_until_they_must_consent(tmp_path):
    members = MemoryConsortium(write(tmp_path, SIX[:4]))
    formulas = [f"level ~ {terms} + (1 | site)" for terms in ("age", "arm", "1", "age + arm")]
    assert [members.run("mixed", formula=each).blur for each in formulas[:3]] == pytest.approx([0.1, 0.2, 0.3])
    with pytest.raises(smpc.Refused, match=r"A further fit.*share_site_estimates"):
        members.run("mixed", formula=formulas[3])
    for term in ("offset(-1000 * level)", "level"):
        with pytest.raises(smpc.Refused, match="A further fit"):
            members.run("mixed", formula=f"count ~ {term} + (1 | site)")
    members.restart(*members.sites)
    assert members.run("mixed", formula=formulas[0]).blur == 0.1
    assert members.run("mixed", formula="flat ~ age + (1 | site)").blur == 0.1


@pytest.mark.long
@pytest.mark.parametrize(("policy", "words"), [(None, "noise of 0.1 standard"), (FORGETFUL, "No other noise")])
def test_a_papers_methods_tell_of_the_noise_that_the_fit_had(study, policy, words):
    result = InMemory(study, policy).mixed("level ~ 1 + (1 | site)")
    text = " ".join(paragraphs([Section(None, {}, result)]))
    assert words in text and "left out" not in text and "No noise" not in text and "n = " in str(result)
    assert ("correlation ≈" in str(result)) == ("estimates are approximate" in text) == (policy is None)


def test_only_the_first_answer_on_many_sites_is_sharp(tmp_path):
    members = MemoryConsortium(write(tmp_path, NINE))
    first, second = (members.run("mixed", formula=f"{name} ~ age + (1 | site)") for name in ("level", "flat"))
    assert (first.blur, first.approximate, second.blur) == (blur.SHARP, [], blur.ROUGH)


@pytest.mark.parametrize(
    ("sizes", "policy", "terms"),
    [
        ((300, 200, *[60] * 7), {}, "age"),
        ((3000, 30, 36, 44, 53, 64), FORGETFUL, "age"),
        ((90, 200, 60, 60, 60, 60), FORGETFUL, "age"),
        (SIX, FORGETFUL, "effect"),
        (SIX[:5], FORGETFUL, "age"),
    ],
    ids=["equal sizes", "one far larger", "all alike but two", "a site's own number", "five"],
)
def test_these_sites_have_no_sharp_answer(tmp_path, sizes, policy, terms):
    members = MemoryConsortium(write(tmp_path, sizes), policy)
    with pytest.raises(smpc.Refused, match=r"allow_trimming = False.*share_site_estimates"):
        members.run("mixed", formula=f"level ~ {terms} + (1 | site)", allow_trimming=False)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"formula": "level ~ age + (age | site)"}, "A random slope for site"),
        ({"vcov": True}, "With `vcov`"),
        ({"where": "serial < 830"}, "fewer than 4 sites"),
        ({"where": "serial < 953"}, "a site with fewer than 5 people"),
    ],
)
def test_what_is_refused_without_consent(study, fields, words):
    members = MemoryConsortium(study, FORGETFUL)
    with pytest.raises(smpc.Refused, match=words):
        members.run("mixed", **{"formula": "level ~ age + (1 | site)"} | fields)
    assert all(label.startswith(("verdict", "masked")) for label, _ in members.openings)


def test_after_the_pooled_fit_a_party_sees_only_signs_and_the_answers_own_numbers(study, monkeypatch):
    members, opened, open_ = MemoryConsortium(study), [], Party.open

    async def watch(party, label, shared):
        opened.extend([label] * shared.size * (party.engine.position == 0))
        return await open_(party, label, shared)

    monkeypatch.setattr(Party, "open", watch)
    result = members.run("mixed", formula="level ~ age + arm + (1 | site)")
    later, size = opened[opened.index(sites.ESTIMATES) :], len(result.coefficients)
    assert set(opened[: -len(later)]) <= {"pooled moments", "score, information, deviance"}
    # The estimates, the residual variance and the likelihood; the errors, and whether there are any.
    assert sorted(later) == ["errors and tests"] * (size + 1) + [sites.ESTIMATES] * (size + 2)
    labels = [label for label, _ in members.openings]
    assert "score, information, deviance" not in labels[labels.index(sites.SIGNS) :]
    for label, signs in members.openings:
        if label == sites.SIGNS:
            assert set(signs.tolist()) <= {0, 1} and (np.diff(signs) <= 0).all()


@pytest.mark.long
def test_a_second_fit_without_one_person_has_the_historys_noise_too(study):
    members, request = MemoryConsortium(study), {"formula": "ill ~ age + (1 | site)", "family": "binomial"}
    first, second = members.run("mixed", **request), members.run("mixed", **request, where="serial != 17")
    assert second.approximate == ["counts", "estimates"] and second.blur == blur.ROUGH
    for one, other in zip(first.coefficients, second.coefficients, strict=True):
        assert 0 < abs(one.estimate - other.estimate) < 2 * one.std_error


def test_the_catalogue_is_left_alone_once_the_next_job_may_have_the_history(study, monkeypatch):
    holders, of = [], Catalogue.of
    monkeypatch.setattr(Catalogue, "of", lambda ledger: holders.append(ledger._history._holder) or of(ledger))
    MemoryConsortium(study).run("mixed", formula="level ~ (1 | site)")
    assert holders and all(holders)
