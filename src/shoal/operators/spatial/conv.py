"""Convolutions."""

import math
from dataclasses import replace

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.ir.quantising import (
    MOST_FLOAT_TERMS,
    Quantised,
    activation_behind,
    floats,
    less_zero,
    rescaled,
    weights_behind,
)
from shoal.operators.registry import lowers
from shoal.operators.spatial.windows import Windows, windows_of


@lowers("Conv")
def convolution(g: Graph, call: Call) -> Node:
    x, weights, bias = call[0], call[1], call.optional(2)
    require(x.dtype == weights.dtype == "float32", "element type")
    if (a := activation_behind(g, x)) and (w := weights_behind(weights, 0)):
        return g.move_axis(rescaled(g, convolve_integers(g, call, a, w), a, w, bias), -1, 1)
    y = convolve(g, call, x, weights)
    return g.move_axis(g.map("add", y, g.expand(bias, y.shape)) if bias else y, -1, 1)


def convolve_integers(g: Graph, call: Call, x: Quantised, w: Quantised) -> Node:
    """Of the levels less their zero points, exactly: in int32, or else in float32."""
    require(x.levels.dtype == "uint8", "element type")
    weights = w.weights(g)
    _, channels, *taps = static(weights.shape)
    if channels == 1 != x.levels.shape[1] and math.prod(taps) <= MOST_FLOAT_TERMS:
        return convolve(g, call, x.centred(g), floats(g, weights))
    return convolve(g, call, x.levels, weights, x.zero)


def convolve(g: Graph, call: Call, x: Node, weights: Node, zero: Node | None = None) -> Node:
    """Without a bias, and with the result's channels last. Bytes come with their `zero`."""
    require(weights.array is not None, "the filters are not constant")
    features, channels, *taps = static(weights.shape)
    groups = call.attribute("group", 1)
    require(
        call.attribute("kernel_shape", taps) == taps and x.rank == weights.rank, "shapes differ"
    )
    require(groups > 0 and features % groups == 0, "unequal groups")
    g.assume_equal(x.shape[1], channels * groups)
    windows = windows_of(g, call, x.shape[2:], taps)
    x = g.slice(x if zero else _without_zero_padding(x, windows), 1, 0, channels * groups)
    taps_first = g.transpose(weights, [*range(2, x.rank), 1, 0])
    matrix = g.reshape(taps_first, (product(weights.shape[1:]), features))
    if zero:
        sums = windows.apply(g, "conv", [x, matrix, zero], features, groups=groups)
        return less_zero(g, sums, zero, matrix)
    if channels == 1 and groups > 1:
        x = _each_channel_repeated(g, x, features // groups)
        return windows.apply(g, "sliding", [x, matrix], features, kind="sum")
    return windows.apply(g, "conv", [x, matrix], features, groups=groups)


def _without_zero_padding(x: Node, windows: Windows) -> Node:
    """What `x` was before a Pad with zeros, which the windows take over."""
    while x.op == "concat" and x.attributes["axis"] >= 2:
        axis = x.attributes["axis"]
        inner = [i for i, part in enumerate(x.inputs) if part.scalar() != 0]
        if len(inner) != 1:
            break
        before = sum(part.shape[axis] for part in x.inputs[: inner[0]])
        x, span = x.inputs[inner[0]], windows.spans[axis - 2]
        windows.spans[axis - 2] = replace(span, size=x.shape[axis], pad=span.pad + before)
    return x


def _each_channel_repeated(g: Graph, x: Node, times: int) -> Node:
    x = g.move_axis(x, 1, -1)
    repeated = g.expand(g.reshape(x, (*x.shape, 1)), (*x.shape, times))
    return g.move_axis(g.reshape(repeated, (*x.shape[:-1], x.shape[-1] * times)), -1, 1)
