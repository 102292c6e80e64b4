"""Walks the graph, and every subgraph and function call with what is known at that point."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from shoal import operators
from shoal.analysis import contents, declarations
from shoal.base import sizes
from shoal.base.sizes import Dim, Size
from shoal.model import types
from shoal.model.faults import Fault, Place, listed
from shoal.model.graph.schemas import OperatorSchema
from shoal.model.graph.structure import Structure
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.inference.denotations import OutputAxes
from shoal.model.inference.dimensions import is_known, settled, shape_text
from shoal.model.inference.facts import (
    FIX_SHAPES,
    Axis,
    Fact,
    Knowledge,
    ShapeCall,
    Undecided,
    blank_axes,
    stored,
)
from shoal.model.inference.shapes import by_library
from shoal.model.inference.values import Analysis, InferredValue
from shoal.model.reading import limits
from shoal.model.reading.nesting import FunctionKey, measure
from shoal.operators.registry import Operator


@dataclass(frozen=True)
class _Frame:
    """In a function, `arguments` are the call's attributes, and an input left out is None."""

    values: ChainMap[str, Fact | None]
    faults: dict[Fault, None]
    knowledge: Knowledge = field(default_factory=Knowledge)
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    callers: tuple[FunctionKey, ...] = ()
    depth: int = 0

    def report(self, faults: Iterable[Fault]) -> None:
        self.faults.update(dict.fromkeys(faults))


def infer(graph: OnnxGraph) -> tuple[dict[str, Fact], list[Fault]]:
    """What is known of the main graph's values, and the faults that were found on the way."""
    frame, structure = _Frame(ChainMap(), {}), Structure(graph)
    inputs = {v.name: declarations.fed(v) for v in graph.proto.input if v.name not in graph.weights}
    found = (size for fact in inputs.values() for size in fact.shape or ())
    symbols = {name: size for size in found if (name := sizes.name_of(size))}
    for value in (*graph.proto.input, *graph.proto.output):
        frame.report(declarations.odd_denotations(value, Place()))
    _Walk(structure, symbols).graph(graph, inputs, frame)
    facts = {name: fact for name, fact in frame.values.items() if fact}
    return facts, [*structure.faults, *frame.faults]


@dataclass
class _Walk:
    structure: Structure
    symbols: dict[str, Size]

    def graph(self, graph: OnnxGraph, inputs: dict[str, Fact], frame: _Frame) -> list[Fact]:
        proto, values = graph.proto, frame.values
        values.update({name: stored(tensor) for name, tensor in graph.weights.items()})
        values.update({t.values.name: stored(t.values, t.dims) for t in proto.sparse_initializer})
        values.update(inputs)
        declared: dict[str, list[onnx.ValueInfoProto]] = {}
        for value in (*proto.value_info, *proto.output):
            declared.setdefault(value.name, []).append(value)
        for value in (*proto.input, *proto.output):
            fact = values.maps[0].get(value.name)
            if fact and "sparse" not in types.spell(value.type):
                frame.report(declarations.reconcile(fact, value, Place()))
        self._nodes(graph.nodes, declared, frame)
        return [values.get(value.name) or Fact() for value in proto.output]

    def _nodes(
        self,
        nodes: Sequence[OnnxNode],
        declared: dict[str, list[onnx.ValueInfoProto]],
        frame: _Frame,
    ) -> None:
        for node in nodes:
            binding, graphs = self.structure.bindings[node], _Subgraphs(self, node, frame)
            call = ShapeCall(
                node.proto,
                binding.place,
                binding.schema.since if binding.schema else 0,
                [frame.values.get(name, Fact()) if name else None for name in node.inputs],
                dict(_attributes(node.proto, frame.arguments)),
                frame.knowledge,
                graphs,
            )
            outputs = self._outputs(node, call, frame)
            for faults in (*graphs.faults.values(), call.faults):
                frame.report(faults)
            is_opaque = not binding.callee and node.domain not in ("", "ai.onnx.ml")
            for name, fact in zip(node.outputs, outputs, strict=True):
                for value in declared.get(name, ()):
                    if fact.shape is None and is_opaque:
                        _believe(fact, value, self.symbols)
                    frame.report(declarations.reconcile(fact, value, binding.place))
                if name:
                    frame.values.maps[0].setdefault(name, fact)

    def _outputs(self, node: OnnxNode, call: ShapeCall, frame: _Frame) -> list[Fact]:
        count, binding = len(node.outputs), self.structure.bindings[node]
        if binding.schema is None:
            return _exactly(
                count, self._function(binding.callee, call, frame) if binding.callee else []
            )
        operator = operators.of(node)
        bound = _bind_types(call, binding.schema)
        is_mistyped = bool(call.faults)
        if is_mistyped:
            call.inputs = [x and Fact(x.shape, "", None, x.axes) for x in call.inputs]
        outputs = _exactly(count, _shapes(operator, call))
        for position, fact in enumerate(outputs):
            parameter = binding.schema.outputs[position]
            only = next(iter(parameter.types)) if len(parameter.types) == 1 else ""
            fact.type = only or ("" if is_mistyped else bound.get(parameter.variable) or fact.type)
            _settle(fact, call)
        contents.follow(call, operator, outputs)
        _denote(call, operator, outputs)
        return outputs

    def _function(self, key: FunctionKey, call: ShapeCall, frame: _Frame) -> list[Fact]:
        if key in frame.callers:
            return []
        proto = self.structure.functions[key]
        arguments = {default.name: default for default in proto.attribute_proto} | {
            **call.attributes
        }
        values: dict[str, Fact | None] = dict.fromkeys(proto.input)
        values.update(zip(proto.input, call.inputs, strict=False))
        inner = replace(
            frame, values=ChainMap(values), arguments=arguments, callers=(*frame.callers, key)
        )
        self._nodes(self.structure.bodies[key].nodes, {}, inner)
        return [replace(values.get(name) or Fact()) for name in proto.output]


@dataclass
class _Subgraphs:
    walk: _Walk
    node: OnnxNode
    frame: _Frame
    faults: dict[str, dict[Fault, None]] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return self.frame.depth

    def proto(self, name: str) -> onnx.GraphProto:
        # A graph that a function is given as an attribute belongs to another scope.
        if name not in self.node.graphs:
            raise Undecided
        return self.node.graphs[name].proto

    def run(self, name: str, inputs: Sequence[Fact], is_live: bool = True) -> list[Fact]:
        frame, graph = self.frame, self.node.graphs[name]
        inner = replace(
            frame,
            values=frame.values.new_child(),
            faults={},
            # What a subgraph requires of a size need not hold where it does not run.
            knowledge=Knowledge(frame.knowledge.measured),
            depth=frame.depth + 1,
        )
        self.faults[name] = inner.faults if is_live else {}
        given = {
            value.name: replace(fact, axes=fact.axes or blank_axes(fact.shape))
            for value, fact in zip(graph.proto.input, inputs, strict=False)
        }
        return self.walk.graph(graph, given, inner)


def _attributes(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> Iterator[tuple[str, onnx.AttributeProto]]:
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            yield attribute.name, attribute
        elif attribute.ref_attr_name in arguments:
            yield attribute.name, arguments[attribute.ref_attr_name]


def _shapes(operator: Operator, call: ShapeCall) -> list[Fact]:
    try:
        found = (operator.shapes or by_library)(call)
    except Undecided:
        return []
    return found if isinstance(found, list) else [found]


def _exactly(count: int, facts: list[Fact]) -> list[Fact]:
    return facts[:count] + [Fact() for _ in range(count - len(facts))]


def _believe(fact: Fact, value: onnx.ValueInfoProto, symbols: dict[str, Size]) -> None:
    fact.shape = declarations.believed(value, symbols)
    fact.axes = blank_axes(fact.shape)


def _bind_types(call: ShapeCall, schema: OperatorSchema) -> dict[str, str]:
    """The type of each of the schema's variables that the inputs settle."""
    bound: dict[str, str] = {}
    first: dict[str, int] = {}
    names = call.proto.input
    for position, fact in enumerate(call.inputs):
        if fact is None or not fact.type:
            continue
        parameter = schema.inputs[position]
        if fact.type not in parameter.types:
            allowed = listed(sorted(parameter.types, key=lambda t: (len(t), t)), "or", most=12)
            call.fault(
                f"{names[position]!r} is {fact.type}, but the input {parameter.name!r} must be "
                f"{allowed}",
                "insert a Cast, or use an operator set in which the operator takes this type",
            )
        elif parameter.variable:
            other = first.setdefault(parameter.variable, position)
            if bound.setdefault(parameter.variable, fact.type) != fact.type:
                call.fault(
                    f"the types {bound[parameter.variable]} and {fact.type} conflict: "
                    f"{names[other]!r} and {names[position]!r} must have the same type",
                    "insert a Cast, or correct the type of the input or the weight",
                )
    return bound


def _settle(fact: Fact, call: ShapeCall) -> None:
    """Keeps a shape within bounds, so that no chain of nodes can make it grow without end."""
    if fact.shape is None:
        return
    shape = [settled(size) for size in fact.shape]
    if any(isinstance(size, int) and size < 0 for size in shape):
        given = f" from {call.named(0)}" if call.has(0) else ""
        cause = f"the node would make the impossible shape {shape_text(fact.shape)}{given}"
        call.fault(cause, FIX_SHAPES)
        shape = [None if isinstance(size, int) and size < 0 else size for size in shape]
    is_kept = len(shape) <= limits.RANK
    fact.shape = tuple(sizes.unknown() if x is None else x for x in shape) if is_kept else None


def analyse(model: onnx.ModelProto) -> Analysis:
    """Changes nothing and reads no external data. Raises only for a model past the limits."""
    measure(model, "the model")
    return analyse_graph(OnnxGraph(model))


def analyse_graph(graph: OnnxGraph) -> Analysis:
    facts, faults = infer(graph)
    return Analysis({name: _value(x) for name, x in facts.items()}, faults)


def _value(fact: Fact) -> InferredValue:
    if fact.shape is None or "seq(" in fact.type:
        return InferredValue(fact.type, None, (), None)
    contents = None
    if fact.contents is not None and "int" in fact.type:
        contents = tuple(map(_if_known, fact.contents.flat))
    denotations = tuple(axis.denotation for axis in fact.axes) or ("",) * len(fact.shape)
    return InferredValue(fact.type, tuple(map(_if_known, fact.shape)), denotations, contents)


def _if_known(size: Dim | None) -> Dim | None:
    return size if is_known(size) else None


def _denote(call: ShapeCall, operator: Operator, outputs: list[Fact]) -> None:
    """Gives each output its axes."""
    rule = operator.denotations or _unless_reshaped
    for position, output in enumerate(outputs):
        rank = len(output.shape or ())
        axes: OutputAxes = output.axes
        if rank and not axes:
            try:
                axes = rule(call, output, position)
            except Undecided:
                axes = ()
        output.axes = tuple(
            axis or Axis() for axis in (axes if len(axes) == rank else [None] * rank)
        )


def _unless_reshaped(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    return call.input(0).axes if call.input(0).shape == output.shape else ()
