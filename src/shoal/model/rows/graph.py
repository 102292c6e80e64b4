"""A model as the proofs see it: with symbols of its own, and with shapes inferred afresh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from shoal.base import sizes
from shoal.base.sizes import Atom, Dim, Polynomial, Shape, atoms_in
from shoal.model.graph.nodes import fed_inputs, numbers_in
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.inference.dimensions import is_known
from shoal.model.inference.values import Analysis
from shoal.model.rows.outline import Body, Outline, Unproven
from shoal.model.types import size_of

_BATCH, _LENGTH = "B", "L"
# Enough for a causal mask of 2,048 positions.
_MOST_READ = 1 << 22


class NoRule(Exception):
    """Nothing is known of this use of an operator. Its text completes "the node ..."."""

    def __init__(self, why: str = "has no rule for this use") -> None:
        super().__init__(why)


class FlatGraph(OnnxGraph):
    """`batched` are the inputs with rows on axis 0, and `padded` those with tokens on axis 1."""

    nodes: Sequence[FlatNode]

    def __init__(self, model: onnx.ModelProto, analyse: Callable[[OnnxGraph], Analysis]) -> None:
        inputs = fed_inputs(model.graph)
        declared = {value.name: _declared(value) for value in inputs}
        batch, self.batched = _batch(declared)
        length, self.padded, self.masks = _sequence(inputs, declared)
        shapes = _own_symbols(declared, batch, self.batched, length, self.padded)
        self.batch = sizes.symbol(_BATCH, low=1) if batch is None else batch
        self.length = sizes.symbol(_LENGTH, low=1) if length is None else length

        outline = Outline(
            model,
            (
                helper.make_tensor_value_info(v.name, v.type.tensor_type.elem_type, shapes[v.name])
                for v in inputs
            ),
        )
        super().__init__(outline.model)
        self.bodies, self.states = outline.bodies, outline.states
        self._inferred = analyse(self).values
        self._shapes: dict[str, Shape | None] = {}
        self.weights |= {tensor.name: tensor for tensor in model.graph.initializer}
        self.sources = [*self.weights, *self.sparse_weights, *(value.name for value in self.inputs)]

    def _node(self, proto: onnx.NodeProto, position: int) -> FlatNode:
        return FlatNode(proto, position, self)

    def shape(self, name: str) -> Shape | None:
        if name not in self._shapes:
            value = self._inferred.get(name)
            self._shapes[name] = None if value is None else _sizes(value.shape)
        return self._shapes[name]

    def assume_shape(self, name: str, shape: Shape) -> None:
        self._shapes[name] = shape

    def element(self, name: str) -> str:
        """The type of a tensor's elements, such as "float", or "" if that is not known."""
        kind = self._inferred[name].type if name in self._inferred else ""
        return kind[len("tensor(") : -1] if kind.startswith("tensor(") else ""

    def contents(self, name: str) -> Shape | None:
        """The elements of a small integer tensor, if shape arithmetic knows them all."""
        value = self._inferred.get(name)
        found = _sizes(value.contents) if value else None
        return found if found is not None and all(map(is_comparable, found)) else None

    def truth(self, name: str) -> bool | None:
        """A condition that holds, or fails, whatever the inputs are."""
        node = self.value(name).node
        if node and node.op == "Cast" and node.inputs:
            node = self.value(name := node.inputs[0]).node
        if (array := self.array(name)) is not None and array.size == 1:
            return bool(array.item())
        # PyTorch asks whether an axis has size 1 before it squeezes it.
        match list(map(self.contents, node.inputs)) if node and node.op == "Equal" else None:
            case [[int(one)], [int(other)]]:
                return one == other
        return None

    def is_constant(self, name: str) -> bool:
        return name in self.weights or self.value(name).tensor is not None

    def array(self, name: str) -> NDArray[Any] | None:
        """A constant's elements, unless they are too many or lie in another file."""
        tensor = self.weights.get(name) or self.value(name).tensor
        return numbers_in(tensor) if tensor and math.prod(tensor.dims) <= _MOST_READ else None


class FlatNode(OnnxNode):
    """What a rule may ask. Whatever is not known raises `NoRule`."""

    def __init__(self, proto: onnx.NodeProto, position: int, graph: FlatGraph) -> None:
        super().__init__(proto, position)
        self.graph = graph

    @property
    def version(self) -> int:
        return self.opset or 1

    def __str__(self) -> str:
        output = next(filter(None, self.outputs), "")
        name = repr(self.proto.name) if self.proto.name else f"that makes {output!r}"
        return f"the {self.proto.op_type} node {name}"

    def body(self, attribute: str) -> Body:
        return self.graph.bodies[tuple(self.outputs), attribute]

    def shape(self, which: int | str) -> Shape:
        """The shape of an input by its place, or of any value by its name."""
        name = self.inputs[which] if isinstance(which, int) else which
        shape = self.graph.shape(name)
        if shape is None:
            raise NoRule(f"has a value of unknown rank, {name!r}")
        return shape

    def axis(self, axis: int, place: int = 0) -> int:
        """An axis of an input, counted from the front."""
        rank = len(self.shape(place))
        if not -rank <= axis < rank:
            raise NoRule(f"names axis {axis} of a value of rank {rank}")
        return axis % rank

    def sizes(self, place: int, attribute: str = "") -> Shape | None:
        """An integer argument, from its input or else its attribute. None if it is left out."""
        if not self.has(place):
            value = self.get(attribute)
            return None if value is None else tuple(np.ravel(value).tolist())
        contents = self.graph.contents(self.inputs[place])
        if contents is None:
            raise NoRule(f"takes {self.inputs[place]!r}, which is known only when it runs")
        return contents

    def numbers(self, place: int, attribute: str = "") -> list[int] | None:
        found = self.sizes(place, attribute)
        if found is None:
            return None
        numbers = [size for size in found if not isinstance(size, Polynomial)]
        if len(numbers) < len(found):
            raise NoRule(f"takes {self.inputs[place]!r}, which changes with the inputs' sizes")
        return numbers


Declared = list[int | str | None]


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if not value.type.tensor_type.HasField("shape"):
        raise Unproven(f"the input {value.name!r} is not a tensor of known rank")
    return [size_of(dim) or None for dim in value.type.tensor_type.shape.dim]


def _batch(declared: dict[str, Declared]) -> tuple[int | None, list[str]]:
    """The batch size if it is fixed, and the inputs that have it."""
    firsts = {name: shape[0] for name, shape in declared.items() if shape}
    if set(firsts.values()) != {1}:  # Beside a batch, an input of one row is for all rows.
        firsts = {name: size for name, size in firsts.items() if size != 1}
    fixed = sorted({size for size in firsts.values() if isinstance(size, int)})
    if len(fixed) > 1:
        raise Unproven(f"the inputs' first axes differ in size: {fixed[0]} and {fixed[1]}")
    return next(iter(fixed), None), list(firsts)


def _sequence(
    inputs: list[onnx.ValueInfoProto], declared: dict[str, Declared]
) -> tuple[int | None, list[str], list[str]]:
    """The length if it is fixed, the inputs that have it, and the masks among them."""
    matrices = [value for value in inputs if len(declared[value.name]) == 2]
    masks = [value.name for value in matrices if "mask" in value.name.lower()]
    integers = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    tokens = [value.name for value in matrices if value.type.tensor_type.elem_type in integers]
    lengths = {name: shape[1] for name, shape in declared.items() if len(shape) > 1}
    open_ended = [name for name, size in lengths.items() if not isinstance(size, int)]
    first = next(iter(masks or tokens or open_ended), None)
    if first is None or lengths[first] == 1:
        return None, [], []
    length = lengths[first]
    padded = [name for name, size in lengths.items() if size == length]
    if not isinstance(length, int):
        # Exporters often name the same length differently on each input, or not at all.
        padded += [name for name in tokens if name in open_ended and name not in padded]
    masks = [name for name in masks if name in padded]
    # Of several masks, some are likely to mark something other than padding.
    masks = masks if len(masks) < 2 else [name for name in masks if "attention_mask" in name][:1]
    return length if isinstance(length, int) else None, padded, masks


def _own_symbols(
    declared: dict[str, Declared],
    batch: int | None,
    batched: list[str],
    length: int | None,
    padded: list[str],
) -> dict[str, Declared]:
    """The inputs' shapes, with one name for the batch and one for the length."""
    places: dict[tuple[str, int], int | str] = {(name, 1): length or _LENGTH for name in padded}
    places |= {(name, 0): batch or _BATCH for name in batched}
    names = {declared[name][axis]: size for (name, axis), size in places.items()}
    fresh = (f"d{number}" for number in itertools.count())

    def rename(name: str, axis: int, size: int | str | None) -> int | str:
        if (name, axis) in places:
            return places[name, axis]
        if isinstance(size, str):
            return names.setdefault(size, next(fresh))
        return size or next(fresh)

    return {
        name: [rename(name, axis, size) for axis, size in enumerate(shape)]
        for name, shape in declared.items()
    }


def _sizes(dims: Iterable[Dim | None] | None) -> Shape | None:
    if dims is None:
        return None
    return tuple(sizes.unknown() if dim is None else _within_tables(dim) for dim in dims)


def _within_tables(size: Dim) -> Dim:
    """The proofs hold for lengths that a table of positions covers, so its slice has the length."""
    if isinstance(size, int) or not any(map(_is_table_slice, atoms_in(size))):
        return size
    length = sizes.symbol(_LENGTH, low=1)
    found: Dim = sizes.total(
        math.prod((length if _is_table_slice(x) else sizes.of_atom(x) for x in atoms), start=factor)
        for atoms, factor in size.terms
    )
    # What `x[:, 2:]` keeps is L - Min(2, L), which must not pass for a constant.
    return found if len(sizes.terms_of(found)) == len(size.terms) else size


def _is_table_slice(atom: Atom) -> bool:
    match atom.kind, atom.args:
        case "Min", [int(rows), length]:
            return rows >= 0 and sizes.name_of(length) == _LENGTH
    return False


def is_comparable(size: Dim) -> bool:
    """Not if a factor has a table's slice inside it, where that is not taken for the length."""
    (atoms, _), *others = sizes.terms_of(size)
    factors = set(atoms).intersection(*(monomial for monomial, _ in others))
    inner = (x for factor in factors for arg in factor.args for x in atoms_in(arg))
    return is_known(size) and not any(map(_is_table_slice, inner))
