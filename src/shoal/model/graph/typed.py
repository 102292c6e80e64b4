"""A node as the rules for ONNX Runtime's departures from the specification see it."""

from collections.abc import Callable, Mapping

import onnx

from shoal.model.graph.view import OnnxNode


class TypedNode(OnnxNode):
    """Types are inferred only if a rule asks, and known only in the main graph."""

    def __init__(
        self, proto: onnx.NodeProto, types: Callable[[], Mapping[str, onnx.TypeProto]]
    ) -> None:
        super().__init__(proto)
        self.types = types

    def tensor(self, position: int) -> onnx.TypeProto.Tensor:
        name = self.inputs[position] if self.has(position) else ""
        return self.types().get(name, onnx.TypeProto()).tensor_type
