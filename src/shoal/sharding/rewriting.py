"""Writes one member's graph: the model's nodes on its own parts, with exchanges between them.

A whole value keeps its name and its contents. That includes shapes, so Shape gives the whole size
of a value that is cut, and whatever needs the size of a part is given it anew.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal.model import types
from shoal.model.inference import sizes
from shoal.model.inference.expressions import terms_of
from shoal.model.inference.facts import Fact, is_small
from shoal.model.inference.sizes import Size
from shoal.model.proto import names_read
from shoal.sharding.annotations import owned_by
from shoal.sharding.cuts import Cut, Owned, Partial, Placement, Spread
from shoal.sharding.derivation import Placements
from shoal.sharding.graph import Graph, attribute, is_operator
from shoal.sharding.program import Exchange


@dataclass(frozen=True)
class Node:
    """A node that `repeats` follows from weights and sizes, and runs wherever it is needed."""

    proto: onnx.NodeProto
    reads: list[str]
    repeats: bool


class Rewriting:
    """The `steps` of all ranks differ only in sizes, so they have the same exchanges.

    `weights` are the model's weights and their cuts, by their names here. `constants` are new.
    """

    def __init__(self, graph: Graph, placements: Placements, rank: int) -> None:
        self.graph, self.rank = graph, rank
        self.steps: list[Node | Exchange] = []
        self.weights: dict[str, tuple[str, Cut | None]] = {x: (x, None) for x in graph.weights}
        self.constants: dict[str, onnx.TensorProto] = {}
        self._facts: dict[str, Fact] = {}
        self._spreads: dict[str, Spread] = {}
        self._forms: dict[tuple[str, Spread], str] = {}
        self._sizes: dict[Size, str] = {}
        self._repeated = set(graph.weights)
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        for i, node in enumerate(graph.nodes):
            if is_operator(node, "Shape"):
                self._shape(node)
            elif is_operator(node, "Div") and (dims := self._known_sizes(node.output[0])):
                self._quotient(node.output[0], dims)
            elif graph.is_random(node):  # Every member must see the same draw.
                self._place(node, owned_by(node, 0))
            else:
                self._place(node, placements.get(i))
        for name in graph.outputs:
            self._form(name, None)

    def fact(self, name: str) -> Fact:
        return self._facts.get(name) or self.graph.fact(name)

    def vector(self, dims: Sequence[Size | str]) -> str:
        """A tensor of sizes. Each is a polynomial, or the name of a tensor of one element."""
        if all(isinstance(dim, int) for dim in dims):
            return self._constant(np.array(dims, np.int64))
        parts = [dim if isinstance(dim, str) else self._size(dim) for dim in dims]
        return self._add("Concat", *parts, axis=0)

    def _place(self, node: onnx.NodeProto, placement: Placement | None) -> None:
        reads = names_read(node)
        repeats = self._repeated.issuperset(reads) and not self.graph.is_random(node)
        repeats &= all(
            x in self.graph.constants or is_small(self.graph.shape(x)) for x in node.output
        )
        if placement is None or (repeats and placement.owner is not None):
            placement = Placement((None,) * len(node.input), (None,) * len(node.output))
        own = onnx.NodeProto()
        own.CopyFrom(node)
        own.ClearField("device_configurations")
        home = None if placement.owner is None else Owned(placement.owner)
        for place, (name, cut) in enumerate(zip(node.input, placement.takes, strict=True)):
            is_at_home = home is not None and self._spreads.get(name) == home
            own.input[place] = name and self._form(name, home if is_at_home else cut)
        for name in names_read(onnx.NodeProto(attribute=node.attribute)):
            self._form(name, None)
        for place, (name, spread) in enumerate(zip(node.output, placement.gives, strict=True)):
            if name and spread:
                self._spreads[name], own.output[place] = spread, self._name_form(name, spread)
        if isinstance(spread := placement.gives[0], Cut):
            self._resize(node, own, spread)
        elif isinstance(spread, Partial) and node.op_type == "Gather":
            own = self._lookup_in_own_rows(node, own, spread.over)
        elif isinstance(spread, Partial) and node.op_type == "Gemm" and self.rank:
            _set(own, "beta", 0.0)  # The bias is added once.
        self._append(own, repeats)

    def _resize(self, node: onnx.NodeProto, own: onnx.NodeProto, cut: Cut) -> None:
        """Correct the sizes that a node is told."""
        shape = self.fact(own.output[0]).shape or ()
        if node.op_type in ("Reshape", "Expand"):
            (length,) = self.graph.shape(node.input[1]) or (len(shape),)
            dims = []
            for axis, dim in enumerate(shape):
                is_stated = self.graph.is_polynomial(dim)
                if not is_stated and isinstance(length, int) and axis < len(shape) - length:
                    dim, is_stated = 1, True
                dims.append(dim if is_stated else self._element(own.input[1], axis - len(shape)))
            own.input[1] = self.vector(dims)
        elif node.op_type == "Split" and attribute(node, "axis", 0) % len(shape) == cut.axis:
            lengths = [(self.fact(name).shape or ())[cut.axis] for name in own.output]
            _set(own, "num_outputs", None)
            if self.graph.opset < 13:
                _set(own, "split", lengths)
            else:
                own.input[1:] = [self.vector(lengths)]
        elif node.op_type == "Attention":
            for name in ("q_num_heads", "kv_num_heads"):
                if heads := attribute(node, name):
                    _set(own, name, heads // cut.units * cut.own_units(self.rank))

    def _lookup_in_own_rows(
        self, node: onnx.NodeProto, own: onnx.NodeProto, cut: Cut
    ) -> onnx.NodeProto:
        """The indices first go through tables of full length, which check their range."""
        table, indices = own.input
        rows, *rest = self.graph.shape(node.input[0]) or ()
        held = replace(cut, axis=0).take(np.arange(rows), self.rank)
        places, is_held = np.zeros(rows, np.int32), np.zeros((rows, *[1] * len(rest)), bool)
        places[held], is_held[held] = np.arange(len(held)), True
        place, found = (
            self._add("Gather", self._constant(x), indices, repeats=False)
            for x in (places, is_held)
        )
        dtype = helper.tensor_dtype_to_np_dtype(types.element_of(self.fact(table).type))
        row = self._add("Gather", table, place, repeats=False)
        zero = self._constant(np.zeros((), dtype))
        return helper.make_node("Where", [found, row, zero], own.output, node.name)

    def _shape(self, node: onnx.NodeProto) -> None:
        """From the model's inputs where possible, so that each segment can work it out alone."""
        name, shape = node.input[0], self.graph.shape(node.input[0])
        spread = self._spreads.get(name)
        is_known = shape is not None and all(map(self.graph.is_polynomial, shape))
        if shape is None or not (is_known or isinstance(spread, Cut)):
            self._place(node, owned_by(node, spread.rank) if isinstance(spread, Owned) else None)
            return
        seen = "" if is_known else self._add("Shape", self._form(name, spread), repeats=False)
        axes = range(len(shape))[attribute(node, "start") : attribute(node, "end")]
        dims = [
            shape[axis] if self.graph.is_polynomial(shape[axis]) else self._element(seen, axis)
            for axis in axes
        ]
        self._append(helper.make_node("Identity", [self.vector(dims)], node.output), True)

    def _known_sizes(self, name: str) -> list[Size]:
        fact = self.graph.fact(name)
        if fact.contents is None or fact.contents.ndim > 1 or fact.type != "tensor(int64)":
            return []
        dims = list(fact.contents.flat)
        return dims if all(x is not None and self.graph.is_polynomial(x) for x in dims) else []

    def _quotient(self, name: str, dims: list[Size]) -> None:
        """The planner cannot divide by a size, as exporters do to undo a product."""
        places = np.arange(len(dims)).reshape(self.graph.shape(name) or ())
        inputs = [self.vector(dims), self._constant(places)]
        self._append(helper.make_node("Gather", inputs, [name]), True)

    def _form(self, name: str, wanted: Spread) -> str:
        """The name of a value in the form that is wanted, which is made if need be."""
        spread = self._spreads.get(name)
        if (name, wanted) in self._forms or (spread is None and wanted is None):
            return self._forms.get((name, wanted), name)
        if isinstance(wanted, Cut):
            self._cut(self._form(name, None), self._name_form(name, wanted), wanted)
            return self._forms[name, wanted]
        if not self.graph.is_numeric(name):
            raise self.graph.refusal(f"{name!r} would pass between members, but holds no numbers")
        source, self._forms[name, None] = self._forms[name, spread], name
        if isinstance(spread, Owned):
            self.steps.append(Exchange("send", source, name, root=spread.rank))
        elif isinstance(spread, Partial):
            self.steps.append(Exchange("sum", source, name, spread.over))
        else:
            self.steps.append(Exchange("join", source, name, spread))
        return name

    def _cut(self, whole: str, part: str, cut: Cut) -> None:
        size, (span, *others) = (self.graph.shape(whole) or ())[cut.axis], cut.spans(self.rank)
        if whole in self.graph.weights:
            self.weights[part] = whole, cut
            self._repeated.add(part)
        elif others or size != cut.period:
            self.steps.append(Exchange("take", whole, part, cut))
        else:
            bounds: dict[str, Any] = {
                "starts": [span.start],
                "ends": [span.stop],
                "axes": [cut.axis],
            }
            node = helper.make_node("Slice", [whole], [part], **bounds)
            if self.graph.opset >= 10:
                node = helper.make_node(
                    "Slice", [whole, *map(self.vector, bounds.values())], [part]
                )
            self._append(node, True)

    def _name_form(self, name: str, spread: Spread) -> str:
        form = self._forms[name, spread] = self._fresh(name)
        fact = self.graph.fact(name)
        shape = fact.shape
        if isinstance(spread, Cut) and shape:
            own = sizes.fraction(shape[spread.axis], spread.units) * spread.own_units(self.rank)
            shape = (*shape[: spread.axis], own, *shape[spread.axis + 1 :])
        self._facts[form] = Fact(shape, fact.type)
        return form

    def _size(self, size: Size) -> str:
        if size not in self._sizes:
            terms = []
            for monomial, factor in terms_of(size):
                places = (self.graph.symbols[atom.args[0]] for atom in monomial)
                factors = [self._element(self._add("Shape", name), axis) for name, axis in places]
                factors += [self.vector([factor])] if factor != 1 or not factors else []
                terms.append(reduce(lambda a, b: self._add("Mul", a, b), factors))
            self._sizes[size] = reduce(lambda a, b: self._add("Add", a, b), terms)
        return self._sizes[size]

    def _element(self, vector: str, place: int) -> str:
        return self._add("Gather", vector, self.vector([place]))

    def _constant(self, array: np.ndarray[Any, Any]) -> str:
        name = self._fresh("#constant")
        self.constants[name] = numpy_helper.from_array(array, name)
        self._repeated.add(name)
        return name

    def _add(self, op_type: str, *inputs: str, repeats: bool = True, **attributes: Any) -> str:
        name = self._fresh(f"#{op_type}")
        self._append(helper.make_node(op_type, inputs, [name], **attributes), repeats)
        # Only sizes can be needed in another segment than the one that makes them.
        self._facts[name] = Fact(None, "tensor(int64)")
        return name

    def _append(self, node: onnx.NodeProto, may_repeat: bool) -> None:
        reads = names_read(node)
        measures_input = is_operator(node, "Shape") and reads[0] in self.graph.inputs
        repeats = measures_input or (may_repeat and self._repeated.issuperset(reads))
        self._repeated.update(node.output if repeats else ())
        self.steps.append(Node(node, reads, repeats))

    def _fresh(self, stem: str) -> str:
        """Numbered by stem, so that a value's parts are named alike on every member."""
        names = (f"{stem}#{number}" for number in self._numbers[stem])
        taken = (self.graph.producer, self.graph.weights, self.graph.inputs)
        return next(name for name in names if not any(name in each for each in taken))


def _set(node: onnx.NodeProto, name: str, value: Any) -> None:
    kept = [each for each in node.attribute if each.name != name]
    kept += [] if value is None else [helper.make_attribute(name, value)]
    node.ClearField("attribute")
    node.attribute.extend(kept)
