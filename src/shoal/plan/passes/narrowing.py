"""Computes only the position that is read.

A classifier reads one token of its last layer. Moving that choice up through everything that
treats tokens separately spares the layer most of its work, and changes no output.
"""

from collections.abc import Sequence

from shoal.base.sizes import Dim, product
from shoal.ir.folding import ELEMENTWISE
from shoal.ir.graph import Graph, Node, has_weights, replaced
from shoal.ir.walks import in_order, rewrite

# An axis and the one position along it; None asks for the whole tensor.
Demand = tuple[int, Dim] | None


def narrow(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    asked: dict[Node, set[Demand]] = {node: {None} for node in outputs}
    computed: dict[Node, Demand] = {}
    passed: dict[Node, Sequence[Demand]] = {}
    for node in reversed(in_order(outputs)):
        demand = next(iter(asked[node])) if len(asked[node]) == 1 else None
        of_inputs = _of_inputs(node, *demand) if demand else None
        computed[node] = demand if of_inputs else None
        passed[node] = of_inputs or [_selection(node)] * len(node.inputs)
        for x, wanted in zip(node.inputs, passed[node], strict=True):
            asked.setdefault(x, set()).add(wanted)

    def visit(node: Node, inputs: list[Node]) -> Node:
        for i, wanted in enumerate(passed[node]):
            if wanted and not computed[node.inputs[i]]:
                inputs[i] = g.slice(inputs[i], *wanted, 1)
        if _selection(node):
            return inputs[0]
        demand = computed[node]
        return g.rebuild(node, inputs, replaced(node.shape, demand[0], 1) if demand else None)

    return rewrite(outputs, visit)


def _selection(node: Node) -> Demand:
    if node.op == "slice" and node.shape[node.attributes["axis"]] == 1:
        return node.attributes["axis"], node.attributes["start"]
    return None


def _of_inputs(node: Node, axis: int, position: Dim) -> Sequence[Demand] | None:
    """What one position of `node` needs of each input, or None if it cannot be computed alone."""
    is_last = axis == node.rank - 1
    if node.op in ELEMENTWISE or (node.op in ("norm", "softmax") and not is_last):
        return [(axis, position)] * len(node.inputs)
    if node.op == "matmul" and (axis == node.rank - 2 or (has_weights(node) and not is_last)):
        return [(axis, position), None]
    if node.op == "transpose":
        return [(node.attributes["perm"][axis], position)]
    if node.op == "expand":
        return [None if node.inputs[0].shape[axis] == 1 else (axis, position)]
    if node.op == "reshape":
        shape = node.inputs[0].shape
        for source, dim in enumerate(shape):
            if (dim, product(shape[:source])) == (node.shape[axis], product(node.shape[:axis])):
                return [(source, position)]
    return None
