"""Operators that write at given indices."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.operators.movement.gather import element_coordinates
from shoal.operators.registry import Trait, define, lowers


@lowers("ScatterND")
def scatter_nd(g: Graph, call: Call) -> Node:
    x, indices = call[0], call[1]
    (depth,) = static(indices.shape[-1:])
    require(0 < depth <= x.rank, "too many indices")
    outer, inner = indices.shape[:-1], x.shape[depth:]
    require(call[2].rank == len(outer + inner), "updates of another rank")
    updates = g.reshape(g.expand(call[2], outer + inner), (1, *outer, *inner))
    columns = [
        g.reshape(g.slice(indices, len(outer), i, 1), outer + (1,) * len(inner))
        for i in range(depth)
    ]
    trailing = range(1 + len(outer), updates.rank)
    return g.scatter(x, updates, [*columns, *trailing], _combination(call))


@lowers("ScatterElements")
def scatter_elements(g: Graph, call: Call) -> Node:
    updates = g.expand(call[2], call[1].shape)
    return g.scatter(call[0], updates, element_coordinates(g, call), _combination(call))


def _combination(call: Call) -> str:
    name: str = call.attribute("reduction", "none")
    require(name in ("none", "add", "mul", "min", "max"), f"the reduction {name}")
    require(name == "none" or call[0].dtype in ("float32", "int32", "int64"), "element type")
    return name


define("ScatterND", "ScatterElements", traits=Trait.MOVES)
