"""A real `dask scheduler` and real `dask worker` processes, bound to 127.0.0.1 with the dashboard off."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from cnewscls.errors import DeviceError, InputError
from tests.batch.jobs import assert_same, names_in, size, start_cli, wait_until, write
from tests.conftest import SCRIPT_PATH

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.workers = folder, []
        about = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", about)
        wait_until(lambda: size(about) and about.read_text().endswith("}"), self.scheduler)
        self.address = json.loads(about.read_text())["address"]
        self.client = distributed.Client(self.address, set_as_default=False)

    def add_worker(self, **environment):
        flags = ["--no-nanny", "--nthreads", "1", "--memory-limit", "0", "--local-directory", self.folder]
        self.workers.append(self._start("worker", self.address, *flags, **environment))

    def kill_worker(self, index):
        worker = self.workers.pop(index)
        worker.kill()
        worker.wait()

    def staff(self, count):
        while len(self.workers) > count:
            self.kill_worker(-1)
        while len(self.workers) < count:
            self.add_worker()
        wait_until(lambda: len(self.client.nthreads()) == count, self.scheduler)

    def loads(self):
        """The worker's address for each time that one loaded a model."""
        return [event["worker"] for _, event in self.client.get_events("cnewscls")]

    def jobs(self):
        plugins = self.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.worker_plugins))
        return [name for name in plugins if name.startswith("cnewscls")]

    def close(self):
        self.client.close()
        for process in [*self.workers, self.scheduler]:
            process.kill()
            process.wait()

    def _start(self, *args, **environment):
        command = [sys.executable, "-m", "dask", *args, *LOOPBACK]
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(command, cwd=self.folder, env=os.environ | environment, stderr=log)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("cluster"))
    yield started
    started.close()


@pytest.fixture
def parts(tmp_path, big):
    """The first rows of `big`, as a folder of files with these numbers of rows."""

    def split(*sizes):
        table = pq.read_table(big)
        for index, rows in enumerate(sizes):
            write(table.slice(sum(sizes[:index]), rows), tmp_path / "in" / f"{index:02}.parquet")
        return tmp_path / "in"

    return split


def test_with_no_workers_it_says_so_and_gives_up(tmp_path, cluster, classify, big, caplog):
    cluster.staff(0)
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "2s"}),
        pytest.raises(DeviceError, match="no workers for 2 s"),
    ):
        classify(big, tmp_path / "out.parquet", scheduler=cluster.address)
    assert names_in(tmp_path) == cluster.jobs() == []


def test_a_worker_with_another_version_is_refused(tmp_path, cluster, classify, parts):
    cluster.staff(0)
    (older := tmp_path / "site" / "cnewscls-0.1.dist-info").mkdir(parents=True)
    (older / "METADATA").write_text("Metadata-Version: 2.1\nName: cnewscls\nVersion: 0.1\n")
    # Dask reads the metadata or, in older versions, the attribute.
    (older.parent / "sitecustomize.py").write_text("import cnewscls; cnewscls.__version__ = '0.1'")
    cluster.add_worker(PYTHONPATH=str(older.parent))
    try:
        for _ in ("it joins during the job", "it is there before"):
            with pytest.raises(
                DeviceError, match=r"The worker tcp://\S+ has cnewscls 0\.1, and the client has"
            ):
                classify(parts(5), tmp_path / "out", scheduler=cluster.address)
    finally:
        cluster.staff(0)


def test_a_folder_is_spread_and_a_bad_file_is_named(
    tmp_path, cluster, classify, parts, big_labelled, monkeypatch
):
    cluster.staff(2)
    folder, earlier = parts(*[1000] * 8), len(cluster.loads())
    (folder / "03-bad.parquet").write_bytes(b"PAR1 cut off")
    monkeypatch.chdir(tmp_path)  # the workers have another working folder
    monkeypatch.setattr(pq, "ParquetFile", None)  # and the client reads nothing
    with pytest.raises(InputError, match=r"1 of 9 files failed: .*03-bad\.parquet"):
        classify("in", "out", scheduler=cluster.address)
    monkeypatch.undo()

    assert_same(pq.read_table(tmp_path / "out"), big_labelled[:8000])
    assert not (tmp_path / "out" / "_SUCCESS").exists()
    assert sorted(cluster.loads()[earlier:]) == sorted(cluster.client.nthreads())
    assert cluster.jobs() == []


def test_the_statistics_are_those_of_a_local_job(tmp_path, cluster, classify, parts, model_of):
    cluster.staff(2)
    folder, options = parts(300, 400), {"model": model_of("ngram"), "by": "text"}
    for input, suffix in ((folder, ""), (folder / "00.parquet", ".csv")):
        local = classify(input, tmp_path / f"local{suffix}", **options)
        spread = classify(input, tmp_path / f"spread{suffix}", scheduler=cluster.address, **options)
        for key in ("mean_confidence", "by", "labels", "warnings"):
            assert spread[key] == local[key]


def test_one_file_is_spread_and_survives_a_killed_worker(tmp_path, cluster, classify, big, big_labelled):
    cluster.staff(2)

    def kill_one(text, fraction):
        if len(cluster.workers) == 2:
            cluster.kill_worker(0)

    summary = classify(big, tmp_path / "out.parquet", scheduler=cluster.address, progress=kill_one)
    assert (summary["device"], len(cluster.workers)) == ("cpu", 1)
    assert_same(pq.read_table(tmp_path / "out.parquet"), big_labelled)


def test_each_row_appears_once_after_losing_a_worker_and_then_the_client(
    tmp_path, cluster, classify, tiny_model, parts, big_labelled
):
    cluster.staff(1)
    folder, out = parts(25_000, 25_000, 10, 20_000), tmp_path / "out"
    job = start_cli("classify", folder, out, "--model", tiny_model, "--scheduler", cluster.address)
    wait_until(lambda: any(size(path) for path in out.glob(".*.journal")), job)
    cluster.kill_worker(0)
    cluster.add_worker()
    wait_until(lambda: list(out.glob("_receipts/0[013].*")), job)
    job.kill()
    job.communicate()
    assert not (out / "_SUCCESS").exists()

    assert classify(folder, out, scheduler=cluster.address)["files"]["skipped"] >= 1
    assert_same(pq.read_table(out), big_labelled[:70_010])
    assert names_in(out) == ["00.parquet", "01.parquet", "02.parquet", "03.parquet", "_SUCCESS"]
    assert cluster.jobs() == []


def test_a_worker_that_is_asked_to_stop_hands_its_file_on(tmp_path, cluster, tiny_model, parts, big_labelled):
    cluster.staff(1)
    out = tmp_path / "out"
    job = start_cli("classify", parts(30_000), out, "--model", tiny_model, "--scheduler", cluster.address)
    wait_until(lambda: size(out / ".00.parquet.journal"), job)
    cluster.workers[0].terminate()
    cluster.workers.pop().wait()
    cluster.add_worker()
    errors = job.communicate(timeout=300)[1]
    assert job.returncode == 0, errors
    assert_same(pq.read_table(out), big_labelled[:30_000])


def test_a_local_cluster_stays_on_loopback_and_leaves_no_process(tmp_path, tiny_model, parts, big_labelled):
    out = tmp_path / "out"
    job = start_cli(
        "classify", parts(10, 20_000), out, "--model", tiny_model, "--scheduler", "local", "--workers", 1
    )
    wait_until(lambda: size(out / ".01.parquet.journal"), job)
    children = psutil.Process(job.pid).children(recursive=True)
    sockets = [
        found for process in [psutil.Process(job.pid), *children] for found in process.net_connections()
    ]
    errors = job.communicate(timeout=300)[1]

    assert job.returncode == 0 and "Traceback" not in errors
    assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}
    assert_same(pq.read_table(out), big_labelled[:20_010])
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(children, timeout=3)[1])


def test_losing_the_scheduler_ends_the_job_and_keeps_its_work(tmp_path, cluster, classify, big):
    """The last test of the shared cluster."""
    cluster.staff(1)
    output = tmp_path / "out.parquet"
    with pytest.raises(DeviceError, match=r"scheduler at .* is gone"):
        classify(big, output, scheduler=cluster.address, progress=lambda *_: cluster.scheduler.kill())
    assert names_in(tmp_path) == [".out.parquet.journal"]
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
        pytest.raises(DeviceError, match="answers"),
    ):
        classify(big, output, scheduler=cluster.address)


def test_the_cluster_script_runs_a_job_and_ends_though_its_workers_hang_on_exit(tmp_path, tiny_model, parts):
    preload = tmp_path / "hang.py"
    preload.write_text("import atexit, time\natexit.register(time.sleep, 120)\n")
    environment = os.environ | {
        "PATH": SCRIPT_PATH,
        "DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(preload)]),
    }
    script = Path(__file__).parents[2] / "jobs" / "cluster.sh"
    command = [script, parts(5, 6), tmp_path / "out", "--model", tiny_model]
    subprocess.run(command, env=environment, check=True, timeout=100)
    assert len(pq.read_table(tmp_path / "out")) == 11
