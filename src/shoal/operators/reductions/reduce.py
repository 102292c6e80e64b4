"""The Reduce operators."""

import math
from functools import partial, reduce

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.operators.registry import lowers


@lowers("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
@lowers("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduction(g: Graph, call: Call) -> Node:
    x, kind = call[0], call.op_type.removeprefix("Reduce").lower()
    axes = call.axes(1, x.rank)
    require(not call.attribute("noop_with_empty_axes") or axes, "no axes")
    require(x.rank and (x.dtype == "float32" or kind == "sum"), "element type or rank")
    axes = sorted(axes or range(x.rank), reverse=True)
    kept = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)

    def over_axes(kind: str, terms: Node) -> Node:
        return reduce(partial(g.reduce, kind), axes, terms)

    if kind in ("max", "min"):
        y = over_axes(kind, x)
    elif kind == "logsumexp":
        peak = over_axes("max", x)
        shift = g.map("where", g.map("lt", g.map("abs", peak), math.inf), peak, 0.0)
        powers = g.map("exp", g.map("sub", x, shift))
        y = g.map("add", g.map("log", over_axes("sum", powers)), shift)
    elif kind in ("l2", "sumsquare"):
        y = over_axes("sum", g.map("mul", x, x))
    else:
        y = over_axes("sum", g.map("abs", x) if kind == "l1" else x)
    if kind == "mean":
        count = product(x.shape[axis] for axis in axes)
        g.assume_at_most(1, count)  # The mean of nothing is not defined.
        y = g.map("div", y, g.map("cast", g.const(count), dtype=x.dtype))
    if kind in ("l2", "logsum"):
        y = g.map("sqrt" if kind == "l2" else "log", y)
    return y if call.attribute("keepdims", 1) else g.reshape(y, kept)
