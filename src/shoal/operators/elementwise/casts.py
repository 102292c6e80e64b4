"""Changes of element type."""

from dataclasses import replace

import onnx
from onnx import TensorProto

from shoal.base import sizes
from shoal.ir.call import Call
from shoal.ir.graph import DTYPES, Graph, Node, require
from shoal.ir.halves import as_float32
from shoal.model import types
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.facts import Element, Fact, ShapeCall, contents_of
from shoal.model.inference.shapes import is_nonnegative
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, of_first
from shoal.operators.elementwise.broadcasting import broadcast_cuts, broadcast_rows
from shoal.operators.registry import (
    Trait,
    define,
    departs,
    follows_rows,
    infers_contents,
    infers_shapes,
    lowers,
)

_PACKED_INTEGERS = (TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2)


@lowers("Cast", "CastLike")
def cast(g: Graph, call: Call) -> Node:
    call.attribute("saturate")  # These two concern only 8-bit floats.
    call.attribute("round_mode")
    if call.op_type == "CastLike":
        dtype = call[1].dtype
    else:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(call.attribute("to")).name
    require(dtype in DTYPES or dtype in ("float16", call[0].dtype), "element type")
    return g.map("cast", as_float32(g, call[0]) if dtype == "float32" else call[0], dtype=dtype)


@infers_shapes("Cast")
def _cast_shapes(call: ShapeCall) -> Fact:
    target = types.tensor_type(call.integer("to"))
    if call.version > 1 and "to" in call.attributes and not target:
        call.fault(f"the attribute 'to' is {call.integer('to')}, which is no type of ONNX's")
    return Fact(call.input(0).shape, target)


@infers_contents("Cast", "CastLike")
def _cast_contents(call: ShapeCall, output: Fact) -> object:
    def cast(x: Element) -> Element:
        if x is None or isinstance(x, int | float) or "int" not in output.type or sizes.is_whole(x):
            return x
        return sizes.floor(x) if is_nonnegative(call, x) else None

    return [cast(x) for x in contents_of(call).flat]


@follows_rows("CastLike")
def _cast_like_rows(site: OutputSite) -> Flow:
    return replace(site.flow([]), operands=[site.broadcast(0)])


@departs("Cast")
def _cast_departure(node: TypedNode) -> str | None:
    is_packed = node.get("to") in _PACKED_INTEGERS
    return "rounds and overflows to 4 or 2 bits otherwise than ONNX does" if is_packed else None


define("Cast", rows=broadcast_rows, sharding=broadcast_cuts)
define("CastLike", sharding=lambda site, cut: broadcast_cuts(site, cut)[:1])
define("Cast", "CastLike", bounds=of_first(lambda x: x))
define("BitCast", rows=broadcast_rows, traits=Trait.PARTIAL)
