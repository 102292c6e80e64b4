"""Reading, changing and naming a node that stands in no `OnnxGraph`."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import AttributeProto, helper, numpy_helper

from shoal.model.graph.opsets import domain_of
from shoal.model.reading.tensors import is_external

_LITERALS: dict[int, type] = {
    AttributeProto.FLOAT: np.float32,
    AttributeProto.FLOATS: np.float32,
    AttributeProto.INT: np.int64,
    AttributeProto.INTS: np.int64,
    AttributeProto.STRING: object,
    AttributeProto.STRINGS: object,
}


def op_of(node: onnx.NodeProto) -> str:
    """The operator's name, after its domain's unless that is the default one."""
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute if not a.ref_attr_name}


def set_attribute(node: onnx.NodeProto, name: str, value: Any) -> None:
    """None removes it."""
    for place in reversed(range(len(node.attribute))):
        if node.attribute[place].name == name:
            del node.attribute[place]
    if value is not None:
        node.attribute.append(helper.make_attribute(name, value))


def constant_tensor(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """What a Constant holds, unless that is sparse or is its function's attribute."""
    if node.op_type != "Constant" or domain_of(node.domain):
        return None
    for held in (each for each in node.attribute if not each.ref_attr_name):
        if held.HasField("t"):
            return held.t
        if held.type in _LITERALS:
            value = helper.get_attribute_value(held)
            return numpy_helper.from_array(np.array(value, _LITERALS[held.type]))
    return None


def numbers_in(tensor: onnx.TensorProto | None) -> NDArray[Any] | None:
    """None unless they are written in the model."""
    with suppress(TypeError, ValueError, KeyError, IndexError):  # Those of a faulty model.
        if tensor is not None and not is_external(tensor):
            return numpy_helper.to_array(tensor)
    return None


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that are not weights."""
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in weights]


def label_of(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output), '')}"
