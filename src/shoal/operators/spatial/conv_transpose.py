"""ConvTranspose, as plain convolutions whose outputs are interleaved.

Tap t of pixel i lands on output i·stride + t·dilation. So the outputs of one phase, which is their
position modulo the stride, are a convolution of the input with some of the taps. Neighbouring
phases that read the same pixels share one convolution, as its channels. No zeros stand in for
missing taps, as they would turn an infinity into NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import Dim, floor_divide
from shoal.ir.attributes import Span
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.model.costs import CONVOLUTIONS, Operands, Products
from shoal.model.rows.rules import by_first_axis
from shoal.operators.registry import Trait, counts, define, lowers
from shoal.operators.spatial.conv import convolution_axes, convolution_shapes, filtered
from shoal.operators.spatial.windows import LARGEST_WINDOW, Windows


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases along one axis. `taps` are the window's places × phases."""

    span: Span
    count: Dim
    taps: NDArray[np.int64]


@lowers("ConvTranspose")
def transposed_convolution(g: Graph, call: Call) -> Node:
    x, weights, groups = call[0], call[1], call.attribute("group", 1)
    require(weights.array is not None and x.dtype == weights.dtype == "float32", "filters' type")
    channels, each, *_ = static(weights.shape)
    require(groups > 0 and channels % groups == 0, "unequal groups")
    g.assume_equal(x.shape[1], channels)
    x, bias = g.slice(x, 1, 0, channels), call.optional(2)
    bias = bias and g.reshape(bias, (groups * each,))
    axes = _axes(g, call)
    filters = np.asarray(weights.array).reshape(groups, -1, *static(weights.shape[1:]))

    def interleaved(chosen: list[_Phases]) -> Node:
        if len(chosen) == len(axes):
            return _convolved(g, x, filters, bias, chosen)
        parts = [interleaved([*chosen, run]) for run in _phases(*axes[len(chosen)])]
        return g.concat(parts, 2 + 2 * len(chosen))

    y = interleaved([])
    lengths = (y.shape[1 + 2 * i] * y.shape[2 + 2 * i] for i in range(len(axes)))
    y = g.reshape(y, (x.shape[0], *lengths, groups * each))
    for i, (span, kept) in enumerate(axes, 1):
        y = g.slice(y, i, span.pad, kept)
    return g.move_axis(y, -1, 1)


def _axes(g: Graph, call: Call) -> list[tuple[Span, Dim]]:
    """Along each spatial axis, the geometry with what is cut off the start, and the length."""
    sizes, taps = call[0].shape[2:], list(static(call[1].shape[2:]))
    rank = len(taps)
    require(rank == len(sizes) in (1, 2, 3), "over three spatial axes")
    require(call.attribute("kernel_shape", taps) == taps, "shapes differ")
    strides, dilations = (call.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = call.attribute("pads") or [0] * 2 * rank
    extra = call.attribute("output_padding") or [0] * rank
    mode, wanted = call.attribute("auto_pad") or "NOTSET", call.attribute("output_shape")
    require(min(*taps, *strides, *dilations) > 0 <= min(*pads, *extra), "a negative size")
    require(max(*taps, *strides, *dilations, *pads) < LARGEST_WINDOW, "a huge window")
    require(len(pads) == 2 * rank and len(wanted or taps) == rank, "too few sizes")
    require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {mode}")
    require(mode == "NOTSET" or not any(pads), "auto_pad beside other padding")
    axes = []
    for i, (size, n, stride, dilation, more) in enumerate(
        zip(sizes, taps, strides, dilations, extra, strict=True)
    ):
        require(more < max(stride, dilation), "output padding as long as the stride")
        whole = (size - 1) * stride + (n - 1) * dilation + 1 + more
        start, kept = pads[i], whole - pads[i] - pads[rank + i]
        if wanted or mode.startswith("SAME"):
            kept = wanted[i] if wanted else size * stride
            (cut,) = static([whole - kept])
            require(cut >= 0, "an output longer than the filters reach")  # Engines differ there.
            start = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
        g.assume_at_most(1, kept)
        axes.append((Span(size, n, stride, dilation, start), kept))
    return axes


def _phases(span: Span, kept: Dim) -> list[_Phases]:
    stride, dilation = span.stride, span.dilation
    # The output is the input's size times the stride, give or take a fixed number.
    count = span.size + floor_divide(span.pad + kept - span.size * stride + stride - 1, stride)
    spacing = dilation // math.gcd(stride, dilation)
    by_phase: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(span.taps)):
        by_phase[tap * dilation % stride].append(tap)
    return [
        _Phases(
            Span(span.size, len(back), 1, spacing if back[1:] else 1, max(back, default=0)),
            count,
            np.array([*run], np.int64).T,
        )
        for back, run in groupby(by_phase, lambda taps: [t * dilation // stride for t in taps])
    ]


def _convolved(
    g: Graph, x: Node, filters: NDArray[Any], bias: Node | None, axes: Sequence[_Phases]
) -> Node:
    """Batch × (count × phases, for each axis) × features. The filters start with groups."""
    (groups, _, each), rank = filters.shape[:3], len(axes)
    lengths, phases = [axis.count for axis in axes], [axis.taps.shape[1] for axis in axes]
    paired = (size for pair in zip(lengths, phases, strict=True) for size in pair)
    shape = (x.shape[0], *paired, groups * each)
    if not all(axis.span.taps for axis in axes):
        return g.expand(bias or g.const(0, "float32"), shape)
    for i, axis in enumerate(axes):
        filters = filters.take(axis.taps, 3 + 2 * i)
    matrix = filters.transpose(*range(3, filters.ndim, 2), 1, 0, *range(4, filters.ndim, 2), 2)
    columns = (groups, math.prod(phases), each)
    windows = Windows([axis.span for axis in axes], lengths, [])
    y = filtered(g, windows, x, g.const(matrix.reshape(-1, math.prod(columns))), groups)
    if bias:
        repeated = g.expand(g.reshape(bias, (groups, 1, each)), columns)
        if (known := repeated.known()) is not None:
            repeated = g.const(known.ravel())
        y = g.map("add", y, g.reshape(repeated, y.shape[-1:]))
    y = g.reshape(y, (*y.shape[:-1], groups, *phases, each))
    order = (j for i in range(1, 1 + rank) for j in (i, i + rank + 1))
    return g.reshape(g.transpose(y, (0, *order, rank + 1, y.rank - 1)), shape)


@counts("ConvTranspose", work=CONVOLUTIONS)
def _transposed_convolution_cost(x: Operands) -> Products:
    yield *x[0], *x[1][1:]


define("ConvTranspose", shapes=convolution_shapes, denotations=convolution_axes)
define("ConvTranspose", traits=Trait.HEAVY | Trait.HIDES_ROUNDING)
define("ConvTranspose", "Col2Im", rows=by_first_axis)
