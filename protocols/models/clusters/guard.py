"""Decides whether a fit could tell its clusters apart, and what it then needs.

A fit weighs a cluster by a function of its size and of the variance between clusters. Each value of that variance thus
gives one equation for the totals of the clusters of each size. The result and the plain sums are two such equations,
and the rounds add a few. If there are hardly more sizes than that, the totals of each size must be taken as known. That
harms nobody where the people behind every size are a safe group. Otherwise the clusters are *exposed*:

- If they are people, the answer is exact only by approval. Secret weights would not hide them from the parties, who
  could solve the rounds for those too. So an approximate fit cuts their rows down to the next safe size, or to none.
- If they are larger, their totals add up to a site's, so every site must consent, and each cluster must be a safe
  group by itself. The same holds where there are few clusters, since their variance then tells much of each.

Rounds like these would give away a site that is one cluster, so it must consent, unless the model has another way.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import numpy as np

from protocols.arrays import Bools, Integers
from protocols.consortium.policy import Policy
from protocols.disclosure.groups import below, decide, too_few_people
from protocols.errors import InvalidRequest, Refused
from protocols.formula.factors import Split
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.party import Party
from protocols.job.site import Site
from protocols.models.clusters.census import Census, take_census
from protocols.models.clusters.rows import Grouping
from protocols.models.model import Model
from protocols.mpc.comparison import is_negative
from protocols.mpc.shared import concatenate
from protocols.sharing.encoding import COUNTS, counts, flags

SIZES_OF_PEOPLE, CLUSTERS = 8, 20
"""With fewer different numbers of rows, or fewer clusters or sizes of them, their totals count as known."""
VERDICT = "verdict: clusters"
_BINS = 128  # sizes are told apart modulo this


def _cap(policy: Policy) -> int:
    """People who reach twice this, with no site counting for more, are a safe group."""
    return max(policy.min_outside, (policy.min_count + 1) // 2)


class ClusterGuard(Part):
    def __init__(self, model: Model, grouping: Grouping) -> None:
        super().__init__(model.plan)
        self._model, self._grouping = model, grouping
        self.kept_rows: Integers | None = None
        """At a site, in an approximate fit of exposed people: how many rows to keep, by how many a person has."""
        self.without_consent: Callable[[Party], Awaitable[None]] | None = None
        """If the model can be fitted with no round opened, and its answer blurred: the guard on that."""
        self.blurred = False
        self._census: Census | None = None

    def census(self) -> Census:
        """At a site."""
        if self._census is None:
            self._census = take_census(self._model.members, self._grouping)
        return self._census

    @site_step
    def count(self, site: Site) -> Shares:
        (keys, rows, people), factor, cap = self.census(), self._grouping.factor, _cap(site.policy)
        levels = len(factor.levels) if isinstance(factor, Split) and not self._grouping.nested else 0
        return {
            "by size": counts(np.minimum(np.bincount(rows % _BINS, people, _BINS), cap)),
            "totals": counts(
                [
                    min(people[rows > 1].sum(), cap),
                    min(people.sum() if self._grouping.by_person else len(keys), CLUSTERS),
                ]
            ),
            "levels": counts(np.append(np.isin(np.arange(levels), keys), 0)),
            "alone": flags(not self._grouping.by_person and len(keys) == 1 and _withholds_consent(site)),
        }

    @site_step
    def consent(self, site: Site) -> Shares:
        withheld = _withholds_consent(site)
        return {"obstacles": flags([withheld, not withheld and (self.census().people < site.policy.min_count).any()])}

    @site_step
    def shorten(self, site: Site, safe: Bools) -> Shares:
        sizes = np.arange(self.census().rows.max(initial=0) + 1)
        self.kept_rows = np.maximum.accumulate(sizes * safe[sizes % _BINS])
        return {}

    async def hide_rare_sizes(self, party: Party) -> None:
        (safe,) = await party.verdicts(VERDICT, self._small)
        if not np.delete(safe, 1).any():
            remedy = "Have the request approved, or use glm with robust errors."
            raise too_few_people(party.policy, "Every group with the same number of repeated rows", remedy)
        party.tell(self.shorten, safe=safe)

    async def exposed(self, party: Party) -> bool:
        """After the model's own checks. It refuses what is not allowed."""
        exposed = self._grouping.of_sites or await self._told_apart(party)
        if exposed and not self._grouping.by_person:
            withheld, small = await (await party.sum(self.consent)).any("obstacles")
            if withheld and self.without_consent:
                await self.without_consent(party)
                self.blurred = True
                return False
            if withheld:
                raise self._no_consent()
            if small:
                raise Refused(
                    f"The fit could reveal the totals of each {self._grouping.label}, and one has fewer than "
                    f"{party.policy.min_count} people (min_count). Leave it out, with `sites` or `where`.",
                    rule="min_count",
                )
        return exposed

    async def _told_apart(self, party: Party) -> bool:
        pooled, safe, by_person = await party.sum(self.count), 2 * _cap(party.policy), self._grouping.by_person
        sizes, totals = pooled["by size"], pooled["totals"]
        margins = concatenate([sizes - 1, sizes - safe, totals[:1] - safe, totals[1:] - CLUSTERS, 1 - pooled["levels"]])
        short = await is_negative(party.engine, margins, COUNTS.pooled_bits + 1)
        empty, small = short[None, :_BINS].sum(1), short[None, _BINS : 2 * _BINS].sum(1)
        self._small, rest = short[_BINS : 2 * _BINS], short[2 * _BINS :]
        tests = [below(_BINS - empty, SIZES_OF_PEOPLE if by_person else CLUSTERS), below(small - empty, 1)]
        tests += [below(each, 1) for each in (rest[:1], rest[1:2], rest[None, 2:].sum(1))]
        few_sizes, all_safe, repeated, many, within = (each.all() for each in await decide(party, VERDICT, *tests))
        if not within:
            name = self._grouping.label
            raise InvalidRequest(
                f"Some level of {name} occurs at several sites, and a cluster must lie within one. "
                f"Write site:{name} if these are different clusters, or else make {name} a fixed term."
            )
        if not repeated:
            remedy = "Use glm, or widen `where`."
            raise too_few_people(party.policy, f"The group with several rows for one {self._grouping.label}", remedy)
        if (await pooled.any("alone")).any():
            raise self._no_consent()
        return bool((few_sizes and not all_safe) or not (many or by_person))

    def _no_consent(self) -> Refused:
        if self._grouping.of_sites:
            return no_consent("A random slope for site")
        return no_consent(f"A random effect for {self._grouping.label}, whose clusters are few or are whole sites,")


def no_consent(what: str) -> Refused:
    return Refused(
        f"{what} could reveal each site's size and means, which not every site allows "
        "(share_site_estimates). Ask the custodians, or use glm with strata(site).",
        rule="share_site_estimates",
    )


def _withholds_consent(site: Site) -> bool:
    return site.name in site.chosen_sites and not site.own_policy.share_site_estimates
