"""The rules on counting people: `min_count`, `min_sites`, `min_outside` and `max_parameter_ratio`.

A group is safe when it is empty, or has `min_count` people with `min_outside` of them outside any one site. Sites share
their counts capped at m = `min_outside`, and the second condition holds when the sum reaches 2m. The counts are
of distinct people, however many rows each has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from protocols.arrays import Bools, Integers
from protocols.consortium.policy import Policy
from protocols.errors import Refused
from protocols.job.party import Party
from protocols.mpc.membership import Run, Test, zero_within
from protocols.mpc.shared import Shared, stack
from protocols.sharing.encoding import Contribution, Encoding

_FACTORS_AT_ONCE = 1 << 22


def _group_tests(policy: Policy) -> list[tuple[int, int]]:
    """Each test's cap at a site, and the bound that the sum must reach. Reaching 2m often implies `min_count`."""
    k, m = policy.min_count, policy.min_outside
    return [(m, 2 * m)] * (m > 0) + [(k, k)] * (k > 2 * m)


def _population_tests(policy: Policy) -> dict[str, tuple[int, int]]:
    k, m = policy.min_count, policy.min_outside
    return {"min_count": (k, k), "min_sites": (1, policy.min_sites), "min_outside": (max(m, 1), max(2 * m, 1))}


def largest_cap(policy: Policy) -> int:
    """No test can tell a site's count from any larger one, once it is this high."""
    return max(policy.min_count, policy.min_outside)


def fewest_people(policy: Policy) -> int:
    """In a safe group that is not empty."""
    return max(bound for _, bound in _group_tests(policy))


def capped(counts: Any, cap: int) -> Contribution:
    """Counts of at most `cap`, declared no wider than that. Under Paillier, every bit of width costs time."""
    # One bit would declare flags, which the parties open.
    return Contribution(Encoding(max(cap.bit_length(), 2), spare_bits=1), np.atleast_1d(np.asarray(counts, np.int64)))


def group_sizes(policy: Policy, counts: Integers, consenting: Any = False) -> Contribution:
    """A site's counts, capped for each test. Where it is `consenting`, a large enough group may be its own alone."""
    # Faulty rows can make a count negative. The flag that reports them must not be lost in an overflow.
    sizes = [np.clip(counts, 0, cap) for cap, _ in _group_tests(policy)]
    if np.any(consenting):
        waived = consenting & (counts >= policy.min_count)
        sizes = [np.where(waived, bound, each) for each, (_, bound) in zip(sizes, _group_tests(policy), strict=True)]
    return capped(sizes, fewest_people(policy))


def population_sizes(policy: Policy, counts: Any) -> Contribution:
    return capped([np.minimum(counts, cap) for cap, _ in _population_tests(policy).values()], largest_cap(policy))


def below(values: Shared, bound: int) -> Test:
    return [Run(values, range(bound))]


def small(policy: Policy, sizes: Shared) -> Test:
    """Of `group_sizes`: empty or unsafe."""
    return [Run(sizes[row], range(bound)) for row, (_, bound) in enumerate(_group_tests(policy))]


def _unsafe(policy: Policy, sizes: Shared) -> Test:
    runs = [Run(values, among[1:]) for values, among in small(policy, sizes) if len(among) > 1]
    return runs or [Run(sizes[0] * 0, range(1, 2))]  # under the laxest policy, nothing is unsafe


async def decide(party: Party, label: str, *tests: Test) -> list[Bools]:
    """Opens the verdicts, with the sites' pending flags. Six hops under the default policy, however many tests."""
    return await party.verdicts(label, *await zero_within(party.engine, tests))


async def screen(
    party: Party, populations: Shared, names: Sequence[str], *groups: Shared, also: Sequence[Test] = ()
) -> list[Bools]:
    """Refuses unless each named population is large enough. Returns which groups are small, then the verdicts `also`.

    Any populations after the first are those of its people who have some values, so missing values are to blame.
    Empty and unsafe groups look alike, or narrow cells would show who is in a filter. See `occupied`.
    """
    policy = party.policy
    rules = _population_tests(policy)
    failed = await decide(
        party,
        "verdict: small groups",
        *(below(populations[row], bound) for row, (_, bound) in enumerate(rules.values())),
        *(small(policy, sizes) for sizes in groups),
        *also,
    )
    causes = {
        "min_count": f"covers fewer than {policy.min_count} people",
        "min_sites": f"has people at fewer than {policy.min_sites} sites",
        "min_outside": f"has too few people outside one site (it needs {policy.min_outside})",
    }
    for at, which in np.argwhere(np.transpose(failed[: len(rules)]))[:1].tolist():
        rule = list(rules)[which]
        cause = f"{names[min(at, len(names) - 1)]} {causes[rule]}"
        if at:
            raise too_few_values(cause, rule)
        raise Refused(f"{cause} ({rule}). Widen `where`, or include more sites.", rule=rule)
    return failed[len(rules) :]


def too_few_values(cause: str, rule: str = "min_count") -> Refused:
    """The refusal where enough people meet `where`, and too few of them have a value."""
    return Refused(
        f"{cause} ({rule}), because so many values are missing. "
        "Leave out the variable that is empty or nearly so. `quality` counts each variable's missing values.",
        rule=rule,
    )


def too_few_people(policy: Policy, group: str, remedy: str, counted: str = "people") -> Refused:
    """The refusal for an unsafe group. It does not say which rule failed, since the parties do not learn that."""
    return Refused(
        f"{group} has fewer than {policy.min_count} {counted}, or nearly all of them at one site "
        f"(min_count, min_outside). {remedy}",
        rule="min_count",
    )


async def occupied(party: Party, *small_groups: Shared) -> list[bool]:
    """For each array of small groups' sizes, whether anybody is in any of them."""
    if not any(sizes.size for sizes in small_groups):
        return [False] * len(small_groups)
    totals = stack([sizes[0].reshape(-1).sum(0) for sizes in small_groups])
    (empty,) = await party.verdicts("verdict: small groups", totals)
    return [not each for each in empty]


async def unsafe_and_small(party: Party, groups: Shared, others: Shared) -> tuple[Bools, Bools]:
    """For two long lists: which `groups` are small but not empty, and which `others` are small or empty."""
    policy, found = party.policy, []
    step = _FACTORS_AT_ONCE // sum(bound for _, bound in _group_tests(policy))
    for start in range(0, max(groups.shape[1], others.shape[1], 1), step):
        tests = _unsafe(policy, groups[:, start : start + step]), small(policy, others[:, start : start + step])
        found.append(await decide(party, "verdict: differences", *tests))
    return np.concatenate([each for each, _ in found]), np.concatenate([each for _, each in found])


async def unsafe(party: Party, groups: Shared) -> Bools:
    """Which of a list of groups are small but not empty."""
    return (await unsafe_and_small(party, groups, groups[:, :0]))[0]


def _people_needed(policy: Policy, parameters: int) -> int:
    return max(math.ceil(parameters / policy.max_parameter_ratio - 1e-9), 1)


def model_size(policy: Policy, people: int, parameters: int) -> Contribution:
    needed = _people_needed(policy, parameters)
    return capped(min(people, needed), needed)


async def fall_short(party: Party, label: str, size: Shared, needed: int) -> bool:
    """Whether any of these pooled counts is below `needed`."""
    (too_few,) = await decide(party, label, below(size, needed))
    return bool(too_few.any())


async def check_parameter_ratio(party: Party, size: Shared, parameters: int) -> None:
    needed = _people_needed(party.policy, parameters)
    if await fall_short(party, "verdict: parameter ratio", size, needed):
        raise Refused(
            f"A model with {parameters} parameters needs at least {needed} people (max_parameter_ratio). "
            "Drop terms, or widen `where`.",
            rule="max_parameter_ratio",
        )
