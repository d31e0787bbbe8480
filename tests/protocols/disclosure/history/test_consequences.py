import itertools
import random

import pytest

from protocols.disclosure.history.claims import BUT_HAZARDS, MatrixKey
from protocols.disclosure.history.consequences import Consequences


@pytest.mark.parametrize("only_counts", [(), BUT_HAZARDS])
def test_leaving_out_matrices_with_nothing_at_stake_changes_no_outcome(only_counts):
    rng, spared = random.Random(0), 0
    every = list(itertools.starmap(MatrixKey, itertools.product("abcd", ["sums", "hazards"], [0, 1])))
    for _ in range(1000):
        keys = rng.sample(every, 6)
        selectors = {key: set(rng.sample("abcd", rng.randrange(4))) - {key.variable} for key in keys}
        start, failing = Consequences(selectors, only_counts), {key for key in keys if rng.random() < 0.4}
        so_far, tested = start, set()
        while waiting := sorted(so_far.at_stake() - tested):
            tested.add(key := rng.choice(waiting))
            so_far = so_far.after(failing & {key})
        whole = start.after(failing)
        assert (so_far.affected, so_far.entering()) == (whole.affected, whole.entering())
        spared += len(keys) - len(tested)
    assert spared > 500
