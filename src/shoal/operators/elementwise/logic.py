"""Comparisons, and operators on truths and bits."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.model.inference.dimensions import sign_of
from shoal.model.inference.facts import Element, Fact, ShapeCall
from shoal.model.inference.shapes import is_nonnegative
from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import Bounds
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import folded, of_first
from shoal.operators.elementwise.broadcasting import (
    aligned_elements,
    define_broadcasting,
    define_unary,
    each_element,
    same_name,
    simply,
)
from shoal.operators.registry import ContentsRule, Trait, define, infers_contents, lowers

# Each comparison, as a test of the sign of its operands' difference.
SIGN_TESTS: dict[str, Callable[[float], bool]] = {
    "Equal": lambda sign: sign == 0,
    "Greater": lambda sign: sign > 0,
    "GreaterOrEqual": lambda sign: sign >= 0,
    "Less": lambda sign: sign < 0,
    "LessOrEqual": lambda sign: sign <= 0,
}


@lowers(*SIGN_TESTS)
def comparison(g: Graph, call: Call) -> Node:
    op = "eq" if call.op_type == "Equal" else "le" if call.op_type.endswith("Equal") else "lt"
    return g.map(op, *call.all()[:: -1 if call.op_type.startswith("Greater") else 1])


@lowers("IsInf")
def is_infinite(g: Graph, call: Call) -> Node:
    signs = {"detect_negative": -math.inf, "detect_positive": math.inf}
    tests = [g.map("eq", call[0], x) for name, x in signs.items() if call.attribute(name, 1)]
    return reduce(partial(g.map, "or"), tests) if tests else g.full(call[0].shape, False, "bool")


def _compared(test: Callable[[float], bool]) -> ContentsRule:
    def compare(call: ShapeCall, a: Element, b: Element) -> bool | None:
        if isinstance(a, int | float) and isinstance(b, int | float):
            return (a == b or a < b or a > b) and test((a > b) - (a < b))
        if isinstance(b, int) and b < 0 and is_nonnegative(call, a):
            return test(1)
        sign = sign_of(a - b)
        return None if sign is None else test(sign)

    return each_element(compare)


@infers_contents("Where")
def _where_contents(call: ShapeCall, output: Fact) -> object:
    return [
        (x if x == y else None) if chosen is None else x if chosen else y
        for chosen, x, y in aligned_elements(call, output)
    ]


def _comparison_bounds(flow: Flow, values: Sequence[Bounds]) -> Bounds:
    return b.sign_test(b.add(values[0], b.negate(values[1])), SIGN_TESTS[flow.node.op])


for _name, _test in SIGN_TESTS.items():
    define_broadcasting(_name, contents=_compared(_test), bounds=_comparison_bounds)
define(*SIGN_TESTS, traits=Trait.MAGNIFIES_ROUNDING | Trait.SEES_HALVES)
define_broadcasting("And", "Or", "Xor", "Where", lowering=same_name)
define_broadcasting("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
define_unary("Not", "IsNaN", lowering=same_name)
define_unary("BitwiseNot", "IsInf")
define("And", contents=simply(operator.and_), bounds=folded(b.smaller))
define("Or", contents=simply(operator.or_), bounds=folded(b.larger))
define("Not", contents=simply(operator.not_), bounds=of_first(lambda x: b.add(b.UNIT, b.negate(x))))
define("Where", bounds=lambda flow, values: b.select(*values), traits=Trait.MOVES)
define("IsNaN", bounds=of_first(lambda x: b.ZERO if x else b.EITHER))
define("IsInf", bounds=of_first(lambda x: b.ZERO if x and x.finite else b.EITHER))
define("IsInf", traits=Trait.SEES_HALVES)
