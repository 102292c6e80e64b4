"""Operators that write at given indices."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require, static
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
    x, indices = call[0], call[1]
    axis = call.axis(x.rank, 0)
    for have, want in zip(
        replaced(x.shape, axis, 0), replaced(indices.shape, axis, 0), strict=True
    ):
        g.assume_at_most(want, have)
    coordinates = [indices if i == axis else i for i in range(x.rank)]
    return g.scatter(x, g.expand(call[2], indices.shape), coordinates, _combination(call))


def _combination(call: Call) -> str:
    name: str = call.attribute("reduction", "none")
    require(name in ("none", "add", "mul", "min", "max"), f"the reduction {name}")
    require(name == "none" or call[0].dtype in ("float32", "int32", "int64"), "element type")
    return name


define("ScatterND", "ScatterElements", traits=Trait.MOVES)
