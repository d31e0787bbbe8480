"""Sites that keep their rows on disk or in a Dask cluster give the results of sites that hold them in memory."""

import contextlib
import os
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest

import smpc
from parties.site.config import SiteConfig
from parties.site.daemon.snapshot import count_rows
from parties.site.data import partitioned, streaming
from parties.site.data.cluster import Cluster as DaskCluster
from parties.site.data.cluster_settings import DaskSettings
from parties.site.data.intake import load_rows
from parties.site.data.intake_settings import IntakeSettings
from parties.site.data.partitioned import load_partitions
from parties.site.data.spool import Spool
from protocols.consortium.codebook import Codebook
from protocols.formula.factors import Quantity
from protocols.job.noise import Approximation, Noise
from protocols.job.people import People
from protocols.models.design import Members
from protocols.models.noise import NoiseWeights, Tabulation
from protocols.rows import Rows, count_bits
from tests.conftest import FORGETFUL, UNLIMITED
from tests.support import cohort
from tests.support.cluster import SECRET, Cluster
from tests.support.members import eventually
from tests.support.memory import MemoryConsortium
from tests.support.oracle import assert_matches

VARIABLES = cohort.VARIABLES | {"person": {"type": "identifier"}, "months": cohort.number(0, 30, 0)}
FIT = {"analysis": "glm", "formula": "died ~ age + sex + log(crp)", "family": "binomial", "where": "bmi > 22"}
REQUESTS = [
    FIT,
    {"analysis": "log_rank", "formula": "Surv(months, died) ~ sex"},
    {"analysis": "summary", "variables": ["bmi", "stamp"], "by": "stage"},
    {"analysis": "table", "rows": "stage", "columns": "sex"},
    {"analysis": "t_test", "variable": "sbp", "by": "sex"},
    {"analysis": "correlation", "variables": ["age", "bmi", "sbp"], "use": "pairwise"},
    {"analysis": "quantiles", "variable": "sbp", "by": "sex"},
    {"analysis": "histogram", "variable": "bmi", "breaks": [10, 25, 30, 70]},
    {"analysis": "rates", "event": "died", "time": "years", "time_unit": "years", "by": "sex"},
    {"analysis": "propensity", "treatment": "smoker ~ age + stage", "formula": "sbp"},
    {"analysis": "cox", "formula": "Surv(months, died) ~ age + sex"},
]


def frame_of(person):
    frame = cohort.generate()
    return frame.assign(person=person(frame.index), months=np.ceil(frame.years.clip(upper=8)))


def write_partitions(folder, file, cuts):
    """A site's CSV file as a folder of Parquet, with an empty file among the others."""
    (folder := folder / file.stem).mkdir()
    frame = pl.read_csv(file)
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, frame.height], strict=True)):
        frame[start:stop].write_parquet(folder / f"part-{number}.parquet")
    return folder


def assert_same(one, other):
    assert_matches(one.to_dict(), other.model_dump(mode="json", exclude={"job", "iterations"}))


def open_spools(pid):
    return [
        link
        for link in map(os.readlink, Path(f"/proc/{pid}/fd").iterdir())
        if link.endswith("(deleted)") and "/state/" in link
    ]


def test_a_spooled_column_reads_as_its_array(tmp_path):
    rng = np.random.default_rng(0)
    with contextlib.closing(Spool(tmp_path)) as spool:
        for whole in rng.random(100), np.array([f"é,{each}" for each in range(100)], np.dtypes.StringDType()):
            column = spool.column(whole.dtype)
            for piece in np.split(whole, [0, 10, 10, 11, 60]):
                column.append(piece)
            for index in [*(slice(*each) for each in rng.integers(-110, 110, (200, 2))), slice(None, None, 3), [5, 2]]:
                assert np.array_equal(column[index], whole[index])
            assert np.array_equal(column, whole) and (column == whole[7]).sum() == 1
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "intake"), [({"several_rows": True}, {}), ({}, {"duplicate_ids": "last"})], ids=["persons", "repeats"]
)
def test_data_that_outgrow_the_budget_go_to_disk_by_themselves(tmp_path, monkeypatch, options, intake):
    rng, size = np.random.default_rng(1), 200_000
    columns = {"person": rng.integers(size, size=size), "x": rng.random(size), "g": rng.choice(["a", "b"], size)}
    pl.DataFrame(columns).write_parquet(file := tmp_path / "site.parquet")
    variables = {"person": {"type": "identifier"}, "x": cohort.number(), "g": cohort.category("a", "b")}
    reading = file, Codebook(id="person", variables=variables, **options), IntakeSettings(**intake)
    monkeypatch.setattr(streaming, "MEMORY_BYTES", 20 * size)
    with contextlib.ExitStack() as resources:
        storage, expected = streaming.Storage(tmp_path, resources), load_rows(*reading)
        first, second = storage.load(*reading, None), storage.load(*reading, None)
        assert isinstance(first.columns["x"], np.ndarray) and not isinstance(second.columns["x"], np.ndarray)
        assert list(second.spans()) == list(expected.spans())
        for field in (
            lambda rows: rows.ids,
            lambda rows: rows.persons,
            lambda rows: rows.columns["x"],
            lambda rows: rows.columns["g"],
        ):
            assert np.array_equal(field(second), field(expected))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as running:
        with running.client() as client:
            client.wait_for_workers(2, 120)
        yield running


@pytest.fixture(scope="module")
def own_study(tmp_path_factory):
    return cohort.deal(tmp_path_factory.mktemp("large"), frame_of(lambda row: row), VARIABLES, id="person")


@pytest.fixture(scope="module")
def expected(own_study):
    members = MemoryConsortium(own_study, FORGETFUL)
    return lambda request: members.run(**request)


@pytest.fixture(scope="module")
def running(own_study, cluster):
    """The first site has a cluster, the second streams Parquet, and the third streams a query."""
    folder, files = own_study.codebook.parent, own_study.files
    sources = [write_partitions(folder, file, [100, 100, 250, 500]) for file in files[:2]]
    with contextlib.closing(sqlite3.connect(folder / "site.db")) as db:
        pd.read_csv(files[2]).to_sql("people", db, index=False)
    query = {"sqlite": folder / "site.db", "query": "SELECT * FROM people"}
    settings = {
        "site-1": {"dask": cluster.settings},
        "site-2": {"stream": True},
        "site-3": {"stream": True, "data": query},
    }
    with smpc.local([*sources, files[2]], own_study.codebook, FORGETFUL, site_settings=settings) as consortium:
        consortium.partitions = sources[0]
        yield consortium


@pytest.mark.parametrize(
    "request_",
    [*REQUESTS[:4], *(pytest.param(each, marks=pytest.mark.long) for each in REQUESTS[4:])],
    ids=lambda request: request["analysis"],
)
def test_the_results_are_the_same(running, expected, request_):
    assert_same(running.run(request_), expected(request_))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_spool_has_no_name_and_goes_with_its_snapshot(running):
    pid, state = running.process_ids["site-2"], running.folder / "site-2" / "state"
    before = open_spools(pid)
    running.reload("site-2")
    assert len(open_spools(pid)) == len(before) > 0
    assert not [path for path in state.iterdir() if "spool" in path.name]


def test_a_site_with_a_cluster_still_listens_on_no_port(running):
    assert not [
        each for each in psutil.Process(running.process_ids["site-1"]).net_connections() if each.status == "LISTEN"
    ]


def test_a_workers_error_text_stays_out_of_answers_and_logs(running, cluster):
    cluster.arm("raise")
    with pytest.raises(smpc.SmpcError, match="worker met an internal error") as caught:
        running.run(FIT)
    logs = [
        path.read_bytes() for path in running.folder.rglob("*") if path.suffix in (".log", ".sqlite", ".sqlite-wal")
    ]
    assert SECRET not in str(caught.value) and not any(SECRET.encode() in each for each in logs)


@pytest.mark.parametrize("change", ["edit", "add", "remove"])
def test_partitions_that_change_under_a_snapshot_give_an_error(running, change):
    file, extra = running.partitions / "part-0.parquet", running.partitions / "part-9.parquet"
    content, status, frame = file.read_bytes(), file.stat(), pl.read_parquet(file)
    if change == "remove":
        file.unlink()
    else:
        frame.with_columns(pl.col("person") + 10_000).write_parquet(file if change == "edit" else extra)
    try:
        with pytest.raises(smpc.Unavailable, match="files have changed"):
            running.run(FIT)
    finally:
        extra.unlink(missing_ok=True)
        file.write_bytes(content)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_change_that_keeps_size_and_time_is_caught_when_the_partition_is_read_again(running):
    file = running.partitions / "part-0.parquet"
    frame = pl.read_parquet(file)

    def write(rows):
        rows.write_parquet(file, compression="uncompressed", statistics=False)
        os.utime(file, ns=(0, 0))
        return file.stat().st_size

    size = write(frame)
    running.reload("site-1")
    assert write(frame.with_columns(pl.col("years").reverse())) == size
    try:
        # Files that look changed for a moment make the site let go of its partitions.
        for time in (1, 0):
            os.utime(file, ns=(time, time))
            with pytest.raises(smpc.Unavailable, match="files have changed"):
                running.run(FIT)
    finally:
        write(frame)
        running.reload("site-1")


def test_a_worker_lost_in_a_fit_changes_nothing(running, expected, cluster):
    cluster.arm("die")
    assert_same(running.run(FIT), expected(FIT))
    assert eventually(lambda: [worker.poll() for worker in cluster.workers].count(None) == 1)


@pytest.mark.long
def test_the_workers_drop_the_rows_of_a_site_that_crashes(running, cluster):
    with cluster.client() as client:
        running.run(FIT)
        assert any(client.has_what().values())
        running.stop("site-1")
        eventually(lambda: not any(client.has_what().values()))
    running.restart("site-1")


@pytest.mark.long
def test_a_lost_scheduler_gives_an_error_and_the_site_finds_the_next(running, expected, cluster):
    cluster.close()
    with pytest.raises(smpc.Unavailable, match="Dask cluster has failed"):
        running.run(FIT)
    cluster.scheduler, cluster.workers = cluster.start("scheduler"), [cluster.start("worker")]
    with cluster.client() as client:
        client.wait_for_workers(1, 120)
    assert_same(running.run(FIT), expected(FIT))


@pytest.mark.long
def test_persons_and_the_history_reach_across_partitions(tmp_path, cluster):
    study = cohort.deal(tmp_path, frame_of(lambda row: row // 10), VARIABLES, id="person", several_rows=True)
    sources = [write_partitions(tmp_path, file, [100, 250]) for file in study.files[:2]]
    settings = {"site-1": {"dask": cluster.settings}, "site-2": {"stream": True}}
    with smpc.local([*sources, study.files[2]], study.codebook, UNLIMITED, site_settings=settings) as consortium:
        assert_same(consortium.run(FIT), MemoryConsortium(study).run(**FIT))
        consortium.summary("age")
        pl.read_parquet(file := sources[0] / "part-1.parquet")[10:].write_parquet(file)
        consortium.reload("site-1")
        with pytest.raises(smpc.Refused, match="check_differencing"):
            consortium.summary("age", allow_trimming=False)


def test_a_row_gets_the_same_noise_however_it_is_read(tmp_path, own_study, cluster):
    file, codebook = own_study.files[0], Codebook(id="person", variables=VARIABLES)
    folder, noise = write_partitions(tmp_path, file, [100, 250]), Noise(b"seed", 3.0, Approximation())
    cells = [Tabulation((), (Quantity("age", frozenset(["age"]), lambda block: block["age"]),))]

    def weights(rows):
        members = Members(rows, np.arange(rows.size) % 7 > 0)
        members.mask[np.concatenate([np.isnan(block["age"]) for block in rows.blocks()])] = False
        return np.concatenate(list(rows.map(NoiseWeights(noise, members, cells), members.mask)))

    with contextlib.ExitStack() as resources:
        storage, intake = streaming.Storage(tmp_path, resources), IntakeSettings()
        workers = DaskCluster(DaskSettings(**cluster.settings), tmp_path, folder, codebook, intake)
        at_workers = load_partitions(resources.enter_context(contextlib.closing(workers)), storage.spool())
        for rows in (at_workers, storage.load(file, codebook, intake, True)):
            assert weights(rows) == pytest.approx(weights(load_rows(file, codebook)), rel=1e-12)


@pytest.mark.parametrize(
    "request_",
    [
        {"analysis": "cox", "formula": "Surv(months, died) ~ age + sex", "test_proportional_hazards": True},
        {"analysis": "kaplan_meier", "formula": "Surv(months, died) ~ sex", "times": [3, 5], "where": "serial > 100"},
    ],
    ids=lambda request: request["analysis"],
)
def test_a_survival_analysis_and_its_history_fetch_no_columns(tmp_path, own_study, cluster, monkeypatch, request_):
    members, reference = MemoryConsortium(own_study), MemoryConsortium(own_study)
    folder, codebook = write_partitions(tmp_path, own_study.files[0], [1, 1, 250]), members.definition.codebook
    monkeypatch.setattr(partitioned._RemoteColumn, "_read", lambda *_: pytest.fail("The site fetched a column."))
    workers = DaskCluster(DaskSettings(**cluster.settings), tmp_path, folder, codebook, IntakeSettings())
    with contextlib.closing(workers), contextlib.closing(Spool(tmp_path)) as spool:
        members.sites["site-1"].rows = load_partitions(workers, spool)
        assert_matches(members.run(**request_).model_dump(), reference.run(**request_).model_dump(exclude={"job"}))


def test_the_custodian_learns_what_is_wrong_with_a_partition(tmp_path, own_study, cluster):
    folder = write_partitions(tmp_path, own_study.files[0], [100])
    codebook, first = Codebook(id="person", variables=VARIABLES), pl.read_parquet(folder / "part-0.parquet")

    def load(dask=cluster.settings):
        return count_rows(SiteConfig(identity="key", manifest="manifest", data=folder, dask=dask), tmp_path, codebook)

    assert load() == {"main": 900}
    first[:1].write_parquet(folder / "part-2.parquet")
    with pytest.raises(smpc.DataError, match=r"part-0\.parquet and .*part-2\.parquet have an id in common"):
        load()
    first[:1].with_columns(age=430).write_parquet(folder / "part-2.parquet")
    with pytest.raises(smpc.DataError, match=r"part-2\.parquet, row 1, column age: 430"):
        load()
    with pytest.raises(smpc.Unavailable, match="Cannot use the Dask cluster"):
        load(cluster.settings | {"key": "absent.pem"})


@pytest.mark.parametrize(("dtype", "gap"), [(np.float64, np.nan), (np.int16, -1)])
def test_a_spooled_column_is_read_for_its_gaps_only_if_it_has_some(tmp_path, dtype, gap):
    with contextlib.closing(Spool(tmp_path)) as spool:
        columns = {name: spool.column(dtype) for name in ("whole", "gappy")}
        for piece in ([0, 1], [2, gap], [0, 0]):
            columns["gappy"].append(np.array(piece, dtype))
            columns["whole"].append(np.zeros(2, dtype))
        people = People(Rows(6, columns), np.ones(6, bool))
        assert count_bits(people.gaps("gappy")) == 1
    assert people.gaps("whole") is None
