"""Round trips and bytes of every analysis as a new release, with 50 ms of one-way delay between all members.

A job's round trips are the time that the delay adds, divided by 100 ms.
"""

import time

import pytest

from benchmarks.catalogue import WORK, reworded, write_registry
from benchmarks.network import DELAY, networked


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with networked(write_registry(tmp_path_factory.mktemp("registry"), 10_000)) as running:
        yield running


@pytest.mark.parametrize("work", WORK)
def test_round_trips(race, report, network, work):
    def run(delay):
        for proxy in (network.sites, network.others):
            proxy.delay, proxy.carried = delay, []
        start = time.perf_counter()
        network.run(reworded(WORK[work].request))
        return time.perf_counter() - start

    near = min(run(0) for _ in range(2))
    far = race(f"{work}, 50 ms apart", "smpc, new release", lambda: run(DELAY), rounds=1, warmup=0)
    per_site, others = sum(network.sites.carried) / 3e3, sum(network.others.carried) / 1e3
    report(
        f"{work}: {(far - near) / (2 * DELAY):.1f} round trips, {far:.2f} s; "
        f"{per_site:,.0f} kB for each site, and {others:,.0f} kB among the parties"
    )


@pytest.mark.parametrize("as_study", [False, True], ids=["one at a time", "as a study"])
def test_study(race, network, as_study):
    def requests():
        return [reworded(WORK[work].request) for work in ("summary", "kaplan_meier", "cox", "glm, logistic", "cox")]

    network.sites.delay = network.others.delay = 0
    assert not network.run_study(requests()).errors
    network.sites.delay = network.others.delay = DELAY
    run = network.run_study if as_study else lambda each: list(map(network.run, each))
    name = "smpc, as a study" if as_study else "one at a time"
    assert len(race("Five requests, 50 ms apart", name, lambda: run(requests()), rounds=1, warmup=0)) == 5
