"""Products, norms, softmax and attention against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from plan.support import Case, assert_same, kinds, on_plan

from shoal.runtime.engine import Engine

SIZES = ({"n": 1, "m": 1}, {"n": 3, "m": 17}, {"n": 2, "m": 70})


@pytest.mark.parametrize(
    ("left", "right"),
    [(("n", 1, "m", 7), (3, 7, "m")), (("m",), ("n", "m", 5)), ((2, "n", "m"), ("m",))],
)
def test_products_broadcast(left, right):
    c = Case()
    c.check(c.MatMul(c.given(*left), c.given(*right)), at=SIZES)


def test_a_column_from_the_data_takes_sums_of_products():
    c = Case()
    a, b, column = c.given("n", 5, "k"), c.given("n", "k", 5), c.given("n", "k", 1)
    products = (c.MatMul(x, column) for x in (a, c.Transpose(b, perm=[0, 2, 1])))
    engine = c.check(*products, at=[{"n": 2, "k": 19}, {"n": 1, "k": 1}])
    assert "MatMul" not in kinds(engine.plan)


@pytest.mark.parametrize("columns", [5, 128, "m"])
def test_one_row_times_a_computed_matrix(columns):
    c = Case()
    y = c.Relu(c.MatMul(c.given("n", 1, "k"), c.given("n", "k", columns)))
    c.check(y, at=[{"n": 2, "k": k, "m": m} for k, m in ((0, 3), (1, 1), (19, 200), (9000, 70))])


def test_products_with_constants():
    c = Case()
    x = c.given("n", "m", 13)
    c.check(
        c.MatMul(c.Transpose(x, perm=[1, 0, 2]), c.normal(13, 37)),
        c.MatMul(x, c.normal(13)),
        c.MatMul(x, c.normal(2, 1, 13, 3)),
        c.MatMul(c.normal(5, 13), c.Transpose(x, perm=[0, 2, 1])),
        at=SIZES,
    )


def test_gemm():
    c = Case()
    x, column = c.given("m", 7), c.given("m", 1)
    c.check(
        c.Gemm(x, c.normal(19, 7), column, transB=1, alpha=0.5, beta=-2.0),
        c.Gemm(x, x, transA=1),
        c.Gemm(x, c.normal(7, 1), [np.nan], beta=0.0),
        at=SIZES,
    )


def test_a_convolution_over_patches_drops_the_ragged_edge():
    c = Case()
    y = c.Conv(c.given(2, 3, "n", "m"), c.normal(5, 3, 2, 4), c.normal(5), strides=[2, 4])
    c.check(y, at=[{"n": 2, "m": 4}, {"n": 7, "m": 19}])


def test_norms():
    c = Case(23)
    x, wide = c.given("n", 3, 13), c.given("n", "m")
    c.check(
        c.LayerNormalization(x, c.normal(13), c.normal(13)),
        c.LayerNormalization(x, c.normal(3, 13), axis=1, epsilon=0.5),
        c.RMSNormalization(x, c.normal(13)),
        c.RMSNormalization(wide, c.given("m"), epsilon=0.25),
        at=SIZES,
    )


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(opset):
    c = Case(opset)
    x = c.Mul(c.given("n", 5, "m"), 50.0)
    c.check(c.Softmax(x), c.Softmax(x, axis=0), c.Softmax(x, axis=-2), at=SIZES)


def test_softmax_of_rows_that_are_not_finite():
    c = Case()
    x = c.given(6, 11)
    p = c.Softmax(x)
    model = c.giving(p, c.Where(c.IsNaN(p), 0.0, p))
    rows = c.feed()[x]
    rows[0], rows[1, 1:], rows[2, 9], rows[3, 0] = -np.inf, -np.inf, np.inf, np.nan
    rows[4] = np.finfo("float32").min
    with np.errstate(invalid="ignore"):
        expected = ReferenceEvaluator(model).run(None, {x: rows})
    assert_same(on_plan(Engine(model, threads=1), {x: rows}), expected)


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_shared_heads(causal):
    c = Case(23)
    q, k, v = c.given(2, 4, "n", 5), c.given(2, 2, "m", 5), c.given(2, 2, "m", 9)
    y = c.Attention(q, k, v, c.given("n", "m"), is_causal=causal, scale=0.3)
    assert kinds(c.check(y, at=SIZES).plan).count("Attention") == 1


def test_attention_on_joined_heads():
    c = Case(23)
    q, k, v = (c.given("n", "m", 16) for _ in "qkv")
    engine = c.check(c.Attention(q, k, v, q_num_heads=2, kv_num_heads=2), at=SIZES)
    assert kinds(engine.plan) == ["Attention"]


@pytest.mark.parametrize(
    ("dtype", "values"), [("bool", [False, False, True]), ("float32", [-np.inf, -np.inf, 0])]
)
def test_attention_gives_zeros_for_a_fully_masked_row(dtype, values):
    c = Case(24)
    q, k, v = c.given(1, 2, 13, 4), c.given(1, 2, 3, 4), c.given(1, 2, 3, 4)
    engine = c.check(c.Attention(q, k, v, c.given(13, 3, dtype=dtype, values=values)))
    (y,) = on_plan(engine, c.feed())
    assert 0 < (y == 0).all(-1).sum() < 26


def test_a_row_masked_by_the_lowest_float_is_averaged_as_specified():
    """ONNX Runtime gives zeros here, unlike the specification and its own Softmax."""
    c = Case(23)
    q, k, v = (c.given(1, 2, 3, 4) for _ in "qkv")
    model = c.giving(c.Attention(q, k, v, c.given(3, 3, values=[np.finfo("float32").min])))
    expected = ReferenceEvaluator(model).run(None, c.feed())
    assert expected[0].all()
    assert_same(on_plan(Engine(model, threads=1), c.feed()), expected)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_extremes_of_integers_down_columns(dtype):
    c = Case()
    x = c.given("m", 37, dtype=dtype)
    c.check(c.ReduceMax(x, [0]), c.ReduceMin(x, [0]), at=SIZES)
