"""Approximate curves, tests and fits: what they hide, and that their intervals can be trusted."""

import functools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import smpc
from protocols.job.noise import Approximation, Noise
from protocols.rows import Rows
from tests.support import cohort
from tests.support.alone import BOTH, THREE_SITES, answer
from tests.support.cohort import FLAG, category, number
from tests.support.memory import MemoryConsortium

VARIABLES = {
    "serial": number(0, 10**4, 0),
    "time": number(0, 20, 0),
    "event": FLAG,
    "arm": category("a", "b", "c"),
    "x": number(),
    "y": number(),
    "w": number(),
    "rare": number(),
    "treated": FLAG,
    "count": number(0, 1000, 0),
}
CURVE = {"analysis": "kaplan_meier", "formula": "Surv(time, event) ~ 1", "times": [2, 5, 9]}
TEST = {"analysis": "log_rank", "formula": "Surv(time, event) ~ arm"}
COX = {"analysis": "cox", "formula": "Surv(time, event) ~ arm + x + strata(site)"}
LOGISTIC = {"analysis": "glm", "formula": "event ~ arm + x", "family": "binomial"}
LINEAR = {"analysis": "glm", "formula": "y ~ arm + x"}
EFFECT = {"analysis": "propensity", "treatment": "treated ~ x", "formula": "event", "family": "binomial"}
# Those that take long run only with the long tests.
long = functools.partial(pytest.param, marks=pytest.mark.long)
META = {"analysis": "meta_analysis", "formula": "event ~ x", "family": "binomial", "term": "x"}


def people(seed, n=240):
    """Nothing has an effect on anything. The hazard is 0.1, and `rare` is a flag that is coded as a number."""
    rng = np.random.default_rng(seed)
    death, leaving = np.ceil(rng.exponential(10, n)), rng.integers(3, 21, n)
    return {
        "serial": np.arange(n),
        "time": np.minimum(death, leaving).astype(int),
        "event": (death <= leaving).astype(int),
        "arm": rng.permutation(np.repeat([0, 1, 2], [n // 2, n // 3, n // 6])),
        "x": rng.normal(size=n),
        "y": rng.normal(size=n),
        "w": rng.uniform(0.5, 2, n),
        "rare": (np.arange(n) % 20 == 7).astype(float),
        "treated": rng.integers(0, 2, n),
        "count": rng.negative_binomial(2, 0.4, n),
    }


def numbers(value):
    if isinstance(value, dict | list):
        return [each for own in (value.values() if isinstance(value, dict) else value) for each in numbers(own)]
    return [value] if isinstance(value, float | int) else []


def name_of(value):
    return " ".join(map(str, value.values())) if isinstance(value, dict) else None


# What the noise hides


@pytest.mark.parametrize(
    ("request_", "secret"),
    [
        (CURVE, "event"),
        (TEST, "event"),
        (COX, "event"),
        long(COX | {"robust": True}, "event"),
        long(LOGISTIC, "event"),
        (LOGISTIC | {"formula": "event ~ 1", "robust": True}, "event"),
        (LINEAR | {"formula": "rare ~ 1"}, "rare"),
        long(LINEAR | {"formula": "y ~ rare"}, "rare"),
        (EFFECT, "event"),
    ],
    ids=name_of,
)
def test_one_who_knows_everyone_else_can_hardly_guess_a_persons_value(request_, secret):
    """They simulate answers for both values, and learn the linear rule that tells these apart best."""
    columns, seen, truth = people(0), [], np.arange(100) % 2
    target = int(np.flatnonzero((columns["time"] == 4) & (columns["arm"] == 0))[0])
    for seed, value in enumerate(truth):
        columns[secret][target] = value
        seen.append(numbers(answer(request_, VARIABLES, columns, seed).model_dump(exclude={"iterations"})))
    seen = np.array(seen, float)
    seen = np.column_stack([np.ones(len(seen)), (seen - seen.mean(0)) / (seen.std(0) + 1e-9)])
    # Each answer is judged by the rule that the others give.
    hat = seen @ np.linalg.solve(seen.T @ seen + 1e-6 * np.eye(seen.shape[1]), seen.T)
    guesses = (hat @ truth - np.diag(hat) * truth) / (1 - np.diag(hat)) > 0.5
    assert (guesses == truth).mean() < 0.72


def with_a_thin_difference(seed):
    """The flags `treated` and `rare` are both broad, and differ in eight people."""
    columns = people(seed)
    return columns | {"treated": columns["serial"] >= 116, "rare": columns["serial"] >= 124}


@pytest.mark.parametrize(
    "request_",
    [
        LINEAR | {"formula": "y ~ treated + rare + x"},
        COX | {"formula": "Surv(time, event) ~ treated + rare + strata(site)"},
    ],
    ids=name_of,
)
def test_the_few_people_between_two_broad_terms_get_the_noise_of_a_small_level(request_):
    def spread(formula):
        fits = (
            answer(request_ | {"formula": formula}, VARIABLES, with_a_thin_difference(1), seed) for seed in range(20)
        )
        return np.std([next(each.estimate for each in fit.coefficients if "treated" in each.term) for fit in fits])

    as_a_level = request_["formula"].replace("treated", "I(treated == 1 & serial < 124)")
    assert spread(request_["formula"]) > 0.7 * spread(as_a_level)


def test_the_interval_of_a_thin_difference_allows_for_its_noise():
    request = LINEAR | {"formula": "y ~ treated + rare"}
    covered = [covers(request, answer(request, VARIABLES, with_a_thin_difference(seed), seed)) for seed in range(100)]
    assert 0.93 <= np.concatenate(covered).mean() < 1


def test_two_thresholds_in_one_variable_need_a_safe_group_between_them():
    with pytest.raises(smpc.Refused, match="min_count"):
        answer(LINEAR | {"formula": "y ~ I(serial >= 117) + I(serial >= 120)"}, VARIABLES, people(1))
    assert answer(LINEAR | {"formula": "y ~ I(serial >= 100) + I(serial >= 120)"}, VARIABLES, people(1)).n == 240


def test_a_fit_is_that_of_one_weighted_data_set():
    columns, noise = people(1), Noise((5).to_bytes(32), THREE_SITES, Approximation(BOTH, THREE_SITES))
    frame = pd.DataFrame(columns)
    portions = 1 / frame.groupby(["arm", "event"]).x.transform("size").to_numpy()
    weights = noise.weights("weights", next(Rows(len(frame), {}).blocks()), portions)
    design = sm.add_constant(pd.get_dummies(frame.arm, drop_first=True, dtype=float))
    expected = sm.GLM(frame.event, design, sm.families.Binomial(), freq_weights=weights).fit(tol=1e-12)
    fit = answer(LOGISTIC | {"formula": "event ~ arm"}, VARIABLES, columns, 5)
    assert [each.estimate for each in fit.coefficients] == pytest.approx(expected.params.tolist(), rel=1e-6)
    assert (fit.deviance, fit.aic) == pytest.approx((expected.deviance, expected.aic))
    assert all(1 < each.std_error / error < 1.4 for each, error in zip(fit.coefficients, expected.bse, strict=True))


@pytest.mark.parametrize("request_", [TEST, COX, COX | {"weights": "w"}], ids=name_of)
def test_noise_on_the_counts_alone_leaves_the_estimates_exact(request_):
    exact = answer(request_, VARIABLES, people(2))
    results = [answer(request_, VARIABLES, people(2), seed, ("counts",)) for seed in range(40)]
    assert 2 < np.std([each.n - exact.n for each in results]) < 4
    if request_ is TEST:
        assert [each.statistic for each in results] == pytest.approx([exact.statistic] * 40)
        assert min(np.std([each.rows[0].expected for each in results]), np.std([r.rows[2].n for r in results])) > 1.8
        return
    for each in results:
        assert numbers(each.model_dump(include={"coefficients", "tests"})) == pytest.approx(
            numbers(exact.model_dump(include={"coefficients", "tests"})), rel=1e-5
        )
    assert np.std([each.events for each in results]) > 2
    # One event changes the log likelihood by the logarithm of a number at risk.
    assert np.std([each.null_log_likelihood for each in results]) > 2 * np.log(exact.n)


def test_a_curves_counts_stay_consistent_and_cannot_be_averaged_over_its_times():
    request, columns = CURVE | {"times": list(range(1, 11))}, people(3, 600)
    exact, errors = np.array([row.n_risk for row in answer(request, VARIABLES, columns).rows], float), []
    for seed in range(30):
        result = answer(request, VARIABLES, columns, seed, variance=400 if seed < 5 else THREE_SITES)
        at_risk, (group,) = np.array([row.n_risk for row in result.rows], float), result.groups
        assert (np.diff([group.n, *at_risk[~np.isnan(at_risk)], 0]) <= 0).all() and 0 <= group.events <= group.n
        errors.append([np.nanmean(at_risk - exact), group.n - 600])
    of_mean, of_n = np.std(errors[5:], axis=0)
    assert of_mean > 2 and of_n < 4.5


def test_a_person_with_many_rows_is_hidden_as_a_whole():
    columns, persons = people(4, 480), np.arange(480) // 8
    columns["event"] = np.repeat(np.arange(60) % 2, 8)
    request = LOGISTIC | {"formula": "event ~ 1", "robust": True}
    fits = [answer(request, VARIABLES, columns, seed, persons=persons) for seed in range(40)]
    assert np.std([fit.n for fit in fits]) > 2 * 8
    # One person's change of outcome moves the log odds by 2/30.
    assert np.std([fit.coefficients[0].estimate for fit in fits]) > 1.5 * 2 / 30


@pytest.mark.parametrize("request_", [LOGISTIC | {"robust": True}, COX | {"robust": True}], ids=name_of)
def test_heavy_noise_does_not_trip_the_guards_that_the_true_data_passed(request_):
    columns = people(5, 120)
    assert all(answer(request_, VARIABLES, columns, seed, variance=100).n for seed in range(10))


def with_a_long_lived_outlier(value):
    """A skewed value raises the hazard. At 17, this person holds nearly `max_dominance` of the information."""
    rng, columns = np.random.default_rng(1), people(8, 1200)
    x = np.append(value, rng.lognormal(0, 0.55, 1199))
    death = np.ceil(rng.exponential(12 * np.exp(-0.6 * x)))
    death[0] = 18
    return columns | {"x": x, "time": np.minimum(death, 20), "event": death <= 20}


HAZARD = COX | {"formula": "Surv(time, event) ~ x + strata(site)"}
RATE = LOGISTIC | {"formula": "event ~ x + offset(log(time))", "family": "poisson"}


@pytest.mark.parametrize(("request_", "affected"), [(HAZARD, ("counts",)), (HAZARD, BOTH), (RATE, BOTH)])
def test_a_skewed_covariate_keeps_its_fit_under_noise(request_, affected):
    columns = with_a_long_lived_outlier(17)
    exact = answer(request_, VARIABLES, columns).coefficients[-1]
    fits = [answer(request_, VARIABLES, columns, seed, affected, variance=25).coefficients[-1] for seed in range(20)]
    assert np.mean([abs(each.estimate - exact.estimate) < 1.5 * exact.std_error for each in fits]) >= 0.9
    if request_ is HAZARD:
        assert all(each.std_error == pytest.approx(exact.std_error, rel=0.3) for each in fits)


@pytest.mark.parametrize("request_", [HAZARD, RATE], ids=name_of)
def test_slight_noise_does_not_let_a_fit_come_to_rest_on_an_outlier(request_):
    columns = with_a_long_lived_outlier(22)
    for seed in (None, 0, 1):
        with pytest.raises(smpc.FitError, match="came to rest on a few people"):
            answer(request_, VARIABLES, columns, seed, variance=0.1)


def test_the_few_who_differ_from_a_common_value_get_the_noise_of_a_small_level():
    def spread(term):
        request = COX | {"formula": f"Surv(time, event) ~ {term} + strata(site)"}
        return np.std([answer(request, VARIABLES, people(9, 600), seed).coefficients[0].estimate for seed in range(20)])

    assert spread("rare") > 0.7 * spread("I(rare == 1)")


@pytest.mark.parametrize(
    "request_",
    [
        LINEAR | {"formula": "y ~ arm * x + treated + strata(site)", "weights": "w"},
        LINEAR | {"formula": "y ~ ns(x, knots = c(0), Boundary.knots = c(-1, 1))", "predict": {"x": 0}},
        LINEAR | {"formula": "y ~ 0 + arm + x + rare + other", "robust": True},  # its steps are taken in secret
        LINEAR | {"formula": "count ~ x + offset(log(w))", "family": "quasipoisson"},
        LINEAR | {"formula": "cbind(count, time) ~ arm", "family": "binomial"},
        LINEAR | {"formula": "w ~ x", "family": "gamma"},
        COX | {"formula": "Surv(entry, time, event) ~ x + strata(arm)", "ties": "breslow"},
        COX | {"formula": "Surv(time, event) ~ x + rare + other + strata(site)", "test_proportional_hazards": True},
    ],
    ids=name_of,
)
def test_slight_noise_gives_nearly_the_exact_fit(request_):
    columns = people(7, 420)
    columns |= {"entry": columns["time"] // 3, "other": (columns["serial"] % 19 == 7) * 1.0}
    variables = VARIABLES | {"entry": number(0, 20, 0), "other": number()}
    exact, noisy = (answer(request_, variables, columns, seed, variance=1e-6) for seed in (None, 1))
    assert noisy.coefficients != exact.coefficients
    assert numbers(noisy.model_dump(exclude={"iterations", "residuals"})) == pytest.approx(
        numbers(exact.model_dump(exclude={"iterations", "residuals"})), rel=0.02, abs=0.01
    )


@pytest.mark.parametrize("strata", ["", " + strata(site)", " + strata(treated)"])
def test_slight_noise_gives_nearly_the_exact_test(strata):
    request = TEST | {"formula": TEST["formula"] + strata}
    exact, noisy = (answer(request, VARIABLES, people(7, 1200), seed, variance=1e-6) for seed in (None, 1))
    assert numbers(noisy.model_dump()) == pytest.approx(numbers(exact.model_dump()), rel=0.02, abs=0.05)


# Coverage


def covers(request, result):
    if request["analysis"] == "kaplan_meier":
        return [row.conf_low < np.exp(-row.time / 10) < row.conf_high for row in result.rows if row.survival]
    if request["analysis"] == "log_rank":
        return [result.p_value > 0.05]
    slopes = [each for each in result.coefficients if each.term != "(Intercept)"]
    # Under sampling weights only Wald's test is robust. The others reject too often without noise, in R too.
    tests = getattr(result, "tests", ())[1:2] if "weights" in request else getattr(result, "tests", ())
    return [each.p_value > 0.05 for each in (*slopes, *tests)]


SIMULATED = [
    CURVE,
    TEST,
    COX,
    long(COX | {"robust": True, "weights": "w"}),
    LOGISTIC | {"tests": True},
    long(LINEAR),
    long(LINEAR | {"robust": True}),
    long({"analysis": "glm", "formula": "count ~ arm + x", "family": "negative_binomial"}),
    EFFECT,
]


@pytest.mark.parametrize("trials", [100, long(1000)])
@pytest.mark.parametrize("request_", SIMULATED, ids=name_of)
def test_intervals_and_tests_allow_for_the_noise(request_, trials):
    covered = [covers(request_, answer(request_, VARIABLES, people(seed), seed)) for seed in range(trials)]
    assert 0.93 <= np.concatenate(covered).mean() < 1


# With the history, and with parties


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    frame = pd.DataFrame(people(6, 360))
    frame = frame.assign(arm=np.array(list("abc"))[frame.arm], site=cohort.sites(120, 120, 120))
    return cohort.deal(tmp_path_factory.mktemp("noisy"), frame, VARIABLES)


POOLED_COX = COX | {"formula": "Surv(time, event) ~ treated + x", "robust": True, "test_proportional_hazards": True}


META_COX = META | {"formula": "Surv(time, event) ~ x", "family": "gaussian"}


@pytest.mark.parametrize(
    "request_", [CURVE, TEST, COX, long(POOLED_COX), LOGISTIC, EFFECT, META, META_COX], ids=name_of
)
def test_leaving_out_one_person_gives_noise_that_a_repeat_keeps(study, request_):
    members = MemoryConsortium(study, {"share_site_estimates": True})
    exact, fewer = members.run(**request_), request_ | {"where": "serial != 17"}
    with pytest.raises(smpc.Refused, match="check_differencing"):
        members.run(**fewer, allow_trimming=False)
    noisy, again = members.run(**fewer), members.run(**fewer | {"where": "!(serial == 17)"})
    assert (exact.approximate, noisy.approximate) == ([], ["counts", "estimates"])
    assert numbers(again.model_dump()) == pytest.approx(numbers(noisy.model_dump()), rel=1e-7)
    true = MemoryConsortium(study, {"share_site_estimates": True, "check_differencing": False}).run(**fewer)
    field = {"kaplan_meier": "survival", "log_rank": "observed_minus_expected"}.get(true.analysis, "estimate")
    table = "coefficients" if true.analysis == "propensity" else true.main_table
    shown, hidden = (np.array([getattr(row, field) for row in getattr(each, table)]) for each in (noisy, true))
    assert (abs(shown - hidden) > 1e-8).all()


@pytest.mark.usefixtures("seeded_noise")
def test_a_nested_cox_model_keeps_its_estimates_and_the_parties_see_no_exact_count(tmp_path, study):
    frame = study.pooled.assign(y=study.pooled.y.mask(study.pooled.serial == 17))
    patchy, nested = (
        cohort.deal(tmp_path, frame, VARIABLES),
        POOLED_COX | {"formula": "Surv(time, event) ~ x + y", "robust": False},
    )
    members, true = MemoryConsortium(patchy), MemoryConsortium(patchy, {"check_differencing": False}).run(**nested)
    members.run("cox", formula="Surv(time, event) ~ x + strata(site)")
    fit = members.run(**nested)
    assert fit.approximate == ["counts"] and fit.residuals == [] and true.residuals
    kept = {"coefficients", "tests", "proportional_hazards"}
    assert numbers(fit.model_dump(include=kept)) == pytest.approx(numbers(true.model_dump(include=kept)), rel=1e-5)
    seen = dict(reversed(members.openings))
    assert seen["tie sizes, shuffled"].sum() > true.events
    assert seen["pooled moments"][0] / 2**240 != pytest.approx(true.n, abs=1e-6)
    assert fit.log_likelihood != pytest.approx(true.log_likelihood, abs=1e-6)
