"""Running sums and products."""

from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, replaced, static
from shoal.operators.registry import lowers


@lowers("CumSum")
def cumulative_sum(g: Graph, call: Call) -> Node:
    x, (axis,) = call[0], static(call.sizes(1) or [])
    axis, is_reversed = axis_in(x.rank, axis), call.attribute("reverse")
    length = x.shape[axis]

    def directed(y: Node) -> Node:
        return g.slice(y, axis, length - 1, length, -1) if is_reversed else y

    sums = g.along("cumsum", directed(x), axis)
    if call.attribute("exclusive"):
        g.assume_at_most(2, length)
        first = g.full(replaced(x.shape, axis, 1), 0, x.dtype)
        sums = g.concat([first, g.slice(sums, axis, 0, length - 1)], axis)
    return directed(sums)
