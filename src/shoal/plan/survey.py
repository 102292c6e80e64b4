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
from shoal.model.graph.nodes import label_of, needed_nodes
from shoal.model.graph.opsets import domain_of, imports
from shoal.model.reading.proto import names_read, subgraphs
from shoal.operators.movement.constants import constant
from shoal.plan.lowering import lower

_QUANTISED = re.compile("Quantize|QLinear|QGemm|QAttention|Integer|NBits")


class OnnxGraph:
    """A model's needed nodes in running order, and its weights."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = [value for value in model.graph.input if value.name not in self.weights]
        self.outputs = [value.name for value in model.graph.output]
        self.opsets = imports(model)
        require(not model.graph.sparse_initializer, "the model has sparse weights")
        self.nodes = needed_nodes(model.graph.node, self.outputs)
        self.reads = [names_read(node) for node in self.nodes]
        self.producer = {name: i for i, node in enumerate(self.nodes) for name in node.output}
        require(all(name in self.producer for name in self.outputs), "an output is not computed")
        self._memos: dict[int, dict[str, Any]] = {}
        self._arrays: dict[str, NDArray[Any]] = {}

    def array(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            self._arrays[name] = numpy_helper.to_array(self.weights[name])
        return self._arrays[name]

    def label(self, i: int) -> str:
        return label_of(self.nodes[i])

    def lower(self, g: Graph, i: int, inputs: Sequence[Node | None]) -> dict[str, Node]:
        node, g.reason = self.nodes[i], self.label(i)
        outputs = lower(g, node, inputs, self.opsets, self._memos.setdefault(i, {}))
        return dict(zip(node.output, outputs, strict=False))


class Survey:
    """Sorts nodes into `folded` at planning, `foreign` with a reason, and all others.

    `same` gives the symbol that stands for each of the inputs' sizes, where that is not its own.
    """

    def __init__(
        self, graph: OnnxGraph, declined: Collection[int], same: Mapping[str, Dim]
    ) -> None:
        self.graph, self.g = graph, Graph()
        self.values: dict[str, Node] = {}
        self.folded: set[int] = set()
        self.foreign: dict[int, str] = {}
        self.expected: dict[str, Tensor] = {}
        self._noted = {
            v.name: v.type for v in (*graph.model.graph.value_info, *graph.model.graph.output)
        }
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
        computed = (name for i, x in enumerate(nodes) if i not in self.folded for name in x.output)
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
        inputs = [self._value(name) if name else None for name in self.graph.nodes[i].input]
        outputs = self.graph.lower(self.g, i, inputs)
        if all(map(_is_known, outputs.values())) and outputs.keys().isdisjoint(self.graph.outputs):
            self.folded.add(i)
        else:
            require(
                all(x.dtype in DTYPES | NARROW and 0 not in x.shape for x in outputs.values()),
                "element type or size",
            )
        self.values |= outputs

    def _value(self, name: str) -> Node:
        if name in self._types:
            tensor = self._tensor(name)
            self.values[name] = self.g.node("input", (), tensor.shape, tensor.dtype, name=name)
            self.expected[name] = tensor
        elif name in self.graph.weights and name not in self.values:
            self.values[name] = constant(self.g, self.graph.array(name))
        require(name in self.values, "an input of unknown type")
        return self.values[name]

    def _tensor(self, name: str) -> Tensor:
        tensor = self._types[name].tensor_type
        require(tensor.elem_type and tensor.HasField("shape"), "an input of unknown rank")
        shape = tuple(
            self._dims.get(dim.dim_param, symbol(dim.dim_param, low=1))
            if dim.dim_param
            else dim.dim_value
            for dim in tensor.shape.dim
        )
        return Tensor(name, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)

    def _infer(self, node: onnx.NodeProto) -> None:
        inferred: dict[str, onnx.TypeProto] = {}
        # Of a node that was declined, our own rule knows more than ONNX may.
        lowered = {x: kind for x in node.output if x in self.values and (kind := self.type_of(x))}
        types = {name: kind for name in node.input if (kind := self.type_of(name)) is not None}
        domain = domain_of(node.domain)
        if types.keys() >= set(filter(None, node.input)) and not any(subgraphs(node)):
            with suppress(
                onnx.defs.SchemaError,
                onnx.checker.ValidationError,
                onnx.shape_inference.InferenceError,
            ):
                schema = onnx.defs.get_schema(
                    node.op_type, self.graph.opsets.get(domain, 1), domain
                )
                data = {name: t for name in types if (t := self._small_constant(name)) is not None}
                inferred = onnx.shape_inference.infer_node_outputs(
                    schema, node, types, data, opset_imports=list(self.graph.model.opset_import)
                )
        for name in filter(None, node.output):
            self.values.pop(name, None)
            known = [kinds[name] for kinds in (inferred, self._noted, lowered) if name in kinds]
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
