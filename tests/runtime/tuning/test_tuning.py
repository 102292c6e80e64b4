"""Tuning real kernels, some of them broken on purpose."""

import numpy as np
import pytest
from encoders import Builder, assert_close, encoder, on_ort, tokens

import shoal
from shoal.backends.cpu import kernels
from shoal.ir import steps
from shoal.runtime.engine import Engine
from shoal.tuning.logs.records import Result
from shoal.tuning.whole_runs import compare_runs


def product(seed=0):
    b = Builder(seed=seed)
    model = b.model(y=b.MatMul(b.input("x", ["rows", 64]), b.normal(64, 64)))
    return model, {"x": b.random.standard_normal((300, 64), "float32")}


def break_kernels(monkeypatch, faults):
    """`faults` maps a candidate's position to what it does after its real work."""
    real = kernels._KERNELS[steps.Linear]

    def broken(k, op, config):
        real(k, op, config)
        if fault := faults.get(kernels.candidates(op, k.cpu).index(config)):
            fault(k, op)

    monkeypatch.setitem(kernels._KERNELS, steps.Linear, broken)
    monkeypatch.setattr(
        kernels, "distinct_candidates", lambda op, cpu, *_: kernels.candidates(op, cpu)[:6]
    )


def writes(access, offset):
    def fault(k, op):
        k.pointer(getattr(op, access))[offset] = 1e3

    return fault


def test_broken_candidates_are_recorded_and_never_win(tmp_path, monkeypatch):
    faults = {
        1: writes("out", 0),
        2: writes("out", 300 * 64),
        3: writes("a", 0),
        4: lambda k, op: k.statement("not LLVM"),
    }
    break_kernels(monkeypatch, faults)
    model, feed = product()
    engine = Engine(model, cache_dir=tmp_path, threads=1)
    record, whole = engine.tune([feed], 60)
    failures = [None, "wrong_result", "redzone_modified", "redzone_modified", "disqualified", None]
    assert [result.failure for result in record.results] == failures
    assert record.winner in (0, 5)
    assert whole.results[1].backend == "onnxruntime" and whole.results[1].seconds
    assert_close(engine.run(feed)[0], on_ort(model, feed)[0])


def test_the_drift_of_ort_does_not_overrule_a_long_sum(tmp_path):
    b = Builder()
    model = b.model(y=b.CumSum(b.input("x", [2, "terms"]), 1))
    engine, feed = (
        Engine(model, cache_dir=tmp_path, threads=1),
        {"x": np.full((2, 50_000), 0.1, "f")},
    )
    assert on_ort(model, feed)[0].max() > 5002
    assert engine.tune([feed], 3)
    np.testing.assert_allclose(engine.run(feed)[0].max(), 5000, rtol=1e-6)


def test_a_plan_that_disagrees_with_ort_is_left_to_it(tmp_path, monkeypatch):
    break_kernels(monkeypatch, dict.fromkeys(range(6), writes("out", 0)))
    model, feed = product()
    whole = Engine(model, cache_dir=tmp_path, threads=1).tune([feed], 60)[-1]
    assert whole.results[0].failure == "wrong_result"
    later = Engine(model, cache_dir=tmp_path, threads=1)
    for rows in (300, 1):
        part = {"x": feed["x"][:rows]}
        assert_close(later.run(part)[0], on_ort(model, part)[0])
    assert "the plan's answer differs" in later.explain()
    assert Engine(product(seed=1)[0], cache_dir=tmp_path, threads=1).plan.regions


@pytest.mark.long
def test_choices_serve_later_sessions_at_sizes_near_their_sample(tmp_path, monkeypatch):
    def last_of_ours_wins(contenders, *arguments, **options):
        return compare_runs(contenders, *arguments, **options)[0], len(contenders) - 1

    monkeypatch.setattr("shoal.runtime.tuning.tuner.compare_runs", last_of_ours_wins)
    monkeypatch.setattr("shoal.tuning.search.Standing.winner", lambda self: max(self.results))
    model = encoder()
    first = Engine(model, cache_dir=tmp_path, threads=2)
    first.tune([tokens(16, 40)], 60)
    later = Engine(model, cache_dir=tmp_path, threads=2)
    assert later.runner.variants.tuned == first.runner.variants.tuned
    assert [variant.choices for variant in later.runner.variants.tuned.values()] != [
        later.runner.variants.default.choices
    ]
    assert later.is_tuned(tokens(20, 50)) and not later.is_tuned(tokens(1, 4))
    assert not Engine(model, cache_dir=tmp_path, threads=1).is_tuned(tokens(16, 40))
    for feed in (tokens(20, 50), tokens(1, 4)):
        assert_close(later.run(feed)[0], on_ort(model, feed)[0])


def test_no_budget_compiles_nothing(tmp_path):
    model, feed = product()
    engine = Engine(model, cache_dir=tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert engine.tune([feed], 0) == []
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("feeds", "budget", "message"),
    [
        ([], 1, "no feeds"),
        ([tokens(1, 1)], -1, "budget"),
        ([{}], 1, "missing"),
        ([tokens(1, 999)], 1, "fail"),
    ],
)
def test_bad_arguments(feeds, budget, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.InferenceSession(encoder()).tune(feeds, budget)


def test_tuning_that_had_no_time_to_compare_keeps_what_was_there(tmp_path, monkeypatch):
    model, feed = product()
    engine = Engine(model, cache_dir=tmp_path, threads=1)
    engine.tune([feed], 60)
    before = dict(engine.runner.variants.tuned)

    def time_for_one(contenders, *arguments, **options):
        results, winner = compare_runs(contenders[:1], *arguments, **options)
        return results + [Result("untimed", {}, None)] * (len(contenders) - 1), winner

    monkeypatch.setattr("shoal.runtime.tuning.tuner.compare_runs", time_for_one)
    small = {"x": feed["x"][:1]}
    engine.tune([feed, small], 2)
    assert engine.runner.variants.tuned == before != {}
    assert not engine.is_tuned(small)
