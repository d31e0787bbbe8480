"""What one real party receives and opens in the models of clusters, categories, imputations and ranks."""

import numpy as np
import pytest
from scipy import stats

from parties.files import read_document
from protocols.consortium.codebook import Codebook
from protocols.consortium.messages import Answer
from protocols.runtime.registry import plan_analysis
from tests.conftest import FORGETFUL
from tests.parties.compute.test_party_view import site_shares, watch
from tests.support import cohort, visits

pytestmark = pytest.mark.long
LOGISTIC = {"analysis": "glm", "formula": "died ~ age + sex", "family": "binomial"}
OF_PEOPLE = {
    "sites": {"analysis": "mixed", "formula": "years ~ age + (1 | site)"},
    "sites, logistic": {"analysis": "mixed", "formula": "died ~ age + (1 | site)", "family": "binomial"},
    "ordinal": {"analysis": "glm", "formula": "stage ~ age", "family": "ordinal"},
    "multinomial": {"analysis": "glm", "formula": "stage ~ age", "family": "multinomial"},
    "after a fit": LOGISTIC | {"marginal": ["sex"], "concordance": True, "calibration": True},
    "imputed glm": LOGISTIC | {"formula": "died ~ age + bmi", "impute": {"m": 5}},
    "imputed cox": {"analysis": "cox", "formula": "Surv(trials, died) ~ age + bmi", "impute": {"m": 5}},
    "Wilcoxon": {"analysis": "rank_test", "variable": "age", "by": "sex"},
    "Kruskal-Wallis": {"analysis": "rank_test", "variable": "crp", "by": "stage"},
    "Spearman": {"analysis": "correlation", "variables": ["age", "trials"], "method": "spearman"},
    "Table 1": {"analysis": "table_one", "variables": ["age"], "by": "sex", "medians": ["age"]},
}
OF_VISITS = {
    "slope": {"analysis": "mixed", "formula": "level ~ years + (years | id)"},
    "wards": {"analysis": "mixed", "formula": "count ~ years + (1 | site:room)", "family": "poisson"},
    "logistic": {"analysis": "mixed", "formula": "ill ~ years + (1 | id)", "family": "binomial"},
    "independence": {"analysis": "gee", "formula": "level ~ years"},
    "exchangeable": {"analysis": "gee", "formula": "ill ~ years", "family": "binomial", "correlation": "exchangeable"},
}


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """For each request: the labels that it declares, and its view."""
    people = cohort.write(tmp_path_factory.mktemp("people"), sizes=(210, 140, 90, 60))
    found = {}
    for study, requests in [(people, OF_PEOPLE), (visits.write(tmp_path_factory.mktemp("visits")), OF_VISITS)]:
        codebook = read_document(Codebook, study.codebook, "codebook")
        for name, view in watch(study, requests, FORGETFUL).items():
            found[name] = plan_analysis(requests[name], codebook).disclosure().opens.keys(), view
    return found


@pytest.mark.parametrize("name", OF_PEOPLE | OF_VISITS)
def test_a_party_gets_uniform_shares_of_one_size_from_each_site_and_opens_only_what_is_declared(views, name):
    declared, view = views[name]
    labels = [label for label, _ in view.opened]
    assert labels[0].startswith(("verdict", "masked"))
    assert {label for label in labels if not label.startswith(("verdict", "masked"))} <= declared

    positions = np.concatenate(
        [np.asarray(each.shares / each.field.modulus, float).ravel() for _, each in site_shares(view)]
    )
    assert stats.kstest(positions, "uniform").pvalue > 1e-6

    # The sites differ in size, so an answer that showed anything of that would differ between them.
    rounds = {}
    for site, frame in view.received:
        if isinstance(frame, Answer):
            note = frame.note and tuple(each for each in frame.note if each != site)
            rounds.setdefault(frame.round, set()).add((note, len(frame.encode())))
    assert rounds and all(len(each) == 1 for each in rounds.values())
