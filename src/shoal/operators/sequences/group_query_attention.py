"""ONNX Runtime's GroupQueryAttention, in which ONNX Runtime GenAI's decoders are written.

Each row's cache is filled from its start, to a length of its own. The cache has room for the
longest row, or more if the past already had, as one that shares its buffer with the present does.
"""

import math
from functools import partial

from shoal.base.sizes import Dim, greatest
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require, static
from shoal.model.costs import ATTENTION
from shoal.operators.movement.gather import forward_only, looked_up
from shoal.operators.registry import MICROSOFT, define, lowers
from shoal.operators.sequences.attention import attention_cost
from shoal.operators.sequences.heads import (
    by_row,
    distances,
    join_heads,
    padded,
    score,
    side_by_side,
    split_heads,
    weighted_sum,
)
from shoal.operators.sequences.rotary import rotated


@lowers("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(g: Graph, call: Call) -> list[Node]:
    require(not any(call.inputs[12:]), "a quantised cache, norms or packed rows")
    require(call.attribute("causal", 1) and not call.attribute("qk_output"), "not a plain decoder")
    q, k, v = _heads(g, call)
    (total,), new = call.sizes(6) or [], q.shape[2]
    g.assume_at_most(1, q.shape[0] * new)
    if call.optional(3):
        g.assume_at_most(new, total)
        places = greatest(total, call[3].shape[2])
    else:
        g.assume_equal(new, places := total)
    lengths = g.map("add", by_row(g, call[5], q), 1)
    # A first prompt is padded at its end. Later tokens are the last of their rows.
    is_first = g.map("eq", g.size(new), g.size(total))
    past = g.map("sub", lengths, g.size(new))
    is_unpadded = lengths.scalar() == total
    if not is_unpadded:
        past = g.map("where", is_first, 0, past)
    positions = g.map("add", g.iota((new, 1), 0), past)

    is_interleaved = bool(call.attribute("rotary_interleaved"))
    if call.attribute("do_rotary"):
        angles = g.reshape(positions, (q.shape[0], new))
        if given := call.optional(9):  # A first prompt counts on from the first of them.
            start = g.slice(g.slice(given, 0, 0, 1), 1, 0, 1)
            angles = g.map("where", is_first, g.map("add", angles, start), given)
        tables = [looked_up(g, call[i], angles) for i in (7, 8)]
        q, k = (rotated(g, x, tables, is_interleaved) for x in (q, k))
    if is_unpadded and call.optional(3) and call[3].shape[2] + new == total:
        k, v = g.concat([call[3], k], 2), g.concat([call[4], v], 2)
    else:
        coordinates: list[int | Node] = [0, 1, forward_only(g, positions, places), 3]
        k, v = (
            g.scatter(_kept(g, call.optional(i), x, past, places), x, coordinates)
            for i, x in ((3, k), (4, v))
        )

    scores = score(g, q, k, call.attribute("scale") or None, call.attribute("softcap", 0))
    if bias := call.optional(10):
        scores = g.map("add", scores, g.expand(padded(g, bias, places), scores.shape))
    before = distances(g, scores.shape, past)
    visible = g.map("le", 0, before)
    if not is_unpadded:
        visible = g.map("and", visible, g.map("lt", g.iota((places,), 0), lengths))
    if (window := call.attribute("local_window_size", -1)) != -1:
        require(window > 0, "a window of no keys")
        visible = g.map("and", visible, g.map("lt", before, window))
    weights = _softmax(g, call, g.map("where", visible, scores, -math.inf))
    return [join_heads(g, weighted_sum(g, weights, v)), k, v]


def _softmax(g: Graph, call: Call, scores: Node) -> Node:
    """A sink is one more score for each head, whose weight goes to no value."""
    smooth = g.const([0], "float32") if call.attribute("smooth_softmax") == 1 else None
    if (sinks := call.optional(11) or smooth) is None:
        return g.along("softmax", scores, -1, zeros="masked")
    sinks = g.expand(g.reshape(sinks, (*sinks.shape, 1, 1)), replaced(scores.shape, 3, 1))
    weights = g.along("softmax", g.concat([scores, sinks], 3), -1, zeros="masked")
    return g.slice(weights, 3, 0, scores.shape[3])


def _heads(g: Graph, call: Call) -> list[Node]:
    counts = [call.attribute("num_heads", 0), *[call.attribute("kv_num_heads", 0)] * 2]
    require(call[0].rank == 3 and min(counts) > 0, "rank or heads")
    if call.optional(1):
        parts = [call[0], call[1], call[2]]
    else:
        depth = static(call[0].shape[2:])[0] // sum(counts)
        parts = side_by_side(g, call[0], [count * depth for count in counts])
    return [split_heads(g, x, count) for x, count in zip(parts, counts, strict=True)]


def _kept(g: Graph, cache: Node | None, like: Node, past: Node, places: Dim) -> Node:
    """Each row's first `past` entries, then zeros. The rest of a buffer may hold anything."""
    if cache is None:
        return g.full(replaced(like.shape, 2, places), 0, "float32")
    have = cache.shape[2]
    cache = g.expand(cache, replaced(like.shape, 2, have))
    kept = g.map("where", g.map("lt", g.iota((have, 1), 0), past), cache, 0)
    return g.concat([kept, g.full(replaced(like.shape, 2, places - have), 0, "float32")], 2)


define(
    "GroupQueryAttention", domain=MICROSOFT, cost=partial(attention_cost, past=3), work=ATTENTION
)
