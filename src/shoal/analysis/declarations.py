"""What a graph declares of its values, set against what is inferred.

Stored shapes are often stale, and ONNX Runtime runs the model all the same. So they are checked,
but believed only of inputs, and of other domains' operators that have no rule.
"""

from collections.abc import Iterator

import onnx

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.model import types
from shoal.model.faults import Fault, Place, listed
from shoal.model.inference import denotations
from shoal.model.inference.dimensions import is_dimension, shape_text
from shoal.model.inference.facts import Axis, Fact, Shape

_Dimension = onnx.TensorShapeProto.Dimension


def fed(value: onnx.ValueInfoProto) -> Fact:
    """An input of the model, which is taken not to be empty."""
    shape = types.declared_shape(value.type)
    if shape is None:
        return Fact(None, types.spell(value.type))
    # In a sequence, each tensor may have its own size where none is named.
    low = 0 if value.type.HasField("sequence_type") else 1
    found = [sizes.symbol(d.dim_param, low=1) if d.dim_param else _number(d) for d in shape.dim]
    axes = tuple(Axis(dim.denotation, bool(dim.denotation)) for dim in shape.dim)
    dims = tuple(sizes.unknown(low) if size is None else size for size in found)
    return Fact(dims, types.spell(value.type), None, axes)


def believed(value: onnx.ValueInfoProto, symbols: dict[str, Size]) -> Shape | None:
    """`symbols` are the inputs'. Any other name says nothing about a size."""
    shape = types.declared_shape(value.type)
    if shape is None:
        return None
    found = (symbols.get(dim.dim_param, _number(dim)) for dim in shape.dim)
    return tuple(sizes.unknown() if size is None else size for size in found)


def _number(dim: _Dimension) -> int | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None


def reconcile(fact: Fact, value: onnx.ValueInfoProto, place: Place) -> Iterator[Fault]:
    """Also gives the fact the declared denotations, and the declared type if it has none."""
    declared, shape = types.spell(value.type), types.declared_shape(value.type)
    held = {types.inside(kind, "optional") or kind for kind in (declared, fact.type)}
    if len(held - {""}) > 1:
        yield place.fault(
            f"the types {declared} and {fact.type} conflict: {value.name!r} is declared as the "
            "first, but is the second",
            f"declare it as {fact.type}, or insert a Cast",
        )
    elif len(declared) > len(fact.type):
        fact.type = declared
    if shape is None or fact.shape is None:
        return
    if problem := _mismatch(shape, fact.shape):
        written = (
            str(d.dim_param or (d.dim_value if _number(d) is not None else "?")) for d in shape.dim
        )
        actual = shape_text(fact.shape)
        yield place.warning(
            f"{problem}: {value.name!r} is declared as [{', '.join(written)}], but is {actual}",
            f"declare it as {actual}; other tools may believe the declaration",
        )
    if len(shape.dim) == len(fact.axes) and any(dim.denotation for dim in shape.dim):
        yield from _denote(fact, value.name, [dim.denotation for dim in shape.dim], place)


def _mismatch(declared: onnx.TensorShapeProto, actual: Shape) -> str | None:
    if len(declared.dim) != len(actual):
        return f"the ranks {len(declared.dim)} and {len(actual)} conflict"
    for dim, size in zip(declared.dim, actual, strict=True):
        number = _number(dim)
        if number is None or number == size:
            continue
        if isinstance(size, int):
            return f"the sizes {number} and {size} conflict"
        if is_dimension(size):
            return f"a size that follows the input is fixed at {number}"
    return None


def _denote(fact: Fact, name: str, declared: list[str], place: Place) -> Iterator[Fault]:
    pairs = list(zip(fact.axes, declared, strict=True))
    wrong = [axis for axis, meant in pairs if denotations.contradict(axis.denotation, meant)]
    if any(axis.is_declared for axis in wrong):
        carried = denotations.layout_text([axis.denotation for axis in fact.axes])
        yield place.fault(
            f"{name!r} is declared as {denotations.layout_text(declared)}, but is {carried}",
            "transpose it, or correct it with `shoal edit --denote`",
        )
    fact.axes = tuple(Axis(meant, True) if meant else axis for axis, meant in pairs)


def odd_denotations(value: onnx.ValueInfoProto, place: Place) -> Iterator[Fault]:
    shape = types.declared_shape(value.type)
    written = [(dim.denotation, denotations.STANDARD) for dim in (shape.dim if shape else ())]
    kinds = ("TENSOR", "IMAGE", "AUDIO", "TEXT")
    for denotation, standard in (*written, (value.type.denotation, kinds)):
        if denotation and denotation not in standard:
            yield place.warning(
                f"{value.name!r} has the denotation {denotation!r}, which ONNX does not define",
                f"use {listed(standard, 'or')}",
            )
