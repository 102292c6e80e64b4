"""Moves for `RandomGraph` in the forms that decoders are made of."""

import numpy as np
from plan.support import END, MS


def _scatter(g, x):
    axis, other = g.axis(x), g.partner(x)
    length = g.arrays[x][0].shape[axis]
    if g.r.random() < 0.5:
        row = g.op("Slice", g.op("Expand", other, g.op("Shape", x)), [0], [1], [0])
        return g.op("ScatterND", x, [[g.r.choice([0, -1])]], row)
    g.need(g.dtype(x) != "bool" and x not in g.inexact)
    indices = g.op("Clip", g.op("Cast", x, to=7), -length, length - 1)
    return g.op("ScatterElements", x, indices, x, axis=axis, reduction=g.r.choice(["add", "max"]))


def _fused(g, x):
    g.need(g.shape(x) and g.shape(x)[-1])
    x, row = g.as_float(x), g.numbers(g.shape(x)[-1:], "float32")
    match g.r.randrange(4):
        case 0:
            return g.op(g.r.choice(["BiasGelu", "FastGelu"]), x, row, **MS)
        case 1:
            kind = g.r.choice(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
            return g.op(kind, x, g.op("Tanh", x), row, row, epsilon=0.1, **MS)
        case 2:
            weights, how = g.normal(len(row), 24), {"unidirectional": g.r.randint(0, 1), **MS}
            return g.op("Attention", x, weights, g.normal(24), num_heads=2, **how)
    return g.op("MultiHeadAttention", x, x, g.op("Tanh", x), num_heads=1, **MS)


def _rotation(g, x):
    g.need(g.shape(x) and g.shape(x)[-1] and g.dtype(x) != "bool")
    half = g.shape(x)[-1] // 2
    first, second = g.op("Slice", x, [0], [half], [-1]), g.op("Slice", x, [half], [END], [-1])
    turned = g.op("Concat", g.op("Neg", second), first, axis=-1)
    g.pool += [turned] * (g.r.random() < 0.2)
    return g.op("Add", g.op("Mul", x, g.partner(x)), g.op("Mul", turned, g.partner(x)))


def _cached_attention(g, x):
    """Groups of heads over a cache, which may be empty, under a causal mask."""
    g.need(len(g.shape(x)) == 3)
    x, group = g.op("Tanh", g.as_float(x)), g.r.choice([2, 3])
    past = g.op("Slice", x, [g.r.choice([0, 1])], [END], [1])
    cache = g.op("Concat", g.op("Neg", past), x, axis=1)
    g.pool.append(cache)
    repeated = g.op("Expand", g.op("Unsqueeze", cache, [1]), [1, group, 1, 1])
    keys = g.op("Reshape", repeated, g.op("Mul", g.op("Shape", cache), [group, 1, 1]))
    queries = g.op("Tile", x, [group, 1, 1])
    scores = g.op("MatMul", queries, g.op("Transpose", keys, perm=[0, 2, 1]))
    ones = g.op("Expand", np.float32(1), g.op("Shape", scores, start=1))
    seen = g.op("Trilu", ones, g.op("Squeeze", g.size(past, 1)), upper=0)
    bias = g.op("Mul", g.op("Sub", seen, 1.0), 3e38, bounded=False)
    return g.op("MatMul", g.op("Softmax", g.op("Add", scores, bias, bounded=False)), keys)


DECODER_MOVES = [_scatter, _fused, _rotation, _cached_attention, _cached_attention]
