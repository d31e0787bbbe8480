"""Finds the constants that a request takes from the data, such as the mean in scale(age), before its analysis runs.

Each statistic is a stage of the job: a whole `summary` or `quantiles` analysis, with its guards and a record of its own
in the history. Only its release goes to the parties instead of the analyst, and they tell the sites the values. Every
member then reads the request again, which shows the next statistic that it lacks, if any. A site works out each stage
from the signed request, so the parties cannot choose one.

A statistic is of the people who meet `where`, unless `where` itself needs it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from protocols import wire
from protocols.descriptive.ranks.search import PATH
from protocols.disclosure.openings import CONCENTRATION, RANKS
from protocols.errors import Refused
from protocols.formula.constants import KnownStatistics, Statistic, as_known
from protocols.formula.definitions import spelled_out
from protocols.formula.syntax import deparse, names_in
from protocols.job.analysis import Analysis, Part, Release, Released, Shares, site_step
from protocols.job.party import Party
from protocols.job.site import Site
from protocols.runtime.registry import analysis_type

OPENED = {
    "constants": "The pooled counts, means and SDs, or quantiles, behind a term's constants. The sites are told these.",
    PATH: "A range that holds each quantile, and a safe group of people.",
    **CONCENTRATION,
    **RANKS,
}
_KEY = "pooled constants"


def knowing(analysis: Analysis[Any], more: KnownStatistics) -> Analysis[Any]:
    return type(analysis)(analysis.request.knowing(more), analysis.plan.codebook)


class Stage(Part):
    def __init__(self, main: Analysis[Any], statistic: Statistic) -> None:
        self.main, self._statistic, request, read = main, statistic, main.request, main.plan.expressions
        where = None if main.plan.where_is_provisional else (request.where or "").strip()
        conditions = [*filter(None, [where and deparse(spelled_out(read.parse(where))), statistic.within])]
        fields = request.model_dump(include={"sites", "dataset", "allow_trimming"})
        fields["where"] = " & ".join(f"({each})" for each in conditions) or None
        if statistic.probs:
            kind = analysis_type("quantiles")
            fields |= {"variable": statistic.expressions[0], "probs": statistic.probs}
        else:
            kind, fields["variables"] = analysis_type("summary"), statistic.expressions
        self.analysis = kind(kind.request_type.parse(fields, "A statistic").knowing(request.known), main.plan.codebook)
        super().__init__(self.analysis.plan)
        texts = (*statistic.expressions, *conditions)
        self.variables = frozenset(
            name for each in texts for name in names_in(read.parse(each)) if name in read.codebook.variables
        )

    @classmethod
    def next_for(cls, main: Analysis[Any]) -> Stage | None:
        constants = main.plan.expressions.constants
        return cls(main, constants.wanted) if constants and constants.wanted else None

    def after(self, values: Sequence[float]) -> Analysis[Any]:
        """The main analysis, read again."""
        return knowing(self.main, {self._statistic: tuple(values)})

    @site_step
    def hand_over(self, site: Site, values: Sequence[float]) -> Shares:
        site.turn_to(self.after(values))
        return {}

    async def run(self, party: Party) -> list[float]:
        party.progress("Finding the constants of a term")
        release = await self.analysis.at_parties(party)
        opened = {name: (await party.open("constants", each)).astype(object) for name, each in release.shares.items()}
        result = self.analysis.finish(
            Released(opened, wire.unpack(wire.pack(dict(release.public))), party.approximation)
        )
        found = np.array(list(self._values(result)), np.float64)
        if np.isnan(found).any():
            raise Refused(
                f"Too few people have a value of {self._statistic.expressions[0][:200]} for the "
                f"{'quantiles' if self._statistic.probs else 'mean'} that the request takes from it, or one person "
                "dominates it (min_count). Write the constants as numbers, or widen `where`.",
                rule="min_count",
            )
        return list((await party.agree(found, 1e-9 * abs(found))).tolist())

    def _values(self, result: Any) -> Iterator[float | None]:
        if self._statistic.probs:
            yield from (result.groups[0].n, *(row.value for row in result.rows))
        else:
            yield from (value for row in result.rows for value in (row.n, row.mean, row.sd))


async def run_with_constants(party: Party, analysis: Analysis[Any]) -> Release:
    """The stages, and then the analysis itself, whose release also holds what they found."""
    variance, repeated = 0.0, True
    while stage := Stage.next_for(analysis):
        analysis = stage.after(values := await stage.run(party))
        party.tell(stage.hand_over, values=values)
        variance = max(variance, party.approximation.variance)
        repeated &= party.repeated
        party.start_afresh()
        # A job is charged once, so it must not give a verdict for each of many constants.
        party.tests_history = not variance
    party.tests_history = party.in_last_stage = True
    release = await analysis.at_parties(party)
    party.repeated &= repeated
    if not (known := analysis.request.known):
        return release
    return dataclasses.replace(release, public={**release.public, _KEY: (list(known.items()), variance)})


def with_constants(analysis: Analysis[Any], public: dict[str, Any]) -> tuple[Analysis[Any], float]:
    """For the analyst: the analysis as the parties read it, and the variance of any noise in its constants."""
    if _KEY not in public:
        return analysis, 0.0
    found, variance = public.pop(_KEY)
    return knowing(analysis, as_known(found)), variance
