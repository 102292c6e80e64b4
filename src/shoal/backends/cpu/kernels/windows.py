"""Where a window lies in an image, and copying one into a row."""

from collections.abc import Sequence

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.language import Lanes, Operand, Pointer, Value
from shoal.ir import steps
from shoal.ir.attributes import Span


def origin(k: Kernel, span: Span, output: Operand) -> Value:
    """The position of a window's first tap, which is negative in the padding."""
    return k.value(output) * span.stride - k.value(k.size(span.pad))


def is_inside(k: Kernel, span: Span, position: Value) -> Value:
    return (position >= 0) & (position < k.value(k.size(span.size)))


def taps_inside(k: Kernel, span: Span, first: Value) -> tuple[Value, Value]:
    """The range of taps that miss the padding, for a window that starts at `first`."""
    start = k.ceil_divide(k.max(-first, 0), span.dilation)
    stop = k.ceil_divide(k.max(k.value(k.size(span.size)) - first, 0), span.dilation)
    return start, k.min(stop, span.taps)


def gather_window(
    k: Kernel, op: steps.Conv, pixel: Sequence[Value], group: Value, row: Pointer
) -> None:
    """One group's window for an output pixel, with 0 for padding. A vector may overrun the row.

    The order is down, across, channel; from planes it is channel, down, across.
    """
    image, *place = pixel
    (down, across), channels = op.spans, op.channels
    top, left = (origin(k, span, i) for span, i in zip(op.spans, place, strict=True))
    corner = k.pointer(op.a, [image, top, left, group * channels])
    if op.is_planar:
        _gather_planes(k, op, corner, top, left, row)
        return
    _, line, step, _ = (k.size(stride) for stride in op.a.strides)
    with k.loop(down.taps) as y, k.loop(across.taps) as x:
        below, beside = y * k.size(down.dilation), x * k.size(across.dilation)
        source = corner + (below * line + beside * step)
        target = row + (y * across.taps + x) * channels
        inside = is_inside(k, down, top + below) & is_inside(k, across, left + beside)
        with k.when(inside):
            for j in k.vectors(channels):
                (target + j.start).store((source + j.start).load(j.mask))
        with k.when(~inside), k.loop(channels, step=k.lanes) as start:
            (target + start).store(k.constant(0, "float32"))


def _gather_planes(
    k: Kernel, op: steps.Conv, corner: Pointer, top: Value, left: Value, row: Pointer
) -> None:
    """Most windows lie well inside the image, where whole vectors can be read without masks."""
    (down, across), (_, line, _, plane) = op.spans, (k.size(stride) for stride in op.a.strides)
    # A short vector for a short window spares most stores the crossing of a cache line.
    lanes = min(k.lanes, max(4, 1 << (across.taps - 1).bit_length()))
    vectors = -(-across.taps // lanes)

    def places(c: Operand, y: Operand) -> tuple[Pointer, Pointer]:
        source = corner + (k.value(c) * plane + k.value(y) * down.dilation * line)
        return source, row + (k.value(c) * down.taps + y) * across.taps

    is_clear = (top >= 0) & is_inside(k, down, top + (down.reach - 1))
    is_clear &= (left >= 0) & is_inside(k, across, left + (vectors * lanes - 1))
    with k.when(is_clear):
        for c in k.repeat(op.channels):
            for y in k.repeat(down.taps, 7):
                source, target = places(c, y)
                for i in k.repeat(vectors):
                    (target + i * lanes).store((source + i * lanes).load(lanes=lanes))
    stop = k.min(-left + k.size(across.size), across.taps)
    with k.when(~is_clear), k.loop(op.channels) as c, k.loop(down.taps) as y:
        source, target = places(c, y)
        inside = is_inside(k, down, top + y * down.dilation)
        with k.loop(across.taps, step=k.lanes) as x:
            mask = k.lane_numbers("int32") >= k.max(-left - x, 0).cast("int32")
            mask &= k.first_lanes(k.max(stop - x, 0))
            (target + x).store((source + x).load(mask & inside))


def padding(k: Kernel, op: steps.Conv) -> Value:
    """The byte that stands for 0 in an integer convolution."""
    return k.compute(op.source, (), Lanes(k.value(0))).cast("int32").cast("uint8")


def gather_bytes(
    k: Kernel, op: steps.Conv, pixel: Sequence[Value], group: Value, row: Pointer
) -> None:
    """`gather_window` for an image of bytes."""
    zero = padding(k, op)
    image, *place = pixel
    (down, across), channels = op.spans, op.channels
    top, left = (origin(k, span, i) for span, i in zip(op.spans, place, strict=True))
    corner = k.pointer(op.a, [image, top, left, group * channels], "uint8")
    _, line, step, _ = (k.size(stride) for stride in op.a.strides)
    is_run = k.constant(op.a.strides[2] * across.dilation == channels, "bool")
    is_run &= is_inside(k, across, left) & is_inside(k, across, left + (across.reach - 1))
    with k.loop(down.taps) as y:
        source, target = corner + y * down.dilation * line, row + y * (across.taps * channels)
        has_line = is_inside(k, down, top + y * down.dilation)
        with k.when(has_line & is_run):
            copy_bytes(k, source, across.taps * channels, target)
        with k.when(~(has_line & is_run)), k.loop(across.taps) as x:
            inside = has_line & is_inside(k, across, left + x * across.dilation)
            with k.when(inside):
                copy_bytes(k, source + x * across.dilation * step, channels, target + x * channels)
            with k.when(~inside), k.loop(channels, step=2 * k.lanes) as start:
                (target + (x * channels + start)).store(zero.vector(2 * k.lanes))


def copy_bytes(k: Kernel, source: Pointer, count: int, target: Pointer) -> None:
    """Few CPUs can mask bytes, so the last vector overlaps the one before it."""
    if count == 1:
        target[0] = source[0]
        return
    lanes = min(4 * k.lanes, 1 << count.bit_length() - 1)
    for i in k.repeat(count // lanes):
        (target + i * lanes).store((source + i * lanes).load(lanes=lanes))
    if count % lanes:
        (target + (count - lanes)).store((source + (count - lanes)).load(lanes=lanes))
