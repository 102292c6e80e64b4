"""Quantised models: integer steps are exact, and whole models are as accurate as ONNX Runtime."""

import logging

import numpy as np
import onnx
import pytest
from encoders import VOCABULARY, encoder
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from plan.support import MS, Case, kinds, on_plan, plan_of, unoptimised

from shoal.ir.steps import OutsidePlan, Product
from shoal.runtime.engine import Engine


class Quantised(Case):
    def levels(self, *shape, dtype="int8"):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def bytes(self, *shape, dtype="uint8"):
        return self.given(*shape, dtype=dtype, values=self.levels(999, dtype=dtype))

    def scales(self, *shape):
        return self.random.uniform(0.002, 0.004, shape)

    def exact(self, *outputs, **sizes):
        """By the specification. ONNX Runtime's products of bytes saturate on some CPUs."""
        model, feed = self.giving(*outputs), self.feed(**sizes)
        engine = Engine(model, threads=2)
        assert not engine.plan.notes
        expected = ReferenceEvaluator(model).run(None, feed)
        for ours, theirs in zip(on_plan(engine, feed), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)

    def within_a_level(self, *outputs, **sizes):
        model, feed = self.giving(*outputs), self.feed(**sizes)
        engine = Engine(model, threads=1)
        assert not engine.plan.notes
        expected = unoptimised(model).run(None, feed)
        for ours, theirs in zip(on_plan(engine, feed), expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert abs(ours.astype(int) - theirs).max() <= 1
            assert (ours != theirs).mean() < 0.02
            assert len(np.unique(ours)) > 3


def error(a, b):
    return np.linalg.norm(a.astype(float) - b) / np.linalg.norm(b)


def operations(plan):
    return [r.operations[step.operation] for r in plan.regions for step in r.steps]


@pytest.mark.parametrize("zero", [np.uint8(131), np.int8(-3)], ids=["uint8", "int8"])
def test_ties_round_to_even_and_the_ends_saturate(zero):
    b = Quantised()
    x = b.given("n", 3, 11, values=[*np.arange(-9, 9) / 4, 99, -99, 1e9, -1e9])
    by_channel = b.QuantizeLinear(x, [0.5, 1.0, 0.1], np.full(3, zero), axis=-2)
    back = b.DequantizeLinear(by_channel, b.scales(11), b.levels(11, dtype=zero.dtype), axis=2)
    b.check(b.QuantizeLinear(x, 0.5, zero), by_channel, back, at=[{"n": 9}])


@pytest.mark.parametrize("values", [None, [1, 2.5, 7], [-1, -2.5, -7], [0]], ids=str)
def test_dynamic_quantisation_covers_the_whole_batch(values):
    b = Quantised()
    x = b.given("n", 13, values=values)
    # An input, a computed tensor, and a view that hides part of one.
    sources = [x, b.Neg(x), b.Slice(b.Mul(x, 3.0), [1], [2], [1])]
    outputs = [y for each in sources for y in b.several("DynamicQuantizeLinear", 3, each)]
    b.check(*outputs, at=[{"n": 1}, {"n": 700}])


def test_rows_that_share_a_range_are_not_independent():
    b = Quantised()
    model = b.giving(b.several("DynamicQuantizeLinear", 3, b.given("n", 8))[0])
    engine = Engine(model, threads=1)
    assert engine.plan.is_quantised and not engine.plan.rows_independent
    for wild in (np.nan, -np.nan, np.inf, -np.inf):
        with pytest.raises(OutsidePlan):
            on_plan(engine, {"x0": np.float32([[1, 2, wild, 4, 5, 6, 7, -8]])})


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_integer_matrix_products_are_exact(left, right):
    b = Quantised()
    x, zero = b.bytes(2, "n", 37, dtype=left), b.bytes(dtype=left)
    by_weights = b.MatMulInteger(x, b.levels(37, 21, dtype=right), zero, b.levels(21, dtype=right))
    b.exact(by_weights, b.MatMulInteger(x, b.bytes(2, 37, 5, dtype=right), zero), n=19)


@pytest.mark.parametrize(
    ("channels", "filters", "attributes"),
    [
        (3, (10, 3, 5, 5), {"pads": [2, 1, 0, 3], "strides": [2, 2]}),
        (10, (6, 5, 2, 3), {"group": 2, "dilations": [1, 2], "pads": [1] * 4}),
        (9, (18, 1, 3, 3), {"group": 9, "pads": [1] * 4}),
        (1, (4, 1, 3), {"pads": [1, 1]}),
    ],
    ids=["strided", "grouped", "depthwise", "signal"],
)
def test_integer_convolutions_are_exact(channels, filters, attributes):
    b = Quantised()
    x = b.bytes(2, channels, *["h", "w"][: len(filters) - 2])
    b.exact(b.ConvInteger(x, b.levels(*filters), b.bytes(), np.int8(3), **attributes), h=9, w=12)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_linear_operators(dtype):
    b = Quantised()
    zero = np.array(100 if dtype == "uint8" else -28, dtype)
    x, y = ((b.bytes(2, 6, 7, 7, dtype=dtype), scale, zero) for scale in (0.031, 0.0173))
    out, odds = (0.0377, zero), (1 / 256, np.array(np.iinfo(dtype).min, dtype))
    filters = (b.levels(5, 6, 3, 3) // 2, b.scales(5), np.zeros(5, "int8"))
    matrix = (b.levels(7, 7) // 2, b.scales(7), np.zeros(7, "int8"))
    rows, bias = (b.Reshape(x[0], [-1, 7]), *x[1:]), b.levels(7).astype("int32") * 9
    b.within_a_level(
        b.QLinearConv(*x, *filters, *out, bias[:5], pads=[1] * 4),
        b.QLinearMatMul(*x, *matrix, *out),
        b.QGemm(*rows, *matrix, bias, *out, transB=1, alpha=0.7, **MS),
        b.QLinearAdd(*x, *y, *out, **MS),
        b.QLinearMul(*x, *y, *out, **MS),
        b.QLinearSigmoid(*x, *odds, **MS),
        b.QLinearLeakyRelu(*x, *out, alpha=0.2, **MS),
        b.QLinearSoftmax(*y, *odds, axis=-1, opset=13, **MS),
        b.QLinearSoftmax(*y, *odds, opset=11, **MS),
        b.QLinearGlobalAveragePool(*x, *out, channels_last=1, **MS),
        b.QLinearAveragePool(*x, *out, kernel_shape=[3, 3], pads=[1] * 4, **MS),
        b.QLinearConcat(*out, *x, *y, axis=1, **MS),
        b.QLinearWhere(b.given(2, 6, 7, 7, dtype="bool"), *x, *y, *out, **MS),
        b.MaxPool(x[0], kernel_shape=[2, 2]),
    )


def test_depthwise_sums_are_scaled_only_once_they_are_whole():
    b, zero = Quantised(), np.uint8(128)
    filters = (b.levels(8, 1, 3, 3) // 32, 1.0, np.int8(0))
    b.check(b.QLinearConv(b.bytes(1, 8, 20, 20), 0.1, zero, *filters, 1.0, zero, group=8))


@pytest.mark.parametrize(("depth", "bias"), [(8, 2**31 - 1), (140_000, 0)])
def test_a_float_product_never_wraps(depth, bias):
    b = Quantised()
    x = b.DequantizeLinear(b.given(1, depth, dtype="uint8", values=[128]), 1.0)
    weights = b.DequantizeLinear(np.full((depth, 2), -128, np.int8), 1.0)
    b.check(b.Gemm(x, weights, b.DequantizeLinear(np.int32([bias, -bias]), 1.0)))


def test_products_that_give_floats():
    b = Quantised()
    weights, scales, bias = b.levels(20, 9) // 2, b.scales(9), b.normal(9)
    b.check(
        b.DynamicQuantizeMatMul(b.given(3, 20), weights, scales, "", bias, **MS),
        b.MatMulIntegerToFloat(b.bytes(3, 20), weights, 0.1, scales, np.uint8(7), "", bias, **MS),
    )


def test_scales_along_the_depth_stay_in_floats():
    b = Quantised(opset=21)
    x = b.DequantizeLinear(b.bytes(3, 8), 0.1, np.uint8(9))
    by_row = b.DequantizeLinear(b.levels(8, 8), b.scales(8), axis=0)
    by_block = b.DequantizeLinear(b.levels(8, 8), b.scales(3, 8), axis=0, block_size=3)
    engine = b.check(b.MatMul(x, by_row), b.MatMul(x, by_block), b.Gemm(x, by_row, transB=1))
    products = [op for op in operations(engine.plan) if isinstance(op, Product)]
    assert [op.is_integer for op in products] == [False, False, True]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_embedding_tables_stay_in_bytes(axis):
    b = Quantised()
    shape = () if axis is None else [(300, 20)[axis]]
    table = b.DequantizeLinear(b.levels(300, 20), b.scales(*shape), b.levels(*shape), axis=axis)
    engine = b.check(b.Gather(table, b.given(2, "n", dtype="int64")), at=[{"n": 5}])
    buffers = engine.plan.regions[0].buffers
    assert sum(x.bytes for x in buffers if x.kind == "constant") < 1.5 * 300 * 20


def test_bytes_are_never_compared_as_signed():
    b = Quantised()
    assert not plan_of(b.giving(b.Less(b.bytes(9), np.uint8(100)))).regions
    b = Quantised()
    x = b.bytes(40)
    b.check(b.Cast(x, to=TensorProto.FLOAT), b.Cast(x, to=TensorProto.INT64))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def network():
    b = Case()

    def conv(x, *shape, **attributes):
        filters = b.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return b.Conv(x, filters, b.normal(shape[0]), **attributes)

    x = b.MaxPool(b.Relu(conv(b.given("n", 3, 12, 12), 16, 3, 3, 3)), kernel_shape=[2, 2])
    y = conv(b.Relu(conv(x, 16, 1, 3, 3, group=16, pads=[1] * 4)), 16, 16, 1, 1)
    pooled = b.Flatten(b.GlobalAveragePool(b.Relu(b.Add(x, y))))
    return b.giving(b.Gemm(pooled, b.normal(40, 16), b.normal(40), transB=1)), b.feed(n=32)


def transformer():
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (8, 30))
    return encoder(layers=1), {"ids": ids, "mask": np.ones_like(ids)}


U8, S8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
OPERATORS = quantization.QuantFormat.QOperator


@pytest.mark.parametrize(
    ("make", "is_static", "options"),
    [
        (transformer, False, {"per_channel": True, "reduce_range": True}),
        (transformer, True, {"op_types_to_quantize": ["MatMul", "Gather"]}),
        (network, False, {"weight_type": U8}),
        (network, True, {"per_channel": True}),
        (network, True, {"quant_format": OPERATORS, "activation_type": U8, "weight_type": U8}),
    ],
    ids=["dynamic text", "QDQ text", "dynamic image", "QDQ image", "QLinear image"],
)
def test_models_from_the_quantiser_are_as_accurate(tmp_path, caplog, make, is_static, options):
    caplog.set_level(logging.ERROR)
    model, feed = make()
    model = onnx.shape_inference.infer_shapes(model)
    (truth,), path = unoptimised(model).run(None, feed), tmp_path / "model.onnx"
    if is_static:
        quantization.quantize_static(model, path, Samples(feed), **options)
    else:
        quantization.quantize_dynamic(model, path, **options)
    engine = Engine(path, threads=2)
    assert engine.plan.is_quantised and not engine.plan.notes
    products = [op for op in operations(engine.plan) if isinstance(op, Product)]
    assert products and all(op.is_integer for op in products)
    (ours,), (theirs,) = on_plan(engine, feed), unoptimised(onnx.load(path)).run(None, feed)
    assert error(ours, truth) <= 1.1 * error(theirs, truth) < 0.2
    assert engine.plan.rows_independent == is_static
    if make is transformer and not is_static:
        # Queries, keys and values are one product, and no step exists only to find a range.
        assert kinds(engine.plan).count("Linear") == 4
        ranged = [type(op).__name__ for op in operations(engine.plan) if op.extremes]
        assert ranged[1:] == ["Attention", "Norm", "Linear"]
