"""Running sums and products."""

from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, replaced, static
from shoal.model.inference.shapes import same_shape
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.reductions.reduce import given_axes
from shoal.operators.registry import Trait, define, follows_rows, lowers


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


@follows_rows("CumSum", "CumProd")
def _cumulative_rows(site: OutputSite) -> Flow:
    (axis,) = map(site.node.axis, site.node.numbers(1) or ())
    if site.node.get("reverse"):
        return site.flow([site.all_but(0, [axis])])
    return site.flow([site.all_but(0, [])], ordered=(axis,))


@follows_rows("LogCumSumExp")
def _exponent_sum_rows(site: OutputSite) -> Flow:
    return site.flow([site.all_but(0, [])], ordered=(site.node.axis(site.node.get("axis", 0)),))


define("CumSum", summed=given_axes, traits=Trait.LONG_SUM)
define("CumProd", traits=Trait.PARTIAL)
define("LogCumSumExp", shapes=same_shape)
