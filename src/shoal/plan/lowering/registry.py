"""Finds the rule for an ONNX node, and hands it the node's inputs and attributes."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import numpy_helper

from shoal.plan.dims import Dim
from shoal.plan.graph import Graph, Node, NoKernel, require, static

# Before opset 7 broadcasting had other rules. Past 28 an operator may mean something new.
OPSETS = range(7, 29)


class Call:
    """One ONNX node. Indexing gives an input; every attribute must be asked for."""

    def __init__(self, node: onnx.NodeProto, inputs: Sequence[Node | None], opset: int) -> None:
        self.op_type = node.op_type
        self.opset = opset
        self.inputs = inputs
        self.outputs = len(node.output)
        self.unread = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def __getitem__(self, position: int) -> Node:
        node = self.optional(position)
        if node is None:
            raise NoKernel(f"input {position} is missing")
        return node

    def optional(self, position: int) -> Node | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def all(self) -> list[Node]:
        return [self[position] for position in range(len(self.inputs))]

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.unread.pop(name, default)
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    def axis(self, rank: int, default: int | None = None) -> int:
        return axis_in(rank, self.attribute("axis", default))

    def sizes(self, position: int, attribute: str = "") -> list[Dim] | None:
        """Integers known at planning, from an input or from the attribute that it replaced."""
        node = self.optional(position)
        if node is None:
            values = self.attribute(attribute)
            return None if values is None else list(values)
        array = node.known()
        if array is None or node.dtype not in ("int32", "int64"):
            raise NoKernel("a shape depends on the data")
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


Rule = Callable[[Graph, Call], Node | list[Node]]
_RULES: dict[str, Rule] = {}


def lowers(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def lower(g: Graph, node: onnx.NodeProto, inputs: Sequence[Node | None], opset: int) -> list[Node]:
    """The node's outputs as primitives. Raises `NoKernel` for what they cannot express."""
    require(node.domain in ("", "ai.onnx") and node.op_type in _RULES, "no kernel")
    require(opset in OPSETS, f"opset {opset}")
    call = Call(node, inputs, opset)
    try:
        result = _RULES[node.op_type](g, call)
    except (IndexError, ValueError) as error:
        # Constants that do not fit together. ONNX Runtime will say what is wrong with them.
        raise NoKernel(str(error)) from error
    outputs = result if isinstance(result, list) else [result]
    require(not call.unread, f"attribute {', '.join(call.unread)}")
    require(not any(node.output[len(outputs) :]), "optional outputs")
    return outputs
