"""Real local workers, killed and frozen, and a driver that is."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from job.workers import faults
from job.workers.models import check, eventually, processes_with, table

from shoal.job.workers.liveness import Liveness

RUN = "run net.onnx in.parquet -o out.parquet --keep id"
ROWS = 200_000


@pytest.fixture(autouse=True)
def site(net, tmp_path_factory, monkeypatch):
    pq.write_table(table(ROWS), "in.parquet", row_group_size=20_000)
    folder = tmp_path_factory.mktemp("site")
    for name, value in faults.environment(folder).items():
        monkeypatch.setenv(name, value)
    yield folder
    eventually(lambda: not processes_with(f"SHOAL_TEST_FAULTS={folder}"))


def test_workers_that_are_killed_exit_or_freeze(shoal, site, parts_of):
    parts_of(20_000)
    faults.plan(site, kill=30_000, exit=110_000, freeze=190_000)
    told = shoal(f"{RUN} --workers 2")
    check("out.parquet", ROWS)
    assert "was killed by SIGKILL" in told
    assert "exited with status 0" in told
    assert " 2 lost" in told
    assert (site / "freeze").exists()
    assert not list(Path().glob(".*"))


def test_the_only_worker_is_replaced_when_it_freezes(shoal, site, monkeypatch):
    def silent(roster, now):
        frozen = (site / "freeze").exists() and f"process {(site / 'freeze').read_text()} "
        return [worker for worker in roster.ready if frozen and frozen in roster.name(worker)]

    monkeypatch.setattr(Liveness, "silent", silent)
    faults.plan(site, freeze=50_000)
    assert "stopped answering" in shoal(f"{RUN} --workers 1")
    check("out.parquet", ROWS)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda each: each.name)
def test_no_worker_outlives_its_driver_and_the_job_resumes(shoal, site, number):
    faults.plan(site, freeze=150_000)
    command = [sys.executable, "-m", "shoal", *RUN.split(), "--workers", "1"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        eventually((site / "freeze").exists)
        eventually(lambda: os.path.getsize(".out.parquet.checkpoint") > 100_000)
        driver.send_signal(number)
        assert b"Traceback" not in driver.stderr.read()
    eventually(lambda: not processes_with(f"SHOAL_TEST_FAULTS={site}"))
    assert "resuming with" in shoal(RUN)
    check("out.parquet", ROWS)
    assert not list(Path().glob(".*"))
