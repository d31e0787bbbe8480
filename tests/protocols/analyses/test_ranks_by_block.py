"""Quantiles and ranks need no more than a block of a site's rows at a time, wherever those lie."""

import contextlib

import pytest

from protocols.descriptive.ranks import sorted_values
from tests.conftest import FORGETFUL
from tests.protocols.models.test_model_passes import assert_same_elsewhere
from tests.support import noisy_answers
from tests.support.memory import MemoryConsortium

REQUESTS = {
    "table_one": {"variables": ["age", "crp", "stage"], "by": "sex"},
    "rank_test": {"variable": "bmi", "by": "stage"},
    "correlation": {"variables": ["age", "year"], "method": "spearman"},
    "quantiles": {"variable": "crp", "by": "sex"},
}


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("analysis", REQUESTS)
def test_small_blocks_that_are_not_kept_give_the_same_result(study, monkeypatch, analysis, noisy):
    monkeypatch.setattr(sorted_values, "_VALUES_KEPT", 0)
    members = MemoryConsortium(study, FORGETFUL)
    with noisy_answers.with_noise(members) if noisy else contextlib.nullcontext():
        assert_same_elsewhere(members, monkeypatch, analysis, REQUESTS[analysis], len(members.sites))
