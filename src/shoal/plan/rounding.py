"""Finds the products whose rounding would show, so that they are summed as the model says.

A trained filter's sum is rounded whichever way it is computed. But the plain sum of a filter made
by hand is often exact, and any plain sum is the same for equal windows. Models rely on both.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal import operators
from shoal.analysis.sensitivity import magnifies_rounding
from shoal.ir.graph import WINDOWS, Graph, Node, has_weights, unrepeated
from shoal.ir.walks import in_order, rewrite
from shoal.model.graph.view import OnnxNode
from shoal.operators.registry import Trait

_PRODUCTS = (
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"),
    *("FusedConv", "FusedGemm", "FusedMatMul"),
)
# Multiples of this, times whole numbers, add up exactly.
_UNIT = 2**-10
_FEW_VALUES = 16
_SAMPLED_FILTERS = 16


def discerned_products(nodes: Sequence[OnnxNode], names: set[str]) -> set[int]:
    """The ONNX nodes, by position, whose result reaches a comparison or the like.

    `names` are the values that are known to reach one, and it adds those that it finds.
    """
    found = set()
    for i, node in reversed(list(enumerate(nodes))):
        is_seen = not names.isdisjoint(node.outputs)
        if magnifies_rounding(node.proto) or (is_seen and not _hides_rounding(node)):
            names.update(node.reads)
        elif node.op_type == "Div":
            names.add(node.inputs[1])
        elif is_seen and node.op_type in _PRODUCTS:
            found.add(i)
    return found


def _hides_rounding(node: OnnxNode) -> bool:
    """JAX and TensorFlow spell a mean as a sum and a constant factor."""
    is_scaled = node.op in ("Mul", "Div") and node.input(1).tensor is not None
    is_mean = is_scaled and node.input(0).maker("ReduceSum") is not None
    return is_mean or operators.has(node.proto, Trait.HIDES_ROUNDING)


def mark_rounding(g: Graph, outputs: Mapping[str, Node], discerned: set[int]) -> dict[str, Node]:
    """Give `rounding_shows` to those products, and to convolutions with filters made by hand."""
    marked = set()
    for node in in_order(outputs.values()):
        if not discerned.isdisjoint(node.origins):
            marked.add(_product_behind(node))
        if node.op in WINDOWS and _has_float_weights(node):
            down, across = node.attributes["spans"]
            if is_made_by_hand(np.asarray(node.inputs[1].array), down.taps * across.taps):
                marked.add(node)

    def visit(old: Node, inputs: list[Node]) -> Node:
        if old not in marked or not _has_float_weights(old):
            return g.rebuild(old, inputs)
        return g.node(old.op, inputs, old.shape, old.dtype, **old.attributes, rounding_shows=True)

    nodes = list(outputs.values())
    return dict(zip(outputs, rewrite(nodes, visit) if marked else nodes, strict=True))


def _product_behind(result: Node) -> Node:
    """Lowering follows them with views, a bias and perhaps an activation."""
    while result.op not in (*WINDOWS, "matmul") and result.inputs:
        result = min(result.inputs, key=lambda x: unrepeated(x).array is not None)
    return result


def _has_float_weights(node: Node) -> bool:
    return (
        (node.op in WINDOWS or has_weights(node))
        and node.dtype == "float32"
        and len(node.inputs) == 2
    )


def is_made_by_hand(filters: NDArray[Any], window: int = 1) -> bool:
    """Whether any filter is whole, or most hold few values or ignore half of the channels."""
    likely = filters[:, _is_whole(filters[:8]).all(0)]
    if (_is_whole(likely).all(0) & likely.any(0)).any():
        return True
    sample = filters[:, :: -(-filters.shape[1] // _SAMPLED_FILTERS)]
    sample = sample[:, sample.any(0)]
    few = min(_FEW_VALUES, len(filters) // 4)
    plain = sum(
        len(np.unique(taps)) <= few or taps.reshape(window, -1).any(0).mean() <= 0.5
        for taps in sample.T
    )
    return bool(2 * plain > sample.shape[1])


def _is_whole(weights: NDArray[Any]) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights % _UNIT == 0)
