"""Resizing, as gathers along one axis at a time."""

from fractions import Fraction
from functools import reduce

import numpy as np

from shoal.base import sizes
from shoal.base.sizes import Dim, Size, floor_divide
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, replaced, require
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.denotations import kept_axes
from shoal.model.inference.facts import Fact, ShapeCall, Undecided, contents_or_blanks
from shoal.model.inference.shapes import or_unknown
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.operators.registry import define, departs, follows_rows, infers_shapes, lowers
from shoal.operators.spatial.exact_resize import ROUNDINGS, line

_TRANSFORMS = ("asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel")
_MOST_DENOMINATOR = 4096
# Up to this size times a scale's numerator, float32 cannot round a product up to a whole number.
_MOST_EXACT = 1 << 23


@lowers("Resize", "Upsample", versions=range(7, 29))
def resize(g: Graph, call: Call) -> Node:
    x, mode = call[0], call.attribute("mode", "nearest")
    transform = call.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = call.attribute("nearest_mode", "round_prefer_floor")
    if call.opset < 11:  # The scales came second then, and shrinking rounded another way.
        scales = call.optional(1) or g.const(call.attribute("scales", []), "float32")
        require(scales.array is not None and scales.array.min() >= 1, "scales that may shrink")
        call, transform, rounding = call.on([x, None, scales], 11), "asymmetric", "floor"
    sharpness = call.attribute("cubic_coeff_a", -0.75)
    call.attribute("extrapolation_value")  # It concerns a transform that is refused.
    require(x.dtype == "float32" and mode in ("nearest", "linear", "cubic"), "type or mode")
    # These leave alone an axis that keeps its size. A crop, for one, would not.
    require(transform in _TRANSFORMS, f"the transform {transform}")
    require(not call.attribute("antialias") and not call.attribute("exclude_outside"), "filtering")
    require(call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch", "aspect ratio")
    require(rounding in ROUNDINGS, f"the rounding {rounding}")
    for axis, count, scale in _targets(g, call):
        size = x.shape[axis]
        g.assume_at_most(1, size)
        if scale is None:
            floor, past = _exact_positions(g, transform, size, count, mode, rounding)
        else:
            _assume_engines_agree(g, transform, size, count, scale.scalar())
            floor, past = _float_positions(g, transform, size, count, scale, mode, rounding)
        if mode == "nearest":
            x = _along(g, x, axis, floor)
            continue
        weights = _tap_weights(g, past, mode, sharpness)
        terms = (
            g.map("mul", _along(g, x, axis, g.map("add", floor, tap)), _on_axis(g, weight, x, axis))
            for tap, weight in weights.items()
        )
        x = reduce(lambda a, b: g.map("add", a, b), list(terms))
    return x


def _targets(g: Graph, call: Call) -> list[tuple[int, Dim, Node | None]]:
    """Each axis that changes, its new size, and any scale that is given, innermost first."""
    x, scales = call[0], call.optional(2)
    axes = [axis_in(x.rank, axis) for axis in call.attribute("axes", range(x.rank))]
    require(len(set(axes)) == len(axes), "an axis is repeated")
    targets: list[tuple[int, Dim, Node | None]] = []
    if scales is None or 0 in scales.shape:
        for axis, count in zip(axes, call.sizes(3) or [], strict=True):
            if count != x.shape[axis]:
                g.assume_at_most(1, count)
                targets.append((axis, count, None))
        return sorted(targets, key=lambda target: -target[0])
    factors = scales.known()
    require(factors is not None and call.optional(3) is None, "the scales depend on the data")
    for axis, factor in zip(axes, np.asarray(factors), strict=True):
        size = x.shape[axis]
        require(0 < factor < 2**16, "a scale out of range")
        if factor != 1:
            targets.append((axis, _scaled_size(g, size, factor), g.const(factor)))
    return sorted(targets, key=lambda target: -target[0])


def _scaled_size(g: Graph, size: Dim, scale: np.float32) -> Dim:
    """The floor of the product, which ONNX Runtime rounds to float32 first."""
    if isinstance(size, int):
        return int(np.float32(size) * scale)
    ratio = _ratio(scale)
    # That rounding must bring a product that ought to be whole back up to the whole number.
    is_faithful = np.float32(ratio) == scale and float(scale) >= ratio * (1 - 2**-25)
    require(is_faithful, "a scale that is no simple fraction, on a symbolic size")
    if ratio.denominator > 1:
        g.assume_at_most(size * ratio.numerator, _MOST_EXACT)
    return floor_divide(size * ratio.numerator, ratio.denominator)


def _ratio(scale: float | np.float32) -> Fraction:
    return Fraction(float(scale)).limit_denominator(_MOST_DENOMINATOR)


def _assume_engines_agree(g: Graph, transform: str, size: Dim, count: Dim, scale: float) -> None:
    g.assume_at_most(1, count)
    if scale > 1:  # ONNX Runtime copies a tensor that keeps its shape, whatever the scale.
        g.assume_at_most(size + 1, count)
    if transform == "align_corners":  # Its corner is the last pixel, and ONNX's may lie past that.
        g.assume_equal(count * _ratio(scale).denominator, size * _ratio(scale).numerator)


def _exact_positions(
    g: Graph, transform: str, size: Dim, count: Dim, mode: str, rounding: str
) -> tuple[Node, Node]:
    """For each output, the nearest pixel or the one before it, and how far past that it lies."""
    if count != 1 and transform in ("align_corners", "pytorch_half_pixel"):
        g.assume_at_most(2, count)
    a, b, half = line(transform, size, count, count, size, int(count != 1))
    if mode == "nearest":
        halves, units = ROUNDINGS[rounding]
        b += half * halves + units
    # One pixel is added and taken off again, since division rounds toward zero.
    top = g.map("add", g.map("mul", g.positions(count), g.size(a)), g.size(b + 2 * half))
    if mode == "linear":
        top = g.map("min", g.map("max", top, g.size(2 * half)), g.size(2 * half * size))
    whole = g.map("div", top, g.size(2 * half))
    rest = g.map("sub", top, g.map("mul", whole, g.size(2 * half)))
    past = g.map("div", g.map("cast", rest, dtype="float32"), g.float_size(2 * half))
    return g.map("sub", whole, 1), past


def _float_positions(
    g: Graph, transform: str, size: Dim, count: Dim, scale: Node, mode: str, rounding: str
) -> tuple[Node, Node]:
    """The same by a scale. That is a float32, and the steps are ONNX Runtime's."""
    i = g.map("cast", g.positions(count), dtype="float32")
    if transform == "pytorch_half_pixel":
        g.assume_at_most(2, count)
    if transform == "asymmetric":
        source = g.map("div", i, scale)
    elif transform == "align_corners":
        last = g.map("max", g.float_size(count - 1), 1)
        source = g.map("div", g.map("mul", i, g.float_size(size - 1)), last)
    else:
        source = g.map("sub", g.map("div", g.map("add", i, 0.5), scale), 0.5)
    if mode == "linear":
        source = g.map("min", g.map("max", source, 0), g.float_size(size - 1))
    floor = _rounded(g, source, rounding if mode == "nearest" else "floor")
    return floor, g.map("sub", source, floor)


def _rounded(g: Graph, x: Node, rounding: str) -> Node:
    if rounding in ("floor", "ceil"):
        return g.map(rounding, x)
    if rounding == "round_prefer_floor":
        return g.map("ceil", g.map("sub", x, 0.5))
    return g.map("floor", g.map("add", x, 0.5))


def _tap_weights(g: Graph, t: Node, mode: str, a: float) -> dict[int, Node]:
    """By distance from the pixel before the position, which lies `t` past it."""
    rest = g.map("sub", 1, t)
    if mode == "linear":
        return {0: rest, 1: t}

    def cubic(x: Node, *coefficients: float) -> Node:
        first, *others = (g.const(each, "float32") for each in coefficients)
        return reduce(lambda total, c: g.map("add", g.map("mul", total, x), c), others, first)

    # Keys' kernel, within one pixel and from one to two.
    near, far = (a + 2, -a - 3, 0, 1), (a, -2 * a, a, 0)
    return {-1: cubic(t, *far), 0: cubic(t, *near), 1: cubic(rest, *near), 2: cubic(rest, *far)}


def _along(g: Graph, x: Node, axis: int, positions: Node) -> Node:
    """The pixels at whole `positions`, or at the nearest edge."""
    index = g.map("cast", g.map("max", positions, 0), dtype="int64")
    index = _on_axis(g, g.map("min", index, g.size(x.shape[axis] - 1)), x, axis)
    shape = replaced(x.shape, axis, positions.shape[0])
    return g.take(x, shape, [index if i == axis else i for i in range(x.rank)])


def _on_axis(g: Graph, line: Node, x: Node, axis: int) -> Node:
    return g.reshape(line, (*line.shape, *[1] * (x.rank - 1 - axis)))


@infers_shapes("Resize", "Upsample")
def _resize_shapes(call: ShapeCall) -> Fact:
    shape = list(call.shape(0))
    axes = call.axes(call.integers("axes") or range(len(shape)), len(shape))
    by_size = call.has(3) and call.input(3).shape != (0,)
    given = contents_or_blanks(call.input(3 if by_size else 1 if call.version < 11 else 2))
    wanted = [None] * len(axes) if given is None else list(given.flat)
    if "scales" in call.attributes:
        wanted = list(call.attributes["scales"].floats)
    if len(wanted) != len(axes):
        call.conflict(len(wanted), len(axes), f"each axis of {call.named(0)} needs a size or scale")
        raise Undecided
    if by_size and call.word("keep_aspect_ratio_policy", "stretch") != "stretch":
        wanted = [None] * len(axes)
    for axis, x in zip(axes, wanted, strict=True):
        shape[axis] = x if by_size and not isinstance(x, float) else _scaled(call, shape[axis], x)
    return Fact(or_unknown(shape))


def _scaled(call: ShapeCall, size: Size, scale: object) -> Size | None:
    is_cropped = call.word("coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or not isinstance(scale, float) or not 0 < scale < 10**9:
        return None
    if isinstance(size, int):
        return int(size * scale)
    # Any other scale rounds, so that no formula is exact.
    numerator, denominator = scale.as_integer_ratio()
    return sizes.floor(sizes.fraction(size * numerator, denominator)) if denominator <= 64 else None


@follows_rows("Resize", "Upsample")
def _resize_rows(site: OutputSite) -> Flow:
    node, graph = site.node, site.node.graph
    before, after = node.shape(0), node.shape(site.output)
    mode = node.get("coordinate_transformation_mode", b"half_pixel")
    if mode.startswith(b"tf_") or node.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise NoRule
    resized = {axis for axis, size in enumerate(before) if size != after[axis]}
    if not node.has(3):
        # A scale of 1.1 may leave a size as it is, and still blend neighbours.
        scales = graph.array(node.inputs[-1]) if node.has(1) or node.has(2) else node.get("scales")
        if scales is None:
            raise NoRule
        axes = map(site.node.axis, node.get("axes") or range(len(before)))
        resized = {axis for axis, scale in zip(axes, scales, strict=True) if scale != 1}
    return site.flow([site.all_but(0, resized)], sizes=node.inputs[3:])


@departs("Resize")
def _resize_departure(node: TypedNode) -> str | None:
    crops = node.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return "does not crop an axis that keeps its size" if crops else None


define("Resize", "Upsample", denotations=kept_axes)
