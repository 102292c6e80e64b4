"""ONNX's Attention."""

from dataclasses import replace
from functools import partial, reduce

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.costs import ATTENTION, NoCount, Operands, Products
from shoal.model.graph.typed import TypedNode
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, spelled
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.registry import Trait, counts, define, departs, follows_rows, lowers, shards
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


def mask_word(site: OutputSite, place: int) -> str:
    """In the words for attention's rows, q is a query and k a key."""
    rank = len(site.node.shape(place)) if site.node.has(place) else 0
    return "+" + "b.qk"[4 - rank :]


@follows_rows("Attention")
def _attention_rows(site: OutputSite) -> Flow:
    node = site.node
    query, key = ("b.q.", "b.k.") if len(node.shape(0)) == 4 else ("bq.", "bk.")
    words = f"{query} {key} {key} {mask_word(site, 3)} b~ b~ b"
    # A causal mask, like a window, depends on where the query is.
    return site.spelled(words, f"{query} b~ b~ b~", ordered="q")


@counts("Attention", work=ATTENTION)
@counts("FlexAttention", domain="ai.onnx.preview", work=ATTENTION)
def attention_cost(x: Operands, past: int = 4) -> Products:
    """Every query meets every key twice: for its score, and for its share of the result."""
    if len(x[0]) == 5 or (x.has(1) and len(x[1]) == 5):  # Queries, keys and values in one tensor.
        raise NoCount
    queries = x[0] if x.has(1) else x.result
    for keys in (x[1 if x.has(1) else 0][-2], x[past][-2] if x.has(past) else 0):
        yield *queries, keys
        yield *x.result, keys


@shards("Attention")
def _attention_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(not any(site.node.inputs[4:]) and len(cut.sections) == 1)
    is_flat = len(site.result) == 3
    names = ("q_num_heads", "kv_num_heads")
    heads = [site.node.get(x) if is_flat else site.shape(i)[1] for i, x in enumerate(names)]
    insist(cut.axis == (2 if is_flat else 1) and site.result[cut.axis] == cut.period)
    insist(all(isinstance(count, int) and count % cut.units == 0 for count in heads))
    widths = [site.shape(place)[cut.axis] for place in range(3)]
    insist(all(isinstance(width, int) for width in widths))
    by_head = replace(cut, axis=1, sections=(heads[0] // cut.units,))
    mask = site.broadcast(3, by_head, (1, heads[0], 1, 1))
    return [*(replace(cut, sections=(width // cut.units,)) for width in widths), mask]


@departs("Attention")
def _attention_departure(node: TypedNode) -> str | None:
    if node.get("is_causal") and node.has(4):
        return "aligns the causal mask differently when there are past keys"
    if node.has(3) and node.has(6):
        return "refuses a mask that is shorter than the padded keys"
    return None


define("LinearAttention", rows=spelled("b~ b~ b~ b~ b~ b~", "b~ b~ b~"))
define("LinearAttention", traits=Trait.PARTIAL | Trait.UNCOUNTED)
