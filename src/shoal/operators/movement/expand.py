"""Operators that repeat a tensor."""

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.operators.movement.reshape import as_shape
from shoal.operators.registry import lowers


@lowers("Expand")
def expand(g: Graph, call: Call) -> Node:
    wanted = as_shape(g, call.sizes(1) or [])
    common = g.broadcast(call[0].shape, wanted)
    g.assume_broadcasts(wanted, common)
    return g.expand(call[0], common)


@lowers("Tile")
def tile(g: Graph, call: Call) -> Node:
    x = call[0]
    pairs = list(zip(as_shape(g, call.sizes(1) or []), x.shape, strict=True))
    x = g.reshape(x, tuple(size for _, dim in pairs for size in (1, dim)))
    x = g.expand(x, tuple(size for pair in pairs for size in pair))
    return g.reshape(x, tuple(map(product, pairs)))
