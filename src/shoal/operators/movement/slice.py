"""Slice."""

from shoal.base.sizes import Dim, Polynomial, at_most, floor_divide
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, is_static, require, static
from shoal.operators.registry import lowers

# Exporters write "to the end" as a huge number, and hardly any axis is this long.
_ENDLESS = 2**31 - 1


@lowers("Slice")
def slice_(g: Graph, call: Call) -> Node:
    x = call[0]
    starts, ends = call.sizes(1, "starts") or [], call.sizes(2, "ends") or []
    axes = call.axes(3, x.rank) or range(len(starts))
    steps = static(call.sizes(4) or [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        dim = x.shape[axis]
        if is_static([dim, start, end]):
            fixed_dim, *bounds = static([dim, start, end])
            # Going backwards, ONNX clamps a start before the axis to 0, where Python takes nothing.
            require(step > 0 or (bounds[0] >= -fixed_dim and bounds[1] < _ENDLESS), "bounds")
            taken = range(fixed_dim)[bounds[0] : bounds[1] : step]
            x = g.slice(x, axis, taken.start, len(taken), step)
        else:
            require(step > 0, "a symbolic slice that runs backwards")
            first, last = _position(g, start, dim), _position(g, end, dim)
            g.assume_at_most(first, last)
            x = g.slice(x, axis, first, floor_divide(last - first + step - 1, step), step)
    return x


def _position(g: Graph, index: Dim, dim: Dim) -> Dim:
    """A slice's bound as a position, assuming that it needs no clamping where that is unknown."""
    if not isinstance(index, Polynomial) and abs(index) >= _ENDLESS:
        if abs(index) < 2**62:  # A needless guard on the batch would keep it from being cut.
            g.assume_at_most(dim, abs(index))
        return dim if index > 0 else 0
    index = from_start(g, index, dim)
    if at_most(dim, index):
        return dim
    g.assume_at_most(index, dim)
    return index


def from_start(g: Graph, index: Dim, dim: Dim) -> Dim:
    """A negative index counts from the end, and minus a size is taken to be one."""
    if index != 0 and at_most(index, 0):
        g.assume_at_most(index, -1)
        index = dim + index
    g.assume_at_most(0, index)
    return index
