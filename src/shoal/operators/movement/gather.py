"""Operators that read at given indices."""

from dataclasses import replace

import numpy as np

from shoal.base.sizes import Dim
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require, static
from shoal.ir.quantising import Quantised
from shoal.model.inference.denotations import OutputAxes, kept_axes, no_axes
from shoal.model.inference.facts import Fact, Shape, ShapeCall, contents_of
from shoal.model.rows.flow import Axes, Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.ramps import Ramp, ramp_in
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.movement.slice import from_start
from shoal.operators.registry import (
    Trait,
    define,
    follows_rows,
    infers_contents,
    infers_denotations,
    infers_shapes,
    lowers,
    shards,
)


@lowers("Gather")
def gather(g: Graph, call: Call) -> Node:
    x, indices = call[0], call[1]
    axis = call.axis(x.rank, 0)
    table: Quantised | None = x.attributes.get("quantised")
    if table is None or indices.known() is not None:
        return gathered(g, x, indices, axis)

    def rows_of(part: Node) -> Node:
        """Only the rows that are read get dequantised, so the table stays small."""
        shape = (1,) * (x.rank - part.rank) + part.shape
        if shape[axis] == 1 and part is not table.levels:
            return g.reshape(part, (*shape[:axis], *[1] * indices.rank, *shape[axis + 1 :]))
        return gathered(g, g.reshape(part, shape), indices, axis)

    if table.scale.shape == x.shape and x.rank > 1:  # Its scales alone are as large as the floats.
        return gathered(g, x, indices, axis)
    return Quantised(*map(rows_of, (table.levels, table.scale, table.zero))).value(g)


def gathered(g: Graph, x: Node, indices: Node, axis: int) -> Node:
    after = x.rank - axis - 1
    result = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    table, chosen = x.known(), indices.known()
    if table is not None and chosen is not None and chosen.dtype != object:
        return g.const(np.asarray(table.take(chosen, axis), table.dtype), x.dtype)
    if indices.array is not None and indices.scalar() is not None:
        position = from_start(g, indices.scalar(), x.shape[axis])
        g.assume_at_most(position + 1, x.shape[axis])
        return g.reshape(g.slice(x, axis, position, 1), result)
    indices = g.reshape(indices, indices.shape + (1,) * after)
    return g.take(x, result, [*range(axis), indices, *range(len(result) - after, len(result))])


def looked_up(g: Graph, table: Node, indices: Node) -> Node:
    """Rows by indices that never count from the end."""
    return gathered(g, table, forward_only(g, indices, table.shape[0]), 0)


def forward_only(g: Graph, indices: Node, size: Dim) -> Node:
    """Moves each negative index on, so that it is out of range from the end too."""
    moved = g.map("sub", indices, g.map("cast", g.size(size), dtype=indices.dtype))
    return g.map("where", g.map("lt", indices, 0), moved, indices)


@lowers("GatherElements")
def gather_elements(g: Graph, call: Call) -> Node:
    return g.take(call[0], call[1].shape, element_coordinates(g, call))


def element_coordinates(g: Graph, call: Call) -> list[int | Node]:
    x, indices = call[0], call[1]
    axis = call.axis(x.rank, 0)
    for have, want in zip(
        replaced(x.shape, axis, 0), replaced(indices.shape, axis, 0), strict=True
    ):
        g.assume_at_most(want, have)
    return [indices if i == axis else i for i in range(x.rank)]


@lowers("GatherND")
def gather_nd(g: Graph, call: Call) -> Node:
    x, indices, batch = call[0], call[1], call.attribute("batch_dims", 0)
    (depth,) = static(indices.shape[-1:])
    require(0 <= batch < indices.rank and batch + depth <= x.rank, "too many indices")
    for axis in range(batch):
        g.assume_equal(x.shape[axis], indices.shape[axis])
    outer, inner = indices.shape[:-1], x.shape[batch + depth :]
    columns = [
        g.reshape(g.slice(indices, len(outer), i, 1), outer + (1,) * len(inner))
        for i in range(depth)
    ]
    trailing = range(len(outer), len(outer) + len(inner))
    return g.take(x, outer + inner, [*range(batch), *columns, *trailing])


@infers_shapes("Gather")
def _gather_shapes(call: ShapeCall) -> Fact:
    shape, indices = call.shape(0), call.input(1).contents
    axis = call.axis(len(shape))
    size = shape[axis]
    for index in indices.flat if indices is not None and isinstance(size, int) else ():
        if isinstance(index, int) and not -size <= index < size:
            call.fault(f"the index {index} is out of range for axis {axis} of {call.named(0)}")
            break
    return Fact((*shape[:axis], *call.shape(1), *shape[axis + 1 :]))


@infers_contents("Gather")
def _gather_contents(call: ShapeCall, output: Fact) -> object:
    data, indices = contents_of(call), call.integers("", 1) or []
    return data.take(indices, call.axis(data.ndim)) if indices and data.size else []


@infers_denotations("Gather")
def _gather_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    axes, indices = call.input(0).axes, call.input(1).axes
    i = call.axis(len(axes))
    # A list of positions selects along the axis. Anything else looks up in it.
    selects = len(indices) == 1 and axes[i].denotation and not indices[0].denotation
    return axes if selects else [*axes[:i], *indices, *axes[i + 1 :]]


@follows_rows("Gather")
def _gather_rows(site: OutputSite) -> Flow:
    node = site.node
    axis, shape = site.node.axis(node.get("axis", 0)), node.shape(0)
    added = len(node.shape(1))
    data = site.operand(
        0, {a: a if a < axis else a + added - 1 for a in range(len(shape)) if a != axis}
    )
    if order := _counted(site.ramps.of(node.inputs[1]), node.shape(1), shape[axis]):
        data = replace(data, lanes=[*data.lanes, ((axis,), tuple(axis + a for a in order))])
        repeats = tuple(range(axis, axis + added))
        return site.flow([data], sizes=node.inputs[1:], repeats=repeats, copies=1)
    return site.flow([data, site.operand(1, {a: axis + a for a in range(added)})], copies=1)


@follows_rows("GatherND")
def _gather_nd_rows(site: OutputSite) -> Flow:
    node, shared = site.node, site.node.get("batch_dims", 0)
    shape, (*places, depth) = node.shape(0), node.shape(1)
    if not isinstance(depth, int):
        raise NoRule
    kept = range(shared + depth, len(shape))
    lanes = {a: a for a in range(shared)} | {a: a - kept.start + len(places) for a in kept}
    data, indices = site.operand(0, lanes), []
    for axis, (name, ramp) in enumerate(_coordinates(site, depth), shared):
        if order := _counted(ramp, tuple(places), shape[axis]):
            data = replace(data, lanes=[*data.lanes, ((axis,), order)])
        else:
            indices.append(replace(site.all_but(name, [len(places)]), letters={-1: str(axis)}))
    repeats = tuple(range(len(places)))
    return site.flow([data, *indices], sizes=node.inputs[1:], repeats=repeats, copies=1)


def _coordinates(site: OutputSite, depth: int) -> list[tuple[str, Ramp | None]]:
    """Where each of a GatherND's coordinates comes from."""
    name = site.node.inputs[1]
    if (array := site.node.graph.array(name)) is not None:
        return [(name, ramp_in(array[..., place])) for place in range(depth)]
    if (maker := site.flows.get(name)) and maker.node.op == "Concat" and not maker.obstacle:
        parts = maker.operands
        if len(parts) == depth and all(part.shape[-1] == 1 for part in parts):
            return [(part.name, site.ramps.of(part.name)) for part in parts]
    return [(name, site.ramps.of(name) if depth == 1 else None)] * depth


def _counted(indices: Ramp | None, shape: Shape, size: Dim) -> Axes | None:
    """The axes, slowest first, along which the indices count from 0 to `size` exactly once."""
    if indices is None or indices.start:
        return None
    left, order = dict(indices.steps), []
    while left:
        axis = next((a for a, step in left.items() if step * shape[a] == size), None)
        if axis is None:
            return None
        size = left.pop(axis)
        order.append(axis)
    return tuple(order) if size == 1 else None


@follows_rows("GatherElements")
def _gather_elements_rows(site: OutputSite) -> Flow:
    axis = site.node.axis(site.node.get("axis", 0))
    return site.flow([site.all_but(0, [axis]), site.all_but(1, [])], copies=1)


@shards("Gather")
def _gather_cuts(site: ShardSite, cut: Cut) -> Takes:
    """Every member looks up all the indices in its columns, so each finds one out of range."""
    axis, depth = site.axis(0), len(site.shape(1))
    insist(not axis <= cut.axis < axis + depth)
    return [cut if cut.axis < axis else replace(cut, axis=cut.axis - depth + 1)]


define("Gather", "GatherElements", "GatherND", traits=Trait.MOVES)
define("GatherElements", denotations=kept_axes)
define("GatherND", denotations=no_axes)
