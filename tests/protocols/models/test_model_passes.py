"""Each pass of a model over the rows can run in another process, and takes no rows with it."""

import io
import itertools

import cloudpickle
import numpy as np
import pandas as pd
import pytest

from protocols.job.analysis import Part
from protocols.job.site import Site
from protocols.models import noise
from protocols.models.clusters.estimation import ClusterModel
from protocols.models.glm import strata
from protocols.rows import Block, Pieces, Rows
from tests.conftest import FORGETFUL
from tests.support import cohort, noisy_answers, visits
from tests.support.memory import MemoryConsortium
from tests.support.oracle import assert_matches

SPLINE = "ns(age, knots = c(55, 65), Boundary.knots = c(35, 85))"
REQUESTS = [
    ("glm", {"formula": f"outcome ~ {SPLINE} + factor(year) + log(crp)", "family": "binomial", "tests": True}),
    ("glm", {"formula": "visits ~ age + offset(log(years)) + strata(site)", "family": "poisson", "robust": True}),
    ("glm", {"formula": "cbind(visits, trials) ~ cut(age, c(0, 50, 100))", "family": "binomial", "where": "bmi > 22"}),
    ("propensity", {"treatment": "smoker ~ age + stage + strata(site)", "formula": "sbp"}),
    ("meta_analysis", {"formula": "died ~ age + sex", "term": "age", "family": "binomial"}),
]
TIME, LATE, PLACED = "Surv(months, died)", "Surv(start, months, died)", {"age": "age", "entry": "diagnosed"}
EXTRAS = {"test_proportional_hazards": True, "concordance": True}
SURVIVAL = {
    "curve": ("kaplan_meier", {"formula": f"{LATE} ~ sex", "times": [3, 5]}),
    "test": ("log_rank", {"formula": f"{TIME} ~ stage + strata(sex)"}),
    "pooled": ("cox", {"formula": f"{TIME} ~ age + strata(sex)", "weights": "share + 0.5"} | EXTRAS),
    "late": ("cox", {"formula": f"{LATE} ~ age + sex", "predict": [{"age": 60, "sex": "male"}], "times": [4]}),
    "by site": ("cox", {"formula": f"{LATE} ~ age + offset(bmi/50) + strata(site, sex)", "robust": True} | EXTRAS),
    "fine_gray": ("fine_gray", {"formula": "Surv(months, cause) ~ age"}),
    "incidence": ("cumulative_incidence", {"formula": "Surv(months, cause) ~ sex", "times": [3, 5]}),
    "net": ("net_survival", {"formula": f"{TIME} ~ sex", "times": [3, 5]} | PLACED),
    "excess": ("excess_hazard", {"formula": f"{TIME} ~ sex", "intervals": [0, 4, 8]} | PLACED),
    "weibull": ("parametric_survival", {"formula": f"{TIME} ~ age"}),
    "ordinal": ("glm", {"formula": "stage ~ age", "family": "ordinal"}),
    "multinomial": ("glm", {"formula": "cause ~ age", "family": "multinomial"}),
}
SPELLS = {
    "curve": ("kaplan_meier", {"formula": f"{LATE} ~ sex", "times": [3, 5]}),
    "correlation": ("correlation", {"variables": ["age", "bmi", "dose"], "use": "pairwise"}),
    "clustered": ("cox", {"formula": f"{LATE} ~ age + dose + strata(site)", "robust": True}),
}
CLUSTERS = {
    "people": ("mixed", {"formula": "level ~ years + arm + (years | id)"}),
    "people, counts": ("mixed", {"formula": "count ~ years + (1 | id)", "family": "poisson"}),
    "wards": ("mixed", {"formula": "ill ~ years + (1 | ward)", "family": "binomial", "vcov": True}),
    "sites": ("mixed", {"formula": "level ~ years + age + (1 | site)"}),
    "gee": ("gee", {"formula": "ill ~ years + arm", "family": "binomial", "correlation": "exchangeable"}),
}


def mostly_long(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in names]


class RowlessPickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        assert not isinstance(value, Rows | Block | Site | Part), type(value)
        return super().reducer_override(value)


def assert_same_elsewhere(members, monkeypatch, analysis, fields, fewest_passes=10, rel=1e-7):
    """As on a cluster: the rows lie in two partitions, and only a copy of a function may read their blocks."""
    expected, passes, blocks = (
        members.run(analysis, **fields).model_dump(exclude={"job", "iterations"}),
        [],
        Rows.blocks,
    )

    def scan(rows, function, among=None, size=None):
        RowlessPickler(stream := io.BytesIO()).dump(function)
        passes.append(function)
        own = list(blocks(rows, among, 250))
        return (cloudpickle.loads(stream.getvalue())(iter(some)) for some in (own[:2], own[2:]))

    def each_block(rows, function, *arguments):
        return itertools.chain(*scan(rows, lambda some: list(map(function, some)), *arguments))

    def fetch(rows, *arguments):
        assert rows.size not in [site.rows.size for site in members.sites.values()], "The site fetched its rows."
        return blocks(rows, *arguments)

    monkeypatch.setattr(Rows, "scan", scan)
    monkeypatch.setattr(Rows, "map", each_block)
    monkeypatch.setattr(Rows, "in_memory", False)
    monkeypatch.setattr(Rows, "blocks", fetch)
    monkeypatch.setattr(strata, "_REMEMBERED_ROWS", 0)
    assert_matches(members.run(analysis, **fields).model_dump(), expected, rel)
    assert len(passes) >= fewest_passes


@pytest.mark.parametrize(("analysis", "fields"), REQUESTS)
def test_copies_of_the_passes_give_the_same_result(study, monkeypatch, analysis, fields):
    members = MemoryConsortium(study, FORGETFUL | {"share_site_estimates": True})
    assert_same_elsewhere(members, monkeypatch, analysis, fields)


@pytest.fixture(scope="module")
def followed():
    frame = cohort.generate()
    months = np.ceil(frame.years.clip(upper=8))
    cause = np.where(frame.died, np.where(frame.visits % 3, "cancer", "other"), "none")
    variables = dict.fromkeys(["start", "months"], cohort.number(0, 8, 0) | {"unit": "months"})
    variables |= {"cause": cohort.category("none", "cancer", "other")}
    return frame.assign(months=months, start=frame.serial % 4 * months // 5, cause=cause), cohort.VARIABLES | variables


@pytest.fixture(scope="module")
def registry(tmp_path_factory, followed):
    return MemoryConsortium(cohort.with_life_table(cohort.deal(tmp_path_factory.mktemp("own"), *followed)), FORGETFUL)


@pytest.mark.parametrize("name", mostly_long(SURVIVAL, "test", "pooled", "late", "fine_gray", "net"))
def test_further_models_need_no_rows_at_the_site(registry, monkeypatch, name):
    assert_same_elsewhere(registry, monkeypatch, *SURVIVAL[name])


@pytest.mark.parametrize("name", mostly_long(["curve", "test", "by site", "incidence", "net"], "curve"))
def test_nor_do_their_approximate_answers(registry, monkeypatch, name):
    with noisy_answers.with_noise(registry):
        assert_same_elsewhere(registry, monkeypatch, *SURVIVAL[name])


@pytest.mark.parametrize("name", SPELLS)
def test_a_persons_spells_stay_together(tmp_path, followed, monkeypatch, name):
    frame, variables = followed
    frame = frame.assign(person=frame.index, start=0, dose=frame.share)
    longer = frame[frame.months > 2]
    spells = [frame[frame.months <= 2], longer.assign(months=2, died=0), longer.assign(start=2, dose=1 - longer.dose)]
    variables = variables | {"person": {"type": "identifier"}, "dose": cohort.number()}
    study = cohort.deal(tmp_path, pd.concat(spells), variables, id="person", several_rows=True)
    assert_same_elsewhere(MemoryConsortium(study, FORGETFUL), monkeypatch, *SPELLS[name], fewest_passes=5)


@pytest.mark.parametrize("name", mostly_long(CLUSTERS, "wards", "gee"))
def test_clusters_may_reach_across_blocks(tmp_path, monkeypatch, name):
    members = MemoryConsortium(visits.write(tmp_path, people=360), FORGETFUL | {"share_site_estimates": True})
    assert_same_elsewhere(members, monkeypatch, *CLUSTERS[name], rel=ClusterModel.tolerance)


def test_the_rows_at_the_median_are_counted_block_by_block():
    rng = np.random.default_rng(1)
    for size in range(1, 40):
        values = rng.choice([-1e300, -2.5, -0.0, 0.0, 1, 1 + 2**-52, 7], size, p=rng.dirichlet(np.ones(7)))
        pieces = Pieces(Rows(size, {"x": values}), np.ones(size, bool), lambda block: block["x"], 7)
        middle = np.sort(values)[[(size - 1) // 2, size // 2]]
        assert noise._rows_at_the_median(pieces, size) == ((values == middle[0]) & (values == middle[1])).sum()
