"""Replaces nodes, in subgraphs too, with others that spell out what they mean."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from shoal.model.graph.value_types import forget_sizes, weightless, with_types
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.reading.proto import all_nodes

U = TypeVar("U", bound="Occurrence")
# An operand, and the axes of it that make up each sum. None stands for any.
Summed = tuple[str, Sequence[int] | None]


@dataclass(frozen=True)
class Occurrence:
    """A node that may be replaced, in a graph whose types are inferred."""

    node: OnnxNode
    graph: OnnxGraph

    @classmethod
    def all_in(
        cls, model: onnx.ModelProto, is_wanted: Callable[[onnx.NodeProto], object]
    ) -> Iterator[Self]:
        """In order. Their sizes follow from the inputs', whatever else the model notes."""

        def within(graph: OnnxGraph) -> Iterator[Self]:
            for node in sorted(graph.nodes, key=lambda node: node.position):
                if is_wanted(node.proto):
                    yield cls(node, graph)
                for inner in node.graphs.values():
                    yield from within(inner)

        if any(map(is_wanted, all_nodes(model))):
            forget_sizes(bare := weightless(model))
            yield from within(OnnxGraph(model, typed=with_types(bare).graph))

    @property
    def element(self) -> int:
        return int(self._tensor(self.node.inputs[0]).elem_type)

    def get(self, name: str, default: Any) -> Any:
        if (value := self.node.get(name)) is None:
            return default
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def axes_from(self, first: int) -> Summed:
        """The first input, with all its axes from this one on."""
        x = self.node.inputs[0]
        return x, range(first, 0 if first < 0 else len(self.shape(x) or ())) or None

    def shape(self, name: str) -> list[int | str | None] | None:
        tensor = self._tensor(name)
        dims = (
            d.dim_param or d.dim_value if d.WhichOneof("value") else None for d in tensor.shape.dim
        )
        return list(dims) if tensor.HasField("shape") else None

    def _tensor(self, name: str) -> onnx.TypeProto.Tensor:
        return (self.graph.value(name).type or onnx.TypeProto()).tensor_type


def spell_out(
    model: onnx.ModelProto, uses: Sequence[U], write: Callable[[NodeWriter, U], object]
) -> onnx.ModelProto:
    """Changes the model and returns it. The last node written for a use gives its result."""
    taken = {name for node in all_nodes(model) for name in (*node.input, *node.output)}
    names = (name for i in itertools.count() if (name := f"spelled.{i}") not in taken)
    # Inner and later nodes go first, so that the others keep their places.
    for use in reversed(uses):
        w = NodeWriter(names, use.node.opset)
        write(w, use)
        w.nodes[-1].name, w.nodes[-1].output[0] = use.node.proto.name, use.node.outputs[0]
        del use.graph.proto.node[use.node.position]
        for node in reversed(w.nodes):
            use.graph.proto.node.insert(use.node.position, node)
    return model


@dataclass(frozen=True)
class Expr:
    w: NodeWriter
    name: str

    def __add__(self, other: Any) -> Expr:
        return self.w("Add", self, other)

    def __sub__(self, other: Any) -> Expr:
        return self.w("Sub", self, other)

    def __mul__(self, other: Any) -> Expr:
        return self.w("Mul", self, other)

    def __truediv__(self, other: Any) -> Expr:
        """Integers round toward zero."""
        return self.w("Div", self, other)

    def cast(self, element: int) -> Expr:
        return self.w("Cast", self, to=element)

    def at_least(self, bound: Any) -> Expr:
        """Max and Min take integers only from opset 12 on."""
        return self.w("Where", self.w("Less", self, bound), bound, self)

    def at_most(self, bound: Any) -> Expr:
        return self.w("Where", self.w("Less", bound, self), bound, self)


class NodeWriter:
    """`w("Add", x, 1)` adds a node. Python's numbers become constants of int64 or float32."""

    def __init__(self, names: Iterator[str], opset: int) -> None:
        self._names, self.opset = names, opset
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> Expr:
        inputs = [self._name_of(x) for x in operands]
        self.nodes.append(helper.make_node(op_type, inputs, [next(self._names)], **attributes))
        return Expr(self, self.nodes[-1].output[0])

    def either(self, condition: Expr, then: Callable[[], Any], other: Callable[[], Any]) -> Expr:
        first, second = self._graph(lambda: [then()]), self._graph(lambda: [other()])
        return self("If", condition, then_branch=first, else_branch=second)

    def repeat(self, count: Expr, start: Expr, step: Callable[[Expr, Expr], Expr]) -> Expr:
        """`step` takes the round's number and a tensor of int64, and gives the next."""
        i, go, carried = (Expr(self, next(self._names)) for _ in range(3))
        body = self._graph(lambda: [self("Identity", go), step(i, carried)])
        body.input.append(helper.make_tensor_value_info(i.name, TensorProto.INT64, []))
        body.input.append(helper.make_tensor_value_info(go.name, TensorProto.BOOL, []))
        body.input.append(helper.make_tensor_value_info(carried.name, TensorProto.INT64, None))
        return self("Loop", count, self("Less", 0, 1), start, body=body)

    def _graph(self, write: Callable[[], Sequence[Expr]]) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        results = [onnx.ValueInfoProto(name=value.name) for value in write()]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, "part", [], results)

    def like(self, node: OnnxNode, *operands: Any, op_type: str = "") -> Expr:
        """A node with the attributes of another, and by default its operator."""
        result = self(op_type or node.op_type, *operands)
        self.nodes[-1].attribute.extend(node.proto.attribute)
        return result

    def summed(self, x: Expr, axis: int, *, keep: bool) -> Expr:
        if self.opset < 13:
            return self("ReduceSum", x, axes=[axis], keepdims=keep)
        return self("ReduceSum", x, [axis], keepdims=keep)

    def _name_of(self, x: Any) -> str:
        if isinstance(x, Expr | str):
            return x if isinstance(x, str) else x.name
        array = np.float32(x) if isinstance(x, float) else np.array(x, np.int64)
        return self("Constant", value=numpy_helper.from_array(np.asarray(array))).name
