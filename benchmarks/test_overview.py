"""Every analysis through every interface, on 300, 10,000 and 1M rows, beside R and the Python libraries."""

import contextlib

import pytest

import smpc
from benchmarks.catalogue import POLICY, WORK, Pooled, reworded, write_registry
from benchmarks.interfaces import INTERFACES, through
from smpc.demo_data import LIFE_TABLE

each_work = pytest.mark.parametrize("work", WORK)


@pytest.fixture(scope="module", params=[300, 10_000, 1_000_000], ids=["tiny", "small", "large"])
def study(request, tmp_path_factory):
    return write_registry(tmp_path_factory.mktemp("registry"), request.param)


@pytest.fixture(scope="module")
def ways(study):
    """For each interface, a function that runs a request."""
    local = smpc.local(study.files, study.codebook, POLICY, life_table=study.codebook.with_name(LIFE_TABLE))
    with local as consortium, contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(through(name, consortium)) for name in INTERFACES}


@pytest.fixture(scope="module")
def loaded_r(r, study):
    r("library(survival); lapply(c('metafor', 'sandwich', 'MASS', 'nnet', 'lme4', 'cmprsk'), loadNamespace)")
    r.load(study.files, study.variables)
    return r


@pytest.fixture(scope="module")
def pooled(study):
    return Pooled(study)


def title(work, study):
    return f"{work}, {len(study.pooled):,} rows"


@pytest.mark.parametrize("interface", ["first time", *INTERFACES])
@each_work
def test_smpc(race, study, ways, interface, work):
    """Each is a new release. The first time, the history has not met the request's sets of people either."""

    def run():
        return ways.get(interface, ways["Python"])(reworded(WORK[work].request))

    rounds = 3 if interface == "Python" and len(study.pooled) < 10**5 else 1
    result = race(title(work, study), f"smpc, {interface}", run, rounds=rounds, warmup=0)
    assert result["analysis"] == WORK[work].request["analysis"]


@each_work
def test_r(race, study, loaded_r, work):
    slow = len(study.pooled) > 10**5 and "~" in WORK[work].in_r
    race(title(work, study), "R", lambda: loaded_r(WORK[work].in_r), rounds=1 if slow else 5, warmup=int(not slow))


@pytest.mark.parametrize("work", [name for name, each in WORK.items() if each.library])
def test_python(race, study, pooled, work):
    assert race(title(work, study), WORK[work].library, lambda: WORK[work].in_python(pooled), rounds=3) is not None
