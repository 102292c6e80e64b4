"""Operators that read at given indices."""

import numpy as np

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require, static
from shoal.ir.quantising import Quantised
from shoal.operators.movement.slice import from_start
from shoal.operators.registry import lowers


@lowers("Gather")
def gather(g: Graph, call: Call) -> Node:
    x, indices = call[0], call[1]
    axis = call.axis(x.rank, 0)
    table: Quantised | None = x.attributes.get("quantised")
    if table is None or indices.known() is not None:
        return _gathered(g, x, indices, axis)

    def rows_of(part: Node) -> Node:
        """Only the rows that are read get dequantised, so the table stays small."""
        shape = (1,) * (x.rank - part.rank) + part.shape
        if shape[axis] == 1 and part is not table.levels:
            return g.reshape(part, (*shape[:axis], *[1] * indices.rank, *shape[axis + 1 :]))
        return _gathered(g, g.reshape(part, shape), indices, axis)

    if table.scale.shape == x.shape and x.rank > 1:  # Its scales alone are as large as the floats.
        return _gathered(g, x, indices, axis)
    return Quantised(*map(rows_of, (table.levels, table.scale, table.zero))).value(g)


def _gathered(g: Graph, x: Node, indices: Node, axis: int) -> Node:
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


@lowers("GatherElements")
def gather_elements(g: Graph, call: Call) -> Node:
    x, indices = call[0], call[1]
    axis = call.axis(x.rank, 0)
    for have, want in zip(
        replaced(x.shape, axis, 0), replaced(indices.shape, axis, 0), strict=True
    ):
        g.assume_at_most(want, have)
    return g.take(x, indices.shape, [indices if i == axis else i for i in range(x.rank)])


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
