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
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import onnx
from numpy.typing import NDArray

from shoal.errors import ModelError
from shoal.model.faults import EXPORT_AGAIN
from shoal.model.graph.nodes import (
    attribute,
    constant_tensor,
    fed_inputs,
    label_of,
    numbers_in,
    op_of,
)
from shoal.model.graph.opsets import domain_of, imports
from shoal.model.graph.value_types import types_in
from shoal.model.reading.nesting import named_subgraphs
from shoal.model.reading.proto import all_nodes, names_read
from shoal.model.types import declared_shape

# These may change nothing. An optimiser then removes them, and their neighbours meet.
_MAY_VANISH = ("Identity", "Dropout", "Cast", "Expand", "Slice")
# Each If on the way doubles the paths.
_MOST_PASSED = 64
_POSITION = attrgetter("position")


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
        return numbers_in(self.tensor)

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


class OnnxNode:
    """Number `position` in the file, which an `OnnxGraph` connects to the values around it.

    `op` is `op_type`, after its `domain` unless that is the default one. `opset` is the domain's
    version, or 0. It `reads` its inputs, and whatever its `graphs` capture. These go by the names
    of their attributes.
    """

    def __init__(self, proto: onnx.NodeProto, position: int = 0) -> None:
        self.proto, self.position, self._nested = proto, position, named_subgraphs(proto)
        self.op_type, self.domain, self.op = proto.op_type, domain_of(proto.domain), op_of(proto)
        self.inputs, self.outputs = proto.input[:], proto.output[:]
        names = names_read(proto) if self._nested else filter(None, self.inputs)
        self.reads = list(dict.fromkeys(names))
        self.opset = 0
        self.operands: list[OnnxValue] = []
        self.graphs: dict[str, OnnxGraph] = {}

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
    `types` are as they are declared, in the graph or else in a `typed` copy of it.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        proto: onnx.GraphProto | None = None,
        outer: Mapping[str, OnnxValue] | None = None,
        typed: onnx.GraphProto | None = None,
    ) -> None:
        self.model = model
        self.proto = proto = model.graph if proto is None else proto
        self.opsets = imports(model)
        self.weights = {tensor.name: tensor for tensor in proto.initializer}
        self.sparse_weights = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        self.inputs = fed_inputs(proto)
        self.outputs = [value.name for value in proto.output]
        self.types = types_in(typed or proto)

        self.values = {name: OnnxValue() for name in self.sparse_weights}
        self.values |= {x: OnnxValue(self.types[x], weight=t) for x, t in self.weights.items()}
        for name in (value.name for value in proto.input):
            self.values[name] = OnnxValue(self.types.get(name), varies=name not in self.values)
        nodes = [self._node(node, position) for position, node in enumerate(proto.node)]
        makers = _makers(nodes, self.values)
        used = dict.fromkeys([*(name for node in nodes for name in node.reads), *self.outputs])
        self.captured = [x for x in used if x not in makers and x not in self.values]
        if outer:
            self.values |= {name: outer[name] for name in self.captured if name in outer}
        self.nodes, self.cycles = _sorted(nodes, makers)
        for node in self.nodes:
            self._connect(node, typed.node[node.position] if typed else None)

    @cached_property
    def producer(self) -> dict[str, int]:
        return {name: i for i, node in enumerate(self.nodes) for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        readers: dict[str, list[int]] = {}
        for i, node in enumerate(self.nodes):
            for name in node.reads:
                readers.setdefault(name, []).append(i)
        return readers

    def value(self, name: str) -> OnnxValue:
        """Of one that is undefined, nothing is known."""
        return self.values.get(name) or OnnxValue()

    def all_nodes(self) -> Iterator[OnnxNode]:
        """Those of nested graphs too, each after the node that holds it."""
        for node in self.nodes:
            yield from node.with_nested()

    def pruned(self) -> OnnxGraph:
        """With only the nodes that the outputs need, each as late as it can be."""
        makers = _makers(self.nodes, ())
        nodes, cycles = _sorted((makers[x] for x in self.outputs if x in makers), makers)
        if cycles:
            raise ModelError(f"{cycles[0][-1].label} depends on itself", EXPORT_AGAIN)
        view = copy.copy(self)
        view.nodes, view.cycles = nodes, cycles
        for stale in ("producer", "readers"):
            vars(view).pop(stale, None)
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

    def _node(self, proto: onnx.NodeProto, position: int) -> OnnxNode:
        """A stage that has more to tell of its nodes gives its own kind."""
        return OnnxNode(proto, position)

    def _connect(self, node: OnnxNode, typed: onnx.NodeProto | None) -> None:
        node.opset = self.opsets.get(node.domain, 0)
        node.operands = list(map(self.value, node.inputs))
        for name, inner in node._nested.items():
            twin = named_subgraphs(typed)[name] if typed else None
            node.graphs[name] = OnnxGraph(self.model, inner, self.values, twin)
        is_measure = node.op_type in ("Shape", "Size")
        varies = not is_measure and any(self.value(name).varies for name in node.reads)
        for place, name in enumerate(node.outputs):
            if name and name not in self.values:
                self.values[name] = OnnxValue(self.types.get(name), node, place, varies=varies)


def function_graph(function: onnx.FunctionProto) -> OnnxGraph:
    """A copy of its body, under its own imports."""
    ends = (function.input, function.output)
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in ends)
    body = onnx.GraphProto(node=function.node, input=inputs, output=outputs)
    return OnnxGraph(onnx.ModelProto(opset_import=function.opset_import, graph=body))


def in_order(protos: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto] | None:
    """Sorted as a graph's nodes are, or None if they have a cycle."""
    nodes = [OnnxNode(proto, position) for position, proto in enumerate(protos)]
    order, cycles = _sorted(nodes, _makers(nodes, ()))
    return None if cycles else [node.proto for node in order]


def read_from_outside(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """What these nodes read and do not make."""
    made = {name for node in nodes for name in node.output}
    return list(dict.fromkeys(x for node in nodes for x in names_read(node) if x not in made))


def _makers(nodes: Iterable[OnnxNode], given: Container[str]) -> dict[str, OnnxNode]:
    """Where a faulty graph defines a name twice, the first definition counts."""
    makers: dict[str, OnnxNode] = {}
    for node in nodes:
        for name in node.outputs:
            if name and name not in given:
                makers.setdefault(name, node)
    return makers


def _sorted(
    roots: Iterable[OnnxNode], makers: Mapping[str, OnnxNode]
) -> tuple[Sequence[OnnxNode], list[list[OnnxNode]]]:
    """The roots and all that they need, depth first, and the cycles that were met on the way."""
    done: dict[OnnxNode, None] = {}
    cycles: list[list[OnnxNode]] = []
    for root in roots:
        if all(makers[name] in done for name in root.reads if name in makers):
            done[root] = None
        # The nodes that are being visited, each with the sources that it has yet to visit.
        path = {} if root in done else {root: _sources(root, makers)}
        while path:
            source = next((x for x in path[next(reversed(path))] if x not in done), None)
            if source is None:
                done[path.popitem()[0]] = None
            elif source not in path:
                path[source] = _sources(source, makers)
            else:
                cycles.append(cycle := [])
                while source in path:
                    cycle.append(path.popitem()[0])
                cycle.sort(key=_POSITION)
                done |= dict.fromkeys(cycle)
    return list(done), cycles


def _sources(node: OnnxNode, makers: Mapping[str, OnnxNode]) -> Iterator[OnnxNode]:
    return iter(sorted([makers[name] for name in node.reads if name in makers], key=_POSITION))
