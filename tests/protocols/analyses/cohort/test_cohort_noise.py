"""Approximate cohorts, and the rule that calls for them, against the same rule in the clear."""

import json

import numpy as np
import pytest

from protocols.analyses.cohort import leverage
from protocols.analyses.cohort.analysis import Cohort, CohortRequest
from protocols.job.analysis import Released
from protocols.job.noise import SITE_VARIANCE, Approximation
from tests.protocols.analyses.cohort.test_cohort_guards import HISTORY, cells, exact, is_noisy, people, refusal, window
from tests.support import linkage
from tests.support.linkage import ILL, RULES, SCORING

GROUPS = (24, "birth", "drug+1", "rash"), (24, "birth", "rash"), (24, "birth"), (1, "birth", "drug+3", "rash")


def table(last):
    return {"criteria": window(0, last)["criteria"] | {"ill": ILL}, "rows": "x", "columns": "ill"}


def ask(memory, **request):
    """The result, and the seed of the first site's noise."""
    result = memory.run("cohort", **request)
    return result, (noise := memory.sites["a"].job.noise) and noise.seed


def test_a_noisy_table_adds_up_and_has_the_same_noise_only_on_the_same_records(tmp_path):
    frame = people(*GROUPS)
    memory = linkage.consortium(tmp_path, frame, HISTORY, {"rules": RULES, "scoring": SCORING})
    assert exact(memory, **table(2)).undecided_pairs is not None
    result, seed = ask(memory, **table(3))
    drawn = sum(site.job.noise.counts("cells", (4,)) for site in memory.sites.values())
    assert cells(result) == (np.array([24, 24, 0, 25]) + drawn * [1, 1, 0, 1]).tolist()
    inner = np.reshape(cells(result), (2, 2))
    assert [each.n for each in (*result.row_totals, *result.column_totals)] == [*inner.sum(1), *inner.sum(0)]
    assert (result.n, result.approximate) == (inner.sum(), ["counts", "estimates"])
    assert result.undecided_pairs is result.fisher.p_value is None
    assert memory.sites["a"].outcomes[-1] == "approximate"

    memory.restart(*memory.sites)
    assert cells(memory.run("cohort", **table(3))) == cells(result)
    # Under the same noise, the answer would show which cell this person's broken link has changed.
    frame.loc[1, "first"] = "Zoe"
    linkage.write(tmp_path, frame, rules=RULES, scoring=SCORING)
    memory.restart(*memory.sites)
    assert ask(memory, **table(3))[1] not in (seed, None)


def test_past_the_limit_the_noise_grows_and_only_approval_gives_a_list(tmp_path, monkeypatch):
    monkeypatch.setattr(leverage, "SETS", 1)
    monkeypatch.setattr("protocols.job.noise.FREE_DRAWS", 1)
    memory, variances = linkage.consortium(tmp_path, people(*GROUPS), HISTORY), []
    exact(memory, **window(0, 2))
    for last in (3, 4):
        assert is_noisy(memory, **window(0, last))
        variances.append(memory.sites["a"].job.noise.variance)
    assert variances == [SITE_VARIANCE, 4 * SITE_VARIANCE]

    located = window(0, 3) | {"locate": True}
    assert refusal(memory, **located).rule == "check_differencing"
    assert not memory.sites["a"].lists
    memory.approve([{"analysis": "cohort", **located}])
    assert exact(memory, **located).n == 25


def test_a_cohort_that_version_0_1_stored_protects_the_person_on_day_three(tmp_path):
    memory = linkage.consortium(tmp_path, people(*GROUPS), HISTORY)
    exact(memory, **window(0, 2))
    for site in memory.sites.values():
        record = site.history.records()[-1]
        record.recipe, record.standard = json.dumps(json.loads(record.recipe) | {"covers": []}), b""
    assert is_noisy(memory, **window(0, 3))


def test_intervals_allow_for_the_noise(tmp_path):
    codebook = linkage.consortium(tmp_path, people(*GROUPS)).definition.codebook
    analysis, rng, variance = Cohort(CohortRequest(**table(2)), codebook), np.random.default_rng(1), 60
    public, covered = {"hidden": np.zeros(9, bool), "small": np.zeros(9, bool), "fewest": 5}, []
    for _ in range(600):
        ill = rng.binomial(100, [0.3, 0.5])
        inner = np.column_stack([100 - ill, ill]) + rng.normal(0, variance**0.5, (2, 2)).round().astype(int)
        counts = np.array([[1, 0], [0, 1], [1, 1]]) @ inner @ np.array([[1, 0, 1], [0, 1, 1]])
        result = analysis.finish(Released({"counts": counts.ravel()}, public, Approximation(("counts",), variance)))
        truths = (result.odds_ratio, 7 / 3), (result.fisher, 7 / 3), (result.relative_risk, 5 / 3)
        covered.append([each.conf_low < truth < each.conf_high for each, truth in truths])
    assert all(0.93 < each < 0.99 for each in np.mean(covered, axis=0))


@pytest.mark.long
@pytest.mark.parametrize(("rows", "surely_exact"), [(100, 0.24), (1100, 0.1)])
def test_a_series_of_windows_is_exact_where_the_rule_in_the_clear_says(tmp_path, rows, surely_exact):
    """With many padded rows, several leverages are added, so one near the limit can fail by chance."""
    sizes, rng = [15, 2, 20, 18, 1, 25, 16, 3], np.random.default_rng(4)
    frame = people(*((size, "birth", f"drug+{day}") for day, size in enumerate(sizes)))
    policy = HISTORY | {"min_outside": 0, "linkage_rows": rows}
    memory, days, columns, verdicts = linkage.consortium(tmp_path, frame, policy), np.repeat(range(8), sizes), [], []
    windows = [(first, last) for first in range(8) for last in range(first, 8) if sum(sizes[first : last + 1]) > 4]
    for first, last in rng.permutation(windows)[:10].tolist():
        matrix = np.column_stack([*columns, (first <= days) & (days <= last)]).astype(float)
        highest = np.diag(matrix @ np.linalg.pinv(matrix)).max()
        verdicts.append(is_noisy(memory, **window(first, last)))
        assert highest > surely_exact if verdicts[-1] else highest < 1 / 4
        columns += [matrix[:, -1]] * (not verdicts[-1])
    assert 3 <= sum(verdicts) <= 7
