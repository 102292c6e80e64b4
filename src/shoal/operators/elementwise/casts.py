"""Changes of element type."""

import onnx

from shoal.ir.call import Call
from shoal.ir.graph import DTYPES, Graph, Node, require
from shoal.ir.halves import as_float32
from shoal.operators.registry import lowers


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
