"""Writes one member's graph: the model's nodes on its own parts, with exchanges between them.

A whole value keeps its name and its contents. That includes shapes, so Shape gives the whole size
of a value that is cut, and whatever needs the size of a part is given it anew.
"""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.model import types
from shoal.model.graph.nodes import set_attribute
from shoal.model.graph.view import OnnxNode
from shoal.model.inference.facts import Fact, is_small
from shoal.model.reading.proto import names_read
from shoal.model.shards.cuts import Cut, Owned, Partial, Sharding, Spread
from shoal.sharding.split.annotations import owned_by
from shoal.sharding.split.derivation import Placements
from shoal.sharding.split.graph import UnsplitGraph
from shoal.sharding.split.member_graph import MemberGraph
from shoal.sharding.split.pieces import in_pieces, segment_bytes
from shoal.sharding.split.program import Exchange


def rewrite(graph: UnsplitGraph, placements: Placements, rank: int, members: int) -> MemberGraph:
    """The graphs of all ranks have the same exchanges."""
    own = MemberGraph(graph, rank, segment_bytes(graph.weight_bytes, members))
    writer = _Writer(own)
    for i, node in enumerate(graph.nodes):
        if node.op == "Shape":
            writer.measure(node)
        elif node.op == "Div" and (dims := _known_sizes(graph, node.outputs[0])):
            # The planner cannot divide by a size, as exporters do to undo a product.
            places = np.arange(len(dims)).reshape(graph.shape(node.outputs[0]) or ())
            own.add("Gather", own.vector(dims), places, into=node.outputs[0])
        elif graph.is_random(node):  # Every member must see the same draw.
            writer.place(node, owned_by(node, 0))
        else:
            writer.place(node, placements.get(i))
    for name in graph.outputs:
        writer.form(name, None)
    return own


class _Writer:
    def __init__(self, own: MemberGraph) -> None:
        self._own, self._graph, self._rank = own, own.unsplit, own.rank
        self._spreads: dict[str, Spread] = {}
        self._forms: dict[tuple[str, Spread], str] = {}

    def place(self, node: OnnxNode, placement: Sharding | None) -> None:
        graph, own = self._graph, self._own
        repeats = all(map(own.is_repeated, node.reads)) and not graph.is_random(node)
        repeats &= all(x in graph.constants or is_small(graph.shape(x)) for x in node.outputs)
        if placement is None or (repeats and placement.owner is not None):
            placement = Sharding((None,) * len(node.inputs), (None,) * len(node.outputs))
        new = deepcopy(node.proto)
        new.ClearField("device_configurations")
        home = None if placement.owner is None else Owned(placement.owner)
        for place, (name, cut) in enumerate(zip(node.inputs, placement.takes, strict=True)):
            is_at_home = home is not None and self._spreads.get(name) == home
            new.input[place] = name and self.form(name, home if is_at_home else cut)
        for name in names_read(onnx.NodeProto(attribute=node.proto.attribute)):
            self.form(name, None)
        for place, (name, spread) in enumerate(zip(node.outputs, placement.gives, strict=True)):
            if name and spread:
                self._spreads[name], new.output[place] = spread, self._name_form(name, spread)
        if isinstance(spread := placement.gives[0], Cut):
            self._resize(node, new, spread)
        elif isinstance(spread, Partial) and node.op_type == "Gather":
            new = self._lookup_in_own_rows(node, new, spread.over)
        elif isinstance(spread, Partial) and node.op_type == "Gemm" and self._rank:
            set_attribute(new, "beta", 0.0)  # The bias is added once.
        is_constant = all(name in graph.constants for name in node.outputs) and not home
        own.append(in_pieces(own, new, placement), repeats or is_constant)

    def measure(self, node: OnnxNode) -> None:
        """From the model's inputs where possible, so that each segment can work it out alone."""
        graph, own, name = self._graph, self._own, node.inputs[0]
        shape, spread = graph.shape(name), self._spreads.get(name)
        is_known = shape is not None and all(map(graph.is_polynomial, shape))
        if shape is None or not (is_known or isinstance(spread, Cut)):
            self.place(node, owned_by(node, spread.rank) if isinstance(spread, Owned) else None)
            return
        seen = "" if is_known else own.add("Shape", self.form(name, spread))
        axes = range(len(shape))[node.get("start") : node.get("end")]
        dims = [shape[i] if graph.is_polynomial(shape[i]) else own.element(seen, i) for i in axes]
        own.add("Identity", own.vector(dims), into=node.outputs[0])

    def form(self, name: str, wanted: Spread) -> str:
        """The name of a value in the form that is wanted, which is made if need be."""
        spread, steps = self._spreads.get(name), self._own.steps
        if (name, wanted) in self._forms or (spread is None and wanted is None):
            return self._forms.get((name, wanted), name)
        if isinstance(wanted, Cut):
            self._cut(self.form(name, None), self._name_form(name, wanted), wanted)
            return self._forms[name, wanted]
        if not self._graph.is_numeric(name):
            raise self._graph.refusal(f"{name!r} would pass between members, but holds no numbers")
        source, self._forms[name, None] = self._forms[name, spread], name
        if isinstance(spread, Owned):
            steps.append(Exchange("send", source, name, root=spread.rank))
        elif isinstance(spread, Partial):
            steps.append(Exchange("sum", source, name, spread.over))
        else:
            steps.append(Exchange("join", source, name, spread))
        return name

    def _resize(self, node: OnnxNode, new: onnx.NodeProto, cut: Cut) -> None:
        """Correct the sizes that a node is told."""
        graph, own = self._graph, self._own
        shape = own.fact(new.output[0]).shape or ()
        if node.op_type in ("Reshape", "Expand"):
            (length,) = graph.shape(node.inputs[1]) or (None,)
            # Expand may be told fewer sizes than its result has.
            untold = len(shape) - length if isinstance(length, int) else 0
            told = [
                1 if axis < untold else own.element(new.input[1], axis - len(shape))
                for axis in range(len(shape))
            ]
            pairs = zip(shape, told, strict=True)
            new.input[1] = own.vector([x if graph.is_polynomial(x) else y for x, y in pairs])
        elif node.op_type == "Split" and node.get("axis", 0) % len(shape) == cut.axis:
            lengths = [(own.fact(name).shape or ())[cut.axis] for name in new.output]
            set_attribute(new, "num_outputs", None)
            if graph.opset < 13:
                set_attribute(new, "split", lengths)
            else:
                new.input[1:] = [own.vector(lengths)]
        elif node.op_type == "Attention":
            for name in ("q_num_heads", "kv_num_heads"):
                if heads := node.get(name):
                    set_attribute(new, name, heads // cut.units * cut.own_units(self._rank))

    def _lookup_in_own_rows(self, node: OnnxNode, new: onnx.NodeProto, cut: Cut) -> onnx.NodeProto:
        """The indices first go through tables of full length, which check their range."""
        own, (table, indices) = self._own, new.input
        rows, *rest = self._graph.shape(node.inputs[0]) or ()
        held, kind = replace(cut, axis=0).take(np.arange(rows), self._rank), own.fact(table).type
        places, is_held = np.zeros(rows, np.int32), np.zeros((rows, *[1] * len(rest)), bool)
        places[held], is_held[held] = np.arange(len(held)), True
        place = own.add("Gather", places, indices, into=own.declare(Fact(None, "tensor(int32)")))
        row = own.add("Gather", table, place, into=own.declare(Fact(None, kind)))
        found = own.add("Gather", is_held, indices, into=own.declare(Fact(None, "tensor(bool)")))
        zero = own.constant(np.zeros((), helper.tensor_dtype_to_np_dtype(types.element_of(kind))))
        return helper.make_node("Where", [found, row, zero], new.output, node.proto.name)

    def _cut(self, whole: str, part: str, cut: Cut) -> None:
        size, (span, *others) = (self._graph.shape(whole) or ())[cut.axis], cut.spans(self._rank)
        if whole in self._graph.weights:
            self._own.weights[part] = whole, cut
        elif others or size != cut.period:
            self._own.steps.append(Exchange("take", whole, part, cut))
        else:
            self._own.slice(whole, span.start, span.stop, cut.axis, into=part)

    def _name_form(self, name: str, spread: Spread) -> str:
        fact = self._graph.fact(name)
        shape = fact.shape
        if isinstance(spread, Cut) and shape:
            own = sizes.fraction(shape[spread.axis], spread.units) * spread.own_units(self._rank)
            shape = (*shape[: spread.axis], own, *shape[spread.axis + 1 :])
        form = self._forms[name, spread] = self._own.declare(Fact(shape, fact.type), name)
        return form


def _known_sizes(graph: UnsplitGraph, name: str) -> list[Size]:
    fact = graph.fact(name)
    if fact.contents is None or fact.contents.ndim > 1 or fact.type != "tensor(int64)":
        return []
    dims = list(fact.contents.flat)
    return dims if all(x is not None and graph.is_polynomial(x) for x in dims) else []
