"""ONNX Runtime's norms of a sum: of a residual connection, or of a token's embeddings."""

from dataclasses import replace

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, spelled
from shoal.operators.movement.gather import looked_up
from shoal.operators.registry import MICROSOFT, define, follows_rows, lowers


@lowers("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(g: Graph, call: Call) -> list[Node]:
    require(not call.wants(1) and not call.wants(2), "optional outputs")
    x, center = call[0], call.op_type == "SkipLayerNormalization"
    total = g.map("add", x, g.expand(call[1], x.shape))
    if bias := call.optional(4 if center else 3):
        total = g.map("add", total, g.expand(bias, x.shape))
    y = _normalised(g, call, total, call[2], call.optional(3) if center else None, center)
    return [y, y, y, total]


@lowers("EmbedLayerNormalization", domain=MICROSOFT)
def embed_normalization(g: Graph, call: Call) -> list[Node]:
    ids, mask = call[0], call.optional(7)
    call.attribute("mask_index_type")  # The CPU's operator ignores it.
    require(ids.rank == 2, "rank")
    total = looked_up(g, call[2], ids)
    if positions := call.optional(8):
        placed = looked_up(g, call[3], positions)
    else:
        g.assume_at_most(ids.shape[1], call[3].shape[0])
        placed = g.slice(call[3], 0, 0, ids.shape[1])
    total = g.map("add", total, g.expand(placed, total.shape))
    if segments := call.optional(1):
        total = g.map("add", total, g.expand(looked_up(g, call[4], segments), total.shape))
    lengths = g.full(ids.shape[:1], 0, "int32")
    if mask:
        ones = g.map("cast", g.map("eq", g.expand(mask, ids.shape), 1), dtype="int32")
        lengths = g.reshape(g.reduce("sum", ones, 1), ids.shape[:1])
    return [_normalised(g, call, total, call[5], call[6], center=True), lengths, total]


def _normalised(g: Graph, call: Call, x: Node, gain: Node, bias: Node | None, center: bool) -> Node:
    require(x.dtype == "float32", "element type")
    y = g.along("norm", x, -1, center=center, epsilon=call.attribute("epsilon", 1e-12))
    y = g.map("mul", y, g.expand(gain, x.shape))
    return g.map("add", y, g.expand(bias, x.shape)) if bias else y


@follows_rows("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_rows(site: OutputSite) -> Flow:
    flow = site.spelled("bt bt - - - - - bt +bt", "bt. b bt.", ordered="t")
    if site.place != 1:
        return flow
    # The second output counts each row's tokens, from the mask alone.
    operands = [site.lettered(7, "bt", ["b"])] if site.node.has(7) else []
    return replace(flow, operands=operands, sizes=site.node.inputs[:1], repeats=(0,))


for _name in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
    define(_name, domain=MICROSOFT, rows=spelled("*. *. - - -", "*. *. *. *."))
