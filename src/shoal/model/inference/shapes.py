"""Pieces that many rules for shapes are made of."""

from collections.abc import Sequence

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.model.faults import listed
from shoal.model.inference.dimensions import may_be_empty, shape_text
from shoal.model.inference.facts import Fact, Shape, ShapeCall, Undecided


def broadcast(call: ShapeCall, shapes: Sequence[Shape], operands: str = "") -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            rank = max(len(shape), len(result))
            pairs = zip(*((1,) * (rank - len(s)) + s for s in (result, shape)), strict=True)
            result = tuple(broadcast_size(call, a, b, operands) for a, b in pairs)
    return result


def broadcast_size(call: ShapeCall, a: Size, b: Size, operands: str) -> Size:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        operands = operands or listed(map(call.named, range(min(len(call.inputs), 8))))
        call.conflict(a, b, f"{operands} cannot be broadcast together")
        return sizes.unknown()
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    # Either may turn out to be 1.
    is_open = may_be_empty(a) or may_be_empty(b)
    return sizes.unknown() if is_open else sizes.greatest(a, b)


def stretch(call: ShapeCall, position: int, shape: Shape) -> None:
    """An input that is broadcast to a shape, without any say in it."""
    own = call.input(position).shape or ()
    for a, b in zip(reversed(own), reversed(shape), strict=False):
        if isinstance(a, int) and a != 1 and sizes.differ(a, b):
            target = shape_text(shape)
            call.conflict(a, b, f"{call.named(position)} cannot be broadcast to {target}")


def same_shape(call: ShapeCall) -> Fact:
    return Fact(call.input(0).shape)


def by_library(call: ShapeCall) -> list[Fact]:
    """What onnx-shape-inference makes of the node. It is slow to import, and often not needed."""
    from shoal.model.inference import library

    return library.infer(call)


def scalar_input(call: ShapeCall, position: int) -> Size:
    found = call.elements("", position) or [None]
    return sizes.unknown() if found[0] is None else found[0]


def with_axis_size(call: ShapeCall, size: Size, kind: str = "") -> Fact:
    """The first input, with another size on the node's axis."""
    shape = call.input(0).shape
    if shape is None:
        return Fact(None, kind)
    axis = call.axis(len(shape), -1)
    return Fact((*shape[:axis], size, *shape[axis + 1 :]), kind)


def by_parameters(call: ShapeCall) -> list[Fact]:
    """The library takes a parameter that it does not know for one that was left out."""
    for position in range(1 + (call.proto.op_type == "MaxUnpool"), len(call.inputs)):
        if "int" in call.input(position).type:
            call.integers("", position)
    return by_library(call)


def unknowns(count: int) -> Shape:
    return tuple(sizes.unknown() for _ in range(count))


def or_unknown(elements: list[Size | None] | None) -> Shape:
    if elements is None:
        raise Undecided
    return tuple(sizes.unknown() if size is None else size for size in elements)


def is_nonnegative(call: ShapeCall, size: Size) -> bool:
    return size in call.knowledge.measured or sizes.at_most(0, size)


def common_shape(shapes: Sequence[Shape | None]) -> Shape | None:
    """What holds of a value that may have any of these shapes."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len({len(shape) for shape in known}) != 1:
        return None
    return tuple(x[0] if len(set(x)) == 1 else sizes.unknown() for x in zip(*known, strict=True))


def any_of(shape: Shape | None) -> Shape | None:
    """One element's shape. An unknown size may be another in each element."""
    if shape is None:
        return None
    return tuple(sizes.unknown() if may_be_empty(size) else size for size in shape)
