"""Models with many levels or many covariates: their estimates, what they share, and their leverage."""

import numpy as np
import pandas as pd
import pytest

import smpc
from protocols import limits
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.memory import MemoryConsortium
from tests.support.oracle import ask_r, assert_matches, needs_r
from tests.support.r_models import PREAMBLE, r_fit

WARDS, TRADES = [f"w{at}" for at in range(14)], [f"t{at}" for at in range(9)]
VARIABLES = cohort.VARIABLES | {"ward": cohort.category(*WARDS), "trade": cohort.category(*TRADES)}
MODELS = [
    ("sbp ~ age + ward + bmi", "gaussian", {"tests": True}),
    ("sbp ~ 0 + ward + age", "gaussian", {"weights": "years", "robust": True}),
    ("died ~ ward + age + trade + sex", "binomial", {"tests": True}),
    ("sbp ~ sex * trade + age:trade", "gaussian", {}),
    ("died ~ year + I(year^2) + ward", "binomial", {"link": "cloglog"}),
    ("visits ~ ward + age + offset(log(years))", "negative_binomial", {}),
    ("visits ~ ward + age + strata(site)", "quasipoisson", {"robust": True}),
    ("sbp ~ trade + ward + bmi + strata(site)", "gaussian", {}),
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    frame, rng = cohort.generate(4, (1200, 900, 600)), np.random.default_rng(4)
    frame = frame.assign(ward=rng.choice(WARDS[:-1], len(frame)), trade=rng.choice(TRADES, len(frame)))
    frame.loc[(frame.site == "site-3") & (frame.ward == "w5"), "ward"] = "w6"
    return cohort.deal(tmp_path_factory.mktemp("wide"), frame, VARIABLES)


@pytest.fixture(scope="module")
def members(study):
    return MemoryConsortium(study, FORGETFUL)


@pytest.fixture(scope="module")
def answers(study):
    def call(formula, family, options):
        flags = f"robust = {options.get('robust', 0):d}, tests = {options.get('tests', 0):d}"
        return f"describe({r_fit(formula, family, **options)}, {flags})"

    return ask_r(study, {at: call(*model) for at, model in enumerate(MODELS)}, PREAMBLE)


@needs_r
@pytest.mark.parametrize("at", range(len(MODELS)), ids=[model[0] for model in MODELS])
def test_fit_equals_r(members, answers, at):
    formula, family, options = MODELS[at]
    assert_matches(members.run("glm", formula=formula, family=family, **options).model_dump(), answers[at])


def test_products_of_two_levels_are_not_shared(members):
    members.run("glm", formula="died ~ ward + age", family="binomial")
    # The ones, age and the response among themselves; then each level with those and with itself.
    assert dict(members.openings)["pooled moments"].size == 6 + 12 * 4


def lopsided(folder, levels, covariates, seed, **codebook):
    """The first site has one row in the reference level and in two others, and none in a fourth."""
    rng, names = np.random.default_rng(seed), [f"x{at}" for at in range(covariates)]
    usual = np.arange(levels * 4) % levels
    codes = [np.append(np.tile(usual[usual > 3], 1 + covariates // levels), [0, 1, 2]), *[usual] * 2]
    group = np.concatenate(codes)
    frame = pd.DataFrame(rng.normal(size=(len(group), covariates)), columns=names).assign(
        site=cohort.sites(*map(len, codes)),
        group=[f"g{code}" for code in group],
        y=rng.normal(size=len(group)),
        w=rng.uniform(1, 2, len(group)),
    )
    variables = dict.fromkeys([*names, "y", "w"], cohort.number())
    variables["group"] = cohort.category(*(f"g{code}" for code in range(levels)))
    study = cohort.deal(folder, frame, variables, **codebook)
    return study, "y ~ " + " + ".join(["group", *names]), np.column_stack([np.eye(levels)[group], frame[names]])


def leverages(matrix):
    axes, sizes, _ = np.linalg.svd(matrix, full_matrices=False)
    return (axes[:, sizes > 1e-9 * sizes[0]] ** 2).sum(axis=1)


@pytest.mark.parametrize("variant", ["", "weights", " + 0", " + strata(site)"])
def test_leverage_with_many_levels_is_judged_on_the_pooled_rows(tmp_path, variant):
    study, formula, matrix = lopsided(tmp_path, 12, 1, seed=len(variant))
    request = {"formula": formula, "weights": "w"} if variant == "weights" else {"formula": formula + variant}
    if variant == "weights":
        matrix = matrix * np.sqrt(study.pooled.w.to_numpy())[:, None]
    if "strata" in variant:
        matrix = matrix - pd.DataFrame(matrix).groupby(study.pooled.site).transform("mean").to_numpy()
    highest = leverages(matrix).max()

    members = MemoryConsortium(study, FORGETFUL | {"max_leverage": highest * 1.002})
    assert members.run("glm", **request).n == len(matrix)
    assert "verdict: leverage" in dict(members.openings)
    members = MemoryConsortium(study, FORGETFUL | {"max_leverage": highest * 0.998})
    with pytest.raises(smpc.Refused, match="leverage above"):
        members.run("glm", **request)
    assert all(label == "masked" or label.startswith("verdict") for label, _ in members.openings)


def test_200_levels_go_through_where_a_site_has_one_person_in_some(tmp_path):
    study, formula, matrix = lopsided(tmp_path, 200, 3, seed=1)
    fit = MemoryConsortium(study, FORGETFUL).run("glm", formula=formula)
    expected = np.linalg.lstsq(matrix, study.pooled.y)[0]
    assert [each.estimate for each in fit.coefficients[-3:]] == pytest.approx(expected[-3:], rel=1e-7)


def test_with_too_many_covariates_to_invert_a_bound_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SECRET_LEVERAGE_PARAMETERS", 4)
    rng, serial = np.random.default_rng(2), np.arange(600)
    frame = pd.DataFrame(rng.normal(1e6, 1, (600, 7)), columns=list("abcdefy"))
    rare = (serial == 0) | ((serial >= 200) & (serial % 40 == 1))
    frame = frame.assign(site=cohort.sites(200, 200, 200), serial=rng.permutation(600), rare=rare * 1)
    variables = dict.fromkeys([*"abcdefy", "serial", "twin"], cohort.number()) | {"rare": cohort.FLAG}
    study = cohort.deal(tmp_path, frame.assign(twin=frame.serial), variables)
    formula, members = "y ~ a + b + c + d + e + f + rare", MemoryConsortium(study, FORGETFUL)
    assert members.run("glm", formula=formula).n == 600
    assert "verdict: leverage" in dict(members.openings)
    with pytest.raises(smpc.Refused, match="max_leverage"):
        members.run("glm", formula=f"{formula} + I(serial > 300) + I(twin >= 300)")

    # The bound is the leverage in a model where each site has its own intercept and slopes.
    own = np.column_stack([np.ones(600), frame[list("abcdef")] - 1e6])
    bound = leverages(np.column_stack([*(own * (serial // 200 == at)[:, None] for at in range(3)), rare])).max()
    assert MemoryConsortium(study, FORGETFUL | {"max_leverage": bound * 1.002}).run("glm", formula=formula).n == 600
    with pytest.raises(smpc.Refused, match="max_leverage"):
        MemoryConsortium(study, FORGETFUL | {"max_leverage": bound * 0.998}).run("glm", formula=formula)
