"""Survival and cumulative incidence as step curves over a risk table, and trends over bins of time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from protocols.job.charts import WITHHELD, Chart, Curve, Trend, table_times, with_size
from protocols.job.report import show
from smpc.plots import canvas

_MOST_OVERLAID, _MOST_BANDS, _MOST_COLUMNS = 6, 4, 9
_FEW_POINTS = 12
"""Up to so many, the released times are marked, since the steps between them are long."""
_DASHES = ("-", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.5, 1.2, 1.5)), (0, (9, 1.5)), (0, (2.5, 1.5)))


def _draw_curve(axes: Axes, curve: Curve, style: int, band: bool) -> Any:
    """Each estimate holds until the next. Returns the legend's handle."""
    times, values, lows, highs = ([each[at] for each in curve.path] for at in range(4))
    colour = canvas.COLOURS[style]
    look: Any = {"color": colour, "clip_on": False, "in_layout": False}
    if band:
        axes.fill_between(times, lows, highs, step="post", color=colour, alpha=0.18, linewidth=0)
        if len(curve.points) <= _FEW_POINTS:  # the band has no width at the last time
            axes.vlines(times[-1:], lows[-1:], highs[-1:], color=colour, alpha=0.35, linewidth=3)
    if len(curve.points) <= _FEW_POINTS:
        look |= {"marker": canvas.MARKERS[style], "markersize": 3.5, "markevery": slice(int(curve.from_zero), None)}
    return axes.plot(times, values, drawstyle="steps-post", linestyle=_DASHES[style], linewidth=1.4, **look)[0]


def _draw_points(axes: Axes, curve: Curve, style: int, shift: float) -> Any:
    """Each curve's are shifted a little, so that intervals do not hide each other."""
    times, values, lows, highs = ([each[at] for each in curve.points] for at in range(4))
    times, colour = [time + shift for time in times], canvas.COLOURS[style]
    axes.vlines(times, lows, highs, color=colour, linewidth=1.2)
    return axes.plot(times, values, canvas.MARKERS[style], color=colour, markersize=4)[0]


def _is_sparse(curves: Sequence[Curve]) -> bool:
    """Steps through one or two times would show everybody as free of the event until the first."""
    return len({point[0] for curve in curves for point in curve.points}) <= 2


def _is_of_people(curve: Curve) -> bool:
    return curve.n is not None or bool(curve.at_risk)


def _risk_table(axes: Axes, curves: Sequence[Curve], labels: Sequence[str], times: Sequence[float]) -> None:
    canvas.list_down(axes, labels)
    canvas.head(axes, "Number at risk")
    axes.spines[:].set_visible(False)
    axes.tick_params(axis="x", bottom=False, labelbottom=False)
    axes.tick_params(axis="y", pad=10 + 36 * canvas.inches_across(show(each.n) for each in curves))
    for line, (label, curve) in enumerate(zip(axes.get_yticklabels(), curves, strict=True)):
        label.set_color(canvas.COLOURS[line] if len(curves) > 1 else canvas.INK)
        for time in times:
            axes.text(time, line, curve.at_risk_text(time), ha="center", va="center", fontsize=canvas.SIZE)


def _value_range(curves: Sequence[Curve]) -> tuple[float, float]:
    """Survival gets the whole scale. A rising curve gets what it needs, and net survival may pass 100%."""
    ends = [value for curve in curves for point in curve.points for value in point[1:]]
    highest = max([*ends, curves[0].start])
    return min([*ends, 0]), highest * (1.02 if curves[0].start else 1.15) or 1


def _overlaid(chart: Chart, panels: Sequence[Sequence[Curve]], span: float) -> tuple[Figure, list[Axes]]:
    """Each panel has a risk table of its own below it, unless its curves are a model's."""
    labels = [[canvas.wrapped(curve.label, 24) for curve in own] for own in panels]
    counted = any(map(_is_of_people, panels[0]))
    tall = 3.2 if len(panels) == 1 else 2.2
    heights = [
        each for own in labels for each in (tall, canvas.line_height(own) * 0.8 * (len(own) + 0.2) if counted else 0.01)
    ]
    figure = canvas.new_figure(5.4 + max(*map(canvas.inches_across, labels), 0.6), sum(heights) + 0.85 * len(panels))
    grid = list(map(canvas.styled, figure.subplots(len(heights), height_ratios=heights)))
    for top, table, curves, own in zip(grid[::2], grid[1::2], panels, labels, strict=True):
        table.sharex(top)
        handles = [
            _draw_points(top, curve, at, 0.01 * span * (at - (len(curves) - 1) / 2))
            if _is_sparse(curves)
            else _draw_curve(top, curve, at, len(curves) <= _MOST_BANDS)
            for at, curve in enumerate(curves)
        ]
        widest = canvas.inches_across(each.at_risk_text(time) for each in curves for time in (0, *each.about)) + 0.12
        columns = table_times(curves, min(10, int(5 / widest)), widest / 5 * span)
        known = [time for time in columns if any(each.number_at_risk(time) is not None for each in curves)]
        if counted:
            _risk_table(table, curves, own, known)
        else:
            table.set_axis_off()
        if len(columns) > 2:
            top.set_xticks(columns)
        canvas.head(top, curves[0].heading, 60)
        top.grid(axis="y", color=canvas.FAINT, linewidth=0.5)
        top.set_axisbelow(True)
        if len(curves) > 1 and (corner := _free_corner(curves)):
            title = chart.legend_title and canvas.wrapped(chart.legend_title, 30)
            style: Any = {"fontsize": canvas.SIZE, "title_fontsize": canvas.SIZE, "alignment": "left"}
            top.legend(handles, own, title=title, loc=corner, edgecolor="none", **style)
        elif len(curves) > 1 and not figure.legends:
            canvas.legend(figure, handles, own, chart.legend_title)
    return figure, grid[::2]


def _free_corner(curves: Sequence[Curve]) -> Any:
    """Where a legend covers no curve, if anywhere."""
    end, tall, top = max(each.end for each in curves), 0.07 * (len(curves) + 1.5), _value_range(curves)[1]
    early = [point for each in curves for point in each.path if point[0] <= 0.4 * end]
    # A step that begins earlier may reach into the late part.
    late = [a for each in curves for a, b in itertools.pairwise(each.path + each.path[-1:]) if b[0] >= 0.6 * end]
    room = {
        "upper right": 1 - max((point[3] for point in late), default=0) / top,
        "lower left": min((point[2] for point in early), default=top) / top,
        "upper left": 1 - max((point[3] for point in early), default=0) / top,
    }
    return next((corner for corner, height in room.items() if height > tall), None)


def _apart(curves: Sequence[Curve], end: float) -> tuple[Figure, list[Axes]]:
    figure, grid = canvas.panels(len(curves), 4, 2.5, 2.2, sharey=True)
    for axes, curve in zip(grid, curves, strict=True):
        _draw_curve(axes, curve, 0, True)
        label = ", ".join(filter(None, [curve.heading, curve.label]))
        canvas.head(axes, with_size(label, curve.n) if _is_of_people(curve) else label, 26)
        canvas.space_ticks(axes.xaxis, end, 2)
        if not curve.points:
            canvas.remark(axes, 0.5, WITHHELD)
    return figure, grid


def draw_curves(chart: Chart, curves: Sequence[Curve]) -> Figure:
    times = [point[0] for curve in curves for point in curve.points]
    start, end = min(0 if curves[0].from_zero else math.inf, *times), max(times)
    panels: dict[str, list[Curve]] = {}
    for curve in curves:
        panels.setdefault(curve.heading, []).append(curve)
    steps = "The curves are estimated at the released times, and drawn level in between."
    if max(map(len, panels.values())) > _MOST_OVERLAID or len(panels) > 4:
        figure, grid = _apart(curves, end)
        scales = [list(curves)] * len(grid)
        notes = [steps, chart.test and f"{chart.test}."]
    else:
        figure, grid = _overlaid(chart, list(panels.values()), end - start)
        scales = [*panels.values()]  # a rare cause would be flat on the scale of a common one
        stepped = [own for own in panels.values() if not _is_sparse(own)]
        crowded = any(len(own) > _MOST_BANDS for own in stepped)
        notes = [steps * bool(stepped), "With so many groups, the intervals are not drawn." * crowded]
        grid[0].set_title(chart.test, loc="right", fontsize=canvas.SIZE)
    margin = 0.03 * (end - start) or 1
    for axes, own in zip(grid, scales, strict=True):
        axes.set(xlim=(start - margin, end + margin), ylim=_value_range(own))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=None if _value_range(own)[1] < 0.2 else 0))
        _label_axes(axes, curves[0].axis_label, curves[0].value_label)
    return canvas.finished(figure, chart.title, [*chart.notes, *notes])


def draw_trends(chart: Chart, trends: Sequence[Trend]) -> Figure:
    """Each bin gets the same width, since the last has no end."""
    figure, grid = canvas.panels(len(trends), 3, 3.3, 2.7)
    for axes, trend in zip(grid, trends, strict=True):
        size, colour = len(trend.labels), canvas.COLOURS[0]
        axes.axhline(0, color=canvas.FAINT, linewidth=1)
        if trend.reference is not None:
            axes.axhline(trend.reference, color=canvas.COLOURS[1], linewidth=1, linestyle="--")
        axes.errorbar(range(size), trend.values, trend.margins, fmt="o", color=colour, markersize=3.5, linewidth=1)
        named = range(size - 1, -1, -math.ceil(size / _MOST_COLUMNS))
        slanted: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "fontsize": canvas.SMALL}
        axes.set_xticks(named, [trend.labels[at] for at in named], **slanted)
        axes.set_xlim(-0.5, size - 0.5)
        _label_axes(axes, *trend.axis_labels)
        canvas.head(axes, trend.heading, 32)
    return canvas.finished(figure, chart.title, chart.notes)


def _label_axes(axes: Axes, across: str, up: str) -> None:
    spec = axes.get_subplotspec()
    axes.set(xlabel=canvas.wrapped(across, 34, 2), ylabel=up if spec and spec.is_first_col() else "")
