"""Softmax and its kin."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.operators.movement.reshape import flatten_from
from shoal.operators.registry import lowers


@lowers("Softmax")
def softmax(g: Graph, call: Call) -> Node:
    x = call[0]
    require(x.dtype == "float32", "element type")
    if call.opset >= 13:
        return g.along("softmax", x, call.axis(x.rank, -1), zeros="never")
    rows = flatten_from(g, x, call.axis(x.rank, 1))
    return g.reshape(g.along("softmax", rows, -1, zeros="never"), x.shape)


@lowers("LogSoftmax")
def log_softmax(g: Graph, call: Call) -> Node:
    """The largest term stays out of the sum, so that a log-probability near 0 keeps its digits."""
    require(call[0].dtype == "float32", "element type")
    axis = call.axis(call[0].rank, -1 if call.opset >= 13 else 1)
    x = call[0] if call.opset >= 13 else flatten_from(g, call[0], axis)
    shifted = g.map("sub", x, g.reduce("max", x, axis))
    is_peak = g.map("eq", shifted, 0)
    ties = g.map("sub", g.reduce("sum", g.map("cast", is_peak, dtype="float32"), axis), 1)
    rest = g.reduce("sum", g.map("where", is_peak, 0.0, g.map("exp", shifted)), axis)
    return g.reshape(g.map("sub", shifted, _log1p(g, g.map("add", rest, ties))), call[0].shape)


def _log1p(g: Graph, x: Node) -> Node:
    """log(1 + x), scaled by how far rounding moved 1 + x."""
    total = g.map("add", x, 1)
    corrected = g.map("mul", g.map("log", total), g.map("div", x, g.map("sub", total, 1)))
    return g.map("where", g.map("eq", total, 1), x, corrected)
