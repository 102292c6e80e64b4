"""Operators that pass a tensor on."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.operators.registry import lowers


@lowers("Identity", "Dropout")
def identity(g: Graph, call: Call) -> Node:
    call.attribute("ratio")
    call.attribute("seed")
    training = call.optional(2)
    require(training is None or training.scalar() is False, "training mode")
    return call[0]
