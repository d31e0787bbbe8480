"""Chooses the times at which values may be released, so that no two of them isolate an event or a person.

A chain runs from the start of follow-up through some of the candidate times. A time joins it only if every group of
people that its step from the last one sets apart is safe. The parties learn which steps are small, as with the cells
of a table, and no count.
"""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from protocols.arrays import Bools, Integers
from protocols.consortium.policy import Policy
from protocols.disclosure.groups import group_sizes, occupied, screen
from protocols.job.party import Party
from protocols.mpc.shared import Shared
from protocols.sharing.encoding import Contribution

ROUND_TIMES = 24
_ENDS_AT_ONCE = 12
_MERGES = (1, 1, 2, 4, 8)  # the times that a step gives up at each try


def events_by(event_counts: Integers, points: Integers) -> Integers:
    """For each line of counts on the grid: none, then those within each number of points, and then all."""
    running = np.pad(event_counts.cumsum(axis=-1), [(0, 0), (1, 0)])
    return running[:, np.concatenate([[0], points, [-1]])]


def between(running: Integers) -> Integers:
    """At [..., a, b], how much a running count gains from a to a later b."""
    return np.asarray(np.maximum(running[..., None, :] - running[..., :, None], 0))


def latest(shown: Bools) -> Integers:
    """For the start and then each time, the last so far that is shown. The start is 0, and time j is j + 1."""
    places = np.maximum.accumulate(shown * np.arange(1, shown.shape[-1] + 1), axis=-1)
    return np.pad(places, [(0, 0)] * (shown.ndim - 1) + [(1, 0)])


def step_sizes(policy: Policy, counts: Integers) -> Contribution:
    """For `choose_chains`, from counts by line, kind of group, and the two ends of a step."""
    return group_sizes(policy, counts.reshape(*counts.shape[:2], -1))


async def choose_chains(
    party: Party, population: Shared, steps: Shared, candidates: Bools, *, allow_empty: bool
) -> Bools:
    """Which candidates join each line's chain.

    `steps` pools `step_sizes`, in which end 0 is the start and end j + 1 is candidate j. Empty groups are allowed only
    if no line hides anything, or they would give away the unsafe ones.
    """
    steps = steps.reshape(*steps.shape[:3], *[candidates.shape[1] + 1] * 2)
    known: dict[tuple[int, int, int], Bools] = {}

    async def judge(wanted: Sequence[tuple[int, int, int]]) -> None:
        if new := [step for step in wanted if step not in known]:
            lines, starts, ends = np.array(new).T
            sizes = steps.rearranged(lambda places: np.moveaxis(places, 2, -1)[:, lines, starts, ends])
            (small,) = await screen(party, population, ["The analysis"], sizes)
            known.update(zip(new, small, strict=True))

    chains = [[0, *(np.flatnonzero(own) + 1).tolist()] for own in candidates]
    direct = [[(line, *ends) for ends in itertools.pairwise(own)] for line, own in enumerate(chains)]
    await judge([step for own in direct for step in own])
    thinned = [any(known[step].any() for step in own) for own in direct]
    if allow_empty:
        small = np.zeros(steps.shape[1:], np.bool_)
        for (line, start, end), kinds in known.items():
            small[line, :, start, end] = kinds
        thinned = await occupied(party, steps[:, small]) * len(candidates)

    # Each line goes on as far as the verdicts reach. A step that is too short is then tried with later ends at
    # once, which tells little more than trying them in turn: a longer step is as a rule safe if a shorter one is.
    joined, last, waiting = (
        candidates.copy(),
        [0] * len(chains),
        [own[1:] * thinned[at] for at, own in enumerate(chains)],
    )
    while any(waiting):
        for line, ends in enumerate(waiting):
            while ends and (step := (line, last[line], ends[0])) in known:
                if known[step].any():
                    joined[line, ends.pop(0) - 1] = False
                else:
                    last[line] = ends.pop(0)
        await judge([(line, last[line], end) for line, ends in enumerate(waiting) for end in ends[:_ENDS_AT_ONCE]])
    return joined


async def merge_steps(shown: Bools, failing: Callable[[Bools, Bools], Awaitable[Bools]]) -> Bools:
    """Merges each step that fails with the next ones. After a few tries, a line ends before the first that still does.

    `failing` takes the times of each line, and those among them whose steps it is to judge.
    """
    asked = shown
    for merged in (*_MERGES, shown.shape[1]):
        if not asked.any():
            break
        failed = await failing(shown, asked) & asked
        ranks = shown.cumsum(axis=1)
        last_failed = np.maximum.accumulate(np.where(failed, ranks, -merged), axis=1)
        kept = shown & (ranks - last_failed >= merged)
        shown, asked = kept, kept & (latest(kept) != latest(shown))[:, :-1]
    return shown
