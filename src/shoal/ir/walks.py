"""Visits and rewrites the nodes of the planner's graph."""

from collections.abc import Callable, Iterable, Sequence

from shoal.ir.graph import Node


def in_order(outputs: Iterable[Node]) -> list[Node]:
    """Every node that the outputs need, inputs first."""
    done: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [x for x in stack[-1].inputs if x not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done.setdefault(stack.pop())
    return list(done)


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    return users


def rewrite(outputs: Sequence[Node], visit: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Replace each node, inputs first, by `visit(node, its new inputs)`."""
    new: dict[Node, Node] = {}
    for node in in_order(outputs):
        new[node] = visit(node, [new[x] for x in node.inputs])
        new[node].origins |= node.origins
    return [new[node] for node in outputs]
