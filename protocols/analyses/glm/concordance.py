"""The area under the ROC curve, from the secret ranks of the linear predictor (Hanley and McNeil, 1982)."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from protocols.arrays import Floats
from protocols.descriptive.ranks.midranks import Midranks, one_person_apart
from protocols.descriptive.ranks.scales import DecimalGrid
from protocols.disclosure.history.claims import Claim
from protocols.errors import InvalidRequest
from protocols.formula.factors import Quantity, Split
from protocols.formula.variables import Variable, possible_values
from protocols.job.analysis import Part, Release, Released, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Group, Partition, variables_of
from protocols.job.site import Site
from protocols.models.design import EvaluatedBlock
from protocols.models.glm.estimation import GlmEstimation
from protocols.models.glm.tally import Trial
from protocols.rows import Block, Rows

_STEPS = 1 << 13
"""Of the scale on which people are ranked. Those in one step count as tied."""
_ROUNDING = 1e-11


class RiskSteps:
    """Each row's place on a rising scale of risk. It holds no rows."""

    trial: Trial
    edges: Floats

    def etas(self, block: Block) -> Floats:
        predictor, reading = self.trial.predictor, EvaluatedBlock(block)
        return predictor.eta(reading, predictor.matrix(reading), self.trial.coefficients)

    def __call__(self, block: Block) -> Floats:
        return np.asarray(self.edges.searchsorted(self.etas(block)), np.float64)


def _every_combination(variables: Mapping[str, Variable]) -> Block | None:
    """Of the values that the codebook allows, unless they are more than the steps."""
    values = [own for own in map(possible_values, variables.values()) if own is not None]
    if len(values) < len(variables) or (size := math.prod(map(len, values))) > _STEPS:
        return None
    columns = (each.ravel() for each in np.meshgrid(*values))
    return next(Rows(size, dict(zip(variables, columns, strict=True))).blocks())


def outcome_classes(estimation: GlmEstimation, option: str) -> Split:
    model, response = estimation.model, estimation.specification.response
    classes = [*response.splits, *filter(None, [response.success])]
    if not response.family.binary or len(classes[0].levels) != 2 or model.weights or model.stratified:
        raise InvalidRequest(
            f"`{option}` is for an outcome that is a flag, a condition or two levels, with no weights or "
            "strata(site). Leave it out."
        )
    return classes[0]


class Concordance(Part):
    def __init__(self, estimation: GlmEstimation) -> None:
        model, response = estimation.model, estimation.specification.response
        super().__init__(model.plan)
        classes = outcome_classes(estimation, "concordance")
        self._estimation, self._steps = estimation, RiskSteps()
        self._inputs = inputs = variables_of([*model.formula.factors, *model.formula.offsets])
        risk = Quantity(" + ".join(term.label for term in model.formula.terms), inputs, self._steps)
        self._ranks = Midranks(
            self.plan, Partition(model.population, (classes,)), [risk], [DecimalGrid((0, _STEPS), 0)]
        )
        self.openings = self._ranks.openings
        form = f"concordance of {response.factor.label} and {risk.label}"
        summed = inputs | response.factor.variables
        model.further_claims += [
            Claim(Group(model.population), summed, (form,), partial=True, intricate=model.has_a_dial)
        ]

    @site_step
    def take_fit(self, site: Site, solution: Floats, centre: float, spread: float) -> Shares:
        steps = self._steps
        steps.trial = self._estimation.fitted(solution)
        # Where there are few combinations, many people share each, and two in one step would matter.
        if block := _every_combination({name: self.plan.codebook.variables[name] for name in self._inputs}):
            etas = np.sort((own := steps.etas(block))[np.isfinite(own)])
            steps.edges = ((etas[1:] + etas[:-1]) / 2)[np.diff(etas) > _ROUNDING * spread]
        else:
            steps.edges = centre + spread * np.tan(math.pi * (np.arange(1, _STEPS) / _STEPS - 0.5))
        return {}

    async def release(self, party: Party) -> Release:
        estimation = self._estimation
        solution, basis = estimation.solution, estimation.basis
        # The columns are about their means, and the first is the intercept's.
        sizes = np.array([solution[0] + basis.means[1], abs(solution * basis.reach_of_z)[1:].sum() / 2 or 1])
        centre, spread = await party.agree(sizes, 1e-6 * (1 + abs(sizes)))
        party.tell(self.take_fit, solution=solution, centre=centre, spread=spread)
        sums, ties = await self._ranks.find(party)
        if await one_person_apart(party, ties, np.ones(2, np.bool_)):
            return Release(suppressed=True)
        return Release({"class sizes": sums.sizes, "class ranks": sums.sums})


def read_concordance(released: Released) -> float | None:
    """The centred ranks of the cases add up to their concordant pairs less their discordant ones."""
    if "class ranks" not in released.integers:
        return None
    return float(1 + released.integers["class ranks"][1] / math.prod(released.integers["class sizes"])) / 2
