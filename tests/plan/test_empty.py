"""A symbolic size may be 0, on the same plan as any other."""

import numpy as np
import pytest
from plan.support import END, Case, assert_same, on_plan, unoptimised

import shoal
from shoal.ir.steps import OutsidePlan
from shoal.runtime.engine import Engine

SIZES = ({"n": 0, "m": 3}, {"n": 2, "m": 0}, {"n": 0, "m": 0}, {"n": 2, "m": 3})


@pytest.mark.parametrize(
    "build",
    [
        lambda c, x: c.Relu(c.MatMul(x, c.normal(4, 5))),
        lambda c, x: c.Softmax(c.LayerNormalization(x, np.ones(4)), axis=1),
        lambda c, x: c.Concat(x, c.given("n", 2, 4), x, axis=1),
        lambda c, x: c.Concat(x, c.Slice(x, [2], [2], [2]), axis=2),
        lambda c, x: c.ReduceSum(x, [1]),
        lambda c, x: c.ReduceMax(c.Transpose(x, perm=[0, 2, 1]), [2]),
        lambda c, x: c.ReduceLogSumExp(x, [0]),
        lambda c, x: c.CumSum(x, 1),
        lambda c, x: c.MatMul(c.Transpose(x, perm=[0, 2, 1]), x),
        lambda c, x: c.Reshape(x, [0, 0, 2, 2]),
        lambda c, x: c.Add(c.ConstantOfShape(c.Shape(x)), c.given("m", 1)),
        lambda c, x: c.Slice(x, [0], [END], [1], [2]),
        lambda c, x: c.Gather(c.normal(7, 3), c.given("n", "m", dtype="int64", values=[0, 6])),
    ],
)
def test_empty_tensors_stay_on_the_plan(build):
    c = Case()
    c.check(build(c, c.given("n", "m", 4)), at=SIZES)


def test_attention_over_no_keys_gives_zeros():
    c = Case()
    scores = c.MatMul(c.given(2, "n", 8), c.given(2, 8, "m"))
    c.check(c.MatMul(c.Softmax(scores), c.given(2, "m", 8)), at=SIZES)


@pytest.mark.parametrize(
    "build",
    [
        lambda c, x: c.Reshape(x, c.Gather(c.Shape(x), [1, 0, 2])),
        lambda c, x: c.Gather(x, -1, axis=1),
        lambda c, x: c.Gather(x, c.given(3, dtype="int64", values=[0]), axis=1),
        lambda c, x: c.ReduceMean(x, [1]),
    ],
    ids=["a 0 that copies a size", "the last of none", "an empty table", "the mean of nothing"],
)
def test_what_needs_an_element_is_guarded(build):
    c = Case()
    engine = c.check(build(c, c.given("n", "m", 4)), at=[{"n": 2, "m": 3}])
    with pytest.raises(OutsidePlan, match="1 <= m"):
        on_plan(engine, c.feed(n=2, m=0))


def test_rows_stay_independent_where_the_batch_must_have_one():
    c = Case()
    x = c.given("n", "m", 4)
    y = c.Reshape(c.Relu(x), c.Concat(c.Shape(x, end=1), [-1], axis=0))
    assert Engine(c.giving(y), threads=1).plan.rows_independent


def decoder():
    c = Case()
    x, past = c.given("n", "new", 32), c.given("n", "past", 32)
    cache = c.Concat(past, c.MatMul(x, c.normal(32, 32)), axis=1)
    weights = c.Softmax(c.MatMul(x, c.Transpose(cache, perm=[0, 2, 1])))
    return c, c.giving(c.MatMul(c.MatMul(weights, cache), c.normal(32, 32)), cache)


def test_a_prompt_with_an_empty_cache_is_tuned_and_run_on_kernels():
    c, model = decoder()
    feed, engine = c.feed(n=1, new=5, past=0), Engine(model, threads=2)
    engine.tune([feed], 0.3)
    assert_same(on_plan(engine, feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize("sizes", [(1, 5, 0), (0, 5, 2), (2, 0, 2)])
def test_a_tolerance_takes_empty_feeds(sizes):
    c, model = decoder()
    session = shoal.InferenceSession(model, tolerance=0.05)
    session.tune([c.feed(n=8, new=40, past=0)], budget=0.3)
    feed = c.feed(**dict(zip(("n", "new", "past"), sizes, strict=True)))
    for y, truth in zip(session.run(None, feed), unoptimised(model).run(None, feed), strict=True):
        assert y.shape == truth.shape
        assert np.linalg.norm(y - truth) <= 0.05 * np.linalg.norm(truth)
