"""Reads the levels, scales and zero points that quantised operators take."""

from shoal.ir.graph import Graph, Node
from shoal.ir.quantising import Quantised, quantise


def whole(g: Graph, levels: Node, scale: Node | None, zero: Node | None) -> Quantised:
    """A tensor with one scale and one zero point."""
    return Quantised.of(g, levels, *(x and g.reshape(x, ()) for x in (scale, zero)))


def left(g: Graph, levels: Node, scale: Node | None, zero: Node | None) -> Quantised:
    """The left side of a product, where a vector of parameters has one for each row."""
    columns = (x and (g.reshape(x, (*x.shape, 1)) if x.rank == 1 else x) for x in (scale, zero))
    return Quantised.of(g, levels, *columns)


def requantised(g: Graph, sums: Node, unit: Node, scale: Node, zero: Node | None) -> Node:
    """Sums that count in `unit`, as bytes. A plain product could be folded into the filters."""
    y = g.map("rescale", sums, g.expand(unit, sums.shape))
    return quantise(g, y, g.reshape(scale, ()), zero and g.reshape(zero, ()))
