"""Operators that fill a tensor's margins or corners."""

from shoal.base.sizes import Dim, at_most
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, NoKernel, replaced, require
from shoal.model.inference.denotations import kept_axes
from shoal.model.inference.facts import Fact, ShapeCall, Undecided
from shoal.model.inference.shapes import or_unknown, unknowns
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.operators.registry import Trait, define, follows_rows, infers_shapes, lowers


@lowers("Pad")
def pad(g: Graph, call: Call) -> Node:
    x, mode = call[0], call.attribute("mode", "constant")
    fill = call.optional(2) or g.const(call.attribute("value", 0), x.dtype)
    axes, pads = call.axes(3, x.rank) or range(x.rank), call.sizes(1, "pads") or []
    require(len(pads) == 2 * len(axes), "too few pads")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        # Negative pads crop. Engines differ in what other modes then repeat.
        head, tail = (-x if at_most(x, 0) else 0 for x in (before, after))
        require(mode == "constant" or head == tail == 0, "negative pads")
        for left in (x.shape[axis] - head - tail, before + head, after + tail):
            g.assume_at_most(0, left)
        x = g.slice(x, axis, head, x.shape[axis] - head - tail)
        start = [_margin(g, x, axis, before, mode, fill, at_end=False)] if before + head else []
        end = [_margin(g, x, axis, after, mode, fill, at_end=True)] if after + tail else []
        x = g.concat([*start, x, *end], axis) if start or end else x
    return x


def _margin(
    g: Graph, x: Node, axis: int, length: Dim, mode: str, fill: Node, *, at_end: bool
) -> Node:
    size, shape = x.shape[axis], replaced(x.shape, axis, length)
    if mode == "constant":
        return g.expand(g.reshape(fill, ()), shape)
    if mode == "edge":
        g.assume_at_most(1, size)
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


@infers_shapes("Pad")
def _pad_shapes(call: ShapeCall) -> Fact:
    shape = list(call.shape(0))
    try:
        axes = call.axes(call.integers("", 3) or range(len(shape)), len(shape))
        pads = call.elements("paddings" if call.version == 1 else "pads", 1) or []
    except Undecided:
        return Fact(unknowns(len(shape)))
    if len(pads) != 2 * len(axes):
        call.conflict(len(pads), 2 * len(axes), f"each axis of {call.named(0)} needs two pads")
        raise Undecided
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        is_known = before is not None and after is not None
        shape[axis] = shape[axis] + before + after if is_known else None
    return Fact(or_unknown(shape))


@follows_rows("Pad")
def _pad_rows(site: OutputSite) -> Flow:
    pads = site.node.sizes(1, "pads") or ()
    axes = [*map(site.node.axis, site.node.numbers(3) or range(site.rank))]
    if len(pads) != 2 * len(axes):
        raise NoRule
    padded = [axes[place % len(axes)] for place, pad in enumerate(pads) if pad != 0]
    return site.flow([site.all_but(0, padded)])


@follows_rows("Trilu")
def _triangle_rows(site: OutputSite) -> Flow:
    return site.flow([site.all_but(0, [])], ordered=(site.rank - 2, site.rank - 1))


define("Pad", "Trilu", traits=Trait.MOVES | Trait.FILLS)
define("Pad", "CenterCropPad", denotations=kept_axes)
