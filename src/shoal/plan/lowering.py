"""Lowers an ONNX node to primitives, by its operator's rule."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from shoal import operators
from shoal.analysis.inference import analyse_graph
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, NoKernel, require
from shoal.ir.halves import as_float32
from shoal.model.graph.opsets import domain_of
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.inference.values import Analysis
from shoal.model.reading.proto import version_at
from shoal.model.reading.tensors import ExternalData, is_external
from shoal.operators.registry import Trait

# Before this, broadcasting had other rules.
_LEAST_OPSET = 7
_MOST_VISITS_EACH = 64


class Lowering:
    """Lowers the nodes of one model, which happens several times, but parses each only once."""

    def __init__(self, graph: OnnxGraph, external: ExternalData | None) -> None:
        self._graph, self._external = graph, external
        self._visits = 0
        self._memos: dict[OnnxNode, dict[str, Any]] = {}
        # A tensor is kept beside its array, so that no other can get its id.
        self._arrays: dict[int, tuple[onnx.TensorProto, NDArray[Any]]] = {}

    def count_visit(self, node: OnnxNode) -> None:
        """Each graph is surveyed a few times, and so those nested in it ever more often."""
        self._visits += sum(1 for _ in node.with_nested())
        require(self._visits <= self._most_visits, "too deeply nested")

    @cached_property
    def _most_visits(self) -> int:
        return _MOST_VISITS_EACH * sum(1 for _ in self._graph.all_nodes())

    def array(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        if id(tensor) not in self._arrays:
            if self._external and is_external(tensor):
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                content = self._external.array_bytes(tensor)
                array = np.frombuffer(content, dtype).reshape(tensor.dims)
            else:
                array = numpy_helper.to_array(tensor)
            self._arrays[id(tensor)] = tensor, array
        return self._arrays[id(tensor)][1]

    def lower(self, g: Graph, node: OnnxNode, inputs: Sequence[Node | None]) -> dict[str, Node]:
        g.reason, memo = node.label, self._memos.setdefault(node, {})
        outputs = lower(g, node.proto, inputs, self._graph.opsets, memo)
        return {name: x for name, x in zip(node.outputs, outputs, strict=False) if name}

    def analysed(self, name: str) -> list[onnx.TypeProto]:
        """What inference over the whole model knows of a tensor's type and fixed sizes, if any."""
        value = self._analysis.values.get(name)
        if value is None or value.shape is None or not value.type.startswith("tensor("):
            return []
        element = onnx.TensorProto.DataType.Value(value.type[len("tensor(") : -1].upper())
        dims = [dim if isinstance(dim, int) else None for dim in value.shape]
        return [helper.make_tensor_type_proto(element, dims)]

    @cached_property
    def _analysis(self) -> Analysis:
        return analyse_graph(self._graph)


def lower(
    g: Graph,
    node: onnx.NodeProto,
    inputs: Sequence[Node | None],
    opsets: Mapping[str, int],
    memo: dict[str, Any],
) -> list[Node]:
    """The node's outputs as primitives. Raises `NoKernel` for what they cannot express."""
    domain = domain_of(node.domain)
    operator, opset = operators.of(node), opsets.get(domain, 0)
    if operator.lowering is None:
        raise NoKernel("no kernel")
    require(domain or _LEAST_OPSET <= opset <= onnx.defs.onnx_opset_version(), f"opset {opset}")
    # ONNX Runtime offers some operators before ONNX had them, and then as ONNX first did.
    version = version_at(node.op_type, opset, domain) or opset
    require(version in operator.versions, f"opset {opset}")
    call = Call(node, _widened(g, node, inputs), opset, memo)
    try:
        result = operator.lowering(g, call)
    except (IndexError, ValueError) as error:
        # Constants that do not fit together. ONNX Runtime will say what is wrong with them.
        raise NoKernel(str(error)) from error
    outputs = result if isinstance(result, list) else [result]
    require(not call.unread, f"attribute {', '.join(call.unread)}")
    require(not any(node.output[len(outputs) :]), "optional outputs")
    return _narrowed(g, node.op_type, inputs, outputs)


def _widened(g: Graph, node: onnx.NodeProto, inputs: Sequence[Node | None]) -> list[Node | None]:
    """The inputs as a rule sees them, with float16 as float32."""
    op_type, traits = node.op_type, operators.of(node).traits
    if op_type in ("Cast", "CastLike"):
        return list(inputs)
    if op_type == "Gather" and inputs[0] and inputs[0].array is not None:
        return list(inputs)  # The table stays small.
    if op_type == "RMSNormalization":  # Its result has the type of its second input.
        require(len({x.dtype for x in inputs if x}) == 1, "operands of unlike types")
    skipped = ["halve"] if Trait.MOVES in traits else ["halve", "cast"]
    if Trait.SEES_HALVES in traits:
        skipped = []
    return [x and as_float32(g, x, skipped) for x in inputs]


def _narrowed(
    g: Graph, op_type: str, inputs: Sequence[Node | None], outputs: list[Node]
) -> list[Node]:
    """An operator's floats have the type of the first that it was given."""
    first = next((x.dtype for x in inputs if x and x.dtype.startswith("float")), "")
    if first != "float16" or op_type in ("Cast", "CastLike"):
        return outputs
    return [g.map("halve", y, dtype=first) if y.dtype == "float32" else y for y in outputs]
