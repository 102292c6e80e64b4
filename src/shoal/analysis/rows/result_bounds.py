"""The bounds of an operator's result, from those of its operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import EITHER, NOT_NEGATIVE, ORDINARY, UNIT, ZERO, Bounds
from shoal.model.rows.flow import Flow

COMPARISONS: dict[str, Callable[[float], bool]] = {
    "Equal": lambda sign: sign == 0,
    "Greater": lambda sign: sign > 0,
    "GreaterOrEqual": lambda sign: sign >= 0,
    "Less": lambda sign: sign < 0,
    "LessOrEqual": lambda sign: sign <= 0,
}
# Sums of products, to which a zero in any factor adds nothing.
PRODUCTS = {"MatMul", "Gemm", "Einsum", "com.microsoft.FusedMatMul"}
SUMS = {"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"}

_INCREASING: dict[str, Callable[[Any], Any]] = {
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Log": np.log,
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
_FOLDED: dict[str, Callable[[Bounds, Bounds], Bounds]] = {
    "Add": b.add,
    "And": b.smaller,
    "Div": lambda x, y: b.multiply(x, b.reciprocal(y)),
    "Max": b.larger,
    "Min": b.smaller,
    "Mul": b.multiply,
    "Or": b.larger,
    "Sub": lambda x, y: b.add(x, b.negate(y)),
    "Sum": b.add,
}
_UNARY: dict[str, Callable[[Bounds], Bounds]] = {
    "Abs": b.magnitude,
    "Cast": lambda x: x,
    "CastLike": lambda x: x,
    "IsInf": lambda x: ZERO if x and x.finite else EITHER,
    "IsNaN": lambda x: ZERO if x else EITHER,
    "Neg": b.negate,
    "Not": lambda x: b.add(UNIT, b.negate(x)),
    "Reciprocal": b.reciprocal,
    "ReduceMax": lambda x: x,
    "ReduceMean": lambda x: x if x and (x.low > -math.inf or x.high < math.inf) else None,
    "ReduceMin": lambda x: x,
    "Relu": lambda x: b.larger(x, ZERO),
}
# These make NaN or infinity of some ordinary numbers.
_PARTIAL = {
    *("Acos", "Acosh", "Asin", "Atanh", "Cosh", "CumProd", "LpNormalization", "Mod"),
    *("MeanVarianceNormalization", "ReduceLogSum", "ReduceProd", "Sinh", "Tan"),
    *("BitCast", "Expm1", "LinearAttention", "Log1p"),
}


def result(flow: Flow, values: Sequence[Bounds]) -> Bounds:
    node, op = flow.node, flow.node.op
    if flow.copies:
        return b.hull(values[: flow.copies])
    if op == "Mul" and node.inputs[0] == node.inputs[1]:
        return _power(values[0], b.exactly(2))
    if op in _FOLDED:
        return functools.reduce(_FOLDED[op], values)
    if op in _UNARY:
        return _UNARY[op](values[0])
    if op in _INCREASING:
        return b.increasing(_INCREASING[op], values[0])
    if op in COMPARISONS:
        return b.sign_test(b.add(values[0], b.negate(values[1])), COMPARISONS[op])
    match op, values:
        case "Where", [condition, chosen, otherwise]:
            return b.select(condition, chosen, otherwise)
        case "Clip", [x, *_]:
            limits = iter(values[1:])
            low = next(limits) if node.has(1) else b.exactly(node.get("min", -math.inf))
            high = next(limits) if node.has(2) else b.exactly(node.get("max", math.inf))
            return b.smaller(b.larger(x, low), high)
        case "Pow", [base, exponent]:
            return _power(base, exponent)
        case "Exp", [x] if b.is_far_below(x, ZERO):
            return ZERO
        case "Exp", [x]:
            return NOT_NEGATIVE if x and x.high < b.LARGE else None
    return _layer(flow, values)


def _layer(flow: Flow, values: Sequence[Bounds]) -> Bounds:
    op, graph = flow.node.op, flow.node.graph
    for operand, value in zip(flow.operands, values, strict=True):
        # Ids and indices may be large without making the result so.
        is_index = op not in SUMS | PRODUCTS | {"CumSum"} and "int" in graph.element(operand.name)
        if not (value and (value.ordinary or is_index)):
            return None
    if op in _PARTIAL or flow.node.get("epsilon") == 0:
        return None
    if op in SUMS or (op in PRODUCTS and not (op == "Gemm" and flow.node.has(2))):
        factors = values[:1] if op in SUMS else values
        if ZERO in factors:
            return ZERO
        if op in SUMS - {"ReduceSum"} or all(x and x.least >= 0 for x in factors):
            return NOT_NEGATIVE
    return ORDINARY


def _power(base: Bounds, exponent: Bounds) -> Bounds:
    if not base or not exponent or not exponent.exact:
        return ORDINARY if base and base.least > 0 and exponent and exponent.ordinary else None
    power = exponent.low
    if power < 0:
        return b.reciprocal(_power(base, b.exactly(-power)))
    if base.least < 0 and power % 1:
        return None
    return b.increasing(lambda x: x**power, base if power % 2 else b.magnitude(base))
