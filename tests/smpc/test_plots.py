"""Plots draw the released numbers, and nothing else."""

import io
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import smpc
from protocols.job.charts import Chart, Curve, table_times
from protocols.runtime import registry
from smpc.plots import survival
from tests.support import cohort, linkage
from tests.support.analyst import FORMULA, MATHS, InMemory, awkward_study, linked

COMMON = 'odd != "rare"'
RATES = {"event": "died", "time": "days", "by": "odd", "age": "age"}
REQUESTS = {
    "summary": {"variables": ["stamp", "bmi"], "by": "odd"},
    "t_test": {"variable": "sbp", "mu": 130, "alternative": "less"},
    "anova": {"variable": "sbp", "by": "odd", "where": COMMON},
    "rank_test": {"variable": "age", "by": "odd", "where": COMMON},
    "table": {"rows": "sex", "columns": "odd"},
    "table_one": {"variables": ["age", "bmi", "odd"], "by": "sex", "medians": "age"},
    "histogram": {"variable": "crp", "breaks": 200},
    "quantiles": {"variable": "diagnosed", "by": "odd", "probs": [0.01, 0.25, 0.5, 0.75]},
    "quality": {"variables": ["age", "bmi"], "by_site": True},
    "correlation": {"variables": ["age", "one", "sbp"]},
    "rates": RATES | {"standard": [{"age": 0, "weight": 1}, {"age": 60, "weight": 1}], "reference": [{"rate": 50}]},
    "glm": {"formula": "died ~ age + twin + odd", "family": "binomial", "where": COMMON, "calibration": True},
    "gee": {"formula": "died ~ age + odd", "family": "binomial", "where": COMMON},
    "mixed": {"formula": "died ~ age + sex + (1 | site)", "family": "binomial"},
    "propensity": {"treatment": "smoker ~ age + sex", "formula": "sbp"},
    "meta_analysis": {"formula": "died ~ sex + age", "term": "sexmale", "family": "binomial"},
    "kaplan_meier": {"formula": "Surv(days, died) ~ sex", "times": [6, 12, 18, 34, 36, 38]},
    "parametric_survival": {"formula": "Surv(days + 1, died) ~ age + odd", "where": COMMON},
    "excess_hazard": {"formula": "Surv(days, died) ~ sex", "age": "age", "entry": "diagnosed", "intervals": [0, 9, 30]},
    "log_rank": {"formula": "Surv(days, died) ~ odd", "where": COMMON},
    "cox": {
        "formula": "Surv(days, died) ~ age + sex",
        "test_proportional_hazards": True,
        "predict": [{"age": age, "sex": "male"} for age in (50, 70)],
    },
    "cumulative_incidence": {"formula": "Surv(days, stage) ~ sex", "times": [12, 24]},
    "net_survival": {"formula": "Surv(days, died) ~ sex", "age": "age", "entry": "diagnosed", "times": [12, 24]},
    "fine_gray": {"formula": "Surv(days, stage) ~ age + sex"},
}
POLICY = {"check_differencing": False, "share_site_estimates": True, "share_site_quality": True}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return InMemory(cohort.with_life_table(awkward_study(tmp_path_factory.mktemp("awkward"))), POLICY)


def run(consortium, analysis):
    return consortium.run({"analysis": analysis, **REQUESTS[analysis]})


def words(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text)).replace("\n", " ")


def marked(axes, marker):
    return [tuple(point) for line in axes.lines if line.get_marker() == marker for point in line.get_xydata()]


def test_every_analysis_with_a_plot_is_tried():
    assert {*REQUESTS, "cohort"} == {
        name for name in registry.NAMES if registry.analysis_type(name).result_type.chart_names()
    }


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("analysis", REQUESTS)
def test_each_plot_lies_within_its_page(awkward, analysis):
    result = run(awkward, analysis)
    assert result.plots
    for name in result.plots:
        figure = result.plot(name)
        figure.draw_without_rendering()
        drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
        assert isinstance(figure, Figure)
        assert min(drawn.x0, drawn.y0, width - drawn.x1, height - drawn.y1) > -0.02


def test_a_curve_steps_only_where_it_was_released(awkward):
    result = run(awkward, "kaplan_meier")
    curves, table = result.plot().axes
    shown = [row for row in result.rows if row.group == "female" and row.survival is not None]
    assert 2 <= len(shown) < 6
    assert curves.lines[0].get_drawstyle() == "steps-post"
    assert marked(curves, "o") == [(0, 1), *((row.time, row.survival) for row in shown)]
    band = curves.collections[0].get_paths()[0]
    for row in shown[:-1]:
        inside = [
            band.contains_point((row.time + 1, end + shift))
            for end in (row.conf_low, row.conf_high)
            for shift in (-1e-6, 1e-6)
        ]
        assert inside == [False, True, True, False]
    assert {(0, f"{result.groups[0].n}"), (12, f"{shown[1].n_risk}")} <= {
        (text.get_position()[0], text.get_text()) for text in table.texts
    }


def curve(times, hidden=(), axis="Time", **more):
    points = [(time, 0.3, 0.2, 0.4) for time in times]
    return Curve("A", 500, points, {time: None if time in hidden else 100 for time in times}, axis, True, **more)


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        ([curve(range(1, 15))], range(0, 15, 2)),
        ([curve(range(1, 15)), curve(range(1, 11), hidden=(1, 3, 4, 6))], [0, 5, 10]),
        ([curve(range(1, 300), axis="Follow-up (months)")], range(0, 300, 60)),
        ([curve([k / 10 for k in range(1, 31)])], [0, 0.5, 1, 1.5, 2, 2.5, 3]),
        ([curve([12, 60, 240])], [0, 12, 60, 240]),
    ],
)
def test_the_risk_table_is_full_and_at_round_times(curves, expected):
    assert table_times(curves) == list(expected)


def test_one_time_is_no_curve_and_a_legend_covers_none():
    lone = [curve([60]), curve([60])]
    assert {line.get_linestyle() for line in survival.draw_curves(Chart("", lone), lone).axes[0].lines} == {"None"}
    wide = [each._replace(points=[(time, 0.5, 0.05, 0.95) for time in range(1, 20)]) for each in lone]
    figure = survival.draw_curves(Chart("", wide), wide)
    assert figure.legends and figure.axes[0].get_legend() is None


def test_predicted_curves_have_no_risk_table(awkward):
    text = words(run(awkward, "cox").plot("survival"))
    assert "70" in text
    assert "Number at risk" not in text


def test_cumulative_incidence_rises_from_zero_in_a_panel_for_each_cause():
    curves = [curve(range(1, 20), value_label="Incidence", start=0, heading=cause) for cause in ("Cancer", "Other")]
    figure = survival.draw_curves(Chart("", curves, test="Gray's test: p = 0.2"), curves)
    for axes in figure.axes[::2]:
        assert tuple(axes.lines[0].get_xydata()[0]) == (0, 0) and 0.4 < axes.get_ylim()[1] < 0.5
    assert len(figure.axes) == 4 and all(each in words(figure) for each in ("Other", "Incidence", "Gray's test"))


@pytest.mark.parametrize(("groups", "times"), [("region + sex", None), ("1", [0])], ids=["hidden", "only time 0"])
def test_curves_with_little_to_show_keep_their_room(awkward, groups, times):
    figure = awkward.kaplan_meier(f"Surv(days, died) ~ {groups}", times).plot()
    figure.draw_without_rendering()
    assert min(axes.get_position().width for axes in figure.axes) > 0.15


def test_a_forest_has_the_ratios_and_names_an_aliased_term(awkward):
    fit = run(awkward, "glm")
    figure = fit.plot()
    (axes,) = figure.axes
    labels = [each.get_text() for each in axes.get_yticklabels()]
    assert labels[:5] == ["age", "twin", "odd", MATHS, FORMULA] and marked(axes, "o") == [(1, 3)]
    assert marked(axes, "s") == list(
        zip(filter(None, (c.ratio for c in fit.coefficients[1:])), [0, 4, 5, 6, 7], strict=True)
    )
    assert axes.get_xscale() == "log" and "~" not in words(figure)
    assert all(each in words(figure) for each in ("not estimable", "Odds ratios for died", "where odd is not rare."))


def test_a_histogram_shows_people_by_area_and_marks_merged_bins(awkward):
    result = run(awkward, "histogram")
    plain, merged = result.plot().axes[0].containers
    assert merged and all(bar.get_hatch() for bar in merged) and not any(bar.get_hatch() for bar in plain)
    people = [bar.get_height() * bar.get_width() / 5 for bar in sorted([*plain, *merged], key=lambda bar: bar.get_x())]
    assert people == pytest.approx([each.n for each in result.bins])


def test_a_box_reaches_no_further_than_its_quantiles(awkward):
    result = awkward.quantiles("bmi", [0.01, 0.1, 0.25, 0.5, 0.75, 0.9], by="sex")
    figure = result.plot()
    values = [row.value for row in result.rows]
    box, whiskers = figure.axes[0].patches[0], figure.axes[0].lines[0]
    np.testing.assert_allclose([box.get_x(), box.get_x() + box.get_width()], [values[2], values[4]])
    assert list(whiskers.get_xdata()) == [values[1], values[5]] and "hidden: 1%" in words(figure)


def test_labels_stay_text_and_threads_get_the_same_bytes(awkward):
    result = run(awkward, "table")
    with ThreadPoolExecutor(3) as threads:
        first, second, pdf = threads.map(result.export, ["svg", "svg", "pdf"])
    assert first == second and pdf.startswith(b"%PDF")
    texts = [each.text for each in ElementTree.parse(io.BytesIO(first)).iter("{http://www.w3.org/2000/svg}text")]
    assert MATHS in texts and "• hidden" in texts
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_cohort_has_bars_only_with_a_table(tmp_path):
    consortium = linked(tmp_path)
    table, count = consortium.cohort(**linkage.TABLE), consortium.cohort()
    assert [bar.get_width() for bar in table.plot().axes[0].containers[1]] == [c.row_percent for c in table.cells[1::2]]
    assert count.plots == () and count.records()[0]["n"] == count.n


def test_a_result_with_nothing_to_draw_says_so(awkward):
    result = awkward.correlation(["age", "one"])
    assert result.plots == () and b"<img" not in result.export("html")
    with pytest.raises(smpc.InvalidRequest, match="has no plot"):
        result.plot()
