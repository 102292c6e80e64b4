"""The types and shapes of values that kernels do not compute: inputs, and ONNX Runtime's results.

They come from inference or from the model's own notes. Either may be wrong, so whoever counts on
one has it checked when the model runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper

from shoal.base.sizes import Dim, symbol
from shoal.ir.graph import require
from shoal.ir.steps import Tensor
from shoal.model.graph.view import OnnxNode


class Guesses:
    """`types` are by name. `dims` gives the size that a name in one stands for, if not a symbol."""

    def __init__(self, dims: Mapping[str, Dim]) -> None:
        self.types: dict[str, onnx.TypeProto] = {}
        self.dims = dict(dims)

    def note(self, name: str, kind: onnx.TypeProto) -> None:
        """Each size that the type leaves open gets a symbol of its own."""
        self.types[name] = copy = onnx.TypeProto()
        copy.CopyFrom(kind)
        for axis, dim in enumerate(copy.tensor_type.shape.dim):
            if dim.dim_value <= 0 and dim.dim_param in ("", "?"):
                dim.dim_param = str(self.new_symbol(f"{name}[{axis}]"))

    def new_symbol(self, name: str, low: float = 0) -> Dim:
        """Nested graphs may use one name for different values."""
        while name in self.dims:
            name += "'"
        return self.dims.setdefault(name, symbol(name, low))

    def spell(self, dtype: str, shape: Sequence[Dim | None] | None) -> onnx.TypeProto:
        """The type of such a tensor, with its symbolic sizes under names that `dims` knows."""
        self.dims |= {str(dim): dim for dim in shape or () if dim is not None}
        names = [dim if isinstance(dim, int | None) else str(dim) for dim in shape or ()]
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_type_proto(element, None if shape is None else names)

    def tensor(self, name: str) -> Tensor:
        tensor = self.types[name].tensor_type
        require(tensor.elem_type and tensor.HasField("shape"), "an input of unknown rank")
        shape = tuple(
            self.dims.get(dim.dim_param, symbol(dim.dim_param)) if dim.dim_param else dim.dim_value
            for dim in tensor.shape.dim
        )
        return Tensor(name, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)


def inferred(
    model: onnx.ModelProto,
    node: OnnxNode,
    types: dict[str, onnx.TypeProto],
    data: dict[str, onnx.TensorProto],
) -> dict[str, onnx.TypeProto]:
    """What ONNX makes of a node's outputs, from its inputs' types and the `data` of small ones."""
    if types.keys() >= set(filter(None, node.inputs)) and not node.graphs:
        with suppress(
            onnx.defs.SchemaError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
        ):
            schema = onnx.defs.get_schema(node.op_type, node.opset or 1, node.domain)
            return onnx.shape_inference.infer_node_outputs(
                schema, node.proto, types, data, opset_imports=list(model.opset_import)
            )
    return {}


def detail(kind: onnx.TypeProto) -> tuple[bool, int]:
    """Of two types for one value, the greater says more."""
    dims = kind.tensor_type.shape.dim
    known = sum(2 if dim.dim_value > 0 else 1 if dim.dim_param else 0 for dim in dims)
    return kind.tensor_type.HasField("shape"), known
