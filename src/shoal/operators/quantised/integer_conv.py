"""Convolutions of bytes."""

from dataclasses import replace

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.ir.quantising import Quantised, flat, with_bias
from shoal.operators.quantised.operands import requantised, whole
from shoal.operators.registry import lowers
from shoal.operators.spatial.conv import convolve_integers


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
