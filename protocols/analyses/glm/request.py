"""What a request to `glm` can say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from protocols.job.analysis import Names
from protocols.models.effects.request import EffectsRequest
from protocols.models.glm.request import AS_R_SPELLS_IT, ExponentialFamily, ModelRequest
from protocols.models.imputation.request import ImputingRequest

PREDICTIONS = 1_000
Profile = dict[str, str | bool | int | float]


class _GlmFit(ModelRequest):
    family: Annotated[Literal[ExponentialFamily, "ordinal", "multinomial"], AS_R_SPELLS_IT] = "gaussian"  # type: ignore[assignment]
    weights: str | None = None
    """A variable of prior weights, or an expression."""
    robust: bool = False
    """Sandwich standard errors (HC0), with normal p-values and intervals."""
    tests: bool | Names = False
    """Likelihood-ratio tests for the terms named. With true, for each term that no interaction contains."""
    predict: Annotated[
        tuple[Profile, ...], BeforeValidator(lambda value: [value] if isinstance(value, Mapping) else value)
    ] = Field((), max_length=PREDICTIONS)
    """Covariate values to predict the mean for, such as `[{"age": 60, "sex": "male"}]`."""
    marginal: Names = Field((), title="Standardise by", max_length=20)
    """Categories or flags among the terms: the mean outcome if everyone had each level, and their contrasts."""
    concordance: bool = False
    """For a binary outcome, the area under the ROC curve."""
    calibration: bool = False
    """For a binary outcome, the observed against the predicted risk, in about ten bins of the prediction."""


class GlmRequest(ImputingRequest, EffectsRequest, _GlmFit):
    """Linear, logistic, Poisson, ordinal, multinomial and other regressions. Incomplete rows are dropped, as in R."""

    positional = ("formula", "family")

    analysis: Literal["glm"] = "glm"
