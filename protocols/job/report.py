"""How a result reads: plain text cells that a terminal, a notebook or a page lays out."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

HIDDEN = "•"
HIDDEN_NOTE = f"{HIDDEN} Hidden: a group that is too small or nearly all one site's, or a value that would reveal one."
ROUGHLY = "≈"
_NEVER_NOISY = ("df", "Time")
# The words before a number that has noise.
_WITH_COUNTS = ("with", "events and", "Log likelihood", "AIC", "Deviance", "null", "on")
_WITH_ESTIMATES = ("Scale", "its log", "Dispersion", "Intraclass correlation")


@dataclass(frozen=True)
class Grid:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_columns: int = 1
    estimates: Sequence[str] = ()
    """The headers of the columns that stay exact where only counts are approximate."""
    spanners: Sequence[str] = ()
    """For each column, a heading above its own. Neighbours with the same one share it."""
    marked: bool = False
    """Whether its approximate numbers have their signs already."""

    def is_heading(self, row: int) -> bool:
        """Whether the next row is indented below it."""
        indented = [cells[0].startswith("  ") for cells in self.rows[row : row + 2]]
        return indented == [False, True]

    @property
    def full_headers(self) -> list[str]:
        """For a format with one line of headers."""
        pairs = itertools.zip_longest(self.spanners, self.headers)
        return [f"{spanner}: {header}" if spanner else header for spanner, header in pairs]

    def spans(self) -> list[tuple[str, int]]:
        """Each spanner, with its number of columns."""
        return [(text, len(list(run))) for text, run in itertools.groupby(self.spanners)]


@dataclass(frozen=True)
class Report:
    title: str
    parts: Sequence[Grid | str]


def approximation_note(approximate: Collection[str], noise: float | None, *, advice: bool = True) -> str | None:
    """Which numbers are approximate and by how much, and as `advice` how to get exact ones."""
    if not approximate:
        return None
    if noise is None and "counts" not in approximate:
        note = f"{ROUGHLY} Approximate, since exact estimates could expose a site. The report says by how much."
        return note + " For exact ones, every site must set share_site_estimates." * advice
    if noise is None:  # a receipt of version 0.1
        extent = "Each site left out a few people."
    elif "estimates" in approximate:
        extent = (
            f"A count has random noise with an SD of about {noise:.1f}, and an estimate moves as if so many people had "
            "come or gone. Intervals and tests allow for that."
        )
    else:
        extent = (
            f"A count has random noise with an SD of about {noise:.1f}, which carries into percentages and log "
            "likelihoods. Any estimates are exact."
        )
    note = f"{ROUGHLY} Approximate, since exact numbers could expose somebody, alone or with earlier results. {extent}"
    return note + " For exact numbers, submit the request for the custodians' approval (smpc submit)." * advice


def marked_title(title: str, approximate: Collection[str]) -> str:
    return title + f" (approximate{'' if 'estimates' in approximate else ' counts'})" * bool(approximate)


def marked_sentence(text: str, approximate: Collection[str]) -> str:
    """The sentences that sum up a fit start with its size. Their other numbers go with the counts or the estimates."""
    if not approximate:
        return text
    if "estimates" in approximate:
        text = re.sub(r"^([\w -]+ test: χ²) = ", rf"\1 {ROUGHLY} ", text)
    if not text.startswith("n = "):
        return text
    words = _WITH_COUNTS + _WITH_ESTIMATES * ("estimates" in approximate)
    text = text.replace("=", ROUGHLY, 1) if "counts" in approximate else text
    return re.sub(rf"\b({'|'.join(words)}) (?=[-−]?\d)", rf"\1 {ROUGHLY}", text)


def marked(report: Report, approximate: Collection[str]) -> Report:
    """With a sign on each approximate number of its tables."""

    def grid(part: Grid) -> Grid:
        if part.marked:
            return part
        exact = (*_NEVER_NOISY, *(() if "estimates" in approximate else part.estimates))
        noisy = [at >= part.label_columns and header not in exact for at, header in enumerate(part.headers)]
        rows = [
            [ROUGHLY * bool(mark and re.match(r"[-−]?\d", cell)) + cell for mark, cell in zip(noisy, row, strict=True)]
            for row in part.rows
        ]
        return dataclasses.replace(part, rows=rows)

    if not approximate:
        return report
    parts = [grid(each) if isinstance(each, Grid) else marked_sentence(each, approximate) for each in report.parts]
    return Report(marked_title(report.title, approximate), parts)


def show(value: float | None, digits: int = 4, absent: str = HIDDEN) -> str:
    """A count in full, and any other number to about `digits` significant digits."""
    if value is None:
        return absent
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def show_exactly(value: float) -> str:
    """A round number, such as a tick or a break, with no digit added."""
    plain = value == 0 or 1e-5 <= abs(value) < 1e12
    return (f"{value + 0:,.12g}" if plain else f"{value:.3g}").replace("-", "−")


def show_mean(mean: float | None, sd: float | None, absent: str = HIDDEN) -> str:
    """A mean far from zero needs digits down to its spread."""
    return show(mean, max(4, 3 + round(math.log10(abs(mean) / sd))) if mean and sd else 4, absent)


def show_interval(low: float | None, high: float | None, absent: str = HIDDEN) -> str:
    if low is None or high is None:
        return absent
    # A narrow interval far from zero needs more digits for its ends to differ.
    digits = 4 if high <= low else max(4, 2 + math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))))
    return f"{show(low, digits)} to {show(high, digits)}"


def show_p(value: float | None, absent: str = "") -> str:
    if value is None:
        return absent
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def show_p_clause(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {show_p(value)}"


def show_test(statistic: str, value: float, df: float, p_value: float) -> str:
    return f"{statistic} = {show(value)}, df = {show(df)}, {show_p_clause(p_value)}"
