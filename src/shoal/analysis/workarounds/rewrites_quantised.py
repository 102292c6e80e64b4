"""The nodes of a QDQ model that ONNX Runtime's optimiser would turn into other arithmetic."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.model.graph.view import OnnxNode

_DEQUANTISE = "DequantizeLinear"


def odd_clamp(quantise: OnnxNode) -> bool:
    """A Relu or Clip is dropped by a test that holds only for a scale well above 0."""
    scale = quantise.input(1).constant()
    is_clamped = quantise.input(0).maker("Relu", "Clip")
    return bool(is_clamped and scale is not None and (scale < 1e-6).any())


def odd_softmax(quantise: OnnxNode) -> bool:
    """ONNX Runtime 1.30 overflows unless the bytes span all of 0 to 1."""
    scale, softmax = quantise.input(1).constant(), quantise.input(0).maker("Softmax")
    is_fused = softmax and softmax.input(0).maker(_DEQUANTISE)
    return bool(is_fused and scale is not None and (scale < 1 / 256).any())


def rounds_again(quantise: OnnxNode) -> bool:
    before = quantise.input(0).maker(_DEQUANTISE)
    if not (before and before.input(0).maker("QuantizeLinear")):
        return False
    return any(np.any(quantise.input(i).constant() != before.input(i).constant()) for i in (1, 2))


def has_integer_weights(product: OnnxNode) -> bool:
    return bool(product.input(1).maker(_DEQUANTISE, past=("Transpose",)))


def has_floats(product: OnnxNode) -> bool:
    """Its float weights would be rounded to bytes, or its float bias would overflow int32."""
    x, weights = (product.input(i).maker(_DEQUANTISE) for i in (0, 1))
    if not (x and weights):
        return bool(x)
    unit, bias = _unit(x, weights), product.input(2).constant()
    return (
        unit is not None and bias is not None and bool((np.abs(bias) > 2**30 * np.abs(unit)).any())
    )


def odd_product(product: OnnxNode) -> bool:
    """Products of integers have one scale for the input, and one for each output at most."""
    x, weights, bias = (product.input(i).maker(_DEQUANTISE) for i in range(3))
    if not (x and weights):
        return False
    last = max(2, len(weights.input(0).dims or ())) - 1
    output_axis = 0 if product.op_type == "Conv" or product.get("transB") else last
    axis = 1 if weights.get("axis") is None else weights.get("axis") % (last + 1)
    if _has_scales(x) or (_has_scales(weights) and axis != output_axis):
        return True
    if not bias:
        return False
    # The bias is added to the integer sums as it stands.
    unit, scale, zero = _unit(x, weights), bias.input(1).constant(), bias.input(2).constant()
    return (
        (unit is not None and scale is not None and not np.allclose(scale, unit, 1e-3, 0))
        or (zero is not None and bool(zero.any()))
        or product.get("alpha") not in (None, 1)
    )


def odd_window(node: OnnxNode) -> bool:
    counts_overhang = node.get("ceil_mode") and node.get("count_include_pad")
    interpolates = node.get("mode") not in (None, b"nearest")
    return bool(node.input(0).maker(_DEQUANTISE) and (counts_overhang or interpolates))


def _has_scales(dequantise: OnnxNode) -> bool:
    scale = dequantise.input(1).constant()
    return scale is not None and scale.size > 1


def _unit(x: OnnxNode, weights: OnnxNode) -> NDArray[Any] | None:
    """What 1 stands for in the sums."""
    first, second = x.input(1).constant(), weights.input(1).constant()
    return None if first is None or second is None or first.size > 1 else first * second
