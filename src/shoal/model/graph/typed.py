"""A node as the rules for ONNX Runtime's departures from the specification see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx

from shoal.model.graph.nodes import NodeView


@dataclass
class TypedNode(NodeView):
    """A node. Types are inferred only if a rule asks, and known only in the main graph."""

    types: Callable[[], Mapping[str, onnx.TypeProto]]

    def tensor(self, position: int) -> onnx.TypeProto.Tensor:
        name = self.proto.input[position] if self.has(position) else ""
        return self.types().get(name, onnx.TypeProto()).tensor_type
