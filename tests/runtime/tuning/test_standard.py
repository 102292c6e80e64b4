"""Whose answer tuning takes for right, and what it leaves when it cannot finish."""

import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from encoders import Builder
from plan.support import assert_same, unoptimised

from shoal.backends.cpu.tuning.workload import RegionWorkload
from shoal.cli import invoke
from shoal.runtime.engine import Engine
from shoal.tuning.logs.reader import read_log
from shoal.tuning.whole_runs import compare_runs

X = {"x": np.random.default_rng(0).standard_normal((3, 3), np.float32)}


def false_norm():
    """Without `keepdims` the means are taken off along the other axis."""
    b = Builder(opset=17)
    x = b.input("x", [3, 3])
    centred = b.Sub(x, b.ReduceMean(x, axes=[-1], keepdims=0))
    variance = b.ReduceMean(b.Pow(centred, 2.0), axes=[-1], keepdims=0)
    y = b.Div(centred, b.Sqrt(b.Add(variance, 1e-5)))
    return b.model(y=b.Add(b.Mul(y, b.normal(3)), b.normal(3)))


def product():
    b = Builder()
    return b.model(y=b.MatMul(b.input("x", ["n", 64]), b.normal(64, 64)))


def rows(count):
    return {"x": np.ones((count, 64), np.float32)}


@pytest.mark.parametrize("is_known", [True, False])
def test_a_fault_of_orts_optimiser_overrules_nothing(tmp_path, monkeypatch, is_known):
    if not is_known:
        monkeypatch.setattr("shoal.analysis.workarounds.rewrites.to_turn_off", lambda model: [])
    model = false_norm()
    first = Engine(model, cache_dir=tmp_path, threads=1)
    ours, theirs, *_ = first.tune([X], 5)[-1].results
    assert (ours.failure, theirs.failure) == (None, None if is_known else "wrong_result")
    expected = unoptimised(model).run(None, X)
    for engine in (first, Engine(model, cache_dir=tmp_path, threads=1)):
        assert engine.plan.regions
        assert_same(engine.run(X), expected)
        assert_same(engine.fallback.with_edges.plain().run(None, X), expected)


def pool(before="Identity"):
    b = Builder()
    x = getattr(b, before)(b.input("x", [1, 1, 2, 2]))
    return b.model(y=b.MaxPool(x, kernel_shape=[2, 2], pads=[1, 1, 0, 0]))


@pytest.mark.parametrize(("before", "odd"), [("Relu", np.nan), ("Neg", np.inf), ("Log", 0)])
def test_what_ort_makes_of_nan_and_infinity_overrules_nothing(tmp_path, before, odd):
    model, feed = pool(before), {"x": np.array([[[[odd, 1], [2, 3]]]], np.float32)}
    first = Engine(model, cache_dir=tmp_path, threads=1)
    (untuned,) = first.run(feed)
    assert not np.isfinite(untuned[0, 0, 0, 0])
    assert first.tune([feed], 5)
    for engine in (first, Engine(model, cache_dir=tmp_path, threads=1)):
        np.testing.assert_array_equal(engine.run(feed)[0], untuned)


@pytest.fixture
def ort_is_fastest(monkeypatch):
    def judged(contenders, *arguments, **options):
        return compare_runs(contenders, *arguments, **options)[0], int(contenders[1].may_win)

    monkeypatch.setattr("shoal.runtime.tuning.tuner.compare_runs", judged)


def test_a_finite_sample_wins_ort_no_pool(tmp_path, ort_is_fastest):
    engine = Engine(pool(), cache_dir=tmp_path, threads=1)
    engine.tune([{"x": np.ones((1, 1, 2, 2), np.float32)}], 5)
    assert (engine.run({"x": np.full((1, 1, 2, 2), -np.inf, np.float32)})[0] == -np.inf).all()


def test_a_win_of_orts_serves_no_long_sum(tmp_path, ort_is_fastest):
    b = Builder()
    model = b.model(y=b.ReduceSum(b.input("x", ["n", "terms"]), [1]))
    engine = Engine(model, cache_dir=tmp_path, threads=1)
    short, long = ({"x": np.ones((n, 50_000 // n), np.float32)} for n in (100, 1))
    engine.tune([short], 5)
    assert engine.runner.execution_for(short) is None
    assert engine.runner.execution_for(long) is not None


@pytest.mark.parametrize("operator", ["MatMul", "Conv"])
def test_where_ort_wins_it_folds_no_scale_whose_rounding_shows(tmp_path, ort_is_fastest, operator):
    b, random = Builder(), np.random.default_rng(0)
    if operator == "MatMul":
        shape = (512, 16)
        y = b.Div(b.MatMul(b.input("x", shape), np.ones((16, 4))), 41.0)
    else:
        shape = (1, 16, 24, 24)
        y = b.Mul(b.Conv(b.input("x", shape), np.ones((4, 16, 3, 3))), 0.1)
    model = b.model(y=b.Floor(y))
    engine = Engine(model, cache_dir=tmp_path, threads=1)
    engine.tune([{"x": random.standard_normal(shape, np.float32)}], 5)
    feed = {"x": random.integers(0, 6, shape).astype(np.float32)}
    assert engine.runner.execution_for(feed) is None
    np.testing.assert_array_equal(engine.run(feed)[0], unoptimised(model).run(None, feed)[0])


def test_bench_checks_against_the_standard_and_times_the_optimiser(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("shoal.tuning.turns._TURN_SECONDS", 0.001)
    monkeypatch.setattr("shoal.tuning.turns._REST_SECONDS", 0)
    onnx.save(false_norm(), tmp_path / "m.onnx")
    assert invoke(["bench", str(tmp_path / "m.onnx")]) == 0
    assert "as it runs by itself, with another answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("place", "error"),
    [
        (
            "shoal.backends.ort.unpatched_session",
            RuntimeError("during initialization: std::bad_alloc"),
        ),
        ("shoal.backends.ort.own_options", ImportError("failed to map segment from shared object")),
    ],
)
def test_ort_is_passed_over_where_it_does_not_fit(tmp_path, monkeypatch, place, error):
    engine = Engine(product(), cache_dir=tmp_path, threads=1)

    def no_room(*_, **__):
        raise error

    monkeypatch.setattr(place, no_room)
    theirs = engine.tune([rows(1)], 20)[-1].results[1]
    assert (theirs.failure, theirs.message) == ("disqualified", "out of memory")
    assert engine.is_tuned(rows(1))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_under_a_memory_limit_the_samples_that_fit_are_tuned(tmp_path):
    b = Builder()
    onnx.save(b.model(y=b.MatMul(b.input("x", ["n", 1]), b.normal(1, 4096))), tmp_path / "m.onnx")
    program = """if True:
        import resource, numpy as np, shoal
        session = shoal.InferenceSession("m.onnx", threads=1, cache_dir="cache")
        small, large = ({"x": np.ones((n, 1), "f")} for n in (1, 1 << 20))
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        try:
            session.tune([small, large], 20)
        except shoal.ShoalError as error:
            print(error.message, session._engine.is_tuned(small), session.run(None, small)[0].shape)
    """
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "there is not enough memory to finish tuning True (1, 4096)\n", (
        done.stderr
    )


def test_a_job_goes_on_without_the_memory_to_tune(tmp_path, monkeypatch):
    from shoal.job.stream import tune

    def no_room(*_):
        raise MemoryError

    monkeypatch.setattr(RegionWorkload, "_memory", no_room)
    notes = []
    tune(Engine(product(), cache_dir=tmp_path, threads=1), [rows(4)], 10, notes.append)
    assert notes[-1] == "going on untuned: there is not enough memory to finish tuning"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_log_of_what_was_done(tmp_path, number):
    onnx.save(product(), tmp_path / "m.onnx")
    program = f"""if True:
        import os, signal, sys, shoal.cli, shoal.tuning.search as search
        signal.signal(signal.SIGINT, signal.default_int_handler)
        search._in_turns = lambda *_: os.kill(os.getpid(), {int(number)})
        sys.exit(shoal.cli.main())
    """
    line = [sys.executable, "-c", program, "tune", "m.onnx", "--log", "log.pb", "--threads", "1"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 128 + number, done.stderr
    (record,) = read_log(tmp_path / "log.pb").records
    assert record.winner is None and len(record.results) == 2 and record.results[0].seconds
