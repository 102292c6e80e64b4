"""Follows the elements of small tensors, which is how exporters compute shapes.

A rule runs once its output's shape is known to be small, and returns something that NumPy can
fit to that shape.
"""

import math
from typing import Any

import numpy as np
import onnx

from shoal.base import sizes
from shoal.model import types
from shoal.model.inference.dimensions import settled
from shoal.model.inference.facts import (
    Element,
    Fact,
    ShapeCall,
    Undecided,
    carries_contents,
)
from shoal.operators.registry import Operator, Trait


def follow(call: ShapeCall, operator: Operator, outputs: list[Fact]) -> None:
    rule = operator.contents
    if rule is None or call.faults or not all(map(carries_contents, outputs)):
        return
    if Trait.MEASURES not in operator.traits and all(
        x is None or x.contents is None for x in call.inputs
    ):
        return
    try:
        results: Any = rule(call, outputs[0])
    except Undecided:
        return
    for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(types.element_of(output.type))
        elements = [_fitted(x, dtype) for x in np.asarray(result, object).flat]
        if len(elements) == math.prod(output.shape or ()):
            output.contents = np.array(elements, object).reshape(output.shape or ())


def _fitted(x: Element, dtype: np.dtype[Any]) -> Element:
    """As a tensor of this type would hold it, or None if it would overflow."""
    if x is None:
        return None
    if isinstance(x, sizes.Polynomial):
        return settled(x) if dtype.itemsize >= 4 else None
    if dtype.kind == "b":
        return bool(x)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(dtype.type(float(x)))
    limits = np.iinfo(dtype)
    return int(x) if limits.min <= x <= limits.max else None
