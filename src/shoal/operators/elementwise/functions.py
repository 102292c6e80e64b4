"""Functions of one number."""

import operator
from collections.abc import Callable

import numpy as np

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.model.inference.facts import Element
from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import Bounds
from shoal.model.rows.rules import increasing, of_first
from shoal.operators.elementwise.broadcasting import define_unary, each_element, same_name, simply
from shoal.operators.registry import ContentsRule, Trait, define, lowers


@lowers("Sign")
def sign(g: Graph, call: Call) -> Node:
    x = call[0]
    rest = g.map("where", g.map("lt", x, 0), -1, g.map("abs", x))  # Only 0 and NaN stay.
    return g.map("where", g.map("lt", 0, x), 1, rest)


@lowers("Tan")
def tangent(g: Graph, call: Call) -> Node:
    return g.map("div", g.map("sin", call[0]), g.map("cos", call[0]))


@lowers("Asin", "Acos")
def arcsine(g: Graph, call: Call) -> Node:
    """By the arctangent, in forms that keep their digits near ±1."""
    below, above = g.map("sub", 1, call[0]), g.map("add", 1, call[0])
    if call.op_type == "Acos":
        return g.map("mul", g.map("atan", g.map("sqrt", g.map("div", below, above))), 2)
    return g.map("atan", g.map("div", call[0], g.map("sqrt", g.map("mul", below, above))))


@lowers("Sinh", "Cosh")
def hyperbolic(g: Graph, call: Call) -> Node:
    """From half the argument, since e^x overflows before they do."""
    half = g.map("mul", call[0], 0.5)
    up, down = g.map("expm1", half), g.map("expm1", g.map("neg", half))
    sinh = g.map("mul", g.map("sub", up, down), 0.5)
    if call.op_type == "Cosh":
        return g.map("add", g.map("mul", g.map("mul", sinh, 2), sinh), 1)
    return g.map("mul", sinh, g.map("add", g.map("add", up, down), 2))


def _rounding(numeric: Callable[..., Element], symbolic: Callable[..., Size]) -> ContentsRule:
    return each_element(lambda call, x: float(numeric(x)) if isinstance(x, float) else symbolic(x))


def _exp_bounds(x: Bounds) -> Bounds:
    if b.is_far_below(x, b.ZERO):
        return b.ZERO
    return b.NOT_NEGATIVE if x and x.high < b.LARGE else None


define_unary("Neg", "Abs", "Floor", "Ceil", "Sqrt", "Exp", "Log", lowering=same_name)
define_unary("Sin", "Cos", "Tanh", "Erf", "Round", "Atan", lowering=same_name)
define_unary("Sign", "Asinh")
define_unary("Acos", "Acosh", "Asin", "Atanh", "Cosh", "Sinh", "Tan", traits=Trait.PARTIAL)
define_unary("Expm1", "Log1p", traits=Trait.PARTIAL)
define("Floor", "Ceil", "Round", "Sign", "Log", "Sqrt", traits=Trait.MAGNIFIES_ROUNDING)
define("Floor", "Ceil", "Round", traits=Trait.SEES_HALVES)
define("Neg", contents=simply(operator.neg), bounds=of_first(b.negate))
define("Abs", bounds=of_first(b.magnitude))
define("Floor", contents=_rounding(np.floor, sizes.floor), bounds=increasing(np.floor))
define("Ceil", contents=_rounding(np.ceil, sizes.ceiling), bounds=increasing(np.ceil))
define("Exp", bounds=of_first(_exp_bounds))
for _name in ("Log", "Round", "Sign", "Sqrt", "Tanh"):
    define(_name, bounds=increasing(getattr(np, _name.lower())))
