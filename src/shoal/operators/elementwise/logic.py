"""Comparisons, and operators on truths and bits."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.operators.elementwise.broadcasting import same_name
from shoal.operators.registry import lowers


@lowers("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def comparison(g: Graph, call: Call) -> Node:
    op = "eq" if call.op_type == "Equal" else "le" if call.op_type.endswith("Equal") else "lt"
    return g.map(op, *call.all()[:: -1 if call.op_type.startswith("Greater") else 1])


lowers("IsNaN", "And", "Or", "Xor", "Not", "Where")(same_name)
