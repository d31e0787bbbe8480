"""The baseline table of a paper: each variable overall and by group, with missing counts and a test."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from protocols.analyses.table_one.result import (
    FEWEST_EXPECTED,
    BaselineGroup,
    BaselineRow,
    BaselineTest,
    TableOneResult,
)
from protocols.analyses.table_one.unplaced import Unplaced
from protocols.arrays import Bools, Floats
from protocols.consortium.codebook import Codebook, Date, Number
from protocols.descriptive import significance
from protocols.descriptive.counts import CellCounts, Counted
from protocols.descriptive.fisher import exact_p_value
from protocols.descriptive.guarded_sums import Findings, GuardedSums, joined
from protocols.descriptive.missing import completed
from protocols.descriptive.moments import Described, Moments
from protocols.descriptive.ranks.quantiles import Quantiles, reject_mixing
from protocols.descriptive.ranks.rank_sum_test import RankSumTest
from protocols.descriptive.variables import read_measure
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.disclosure.openings import CONCENTRATION
from protocols.errors import InvalidRequest
from protocols.formula.factors import Factor, Quantity, Split
from protocols.formula.measures import has_safe_ranks
from protocols.formula.operations import distinct
from protocols.formula.syntax import Name, deparse
from protocols.job.analysis import Analysis, Disclosure, Names, Release, Released, Request
from protocols.job.party import Party, Pooled
from protocols.job.people import Partition

MOST_VARIABLES = 200
_QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
_EVERYONE = Split("everyone", frozenset(), ("everyone",), lambda block: np.zeros(block.size, np.int8))


class TableOneRequest(Request):
    """Mean (SD), median [IQR], n (%), missing counts and tests. What is too small to show is hidden, not refused."""

    positional = ("variables", "by")

    analysis: Literal["table_one"] = "table_one"
    variables: Names = Field(min_length=1, max_length=MOST_VARIABLES)
    """Numbers, categories, flags, conditions, or bands such as `cut(age, c(0, 50, 120))`."""
    by: str | None = None
    """The columns: a category, a flag, a condition or bands. People with no value for it are left out."""
    medians: Names | None = None
    """The numbers that get a median and quartiles. The default is all."""
    rank_tests: bool = False
    """Beside each median, compare the groups by Wilcoxon's test or that of Kruskal and Wallis."""
    equal_variance: bool = False
    """Compare means by Student's t test or the classical ANOVA, in place of Welch's."""
    correct: bool = Field(True, title="Continuity correction")
    """Apply Yates's continuity correction to a 2 × 2 table."""


class TableOne(Analysis[TableOneRequest]):
    request_type, result_type = TableOneRequest, TableOneResult
    title, topic = "Table 1", "Describe"
    examples = ({"variables": ["age", "sex", "bmi", "smoking"], "by": "statin"},)

    def disclosure(self) -> Disclosure:
        result = "Each group's pooled counts, means, SDs and quartiles, and tests."
        return self._quantiles.disclosure(
            result, ChainMap(CONCENTRATION, *(each.openings for each in self._rank_tests))
        )

    def __init__(self, request: TableOneRequest, codebook: Codebook) -> None:
        super().__init__(request, codebook)
        read = self.plan.expressions
        self._by = None if request.by is None else read.split(read.parse(request.by))
        self._survey = survey = GuardedSums(self.plan, self._by)
        self._variables = [each for each in distinct(map(self._variable, request.variables)) if each != self._by]
        if not self._variables:
            raise InvalidRequest("`variables` holds only `by`. Add the variables to describe.")
        self._numbers = [each for each in self._variables if isinstance(each, Quantity)]
        splits = [each for each in self._variables if isinstance(each, Split)]

        self._sizes = CellCounts(survey, survey.by or [_EVERYONE], optional=True)
        self._tables = {each: CellCounts(survey, [each, *survey.by], optional=True) for each in splits}
        if len(derived := [each for each in splits if _name(each) not in codebook.variables]) > 1:
            Unplaced(survey, derived)
        # Throughout, the groups come first and the overall column last.
        self._moments: list[Moments] = []
        if self._numbers and self._by:
            self._moments.append(Moments(survey, self._numbers, total_known=True, lenient=True))
        if self._numbers:
            self._moments.append(Moments(survey, self._numbers, total_of=next(iter(self._moments), None), lenient=True))
        self._ranked = self._with_medians()
        names = [_name(self._numbers[at]) for at in self._ranked]
        self._quantiles = Quantiles(survey, names, list(_QUARTILES.values()), overall=self._by is not None)
        self._rank_tests = [
            RankSumTest(self.plan, Partition(survey.groups.population.needing(each), survey.by), each)
            for each in (self._numbers[at] for at in self._ranked if request.rank_tests and self._by)
        ]
        self._history = History(self.plan, self._claims, adds_noise=True)

    def _variable(self, text: str) -> Factor:
        read = self.plan.expressions
        node = read.parse(text)
        variable = read.describe(node)
        if isinstance(variable, Date):
            raise InvalidRequest(f"{text} is a date. Describe it with `quantiles` or `summary`.")
        return read_measure(read, text) if isinstance(variable, Number) else read.split(node)

    def _with_medians(self) -> list[int]:
        request, names = self.request, list(map(_name, self._numbers))
        read = self.plan.expressions
        exact = [name for name in names if has_safe_ranks(read, read.parse(name))]
        wanted = exact if request.medians is None else request.medians
        for name in wanted:
            if name not in names:
                raise InvalidRequest(f"`medians` has {name[:100]}, which is not one of the numbers in `variables`.")
            reject_mixing(self.plan, name, request.where, request.by, "Set `medians` to the other numbers")
        return [at for at, name in enumerate(names) if name in wanted]

    async def at_parties(self, party: Party) -> Release:
        async def guards(pooled: Pooled) -> tuple[Findings, Bools, Sequence[Bools]]:
            findings = await self._survey.examine(party, pooled)
            shown = self._shown(findings)
            compared = self._compared(findings, shown)
            await self._history.record(party, findings=findings, shown=shown, compared=compared)
            return findings, shown, compared

        findings, shown, compared = await self._quantiles.start_beside(party, guards)
        releases = [await self._survey.release(party, findings), await self._quantiles.find(party, shown)]
        tests = [(test, occupied) for test, occupied in zip(self._rank_tests, compared, strict=True) if occupied.any()]
        releases += [each or Release(suppressed=True) for each in await RankSumTest.release_each(party, tests)]
        return joined(*releases)

    def _compared(self, findings: Findings, shown: Bools) -> Sequence[Bools]:
        """For each rank test, its groups. It has none if one is hidden."""
        if not self._rank_tests:
            return []
        groups, hidden = shown[:, :-1], self._moments[0].hidden(findings)[self._ranked]
        return list(groups & (~hidden.any(axis=1) & (groups.sum(axis=1) > 1))[:, None])

    def _shown(self, findings: Findings) -> Bools:
        """A group gets its quartiles only along with its mean, so that the two hide the same groups."""
        shown = [each.shown(findings) for each in self._moments]
        return np.hstack(shown)[self._ranked] if shown else np.zeros(self._quantiles.shape[:2], np.bool_)

    def _claims(self, findings: Sequence[Any], shown: Bools, compared: Sequence[Bools]) -> Iterator[Claim]:
        yield from self._survey.claims(findings)
        yield from self._quantiles.shown_claims(shown)
        for test, occupied in zip(self._rank_tests, compared, strict=True):
            yield from test.claims(occupied)

    def finish(self, released: Released) -> TableOneResult:
        levels: list[str | None] = [*(self._by.levels if self._by else ()), None]
        sizes = self._sizes.read(released).table[-len(levels) :]
        groups = [BaselineGroup(group=level, n=n) for level, n in zip(levels, sizes, strict=True)]
        sections = [each.read(released) for each in self._moments]
        # A stored receipt may hold the quartiles themselves.
        found = released.public["quartiles"] if "quartiles" in released.public else self._quantiles.read(released)
        quartiles = dict(zip(self._ranked, found, strict=True))
        rows: list[BaselineRow] = []
        tests = []
        for variable in self._variables:
            if isinstance(variable, Split):
                counted = self._tables[variable].read(released)
                rows += _count_rows(variable, groups, counted)
                test = self._compare_counts(counted)
            else:
                at = self._numbers.index(variable)
                described = [each for section in sections for each in section[at]]
                rows += _number_rows(variable, groups, described, quartiles.get(at))
                test = self._compare_means(described[:-1])
            if self._by:
                tests.append(BaselineTest(variable=_name(variable), **test))
        return TableOneResult(
            several_rows=self.plan.codebook.several_rows,
            analysis="table_one",
            by=self._by.label if self._by else None,
            groups=groups,
            rows=rows,
            tests=tests,
            medians=[_name(self._numbers[at]) for at in self._ranked],
            rank_tests=list(self._compare_ranks(released, sections)) or None,
        )

    def _compare_ranks(self, released: Released, sections: Sequence[list[list[Described]]]) -> Iterator[BaselineTest]:
        for at, test in zip(self._ranked, self._rank_tests, strict=False):
            counts = [sample.n for sample, _ in sections[0][at] if sample and sample.n]
            found = test.read(released, counts) if test.was_released(released) else None
            fields = {name: value for name, value in found._asdict().items() if name != "mean_ranks"} if found else {}
            yield BaselineTest(variable=_name(self._numbers[at]), **fields)

    def _compare_means(self, groups: Sequence[Described]) -> dict[str, Any]:
        samples = [each.sample for each in groups if each.sample is not None and each.sample.n]
        if len(samples) < 2 or any(each.sample is None for each in groups):
            return {}
        equal = self.request.equal_variance
        if len(samples) == 2:
            t = significance.t_test(*samples, equal_variance=equal)
            method = "Student's t test" if equal else "Welch's t test"
            return {"method": method, "statistic": t.statistic, "df": t.df, "p_value": t.p_value} if t else {}
        f = significance.anova(samples, equal_variance=equal)
        return {"method": "one-way ANOVA" if equal else "Welch's ANOVA", **f._asdict()} if f else {}

    def _compare_counts(self, counted: Counted) -> dict[str, Any]:
        observed = counted.observed
        if observed is None or observed.ndim == 1:
            return {}
        test = significance.chi_squared(observed, self.request.correct, counted.variance)
        sparse = test and test.min_expected < FEWEST_EXPECTED and not counted.variance
        if sparse and (p_value := exact_p_value(observed)) is not None:
            return {"method": "Fisher's exact test", "p_value": p_value}
        return test._asdict() if test else {}


def _name(variable: Factor) -> str:
    """The label, without the backticks that R would put around an unusual name."""
    return next((name for name in variable.variables if deparse(Name(name)) == variable.label), variable.label)


def _number_rows(
    variable: Quantity, groups: Sequence[BaselineGroup], described: Sequence[Described], quartiles: Floats | None
) -> Iterator[BaselineRow]:
    present = [None if each.sample is None else each.sample.n for each in described]
    counts = completed([each.n for each in groups], present, [each.missing for each in described], with_total=True)
    for at, (group, (sample, _), n, missing) in enumerate(zip(groups, described, *counts, strict=True)):
        figures = {} if sample is None else {"mean": sample.mean, "sd": sample.sd}
        if quartiles is not None:
            figures |= zip(_QUARTILES, quartiles[at].tolist(), strict=True)
        known: dict[str, Any] = {name: value for name, value in figures.items() if not math.isnan(value)}
        yield BaselineRow(variable=_name(variable), level=None, group=group.group, n=n, missing=missing, **known)


def _count_rows(variable: Split, groups: Sequence[BaselineGroup], counted: Counted) -> Iterator[BaselineRow]:
    *cells, present = counted.table.reshape(-1, len(groups)).tolist()
    released = [*[None] * len(groups[:-1]), counted.missing]
    totals, missing = completed([each.n for each in groups], present, released, with_total=True)
    for level, counts in zip(variable.levels, cells, strict=True):
        for group, n, total, absent in zip(groups, counts, totals, missing, strict=True):
            n = 0 if total == 0 else n
            percent = 100 * n / total if n is not None and total else None
            yield BaselineRow(
                variable=_name(variable), level=level, group=group.group, n=n, percent=percent, missing=absent
            )


ANALYSIS = TableOne
