"""From floats to levels, and back."""

import numpy as np
from onnx import TensorProto

from shoal.base.sizes import product
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, replaced, require, static
from shoal.ir.quantising import Quantised, quantise, quantise_by_range
from shoal.operators.registry import MICROSOFT, lowers

_BYTE_TYPES = {0: "uint8", TensorProto.UINT8: "uint8", TensorProto.INT8: "int8"}


@lowers("QuantizeLinear")
@lowers("QuantizeLinear", domain=MICROSOFT)
def quantise_linear(g: Graph, call: Call) -> Node:
    call.attribute("saturate")  # It concerns only 8-bit floats.
    require(call.attribute("precision", 0) in (0, TensorProto.FLOAT), "precision")
    dtype = _BYTE_TYPES.get(call.attribute("output_dtype", 0), "")
    scale, zero = _parameters(g, call)
    assert scale
    return quantise(g, call[0], scale, zero, dtype)


@lowers("DequantizeLinear")
@lowers("DequantizeLinear", domain=MICROSOFT)
def dequantise_linear(g: Graph, call: Call) -> Node:
    require(not call.attribute("output_dtype"), "a type that differs from the scale's")
    return Quantised.of(g, call[0], *_parameters(g, call)).value(g)


def _parameters(g: Graph, call: Call) -> list[Node | None]:
    """The scale and the zero point, in shapes that broadcast to the tensor's."""
    x, axis, block = call[0], call.attribute("axis", 1), call.attribute("block_size", 0)

    def spread(values: Node) -> Node:
        if product(values.shape) == 1 and not block:
            return g.reshape(values, ())
        along = axis_in(x.rank, axis)
        if not block:
            require(values.rank == 1, "not one number for each channel")
            return g.reshape(values, replaced((1,) * x.rank, along, values.shape[0]))
        require(values.array is not None and values.rank == x.rank, "blocks that are not constant")
        assert values.array is not None
        (size,) = static([x.shape[along]])
        g.assume_equal(values.shape[along], -(-size // block))
        return g.const(values.array.take(np.arange(size) // block, along))

    return [values and spread(values) for values in (call[1], call.optional(2))]


@lowers("DynamicQuantizeLinear")
def dynamic_quantise_linear(g: Graph, call: Call) -> list[Node]:
    x = quantise_by_range(g, call[0])
    return [x.levels, x.scale, x.zero.inputs[0]]
