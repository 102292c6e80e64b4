"""Pools, over windows or over whole images."""

from shoal.base.sizes import Dim, at_most, product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, is_static, require, static
from shoal.ir.quantising import BYTES, floats, quantise
from shoal.ir.steps import Span
from shoal.operators.registry import lowers
from shoal.operators.spatial.windows import Windows, windows_of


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
    return windows.apply(g, "sliding", [x], x.shape[1], kind=kind), windows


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
    return g.map("div", y, g.map("cast", g.size(product(x.shape[2:])), dtype="float32"))
