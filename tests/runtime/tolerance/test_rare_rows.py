"""Every row keeps the tolerance, though tuning saw none like it."""

import numpy as np
import pytest
from encoders import Builder, on_ort
from runtime.tolerance.odd_rows import FAMILY, member, odd, ordinary

import shoal
from shoal.backends.cpu.kernels.products.number_formats import ARITHMETICS
from shoal.runtime.engine import Engine
from shoal.runtime.tuning.tuner import Tuner

pytestmark = pytest.mark.usefixtures("narrower_is_faster")

TOLERANCES = {"int16": 2e-3, "bfloat16": 3e-2, "int8": 0.15}
REAL_TUNING = Tuner.tune


@pytest.fixture
def tuned(monkeypatch):
    def tune(name, arithmetic, threads=1, seed=0):
        formats = [ARITHMETICS[arithmetic]]
        monkeypatch.setattr("shoal.runtime.tolerance.calibration.narrow_formats", lambda _: formats)
        engine = Engine(member(name, seed), tolerance=TOLERANCES[arithmetic], threads=threads)
        engine.tune([{"x": ordinary(name, 24 if FAMILY[name][1] else 600)}], 600)
        assert f"layers in {arithmetic}" in engine.explain()
        return engine

    return tune


def errors(actual, exact):
    """Each row's, beside its own size however few its values."""
    actual, exact = (x.reshape(len(x), -1).astype(float) for x in (actual, exact))
    return np.linalg.norm(actual - exact, axis=1) / np.linalg.norm(exact, axis=1)


@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [
        *((name, "int16") for name in FAMILY),
        *((name, each) for name in ("relu", "tokens", "winograd") for each in ("int8", "bfloat16")),
    ],
)
@pytest.mark.long
def test_odd_rows_keep_the_tolerance(tuned, name, arithmetic):
    engine, usual, rare = tuned(name, arithmetic), ordinary(name, 100, seed=1), odd(name)
    x = np.concatenate([usual, rare])
    (exact,) = on_ort(member(name), {"x": x})
    assert errors(engine.run({"x": x})[0], exact).max() <= engine.tolerance
    # Alone, each call but the first two is replayed.
    singly = np.concatenate([engine.run({"x": row[None]})[0] for row in x])
    assert errors(singly, exact).max() <= engine.tolerance
    assert np.mean(errors(singly, exact)[: len(usual)] > 1e-5) > 0.9


@pytest.mark.parametrize("name", ["relu", "partly compiled", "winograd"])
def test_a_row_does_not_depend_on_its_neighbours(tuned, name):
    engine, usual, rare = tuned(name, "int16", threads=3), ordinary(name, 801, seed=1), odd(name)
    rare[0] = np.nan
    (together,) = engine.run({"x": np.concatenate([rare, usual])})
    np.testing.assert_array_equal(together[len(rare) :], engine.run({"x": usual})[0])
    singly = np.concatenate([engine.run({"x": row[None]})[0] for row in rare])
    np.testing.assert_array_equal(together[: len(rare)], singly)


def test_rows_that_may_mix_are_redone_together(tuned):
    engine, x = tuned("mixing", "int16"), ordinary("mixing", 50, seed=1)
    x[7, 2:4] = 300
    (y,) = engine.run({"x": x})
    np.testing.assert_array_equal(y, Engine(member("mixing")).run({"x": x})[0])


def test_a_large_feature_with_tiny_weights_costs_no_redoing(tuned):
    engine, x = tuned("relu", "int8"), ordinary("relu", 200, seed=1)
    x[::2, 1:] /= 1000
    x[1::2, 1] = 1e6
    (y,) = next(engine.run_batches([{"x": x}]))
    assert errors(y, on_ort(member("relu"), {"x": x})[0]).max() <= engine.tolerance
    assert engine.report.rows_redone < 5


def test_rare_rows_among_the_samples_do_not_cost_the_gain(monkeypatch):
    monkeypatch.setattr(Tuner, "tune", REAL_TUNING)
    monkeypatch.setattr(Tuner, "_search", lambda _, program, *rest: (program.choices, []))
    monkeypatch.setattr("shoal.runtime.tuning.tuner._CONTEST_SECONDS", 0.01)
    x = ordinary("relu", 2000)
    x[::333, 2:4] = 300
    session = shoal.InferenceSession(member("relu", 1), tolerance=2e-3, threads=1)
    session.tune([{"x": x}], 600)
    assert "3 layers in int16" in session.explain()
    assert (
        errors(session.run(None, {"x": x})[0], on_ort(member("relu", 1), {"x": x})[0]).max() < 2e-3
    )


@pytest.mark.parametrize("element", [1, 10], ids=["float32", "float16"])
def test_an_output_that_cancels_after_the_last_narrowed_layer(tmp_path, element):
    b = Builder()
    weights, centre = b.normal(32, 32), b.random.standard_normal(32)
    last = b.normal(32, 8)
    y = b.MatMul(b.Tanh(b.MatMul(b.input("x", ["rows", 32]), weights)), last)
    model = b.model(y=b.Cast(b.Sub(y, np.tanh(centre @ weights) @ last), to=element))
    x = b.random.standard_normal((500, 32), np.float32)
    engine = Engine(model, tolerance=1e-2, threads=1, cache_dir=tmp_path)
    engine.tune([{"x": x}], 600)
    assert "1 layer in int16" in engine.explain()
    x[:50] = centre + x[:50] * np.geomspace(1, 1e-3, 50)[:, None]
    assert errors(engine.run({"x": x})[0], on_ort(model, {"x": x})[0]).max() <= 1e-2


@pytest.mark.parametrize(("lines", "norm"), [((), "layer"), ((5,), "layer"), ((), "length")])
@pytest.mark.long
def test_a_norm_magnifies_what_an_activation_all_but_cancelled(tmp_path, lines, norm):
    b = Builder()
    weights, centre = b.normal(32, 32), b.random.standard_normal(32)
    y = b.Tanh(b.MatMul(b.input("x", ["rows", *lines, 32]), weights))
    y = b.Sub(y, np.tanh(centre @ weights))
    if norm == "layer":
        y = b.LayerNormalization(y, np.ones(32), epsilon=1e-12)
    else:
        y = b.Div(y, b.Max(b.ReduceL2(y, [-1]), 1e-12))
    model = b.model(y=b.MatMul(y, b.normal(32, 32)))
    x = b.random.standard_normal((300, *lines, 32), np.float32)
    engine = Engine(model, tolerance=1e-2, threads=1, cache_dir=tmp_path)
    engine.tune([{"x": x}], 600)
    assert "2 layers in int16" in engine.explain()
    first = x.reshape(300, -1, 32)[:50, 0]
    first[:] = centre + first * np.geomspace(1, 1e-3, 50)[:, None]
    found = errors(engine.run({"x": x})[0], on_ort(model, {"x": x})[0])
    assert found.max() <= 1e-2 and found[50:].min() > 1e-5
