"""How a result looks: plain data that `smpc.plots` draws, as a `Report` is plain text that others lay out.

A value of None is hidden, unless its line says otherwise. The drawer marks it, and explains the mark.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from protocols.job.captions import Captions as Captions
from protocols.job.captions import Role
from protocols.job.report import HIDDEN, ROUGHLY, show

WITHHELD = f"{HIDDEN} hidden"


def size(n: int | None, *, exact: bool = True) -> str:
    return f"n {'=' if exact or n is None else ROUGHLY} {show(n)}".replace(" ", "\N{NO-BREAK SPACE}")


def with_size(label: str, n: int | None, *, exact: bool = True) -> str:
    return f"{label} ({size(n, exact=exact)})"


def interval_name(level: float) -> str:
    return f"{100 * level:g}% CI"


class ForestLine(NamedTuple):
    label: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    absent: str = WITHHELD
    """What is written where there is no value."""
    extra: str = ""
    weight: float | None = None
    """From 0 to 1, for the marker's area."""
    pooled: bool = False
    role: Role = "plain"
    """A level and a reference are indented below their heading."""


def labelled(lines: Sequence[ForestLine], captions: Captions) -> list[ForestLine]:
    """A model's lines, which bear R's names of its columns, as a paper lists them."""
    standing_in = {"reference": "Reference", "spline": "Spline"}
    return [
        ForestLine(label, absent=standing_in.get(role, ""), role=role)
        if column is None
        else lines[column]._replace(label=label, role=role)
        for label, role, column in captions.terms([line.label for line in lines])
    ]


class Forest(NamedTuple):
    """Estimates with intervals, one to a line, with their numbers beside them."""

    lines: Sequence[ForestLine]
    axis_label: str
    heading: str
    """Of the column of numbers."""
    extra_heading: str = ""
    ratios: bool = False
    """On a logarithmic axis."""
    reference: float | None = None
    title: str = ""
    """Of one panel among several."""

    def numbers(self) -> list[tuple[str, str]]:
        """Each line's estimate and interval as text, or what stands in for them."""
        needed = [None if line.value is line.low is None else _decimals(line, self.ratios) for line in self.lines]
        usual = statistics.median_high([each for each in needed if each is not None] or [0])

        def shown(value: float | None, own: int) -> str:
            if value is None:
                return "∞"
            decimals = own if self.ratios or abs(own - usual) > 1 else usual
            plain = decimals <= 12 and 0.005 < value < 1e5 if self.ratios else decimals <= 7 and abs(value) < 1e13
            return (f"{round(value, decimals) + 0:,.{decimals}f}" if plain else f"{value:.3g}").replace("-", "−")

        return [
            (line.absent, "")
            if own is None
            else (
                "" if line.value is None else shown(line.value, own),
                "" if line.low is None else f"{shown(line.low, own)} to {shown(line.high, own)}",
            )
            for line, own in zip(self.lines, needed, strict=True)
        ]


def _decimals(line: ForestLine, ratios: bool) -> int:
    """Enough to tell the interval's ends apart, and for a ratio at least the customary two."""
    known = [each for each in (line.value, line.low, line.high) if each is not None]
    spread = max(known) - min(known) or abs(known[0]) / 5 or 1
    if ratios:
        return max(2, -math.floor(math.log10(spread / 3)))
    return max(1 - math.floor(math.log10(spread)), 0)


class Bars(NamedTuple):
    """For each label, a bar of each series. A bar is a length and its caption."""

    labels: Sequence[str]
    series: Sequence[Sequence[tuple[float | None, str]]]
    axis_label: str
    percent: bool = False
    heading: str = ""


class Boxes(NamedTuple):
    """For each label, quantiles by their probabilities. A group with nobody has none."""

    labels: Sequence[str]
    quantiles: Sequence[Mapping[float, float | None]]
    axis_label: str
    dates: bool = False
    heading: str = ""


class Spreads(NamedTuple):
    """For each label, a mean and an SD, or the words that stand in for them."""

    labels: Sequence[str]
    moments: Sequence[tuple[float, float | None] | str]
    axis_label: str = "Mean ± SD"
    heading: str = ""


class Dots(NamedTuple):
    """For each label, a value of each of two series: the first hollow, the second filled."""

    labels: Sequence[str]
    series: Sequence[Sequence[float | None]]
    axis_label: str
    absent: str = WITHHELD
    margin: float | None = None
    """Where to draw guides on each side of zero. With none, the axis starts at zero."""
    heading: str = ""


class Trend(NamedTuple):
    """Estimates with margins of error, in labelled bins from left to right."""

    labels: Sequence[str]
    values: Sequence[float]
    margins: Sequence[float]
    reference: float | None
    axis_labels: tuple[str, str]
    heading: str


class Agreement(NamedTuple):
    """Shares that would lie on the diagonal if they were as expected."""

    points: Sequence[tuple[float, float, float, float]]
    """What is expected, what is observed, and the interval's ends."""
    axis_labels: tuple[str, str]


class Band(NamedTuple):
    """Smooth curves with pointwise intervals, which all pass through no effect at `reference`."""

    curves: Mapping[str, Sequence[tuple[float, float, float | None, float | None]]]
    """For each entry of the legend: a place on the axis, the estimate, and the interval's ends."""
    reference: float
    knots: Sequence[float]
    axis_labels: tuple[str, str]
    ratios: bool
    """On a logarithmic axis."""


class Curve(NamedTuple):
    """A probability over time, such as survival or cumulative incidence, known only at some times."""

    label: str
    n: int | None
    points: Sequence[tuple[float, float, float, float]]
    """Time, the estimate, and the interval's ends."""
    at_risk: Mapping[float, int | None]
    """At the times of its risk table. If those are many, round ones among them are drawn."""
    axis_label: str
    from_zero: bool
    """Whether everybody is at risk from time 0."""
    value_label: str = "Survival"
    start: float = 1.0
    """The value at time 0."""
    heading: str = ""
    """Curves with the same heading, such as a cause of death, share a panel."""
    about: Collection[float] = ()
    """The times at which the number at risk is only close."""

    def number_at_risk(self, time: float) -> int | None:
        count = self.at_risk.get(time)
        return self.n if count is None and time == 0 and self.from_zero else count

    def at_risk_text(self, time: float) -> str:
        return ROUGHLY * (time in self.about) + show(self.number_at_risk(time))

    @property
    def path(self) -> list[tuple[float, float, float, float]]:
        """The points, after the one at time 0 if that is known."""
        return [*[(0, self.start, self.start, self.start)] * (self.from_zero and bool(self.points)), *self.points]

    @property
    def end(self) -> float:
        return self.points[-1][0] if self.points else -math.inf


def table_times(curves: Sequence[Curve], most: int = 10, apart: float = 0) -> list[float]:
    """The times for a risk table: those multiples of a round step that leave the fewest gaps.

    If the released times have no such step, they serve themselves, as far as they lie `apart`.
    """
    if not (times := sorted({point[0] for curve in curves for point in curve.points})):
        return []
    start, end = min(0 if curves[0].from_zero else times[0], times[0]), times[-1]
    tabled = sorted({time for curve in curves for time in curve.at_risk if start <= time <= end})
    gaps = [later - earlier for earlier, later in itertools.pairwise([start, *tabled])]
    even = 0 < len(gaps) <= most and max(gaps) < 1.05 * min(gaps)  # as years are, in days
    if even or (tabled and not set(times) <= set(tabled)):  # a finer curve comes with round times for its table
        columns = sorted({*[start] * curves[0].from_zero, *tabled})
        return columns[:: math.ceil(len(columns) / (most + 1))]
    later, least = [time for time in tabled or times if time > start], (end - start) / most

    def multiples(step: float) -> list[float]:
        return [time for time in later if abs((count := (time - start) / step) - round(count)) < 1e-9]

    def merit(step: float) -> tuple[float, int, float]:
        """The share of its cells that are known, up to each curve's end. Then its roundness, then the most columns."""
        known = sum(each.number_at_risk(t) is not None for each in curves for t in multiples(step) if t <= each.end)
        cells = sum(int((each.end - start) / step + 1e-9) for each in curves if each.points)
        digits = f"{step:e}".partition("e")[0].replace(".", "").rstrip("0")
        in_years = "month" in curves[0].axis_label and step % 12 == 0
        return known / cells, 3 * in_years + (0 if digits in ("1", "2", "5") else -len(digits)), -step

    steps = [time - start for time in later if least <= time - start <= (end - start) / 2]
    steps = [step for step in steps if len(multiples(step)) >= 0.8 * int((end - start) / step + 1e-9)]
    if steps:
        return [start, *multiples(max(steps, key=merit))]
    chosen = [start]
    for time in later:
        if time - chosen[-1] >= (apart if len(later) < most else least):
            chosen.append(time)
    return chosen


class Flow(NamedTuple):
    """Boxes from top to bottom. Beside the arrow between each two is a box of those who were left out."""

    stages: Sequence[str]
    exclusions: Sequence[Sequence[str]]


class Areas(NamedTuple):
    """A histogram."""

    bins: Sequence[tuple[float, float, int, bool]]
    """Each bin's ends, its count, and whether it was merged from several."""
    n: int
    axis_label: str
    counted: str


class Triangle(NamedTuple):
    """A value from −1 to 1 for each pair of labels, by their places. None is undefined."""

    labels: Sequence[str]
    values: Mapping[tuple[int, int], float | None]


Listing = Bars | Boxes | Spreads | Dots
"""These may share a chart. Any other has only its own kind beside it."""


class Chart(NamedTuple):
    title: str
    panels: Sequence[Forest | Listing | Trend | Agreement | Band | Curve | Areas | Triangle | Flow]
    """With none, or with no value in any, the plot is not offered."""
    notes: Sequence[str] = ()
    series: Sequence[str] = ()
    """The legend's entries, for bars and dots."""
    legend_title: str | None = None
    test: str = ""
    """Written among the curves, such as "Log-rank test: p = 0.012"."""


def bar(n: int | None, percent: float | None) -> tuple[float | None, str]:
    if n is None:
        return None, WITHHELD
    return percent, show(n) if percent is None else f"{show(n)} ({percent:.0f}%)"
