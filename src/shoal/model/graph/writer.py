"""The one way to write new ONNX nodes, and the names that they need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from shoal.model.graph.view import OnnxNode
from shoal.model.reading.proto import all_graphs, all_nodes, names_defined


class Names:
    """Makes names that the model does not use, in any of its scopes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._taken = {x for n in all_nodes(model) for x in (n.name, *n.input, *n.output)}
        for graph in all_graphs(model):
            self._taken |= names_defined(graph)
            self._taken.update(value.name for value in (*graph.output, *graph.value_info))
        for function in model.functions:
            self._taken.update(function.input, function.output)
            self._taken.update(value.name for value in function.value_info)
        self._numbers: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._numbers[stem] += 1
            name = f"{stem}_{self._numbers[stem]}"
        self._taken.add(name)
        return name

    def under(self, stem: str) -> Callable[[str], str]:
        """For a writer whose nodes are called after the stem and their operators."""
        return lambda op_type: self.fresh(f"{stem}_{op_type}")


class NodeWriter:
    """`w.add("Mul", x, 2)` adds a node and gives its result's name, and `w(...)` gives an `Expr`.

    An operand that is no name becomes a constant. `fresh` makes a new name from an operator's.
    """

    def __init__(self, fresh: Callable[[str], str], opset: int) -> None:
        self._fresh, self.opset = fresh, opset
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> Expr:
        return Expr(self, self.add(op_type, *operands, **attributes))

    def add(self, op_type: str, *operands: Any, into: str = "", **attributes: Any) -> str:
        """`into` names the result, where other nodes expect it by that name."""
        inputs, name = list(map(self.name_of, operands)), self._fresh(op_type)
        self.append(helper.make_node(op_type, inputs, [into or name], name, **attributes))
        return into or name

    def append(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)

    def name_of(self, operand: Any) -> str:
        """Python's floats become float32, and its integers and their lists int64."""
        if isinstance(operand, Expr):
            return operand.name
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        return self.constant(operand)

    def constant(self, array: np.ndarray[Any, Any]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(array))

    def like(self, node: OnnxNode, *operands: Any, op_type: str = "") -> Expr:
        """A node with the attributes of another, and by default its operator."""
        result = self(op_type or node.op_type, *operands)
        self.nodes[-1].attribute.extend(node.proto.attribute)
        return result

    def slice(self, x: str, start: int, end: int, axis: int = 0, into: str = "") -> str:
        if self.opset < 10:
            return self.add("Slice", x, into=into, starts=[start], ends=[end], axes=[axis])
        return self.add("Slice", x, [start], [end], [axis], into=into)

    def summed(self, x: Expr, axis: int, *, keep: bool) -> Expr:
        if self.opset < 13:
            return self("ReduceSum", x, axes=[axis], keepdims=keep)
        return self("ReduceSum", x, [axis], keepdims=keep)

    def either(self, condition: Expr, then: Callable[[], Any], other: Callable[[], Any]) -> Expr:
        first, second = self._graph(lambda: [then()]), self._graph(lambda: [other()])
        return self("If", condition, then_branch=first, else_branch=second)

    def repeat(self, count: Expr, start: Expr, step: Callable[[Expr, Expr], Expr]) -> Expr:
        """`step` takes the round's number and a tensor of int64, and gives the next."""
        i, go, carried = (Expr(self, self._fresh("Loop")) for _ in range(3))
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


@dataclass(frozen=True)
class Expr:
    """A value whose operators write nodes."""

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
