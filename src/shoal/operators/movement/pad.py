"""Operators that fill a tensor's margins or corners."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, NoKernel, is_static, replaced, require, static
from shoal.operators.registry import lowers


@lowers("Pad")
def pad(g: Graph, call: Call) -> Node:
    x, mode = call[0], call.attribute("mode", "constant")
    fill = call.optional(2) or g.const(call.attribute("value", 0), x.dtype)
    axes, amounts = call.axes(3, x.rank) or range(x.rank), call.sizes(1, "pads") or []
    require(is_static(amounts) and len(amounts) == 2 * len(axes), "the pads are not fixed")
    pads = static(amounts)
    require(min(pads, default=0) >= 0, "negative pads")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        start = [_margin(g, x, axis, before, mode, fill, at_end=False)] if before else []
        end = [_margin(g, x, axis, after, mode, fill, at_end=True)] if after else []
        x = g.concat([*start, x, *end], axis) if start or end else x
    return x


def _margin(
    g: Graph, x: Node, axis: int, length: int, mode: str, fill: Node, *, at_end: bool
) -> Node:
    size, shape = x.shape[axis], replaced(x.shape, axis, length)
    if mode == "constant":
        return g.expand(g.reshape(fill, ()), shape)
    if mode == "edge":
        return g.expand(g.slice(x, axis, size - 1 if at_end else 0, 1), shape)
    if mode == "reflect":
        g.assume_at_most(length + 1, size)
        return g.slice(x, axis, size - 2 if at_end else length, length, -1)
    if mode == "wrap":
        g.assume_at_most(length, size)
        return g.slice(x, axis, 0 if at_end else size - length, length)
    raise NoKernel(f"the mode {mode}")


@lowers("Trilu")
def triangle(g: Graph, call: Call) -> Node:
    x, offset = call[0], call.optional(1) or g.const(0, "int64")
    diagonal = g.map("sub", g.iota(x.shape[-2:], 1), g.iota(x.shape[-2:], 0))
    order = [g.reshape(offset, ()), diagonal][:: 1 if call.attribute("upper", 1) else -1]
    return g.map("where", g.map("le", *order), x, 0)
