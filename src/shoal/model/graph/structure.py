"""Binds a model's nodes to their schemas, and finds the faults that need no inference."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import onnx

from shoal.model import types
from shoal.model.faults import EXPORT_AGAIN, Fault, Place, listed
from shoal.model.graph.binding import Versions, bind
from shoal.model.graph.opsets import domain_name, import_faults, newest
from shoal.model.graph.schemas import OperatorSchema
from shoal.model.graph.view import OnnxGraph, OnnxNode, function_graph
from shoal.model.reading.nesting import FunctionKey, callee_of, key_of

_Visible = ChainMap[str, None]
_T = TypeVar("_T")
_RENAME = "give each its own name"


@dataclass(frozen=True)
class Resolution:
    """A node that is at fault has neither a `schema` nor a `callee`."""

    place: Place
    schema: OperatorSchema | None = None
    callee: FunctionKey | None = None


class Structure:
    """The model must be within the limits on nesting."""

    def __init__(self, graph: OnnxGraph) -> None:
        model = graph.model
        self.faults = list(_header_faults(model))
        self.functions = {key_of(function): function for function in model.functions}
        self.bodies = {key: function_graph(x) for key, x in self.functions.items()}
        self.bindings: dict[OnnxNode, Resolution] = {}
        self._unimported: dict[str, Place] = {}
        self._made: list[set[str]] = []
        self._versions = Versions(graph.opsets)
        self._graph(graph, ChainMap(), "")
        for key, function in self.functions.items():
            self._versions = Versions(self.bodies[key].opsets, graph.opsets)
            place = Place(within=f"the function {function.name!r}")
            self.faults += import_faults(function, place)
            self._graph(self.bodies[key], ChainMap(), place.within)
        self._report_imports(graph.opsets)

    def _report_imports(self, versions: dict[str, int]) -> None:
        for domain, place in self._unimported.items():
            name, example = domain_name(domain), newest(domain) or 1
            self.faults.append(
                place.fault(
                    f"the model does not import the domain {name}, so the version of its operators "
                    "is unknown, and ONNX Runtime would guess it",
                    f"add the version of {name} that the model was made for, such as {example}, "
                    "to its `opset_import`",
                )
            )
        if "" not in versions and "" not in self._unimported:
            self.faults.append(
                Place().warning(
                    "the model does not import the default operator set, which ONNX requires; "
                    "it runs, since it needs none of those operators",
                    "add any version of 'ai.onnx' to its `opset_import`",
                )
            )

    def _graph(self, graph: OnnxGraph, outer: _Visible, within: str) -> None:
        place = Place(within=within)
        inputs = [value.name for value in graph.proto.input]
        weights = [t.name for t in graph.proto.initializer]
        weights += (t.values.name for t in graph.proto.sparse_initializer)
        for name in _repeated(inputs):
            self.faults.append(place.fault(f"two inputs are named {name!r}", _RENAME))
        for name in _repeated(weights):
            cause = f"two initializers are named {name!r}, and the last one counts"
            self.faults.append(place.warning(cause, "remove the other"))
        self.faults += _declaration_faults(graph.proto, place)
        self.faults += _order_faults(graph, outer, within)
        self._nodes(graph, outer.new_child(dict.fromkeys((*inputs, *weights))), place)

    def _nodes(self, graph: OnnxGraph, visible: _Visible, place: Place) -> None:
        # In a cycle a name is read before it is made, and that is not to be reported twice.
        self._made.append(set(graph.producer))
        names = set()
        for node in graph.nodes:
            proto, at = node.proto, Place.of(node.proto, place.within)
            # Runtimes turn constants into initializers, and never see their names.
            if proto.name and proto.op_type != "Constant":
                if proto.name in names:
                    self.faults.append(at.fault(f"two nodes are named {proto.name!r}", _RENAME))
                names.add(proto.name)
            for name in node.inputs:
                if name and name not in visible and not any(name in made for made in self._made):
                    self._made[-1].add(name)
                    self.faults.append(at.fault(*_undefined(f"its input {name!r}")))
            self.bindings[node] = self._bind(node, at, visible)
            for name in filter(None, node.outputs):
                if name in visible:
                    cause = f"its output {name!r} is a duplicate: that name is defined already"
                    self.faults.append(at.fault(cause, _RENAME))
                visible[name] = None
        self._made.pop()
        for name in graph.outputs:
            if name not in visible:
                self.faults.append(place.fault(*_undefined(f"the output {name!r}")))
            elif name not in visible.maps[0]:
                cause = f"the output {name!r} comes straight from outside the subgraph"
                self.faults.append(place.fault(cause, "pass it through an Identity"))

    def _bind(self, node: OnnxNode, place: Place, visible: _Visible) -> Resolution:
        proto = node.proto
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                within = f"the {attribute.name} of node {place.node!r}"
                self._graph(node.graphs[attribute.name], visible, within)
            if attribute.ref_attr_name and self._versions.of_model is None:
                cause = f"the attribute {attribute.name!r} refers to a function's, outside any"
                self.faults.append(place.fault(cause))
        if self._versions.of(node.domain) is None:
            self._unimported.setdefault(node.domain, place)
        function = self.functions.get(callee_of(proto))
        if function is None:
            return Resolution(place, bind(proto, self._versions, place, self.faults))
        for noun, has, takes in (
            ("inputs", len(proto.input), len(function.input)),
            ("outputs", len(proto.output), len(function.output)),
        ):
            if has > takes:
                cause = f"the node has {has} {noun}, but its function has only {takes}"
                self.faults.append(place.fault(cause))
                return Resolution(place)
        return Resolution(place, callee=key_of(function))


def _undefined(value: str) -> tuple[str, str]:
    return (
        f"{value} is undefined: no node, input or initializer has that name",
        f"correct the name, or {EXPORT_AGAIN}",
    )


def _repeated(items: Iterable[_T]) -> list[_T]:
    return [item for item, count in Counter(items).items() if count > 1]


def _header_faults(model: onnx.ModelProto) -> Iterator[Fault]:
    place = Place()
    if not 1 <= model.ir_version <= onnx.IR_VERSION:
        yield place.fault(
            f"the IR version is {model.ir_version}, but onnx {onnx.__version__} knows only "
            f"versions 1 to {onnx.IR_VERSION}",
            "set `ir_version` to the one that the model was made for, or upgrade onnx",
        )
    yield from import_faults(model, place)
    if not model.graph.output:
        yield place.fault("the graph has no outputs")
    for domain, name, _ in _repeated(map(key_of, model.functions)):
        cause = f"the function {name!r} of the domain {domain_name(domain)} is defined twice"
        yield place.fault(cause, "remove one, or give each its own overload")


def _declaration_faults(graph: onnx.GraphProto, place: Place) -> Iterator[Fault]:
    roles = (("input", graph.input), ("output", graph.output), ("value", graph.value_info))
    for role, values in roles:
        is_fed = role == "input" and not place.within
        for value in values:
            name = f"the {role} {value.name!r}"
            try:
                types.spell_strictly(value.type)
            except types.InvalidType as problem:
                # Elsewhere inference fills in a type that is left out, or a tensor's elements.
                if is_fed or not _is_left_open(value.type):
                    yield place.fault(f"{name} is declared with {problem}", "correct its type")
                continue
            shape = types.declared_shape(value.type)
            if is_fed and shape is None and value.type.HasField("tensor_type"):
                cause = f"{name} has no shape, so not even its rank can be checked"
                yield place.warning(cause, "export the model with a shape for each input")
            elif is_fed and shape and any(dim.dim_value < 0 for dim in shape.dim):
                cause = f"{name} has a negative size, which ONNX forbids; it is read as unknown"
                yield place.warning(cause, "name that dimension with `shoal edit --dim`")


def _is_left_open(kind: onnx.TypeProto) -> bool:
    is_tensor = kind.HasField("tensor_type")
    return not kind.tensor_type.elem_type if is_tensor else not kind.WhichOneof("value")


def _order_faults(graph: OnnxGraph, outer: _Visible, within: str) -> Iterator[Fault]:
    for cycle in graph.cycles:
        # Otherwise the fault is that a name from outside is defined again.
        if not any(name in outer for node in cycle for name in node.outputs):
            places = [Place.of(node.proto, within) for node in cycle]
            cause = f"the graph has a cycle, through {listed(repr(p.node) for p in places)}"
            yield places[0].fault(cause, "write the repetition as a Loop or a Scan")
    early = (node for before, node in pairwise(graph.nodes) if node.position < before.position)
    if not graph.cycles and (first := min(early, key=lambda node: node.position, default=None)):
        yield Place.of(first.proto, within).warning(
            "the nodes are not in topological order: this one comes before what it reads",
            "sort them; shoal and ONNX Runtime run the model, but ONNX's checker refuses it",
        )
