"""Quantises each token by its own range, where the model takes the range of all that it is given.

That is what the model does when it is given one token at a time. Tokens then round the same in any
company, so products can be shared, and one token's outliers cost the others no digits.
"""

from collections.abc import Sequence

from shoal.base.sizes import Dim, product
from shoal.ir.graph import Graph, Node
from shoal.ir.quantising import quantise_between
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.reading.tensors import ExternalData
from shoal.plan.lowering import Lowering

# These take a scale and a zero point for each row of their first input.
_PRODUCTS = ("MatMulInteger", "MatMulIntegerToFloat")


class RangeByToken(Lowering):
    def __init__(self, graph: OnnxGraph, external: ExternalData, tokens: Dim) -> None:
        super().__init__(graph, external)
        self._tokens = tokens
        self._read_otherwise: set[str] = set()
        for node in graph.all_nodes():
            self._read_otherwise.update(
                node.inputs[1:] if node.op_type in _PRODUCTS else node.inputs
            )

    def lower(self, g: Graph, node: OnnxNode, inputs: Sequence[Node | None]) -> dict[str, Node]:
        suits = node.op == "DynamicQuantizeLinear" and node.outputs[0] not in self._read_otherwise
        if not (suits and (x := inputs[0]) and product(x.shape[:-1]) == self._tokens):
            return super().lower(g, node, inputs)
        low, high = (g.map(kind, g.reduce(kind, x, x.rank - 1), 0) for kind in ("min", "max"))
        y = quantise_between(g, x, low, high)
        return dict(zip(node.outputs, (y.levels, y.scale, y.zero.inputs[0]), strict=True))
