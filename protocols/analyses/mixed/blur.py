"""How much of a fit with a random intercept for the site can be shown, where some site has not consented.

Take an analyst who knows one site's rows, the pooled fit, and what a party sees. Of K sites' sizes, and of their means
of each variable, d = K − 2 are then unknown. A fit of p coefficients gives 2p + 1 equations for them: the estimates,
their errors and the variance. The residual variance and the likelihood would be two more, so they always have noise.

An answer is *sharp* only if the unknowns are over twice the equations. With less to spare, some site is often pinned
down all the same. Without a history, that takes six sites. With one, the analyst is taken to know more:

- Every site's size, which papers often print.
- The sums of products of the sites' means, from fits with and without strata(site). Only a rotation is then unknown.
- Sites of about one size have one weight, and show only their total and their spread. So at most two of them count.

Nor is it sharp after another such answer, or if the pooled and the weighted mean could cancel all sites but one whose
size stands apart. Whichever site is known, each such combination must keep a safe group's worth of the others' people.

Any other answer is *rough*. Its noise is a share of the sampling error, and grows with the number of such answers, so
that all of them together tell no more than a few would. The tests try the reconstruction at these limits.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats
from protocols.disclosure.groups import below, capped, decide, fewest_people
from protocols.disclosure.history.check import History
from protocols.errors import Refused
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.noise import Approximation, Noise
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.models.clusters.guard import VERDICT, no_consent
from protocols.models.model import Model
from protocols.mpc.comparison import is_negative
from protocols.mpc.shared import Shared
from protocols.sharing.blur import Blur
from protocols.sharing.encoding import COUNTS, Contribution, Encoding, counts, flags, reals

MOST_COEFFICIENTS = 30
ROUGH, SHARP, SHARP_IF_NOT_LINEAR = 0.1, 2.0**-17, 2.0**-13
"""The noise, in standard errors."""
DEVIANCE_NOISE = 0.1
"""The least that a deviance has."""
ANSWERS = {4: 1, 5: 3, 6: 8, 8: 16}
"""From so many sites up, the rough answers on one outcome that have the least noise."""
OUTCOMES, MOST_GROWTH = 8, 3
"""All outcomes together have as many as this number would. Then the noise grows in proportion, up to this factor."""
_CLASSES, _CLASSES_IN_A_DOUBLING = 32, 4
_FOLDS, _SIZE_BITS = 8, 24
_POWERS = Encoding(3 * _SIZE_BITS + 1, spare_bits=110)


class Earlier(NamedTuple):
    """The answers of this kind in the history."""

    of_the_outcome: int = 0
    of_any: int = 0


def sites_for_a_sharp_answer(coefficients: int, *, with_history: bool) -> int:
    def unknowns(free: int) -> int:
        rank = min(free, coefficients)
        return free * rank - rank * (rank + 1) // 2 if with_history else free * (coefficients + 1)

    return 2 + next(free for free in itertools.count() if unknowns(free) > 2 * (2 * coefficients + 1))


class SiteBlur(Part):
    def __init__(self, model: Model, history: History, *, linear: bool) -> None:
        super().__init__(model.plan)
        self._model, self._history, self._sharp = model, history, SHARP if linear else SHARP_IF_NOT_LINEAR

    # At a site

    @site_step
    def take_part(self, site: Site) -> Shares:
        people = site.people.count(self._model.population)
        return {"sites": capped([people >= site.policy.min_count, 0 < people < site.policy.min_count], 1)}

    @site_step
    def recall(self, site: Site) -> Shares:
        """A repeat has the seed, and the answers before it, of the job that it repeats."""
        seed, site.note = b"", Earlier()
        if site.policy.check_differencing:
            own, earlier = self._history.precedents(site, "blurred")
            # Two fits are of one outcome if either has the other's, even as a covariate.
            outcome, used = self._model.outcome, own.draws.keys()
            alike = [each for each, theirs in earlier if each.draws.keys() & outcome or used & set(theirs)]
            seed, site.note = own.seed, Earlier(len(alike), len(earlier))
        self._noise = Noise(seed or Blur(self._model.survey.gram).draw(32), 1.0, Approximation())
        return {}

    @site_step
    def measure(self, site: Site) -> Shares:
        """Classes of size are cut in two ways, since an edge can part two sizes that are nearly equal."""
        rows = site.people.row_count(self._model.population)
        place, size = math.log2(max(rows, 1)) * _CLASSES_IN_A_DOUBLING, min(rows, 1 << _SIZE_BITS)
        classes = np.floor([[place], [place + 0.5]]) % _CLASSES == np.arange(_CLASSES)
        # From a small variance to a large one, a person's weight goes from being linear in the size to its inverse.
        weights = np.array([size, (1 << _SIZE_BITS) // max(size, 1)], object)
        powers = np.array([weights**0, weights, weights**2]) * bool(rows)
        return {
            "present": capped(bool(rows), 1),
            "classes": counts(classes * bool(rows)),
            "powers": Contribution(_POWERS, np.array([powers, powers * size])),
            "varying": flags((self._model.low < self._model.high)[1:]),
        }

    def normals(self, label: str, *shape: int) -> Floats:
        return self._noise.reals(label, shape)

    @site_step
    def draw(self, site: Site, label: str, spreads: Floats) -> Shares:
        return {"noise": reals(self.normals(label, len(spreads)) * spreads / math.sqrt(len(site.terms.sites)))}

    # At the parties

    async def admit(self, party: Party) -> None:
        """Before the history."""
        if len(self._model.columns) > MOST_COEFFICIENTS:
            raise no_consent(f"A random effect for site, with over {MOST_COEFFICIENTS} coefficients,")
        sites = (await party.sum(self.take_part))["sites"]
        tests = (below(sites[:1], each) for each in ANSWERS)
        none_small, *too_few = await decide(party, VERDICT, below(sites[1:], 1), *tests)
        reached = [each for each, short in zip(ANSWERS, too_few, strict=True) if not short.any()]
        if not reached:
            raise no_consent(f"A random effect for fewer than {min(ANSWERS)} sites")
        self._answers = ANSWERS[max(reached)]
        if not none_small.all():
            raise Refused(
                f"A random effect for site gives much weight to a site with fewer than {party.policy.min_count} "
                "people (min_count). Leave it out, with `sites` or `where`, or use glm with strata(site).",
                rule="min_count",
            )

    async def choose(self, party: Party, coefficients: int) -> float:
        """After the history: the answer's noise, in standard errors."""
        earlier = Earlier(*map(max, zip(*(await party.sum(self.recall)).notes, strict=True)))
        growth = max(earlier.of_the_outcome + 1, (earlier.of_any + 1) / OUTCOMES, self._answers) / self._answers
        if growth > MOST_GROWTH:
            raise no_consent("A further fit with a random effect for site, beside those before it,")
        needed = sites_for_a_sharp_answer(coefficients, with_history=party.policy.check_differencing)
        if party.sites >= needed and not (earlier.of_any or party.approximation.affected):
            pooled = await party.sum(self.measure)
            if (await pooled.any("varying")).all() and await _sizes_hide_each_site(party, pooled, needed):
                return self._sharp
        if not self.plan.request.allow_trimming:
            raise no_consent("With allow_trimming = False, a random effect for these sites")
        return ROUGH * growth

    async def noise(self, party: Party, label: str, spreads: Floats) -> Shared:
        """Normal draws with these standard deviations, which nobody knows."""
        return (await party.sum(self.draw, label=label, spreads=spreads))["noise"]


async def _sizes_hide_each_site(party: Party, pooled: Pooled, needed: int) -> bool:
    engine, folds = party.engine, np.arange(party.sites) % _FOLDS
    counted = pooled["present"]
    if party.policy.check_differencing:
        short = await is_negative(engine, pooled["classes"][..., None] - np.array([1, 2]), COUNTS.pooled_bits + 1)
        counted = (1 - short).sum(2).sum(1)

    # Give site j's people the weight 1, and the rest a + bu. Their least sum of squares is a ratio of these moments.
    each = pooled.each("powers")
    known, target = np.nonzero(np.unique(folds)[:, None] != folds)
    others = (folds != known[:, None]) & (np.arange(party.sites) != target[:, None])
    rest = (others.astype(np.int64) @ each[:, 1].reshape(party.sites, 6)).reshape(len(known), 3, 2)
    own, people = each[target, 0], fewest_people(party.policy)
    squares = rest[:, 0] * (rest[:, 2] - own[:, 2] * people) - rest[:, 1] * (rest[:, 1] - own[:, 1] * (2 * people))
    margins = await engine.reduce(squares - rest[:, 2] * own[:, 0] * people)
    apart = await is_negative(engine, margins, 4 * _SIZE_BITS + 2 * party.sites.bit_length() + people.bit_length())
    few, none_apart = await decide(party, VERDICT, below(counted, needed), below(apart.reshape(1, -1).sum(1), 1))
    return bool(none_apart.all() and not few.any())
