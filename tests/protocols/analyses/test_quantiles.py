"""Quantiles against R and NumPy, what the search opens, and the rule on ranks."""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import smpc
from protocols.consortium.codebook import Number
from protocols.descriptive.ranks.scales import scale_of
from protocols.descriptive.ranks.search import PATH
from protocols.mpc.comparison import Signs
from protocols.rows import BLOCK_ROWS
from protocols.runtime.site_job import SiteJob
from protocols.sharing.field import NARROW
from tests.conftest import FORGETFUL
from tests.support import cohort
from tests.support.descriptive import has_no_exact_answer, raw_release
from tests.support.memory import MemoryConsortium, compute
from tests.support.oracle import ask_r, assert_matches, needs_r

REQUESTS = [
    {"variable": "age"},
    {"variable": "bmi", "probs": [0.975, 0.025, 1 / 3, 0.8413447460685429]},
    {"variable": "crp", "by": "stage", "where": "age >= 40 & crp < 20"},
    {"variable": "years", "probs": [0.5], "by": "cut(age, c(0, 50, 65, 100))"},
    {"variable": "visits", "probs": [0.02, 0.1, 0.99]},
    {"variable": "stamp", "by": "smoker"},
    {"variable": "diagnosed", "by": "sex"},
]


def small_study(folder, x, variable=None, **columns):
    """People are dealt to three sites in turn."""
    serial = np.arange(len(x))
    frame = pd.DataFrame({"site": [f"site-{at % 3}" for at in serial], "serial": serial, "x": x, **columns})
    variables = {"serial": cohort.number(0, 10**6, 0), "x": variable or cohort.number()}
    return cohort.deal(folder, frame, variables | {name: cohort.category(*"abcd") for name in columns})


def values(result):
    return [row.value for row in result.rows]


@needs_r
def test_quantiles_match_r(consortium, study):
    def in_r(request):
        probs = ", ".join(map(repr, request.get("probs", [0.25, 0.5, 0.75])))
        groups = f"split(as.numeric({request['variable']}), {request.get('by', '1')})"
        each = f"lapply({groups}, quantile, c({probs}), na.rm = TRUE)"
        return f"I(unname(unlist(with(subset(d, {request.get('where', 'TRUE')}), {each}))))"

    expected = ask_r(study, dict(enumerate(map(in_r, REQUESTS))))
    for at, request in enumerate(REQUESTS):
        assert_matches(values(consortium.quantiles(**request)), expected[at], rel=1e-13, at=str(request))


def test_result_has_counts_iqr_and_dates(consortium, study):
    result = consortium.quantiles("bmi", by="sex")
    for group, (level, bmi) in zip(result.groups, study.pooled.groupby("sex").bmi, strict=True):
        assert (group.group, group.n, group.missing) == (level, bmi.count(), bmi.isna().sum())
        assert group.iqr == pytest.approx(bmi.quantile(0.75) - bmi.quantile(0.25))
    median = str(pd.to_datetime(study.pooled.diagnosed).median().date())
    dates = consortium.quantiles("diagnosed", 0.5)
    assert dates.to_dict()["rows"][0]["date"] == median
    assert median in repr(dates)


RNG = np.random.default_rng(4)
AWKWARD = {
    "all magnitudes": (RNG.choice([-1, 1], 90) * 10.0 ** RNG.uniform(-300, 300, 90), cohort.number()),
    "neighbouring floats": (1 + RNG.permutation(90) * 2.0**-52, cohort.number(0, 2)),
    "subnormal": (RNG.integers(-40, 40, 90) * 5e-324, cohort.number(-1, 1)),
    "both zeros": (RNG.choice([-0.0, 0.0, -1.5, 2.5], 90), cohort.number()),
    "at the codebook's ends": (RNG.choice([-2.5, 7.25], 90), cohort.number(-2.5, 7.25)),
    "at the grid's ends": (RNG.choice([-2.5, 7.25], 90), cohort.number(-2.5, 7.25, 2)),
    "a few floats around a power of two": (2 + RNG.integers(-9, 9, 90) * 2.0**-51, cohort.number(2 - 1e-14, 2 + 1e-14)),
    "one possible value": (np.full(90, 3.0), cohort.number(3, 3, 0)),
    "decimals with no range": (RNG.normal(0, 9, 90).round(2), cohort.number(decimals=2)),
    "a grid too long to use": (RNG.integers(0, 10**15, 90).astype(float), cohort.number(0, 1e15, 0)),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_order_statistics_are_exact(tmp_path, case):
    x, variable = AWKWARD[case]
    ranks = np.array([6, 20, 45, 60, 83])
    memory = MemoryConsortium(small_study(tmp_path, x, variable), FORGETFUL)
    assert values(memory.run("quantiles", variable="x", probs=list(ranks / 89))) == list(np.sort(x)[ranks])


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from([4, 64, 4096]), st.booleans())
def test_cuts_close_in_on_any_float(value, parts, bounded):
    scale = scale_of(Number(type="number", **({"min": min(value, 0), "max": max(value, 1)} if bounded else {})))
    low, high = scale.ends
    for _ in range(70):
        if low < high:
            points = scale.points(low, high, parts)
            assert 0 < len(points) < parts and (points[1:] > points[:-1]).all()
            at = points.searchsorted(scale.numbers(np.array([value]))[0])
            low, high = [low, *(points + 1).tolist()][at], [*points.tolist(), high][at]
    assert low == high and scale.value(np.array([low]))[0] == value


@settings(max_examples=15)
@given(st.lists(st.integers(1 - 2**30, 2**30 - 1), max_size=30), st.sampled_from([1, 2]))
def test_signs(numbers, threshold):
    numbers = np.array([*numbers, 0, 1, -1, 2**30 - 1, 1 - 2**30])

    async def signs(mpc, shared):
        return await Signs(mpc).negative("signs", shared)

    found = compute(signs, (NARROW, numbers), parties=2 * threshold + 1, threshold=threshold)
    assert found.tolist() == (numbers < 0).tolist()


def test_groups_that_span_several_blocks_of_rows(tmp_path):
    rng = np.random.default_rng(5)
    x, g = rng.normal(0, 1, 3 * BLOCK_ROWS + 900).round(5), rng.choice(list("abd"), 3 * BLOCK_ROWS + 900)
    memory = MemoryConsortium(small_study(tmp_path, x, cohort.number(-9, 9, 5), g=g), FORGETFUL)
    expected = [np.quantile(x[g == level], 0.3) if level != "c" else None for level in "abcd"]
    assert_matches(values(memory.run("quantiles", variable="x", probs=0.3, by="g")), expected, rel=1e-13)


def view(memory):
    """All that the first party opened, with each verdict as its yes or no, and only the shape of what is masked."""
    return [
        (label, each.shape if label == "masked" else (each == 0).tolist())
        for label, each in memory.openings
        if label != "verdict: differences"
    ]


@pytest.mark.parametrize("analysis", ["quantiles", "table_one"])
def test_on_a_grid_the_parties_see_nothing_of_the_values_or_the_size(tmp_path_factory, analysis):
    views = []
    for people, centre in [(40, 20), (700, 50)]:
        x = np.random.default_rng(people).normal(centre, 3, people).round(1)
        memory = MemoryConsortium(small_study(tmp_path_factory.mktemp("grid"), x, cohort.number(0, 70, 1)), FORGETFUL)
        memory.run(analysis, **{"variable": "x"} if analysis == "quantiles" else {"variables": "x"})
        views.append(view(memory))
    assert views[0] == views[1]
    assert all(label.startswith(("verdict: ", "masked")) for label, _ in views[0])


def test_moving_the_people_at_the_median_changes_nothing_for_parties_or_sites(tmp_path_factory):
    x, seen = np.sort(np.random.default_rng(1).normal(50, 9, 300)), []
    for shift, order in [(0, np.arange(300)), (1e-5, np.random.default_rng(2).permutation(300))]:
        moved = x + shift * np.isin(np.arange(300), [149, 150])
        memory = MemoryConsortium(small_study(tmp_path_factory.mktemp("path"), moved[order]), FORGETFUL)
        with ranges_asked() as asked:
            assert values(memory.run("quantiles", variable="x", probs=0.5)) == [np.median(moved)]
        seen.append((view(memory), asked))
    assert seen[0] == seen[1]


@contextlib.contextmanager
def ranges_asked():
    """Every range that an instruction names to a site."""
    asked, follow = [], SiteJob.follow

    def noting(site, instruction, digest):
        for name in {"ranges", "short", "sparse"} & instruction.arguments.keys():
            asked.extend(map(tuple, instruction.arguments[name][:, 2:].tolist()))
        return follow(site, instruction, digest)

    with mock.patch.object(SiteJob, "follow", noting):
        yield asked
    asked.sort()


def test_99_quantiles_show_no_range_with_less_than_a_safe_group(tmp_path):
    x, probs = np.random.default_rng(3).lognormal(1, 1, 1000), np.arange(1, 100) / 100
    memory = MemoryConsortium(small_study(tmp_path, x), FORGETFUL)
    with ranges_asked() as asked:
        assert values(memory.run("quantiles", variable="x", probs=list(probs))) == pytest.approx(
            np.quantile(x, probs), rel=1e-14
        )
    numbers = x.view(np.int64)
    assert len(set(asked)) > 20
    assert min(((low <= numbers) & (numbers <= high)).sum() for low, high in asked) >= 5
    assert all(label.startswith(("verdict: ", "masked", PATH)) for label, _ in memory.openings)


def test_the_analyst_gets_a_quantile_and_not_its_two_values(tmp_path_factory):
    sides = [*np.linspace(33, 35, 20), *np.linspace(50, 60, 20)]
    request = {"analysis": "quantiles", "variable": "x", "probs": 0.5}
    one, other = (
        raw_release(
            MemoryConsortium(small_study(tmp_path_factory.mktemp("two"), [*sides, *middle]), FORGETFUL), request
        )
        for middle in ([40.25, 41.75], [38.5, 43.5])
    )
    assert one == other


@pytest.mark.parametrize(
    ("case", "sites"), [*((case, 3) for case in AWKWARD), ("both zeros", 9), ("all magnitudes", 9)]
)
def test_quantiles_between_two_values(tmp_path, case, sites):
    x, variable = AWKWARD[case]
    probs = [0.1, 1 / 3, 0.5, 0.8413447460685429]
    frame = pd.DataFrame({"site": [f"site-{at % sites}" for at in range(len(x))], "x": x})
    memory = MemoryConsortium(cohort.deal(tmp_path, frame, {"x": variable}), FORGETFUL)
    found = values(memory.run("quantiles", variable="x", probs=probs))
    assert found == pytest.approx(np.quantile(x, probs), rel=1e-12, abs=1e-323)


@pytest.mark.parametrize("sites", [3, 7])
@pytest.mark.parametrize("last_site_is_low", [False, True])
def test_the_upper_value_can_lie_far_beyond_the_range_of_the_lower(tmp_path, sites, last_site_is_low):
    rng = np.random.default_rng(7)
    x, homes = np.append(rng.uniform(-2.001, -2, 100), rng.uniform(700, 700.001, 100)), np.arange(200) % sites
    homes[100:] %= sites - last_site_is_low
    frame = pd.DataFrame({"site": [f"site-{each}" for each in homes], "x": x})
    memory = MemoryConsortium(cohort.deal(tmp_path, frame, {"x": cohort.number()}), FORGETFUL)
    assert values(memory.run("quantiles", variable="x", probs=0.5)) == pytest.approx([np.median(x)], rel=1e-14)


def test_a_grid_takes_no_round_of_its_own_and_short_decimals_few(tmp_path_factory):
    x = RNG.normal(27, 4, 200).round(1)

    def rounds(variable):
        memory = MemoryConsortium(small_study(tmp_path_factory.mktemp("rounds"), x, variable), FORGETFUL)
        memory.run("quantiles", variable="x")
        return memory.sites["site-0"].job.next_round - 1

    assert rounds(cohort.number(10, 70, 1)) == 0
    assert rounds(cohort.number()) <= 2


@pytest.mark.parametrize("probs", [[0], [1], [0.5, 1 - 1e-15]])
def test_extremes_are_never_released(consortium, probs):
    with pytest.raises(smpc.Refused, match="minimum and the maximum"):
        consortium.quantiles("age", probs)


@pytest.mark.parametrize(
    ("people", "probs"), [(11, [0.5]), (21, [0.25, 0.5, 0.75]), (101, [0.95]), (101, [0.05]), (51, [0.4, 0.5])]
)
def test_ranks_need_min_count_people_on_each_side(tmp_path, people, probs):
    memory = MemoryConsortium(small_study(tmp_path, np.arange(people) ** 2.0), FORGETFUL)
    expected = np.quantile(np.arange(people) ** 2.0, probs)
    assert values(memory.run("quantiles", variable="x", probs=probs)) == pytest.approx(expected)
    with pytest.raises(smpc.Refused, match=f"at least {people} people"):
        memory.run("quantiles", variable="x", probs=probs, where="serial > 0")
    assert all(label.startswith(("verdict: ", "masked")) for label, _ in memory.openings)


def test_the_search_that_begins_beside_the_guards_shows_no_range_of_what_they_stop(tmp_path):
    groups = ["a"] * 12 + ["b"] * 3 + ["c"] * 60 + ["d"] * 60
    x = np.random.default_rng(6).uniform(1, 2, len(groups)) * np.repeat([1, 16, 256, 4096], [12, 3, 60, 60])
    memory = MemoryConsortium(small_study(tmp_path, x, g=groups))
    with ranges_asked() as asked:
        found = values(memory.run("quantiles", variable="x", probs=[0.25, 0.75], by="g"))
    assert found[:4] == [None] * 4  # b is unsafe, and a covers it
    assert found[4:] == pytest.approx(np.quantile(x[15:].reshape(2, -1), [0.25, 0.75], axis=1).T.ravel())
    assert asked and all(high >= np.float64(256).view(np.int64) for _, high in asked)
    assert dict(memory.openings[::-1])[PATH].shape[0] == 4  # the quantiles that are shown
    for fields in ({"where": "serial < 4"}, {"probs": 0.01}):
        with pytest.raises(smpc.Refused):
            memory.run("quantiles", variable="x", **fields)
        assert PATH not in dict(memory.openings)


def test_a_refusal_cannot_count_a_hidden_group(tmp_path):
    memory = MemoryConsortium(small_study(tmp_path, np.arange(74.0), g=["a"] * 2 + ["b"] * 30 + ["c"] * 42))
    with pytest.raises(smpc.Refused, match="at least 501 people"):
        memory.run("quantiles", variable="x", probs=[0.5, 0.51])
    assert [each.n for each in memory.run("quantiles", variable="x", by="g").groups] == [None, None, 42, None]
    for fields in ({"probs": 0.01}, {"probs": 0.4}, {"probs": list(5 / np.arange(20, 40)), "by": "serial > 0"}):
        assert has_no_exact_answer(memory.run, "quantiles", variable="x", where="g == 'b'", **fields)
        assert "verdict: ranks" not in dict(memory.openings)


def test_a_group_gives_few_exact_quantiles_and_none_without_one_person(tmp_path):
    """Otherwise its values could be read off one by one, or the person's from the ranks that move."""
    memory = MemoryConsortium(small_study(tmp_path, np.arange(21.0)))

    def ask(prob, **fields):
        return memory.run("quantiles", variable="x", probs=prob, **fields)

    first = ask(0.5)
    memory.restart(*memory.sites)
    assert has_no_exact_answer(ask, 0.5, where="serial != 17")
    exact = [not ask(rank / 20).approximate for rank in (5, 6, 7, 8, 9, 11, 12, 13)]
    assert exact[0]
    assert 1 + sum(exact) <= 8
    assert values(ask(0.5)) == values(first) == [10]


@pytest.fixture
def chosen(tmp_path):
    """Whoever knows the serial numbers would like to list the people of group a."""
    groups = np.random.default_rng(0).choice(list("ab"), 300)
    return small_study(tmp_path, np.arange(300.0), cohort.number(0, 300, 0), g=groups), np.flatnonzero(groups == "a")


@pytest.mark.parametrize("selector", [{"where": "g == 'a'"}, {"by": "g"}])
@pytest.mark.parametrize("probs", [[0.37], [0.2001, 0.5], np.arange(1, 20) / 20], ids=len)
def test_odd_or_many_quantiles_of_a_chosen_group_are_not_exact(chosen, selector, probs):
    request = {"variable": "x", "probs": list(probs), **selector}
    assert has_no_exact_answer(MemoryConsortium(chosen[0]).run, "quantiles", **request)


def test_usual_quantiles_of_a_chosen_group_and_any_of_everyone_are_exact(chosen):
    memory, usual = MemoryConsortium(chosen[0]), [0.05, *np.arange(1, 10) / 10, 0.25, 0.75, 0.95]
    assert values(memory.run("quantiles", variable="x", probs=usual, where="g == 'a'")) == pytest.approx(
        np.quantile(chosen[1], usual)
    )
    odd = memory.run("quantiles", variable="serial", probs=[0.37], where="serial < 200")
    assert values(odd) == pytest.approx([0.37 * 199])


@pytest.mark.usefixtures("seeded_noise")
def test_an_approximate_quantile_is_seldom_a_persons_value(chosen):
    memory = MemoryConsortium(chosen[0])
    memory.run("quantiles", variable="x", where="g == 'a'")
    results = [memory.run("quantiles", variable="x", where=f"g == 'a' & serial != {each}") for each in chosen[1][:6]]
    assert all(each.approximate for each in results)
    assert np.isin([values(each) for each in results], chosen[1]).sum() <= 1


def test_small_groups_lose_their_outer_quantiles_or_are_hidden(tmp_path):
    groups = ["a"] * 2 + ["b"] * 30 + ["c"] * 12 + ["d"] * 30
    memory = MemoryConsortium(small_study(tmp_path, np.arange(74.0), g=groups))
    result = memory.run("quantiles", variable="x", by="g")
    assert [group.n for group in result.groups] == [None, None, 12, 30]
    assert values(result) == [*[None] * 6, None, 37.5, None, 51.25, 58.5, 65.75]
    assert memory.sites["site-0"].outcomes == ["suppressed"]
    assert values(memory.run("quantiles", variable="x", probs=0.001, by="g")) == [None] * 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"variable": "sex"}, "has no quantiles"),
        ({"variable": "smoker"}, "has no quantiles"),
        ({"variable": "agee"}, "Did you mean 'age'"),
        ({"variable": "age", "probs": [50]}, "less than or equal to 1"),
        ({"variable": "age", "probs": []}, "at least 1"),
        ({"variable": "age", "by": "factor(visits)", "probs": list(np.arange(1, 10) / 10)}, "more than 3,000"),
        ({"variable": "bmi", "where": "age > 0 & (serial == 17 | bmi < 18 | bmi > 37)"}, "single out"),
        ({"variable": "bmi", "by": "serial == 17 | bmi < 18 | bmi > 37"}, "single out"),
    ],
)
def test_bad_requests(consortium, fields, message):
    with pytest.raises(smpc.InvalidRequest, match=message):
        consortium.quantiles(**fields)
