"""The attention operators, with their caches, against ONNX Runtime and the specification."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from plan.support import MS, Case, assert_same, kinds, on_plan, plan_of, unoptimised

from shoal.errors import InputError
from shoal.runtime.engine import Engine

PROMPT, STEP = {"n": 2, "new": 11, "past": 0, "all": 11}, {"n": 2, "new": 1, "past": 9, "all": 10}
MORE = {"n": 1, "new": 7, "past": 13, "all": 20}


def lengths(c, *shape):
    return c.given(*shape, dtype="int32", values=[0, 3, 5, 30])


def flags(c, *shape):
    return c.given(*shape, dtype="int32", values=[0, 1, 1])


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (lambda c: "", {"qkv_hidden_sizes": [24, 24, 48], "scale": 0.5}),
        (lambda c: lengths(c, "n"), {"mask_filter_value": -3.4e38}),
        (lambda c: c.Concat(lengths(c, "n"), flags(c, "n"), axis=0), {"mask_filter_value": -3.0}),
        (lambda c: flags(c, "n", "new"), {"unidirectional": 1, "mask_filter_value": -3.0}),
        (lambda c: flags(c, "n", "new", "new"), {"unidirectional": 1, "mask_filter_value": -3.0}),
    ],
)
def test_attention_that_projects(mask, attributes):
    c = Case()
    x, bias = c.given("n", "new", 20), c.given(1, 2, "new", "new")
    y = c.Attention(
        x, c.normal(20, 96), c.normal(96), mask(c), "", bias, num_heads=2, **attributes, **MS
    )
    engine = c.check(y, at=[{"n": 3, "new": 11}, {"n": 1, "new": 1}])
    assert kinds(engine.plan).count("Attention") == 1


def test_attention_that_projects_with_a_cache():
    c = Case()
    operands = c.given("n", "new", 16), c.normal(16, 48), c.normal(48), flags(c, "n", "all")
    past, how = c.given(2, "n", 2, "past", 8), {"num_heads": 2, "mask_filter_value": -5.0}
    y = c.several("Attention", 2, *operands, past, unidirectional=1, **how, **MS)
    c.check(*y, at=[PROMPT, STEP, MORE])


def test_quantised_attention():
    c = Case()
    x, weights = (
        c.given("n", "new", 16, dtype="uint8", values=range(256)),
        c.random.integers(-60, 60, (16, 48)),
    )
    operands = weights.astype("int8"), c.normal(48), 0.01, c.random.uniform(0.005, 0.01, 48)
    y = c.QAttention(x, *operands, flags(c, "n", "new"), np.uint8(120), num_heads=2, **MS)
    c.check(y, at=[PROMPT])


def test_multi_head_attention():
    c = Case()
    q, k, v = (c.given("n", "new", 16) for _ in range(3))
    rest = c.normal(48), flags(c, "n", "all"), c.given("n", 1, "new", "all")
    past = (c.given("n", 2, "past", 8) for _ in range(2))
    how = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -4.0}
    own = c.several("MultiHeadAttention", 3, q, k, v, *rest, *past, **how, **MS)
    across = c.given("n", 2, "all", 8), c.given("n", 2, "all", 8)
    c.check(*own, c.MultiHeadAttention(q, *across, num_heads=2, **MS), at=[PROMPT, STEP, MORE])


def grouped(c, packed=False, pairs=0, cached=True, extras=(), **attributes):
    """As ONNX Runtime GenAI writes it. The last input is the mask that gives the lengths."""
    qkv = (
        [c.given("n", "new", 128), "", ""]
        if packed
        else [c.given("n", "new", 16 * h) for h in (4, 2, 2)]
    )
    past = [c.given("n", 2, "past", 16) if cached else "" for _ in range(2)]
    extras, mask = [extra(c) for extra in extras], c.given("n", "all", dtype="int32", values=[1])
    last, total = c.Sub(c.ReduceSum(mask, [1], keepdims=0), np.int32(1)), c.Gather(c.Shape(mask), 1)
    angles = c.random.uniform(0, 6, (40, pairs))
    tables = [np.cos(angles), np.sin(angles)] if pairs else ["", ""]
    how = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(pairs > 0), **attributes, **MS}
    return c.several(
        "GroupQueryAttention", 3, *qkv, *past, last, c.Cast(total, to=6), *tables, *extras, **how
    )


@pytest.mark.parametrize(
    "how",
    [
        {"pairs": 8, "packed": True},
        {"pairs": 8, "rotary_interleaved": 1, "softcap": 1.5, "scale": 0.3},
        {"local_window_size": 4},
        {"pairs": 8, "local_window_size": 1},
        {"pairs": 8, "extras": [lambda c: c.given("n", "new", dtype="int64", values=range(40))]},
        {"extras": [lambda c: "", lambda c: c.given(1, 4, "new", "all")]},
    ],
)
def test_group_query_attention(how):
    c = Case()
    engine = c.check(*grouped(c, **how), at=[PROMPT, STEP, MORE, MORE | {"past": 25}])
    assert kinds(engine.plan).count("Attention") == 1


@pytest.mark.parametrize(
    ("sizes", "tokens"),
    [
        (PROMPT, [11, 6]),
        (STEP, [4, 10]),
        (PROMPT | {"past": 30}, [8, 11]),
        (STEP | {"past": 30}, [10, 2]),
        (MORE | {"past": 30}, [20]),
    ],
)
def test_rows_of_unequal_lengths_in_a_buffer_with_room_to_spare(sizes, tokens):
    c = Case()
    model, feed = c.giving(*grouped(c, pairs=8)), c.feed(**sizes)
    for row, count in enumerate(tokens):
        feed["x5"][row, count:] = 0
        for cache in ("x3", "x4"):
            feed[cache][row, :, max(0, count - sizes["new"]) :] = np.nan
    assert_same(on_plan(Engine(model, threads=1), feed), unoptimised(model).run(None, feed))


def test_a_row_shorter_than_its_new_tokens_is_refused():
    c = Case()
    engine, feed = Engine(c.giving(*grouped(c)), threads=1), c.feed(**MORE)
    feed["x5"][:, 3:] = 0
    with pytest.raises(InputError, match="out of range"):
        on_plan(engine, feed)


@pytest.mark.parametrize(
    "how", [{"smooth_softmax": 1}, {"extras": [lambda c: "", lambda c: "", lambda c: c.normal(4)]}]
)
def test_attention_sinks(how):
    c = Case()
    c.check(*grouped(c, **how), at=[PROMPT, STEP])


def test_the_total_length_may_be_an_input():
    c = Case()
    operands = c.given("n", "new", 32), "", "", *(c.given("n", 1, "past", 8) for _ in range(2))
    last, total = c.given("n", dtype="int32", values=[7, 9]), c.given(dtype="int32", values=[10])
    how = {"num_heads": 2, "kv_num_heads": 1, **MS}
    c.check(*c.several("GroupQueryAttention", 3, *operands, last, total, **how), at=[STEP])


def test_group_query_attention_without_a_past():
    c = Case()
    c.check(*grouped(c, cached=False, pairs=8), at=[PROMPT])


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(interleaved):
    c = Case(opset=23)
    flat, heads = c.given("n", "new", 24), c.given("n", 3, "new", 8)
    positions, how = (
        c.given("n", "new", dtype="int64", values=range(30)),
        {"interleaved": interleaved},
    )
    whole, part = ([c.normal(30, pairs) for _ in range(2)] for pairs in (4, 2))
    partly = {"rotary_embedding_dim": 4, "num_heads": 3, **how}
    c.check(
        c.RotaryEmbedding(flat, *part, positions, **partly),
        c.RotaryEmbedding(heads, c.given("n", "new", 4), c.given("n", "new", 4), **how),
        c.RotaryEmbedding(flat, positions, *whole, **how, **MS),
        c.RotaryEmbedding(heads, c.given(1, dtype="int64", values=[5]), *part, **partly, **MS),
        at=[PROMPT, STEP],
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"is_causal": 1, "softcap": 2.0},
        {"left_window_size": 3, "right_window_size": 1},
        {"is_causal": 1, "qk_matmul_output_mode": 3},
    ],
)
@pytest.mark.parametrize("is_cached", [True, False])
def test_onnx_attention_follows_the_specification(attributes, is_cached):
    """ONNX Runtime aligns the causal mask otherwise."""
    c = Case(opset=25)
    q, mask = c.given("n", 4, "new", 8), c.given("new", 9, dtype="bool")
    k, v = (c.given("n", 2, "new" if is_cached else "all", 8) for _ in range(2))
    past = [c.given("n", 2, "past", 8) if is_cached else "" for _ in range(2)]
    counts = [] if is_cached else [c.given("n", dtype="int64", values=[4, 8])]
    outputs = 4 if "qk_matmul_output_mode" in attributes else 3
    model = c.giving(*c.several("Attention", outputs, q, k, v, mask, *past, *counts, **attributes))
    engine = Engine(model, threads=1)
    for feed in (c.feed(**sizes) for sizes in (PROMPT, STEP, MORE)):
        assert_same(on_plan(engine, feed), ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize(("name", "value"), [("x1", np.nan), ("x1", 3e38), ("x2", np.inf)])
def test_a_masked_key_that_would_show_is_not_skipped(name, value):
    c = Case()
    q, k, v = c.given(1, 12, 8, values=[1]), c.given(1, 8, 40), c.given(1, 40, 8)
    y = c.MatMul(c.Softmax(c.Add(c.MatMul(q, k), np.where(np.arange(40) < 9, 0, -2e38))), v)
    model, feed = c.giving(y), c.feed()
    feed[name][0, -1, -1] = value
    assert_same(on_plan(Engine(model, threads=1), feed), unoptimised(model).run(None, feed))


def test_an_exported_rotation_takes_one_pass():
    c = Case()
    x, cos, sin = c.given("n", 3, "new", 12), c.given("new", 12), c.given("new", 12)
    first, second = c.Slice(x, [0], [6], [3]), c.Slice(x, [6], [12], [3])

    def turned(*halves):
        return c.Add(c.Mul(x, cos), c.Mul(c.Concat(c.Neg(halves[0]), halves[1], axis=3), sin))

    assert kinds(c.check(turned(second, first), at=[PROMPT]).plan) == ["Map"]
    c.check(turned(first, second), at=[PROMPT])


def test_an_exported_decoder_copies_its_cache_once_and_repeats_no_head():
    c = Case()
    q, one = c.given("n", 6, "new", 8), c.constant(1.0)

    def cached():
        cache = c.Concat(c.given("n", 2, "past", 8), c.given("n", 2, "new", 8), axis=2)
        repeated = c.Expand(c.Unsqueeze(cache, [2]), [1, 1, 3, 1, 1])
        return cache, c.Reshape(repeated, c.Concat([0, 6], c.Shape(cache, start=2), axis=0))

    (keys, k), (values, v) = cached(), cached()
    scores = c.MatMul(c.Mul(q, one), c.Mul(c.Transpose(k, perm=[0, 1, 3, 2]), one))
    y = c.MatMul(c.Softmax(c.Add(scores, c.given("n", 1, "new", "all"))), v)
    outputs = c.Reshape(c.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 48]), keys, values
    c.check(*outputs, at=[PROMPT, STEP, MORE])
    assert kinds(plan_of(c.giving(*outputs))) == [*["Map"] * 4, "Attention"]
