"""Keeps channels last through a whole convolutional network.

Each convolution is lowered between two transposes. The one after it is moved down past whatever
treats the axes alike, until it meets the next one's and they cancel. Data is then converted only
where the network starts and ends.
"""

from collections.abc import Sequence

from shoal.ir.folding import ELEMENTWISE
from shoal.ir.graph import Graph, Node
from shoal.ir.walks import in_order, rewrite


def keep_channels_last(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    # What follows from a convolution, short of any matrix product. Attention's transposes stay.
    after_windows: set[Node] = set()
    for node in in_order(outputs):
        inherits = node.op != "matmul" and not after_windows.isdisjoint(node.inputs)
        if inherits or node.op in ("conv", "sliding"):
            after_windows.add(node)

    def visit(old: Node, inputs: list[Node]) -> Node:
        is_due = old in after_windows and any(map(_is_channels_first, inputs))
        moved = _with_channels_last(g, old, inputs) if is_due else None
        return g.move_axis(moved, -1, 1) if moved else g.rebuild(old, inputs)

    def note(old: Node, inputs: list[Node]) -> Node:
        node = visit(old, inputs)
        if _is_channels_first(node):  # The view may cancel, and its ONNX nodes must not vanish.
            node.inputs[0].origins |= old.origins
        return node

    return rewrite(outputs, note) if after_windows else list(outputs)


def _is_channels_first(node: Node) -> bool:
    if node.op == "reshape" and node.rank == 3:  # A signal's transpose moves inside its reshape.
        (x,) = node.inputs
        is_line = x.shape == (node.shape[0], 1, *node.shape[1:])
        return is_line and x.op == "transpose" and x.attributes["perm"] == (0, 1, 3, 2)
    return node.op == "transpose" and node.attributes["perm"] in ((0, 2, 1), (0, 3, 1, 2))


def _with_channels_last(g: Graph, node: Node, inputs: Sequence[Node]) -> Node | None:
    """The node's result with its channels last, computed from inputs that have them so."""
    order = [0, *range(2, node.rank), 1]
    shape = tuple(node.shape[axis] for axis in order) if node.rank > 2 else ()
    attributes = dict(node.attributes)
    if node.op == "reshape":  # It may only join or split the pixels' axes.
        keeps_channels = node.rank in (3, 4) and node.shape[:2] == inputs[0].shape[:2]
        return g.reshape(_moved(g, inputs[0]), shape) if keeps_channels else None
    if node.op == "norm":
        return _normalised(g, _moved(g, inputs[0]), **attributes) if node.rank == 3 else None
    if node.op in ("concat", "slice", "reduce"):
        attributes["axis"] = order.index(attributes["axis"])
    elif node.op == "take" and inputs[0].rank == node.rank and _is_channels_first(inputs[0]):
        axes = (attributes["axes"][axis] for axis in order)
        attributes["axes"] = tuple(None if axis is None else order.index(axis) for axis in axes)
        if len(inputs) > 2:  # The indices would have to change places too.
            return None
    elif node.op not in ELEMENTWISE and node.op != "expand":
        return None
    moved = [_moved(g, x) for x in inputs]
    if node.op == "expand":
        return g.expand(moved[0], shape)
    return g.node(node.op, moved, shape, node.dtype, **attributes)


def _normalised(g: Graph, x: Node, *, center: bool, epsilon: float) -> Node:
    """An instance norm of batch × pixels × channels, with vectors along the channels."""

    def mean(terms: Node) -> Node:
        count = g.map("cast", g.size(x.shape[1]), dtype="float32")
        return g.map("div", g.reduce("sum", terms, 1), count)

    for _ in range(2 * center):  # The second time takes off what rounding left of a large mean.
        x = g.map("sub", x, mean(x))
    deviation = g.map("sqrt", g.map("add", mean(g.map("mul", x, x)), epsilon))
    return g.map("mul", x, g.map("div", 1, deviation))


def _moved(g: Graph, x: Node) -> Node:
    if x.op != "expand":
        return g.move_axis(x, 1, -1)
    return g.expand(g.move_axis(x.inputs[0], 1, -1), (x.shape[0], *x.shape[2:], x.shape[1]))
