"""`Resize` by sizes against exact fractions, on every back end."""

import itertools
import math
from fractions import Fraction
from functools import lru_cache

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from plan.support import Case, on_plan, unoptimised

import shoal
from shoal.analysis.check import faults
from shoal.analysis.inference import analyse
from shoal.backends.mixed import MixedSession
from shoal.backends.reference import ReferenceSession
from shoal.model.reading.source import ModelSource
from shoal.operators.spatial.exact_resize import TRANSFORMS, inexact_resizes
from shoal.runtime.engine import Engine

HALF = Fraction(1, 2)
# Of fractions, given as their floors, what is left of their numerators, and their denominator.
ROUNDED = {
    "floor": lambda floor, rest, d: floor,
    "ceil": lambda floor, rest, d: floor + (rest > 0),
    "round_prefer_floor": lambda floor, rest, d: floor + (2 * rest > d),
    "round_prefer_ceil": lambda floor, rest, d: floor + (2 * rest >= d),
}
WITH_KERNELS = ("asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel")
# Here ONNX Runtime's floats pick other pixels: the sizes, the transform and the rounding.
ORT_IS_WRONG = (49, 28, "asymmetric", "floor")


def position(i, size, count, transform, scale):
    """As the specification words it."""
    if transform == "align_corners":
        return Fraction(i * (size - 1), max(1, count - 1))
    if transform == "asymmetric" or scale == 1:
        return i / scale
    if transform == "pytorch_half_pixel" and count == 1:
        return Fraction(0)
    centre = (i + HALF) / scale
    if transform == "half_pixel_symmetric":
        centre += Fraction(size, 2) * (1 - count / (scale * size))
    return centre if transform == "tf_half_pixel_for_nn" else centre - HALF


@lru_cache(1)
def positions(size, count, transform, scale):
    """They are evenly spaced, so two fractions give all their numerators and one denominator."""
    first, second = (position(i, size, count, transform, scale) for i in (0, 1))
    d = first.denominator * second.denominator
    return *np.divmod(int(first * d) + int((second - first) * d) * np.arange(count), d), d


def pixels(size, count, transform="half_pixel", rounding="round_prefer_floor", scale=None):
    exact = positions(size, count, transform, scale or Fraction(count, size))
    return ROUNDED[rounding](*exact).clip(0, size - 1)


def resize(c, x, sizes, transform="half_pixel", rounding="round_prefer_floor", **more):
    empty = np.zeros(0, np.float32) if c.opset < 13 else ""
    how = {"coordinate_transformation_mode": transform, "nearest_mode": rounding, **more}
    return c.Resize(x, empty, empty, sizes, **how)


@pytest.mark.parametrize("transform", [*WITH_KERNELS, "tf_half_pixel_for_nn"])
@pytest.mark.long
def test_all_pairs_of_sizes_up_to_64(transform):
    c = Case(opset=11)
    x, sizes = c.given("n"), c.Shape(c.given("m"))
    outputs = [resize(c, x, sizes, transform, rounding) for rounding in ROUNDED]
    engine = Engine(c.giving(*outputs), threads=1)
    assert bool(engine.plan.regions) == (transform in WITH_KERNELS)
    for size, count in itertools.product(range(1, 65), repeat=2):
        feed = {"x0": np.arange(size, dtype="float32"), "x1": np.zeros(count, "float32")}
        expected = [pixels(size, count, transform, rounding) for rounding in ROUNDED]
        assert np.array_equal(
            engine.fallback.session.run(engine.info.boundary.names, feed), expected
        ), (size, count)
        assert np.array_equal(engine.run(feed), expected), (size, count)


@pytest.mark.parametrize(
    "case", [(40, 52), (20, 6, "half_pixel", "round_prefer_ceil"), ORT_IS_WRONG, (70001, 100003)]
)
def test_fixed_sizes_on_kernels_and_after_tuning(case):
    (size, count, *how), c = case, Case()
    model = c.giving(resize(c, c.given(1, size), [1, count], *how))
    engine, feed = Engine(model, threads=1), {"x0": np.arange(size, dtype="float32")[None]}
    assert np.array_equal(on_plan(engine, feed)[0][0], pixels(*case))
    engine.tune([feed], budget=0.3)
    assert engine.plan.regions
    assert np.array_equal(engine.fallback.session.run(["y0"], feed)[0][0], pixels(*case))


def in_a_branch(c, write):
    outer, c.nodes = c.nodes, []
    results = [onnx.ValueInfoProto(name=write())]
    branch, c.nodes = helper.make_graph(c.nodes, "branch", [], results), outer
    return c.If(c.given(dtype="bool"), then_branch=branch, else_branch=branch)


@pytest.mark.parametrize(
    "place",
    [
        "kernel",
        "given sizes",
        "noted sizes",
        "unknown rank",
        "region",
        "branch",
        "function",
        "reference",
    ],
)
def test_exact_wherever_the_node_runs(place):
    (size, count, *how), c = ORT_IS_WRONG, Case(opset=21)
    x = c.given(1, size)
    sizes = c.given(2, dtype="int64", values=[1])
    feed = {"x0": np.arange(size, dtype="float32")[None], "x1": np.array([1, count])}
    if place == "branch":
        y = in_a_branch(c, lambda: resize(c, x, sizes, *how))
    elif place == "reference":  # A cast to 4 bits runs there, and takes the whole branch along.
        y = in_a_branch(c, lambda: c.Add(resize(c, x, sizes, *how), _zero_on_the_reference(c)))
    else:
        y = resize(
            c,
            c.Shrink(c.MatMul(x, np.eye(size)), lambd=0.0) if place == "region" else x,
            sizes,
            *how,
        )
    # This changes no pixel, and having no kernel it keeps light work beside it on ONNX Runtime.
    model = c.giving(y if place == "kernel" else c.Shrink(y, lambd=0.0))
    if place == "noted sizes":  # Exporters give an output the input's sizes, true or not.
        model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    if place == "unknown rank":
        for value in model.graph.input:
            value.type.tensor_type.ClearField("shape")
    if place == "function":
        body = [model.graph.node[0]]
        model.functions.append(
            helper.make_function("own", "F", [x, sizes], [y], body, model.opset_import)
        )
        model.graph.node[0].CopyFrom(helper.make_node("F", [x, sizes], [y], domain="own"))
        model.opset_import.add(domain="own", version=1)
    engine, feed = Engine(model, threads=1), c.feed() | feed
    assert len(engine.plan.regions) == 2 * (place in ("kernel", "region"))
    assert isinstance(engine.fallback.session, MixedSession) == (place == "reference")
    assert np.array_equal(engine.run(feed)[0][0], pixels(*ORT_IS_WRONG))


def _zero_on_the_reference(c):
    return c.Cast(c.Cast(np.float32(0), to=TensorProto.INT4), to=TensorProto.FLOAT)


def test_exact_through_onnx_runtimes_own_interface():
    (size, count, *how), c = ORT_IS_WRONG, Case()
    model = c.giving(resize(c, c.given(size), [count], *how))
    x = np.arange(size, dtype="float32")
    assert not np.array_equal(unoptimised(model).run(None, {"x0": x})[0], pixels(*ORT_IS_WRONG))
    assert any("other pixels" in fault.cause for fault in faults(ModelSource(model)))
    session = shoal.InferenceSession(model.SerializeToString())
    (y,) = session.run_with_ort_values(["y0"], {"x0": onnxruntime.OrtValue.ortvalue_from_numpy(x)})
    assert np.array_equal(y.numpy(), pixels(*ORT_IS_WRONG))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float16", "float64", "bool"])
def test_pixels_of_any_type_are_only_moved(dtype):
    (size, count, *how), c = ORT_IS_WRONG, Case()
    model = c.giving(resize(c, c.given("n", size, dtype=dtype), [count], *how, axes=[-1]))
    x = (np.arange(size) + (2**60 if dtype == "int64" else 0)).astype(dtype)[None]
    x[0, 3] = np.inf if "float" in dtype else 0
    engine = Engine(model, threads=1)
    for rows in (x, x[:0]):
        expected = rows[:, pixels(*ORT_IS_WRONG)]
        np.testing.assert_array_equal(engine.run({"x0": rows})[0], expected, strict=True)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
@pytest.mark.parametrize("transform", ["half_pixel", "half_pixel_symmetric", "align_corners"])
def test_a_kept_aspect_ratio(policy, transform):
    c, random = Case(), np.random.default_rng(0)
    x, sizes = c.given(1, "h", "w"), c.given(2, dtype="int64")
    y = resize(c, x, sizes, transform, axes=[2, 1], keep_aspect_ratio_policy=policy)
    engine = Engine(c.giving(y), threads=1)
    for height, width, *wanted in random.integers(8, 40, (150, 4)).tolist():
        scales = Fraction(wanted[0], width), Fraction(wanted[1], height)
        scale = min(scales) if policy == "not_larger" else max(scales)
        rows, columns = (
            pixels(size, math.floor(size * scale + HALF), transform, scale=scale)
            for size in (height, width)
        )
        image = random.random((1, height, width), "float32")
        (y,) = engine.run({"x0": image, "x1": np.array(wanted)})
        assert np.array_equal(y, image[:, rows][:, :, columns])


def weight(t, mode):
    if mode == "linear":
        return np.maximum(0, 1 - t)
    return np.where(t < 1, 1.25 * t**3 - 2.25 * t**2 + 1, -0.75 * (t**3 - 5 * t**2 + 8 * t - 4))


@pytest.mark.parametrize("transform", WITH_KERNELS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolation_does_not_drift_along_an_axis(mode, transform):
    c, random = Case(), np.random.default_rng(0)
    y = resize(c, c.given(2, "n"), c.Shape(c.given(2, "m")), transform, mode=mode)
    engine, reference = Engine(c.giving(y), threads=1), ReferenceSession(c.giving(y), "")
    for size, count in [(1, 5), (7, 1), (9, 9), (40, 52), (61, 17), (30011, 1003)]:
        x = random.standard_normal((2, size), "float32")
        feed = {"x0": x, "x1": np.zeros((2, count), "float32")}
        floor, rest, d = positions(size, count, transform, Fraction(count, size))
        expected = sum(
            x[:, (floor + tap).clip(0, size - 1)] * weight(abs(tap - rest / d), mode)
            for tap in range(-1, 3)
        )
        for (y,) in (
            engine.run(feed),
            engine.fallback.session.run(["y0"], feed),
            reference.run(["y0"], feed),
        ):
            np.testing.assert_allclose(y, expected, atol=3e-5)


@pytest.mark.parametrize("transform", [*TRANSFORMS[:-1], "tf_crop_and_resize"])
@pytest.mark.parametrize(
    "how",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "exclude_outside": 1},
    ],
)
def test_filters_with_a_kept_aspect_ratio(how, transform):
    c = Case()
    how = how | {"axes": [0, -2], "keep_aspect_ratio_policy": "not_smaller"}
    x, box = c.given(23, 17, 2), np.float32([0, 0.25, 1, 0.75])
    if transform == "tf_crop_and_resize":
        how.pop("antialias", None)
    y = c.Resize(x, box, "", [9, 5], coordinate_transformation_mode=transform, **how)
    model, feed = c.giving(y), c.feed()
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(Engine(model, threads=1).run(feed)[0], expected, atol=1e-5)


def test_what_floats_get_right_is_left_to_onnx_runtime():
    c = Case()
    x = c.given(1, 3, 20, 20)
    doubled, smooth = resize(c, x, [1, 3, 40, 60]), resize(c, x, [1, 3, 33, 7], mode="linear")
    assert not inexact_resizes(c.giving(doubled, smooth, c.Resize(x, "", [1, 1, 0.3, 1.3])))


def test_a_size_by_a_scale_is_the_floor_of_the_exact_product():
    c = Case()
    model = c.giving(c.Resize(c.given(3), "", [10 / 3]))
    assert tuple(analyse(model).values["y0"].shape) == (9,)


def test_large_integers_survive_a_scale():
    c = Case()
    model = c.giving(c.Resize(c.given(2, dtype="int64"), "", [2.0]))
    (y,) = Engine(model, threads=1).run({"x0": np.array([2**53 + 1, 7])})
    assert y.tolist() == [2**53 + 1, 2**53 + 1, 7, 7]


def test_the_length_of_a_range_is_exact():
    c = Case()
    model = c.giving(c.Add(c.given(1, dtype="int64"), c.Range(0, 2**61 + 1, 2**60)))
    (y,) = on_plan(Engine(model, threads=1), {"x0": np.array([0])})
    assert y.tolist() == [0, 2**60, 2**61]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_in_a_loop_of_an_old_operator_set(mode):
    c = Case(opset=11)
    x, outer = c.given(1, 1, 2, 1500), c.nodes
    c.nodes = []
    y = resize(c, x, [1, 1, 2, 1100], "asymmetric", "floor", mode=mode)
    kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL}
    inputs = [helper.make_tensor_value_info(name, kind, []) for name, kind in kinds.items()]
    results = [onnx.ValueInfoProto(name=name) for name in (c.Identity("go"), y)]
    body, c.nodes = helper.make_graph(c.nodes, "body", inputs, results), outer
    ramp = np.tile(np.arange(1500, dtype="float32"), (1, 1, 2, 1))
    (y,) = Engine(c.giving(c.Loop(2, True, body=body)), threads=1).run({"x0": ramp})
    exact = np.arange(1100) * 15 / 11
    np.testing.assert_allclose(y[1, 0, 0, 1], exact if mode == "linear" else exact // 1, 3e-7)
