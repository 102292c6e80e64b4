"""Sizes that only the data can tell, and the plans that go on after them."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from plan.support import END, Case, assert_same, check_plan, on_plan, unoptimised

from shoal.ir.steps import OutsidePlan
from shoal.runtime.engine import Engine


def layer(c, x):
    return c.Tanh(c.MatMul(x, c.normal(16, 16)))


def with_numbers(c, *cases, **sizes):
    """Feeds whose first inputs have these values."""
    given = ({f"x{i}": np.array(x, "int64") for i, x in enumerate(case)} for case in cases)
    return [c.feed(**sizes) | each for each in given]


def test_a_length_from_the_data_leads_to_polynomials():
    c = Case()
    lengths = c.given("n", dtype="int64")
    line = c.Range(0, c.ReduceMax(lengths, keepdims=0), 1)
    mask = c.Cast(c.Less(line, c.Unsqueeze(lengths, [1])), to=TensorProto.FLOAT)
    y = layer(c, c.Reshape(c.Tile(mask, [1, 32]), [-1, 16]))
    feeds = with_numbers(c, [[3, 5]], [[1]], [[0, 0]], n=1)
    engine = check_plan(c.giving(y), feeds, "own read own")
    (rows, _) = engine.plan.regions[-1].outputs[0].shape
    assert str(rows).startswith("2·")


@pytest.mark.parametrize("op", ["Reshape", "Expand", "ConstantOfShape", "Tile"])
def test_what_is_known_of_a_shape_stays_known(op):
    c = Case()
    count, x = c.given(1, dtype="int64"), c.given("n", 16)
    twice = c.Mul(count, 2)
    match op:
        case "Reshape":
            y = c.Reshape(x, c.Concat(twice, [-1], [16], axis=0))
        case "Expand":
            y = c.Expand(x, c.Concat(twice, [1], [16], axis=0))
        case "ConstantOfShape":
            y = c.ConstantOfShape(c.Concat(twice, c.Shape(x), axis=0))
        case "Tile":
            y = c.Tile(x, c.Concat(twice, [1], axis=0))
    engine = check_plan(c.giving(layer(c, y), y), with_numbers(c, [[1]], [[3]], n=12), "read own")
    assert engine.plan.regions[-1].outputs[1].shape[-1] == 16


def test_a_negative_size_leaves_the_plan():
    c = Case()
    model = c.giving(c.Neg(c.Reshape(c.given(6), c.given(2, dtype="int64"))))
    feed = c.feed() | {"x1": np.array([2, -1])}
    engine = check_plan(model, [c.feed() | {"x1": np.array([2, 3])}], "read own")
    with pytest.raises(OutsidePlan, match="holds -1"):
        on_plan(engine, feed)
    assert_same(engine.run(feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_any_bounds_of_a_slice(step):
    c = Case()
    start, end = c.given(1, dtype="int64"), c.given(1, dtype="int64")
    y = c.Slice(c.given("n", 16), start, end, [0], [step])
    bounds = [-END - 1, -9, -7, -2, 0, 3, 7, 9, *[END] * (step > 0)]
    cases = (([a], [b]) for a, b in itertools.product(bounds, bounds))
    check_plan(c.giving(layer(c, y)), with_numbers(c, *cases, n=7), "read read own")


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(0, 10**9, 1), (0, 200, 1), (-200, END, 2), (-1, -END, -1), (-2, 0, -2)],
)
def test_far_and_backward_bounds_on_a_symbolic_axis(start, end, step):
    c = Case()
    y = c.Slice(c.given("n", 2), [start], [end], [0], [step])
    engine = c.check(y, at=[{"n": n} for n in (2, 199, 200, 301)])
    assert engine.plan.rows_independent == (end == 10**9)


@pytest.mark.parametrize("step", [1, 2, -3])
def test_a_range_between_any_numbers(step):
    c = Case()
    y = c.Range(c.given(dtype="int64"), c.given(dtype="int64"), step)
    check_plan(c.giving(y), with_numbers(c, *itertools.product([-7, 0, 4, 5], repeat=2)))


def test_a_range_of_floats_up_to_a_size():
    c = Case()
    size = c.Cast(c.Size(c.given("n")), to=TensorProto.FLOAT)
    c.check(c.Range(0.0, size, 2.0), at=[{"n": 0}, {"n": 5}])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_from_the_data(mode):
    c = Case()
    pads = c.given(2, dtype="int64")
    y = c.Pad(c.given("n", 16), pads, "", [0], mode=mode)
    feeds = with_numbers(c, [[0, 0]], [[2, 1]], [[0, 3]], n=4)
    check_plan(c.giving(layer(c, y)), feeds, "read own")


def test_negative_pads_crop():
    c = Case()
    c.check(c.Pad(c.given("n", 5), [-1, 2, 1, -2]), at=[{"n": 1}, {"n": 4}])


@pytest.mark.parametrize(
    ("axis", "largest", "dtype"), [(-1, 1, "float32"), (0, 0, "float32"), (1, 0, "int32")]
)
def test_the_best_few_with_ties(axis, largest, dtype):
    c = Case()
    count = c.given(1, dtype="int64")
    ends = [-np.inf, np.inf, -0.0, 1e-42] if dtype == "float32" else [-(2**31), 2**31 - 1]
    x = c.given("n", "n", dtype=dtype, values=[*ends, *range(-9, 9)])
    model = c.giving(*c.several("TopK", 2, x, count, axis=axis, largest=largest))
    feeds = [
        *with_numbers(c, [[0]], [[1]], [[2]], [[9]], [[37]], n=37),
        *with_numbers(c, [[1]], n=1),
    ]
    check_plan(model, feeds, "read own")


def test_one_mask_selects_one_number_of_rows():
    c = Case()
    x, mask = c.given("n", 16), c.given("n", dtype="bool")
    chosen = c.GatherND(x, c.Transpose(c.NonZero(mask)))
    model = c.giving(c.Add(layer(c, c.Compress(x, mask, axis=0)), chosen))
    feeds = [c.feed(n=5) | {"x1": np.arange(5) < count} for count in (3, 0, 5, 3)]
    engine = check_plan(model, feeds, "select select own")
    assert not [guard for guard in engine.plan.regions[-1].guards if guard.relation == "=="]


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("length", [2, 30])
def test_a_mask_of_another_length(axis, length):
    c = Case()
    y = c.Compress(c.given(3, 4), c.given(length, dtype="bool"), axis=axis)
    check_plan(
        c.giving(c.Neg(y), c.NonZero(c.given(2, 3, values=[0, -0.0, np.nan, 1]))), [c.feed()]
    )


def test_nothing_selected_is_nothing_to_look_up():
    c = Case()
    x, mask = c.given("n", 16), c.given("n", dtype="bool")
    rows, *others = (c.GatherND(x, c.Transpose(c.NonZero(mask))) for _ in range(3))
    y = c.GatherND(c.Sum(*others), c.Unsqueeze(c.Range(0, c.Gather(c.Shape(rows), 0), 1), [1]))
    feeds = [c.feed(n=5) | {"x1": np.arange(5) < count} for count in (3, 0)]
    check_plan(c.giving(y), feeds, "select rename own")


def test_constant_masks_fold():
    c = Case()
    mask = np.array([True, False, True])
    c.check(c.Compress(c.given("n", 2), mask, axis=0), c.NonZero(mask), at=[{"n": 3}])


def test_sizes_that_are_halved_and_limited_fold():
    c = Case()
    x = c.given("n", 16)
    half = c.Min(c.Div(c.Shape(x, end=1), 2), [3])
    y = c.Expand(c.ReduceSum(x, [0]), c.Concat(half, [16], axis=0))
    check_plan(c.giving(layer(c, y)), [c.feed(n=n) for n in (1, 5, 9)], "own")


def test_a_symbolic_axis_is_split():
    c = Case()
    parts = c.several("Split", 3, c.given("n", 2), num_outputs=3)
    c.check(*parts, at=[{"n": n} for n in (3, 5, 7)])


def test_a_chain_of_strides_leaves_a_plain_size():
    c = Case()
    y = c.given(1, 2, "n")
    for taps, stride in [(10, 5), *[(3, 2)] * 6, (2, 2)]:
        y = c.Conv(y, c.normal(2, 2, taps), strides=[stride])
    engine = c.check(y, at=[{"n": n} for n in (1000, 1599, 1600, 2345)])
    assert str(engine.plan.regions[0].outputs[0].shape[-1]).count("//") == 1


def test_a_replay_follows_the_sizes(monkeypatch):
    c = Case()
    x = c.given(6, 16)
    rows = c.Compress(x, c.given(6, dtype="bool"), axis=0)
    model = c.giving(layer(c, c.Slice(rows, [0], c.given(1, dtype="int64"), [0])))
    engine, feed = Engine(model, threads=1), c.feed()
    for _ in range(2):
        engine.run(feed)
    monkeypatch.setattr(engine.runner.loaded, "run", None)
    for first, end in [*itertools.product(range(3), (1, 9))] * 2:
        feed |= {"x1": np.roll(np.arange(6) >= first, end), "x2": np.array([end])}
        assert_same(engine.run(feed), unoptimised(model).run(None, feed))


def test_int64_is_ranked_on_kernels_unless_it_needs_more_than_32_bits():
    c = Case()
    x = c.given("n", dtype="int64")
    model = c.giving(*c.several("TopK", 2, x, c.Shape(x)))
    engine = check_plan(model, [c.feed(n=20)])
    large = {x: np.array([3, 2**32, -(2**31) - 1, 7])}
    assert_same(engine.run(large), unoptimised(model).run(None, large))


def test_the_greatest_of_a_repeated_number_needs_no_run():
    """PyTorch exports `repeat_interleave` so."""
    c = Case()
    count = c.ReduceMax(c.Expand(np.array([2]), [16]), keepdims=0)
    repeated = c.Tile(c.given("n", 8), c.Concat([1], c.Unsqueeze(count, [0]), axis=0))
    check_plan(c.model(y=layer(c, repeated)), [c.feed(n=3)], "own")
