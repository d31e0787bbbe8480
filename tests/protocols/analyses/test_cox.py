"""Cox models against R's survival package on the pooled rows, and against a case worked by hand."""

import math
from fractions import Fraction

import numpy as np
import pytest

import smpc
from protocols.models.survival.ties import efron_series
from tests.conftest import FORGETFUL
from tests.support import cohort, r_survival, registry
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r

TESTED = {"test_proportional_hazards": True}
MODELS = [
    ("Surv(years, died) ~ age + sex + stage + marker", TESTED),
    ("Surv(months, died) ~ age * treated + strata(stage)", TESTED | {"ties": "breslow"}),
    ("Surv(months, status) ~ log(marker) + sex + strata(stage, treated)", {"where": "age > 45"}),
    ("Surv(entry, months, died) ~ age + stage + strata(sex)", TESTED),
    ("Surv(entry, months, died) ~ age + treated", {"ties": "breslow", "weights": "copies"}),
    ("Surv(months, cause == 'cancer') ~ age + treated + offset(marker/20)", TESTED | {"weights": "weight"}),
    ("Surv(months, died) ~ year + I(year^2) + age + I(2 * age) + sex + strata(sex)", {}),
    ("Surv(months, died) ~ age + treated + strata(sex)", {"ties": "breslow", "robust": True}),
    ("Surv(months, died) ~ 0 + sex + beds", {}),
    ("Surv(days, died) ~ age + sex * stage + strata(site)", TESTED),
    ("Surv(months, died) ~ beds + age + strata(site) + strata(sex)", {"ties": "breslow"}),
    ("Surv(entry, months, died) ~ age + stage + offset(marker/20) + strata(site)", TESTED | {"weights": "weight"}),
]
ALONE = "Surv(entry, days, died) ~ treated + age + strata(sex)"


def r_call(formula, options):
    names = {"where": "subset", "test_proportional_hazards": "zph"}
    values = options | {key: repr(options[key]) for key in ("ties",) if key in options}
    extras = "".join(f", {names.get(key, key)} = {'TRUE' if value is True else value}" for key, value in values.items())
    return f"describe({formula}{extras})"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return registry.write(tmp_path_factory.mktemp("registry"))


@pytest.fixture(scope="module")
def memory(study):
    return MemoryConsortium(study, FORGETFUL)


@pytest.fixture(scope="module")
def answers(study):
    alone = {site: r_call(ALONE, {"where": f"site == '{site}'"}) for site in set(study.pooled.site)}
    return ask_r(study, {index: r_call(*model) for index, model in enumerate(MODELS)} | alone, r_survival.COX)


@needs_r
@pytest.mark.parametrize("index", range(len(MODELS)), ids=[model[0] for model in MODELS])
def test_fit_equals_r(memory, answers, index):
    formula, options = MODELS[index]
    assert_matches(memory.run("cox", formula=formula, **options).model_dump(), answers[index], 5e-7)


@needs_r
def test_five_parties_give_the_same_fit(study, answers):
    formula, options = MODELS[8]
    fit = MemoryConsortium(study, FORGETFUL, parties=5).run("cox", formula=formula, **options)
    assert_matches(fit.model_dump(), answers[8], 5e-7)


@pytest.mark.parametrize(("ties", "estimate"), [("breslow", math.log((3 + math.sqrt(33)) / 2)), ("efron", 1.676857)])
def test_the_case_worked_by_hand(tmp_path, ties, estimate):
    study = registry.small_study(tmp_path, 10, time=[1, 1, 6, 6, 8, 9], event=[1, 0, 1, 1, 0, 1], x=[1, 1, 1, 0, 0, 0])
    fit = MemoryConsortium(study, registry.LAX).run("cox", formula="Surv(time, event) ~ x", ties=ties)
    (row,) = fit.coefficients
    assert row.estimate == pytest.approx(estimate, abs=1e-6 if ties == "efron" else 1e-9)
    r = row.ratio
    tied = (r + 3) ** 2 if ties == "breslow" else (r + 3) * (r + 5) / 2
    assert fit.log_likelihood == pytest.approx(math.log(r**2 / (3 * r + 3) / tied), rel=1e-9)
    assert (fit.n, fit.events) == (6, 4)


@needs_r
def test_binned_residuals_are_means_of_those_in_r(study, memory):
    formulas = [f"Surv(months, died) ~ age + stage{strata}" for strata in ("", " + strata(site)")]
    got, calls = {formula: memory.run("cox", formula=formula, **TESTED).residuals for formula in formulas}, {}
    for formula, rows in got.items():
        ends = ", ".join(str(row.end) for row in rows if row.term == "age" and row.end)
        calls[formula] = f"""z <- cox.zph(coxph({formula}, droplevels(d), eps = 1e-11), terms = FALSE)
            bin <- cut(z$time, c(-Inf, {ends}, Inf))
            list(means = c(apply(z$y, 2, tapply, bin, mean)), events = c(unname(table(bin))))"""
    for formula, expected in ask_r(study, calls, "library(survival)").items():
        assert len(expected["events"]) > 5
        assert [row.events for row in got[formula]] == expected["events"] * 3
        np.testing.assert_allclose([row.estimate for row in got[formula]], expected["means"], rtol=1e-5, atol=1e-6)


@needs_r
def test_random_fits_with_strong_effects_heavy_ties_and_odd_scales_equal_r(tmp_path):
    rng, n, columns, models = np.random.default_rng(0), 300, {}, []
    # The strong effect takes the risks beyond the narrow field.
    for at, (effect, last, ties, strata) in enumerate(
        [(1, 4, "efron", ""), (5, 20, "efron", ""), (1, 20, "breslow", ""), (6, 20, "efron", " + strata(site)")]
    ):
        plain = rng.normal(size=(n, 2))
        order = rng.exponential(size=n) / np.exp(plain @ [0.5, effect])
        time = 1 + order.argsort().argsort() * last // n
        a, b = (plain * 10.0 ** rng.integers(-9, 9, 2)).T
        columns |= {f"start{at}": rng.integers(0, time) * (at > 0), f"time{at}": time, f"a{at}": a, f"b{at}": b}
        models.append((f"Surv(start{at}, time{at}, event) ~ a{at} + b{at}{strata}", {"ties": ties}))
    study = registry.small_study(tmp_path, 20, event=1 * (rng.random(n) < 0.9), **columns)
    expected, consortium = (
        ask_r(study, {model[0]: r_call(*model) for model in models}, r_survival.COX),
        MemoryConsortium(study, FORGETFUL),
    )
    for formula, options in models:
        assert_matches(consortium.run("cox", formula=formula, **options).model_dump(), expected[formula], 5e-7)


@pytest.mark.parametrize("size", [2, 3, 30, 1000])
@pytest.mark.parametrize("power", [0, -0.5])
def test_efron_series_equal_the_sums_up_to_a_whole_risk_set(size, power):
    sigma = Fraction(size**power)
    for ratio in (0, Fraction(1, 10**6), Fraction(1, 2), 1 - Fraction(1, size), 1):
        middle = 1 - ratio + sigma * ratio
        pairs = [(k / size, float(middle / (1 - ratio * Fraction(k, size)))) for k in range(size)]
        expected = np.mean([[g, q * g, g * g, q * g * g, (q * g) ** 2, math.log(g)] for q, g in pairs], axis=0)
        got = np.polynomial.chebyshev.chebval(float(2 * sigma * ratio / middle - 1), efron_series(size, float(sigma)).T)
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10)


def test_efron_series_of_a_huge_tie_needs_no_term_for_each_event():
    """Its memory alone would stop a party. At y = 1, g is σ/(1 − q), whose mean is a harmonic number."""
    size, sigma = 10**10, 1e-5
    assert efron_series(size, sigma)[0].sum() == pytest.approx(sigma * (math.log(size) + np.euler_gamma), rel=1e-8)


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("Surv(months, died == 1 & stage != 'III') ~ stage + sex", "stage, in its level III"),
        ("Surv(months, died == 1 & stage != 'I') ~ stage + strata(site)", "stage, in its level I"),
        ("Surv(months, died == 1 & treated == 1) ~ age + treated + strata(site)", "treated"),
        ("Surv(months, died) ~ sex + sqrt(months) + strata(site)", r"sqrt\(months\)"),
    ],
)
def test_a_diverging_coefficient_is_named(memory, formula, name):
    with pytest.raises(smpc.FitError, match=f"likely cause is {name},"):
        memory.run("cox", formula=formula)


@pytest.mark.parametrize(
    ("formula", "error", "words"),
    [
        ("Surv(exact, died) ~ age", smpc.InvalidRequest, "no time grid.*min, max and decimals"),
        ("Surv(seconds, died) ~ age", smpc.InvalidRequest, "40,000,001 points.*coarser unit"),
        ("Surv(log(days), died) ~ age", smpc.InvalidRequest, "no time grid"),
        ("Surv(days, died, type = 'left') ~ age", smpc.InvalidRequest, "only right censoring"),
        ("died ~ age", smpc.InvalidRequest, r"Write Surv\(time, event\)"),
        ("Surv(days, cause) ~ age", smpc.InvalidRequest, "Say which value is the event"),
        ("Surv(days, died) ~ 1", smpc.InvalidRequest, "nothing to estimate"),
        ("Surv(days, died) ~ age + strata(marker)", smpc.InvalidRequest, "levels are needed"),
        ("Surv(days, died) ~ age + strata(factor(beds))", smpc.InvalidRequest, "risk sets"),
        ("Surv(months, stage == '0') ~ sex", smpc.FitError, "Nobody in the analysis has the event"),
        ("Surv(months, died) ~ sex + strata(sex)", smpc.FitError, "No term of the model varies"),
    ],
)
def test_what_cannot_be_fitted_says_why(memory, formula, error, words):
    with pytest.raises(error, match=words):
        memory.run("cox", formula=formula)


@needs_r
def test_a_column_that_varies_only_outside_risk_sets_is_aliased(tmp_path):
    rng, n = np.random.default_rng(0), 150
    early, x, y = np.arange(n) < 30, rng.normal(size=n), rng.normal(size=n)
    time, event = np.where(early, 1, rng.integers(2, 9, n)), 1 * ~early
    study = registry.small_study(tmp_path, 9, time=time, event=event, x=x, z=x + early * rng.normal(size=n), y=y)
    fit = MemoryConsortium(study, FORGETFUL).run("cox", formula="Surv(time, event) ~ x + z + y").model_dump()
    expected = ask_r(study, {0: "describe(Surv(time, event) ~ x + y)"}, r_survival.COX)[0]
    assert fit["coefficients"].pop(1)["estimate"] is None
    assert_matches(fit, expected, 5e-7)


@needs_r
def test_sites_with_nobody_or_with_no_events_change_nothing(tmp_path):
    frame = registry.generate(sizes=(90, 80, 70, 20, 20))
    frame.loc[frame.site == "site-4", "died"], frame.loc[frame.site == "site-5", "treated"] = 0, np.nan
    study, options = cohort.deal(tmp_path, frame, registry.VARIABLES), TESTED | {"weights": "weight"}
    formulas = [f"Surv(months, died) ~ treated{strata}" for strata in ("", " + strata(site)")]
    consortium = MemoryConsortium(study, FORGETFUL)
    for formula, expected in ask_r(study, {each: r_call(each, options) for each in formulas}, r_survival.COX).items():
        assert_matches(consortium.run("cox", formula=formula, **options).model_dump(), expected, 5e-7)
        assert consortium.run("log_rank", formula=formula).df == 1
    assert consortium.run("kaplan_meier", formula="Surv(entry, months, died) ~ treated").rows


@needs_r
def test_each_site_fits_its_own_model_for_a_meta_analysis(study, answers):
    consortium = MemoryConsortium(study, {"share_site_estimates": True})
    result = consortium.run("meta_analysis", formula=ALONE, term="treated", method="FE")
    assert result.ratio_name == "Hazard ratio" and len(result.sites) == 3
    for row in result.sites:
        expected = answers[row.site]["coefficients"][0]
        assert [row.estimate, row.std_error] == pytest.approx([expected["estimate"], expected["std_error"]], rel=5e-7)


def test_robust_errors_with_pooled_delayed_entry_are_rejected_with_a_remedy(memory):
    with pytest.raises(smpc.InvalidRequest, match=r"Add strata\(site\), or set robust to false"):
        memory.run("cox", formula="Surv(entry, months, died) ~ age", weights="weight")


@needs_r
def test_an_arm_in_which_nearly_everyone_has_the_event_is_fitted(tmp_path):
    rng, n = np.random.default_rng(2), 180
    treated = np.arange(n) < 90
    event = np.where(treated, np.arange(n) > 1, rng.random(n) < 0.4)
    columns = {"arm": np.where(treated, "b", "a"), "x": rng.normal(size=n), "w": rng.uniform(1, 2, n)}
    study = registry.small_study(tmp_path, 20, time=rng.integers(1, 20, n), event=event * 1, **columns)
    models = [("arm", {}), ("arm + strata(site)", {}), ("arm * x", {}), ("arm + strata(site)", {"weights": "w"})]
    models = [(f"Surv(time, event) ~ {terms}", options) for terms, options in models]
    expected = ask_r(study, {at: r_call(*model) for at, model in enumerate(models)}, r_survival.COX)
    consortium = MemoryConsortium(study, FORGETFUL)
    for at, (formula, options) in enumerate(models):
        assert_matches(consortium.run("cox", formula=formula, **options).model_dump(), expected[at], 5e-7)
    # The ones and the arm: nothing is opened of the two who are censored in it.
    assert all(values.size <= 3 for label, values in consortium.openings if label == "pooled moments")

    with pytest.raises(smpc.Refused, match="min_count"):  # a slope from the two events of an arm
        consortium.run("cox", formula="Surv(time, event == 0) ~ arm * x")
