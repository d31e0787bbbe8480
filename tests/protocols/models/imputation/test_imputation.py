"""Multiple imputation, against Rubin's rules on statsmodels' fits of each completed data set, and against the truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats

import smpc
from protocols.formula.factors import Split
from protocols.job.noise import Noise
from protocols.models.design import Members
from protocols.models.imputation import draws
from protocols.models.imputation.chains import Chains, Draws, Incomplete
from protocols.models.imputation.rubin import Combination
from protocols.models.inference import Wald
from protocols.models.noise import NoiseWeights, Tabulation
from protocols.rows import Rows
from protocols.runtime.registry import plan_analysis
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.memory import MemoryConsortium

VARIABLES = {name: cohort.number() for name in ("age", "x", "aux", "y", "crp", "nearly", "absent", "spiked")} | {
    "serial": cohort.number(0, 10**6, 0),
    "time": cohort.number(0, 20, 0),
    "arm": cohort.category("a", "nobody", "b", "c"),
    "rare": cohort.category("usual", "odd"),
    **dict.fromkeys(("ill", "smoker", "died"), cohort.FLAG),
}
LOGISTIC = {"formula": "ill ~ age + x + arm", "family": "binomial", "impute": {"m": 5, "using": ["aux"]}}


def generate(rng, sites):
    """Values go missing according to the outcomes, so that complete cases mislead."""
    n = len(sites)
    age = rng.normal(size=n)
    x, smoker = 0.5 * age + rng.normal(size=n), rng.random(n) < special.expit(0.5 * age)
    arm, y = rng.choice(3, n, p=[0.5, 0.3, 0.2]), 1 + 0.5 * age + 0.6 * x + 0.5 * smoker + rng.normal(size=n)
    ill = rng.random(n) < special.expit(0.4 * age + 0.6 * x + 0.4 * arm - 0.5)
    time = np.ceil(rng.exponential(15 * np.exp(-0.3 * age - 0.4 * x)))
    frame = pd.DataFrame({"age": age, "x": x, "y": y, "smoker": smoker * 1.0, "ill": ill * 1, "serial": np.arange(n)})
    frame = frame.assign(arm=np.array(list("abc"))[arm], aux=x + rng.normal(size=n), crp=np.exp(x), site=sites)
    frame = frame.assign(nearly=rng.normal(size=n), absent=x, spiked=x, time=time.clip(1, 20), died=(time <= 20) * 1)
    frame["rare"] = np.where(np.arange(n) % 300 == 1, "odd", "usual")
    for names, chance in [(["x", "crp", "spiked"], special.expit(y - 2)), (["smoker"], 0.1 + 0.3 * (y < 1))]:
        frame.loc[rng.random(n) < chance, names] = np.nan
    frame.loc[rng.random(n) < 0.1 + 0.2 * ill, "arm"] = None
    frame.loc[[3, 400], "nearly"], frame.loc[frame.site == sites[-1], "absent"] = np.nan, np.nan
    frame.loc[10:100, "rare"], frame.loc[0, "spiked"] = None, 1e6
    return frame


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    frame = generate(np.random.default_rng(5), cohort.sites(250, 200, 200, 150))
    return cohort.deal(tmp_path_factory.mktemp("gaps"), frame, VARIABLES)


@pytest.fixture(scope="module")
def members(study):
    members = MemoryConsortium(study, FORGETFUL)
    for number, site in enumerate(members.sites.values(), 1):
        site.history.secret_number = lambda index, number=number: 10 * number + index  # seeds the imputations
    return members


def completed(members, m):
    """The m data sets, as the sites held them in the last job."""
    rows = pd.concat(
        pd.DataFrame(dict(site.job.rows.columns)).assign(site=name) for name, site in members.sites.items()
    )
    return [rows.iloc[at::m].reset_index(drop=True) for at in range(m)]


def assert_follows_rubin(coefficients, fits, df_complete):
    """As mice::pool has it."""
    m, estimates = len(fits), np.array([each.params for each in fits])
    within, between = np.mean([each.bse**2 for each in fits], axis=0), estimates.var(axis=0, ddof=1)
    total = within + (1 + 1 / m) * between
    share, increase = (1 + 1 / m) * between / total, (1 + 1 / m) * between / within
    old, observed = (m - 1) / share**2, (df_complete + 1) / (df_complete + 3) * df_complete * (1 - share)
    df = old * observed / (old + observed)
    found = pd.DataFrame(map(dict, coefficients))
    assert (abs(found.estimate - estimates.mean(axis=0)) < 0.05 * np.sqrt(total)).all()
    np.testing.assert_allclose(found.std_error, np.sqrt(total), rtol=0.05)
    np.testing.assert_allclose(found.fraction_missing, (increase + 2 / (df + 3)) / (increase + 1), atol=0.03)
    np.testing.assert_allclose(found.df, df, rtol=0.2)
    np.testing.assert_allclose(found.conf_high - found.estimate, stats.t.ppf(0.975, found.df) * found.std_error)


@pytest.mark.parametrize(
    ("formula", "family", "oracle"),
    [
        ("ill ~ age + x + arm", "binomial", "ill ~ age + x + I(1 * (arm == 2)) + I(1 * (arm == 3))"),
        (
            "I(y * 1e6) ~ I(age / 1e4) + smoker * log(crp)",
            "gaussian",
            "I(y * 1e6) ~ I(age / 1e4) + smoker * np.log(crp)",
        ),
    ],
)
def test_the_result_is_that_of_rubins_rules_on_the_completed_data(members, formula, family, oracle):
    result = members.run("glm", formula=formula, family=family, impute={"m": 8, "using": ["aux"]})
    family = getattr(sm.families, family.title())()
    fits = [smf.glm(oracle, each, family=family).fit() for each in completed(members, 8)]
    assert (result.n, result.df_residual) == (800, 795)
    assert_follows_rubin(result.coefficients, fits, 795)
    assert "imputed 8 times by chained equations" in result.methods()
    assert type(result).model_validate_json(result.model_dump_json()) == result


@pytest.mark.parametrize(
    ("more", "ties", "strata"),
    [("", "efron", None), (" + strata(ill)", "breslow", "ill"), (" + strata(site)", "efron", "site")],
)
def test_so_is_that_of_a_cox_model(members, more, ties, strata):
    result = members.run("cox", formula="Surv(time, died) ~ age + x" + more, ties=ties, impute={"m": 6})
    sets = completed(members, 6)
    fits = [smf.phreg("time ~ age + x", each, each.died, strata=each.get(strata), ties=ties).fit() for each in sets]
    assert (result.n, result.events) == (800, sets[0].died.sum())
    assert_follows_rubin(result.coefficients, fits, result.events - 2)
    assert abs(result.coefficients[1].estimate - 0.4) < 3 * result.coefficients[1].std_error
    assert "Cox models of the imputed data" in result.methods()


def test_an_approximate_cox_model_has_the_same_ties_in_each_imputation(study):
    members = MemoryConsortium(study)
    result = members.run("cox", formula="Surv(time, died) ~ age + absent", impute={"m": 5})
    assert "estimates" in result.approximate
    assert abs(result.coefficients[1].estimate - 0.4) < 3 * result.coefficients[1].std_error
    sizes = dict(members.openings)["tie sizes, shuffled"]
    assert (np.unique(np.array(list(map(int, sizes))), return_counts=True)[1] // 5).sum() >= 21  # points of the grid


def test_people_who_are_seldom_imputed_into_a_level_do_not_thin_its_noise():
    level = np.zeros((208, 50), np.int8)
    level[:8], level[8:, 0] = 1, 1
    rows = Rows(level.size, {"level": level.ravel()}, persons=np.arange(208).repeat(50))
    split = Split("level", frozenset({"level"}), ("usual", "odd"), lambda block: block["level"])
    members = Members(rows, np.ones(level.size, bool))
    weights = NoiseWeights(None, members, [Tabulation((split,))], by_rows=True)
    assert members.of_first(weights.portions, level.size)[0] == pytest.approx(1 / (8 + 200 / 50))


def test_observed_values_stay_and_a_repeat_imputes_the_same(members, study):
    request = LOGISTIC | {"sites": ["site-1", "site-2", "site-3"]}
    first, sets = members.run("glm", **request, where="serial > 9"), completed(members, 5)
    again = members.run("glm", **request, where="serial >= 10")
    true = pd.concat(map(pd.read_csv, study.files[:3])).query("serial > 9").reset_index()
    for one, other in zip(sets, completed(members, 5), strict=True):
        np.testing.assert_allclose(one.x, other.x, atol=1e-7)
        np.testing.assert_allclose(one.x[true.x.notna()], true.x.dropna())
        assert set(one.arm) == {0, 2, 3}
    assert (sets[0].x != sets[1].x).equals(true.x.isna())
    assert again.coefficients[2].std_error == pytest.approx(first.coefficients[2].std_error, rel=1e-7)


def test_no_round_and_no_opened_sum_is_added_by_more_imputations(members):
    seen, request = [], {"analysis": "glm", "formula": "y ~ age + x"}
    for m in (5, 30):
        members.ask(request | {"impute": {"m": m}})
        sizes = [(label, each.size) for label, each in members.openings if label not in ("masked", draws.DRAWS)]
        seen.append((members.sites["site-1"].job.next_round, sizes))
    assert seen[0] == seen[1]
    disclosed = plan_analysis(request | {"impute": {}}, members.definition.codebook).disclosure().opens
    assert {label for label, _ in members.openings if not label.startswith(("verdict", "masked"))} <= disclosed.keys()


def test_a_value_that_two_people_lack_is_not_imputed(members):
    result = members.run("glm", formula="y ~ age + nearly", impute={})
    plain = members.run("glm", formula="y ~ age + nearly")
    assert (result.n, result.imputation.variables) == (798, [])
    for own, other in zip(result.coefficients, plain.coefficients, strict=True):
        assert (own.estimate, own.std_error) == pytest.approx((other.estimate, other.std_error))


def test_a_variable_that_one_site_lacks_is_imputed_from_the_others(study):
    members, request = MemoryConsortium(study), {"formula": "y ~ age + absent", "impute": {"m": 10}}
    result = members.run("glm", **request)
    # The imputation model is a result without that site, beside one with it.
    assert result.approximate == ["counts", "estimates"]
    assert abs(result.n - 800) < 25
    assert abs(result.coefficients[2].estimate - 0.6) < 3 * result.coefficients[2].std_error
    lacking = completed(members, 10)[0].query("site == 'site-4'")
    assert lacking.absent.corr(lacking.y) > 0.5
    assert members.run("glm", **request).coefficients[2].estimate == pytest.approx(result.coefficients[2].estimate)


def test_imputation_models_enter_the_history(study):
    members, request = MemoryConsortium(study), {"formula": "y ~ age", "impute": {"m": 5, "using": ["x"]}}
    assert not members.run("glm", **request).approximate
    somebody = pd.read_csv(study.files[0]).dropna(subset="x").serial.iloc[0]
    assert members.run("summary", variables="x", where=f"serial != {somebody}").approximate


@pytest.mark.long
def test_a_model_that_differs_by_one_person_is_approximate(study):
    members = MemoryConsortium(study)
    assert not members.run("glm", **LOGISTIC).approximate
    assert "estimates" in members.run("glm", **LOGISTIC, where="serial != 17").approximate


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"impute": {"using": ["rare"]}}, "who have rare, which is imputed.*fewer than 5"),
        ({"impute": {"using": ["spiked"]}}, "who have spiked, which is imputed.*max_dominance"),
        ({"formula": "y ~ age + I(x > 2.6)"}, "who have the imputed variables.*fewer than 5"),
    ],
)
def test_nothing_is_opened_of_an_imputation_model_that_fails_a_guard(members, fields, message):
    with pytest.raises(smpc.Refused, match=message):
        members.run("glm", **{"formula": "y ~ age", "impute": {}} | fields)
    assert all(label.startswith(("verdict", "masked")) for label, _ in members.openings)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"robust": True}, smpc.InvalidRequest, "does not work with `robust`"),
        ({"vcov": True}, smpc.InvalidRequest, "does not work with `vcov`"),
        ({"formula": "y ~ x + strata(site)"}, smpc.InvalidRequest, "does not work with strata"),
        ({"formula": "y ~ I(x > 2 | serial == 17)"}, smpc.InvalidRequest, "groups people by x, which is imputed"),
        ({"impute": {"using": ["agee"]}}, smpc.InvalidRequest, "agee"),
        ({"impute": {"m": 1}}, smpc.InvalidRequest, "5"),
        ({"formula": "y ~ sqrt(crp)"}, smpc.DataError, "undefined or infinite"),
    ],
)
def test_what_cannot_be_imputed_is_explained(members, fields, error, message):
    with pytest.raises(error, match=message):
        members.run("glm", **{"formula": "y ~ age + x", "impute": {"m": 5}} | fields)


def drawn_in_the_open(sums, last, observed, *, number):
    """What the parties make of the sites' sums."""
    information, scores, squares = map(sum, zip(*(each[:3] for each in sums), strict=True))
    return draws.next_draws(last, np.linalg.solve(information, scores.T).T, squares if number else None, observed)


def impute_in_the_open(frame, m, seed):
    """The sites' own chains, with NumPy in the place of the parties, who take most of a job's time."""
    values = {"x": frame.x, "smoker": frame.smoker, "arm": frame.arm.map({"a": 0, "b": 1, "c": 2})}
    known, levels, chains = frame.assign(one=1.0)[["one", "age", "y", "ill"]], {"x": 0, "smoker": 2, "arm": 3}, []
    for name, own in known.groupby(frame.site):
        variables = [
            Incomplete(each[own.index].to_numpy(), levels[key], own.to_numpy().T, np.ones(each[own.index].count()))
            for key, each in values.items()
        ]
        chains.append(Chains(variables, m, Noise(f"{seed} {name}".encode(), 1.0, None), 3))
    last = [Draws(np.zeros((m, *shape)), np.ones(m)) for shape in [(1, 7), (1, 7), (2, 6)]]
    for _ in range(10):
        for at, key in enumerate(values):
            sums = [each.add_up(at, last[at]) for each in chains]
            last[at] = drawn_in_the_open(sums, last[at], values[key].count(), number=not levels[key])
        for each in chains:
            each.impute(last)
    return [np.array([np.concatenate([each.completed(at, k) for each in chains]) for k in range(m)]) for at in range(3)]


def combined(columns, outcome, family):
    """From a fit to the stack, and one step for each imputation."""
    design = np.stack(np.broadcast_arrays(1.0, *columns), axis=-1)
    m, n, size = design.shape
    fit = sm.GLM(np.tile(outcome, m), design.reshape(-1, size), family).fit()
    scores = (design * fit.resid_response.reshape(m, n, 1)).sum(axis=1)
    between = (m * scores @ fit.normalized_cov_params).var(axis=0, ddof=1)
    rules = Combination(m, fit.params, m * fit.bse**2, between, n - size)
    return rules.coefficients(Wald(0.95), [""] * size, np.arange(size))


def test_the_simulations_numpy_does_what_the_parties_do(members, study, monkeypatch):
    """The simulation's models, in a real job: the draws of its last cycle, and then its result."""
    sums, told, add_up, impute = {}, [], Chains.add_up, Chains.impute

    def noting_sums(chains, at, last):
        sums.setdefault(at, {})[chains] = (found := add_up(chains, at, last)), last
        return found

    monkeypatch.setattr(Chains, "add_up", noting_sums)
    monkeypatch.setattr(Chains, "impute", lambda chains, drawn: told.append(drawn) or impute(chains, drawn))
    result = members.run("glm", formula="y ~ age + x + smoker", impute={"m": 5, "using": ["ill", "arm"]})
    names = result.imputation.variables
    assert [each.coefficients.shape for each in told[-1]] == [(5, 2, 6), (5, 1, 7), (5, 1, 7)] and len(told) == 40
    for at, (name, real) in enumerate(zip(names, told[-1], strict=True)):
        of_sites, (last, *_) = zip(*sums[at].values(), strict=True)
        own = drawn_in_the_open(of_sites, last, study.pooled[name].count(), number=name == "x")
        # The parties' inverse has a small ridge.
        assert abs(real.coefficients - own.coefficients).max() < 0.03 * own.coefficients.std(axis=0).max()
        np.testing.assert_allclose(real.spreads, own.spreads, rtol=1e-6)

    sets = completed(members, 5)
    columns = [np.array([each[name] for each in sets]) for name in ("age", "x", "smoker")]
    for real, own in zip(result.coefficients, combined(columns, sets[0].y, sm.families.Gaussian()), strict=True):
        assert real.estimate == pytest.approx(own.estimate, rel=1e-6)
        # The stack has a little less residual variance, which only the real job corrects.
        assert (real.std_error, real.df) == pytest.approx((own.std_error, own.df), rel=1e-2)


@pytest.mark.parametrize(("runs", "bounds"), [(20, (0.88, 1)), pytest.param(600, (0.93, 0.97), marks=pytest.mark.long)])
def test_intervals_cover_the_truth_where_values_are_missing_at_random(runs, bounds):
    rng, covered, naive = np.random.default_rng(11), [], []
    truth = [1, 0.5, 0.6, 0.5, -0.5, 0.4, 0.6, 0.4, 0.8]
    for run in range(runs):
        frame = generate(rng, cohort.sites(201, 100, 100))
        (x, smoker, arm), age = impute_in_the_open(frame, 5, run), frame.age.to_numpy()
        found = combined([age, x, smoker], frame.y, sm.families.Gaussian())
        found += combined([age, x, arm == 1, arm == 2], frame.ill, sm.families.Binomial())
        covered.append([each.conf_low < true < each.conf_high for each, true in zip(found, truth, strict=True)])
        complete = frame.assign(one=1.0)[["y", "one", "age", "x", "smoker"]].dropna().to_numpy()
        low, high = sm.OLS(complete[:, 0], complete[:, 1:]).fit().conf_int().T
        naive.append((low < truth[:4]) & (truth[:4] < high))
    assert bounds[0] <= np.mean(covered) <= bounds[1]
    assert np.mean(naive) < 0.85
