"""Computes what follows the last attention only for the tokens whose logits are wanted."""

from shoal.base.sizes import Dim, product
from shoal.ir.folding import ELEMENTWISE
from shoal.ir.graph import Graph, Node, has_weights, replaced, require, source_of
from shoal.ir.walks import in_order


def every_token(g: Graph, logits: Node, tokens: Dim) -> Node:
    """A row of logits for each token, even if the graph gives only the last one's."""

    def rows(x: Node) -> Node:
        shape, first = (tokens, *x.shape[-1:]), (*x.inputs, x)[0]
        if source_of(x).op == "const":
            return g.expand(g.reshape(x, shape[1:]), shape)
        is_last = x.op == "slice" and x.attributes["start"] == tokens - 1
        if is_last and first.shape[-1:] == shape[1:] and product(first.shape[:-1]) == tokens:
            return g.reshape(first, shape)
        if x.op in ELEMENTWISE:
            return g.rebuild(x, list(map(rows, x.inputs)), shape)
        is_same_row = x.op == "reshape" and first.shape[-1:] == shape[1:]
        require(is_same_row or _is_by_row(x), "its logits are not by token")
        return g.rebuild(x, [rows(first), *x.inputs[1:]], shape)

    count = product(logits.shape[:-1])
    require(logits.rank > 1 and count in (1, tokens), "its logits are not by token")
    return rows(logits) if count == 1 else g.reshape(logits, (tokens, logits.shape[-1]))


def last_tokens(g: Graph, logits: Node, axis: int, count: Dim) -> Node:
    """The last `count` along the axis, chosen as early as tokens are treated separately.

    There they are copied, so that all later steps find each sequence's beside the next one's.
    """
    nodes = in_order([logits])
    # The axes along which each node's users would do with the last entries. None asks for all.
    asked: dict[Node, set[int | None]] = {logits: {axis}}
    passed: dict[Node, list[int | None]] = {}
    for node in reversed(nodes):
        [own, *others] = asked[node]
        if own is not None and not others and (axes := _axes_of_inputs(node, own)):
            passed[node] = axes
        for i, x in enumerate(node.inputs):
            asked.setdefault(x, set()).add(passed[node][i] if node in passed else None)

    short: dict[Node, Node] = {}

    def last_of(x: Node, axis: int | None) -> Node:
        if axis is None or x in short:
            return short.get(x, x)
        if x.op == "expand" and x.inputs[0].shape[axis] == 1:  # Earlier layers may share it.
            return g.expand(x.inputs[0], replaced(x.shape, axis, count))
        part = g.slice(x, axis, x.shape[axis] - count, count)
        return g.node("copy", [part], part.shape, part.dtype)

    for node in filter(passed.__contains__, nodes):
        [own] = asked[node]
        assert own is not None
        inputs = list(map(last_of, node.inputs, passed[node]))
        short[node] = g.rebuild(node, inputs, replaced(node.shape, own, count))
        short[node].origins |= node.origins
    return last_of(logits, axis)


def _axes_of_inputs(node: Node, axis: int) -> list[int | None]:
    """Where each input has the tokens, if it does. Empty if the node mixes them."""
    if node.op in ELEMENTWISE:
        return [axis] * len(node.inputs)
    if node.op == "expand":
        return [None if node.inputs[0].shape[axis] == 1 else axis]
    if node.op in ("slice", "reduce"):
        return [] if node.attributes["axis"] == axis else [axis]
    if node.op == "reshape" and node.shape[-1:] == node.inputs[0].shape[-1:]:
        shape, place = node.inputs[0].shape, (node.shape[axis], product(node.shape[:axis]))
        return [i for i, dim in enumerate(shape) if (dim, product(shape[:i])) == place]
    if _is_by_row(node) and axis < node.rank - 1:
        return [axis, *[None] * len(node.inputs[1:])]
    return []


def _is_by_row(node: Node) -> bool:
    return node.op in ("norm", "softmax", "packed") or has_weights(node)
