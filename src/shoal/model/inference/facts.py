"""What is known of a value, and what a rule may ask about the node that it infers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import onnx
from numpy.typing import NDArray

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.model import types
from shoal.model.faults import Fault, Place
from shoal.model.inference.dimensions import is_known, shape_text, size_text
from shoal.model.reading import limits, tensors

MOST_CONTENTS = 256
FIX_SHAPES = "correct the weights or the input's declared shape, or export the model again"
FIX_NODE = "correct the node, or export the model again"

Shape = tuple[Size, ...]
# Each element is a number, a symbolic size, or None where it is unknown.
Contents = NDArray[Any]
Element = Any


@dataclass(slots=True, eq=False)
class Axis:
    """Values share the axes that are carried between them, so a denotation reaches back too."""

    denotation: str = ""
    is_declared: bool = False


@dataclass(slots=True)
class Fact:
    """The `shape` of a sequence or an optional is that of the tensors in it."""

    shape: Shape | None = None
    type: str = ""
    contents: Contents | None = None
    axes: tuple[Axis, ...] = ()

    def integers(self) -> list[int] | None:
        if self.contents is None or not all(isinstance(x, int) for x in self.contents.flat):
            return None
        return list(self.contents.flat)


class Undecided(Exception):
    """The rule cannot tell the shapes. If that is the model's fault, it has said so."""


@dataclass
class Knowledge:
    """What one analysis has learned about sizes, beyond their expressions."""

    measured: set[Size] = field(default_factory=set)
    required: dict[Size, tuple[int, Place]] = field(default_factory=dict)


class Subgraphs(Protocol):
    """A node's own. `depth` counts those around it. Only a subgraph's last run reports faults."""

    @property
    def depth(self) -> int: ...

    def proto(self, name: str) -> onnx.GraphProto: ...

    def run(self, name: str, inputs: Sequence[Fact], is_live: bool = True) -> list[Fact]: ...


@dataclass(slots=True)
class ShapeCall:
    """One node, with its inputs. `version` is its schema's."""

    proto: onnx.NodeProto
    place: Place
    version: int
    inputs: list[Fact | None]
    attributes: Mapping[str, onnx.AttributeProto]
    knowledge: Knowledge
    graphs: Subgraphs
    faults: list[Fault] = field(default_factory=list)

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def input(self, position: int) -> Fact:
        return (self.inputs[position] if position < len(self.inputs) else None) or Fact()

    def shape(self, position: int) -> Shape:
        shape = self.input(position).shape
        if shape is None:
            raise Undecided
        return shape

    def integer(self, name: str, default: int = 0) -> int:
        return self.attributes[name].i if name in self.attributes else default

    def flag(self, name: str, default: bool = False) -> bool:
        return self.integer(name, default) == 1

    def word(self, name: str, default: str = "") -> str:
        return (
            self.attributes[name].s.decode(errors="replace") if name in self.attributes else default
        )

    def length(self, *names: str) -> int:
        """How many values the first of these attributes that is present holds."""
        for name in names:
            if attribute := self.attributes.get(name):
                held = len(attribute.ints) + len(attribute.floats) + len(attribute.strings)
                return math.prod(attribute.t.dims) if attribute.HasField("t") else held
        return 0

    def elements(self, name: str, position: int | None = None) -> list[Size | None] | None:
        """A list that is an attribute in early versions and an input later. None if left out."""
        if name in self.attributes:
            return list(self.attributes[name].ints)
        if position is None or not self.has(position):
            return None
        contents = contents_or_blanks(self.input(position))
        if contents is None or any(isinstance(x, float) for x in contents.flat):
            raise Undecided
        return list(contents.flat)

    def integers(self, name: str, position: int | None = None) -> list[int] | None:
        """As `elements`, for those that are of no use unless they are numbers."""
        found: list[Any] | None = self.elements(name, position)
        if not all(isinstance(x, int) for x in found or ()):
            raise Undecided
        return found

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        for axis in axes:
            if not -rank <= axis < rank:
                raise self.invalid(f"the axis {axis} is out of range for a tensor of rank {rank}")
        return [axis % rank for axis in axes]

    def distinct_axes(self, written: Sequence[int], rank: int) -> list[int]:
        axes = self.axes(written, rank)
        if len(set(axes)) < len(axes):
            raise self.invalid(f"the axes {list(written)} name one axis twice")
        return axes

    def axis(self, rank: int, default: int = 0) -> int:
        return self.axes([self.integer("axis", default)], rank)[0]

    def named(self, position: int) -> str:
        """An input with its shape, for a message."""
        shape = self.input(position).shape
        return repr(self.proto.input[position]) + ("" if shape is None else f" {shape_text(shape)}")

    def fault(self, cause: str, remedy: str = FIX_NODE, is_warning: bool = False) -> None:
        self.faults.append(self.place.fault(cause, remedy, is_warning))

    def invalid(self, cause: str, remedy: str = FIX_NODE) -> Undecided:
        self.fault(cause, remedy)
        return Undecided()

    def conflict(self, a: Size, b: Size, explanation: str) -> None:
        self.fault(
            f"the sizes {size_text(a)} and {size_text(b)} conflict: {explanation}", FIX_SHAPES
        )

    def same(self, a: Size, b: Size, explanation: str, *positions: int) -> Size:
        """Two sizes that must be equal. Returns the better known, or an unknown if they are not.

        The inputs at `positions` fill the explanation's braces.
        """
        if a == b:
            return a
        if sizes.differ(a, b):
            self.conflict(a, b, explanation.format(*map(self.named, positions)))
            return sizes.unknown()
        best, other = sorted((a, b), key=_vagueness)
        # A label such as "?" stands for any size, and exporters repeat it freely.
        if isinstance(best, int) and (name := sizes.name_of(other) or "").isidentifier():
            before, place = self.knowledge.required.setdefault(other, (best, self.place))
            if before != best:
                self.conflict(
                    best,
                    before,
                    f"the dimension {name!r} must be {best} here, "
                    f"but {before} at node {place.node!r} ({place.operator})",
                )
        return best


def _vagueness(size: Size) -> int:
    return 0 if isinstance(size, int) else 1 if is_known(size) else 2


def blank_axes(shape: Shape | None) -> tuple[Axis, ...]:
    return tuple(Axis() for _ in shape or ())


def is_small(shape: Shape | None) -> bool:
    """Whether a value of this shape has its contents followed."""
    if shape is None or len(shape) > 8:
        return False
    return all(isinstance(x, int) and 0 <= x <= MOST_CONTENTS for x in shape) and (
        math.prod(shape) <= MOST_CONTENTS
    )


def carries_contents(fact: Fact) -> bool:
    return fact.type in types.NUMERIC and is_small(fact.shape)


def contents_or_blanks(fact: Fact) -> Contents | None:
    if fact.contents is None and fact.shape is not None and is_small(fact.shape):
        return np.full(fact.shape, None, object)
    return fact.contents


def stored(tensor: onnx.TensorProto, dims: Sequence[int] | None = None) -> Fact:
    """With `dims`, the tensor holds the values of a sparse one."""
    shape = tuple(tensor.dims if dims is None else dims)
    is_valid = len(shape) <= limits.RANK and min(shape, default=0) >= 0
    fact = Fact(shape if is_valid else None, types.tensor_type(tensor.data_type))
    is_plain = dims is None and not tensors.is_external(tensor) and not tensor.HasField("segment")
    if is_plain and carries_contents(fact) and not tensors.damage(tensor):
        with np.errstate(invalid="ignore"):
            fact.contents = onnx.numpy_helper.to_array(tensor).astype(object)
    fact.axes = blank_axes(fact.shape)
    return fact


def contents_of(call: ShapeCall, position: int = 0) -> Contents:
    contents = contents_or_blanks(call.input(position))
    if contents is None:
        raise Undecided
    return contents
