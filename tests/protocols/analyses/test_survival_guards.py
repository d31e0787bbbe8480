"""What the survival analyses open, hide and refuse."""

import re
import threading
import time

import numpy as np
import pytest
from statsmodels.duration.survfunc import survdiff

import smpc
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Product
from protocols.sharing.field import NARROW, field_with
from smpc import demo_data
from tests.conftest import FORGETFUL
from tests.support import cohort, registry
from tests.support.descriptive import raw_release
from tests.support.memory import MemoryConsortium

CURVE = "Surv(time, event) ~ 1"
TESTED = {"test_proportional_hazards": True}
TOTALS = "score, information, log likelihood"
TEST_TOTALS = "score and information of the test"
TIES = "tie sizes, shuffled"
IN_A_FIT = {"pooled moments", "pooled count", TOTALS}
REQUESTS = [
    ("kaplan_meier", "Surv({}, died) ~ sex", {"times": [1]}, set()),
    ("log_rank", "Surv({}, died) ~ stage + strata(sex)", {}, {"pooled count"}),
    ("cox", "Surv({}, died) ~ age + sex", {"ties": "breslow", "robust": True}, IN_A_FIT | {"products of residuals"}),
    ("cox", "Surv({}, died) ~ age + sex", TESTED, IN_A_FIT | {TIES, TEST_TOTALS}),
    ("cox", "Surv({}, died) ~ age + sex + strata(site)", TESTED, IN_A_FIT | {TEST_TOTALS}),
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return registry.write(tmp_path_factory.mktemp("registry"))


@pytest.mark.parametrize(("analysis", "formula", "options", "allowed"), REQUESTS)
def test_nothing_that_is_opened_is_tied_to_a_time_point(study, analysis, formula, options, allowed):
    consortium, grid = MemoryConsortium(study), 111
    consortium.run(analysis, formula=formula.format("years"), **options)
    seen = {}
    for label, values in consortium.openings:
        seen.setdefault(label, []).append(values.ravel())
    # The history opens a random multiple of the products of its sets, which are the bins and not the time points.
    for values in seen.pop("dependent sets", []):
        assert len(values) < grid**2 and (not values.any() or np.median(values[values > 0]) > 2**20)
    assert {label for label in seen if label != "masked" and not label.startswith("verdict: ")} == allowed

    # Totals have a size set by the two coefficients, and verdicts by the groups, the bins and the history.
    for label in allowed - {TIES}:
        assert max(map(len, seen[label])) <= 10 < grid
    for values in seen["masked"]:
        if values.dtype == object:
            assert min(values) > 2**24
        elif len(values) >= grid:
            assert values.max() <= 1 or np.median(values) > NARROW.modulus / 4
    assert all(len(values) <= 2 for values in seen["verdict: ranges"])  # one bit, under two masks
    verdicts = [len(values) for label in seen if label.startswith("verdict: ") for values in seen[label]]
    assert all(size % grid for size in verdicts if size)

    if TIES in allowed:
        (sizes,) = seen[TIES]
        in_time = np.bincount((study.pooled.years[study.pooled.died == 1] * 100).round().astype(int), minlength=grid)
        assert sorted(sizes) == sorted(in_time)
        assert abs(np.corrcoef(sizes.astype(float), in_time)[0, 1]) < 0.5


def test_every_masked_value_lies_within_the_range_that_its_mask_is_made_for(study, monkeypatch):
    truncate, checked = Engine.truncate, []

    async def watched(mpc, products, drop, bits):
        shared = await mpc.reduce(products) if isinstance(products, Product) else products
        plain = shared.field.signed(await mpc.reveal("test", shared))
        checked.append(max(abs(plain.ravel()), default=0) < 2**bits)
        return await truncate(mpc, products, drop, bits)

    monkeypatch.setattr(Engine, "truncate", watched)
    consortium, formula = MemoryConsortium(study, FORGETFUL), "Surv(months, died) ~ stage"
    for analysis, options in [("kaplan_meier", {}), ("log_rank", {}), ("cox", TESTED | {"weights": "weight"})]:
        consortium.run(analysis, formula=formula, where="died == 1", **options)
    assert len(checked) > 500 and all(checked)


def test_the_opened_score_has_no_digits_to_spare(study):
    consortium = MemoryConsortium(study, FORGETFUL)
    consortium.run("cox", formula="Surv(months, died) ~ age", ties="breslow")
    first = next(values for label, values in consortium.openings if label == TOTALS)
    assert abs(field_with(255).signed(first)).max() < 2**53


def timeline(folder, events, censored):
    """People with events and censorings at these times, dealt out to the sites in turn."""
    return registry.small_study(folder, 100, time=[*events, *censored], event=[1] * len(events) + [0] * len(censored))


def curve(consortium, times, field="survival"):
    return [getattr(row, field) for row in consortium.run("kaplan_meier", formula=CURVE, times=times).rows]


def test_a_time_with_too_few_events_since_the_last_is_hidden(tmp_path):
    consortium = MemoryConsortium(timeline(tmp_path, [10] * 9 + [20] + [30] * 8, [90] * 12), FORGETFUL)
    assert curve(consortium, [5, 12, 15, 35]) == pytest.approx([1, 0.7, 0.7, 0.4])
    # Once something is hidden, a time with no events since the last looks the same.
    assert curve(consortium, [12, 15, 25, 35]) == [pytest.approx(0.7), None, None, pytest.approx(0.4)]
    assert consortium.sites["site-1"].outcomes[-1] == "suppressed"
    assert curve(consortium, list(range(1, 60))).count(None) == 57


def test_events_at_one_site_do_not_make_a_step(tmp_path):
    sites = ["a"] * 12 + list("abc") * 10
    study = registry.small_study(tmp_path, 100, time=[10] * 12 + [50] * 30, event=[1] * 24 + [0] * 18, site=sites)
    assert curve(MemoryConsortium(study), [20, 50]) == [None, pytest.approx(18 / 42)]


@pytest.mark.parametrize("history", [False, True])
def test_a_few_survivors_are_not_shown(tmp_path, history):
    consortium = MemoryConsortium(timeline(tmp_path, [10] * 12 + [20] * 12, [90]), {"check_differencing": history})
    result = consortium.run("kaplan_meier", formula=CURVE, times=[10, 20])
    assert result.rows[1].survival is result.groups[0].events is None
    # An exact curve tells that the one censored person stayed beyond 10, which only the history prevents.
    assert (result.rows[0].survival == pytest.approx(13 / 25, abs=1e-8)) == (not result.approximate) == (not history)


def test_a_shifted_time_cannot_isolate_an_event(tmp_path):
    consortium = MemoryConsortium(timeline(tmp_path, [10] * 9 + [20] + [30] * 8 + [40] * 9, [90] * 12))
    assert curve(consortium, [15]) == pytest.approx([30 / 39])
    shifted = consortium.run("kaplan_meier", formula=CURVE, times=[25])
    assert "estimates" in shifted.approximate and shifted.rows[0].survival != pytest.approx(29 / 39, abs=1e-8)
    assert curve(consortium, [15]) == pytest.approx([30 / 39]) == curve(consortium, [18])
    assert curve(consortium, [35]) == pytest.approx([21 / 39])


def test_a_number_at_risk_is_hidden_where_it_would_isolate_anyone(tmp_path):
    events, censored = [10] * 9 + [30] * 9 + [45] + [50] * 9, [15] * 6 + [35] + [90] * 12 + [95]
    consortium = MemoryConsortium(timeline(tmp_path, events, censored), FORGETFUL)
    assert curve(consortium, [20, 33], "n_risk") == [33, 24]
    assert curve(consortium, [20, 40], "n_risk") == [33, None]  # one person was censored in between
    assert curve(consortium, [93], "n_risk") == [None]  # one person is left
    assert None not in curve(consortium, [20, 40])


def test_a_number_at_risk_does_not_give_away_one_event_on_the_day(tmp_path):
    consortium = MemoryConsortium(timeline(tmp_path, [10] * 9 + [20] + [30] * 9, [90] * 12))
    assert curve(consortium, [20], "n_risk") == [None]


def test_a_shifted_time_tells_neither_that_one_person_left_nor_why(tmp_path):
    consortium = MemoryConsortium(timeline(tmp_path, [10] * 9 + [60] * 9, [15] * 6 + [35] + [90] * 12))
    assert curve(consortium, [20], "n_risk") == [22]
    shifted = consortium.run("kaplan_meier", formula=CURVE, times=[40])
    assert shifted.approximate == ["counts", "estimates"]
    assert shifted.rows[0].survival != pytest.approx(28 / 37, abs=1e-8)


def test_numbers_at_risk_that_were_hidden_are_not_shown_exactly_at_other_times(tmp_path):
    files, codebook = demo_data.write(tmp_path)
    consortium = MemoryConsortium(cohort.Study(None, {}, files, codebook))
    request = {"formula": "Surv(years, died) ~ stage", "where": "age >= 65"}
    first = consortium.run("kaplan_meier", **request, times=list(range(1, 11)))
    hidden = {row.group for row in first.rows if row.time == 5 and row.n_risk is None}
    later = consortium.run("kaplan_meier", **request, times=[1, 5, 10])
    shown = {row.group for row in later.rows if row.time == 5 and row.n_risk is not None}
    assert hidden & shown and not first.approximate and "counts" in later.approximate


@pytest.mark.parametrize(
    ("events", "censored", "median"),
    [
        (range(1, 12), [], 6),
        (range(1, 11), [], None),  # too few people in all
        ([50, 51, 52, 53, 54], [1] * 30 + [60] * 3, None),  # too few before it, and after it
        (range(50, 56), [1] * 30 + [60] * 5, 55),
        ([*range(1, 13), 90], [*[20] * 11, 95, 95], None),  # three people at risk by then
    ],
)
def test_a_median_needs_enough_people_on_each_side(tmp_path, events, censored, median):
    result = MemoryConsortium(timeline(tmp_path, list(events), censored), FORGETFUL).run("kaplan_meier", formula=CURVE)
    assert result.groups[0].median == median


def test_a_median_cannot_be_aimed(study):
    consortium, formula = MemoryConsortium(study, FORGETFUL), "Surv(months, died) ~ 1"
    aimed = consortium.run("kaplan_meier", formula=formula, where="serial == 17 | months < 3 | months > 9", times=[2])
    assert aimed.groups[0].median is None
    assert consortium.run("kaplan_meier", formula=formula, times=[2]).groups[0].median


@pytest.mark.parametrize(
    ("analysis", "formula", "options", "rule"),
    [
        ("kaplan_meier", "Surv(months, died) ~ I(serial < 3)", {}, "min_count"),
        ("kaplan_meier", "Surv(months, died) ~ 1", {"sites": ["site-1", "site-2"]}, "min_sites"),
        ("log_rank", "Surv(months, died) ~ sex", {"where": "died == 0 | serial < 4"}, "min_count"),
        ("log_rank", "Surv(months, died) ~ I(age > 60 | serial == 5) + strata(age > 60)", {}, "min_count"),
        ("log_rank", "Surv(months, died) ~ I(beds > {beds} | serial == {low}) + strata(site)", {}, "min_count"),
        ("cox", "Surv(months, died) ~ age + I(serial == 17)", {}, "min_count"),
        ("cox", "Surv(months, died) ~ age", {"where": "died == 0 | serial < 4"}, "min_count"),
        ("cox", "Surv(months, died) ~ age + strata(serial < 3)", {}, "min_count"),
        ("cox", "Surv(months, died) ~ age + I(1/(serial - 17.001))", {}, "max_dominance"),
        ("cox", "Surv(months, died) ~ age + offset(5 * marker)", {}, "max_dominance"),
        ("cox", "Surv(months, died) ~ age", {"weights": "1/(serial - 17.001)^2"}, "max_dominance"),
    ],
)
def test_requests_that_rest_on_a_few_people_open_nothing_of_a_fit(study, analysis, formula, options, rule):
    consortium, smallest = MemoryConsortium(study), study.pooled.sort_values("beds").iloc[0]
    young = study.pooled.serial[study.pooled.age <= 60].iloc[0]
    formula = formula.format(beds=smallest.beds, low=smallest.serial).replace("== 5", f"== {young}")
    with pytest.raises(smpc.Refused) as refusal:
        consortium.run(analysis, formula=formula, **options)
    assert refusal.value.rule == rule
    assert not {label for label, _ in consortium.openings} & {TOTALS, TIES}


def test_site_strata_do_not_give_one_sites_own_effect_when_nobody_is_censored(tmp_path):
    rng, sites = np.random.default_rng(0), np.repeat(list("abc"), 40)
    x = np.where(sites == "a", rng.normal(size=120), 1.0)
    study = registry.small_study(tmp_path, 20, time=rng.integers(1, 20, 120), event=[1] * 120, x=x, site=sites)
    with pytest.raises(smpc.Refused, match="only within one site"):
        MemoryConsortium(study).run("cox", formula="Surv(time, event) ~ x + strata(site)")


def test_few_censored_people_hide_the_counts_of_a_log_rank_test(tmp_path):
    times, arms = list(range(1, 41)), ["a"] * 12 + ["b"] * 16 + ["a"] * 12
    study = registry.small_study(tmp_path, 50, time=times, event=[1] * 39 + [0], arm=arms)
    result, noisy = (
        MemoryConsortium(study, policy).run("log_rank", formula="Surv(time, event) ~ arm") for policy in (FORGETFUL, {})
    )
    assert [(row.n, row.observed, row.expected) for row in result.rows] == [(24, None, None), (16, None, None)]
    assert result.statistic > 0
    # The people with an event are everyone but one, so the history gives the sizes noise.
    assert "counts" in noisy.approximate
    assert {(row.observed, row.expected) for row in noisy.rows} == {(None, None)}


@pytest.mark.parametrize(
    ("strata", "policy"), [("", {}), (" + strata(site)", FORGETFUL), (" + strata(pair == 1)", FORGETFUL)]
)
def test_a_group_with_a_few_events_leaves_only_the_statistic_of_a_log_rank_test(tmp_path, strata, policy):
    rng, arm = np.random.default_rng(2), np.repeat(list("abcd"), 36)
    event = np.where(arm == "a", np.arange(144) < 2, rng.random(144) < 0.6) * 1
    columns = {"time": rng.integers(1, 20, 144), "event": event, "arm": arm, "pair": np.repeat([0, 1], 72)}
    study, request = registry.small_study(tmp_path, 20, **columns), {"formula": f"Surv(time, event) ~ arm{strata}"}
    members, frame = MemoryConsortium(study, policy), study.pooled
    result = members.run("log_rank", **request)
    # Two pairs of arms that never meet make two tests.
    parts = [each for _, each in frame.groupby("pair")] if "pair" in strata else [frame]
    tests = [
        survdiff(each.time, each.event, each.arm, strata=each.site if "site" in strata else None) for each in parts
    ]
    assert result.statistic == pytest.approx(sum(each[0] for each in tests), rel=1e-8)
    assert result.df == 4 - len(parts) and "estimates" not in result.approximate
    assert {(row.observed, row.expected, row.observed_minus_expected, row.variance) for row in result.rows} == {
        (None,) * 4
    }
    assert "•" in str(result.report())
    assert raw_release(members, {"analysis": "log_rank", **request}).keys() == {"statistic", "df", "totals"}


def test_residual_bins_have_enough_events_of_each_level_and_cannot_end_next_to_an_earlier_time(tmp_path):
    rng, n = np.random.default_rng(3), 240
    time = np.append(rng.choice([*range(1, 40), *range(46, 101)], n - 1), 40)
    arm = np.where(np.arange(n) % 8 == 0, "rare", "usual")
    study = registry.small_study(tmp_path, 100, time=time, event=[1] * n, arm=arm)
    request = {"formula": "Surv(time, event) ~ arm + strata(site)"} | TESTED
    bins = MemoryConsortium(study).run("cox", **request).residuals
    edges = [0, *(each.end for each in bins[:-1]), 100]
    assert len(bins) > 1 and np.histogram(time[arm == "rare"] - 0.5, edges)[0].min() >= 5

    consortium = MemoryConsortium(study)
    near = next(t for t in range(1, 100) if any(0 < ((time <= t) ^ (time <= end)).sum() < 3 for end in edges[1:-1]))
    assert curve(consortium, [near]) != [None]
    fit = consortium.run("cox", **request)
    assert fit.residuals == [] and fit.approximate == ["counts"]


def test_an_ordinary_run_of_curves_goes_through(study):
    consortium = MemoryConsortium(study)
    for groups, times in [("1", None), ("sex", None), ("treated", None), ("sex", [0.33, 0.67])]:
        result = consortium.run("kaplan_meier", formula=f"Surv(years, died) ~ {groups}", times=times)
        assert all(group.median for group in result.groups)
        assert times or len(result.rows) > 8 * len(result.groups)


def test_a_fit_through_real_daemons_shows_progress_and_can_be_cancelled(study):
    with smpc.local(study.files, codebook=study.codebook) as consortium:
        job, seen = consortium.prepare({"analysis": "cox", "formula": "Surv(days, died) ~ age + stage + marker"}), []

        def watch():
            deadline = time.monotonic() + 60
            while not re.match("Fitting, round", text := job.progress()) and time.monotonic() < deadline:
                time.sleep(0.005)
            seen.append(text)
            job.cancel()

        watcher = threading.Thread(target=watch)
        watcher.start()
        with pytest.raises(smpc.Unavailable, match="cancelled"):
            job.run()
        watcher.join()
        assert seen[0].startswith("Fitting, round")

        formula = "Surv(months, died) ~ treated"
        assert "Hazard ratio" in repr(consortium.cox(formula, test_proportional_hazards=True))
        assert "Median" in repr(consortium.kaplan_meier(formula, [3, 6]))
        assert consortium.log_rank(formula).p_value < 0.001


def test_empty_steps_are_hidden_in_every_group_once_one_is_unsafe(tmp_path):
    arms, event = np.repeat(list("abcd"), 12), [1] * 9 + [0] * 3 + [1] + [0] * 35
    study = registry.small_study(tmp_path, 100, time=[10] * 48, event=event, arm=arms)
    result = MemoryConsortium(study).run("kaplan_meier", formula="Surv(time, event) ~ arm", times=[50])
    assert [row.survival for row in result.rows[1:]] == [group.events for group in result.groups[1:]] == [None] * 3


@pytest.mark.parametrize(("analysis", "term"), [("cox", "x"), ("log_rank", "arm")])
def test_a_result_cannot_rest_on_the_one_event_that_is_informative(tmp_path, analysis, term):
    # The other events come when everyone still at risk is alike.
    x, arm = [*np.random.default_rng(0).normal(size=60), *[0] * 30], ["b"] * 30 + ["a"] * 60
    time, event = [1] * 60 + [5] * 30, [0] * 59 + [1] * 19 + [0] * 12
    study = registry.small_study(tmp_path, 9, time=time, event=event, x=x, arm=arm)
    with pytest.raises(smpc.Refused, match="max_dominance"):
        MemoryConsortium(study).run(analysis, formula=f"Surv(time, event) ~ {term}")


@pytest.mark.parametrize("analysis", ["kaplan_meier", "log_rank", "cox"])
def test_events_that_differ_by_one_person_give_no_exact_estimates(tmp_path, analysis):
    frame = registry.generate()
    frame.loc[frame.died.idxmin(), "cause"] = "other"
    consortium = MemoryConsortium(cohort.deal(tmp_path, frame, registry.VARIABLES))
    consortium.run(analysis, formula="Surv(months, died) ~ sex")
    # The difference would tell that person's sex.
    second = consortium.run(analysis, formula="Surv(months, died == 1 | cause == 'other') ~ sex")
    assert "estimates" in second.approximate


@pytest.mark.parametrize("analysis", ["kaplan_meier", "log_rank", "cox"])
@pytest.mark.parametrize("event", ["died == 1 | serial == 18", "died == 1 & serial != 18"])
def test_an_event_that_is_aimed_with_a_number_gives_no_exact_estimates(study, analysis, event):
    consortium = MemoryConsortium(study)
    consortium.run(analysis, formula="Surv(months, died) ~ sex")
    assert "estimates" in consortium.run(analysis, formula=f"Surv(months, {event}) ~ sex").approximate


def restricted_mean(consortium, horizon):
    result = consortium.run("kaplan_meier", formula=CURVE, times=[10], restricted_mean=horizon)
    return result.groups[0].restricted_mean, result.approximate


def test_a_restricted_mean_does_not_rest_on_one_event(tmp_path):
    consortium = MemoryConsortium(timeline(tmp_path, [10] + [50] * 8 + [70] * 9, [90] * 12), FORGETFUL)
    assert restricted_mean(consortium, 50)[0] is None  # the events at the horizon lose no time
    assert restricted_mean(consortium, 50.01)[0] is None  # and here next to none
    assert restricted_mean(consortium, 60)[0] == pytest.approx(60 - (50 + 8 * 10) / 30)


def test_two_horizons_do_not_show_the_event_between_them(tmp_path):
    consortium = MemoryConsortium(timeline(tmp_path, [10] * 9 + [20] * 9 + [35] + [60] * 9, [90] * 12))
    assert restricted_mean(consortium, 30) == (pytest.approx(30 - (9 * 20 + 9 * 10) / 40), [])
    mean, approximate = restricted_mean(consortium, 40)
    assert "estimates" in approximate and mean != pytest.approx(40 - (9 * 30 + 9 * 20 + 5) / 40, abs=1e-6)


def test_the_ends_of_a_medians_interval_keep_their_distance_from_it(tmp_path):
    consortium = MemoryConsortium(timeline(tmp_path, list(range(1, 82)), []), FORGETFUL)
    wide, narrow = (consortium.run("kaplan_meier", formula=CURVE, conf_level=each).groups[0] for each in (0.95, 0.4))
    assert (wide.median_low, wide.median, wide.median_high) == (33, 41, 51)
    assert (narrow.median_low, narrow.median, narrow.median_high) == (None, 41, None)
