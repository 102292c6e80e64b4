"""Operators that choose elements by their values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base import sizes
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, require
from shoal.model.inference.denotations import kept_axes
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import with_axis_size
from shoal.model.rows.rules import along_one_axis
from shoal.operators.movement.gather import gathered
from shoal.operators.registry import Trait, define, infers_shapes, lowers

# The kernel keeps a position in 32 bits.
_LONGEST_RANKED = 2**32 - 1


@lowers("TopK")
def top(g: Graph, call: Call) -> list[Node]:
    x = call[0]
    axis, largest = call.axis(x.rank, -1), bool(call.attribute("largest", 1))
    require(x.dtype in ("float32", "int32", "int64"), "element type")
    require(call.attribute("sorted", 1), "an order that each engine chooses for itself")
    (count,) = call.sizes(1) or [call.attribute("k")]
    for low, high in ((0, count), (count, x.shape[axis]), (x.shape[axis], _LONGEST_RANKED)):
        g.assume_at_most(low, high)
    rows = g.move_axis(x, axis, -1)
    keys = _as_int32(g, rows) if x.dtype == "int64" else rows
    places = g.node("top", [keys], (*rows.shape[:-1], count), "int64", largest=largest)
    values = g.take(rows, places.shape, [*range(x.rank - 1), places])
    return [g.move_axis(y, -1, axis) for y in (values, places)]


def _as_int32(g: Graph, x: Node) -> Node:
    """The kernel ranks 32 bits, which hold what models sort, such as the lengths of sequences."""
    narrow = g.map("cast", x, dtype="int32")
    return g.checked(g.map("eq", g.map("cast", narrow, dtype="int64"), x), narrow)


@lowers("OneHot", versions=range(11, 29))
def one_hot(g: Graph, call: Call) -> Node:
    indices, (depth,), values = call[0], call.sizes(1) or [], call[2]
    require(indices.dtype in ("int32", "int64") and values.shape == (2,), "element type or values")
    g.assume_at_most(1, depth)
    indices = g.reshape(g.map("cast", indices, dtype="int64"), (*indices.shape, 1))
    from_end = g.map("add", indices, g.size(depth))
    is_hot = g.map(
        "eq", g.map("where", g.map("lt", indices, 0), from_end, indices), g.positions(depth)
    )
    y = g.map("where", is_hot, g.slice(values, 0, 1, 1), g.slice(values, 0, 0, 1))
    return g.move_axis(y, -1, call.axis(y.rank, -1))


@lowers("NonZero")
def nonzero(g: Graph, call: Call) -> Node:
    """Of a constant. The planner makes a `Selection` of any other."""
    return g.const(np.array(_known_mask(call[0]).nonzero()), "int64")


@lowers("Compress")
def compress(g: Graph, call: Call) -> Node:
    """By a constant mask, likewise."""
    x, mask, axis = call[0], _known_mask(call[1]), call.attribute("axis")
    require(x.rank and mask.ndim == 1, "the rank of an input")
    if axis is None:
        x, axis = g.reshape(x, (sizes.product(x.shape),)), 0
    (kept,), axis = mask.nonzero(), axis_in(x.rank, axis)
    g.assume_at_most(int(kept.max(initial=-1)) + 1, x.shape[axis])
    return gathered(g, x, g.const(kept, "int64"), axis)


def _known_mask(x: Node) -> NDArray[Any]:
    mask = np.asarray(x.known())
    require(mask.ndim and mask.dtype != object, "a mask that is a scalar, or of sizes")
    return mask


@infers_shapes("TopK")
def _top_shapes(call: ShapeCall) -> list[Fact]:
    shape = list(call.shape(0))
    axis = call.axis(len(shape), -1)
    count = call.integer("k") if call.version < 10 else (call.elements("", 1) or [None])[0]
    if isinstance(count, int) and isinstance(shape[axis], int) and count > shape[axis]:
        call.conflict(count, shape[axis], f"{call.named(0)} has fewer than k values on axis {axis}")
    shape[axis] = sizes.unknown() if count is None else count
    return [Fact(tuple(shape)), Fact(tuple(shape))]


@infers_shapes("Unique")
def _unique_shapes(call: ShapeCall) -> list[Fact]:
    count = sizes.unknown()
    values = with_axis_size(call, count) if "axis" in call.attributes else Fact((count,))
    return [values, Fact((count,)), Fact((sizes.unknown(),)), Fact((count,))]


@infers_shapes("NonZero")
def _nonzero_shapes(call: ShapeCall) -> Fact:
    shape = call.input(0).shape
    return Fact((len(shape) if shape else sizes.unknown(), sizes.unknown()))


@infers_shapes("Compress")
def _compress_shapes(call: ShapeCall) -> Fact:
    count = sizes.unknown()
    return with_axis_size(call, count) if "axis" in call.attributes else Fact((count,))


define("TopK", denotations=kept_axes, rows=along_one_axis)
define("TopK", "NonZero", "Unique", traits=Trait.MAGNIFIES_ROUNDING)
