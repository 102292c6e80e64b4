"""ONNX Runtime's Attention and QAttention, which project their input, and MultiHeadAttention."""

from dataclasses import replace
from functools import partial

import numpy as np

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.ir.quantising import Quantised
from shoal.model.costs import ATTENTION, Operands, Products
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.quantised.integer_products import float_product
from shoal.operators.quantised.operands import whole
from shoal.operators.registry import MICROSOFT, Trait, counts, define, follows_rows, lowers
from shoal.operators.sequences.attention import attention_cost, mask_word
from shoal.operators.sequences.heads import (
    by_row,
    distances,
    join_heads,
    penalty,
    score,
    side_by_side,
    split_heads,
    weighted_sum,
)

_LOWEST = float(np.finfo("float32").min)


@lowers("Attention", "QAttention", domain=MICROSOFT, traits=Trait.HEAVY)
def projecting_attention(g: Graph, call: Call) -> list[Node]:
    require(not call.attribute("do_rotary"), "rotary positions")
    require(not call.attribute("past_present_share_buffer"), "a cache that shares its buffer")
    call.attribute("rotary_embedding_dim")
    require(call[0].rank == 3 and call[1].rank == 2, "rank")
    if call.op_type == "QAttention":
        x = whole(g, call[0], call[3], call.optional(6))
        weights = Quantised.of(g, call[1], call[4], call.optional(7))
        packed = float_product(g, x, weights, call[2])
        mask, past, bias = call.optional(5), call.optional(8), None
    else:
        packed = _plus(g, g.matmul(call[0], call[1]), call.optional(2))
        mask, past, bias = call.optional(3), call.optional(4), call.optional(5)
    widths = call.attribute("qkv_hidden_sizes") or [static(packed.shape[2:])[0] // 3] * 3
    heads = call.attribute("num_heads")
    q, k, v = (split_heads(g, part, heads) for part in side_by_side(g, packed, widths))
    if k.shape != v.shape:
        require(past is None, "a cache of unlike keys and values")
        return [_attend(g, call, q, k, v, mask, bias, None)]
    present = g.concat([g.reshape(part, (1, *part.shape)) for part in (k, v)], 0)
    if past:
        present = g.concat([past, present], 3)
        k, v = (g.reshape(g.slice(present, 0, i, 1), present.shape[1:]) for i in (0, 1))
    return [_attend(g, call, q, k, v, mask, bias, past), present]


@lowers("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(g: Graph, call: Call) -> list[Node]:
    require(not any(call.inputs[8:]), "a cache that shares its buffer")
    require(call[0].rank == 3 and call[1].rank == call[2].rank in (3, 4), "packed heads")
    parts, heads = [call[i] for i in range(3)], call.attribute("num_heads")
    if biases := call.optional(3):
        require(call[1].rank == 3, "a bias for keys that are split into heads")
        rows = side_by_side(g, biases, static([x.shape[2] for x in parts]))
        parts = [_plus(g, x, row) for x, row in zip(parts, rows, strict=True)]
    q, k, v = (split_heads(g, x, heads) for x in parts)
    if call.optional(6) or call.optional(7):
        require(call[1].rank == 3, "a cache beside keys that are split into heads")
        k, v = g.concat([call[6], k], 2), g.concat([call[7], v], 2)
    mask, bias, past = (call.optional(i) for i in (4, 5, 6))
    return [_attend(g, call, q, k, v, mask, bias, past), k, v]


def _plus(g: Graph, x: Node, bias: Node | None) -> Node:
    return g.map("add", x, g.expand(bias, x.shape)) if bias else x


def _attend(
    g: Graph,
    call: Call,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    bias: Node | None,
    past: Node | None,
) -> Node:
    scores = score(g, q, k, call.attribute("scale") or None)
    hidden = call.attribute("mask_filter_value", -10000.0)
    added = penalty(g, _visible(g, mask, scores), hidden) if mask else None
    if call.attribute("unidirectional"):
        # ONNX Runtime takes the new keys to be the queries' own.
        before = past.shape[-2] if past else 0
        g.assume_equal(before + q.shape[2], k.shape[2])
        is_earlier = g.map("le", 0, distances(g, scores.shape, g.size(before)))
        added = g.map("where", is_earlier, added or g.const(0, "float32"), _LOWEST)
    weights = g.along("softmax", _plus(g, _plus(g, scores, bias), added), -1, zeros="never")
    return join_heads(g, weighted_sum(g, weights, v))


def _visible(g: Graph, mask: Node, scores: Node) -> Node:
    """A mask has 1 for each visible key, or else the rows' ends and perhaps then their starts."""
    batch, keys = scores.shape[0], scores.shape[3]
    if mask.rank > 1:
        require(mask.rank < 4, "a mask of four axes")
        lines = mask.shape[1] if mask.rank == 3 else 1
        mask = g.reshape(mask, (mask.shape[0], 1, lines, mask.shape[-1]))
        return g.map("lt", 0, mask)
    key = g.iota((keys,), 0)
    if mask.shape != (2 * batch,):
        return g.map("lt", key, by_row(g, mask, scores))
    end, start = (by_row(g, g.slice(mask, 0, first, batch), scores) for first in (0, batch))
    return g.map("and", g.map("le", start, key), g.map("lt", key, end))


@follows_rows("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention_rows(site: OutputSite) -> Flow:
    node = site.node
    key = "bk." if node.has(1) and len(node.shape(1)) == 3 else "b~"
    query = "bq." if key == "bk." else "b~"
    words = f"{query} {key} {key} - {_key_mask(site, 4)} {mask_word(site, 5)} b~ b~"
    return site.spelled(words, "bq. b~ b~", ordered="q")


@follows_rows("Attention", domain=MICROSOFT)
def _fused_attention_rows(site: OutputSite) -> Flow:
    words = f"bq. - - {_key_mask(site, 3)} .b~ {mask_word(site, 5)}"
    flow = site.spelled(words, "bq. .b~", ordered="q")
    keys = site.lettered(0, "bk.", [*".b"] if site.place else ["b"])
    return replace(flow, operands=[*flow.operands, keys])


def _key_mask(site: OutputSite, place: int) -> str:
    rank = len(site.node.shape(place)) if site.node.has(place) else 0
    return {2: "bk", 3: "bqk"}.get(rank, "b~")


@counts("Attention", domain=MICROSOFT, work=ATTENTION)
def _projecting_attention_cost(x: Operands, past: int = 4) -> Products:
    *rows, _ = x[0]
    yield *rows, *x[1]
    widths = x.attribute("qkv_hidden_sizes").ints
    for keys in (rows[-1], x[past][-2] if x.has(past) else 0):
        yield *rows, widths[0] if widths else x.result[-1], keys
        yield *x.result, keys


define("MultiHeadAttention", domain=MICROSOFT, cost=partial(attention_cost, past=6))
define("QAttention", domain=MICROSOFT, cost=partial(_projecting_attention_cost, past=8))
define("MultiHeadAttention", "QAttention", domain=MICROSOFT, work=ATTENTION)
