"""Given cuts of a node's outputs, finds how its inputs must be cut.

Wherever an operator has no rule for this or declines, values are made whole, which is always right.
"""

from dataclasses import replace

from shoal import operators
from shoal.base import sizes
from shoal.model.graph.view import OnnxNode
from shoal.model.shards.cuts import Cut, Partial, Sharding
from shoal.model.shards.site import ShardSite, Takes, Unsplittable, insist
from shoal.operators.registry import Trait
from shoal.sharding.split.graph import UnsplitGraph

PRODUCTS = ("MatMul", "MatMulInteger", "Gemm")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# Sums of narrower types would round at every member.
_SUMMABLE = ("tensor(float)", "tensor(double)")
_FIRST_WITH_WHERE = 9


def giving(graph: UnsplitGraph, node: OnnxNode, cuts: Takes) -> Sharding | None:
    """The placement that gives the outputs so cut, if there is one."""
    operator, first = operators.of(node), cuts[0]
    try:
        insist(not node.domain and not graph.is_random(node))
        insist(
            all(not cut or fits(graph, x, cut) for x, cut in zip(node.outputs, cuts, strict=True))
        )
        if not first or not operator.sharding:
            return None
        insist(Trait.CUTS_EVERY_OUTPUT in operator.traits or not any(node.outputs[1:]))
        takes = operator.sharding(ShardSite(node, graph.fact, cuts), first)
        return _checked(graph, node, takes, cuts)
    except Unsplittable:
        return None


def summed_axes(graph: UnsplitGraph, node: OnnxNode) -> dict[int, int]:
    """By input, the axis that a node sums over. A lookup is a sum of one row and many zeros."""
    if graph.fact(node.outputs[0]).type not in _SUMMABLE:
        return {}
    ranks = [len(graph.shape(name) or ()) for name in node.inputs]
    if node.op == "MatMul" and ranks[0] and ranks[1] > 1:
        return {0: ranks[0] - 1, 1: ranks[1] - 2}
    if node.op == "Gemm" and ranks[:2] == [2, 2]:
        return {0: 0 if node.get("transA") else 1, 1: 1 if node.get("transB") else 0}
    is_table = node.op == "Gather" and node.inputs[0] in graph.weights and ranks[0] > 1
    is_by_row = is_table and node.get("axis", 0) % ranks[0] == 0
    return {0: 0} if is_by_row and graph.opset >= _FIRST_WITH_WHERE else {}


def summing(graph: UnsplitGraph, node: OnnxNode, cut: Cut) -> Sharding | None:
    """The placement in which each member sums over its share of the `summed_axes`."""
    site, axes = ShardSite(node, graph.fact, [None]), summed_axes(graph, node)
    try:
        insist(len({site.shape(place)[axis] for place, axis in axes.items()}) == 1)
        takes = [replace(cut, axis=axis) for axis in axes.values()]
        return replace(_checked(graph, node, takes, [None]), gives=(Partial(cut),))
    except Unsplittable:
        return None


def fits(graph: UnsplitGraph, name: str, cut: Cut) -> bool:
    shape = graph.shape(name) or ()
    if not graph.is_numeric(name) or not 0 <= cut.axis < len(shape) or not cut.period:
        return False
    return graph.is_polynomial(sizes.fraction(shape[cut.axis], cut.period))


def _checked(graph: UnsplitGraph, node: OnnxNode, takes: Takes, gives: Takes) -> Sharding:
    takes = (*takes, *[None] * len(node.inputs))[: len(node.inputs)]
    for name, cut in zip(node.inputs, takes, strict=True):
        insist(cut is None or fits(graph, name, cut))
    return Sharding(takes, tuple(gives))
