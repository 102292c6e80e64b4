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
from shoal.model.graph.value_types import is_narrow, value_types
from shoal.model.graph.view import OnnxGraph, OnnxNode, read_from_outside
from shoal.model.reading.proto import version_at
from shoal.model.types import element_of
from shoal.operators.registry import Trait

# Past this, a piece's large weights are fed to it, since no message can hold 2 GiB.
_MOST_INLINE_BYTES = 3 << 29
_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class GraphPiece:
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
        self._graph, self._options = OnnxGraph(model).pruned(), options
        self.types = _types_of(model)
        self._probes: dict[bytes, bool] = {}
        self._reasons = {node: why for node in self._graph.nodes if (why := self._reason(node))}
        self._keep_narrow_tensors_inside()
        for top, reason in self._reasons.items():
            for node in top.with_nested():
                if flaw := flaw_of(node.proto):
                    raise ModelError(
                        f"no back end runs {node.label} correctly: {reason}, "
                        f"and ONNX's reference evaluator gets its {flaw} wrong",
                        hint="export the model in float32, with a current operator set",
                    )

    def pieces(self) -> Iterator[GraphPiece]:
        stage_of: dict[str, int] = {}
        stages: dict[int, list[OnnxNode]] = {}
        for node in self._graph.nodes:
            stage = max((stage_of.get(name, 0) for name in node.reads), default=0)
            stage += stage % 2 != (node in self._reasons)
            stage_of |= dict.fromkeys(node.outputs, stage)
            stages.setdefault(stage, []).append(node)
        wanted = set(self._graph.outputs)
        for stage, nodes in stages.items():
            wanted |= {x for node in nodes for x in node.reads if stage_of.get(x) != stage}
        for _, nodes in sorted(stages.items()):
            yield self._piece(nodes, [x for node in nodes for x in node.outputs if x in wanted])

    def _reason(self, top: OnnxNode) -> str | None:
        for node in top.with_nested():
            # Some digits are not worth moving a whole branch or loop for.
            is_minor = node is not top and operators.has(node, Trait.DEPARTS_IN_DIGITS)
            if not is_minor and (cause := departure_of(node.proto, lambda: self.types)):
                return cause
        if not self._ort_loads(top):
            version = self._graph.opsets.get(top.domain)
            return f"ONNX Runtime has no kernel for it at version {version} with these types"
        return None

    def _ort_loads(self, node: OnnxNode) -> bool:
        known = self._known_opsets()
        for each in node.with_nested():
            opsets = (each.opset, known.get(each.domain, 0))
            if len({version_at(each.op_type, opset, each.domain) for opset in opsets}) > 1:
                return False
        if not all(name in self.types for name in node.reads):
            return True  # An input comes from an operator that only ONNX Runtime knows.
        outputs = list(filter(None, node.outputs))
        bare = onnx.NodeProto(op_type=node.op, attribute=node.proto.attribute)
        parts = (bare, *(self.types.get(name, onnx.TypeProto()) for name in node.inputs))
        key = b"\0".join(part.SerializeToString() for part in parts) + bytes(len(outputs))
        if key not in self._probes:
            self._probes[key] = _loads(self._cut([node], node.reads, outputs, known), self._options)
        return self._probes[key]

    def _keep_narrow_tensors_inside(self) -> None:
        graph = self._graph
        touching: dict[str, list[OnnxNode]] = {}
        for node in graph.nodes:
            for name in (*node.reads, *node.outputs):
                if name in self.types and is_narrow(self.types[name]):
                    touching.setdefault(name, []).append(node)
        crossing = [*(value.name for value in graph.inputs), *graph.outputs]
        crossing += [name for name, users in touching.items() if self._reasons.keys() & users]
        while crossing:
            name = crossing.pop()
            for node in () if name in graph.weights else touching.pop(name, ()):
                self._reasons.setdefault(node, "ONNX Runtime cannot take or give this element type")
                crossing += [*node.reads, *node.outputs]

    def _piece(self, nodes: Sequence[OnnxNode], outputs: Sequence[str]) -> GraphPiece:
        graph, reads = self._graph, read_from_outside([node.proto for node in nodes])
        reasons = dict.fromkeys(
            f"{node.op_type}: {self._reasons[node]}" for node in nodes if node in self._reasons
        )
        sizes = {name: len(graph.weights[name].raw_data) for name in reads if name in graph.weights}
        too_large = not reasons and sum(sizes.values()) > _MOST_INLINE_BYTES
        fed = {
            name: numpy_helper.to_array(graph.weights[name])
            for name, size in sizes.items()
            if too_large and size > _LARGE_BYTES and not is_narrow(self.types[name])
        }
        held = (sizes.keys() - fed.keys()) | graph.sparse_weights.keys()
        opsets = graph.opsets if reasons else self._known_opsets()
        model = self._cut(nodes, [name for name in reads if name not in held], outputs, opsets)
        for value in graph.proto.input if graph.model.ir_version > 3 else ():
            if value.name in sizes and value.name in held:  # A feed may replace it.
                model.graph.input.add(name=value.name, type=_without_sizes(self.types[value.name]))
        return GraphPiece(model, tuple(reasons), fed)

    def _cut(
        self,
        nodes: Sequence[OnnxNode],
        inputs: Sequence[str],
        outputs: Sequence[str],
        opsets: Mapping[str, int],
    ) -> onnx.ModelProto:
        types = {x: _without_sizes(self.types[x]) if x in self.types else None for x in inputs}
        model = self._graph.cut([node.proto for node in nodes], types, outputs, "piece")
        model.ir_version = min(model.ir_version, _newest_ir())
        for entry in model.opset_import:
            entry.version = opsets[entry.domain]
        return model

    def _known_opsets(self) -> dict[str, int]:
        """A newer import than ONNX Runtime knows means the same for every unchanged operator."""
        return {
            domain: _newest_opset(domain, version) for domain, version in self._graph.opsets.items()
        }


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
