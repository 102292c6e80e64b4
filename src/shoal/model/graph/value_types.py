"""The types of a model's values as ONNX's own messages, which is what cutting it up needs."""

import math
from collections.abc import Sequence
from contextlib import suppress

import onnx
from onnx import helper

from shoal.model.reading.proto import all_graphs
from shoal.model.types import declared_shape

# Larger constants are weights, whose values no shape depends on.
_MOST_COPIED = 1024


def value_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """For the main graph, as far as ONNX's inference reaches. Weights are never copied."""
    return types_in(with_types(weightless(model)).graph)


def weightless(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy to infer from, whose large weights pass for external ones and take no memory."""
    copy = onnx.ModelProto(
        ir_version=max(4, model.ir_version),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(copy.graph, field).extend(getattr(model.graph, field))
    copy.graph.initializer.extend(map(stub_if_large, model.graph.initializer))
    return copy


def stub_if_large(weight: onnx.TensorProto) -> onnx.TensorProto:
    if math.prod(weight.dims) <= _MOST_COPIED:
        return weight
    stub = onnx.TensorProto(name=weight.name, data_type=weight.data_type, dims=weight.dims)
    stub.data_location = onnx.TensorProto.EXTERNAL
    stub.external_data.add(key="location", value="elsewhere")
    return stub


def with_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """A `weightless` model with the types noted that ONNX infers, in subgraphs too."""
    del model.graph.sparse_initializer[:]  # Its rules are written for dense tensors.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return onnx.shape_inference.infer_shapes(model)
    return model


def types_in(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """Those that the graph itself notes."""
    types = {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    values = (*graph.value_info, *graph.output, *graph.input)
    return types | {value.name: value.type for value in values if value.type.WhichOneof("value")}


def dims_of(kind: onnx.TypeProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    """Of a tensor, or of the tensors in a sequence or an optional."""
    shape = declared_shape(kind)
    return () if shape is None else shape.dim


def forget_sizes(model: onnx.ModelProto) -> None:
    """Those that it notes may be wrong. Without them, all follow from its inputs'."""
    main, *nested = all_graphs(model)
    noted = [value for graph in (main, *nested) for value in graph.value_info]
    noted += (value for function in model.functions for value in function.value_info)
    ends = [*main.output, *(value for graph in nested for value in (*graph.input, *graph.output))]
    for value in (*noted, *ends):
        for dim in dims_of(value.type):
            dim.ClearField("value")


def is_narrow(kind: onnx.TypeProto) -> bool:
    """Whether it holds a type that ONNX Runtime cannot exchange with NumPy."""
    if kind.HasField("sequence_type") or kind.HasField("optional_type"):
        inner = kind.sequence_type if kind.HasField("sequence_type") else kind.optional_type
        return is_narrow(inner.elem_type)
    return kind.tensor_type.elem_type >= onnx.TensorProto.COMPLEX64
