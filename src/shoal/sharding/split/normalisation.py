"""Other spellings of the same graph, for which the rules are simpler."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal.model.graph.opsets import imports
from shoal.model.inference.facts import Fact

_FIRST_WITH_LENGTHS_AS_INPUT = 13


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


def slices_as_splits(model: onnx.ModelProto, facts: Mapping[str, Fact]) -> onnx.GraphProto:
    """Its graph, with a Split for slices that take all of a last axis apart, as `chunk` does."""
    whole = model.graph
    graph = onnx.GraphProto(input=whole.input, output=whole.output, initializer=whole.initializer)
    groups: dict[str, list[tuple[range, onnx.NodeProto]]] = {}
    for node in whole.node:
        if span := _span_on_last_axis(node, facts):
            groups.setdefault(node.input[0], []).append((span, node))
        else:
            graph.node.append(node)
    for name, group in groups.items():
        spans, nodes = zip(*sorted(group, key=lambda each: each[0].start), strict=True)
        shape = facts[name].shape or ()
        starts = [*(span.start for span in spans), shape[-1]]
        if starts != [0, *(span.stop for span in spans)]:
            graph.node.extend(nodes)
            continue
        lengths, outputs = list(map(len, spans)), [node.output[0] for node in nodes]
        split = helper.make_node("Split", [name], outputs, axis=len(shape) - 1)
        if imports(model)[""] < _FIRST_WITH_LENGTHS_AS_INPUT:
            split.attribute.append(helper.make_attribute("split", lengths))
        else:
            weight = numpy_helper.from_array(np.array(lengths, np.int64), f"{outputs[0]}#lengths")
            graph.initializer.append(weight)
            split.input.append(weight.name)
        graph.node.append(split)
    return graph


def _span_on_last_axis(node: onnx.NodeProto, facts: Mapping[str, Fact]) -> range | None:
    if node.op_type != "Slice" or node.domain or node.device_configurations:
        return None
    shape = facts.get(node.input[0], Fact()).shape or ()
    if len(shape) < 2 or not isinstance(shape[-1], int):
        return None
    match [facts.get(name, Fact()).integers() for name in node.input[1:]]:
        case [[start], [stop], [axis]] | [[start], [stop], [axis], [1]]:
            return range(shape[-1])[start:stop] if axis in (-1, len(shape) - 1) else None
    return None
