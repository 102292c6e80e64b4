"""Operators that reshape and index, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from plan.support import END, Case, assert_same, on_plan, plan_of, unoptimised

from shoal import ShoalError
from shoal.runtime.engine import Engine

SIZES = ({"n": 1, "m": 3}, {"n": 3, "m": 17}, {"n": 8, "m": 8})
SHAPES = pytest.mark.parametrize("shape", [(3, 6, 17), ("n", 6, "m")], ids=["fixed", "symbolic"])


@SHAPES
def test_reshapes_and_transposes(shape):
    c = Case()
    x = c.given(*shape)
    turned = c.Transpose(x)
    c.check(
        c.Reshape(x, [0, 2, -1]),
        c.Reshape(turned, [-1, 3]),
        c.Transpose(c.Reshape(turned, [0, 2, 3, -1]), perm=[0, 2, 3, 1]),
        c.Flatten(turned, axis=-1),
        c.Flatten(x, axis=0),
        c.Squeeze(c.Unsqueeze(x, [-1, 1]), [1]),
        c.Tile(x, [2, 1, 3]),
        c.Expand(c.Unsqueeze(x, [2]), [2, 1, 1, 5, 1]),
        at=SIZES,
    )


def test_old_opsets_give_axes_as_attributes():
    c = Case(9)
    x = c.Unsqueeze(c.given(4, 7), axes=[0, 3])
    parts = c.several("Split", 2, x, axis=2, split=[2, 5]) + c.several("Split", 2, x, axis=1)
    c.check(c.Squeeze(x), c.Squeeze(x, axes=[0]), c.Slice(x, starts=[0, -3], ends=[9, -1]), *parts)


@SHAPES
def test_slices_and_splits(shape):
    c = Case()
    x = c.given(*shape, dtype="int32")
    c.check(
        c.Slice(x, [1, -2], [END, END], [-1, 1]),
        c.Slice(x, [-END], [-1], [2], [2]),
        c.Slice(x, [-1], [-END], [1], [-2]),
        c.Slice(x, [1], [END], [2], [2**31 - 1]),
        c.Slice(x, [0], c.Shape(x, end=1), [2]),
        *c.several("Split", 2, x, [1, 5], axis=-2),
        *c.several("Split", 2, c.Slice(x, [1], [6], [1]), axis=1, num_outputs=2),
        at=SIZES,
    )


def test_slices_clamp_their_bounds_as_onnx_runtime_does():
    bounds = [-END - 1, -6, -5, -1, 0, 2, 5, 6, 2**31 - 1, END]
    planned = 0
    for start, end, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        c = Case()
        model = c.giving(c.Slice(c.given(5), [start], [end], [0], [step]))
        for region in plan_of(model).regions:
            (operation,) = region.operations
            access, planned = operation.formula[0].access, planned + 1
            positions = access.offset + access.strides[0] * np.arange(operation.shape[0])
            (expected,) = unoptimised(model).run(None, {"x0": np.arange(5, dtype="float32")})
            assert positions.tolist() == expected.tolist(), (start, end, step)
    assert planned > 100


def test_a_step_that_would_overflow_a_length():
    c = Case()
    engine = Engine(c.giving(c.Slice(c.given("n"), [1], [END], [0], [END])), threads=1)
    assert_same(engine.run(c.feed(n=5)), [c.feed(n=5)["x0"][1:2]])


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_concat(dtype):
    c = Case()
    x, y = c.given("n", "m", dtype=dtype), c.given("n", 1, dtype=dtype)
    joined = c.Concat(y, x, y, axis=-1)
    c.check(joined, c.Concat(x, x, axis=0), c.Slice(joined, [1], [-1], [1]), at=SIZES)


@pytest.mark.parametrize(("dtype", "index"), [("float32", "int64"), ("bool", "int32")])
def test_gathers(dtype, index):
    c = Case()
    x = c.given("n", 6, "m", dtype=dtype)
    rows = c.given("m", 2, dtype=index, values=range(-6, 6))
    columns = c.given("n", 5, 11, dtype=index, values=range(-3, 3))
    pairs = c.given("n", 7, 2, dtype="int64", values=range(-3, 3))
    c.check(
        c.Gather(x, rows, axis=1),
        c.Gather(x, columns, axis=-1),
        c.Gather(x, -1, axis=2),
        c.Gather(x, [[0]]),
        c.GatherElements(x, columns, axis=-1),
        c.GatherND(x, pairs, batch_dims=1),
        c.GatherND(x, [[0, -6], [-1, 5]]),
        at=SIZES,
    )


@pytest.mark.parametrize("index", [5, -6, 2**40, -END])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_out_of_range_is_an_error(index, axis):
    c = Case()
    indices = c.given("n", dtype="int64")
    engine = Engine(c.giving(c.Gather(c.normal(5, 5), indices, axis=axis)), threads=1)
    with pytest.raises(ShoalError, match=f"index {index} is out of range"):
        on_plan(engine, {indices: np.array([0] * 10 + [index])})


def test_a_gather_by_a_range_checks_its_end():
    c = Case()
    positions = c.Add(c.Range(0, c.Size(c.given("n")), 1), 2)
    engine = c.check(c.Gather(c.normal(5, 3), positions), at=[{"n": 3}])
    with pytest.raises(ShoalError, match="index 5"):
        engine.run(c.feed(n=4))


def test_shape_arithmetic():
    c = Case()
    x = c.given("n", 6, "m")
    shape = c.Shape(x)
    n, m = c.Gather(shape, 0), c.Gather(shape, -1)
    seven = numpy_helper.from_array(np.array([7], "int32"))
    c.check(
        shape,
        c.Shape(x, start=-2, end=9),
        c.Size(x),
        c.Cast(c.Div(c.Mul(c.Size(x), [1, 2]), 3), to=TensorProto.FLOAT),
        c.Div(c.Sub(n, m), 2),
        c.Where(c.Less(n, m), c.Min(n, 2), c.Abs(c.Sub(n, 9))),
        c.Range(n, c.Add(n, m), 1),
        c.Range(9, -2, -3),
        c.ConstantOfShape(shape, value=seven),
        c.Expand(c.Constant(value_floats=[1.5]), c.Shape(x, start=1)),
        c.Add(c.Constant(value_int=3), c.Constant(value=numpy_helper.from_array(np.arange(3)))),
        at=SIZES,
    )


def test_triangles():
    c = Case()
    x, offset = c.given(2, "n", "m"), c.given(dtype="int64", values=[-1])
    c.check(c.Trilu(x), c.Trilu(x, 2, upper=0), c.Trilu(x, offset), at=SIZES)


def test_a_triangle_beyond_every_column():
    c = Case()
    x = c.given(4, 4)
    engine = Engine(c.giving(c.Trilu(x, END, upper=0), c.Trilu(x, END)), threads=1)
    assert_same(on_plan(engine, c.feed()), [c.feed()[x], np.zeros((4, 4), "float32")])


def test_scalars_and_repeated_outputs():
    c = Case()
    x = c.given()
    y = c.Exp(x)
    engine = c.check(y, y, x, c.Reshape(y, [1, 1]), c.Squeeze(c.Unsqueeze(x, [0])))
    results = [*on_plan(engine, feed := c.feed()), feed[x]]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(results, 2))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max"])
def test_scatters_write_in_order(reduction):
    c = Case()
    x, how = c.given("n", 5, 19), {"reduction": reduction}
    pairs, spots = (c.given(*s, dtype="int64", values=[-2, 0, 1]) for s in [("m", 2), ("n", 4, 11)])
    joined = c.Concat(x, x, axis=1)
    c.check(
        c.ScatterND(x, pairs, c.given("m", 19), **how),
        c.ScatterND(c.Neg(x), np.array([[1, 4, 18], [0, 0, 0]]), c.given(2), **how),
        c.ScatterElements(x, spots, c.given("n", 4, 11), axis=1, **how),
        c.ScatterElements(joined, spots, c.Slice(joined, [1, 0], [5, 11], [1, 2]), axis=2, **how),
        at=[{"n": 2, "m": 7}, {"n": 3, "m": 0}],
    )


def test_a_scatter_checks_its_indices():
    c = Case()
    y = c.ScatterND(c.given(4, 3), c.given(2, 1, dtype="int64", values=[4]), c.given(2, 3))
    with pytest.raises(ShoalError, match="index 4 is out of range"):
        Engine(c.giving(y), threads=1).run(c.feed())


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    c = Case()
    c.check(
        c.OneHot(c.given("n", 3, dtype="int64"), 7, np.float32([-1, 5]), axis=axis), at=[{"n": 9}]
    )


@pytest.mark.parametrize("time", [0, 1])
def test_each_sequence_is_reversed_up_to_its_length(time):
    c = Case()
    x, lengths = c.given("n", "n", 3), c.given("n", dtype="int64", values=range(1, 6))
    c.check(c.ReverseSequence(x, lengths, time_axis=time, batch_axis=1 - time), at=[{"n": 5}])


@pytest.mark.parametrize("perm", [[0, 2, 1], [2, 1, 0], [1, 2, 0]])
def test_a_transpose_of_whole_and_partial_squares(perm):
    c = Case()
    x, turned = c.given("a", "b", "c"), c.given(*(["a", "b", "c"][axis] for axis in perm))
    sizes = [{"a": 3, "b": 300, "c": 37}, {"a": 17, "b": 1, "c": 16}, {"a": 1, "b": 5, "c": 1}]
    c.check(c.Sub(c.Transpose(x, perm=perm), turned), at=sizes)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_running_sums_down_the_columns(dtype):
    c = Case()
    x = c.given("a", "b", "c", dtype=dtype, values=range(-9, 9))
    sizes = [{"a": 3, "b": 7, "c": 300}, {"a": 4200, "b": 2, "c": 1}, {"a": 1, "b": 1, "c": 9}]
    c.check(
        c.CumSum(x, 0), c.CumSum(x, 1, reverse=1), c.CumSum(c.given(4, 1, dtype=dtype), 0), at=sizes
    )
