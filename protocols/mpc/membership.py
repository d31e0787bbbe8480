"""Tests whether narrow shared integers lie in short public ranges.

x lies in a…b exactly when (x − a)…(x − b) is zero. Paired from both ends, these factors are y + i(b − a − i), with
y = (x − a)(x − b). Paired again, they are linear in y and y². A tree of products joins what is left. Only whether it is
zero may be opened.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from protocols.mpc.engine import Engine
from protocols.mpc.shared import Shared, flatten, stack, unflatten


class Run(NamedTuple):
    """Asks of each value whether it lies in a range, which is not empty."""

    values: Shared
    among: range


Test = Sequence[Run]
"""Runs of one shape. An element passes if it does in any of them."""


async def zero_within(engine: Engine, tests: Sequence[Test]) -> list[Shared]:
    """Numbers that are zero where an element passes. About 1 + log₂(length of a test's ranges) hops."""
    runs = [run for test in tests for run in test]
    like = [run.values for run in runs]
    ends = [flatten([values - among[end] for values, among in runs]) for end in (0, -1)]
    y = await engine.multiply(*ends)
    powers = zip(unflatten(y, like), unflatten(await engine.multiply(y, y), like), strict=True)
    factors = iter([_factors(len(run.among), *own) for run, own in zip(runs, powers, strict=True)])
    return await engine.products(*(stack([each for _ in test for each in next(factors)]) for test in tests))


def _factors(length: int, y: Shared, squared: Shared) -> list[Shared]:
    """The factors y + c, two at a time."""
    constants = [at * (length - 1 - at) for at in range((length + 1) // 2)]
    pairs = zip(constants[::2], constants[1::2], strict=False)
    factors = [squared + y * (one + other) + one * other for one, other in pairs]
    return [*factors, *(y + last for last in constants[len(factors) * 2 :])]
