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


def _rounding(numeric: Callable[..., Element], symbolic: Callable[..., Size]) -> ContentsRule:
    return each_element(lambda call, x: float(numeric(x)) if isinstance(x, float) else symbolic(x))


def _exp_bounds(x: Bounds) -> Bounds:
    if b.is_far_below(x, b.ZERO):
        return b.ZERO
    return b.NOT_NEGATIVE if x and x.high < b.LARGE else None


define_unary("Neg", "Abs", "Floor", "Ceil", "Sqrt", "Exp", "Log", lowering=same_name)
define_unary("Sin", "Cos", "Tanh", "Erf", lowering=same_name)
define_unary("Round", "Sign", "Asinh", "Atan")
define_unary("Acos", "Acosh", "Asin", "Atanh", "Cosh", "Sinh", "Tan", traits=Trait.PARTIAL)
define_unary("Expm1", "Log1p", traits=Trait.PARTIAL)
define("Floor", "Ceil", "Round", "Sign", "Log", "Sqrt", traits=Trait.MAGNIFIES_ROUNDING)
define("Floor", "Ceil", traits=Trait.SEES_HALVES)
define("Neg", contents=simply(operator.neg), bounds=of_first(b.negate))
define("Abs", bounds=of_first(b.magnitude))
define("Floor", contents=_rounding(np.floor, sizes.floor), bounds=increasing(np.floor))
define("Ceil", contents=_rounding(np.ceil, sizes.ceiling), bounds=increasing(np.ceil))
define("Exp", bounds=of_first(_exp_bounds))
for _name in ("Log", "Round", "Sign", "Sqrt", "Tanh"):
    define(_name, bounds=increasing(getattr(np, _name.lower())))
