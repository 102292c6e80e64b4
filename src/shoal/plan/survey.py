"""Lowers a whole model once, to learn which nodes have kernels and what each value looks like.

Past a node without a kernel, shapes come from ONNX's inference or the model's own notes. Either
may be wrong, so such tensors are listed in `expected`, and checked when the model runs.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from shoal.base.sizes import Dim, name_of, symbol
from shoal.ir.folding import MAX_SIZES
from shoal.ir.graph import DTYPES, NARROW, Graph, Node, NoKernel, require
from shoal.ir.steps import Tensor
from shoal.model.graph.view import OnnxGraph, OnnxNode, OnnxValue
from shoal.operators.movement.constants import constant
from shoal.plan.lowering import lower

_QUANTISED = re.compile("Quantize|QLinear|QGemm|QAttention|Integer|NBits")


class Lowering:
    """Lowers the nodes of one model, which happens several times, but parses each only once."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._memos: dict[OnnxNode, dict[str, Any]] = {}
        self._arrays: dict[OnnxValue, NDArray[Any]] = {}

    def weight(self, graph: OnnxGraph, name: str) -> NDArray[Any]:
        if (value := graph.values[name]) not in self._arrays:
            self._arrays[value] = numpy_helper.to_array(graph.weights[name])
        return self._arrays[value]

    def lower(self, g: Graph, node: OnnxNode, inputs: Sequence[Node | None]) -> dict[str, Node]:
        g.reason = node.label
        outputs = lower(g, node.proto, inputs, self._opsets, self._memos.setdefault(node, {}))
        return {name: x for name, x in zip(node.outputs, outputs, strict=False) if name}


class Survey:
    """Sorts nodes into `folded` at planning, `foreign` with a reason, and all others.

    `same` gives the symbol that stands for each of the inputs' sizes, where that is not its own.
    """

    def __init__(
        self,
        graph: OnnxGraph,
        lowering: Lowering,
        declined: Collection[int],
        same: Mapping[str, Dim],
    ) -> None:
        self.graph, self.lowering, self.g = graph, lowering, Graph()
        self.values: dict[str, Node] = {}
        self.folded: set[int] = set()
        self.foreign: dict[int, str] = {}
        self.expected: dict[str, Tensor] = {}
        self._types = {value.name: _named(value.name, value.type) for value in graph.inputs}
        self._dims = dict(same)
        for i, node in enumerate(graph.nodes):
            guards, expected = len(self.g.guards), len(self.expected)
            try:
                self._lower(i)
                require(i not in declined, "too little work between other nodes")
            except NoKernel as reason:
                _keep_first(self.g.guards, guards)
                _keep_first(self.expected, expected)
                self.foreign[i] = str(reason)
                self.folded.discard(i)
                self._infer(node)

    @property
    def is_quantised(self) -> bool:
        """Quantised weights alone count too, since ONNX Runtime may then round the activations."""
        nodes = self.graph.nodes
        computed = (name for i, x in enumerate(nodes) if i not in self.folded for name in x.outputs)
        has_halves = any(self.values[x].dtype == "float16" for x in computed if x in self.values)
        return has_halves or any(_QUANTISED.search(node.op_type) for node in nodes)

    def equal_batches(self) -> dict[str, Dim]:
        """One symbol for the inputs' first axes that are assumed equal, by their own symbols."""
        inputs = (self.expected[v.name] for v in self.graph.inputs if v.name in self.expected)
        groups = {dim: [dim] for x in inputs for dim in x.shape[:1] if name_of(dim)}
        for left, relation, right in self.g.guards:
            if relation == "==" and left in groups and right in groups:
                small, large = sorted((groups[right], groups[left]), key=len)
                if small is not large:
                    large += small
                    groups |= dict.fromkeys(small, large)
        return {str(dim): group[0] for dim, group in groups.items() if dim != group[0]}

    def type_of(self, name: str) -> onnx.TypeProto | None:
        if name in self._types:
            return self._types[name]
        if name in self.graph.weights:
            tensor = self.graph.weights[name]
            return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if name not in self.values:
            return None
        node = self.values[name]
        self._dims |= {str(dim): dim for dim in node.shape}
        dims = [dim if isinstance(dim, int) else str(dim) for dim in node.shape]
        return helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype)), dims
        )

    def _lower(self, i: int) -> None:
        inputs = [self._value(name) if name else None for name in self.graph.nodes[i].inputs]
        outputs = self.lowering.lower(self.g, self.graph.nodes[i], inputs)
        if all(map(_is_known, outputs.values())) and outputs.keys().isdisjoint(self.graph.outputs):
            self.folded.add(i)
        else:
            require(all(x.dtype in DTYPES | NARROW for x in outputs.values()), "element type")
        self.values |= outputs

    def _value(self, name: str) -> Node:
        if name in self._types:
            tensor = self._tensor(name)
            self.values[name] = self.g.node("input", (), tensor.shape, tensor.dtype, name=name)
            self.expected[name] = tensor
        elif name in self.graph.weights and name not in self.values:
            self.values[name] = constant(self.g, self.lowering.weight(self.graph, name))
        require(name in self.values, "an input of unknown type")
        return self.values[name]

    def _tensor(self, name: str) -> Tensor:
        tensor = self._types[name].tensor_type
        require(tensor.elem_type and tensor.HasField("shape"), "an input of unknown rank")
        shape = tuple(
            self._dims.get(dim.dim_param, symbol(dim.dim_param)) if dim.dim_param else dim.dim_value
            for dim in tensor.shape.dim
        )
        return Tensor(name, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)

    def _infer(self, node: OnnxNode) -> None:
        inferred: dict[str, onnx.TypeProto] = {}
        # Of a node that was declined, our own rule knows more than ONNX may.
        lowered = {x: kind for x in node.outputs if x in self.values and (kind := self.type_of(x))}
        types = {name: kind for name in node.inputs if (kind := self.type_of(name)) is not None}
        if types.keys() >= set(filter(None, node.inputs)) and not node.graphs:
            with suppress(
                onnx.defs.SchemaError,
                onnx.checker.ValidationError,
                onnx.shape_inference.InferenceError,
            ):
                schema = onnx.defs.get_schema(node.op_type, node.opset or 1, node.domain)
                data = {name: t for name in types if (t := self._small_constant(name)) is not None}
                inferred = onnx.shape_inference.infer_node_outputs(
                    schema,
                    node.proto,
                    types,
                    data,
                    opset_imports=list(self.graph.model.opset_import),
                )
        for name in filter(None, node.outputs):
            self.values.pop(name, None)
            known = [
                kinds[name] for kinds in (inferred, self.graph.types, lowered) if name in kinds
            ]
            if known:
                self._types[name] = _named(name, max(known, key=_detail))

    def _small_constant(self, name: str) -> onnx.TensorProto | None:
        if name in self.graph.weights:
            tensor = self.graph.weights[name]
            return tensor if math.prod(tensor.dims) <= MAX_SIZES else None
        array = self.values[name].array if name in self.values else None
        is_small = array is not None and array.dtype != object and array.size <= MAX_SIZES
        return numpy_helper.from_array(np.asarray(array)) if is_small else None


def _keep_first(entries: dict[Any, Any], count: int) -> None:
    while len(entries) > count:
        entries.popitem()


def _is_known(node: Node) -> bool:
    array = node.known()
    return array is not None and (node.array is not None or array.size <= MAX_SIZES)


def _detail(kind: onnx.TypeProto) -> tuple[bool, int]:
    dims = kind.tensor_type.shape.dim
    known = sum(2 * (dim.dim_value > 0) + bool(dim.dim_param) for dim in dims)
    return kind.tensor_type.HasField("shape"), known


def _named(name: str, kind: onnx.TypeProto) -> onnx.TypeProto:
    """A copy in which each unknown size has a name of its own."""
    copy = onnx.TypeProto()
    copy.CopyFrom(kind)
    for axis, dim in enumerate(copy.tensor_type.shape.dim):
        if dim.dim_value <= 0 and dim.dim_param in ("", "?"):
            dim.dim_param = f"{name}[{axis}]"
    return copy
