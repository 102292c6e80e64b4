"""Divides a model between ONNX Runtime and the reference evaluator, in as few pieces as possible.

A node goes to the reference evaluator if ONNX Runtime is known to get it wrong, if ONNX Runtime
refuses a model of that node alone, or if it touches a narrow tensor that would have to cross
between Python and ONNX Runtime.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from shoal import operators
from shoal.analysis.workarounds.departures import departure_of
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.backends.reference_repairs import flaw_of
from shoal.errors import ModelError
from shoal.model.graph.nodes import label_of, needed_nodes
from shoal.model.graph.opsets import imports
from shoal.model.graph.value_types import is_narrow, value_types
from shoal.model.reading.proto import names_read, subgraphs
from shoal.model.types import element_of
from shoal.operators.registry import Trait

# Past this, a piece's large weights are fed to it, since no message can hold 2 GiB.
_MOST_INLINE_BYTES = 3 << 29
_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Piece:
    """`reasons` are why its nodes run on the reference evaluator; none for ONNX Runtime's."""

    model: onnx.ModelProto
    reasons: tuple[str, ...]
    fed_weights: Mapping[str, Any]

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(v.name for v in self.model.graph.input if v.name not in self.fed_weights)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(value.name for value in self.model.graph.output)


class Division:
    """The model is normalised, with its external data read. `options` may add operators."""

    def __init__(self, model: onnx.ModelProto, options: Any = None) -> None:
        self._model, self._options = model, options
        self._opsets, self.types = imports(model), _types_of(model)
        self._outputs = [value.name for value in model.graph.output]
        self._nodes = needed_nodes(model.graph.node, self._outputs)
        self._reads = [names_read(node) for node in self._nodes]
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._probes: dict[bytes, bool] = {}
        self._reasons = {i: why for i in range(len(self._nodes)) if (why := self._reason(i))}
        self._keep_narrow_tensors_inside()
        for i, reason in self._reasons.items():
            for node in _with_inner(self._nodes[i]):
                if flaw := flaw_of(node):
                    raise ModelError(
                        f"no back end runs {label_of(node)} correctly: {reason}, "
                        f"and ONNX's reference evaluator gets its {flaw} wrong",
                        hint="export the model in float32, with a current operator set",
                    )

    def pieces(self) -> Iterator[Piece]:
        stage_of: dict[str, int] = {}
        stages: dict[int, list[int]] = {}
        for i, node in enumerate(self._nodes):
            stage = max((stage_of.get(name, 0) for name in self._reads[i]), default=0)
            stage += stage % 2 != (i in self._reasons)
            stage_of |= dict.fromkeys(node.output, stage)
            stages.setdefault(stage, []).append(i)
        wanted = set(self._outputs)
        for stage, members in stages.items():
            wanted |= {x for i in members for x in self._reads[i] if stage_of.get(x) != stage}
        for _, members in sorted(stages.items()):
            outputs = [name for i in members for name in self._nodes[i].output if name in wanted]
            yield self._piece(members, outputs)

    def _reason(self, i: int) -> str | None:
        top = self._nodes[i]
        for node in _with_inner(top):
            # Some digits are not worth moving a whole branch or loop for.
            is_minor = node is not top and operators.has(node, Trait.DEPARTS_IN_DIGITS)
            if not is_minor and (cause := departure_of(node, lambda: self.types)):
                return cause
        if not self._ort_loads(i):
            version = self._opsets.get(self._nodes[i].domain)
            return f"ONNX Runtime has no kernel for it at version {version} with these types"
        return None

    def _ort_loads(self, i: int) -> bool:
        node = self._nodes[i]
        known = self._known_opsets()
        if any(_schema(x, self._opsets) != _schema(x, known) for x in _with_inner(node)):
            return False
        if not all(name in self.types for name in self._reads[i]):
            return True  # An input comes from an operator that only ONNX Runtime knows.
        inputs = [helper.make_value_info(x, _without_sizes(self.types[x])) for x in self._reads[i]]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        probe = self._model_of(onnx.GraphProto(node=[node], input=inputs, output=outputs), known)
        bare = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        parts = (bare, *(self.types.get(name, onnx.TypeProto()) for name in node.input))
        key = b"\0".join(part.SerializeToString() for part in parts) + bytes(len(outputs))
        if key not in self._probes:
            self._probes[key] = _loads(probe, self._options)
        return self._probes[key]

    def _keep_narrow_tensors_inside(self) -> None:
        touching: dict[str, list[int]] = {}
        for i, node in enumerate(self._nodes):
            for name in (*self._reads[i], *node.output):
                if name in self.types and is_narrow(self.types[name]):
                    touching.setdefault(name, []).append(i)
        graph = self._model.graph
        crossing = [value.name for value in (*graph.input, *graph.output)]
        crossing += [name for name, users in touching.items() if self._reasons.keys() & users]
        while crossing:
            name = crossing.pop()
            for i in () if name in self._weights else touching.pop(name, ()):
                self._reasons.setdefault(i, "ONNX Runtime cannot take or give this element type")
                crossing += [*self._reads[i], *self._nodes[i].output]

    def _piece(self, members: Sequence[int], outputs: Sequence[str]) -> Piece:
        nodes = [self._nodes[i] for i in members]
        made = {name for node in nodes for name in node.output}
        reads = dict.fromkeys(x for i in members for x in self._reads[i] if x not in made)
        reasons = dict.fromkeys(
            f"{self._nodes[i].op_type}: {self._reasons[i]}" for i in members if i in self._reasons
        )
        graph = onnx.GraphProto(node=nodes, output=[onnx.ValueInfoProto(name=x) for x in outputs])
        sparse = [t for t in self._model.graph.sparse_initializer if t.values.name in reads]
        graph.sparse_initializer.extend(sparse)
        sizes = {name: len(self._weights[name].raw_data) for name in reads if name in self._weights}
        too_large = not reasons and sum(sizes.values()) > _MOST_INLINE_BYTES
        fed = {
            name: numpy_helper.to_array(self._weights[name])
            for name, size in sizes.items()
            if too_large and size > _LARGE_BYTES and not is_narrow(self.types[name])
        }
        graph.initializer.extend(self._weights[name] for name in sizes if name not in fed)
        declared = {v.name for v in self._model.graph.input} if self._model.ir_version > 3 else ()
        for name in reads.keys() - {t.values.name for t in sparse}:
            if name not in sizes or name in fed or name in declared:
                kind = self.types.get(name)
                graph.input.add(name=name, type=kind and _without_sizes(kind))
        model = self._model_of(graph, self._opsets if reasons else self._known_opsets())
        return Piece(model, tuple(reasons), fed)

    def _model_of(self, graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
        graph.name = "piece"
        return onnx.ModelProto(
            ir_version=min(max(4, self._model.ir_version), _newest_ir()),
            opset_import=[helper.make_opsetid(*entry) for entry in opsets.items()],
            functions=self._model.functions,
            graph=graph,
        )

    def _known_opsets(self) -> dict[str, int]:
        """A newer import than ONNX Runtime knows means the same for every unchanged operator."""
        return {domain: _newest_opset(domain, version) for domain, version in self._opsets.items()}


def _types_of(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """ONNX's inference stops at some operators, where shoal's own slower analysis goes on."""
    types = value_types(model)
    if any(name and name not in types for node in model.graph.node for name in node.output):
        from shoal.analysis.inference import analyse

        for name, value in analyse(model).values.items():
            if name not in types and (element := element_of(value.type)):
                shape = None if value.shape is None else [None] * len(value.shape)
                types[name] = helper.make_tensor_type_proto(element, shape)
    return types


def _with_inner(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from _with_inner(inner)


def _schema(node: onnx.NodeProto, opsets: Mapping[str, int]) -> int | None:
    try:
        return onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain).since_version
    except (KeyError, onnx.defs.SchemaError):
        return None


def _without_sizes(kind: onnx.TypeProto) -> onnx.TypeProto:
    """Sizes that the model merely notes may be wrong, and ONNX Runtime would hold feeds to them."""
    copy = onnx.TypeProto()
    copy.CopyFrom(kind)
    for dim in copy.tensor_type.shape.dim:
        dim.Clear()
    return copy


def _loads(model: onnx.ModelProto, options: Any = None) -> bool:
    try:
        OrtSession(
            model.SerializeToString, "a probe", OrtSettings(1, options, optimise=False)
        ).load()
    except ModelError:
        return False
    return True


def _identity(ir_version: int, opsets: Mapping[str, int]) -> onnx.ModelProto:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    entries = [helper.make_opsetid(*entry) for entry in {"": 13, **opsets}.items()]
    return helper.make_model(graph, ir_version=ir_version, opset_imports=entries)


@functools.cache
def _newest_ir() -> int:
    return next((n for n in range(onnx.IR_VERSION, 4, -1) if _loads(_identity(n, {}))), 4)


@functools.cache
def _newest_opset(domain: str, at_most: int) -> int:
    recent = range(at_most, max(0, at_most - 8), -1)
    return next((n for n in recent if _loads(_identity(_newest_ir(), {domain: n}))), at_most)
