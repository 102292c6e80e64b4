"""Sessions and jobs on a GPU: graphs, memory, arrays that are there already, and distrust."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backends.cuda.models import STRICT, dense, on_gpu, relative_error, transformer
from backends.cuda.simulated_cudnn import Engine, Graph
from backends.cuda.simulated_cupy import Array
from plan.support import Case, assert_same, unoptimised
from typer.testing import CliRunner

import shoal
from shoal.backends.cuda import expressions, program

pytestmark = pytest.mark.filterwarnings(STRICT)
CASE, MODEL = dense()


def check(session, feed, model=MODEL):
    assert_same(session.run(None, feed), unoptimised(model).run(None, feed))


def test_a_graph_serves_a_range_of_rows_and_few_are_kept(gpu, monkeypatch):
    monkeypatch.setattr(program, "MOST_GRAPHS", 3)
    session = on_gpu(MODEL)
    for rows in (17, 20, 18, 1, 1, 70, 2, 3, 19, 19, 1):
        check(session, {"x0": np.random.default_rng(rows).standard_normal((rows, 16), "f")})
    graphs = [
        line.split(",")[0].split()[-1]
        for line in session.explain().splitlines()
        if "CUDA graph" in line
    ]
    assert graphs == ["n=3", "n=20", "n=1"]


def test_a_repeated_call_is_one_graph_launch(simulated):
    session = on_gpu(MODEL)
    for _ in range(4):
        check(session, CASE.feed(n=2))
    assert simulated.cupy.graph_launches == 3


def test_what_cannot_be_captured_runs_step_by_step(simulated):
    simulated.cudnn.engines = [Engine(1, fault="eager")]
    session = on_gpu(MODEL)
    for _ in range(6):
        check(session, CASE.feed(n=2))
    assert "capture fails" in session.explain()


def test_an_engine_that_crashes_is_named(simulated):
    simulated.cudnn.engines = [Engine(14, fault="crashes")]
    with pytest.raises(shoal.ShoalError, match=r"(?s)engine 14 for a conv.*SHOAL_CUDNN_DENYLIST"):
        on_gpu(MODEL).run(None, CASE.feed(n=2))


def test_a_cudnn_that_does_not_start_is_an_error(simulated):
    def refuse():
        raise RuntimeError("CUDNN_STATUS_NOT_INITIALIZED")

    simulated.cudnn.create_handle = refuse
    with pytest.raises(shoal.ShoalError, match=r"CUDA failed.*NOT_INITIALIZED"):
        on_gpu(MODEL)


def test_other_gpus_are_left_as_they_were(simulated):
    simulated.card, runtime = replace(simulated.card, number=1), simulated.cupy.cuda.runtime
    session = on_gpu(MODEL)
    check(session, CASE.feed(n=2))
    assert simulated.cupy.contexts == {1}
    runtime.setDevice(0)
    check(session, CASE.feed(n=2))
    assert runtime.getDevice() == 0


def test_new_sizes_soon_stop_waiting_for_cudnn(simulated):
    session = on_gpu(MODEL)
    for rows in range(1, 9):
        check(session, CASE.feed(n=rows))
    assert simulated.cudnn.built == program.MOST_UNTUNED_RANGES


def test_a_size_in_much_use_gets_cudnn_after_all(simulated, monkeypatch):
    monkeypatch.setattr(program, "MOST_UNTUNED_RANGES", 0)
    monkeypatch.setattr(program, "PATIENCE_SECONDS", 1e-9)
    session = on_gpu(MODEL)
    for built in (0, 0, 0, 1, 1, 1, 1):
        check(session, CASE.feed(n=2))
        assert simulated.cudnn.built == built


def test_explain_says_why_cudnn_is_not_used(simulated):
    simulated.cudnn.engines = [Engine(1, fault="wrong")]
    session = on_gpu(MODEL)
    check(session, CASE.feed(n=2))
    assert "generated, since cuDNN failed: relative error" in session.explain()


def test_arrays_come_from_the_gpu_and_stay_there(gpu):
    session, feed = on_gpu(MODEL), CASE.feed(n=3)
    resident, expected = {"x0": gpu.cupy.asarray(feed["x0"])}, session.run(None, feed)
    assert_same(session.run(None, resident), expected)
    for given in (feed, resident):
        (y,) = session.run(None, given, keep_on_device=True)
        session.run(None, {"x0": -feed["x0"]})
        assert y.__dlpack_device__() == (2, 0)
        assert_same([y.get()], expected)
    assert_same(session.run(None, {"x0": resident["x0"][::2]}), [expected[0][::2]])
    assert session.run(None, {"x0": resident["x0"][:0]})[0].shape == (0, 24)
    with pytest.raises(shoal.ShoalError, match="is float64"):
        session.run(None, {"x0": gpu.cupy.asarray(np.ones((1, 16)))})


def test_bound_buffers_are_read_and_written_on_the_gpu(gpu):
    session, feed = on_gpu(MODEL), CASE.feed(n=3)
    x, y = gpu.cupy.asarray(feed["x0"]), gpu.cupy.empty((3, 24), "float32")
    binding, expected = session.io_binding(), unoptimised(MODEL).run(None, feed)
    binding.bind_input("x0", "cuda", 0, np.float32, x.shape, x.data.ptr)
    binding.bind_output("y0", "cuda", 0, np.float32, y.shape, y.data.ptr)
    session.run_with_iobinding(binding)
    assert_same([y.get()], expected)
    assert_same(binding.copy_outputs_to_cpu(), expected)
    binding.bind_output("y0", "cuda")
    session.run_with_iobinding(binding)
    assert_same([binding.get_outputs()[0].numpy()], expected)
    assert "CUDA graph for" in session.explain() and "left the plan" not in session.explain()


def test_a_binding_that_only_ort_can_read_runs_on_the_cpu_aloud(simulated):
    session = on_gpu(MODEL)
    binding = session._ort_session().io_binding()
    binding.bind_cpu_input("x0", CASE.feed(n=1)["x0"])
    binding.bind_output("y0")
    with pytest.warns(UserWarning, match="runs on the CPU"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("error", [TypeError, KeyError])
@pytest.mark.parametrize("place", ["check_support", "build_plan_at_index", "serialize"])
def test_any_error_of_the_frontend_is_survived(simulated, monkeypatch, place, error):
    def fail(*_, **__):
        raise error("in its planner")

    monkeypatch.setattr(Graph, place, fail, raising=False)
    session = on_gpu(MODEL)
    check(session, CASE.feed(n=2))
    assert ("in its planner" in session.explain()) == (place != "serialize")


def test_arrays_on_the_wrong_device_are_refused(simulated):
    with pytest.raises(shoal.ShoalError, match="on CUDA device 1, not 0"):
        on_gpu(MODEL).run(None, {"x0": Array(np.ones((1, 16), "f"), device=1)})
    with pytest.raises(shoal.ShoalError, match="needs a session on a CUDA device"):
        shoal.InferenceSession(MODEL).run(None, CASE.feed(n=1), keep_on_device=True)


def test_a_bad_index_is_an_error_that_leaves_no_trace(gpu):
    c, model = transformer()
    session, feed = on_gpu(model), c.feed(n=10, s=2)
    check(session, feed, model)
    feed["x0"][9, 1] = 20
    with pytest.raises(shoal.ShoalError, match="index 20 is out of range"):
        session.run(None, feed)
    check(session, c.feed(n=9, s=2), model)


def test_nan_survives_a_fused_relu(gpu):
    session, feed = on_gpu(MODEL, tolerance=1e-2), CASE.feed(n=8)
    session.tune([feed], 0.001)
    session.run(None, feed)
    feed["x0"][3, 0] = np.nan
    assert np.isnan(session.run(None, feed)[0]).all(1).tolist() == [i == 3 for i in range(8)]


def test_values_past_float16_are_redone_in_float32(gpu):
    session, feed = on_gpu(MODEL, tolerance=1e-2), CASE.feed(n=8)
    session.tune([feed], 600)
    assert "1 layer in float16" in session.explain()
    session.run(None, feed)
    large = {"x0": feed["x0"] * 1e6}
    (expected,) = unoptimised(MODEL).run(None, large)
    assert relative_error(session.run(None, large)[0], expected) < 1e-5
    assert relative_error(session.run(None, large, keep_on_device=True)[0].get(), expected) < 1e-5


@pytest.mark.long
def test_attention_with_every_key_masked_is_redone_in_float32(gpu):
    c, model = transformer()
    session, feed = on_gpu(model, tolerance=1e-2), c.feed(n=4, s=16)
    session.tune([feed], 20)
    assert '"graph": "attention"' in session.explain()
    for row, least, most in ((np.arange(16) == 15, 1e-5, 1e-2), (0, 0, 1e-5)):
        feed["x1"][2] = row
        (expected,) = unoptimised(model).run(None, feed)
        assert least <= relative_error(session.run(None, feed)[0], expected) < most


def test_a_tight_tolerance_rules_float16_out(simulated):
    session = on_gpu(MODEL, tolerance=1e-5)
    session.tune([CASE.feed(n=8)], 600)
    assert "1 layer in tf32" in session.explain()  # Which the simulated engine does not round to.


def test_a_wrong_kernel_is_caught_by_the_cpu(gpu, monkeypatch):
    monkeypatch.setitem(expressions._OF_ANY, "add", "{0} - {1}")
    session = on_gpu(MODEL)
    with pytest.warns(RuntimeWarning, match="CUDA's answer differs.*on the CPU"):
        check(session, CASE.feed(n=5))
    check(session, CASE.feed(n=5))
    assert "not in use" in session.explain()


def test_what_has_no_kernel_runs_on_the_cpu_and_says_so(gpu, monkeypatch):
    c = Case()
    x = c.Relu(c.Add(c.MatMul(c.given("n", 16), c.normal(16, 24)), c.normal(24)))
    model = c.giving(c.Hardmax(x), x)
    session, feed = on_gpu(model), c.feed(n=3)
    session.tune([feed], 600)
    assert_same(
        session.run(None, {"x0": gpu.cupy.asarray(feed["x0"])}), unoptimised(model).run(None, feed)
    )
    assert "region 0, on the GPU" in session.explain()
    assert "region 1, on the CPU: ONNX Runtime" in session.explain()
    monkeypatch.delitem(expressions._OF_ANY, "max")
    with pytest.warns(RuntimeWarning, match="no part of the model runs on CUDA.*no GPU kernel"):
        session = on_gpu(MODEL)
    check(session, CASE.feed(n=2))


def test_the_batch_shrinks_when_memory_runs_out(simulated):
    simulated.cupy.room = 0
    with pytest.raises(shoal.ShoalError, match="not enough CUDA memory"):
        on_gpu(MODEL)
    simulated.cupy.room = 1 << 20
    session = on_gpu(MODEL)
    simulated.cupy.room = simulated.cupy.used + 100
    with pytest.raises(shoal.ShoalError, match="not enough CUDA memory"):
        session.run(None, CASE.feed(n=1))
    simulated.cupy.room += 4000
    simulated.cupy.idle = 4000
    check(session, CASE.feed(n=101))


@pytest.mark.parametrize("tolerance", [None, 1e-2])
def test_a_job(gpu, tmp_path, tolerance):
    from shoal.cli import app

    feed = CASE.feed(n=40)
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    pq.write_table(pa.table({"x0": list(feed["x0"])}), tmp_path / "in.parquet")
    model, data, out = (
        str(tmp_path / name) for name in ("model.onnx", "in.parquet", "out.parquet")
    )
    flags = ["--device", "cuda", *["--tolerance", str(tolerance)] * bool(tolerance)]
    result = CliRunner().invoke(app, ["run", model, data, "-o", out, *flags])
    assert result.exit_code == 0, result.exception
    (expected,) = unoptimised(MODEL).run(None, feed)
    error = relative_error(np.array(pq.read_table(out)["y0"].to_pylist()), expected)
    assert (1e-5 if tolerance else -1) < error < (tolerance or 1e-5)


def test_the_cpu_imports_nothing_of_cudas():
    code = "import sys, shoal.session.inference, shoal.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "shoal.runtime.engine" in modules
    assert not [name for name in modules if "cuda" in name or "gpu" in name]
