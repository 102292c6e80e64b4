"""Lowers an ONNX node to primitives, by its operator's rule."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from shoal import operators
from shoal.ir import halves
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, NoKernel, require
from shoal.model.graph.opsets import domain_of

# Before this, broadcasting had other rules.
_LEAST_OPSET = 7


def lower(
    g: Graph,
    node: onnx.NodeProto,
    inputs: Sequence[Node | None],
    opsets: Mapping[str, int],
    memo: dict[str, Any],
) -> list[Node]:
    """The node's outputs as primitives. Raises `NoKernel` for what they cannot express."""
    domain = domain_of(node.domain)
    operator, opset = operators.find(domain, node.op_type), opsets.get(domain, 0)
    if operator.lowering is None:
        raise NoKernel("no kernel")
    require(domain or _LEAST_OPSET <= opset <= onnx.defs.onnx_opset_version(), f"opset {opset}")
    require(_version_of(node.op_type, opset, domain) in operator.versions, f"opset {opset}")
    call = Call(node, halves.widened(g, node.op_type, inputs), opset, memo)
    try:
        result = operator.lowering(g, call)
    except (IndexError, ValueError) as error:
        # Constants that do not fit together. ONNX Runtime will say what is wrong with them.
        raise NoKernel(str(error)) from error
    outputs = result if isinstance(result, list) else [result]
    require(not call.unread, f"attribute {', '.join(call.unread)}")
    require(not any(node.output[len(outputs) :]), "optional outputs")
    return halves.narrowed(g, node.op_type, inputs, outputs)


@functools.cache
def _version_of(op_type: str, opset: int, domain: str) -> int:
    """ONNX Runtime offers some operators before ONNX had them, and then as ONNX first did."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain).since_version
    except onnx.defs.SchemaError:
        return opset
