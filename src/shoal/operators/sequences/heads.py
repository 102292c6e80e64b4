"""What all attention operators share. Heads are batch × heads × length × depth."""

import math
from collections.abc import Sequence

from shoal.base.sizes import Dim, Shape
from shoal.ir.graph import Graph, Node, require, static
from shoal.operators.movement.reshape import flatten_from


def split_heads(g: Graph, x: Node, heads: int | None) -> Node:
    """From batch × length × width. Heads that are already split stay as they are."""
    if x.rank == 4:
        return x
    (width,) = static(x.shape[2:])
    require(heads, "the number of heads is missing")
    return g.move_axis(g.reshape(x, (*x.shape[:2], heads or 1, width // (heads or 1))), 2, 1)


def join_heads(g: Graph, x: Node) -> Node:
    return flatten_from(g, g.move_axis(x, 1, 2), 2)


def side_by_side(g: Graph, x: Node, widths: Sequence[int]) -> list[Node]:
    """Queries, keys and values that are packed along the last axis."""
    g.assume_equal(sum(widths), x.shape[-1])
    return [g.slice(x, x.rank - 1, sum(widths[:i]), width) for i, width in enumerate(widths)]


def score(g: Graph, q: Node, k: Node, scale: float | None, cap: float = 0) -> Node:
    """The scaled products of queries and keys, held softly within ±`cap` unless that is 0."""
    (depth,) = static(q.shape[-1:])
    scale = depth**-0.5 if scale is None else scale
    require(scale > 0 and cap >= 0, "a scale that is not positive")
    products = g.matmul(q, g.move_axis(_for_each_head(g, k, q), -1, -2))
    if not cap:
        return g.map("mul", products, scale)
    return g.map("mul", g.map("tanh", g.map("mul", products, scale / cap)), cap)


def weighted_sum(g: Graph, weights: Node, v: Node) -> Node:
    return g.matmul(weights, _for_each_head(g, v, weights))


def distances(g: Graph, scores: Shape, past: Node) -> Node:
    """How far each key lies before each query, where `past` keys precede the first query."""
    return g.map("sub", g.map("add", g.iota(scores[-2:], 0), past), g.iota(scores[-2:], 1))


def penalty(g: Graph, visible: Node, otherwise: float = -math.inf) -> Node:
    """What a mask adds to the scores."""
    return g.map("where", visible, g.const(0, "float32"), otherwise)


def padded(g: Graph, bias: Node, keys: Dim) -> Node:
    """A bias that is too short hides the keys past its end."""
    g.assume_at_most(bias.shape[-1], keys)
    rest = g.full((*bias.shape[:-1], keys - bias.shape[-1]), -math.inf, "float32")
    return g.concat([bias, rest], bias.rank - 1)


def by_row(g: Graph, numbers: Node, batch: Node) -> Node:
    """One integer for each row of `batch`, in a shape that broadcasts to the scores."""
    return g.map("cast", g.reshape(numbers, (batch.shape[0], 1, 1, 1)), dtype="int64")


def _for_each_head(g: Graph, x: Node, q: Node) -> Node:
    """Repeats each head of keys or values for its group of query heads. See `share_heads`."""
    have, want = static([x.shape[1], q.shape[1]])
    batch, _, *rest = x.shape
    g.assume_equal(batch, q.shape[0])
    x = g.expand(g.reshape(x, (batch, have, 1, *rest)), (batch, have, want // have, *rest))
    return g.reshape(x, (batch, want, *rest))
