"""Joins projections of one tensor, such as queries, keys and values, and joins nested concats."""

from collections.abc import Mapping, Sequence

from shoal.base.sizes import Dim, product
from shoal.ir.folding import ELEMENTWISE
from shoal.ir.graph import VIEWS, Graph, Node, has_weights, static, unrepeated
from shoal.ir.walks import in_order, rewrite, users_of

_WIDE = 256


def join_concats(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    """A row that grows by a column at a time would be copied again for each."""
    users, kept = users_of(in_order(outputs)), set(outputs)
    inner = {
        node
        for node, readers in users.items()
        if node.op == "concat" and node not in kept and len(readers) == 1
        if (readers[0].op, readers[0].attributes) == ("concat", node.attributes)
        if readers[0].inputs.count(node) == 1
    }
    new: dict[Node, Node] = {}

    def visit(old: Node, inputs: list[Node]) -> Node:
        if old not in inner and not inner.isdisjoint(old.inputs):
            inputs, waiting = [], list(old.inputs[::-1])
            while waiting:
                if (part := waiting.pop()) in inner:
                    waiting += part.inputs[::-1]
                else:
                    inputs.append(new[part])
        new[old] = g.rebuild(old, inputs)
        return new[old]

    return rewrite(outputs, visit) if inner else list(outputs)


def join_projections(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    nodes, kept = in_order(outputs), set(outputs)
    users = users_of(nodes)
    groups: dict[tuple[Node, bool], list[Node]] = {}
    for node in nodes:
        matmul, bias = _projection(node)
        alone = bias is None or (users[matmul] == [node] and matmul not in kept)
        # Joining would cost any other user its place in the product's epilogue.
        only_viewed = node not in kept and all(user.op in VIEWS for user in users[node])
        if has_weights(matmul) and matmul.dtype == "float32" and alone and only_viewed:
            groups.setdefault((matmul.inputs[0], bias is None), []).append(node)
    group_of = {node: group for group in groups.values() if _gains(group) for node in group}
    parts: dict[Node, Node] = {}

    def visit(old: Node, inputs: list[Node]) -> Node:
        node = g.rebuild(old, inputs)
        if old in group_of and old not in parts:
            parts.update(_join(g, _projection(node)[0].inputs[0], group_of[old]))
        return parts.get(old, node)

    return rewrite(outputs, visit)


def _gains(group: Sequence[Node]) -> bool:
    """More than three wide ones are for several layers, and would leave the cache before use."""
    return 1 < len(group) <= 3 or (
        len(group) > 3 and min(static([x.shape[-1] for x in group])) < _WIDE
    )


def join_integer_projections(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    """Each is followed by its own scales and bias, so those are joined too, step for step."""
    nodes = in_order(outputs)
    users = users_of(nodes)
    groups: dict[Node, list[Node]] = {}
    for matmul in (node for node in nodes if has_weights(node) and node.dtype == "int32"):
        node = matmul
        while node not in outputs and len(users[node]) == 1 and users[node][0].op in ELEMENTWISE:
            node = users[node][0]
        if node not in outputs and all(user.op in VIEWS for user in users[node]):
            groups.setdefault(matmul.inputs[0], []).append(node)
    group_of = {node: group for group in groups.values() if len(group) > 1 for node in group}
    new: dict[Node, Node] = {}
    parts: dict[Node, Node] = {}

    def visit(old: Node, inputs: list[Node]) -> Node:
        if old in group_of and old not in parts:
            group = group_of[old]
            joined = _side_by_side(g, group, [node.shape[-1] for node in group], new)
            if joined and joined.shape[-1] == sum(node.shape[-1] for node in group):
                parts.update(_parts(g, joined, group))
        new[old] = parts.get(old) or g.rebuild(old, inputs)
        return new[old]

    return rewrite(outputs, visit)


def _side_by_side(
    g: Graph, nodes: Sequence[Node], widths: Sequence[Dim], new: Mapping[Node, Node]
) -> Node | None:
    """One computation for all their columns, which may still need broadcasting."""
    nodes = [unrepeated(node) for node in nodes]
    first = nodes[0]
    if all(node is first for node in nodes) and first.shape[-1:] in ((), (1,)):
        return new.get(first)
    if len({(node.op, node.dtype, node.shape[:-1]) for node in nodes}) > 1:
        return None
    if first.array is not None:
        rows = [g.expand(x, (*x.shape[:-1], n)) for x, n in zip(nodes, widths, strict=True)]
        return g.concat(rows, rows[0].rank - 1)
    operands = list(zip(*(node.inputs for node in nodes), strict=False))
    if all(map(has_weights, nodes)) and len(set(operands[0])) == 1:
        weights = _side_by_side(g, operands[1], widths, new)
        source = new.get(first.inputs[0])
        return source and weights and g.matmul(source, weights)
    if first.op == "reshape" and all(_is_row(x) and _is_row(x.inputs[0]) for x in nodes):
        return _side_by_side(g, operands[0], widths, new)
    if first.op not in ELEMENTWISE:
        return None
    joined = [x for each in operands if (x := _side_by_side(g, each, widths, new))]
    return g.map(first.op, *joined, dtype=first.dtype) if len(joined) == len(operands) else None


def _is_row(node: Node) -> bool:
    return product(node.shape[:-1]) == 1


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
    if marks := next((matmul.attributes for matmul in matmuls if matmul.attributes), None):
        joined = g.node(joined.op, joined.inputs, joined.shape, joined.dtype, **marks)
    if biases[0] is not None:
        rows = [g.reshape(bias, bias.shape[-1:]) for bias in biases]
        joined = g.map("add", joined, g.concat(rows, 0))
    return _parts(g, joined, group)


def _parts(g: Graph, joined: Node, group: Sequence[Node]) -> dict[Node, Node]:
    parts = {}
    start: Dim = 0
    for node in group:
        joined.origins |= node.origins
        parts[node] = g.slice(joined, joined.rank - 1, start, node.shape[-1])
        start += node.shape[-1]
    return parts
