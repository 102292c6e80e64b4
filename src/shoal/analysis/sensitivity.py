"""Which nodes make much of a rounding."""

import onnx

from shoal import operators
from shoal.operators.registry import Trait

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def magnifies_rounding(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(each.name == "to" and each.i not in _FLOATS for each in node.attribute)
    return operators.has(node, Trait.MAGNIFIES_ROUNDING)
