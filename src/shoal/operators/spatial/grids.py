"""Sampling an image at given places, and the places that an affine map gives."""

from functools import partial, reduce

import numpy as np

from shoal.base.sizes import Dim, product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require
from shoal.model.rows.rules import spelled
from shoal.operators.movement.reshape import flatten_from
from shoal.operators.registry import lowers

# Positions are floats, which count exactly up to here.
_LONGEST_SIDE = 1 << 22


@lowers("GridSample", rows=spelled("b~ b~", "b~"))
def grid_sample(g: Graph, call: Call) -> Node:
    """Places and weights are worked out as batch × corners × points, and shared by the channels."""
    x, grid = call[0], call[1]
    mode, padding = call.attribute("mode", "linear"), call.attribute("padding_mode", "zeros")
    is_aligned, sizes = bool(call.attribute("align_corners")), x.shape[2:]
    require(x.dtype == grid.dtype == "float32", "element type")
    require(mode in ("nearest", "linear", "bilinear"), f"the mode {mode}")
    require(padding in ("zeros", "border", "reflection"), f"the padding {padding}")
    require(x.rank == grid.rank in (4, 5) and grid.shape[-1] == len(sizes), "the rank of an input")
    g.assume_equal(grid.shape[0], x.shape[0])
    g.assume_at_most(product(sizes), 2**31 - 1)
    shape = (x.shape[0], x.shape[1], product(grid.shape[1:-1]))
    corners = np.array([*np.ndindex(*[1 if mode == "nearest" else 2] * len(sizes))], np.float32)
    place, weight, is_inside = g.const(0, "int32"), g.const(1, "float32"), g.const(True)
    for axis, size in enumerate(sizes):
        g.assume_at_most(2 if is_aligned and padding == "reflection" else 1, size)
        g.assume_at_most(size, _LONGEST_SIDE)
        given = g.slice(grid, x.rank - 1, len(sizes) - 1 - axis, 1)
        position = _in_pixels(g, g.reshape(given, replaced(shape, 1, 1)), size, is_aligned)
        pixel = g.map("round" if mode == "nearest" else "floor", position)
        pixel = g.map("add", pixel, g.const(corners[:, axis, None]))
        distance = g.map("abs", g.map("sub", position, pixel))
        weight = g.map("mul", weight, g.map("sub", 1, distance))
        if padding == "reflection":
            pixel = _reflected(g, pixel, size, is_aligned)
        nearest = g.map("min", g.map("max", pixel, 0), g.float_size(size - 1))
        if padding == "zeros":
            is_inside = g.map("and", is_inside, g.map("eq", nearest, pixel))
        whole = g.map("cast", nearest, dtype="int32")
        place = g.map("add", g.map("mul", place, g.map("cast", g.size(size), dtype="int32")), whole)

    def term(corner: int) -> Node:
        y = g.take(flatten_from(g, x, 2), shape, [0, 1, g.slice(place, 1, corner, 1)])
        if padding == "zeros":  # A weight of 0 would not hide an infinity.
            y = g.map("where", g.slice(is_inside, 1, corner, 1), y, 0)
        return y if mode == "nearest" else g.map("mul", y, g.slice(weight, 1, corner, 1))

    y = reduce(partial(g.map, "add"), map(term, range(len(corners))))
    return g.reshape(y, (*x.shape[:2], *grid.shape[1:-1]))


def _in_pixels(g: Graph, given: Node, size: Dim, is_aligned: bool) -> Node:
    """From −1 to 1 as positions. Engines differ on those that no float counts exactly."""
    x = g.map("mul", g.map("add", given, 1), g.float_size(size - is_aligned))
    x = g.map("mul", x if is_aligned else g.map("sub", x, 1), 0.5)
    return g.checked(g.map("lt", g.map("abs", x), 2 * _LONGEST_SIDE), x)


def _reflected(g: Graph, pixel: Node, size: Dim, is_aligned: bool) -> Node:
    """The mirrors stand on the outer pixels if aligned, and else on their outer edges."""
    margin, period = 0 if is_aligned else 0.5, g.float_size(2 * (size - is_aligned))
    x = g.map("add", pixel, margin)
    x = g.map("sub", x, g.map("mul", g.map("round", g.map("div", x, period)), period))
    return g.map("sub", g.map("abs", x), margin)


@lowers("AffineGrid")
def affine_grid(g: Graph, call: Call) -> Node:
    theta, (batch, _, *sizes) = call[0], call.sizes(1) or []
    is_aligned, rank = bool(call.attribute("align_corners")), len(sizes)
    require(theta.dtype == "float32" and theta.shape[1:] == (rank, rank + 1), "type or shape")
    g.assume_equal(theta.shape[0], batch)
    *factors, y = (
        g.reshape(g.slice(theta, 2, i, 1), (*theta.shape[:2], *[1] * rank)) for i in range(rank + 1)
    )
    for axis, (size, factor) in enumerate(zip(sizes, factors[::-1], strict=True)):
        g.assume_at_most(2, size)
        twice = g.map("mul", g.map("cast", g.positions(size), dtype="float32"), 2)
        line = g.map("sub", twice, g.float_size(size - 1))
        line = g.map("div", line, g.float_size(size - is_aligned))
        y = g.map("add", y, g.map("mul", factor, g.reshape(line, (size, *[1] * (rank - 1 - axis)))))
    return g.move_axis(y, 1, -1)
