"""What a rule that lowers an ONNX node may ask about it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx
from onnx import numpy_helper

from shoal.base.sizes import Dim
from shoal.ir.graph import Node, NoKernel, require, static

T = TypeVar("T")


class Unread(NoKernel):
    """A rule needs the numbers in `node`, which the planner may arrange to read from the data."""

    def __init__(self, node: Node, signed: bool) -> None:
        super().__init__("a shape depends on the data")
        self.node, self.signed = node, signed


class Call:
    """One ONNX node. Indexing gives an input; every attribute must be asked for.

    `memo` outlives the call, since a node is lowered more than once.
    """

    def __init__(
        self, node: onnx.NodeProto, inputs: Sequence[Node | None], opset: int, memo: dict[str, Any]
    ) -> None:
        self._node, self._memo = node, memo
        self.op_type = node.op_type
        self.result = node.output[0] if node.output else ""  # Its name.
        self.opset = opset
        self.inputs = inputs
        self.outputs = len(node.output)
        self.unread = {attribute.name: attribute for attribute in node.attribute}

    def on(self, inputs: Sequence[Node | None], opset: int) -> "Call":
        """The same attributes, for another rule to read."""
        other = copy.copy(self)
        other.inputs, other.opset = inputs, opset
        return other

    def parsed(self, parse: Callable[[onnx.NodeProto], T], name: str = "") -> T:
        """What `parse` makes of all the attributes, worked out once."""
        self.unread.clear()
        return self.remembered(name, lambda: parse(self._node))

    def remembered(self, name: str, make: Callable[[], T]) -> T:
        if name not in self._memo:
            self._memo[name] = make()
        result: T = self._memo[name]
        return result

    def __getitem__(self, position: int) -> Node:
        node = self.optional(position)
        if node is None:
            raise NoKernel(f"input {position} is missing")
        return node

    def optional(self, position: int) -> Node | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def wants(self, output: int) -> bool:
        return any(self._node.output[output : output + 1])

    def all(self) -> list[Node]:
        return [self[position] for position in range(len(self.inputs))]

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self.unread:
            return default
        value = onnx.helper.get_attribute_value(self.unread.pop(name))
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    def axis(self, rank: int, default: int | None = None) -> int:
        return axis_in(rank, self.attribute("axis", default))

    def sizes(
        self, position: int, attribute: str = "", *, signed: bool = False
    ) -> list[Dim] | None:
        """Integers from an input, or from the attribute that it replaced.

        Those that depend on the data are symbols, which are never negative unless `signed`.
        """
        node = self.optional(position)
        if node is None:
            values = self.attribute(attribute)
            return None if values is None else list(values)
        array = node.known()
        require(node.dtype in ("int32", "int64"), "a shape that is not of integers")
        if array is None:
            raise Unread(node, signed)
        return list(array.ravel().tolist())

    def axes(self, position: int, rank: int) -> list[int] | None:
        given = self.sizes(position, "axes")
        if given is None:
            return None
        axes = [axis_in(rank, axis) for axis in static(given)]
        require(len(set(axes)) == len(axes), "an axis is repeated")
        return axes


def axis_in(rank: int, axis: int) -> int:
    require(-rank <= axis < rank, "an axis is out of range")
    return axis % rank
