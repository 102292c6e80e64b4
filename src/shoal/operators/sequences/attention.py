"""ONNX's Attention."""

import math

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.operators.movement.reshape import flatten_from
from shoal.operators.registry import lowers


@lowers("Attention")
def attention(g: Graph, call: Call) -> Node:
    require(not any(call.inputs[4:]), "a key-value cache")
    require(call.attribute("softmax_precision", 1) == 1, "element type")
    require(not call.attribute("softcap"), "a soft cap")
    call.attribute("qk_matmul_output_mode")  # It concerns an output that `lower` refuses.
    query_heads, key_heads = call.attribute("q_num_heads"), call.attribute("kv_num_heads")
    q = _heads(g, call[0], query_heads)
    k, v = (_share_heads(g, _heads(g, call[i], key_heads), q) for i in (1, 2))
    (depth,) = static(q.shape[-1:])
    scale = call.attribute("scale", depth**-0.5)
    require(scale > 0, "a scale that is not positive")
    scores = g.map("mul", g.matmul(q, g.move_axis(k, -1, -2)), scale)
    if mask := call.optional(3):
        g.assume_equal(mask.shape[-1], scores.shape[-1])  # A shorter mask would be padded.
        if mask.dtype == "bool":
            mask = g.map("where", mask, g.const(0, "float32"), -math.inf)
        scores = g.map("add", scores, g.expand(mask, scores.shape))
    if call.attribute("is_causal"):
        visible = g.map("le", g.iota(scores.shape[-2:], 1), g.iota(scores.shape[-2:], 0))
        scores = g.map("add", scores, g.map("where", visible, g.const(0, "float32"), -math.inf))
    y = g.matmul(g.along("softmax", scores, -1, zeros="masked"), v)
    return flatten_from(g, g.move_axis(y, 1, 2), 2) if call[0].rank == 3 else y


def _heads(g: Graph, x: Node, heads: int | None) -> Node:
    """As batch × heads × length × depth."""
    if x.rank == 4:
        return x
    (width,) = static(x.shape[2:])
    require(heads, "the number of heads is missing")
    return g.move_axis(g.reshape(x, (*x.shape[:2], heads or 1, width // (heads or 1))), 2, 1)


def _share_heads(g: Graph, x: Node, q: Node) -> Node:
    """Repeat each head of keys or values for its group of query heads."""
    have, want = static([x.shape[1], q.shape[1]])
    batch, _, *rest = x.shape
    g.assume_equal(batch, q.shape[0])
    x = g.expand(g.reshape(x, (batch, have, 1, *rest)), (batch, have, want // have, *rest))
    return g.reshape(x, (batch, want, *rest))
