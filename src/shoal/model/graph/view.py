"""The one view of an ONNX graph: its nodes in order, its values, and the graphs nested in it.

It changes nothing, copies no tensor, and takes a faulty model too. After an edit, make a new one.

Nodes and values point only backwards, at what they read. With no circle of references, a model's
weights are freed as soon as its view is dropped.

onnx-ir offers the same, but importing it takes longer than planning a small model, and it makes a
Python object of every number in a forest's attributes.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from shoal.errors import ModelError
from shoal.model.faults import EXPORT_AGAIN
from shoal.model.graph.nodes import attribute, constant_tensor, label_of
from shoal.model.graph.opsets import domain_of, imports
from shoal.model.graph.value_types import types_in
from shoal.model.reading.proto import all_nodes, names_read
from shoal.model.reading.tensors import is_external
from shoal.model.types import declared_shape

# These may change nothing. An optimiser then removes them, and their neighbours meet.
_MAY_VANISH = ("Identity", "Dropout", "Cast", "Expand", "Slice")
# Each If on the way doubles the paths.
_MOST_PASSED = 64


@dataclass(eq=False, repr=False, slots=True)
class OnnxValue:
    """Output number `place` of a `node`, a `weight`, or an input. `type` is as it is declared.

    It `varies` if it follows what a feed holds, not merely the feed's sizes. A weight that a feed
    may replace does not, but it has no `weight` either.
    """

    type: onnx.TypeProto | None = None
    node: OnnxNode | None = None
    place: int = 0
    weight: onnx.TensorProto | None = None
    varies: bool = False

    @property
    def dims(self) -> list[int | None] | None:
        """With None for a size that is not a number."""
        if self.weight is not None:
            return list(self.weight.dims)
        shape = None if self.type is None else declared_shape(self.type)
        if shape is None:
            return None
        return [dim.dim_value if dim.dim_value > 0 else None for dim in shape.dim]

    @property
    def tensor(self) -> onnx.TensorProto | None:
        """That of a weight or of a Constant."""
        return constant_tensor(self.node.proto) if self.node else self.weight

    def constant(self) -> NDArray[Any] | None:
        """None unless its numbers are written in the model."""
        with suppress(TypeError, ValueError, KeyError, IndexError):  # Those of a faulty model.
            if (tensor := self.tensor) is not None and not is_external(tensor):
                return numpy_helper.to_array(tensor)
        return None

    def branches(self) -> list[OnnxValue]:
        """For an output of an If, what each branch gives."""
        graphs = self.node.graphs.values() if self.node and self.node.op_type == "If" else ()
        return [g.value(g.outputs[self.place]) for g in graphs if self.place < len(g.outputs)]

    def maker(self, *op_types: str, past: tuple[str, ...] = ()) -> OnnxNode | None:
        """The node of one of these types that may compute it once an optimiser has been at work."""
        waiting = [self]
        for _ in range(_MOST_PASSED):
            if not waiting:
                break
            value = waiting.pop()
            waiting += value.branches()
            if value.node and value.node.op_type in op_types:
                return value.node
            if value.node and value.node.op_type in (*_MAY_VANISH, *past):
                waiting.append(value.node.input(0))
        return None


@dataclass(eq=False, repr=False, slots=True)
class OnnxNode:
    """Number `position` in the file. `opset` is the version of its domain, or 0 if there is none.

    `operands` are the values that its `inputs` name. It `reads` those, and whatever its `graphs`,
    which go by their attributes' names, capture from outside.
    """

    proto: onnx.NodeProto
    position: int
    op_type: str
    domain: str
    opset: int
    inputs: list[str]
    outputs: list[str]
    reads: list[str]
    operands: list[OnnxValue]
    graphs: dict[str, OnnxGraph]

    @property
    def op(self) -> str:
        """The operator's name, after its domain's unless that is the default one."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def label(self) -> str:
        return label_of(self.proto)

    def has(self, position: int) -> bool:
        """Whether that input is given."""
        return position < len(self.inputs) and bool(self.inputs[position])

    def input(self, position: int) -> OnnxValue:
        """Of one that is left out, nothing is known."""
        return self.operands[position] if position < len(self.operands) else OnnxValue()

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.proto, name, default)

    def with_nested(self) -> Iterator[OnnxNode]:
        yield self
        for graph in self.graphs.values():
            yield from graph.all_nodes()


class OnnxGraph:
    """A model's main graph, or else `proto`, which may read the `outer` values.

    Each of the `nodes` comes after those that it reads, and in the file's order if that allows it.
    Only nodes on one of the `cycles` do not. `producer` and `readers` give places in that list.
    `inputs` are those that are not weights. `values` include those that are `captured`.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        proto: onnx.GraphProto | None = None,
        outer: Mapping[str, OnnxValue] | None = None,
    ) -> None:
        self.model = model
        self.proto = proto = model.graph if proto is None else proto
        self.opsets = imports(model)
        self.weights = {tensor.name: tensor for tensor in proto.initializer}
        self.sparse_weights = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        stored = self.weights.keys() | self.sparse_weights.keys()
        self.inputs = [value for value in proto.input if value.name not in stored]
        self.outputs = [value.name for value in proto.output]
        self.types = types_in(proto)

        self.values = {name: OnnxValue() for name in self.sparse_weights}
        self.values |= {x: OnnxValue(self.types[x], weight=t) for x, t in self.weights.items()}
        for name in (value.name for value in proto.input):
            self.values[name] = OnnxValue(self.types.get(name), varies=name not in stored)
        protos = list(proto.node)
        reads = [names_read(node) for node in protos]
        makers = _makers((node.output for node in protos), self.values)
        used = dict.fromkeys([*(name for names in reads for name in names), *self.outputs])
        self.captured = [x for x in used if x not in makers and x not in self.values]
        if outer:
            self.values |= {name: outer[name] for name in self.captured if name in outer}
        order, cycles = _sorted(range(len(protos)), reads, makers)
        nodes = {i: self._add(protos[i], i, reads[i]) for i in order}
        self.cycles = [[nodes[i] for i in sorted(cycle)] for cycle in cycles]
        self._keep(list(nodes.values()))

    def value(self, name: str) -> OnnxValue:
        """Of one that is undefined, nothing is known."""
        return self.values.get(name) or OnnxValue()

    def all_nodes(self) -> Iterator[OnnxNode]:
        """Those of nested graphs too, each after the node that holds it."""
        for node in self.nodes:
            yield from node.with_nested()

    def pruned(self) -> OnnxGraph:
        """With only the nodes that the outputs need, each as late as it can be."""
        by_position = {node.position: node for node in self.nodes}
        makers = {name: self.nodes[i].position for name, i in self.producer.items()}
        reads = {node.position: node.reads for node in self.nodes}
        order, cycles = _sorted((makers[x] for x in self.outputs if x in makers), reads, makers)
        if cycles:
            raise ModelError(f"{by_position[cycles[0][-1]].label} depends on itself", EXPORT_AGAIN)
        view = copy.copy(self)
        view._keep([by_position[i] for i in order])
        return view

    def cut(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Mapping[str, onnx.TypeProto | None],
        outputs: Iterable[str],
        name: str = "part",
    ) -> onnx.ModelProto:
        """A model of these nodes, with the weights that they read and that are not `inputs`."""
        part = onnx.ModelProto(
            ir_version=max(4, self.model.ir_version), opset_import=self.model.opset_import
        )
        graph = part.graph
        graph.name = name
        graph.node.extend(nodes)
        graph.input.extend(onnx.ValueInfoProto(name=x, type=kind) for x, kind in inputs.items())
        graph.output.extend(onnx.ValueInfoProto(name=x) for x in outputs)
        read = [x for x in read_from_outside(nodes) if x not in inputs]
        graph.initializer.extend(self.weights[x] for x in read if x in self.weights)
        sparse = self.sparse_weights
        graph.sparse_initializer.extend(sparse[x] for x in read if x in sparse)
        if {f.name for f in self.model.functions} & {node.op_type for node in all_nodes(part)}:
            part.functions.extend(self.model.functions)
        return part

    def _add(self, proto: onnx.NodeProto, position: int, reads: list[str]) -> OnnxNode:
        graphs = {}
        for held in proto.attribute:
            if held.HasField("g"):
                graphs[held.name] = OnnxGraph(self.model, held.g, self.values)
            for i, inner in enumerate(held.graphs):
                graphs[f"{held.name}[{i}]"] = OnnxGraph(self.model, inner, self.values)
        domain, inputs, outputs = domain_of(proto.domain), proto.input[:], proto.output[:]
        opset, operands = self.opsets.get(domain, 0), list(map(self.value, inputs))
        node = OnnxNode(
            proto, position, proto.op_type, domain, opset, inputs, outputs, reads, operands, graphs
        )
        varies = node.op_type not in ("Shape", "Size") and any(self.value(x).varies for x in reads)
        for place, name in enumerate(outputs):
            if name and name not in self.values:
                self.values[name] = OnnxValue(self.types.get(name), node, place, varies=varies)
        return node

    def _keep(self, nodes: list[OnnxNode]) -> None:
        self.nodes = nodes
        self.producer = _makers((node.outputs for node in nodes), ())
        self.readers: dict[str, list[int]] = {}
        for i, node in enumerate(nodes):
            for name in node.reads:
                self.readers.setdefault(name, []).append(i)


def read_from_outside(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """What these nodes read and do not make."""
    made = {name for node in nodes for name in node.output}
    return list(dict.fromkeys(x for node in nodes for x in names_read(node) if x not in made))


def _makers(outputs: Iterable[Iterable[str]], given: Container[str]) -> dict[str, int]:
    """Where a faulty graph defines a name twice, the first definition counts."""
    makers: dict[str, int] = {}
    for i, names in enumerate(outputs):
        for name in names:
            if name and name not in given:
                makers.setdefault(name, i)
    return makers


def _sorted(
    roots: Iterable[int],
    reads: Sequence[list[str]] | Mapping[int, list[str]],
    makers: Mapping[str, int],
) -> tuple[list[int], list[list[int]]]:
    """The roots and all that they need, depth first, and the cycles that were met on the way."""
    done: dict[int, None] = {}
    cycles: list[list[int]] = []
    # The nodes that are being visited, each with the sources that it has yet to visit.
    path: dict[int, Iterator[int]] = {-1: iter(roots)}
    while path:
        last = next(reversed(path))
        source = next((i for i in path[last] if i not in done), None)
        if source is None:
            done[path.popitem()[0]] = None
        elif source in path:
            cycle = []
            while source in path:
                cycle.append(path.popitem()[0])
            cycles.append(cycle[::-1])
            done |= dict.fromkeys(sorted(cycle))
        else:
            path[source] = iter(sorted(makers[x] for x in reads[source] if x in makers))
    return list(done)[:-1], cycles
