"""How time grows with the rows, the times and the groups, and with the sites when every link has 50 ms of delay.

All members share this machine's cores, so each member's own processor time is given beside the time on the clock.
"""

import os
import time

import numpy as np
import psutil
import pytest

import smpc
from benchmarks.catalogue import POLICY, WORK, reworded, write_registry
from benchmarks.network import DELAY, networked
from benchmarks.support import deal_large
from tests.support.cohort import FLAG, category, number

CHOSEN = ["summary", "table", "quantiles, on a grid", "glm, logistic", "cox"]
AT_MANY_SITES = {name: WORK[name].request for name in ("summary", "table", "glm, logistic", "cox")}
AT_MANY_SITES["kaplan_meier, 3 times"] = WORK["kaplan_meier"].request | {"times": [30, 60, 90]}
# With so few people at a site in each step, the history needs its secret test.
AT_MANY_SITES["kaplan_meier, round_times"] = WORK["kaplan_meier"].request
SITES = [int(each) for each in os.environ.get("SMPC_SITES", "3 30 100").split()]
ROUNDS = 3


@pytest.fixture(scope="module", params=SITES, ids="{}_sites".format)
def with_sites(request, tmp_path_factory):
    with networked(write_registry(tmp_path_factory.mktemp("sites"), 60_000, request.param)) as network:
        network.run({"analysis": "summary", "variables": ["creatinine"]})  # opens the analyst's links
        network.sites.delay = network.others.delay = DELAY
        yield network


@pytest.mark.parametrize("work", AT_MANY_SITES)
def test_sites(race, report, with_sites, work):
    local, sites = with_sites.local, len(with_sites.local.sites)
    roles = [
        {pid for name, pid in local.process_ids.items() if (name in local.sites) == each} for each in (False, True)
    ]

    def spent():
        seconds = [sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids) for pids in roles]
        carried = sum(with_sites.sites.carried) / sites, sum(with_sites.others.carried)
        return np.array([seconds[0] / len(roles[0]), seconds[1] / sites, time.process_time(), *carried])

    def run():
        return with_sites.run(reworded(AT_MANY_SITES[work]))

    before = spent()
    result = race(f"{work}, 60,000 rows, 50 ms apart", f"smpc, {sites} sites", run, rounds=1, warmup=0)
    party, site, links, of_site, of_parties = spent() - before
    report(
        f"{work}, {sites} sites, {'approximate' if result.approximate else 'exact'}: processor time of {party:.2f} s "
        f"at each party, {site:.3f} s at each site and {links:.2f} s in the delays; "
        f"{of_site / 1e3:,.0f} kB for each site, and {of_parties / 1e3:,.0f} kB among the parties"
    )


@pytest.fixture(scope="module", params=[300_000, 3_000_000], ids="{} rows".format)
def with_rows(request, tmp_path_factory):
    study = write_registry(tmp_path_factory.mktemp("rows"), request.param)
    with smpc.local(study.files, study.codebook, POLICY) as consortium:
        yield request.param, consortium


@pytest.mark.parametrize("work", CHOSEN)
def test_rows(race, with_rows, work):
    rows, consortium = with_rows

    def run():
        return consortium.run(reworded(WORK[work].request))

    assert race(f"{work}, 3 sites", f"smpc, {rows:,} rows", run, rounds=ROUNDS).job


TENFOLD = {
    "times": {
        "kaplan_meier": {"analysis": "kaplan_meier", "formula": "Surv(time, died) ~ treated"},
        "log_rank": {"analysis": "log_rank", "formula": "Surv(time, died) ~ treated"},
        "cox": {"analysis": "cox", "formula": "Surv(time, died) ~ treated + x"},
    },
    "groups": {
        "summary": {"analysis": "summary", "variables": ["x"], "by": "group"},
        "table": {"analysis": "table", "rows": "group", "columns": "died"},
        "quantiles": {"analysis": "quantiles", "variable": "x", "by": "group"},
        "rates": {"analysis": "rates", "event": "died", "time": "time", "by": "group"},
        "glm": {"analysis": "glm", "formula": "died ~ x + group", "family": "binomial"},
    },
}


@pytest.fixture(scope="module", params=[(800, 20), (8000, 200)], ids=["few", "tenfold"])
def with_detail(request, tmp_path_factory):
    (times, groups), rng, rows = request.param, np.random.default_rng(2), 300_000
    levels = [f"g{each}" for each in range(groups)]
    columns = {"x": rng.normal(50, 10, rows).round(1), "group": rng.choice(levels, rows), "lot": rng.random(rows)}
    columns |= {name: rng.integers(2, size=rows) for name in ("died", "treated")}
    columns["time"] = rng.integers(1, times + 1, rows)
    variables = {"x": number(-50, 150, 1), "group": category(*levels), "lot": number(0, 1), "died": FLAG}
    variables |= {"treated": FLAG, "time": number(0, times, 0) | {"unit": "days"}}
    study = deal_large(tmp_path_factory.mktemp("detail"), columns, variables)
    with smpc.local(study.files, study.codebook, POLICY) as consortium:
        yield {"times": times, "groups": groups}, consortium


@pytest.mark.parametrize(("what", "work"), [(what, work) for what, works in TENFOLD.items() for work in works])
def test_times_and_groups(race, with_detail, what, work):
    counts, consortium = with_detail

    def run():
        return consortium.run(reworded(TENFOLD[what][work]))

    assert race(f"{work}, by the number of {what}", f"smpc, {counts[what]:,} {what}", run, rounds=2).job
