"""Real Rays, on loopback. Each start takes seconds, so each test asks a lot of its own."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from job.workers import faults
from job.workers.models import COLUMNS, check, eventually, processes_with, table
from ray_cluster import loopback_cluster

import shoal as library
from shoal.cluster.actor import actor_launcher
from shoal.cluster.messages import Message, error_in
from shoal.cluster.pool import ChildPool
from shoal.cluster.private_ray import environment
from shoal.cluster.ray_connection import connected

RUN = "run net.onnx in.parquet -o out.parquet --keep id"
ROWS = 200_000


@pytest.fixture(autouse=True)
def data(net):
    pq.write_table(table(ROWS), "in.parquet", row_group_size=20_000)


def actors(site):
    found = processes_with(f"SHOAL_TEST_FAULTS={site}")
    return [pid for pid, command in found.items() if "ShoalWorker" in command]


@pytest.mark.long
def test_a_cluster_that_loses_an_actor_and_a_node_and_gains_one(shoal, tmp_path_factory, parts_of):
    parts_of(20_000)
    site = tmp_path_factory.mktemp("site")
    # Ray's titles would overwrite the environment, by which the processes are found.
    variables = faults.environment(site) | {"SPT_NOENV": "1"}
    with environment(variables), loopback_cluster(1) as cluster, connected(cluster.address) as ray:
        second = cluster.add_node()
        faults.plan(site, kill=30_000, wait=110_000)
        with ThreadPoolExecutor(1) as pool, ExitStack() as waiting:
            waiting.callback(faults.plan, site)
            job = pool.submit(shoal, f"{RUN} --ray {cluster.address}")
            eventually(lambda: (site / "wait").exists() or job.done())
            eventually(lambda: len(actors(site)) == 2)
            cluster.remove_node(second)
            eventually(lambda: len(actors(site)) == 1)
            cluster.add_node()
            eventually(lambda: len(actors(site)) == 2)
            waiting.close()
            told = job.result()
        check("out.parquet", ROWS)
        assert told.count("died, or its node did") >= 1
        eventually(lambda: not actors(site))
        assert ray.is_initialized()
        assert not list(Path().glob(".*"))

        with closing(ChildPool()) as children:
            launch = actor_launcher(ray, "Absent", "absent:service")
            # A busy Ray may tell of a death before it knows why. A job then starts another, too.
            for _ in range(5):
                children.send(children.add(launch()), [Message("start")])
                [(_, refusal), *_] = children.events(60)
                if refusal.kind == "refused":
                    break
        assert "cannot run shoal: ModuleNotFoundError" in error_in(refusal).message

        import ray.data

        options = {"keep": "id", "bind": {"x": COLUMNS}}
        scored = ray.data.from_arrow(table(1000)).map_batches(
            library.Predictor,
            fn_constructor_args=[os.path.abspath("net.onnx")],
            fn_constructor_kwargs=options,
            compute=ray.data.ActorPoolStrategy(size=1),
            batch_size=300,
        )
        [found] = scored.iter_batches(batch_size=1000, batch_format="pyarrow")
        check(found.sort_by("id"), 1000)
    # Ray's agent on the node that was removed would look for the head for another minute.
    for pid, command in processes_with(f"SHOAL_TEST_FAULTS={site}").items():
        if "agent" in command.lower():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    eventually(lambda: not processes_with(f"SHOAL_TEST_FAULTS={site}"))


@pytest.mark.long
def test_a_private_ray_runs_a_job_and_ends_with_its_killed_driver(shoal, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    faults.plan(site, freeze=150_000)
    command = [sys.executable, "-m", "shoal", *RUN.split(), "--ray", "local", "--workers", "1"]
    variables = os.environ | faults.environment(site) | {"SPT_NOENV": "1"}
    with subprocess.Popen(command, env=variables) as driver:
        try:
            eventually(lambda: (site / "freeze").exists() or driver.poll())
            eventually(lambda: os.path.getsize(".out.parquet.checkpoint") > 100_000)
            frozen = Path("/proc", (site / "freeze").read_text(), "environ").read_bytes()
        finally:
            driver.send_signal(signal.SIGKILL)
    settings = dict(each.partition("=")[::2] for each in frozen.decode().split("\0"))
    assert (
        settings["RAY_USAGE_STATS_ENABLED"] == settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    )
    eventually(lambda: not processes_with(f"SHOAL_TEST_FAULTS={site}"))
    assert not os.path.exists(settings["HOME"])
    assert "resuming with" in shoal(RUN)
    check("out.parquet", ROWS)


def test_addresses_at_which_there_is_no_ray(shoal):
    assert "is not the address" in shoal(f"{RUN} --ray head", status=1)
    assert "is not the address" in shoal(f"{RUN} --ray=", status=1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        answering = threading.Thread(target=lambda: server.accept()[0].close())
        answering.start()
        assert "does not answer as Ray's head does" in shoal(f"{RUN} --ray {address}", status=1)
        answering.join()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "Connection refused" in shoal(f"{RUN} --ray {address}", status=1)
    assert not list(Path().glob(".*"))


def test_without_the_extra(shoal, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "extra `ray`" in shoal(f"{RUN} --ray local", status=1)


def test_a_ray_that_knows_no_tokens_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.51.2")
    with pytest.raises(library.ShoalError, match=r"Ray 2\.51\.2 is too old"), connected("local"):
        pass
