"""Folds what is left of a batch norm into the convolution before it: its weights and its bias."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.ir.graph import WINDOWS, Graph, Node
from shoal.ir.storage import narrowest
from shoal.ir.walks import in_order, rewrite, users_of


def fold_scales(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    users = users_of(in_order(outputs))

    def visit(old: Node, inputs: list[Node]) -> Node:
        node = g.rebuild(old, inputs)
        if node.op in ("add", "mul"):
            for i in (0, 1):
                row, source = _row(inputs[1 - i]), old.inputs[i]
                if row is not None and _has_one_use(source):
                    return _folded(g, inputs[i], node.op, row) or node
        return node

    def _has_one_use(node: Node) -> bool:
        """Of the node, and of all between it and the windows that it comes from."""
        while len(users[node]) == 1 and node not in outputs:
            if node.op not in ("add", "mul", "reshape"):
                return node.op in WINDOWS and "rounding_shows" not in node.attributes
            node = next((x for x in node.inputs if _row(x) is None), node.inputs[0])
        return False

    return rewrite(outputs, visit)


def _row(node: Node) -> NDArray[Any] | None:
    """The node's numbers, if they are finite constants that differ only along the last axis."""
    array = (node.inputs[0] if node.op == "expand" else node).array
    if array is None or node.dtype != "float32" or array.size != (array.shape or (1,))[-1]:
        return None
    return array.ravel() if np.isfinite(array).all() else None


def _folded(g: Graph, x: Node, op: str, row: NDArray[Any]) -> Node | None:
    """`x` times or plus a row, if x is a convolution, perhaps with a bias, that can absorb it."""
    if x.op == "add" and (bias := _row(x.inputs[1])) is not None:
        inner = x.inputs[0] if op == "add" else _folded(g, x.inputs[0], op, row)
        return inner and g.map("add", inner, g.const(bias + row if op == "add" else bias * row))
    if op == "mul" and x.op == "reshape" and x.shape[-1:] == x.inputs[0].shape[-1:]:
        inner = _folded(g, x.inputs[0], op, row)
        return inner and g.reshape(inner, x.shape)
    if op == "mul" and x.op in WINDOWS and len(x.inputs) == 2:
        if x.op == "conv" and narrowest(np.asarray(x.inputs[1].array))[0]:
            return None  # Scaled, the filters would no longer fit 16 bits.
        scaled = g.map("mul", x.inputs[1], g.const(row))
        if scaled.array is not None and np.isfinite(scaled.array).all():
            return g.rebuild(x, [x.inputs[0], scaled])
    return None
