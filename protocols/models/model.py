"""Admits a regression model: finds its people and columns, and applies every guard before its moments are opened."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from protocols.arrays import Bools, Floats
from protocols.consortium.policy import Policy
from protocols.descriptive.spread import any_held_by_one, share_spreads
from protocols.disclosure.concentration import Concentration, not_a_few, not_one
from protocols.disclosure.groups import check_parameter_ratio, group_sizes, model_size, unsafe
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim, can_be_aimed, mean_and_spread
from protocols.disclosure.history.selection import Selector, compounded
from protocols.disclosure.leverage import Leverage
from protocols.errors import DataError, Refused
from protocols.formula.factors import Factor, Quantity, Split
from protocols.formula.operations import combined, distinct, holds
from protocols.formula.syntax import numbers_in
from protocols.formula.terms import Column, Formula, Term
from protocols.job.analysis import Part, Plan, Shares, site_step
from protocols.job.party import Party, Pooled
from protocols.job.people import Group, Partition, Population, variables_of
from protocols.job.site import Site
from protocols.models.collinearity import CollinearParts, collinear_parts
from protocols.models.column_moments import ColumnMoments
from protocols.models.design import ONES, Members, column_of, overlapping, wide_terms
from protocols.models.event_claims import sums_over_events
from protocols.models.groups import (
    Crossing,
    Kind,
    ModelGroups,
    Screened,
    aimed_overlaps,
    among_events,
    between_thresholds,
    partitions,
    products,
    restated_table,
)
from protocols.models.inflation import Inflation, cells_of
from protocols.models.noise import NoiseWeights, Tabulation, bounds_on_outliers, count_noise
from protocols.models.overlap_claims import cells_in, response_overlaps, sums_over_overlaps
from protocols.models.pooled_moments import PooledMoments, centre_of, opened_moments, shared_entries, shifted, stand_in
from protocols.models.rare_products import RareProducts
from protocols.models.response import Response
from protocols.rows import Block
from protocols.sharing import moments
from protocols.sharing.encoding import counts, exact_reals, flags


@dataclass(frozen=True)
class Admitted:
    """What the parties know of a model that has passed its guards."""

    n: int
    """Rows."""
    moments: PooledMoments
    strata: int
    """How many sites have an intercept of their own."""
    inflation: Floats
    """For each column, the factor by which any noise inflates the variance of its estimate."""


def people_of(plan: Plan, formula: Formula, response: Response, weights: Quantity | None) -> Population:
    """Those who meet `where` and have every value."""
    needs = [response.factor, *formula.factors, *formula.offsets]
    if weights is None:
        return plan.everyone.needing(*needs)
    # A weight of zero takes a person out of every sum, so the guards must not count them.
    nonzero = holds(f"nonzero {weights.label}", weights, lambda values: values != 0, threshold=True)
    return Population((*plan.everyone.conditions, nonzero)).needing(*needs, weights)


class Model(Part):
    columns: list[Column]
    """A leading column of ones, whether or not the formula has an intercept, and then the model's own."""
    response: Quantity
    screened: Screened
    members: Members
    """At a site: the rows that bear on the pooled coefficients."""
    noise: NoiseWeights | None = None
    """At a site, if the estimates are to be approximate."""
    leeway = 1.0
    """At a site: by this factor the squares of people's parts in the information may exceed their limit.

    Noise moves a fit off the true estimate, which may only just pass. The secret weights blur each part by as much.
    """
    weighted_by: Sequence[Term] = ()
    """The terms of another model of the job that gives the weights. Their levels must be among the `crossings`."""
    further_cells: Sequence[Tabulation] = ()
    """At a site: where an analysis has sums of its own, which any noise must hide too."""
    imputed = False
    """Whether a person's rows are imputations. Those who are in a cell in only a few of them hide nobody there."""
    at_one_site = False
    """Whether a site fits the model by itself, so that nobody else sees its sums."""

    def __init__(
        self,
        plan: Plan,
        formula: Formula,
        response: Response,
        weights: Quantity | None,
        *,
        stratified: bool = False,
        population: Population | None = None,
        tested: Sequence[Term] = (),
        crossings: Iterable[Crossing] = (),
        covariance_within: Crossing | None = None,
        timed: bool = False,
        robust: bool = False,
    ) -> None:
        """
        - `stratified`: each site has its own intercept, and all moments are about each site's own means.
        - `population`: the people, where another model of the job narrows them.
        - `tested`: the model will also be fitted without each of these terms.
        - `crossings`: further groups that must be safe.
        - `covariance_within`: the result is to show the whole covariance, if the overlaps of any two terms are safe
          groups within these splits. See `effects.guard`.
        - `timed`: the response is the event of a survival model, whose moments with the columns are never opened.
        - `robust`: the errors may be those of a sandwich.
        """
        super().__init__(plan)
        self.formula, self.weights, self.stratified, self._response = formula, weights, stratified, response
        self._timed, self._robust = timed, robust
        self.population = population or people_of(plan, formula, response, weights)
        self.first = int(stratified or not formula.intercept)
        """The position of the first column that has a pooled coefficient."""
        extras = [*formula.offsets, *([] if weights is None else [weights])]
        self._terms = [*formula.terms, *(Term((extra,)) for extra in extras)]
        self.levels = partitions(self.population, (term.splits for term in self._terms if term.splits))
        """The people behind each term's columns, reference levels included."""
        overlaps = products(_kinds(self._terms), every=True)
        wished = [] if covariance_within is None else [(*each, *covariance_within) for each in overlaps]
        self.groups = ModelGroups(plan, self.population, response, [*self._crossings(tested), *crossings], wished)
        self._concentration, self._leverage = Concentration(plan), Leverage(plan)
        self.noisy_with: Sequence[Model] = (self,)
        """The models that have the same secret weights, which must hide the sums of each."""
        self._inflation = Inflation(plan, formula.terms, timed=timed)
        self._history = History(plan, self.claims, adds_noise=True)
        self.further_claims: list[Claim] = []
        """Of what an analysis works out after the fit."""
        self._rare_products = RareProducts(plan)

    @functools.cached_property
    def could_be_tied(self) -> bool:
        """Whether an analyst could make it fit everyone exactly but a stranger, whose value its errors then give."""
        response = self._response.factor
        if not (isinstance(response, Quantity) and response.measured):
            return False
        if len(response.variables) > 1 and (response.pieces or response.stepped or response.splits):
            return True
        # A column that mixes the response with something else can copy it for all but one person, or their group.
        mixtures = (variables_of(term.factors) for term in self._terms)
        if any(len(each) > 1 and each & response.variables for each in mixtures):
            return True
        return bool(response.variables & compounded(Selector().read(Group(self.population))))

    @property
    def outcome(self) -> frozenset[str]:
        """The variables of the response and the offsets. An offset can make any variable the response."""
        return self._response.factor.variables | variables_of(self.formula.offsets)

    @property
    def has_a_dial(self) -> bool:
        """Whether a number in the formula could be turned until just two people swap places in the order of risk."""

        def is_dial(quantity: Quantity) -> bool:
            numbers = numbers_in(self.plan.expressions.parse(quantity.label))
            return quantity.measured and (len(numbers) > 2 or any(each not in range(11) for each in numbers))

        # To shift or scale a main effect changes no fit.
        used = [
            each
            for term in self.formula.terms
            for each in term.quantities
            if term.factors[1:] or len(each.variables) > 1 or not (each.linear and self.formula.intercept)
        ]
        return any(map(is_dial, [*used, *self.formula.offsets, *filter(None, [self.weights])]))

    def _crossings(self, tested: Sequence[Term]) -> Iterator[Crossing]:
        response = self._response
        outcomes = [Kind(response.splits, response.measured)]
        if response.success:
            outcomes.append(Kind((*response.splits, response.success), measured=False))
        # A measured weight is itself a value, which every product carries.
        every = self.weights is not None and self.weights.measured
        kinds = _kinds(self._terms)
        yield from between_thresholds(kinds)
        if not response.family.linear and any(kind.measured for kind in kinds):
            # A working weight depends on the person's measured values, and the information sums it over each overlap.
            yield from aimed_overlaps(kinds, self.plan.codebook)
        if self._timed:
            # The fit sums columns over the events and over risk sets, and never over those who are censored.
            yield from products(kinds, every=every)
            yield response.splits
            for kind in kinds:
                if kind.splits and (kind.measured or every):
                    yield (among_events(response.splits[0], kind.splits),)
            return
        for outcome in outcomes:
            yield from products([*kinds, outcome], every=every)
            for dropped in (None, *tested):
                yield from restated_table(_kinds(term for term in self._terms if term != dropped), outcome)

    def _choose_columns(self, screened: Screened) -> None:
        self.screened, self.present = screened, self.groups.present(screened.small)
        self.columns = [ONES, *self.formula.columns(self.present)]
        self.response = self._response.as_number(self.present)
        self.total_offset = _total(self.formula.offsets) if self.formula.offsets else None
        self._opened = [*self.columns, *map(column_of, filter(None, [self.response, self.total_offset]))]
        quantities = [quantity for column in self._opened for quantity in column.quantities]
        mixed = distinct(part for quantity in filter(None, [*quantities, self.weights]) for part in quantity.mixed)
        self._watched = [*self._opened, *map(column_of, mixed)]
        # Two levels of one term have nobody in common, so their product need not be shared.
        shared = overlapping(self._opened) | self.stratified
        shared[len(self.columns)] = shared[:, len(self.columns)] = not self._timed
        self._shared_moments = moments.upper(shared)
        # The event of a survival model is in no product that is opened.
        self._multiplied = np.delete(np.arange(len(self._opened)), [len(self.columns)] * self._timed)
        self._multiplied_columns = [self._opened[at] for at in self._multiplied]

    @property
    def _parameters(self) -> int:
        return len(self.columns) - self.first

    def offset(self, block: Block) -> Floats | None:
        return self.total_offset.values(block) if self.total_offset else None

    @property
    def _summed_levels(self) -> tuple[Sequence[Partition], Sequence[Partition]]:
        """The levels in which the weights are summed, and those in which a measured response is."""
        has_values = self._response.measured and (self._response.success is None or self.screened.fractional)
        # One person's many rows can fill a sum without filling its squares.
        whole = [Partition(self.population)] * self.plan.codebook.several_rows
        return self.levels if self.weights else [], (self.levels or whole) if has_values else []

    def _floors(self, policy: Policy) -> Floats:
        """In the order of `ColumnMoments.totals`."""
        few, one = not_a_few(policy), not_one(policy)
        # Only where people count alike do the rules on groups cover an indicator.
        indicators = few if self.weights or self.stratified else 0
        floors = []
        for at, column in enumerate(self._watched):
            # A variable as it was measured may be skewed. A column or a transform is the analyst's choice.
            as_measured = at >= len(self.columns) and column.quantities[0].linear
            floors.append(indicators if not column.term.measured else one if as_measured else few)
        by_weight, by_response = (sum(each.size for each in levels) for levels in self._summed_levels)
        return np.array(floors + [few] * by_weight + [one] * by_response)

    def _overlaps(self, present: Mapping[Split, Sequence[int]]) -> list[Crossing]:
        """Those over which the response is summed."""
        find = functools.partial(response_overlaps, present=present, codebook=self.plan.codebook, timed=self._timed)
        own = find(_kinds(self._terms), robust=self._robust, canonical=self._response.family.canonical)
        return own + find(_kinds(self.weighted_by), robust=False, canonical=False)

    def _sums_of_response(self, small: Sequence[Bools]) -> Iterator[Group]:
        present = self.groups.present(small)
        return (cell for splits in self._overlaps(present) for cell in cells_in(self.population, splits, present))

    def claims(self, small: Sequence[Bools]) -> Iterator[Claim]:
        """The model's sums. Each variable is summed over each level, and the response times each measured column."""
        response, everything = (
            self._response.factor,
            variables_of(each for term in self._terms for each in term.factors),
        )
        yield from self.further_claims
        measured = distinct(quantity for term in self._terms for quantity in term.quantities if quantity.measured)
        summed = variables_of([*[response] * (not self._timed), *measured])
        own = {frozenset(term.splits) for term in self._terms}
        for group in self.groups.cells(small):
            is_level = not group.levels[1:] or frozenset(split for split, _ in group.levels) in own
            yield Claim(group, summed | everything if is_level else summed)
            for each in (response, *measured):
                if forms := mean_and_spread(each)[: 1 if group.levels else 2]:
                    yield Claim(group, each.variables, forms, partial=True, aimed=can_be_aimed(each))
            if not self._timed:
                yield Claim(group, response.variables, self._products_over(group), partial=True)
        if not self._timed:
            yield from (Claim(cell, response.variables, partial=True) for cell in self._sums_of_response(small))
        # A survival model's results weigh its overlaps by their risks, and so count nobody for `where`.
        choosers: list[Factor] = [*self.population.conditions, *filter(None, [self.weights])]
        yield from sums_over_overlaps(
            self.population,
            [kind.splits for kind in _kinds(self._terms) if not kind.measured],
            () if self._timed or self._response.measured else self._response.splits,
            self.groups.present(small),
            variables_of([] if self._timed else choosers),
            self.plan.codebook,
        )

    def hazard_claims(self, small: Sequence[Bools]) -> Iterator[Claim]:
        """The sums of residuals that a survival model's estimates give."""
        event, own = self._response.factor.variables, [set(term.splits) for term in self._terms]
        columns = variables_of(each for term in self._terms for each in term.factors)
        yield from sums_over_events(self.population, self._response.splits[0], columns, self.plan.codebook)
        for group in self.groups.cells(small):
            # People who lack a value count as in the first level, so that nested models have the same sets.
            splits = {split for split, _ in group.levels}
            if not splits or (
                any(splits <= each for each in own) and all(levels != (0,) for _, levels in group.levels)
            ):
                yield Claim(group, event, self._products_over(group), kind="hazards")
        for cell in self._sums_of_response(small):
            if all(levels != (0,) for _, levels in cell.levels):
                yield Claim(cell, event, kind="hazards", partial=True)

    def _products_over(self, group: Group) -> tuple[str, ...]:
        """The response times each measured column that is zero outside the group."""
        splits = {split for split, _ in group.levels}
        return tuple(
            " × ".join([self._response.factor.label, *(each.label for each in columns)])
            for term in self._terms
            if term.measured and splits <= set(term.splits)
            for columns in itertools.product(*(each.basis or (each,) for each in term.quantities if each.measured))
        )

    # At a site

    @site_step
    def add_up(self, site: Site, screened: Sequence[Any]) -> Shares:
        self._choose_columns(Screened(*screened))
        own, opened, people = len(self.columns), len(self._opened), site.people.count(self.population)
        members = Members(site.rows, site.people.mask(self.population))
        survey = self.survey = ColumnMoments(members, self._watched, self.weights, own, self._summed_levels)
        family, extremes = self._response.family, np.array([survey.low[own], survey.high[own]])
        shares = {"faults": flags([people > 0 and family.invalid(extremes).any(), survey.negative_weight])}
        self.informative = people > 0
        """Whether this site's people bear on the pooled coefficients."""
        if self.stratified:
            # Where everyone has the same extreme outcome, the site's own intercept explains it all.
            self.informative &= not (extremes[0] == extremes[1] and extremes[0] in family.link.poles)
            shares["varying"] = group_sizes(site.policy, survey.centre_within_site()[:opened] * self.informative)
        self.members = members if self.informative else Members(site.rows, np.zeros(site.rows.size, np.bool_))
        self.low, self.high, self.origin = survey.low[:own], survey.high[:own], survey.origin[:own]
        has_intercept, centre = self.stratified and people > 0, survey.centre - survey.origin
        if not self.at_one_site:
            ranges = [each[self._multiplied] for each in (survey.centre, survey.low, survey.high)]
            shares |= self._rare_products.screen(site, members, people, self._multiplied_columns, ranges)
        return shares | {
            "size": model_size(site.policy, people - has_intercept, self._parameters),
            **self._share_moments(site, 0, weighted=bool(self.weights)),
            **self._concentration.declare(survey.totals(), survey.peaks(), survey.squares, self._floors(site.policy)),
            **self._leverage.screen(
                site.policy,
                survey.gram[:own, :own],
                centre[:own],
                survey.largest_squares(survey.centre)[:own],
                functools.partial(survey.scan, own),
                survey.widest_term(own),
            ),
        }

    @site_step
    def spreads(self, site: Site) -> Shares:
        return share_spreads(site, [self.response], [Partition(self.population), *self.levels])

    def _share_moments(self, site: Site, more_rows: int, *, weighted: bool) -> Shares:
        survey, opened, rows = self.survey, len(self._opened), site.people.row_count(self.population)
        centre = survey.centre - survey.origin
        raw = moments.raw_moments(survey.gram[:opened, :opened], centre[:opened], weighted=weighted)
        return {
            "n": counts([rows + more_rows, self.stratified and rows > 0]),
            "moments": dataclasses.replace(raw, integers=raw.integers[self._shared_moments]),
        }

    @site_step
    def take_columns(self, site: Site, screened: Sequence[Any]) -> Shares:
        """For a model whose noise another needs before its own first round."""
        self._choose_columns(Screened(*screened))
        return {}

    def _to_hide(self, members: Members) -> tuple[list[Tabulation], Iterator[CollinearParts]]:
        classes = bool(self._response.success) or not self._response.measured
        # Weights that another model gives do not exist yet, and that model's cells cover them.
        terms = self._terms[:-1] if self.weighted_by else self._terms
        cells = cells_of(terms, self._response, self._overlaps(self.present))
        return [*cells, *self.further_cells], collinear_parts(members, self.columns, self.response, classes=classes)

    @site_step
    def add_up_with_noise(self, site: Site) -> Shares:
        """Where only the counts are to be approximate, the weights go no further than these moments."""
        assert site.noise
        own, members = len(self.columns), Members(site.rows, site.people.mask(self.population))
        covariates = distinct(each for term in self.formula.terms for each in term.quantities)
        bounds = bounds_on_outliers(site, covariates) if self._response.family.link.name == "log" else {}
        cells, further = zip(*(each._to_hide(members) for each in self.noisy_with), strict=True)
        noise = NoiseWeights(
            site.noise, members, itertools.chain(*cells), bounds, itertools.chain(*further), by_rows=self.imputed
        )
        if site.noise.approximation.estimates and not self._response.family.linear:
            least_blur = (site.noise.variance / max(site.people.count(self.population), 1)) ** 0.5
            self.leeway += min(least_blur, 1 - site.policy.max_dominance)
        if site.noise.approximation.estimates:
            noise.remember(members)
        self.noise = noise if site.noise.approximation.estimates else None
        self.survey = ColumnMoments(members, self._opened, noise.times(self.weights), own, ([], []))
        if self.stratified:
            self.survey.centre_within_site()
            self.origin = self.survey.origin[:own]
        self._inflation.prepare(self.members, self.columns, self.response, noise)
        return self._share_moments(site, count_noise(site, "n", self.population)[0], weighted=True)

    @site_step
    def add_up_centred(self, site: Site, centre: Floats) -> Shares:
        """The columns' moments about their pooled means, for `stand_in`."""
        own, survey = len(self.columns), self.survey
        gram = shifted(survey.gram[:own, :own], (survey.centre - survey.origin)[:own] - centre[:own])
        return {"moments": exact_reals(gram[shared_entries(self.columns, self.stratified)][None])}

    # At the parties

    async def admit(self, party: Party) -> Admitted:
        await self.screen(party)
        pooled = await self.check(party)
        await self._history.record(party, small=self.screened.small)
        return await self.open(party, pooled)

    async def screen(self, party: Party) -> None:
        """The rules on groups. These also settle the columns."""
        self._choose_columns(await self.groups.check(party))

    async def check(self, party: Party) -> Pooled:
        """The rules on sums."""
        pooled = await party.sum(self.add_up, screened=self.screened)
        await check_parameter_ratio(party, pooled["size"], self._parameters)
        await self._check_faults(pooled)
        if self.stratified:
            await self._check_variation(party, pooled)
        await self._check_concentration(party, pooled)
        await self._check_spread(party)
        await self._leverage.check(
            party,
            pooled,
            len(self.columns),
            with_ones=not self.first,
            own_intercepts=self.stratified,
            levels=next(iter(wide_terms(self.columns)), slice(0, 0)),
            indicators=np.array([at > 0 and not column.term.measured for at, column in enumerate(self.columns)]),
        )
        return pooled

    async def open(self, party: Party, pooled: Pooled) -> Admitted:
        """Once the job's claims are in the history."""
        secret = self.imputed or (
            not self.at_one_site and await self._rare_products.found(party, pooled, self._multiplied_columns)
        )
        size, noisy, inflation = len(self._opened), bool(party.approximation.affected), np.ones(len(self.columns))
        if noisy:
            pooled = await party.sum(self.add_up_with_noise)
        if party.approximation.estimates:
            inflation = await self._inflation.factors(party, self.columns)
        # The first row holds each column's own sum, which the guards on the model have covered.
        shown = np.flatnonzero(self._shared_moments[: size if secret else None])
        raw = np.zeros(len(self._shared_moments), object)
        raw[shown] = await party.open("pooled moments", pooled["moments"][: len(shown)])
        n, strata = int(raw[0]) >> pooled["moments"].fraction_bits, 0  # the first moment is the count
        if self.weights or self.stratified or noisy:
            n, strata = await party.open("pooled count", pooled["n"])
            n = max(n, len(self.columns) + strata + 1) if noisy else n
        if not secret:
            return Admitted(n, opened_moments(self.columns, raw), strata, inflation)
        centred = await party.sum(self.add_up_centred, centre=centre_of(self.columns, raw[:size]))
        await party.settle_flags()
        found = await stand_in(party, self.columns, self.stratified, raw[:size], centred["moments"])
        return Admitted(n, found, strata, inflation)

    async def _check_faults(self, pooled: Pooled) -> None:
        family = self._response.family
        faults = [f"A {family.name} response must be {family.allowed}", "Weights cannot be negative"]
        if self._response.trials:
            faults = ["Successes and failures cannot be negative", "Successes, failures and weights cannot be negative"]
        for fault, found in zip(faults, await pooled.any("faults"), strict=True):
            if found:
                raise DataError(f"{fault}, and some rows break that. Exclude them with `where`, or change the model.")

    async def _check_variation(self, party: Party, pooled: Pooled) -> None:
        """A slope is estimated only from the sites within which its column varies."""
        found = await unsafe(party, pooled["varying"])
        if found.any():
            raise Refused(
                f"{self._opened[found.argmax()].name} varies within sites for too few people, or nearly only within "
                "one site, so with strata(site) the estimates would be that site's own (min_count, min_outside). "
                "Merge levels, drop the term or strata(site), or widen `where`.",
                rule="min_outside",
            )

    async def _check_spread(self, party: Party) -> None:
        """The guard on residuals is not enough: noise can move a fit towards a stranger, and so share theirs out."""
        watched = self.could_be_tied and party.policy.max_dominance < 1
        if watched and await any_held_by_one(party, await party.sum(self.spreads)):
            raise Refused(
                f"One person holds nearly all the spread of {self.response.label}, overall or in some level "
                "(max_dominance). Tame extreme values with a transform, or exclude them with `where`.",
                rule="max_dominance",
            )

    async def _check_concentration(self, party: Party, pooled: Pooled) -> None:
        floors = self._floors(party.policy)
        # Only plain variables are named. A verdict on each column that an analyst can shape would carry many bits.
        names = ["the weights", *(column.name for column in self._watched[1:])]
        kinds = np.full(len(floors), len(names))
        kinds[: len(names)] = [
            at if at == 0 or name in self.plan.codebook.variables else len(names) for at, name in enumerate(names)
        ]
        if found := await self._concentration.find_in(party, pooled, floors, kinds):
            culprit = [*names, "a transformed term, or within some level,"][min(found)]
            raise Refused(
                f"A sum of {culprit} rests on one person or a few (max_dominance). "
                "Tame extreme values or weights with a transform, or exclude them with `where`.",
                rule="max_dominance",
            )


def _kinds(terms: Iterable[Term]) -> tuple[Kind, ...]:
    return distinct(Kind(term.splits, term.measured) for term in terms)


def _total(offsets: Sequence[Quantity]) -> Quantity:
    label = " + ".join(f"offset({offset.label})" for offset in offsets)
    total = combined(
        label, lambda *values: functools.reduce(np.add, values), offsets, linear=all(each.linear for each in offsets)
    )
    return dataclasses.replace(total, mixed=(*total.mixed, *offsets)) if offsets[1:] else total
