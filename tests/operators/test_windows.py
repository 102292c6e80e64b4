"""Convolutions, pooling and resampling, against ONNX Runtime."""

import numpy as np
import pytest
from plan.support import Case, assert_same, kinds, plan_of, unoptimised

from shoal.ir.parts import parts_of
from shoal.ir.steps import Access
from shoal.runtime.engine import Engine

SIZES = [{"n": 1, "d": 8, "h": 9, "w": 10}, {"n": 3, "d": 11, "h": 14, "w": 31}]


def filters(c, features, *rest):
    return c.random.standard_normal((features, *rest)) / np.sqrt(np.prod(rest))


def random_geometry(random, rank, *, pooling=False):
    taps = random.integers(1 + pooling, 5, rank)
    attributes = {"strides": random.integers(1, 4, rank).tolist()}
    mode = random.choice(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    if mode == "NOTSET":
        attributes["pads"] = random.integers(0, np.tile(taps + (not pooling), 2)).tolist()
        attributes["dilations"] = random.integers(1, 3, rank).tolist()
        return taps.tolist(), attributes
    return taps.tolist(), {"auto_pad": mode, "strides": np.minimum(attributes["strides"], taps)}


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.long
def test_random_convolutions(seed):
    c = Case(seed=seed)
    rank, groups = 1 + seed % 3, int(c.random.choice([1, 1, 2, 3, 9]))
    channels, features = (int(c.random.choice([1, 1, 2, 5, 8, 19])) for _ in range(2))
    taps, attributes = random_geometry(c.random, rank)
    x = c.given("n", channels * groups, *(["d", "h", "w"] if seed % 2 else [9, 11, 13])[-rank:])
    weights = filters(c, features * groups, channels, *taps)
    y = c.Conv(x, weights, c.normal(features * groups), group=groups, **attributes)
    c.check(c.Relu(y), at=SIZES)


@pytest.mark.parametrize("seed", range(24))
def test_random_pooling(seed):
    c = Case(seed=seed)
    rank, is_fixed = 1 + seed % 3, seed % 4 < 2
    taps, attributes = random_geometry(c.random, rank, pooling=True)
    if is_fixed and "pads" in attributes:
        attributes["ceil_mode"] = int(c.random.integers(2))
    x = c.given(
        "n", 2 if seed % 5 < 2 else 11, *([9, 11, 23] if is_fixed else ["d", "h", "w"])[-rank:]
    )
    if seed % 2:
        y = c.MaxPool(x, kernel_shape=taps, **attributes)
    else:
        counts = int(c.random.integers(2)) * (not attributes.get("ceil_mode"))
        y = c.AveragePool(x, kernel_shape=taps, count_include_pad=counts, **attributes)
    c.check(y, at=SIZES)


@pytest.mark.parametrize(
    ("mode", "transform", "rounding"),
    [
        ("nearest", "asymmetric", "floor"),
        ("nearest", "half_pixel", "round_prefer_floor"),
        ("nearest", "align_corners", "round_prefer_ceil"),
        ("nearest", "pytorch_half_pixel", "ceil"),
        ("linear", "half_pixel", "floor"),
        ("linear", "align_corners", "floor"),
        ("cubic", "pytorch_half_pixel", "floor"),
    ],
)
def test_resize(mode, transform, rounding):
    c = Case()
    how = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": rounding}
    free = c.Conv(c.given("n", 2, "h", "w"), filters(c, 9, 2, 1, 1))
    fixed = c.given(2, 3, 6, 10)
    c.check(
        c.Resize(free, "", [1.0, 1, 2, 3], **how),
        c.Resize(fixed, "", "", [2, 3, 13, 4], **how),
        c.Resize(fixed, "", [1, 1, 0.5, 1.5], **how),
        at=SIZES,
    )


def test_a_crop_that_keeps_the_size_is_not_skipped():
    c = Case()
    box, how = [0, 0, 0.2, 0.2, 1, 1, 0.7, 0.7], "tf_crop_and_resize"
    y = c.Resize(c.given(1, 1, 4, 4), box, "", [1, 1, 4, 4], coordinate_transformation_mode=how)
    assert how in plan_of(c.giving(y)).notes[0]


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_modes(mode):
    c = Case()
    x = c.Conv(c.given("n", 3, "h", "w"), filters(c, 8, 3, 1, 1))
    y = c.Conv(c.Pad(x, [0, 0, 2, 0, 0, 0, 1, 3], mode=mode), filters(c, 4, 8, 3, 3))
    engine = c.check(y, c.Pad(c.given(2, 5), [1, 3, 0, 1], 2.5, mode=mode), at=SIZES)
    assert (kinds(engine.plan).index("Conv") == 2) == (mode == "constant")


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ([2, 2], {"strides": [2, 2]}),
        ([4, 3], {"strides": [2, 3], "pads": [1, 0, 1, 2], "output_padding": [1, 1]}),
        ([6], {"strides": [2], "pads": [2, 2]}),
        ([3, 4], {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ([5], {"strides": [2], "auto_pad": "SAME_LOWER", "output_padding": [1]}),
    ],
)
def test_transposed_convolution(taps, attributes):
    c = Case()
    x = c.given("n", 9, *["h", "w"][: len(taps)])
    c.check(c.ConvTranspose(x, filters(c, 9, 5, *taps), c.normal(5), **attributes), at=SIZES)


@pytest.mark.parametrize("seed", range(18))
def test_random_transposed_convolutions(seed):
    c = Case(seed=seed)
    rank, groups = 1 + (seed % 3 == 0), int(c.random.choice([1, 1, 2, 9]))
    channels, features = (int(c.random.choice([1, 1, 2, 9])) for _ in range(2))
    taps, strides, dilations = (c.random.integers(1, top, rank) for top in (7, 5, 4))
    how = {"strides": strides, "dilations": dilations, "output_padding": c.random.integers(strides)}
    how = {name: x.tolist() for name, x in how.items()}
    x = c.given("n", channels * groups, *(["h", "w"] if seed % 2 else [11, 13])[-rank:])
    weights, bias = filters(c, channels * groups, features, *taps), c.normal(features * groups)
    pads = c.random.integers(0, 4, 2 * rank).tolist()
    c.check(c.ConvTranspose(x, weights, bias, group=groups, pads=pads, **how), at=SIZES)


def test_a_transposed_convolution_to_a_given_size_keeps_an_infinity_to_its_own_taps():
    c = Case()
    x, weights = c.given(1, 1, 5, 6, values=[1, 2, 3, np.inf]), abs(filters(c, 1, 2, 3, 3))
    c.check(c.ConvTranspose(x, weights, strides=[2, 2], output_shape=[10, 11]))


@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric", "pytorch_half_pixel"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_by_fractions(mode, transform):
    c = Case()
    how = {"mode": mode, "coordinate_transformation_mode": transform}
    c.check(
        c.Resize(c.given("n", 2, "h", "w"), "", [1, 1, 0.7, 1.5], **how),
        c.Resize(c.given(1, 2, 7, 11), "", [1, 1, 1.2345, 0.5], **how),
        c.Resize(c.given(1, 2, "t"), "", [1, 1, 1 / 300], **how),
        at=[SIZES[0] | {"t": 899}, SIZES[1] | {"t": 900}, {"n": 1, "h": 10, "w": 3, "t": 2101}],
    )


def test_filters_that_are_computed_from_constants():
    c = Case()
    raw, gain = c.normal(6, 4, 3), c.normal(1, 1, 3)
    weight_norm = c.Mul(c.Div(raw, c.ReduceL2(raw, [0, 1])), gain)
    spectral = c.Div(raw, c.MatMul(c.normal(1, 6), c.MatMul(c.Flatten(raw), c.normal(12, 1))))
    x = c.given("n", 4, "w")
    assert "Reduce" not in str(
        kinds(c.check(c.Conv(x, weight_norm), c.Conv(x, spectral), at=SIZES).plan)
    )


def _exported_group_norm(c, x):
    y = c.InstanceNormalization(c.Reshape(x, [0, 5, -1]), c.normal(5), c.normal(5))
    return c.Reshape(y, c.Shape(x))


@pytest.mark.parametrize("pixels", [["w"], ["h", "w"]])
@pytest.mark.parametrize(
    "between",
    [
        lambda c, x: c.InstanceNormalization(x, c.normal(40), c.normal(40)),
        lambda c, x: c.GroupNormalization(x, c.normal(40), c.normal(40), num_groups=5),
        _exported_group_norm,
    ],
)
def test_channels_stay_last_between_convolutions(pixels, between):
    c, taps = Case(21), [1] * len(pixels)
    x = c.Conv(c.given("n", 8, *pixels), filters(c, 40, 8, *taps), np.ones(40))
    y = c.Conv(between(c, x), filters(c, 8, 40, *taps))
    engine = c.check(y, at=[SIZES[0], {"n": 2, "h": 1, "w": 9000}])
    assert transposing_steps(engine.plan) == 2  # At the network's two ends.


def transposing_steps(plan):
    (region,) = plan.regions
    operations = (region.operations[step.operation] for step in region.steps)
    return sum(any(x.strides[-1] not in (0, 1) for x in parts_of(op, Access)) for op in operations)


def test_tokens_are_resized_and_joined_as_images_where_they_lie():
    c = Case()
    tokens = c.MatMul(c.given("n", 36, 8), c.normal(8, 16))
    image = c.Reshape(c.Transpose(tokens, perm=[0, 2, 1]), [0, 16, 6, 6])
    scales = np.float32([1, 1, 2, 2])
    x = c.Concat(*(c.Resize(image, "", scales, mode=m) for m in ("linear", "nearest")), axis=1)
    y = c.Transpose(c.Conv(x, filters(c, 8, 32, 1, 1)), perm=[0, 2, 3, 1])
    assert transposing_steps(c.check(y, at=SIZES).plan) == 0


def test_a_window_over_whole_rows_is_one_along_a_line():
    c = Case()
    y = c.Conv(c.given("n", 2, "h", 10), filters(c, 6, 2, 3, 10), pads=[1, 0, 2, 0])
    assert "of 20 channels" in c.check(y, at=SIZES).explain()


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_few_features_get_one_for_each_tap_along_the_width(rank):
    c, how = Case(), {"pads": [2] * rank + [1] * rank, "dilations": [2] * rank}
    x = c.given("n", 24, *["d", "h", "w"][-rank:])
    y = c.Conv(x, filters(c, 3, 24, *[2, 3, 5][-rank:]), c.normal(3), **how)
    assert "× 15, windows" in c.check(y, at=SIZES).explain()


@pytest.mark.parametrize("each", [2, 4])
def test_small_groups_keep_an_infinity_to_themselves(each):
    c = Case()
    x = c.given("n", 5 * each, "h", "w", values=[*range(-50, 50), np.inf])
    y = c.Conv(x, filters(c, 5 * each, each, 2, 3), group=5, pads=[1] * 4, strides=[2, 1])
    assert f"in groups of {each}" in c.check(y, at=SIZES).explain()


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_a_wide_pool_takes_one_axis_at_a_time(op_type):
    c, how = Case(), {"kernel_shape": [5, 9], "strides": [1, 2], "pads": [2, 4, 1, 3]}
    y = getattr(c, op_type)(c.given("n", 11, "h", "w"), **how)
    assert kinds(c.check(y, at=SIZES).plan).count("Sliding") == 2


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_volumes(groups):
    c = Case()
    x, how = c.given("n", 4, "d", "h", "w"), {"group": groups, "strides": [2, 1, 2]}
    y = c.Conv(x, filters(c, 4, 4 // groups, 3, 2, 3), c.normal(4), pads=[1] * 6, **how)
    c.check(y, c.ConvTranspose(y, filters(c, 4, 1, 3, 1, 2), **how), at=SIZES)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_sampling_at_given_places(mode, padding):
    c, how = Case(), {"mode": mode, "padding_mode": padding}
    x, grid = c.given("n", 5, "h", "w"), c.given("n", 7, "d", 2)
    volume = c.GridSample(c.given("n", 2, 3, "h", 4), c.given("n", 2, 3, 5, 3), **how)
    c.check(c.GridSample(x, grid, align_corners=1, **how), volume, at=SIZES)


@pytest.mark.parametrize("is_aligned", [0, 1])
def test_an_affine_grid(is_aligned):
    c = Case()
    size = c.Shape(c.given("n", 1, "h", "w"))
    c.check(c.AffineGrid(c.given("n", 2, 3), size, align_corners=is_aligned), at=SIZES)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_resizing_in_early_opsets(op_type, opset, mode):
    c = Case(opset)
    y = getattr(c, op_type)(c.given("n", 3, "h", "w"), np.float32([1, 1, 2, 1.5]), mode=mode)
    c.check(y, at=SIZES)


def test_norms_shuffles_and_activations():
    c = Case()
    x = c.given("n", 8, "h", "w")
    c.check(
        c.InstanceNormalization(x, c.normal(8), c.normal(8)),
        *(c.DepthToSpace(x, blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
        c.SpaceToDepth(c.given("n", 3, 4, 6), blocksize=2),
        c.LRN(x, size=3, alpha=0.5),
        c.PRelu(x, c.normal(8, 1, 1)),
        c.HardSwish(x),
        c.HardSigmoid(x, alpha=0.5),
        c.GlobalMaxPool(x),
        c.AveragePool(c.given(2, 3, 5, 4), kernel_shape=[99, 99], strides=[99, 99], ceil_mode=1),
        at=SIZES,
    )


def batch_norm(c, x, channels):
    gain, bias, mean = (c.random.standard_normal(channels) for _ in range(3))
    return c.BatchNormalization(x, gain, bias, mean, c.random.uniform(0.5, 2, channels))


def network(c):
    """A stem, a residual block, squeeze and excitation, a branch and a classifier."""
    x = c.Conv(c.given("n", 3, "h", "w"), filters(c, 16, 3, 3, 3), strides=[2, 2], pads=[1] * 4)
    x = c.MaxPool(c.Relu(batch_norm(c, x, 16)), kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    y = c.Conv(x, filters(c, 16, 16, 3, 3), c.normal(16), pads=[1] * 4)
    x = c.Relu(c.Add(batch_norm(c, y, 16), x))
    y = c.Clip(
        batch_norm(c, c.Conv(x, filters(c, 16, 1, 3, 3), group=16, pads=[1] * 4), 16), 0.0, 6.0
    )
    y = c.Mul(y, c.Sigmoid(c.Conv(c.GlobalAveragePool(y), filters(c, 16, 16, 1, 1))))
    x = c.Conv(c.Concat(x, y, axis=1), filters(c, 8, 32, 1, 1))
    return c.Gemm(c.Flatten(c.GlobalAveragePool(x)), c.normal(8, 5))


def test_a_network_keeps_one_layout_and_fuses_what_follows_each_convolution():
    c = Case()
    engine = c.check(network(c), at=SIZES)
    (region,) = engine.plan.regions
    assert kinds(engine.plan)[:4] == ["Conv", "Sliding", "Conv", "Sliding"]
    stem, _, residual = region.operations[:3]
    assert [term.op for term in stem.epilogue if term.args] == ["add", "max"]
    assert [term.op for term in residual.epilogue if term.args] == ["add", "add", "max"]
    assert kinds(engine.plan).count("Map") == 5  # Three for the means and two to concatenate.
    assert region.batch == "n"


def test_a_convolution_with_two_uses_keeps_its_weights():
    c = Case()
    x = c.Conv(c.given("n", 3, "h", "w"), filters(c, 4, 3, 3, 3))
    assert kinds(c.check(x, batch_norm(c, x, 4), at=SIZES).plan).count("Conv") == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, 1e9])
@pytest.mark.parametrize("place", [(0, 0), (2, 2), (3, 6), (15, 15)])
def test_a_wild_pixel_spoils_only_its_own_windows(value, place):
    c = Case()
    model = c.giving(c.Conv(c.given(1, 16, 16, 16), filters(c, 16, 16, 3, 3), pads=[1] * 4))
    engine, feed = Engine(model, threads=1), c.feed()
    assert "winograd=4" in engine.explain()
    feed["x0"][0, 3][place] = value
    (ours,), (theirs,) = engine.run(feed), unoptimised(model).run(None, feed)
    tame = np.abs(theirs) < 100
    assert_same([ours[tame]], [theirs[tame]])
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))


def test_what_has_no_kernel_says_why():
    c = Case()
    y = c.Conv(c.given(1, 2, 4, 4, 4, 4), filters(c, 2, 2, 1, 1, 1, 1))
    assert "over three spatial axes" in plan_of(c.giving(y)).notes[0]
