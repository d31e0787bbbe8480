"""A curve's rows, and how they are printed and drawn."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any

from protocols.descriptive.ranks.quantiles import show_quantile
from protocols.job.analysis import Record, Row
from protocols.job.charts import Captions, Curve, interval_name
from protocols.job.report import HIDDEN, ROUGHLY, Grid, show, show_interval
from protocols.models.plots import time_axis

_MOST_PRINTED = 12


class SurvivalPoint(Record):
    group: str | None
    time: float
    n_risk: int | None = None
    survival: float | None = None
    std_error: float | None = None
    conf_low: float | None = None
    conf_high: float | None = None


class AtRisk(Record):
    """A cell of the risk table."""

    group: str | None
    time: float
    n_risk: int | None
    about: int | None
    """In the place of a hidden `n_risk`: the last number shown, less the events since."""
    margin: int | None
    """By which `about` can be off, unless the result's counts have noise."""

    @property
    def text(self) -> str:
        return show(self.n_risk) if self.about is None else ROUGHLY + show(self.about)


def critical_value(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def with_interval(estimate: float, variance: float, level: float, most: float = 1) -> dict[str, float]:
    """The error, and R's default interval, which is symmetric in the logarithm. Zero has neither."""
    if estimate <= 0:
        return {}
    error = 0.0 if estimate == most else math.sqrt(variance)
    factor = math.exp(min(critical_value(level) * error / estimate, 100))
    return {"std_error": error, "conf_low": estimate / factor, "conf_high": min(estimate * factor, most)}


def curve_tables(
    rows: Sequence[Any], table: Sequence[AtRisk], heading: str, level: float, value: str = "survival"
) -> list[Grid | str]:
    """The estimates at the times of the risk table, or all of them if those are few, and notes."""
    if not rows:
        return ["There are too few events for a curve."]
    cells = {(each.group, each.time): each for each in table}
    tabled = [row for row in rows if (row.group, row.time) in cells]
    printed = tabled if tabled and len({row.time for row in rows}) > _MOST_PRINTED else rows
    labels = [name for name in ("cause", "group") if getattr(rows[0], name, None) is not None]
    lines, used = [], []
    for row in printed:
        absent = HIDDEN if (estimate := getattr(row, value)) is None else ""
        used += [cell] if (cell := cells.get((row.group, row.time))) else []
        numbers = [cell.text if cell else "", show(estimate), show(row.std_error, absent=absent)]
        interval = show_interval(row.conf_low, row.conf_high, absent)
        lines.append([*(getattr(row, name) for name in labels), show_quantile(row.time), *numbers, interval])
    estimates = [heading, "SE", interval_name(level)]
    grid = Grid([*map(str.capitalize, labels), "Time", "At risk", *estimates], lines, len(labels), estimates)
    more = ["At round times. The figure, and the CSV and Excel files, have every released time."]
    return [grid, *more * (len(printed) < len(rows)), *about_note(used)]


def about_note(table: Sequence[AtRisk]) -> list[str]:
    margin = max((each.margin or 0 for each in table), default=0)
    return [f"{ROUGHLY} At risk, to within {margin}: the exact number could isolate a few people."] * bool(margin)


def hidden_note(parts: Iterable[Grid | str]) -> list[str]:
    hidden = any(HIDDEN in line for part in parts if isinstance(part, Grid) for line in part.rows)
    return [f"{HIDDEN} Hidden: with the other values, it would isolate a few people."] * hidden


def hidden_in_point(row: Row, table: Sequence[AtRisk], value: str = "survival") -> Collection[str]:
    """For a row of a curve or of its risk table. Between the table's times, no number at risk is offered."""
    if value in row and row[value] is None:
        return row.keys() - {"group"}
    return ["n_risk"] * any(each.time == row["time"] for each in table)


def drawn_curves(
    formula: str,
    captions: Captions,
    rows: Sequence[Any],
    table: Sequence[AtRisk],
    sizes: Mapping[str | None, int],
    label: str,
    value: str = "survival",
) -> list[Curve]:
    """One for each group in `sizes`."""
    members: dict[str | None, tuple[list[Any], list[AtRisk]]] = {group: ([], []) for group in sizes}
    for kind, each in (*((0, row) for row in rows), *((1, cell) for cell in table)):
        members[each.group][kind].append(each)
    curves, axis = [], time_axis(formula, captions)
    for group, (own, cells) in members.items():
        known = sorted((row for row in own if getattr(row, value) is not None), key=lambda row: row.time)
        points = [(row.time, getattr(row, value), row.conf_low or 0, row.conf_high or 0) for row in known]
        name = "All" if group is None else captions.group(formula, group)
        at_risk = {each.time: each.n_risk if each.about is None else each.about for each in cells}
        # If all counts have noise, a sign on some of them would pass the others off as exact.
        about = [each.time for each in cells if each.margin is not None]
        curves.append(Curve(name, sizes[group], points, at_risk, *axis, label, about=about))
    return curves
