"""A site's side of one basis: the columns z of its rows, and their linear predictor."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

from protocols.arrays import Floats, Integers
from protocols.models.design import EvaluatedBlock, MatrixLayout, sparing_wide_terms
from protocols.models.families import Family, Working
from protocols.models.matrix import Matrix
from protocols.models.model import Model


class Outcomes(NamedTuple):
    """Of one block of rows."""

    eta: Floats
    response: Floats
    weights: Floats | None
    flat: bool = False
    """Whether η is the same in every row, so that the link is needed only once."""

    def weigh(self, working: Working) -> Working:
        return working if self.weights is None else Working(*(each * self.weights for each in working))

    def working(self, family: Family, shift: float = 0.0) -> Working:
        eta = self.eta[:1] if self.flat else self.eta
        working = family.working(eta + shift if shift else eta, self.response)
        if self.flat:
            working = Working(*(each if len(each) > 1 else each.repeat(len(self.eta)) for each in working))
        return self.weigh(working)


class Predictor:
    """It holds no rows, and so can travel to the site's own workers."""

    def __init__(self, model: Model, kept: Integers, centre: Floats, whitening: Floats | None) -> None:
        columns = [model.columns[at] for at in kept]
        # With strata(site), the site's own intercept makes up for any origin.
        centre = centre + sparing_wide_terms(columns, model.origin[kept])
        self.layout, self._whitening = MatrixLayout(columns, centre, dense=whitening is not None), whitening
        self.kept, self.size, self.stratified = kept, len(kept), model.stratified
        self._response, self._weights, self.offset = model.response, model.weights, model.total_offset
        self.noise, self._flat = model.noise, not (kept.any() or self.offset)
        extents = np.maximum(abs(model.low[kept] - centre), abs(model.high[kept] - centre))
        self.extents = extents if whitening is None else abs(whitening) @ extents
        """A bound on the size of each column of z."""
        largest = np.maximum(abs(model.survey.low), abs(model.survey.high))
        self._largest, self._largest_others = (
            largest[kept],
            largest[len(model.columns) :][: 1 + bool(self.offset)].sum(),
        )

    def without_noise(self) -> Predictor:
        plain = copy.copy(self)
        plain.noise = None
        return plain

    def largest_terms(self, coefficients: Floats) -> float:
        """A bound on the terms that cancel in a linear model's residual, which sets the size of its rounding."""
        own = coefficients if self._whitening is None else coefficients @ self._whitening
        return float(abs(own) @ self._largest + self._largest_others)

    def matrix(self, reading: EvaluatedBlock) -> Matrix:
        matrix = self.layout.matrix(reading)
        return matrix if self._whitening is None else Matrix.of(self._whitening @ matrix.dense)

    def eta(self, reading: EvaluatedBlock, matrix: Matrix, coefficients: Floats, intercept: float = 0.0) -> Floats:
        eta = matrix.times(coefficients)
        if intercept:
            eta += intercept
        if self.offset is not None:
            eta += reading.values(self.offset)
        return eta

    def weights(self, reading: EvaluatedBlock) -> Floats | None:
        """The one place where a row's weight enters the rounds."""
        weights = self.noise.times(self._weights) if self.noise else self._weights
        return reading.values(weights) if weights else None

    def outcomes(self, reading: EvaluatedBlock, eta: Floats) -> Outcomes:
        return Outcomes(eta, reading.values(self._response), self.weights(reading), self._flat)

    def outcomes_at(self, coefficients: Floats, reading: EvaluatedBlock) -> Outcomes:
        return self.outcomes(reading, self.eta(reading, self.matrix(reading), coefficients))
