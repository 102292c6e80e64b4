"""Finds the values that are worth storing."""

from collections.abc import Mapping, Sequence

from shoal.ir.folding import ELEMENTWISE
from shoal.ir.graph import Node


def shared_nodes(
    nodes: Sequence[Node], users: Mapping[Node, list[Node]], outputs: set[Node]
) -> set[Node]:
    """The nodes that more than one step would compute if they stayed formulas."""
    shared = set(outputs)
    # The node whose step each node's formula would end up in.
    home: dict[Node, Node] = {}
    for node in reversed(nodes):
        homes = {home[user] if user.op in ELEMENTWISE else user for user in users[node]}
        if len(homes) > 1 and not _is_centred(node, users):
            shared.add(node)
        home[node] = node if node in shared or len(homes) > 1 else homes.pop()
    return shared


def _is_centred(node: Node, users: Mapping[Node, list[Node]]) -> bool:
    """A tensor less its mean, which is quicker to subtract again than to store and read."""
    is_shifted = node.op == "sub" and node.inputs[1].op == "expand"
    return is_shifted and any(user.op == "reduce" for user in users[node.inputs[0]])
