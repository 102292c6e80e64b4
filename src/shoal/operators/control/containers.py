"""Sequences and optionals."""

from shoal.base import sizes
from shoal.model import types
from shoal.model.inference.facts import Fact, Shape, ShapeCall
from shoal.model.inference.shapes import any_of, common_shape
from shoal.operators.registry import infers_shapes


@infers_shapes("SequenceEmpty")
def _empty_shapes(call: ShapeCall) -> Fact:
    return Fact(None, types.around(types.tensor_type(call.integer("dtype", 1)), "seq"))


@infers_shapes("SequenceConstruct")
def _construct_shapes(call: ShapeCall) -> Fact:
    shape = common_shape([call.input(i).shape for i in range(len(call.inputs))])
    return Fact(shape, types.around(call.input(0).type, "seq"))


@infers_shapes("SequenceInsert")
def _insert_shapes(call: ShapeCall) -> Fact:
    sequence, item = call.input(0), call.input(1)
    if sequence.type and item.type and types.inside(sequence.type, "seq") != item.type:
        call.fault(f"a {item.type} cannot be put in a {sequence.type}", "insert a Cast")
    return Fact(common_shape([sequence.shape, item.shape]), sequence.type)


@infers_shapes("SequenceErase")
def _erase_shapes(call: ShapeCall) -> Fact:
    return Fact(call.input(0).shape, call.input(0).type)


@infers_shapes("SequenceAt")
def _at_shapes(call: ShapeCall) -> Fact:
    return Fact(any_of(call.input(0).shape), types.inside(call.input(0).type, "seq"))


@infers_shapes("SequenceLength", "OptionalHasElement")
def _scalar_shapes(call: ShapeCall) -> Fact:
    return Fact(())


@infers_shapes("SplitToSequence")
def _split_shapes(call: ShapeCall) -> Fact:
    data, split = call.input(0), call.input(1).contents
    kind = types.around(data.type, "seq")
    if data.shape is None:
        return Fact(None, kind)
    axis = call.axis(len(data.shape))
    whole, parts = data.shape[axis], set() if split is None else set(split.flat)
    part: Shape = (sizes.unknown(),)
    if not call.has(1):
        part = (1,) if call.integer("keepdims", 1) else ()
    elif split is not None and len(parts) == 1 and isinstance(size := parts.pop(), int):
        is_even = split.ndim or (size > 0 and sizes.is_whole(sizes.fraction(whole, size)))
        part = (size,) if is_even else part
    return Fact((*data.shape[:axis], *part, *data.shape[axis + 1 :]), kind)


@infers_shapes("ConcatFromSequence")
def _concat_shapes(call: ShapeCall) -> Fact:
    shape, kind = any_of(call.input(0).shape), types.inside(call.input(0).type, "seq")
    if shape is None:
        return Fact(None, kind)
    is_new = bool(call.integer("new_axis"))
    axis = call.axis(len(shape) + is_new)
    return Fact((*shape[:axis], sizes.unknown(), *shape[axis + (not is_new) :]), kind)


@infers_shapes("Optional")
def _optional_shapes(call: ShapeCall) -> Fact:
    if call.has(0):
        return Fact(call.input(0).shape, types.around(call.input(0).type, "optional"))
    kind = types.spell(call.attributes["type"].tp) if "type" in call.attributes else ""
    if not kind:
        raise call.invalid("the node has neither an input nor a valid attribute 'type'")
    return Fact(None, types.around(kind, "optional"))


@infers_shapes("OptionalGetElement")
def _element_shapes(call: ShapeCall) -> Fact:
    held = call.input(0)
    return Fact(held.shape, types.inside(held.type, "optional") or held.type)
