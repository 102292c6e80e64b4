"""Pools, over windows or over whole images."""

import math
from functools import partial, reduce

from shoal.base import sizes
from shoal.base.sizes import Dim, at_most, product
from shoal.ir.attributes import Span
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, is_static, require, static
from shoal.ir.quantising import BYTES, floats, quantise
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.denotations import OutputAxes, expect, image_layout, kept_axes
from shoal.model.inference.facts import Fact, Shape, ShapeCall
from shoal.model.inference.shapes import by_library, by_parameters
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite, by_first_axis, spelled
from shoal.operators.registry import (
    MICROSOFT,
    Trait,
    define,
    departs,
    follows_rows,
    infers_denotations,
    infers_shapes,
    lowers,
)
from shoal.operators.spatial.windows import Windows, taps_along, windows_of

_POOLS = ("AveragePool", "LpPool", "MaxPool")
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
_FEW_TAPS, _FEW_CHANNELS = 15, 3
_SAME = (b"SAME_UPPER", b"SAME_LOWER")


@lowers("MaxPool")
def max_pool(g: Graph, call: Call) -> Node:
    call.attribute("storage_order")  # It concerns an output that `lower` refuses.
    x = call[0]
    on_floats = call.on([floats(g, x)], call.opset) if x.dtype in BYTES else call
    y = g.move_axis(_pool(g, on_floats, "max")[0], -1, 1)
    return quantise(g, y, g.const(1, "float32"), None, x.dtype) if x.dtype in BYTES else y


@lowers("AveragePool")
def average_pool(g: Graph, call: Call) -> Node:
    total, windows = _pool(g, call, "sum")
    counts_padding, taps = call.attribute("count_include_pad", 0), g.const(1, "int64")
    is_dilated = any(span.dilation > 1 for span in windows.spans)
    require(not (counts_padding and is_dilated and windows.rounds_up), "dilations with ceil_mode")
    axes = zip(windows.spans, windows.counts, windows.ends, strict=True)
    for axis, (span, count, end) in enumerate(axes, 1):
        low, high = (0 - span.pad, span.size + end) if counts_padding else (0, span.size)
        inside = _taps_between(g, span, count, low, high)
        taps = g.map(
            "mul", taps, g.reshape(inside, (*inside.shape, *[1] * (total.rank - axis - 1)))
        )
    return g.move_axis(g.map("div", total, g.map("cast", taps, dtype="float32")), -1, 1)


def _pool(g: Graph, call: Call, kind: str) -> tuple[Node, Windows]:
    x = call[0]
    require(x.dtype == "float32", "element type")
    windows = windows_of(g, call, x.shape[2:], call.attribute("kernel_shape", []))
    for span, end in zip(windows.spans, windows.ends, strict=True):
        # Otherwise a window could hold nothing but padding.
        g.assume_at_most(span.dilation, span.size)
        if is_static([span.pad, end]):
            require(max(static([span.pad, end])) < span.taps, "pads as long as the window")
    return g.move_axis(_combined(g, x, windows, kind), 1, -1), windows


def _combined(g: Graph, x: Node, windows: Windows, kind: str) -> Node:
    """The max or sum of each window, which may be taken along one axis after the other.

    The kernel knows two axes, and its vectors need more channels than a heat map or a picture has.
    Elementwise work on a view for each tap does the rest.
    """
    spans, axes = windows.spans, range(len(windows.spans))
    is_thin = at_most(x.shape[1], _FEW_CHANNELS) and 1 < max(s.taps for s in spans) <= _FEW_TAPS
    by_views, by_kernel = (axes, ()) if is_thin else (axes[:-2], axes[-2:])
    combine, fill = ("max", -math.inf) if kind == "max" else ("add", 0)
    for axis in by_views:
        taps = taps_along(g, x, 2 + axis, spans[axis], windows.counts[axis], fill)
        x = reduce(partial(g.map, combine), taps)
    overlap_much = all(spans[axis].taps > 4 * spans[axis].stride for axis in by_kernel)
    for together in [[axis] for axis in by_kernel] if overlap_much else [by_kernel]:
        part = windows.only_along(together, x.shape[2:])
        x = g.move_axis(part.apply(g, "sliding", [x], x.shape[1], kind=kind), -1, 1)
    return x


def _taps_between(g: Graph, span: Span, count: Dim, low: Dim, high: Dim) -> Node:
    """How many taps of each of `count` windows lie from `low` up to `high`."""
    if at_most(low, 0 - span.pad) and at_most(
        (count - 1) * span.stride - span.pad + span.reach, high
    ):
        return g.const([span.taps], "int64")
    first = g.map("sub", g.map("mul", g.positions(count), span.stride), g.size(span.pad))

    def taps_before(limit: Dim) -> Node:
        distance = g.map("max", g.map("sub", g.size(limit), first), 0)
        taps = g.map("div", g.map("add", distance, span.dilation - 1), span.dilation)
        return g.map("min", taps, span.taps)

    return g.map("sub", taps_before(high), taps_before(low))


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: Graph, call: Call) -> Node:
    x = call[0]
    require(x.dtype == "float32" and x.rank > 2, "element type or rank")
    g.assume_at_most(1, product(x.shape[2:]))
    y = x
    for axis in range(2, x.rank):
        y = g.reduce("max" if call.op_type == "GlobalMaxPool" else "sum", y, axis)
    if call.op_type == "GlobalMaxPool":
        return y
    return g.map("div", y, g.float_size(product(x.shape[2:])))


@infers_shapes(*_POOLS)
def _pool_shapes(call: ShapeCall) -> list[Fact]:
    outputs, shape = by_library(call), call.input(0).shape or ()
    if outputs[0].shape:
        window = _pooled(call, shape, outputs[0].shape)
        return [Fact(window, output.type) for output in outputs]
    return outputs


def _pooled(call: ShapeCall, before: Shape, after: Shape) -> Shape:
    """Mends the symbolic sizes that the library leaves open, or rounds up too far."""
    spatial = len(before) - 2
    strides = call.integers("strides") or [1] * spatial
    pads = call.integers("pads") or [0] * 2 * spatial
    kernel = call.integers("kernel_shape") or []
    result = list(after)
    for i, (size, stride) in enumerate(zip(before[2:], strides, strict=True)):
        if call.word("auto_pad").startswith("SAME"):
            result[2 + i] = sizes.ceiling(sizes.fraction(size, stride))
        elif call.integer("ceil_mode") and stride + pads[spatial + i] > kernel[i]:
            # No window may start in the padding at the end.
            starts = sizes.ceiling(sizes.fraction(size + pads[i], stride))
            result[2 + i] = sizes.least(result[2 + i], starts)
    # Where the window overhangs the input, runtimes differ on whether it fits once.
    return (*result[:2], *(sizes.unknown() if size == 0 else size for size in result[2:]))


@infers_denotations(*_POOLS, *_GLOBAL_POOLS)
def _pool_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    shape = call.shape(0)
    kernel = call.integers("kernel_shape") or shape[2:]
    return expect(
        call, 0, image_layout(call), [2 + i for i, size in enumerate(kernel) if size != 1]
    )


@follows_rows("MaxPool")
def _max_pool_rows(site: OutputSite) -> Flow:
    if site.place:
        raise NoRule("gives indices that count from the start of the batch")
    return site.spelled("bc~", "bc~")


def _is_dilated(node: TypedNode) -> bool:
    return any(step != 1 for step in node.get("dilations") or ())


@departs("MaxPool")
def _max_pool_departure(node: TypedNode) -> str | None:
    is_short = node.get("auto_pad") in _SAME and _is_dilated(node)
    return "pads a dilated window too little" if is_short else None


@departs("AveragePool")
def _average_pool_departure(node: TypedNode) -> str | None:
    """ONNX's own example counts the taps that `ceil_mode` adds, if the window is dilated."""
    counts_extra = node.get("ceil_mode") and node.get("count_include_pad")
    is_padded = node.get("auto_pad") in _SAME or counts_extra
    return "pads a dilated window wrongly" if is_padded and _is_dilated(node) else None


@departs("MaxUnpool")
def _unpool_departure(node: TypedNode) -> str | None:
    rank = len(node.get("kernel_shape") or ())
    return "refuses more than three spatial axes" if rank > 3 else None


define("AveragePool", "LpPool", *_GLOBAL_POOLS, rows=spelled("bc~", "bc~"))
define("GlobalAveragePool", summed=lambda use: use.axes_from(2))
define("GlobalAveragePool", traits=Trait.HIDES_ROUNDING | Trait.LONG_SUM | Trait.IN_EVERY_LAYER)
define("MaxUnpool", shapes=by_parameters, denotations=kept_axes)
define("NhwcMaxPool", domain=MICROSOFT, rows=by_first_axis)
