"""The feeds that a job makes of columns, and what it has to prove for them."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from encoders import Builder
from onnx import TensorProto

from shoal.job import Job, run_job
from shoal.runtime.engine import Engine


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a model over columns, and gives its output, the shapes of its feeds and its notes."""
    # However busy the machine is, no feed counts as slow.
    monkeypatch.setattr("shoal.batching.feed_timer.FEED_SECONDS", 1e9)
    run_batches = Engine.run_batches

    def run(model, **columns):
        found = SimpleNamespace(shapes=[], notes=[])

        def seen(feed):
            found.shapes.append(next(iter(feed.values())).shape)
            return feed

        monkeypatch.setattr(
            Engine,
            "run_batches",
            lambda self, feeds, names: run_batches(self, map(seen, feeds), names),
        )
        path = tmp_path / "model.onnx"
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        pq.write_table(pa.table(columns), tmp_path / "in.parquet")
        job = Job(str(path), tmp_path / "in.parquet", tmp_path / "out.parquet")
        run_job(job, SimpleNamespace(note=found.notes.append, advance=lambda done, total: None))
        found.y = pq.read_table(job.output)["y"].to_pylist()
        return found

    return run


def largest(shape, element=TensorProto.FLOAT):
    """The place of each row's largest value. There is no kernel for Asinh."""
    b = Builder()
    x = b.Asinh(b.Cast(b.input("x", shape, element), to=TensorProto.FLOAT))
    return b.model(y=b.ArgMax(b.Flatten(x), axis=1, keepdims=0))


def test_narrow_rows_go_by_thousands_on_onnx_runtime(run):
    x = np.random.default_rng(0).random((2000, 3))
    found = run(largest(["n", 3]), x=x.tolist())
    assert (found.y, found.shapes, found.notes) == (x.argmax(1).tolist(), [(125, 3), (1875, 3)], [])


@pytest.mark.parametrize("shape", [["n", 3, 160, 160], ["n", 3, "height", "width"]])
@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.UINT8])
def test_images_go_a_few_at_a_time(run, shape, element):
    found = run(largest(shape, element), x=[np.zeros((3, 160, 160), int).tolist()] * 6)
    assert max(shape[0] for shape in found.shapes) <= 3


def test_images_of_different_sizes_get_feeds_of_their_own(run):
    x = [[[1, 2, 0], [0, 0, 0]], [[1, 2], [3, 0]], [[0, 0, 0], [0, 0, 1]]]
    found = run(largest(["n", "height", "width"]), x=x)
    assert (found.y, sorted(found.shapes)) == ([1, 2, 5], [(1, 2, 2), (2, 2, 3)])


def test_a_fixed_batch_is_filled_and_the_filler_dropped(run):
    x = np.random.default_rng(0).random((11, 3))
    found = run(largest([4, 3]), x=x.tolist())
    assert (found.y, found.shapes) == (x.argmax(1).tolist(), [(4, 3)] * 3)


def test_a_row_alone_may_lose_its_axis_to_a_squeeze(run):
    b = Builder()
    found = run(b.model(y=b.Squeeze(b.input("x", ["n", 1]))), x=[1.0, 2.0])
    assert found.y == [1, 2]
    assert "Squeeze" in found.notes[0]


IDS = [[3, 4, 9, 9], [5, 9, 9, 9], [9, 9, 1, 2], [6, 7, 9, 9], [9, 9, 9, 9]]
MASKS = [[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("make", "expected", "shapes"),
    [
        (
            lambda b, ids, mask: b.ReduceSum(b.Mul(ids, mask), [1], keepdims=0),
            [7, 5, 3, 13, 0],
            [(1, 1), (2, 2), (2, 4)],
        ),
        (lambda b, ids, mask: b.ReduceSum(ids, [1], keepdims=0), list(map(sum, IDS)), [(5, 4)]),
        (lambda b, ids, mask: b.Mul(ids, mask), np.multiply(IDS, MASKS).tolist(), [(5, 4)]),
    ],
    ids=["masked", "mask ignored", "a value for each position"],
)
def test_padding_in_the_data_is_trimmed_only_where_it_cannot_show(run, make, expected, shapes):
    b = Builder()
    names = (
        b.input(x, ["n", "length"], TensorProto.INT64) for x in ("input_ids", "attention_mask")
    )
    found = run(b.model(y=make(b, *names)), input_ids=IDS, attention_mask=MASKS)
    assert (found.y, sorted(found.shapes)) == (expected, shapes)


def test_a_model_in_onnx_runtime_s_own_format_goes_row_by_row(run, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(largest(["n", 2]).SerializeToString(), options)
    (tmp_path / "in.csv").write_text('x\n"[1,2]"\n"[2,1]"\n')
    job, notes = Job(str(tmp_path / "model.ort"), tmp_path / "in.csv", tmp_path / "o.csv"), []
    run_job(job, SimpleNamespace(note=notes.append, advance=lambda done, total: None))
    assert job.output.read_text().split() == ["y", "1", "0"]
    assert "one row at a time" in notes[0]


def test_a_warm_job_remembers_the_proof(run, tmp_path):
    run(largest(["n", 2]), x=[[1, 2]])
    script = (
        "import sys; from shoal.cli import invoke; "
        "assert invoke('run model.onnx in.parquet -o again.csv'.split()) == 0; "
        "assert 'onnx' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "one row at a time" not in done.stderr


@pytest.mark.parametrize("batch", [1, "n"])
def test_equal_rows_are_computed_once_unless_the_model_draws_random_numbers(run, batch):
    b = Builder()
    noisy = b.model(y=b.RandomUniformLike(b.input("x", [batch, 300], TensorProto.FLOAT)))
    x = [[1.0] * 300, [2.0] * 300] * 2
    assert len(set(map(tuple, run(noisy, x=x).y))) == 4
    b = Builder()
    centred = b.Sub(own := b.input("x", [batch, 300], TensorProto.FLOAT), b.ReduceMean(own))
    found = run(b.model(y=centred), x=x)
    assert (found.y, found.shapes) == ([[0] * 300] * 4, [(1, 300)] * 2)
