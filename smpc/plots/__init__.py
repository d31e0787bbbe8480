"""Draws the charts that results describe. Matplotlib is loaded only to draw one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from protocols.job.analysis import AnalysisResult
from protocols.job.charts import (
    Agreement,
    Areas,
    Band,
    Bars,
    Boxes,
    Captions,
    Chart,
    Curve,
    Dots,
    Flow,
    Forest,
    Spreads,
    Trend,
    Triangle,
)
from protocols.job.report import marked_sentence, marked_title

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from smpc.plots.canvas import Plot

MOST_LINES, MOST_PANELS = 500, 36
"""A plot with more lines or bars, or more panels, could not be read, and is not offered."""


def chart_of(result: AnalysisResult, captions: Captions, name: str) -> Chart:
    chart: Chart = getattr(result, f"plot_{name}")(captions)
    return chart


def names(result: AnalysisResult, captions: Captions) -> tuple[str, ...]:
    return tuple(name for name in result.chart_names() if _is_readable(chart_of(result, captions, name)))


def _is_readable(chart: Chart) -> bool:
    lines = [has_value for panel in chart.panels for has_value in _lines(panel)]
    abreast = min(3, sum(not isinstance(panel, Forest) for panel in chart.panels)) or 1
    return any(lines) and len(lines) <= abreast * MOST_LINES and len(chart.panels) <= MOST_PANELS


def _lines(panel: object) -> list[bool]:
    """Whether each line has a value. A panel that does not grow with its content counts as one."""
    match panel:
        case Forest():
            return [line.value is not None for line in panel.lines]
        case Bars():
            return [length is not None for bars in panel.series for length, _ in bars]
        case Boxes():
            return [any(each is not None for each in found.values()) for found in panel.quantiles]
        case Spreads():
            return [not isinstance(each, str) for each in panel.moments]
        case Dots():
            return [each is not None for each in panel.series[0]]
        case Triangle():
            return [any(each is not None for each in panel.values.values())]
        case (
            Agreement(points=content)
            | Curve(points=content)
            | Areas(bins=content)
            | Trend(values=content)
            | Band(curves=content)
        ):
            return [bool(content)]
        case Flow():
            return [True]
    raise TypeError(f"{type(panel).__name__} is not a kind of panel")


def draw(result: AnalysisResult, captions: Captions, name: str, scope: Sequence[str]) -> Plot:
    """Without its title and notes, which it carries as text. `scope` says whom the result covers, and how exactly."""
    from smpc.plots import agreement, bands, flows, forests, histogram, listings, survival, triangle

    drawers: dict[type, Any] = {Forest: forests.draw, Areas: histogram.draw, Triangle: triangle.draw, Flow: flows.draw}
    drawers |= {Curve: survival.draw_curves, Trend: survival.draw_trends, Band: bands.draw, Agreement: agreement.draw}
    chart = chart_of(result, captions, name)
    drawer = drawers.get(type(chart.panels[0]), listings.draw)
    notes = [*(marked_sentence(each, result.approximate) for each in chart.notes), *scope]
    chart = chart._replace(title=marked_title(captions.title(chart.title), result.approximate), notes=notes)
    figure: Plot = drawer(chart, chart.panels)
    return figure


def captioned(figure: Plot) -> Figure:
    from smpc.plots import canvas

    return canvas.captioned(figure)


def render(figure: Figure, format: str) -> bytes:
    from smpc.plots import canvas

    return canvas.render(figure, format)
