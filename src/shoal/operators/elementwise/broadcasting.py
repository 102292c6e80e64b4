"""The rules that elementwise operators share."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node


def same_name(g: Graph, call: Call) -> Node:
    """Lowers an operator to the primitive of that name."""
    return g.map(call.op_type.lower(), *call.all())
