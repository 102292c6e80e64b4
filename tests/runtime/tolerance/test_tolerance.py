"""Narrower arithmetic within a tolerance. Timings are made up, so that speed decides nothing."""

import logging
import re

import numpy as np
import pyarrow as pa
import pytest
from encoders import Builder, encoder, on_ort, tokens

import shoal
from shoal.runtime.engine import Engine
from shoal.runtime.tolerance.precision import worst_error
from shoal.tuning.budgeting import affordable

WIDTH = 32


pytestmark = pytest.mark.usefixtures("narrower_is_faster")


def perceptron(seed=0):
    """Its first two features cancel, so a large value in both only drowns the others."""
    b = Builder(seed=seed)
    first = b.normal(WIDTH, WIDTH)
    first[1] = -first[0]
    x = b.MatMul(b.input("x", ["rows", WIDTH]), first)
    for _ in range(3):
        x = b.MatMul(b.Tanh(x), b.normal(WIDTH, WIDTH))
    return b.model(y=x)


def rows(count, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, WIDTH), np.float32)}


def error_of(session, model, feed):
    return worst_error(session.run(None, feed), on_ort(model, feed))


def tuned(model, feeds, tolerance, cache):
    session = shoal.InferenceSession(model, tolerance=tolerance, cache_dir=cache, threads=1)
    session.tune(feeds, 600)
    return session


@pytest.mark.parametrize(
    ("tolerance", "summary"),
    [(1e-6, "4 layers in float32"), (2e-3, "4 layers in int16"), (0.2, "4 layers in int8")],
)
@pytest.mark.long
def test_unseen_rows_stay_within_the_tolerance(tmp_path, tolerance, summary):
    model = perceptron()
    session = tuned(model, [rows(200)], tolerance, tmp_path)
    assert summary in session.explain() and "rows held out" in session.explain()
    assert error_of(session, model, rows(500, seed=1)) <= max(tolerance, 1e-5)


def test_layers_of_one_kernel_get_arithmetic_of_their_own(tmp_path):
    model = encoder(width=32)
    session = tuned(model, [tokens(8, 12)], 1.2e-2, tmp_path)
    assert "in int8" in session.explain() and "in int16" in session.explain()
    assert 1e-3 < error_of(session, model, tokens(20, 9)) <= 1.2e-2


def test_choices_serve_only_the_same_weights_and_tolerance(tmp_path):
    model, feed = perceptron(), rows(50)
    untuned = shoal.InferenceSession(model, tolerance=0.2, cache_dir=tmp_path)
    assert error_of(untuned, model, feed) < 1e-5 and "until it is tuned" in untuned.explain()
    first = tuned(model, [feed], 0.2, tmp_path)
    later = shoal.InferenceSession(model, tolerance=0.2, cache_dir=tmp_path)
    np.testing.assert_array_equal(later.run(None, feed), first.run(None, feed))
    assert error_of(later, model, feed) > 1e-3
    for other, tolerance in [(model, None), (model, 0), (model, 0.1), (perceptron(1), 0.2)]:
        session = shoal.InferenceSession(other, tolerance=tolerance, cache_dir=tmp_path)
        assert error_of(session, other, feed) < 1e-5


def test_rows_held_out_can_overrule_the_choice(tmp_path):
    model, feed = perceptron(), rows(40)
    feed["x"][1::2, :2] = 3000
    session = tuned(model, [feed], 2e-3, tmp_path)
    assert "3 layers in int16, 1 in float32" in session.explain()
    assert error_of(session, model, feed) <= 2e-3


def test_nan_and_infinity_come_out_as_without_a_tolerance(tmp_path):
    model, feed = perceptron(), rows(8)
    session = tuned(model, [feed], 2e-3, tmp_path)
    feed["x"][2, 5], feed["x"][4, 6], feed["x"][6] = np.nan, np.inf, 1e-30
    for _ in range(3):  # The third call would be replayed.
        (y,), (exact,) = session.run(None, feed), on_ort(model, feed)
        assert worst_error([y[2::2]], [exact[2::2]]) < 1e-5 < worst_error([y], [exact]) < 2e-3


def test_one_score_is_too_little_to_spend_the_tolerance_on(tmp_path):
    b = Builder(seed=4)
    x = b.Tanh(b.MatMul(b.input("x", ["rows", WIDTH]), b.normal(WIDTH, WIDTH)))
    model = b.model(y=b.MatMul(x, b.normal(WIDTH)))
    assert error_of(tuned(model, [rows(1)], 1e-2, tmp_path), model, rows(300, seed=1)) <= 1e-2


def test_rows_are_held_out_where_part_of_the_model_is_not_compiled(tmp_path):
    b = Builder()
    x = b.Asinh(b.MatMul(b.input("x", ["rows", WIDTH]), b.normal(WIDTH, WIDTH)))
    model = b.model(y=b.MatMul(x, b.normal(WIDTH, WIDTH)))
    session = tuned(model, [rows(40)], 2e-3, tmp_path)
    assert "2 layers in int16" in session.explain() and "held out: none" not in session.explain()
    assert error_of(session, model, rows(99, seed=1)) <= 2e-3


def test_a_check_that_left_the_plan_does_not_vouch_for_other_rows(tmp_path):
    model, x = perceptron(), rows(40)["x"]
    tuned(model, [rows(40)], 2e-3, tmp_path)
    x[30:, :2], x[-1, 2] = 300, np.inf
    engine = Engine(model, tolerance=2e-3, cache_dir=tmp_path, threads=1)
    y = np.concatenate([y for (y,) in engine.run_batches({"x": row[None]} for row in x)])
    assert worst_error([y], on_ort(model, {"x": x})) <= 2e-3


def test_a_model_with_only_labels_stays_exact(tmp_path):
    b = Builder()
    model = b.model(y=b.Less(b.MatMul(b.input("x", ["rows", WIDTH]), b.normal(WIDTH, 8)), 0.0))
    assert "1 layer in float32" in tuned(model, [rows(20)], 0.5, tmp_path).explain()


def test_the_cache_may_be_cleaned_before_tuning(tmp_path):
    model = perceptron()
    session = shoal.InferenceSession(model, tolerance=2e-3, cache_dir=tmp_path)
    for file in tmp_path.glob("*/*"):
        file.unlink()
    session.tune([rows(20)], 600)
    assert 1e-5 < error_of(session, model, rows(20)) <= 2e-3


@pytest.mark.parametrize("tolerance", [-1e-3, 1, float("nan"), "1e-2"])
def test_bad_tolerances(tolerance):
    with pytest.raises(shoal.ShoalError, match="tolerance"):
        shoal.InferenceSession(perceptron(), tolerance=tolerance)


def run_job(engine, x, size):
    feeds = ({"x": x[i : i + size]} for i in range(0, len(x), size))
    return np.concatenate([outputs[0] for outputs in engine.run_batches(feeds)])


@pytest.mark.parametrize(("size", "calm"), [(1, 70), (10, 333), (64, 1279)])
def test_drift_that_raises_no_doubt_is_caught_and_redone(tmp_path, monkeypatch, size, calm):
    model, x = perceptron(), rows(1280)["x"]
    x[calm:, :2] = 300
    monkeypatch.setattr(
        "shoal.runtime.tolerance.tolerance.doubts_of", lambda _, y, __: np.zeros(len(y["y"]))
    )
    engine = Engine(model, tolerance=2e-3, cache_dir=tmp_path, threads=2)
    assert 1e-5 < worst_error([run_job(engine, x, size)], on_ort(model, {"x": x})) <= 2e-3
    chosen, drifted = engine.report.notes
    assert "4 layers in int16" in chosen
    assert "drifted: a row's error" in drifted and "in float32" in drifted
    assert 1e-5 < engine.report.error_seen <= 2e-3 and engine.report.rows_redone


def test_a_job_chooses_again_when_doubtful_rows_become_common(tmp_path):
    model, x = perceptron(), rows(3000)["x"]
    x[400:, :2] = 300
    engine = Engine(model, tolerance=2e-3, cache_dir=tmp_path, threads=2)
    assert 1e-5 < worst_error([run_job(engine, x, 20)], on_ort(model, {"x": x})) <= 2e-3
    _, drifted = engine.report.notes
    assert "were doubtful" in drifted and "3 layers in int16, 1 in float32" in drifted
    assert 0 < engine.report.rows_redone < 500


def test_a_job_tells_of_the_rows_redone_and_of_the_error_seen(tmp_path, caplog):
    model, x = perceptron(), rows(40_000)["x"]
    x[1234::4000, :2] = 300
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH)})
    with caplog.at_level(logging.INFO, "shoal"):
        y = shoal.run(model, table, tolerance=3e-3, cache_dir=tmp_path)["y"]
    y = y.combine_chunks().flatten().to_numpy().reshape(x.shape)
    seen = float(re.search(r"largest error seen .* was (\S+),", caplog.text)[1])
    assert worst_error([y], on_ort(model, {"x": x})) <= min(3e-3, 2 * seen)
    assert "4 layers in int16" in caplog.text and "10 doubtful rows redone" in caplog.text


def test_the_allowance_goes_to_the_changes_that_save_most_for_their_error():
    errors, gains = {"a": 3, "b": 1, "c": 1, "d": 2}, {"a": 5.0, "b": 1.0, "c": 2.0, "d": 1.0}

    def together(changes):
        return np.hypot.reduce([errors[change] for change in changes])

    assert affordable(gains, together, errors.get, 1.5, np.inf) == ["c", "b"]
    assert len(affordable(gains, together, errors.get, 4, np.inf)) == 4
    assert affordable(gains, together, errors.get, 1.5, deadline=0) == []


def test_a_narrow_row_near_zero_is_judged_beside_the_others():
    exact = np.array([[1e-9], [1], [-1]])
    assert worst_error([exact + 1e-3], [exact]) < 2e-3
    wide = exact * np.ones(16)
    assert worst_error([wide + 1e-3], [wide]) > 1
    assert worst_error([exact * np.nan], [exact]) == np.inf
