"""Joining tensors along an axis, and splitting them."""

from itertools import accumulate

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.operators.movement.reshape import as_shape
from shoal.operators.registry import lowers


@lowers("Concat")
def concat(g: Graph, call: Call) -> Node:
    return g.concat(call.all(), call.axis(call[0].rank))


@lowers("Split")
def split(g: Graph, call: Call) -> list[Node]:
    x = call[0]
    axis = call.axis(x.rank, 0)
    call.attribute("num_outputs")
    lengths = call.sizes(1, "split")
    if not lengths:
        (dim,) = static([x.shape[axis]])
        each = -(-dim // call.outputs)
        require(call.opset >= 18 or dim % call.outputs == 0, "unequal parts")
        lengths = [*[each] * (call.outputs - 1), dim - each * (call.outputs - 1)]
    g.assume_equal(sum(as_shape(g, lengths)), x.shape[axis])
    starts = accumulate(lengths, initial=0)
    return [g.slice(x, axis, *part) for part in zip(starts, lengths, strict=False)]
