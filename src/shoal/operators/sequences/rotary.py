"""Rotary position embeddings, ONNX's and ONNX Runtime's."""

from collections.abc import Sequence

import numpy as np

from shoal.base.sizes import Dim, product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.movement.gather import gathered, looked_up
from shoal.operators.registry import MICROSOFT, follows_rows, lowers, shards
from shoal.operators.sequences.heads import join_heads, split_heads


@lowers("RotaryEmbedding")
def rotary_embedding(g: Graph, call: Call) -> Node:
    x, tables = split_heads(g, call[0], call.attribute("num_heads")), [call[1], call[2]]
    if positions := call.optional(3):
        tables = [gathered(g, table, positions, 0) for table in tables]
    return _rotated_input(g, call, x, tables, call.attribute("rotary_embedding_dim") or x.shape[3])


@lowers("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_from_offset(g: Graph, call: Call) -> Node:
    require(not call.attribute("is_packed_batching"), "packed rows")
    require(call.attribute("scale", 1) == 1, "a scale")
    positions, (half,) = call[1], static(call[2].shape[1:])
    size = call.attribute("rotary_embedding_dim") or 2 * half
    heads = call.attribute("num_heads") or static(call[0].shape[-1:])[0] // size
    x = split_heads(g, call[0], heads)
    if positions.rank < 2:  # The first position alone.
        positions = g.map("add", g.iota((1, x.shape[2]), 1), g.reshape(positions, ()))
    else:
        g.assume_equal(product(positions.shape), x.shape[0] * x.shape[2])
    return _rotated_input(g, call, x, [looked_up(g, call[i], positions) for i in (2, 3)], size)


def _rotated_input(g: Graph, call: Call, x: Node, tables: Sequence[Node], size: Dim) -> Node:
    g.assume_equal(2 * tables[0].shape[-1], size)
    y = rotated(g, x, tables, bool(call.attribute("interleaved")))
    return join_heads(g, y) if call[0].rank == 3 else y


def rotated(g: Graph, x: Node, tables: Sequence[Node], is_interleaved: bool) -> Node:
    """Turns pairs of each head's first numbers by cosines and sines, batch × length × pairs.

    Each number becomes itself·cos ± its partner·sin, which is one pass with no copy.
    """
    pairs, depth = static([tables[0].shape[-1], x.shape[3]])
    require(2 * pairs <= depth and all(table.rank == 3 for table in tables), "too many angles")
    head = g.slice(x, 3, 0, 2 * pairs)
    if is_interleaved:
        places = np.arange(2 * pairs)
        partners, signs = gathered(g, head, g.const(places ^ 1), 3), places % 2 * 2 - 1
        cos, sin = (gathered(g, _with_axes(g, t), g.const(places // 2), 3) for t in tables)
    else:
        head = g.reshape(head, (*x.shape[:3], 2, pairs))
        partners, signs = g.slice(head, 3, 1, 2, -1), np.array([[-1], [1]])
        cos, sin = (_with_axes(g, t, 1) for t in tables)
    sin = g.map("mul", sin, g.const(signs, "float32"))
    straight, across = (
        g.map("mul", y, g.expand(t, y.shape)) for y, t in ((head, cos), (partners, sin))
    )
    y = g.reshape(g.map("add", straight, across), (*x.shape[:3], 2 * pairs))
    return g.concat([y, g.slice(x, 3, 2 * pairs, depth - 2 * pairs)], 3)


def _with_axes(g: Graph, table: Node, *halves: int) -> Node:
    """With an axis for the heads, and perhaps one for the halves of a head."""
    batch, length, pairs = table.shape
    return g.reshape(table, (batch, 1, length, *halves, pairs))


@follows_rows("RotaryEmbedding")
def _rotary_rows(site: OutputSite) -> Flow:
    word = "b.t." if site.rank == 4 else "bt."
    return site.spelled(f"{word} - - +bt" if site.node.has(3) else f"{word} +bt. +bt.", word)


@follows_rows("RotaryEmbedding", domain=MICROSOFT)
def _fused_rotary_rows(site: OutputSite) -> Flow:
    word = "b.t." if site.rank == 4 else "bt."
    positions = "bt" if len(site.node.shape(1)) == 2 else "-"
    return site.spelled(f"{word} {positions} - -", word, ordered="t")


@shards("RotaryEmbedding")
def _rotary_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(len(site.result) == 4 and cut.axis == 1)
    return [cut]
