"""How many numbers a model stores, counted from their shapes alone."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from shoal.model.reading.proto import all_graphs, all_nodes
from shoal.model.reading.tensors import byte_size, is_external

_ELEMENT_NAMES = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}


@dataclass(frozen=True)
class ParameterCount:
    """`external_bytes` is the part of `bytes` that lies in other files."""

    count: int
    bytes: int
    external_bytes: int
    count_by_type: dict[str, int]


def count_parameters(model: onnx.ModelProto) -> ParameterCount:
    counts: Counter[str] = Counter()
    size = external = 0
    for tensor in _tensors(model):
        elements = math.prod(max(0, dim) for dim in tensor.dims)
        counts[_ELEMENT_NAMES.get(tensor.data_type, "undefined")] += elements
        stored = byte_size(tensor.data_type, [elements])
        size += sum(map(len, tensor.string_data)) if tensor.data_type == tensor.STRING else stored
        external += stored if is_external(tensor) else 0
    return ParameterCount(counts.total(), size, external, dict((+counts).most_common()))


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Exporters put weights in initializers, in Constant nodes, and in classical models' nodes."""
    for node in all_nodes(model):
        if node.op_type == "Constant" or node.domain == "ai.onnx.ml":
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                elif attribute.HasField("sparse_tensor"):
                    yield attribute.sparse_tensor.values
                # Hit rates are statistics of the training, which no result depends on.
                elif attribute.floats and attribute.name != "nodes_hitrates":
                    yield onnx.TensorProto(
                        data_type=onnx.TensorProto.FLOAT, dims=[len(attribute.floats)]
                    )
    for graph in all_graphs(model):
        yield from graph.initializer
        yield from (sparse.values for sparse in graph.sparse_initializer)
