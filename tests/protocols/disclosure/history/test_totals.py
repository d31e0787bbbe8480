"""A set that is left untested as a total must be one, whatever is missing, infinite or out of range."""

import numpy as np
import pytest

from protocols.disclosure.history.matrix import SetMatrix
from protocols.disclosure.history.site_side import SiteSide
from tests.support import cohort
from tests.support.history import VARIABLES, exact, mean, noisy, people
from tests.support.memory import MemoryConsortium

SPLITS = [
    "group",
    "ill",
    "x > 50",
    "x > y",
    "log(x - 45) > 1",
    "(x - 50) / (serial - 30) > 0",
    "cut(x, c(40, 50, 60))",
    "is.na(x)",
    "group %in% c('a', 'b')",
    "x > 50 | ill == 1",
    "ifelse(x > 50, ill, 0) == 1",
]


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    frame, rng = people(1200), np.random.default_rng(0)
    for name in ("x", "y", "group", "ill"):
        frame[name] = frame[name].mask(rng.random(len(frame)) < 0.1)
    return MemoryConsortium(cohort.deal(tmp_path_factory.mktemp("totals"), frame, VARIABLES))


def test_totals_add_nothing_to_the_rank_of_the_other_sets(members, monkeypatch):
    found, share = [], SiteSide.share

    def watched(self):
        for key in self.keys:
            both = ([self.numbers[at] for at in own] for own in (self.proposal.columns[key], self.proposal.parts(key)))
            products = [
                SetMatrix(self._ledger, key.variable, [(at, 0) for at in own], trait=False).products() for own in both
            ]
            found.append((len(products[0]) - len(products[1]), *map(np.linalg.matrix_rank, products)))
        return share(self)

    monkeypatch.setattr(SiteSide, "share", watched)
    requests = [{"analysis": "table", "rows": each, "columns": "z > 50"} for each in SPLITS]
    members.approve(requests)
    for request in requests:
        members.ask(request)
    left_out, with_totals, without = np.transpose(found)
    assert (with_totals == without).all() and (left_out > 0).sum() > len(SPLITS)


def test_a_total_that_was_not_tested_still_guards_its_people(tmp_path):
    members = MemoryConsortium(cohort.deal(tmp_path, people(), VARIABLES))
    exact(members.run("table_one", variables=["x", "ill"], by="group", medians=[]))
    noisy(mean(members, where="serial != 17"))
    exact(mean(members))


@pytest.mark.parametrize("number", ["ill - 1", "ill + (x > 50)", "1 - ill", "both"])
def test_a_number_as_a_condition_is_not_taken_for_its_levels(members, number):
    define = {"both": "ill + (x > 50)"}
    requests = [{"rows": number, "where": each, "define": define} for each in (number, f"{number} != 0")]
    members.approve([{"analysis": "table"} | each for each in requests])
    short, spelt_out = (members.run("table", **each).cells for each in requests)
    assert short == spelt_out
