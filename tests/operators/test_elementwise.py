"""Elementwise operators and reductions against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto
from plan.support import Case, assert_same, kinds, on_plan, plan_of, unoptimised

from shoal.runtime.engine import Engine

SIZES = ({"n": 1, "m": 1}, {"n": 3, "m": 17}, {"n": 7, "m": 64})
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 7.0, 1e-30, 100.0, -100.0]
UNARY = ("Neg", "Abs", "Floor", "Ceil", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf")
UNARY += ("Sigmoid", "IsNaN", "Reciprocal", "Relu", "LeakyRelu", "Gelu", "Identity", "Dropout")
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
TYPES = (TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)


def unary(c, x):
    plain = [getattr(c, op)(x) for op in UNARY]
    return [*plain, c.Gelu(x, approximate="tanh"), c.Swish(x, alpha=1.5), c.LeakyRelu(x, alpha=3.0)]


def test_unary_operators():
    c = Case(24)
    c.check(*unary(c, c.given("n", "m", values=SPECIAL)), at=SIZES)


def test_unary_operators_fold_on_constants():
    c = Case(24)
    engine = c.check(*unary(c, c.constant(np.array(SPECIAL))))
    assert all(len(op.formula) == 1 for op in engine.plan.regions[0].operations)


def test_binary_operators_broadcast():
    c = Case()
    x, y = c.given("n", 1, "m", values=SPECIAL), c.given(13, 1, values=SPECIAL[::-1])
    ops = ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", *COMPARISONS)
    powers = [c.Pow(x, exponent) for exponent in (2.0, 3, -5, 0.5, np.full((1, 1, 1, 1), 2.0))]
    c.check(*(getattr(c, op)(x, y) for op in ops), *powers, c.Sum(x, y, x), c.Max(y), at=SIZES)


def test_the_sign_of_zero_survives():
    c = Case()
    x = c.given(19, values=[0.0, -0.0])
    results = [c.Neg(x), c.Abs(x), c.Mul(x, -1.0), c.Add(x, 0.0), c.Add(x, -0.0), c.Ceil(x)]
    c.check(*map(c.Reciprocal, [*results, c.Relu(x)]))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_wrap_around(dtype):
    c, limits = Case(), np.iinfo(dtype)
    values = [limits.min, limits.max, -7, -1, 0, 3, 2**30]
    x, y = c.given("n", "m", dtype=dtype, values=values), c.given("m", dtype=dtype, values=values)
    results = [getattr(c, op)(x, y) for op in ("Add", "Sub", "Mul", "Less", "Equal")]
    c.check(*results, c.Neg(x), c.Abs(x), c.Div(x, np.array(2, dtype)), c.CumSum(x, 1), at=SIZES)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_by_a_row_shorter_than_a_vector(dtype):
    c = Case()
    divisors = np.array([1, 2, 5], dtype)
    folded = c.Div(np.array([-7, 7, -11], dtype), divisors)
    c.check(c.Div(c.given("n", 3, dtype=dtype), divisors), folded, at=SIZES)


def test_logic():
    c = Case()
    p, q, x = c.given("n", "m", dtype="bool"), c.given("m", dtype="bool"), c.given("n", 1)
    always = c.And(q, np.ones((2, 1, 1), bool))
    results = [c.And(p, q), c.Or(p, q), c.Xor(p, q), c.Not(p), c.Equal(p, q), c.Where(q, x, 2.0)]
    c.check(*results, always, at=SIZES)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [-2.7, -0.5, -0.0, 0.9, 3e8]),
        ("int64", [-(2**40) - 3, -1, 0, 256, 2**32, 2**24 + 1]),
        ("int32", [-(2**31), 0, 256, 2**24 + 1]),
        ("bool", [False, True]),
    ],
)
def test_casts(dtype, values):
    c = Case()
    x, fixed = c.given(37, dtype=dtype, values=values), np.array(values, dtype)
    c.check(*(c.Cast(y, to=to) for to in TYPES for y in (x, fixed)), c.CastLike(x, 1.0))


def test_clip():
    c, old = Case(), Case(9)
    x, i = c.given(41, values=SPECIAL), c.given(11, dtype="int64")
    c.check(c.Clip(x, -1.0, 2.0), c.Clip(x, "", 2.0), c.Clip(x, 3.0, 1.0), c.Clip(i, -2))
    c.check(c.Clip(c.given(), [0.5], [1.0]))
    x = old.given(41, values=SPECIAL)
    old.check(old.Clip(x, min=-1.0, max=2.0), old.Clip(x, min=0.0))


@pytest.mark.parametrize(
    "kind", ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
)
def test_reductions(kind):
    op = f"Reduce{kind}"
    c, old = Case(), Case(11)
    x, reduce = c.given("n", 5, "m"), getattr(c, op)
    c.check(reduce(x, [-1]), reduce(x, [0, -2], keepdims=0), reduce(x, keepdims=0), at=SIZES)
    old.check(getattr(old, op)(old.given(3, 1, 37), axes=[-3, 1]))


@pytest.mark.parametrize(("reverse", "exclusive"), [(0, 1), (1, 0), (1, 1)])
def test_running_sums_in_each_direction(reverse, exclusive):
    c, how = Case(), {"reverse": reverse, "exclusive": exclusive}
    x, n = c.given("n", 5, "m"), c.given(2, "m", dtype="int64")
    c.check(c.CumSum(x, 0, **how), c.CumSum(x, -1, **how), c.CumSum(n, 0, **how), at=SIZES[1:])


def test_logarithms_of_sums_at_the_extremes():
    c = Case()
    x = c.given(200, 2, values=[-np.inf, -1e4, 0.5, 1e4, np.inf])
    engine = Engine(c.giving(c.ReduceLogSumExp(x, [1]), c.ReduceLogSum(c.Abs(x), [1])), threads=1)
    (values,) = c.feed().values()
    expected = [np.logaddexp.reduce(values, 1), np.log(abs(values).sum(1))]
    assert_same([y[:, 0] for y in on_plan(engine, c.feed())], expected)


def test_long_sums_stay_accurate():
    c = Case()
    x, y = c.given(300_007, values=[0.1]), c.given(300_007, 2, values=[0.1])
    engine = Engine(c.giving(c.ReduceSum(x), c.ReduceSum(y, [0]), c.Neg(x)), threads=1)
    row, columns, negated = on_plan(engine, c.feed())
    np.testing.assert_allclose([*row, *columns[0]], 30000.7, rtol=2e-5)
    assert (negated == np.float32(-0.1)).all()


def test_extremes_keep_nan_wherever_it_is():
    c = Case()
    x = c.given(19, 19)
    engine = Engine(c.giving(c.ReduceMax(x, [0]), c.ReduceMin(x, [1])), threads=1)
    feed = {x: np.where(np.eye(19), np.nan, 1).astype("float32")}
    assert all(np.isnan(y).all() for y in on_plan(engine, feed))


def test_sums_of_integers_and_running_sums():
    c = Case()
    i, x = c.given("n", "m", dtype="int32"), c.given("n", "m")
    c.check(c.ReduceSum(i, [0]), c.ReduceSum(i), c.CumSum(x, 0), c.CumSum(i, -1), at=SIZES)


def test_sizes_wrap_around_like_any_integer():
    c = Case()
    n = c.Shape(c.given("n"))
    huge, power = c.Mul(n, 2**62), n
    for _ in range(40):
        power = c.Mul(power, power)
    narrowed = c.Cast(c.Concat(n, [2**40 + 5], axis=0), to=TensorProto.INT32)
    wrapped = c.Mul(c.Concat(n, [2**62], axis=0), [1, 6])
    count = c.Mul(c.Mul(c.Range(0, c.Squeeze(n), 1), 2**62), 6)
    c.check(c.Less(huge, 0), power, narrowed, wrapped, count, at=[{"n": 2}, {"n": 3}])


@pytest.mark.parametrize(
    "build",
    [
        lambda c: c.Div(c.given(3, dtype="int64"), c.given(3, dtype="int64", values=[2])),
        lambda c: c.Div(c.given(3, dtype="int64"), -1),
        lambda c: c.Pow(c.given(3, values=[-1]), 2**24 + 1),
        lambda c: c.CumSum(c.given(1), 0, exclusive=1),
        lambda c: c.ReduceSum(c.given(3), noop_with_empty_axes=1),
        lambda c: c.Tanh(c.given(3, dtype="float64")),
        lambda c: c.Cast(c.given(3), to=TensorProto.UINT32),
        lambda c: c.several("Dropout", 2, c.given(3))[1],
    ],
)
def test_what_has_no_kernel_is_left_to_onnx_runtime(build):
    c = Case()
    model = c.giving(build(c))
    assert not kinds(plan_of(model))
    assert_same(Engine(model, threads=1).run(c.feed()), unoptimised(model).run(None, c.feed()))
