"""Linear, logistic and Poisson fits on 1M rows beside glum: 20 covariates, those and 200 levels, and 200 covariates.

glum gets its own matrix type ready made, with the category held sparse, its solver for unpenalised models, and both
cores. "glum" does what smpc does: it converges to 1e-8 and computes standard errors. "glum, rough" keeps the default
tolerance of 1e-4, and computes no errors. statsmodels and R are in `test_regression.py`: they are slower than glum on
20 covariates, and write out every level of a category.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import tabmat
import tomli_w
from glum import GeneralizedLinearRegressor

import smpc
from benchmarks.support import UNLIMITED
from tests.support import cohort

ROWS = 1_000_000
SHAPES = {"20 covariates": (20, 0), "20 covariates and 200 levels": (20, 200), "200 covariates": (200, 0)}
each_family = pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])


@pytest.fixture(scope="module", params=SHAPES)
def data(request):
    (covariates, levels), rng = SHAPES[request.param], np.random.default_rng(13)
    x = rng.standard_normal((covariates, ROWS))
    x += 0.4 * rng.normal(size=ROWS)
    eta, names = rng.normal(0, 0.6 / covariates**0.5, covariates) @ x, [f"x{at}" for at in range(covariates)]
    columns, variables = dict(zip(names, x, strict=True)), dict.fromkeys(names, cohort.number())
    matrix = tabmat.DenseMatrix(x.T)
    if levels:
        codes, labels = rng.integers(0, levels, ROWS), np.array([f"area {at:03}" for at in range(levels)])
        eta += rng.normal(0, 0.3, levels)[codes]
        # In `district`, the first site has one person in the last level.
        lonely = rng.integers(0, levels - (np.arange(ROWS) < ROWS // 3))
        lonely[0] = levels - 1
        columns |= {"area": labels[codes], "district": labels[lonely]}
        variables |= dict.fromkeys(["area", "district"], cohort.category(*labels.tolist()))
        names, matrix = [*names, "area"], tabmat.SplitMatrix([matrix, tabmat.CategoricalMatrix(codes, drop_first=True)])
    outcomes = {
        "gaussian": rng.normal(eta),
        "binomial": (rng.logistic(eta) > 1) * 1,
        "poisson": rng.poisson(np.exp(eta)),
    }
    variables |= dict.fromkeys(outcomes, cohort.number()) | {"binomial": cohort.FLAG}
    return SimpleNamespace(
        name=request.param,
        columns=columns | outcomes,
        variables=variables,
        terms=" + ".join(names),
        matrix=matrix,
        repeats={"rounds": 3, "warmup": 1} if covariates < 100 else {"rounds": 1, "warmup": 0},
        fits={},
    )


@pytest.fixture(scope="module")
def consortium(data, tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("wide"), pl.DataFrame(data.columns)
    files = [folder / f"site-{number}.parquet" for number in range(3)]
    for number, file in enumerate(files):
        frame[number * ROWS // 3 : (number + 1) * ROWS // 3].write_parquet(file, compression="uncompressed")
    (folder / "codebook.toml").write_text(tomli_w.dumps({"variables": data.variables}))
    with smpc.local(files, folder / "codebook.toml", UNLIMITED) as running:
        yield running
    for file in files:
        file.unlink()


def work(family, data):
    return f"{family}, 1M rows, {data.name}"


def by_glum(data, family, **options):
    model = GeneralizedLinearRegressor(family=family, alpha=0, solver="irls-ls", robust=False, **options)
    return model.fit(data.matrix, data.columns[family].astype(float), store_covariance_matrix=bool(options))


@each_family
def test_smpc(race, data, consortium, family):
    spaces = itertools.count()

    def run():
        # Another text each time, or the history would take it for a repeat.
        return consortium.glm(f"{family} ~ {data.terms}{' ' * next(spaces)}", family)

    data.fits[family] = race(work(family, data), "smpc, Python", run, **data.repeats)
    assert data.fits[family].n == ROWS


def test_smpc_with_leverage_checked_in_secret(race, data, consortium):
    if "district" not in data.columns:
        pytest.skip("no category")

    def run():
        return consortium.glm(f"binomial ~ {data.terms.replace('area', 'district')}", "binomial")

    result = race(work("binomial", data), "smpc, a site has 1 in a level", run, rounds=1, warmup=0)
    assert result.n == pytest.approx(ROWS, abs=10 * (result.noise or 0))  # with `area`, its sets are too many to test


@each_family
def test_glum(race, data, family):
    fit = race(work(family, data), "glum", lambda: by_glum(data, family, gradient_tol=1e-8), **data.repeats)
    if own := data.fits.get(family):
        assert [each.estimate for each in own.coefficients[1:]] == pytest.approx(fit.coef_, abs=1e-5)


@each_family
def test_rough_glum(race, data, family):
    assert race(work(family, data), "glum, rough", lambda: by_glum(data, family), **data.repeats).n_iter_
