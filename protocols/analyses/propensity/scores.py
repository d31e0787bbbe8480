"""Weights from propensity scores. Each site works them out for its own people, and they never leave it."""

from __future__ import annotations

from typing import Literal

import numpy as np

from protocols.arrays import Floats
from protocols.errors import FitError
from protocols.formula.factors import Quantity
from protocols.job.analysis import Part, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import variables_of
from protocols.job.site import Site
from protocols.models.design import EvaluatedBlock
from protocols.models.glm.estimation import GlmEstimation
from protocols.models.glm.tally import Trial
from protocols.rows import Block
from protocols.sharing.encoding import flags

Estimand = Literal["ATE", "ATT", "ATO"]


class _Weigher:
    """Holds no rows, so the weights can be worked out wherever the rows are."""

    fitted: Trial

    def __init__(self, estimand: Estimand) -> None:
        self._estimand = estimand

    def __call__(self, block: Block) -> Floats:
        _, (eta, treatment, *_) = self.fitted.at(EvaluatedBlock(block))
        odds_of_other_arm: Floats = np.exp(eta * (1 - 2 * treatment))
        if self._estimand == "ATE":
            return 1 + odds_of_other_arm
        if self._estimand == "ATT":
            return np.where(treatment == 1, 1, odds_of_other_arm)
        return 1 / (1 + 1 / odds_of_other_arm)


class ScoreWeights(Part):
    """The balancing weights of Li, Morgan and Zaslavsky (2018), from a logistic model of the treatment."""

    def __init__(self, treatment: GlmEstimation, estimand: Estimand) -> None:
        super().__init__(treatment.model.plan)
        self._treatment, self._weigher = treatment, _Weigher(estimand)
        formula = treatment.specification.formula
        variables = variables_of([*formula.factors, *formula.offsets])
        self.quantity = Quantity("the propensity weights", variables, self._weigher)
        """Has values only at a site, and after `assign`."""

    async def assign(self, party: Party) -> None:
        pooled = await party.sum(self.learn, coefficients=self._treatment.solution)
        if (await pooled.any("one arm")).any():
            raise FitError(
                "At some site everyone has the same treatment, so with strata(site) their score is 0 or 1. "
                "Take strata(site) out of the treatment model, or leave that site out."
            )

    @site_step
    def learn(self, site: Site, coefficients: Floats) -> Shares:
        model, self._weigher.fitted = self._treatment.model, self._treatment.fitted(coefficients)
        return {"one arm": flags(site.people.count(model.population) and not model.informative)}
