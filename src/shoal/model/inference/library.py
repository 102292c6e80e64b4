"""Asks onnx-shape-inference about one node.

It sees a copy of the node alone, with stand-ins for the symbolic sizes. So it never meets a map
type, a name that it would try to parse, a negative size, or weights.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnx_shape_inference  # type: ignore[import-untyped]

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.model import types
from shoal.model.inference.dimensions import bounded_product, lost
from shoal.model.inference.facts import Fact, ShapeCall, Undecided
from shoal.model.reading.nesting import domain_of

_MICROSOFT = "com.microsoft"
# Operators whose shapes and types are those of another.
_ALIASES = {
    ("", "SimplifiedLayerNormalization"): (_MICROSOFT, "SimplifiedLayerNormalization"),
    (_MICROSOFT, "DequantizeLinear"): ("", "DequantizeLinear"),
    (_MICROSOFT, "FusedConv"): ("", "Conv"),
    (_MICROSOFT, "QuantizeLinear"): ("", "QuantizeLinear"),
}
_ERRORS = (onnx_shape_inference.ShapeInferenceError, onnx_shape_inference.OpUsageError)


def infer(call: ShapeCall) -> list[Fact]:
    """The node's outputs, whose types may be left open."""
    written = domain_of(call.proto.domain), call.proto.op_type
    domain, operator = _ALIASES.get(written, written)
    boundaries = onnx_shape_inference.registry.version_boundaries(domain, operator)
    if not boundaries:
        raise Undecided
    version = max(call.version, boundaries[0])
    rule = onnx_shape_inference.registry.get(domain, operator, version)
    assert rule is not None
    # A rule for a later version, or for a runtime's own operator, may expect too much of a node.
    is_exact = version == call.version and not written[0]
    context = onnx_shape_inference.ShapeInferenceContext({"": version, domain: version})
    symbols: dict[Size, ir.SymbolicDim] = {}
    try:
        node = ir.Node(
            domain,
            operator,
            [_value(fact, context, symbols) if fact else None for fact in call.inputs],
            _attributes(call.attributes),
            num_outputs=len(call.proto.output),
        )
        rule(context, node)
        meanings = {str(dim): size for size, dim in symbols.items()}
        return [_fact(value, meanings) for value in node.outputs]
    except _ERRORS as error:
        if is_exact:
            inputs = ", ".join(call.named(i) for i in range(len(call.inputs)) if call.has(i))
            call.fault(f"{error.message}, given {inputs}" if inputs else error.message)
        raise Undecided from error
    except Exception as error:  # It meets a malformed node with whichever error comes first.
        raise Undecided from error


def _attributes(protos: Mapping[str, onnx.AttributeProto]) -> list[ir.Attr]:
    """One that comes from a function's caller has another name there."""
    read = (
        (n, ir.serde.deserialize_attribute(a)) for n, a in protos.items() if not a.HasField("g")
    )
    return [ir.Attr(name, attribute.type, attribute.value) for name, attribute in read]


def _value(
    fact: Fact,
    context: onnx_shape_inference.ShapeInferenceContext,
    symbols: dict[Size, ir.SymbolicDim],
) -> ir.Value:
    def dim(size: Size | None) -> int | ir.SymbolicDim:
        if isinstance(size, int):
            return size
        key = sizes.unknown() if size is None else size
        return symbols.setdefault(key, ir.SymbolicDim(f"size{len(symbols)}"))

    value = ir.Value(name="input")
    element = types.element_of(fact.type)
    if element:
        value.dtype = ir.DataType(element)
    if fact.shape is not None:
        value.shape = ir.Shape([dim(size) for size in fact.shape])
    if fact.contents is not None:
        elements = list(fact.contents.flat)
        if all(isinstance(x, int | float) for x in elements):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
            value.const_value = ir.Tensor(np.asarray(fact.contents, dtype))
        elif "int" in fact.type:
            context.set_symbolic_value(value, [dim(size) for size in elements])
    return value


def _fact(value: ir.Value, meanings: dict[str, Size]) -> Fact:
    # onnx-ir has no public way from a dimension to its SymPy expression.
    dims = (dim._expr if isinstance(dim, ir.SymbolicDim) else dim for dim in value.shape or ())
    shape = None if value.shape is None else tuple(_size(dim, meanings) for dim in dims)
    is_tensor = isinstance(value.type, ir.TensorType)
    return Fact(shape, types.tensor_type(value.dtype or 0) if is_tensor else "")


def _size(dim: Any, meanings: dict[str, Size]) -> Size:
    if isinstance(dim, int | np.integer):
        return int(dim)
    if dim is not None and dim.is_Rational:
        return sizes.fraction(dim.p, dim.q)
    if dim is not None and dim.is_Symbol:
        return meanings.setdefault(dim.name, sizes.unknown())
    args = [_size(arg, meanings) for arg in getattr(dim, "args", ())]
    match type(dim).__name__, args:
        case "Add", _:
            return sizes.total(args)
        case "Mul", _:
            return bounded_product(args)
        case "Pow", [base, int(power)] if 0 < power <= 8:
            return bounded_product([base] * power)
        case "floor", [size]:
            return sizes.floor(size)
        case "ceiling", [size]:
            return sizes.ceiling(size)
        case "Max" | "Min" as kind, _:
            return reduce(sizes.greatest if kind == "Max" else sizes.least, args)
    return lost()
