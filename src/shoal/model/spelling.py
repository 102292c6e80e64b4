"""Replaces nodes, in subgraphs too, with others that spell out what they mean."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import onnx

from shoal.model.graph.value_types import forget_sizes, weightless, with_types
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.graph.writer import Names, NodeWriter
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
    if not uses:
        return model
    fresh = Names(model).under("spelled")
    # Inner and later nodes go first, so that the others keep their places.
    for use in reversed(uses):
        w = NodeWriter(fresh, use.node.opset)
        write(w, use)
        w.nodes[-1].name, w.nodes[-1].output[0] = use.node.proto.name, use.node.outputs[0]
        del use.graph.proto.node[use.node.position]
        for node in reversed(w.nodes):
            use.graph.proto.node.insert(use.node.position, node)
    return model
