"""A chart as JSON, for a client such as R to draw in its own way."""

from __future__ import annotations

from typing import Any

from protocols.job.charts import Chart, Curve, Forest, table_times


def as_data(chart: Chart) -> dict[str, Any] | None:
    """None unless it is of curves or one forest."""
    match chart.panels:
        case [Forest() as forest]:
            lines = [
                {key: getattr(line, key) for key in ("label", "value", "low", "high")}
                | {
                    "note": line.absent * (line.value is line.low is None),
                    "indented": line.role in ("level", "reference"),
                }
                for line in forest.lines
            ]
            axis = {"xlab": forest.axis_label, "ratios": forest.ratios, "reference": forest.reference}
            return {"kind": "forest", "lines": lines, **axis}
        case [Curve() as first, *_]:
            return _curves_as_data(chart, first)
    return None


def _curves_as_data(chart: Chart, first: Curve) -> dict[str, Any]:
    curves = [each for each in chart.panels if isinstance(each, Curve)]
    times, points, at_risk, about = table_times(curves), [], {}, {}
    for curve in curves:
        label = ", ".join(filter(None, [curve.heading, curve.label]))
        points += [
            dict(zip(("group", "time", "value", "conf_low", "conf_high"), (label, *each), strict=True))
            for each in curve.path
        ]
        at_risk[label] = list(map(curve.number_at_risk, times))
        about[label] = [time in curve.about for time in times]
    words = {
        "xlab": first.axis_label,
        "ylab": first.value_label,
        "legend_title": chart.legend_title,
        "test": chart.test,
    }
    table = {"times": times, "at_risk": at_risk, "about": about}
    return {"kind": "curves", "points": points, **table, "start": first.start, **words}
