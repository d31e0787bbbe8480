"""Each party in turn alters each kind of message of each analysis. The result is right, or the job is stopped."""

import functools
import random
import shutil

import numpy as np
import pandas as pd
import pytest

from protocols.errors import Aborted, ProtocolError
from protocols.runtime import registry
from protocols.sharing.field import FIELDS
from tests.support import cohort, linkage
from tests.support.cheating import WAYS, Cheat, Run
from tests.support.memory import MemoryConsortium
from tests.support.oracle import assert_matches

SURVIVAL = "Surv(days, died) ~ sex"
REQUESTS = {
    "anova": {"variable": "age", "by": "stage"},
    "cohort": linkage.TABLE,
    "correlation": {"variables": ["age", "bmi"]},
    "cox": {"formula": SURVIVAL, "predict": {"sex": "F"}, "times": [2], "concordance": True},
    "cumulative_incidence": {"formula": "Surv(days, stage) ~ sex", "times": [3]},
    "net_survival": {"formula": "Surv(days, died) ~ 1", "age": "age", "entry": "entry", "times": [3]},
    "excess_hazard": {"formula": SURVIVAL, "age": "age", "entry": "entry", "intervals": [0, 5]},
    "fine_gray": {"formula": "Surv(days, stage) ~ sex"},
    "glm": {"formula": "died ~ probe", "family": "binomial"},
    "gee": {"formula": "died ~ age", "family": "binomial"},
    "mixed": {"formula": "bmi ~ age + (1 | site)"},
    "histogram": {"variable": "age", "breaks": 3},
    "kaplan_meier": {"formula": SURVIVAL},
    "log_rank": {"formula": SURVIVAL},
    "meta_analysis": {"formula": "bmi ~ age", "term": "age"},
    "parametric_survival": {"formula": SURVIVAL, "distribution": "exponential"},
    "propensity": {"treatment": "died ~ age", "formula": "bmi ~ died"},
    "quality": {"variables": ["age"]},
    "quantiles": {"variable": "days", "probs": [0.5]},
    "rank_test": {"variable": "age", "by": "sex"},
    "rates": {"event": "died", "time": "days"},
    "summary": {"variables": ["age"], "by": "sex"},
    "t_test": {"variable": "age", "by": "sex"},
    "table": {"rows": "stage", "columns": "sex"},
    "table_one": {"variables": ["age", "stage"], "by": "sex", "medians": []},
}
MORE_PARTIES = {"summary": 5, "table": 5, "quality": 5, "t_test": 4, "log_rank": 4, "meta_analysis": 4}
MODULI = [field.modulus for field in FIELDS]
# What these hold is drawn afresh in each run.
RANDOM = ("masked", "pseudonyms", "dependent sets")


@pytest.fixture(scope="module")
def consortia(tmp_path_factory):
    """`probe` has a person who is extreme within their own site, so leverage is checked in secret."""
    rng, site = np.random.default_rng(2), cohort.sites(60, 60, 60)
    columns = {name: rng.normal(50, 9, 180).round() for name in ("age", "bmi", "probe")}
    columns |= {"sex": rng.choice(["F", "M"], 180), "stage": rng.choice(list("abc"), 180)}
    frame = pd.DataFrame(columns | {"site": site, "days": rng.integers(1, 6, 180), "died": rng.integers(0, 2, 180)})
    frame.loc[1:59, "probe"] = 50
    frame.loc[0, "probe"] = 60
    variables = dict.fromkeys(("age", "bmi", "probe"), cohort.number(0, 100, 0)) | {
        "sex": cohort.category("F", "M"),
        "stage": cohort.category(*"abc"),
        "days": cohort.number(0, 5, 0) | {"unit": "days"},
        "died": {"type": "flag"},
    }
    frame["entry"], variables["entry"] = "2001-01-01", {"type": "date"}
    study = cohort.with_life_table(cohort.deal(tmp_path_factory.mktemp("study"), frame, variables))

    @functools.cache
    def consortium(parties, linked):
        if linked:
            return linkage.consortium(tmp_path_factory.mktemp("linked"), linkage.generate(300), parties=parties)
        return MemoryConsortium(study, {"share_site_estimates": True}, parties=parties)

    return consortium


def first_run(consortia, analysis, parties, cheat=None):
    """With an empty history, so that each run takes the same steps."""
    members = consortia(parties, analysis == "cohort")
    for name in members.files:
        shutil.rmtree(members.folder / name / "state", ignore_errors=True)
    members.restart(*members.files)
    members.caches.clear()
    return Run(cheat).ask(members, {"analysis": analysis, **REQUESTS[analysis]})


def alike(one, other):
    if (one.label, one.values.shape) != (other.label, other.values.shape):
        return False
    if one.label in RANDOM:
        return True
    if one.label.startswith("verdict"):
        return ((one.values == 0) == (other.values == 0)).all()
    mine, theirs = (np.array([signed(value) for value in each.values.ravel().tolist()]) for each in (one, other))
    if "shuffled" in one.label:
        return sorted(mine) == sorted(theirs)
    if one.label == "Newton's step":  # its last entry is only rounding, unless the information is singular
        mine, theirs = mine[:-1], theirs[:-1]
    # Fixed-point sums differ by the rounding of truncation. Counts do not.
    largest = abs(theirs).max(initial=0)
    return np.allclose(mine, theirs, rtol=0, atol=1e-6 * largest + 10_000 * ("count" not in one.label))


def signed(value):
    """A negative number lies just below its field's modulus."""
    return float(next((value - p for p in MODULI if 0 < p - value < p >> 20), value))


def assert_harmless(run, honest):
    cheat = run.cheat
    assert run.cheated, cheat
    for at in run.honest:
        outcome = run.outcomes[at]
        assert isinstance(outcome, ProtocolError) or not isinstance(outcome, Exception), (cheat, outcome)
        unmatched = list(honest.wires[at].openings)
        for opening in run.wires[at].openings:
            matches = [place for place, each in enumerate(unmatched) if alike(opening, each)]
            assert matches, (cheat, opening.label)
            del unmatched[matches[0]]
    for error in (*run.aborts, run.result):
        assert getattr(error, "suspects", ()) in ((), (f"party-{cheat.position + 1}",)), cheat
    if run.result is None:
        assert run.aborts or cheat.step == "instruction", (cheat, run.outcomes)
        assert not run.opened_after_the_cheat(), cheat
    elif not isinstance(run.result, Aborted):
        assert_matches(run.result.model_dump(exclude={"job"}), honest.result.model_dump(exclude={"job"}), 1e-6)


def cheats_in(honest, rng):
    """For each party and each kind of message that it sends, at one of the steps where it does."""
    return [
        Cheat(position, rng.choice(steps), rng.choice(WAYS), rng.randrange(2**32))
        for position, kinds in sorted(honest.kinds.items())
        for _, steps in sorted(kinds.items())
    ]


def test_every_analysis_has_a_request():
    assert set(REQUESTS) == set(registry.NAMES)


@pytest.mark.parametrize(("analysis", "parties"), [(each, MORE_PARTIES.get(each, 3)) for each in REQUESTS])
def test_a_sample_of_cheats_is_harmless(consortia, analysis, parties):
    honest, rng = first_run(consortia, analysis, parties), random.Random(analysis)
    for cheat in rng.sample(cheats_in(honest, rng), 2):
        assert_harmless(first_run(consortia, analysis, parties, cheat), honest)


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("analysis", REQUESTS)
@pytest.mark.parametrize("parties", [3, 4, 5])
def test_every_kind_of_cheat_is_harmless(consortia, analysis, parties):
    honest = first_run(consortia, analysis, parties)
    for cheat in cheats_in(honest, random.Random(parties)):
        assert_harmless(first_run(consortia, analysis, parties, cheat), honest)


@pytest.mark.parametrize("position", range(3))
def test_a_proposal_within_the_tolerance_changes_nothing_and_one_beyond_it_is_named(consortia, position):
    honest = first_run(consortia, "propensity", 3)
    step = next(steps for kind, steps in honest.kinds[position].items() if "agree" in kind)[-1]

    def times(factor):
        return Cheat(position, step, alter=lambda payload: (np.frombuffer(payload, "<f8") * factor).tobytes())

    assert_harmless(nudged := first_run(consortia, "propensity", 3, times(1 + 1e-9)), honest)
    assert not isinstance(nudged.result, Aborted | None)
    aborts = first_run(consortia, "propensity", 3, times(1.1)).aborts
    assert [(each.rule, each.suspects) for each in aborts] == [("agreement", (f"party-{position + 1}",))] * 2


@pytest.mark.parametrize("analysis", ["summary", "t_test"])
def test_a_new_release_takes_at_most_twelve_round_trips_among_parties_and_sites(consortia, analysis):
    """The analyst's request and the start of the job take two more."""
    first_run(consortia, analysis, 3)
    request = {"analysis": analysis, **REQUESTS[analysis], "where": "age > 50"}
    run = Run().ask(consortia(3, False), request)
    assert run.result, run.outcomes
    assert run.hops <= 24
