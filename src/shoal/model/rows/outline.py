"""A copy of a model that is easy to reason about: flat, in order, and without its weights.

Shapes that the file declares inside the graph are left out, since nothing enforces them.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx
import onnx.inliner
from onnx import GraphProto, NodeProto, TensorProto, helper

from shoal.model.graph import opsets
from shoal.model.graph.value_types import stub_if_large, weightless
from shoal.model.graph.view import in_order
from shoal.model.reading import proto


class Unproven(Exception):
    """A proof fails. Its text is the reason."""


class Body(NamedTuple):
    """What a subgraph's inputs and outputs are called in its copy."""

    inputs: list[str]
    outputs: list[str]


class Outline:
    """Ahead of each If, Loop and Scan stands a copy of its subgraphs: one branch or one turn.

    `bodies` has them by the node's outputs and attribute. `states` are the values that stand for
    what a loop carries at the start of any turn.
    """

    def __init__(self, model: onnx.ModelProto, inputs: Iterable[onnx.ValueInfoProto]) -> None:
        self.bodies: dict[tuple[tuple[str, ...], str], Body] = {}
        self.states: set[str] = set()
        self._numbers = itertools.count()
        self.model = weightless(model)
        graph = self.model.graph
        del graph.input[:], graph.output[:]
        graph.input.extend(inputs)
        graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in model.graph.output)
        opsets.normalise(self.model)
        if model.functions:
            try:
                self.model = onnx.inliner.inline_local_functions(self.model)
            except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
                raise Unproven(f"the model's functions cannot be inlined: {error}") from error
        graph = self.model.graph
        nodes = list(graph.node)
        flat = list(self._flatten(list(_past_tokenizers(nodes))))
        if len(flat) > len(nodes) or any(a is not b for a, b in zip(flat, nodes, strict=True)):
            del graph.node[:]
            graph.node.extend(flat)
        del graph.value_info[:]
        for nested in proto.all_graphs(self.model)[1:]:
            del nested.value_info[:]
            for value in (*nested.input, *nested.output):
                if value.type.HasField("tensor_type"):
                    value.type.tensor_type.ClearField("shape")

    def _add_input(self, name: str, element: int, shape: Sequence[int]) -> None:
        self.model.graph.input.append(helper.make_tensor_value_info(name, element, shape))

    def _flatten(self, nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
        if (ordered := in_order(nodes)) is None:
            raise Unproven("the graph has a cycle")
        for node in ordered:
            is_control = not node.domain and node.op_type in ("If", "Loop", "Scan")
            for attribute in node.attribute if is_control else ():
                if attribute.HasField("g"):
                    body = copy.deepcopy(attribute.g)
                    suffix = f" (copy {next(self._numbers)})"
                    proto.rename(body, {x: x + suffix for x in proto.names_defined(body)})
                    names = ([value.name for value in side] for side in (body.input, body.output))
                    self.bodies[tuple(node.output), attribute.name] = Body(*names)
                    self.model.graph.initializer.extend(map(stub_if_large, body.initializer))
                    self.model.graph.sparse_initializer.extend(body.sparse_initializer)
                    yield from self._enter(node, body)
                    yield from self._flatten(body.node)
            yield node

    def _enter(self, node: NodeProto, body: GraphProto) -> Iterator[NodeProto]:
        """Nodes that make a body's inputs, with their shapes but with unknown contents."""
        pairs = list(zip(node.input, body.input, strict=False))
        settings = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Loop":
            for value, element in zip(
                body.input, (TensorProto.INT64, TensorProto.BOOL), strict=False
            ):
                self._add_input(value.name, element, [1] * len(value.type.tensor_type.shape.dim))
            pairs = pairs[2:]
        elif "num_scan_inputs" in settings:
            carried, turn = (
                len(pairs) - settings["num_scan_inputs"].i,
                f"turn {next(self._numbers)}",
            )
            self._add_input(turn, TensorProto.INT64, [])
            axes = iter(settings["scan_input_axes"].ints if "scan_input_axes" in settings else ())
            for outer, inner in pairs[carried:]:
                yield helper.make_node("Gather", [outer, turn], [inner.name], axis=next(axes, 0))
            pairs = pairs[:carried]
        for outer, inner in pairs:
            # A loop that hands its state on is the one node that does this for every type.
            own = [onnx.ValueInfoProto(name=f"{inner.name} {n}") for n in range(3)]
            same = helper.make_graph([], "state", own, own[1:])
            self.states.add(inner.name)
            yield helper.make_node("Loop", ["", "", outer], [inner.name], node.name, body=same)


def _past_tokenizers(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """Count terms as if in the texts themselves, as scikit-learn's vectorizers mean to.

    The Tokenizer between pads each row to the longest in the batch, but its filler is no term.
    """
    makers = {(node.op_type, name): node for node in nodes for name in node.output}
    for node in nodes:
        flat = makers.get(("Flatten", _first(node))) if node.op_type == "TfIdfVectorizer" else None
        words = flat and makers.get(("Tokenizer", _first(flat)))
        if flat and words and words.domain == "com.microsoft":
            given = {a.name: a for each in (node, flat, words) for a in each.attribute}
            absent = onnx.AttributeProto(i=1)
            is_term = given.get("pad_value", absent).s in given.get("pool_strings", absent).strings
            if given.get("axis", absent).i == 1 and not is_term:
                node.input[0] = f"texts of {node.output}"
                yield helper.make_node("Flatten", words.input[:1], node.input[:1], flat.name)
        yield node


def _first(node: NodeProto) -> str:
    return next(iter(node.input), "")
