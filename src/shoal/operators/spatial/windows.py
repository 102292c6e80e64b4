"""The windows of convolutions and pools, in one and two dimensions, with channels last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoal.base.sizes import Dim, floor_divide
from shoal.ir.attributes import Span
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static

_NO_SPAN = Span(1, 1, 1, 1, 0)
# Kernels count positions within a window in 32 bits.
LARGEST_WINDOW = 1 << 15


@dataclass
class Windows:
    """A node's windows along each spatial axis, how many there are, and the padding at the ends."""

    spans: list[Span]
    counts: list[Dim]
    ends: list[Dim]
    rounds_up: bool = False

    def apply(
        self, g: Graph, op: str, inputs: Sequence[Node], features: Dim, **attributes: object
    ) -> Node:
        """The primitive on an input with channels first, whose result has them last."""
        x, *others = inputs
        x, extra = g.move_axis(x, 1, -1), 2 - len(self.spans)
        x = g.reshape(x, (x.shape[0], *[1] * extra, *x.shape[1:]))
        shape = (x.shape[0], *[1] * extra, *self.counts, features)
        spans = (*[_NO_SPAN] * extra, *self.spans)
        for span in spans:
            g.assume_at_most(1, span.size)
        dtype = "int32" if x.dtype == "uint8" else "float32"
        y = g.node(op, [x, *others], shape, dtype, spans=spans, **attributes)
        return g.reshape(y, (x.shape[0], *self.counts, features))


def windows_of(g: Graph, call: Call, sizes: Sequence[Dim], taps: Sequence[int]) -> Windows:
    rank = len(sizes)
    require(rank in (1, 2) and len(taps) == rank, "only one or two spatial axes")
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
