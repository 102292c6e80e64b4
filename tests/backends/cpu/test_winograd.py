"""Winograd gives way to the plain sum wherever its rounding would show."""

import numpy as np
import pytest
from backends.cpu.programs import load, run
from encoders import Builder
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto
from plan.support import plan_of

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.kernels.products.winograd import Winograd
from shoal.backends.cpu.language import host
from shoal.ir import steps
from shoal.ir.parts import parts_of

SHAPE = (1, 16, 18, 23)
TRAINED = np.random.default_rng(0).standard_normal((20, 16, 3, 3), np.float32)
SOBEL = np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]])


def convolved(x, filters):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.einsum("nchwyx,fcyx->nfhw", sliding_window_view(padded, (3, 3), (2, 3)), filters)


def model_of(filters, after=lambda b, y: y):
    b = Builder()
    return b.model(y=after(b, b.Conv(b.input("x", SHAPE), filters, pads=[1] * 4)))


def may_take_winograd(model):
    """Tuning picks among the same candidates."""
    first = next(parts_of(plan_of(model), steps.Conv))
    return any(isinstance(config, Winograd) for config in kernels.candidates(first, host()))


def test_counts_are_exact():
    mask = np.random.default_rng(0).integers(0, 2, SHAPE).astype(np.float32)
    mask[..., 4:12, 5:15] = 0
    ones = np.ones((16, 16, 3, 3), np.float32)
    counts = convolved(mask, ones).astype(np.float32)
    np.testing.assert_array_equal(run(load(model_of(ones), host()), {"x": mask}), counts)
    scaled = load(model_of(ones, lambda b, y: b.Mul(y, 0.1)), host())
    np.testing.assert_array_equal(run(scaled, {"x": mask}), counts * np.float32(0.1))


def test_a_mean_that_is_spelled_as_a_sum_hides_rounding():
    assert may_take_winograd(
        model_of(TRAINED, lambda b, y: b.Sqrt(b.Mul(b.ReduceSum(y, [1]), 0.1)))
    )
    assert not may_take_winograd(model_of(TRAINED, lambda b, y: b.Sqrt(b.ReduceSum(y, [1]))))


def test_a_quotient_of_counts_is_exact():
    b, x = Builder(), np.arange(200, dtype=np.float32)[:, None]
    model = b.model(y=b.Floor(b.Div(b.MatMul(b.input("x", ["n", 1]), [[41.0]]), 41.0)))
    np.testing.assert_array_equal(run(load(model, host()), {"x": x}), x)


@pytest.mark.parametrize(
    "filters",
    [
        np.rint(100 * TRAINED),
        np.concatenate([TRAINED, np.broadcast_to(SOBEL / 8, (1, 16, 3, 3))]),
        np.full_like(TRAINED, 1 / 144),
        TRAINED[:16] * np.eye(2, dtype=np.float32).repeat(8, 0).repeat(8, 1)[..., None, None],
    ],
    ids=["whole", "one Sobel", "box", "two blocks"],
)
def test_filters_made_by_hand(filters):
    assert not may_take_winograd(model_of(filters))


@pytest.mark.parametrize(
    "after",
    [
        lambda b, y: b.Equal(y, b.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4)),
        lambda b, y: b.Cast(b.Mul(b.Relu(y), 255.0), to=TensorProto.UINT8),
        lambda b, y: b.ArgMax(y, axis=3),
        lambda b, y: b.Div(1.0, y),
        lambda b, y: b.Sign(b.Softplus(y)),
    ],
    ids=["peaks", "bytes", "ArgMax", "divisor", "on ONNX Runtime"],
)
def test_results_that_are_told_apart(after):
    assert not may_take_winograd(model_of(TRAINED, after))


@pytest.mark.parametrize(
    ("filters", "after"),
    [
        (TRAINED * (np.arange(20) % 2)[:, None, None, None].astype("f"), lambda b, y: y),
        (TRAINED.astype(np.float16).astype(np.float32), lambda b, y: b.Div(y, 6.0)),
        (TRAINED, lambda b, y: b.ArgMax(b.Conv(y, b.normal(3, 20, 1, 1)), axis=1)),
        (TRAINED, lambda b, y: b.Reshape(y, b.Cast(b.Shape(y), to=TensorProto.INT64))),
    ],
    ids=["dead filters", "halves", "classifier", "sizes"],
)
def test_ordinary_networks_keep_it(filters, after):
    assert may_take_winograd(model_of(filters, after))


def hard_images():
    random = np.random.default_rng(0)
    spots = random.random(SHAPE[2:]) < 0.03
    for value in (10, 1e3, 65535, -9999, -3.4e36, np.inf, np.nan):
        for channels in (slice(None), slice(3, 4)):
            x = random.normal(0.1, 0.02, SHAPE).astype(np.float32)
            x[:, channels, spots] = value
            yield x
    x = random.standard_normal(SHAPE, np.float32)
    x[..., 5:9, 2:] = 0
    yield from (x, x * np.float32(1e-30))


def test_each_pixel_is_as_accurate_as_its_own_window_allows(cpu):
    default = load(model_of(TRAINED), cpu)
    operations = default.region.operations
    (i,) = (i for i, op in enumerate(operations) if isinstance(op, steps.Conv))
    for config in kernels.candidates(operations[i], cpu)[:3]:
        configs = [config if n == i else c for n, c in enumerate(default.choices.configs)]
        program = default.under(Choices(tuple(configs)))
        for x in hard_images():
            actual, expected = run(program, {"x": x}), convolved(x, TRAINED)
            is_finite = np.isfinite(expected)
            np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
            error = np.subtract(actual, expected, out=np.zeros_like(expected), where=is_finite)
            sizes = np.where(is_finite, abs(expected), 0).max(1, keepdims=True)
            assert (abs(error) <= 3e-5 * sizes).all(), config


def test_an_offset_that_the_filters_cancel():
    filters = TRAINED - TRAINED.mean((1, 2, 3), keepdims=True)
    x = np.random.default_rng(0).normal(1000, 1, SHAPE).astype(np.float32)
    default = load(model_of(filters), host())
    direct = default.under(
        Choices(tuple(kernels.trusted(op, host()) for op in default.region.operations))
    )
    assert direct is not default
    inner = np.s_[..., 1:-1, 1:-1]
    np.testing.assert_array_equal(run(default, {"x": x})[inner], run(direct, {"x": x})[inner])
