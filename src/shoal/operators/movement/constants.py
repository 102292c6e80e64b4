"""Tensors that are made from attributes or from sizes."""

import math
from typing import Any

import numpy as np
from onnx import AttributeProto

from shoal.base import sizes
from shoal.base.plurals import counted
from shoal.base.sizes import Dim, Size, product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, is_static, require, static
from shoal.ir.guards import is_signed
from shoal.model.graph.view import OnnxNode
from shoal.model.inference.denotations import no_axes
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import (
    Element,
    Fact,
    Shape,
    ShapeCall,
    Undecided,
    contents_of,
    is_small,
    stored,
)
from shoal.model.inference.shapes import is_nonnegative, or_unknown, unknowns
from shoal.model.rows.flow import Flow, Operand
from shoal.model.rows.rules import OutputSite
from shoal.model.strings import Words
from shoal.operators.movement.reshape import as_shape
from shoal.operators.registry import (
    Trait,
    define,
    follows_rows,
    infers_contents,
    infers_shapes,
    lowers,
)

# Sums and differences of whole numbers up to this are exact in float32.
_EXACT = 2**23


def constant(g: Graph, array: Any) -> Node:
    is_plain = array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1
    require(is_plain or array.dtype.name in ("int4", "uint4"), "element type")
    return g.const(array)


@lowers("Constant")
def literal(g: Graph, call: Call) -> Node:
    for kind, dtype in (("float", "float32"), ("int", "int64")):
        for name in (f"value_{kind}", f"value_{kind}s"):
            if name in call.unread:
                return g.const(call.attribute(name), dtype)
    require("value" in call.unread, "element type")
    return constant(g, call.attribute("value"))


@lowers("ConstantOfShape")
def filled(g: Graph, call: Call) -> Node:
    value = constant(g, call.attribute("value", np.zeros(1, "float32")))
    return g.expand(g.reshape(value, ()), as_shape(g, call.sizes(0) or []))


@lowers("Shape")
def shape(g: Graph, call: Call) -> Node:
    dims = call[0].shape[call.attribute("start") : call.attribute("end")]
    return g.const(np.array(dims, object))


@lowers("Size")
def size(g: Graph, call: Call) -> Node:
    return g.const(np.array(product(call[0].shape), object))


@lowers("Range")
def count_up(g: Graph, call: Call) -> Node:
    call.attribute("stash_type")
    if call[0].dtype == "float32":
        return _count_in_floats(g, call)
    (step,) = static(call.sizes(2) or [])
    (start,) = call.sizes(0, signed=True) or []
    # Counting up from 0, a limit from the data is nearly always a length.
    (limit,) = call.sizes(1, signed=start != 0 or step < 0) or []
    return _counted(g, start, limit, step, call[0].dtype)


def _count_in_floats(g: Graph, call: Call) -> Node:
    """Of whole numbers, which add up exactly."""
    numbers = []
    for x in call.all():
        number = (x.inputs[0] if x.op == "cast" and "int" in x.inputs[0].dtype else x).scalar()
        number = int(number) if isinstance(number, float) and number.is_integer() else number
        require(isinstance(number, Dim), "a range of fractions, or of floats from the data")
        g.assume_at_most(-_EXACT, number)
        g.assume_at_most(number, _EXACT)
        numbers.append(number)
    return _counted(g, numbers[0], numbers[1], static(numbers[2:])[0], "float32")


def _counted(g: Graph, start: Dim, limit: Dim, step: int, dtype: str) -> Node:
    require(step != 0, "a step of 0")
    if is_static([start, limit, step]):
        numbers = range(*static([start, limit, step]))
        require(not numbers[2**24 :], "a huge constant")
        # NumPy would work the length out in floats.
        return g.const(np.arange(len(numbers)) * numbers.step + numbers.start, dtype)
    distance = (limit - start) * (1 if step > 0 else -1)
    if is_signed(distance):
        for end in (start, limit):  # So that kernels work the distance out without overflow.
            g.assume_at_most(-(2**60), end)
            g.assume_at_most(end, 2**60)
        distance = sizes.greatest(0, distance)
    g.assume_at_most(0, distance)
    line = g.iota((sizes.floor_divide(distance + abs(step) - 1, abs(step)),), 0)
    line = g.map("mul", line, step) if step != 1 else line
    return g.map("cast", g.map("add", line, g.size(start)) if start != 0 else line, dtype=dtype)


@infers_shapes("Constant")
def _constant_shapes(call: ShapeCall) -> Fact:
    if 1 not in (len(call.proto.attribute), len(call.attributes)):
        raise call.invalid(f"the node has {counted(len(call.attributes), 'value')}, but needs one")
    if not call.attributes:
        raise Undecided
    [attribute] = call.attributes.values()
    if attribute.HasField("t"):
        return stored(attribute.t)
    if attribute.HasField("sparse_tensor"):
        return stored(attribute.sparse_tensor.values, attribute.sparse_tensor.dims)
    kinds: dict[int, tuple[str, Any]] = {
        AttributeProto.INT: ("int64", attribute.i),
        AttributeProto.INTS: ("int64", attribute.ints),
        AttributeProto.FLOAT: ("float", attribute.f),
        AttributeProto.FLOATS: ("float", attribute.floats),
        AttributeProto.STRING: ("string", 0),
        AttributeProto.STRINGS: ("string", attribute.strings),
    }
    if attribute.type not in kinds:
        raise call.invalid(f"the attribute {attribute.name!r} holds no value")
    element, value = kinds[attribute.type]
    shape = () if isinstance(value, int | float) else (len(value),)
    is_followed = element != "string" and is_small(shape)
    return Fact(shape, f"tensor({element})", np.array(value, object) if is_followed else None)


@infers_shapes("ConstantOfShape")
def _filled_shapes(call: ShapeCall) -> Fact:
    kind = (
        stored(call.attributes["value"].t).type if "value" in call.attributes else "tensor(float)"
    )
    try:
        return Fact(or_unknown(call.elements("", 0)), kind)
    except Undecided:
        return Fact(None, kind)


def _measured(call: ShapeCall) -> Shape:
    """The part of its input's shape that a Shape node gives."""
    shape = call.shape(0)
    return shape[call.integer("start") : call.integer("end", len(shape))]


@infers_shapes("Shape")
def _shape_shapes(call: ShapeCall) -> Fact:
    return Fact(unknowns(1) if call.input(0).shape is None else (len(_measured(call)),))


@infers_shapes("Size")
def _size_shapes(call: ShapeCall) -> Fact:
    return Fact(())


@infers_shapes("Range")
def _range_shapes(call: ShapeCall) -> Fact:
    bounds = [call.input(i).contents for i in range(3)]
    start, limit, step = (None if x is None or x.size != 1 else x.item() for x in bounds)
    if step == 0:
        raise call.invalid("the step is 0")
    if start is None or limit is None or not isinstance(step, int | float):
        return Fact(unknowns(1))
    if all(isinstance(x, int | float) for x in (start, limit)) and isinstance(step, float):
        count = (limit - start) / step
        return Fact((max(0, math.ceil(count)),) if math.isfinite(count) else unknowns(1))
    if any(isinstance(x, float) and not x.is_integer() for x in (start, limit, step)):
        return Fact(unknowns(1))
    start, limit, step = (int(x) if isinstance(x, float) else x for x in (start, limit, step))
    return Fact((step_count(call, limit - start, step),))


def step_count(call: ShapeCall, distance: Size, step: int) -> Size:
    count = sizes.ceiling(sizes.fraction(distance, step))
    return (
        count
        if is_nonnegative(call, distance if step > 0 else -distance)
        else sizes.greatest(0, count)
    )


@infers_contents("Shape")
def _shape_contents(call: ShapeCall, output: Fact) -> object:
    call.knowledge.measured.update(shape := _measured(call))
    return shape


@infers_contents("Size")
def _size_contents(call: ShapeCall, output: Fact) -> object:
    return bounded_product(call.shape(0))


@infers_contents("ConstantOfShape")
def _filled_contents(call: ShapeCall, output: Fact) -> object:
    value = _of_attribute(call) if "value" in call.attributes else 0
    return [value] * math.prod(output.shape or ())


def _of_attribute(call: ShapeCall) -> Element:
    contents = stored(call.attributes["value"].t).contents
    return contents.item() if contents is not None and contents.size == 1 else None


@infers_contents("Range")
def _range_contents(call: ShapeCall, output: Fact) -> object:
    start, step = contents_of(call).item(), contents_of(call, 2).item()
    if "int" not in output.type:
        raise Undecided
    return [start + i * step for i in range(math.prod(output.shape or ()))]


@follows_rows("ConstantOfShape")
def _filled_rows(site: OutputSite) -> Flow:
    return site.flow([], sizes=site.node.inputs, repeats=tuple(range(site.rank)))


@follows_rows("Range")
def _range_rows(site: OutputSite) -> Flow:
    start, limit, step = site.node.inputs
    return site.flow([Operand(start), Operand(step)], sizes=[limit], repeats=(0,), ordered=(0,))


def _constant_strings(node: OnnxNode) -> list[Words]:
    forms = {"value": "value", "value_string": "value_int", "value_strings": "value_ints"}
    return [Words(node.outputs[0], *form) for form in forms.items()]


define("Constant", strings=_constant_strings)
define("Shape", "Size", traits=Trait.MEASURES | Trait.HIDES_ROUNDING)
define("Shape", "Range", denotations=no_axes)
