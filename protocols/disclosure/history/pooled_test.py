"""Tests everyone's leverage among all sites' rows, in secret, for the matrices that some site cannot clear alone.

Each site shares the products G of its columns, and the few different rows whose leverage at that site is high. The
parties invert G + λ for all sites together and without each in turn, and compare each row's a'(G + λ)⁻¹a with its
limit. They keep the inverse for a matrix's recorded columns, so a request costs only the border that it adds. The
inverse then goes to the narrow field, where a leverage fits though the steps towards it wrap round.

Sets can depend on each other, so G may be singular, and the small ridge λ stands in for leaving those out. Then
λ·trace((G + λ)⁻¹) counts the combinations that hold nobody. If it rises when a site is left out, some combination holds
that site's people alone. The ridge would also hide a person whom only enormous coefficients isolate. So once a matrix
has passed, the parties find its dependencies exactly, by opening a random multiple of G, and confirm that there are as
many, among all sites and without each.

They open one verdict for each matrix. For one that passes, they open how its sets add up to others, and whether the
count is confirmed: once for the views that must be complete, and once for those without a site that consents.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols import limits
from protocols.arrays import Array, Floats
from protocols.disclosure.groups import capped
from protocols.disclosure.history import standard
from protocols.disclosure.history.claims import MatrixKey
from protocols.disclosure.history.high_rows import high_rows
from protocols.disclosure.history.kept_inverses import KeptInverses, fingerprints
from protocols.disclosure.history.matrix import SetMatrix
from protocols.disclosure.history.site_side import MatrixOutline
from protocols.disclosure.history.standard import SLACK, View
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.site import Site
from protocols.mpc import bordering
from protocols.mpc.bordering import COUNT_BITS, RIDGE_BITS, ROUGH_BITS, entries, places, rounded, size_of
from protocols.mpc.comparison import Signs
from protocols.mpc.conversion import to_wide
from protocols.mpc.engine import Engine, out_of_range
from protocols.mpc.shared import Product, Shared, concatenate, flatten, stack, unflatten
from protocols.sharing.encoding import Contribution, Encoding, flags, small_counts
from protocols.sharing.field import Field

_LABEL = "verdict: history"
_PRODUCTS = Encoding(COUNT_BITS, spare_bits=bordering.FIELD.bits - Encoding(COUNT_BITS).pooled_bits)
_LEVERAGE_BITS, _NULLITY_BITS, _PART_BITS = 28, 20, 15
"""Fraction bits in the narrow field."""
_LONGEST_ROW, _LENGTH_UNIT = 1 << 22, 8
"""In sums of squares. The rounding of the inverse shows in a row's leverage in proportion to that."""
_ENTRIES = 1 << 20
"""Of the rows that all sites share for one matrix."""
ADDED = 1 / 5
"""The part of its limit that new sets may add to a leverage that unchecked ones have raised. No group shrinks by it."""


def _padding(size: int, sites: int) -> tuple[int, int]:
    """How many rows each site shares, and how many of those are tested without each other site."""
    most = min(2 * size + 8, max(_ENTRIES // (size * sites), 1))
    return most, min(size + 4, most)


class PooledTest(Part):
    def __init__(self, plan: Plan, matrix_of: Callable[[MatrixKey], SetMatrix]) -> None:
        super().__init__(plan)
        self._matrix_of = matrix_of

    # At a site

    @site_step
    def corrections(self, site: Site, keys: Sequence[Any]) -> Shares:
        return {"corrected": flags([self._matrix_of(MatrixKey(*each)).corrected for each in keys])}

    @site_step
    def matrices(self, site: Site, keys: Sequence[Any]) -> Shares:
        triangles, prints, padded, overfull, sites = [], [], [], [], len(site.terms.sites)
        for key in (MatrixKey(*each) for each in keys):
            matrix = self._matrix_of(key)
            products = matrix.products()
            rows, parts, leverages = high_rows(matrix, products, standard.strictest_limit(site.policy, key))
            most, fewer = _padding(len(products), sites)
            fitting, lengths = np.diag(products) < (1 << COUNT_BITS) // sites, (rows**2).sum(axis=1)
            crowded = len(rows) > most or (leverages >= standard.limit_without_a_site(site.policy, key)).sum() > fewer
            overfull.append(crowded or not fitting.all() or lengths.max(initial=0) > _LONGEST_ROW)
            own = np.zeros((most, len(products) + 2), np.int64)
            own[:, -1] = 1 << _PART_BITS
            if not overfull[-1]:
                own[: len(rows)] = np.column_stack([rows, -(-lengths // _LENGTH_UNIT), np.ldexp(parts, _PART_BITS)])
            products = products * np.outer(fitting, fitting)
            triangles.append(products[np.tri(len(products), dtype=np.bool_)])
            prints.append(fingerprints(site.terms.sites.index(site.name), products))
            padded.append(own.ravel())
        return {
            "products": Contribution(_PRODUCTS, np.concatenate(triangles)),
            "fingerprints": small_counts(np.concatenate(prints)),
            "rows": small_counts(np.concatenate(padded)),
            "overfull": capped(overfull, 1),
        }

    # At the parties

    async def passing(
        self, party: Party, outlines: Sequence[MatrixOutline], views: Sequence[View]
    ) -> dict[MatrixKey, list[int]]:
        """The matrices that pass, each with the places of its columns that follow from earlier ones."""
        outlines = [each for each in outlines if each.size <= limits.SECRET_HISTORY_SETS]
        if not outlines:
            return {}
        party.progress("Comparing with earlier results")
        standing_for = await self._standing_for(party, outlines)
        passed = await self._passing(party, [each for each in outlines if standing_for[each.key] == each.key], views)
        return {key: passed[tested] for key, tested in standing_for.items() if tested in passed}

    async def _standing_for(self, party: Party, outlines: Sequence[MatrixOutline]) -> dict[MatrixKey, MatrixKey]:
        """For each matrix, the first that is equal to it and has the same limits, as a model's covariates often do."""
        alike: dict[Hashable, list[MatrixKey]] = defaultdict(list)
        for each in outlines:
            bounds = standard.pooled_limit(party.policy, each.key), standard.guards_sites(party.policy, each.key)
            alike[each.sets or each.key, each.unchecked, bounds].append(each.key)
        found, groups = {each.key: each.key for each in outlines}, [each for each in alike.values() if each[1:]]
        if keys := list(itertools.chain.from_iterable(groups)):
            corrected = set(
                itertools.compress(keys, await (await party.sum(self.corrections, keys=keys)).any("corrected"))
            )
            for equal in ([key for key in group if key not in corrected] for group in groups):
                if equal:
                    found |= dict.fromkeys(equal, equal[0])
        return found

    async def _passing(
        self, party: Party, outlines: Sequence[MatrixOutline], views: Sequence[View]
    ) -> dict[MatrixKey, list[int]]:
        engine, pooled = party.engine, await party.sum(self.matrices, keys=[each.key for each in outlines])
        problems = _problems(party, pooled, outlines, views)
        corners = {name: (each, size) for each in problems for name, size in each.corners().items()}
        kept = KeptInverses(party, {name: each.fingerprints[:size] for name, (each, size) in corners.items()})
        recalled = await kept.recall(_LABEL)
        matrices = [each.ridged[:, : entries(size)] for each, size in corners.values()]
        found = await bordering.inverses(engine, matrices, [recalled.get(name) for name in corners])
        inverses = dict(zip(corners, found, strict=True))

        broken = await _broken(engine, problems, inverses)
        failures = stack([each.failures() for each in broken])
        (passed,) = await party.verdicts(_LABEL, await engine.reduce(failures) + pooled["overfull"])
        kept.keep(inverses)

        if not (chosen := np.flatnonzero(passed).tolist()):
            return {}
        exact = [problems[at].products[0].repeated(places(outlines[at].size)) for at in chosen]
        dependent = await dependent_columns(engine, exact)
        surplus = stack([broken[at].nullity[len(own)].sum(0) for at, own in zip(chosen, dependent, strict=True)])
        (confirmed,) = await party.verdicts(_LABEL, surplus)
        for place, at in enumerate(chosen):
            confirmed[place] = confirmed[place] and await problems[at].confirm_incomplete(engine, broken[at].marks)
        return {outlines[at].key: own for at, own, ok in zip(chosen, dependent, confirmed, strict=True) if ok}


class _Margins(NamedTuple):
    """Each is negative where something is amiss."""

    leverage: Shared
    """For each view and row: the limit less the leverage."""
    added: Shared
    """The same for what was added to the unchecked sets, if there are any. A row then fails if both are negative."""
    confined: Shared
    """For each view that must be complete: whether it lacks a combination that holds somebody."""
    nullity: Shared
    """For each number from zero up, and each complete view: whether more combinations seem to hold nobody."""
    marks: Shared
    """The same, by incomplete view and number. Such a view has dependencies of its own, which stay secret."""

    def failures(self) -> Product:
        """From the signs."""
        rows = self.leverage * self.added if self.added.size else self.leverage.as_product()
        return rows.sum(0) + self.confined.sum(0)


class _Measures(NamedTuple):
    """Of a matrix, or of its unchecked columns."""

    leverages: Shared
    """For each view's rows in turn."""
    nullities: Shared
    """For each view, how many combinations hold nobody."""


class _Problem:
    def __init__(
        self, outline: MatrixOutline, views: Sequence[View], products: Shared, fingerprints: Shared, rows: Shared
    ) -> None:
        """`products` and `rows` are by site. A row ends with its length, and with its part of the limit."""
        self.outline, self._views, self.fingerprints = outline, views, fingerprints
        self.products = stack([products[list(view.sites)].sum(0) for view in views])
        self._incomplete = np.flatnonzero([not view.complete for view in views])
        self.ridged = bordering.with_ridge(self.products)
        most, fewer = _padding(outline.size, len(rows))
        self._rows = rows.reshape(len(rows) * most, -1)
        self._tested = [
            np.add.outer(most * np.array(view.sites), np.arange(fewer if at else most)).ravel()
            for at, view in enumerate(views)
        ]

    def name(self, size: int) -> Hashable:
        """Of the inverse of the recorded columns, or of fewer."""
        return self.outline.key, tuple(view.sites for view in self._views), size == self.outline.recorded

    def corners(self) -> dict[Hashable, int]:
        """The sizes of those that are worth keeping."""
        return {self.name(size): size for size in (self.outline.recorded, self.outline.unchecked) if size}

    def solved(self, inverse: Shared) -> Product:
        """Each view's rows, times its inverse."""
        grid = places(size_of(inverse))
        return concatenate(
            [self._rows[own, : len(grid)] @ inverse.repeated((at, grid)) for at, own in enumerate(self._tested)]
        )

    def leverages(self, solved: Shared) -> Product:
        rows = self._rows[:, : solved.shape[1], None].repeated(np.concatenate(self._tested))
        return (solved[:, None] @ rows).reshape(len(solved))

    def margins(self, now: _Measures, before: _Measures | None, keys: int) -> _Margins:
        """The more `keys` a mask has, the coarser is the rounding."""
        rows = self._rows[np.concatenate(self._tested), -2:]
        bounds = np.repeat([view.limit for view in self._views], [len(each) for each in self._tested])
        # That is over five standard deviations of the rounding, also in a difference of two leverages.
        rounding = rows[:, 0] * (_LENGTH_UNIT * math.ceil(4 * math.sqrt(keys)))

        def allowed(limits: Floats) -> Shared:
            # A limit above 2 stands for none, and no row's leverage is above 1.
            factors = np.ldexp(limits * (limits <= 2), _LEVERAGE_BITS - _PART_BITS).astype(np.int64)
            return rows[:, 1] * factors - rounding + (limits > 2) * (3 << _LEVERAGE_BITS)

        added, deficits = now.leverages[:0], now.nullities[1:] - now.nullities[0]
        if before:
            added = allowed(bounds * ADDED) - (now.leverages - before.leverages)
            deficits = deficits - (before.nullities[1:] - before.nullities[0])
        deficits = deficits[np.flatnonzero([view.complete for view in self._views[1:]])]
        # The ridge lowers a view's leverages by no more than this exceeds the true number, and the limits allow for it.
        seeming = concatenate([now.nullities[:1], deficits + now.nullities[0]])
        slack = int((SLACK - (self.outline.size + 2) * 2.0**-ROUGH_BITS) * 2**_NULLITY_BITS)
        allowances = slack + (np.arange(self.outline.size + 1) << _NULLITY_BITS)
        return _Margins(
            allowed(bounds) - now.leverages,
            added,
            slack - deficits,
            allowances[:, None] - seeming,
            allowances[:-1] - now.nullities[self._incomplete, None],
        )

    async def confirm_incomplete(self, engine: Engine, marks: Shared) -> bool:
        """Whether the ridge has hidden nobody in the views without a site that consents."""
        matrices = self.products[self._incomplete]
        return not len(matrices) or await have_nullities(engine, matrices[:, places(self.outline.size)], marks)


def _problems(party: Party, pooled: Pooled, outlines: Sequence[MatrixOutline], views: Sequence[View]) -> list[_Problem]:
    products, rows, sites = pooled.each("products"), pooled.each("rows"), len(pooled.notes)
    sizes = [(entries(each.size), each.size, (each.size + 2) * _padding(each.size, sites)[0]) for each in outlines]
    problems = []
    for outline, (starts, stops) in zip(outlines, itertools.pairwise(np.cumsum([(0, 0, 0), *sizes], 0)), strict=True):
        everywhere = View(tuple(range(sites)), standard.pooled_limit(party.policy, outline.key), complete=True)
        own_views = [everywhere, *(views if standard.guards_sites(party.policy, outline.key) else ())]
        one, two, three = map(slice, starts, stops)
        problems.append(_Problem(outline, own_views, products[:, one], pooled["fingerprints"][two], rows[:, three]))
    return problems


async def _broken(engine: Engine, problems: Sequence[_Problem], corners: dict[Hashable, Shared]) -> list[_Margins]:
    """For each margin, shares of 1 if it is negative, and else of 0."""
    recorded = [corners.get(each.name(each.outline.recorded)) for each in problems]
    inverses = await bordering.bordered(engine, [each.ridged for each in problems], recorded, rough=True)
    unchecked = [each for each in problems if each.outline.unchecked]
    inverses += [corners[each.name(each.outline.unchecked)].as_product() for each in unchecked]
    measures = await _measured(engine, [*problems, *unchecked], inverses)
    before = dict(zip(unchecked, measures[len(problems) :], strict=True))
    keys = len(engine.masks.holder_sets)
    margins = [each.margins(now, before.get(each), keys) for each, now in zip(problems, measures, strict=False)]
    flat = list(itertools.chain.from_iterable(margins))
    signs = iter(unflatten(await Signs(engine).secretly_negative(flatten(flat)), flat))
    return [_Margins(*itertools.islice(signs, len(each))) for each in margins]


async def _measured(engine: Engine, problems: Sequence[_Problem], inverses: Sequence[Product]) -> list[_Measures]:
    coarser = _LEVERAGE_BITS - _NULLITY_BITS
    traces = [each[:, places(size_of(each)).diagonal()].sum(1).halved(RIDGE_BITS + coarser) for each in inverses]
    both = await rounded(engine, [*inverses, *traces], _LEVERAGE_BITS, bordering.LARGEST_INVERSE, narrow=True)
    narrow, nullities = both[: len(inverses)], [each.halved(-coarser) for each in both[len(inverses) :]]
    products = [each.solved(inverse) for each, inverse in zip(problems, narrow, strict=True)]
    solved = unflatten(await engine.reduce(flatten(products)), products)
    products = [each.leverages(own) for each, own in zip(problems, solved, strict=True)]
    leverages = unflatten(await engine.reduce(flatten(products)), products)
    return list(map(_Measures, leverages, nullities))


async def have_nullities(engine: Engine, matrices: Shared, marks: Shared) -> bool:
    """Whether every matrix has as many dependent columns as its row of narrow `marks` has ones. It never has more.

    Its columns, with a random one for each mark, then fall just short of spanning a space with one more dimension. A
    spare random column makes up for that, so random combinations of them all are uniform either way, and are opened.
    Where those cancel, the spare column's weights cancel too only if the others fell short. So one bit shows, and
    neither which matrix failed nor any rank, which would tell what a site can work out alone.
    """
    field, (views, size, _) = matrices.field, matrices.shape
    columns = engine.random(field, views, size + 1, size + 1)
    mixing, weights = (engine.random(field, views, rows, size + 2) for rows in (size, size + 1))
    marked = await engine.reduce(columns[..., :size] * (await to_wide(engine, marks, field))[:, None])
    own = (matrices @ mixing).spread((views, size + 1, size + 2), np.s_[:, :size])
    probes = await engine.reduce(own + concatenate([marked, columns[..., size:]], axis=2) @ weights)
    cancelling = [_cancelling(field, field.array(each)) for each in await engine.reveal("masked", probes)]
    # Each matrix that fails adds a uniform number.
    spare = weights[:, size].reshape(1, -1) @ field.concatenate(cancelling)
    return not (await engine.reveal(_LABEL, spare)).any()


def _cancelling(field: Field, rows: Array) -> Array:
    """Weights under which the columns add up to zero, for a uniform matrix with one more column than rows."""
    for _ in range(len(rows)):
        if not (pivot := field.integers(rows[:1, 0]).item()):
            raise out_of_range()  # which takes a site whose products are those of no people
        multiples, rest = _eliminated(field, rows, pivot)
        rows = field.concatenate([rest, field.combine([(-1, multiples)])])
    return field.concatenate([rows[:, 0], field.array([-1])])


def _eliminated(field: Field, rows: Array, pivot: int) -> tuple[Array, Array]:
    """A step of Gauss's method: the first row over minus its `pivot`, and the others. Both lose the first column."""
    multiples = field.combine([(-pow(pivot, -1, field.modulus), rows[:1, 1:])])
    return multiples, field.combine([(1, rows[1:, 1:]), (1, field.matmul(rows[1:, :1], multiples))])


async def dependent_columns(engine: Engine, matrices: Sequence[Shared]) -> list[list[int]]:
    """Those that follow from earlier ones. A random multiple of a matrix shows that, and nothing else."""
    field = matrices[0].field
    mixed = await engine.reduce(flatten([engine.random(field, *each.shape) @ each for each in matrices]))
    found = []
    for opened in unflatten(await engine.reveal("dependent sets", mixed), matrices):
        rows, dependent = field.array(opened), []
        for column in range(len(rows)):
            # The rows are random, so the first is a pivot unless the whole column is zero.
            if not (pivot := field.integers(rows[:1, 0]).item()):
                rows = rows[:, 1:]
                dependent.append(column)
            elif rows.shape[1] > 1:
                _, rows = _eliminated(field, rows, pivot)
        found.append(dependent)
    return found
