"""The windows of convolutions and pools, in up to three dimensions, with channels last."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import Dim, floor_divide, greatest, product
from shoal.ir.attributes import Span
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require, static

_NO_SPAN = Span(1, 1, 1, 1, 0)
# Kernels count positions within a window in 32 bits.
LARGEST_WINDOW = 1 << 15
_MOST_VIEWS = 64


@dataclass
class Windows:
    """A node's windows along each spatial axis, how many there are, and the padding at the ends."""

    spans: list[Span]
    counts: list[Dim]
    ends: list[Dim]
    rounds_up: bool = False

    def apply(
        self, g: Graph, op: str, inputs: Sequence[Node], features: Dim, **attributes: Any
    ) -> Node:
        """The primitive on an input with channels first, whose result has them last.

        A pool's windows span only the last two axes.
        """
        x, *others = inputs
        x = g.move_axis(x, 1, -1)
        for span in self.spans:
            g.assume_at_most(1, span.size)

        def on_planes(x: Node, *others: Node) -> Node:
            """Over the last two spatial axes. Any before them count as more images."""
            down, across = [_NO_SPAN, *self.spans][-2:]
            counts, channels = [1, *self.counts][-2:], x.shape[-1]
            is_whole_row = across == Span(across.taps, across.taps, across.stride, 1, 0)
            if is_whole_row and counts[1] == 1 == attributes.get("groups"):  # As over embeddings.
                down, across, channels = _NO_SPAN, down, across.size * channels
                counts.reverse()
            images = product(x.shape[:-3] or x.shape[:1])
            planes = g.reshape(x, (images, down.size, across.size, channels))
            shape, dtype = (images, *counts, features), "int32" if x.dtype == "uint8" else "float32"
            y = g.node(op, [planes, *others], shape, dtype, spans=(down, across), **attributes)
            return g.reshape(y, (x.shape[0], *self.counts, features))

        if len(self.spans) < 3 or not others:
            return on_planes(x, *others)
        # Kernels know two axes, so each tap along the first of three is a view of its own.
        require(x.dtype == "float32", "element type")
        taps = taps_along(g, x, 1, self.spans[0], self.counts[0], 0)
        filters = np.split(np.asarray(others[0].array), len(taps))
        if op == "sliding":
            return reduce(partial(g.map, "add"), map(on_planes, taps, map(g.const, filters)))
        return on_planes(*_as_channels(g, taps, filters, attributes["groups"]))

    def only_along(self, axes: Container[int], sizes: Sequence[Dim]) -> "Windows":
        """Along the other axes, which have these sizes, each pixel is its own window."""
        spans, counts = [replace(_NO_SPAN, size=size) for size in sizes], list(sizes)
        for axis in range(len(sizes)):
            if axis in axes:
                spans[axis], counts[axis] = self.spans[axis], self.counts[axis]
        return Windows(spans, counts, [])


def _as_channels(
    g: Graph, taps: Sequence[Node], filters: Sequence[NDArray[Any]], groups: int
) -> tuple[Node, Node]:
    """The images and the filters of one convolution that adds up those of all the taps."""
    pixels, (channels,) = taps[0].shape[:-1], static(taps[0].shape[-1:])
    each, features = channels // groups, filters[0].shape[1]
    joined = g.concat([g.reshape(x, (*pixels, groups, each)) for x in taps], len(pixels) + 1)
    matrix = np.concatenate([x.reshape(-1, each, features) for x in filters], 1)
    return g.reshape(joined, (*pixels, len(taps) * channels)), g.const(matrix.reshape(-1, features))


def taps_along(g: Graph, x: Node, axis: int, span: Span, count: Dim, fill: float) -> list[Node]:
    """What each tap of `count` windows reads, with `fill` as the padding."""
    require(span.taps <= _MOST_VIEWS, "a long window")
    end = greatest(0, (count - 1) * span.stride + span.reach - span.pad - span.size)
    before, after = (g.full(replaced(x.shape, axis, n), fill, x.dtype) for n in (span.pad, end))
    x = g.concat([before, x, after], axis)
    return [g.slice(x, axis, tap * span.dilation, count, span.stride) for tap in range(span.taps)]


def windows_of(g: Graph, call: Call, sizes: Sequence[Dim], taps: Sequence[int]) -> Windows:
    rank = len(sizes)
    require(rank in (1, 2, 3) and len(taps) == rank, "over three spatial axes")
    strides = call.attribute("strides") or [1] * rank
    dilations = call.attribute("dilations") or [1] * rank
    mode, pads = call.attribute("auto_pad") or "NOTSET", call.attribute("pads") or [0] * 2 * rank
    rounds_up = bool(call.attribute("ceil_mode"))
    require(min(*taps, *strides, *dilations) > 0 and min(pads) >= 0, "a negative size")
    require(max(*taps, *strides, *dilations, *pads) < LARGEST_WINDOW, "a huge window")
    require(len(pads) == 2 * rank, "too few pads")
    require(mode == "NOTSET" or not (any(pads) or rounds_up), "auto_pad beside other padding")
    windows = Windows([], [], [], rounds_up)
    for i, (size, *geometry) in enumerate(zip(sizes, taps, strides, dilations, strict=True)):
        span, end = Span(size, geometry[0], geometry[1], geometry[2], pads[i]), pads[rank + i]
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            span, end = _padded_to_same(span, mode)
            count = floor_divide(size + span.stride - 1, span.stride, low=1)
        else:
            require(mode in ("NOTSET", "VALID"), f"auto_pad {mode}")
            slack = size + span.pad + end - span.reach + (span.stride - 1) * rounds_up
            g.assume_at_most(0, slack)
            count = floor_divide(slack + span.stride, span.stride, low=1)
        if rounds_up and end + span.stride > span.reach:
            # A window that would start in the end padding is dropped.
            first_outside, most = static([size + span.pad, count])
            count = most - ((most - 1) * span.stride >= first_outside)
        windows.spans.append(span)
        windows.counts.append(count)
        windows.ends.append(end)
    return windows


def _padded_to_same(span: Span, mode: str) -> tuple[Span, Dim]:
    count = floor_divide(span.size + span.stride - 1, span.stride, low=1)
    total = (count - 1) * span.stride + span.reach - span.size
    require(span.dilation == 1, "auto_pad with dilations")
    if span.reach < span.stride:
        # The specification's formula may go negative here, and engines read that differently.
        require(static([total])[0] >= -1, "auto_pad with a stride longer than the window")
        total = max(0, *static([total]))
    # A symbolic total is not negative, since the window is as long as the stride.
    start = floor_divide(total + 2 + (mode == "SAME_LOWER"), 2, low=1) - 1
    return replace(span, pad=start), total - start
