"""ONNX's Attention."""

from functools import partial, reduce

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.operators.registry import lowers
from shoal.operators.sequences.heads import (
    by_row,
    distances,
    join_heads,
    padded,
    penalty,
    score,
    split_heads,
    weighted_sum,
)


@lowers("Attention")
def attention(g: Graph, call: Call) -> list[Node]:
    require(call.attribute("softmax_precision", 1) == 1, "element type")
    query_heads, key_heads = call.attribute("q_num_heads"), call.attribute("kv_num_heads")
    q = split_heads(g, call[0], query_heads)
    k, v = (split_heads(g, call[i], key_heads) for i in (1, 2))
    past = g.size(0)
    if call.optional(4) or call.optional(5):
        require(call.optional(6) is None, "a cache beside the keys' lengths")
        k, v, past = g.concat([call[4], k], 2), g.concat([call[5], v], 2), g.size(call[4].shape[2])
    scale, cap = call.attribute("scale"), call.attribute("softcap", 0)
    capped = masked = score(g, q, k, scale, cap)
    if mask := call.optional(3):
        bias = padded(g, penalty(g, mask) if mask.dtype == "bool" else mask, k.shape[2])
        masked = g.map("add", masked, g.expand(bias, masked.shape))
    if visible := _visible(g, call, masked, past):
        masked = g.map("add", masked, penalty(g, visible))
    weights = g.along("softmax", masked, -1, zeros="masked")
    y = weighted_sum(g, weights, v)
    stages = (score(g, q, k, scale), capped, masked, weights)
    shown = stages[call.attribute("qk_matmul_output_mode", 0)]
    return [join_heads(g, y) if call[0].rank == 3 else y, k, v, shown]


def _visible(g: Graph, call: Call, scores: Node, past: Node) -> Node | None:
    """The keys that each query's position lets it see, or None for all."""
    tests = []
    if lengths := call.optional(6):
        lengths = by_row(g, lengths, scores)
        tests.append(g.map("lt", g.iota(scores.shape[-1:], 0), lengths))
        past = g.map("sub", lengths, g.size(scores.shape[2]))
    before, after = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    require(min(before, after) >= -1, "a negative window")
    after = 0 if call.attribute("is_causal") else after
    if before >= 0:
        tests.append(g.map("le", distances(g, scores.shape, past), before))
    if after >= 0:
        tests.append(g.map("le", -after, distances(g, scores.shape, past)))
    return reduce(partial(g.map, "and"), tests) if tests else None
