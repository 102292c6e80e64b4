"""`Resize` by sizes, whose positions are exact fractions.

ONNX Runtime works them out in float32 and the reference evaluator in float64. Both round some
ties the wrong way, and the former drifts along a long axis. So before either gets a model, such
nodes are spelled out as integer arithmetic and gathers. Where scales are given, they are floats,
and so are the positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
from onnx import TensorProto

from shoal.model.graph.opsets import imports
from shoal.model.graph.writer import Expr, NodeWriter
from shoal.model.spelling import Occurrence, spell_out

TRANSFORMS = (
    *("asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel"),
    *("half_pixel_symmetric", "tf_half_pixel_for_nn"),
)
# What to add to a numerator so that dividing rounds so, as (halves of the denominator, units).
ROUNDINGS = {
    "floor": (0, 0),
    "round_prefer_floor": (1, -1),
    "round_prefer_ceil": (1, 0),
    "ceil": (2, -1),
}
# Up to this length, float32 positions interpolate even noise within 1e-4.
_SHORT = 1024
# A tensor of unknown rank is given this many axes.
_MOST_AXES = 8
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def line(transform: str, size: Any, count: Any, p: Any, q: Any, several: Any) -> tuple[Any, ...]:
    """(a, b, d), where output i of `count` lies at (a·i + b) / 2d in an axis of `size`.

    The scale is p / q, and `several` is 1 if `count` is over 1, or else 0. No position is below −½.
    """
    if transform == "align_corners":
        return (size - 1) * 2, 0, count - several
    start = 0 if transform == "asymmetric" else q if transform == "tf_half_pixel_for_nn" else q - p
    if transform == "pytorch_half_pixel":
        start *= several
    if transform == "half_pixel_symmetric":
        start += size * p - count * q
    return q * 2, start, p


def inexact_resizes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that ONNX Runtime may get wrong, as far as their sizes are known."""
    return [use.node.proto for use in _resizes(model) if not use.suits_floats]


def with_exact_resizes(model: onnx.ModelProto, *, for_ort: bool = True) -> onnx.ModelProto:
    """Changes the model, which has no functions, and returns it.

    ONNX Runtime keeps what it gets right, as it is faster. The reference evaluator keeps nothing.
    """
    chosen = [use for use in _resizes(model) if not (for_ort and use.suits_floats)]
    return spell_out(model, chosen, partial(_exact, for_ort=for_ort))


class _Resize(Occurrence):
    @property
    def mode(self) -> str:
        return str(self.get("mode", "nearest"))

    @property
    def transform(self) -> str:
        return str(self.get("coordinate_transformation_mode", "half_pixel"))

    @property
    def policy(self) -> str:
        return str(self.get("keep_aspect_ratio_policy", "stretch"))

    @property
    def axes(self) -> Sequence[int] | None:
        shape, sizes = self.shape(self.node.inputs[0]), self.shape(self.node.inputs[3])
        rank = len(shape) if shape is not None else sizes and sizes[0]
        return self.get("axes", None) or (range(rank) if isinstance(rank, int) else None)

    @property
    def can_be_spelled(self) -> bool:
        if self.shape(self.node.inputs[3]) == [0]:
            return False
        if self.transform == "tf_crop_and_resize":  # Its positions follow from a box of floats.
            return self.policy != "stretch"
        if self.mode == "nearest":
            is_known = self.get("nearest_mode", "floor") in ROUNDINGS
        else:  # ONNX does not say how interpolated integers are rounded.
            is_known = self.mode in ("linear", "cubic") and self.element in _FLOATS
        policies = ("stretch", "not_larger", "not_smaller")
        return is_known and self.transform in TRANSFORMS and self.policy in policies

    @property
    def suits_floats(self) -> bool:
        before, after = self.shape(self.node.inputs[0]), self.shape(self.node.outputs[0])
        if before is None or after is None or self.policy != "stretch":
            return False
        for size, count in zip(before, after, strict=False):
            if size is not None and size == count:
                continue
            if not (isinstance(size, int) and isinstance(count, int) and 0 < size <= _SHORT):
                return False
            if self.mode == "nearest" and (count % size or count > _SHORT):
                return False
        return True


def _resizes(model: onnx.ModelProto) -> list[_Resize]:
    """The nodes that can be spelled out."""
    found = _Resize.all_in(model, _has_sizes) if imports(model).get("", 0) >= 11 else ()
    return [use for use in found if use.can_be_spelled]


def _has_sizes(node: onnx.NodeProto) -> bool:
    return node.op_type == "Resize" and not node.domain and any(node.input[3:4])


def _exact(w: NodeWriter, use: _Resize, for_ort: bool) -> None:
    """The last node that is written gives the result."""
    x, counts = (Expr(w, use.node.inputs[i]) for i in (0, 3))
    sizes = w("Shape", x)
    if use.axes:  # ONNX's inference refuses sizes of unknown length.
        counts = w("Reshape", counts, [len(use.axes)])
    if use.get("axes", None):
        sizes = w("Gather", sizes, use.axes)
    # An empty axis stays so, whatever its scale.
    p, q = counts.at_least(1), sizes.at_least(1)
    if use.policy != "stretch":
        ratios = p.cast(TensorProto.DOUBLE) / q.cast(TensorProto.DOUBLE)
        chosen = w("ArgMin" if use.policy == "not_larger" else "ArgMax", ratios)
        p, q = (w("Expand", w("Gather", each, chosen), w("Shape", sizes)) for each in (p, q))
        counts = (sizes * p * 2 + q) / (q * 2)

    def as_given() -> Expr:
        y = w("Resize", *use.node.inputs[:3], counts)
        kept = (a for a in use.node.proto.attribute if a.name != "keep_aspect_ratio_policy")
        w.nodes[-1].attribute.extend(kept)
        return y

    def by_axis() -> Expr:
        vectors, axes, y = [sizes, counts, p, q], use.axes, x
        if axes is None:
            ones = w("Expand", 1, w("Sub", _MOST_AXES, w("Shape", sizes)))
            vectors, axes = [w("Concat", ones, v, axis=0) for v in vectors], range(_MOST_AXES)
            y = w("Reshape", x, vectors[0])
        # Gathering along the last axis is the slowest, so it comes before the tensor has grown.
        for i, axis in list(enumerate(axes))[::-1]:
            y = _along(w, use, y, axis, *(w("Gather", vector, i) for vector in vectors))
        return w("Reshape", y, counts) if use.axes is None else y

    if use.transform == "tf_crop_and_resize":
        as_given()
    elif use.policy != "stretch" or not for_ort:
        by_axis()
    else:
        lengths = q
        if use.mode == "nearest":  # Floats keep ties only under a whole scale; no other is short.
            lengths = w("Where", w("Equal", p / q * q, p), p, _SHORT + 1)
        lengths = w("Where", w("Equal", p, q), 0, lengths)
        longest = w("ReduceMax", lengths.cast(TensorProto.FLOAT), keepdims=0)
        w.either(w("Less", longest, _SHORT + 0.5), as_given, by_axis)


def _along(
    w: NodeWriter, use: _Resize, x: Expr, axis: int, size: Expr, count: Expr, p: Expr, q: Expr
) -> Expr:
    is_same = w("Equal", p, q)
    a, b, half = line(use.transform, size, count, p, q, (count - 1).at_most(1))
    outputs = w("Range", 0, count, 1)
    numerators, denominator = outputs * a + b, half * 2
    if use.mode == "nearest":
        halves, units = ROUNDINGS[use.get("nearest_mode", "round_prefer_floor")]
        pixels = ((numerators + half * halves + units) / denominator).at_most(size - 1)
        return w("Gather", x, w("Where", is_same, outputs, pixels), axis=axis)

    def interpolated() -> Expr:
        pixels, weights = _taps(w, use, w("Reshape", numerators, [-1, 1]), denominator, p, q)
        inside = pixels.at_least(0).at_most(size - 1)
        if use.get("exclude_outside", 0):
            weights = w("Where", w("Equal", inside, pixels), weights, 0.0)
        weights /= w.summed(weights, 1, keep=True)
        later = w("Slice", w("Shape", x), [axis], [_MOST_AXES**2])
        ones = w("Expand", 1, w("Shape", later) - 1)
        weights = w("Reshape", weights, w("Concat", w("Shape", weights), ones, axis=0))
        wide = TensorProto.DOUBLE if use.element == TensorProto.DOUBLE else TensorProto.FLOAT
        terms = w("Gather", x.cast(wide), inside, axis=axis) * weights.cast(wide)
        return w.summed(terms, axis + (axis >= 0), keep=False).cast(use.element)

    return w.either(is_same, lambda: w("Identity", x), interpolated)


def _taps(
    w: NodeWriter, use: _Resize, numerators: Expr, denominator: Expr, p: Expr, q: Expr
) -> tuple[Expr, Expr]:
    """The pixels that each output reads, and their weights, which need not sum to 1."""
    # Antialiasing stretches the filter by q / p where that is over 1.
    q = q.at_least(p) if use.get("antialias", 0) else p
    reach = (q * (1 if use.mode == "linear" else 2) + p - 1) / p
    pixels = (numerators + denominator) / denominator + w("Range", w("Neg", reach), reach, 1)
    distances = w("Abs", pixels * denominator - numerators) * p
    t = distances.cast(TensorProto.FLOAT) / (denominator * q).cast(TensorProto.FLOAT)
    if use.mode == "linear":
        return pixels, w("Sub", 1.0, t).at_least(0.0)
    # Keys' kernel, within one pixel and from one to two.
    a, t = float(use.get("cubic_coeff_a", -0.75)), t.at_most(2.0)
    near, far = (t * (a + 2) - (a + 3)) * t * t + 1.0, (t - 1.0) * (t - 2.0) * (t - 2.0) * a
    return pixels, w("Where", w("Less", t, 1.0), near, far)
