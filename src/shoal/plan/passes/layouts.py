"""Computes in the order in which the data lies, so that channels stay last through a network.

Each convolution is lowered between two transposes. The one after it is moved down past whatever
treats the axes alike, until it meets the next one's and they cancel. Data is then converted only
where the network starts and ends. Other transposes move too, unless another operand is in the way.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from shoal.base.sizes import Shape, divide, product
from shoal.ir.folding import ELEMENTWISE
from shoal.ir.graph import WINDOWS, Graph, Node, has_weights
from shoal.ir.walks import in_order, rewrite

Order = tuple[int, ...]


class _Laid(NamedTuple):
    """A tensor, as `data` whose axis i is the tensor's axis `order[i]`."""

    data: Node
    order: Order

    @property
    def is_strided(self) -> bool:
        """Whether the tensor's rows run across those of the data."""
        long = [axis for axis, size in zip(self.order, self.data.shape, strict=True) if size != 1]
        return bool(long) and long[-1] != max(long)


def sink_transposes(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    after_windows = _after_windows(outputs)
    laid: dict[Node, _Laid] = {}

    def operand(old: Node, new: Node, order: Order) -> Node:
        data, own = laid.get(old) or (new, _unmoved(new))
        return _transposed(g, data, tuple(map(own.index, order)))

    def moved(old: Node, inputs: list[Node]) -> _Laid | None:
        if old.op == "transpose":
            data, own = laid.get(old.inputs[0]) or (inputs[0], _unmoved(old))
            return _Laid(data, tuple(map(old.attributes["perm"].index, own)))
        if old.op == "reshape" and old.inputs[0] in laid:
            return _reshaped(g, laid[old.inputs[0]], old.shape, old in after_windows)
        order = _order_of(old, laid, old in after_windows)
        if order is None:
            return None
        operands = [operand(*pair, order) for pair in zip(old.inputs, inputs, strict=True)]
        return _Laid(_computed(g, old, operands, order), order)

    def visit(old: Node, inputs: list[Node]) -> Node:
        found = moved(old, inputs)
        if found is None:
            return g.rebuild(old, inputs)
        if found.order != _unmoved(old):
            laid[old] = found
        found.data.origins |= old.origins  # A view may cancel, and its ONNX nodes must not vanish.
        return g.transpose(found.data, _inverse(found.order))

    return rewrite(outputs, visit)


def _after_windows(outputs: Sequence[Node]) -> set[Node]:
    """What follows from a convolution, short of a matrix product or a sum with a projection."""
    found, projected = set[Node](), set[Node]()
    for node in in_order(outputs):
        if has_weights(node) or (node.op in ELEMENTWISE and not projected.isdisjoint(node.inputs)):
            projected.add(node)
        elif node.op in WINDOWS or (node.op != "matmul" and not found.isdisjoint(node.inputs)):
            found.add(node)
    return found


def _order_of(node: Node, laid: dict[Node, _Laid], insists: bool) -> Order | None:
    """An operand's order that it pays to compute in. If it `insists`, the others have no say."""
    if node.op not in (*ELEMENTWISE, "expand", "concat", "slice", "reduce", "take"):
        return None
    operands = node.inputs[:1] if node.op == "take" else node.inputs
    whole = [x for x in operands if x.op != "expand" and x.array is None] or operands
    found = [laid[x] for x in whole if x in laid and x.rank == node.rank]
    if insists:
        return found[0].order if found else None
    agree = len(found) == len(whole) and all(x.is_strided for x in found)
    return found[0].order if agree else None


def _computed(g: Graph, node: Node, operands: Sequence[Node], order: Order) -> Node:
    """The node's result in this order, from operands that are in it too."""
    shape, attributes = tuple(node.shape[axis] for axis in order), dict(node.attributes)
    if node.op == "expand":
        return g.expand(operands[0], shape)
    if node.op == "take":
        axes = attributes["axes"]
        indices = dict(zip((i for i, x in enumerate(axes) if x is None), operands[1:], strict=True))
        return g.take(operands[0], shape, [indices.get(i) or order.index(axes[i]) for i in order])
    if "axis" in attributes:
        attributes["axis"] = order.index(attributes["axis"])
    return g.node(node.op, operands, shape, node.dtype, **attributes)


def _reshaped(g: Graph, x: _Laid, shape: Shape, is_image: bool) -> _Laid | None:
    """Axes that are joined or split stay together, where the first of them in the data lay.

    The data's rows stay whole, as when heads are joined, unless channels are turned into pixels.
    """
    groups = _groups(tuple(x.data.shape[i] for i in _inverse(x.order)), shape)
    if groups is None:
        return None

    def place(group: tuple[list[int], list[int]]) -> int:
        places = [x.order.index(axis) for axis in group[0]]
        long = [i for i in places if x.data.shape[i] != 1] or places or [0]
        return max(long) if max(long) == x.data.rank - 1 and not is_image else min(long)

    before, after = (tuple(chain(*axes)) for axes in zip(*sorted(groups, key=place), strict=True))
    data = _transposed(g, x.data, tuple(map(x.order.index, before)))
    return _Laid(g.reshape(data, tuple(shape[axis] for axis in after)), after)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of the two shapes' axes that hold equally many elements."""
    groups: list[tuple[list[int], list[int]]] = []
    left = [list(range(len(old))), list(range(len(new)))]
    while any(left):
        runs = [[axes.pop(0)] if axes else [] for axes in left]
        while True:
            a, b = (product(s[i] for i in run) for s, run in zip((old, new), runs, strict=True))
            if a == b:
                break
            side = int(divide(a, b) is not None)  # The run that holds fewer grows.
            if not left[side]:
                return None
            runs[side].append(left[side].pop(0))
        groups.append((runs[0], runs[1]))
    return groups


def _transposed(g: Graph, x: Node, perm: Order) -> Node:
    """What is repeated stays so, and axes of size 1 move by a reshape, which an epilogue allows."""
    shape, long = tuple(x.shape[axis] for axis in perm), [i for i in perm if x.shape[i] != 1]
    if x.op == "expand":
        return g.expand(_transposed(g, x.inputs[0], perm), shape)
    return g.reshape(x, shape) if long == sorted(long) else g.transpose(x, perm)


def _unmoved(x: Node) -> Order:
    return tuple(range(x.rank))


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))
