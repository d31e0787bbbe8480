"""Decides whether a model's matrices could rest on a few people or on one site, so that they must stay secret.

An entry of the moments, or of a round's information, sums the product of two columns. So any combination of entries
sums, with some weights, a quadratic function of the columns. If two flags overlap in one person, their product is such
a function, and its sum is that person's weight. So is a·(1 − b), or x·(x − 1) where one person has a 2.

Each site looks for a core of its people, in which every such function is zero or else spread over half a safe group
(see `product_cores`). If no function is zero in any site's core, the matrices are safe, and one shared flag says so.

Otherwise two sites must vouch for all. A site can if the functions that are zero in its core are zero for everyone at
every site, and the others are not far larger elsewhere. It shares random functions, each scaled to be about 1 in its
core, and so enormous in any direction that the core lacks. Every site shares its moments under random weights of mean
zero. The inner product of the two sums the function over everyone, with those weights, so its square is on average the
function's sum of squares (as in the trace estimate of Hutchinson, 1989). The parties compare that with the number of
rows, and open only whether enough sites pass. A site that is small, or has a thin overlap, thus does no harm.

The test may err towards secrecy, since that costs only time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from protocols.arrays import Array, Bools, Floats
from protocols.disclosure.groups import fall_short, fewest_people
from protocols.formula.terms import Column
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.models.design import EvaluatedBlock, MatrixLayout, Members, overlapping
from protocols.models.product_cores import Core, CoreSearch, sites_needed
from protocols.mpc.comparison import is_negative
from protocols.mpc.fixed import FixedPoint
from protocols.sharing.blur import Blur
from protocols.sharing.encoding import Contribution, Encoding, flags, to_fixed

_DRAWS = 3
_ALLOWANCE = 10  # times the mean square in the core
_SKETCH = Encoding(100, 110, spare_bits=300)
_BITS, _KEPT_BITS = _SKETCH.fraction_bits, 4
_MOST_SHARED = 1 << 18  # entries from all sites
_HIGH = 2 * _SKETCH.integer_bits + _MOST_SHARED.bit_length() + 1
_VETO = 1 << 60


class RareProducts(Part):
    # At a site

    def screen(
        self, site: Site, members: Members, people: int, columns: Sequence[Column], ranges: Sequence[Floats]
    ) -> Shares:
        """`columns` start with the ones. `ranges` has a typical value of each, the lowest and the highest."""
        centre, low, high = ranges
        self._members, self._columns = members, columns
        self._centre = centre * [column.term.measured for column in columns]
        self._cores: list[Core] = []
        extents, clear = np.maximum(high - self._centre, self._centre - low), True
        if people and fewest_people(site.policy) > 1 and np.isfinite(extents).all():
            self._cores = CoreSearch(site.policy, members, columns, self._centre, extents).cores(people)
            clear = bool(self._cores) and all(core.complete for core in self._cores)
        return {"rare products": flags(not clear)}

    @site_step
    def vouch(self, site: Site) -> Shares:
        """Both arrays are about zero, so that all sites' agree. A last entry lets a site with no core fail."""
        entries, rows = _entries(self._columns), int(np.count_nonzero(self._members.mask))
        # The draws are keyed, so that asking again gives the same verdict.
        seed = int.from_bytes(Blur(self._centre).draw(32))
        layout, size = MatrixLayout(self._columns, self._centre), len(entries)
        weighted = functools.partial(_weighted_moments, layout, seed)
        centre = to_fixed(self._centre, _BITS)
        sums = self._members.total(weighted, layout.block_rows(), (_DRAWS, size, size))
        moments = _sketch([_moments_about_zero(each, centre)[entries] for each in sums], 1)
        draws, functions = np.random.default_rng(seed), np.zeros((_DRAWS, size, size))
        for function in functions:
            for core in self._cores:
                core.add_function(function, draws.normal(size=len(core.directions)))
        functions *= math.sqrt(rows / (sum(len(core.directions) for core in self._cores) or 1))
        forms = _sketch([_form_about_zero(each, centre)[entries] for each in functions], 0)
        nothing = [np.zeros(entries.sum(), object)] * _DRAWS
        allowance = rows * _ALLOWANCE * _DRAWS**2 if moments.in_range else -_VETO
        return {
            "moments": moments if moments.in_range else _sketch(nothing, 1),
            "functions": forms if self._cores and forms.in_range else _sketch(nothing, _VETO),
            "allowance": Contribution(
                Encoding(64, 2 * _KEPT_BITS, 400), np.array([allowance << 2 * _KEPT_BITS], object)
            ),
        }

    # At the parties

    async def found(self, party: Party, declared: Pooled, columns: Sequence[Column]) -> bool:
        """At no cost, unless some site's `screen` raised a doubt. Then about 25 hops."""
        if not (await declared.any("rare products")).any():
            return False
        if _entries(columns).sum() * party.sites > _MOST_SHARED:
            return True
        pooled, engine = await party.sum(self.vouch), party.engine
        functions = pooled.each("functions").reshape(party.sites * _DRAWS, -1)
        sums = await FixedPoint(engine, _KEPT_BITS).rescale(functions @ pooled["moments"].T, _KEPT_BITS, _HIGH)
        squares = await engine.reduce((sums * sums).reshape(party.sites, -1).sum(1))
        failing = await is_negative(engine, pooled["allowance"] - squares, 2 * (_HIGH + _KEPT_BITS) + 5)
        vouching = party.sites - failing[None].sum(1)
        return await fall_short(party, "verdict: rare products", vouching, sites_needed(party.policy))


def _entries(columns: Sequence[Column]) -> Bools:
    return np.triu(overlapping(columns))


def _sketch(draws: Sequence[Array], last: int) -> Contribution:
    return Contribution(_SKETCH, np.array([[*each, last << _BITS] for each in draws], object))


def _weighted_moments(layout: MatrixLayout, seed: int, reading: EvaluatedBlock) -> Floats:
    """Under each draw of weights with mean 0 and variance 1."""
    draws = np.random.default_rng([seed, 1 + int(reading.block.positions[0])])
    weights = draws.uniform(-math.sqrt(3), math.sqrt(3), (_DRAWS, reading.size))
    return np.array(list(map(layout.matrix(reading).gram, weights)))


# In integers, since a centre that is far from zero would take all the digits of a float.


def _moments_about_zero(gram: Floats, centre: Array) -> Array:
    own = to_fixed(gram, _BITS)
    across = np.outer(own[0], centre)
    return np.asarray(own + (((across + across.T << _BITS) + np.outer(centre, centre) * own[0, 0]) >> 2 * _BITS))


def _form_about_zero(form: Floats, centre: Array) -> Array:
    """The coefficient of each product, in an upper triangle."""
    own = to_fixed(form, _BITS)
    own = own + own.T
    slopes = own @ centre
    own[0, 0] += ((centre @ slopes) - (slopes[0] << _BITS)) >> 2 * _BITS
    own[0] -= slopes >> _BITS
    return np.asarray(own - np.diag(np.diag(own) >> 1))
