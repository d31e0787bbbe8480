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

They open one verdict for each matrix that could still change the job's outcome. For one that passes, they open how its
sets add up to others, and whether the count is confirmed: once for the views that must be complete, and once for those
without a site that consents.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protocols import limits
from protocols.arrays import Floats
from protocols.disclosure.groups import capped
from protocols.disclosure.history import standard
from protocols.disclosure.history.claims import MatrixKey
from protocols.disclosure.history.consequences import Consequences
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
from protocols.mpc.dependencies import dependent_columns, have_nullities
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Product, Shared, concatenate, flatten, stack, unflatten
from protocols.sharing.encoding import Contribution, Encoding, flags, small_counts

_LABEL, _DEPENDENT = "verdict: history", "dependent sets"
_PRODUCTS = Encoding(COUNT_BITS, spare_bits=bordering.FIELD.bits - Encoding(COUNT_BITS).pooled_bits)
_LEVERAGE_BITS, _NULLITY_BITS, _PART_BITS = 28, 20, 15
"""Fraction bits in the narrow field."""
_LONGEST_ROW, _LENGTH_UNIT = 1 << 22, 8
"""In sums of squares. The rounding of the inverse shows in a row's leverage in proportion to that."""
_ENTRIES = 1 << 20
"""Of the rows that all sites share for one matrix."""
_ENTRIES_WORTH_WAITING = 10_000
"""Of the inverses that a failure would spare. The wait is 15 hops."""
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

    async def judge(
        self, party: Party, outlines: Sequence[MatrixOutline], views: Sequence[View], so_far: Consequences
    ) -> tuple[Consequences, dict[MatrixKey, list[int]]]:
        """What follows once these are tested. Also, for those that pass, the columns that follow from earlier ones."""
        untestable = (each for each in outlines if each.size > limits.SECRET_HISTORY_SETS or each.key.kind == "by site")
        so_far = so_far.after([each.key for each in untestable])
        redundant: dict[MatrixKey, list[int]] = {}
        while True:
            at_stake = so_far.at_stake() - redundant.keys()
            if not (waiting := [each for each in outlines if each.key in at_stake]):
                return so_far, redundant
            party.progress("Comparing with earlier results")
            so_far, passed = await self._tested(party, waiting, views, so_far)
            redundant |= passed

    async def _equal_ones(self, party: Party, outlines: Sequence[MatrixOutline]) -> list[list[MatrixOutline]]:
        """Groups of matrices that are equal and have the same limits, as a model's covariates often do."""
        alike: dict[Hashable, list[MatrixOutline]] = defaultdict(list)
        for each in outlines:
            bounds = standard.pooled_limit(party.policy, each.key), standard.guards_sites(party.policy, each.key)
            alike[each.sets or each.key, each.unchecked, bounds].append(each)
        corrected: list[MatrixOutline] = []
        if several := [each for group in alike.values() if group[1:] for each in group]:
            pooled = await party.sum(self.corrections, keys=[each.key for each in several])
            corrected = list(itertools.compress(several, await pooled.any("corrected")))
        groups = ([each for each in group if each not in corrected] for group in alike.values())
        return [*filter(None, groups), *([each] for each in corrected)]

    async def _tested(
        self, party: Party, outlines: Sequence[MatrixOutline], views: Sequence[View], so_far: Consequences
    ) -> tuple[Consequences, dict[MatrixKey, list[int]]]:
        """As `judge`, but it passes over those that a failure leaves with nothing at stake."""
        groups = await self._equal_ones(party, outlines)
        problems = _problems(
            party, await party.sum(self.matrices, keys=[each[0].key for each in groups]), groups, views
        )
        kept = KeptInverses(
            party, {name: each.fingerprints[:size] for name, (each, size) in _corners(problems).items()}
        )
        grown = await _find_borders(party.engine, problems, await kept.recall(_LABEL))
        passed: dict[_Problem, _Margins] = {}
        batch = _first_batch(problems, so_far)
        while batch:
            broken = await _broken(party.engine, batch)
            failures = await party.engine.reduce(stack([each.failures() for each in broken]))
            (verdicts,) = await party.verdicts(_LABEL, failures + concatenate([each.overfull for each in batch]))
            passed |= itertools.compress(zip(batch, broken, strict=True), verdicts)
            so_far = so_far.after([key for each in batch if each not in passed for key in each.keys])
            batch = [each for each in _at_stake(problems, so_far) if each not in passed]
        kept.keep(grown)

        confirmed = await _confirmed(party, {each: passed[each] for each in _at_stake(problems, so_far)})
        so_far = so_far.after([key for each, columns in confirmed.items() if columns is None for key in each.keys])
        return so_far, {key: columns for each, columns in confirmed.items() if columns is not None for key in each.keys}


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
    """The test of some equal matrices."""

    border: bordering.Border
    unchecked: Shared | None
    """The inverse for the unchecked columns."""

    def __init__(
        self,
        group: Sequence[MatrixOutline],
        views: Sequence[View],
        products: Shared,
        fingerprints: Shared,
        rows: Shared,
        overfull: Shared,
    ) -> None:
        """`products` and `rows` are by site. A row ends with its length, and with its part of the limit."""
        self.outline = outline = group[0]
        self.keys, self._views = [each.key for each in group], views
        self.fingerprints, self.overfull = fingerprints, overfull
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
        return not len(matrices) or await have_nullities(engine, _LABEL, matrices[:, places(self.outline.size)], marks)


def _problems(
    party: Party, pooled: Pooled, groups: Sequence[Sequence[MatrixOutline]], views: Sequence[View]
) -> list[_Problem]:
    products, rows, sites = pooled.each("products"), pooled.each("rows"), len(pooled.notes)
    sizes = [(entries(each.size), each.size, (each.size + 2) * _padding(each.size, sites)[0], 1) for each, *_ in groups]
    problems = []
    for group, (starts, stops) in zip(groups, itertools.pairwise(np.cumsum([(0,) * 4, *sizes], 0)), strict=True):
        everywhere = View(tuple(range(sites)), standard.pooled_limit(party.policy, group[0].key), complete=True)
        own_views = [everywhere, *(views if standard.guards_sites(party.policy, group[0].key) else ())]
        one, two, three, four = map(slice, starts, stops)
        shares = products[:, one], pooled["fingerprints"][two], rows[:, three], pooled["overfull"][four]
        problems.append(_Problem(group, own_views, *shares))
    return problems


def _corners(problems: Sequence[_Problem]) -> dict[Hashable, tuple[_Problem, int]]:
    """Those whose inverses are worth keeping, by name, each with its size."""
    sizes = ((each, size) for each in problems for size in (each.outline.recorded, each.outline.unchecked) if size)
    return {each.name(size): (each, size) for each, size in sizes}


async def _find_borders(
    engine: Engine, problems: Sequence[_Problem], recalled: dict[Hashable, Shared]
) -> dict[Hashable, Shared]:
    """Gives each problem its `border` and `unchecked`. Returns the corners' inverses that this took."""
    corners, grown = _corners(problems), {}
    gaps = {name: size - (size_of(recalled[name]) if name in recalled else 0) for name, (_, size) in corners.items()}
    stacks = [(len(each.ridged), gaps[name], each.outline.size - size) for name, (each, size) in corners.items()]
    needed = any(gaps[each.name(size)] for each in problems if (size := each.outline.unchecked))
    if needed or bordering.pays_to_grow(stacks):
        matrices = [each.ridged[:, : entries(size)] for each, size in corners.values()]
        found = await bordering.inverses(engine, matrices, [recalled.get(name) for name in corners])
        grown = dict(zip(corners, found, strict=True))
    known = recalled | grown
    starts = [known.get(each.name(each.outline.recorded)) for each in problems]
    borders = await bordering.borders(engine, [each.ridged for each in problems], starts, rough=True)
    for each, border in zip(problems, borders, strict=True):
        each.border, each.unchecked = border, known[each.name(size)] if (size := each.outline.unchecked) else None
    return grown


def _at_stake(problems: Sequence[_Problem], so_far: Consequences) -> list[_Problem]:
    keys = so_far.at_stake()
    return [each for each in problems if not keys.isdisjoint(each.keys)]


def _first_batch(problems: list[_Problem], so_far: Consequences) -> list[_Problem]:
    """Those that need a test even if all larger ones fail. The rest wait, if that is worth the hops."""
    needed, keys = [], so_far.at_stake()
    for each in sorted(problems, key=lambda each: -each.outline.size):
        if not keys.isdisjoint(each.keys):
            needed.append(each)
            keys = (so_far := so_far.after(each.keys)).at_stake()
    spared = sum(each.ridged.size for each in problems if each not in needed)
    return needed if spared > _ENTRIES_WORTH_WAITING else problems


async def _confirmed(party: Party, passed: dict[_Problem, _Margins]) -> dict[_Problem, list[int] | None]:
    """The columns that follow from earlier ones, or None if the ridge may have hidden somebody."""
    if not passed:
        return {}
    exact = [each.products[0][places(each.outline.size)] for each in passed]
    dependent = dict(zip(passed, await dependent_columns(party.engine, _DEPENDENT, exact, COUNT_BITS), strict=True))
    surplus = stack([passed[each].nullity[len(columns)].sum(0) for each, columns in dependent.items()])
    (counted,) = await party.verdicts(_LABEL, surplus)
    return {
        each: columns if right and await each.confirm_incomplete(party.engine, passed[each].marks) else None
        for (each, columns), right in zip(dependent.items(), counted, strict=True)
    }


async def _broken(engine: Engine, problems: Sequence[_Problem]) -> list[_Margins]:
    """For each margin, shares of 1 if it is negative, and else of 0."""
    inverses = await bordering.joined(engine, [each.border for each in problems])
    unchecked = {each: each.unchecked.as_product() for each in problems if each.unchecked is not None}
    measures = await _measured(engine, [*problems, *unchecked], [*inverses, *unchecked.values()])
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
