"""Operators that choose and join columns."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.operators.registry import ML, lowers


@lowers("ArrayFeatureExtractor", domain=ML, versions=(1,))
def columns(g: Graph, call: Call) -> Node:
    x, chosen = call[0], static(call.sizes(1) or [])
    require(x.rank == 2 and chosen and min(chosen) >= 0, "rank or columns")
    g.assume_at_most(max(chosen) + 1, x.shape[1])
    if chosen == tuple(range(chosen[0], chosen[0] + len(chosen))):
        return g.slice(x, 1, chosen[0], len(chosen))
    return g.take(x, (x.shape[0], len(chosen)), [0, g.const(chosen)])
