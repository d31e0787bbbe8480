"""Which models open their matrices. Each case is tried with an overlap that is safe, and with one that is not."""

import functools

import numpy as np
import pandas as pd
import pytest

import smpc
from protocols.models.product_cores import CoreSearch, _Products
from protocols.models.rare_products import RareProducts
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.memory import MemoryConsortium

WARDS = [f"w{at}" for at in range(70)]


@pytest.fixture
def is_secret(tmp_path, monkeypatch):
    """Stops the fit once it has chosen its path."""
    verdicts, found = [], RareProducts.found

    async def stop(*arguments):
        verdicts.append(await found(*arguments))
        raise smpc.FitError("chosen")

    def ask(frame, terms):
        variables = dict.fromkeys(frame.columns.drop("site"), cohort.number())
        variables |= {"a": cohort.FLAG, "b": cohort.FLAG, "ward": cohort.category(*WARDS)}
        with pytest.raises(smpc.FitError, match="chosen"):
            MemoryConsortium(cohort.deal(tmp_path, frame, variables), FORGETFUL).run("glm", formula=f"y ~ {terms}")
        return verdicts[-1]

    monkeypatch.setattr(RareProducts, "found", stop)
    return ask


def people(sizes, overlaps, numbers=1):
    """At each site, so many people have both flags."""
    rng, serial = np.random.default_rng(3), np.concatenate([np.arange(size) for size in sizes])
    frame = pd.DataFrame(rng.normal(2000, 5, (len(serial), numbers + 1)).round(2))
    frame.columns, both = ["y", *(f"x{at}" for at in range(numbers))], serial < np.repeat(overlaps, sizes)
    flags = {"a": 1 * (both | (serial % 3 == 0)), "b": 1 * (both | (serial % 3 == 1))}
    return frame.assign(site=cohort.sites(*sizes), ward=np.take(WARDS, serial % len(WARDS)), **flags)


@pytest.mark.parametrize(
    ("sizes", "overlaps", "secret"),
    [
        ((200, 200, 200), (30, 0, 0), True),  # wholly at one site
        ((200, 200, 200), (30, 1, 1), True),
        ((200, 200, 200), (2, 2, 0), True),
        ((200, 200, 200), (0, 0, 1), True),
        ((200, 200, 200), (0, 0, 0), False),
        ((200, 200, 200), (30, 20, 1), False),
        ((200, 200, 6), (30, 20, 1), False),
    ],
)
def test_an_overlap_is_opened_only_if_it_is_empty_or_a_safe_group(is_secret, sizes, overlaps, secret):
    assert is_secret(people(sizes, overlaps), "a + b + x0 + I(x0^2)") == secret


def test_two_sites_cannot_vouch_for_a_product_that_is_far_larger_at_a_third(is_secret):
    frame = people((200, 200, 200), (0, 0, 1))
    noise = np.random.default_rng(0).uniform(0, 1e-4, len(frame))
    assert is_secret(frame.assign(x0=frame.a + noise), "x0 + b")


@pytest.mark.parametrize(("overlaps", "secret"), [((90, 90, 90), False), ((0, 1, 0), True), ((90, 0, 0), True)])
def test_many_covariates(is_secret, overlaps, secret):
    terms = " + ".join(["a", "b", *(f"x{at}" for at in range(38))])
    assert is_secret(people((1500,) * 3, overlaps, 38), terms) == secret


@pytest.mark.parametrize(("kept", "secret"), [(slice(0), False), (slice(0, 1), True), (slice(20, None), False)])
def test_many_levels(is_secret, kept, secret):
    """In one ward, the flag is taken from all but some."""
    frame = people((4200,) * 3, (0, 0, 0), 2)
    flagged = frame.index[(frame.ward == "w7") & (frame.a == 1)]
    frame.loc[flagged.difference(flagged[kept]), "a"] = 0
    assert is_secret(frame, "ward + a + x0 + x1") == secret


def test_levels_that_are_judged_together_get_the_cores_that_they_would_get_alone(is_secret, monkeypatch):
    plain, outcomes = CoreSearch._plain, set()

    def compare(search, at, products, values, places, rows):
        cores = plain(search, at, products, values, places, rows)
        for core, own, size in zip(cores, places, rows, strict=True):
            alone, doubtful = search._peel(at, products, values[:, own], None, size, search._limit)
            outcomes.add(core is None)
            if core:
                assert core.complete == alone.complete and not doubtful.any()
                np.testing.assert_allclose(*(each.directions.T @ each.directions for each in (core, alone)), atol=1e-6)
        return cores

    monkeypatch.setattr(CoreSearch, "_plain", compare)
    assert not is_secret(people((4200,) * 3, (0, 0, 0), 2), "ward + a + x0 + x1")
    assert outcomes == {False, True}


@pytest.mark.parametrize("both", [1, 0])
def test_a_large_site_finds_an_overlap_that_its_sample_lacks(is_secret, both):
    frame = people((4000, 4000, 4000), (0, 0, 0))
    frame.loc[8001, ["a", "b"]] = both, 1
    assert is_secret(frame, "a + b + x0") == bool(both)


@pytest.mark.parametrize("columns", [2, 3, 8])
def test_no_corner_of_the_ranges_is_beyond_the_bound_that_spares_a_pass(columns):
    rng = np.random.default_rng(columns)
    mixing, extents = np.tril(rng.normal(size=(columns, columns))), rng.uniform(1, 9, columns)
    products = _Products(mixing, *np.triu_indices(columns))
    norms = np.linalg.norm(products.of(rng.normal(size=(columns, 200))), axis=1)
    corners = rng.choice([-1, 1], (columns, 2000)) * extents[:, None]
    longest = ((products.of(corners) / norms[:, None]) ** 2).sum(axis=0).max()
    assert longest <= products.bound_on_length(extents, norms) < 100 * longest


@pytest.fixture
def secret_tests(monkeypatch):
    """One entry for each site that is asked to vouch."""
    asked, vouch = [], RareProducts.vouch
    monkeypatch.setattr(RareProducts, "vouch", functools.wraps(vouch)(lambda *both: asked.append(1) or vouch(*both)))
    return asked


@pytest.mark.parametrize("terms", ["a * x0 + x1", "x0 * x1 + b", "a * b * x0", "x1 + x0 * factor(a + b)", "b / x0"])
def test_products_that_an_interaction_repeats_need_no_secret_test(is_secret, secret_tests, terms):
    assert not is_secret(people((900,) * 3, (150,) * 3, 2), terms)
    assert not secret_tests


@pytest.mark.parametrize("terms", ["a * x0 + x1", "a:x0 + x1", "x1 + a / x0", "factor(a) * x1 + x0"])
@pytest.mark.parametrize("exceptions", [0, 1])
def test_an_interaction_hides_no_rare_product(is_secret, terms, exceptions):
    """Among the flagged, two numbers are equal, but for any exception. So a × (x1 − x0) is that person's."""
    frame = people((400,) * 3, (0, 0, 0), 2)
    alike = frame.index[frame.a == 1][exceptions:]
    frame.loc[alike, "x1"] = frame.x0[alike]
    assert is_secret(frame, terms) == bool(exceptions)
