"""Joins projections of one tensor, such as queries, keys and values, into one matrix product."""

from collections.abc import Sequence

from shoal.plan.dims import Dim, product
from shoal.plan.graph import (
    VIEWS,
    Graph,
    Node,
    has_weights,
    in_order,
    rewrite,
    users_of,
)


def join_projections(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    nodes = in_order(outputs)
    users = users_of(nodes)
    groups: dict[tuple[Node, bool], list[Node]] = {}
    for node in nodes:
        matmul, bias = _projection(node)
        alone = bias is None or (users[matmul] == [node] and matmul not in outputs)
        # Joining would cost any other user its place in the product's epilogue.
        only_viewed = node not in outputs and all(user.op in VIEWS for user in users[node])
        if has_weights(matmul) and matmul.dtype == "float32" and alone and only_viewed:
            groups.setdefault((matmul.inputs[0], bias is None), []).append(node)
    group_of = {node: group for group in groups.values() if len(group) > 1 for node in group}
    parts: dict[Node, Node] = {}

    def visit(old: Node, inputs: list[Node]) -> Node:
        node = g.rebuild(old, inputs)
        if old in group_of and old not in parts:
            parts.update(_join(g, _projection(node)[0].inputs[0], group_of[old]))
        return parts.get(old, node)

    return rewrite(outputs, visit)


def _projection(node: Node) -> tuple[Node, Node | None]:
    """Split `node` into what a constant row is added to and that row, if it has one."""
    if node.op == "add":
        for x, other in (node.inputs, node.inputs[::-1]):
            row = other.inputs[0] if other.op == "expand" else other
            if row.array is not None and row.shape[-1:] == (product(row.shape),) == x.shape[-1:]:
                return x, row
    return node, None


def _join(g: Graph, source: Node, group: Sequence[Node]) -> dict[Node, Node]:
    matmuls, biases = zip(*map(_projection, group), strict=True)
    joined = g.matmul(source, g.concat([matmul.inputs[1] for matmul in matmuls], 1))
    if biases[0] is not None:
        rows = [g.reshape(bias, bias.shape[-1:]) for bias in biases]
        joined = g.map("add", joined, g.concat(rows, 0))
    parts = {}
    start: Dim = 0
    for node in group:
        joined.origins |= node.origins
        parts[node] = g.slice(joined, joined.rank - 1, start, node.shape[-1])
        start += node.shape[-1]
    return parts
