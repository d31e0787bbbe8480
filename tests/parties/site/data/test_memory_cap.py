"""A site with 50M rows, whose process the system holds to 2 GB: its load, jobs, history, a reload and a restart."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import psutil
import pytest
import tomli_w

import smpc
from smpc._local import LocalConsortium
from smpc._local_founding import found
from smpc.demo_data import LIFE_TABLE
from tests.conftest import UNLIMITED
from tests.support import cohort

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600), pytest.mark.skipif(sys.platform != "linux", reason="rlimit")]
ROWS, FILES, CAP = int(os.environ.get("SMPC_LARGE_ROWS", 50_000_000)), 50, 2 * 10**9
NAMES = ["a", "b", "c", "d"]
VARIABLES = dict.fromkeys(NAMES, cohort.number(-10, 10)) | {"y": cohort.FLAG, "person": {"type": "identifier"}}
VARIABLES |= {"months": cohort.number(0, 24, 0) | {"unit": "months"}, "cause": cohort.category("none", "own", "other")}
VARIABLES |= {"age": cohort.number(0, 100, 0), "entry": {"type": "date"}, "arm": cohort.FLAG}
DEATH, PLACED = 'Surv(months, cause != "none")', {"age": "age", "entry": "entry"}
ANALYSES = {
    "cox": {"formula": f"{DEATH} ~ a + b + arm"},
    "kaplan_meier": {"formula": f"{DEATH} ~ arm"},
    "table_one": {"variables": ["a", "b", "cause"], "by": "arm"},
    "glm": {"formula": "y ~ a + b + arm", "family": "binomial"},
    "quantiles": {"variable": "a"},
    "rank_test": {"variable": "age", "by": "y"},
    "correlation": {"variables": ["age", "months"], "method": "spearman"},
    "log_rank": {"formula": f"{DEATH} ~ arm"},
    "cumulative_incidence": {"formula": "Surv(months, cause) ~ arm", "times": [6, 12, 18]},
    "fine_gray": {"formula": "Surv(months, cause) ~ a + arm"},
    "net_survival": {"formula": f"{DEATH} ~ arm", "times": [6, 12, 18]} | PLACED,
    "excess_hazard": {"formula": f"{DEATH} ~ arm", "intervals": [0, 12, 24]} | PLACED,
    "parametric_survival": {"formula": f"{DEATH} ~ a + arm"},
    "glm_ordinal": {"analysis": "glm", "formula": "cause ~ a + arm", "family": "ordinal"},
    "glm_multinomial": {"analysis": "glm", "formula": "cause ~ a + arm", "family": "multinomial"},
    "gee": {"formula": "y ~ a + arm", "family": "binomial"},
    "mixed": {"formula": "d ~ a + arm + (1 | site:age)"},
}
FIT = {"analysis": "glm", "formula": f"y ~ {' + '.join(NAMES)}", "family": "binomial"}
CAPPED = (
    "-c",
    f"import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP})); runpy.run_module('parties.site')",
)


def people(seed, size):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(len(NAMES), size)).round(2)
    y = rng.random(size) < 1 / (1 + np.exp(1 - [0.3, -0.2, 0.1, 0] @ x))
    death, leaving = rng.exponential(30, size) / np.exp(0.2 * x[0]), rng.uniform(0, 50, size).clip(max=24)
    columns = {"y": y, "person": seed * 10**8 + np.arange(size), "arm": rng.random(size) < 0.5}
    columns |= {"months": np.ceil(np.minimum(death, leaving)), "age": rng.integers(40, 80, size)}
    columns["cause"] = pl.Series(VARIABLES["cause"]["levels"]).gather((death < leaving) * rng.integers(1, 3, size))
    columns["entry"] = np.datetime64("2000-01-01") + rng.integers(0, 3650, size)
    return pl.DataFrame(dict(zip(NAMES, x, strict=True)) | columns)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capped")
    if shutil.disk_usage(folder).free < 350 * ROWS:
        pytest.skip("too little room on the disk")
    (folder / "large").mkdir()
    for seed in range(FILES):
        people(seed, ROWS // FILES).write_parquet(folder / "large" / f"{seed:03}.parquet")
    for seed, name in enumerate(("small", "tiny"), FILES):
        people(seed, 20_000).write_parquet(folder / f"{name}.parquet")
    (folder / "codebook.toml").write_text(tomli_w.dumps({"id": "person", "variables": VARIABLES}))
    cohort.with_life_table(cohort.Study(None, VARIABLES, [], folder / "codebook.toml"))
    with mock.patch("tempfile.tempdir", str(folder)):
        yield folder
    shutil.rmtree(folder)


@contextlib.contextmanager
def capped(folder):
    """A consortium with its history on, and a function that checks and prints the large site's latest peak."""
    files, started = [folder / name for name in ("large", "small.parquet", "tiny.parquet")], [time.monotonic(), 0]
    settings = {"large": {"stream": True}} if ROWS < 10**7 else {}

    def note(what):
        """Shown with -s."""
        pid = consortium.process_ids["large"]
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        peak, virtual = (int(status[key].split()[0]) * 1024 for key in ("VmHWM", "VmPeak"))
        now = [time.monotonic(), sum(psutil.Process(pid).cpu_times()[:2])]
        spent = now[1] - started[1] * (what != "restart")
        print(f"{what}: {now[0] - started[0]:.1f} s, {spent:.1f} s of CPU,", end=" ")
        print(f"at most {peak / 1e6:.0f} MB resident, and {virtual / 1e6:.0f} MB of address space so far")
        assert peak < CAP
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        started[:] = now

    founded = found(files, folder / "codebook.toml", UNLIMITED, site_settings=settings, life_table=folder / LIFE_TABLE)
    with LocalConsortium(founded, 1800, {"large": CAPPED}) as consortium:
        note("load")
        log = folder.with_name(f"{founded.name}.log")
        os.link(founded / "large" / "daemon.log", log)  # outlasts the consortium
        yield consortium, note


def assert_is_the_fit(result, folder):
    """One Newton step on all the rows goes nowhere, and the information gives the same errors."""
    beta, score, information = np.array([each.estimate for each in result.coefficients]), 0, 0
    for frame in map(pl.read_parquet, folder.rglob("*.parquet")):
        x = frame.select(pl.lit(1.0), *NAMES).to_numpy()
        mean = 1 / (1 + np.exp(-x @ beta))
        score, information = score + (frame["y"].to_numpy() - mean) @ x, information + (x.T * (mean - mean**2)) @ x
    assert np.abs(np.linalg.solve(information, score)).max() < 1e-7
    errors = np.sqrt(np.diag(np.linalg.inv(information)))
    assert [each.std_error for each in result.coefficients] == pytest.approx(errors, rel=1e-5)


@pytest.fixture(scope="class")
def running(folder):
    with capped(folder) as both:
        yield both


class TestAnalyses:
    @pytest.mark.parametrize("name", ANALYSES)
    def test_within_2_gb(self, running, name):
        consortium, note = running
        result = consortium.run(request := {"analysis": name} | ANALYSES[name])
        note(f"{name}{', approximate' * bool(result.approximate)}")
        if request["analysis"] in ("cox", "fine_gray", "glm", "log_rank", "parametric_survival"):
            assert result.n == pytest.approx(ROWS + 40_000, abs=100)


def test_the_history_a_reload_and_a_restart_stay_within_2_gb(folder):
    with capped(folder) as (consortium, note):
        for bound in (-1, 0, 1):
            consortium.summary("a", by="y", where=f"b > {bound}")
            consortium.table("y", f"c > {bound}")
        note("three summaries and three tables")
        fit = consortium.run(FIT)
        note("fit")
        assert_is_the_fit(fit, folder)
        note("the test's own fit")

        first = folder / "large" / "000.parquet"
        pl.read_parquet(first)[1:].write_parquet(folder / "large" / "999.parquet")
        first.unlink()
        consortium.reload("large")
        note("reload, in another order and without one person")
        with pytest.raises(smpc.Refused, match="check_differencing"):
            consortium.run(FIT | {"allow_trimming": False})
        note("refused fit")

        consortium.restart("large")
        note("restart")
        close = consortium.run(FIT)
        note("approximate fit")
        assert close.approximate and abs(close.n - fit.n) < 10 * close.noise
