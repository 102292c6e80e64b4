"""Other spellings of the same graph, for which the rules are simpler."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal.model.inference.facts import Fact

_FIRST_WITH_LENGTHS_AS_INPUT = 13


class _ShapedModel(Protocol):
    """A model whose shapes and small integer values have been inferred."""

    model: onnx.ModelProto
    opset: int
    weights: dict[str, onnx.TensorProto]

    def shape(self, name: str) -> Sequence[object] | None: ...

    def fact(self, name: str) -> Fact: ...


def constants_as_weights(model: onnx.ModelProto) -> None:
    model.ir_version = max(4, model.ir_version)
    nodes = model.graph.node
    for i in reversed(range(len(nodes))):
        node = nodes[i]
        is_constant = node.op_type == "Constant" and not node.domain and len(node.output) == 1
        if is_constant and [each.name for each in node.attribute] == ["value"]:
            node.attribute[0].t.name = node.output[0]
            model.graph.initializer.append(node.attribute[0].t)
            del nodes[i]


def slices_as_splits(graph: _ShapedModel) -> Iterator[onnx.NodeProto]:
    """The nodes, with a Split for slices that take all of a last axis apart, as `chunk` does."""
    groups: dict[str, list[tuple[range, onnx.NodeProto]]] = {}
    for node in graph.model.graph.node:
        if span := _span_on_last_axis(graph, node):
            groups.setdefault(node.input[0], []).append((span, node))
        else:
            yield node
    for name, group in groups.items():
        spans, nodes = zip(*sorted(group, key=lambda each: each[0].start), strict=True)
        starts = [*(span.start for span in spans), (graph.shape(name) or ())[-1]]
        if starts != [0, *(span.stop for span in spans)]:
            yield from nodes
            continue
        lengths, outputs = list(map(len, spans)), [node.output[0] for node in nodes]
        axis = len(graph.shape(name) or ()) - 1
        if graph.opset < _FIRST_WITH_LENGTHS_AS_INPUT:
            yield helper.make_node("Split", [name], outputs, axis=axis, split=lengths)
        else:
            weight = numpy_helper.from_array(np.array(lengths, np.int64), f"{outputs[0]}#lengths")
            graph.weights[weight.name] = weight
            yield helper.make_node("Split", [name, weight.name], outputs, axis=axis)


def _span_on_last_axis(graph: _ShapedModel, node: onnx.NodeProto) -> range | None:
    if node.op_type != "Slice" or node.domain or node.device_configurations:
        return None
    shape = graph.shape(node.input[0]) or ()
    if len(shape) < 2 or not isinstance(shape[-1], int):
        return None
    match [graph.fact(name).integers() for name in node.input[1:]]:
        case [[start], [stop], [axis]] | [[start], [stop], [axis], [1]]:
            return range(shape[-1])[start:stop] if axis in (-1, len(shape) - 1) else None
    return None
