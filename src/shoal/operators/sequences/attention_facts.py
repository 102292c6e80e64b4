"""What the stages other than lowering know of attention. In the words, q is a query and k a key."""

from dataclasses import replace
from functools import partial

from shoal.model.costs import ATTENTION, NoCount, Operands, Products
from shoal.model.graph.typed import TypedNode
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, spelled
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.registry import MICROSOFT, Trait, counts, define, departs, follows_rows, shards


def _attention_mask(site: OutputSite, place: int) -> str:
    rank = len(site.node.shape(place)) if site.node.has(place) else 0
    return "+" + "b.qk"[4 - rank :]


@follows_rows("Attention")
def _attention_rows(site: OutputSite) -> Flow:
    node = site.node
    query, key = ("b.q.", "b.k.") if len(node.shape(0)) == 4 else ("bq.", "bk.")
    words = f"{query} {key} {key} {_attention_mask(site, 3)} b~ b~ b"
    # A causal mask, like a window, depends on where the query is.
    return site.spelled(words, f"{query} b~ b~ b~", ordered="q")


@follows_rows("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention_rows(site: OutputSite) -> Flow:
    node = site.node
    key = "bk." if node.has(1) and len(node.shape(1)) == 3 else "b~"
    query = "bq." if key == "bk." else "b~"
    words = f"{query} {key} {key} - {_key_mask(site, 4)} {_attention_mask(site, 5)} b~ b~"
    return site.spelled(words, "bq. b~ b~", ordered="q")


@follows_rows("Attention", domain=MICROSOFT)
def _fused_attention_rows(site: OutputSite) -> Flow:
    words = f"bq. - - {_key_mask(site, 3)} .b~ {_attention_mask(site, 5)}"
    flow = site.spelled(words, "bq. .b~", ordered="q")
    keys = site.lettered(0, "bk.", [*".b"] if site.place else ["b"])
    return replace(flow, operands=[*flow.operands, keys])


def _key_mask(site: OutputSite, place: int) -> str:
    rank = len(site.node.shape(place)) if site.node.has(place) else 0
    return {2: "bk", 3: "bqk"}.get(rank, "b~")


@follows_rows("RotaryEmbedding")
def _rotary_rows(site: OutputSite) -> Flow:
    word = "b.t." if site.rank == 4 else "bt."
    return site.spelled(f"{word} - - +bt" if site.node.has(3) else f"{word} +bt. +bt.", word)


@follows_rows("RotaryEmbedding", domain=MICROSOFT)
def _fused_rotary_rows(site: OutputSite) -> Flow:
    word = "b.t." if site.rank == 4 else "bt."
    positions = "bt" if len(site.node.shape(1)) == 2 else "-"
    return site.spelled(f"{word} {positions} - -", word, ordered="t")


@follows_rows("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_rows(site: OutputSite) -> Flow:
    flow = site.spelled("bt bt - - - - - bt +bt", "bt. b bt.", ordered="t")
    if site.place != 1:
        return flow
    # The second output counts each row's tokens, from the mask alone.
    operands = [site.lettered(7, "bt", ["b"])] if site.node.has(7) else []
    return replace(flow, operands=operands, sizes=site.node.inputs[:1], repeats=(0,))


@counts("Attention", work=ATTENTION)
@counts("FlexAttention", domain="ai.onnx.preview", work=ATTENTION)
def _attention_cost(x: Operands, past: int = 4) -> Products:
    """Every query meets every key twice: for its score, and for its share of the result."""
    if len(x[0]) == 5 or (x.has(1) and len(x[1]) == 5):  # Queries, keys and values in one tensor.
        raise NoCount
    queries = x[0] if x.has(1) else x.result
    for keys in (x[1 if x.has(1) else 0][-2], x[past][-2] if x.has(past) else 0):
        yield *queries, keys
        yield *x.result, keys


@counts("Attention", domain=MICROSOFT, work=ATTENTION)
def _projecting_attention_cost(x: Operands, past: int = 4) -> Products:
    *rows, _ = x[0]
    yield *rows, *x[1]
    widths = x.attribute("qkv_hidden_sizes").ints
    for keys in (rows[-1], x[past][-2] if x.has(past) else 0):
        yield *rows, widths[0] if widths else x.result[-1], keys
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


@shards("RotaryEmbedding")
def _rotary_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(len(site.result) == 4 and cut.axis == 1)
    return [cut]


@departs("Attention")
def _attention_departure(node: TypedNode) -> str | None:
    if node.get("is_causal") and node.has(4):
        return "aligns the causal mask differently when there are past keys"
    if node.has(3) and node.has(6):
        return "refuses a mask that is shorter than the padded keys"
    return None


for _name, _cost in {
    "MultiHeadAttention": partial(_attention_cost, past=6),
    "GroupQueryAttention": partial(_attention_cost, past=3),
    "QAttention": partial(_projecting_attention_cost, past=8),
}.items():
    define(_name, domain=MICROSOFT, cost=_cost, work=ATTENTION)
define("LinearAttention", rows=spelled("b~ b~ b~ b~ b~ b~", "b~ b~ b~"))
define("LinearAttention", traits=Trait.PARTIAL | Trait.UNCOUNTED)
