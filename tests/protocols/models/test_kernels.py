"""The compiled loops over a model's columns, and the elimination of levels, against NumPy."""

import numpy as np
import pytest

from protocols.models.elimination import solve
from protocols.models.kernels import ShiftedColumns


@pytest.mark.parametrize("rows", [1, 7, 8, 255, 256, 257, 1003])
@pytest.mark.parametrize("count", [0, 1, 3, 4, 23, 260])
def test_each_loop_equals_numpy_at_any_shape(count, rows):
    rng = np.random.default_rng([count, rows])
    values, (shifts, factors) = rng.normal(size=(rows, count)).T, rng.normal(size=(2, count))
    weights, cells = rng.normal(size=rows), rng.integers(5, size=rows)
    columns, plain = ShiftedColumns(values, shifts / 2, rows).less(shifts / 2), values - shifts[:, None]
    for found, expected in [
        (columns.written_out(), plain),
        (columns.combined(factors), factors @ plain),
        (columns.combined(factors, squared=True), factors @ plain**2),
        (columns.sums(weights), plain @ weights),
        (columns.sums(weights, squared=True), plain**2 @ weights),
        (columns.extremes(), np.array([plain.min(axis=1), plain.max(axis=1)])),
        (columns.sums_by_cell(weights, cells, 5), plain * weights @ np.eye(5)[cells]),
        (columns.products(weights), plain * weights @ plain.T),
        (columns.products(abs(weights)), plain * abs(weights) @ plain.T),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-10, strict=True)


@pytest.mark.parametrize("at", [0, 18])
def test_a_value_that_is_no_number_spreads(at):
    columns = ShiftedColumns([np.where(np.arange(19) == at, np.nan, 1)], np.zeros(1), 19)
    assert np.isnan(columns.extremes()).all()
    assert np.isnan(columns.products(np.zeros(19))).all()


def test_nothing_is_read_or_written_out_of_range():
    columns = ShiftedColumns(np.ones((2, 4)), np.zeros(2), 4)
    for wrong in (
        lambda: ShiftedColumns(np.ones((2, 4)), np.zeros(2), 5),
        lambda: columns.combined(np.ones(1)),
        lambda: columns.products(np.ones(3)),
        lambda: columns.sums_by_cell(np.ones(4), np.arange(4), 3),
        lambda: columns.sums_by_cell(np.ones(4), np.arange(4) - 1, 3),
    ):
        with pytest.raises(ValueError, match=r"fit|range"):
            wrong()


@pytest.mark.parametrize("numbers", [0, 4])
def test_levels_are_eliminated_first_wherever_they_stand(numbers):
    rng = np.random.default_rng(1)
    design = np.column_stack([np.eye(30)[np.arange(200) % 30], rng.normal(size=(200, numbers))])
    design = rng.permutation(design, axis=1)
    matrix, vector = design.T @ design, rng.normal(size=30 + numbers)
    np.testing.assert_allclose(solve(matrix, vector), np.linalg.solve(matrix, vector))
    for at in range(len(matrix)):
        assert solve(matrix - np.diag(np.diag(matrix) * (np.arange(len(matrix)) == at)), vector) is None
