"""Each covariate's mean in each arm, before and after weighting. Only the analyst sees them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from protocols.arrays import Array, Floats
from protocols.consortium.policy import Policy
from protocols.descriptive.spread import any_held_by_one, share_spreads, tieable
from protocols.disclosure.concentration import Concentration, not_a_few, not_one
from protocols.errors import Refused
from protocols.formula.factors import Quantity, Split
from protocols.formula.operations import distinct
from protocols.formula.terms import Column
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Partition, person_sums
from protocols.job.site import Site
from protocols.models.design import EvaluatedBlock, MatrixLayout, Members, column_of, rough_centre
from protocols.models.model import Model
from protocols.models.noise import NoiseWeights, count_noise
from protocols.mpc.shared import Shared
from protocols.sharing import moments
from protocols.sharing.encoding import REALS, counts, reals, to_floats

_PLAIN, _WEIGHTED, _GUARDED = range(3)


class Arms(NamedTuple):
    """The first axis is the arm, controls first. The second is the covariate."""

    n: Array
    totals: Floats
    """The same as `n`, unless the rows have secret weights."""
    effective_n: Floats
    means: Floats
    squares: Floats
    """About the means."""
    weighted_means: Floats


def _add_up(
    layout: MatrixLayout,
    centre: Floats,
    arms: Quantity,
    weights: Quantity,
    noise: NoiseWeights | None,
    reading: EvaluatedBlock,
) -> Floats:
    """For each arm, four rows, as long as its part of `Balance._floors`.

    1. Each column's sum about `centre`, and its squares. Last, the rows, and their number with any noise's weights.
    2. Each column's weighted sum. Last, the weights and their squares.
    3. The guarded sums, which have no noise.
    4. The squares of each person's part in those.
    """
    matrix, size = layout.matrix(reading).dense, len(centre)
    sums, persons = np.zeros((2, 4, 2 * size + 2)), reading.block.persons
    all_copies = noise(reading.block) if noise else np.ones(reading.size)
    for arm in range(2):
        chosen = np.flatnonzero(reading.values(arms) == arm)
        values, weight = matrix.take(chosen, axis=1), reading.values(weights).take(chosen)
        terms = np.vstack([values * values, abs(values) * weight, weight, weight * weight]).T
        _, parts = person_sums(None if persons is None else persons.take(chosen), np.zeros(len(chosen), np.intp), terms)
        sums[arm, _GUARDED:] = parts.sum(axis=0), np.einsum("ij,ij->j", parts, parts)
        copies = all_copies.take(chosen)
        sums[arm, _WEIGHTED, :size] = values @ (weight * copies)
        sums[arm, _WEIGHTED, -2:] = weight @ copies, weight**2 @ copies
        values -= centre[:, None]
        sums[arm, _PLAIN] = [*(values @ copies), *(values**2 @ copies), len(chosen), copies.sum()]
    return sums


class Balance(Part):
    def __init__(self, treatment: Model, arms: Split, weights: Quantity) -> None:
        super().__init__(treatment.plan)
        self._model, self._weights, self._concentration = treatment, weights, Concentration(treatment.plan)
        self._arms = Partition(treatment.population, (arms,))
        numbers = distinct(each for term in treatment.formula.terms for each in term.quantities if not each.basis)
        self._tieable = list(itertools.compress(numbers, tieable(numbers, self._arms)))

    @property
    def columns(self) -> list[Column]:
        """Of the treatment model, with its reference levels too."""
        return [column for term in self._model.formula.terms for column in term.all_columns(self._model.present)]

    def _watched(self) -> list[Column]:
        columns = self.columns
        mixed = distinct(part for column in columns for quantity in column.quantities for part in quantity.mixed)
        return [*columns, *map(column_of, mixed)]

    def _floors(self, policy: Policy) -> Floats:
        """For each arm: each column's squares, its weighted sizes, and then the weights and their squares."""
        few, one = not_a_few(policy), not_one(policy)
        # A variable as it was measured may be skewed. A transform is the analyst's choice.
        squares = [
            one if all(each.linear or not each.measured for each in column.quantities) else few
            for column in self._watched()
        ]
        return np.tile([*squares, *[one] * len(squares), few, one], 2)

    @site_step
    def add_up(self, site: Site) -> Shares:
        watched, shown = self._watched(), len(self.columns)
        members, layout = (
            Members(site.rows, site.people.mask(self._model.population)),
            MatrixLayout(watched, dense=True),
        )
        size = layout.block_rows(2 * len(watched))
        if (centre := members.of_first(functools.partial(rough_centre, watched), size)) is None:
            centre = np.zeros(len(watched))
        add_up = functools.partial(_add_up, layout, centre, self._model.response, self._weights, self._model.noise)
        sums = members.total(add_up, size, (2, 4, 2 * len(watched) + 2))
        plain, centres = np.zeros((2, shown, 2, 2)), np.zeros((2, shown, 2))
        centres[..., 1] = centre[:shown]
        plain[..., 0, 0] = sums[:, _PLAIN, -1:]
        plain[..., 0, 1], plain[..., 1, 1] = sums[:, _PLAIN, :shown], sums[:, _PLAIN, len(watched) :][:, :shown]
        weighted, guarded = sums[:, _WEIGHTED, :shown], sums[:, _GUARDED:].swapaxes(0, 1)
        totals, squares = guarded.reshape(2, -1)
        rows = sums[:, _PLAIN, -2] + count_noise(site, "n", self._model.population, 2)
        return {
            **({"n": counts(rows)} if site.noise else {}),
            "plain": moments.raw_moments(plain, centres, weighted=bool(site.noise)),
            "weighted": reals(np.hstack([weighted, sums[:, _WEIGHTED, -2:]])),
            **self._concentration.declare(totals, squares / totals, lambda: squares, self._floors(site.policy)),
        }

    @site_step
    def spreads(self, site: Site) -> Shares:
        return share_spreads(site, self._tieable, [self._arms])

    async def _has_a_stranger(self, party: Party) -> bool:
        if not self._tieable or party.policy.max_dominance == 1:
            return False
        return await any_held_by_one(party, await party.sum(self.spreads))

    async def shares(self, party: Party) -> dict[str, Shared]:
        pooled, floors = await party.sum(self.add_up), self._floors(party.policy)
        found = await self._concentration.find(party, pooled, floors, floors > 0)
        if found.any():
            names = [column.name for column in self._watched()] * 2 + ["the weights"] * 2
            raise Refused(
                f"In one arm, a sum of {names[int(found.argmax()) % len(names)]} rests on one person or a few "
                '(max_dominance). Tame extreme values with a transform, or extreme weights with estimand = "ATO".',
                rule="max_dominance",
            )
        if await self._has_a_stranger(party):
            raise Refused(
                "In one arm, one person holds nearly all the spread of a covariate (max_dominance). "
                "Tame extreme values with a transform, or exclude them with `where`.",
                rule="max_dominance",
            )
        return {name: pooled[name] for name in ("plain", "weighted", *["n"] * party.approximation.estimates)}


def read_arms(integers: Mapping[str, Array]) -> Arms:
    """At the analyst."""
    means = moments.means(integers["plain"])
    about_means = moments.moments_about(integers["plain"], means)
    weighted = to_floats(integers["weighted"], REALS.fraction_bits)
    total, squares = weighted[:, -2:].T
    totals = about_means[:, 0, 0, 0]
    n = np.maximum(integers["n"].astype(int), 1) if "n" in integers else totals.round().astype(int)
    effective_n = total**2 / squares * (n / totals)
    return Arms(n, totals, effective_n, means[..., 1], about_means[..., 1, 1], weighted[:, :-2] / total[:, None])
