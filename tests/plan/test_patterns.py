"""Patterns are found in any spelling, and what only resembles one keeps its own meaning."""

import math

import numpy as np
import pytest
from encoders import SPELLINGS, encoder, tokens
from plan.support import Case, assert_same, kinds, on_plan, plan_of, unoptimised

from shoal.base.sizes import evaluate
from shoal.ir.parts import parts_of
from shoal.ir.steps import Linear, Term
from shoal.runtime.engine import Engine

SIZES = ({"n": 1, "m": 1}, {"n": 3, "m": 11})
DIVISIONS = {
    "divide": lambda c, x, v: c.Div(x, c.Sqrt(v)),
    "reciprocal": lambda c, x, v: c.Mul(c.Reciprocal(c.Sqrt(v)), x),
    "one over": lambda c, x, v: c.Mul(x, c.Div(1.0, c.Sqrt(v))),
    "power": lambda c, x, v: c.Mul(x, c.Pow(v, -0.5)),
}


def norm(c, x, center=True, division="divide", mean=None, power=2.0):
    mean = mean or (lambda y: c.ReduceMean(y, [-1]))
    x = c.Sub(x, mean(x)) if center else x
    return DIVISIONS[division](c, x, c.Add(0.01, mean(c.Pow(x, power))))


def softmax(c, x, peak=-1, total=-1):
    power = c.Exp(c.Sub(x, c.ReduceMax(x, [peak])))
    return c.Div(power, c.ReduceSum(power, [total]))


def gelu_tanh(c, x, cubic=0.044715):
    inner = c.Mul(math.sqrt(2 / math.pi), c.Add(x, c.Mul(c.Pow(x, 3.0), cubic)))
    return c.Mul(c.Mul(0.5, x), c.Add(c.Tanh(inner), 1.0))


def term_names(plan):
    return {term.op for term in parts_of(plan, Term)}


@pytest.mark.parametrize("center", [False, True])
def test_norms(center):
    c = Case()
    results = [norm(c, c.given("n", 13), center, division) for division in DIVISIONS]
    results.append(
        norm(c, c.given("n", 13), center, mean=lambda y: c.Div(c.ReduceSum(y, [1]), 13.0))
    )
    plan = c.check(*results, at=SIZES).plan
    assert kinds(plan) == ["Norm"] * 5
    assert [op.center for op in plan.regions[0].operations] == [center]


def test_near_norms():
    c = Case()
    x, other = c.given(5, 5), c.given(5, 5)
    spread = c.Add(c.ReduceMean(c.Mul(x, x), [-1]), 0.01)
    results = [
        norm(c, x, mean=lambda y: c.ReduceMean(y, [0])),
        norm(c, x, mean=lambda y: c.ReduceMean(y, [1], keepdims=0)),
        norm(c, x, mean=lambda y: c.Div(c.ReduceSum(y, [1]), 4.0)),
        norm(c, x, power=4.0),
        c.Div(other, c.Sqrt(spread)),
        c.Mul(x, c.Sqrt(spread)),
    ]
    assert "Norm" not in kinds(c.check(*results).plan)


def test_a_norm_whose_parts_are_used_elsewhere():
    c = Case()
    x = c.given("n", 13)
    mean = c.ReduceMean(x, [-1])
    off_centre = norm(c, c.Sub(c.given("n", 13), mean), center=False)
    assert kinds(c.check(norm(c, x), c.Sub(x, mean), off_centre, at=SIZES).plan).count("Norm") == 2


@pytest.mark.parametrize(
    ("term", "spell"),
    [
        ("gelu", lambda c, x: c.Mul(c.Mul(x, c.Add(c.Erf(c.Div(x, 2**0.5)), 1.0)), 0.5)),
        ("gelu", lambda c, x: c.Mul(c.Add(1.0, c.Erf(c.Mul(0.5**0.5, x))), c.Div(x, 2.0))),
        ("gelu", lambda c, x: c.Mul(x, c.Add(c.Mul(c.Erf(c.Div(x, 2**0.5)), 0.5), 0.5))),
        ("gelu_tanh", gelu_tanh),
        ("tanh", lambda c, x: gelu_tanh(c, x, cubic=0.045)),
        ("erf", lambda c, x: c.Mul(c.Mul(x, c.Add(c.Erf(c.Div(x, 1.41)), 1.0)), 0.5)),
        ("erf", lambda c, x: c.Mul(c.Mul(c.Abs(x), c.Add(c.Erf(c.Div(x, 2**0.5)), 1.0)), 0.5)),
    ],
)
def test_gelu_and_its_near_misses(term, spell):
    c = Case()
    plan = c.check(spell(c, c.Mul(c.given(101), 3.0))).plan
    assert term_names(plan) & {"gelu", "gelu_tanh", "erf", "tanh"} == {term}


def test_softmax_and_its_near_misses():
    c = Case()
    assert kinds(c.check(softmax(c, c.given("n", "m")), at=SIZES).plan) == ["Softmax"]
    c = Case()
    x = c.given(5, 5)
    assert "Softmax" not in kinds(c.check(softmax(c, x, peak=0), softmax(c, x, total=0)).plan)


def attention_inputs(c):
    q, k, v = (c.given("n", 2, "m", 6) for _ in "qkv")
    return q, c.Transpose(k, perm=[0, 1, 3, 2]), v


def test_attention_with_scaled_operands_and_a_guard_against_nan():
    c = Case()
    q, k, v = attention_inputs(c)
    mask = c.given("n", 1, "m", 1, values=[0, -np.inf])
    p = softmax(c, c.Add(mask, c.MatMul(c.Mul(q, 0.6), c.Mul(0.6, k))))
    engine = c.check(c.MatMul(c.Where(c.IsNaN(p), 0.0, p), v), at=SIZES)
    assert kinds(engine.plan) == ["Attention"]


def test_attention_over_merged_batch_axes():
    c = Case()
    q, k, v = attention_inputs(c)
    scores = c.Div(c.MatMul(q, k), 2.5)
    merged = c.Reshape(scores, c.Concat([-1], c.Shape(scores, start=2), axis=0))
    p = c.Reshape(c.Softmax(merged), c.Shape(scores))
    assert kinds(c.check(c.MatMul(p, v), at=SIZES).plan) == ["Attention"]


@pytest.mark.parametrize("change", ["output", "axis", "scaled"])
def test_near_attention(change):
    c = Case()
    q, k, v = attention_inputs(c)
    p = c.Softmax(c.MatMul(q, k), axis=-2 if change == "axis" else -1)
    y = c.MatMul(c.Mul(p, c.given("m")) if change == "scaled" else p, v)
    assert "Attention" not in kinds(c.check(y, *[p] * (change == "output"), at=SIZES).plan)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_layer_is_seven_steps_in_any_spelling(spelling):
    model = encoder(spelling)
    engine = Engine(model, threads=1)
    layer = ["Linear", "Attention", "Linear", "Norm", "Linear", "Linear", "Norm"]
    assert [kind for kind in kinds(engine.plan) if kind != "Map"] == ["Norm", *layer * 2]
    feed = tokens(3, 19)
    assert_same(on_plan(engine, feed), unoptimised(model).run(None, feed))


def test_more_layers_need_no_more_kernels_or_memory():
    (few,), (many,) = (plan_of(encoder(layers=layers)).regions for layers in (3, 9))
    assert (few.operations, few.slots) == (many.operations, many.slots)


def test_buffers_that_share_a_slot_are_never_alive_together():
    (region,) = plan_of(encoder(layers=3)).regions
    holder, sizes = {}, {"batch": 2, "length": 100}
    for step in region.steps:
        written = step.operands[region.operations[step.operation].out.buffer]
        holder[region.buffers[written].slot] = written
        for operand in step.operands:
            buffer = region.buffers[operand]
            if buffer.kind == "temporary":
                assert holder[buffer.slot] == operand
                assert evaluate(buffer.bytes, sizes) <= evaluate(region.slots[buffer.slot], sizes)


@pytest.mark.parametrize(("position", "whole_too"), [(0, False), (-1, False), (0, True)])
def test_a_classifier_computes_one_position_of_its_last_layer(position, whole_too):
    def classify(b, x):
        chosen = b.Gather(x, [position], axis=1)
        return b.Concat(chosen, x, axis=1) if whole_too else chosen

    model = encoder(layers=1, between=classify)
    engine, feed = Engine(model, threads=1), tokens(3, 19)
    products = [op for op in engine.plan.regions[0].operations if isinstance(op, Linear)]
    rows = math.prod(evaluate(d, {"batch": 3, "length": 19}) for d in products[-1].shape[:-1])
    assert rows == (57 if whole_too else 3)
    assert_same(on_plan(engine, feed), unoptimised(model).run(None, feed))


def test_projections_of_one_tensor_are_joined():
    c = Case()
    x = c.given("n", 7)
    biased = [c.Add(c.normal(width), c.MatMul(x, c.normal(7, width))) for width in (1, 5, 18)]
    bare = [c.MatMul(x, c.normal(7, width)) for width in (2, 4)]
    activated = c.Relu(c.MatMul(x, c.normal(7, 3)))
    (region,) = c.check(*map(c.Transpose, biased + bare), activated, at=SIZES).plan.regions
    assert sorted(op.shape[-1] for op in region.operations if isinstance(op, Linear)) == [3, 6, 24]


def test_a_projection_of_a_normalised_table_is_worked_out_once():
    c = Case()
    table = c.LayerNormalization(c.normal(12, 8), c.normal(8), c.normal(8))
    y = c.Add(c.given("n", 12, 6), c.MatMul(table, c.normal(8, 6)))
    assert kinds(c.check(y, at=[{"n": 2}]).plan) == ["Map"]


@pytest.mark.parametrize(
    "use",
    [
        lambda c, x, z, g: c.Add(c.Mul(c.Sub(1.0, z), g), c.Mul(z, x)),
        lambda c, x, z, g: c.Concat(z, c.Neg(z), g, axis=1),
    ],
    ids=["highway", "concat"],
)
def test_a_product_that_two_steps_need_is_computed_once(use):
    c = Case()
    x = c.given("n", 12)
    z, g = (c.Sigmoid(c.MatMul(each, c.normal(12, 12))) for each in (x, c.given("n", 12)))
    assert kinds(c.check(use(c, x, z, g), at=SIZES).plan).count("Linear") == 2
