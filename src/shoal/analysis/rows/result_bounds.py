"""The bounds of an operator's result, from those of its operands."""

from __future__ import annotations

from collections.abc import Sequence

from shoal import operators
from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import NOT_NEGATIVE, ORDINARY, ZERO, Bounds
from shoal.model.rows.flow import Flow
from shoal.operators.registry import Trait

# Sums of products, to which a zero in any factor adds nothing.
PRODUCTS = {"MatMul", "Gemm", "Einsum", "com.microsoft.FusedMatMul"}
SUMS = {"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"}


def result(flow: Flow, values: Sequence[Bounds]) -> Bounds:
    if flow.copies:
        return b.hull(values[: flow.copies])
    return (operators.of(flow.node.proto).bounds or _layer)(flow, values)


def _layer(flow: Flow, values: Sequence[Bounds]) -> Bounds:
    op, graph = flow.node.op, flow.node.graph
    for operand, value in zip(flow.operands, values, strict=True):
        # Ids and indices may be large without making the result so.
        is_index = op not in SUMS | PRODUCTS | {"CumSum"} and "int" in graph.element(operand.name)
        if not (value and (value.ordinary or is_index)):
            return None
    if operators.has(flow.node.proto, Trait.PARTIAL) or flow.node.get("epsilon") == 0:
        return None
    if op in SUMS or (op in PRODUCTS and not (op == "Gemm" and flow.node.has(2))):
        factors = values[:1] if op in SUMS else values
        if ZERO in factors:
            return ZERO
        if op in SUMS - {"ReduceSum"} or all(x and x.least >= 0 for x in factors):
            return NOT_NEGATIVE
    return ORDINARY
