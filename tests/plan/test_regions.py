"""Plans that share a model with ONNX Runtime, and the assumptions that they check."""

import json

import numpy as np
import pytest
from encoders import encoder
from onnx import TensorProto, helper
from plan.support import Case, assert_same, check_plan, layout, on_plan, plan_of, unoptimised

from shoal.ir import codec
from shoal.ir.steps import OutsidePlan
from shoal.runtime.engine import Engine


def layer(c, x):
    return c.Tanh(c.MatMul(x, c.normal(16, 16)))


def check(model, feed, regions):
    check_plan(model, [feed], regions)


def check_fallback(model, feed):
    engine = Engine(model, threads=1)
    with pytest.raises(OutsidePlan):
        on_plan(engine, feed)
    assert_same(engine.run(feed), unoptimised(model).run(None, feed))


def branch(c, x, noted):
    """An If that stays on ONNX Runtime."""

    def body(op):
        output = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, [x], [op])], op, [], [output])

    y = c.If(c.given(dtype="bool"), then_branch=body("Shrink"), else_branch=body("Asinh"))
    model = c.giving(layer(c, y))
    model.graph.value_info.append(helper.make_tensor_value_info(y, TensorProto.FLOAT, noted))
    return model


def test_regions_alternate_and_pass_values_over_each_other():
    c = Case()
    first = layer(c, c.Asinh(c.given("n", 16)))
    foreign = c.Shrink(first)
    y = c.Add(layer(c, foreign), first)
    check(c.giving(c.Asinh(y), foreign, first), c.feed(n=5), "ort own ort own ort")


def test_work_too_small_to_repay_a_region_stays_on_onnx_runtime():
    c = Case()
    y = c.Shrink(c.Neg(c.Shrink(layer(c, c.given("n", 16)))))
    check(c.giving(y), c.feed(n=5), "own ort")


def test_onnx_runtime_repeats_the_size_arithmetic_that_it_needs():
    c = Case()
    x = layer(c, c.given("n", 16))
    values = c.Unique(c.given("n", dtype="int64"))
    earlier, own = c.Mod([103], c.Shape(x)), c.Mod([103], c.Add(c.Shape(values), c.Shape(values)))
    check(c.giving(x, earlier, own), c.feed(n=3), "known ort own")


def test_a_size_that_depends_on_the_data():
    c = Case()
    rows = c.Compress(layer(c, c.given("n", 16)), c.given("n", dtype="bool"), axis=0)
    model, feed = c.giving(layer(c, rows)), c.feed(n=9)
    check_plan(model, [feed, feed | {"x1": np.zeros(9, bool)}], "own select own")


def test_a_subgraph_reads_a_compiled_value():
    c = Case()
    check(branch(c, layer(c, c.given("n", 16)), ["n", 16]), c.feed(n=5), "own ort own")


def test_a_wrong_note_on_a_shape_is_caught():
    c = Case()
    c.given("m")
    y = c.Add(layer(c, c.given("n", 16)), c.ReduceSum("x0"))
    check_fallback(branch(c, y, ["m", 16]), c.feed(n=5, m=2))


def test_local_functions_are_planned():
    c = Case()
    y = c.Twice(c.given("n", 3), domain="local")
    model, opsets = c.giving(y), [helper.make_opsetid("", 20)]
    nodes = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("local", "Twice", ["a"], ["b"], nodes, opsets))
    model.opset_import.append(helper.make_opsetid("local", 1))
    check(model, c.feed(n=2), "own")


def test_nodes_may_come_in_any_order():
    c = Case()
    model = c.giving(layer(c, c.given("n", 16)))
    model.graph.node.reverse()
    check(model, c.feed(n=2), "own")


@pytest.mark.parametrize(
    ("build", "inside", "outside"),
    [
        (lambda c, x: c.Add(x, c.given("m")), {"n": 3, "m": 3}, {"n": 3, "m": 1}),
        (lambda c, x: c.Add(x, c.given("m")), {"n": 1, "m": 1}, {"n": 1, "m": 3}),
        (lambda c, x: c.Slice(x, [0], [4]), {"n": 4}, {"n": 3}),
        (lambda c, x: c.Slice(x, [-4], [-1]), {"n": 4}, {"n": 2}),
        (lambda c, x: c.Slice(x, [2], [-1], [0], [2]), {"n": 3}, {"n": 2}),
        (lambda c, x: c.Shape(c.Slice(x, [0], [4])), {"n": 9}, {"n": 3}),
        (lambda c, x: c.Range(3, c.Size(x), 1), {"n": 4}, {"n": 2}),
    ],
)
def test_sizes_outside_the_plan_run_on_onnx_runtime(build, inside, outside):
    c = Case()
    y = build(c, c.given("n"))
    c.check(y, at=[inside])
    check_fallback(c.giving(y), c.feed(**outside))


@pytest.mark.parametrize("between", [layer, lambda c, x: x], ids=["product", "nothing"])
def test_a_guard_holds_for_a_size_that_only_onnx_runtime_uses(between):
    c = Case()
    x = layer(c, c.given("n", 16))
    rows = c.Compress(x, c.given("n", dtype="bool"), axis=0)
    count = c.Shape(between(c, c.Slice(rows, [0], [4])), end=1)
    model = c.giving(c.Mod([103], count))
    feed = c.feed(n=9) | {"x1": np.arange(9) < 2}
    assert_same(Engine(model, threads=1).run(feed), [np.array([1])])


def test_a_plan_survives_json():
    plan = plan_of(encoder(between=lambda b, x: b.Asinh(x)))
    assert layout(plan) == "own ort own ort"
    assert codec.decode(json.loads(json.dumps(codec.encode(plan)))) == plan
