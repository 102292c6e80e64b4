"""Jobs whose shards are real processes, or real actors."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pytest
from encoders import assert_close, on_ort
from group.teams import eventually
from ray_cluster import loopback_cluster
from sharding import layers

import shoal
from shoal.loader import open_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MLP = layers.mlp(7, 12, 6)
FEED = layers.feed_for(MLP)
[EXPECTED] = on_ort(MLP, FEED)


def shards_of(parent):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if path.read_bytes().endswith(b"shoal.sharding.shard:Shard\0%d\0" % parent):
                found.append(int(path.parent.name))
        except OSError:
            continue
    return sorted(found)


def engine_for(model, **options):
    return closing(open_model(model, threads=1, **options))


def assert_runs(engine):
    results = list(engine.run_batches([FEED] * 3))
    assert len(results) == 3
    for [y] in results:
        assert_close(y, EXPECTED)


def test_a_job_gives_every_row_and_rejects_an_index_out_of_range(tmp_path):
    b = layers.Builder()
    ids = b.input("ids", ["n"], onnx.TensorProto.INT64)
    model = b.model(y=b.Gather(table := b.normal(7, 6), ids))
    data = pa.table({"ids": [0, 6, 7, 3]})
    result = shoal.run(model.SerializeToString(), data, shards=2, rejects=tmp_path / "bad.csv")
    first, second, rejected, last = result["y"].to_pylist()
    np.testing.assert_allclose([first, second, last], table[[0, 6, 3]], rtol=1e-6)
    assert rejected is None and "out of range" in (tmp_path / "bad.csv").read_text()


def test_a_job_outlives_shards_that_are_frozen_or_killed(monkeypatch):
    monkeypatch.setattr("shoal.cluster.process._FROZEN_SECONDS", 0)
    others = set(shards_of(os.getpid()))
    with engine_for(MLP, shards=2, tolerance=1e-2) as engine:
        assert "stays exact" in engine.report.notes.pop() and not engine.info.proofs["y"].mixes_rows
        assert_runs(engine)
        senior, junior = sorted(set(shards_of(os.getpid())) - others)
        os.kill(senior, signal.SIGSTOP)
        assert_runs(engine)
        assert (
            "was frozen; going on with the model divided among 1 shard" in engine.report.notes.pop()
        )
        # A job asks about tuning while a batch is under way.
        batches = engine.run_batches([FEED] * 2)
        next(batches)
        os.kill(junior, signal.SIGKILL)
        engine.is_tuned(FEED)
        assert_close(next(batches)[0], EXPECTED)
        assert (
            "the last shard was killed by SIGKILL; starting 2 new shards"
            in engine.report.notes.pop()
        )
        engine.tune([FEED], 0)
        assert not engine.is_tuned(FEED) and not engine.report.notes
    assert set(shards_of(os.getpid())) <= others


def test_shards_that_always_die_are_given_up(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    message = "lost 5 times in a row.*exited with status 1"
    with engine_for(MLP, shards=2) as engine, pytest.raises(shoal.ShoalError, match=message):
        assert_runs(engine)


def test_no_shard_outlives_a_killed_job_even_if_it_is_frozen(tmp_path):
    onnx.save(MLP, tmp_path / "m.onnx")
    program = """if True:
        import sys, numpy
        from shoal.loader import open_model
        engine = open_model(sys.argv[1], shards=2)
        print(len(list(engine.run_batches([{"x": numpy.ones((1, 7), "f")}]))), flush=True)
        input()
    """
    command = [sys.executable, "-c", program, tmp_path / "m.onnx"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"1\n"
            frozen, _ = shards_of(job.pid)
            os.kill(frozen, signal.SIGSTOP)
        finally:
            job.kill()
    eventually(lambda: not shards_of(job.pid))


def test_a_model_that_cannot_be_split_is_refused_before_any_shard_starts():
    b = layers.Builder()
    model = b.model(y=b.Relu(b.input("x", ["n"])))
    with pytest.raises(shoal.ShoalError, match="cannot be split"):
        shoal.run(model, pa.table({"x": [1.0]}), shards=2)


@pytest.mark.long
def test_on_ray_the_shards_are_actors_that_are_sent_the_model_and_may_lose_a_node():
    with loopback_cluster(1) as cluster, engine_for(MLP, shards=2, ray=cluster.address) as engine:
        cluster.add_node()
        others = shards_of(os.getpid())
        assert_runs(engine)
        assert shards_of(os.getpid()) == others
        cluster.remove_node(cluster.nodes[1], graceful=True)
        assert_runs(engine)
        assert "divided among 1 shard" in engine.report.notes.pop()
