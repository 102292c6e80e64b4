"""Convolutions of bytes."""

from dataclasses import replace

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.ir.quantising import Quantised, flat, with_bias
from shoal.model.costs import CONVOLUTIONS, Operands, Products
from shoal.model.graph.typed import TypedNode
from shoal.model.rows.rules import by_first_axis
from shoal.operators.quantised.operands import requantised, whole
from shoal.operators.registry import MICROSOFT, Trait, counts, define, departs, lowers
from shoal.operators.spatial.conv import (
    convolution_axes,
    convolution_cost,
    convolution_shapes,
    convolve_integers,
)


@lowers("ConvInteger")
def conv_integer(g: Graph, call: Call) -> Node:
    x, w = whole(g, call[0], None, call.optional(2)), _filters(g, call[1], None, call.optional(3))
    return g.move_axis(g.map("cast", convolve_integers(g, call, x, w), dtype="int32"), -1, 1)


@lowers("QLinearConv")
def linear_conv(g: Graph, call: Call) -> Node:
    x, w = whole(g, call[0], call[1], call[2]), _filters(g, call[3], call[4], call[5])
    sums = with_bias(g, convolve_integers(g, call, x, w), call.optional(8))
    y = requantised(g, sums, g.map("mul", x.scale, w.scale), call[6], call[7])
    if y.op == "flip":  # Kept outermost, the next operator takes it off.
        return g.map("flip", g.move_axis(y.inputs[0], -1, 1), dtype=y.dtype)
    return g.move_axis(y, -1, 1)


def _filters(g: Graph, levels: Node, scale: Node | None, zero: Node | None) -> Quantised:
    w = Quantised.of(g, levels, scale and flat(g, scale), zero)
    by_feature = (product(w.zero.shape), *[1] * (levels.rank - 1))
    return replace(w, zero=g.reshape(w.zero, by_feature))


@departs("ConvInteger")
def _zero_points_departure(node: TypedNode) -> str | None:
    has_several = node.has(3) and any(dim.dim_value != 1 for dim in node.tensor(3).shape.dim)
    return "refuses a zero point for each channel" if has_several else None


@counts("QLinearConv", work=CONVOLUTIONS, rows=by_first_axis)
@counts("QLinearConv", domain=MICROSOFT, work=CONVOLUTIONS, rows=by_first_axis)
def _linear_conv_cost(x: Operands) -> Products:
    return convolution_cost(x, weights=3)


define("ConvInteger", "QLinearConv", shapes=convolution_shapes, denotations=convolution_axes)
define("ConvInteger", "QLinearConv", traits=Trait.HEAVY)
define("ConvInteger", rows=by_first_axis, cost=convolution_cost, work=CONVOLUTIONS)
