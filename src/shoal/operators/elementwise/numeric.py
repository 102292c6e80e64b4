"""Sums, products, quotients, powers and extremes of broadcast operands."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.model.inference.dimensions import floor_quotient
from shoal.model.inference.facts import Element, ShapeCall
from shoal.model.inference.shapes import is_nonnegative
from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import ORDINARY, Bounds
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import folded, of_first
from shoal.operators.elementwise.broadcasting import (
    broadcast_rows,
    define_broadcasting,
    define_unary,
    each_element,
    same_name,
    simply,
)
from shoal.operators.registry import MICROSOFT, ContentsRule, Trait, define, lowers


@lowers("Min", "Max", "Sum")
def variadic(g: Graph, call: Call) -> Node:
    op = "add" if call.op_type == "Sum" else call.op_type.lower()
    return reduce(lambda a, b: g.map(op, a, b), call.all())


@lowers("Mean")
def mean(g: Graph, call: Call) -> Node:
    return g.map("div", reduce(lambda a, b: g.map("add", a, b), call.all()), len(call.inputs))


@lowers("Mod")
def modulo(g: Graph, call: Call) -> Node:
    x, divisor, truncates = call[0], call[1], call.attribute("fmod")
    if x.dtype.startswith("float"):
        require(truncates, "floats without fmod")
        return g.map("fmod", x, divisor)
    rest = g.map("sub", x, g.map("mul", divide(g, call), divisor))
    if truncates:
        return rest
    return g.map("where", g.map("lt", rest, 0), g.map("add", rest, divisor), rest)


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
    require(x.dtype.startswith("float"), "element type")
    if exponent.scalar() in (2, 3):
        x = g.expand(x, g.broadcast(x.shape, exponent.shape))
        square = g.map("mul", x, x)
        return square if exponent.scalar() == 2 else g.map("mul", square, x)
    if exponent.dtype not in ("float32", x.dtype):
        # Rounded to float32, a large odd exponent would turn even.
        value = exponent.scalar()
        require(isinstance(value, int | float) and abs(value) <= 2**24, "type of the exponent")
    return g.map("pow", x, g.map("cast", exponent, dtype=x.dtype))


def _quotient(call: ShapeCall, a: Element, b: Element) -> Element:
    if b == 0:
        return None
    if "int" not in call.input(0).type:
        return a / b if isinstance(a, float) else sizes.fraction(a, b)
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    # ONNX truncates, which is the floor only for what is not negative.
    if all(is_nonnegative(call, x) for x in (a, b)):
        return floor_quotient(a, b)
    return sizes.divide(a, b)


def _modulo(call: ShapeCall, a: Element, b: Element) -> Element:
    if call.integer("fmod") or not isinstance(b, int) or b == 0:
        return None
    return a - b * sizes.floor(sizes.fraction(a, b))


def _extreme(numeric: Callable[..., Element], symbolic: Callable[..., Size]) -> ContentsRule:
    return each_element(
        lambda call, *xs: reduce(numeric if isinstance(xs[0], float) else symbolic, xs)
    )


def _power_bounds(base: Bounds, exponent: Bounds) -> Bounds:
    if not base or not exponent or not exponent.exact:
        return ORDINARY if base and base.least > 0 and exponent and exponent.ordinary else None
    power = exponent.low
    if power < 0:
        return b.reciprocal(_power_bounds(base, b.exactly(-power)))
    if base.least < 0 and power % 1:
        return None
    return b.increasing(lambda x: x**power, base if power % 2 else b.magnitude(base))


def _product_bounds(flow: Flow, values: Sequence[Bounds]) -> Bounds:
    is_square = flow.node.inputs[0] == flow.node.inputs[1]
    return _power_bounds(values[0], b.exactly(2)) if is_square else b.multiply(*values)


define_broadcasting("Add", "Sub", "Mul", lowering=same_name)
define_broadcasting("Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean")
define("Add", contents=simply(operator.add), bounds=folded(b.add))
define("Sub", contents=simply(operator.sub), bounds=folded(lambda x, y: b.add(x, b.negate(y))))
define("Mul", contents=simply(operator.mul), bounds=_product_bounds)
define("Div", contents=each_element(_quotient))
define("Div", bounds=folded(lambda x, y: b.multiply(x, b.reciprocal(y))))
define("Mod", contents=each_element(_modulo), traits=Trait.MAGNIFIES_ROUNDING | Trait.PARTIAL)
define("Pow", bounds=folded(_power_bounds), traits=Trait.INTEGERS_AS_DOUBLES)
define("Min", contents=_extreme(min, sizes.least), bounds=folded(b.smaller))
define("Max", contents=_extreme(max, sizes.greatest), bounds=folded(b.larger))
define("Sum", bounds=folded(b.add))
define_unary("Reciprocal", bounds=of_first(b.reciprocal), traits=Trait.MAGNIFIES_ROUNDING)
define("BiasAdd", domain=MICROSOFT, rows=broadcast_rows)
