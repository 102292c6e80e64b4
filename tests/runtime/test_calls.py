"""What a session says of the calls that its kernels did not answer."""

from dataclasses import replace

import numpy as np
import pytest
from plan.support import Case, assert_same, unoptimised
from session.models import WEIGHTS, X, assert_right, dense, parsed

import shoal
from shoal.runtime.execution.calls import Calls


def test_explain_counts_the_calls_that_left_the_plan_by_reason():
    text = "(float[n, 4] x, float[n, 3] b, float[4, 3] w) => (y) {p = MatMul(x, w) y = Add(p, b)}"
    session, b = shoal.InferenceSession(parsed(text)), np.ones((2, 3), "f")
    for _ in range(4):
        session.run(None, {"x": X, "b": b})
    assert "left the plan" not in session.explain()
    for rows in (2, 3):
        session.run(None, {"x": np.ones((rows, 4), "f"), "b": b[:1]})
    session.run(None, {"x": X, "b": b, "w": WEIGHTS})
    assert session.explain().splitlines()[-3:] == [
        "3 of 7 calls left the plan, and ran wholly on ONNX Runtime:",
        "  2 calls: axis 0 of 'b' has size 1, but n is 2 elsewhere",
        "  1 call: the feed replaces a weight",
    ]
    shares = [session._engine.share_on_kernels({"x": X, "b": b[:rows]}) for rows in (2, 1)]
    assert shares == [1, 0]


def test_calls_that_tuning_left_to_ort_are_counted():
    session = shoal.InferenceSession(dense())
    runner = session._engine.runner
    runner.variants.tuned[3] = replace(runner.variants.default, on_ort=True)
    for _ in range(3):
        assert_right(session.run(["y"], {"x": X})[0])
    assert "  3 calls: tuning found ONNX Runtime faster" in session.explain()


def test_time_in_a_region_of_orts_is_not_on_kernels():
    text = "(float[n, 4] x) => (seq(float) s) {y = MatMul(x, w) s = SequenceConstruct(y)}"
    assert 0 < shoal.InferenceSession(parsed(text))._engine.share_on_kernels({"x": X}) < 1


def test_repeated_small_calls_follow_what_orts_regions_give():
    model = parsed("""(float[n, 4] x, int64[k] picks) => (y, z, picked) {
        p = MatMul(x, w) h = Hardmax(p) y = MatMul(h, p)
        z = Unique(picks) picked = Gather(x, z) }""")
    session, theirs = shoal.InferenceSession(model), unoptimised(model)
    assert session._engine.runner.loaded.sessions
    random, answers = np.random.default_rng(0), []
    for turn in range(12):
        feed = {"x": random.random((3, 4), "f"), "picks": random.integers(3, size=4)}
        answers.append((session.run(None, feed), theirs.run(None, feed)))
        if turn == 6:
            with pytest.raises(shoal.ShoalError, match="9"):
                session.run(None, feed | {"picks": np.full(4, 9)})
    for found, expected in answers:
        assert_same(found, expected)
    assert is_replayed(session, feed)


def is_replayed(session, feed):
    replays = session._engine.runner.replays
    return bool(replays.run(replays.key_of(feed, None), feed))


def test_a_loop_is_replayed_on_more_data_since_it_costs_more_to_prepare():
    c = Case()
    x = c.given("n", 16)
    model = c.giving(*c.loop(np.int64(3), "", [x], lambda _, going, a: [going, c.Add(a, x)]))
    session = shoal.InferenceSession(model, threads=1)
    for scale in range(4):
        feed = {x: c.feed(n=2000)[x] * scale}
        assert_same(session.run(None, feed), [4 * feed[x]])
    assert is_replayed(session, feed)


def test_endless_reasons_take_few_lines():
    calls = Calls()
    for length in range(1, 101):
        calls.left_plan("x" * length)
    assert list(calls.explain())[1] == "  92 calls: other reasons"
