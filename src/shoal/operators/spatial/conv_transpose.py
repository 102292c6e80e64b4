"""ConvTranspose."""

import math

import numpy as np

from shoal.ir.attributes import Span
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.model.costs import CONVOLUTIONS, Operands, Products
from shoal.model.rows.rules import by_first_axis
from shoal.operators.registry import Trait, counts, define, lowers
from shoal.operators.spatial.conv import convolution_axes, convolution_shapes
from shoal.operators.spatial.windows import Windows


@lowers("ConvTranspose")
def transposed_convolution(g: Graph, call: Call) -> Node:
    """A plain convolution gives each input pixel's stride × stride outputs as its channels."""
    x, weights, bias = call[0], call[1], call.optional(2)
    require(weights.array is not None and x.dtype == weights.dtype == "float32", "filters' type")
    channels, features, *taps = static(weights.shape)
    rank = len(taps)
    strides, pads = (
        call.attribute("strides") or [1] * rank,
        call.attribute("pads") or [0] * 2 * rank,
    )
    extra = call.attribute("output_padding") or [0] * rank
    require(
        rank == x.rank - 2 in (1, 2)
        and call.attribute("kernel_shape", taps) == taps
        and call.attribute("group", 1) == 1
        and set(call.attribute("dilations", [1])) == {1}
        and call.attribute("auto_pad", "NOTSET") == "NOTSET"
        and min(pads) >= 0 < min(strides)
        and all(0 <= more <= pad for more, pad in zip(extra, pads[rank:], strict=True)),
        "groups, dilations or automatic padding",
    )
    # Zeros that made up the taps would turn an infinity into NaN.
    require(all(t % s == 0 for t, s in zip(taps, strides, strict=True)), "taps unlike the stride")
    g.assume_equal(x.shape[1], channels)
    assert weights.array is not None
    steps = [t // s for t, s in zip(taps, strides, strict=True)]
    split = weights.array.reshape(channels, features, *np.ravel([steps, strides], "F"))
    outer, inner = range(2, split.ndim, 2), range(3, split.ndim, 2)
    matrix = np.flip(split, tuple(outer)).transpose(*outer, 0, *inner, 1)
    spans = [Span(size, n, 1, 1, n - 1) for size, n in zip(x.shape[2:], steps, strict=True)]
    windows = Windows(spans, [span.size + span.pad for span in spans], [])
    columns = features * math.prod(strides)
    inputs = [g.slice(x, 1, 0, channels), g.const(matrix.reshape(-1, columns))]
    y = windows.apply(g, "conv", inputs, columns, groups=1)

    y = g.reshape(y, (*y.shape[:-1], *strides, features))
    y = g.transpose(y, (0, 1, 3, 2, 4, 5)) if rank == 2 else y
    lengths = [count * stride for count, stride in zip(windows.counts, strides, strict=True)]
    y = g.reshape(y, (x.shape[0], *lengths, features))
    for i, length in enumerate(lengths):
        kept = length - pads[i] - pads[rank + i] + extra[i]
        g.assume_at_most(1, kept)
        y = g.slice(y, 1 + i, pads[i], kept)
    return g.move_axis(g.map("add", y, g.expand(bias, y.shape)) if bias else y, -1, 1)


@counts("ConvTranspose", work=CONVOLUTIONS)
def _transposed_convolution_cost(x: Operands) -> Products:
    yield *x[0], *x[1][1:]


define("ConvTranspose", shapes=convolution_shapes, denotations=convolution_axes)
define("ConvTranspose", traits=Trait.HEAVY | Trait.HIDES_ROUNDING)
define("ConvTranspose", "Col2Im", rows=by_first_axis)
