"""Sums, products, quotients, powers and extremes of broadcast operands."""

from functools import reduce

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.operators.elementwise.broadcasting import same_name
from shoal.operators.registry import lowers


@lowers("Min", "Max", "Sum")
def variadic(g: Graph, call: Call) -> Node:
    op = "add" if call.op_type == "Sum" else call.op_type.lower()
    return reduce(lambda a, b: g.map(op, a, b), call.all())


@lowers("Div")
def divide(g: Graph, call: Call) -> Node:
    if not call[1].dtype.startswith("float"):
        # The processor traps on an integer division by 0, or of the least integer by -1.
        divisor = call[1].known()
        require(divisor is not None and min(static(list(divisor.flat))) > 0, "integer divisor")
    return g.map("div", call[0], call[1])


@lowers("Reciprocal")
def reciprocal(g: Graph, call: Call) -> Node:
    return g.map("div", 1, call[0])


@lowers("Pow")
def power(g: Graph, call: Call) -> Node:
    x, exponent = call[0], call[1]
    require(x.dtype == "float32", "element type")
    if exponent.scalar() in (2, 3):
        x = g.expand(x, g.broadcast(x.shape, exponent.shape))
        square = g.map("mul", x, x)
        return square if exponent.scalar() == 2 else g.map("mul", square, x)
    if exponent.dtype != "float32":
        # Rounded to float32, a large odd exponent would turn even.
        value = exponent.scalar()
        require(isinstance(value, int | float) and abs(value) <= 2**24, "type of the exponent")
    return g.map("pow", x, g.map("cast", exponent, dtype=x.dtype))


lowers("Add", "Sub", "Mul")(same_name)
