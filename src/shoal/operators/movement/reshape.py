"""Operators that give the same elements, in the same order, another shape."""

from shoal.base.sizes import Dim, divide, fraction, product
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, NoKernel, require, static
from shoal.operators.registry import lowers


@lowers("Reshape")
def reshape(g: Graph, call: Call) -> Node:
    x, dims = call[0], call.sizes(1) or []
    if not call.attribute("allowzero"):
        dims = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
        for axis, dim in enumerate(dims):
            # A size that came out as 0 would stand for the input's, unless that is 0 with it.
            if dim != -1 and (axis >= x.rank or fraction(x.shape[axis], dim) is None):
                g.assume_at_most(1, dim)
    if -1 in dims:
        axis = dims.index(-1)
        others = product(dims[:axis] + dims[axis + 1 :])
        g.assume_at_most(1, others)
        rest = divide(product(x.shape), others)
        if rest is None:
            raise NoKernel("the remaining size is not a whole number for all sizes")
        dims[axis] = rest
    return g.reshape(x, as_shape(g, dims))


@lowers("Flatten")
def flatten(g: Graph, call: Call) -> Node:
    x, axis = call[0], call.attribute("axis", 1)
    return g.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(g: Graph, call: Call) -> Node:
    x = call[0]
    axes = call.axes(1, x.rank) or [i for i, dim in enumerate(static(x.shape)) if dim == 1]
    for axis in axes:
        g.assume_equal(x.shape[axis], 1)
    return g.reshape(x, tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))


@lowers("Unsqueeze")
def unsqueeze(g: Graph, call: Call) -> Node:
    dims, given = list(call[0].shape), static(call.sizes(1, "axes") or [])
    axes = {axis_in(len(dims) + len(given), axis) for axis in given}
    require(len(axes) == len(given), "an axis is repeated")
    for axis in sorted(axes):
        dims.insert(axis, 1)
    return g.reshape(call[0], tuple(dims))


def as_shape(g: Graph, dims: list[Dim]) -> tuple[Dim, ...]:
    for dim in dims:
        g.assume_at_most(0, dim)
    return tuple(dims)


def flatten_from(g: Graph, x: Node, axis: int) -> Node:
    return g.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
