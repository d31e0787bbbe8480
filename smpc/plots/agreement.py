"""Observed against expected shares, about the diagonal."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from protocols.job.charts import Agreement, Chart
from smpc.plots import canvas


def draw(chart: Chart, panels: Sequence[Agreement]) -> Figure:
    (panel,) = panels
    figure, (axes,) = canvas.panels(1, 1, 4.6, 4.4)
    expected, observed, lows, highs = table = np.array(panel.points).T
    ends = (0, min(1.05 * table.max(), 1))
    axes.plot(ends, ends, color=canvas.GREY, linewidth=0.8, linestyle="--")
    axes.vlines(expected, lows, highs, color=canvas.COLOURS[0], linewidth=1.2)
    axes.plot(expected, observed, "o", color=canvas.COLOURS[0], markersize=5)
    axes.set(xlim=ends, ylim=ends, xlabel=panel.axis_labels[0], ylabel=panel.axis_labels[1])
    return canvas.finished(figure, chart.title, chart.notes)
