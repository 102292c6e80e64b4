"""Models written in ONNX's text syntax, and ways to look at them."""

import numpy as np
import onnx
from onnx import numpy_helper


def parse(text, opset=17, ir=8, **weights):
    """A weight that is a tuple gets random values of that shape."""
    imports = f'["": {opset}, "ai.onnx.ml": 1, "local": 1]'
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: {imports}> {text}")
    for name, value in weights.items():
        array = normal(*value) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def shape(value):
    kind = (
        value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
    )
    return [d.dim_param or d.dim_value or None for d in kind.tensor_type.shape.dim]


def shapes(graph):
    return {v.name: shape(v) for v in (*graph.value_info, *graph.input, *graph.output)}


def operators(body):
    return [node.op_type for node in body.node]
