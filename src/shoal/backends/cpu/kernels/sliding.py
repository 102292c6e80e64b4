"""Depthwise convolution and pooling: windows in which each channel keeps to its group."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.scalar import maximum
from shoal.backends.cpu.kernels.sums import may_be_long
from shoal.backends.cpu.kernels.windows import origin, taps_inside
from shoal.backends.cpu.language import Cpu, Pointer, Value, Variable
from shoal.base.sizes import floor_divide
from shoal.ir import steps

# Pixels of one row in a task, so that a long signal still uses every thread.
_PIECE = 256
_MOST_UNROLLED_TAPS = 7


@dataclass(frozen=True)
class Strip:
    """How many neighbouring outputs are computed together, sharing their loads."""

    pixels: int


def strips(op: steps.Sliding, cpu: Cpu) -> Iterator[Strip]:
    """The default leaves the fewest pixels of a row to be done one by one."""
    across, width = op.spans[1], op.shape[2]
    options = [6, 5, 4, 8, 2]
    if isinstance(width, int) and isinstance(across.pad, int):
        inner = max(0, width - 2 * -(-across.pad // across.stride))
        options[:3] = sorted(options[:3], key=lambda n: inner // n * (n + 2) + inner % n * 3)
    yield from map(Strip, options)


def sliding(k: Kernel, op: steps.Sliding, strip: Strip) -> None:
    """A task is some rows of the output, and vectors run along the channels.

    for each strip of pixels whose windows miss the padding at the sides, or else each pixel:
        for each vector of channels:
            out = epilogue(the taps, combined)
    """
    images, height, width, channels = op.shape
    across = op.spans[1]
    reach = (strip.pixels - 1) * across.stride + (across.taps - 1) * across.dilation
    cost = k.min(k.size(width), _PIECE) * k.size(channels)
    grid = (images, height, floor_divide(width + _PIECE - 1, _PIECE))
    with k.parallel(grid, cost) as (image, y, piece):
        x, stop = k.variable(piece * _PIECE), k.min((piece + 1) * _PIECE, k.size(width))
        with k.while_(lambda: x.value < stop):
            left = origin(k, across, x.value)
            fits = (left >= 0) & (left + reach < k.size(across.size))
            fits &= x.value + strip.pixels <= stop
            for pixels in k.cases(k.where(fits, strip.pixels, 1), (strip.pixels, 1)):
                _pixels(k, op, image, y, x.value, pixels)
                x.value += pixels


def _pixels(k: Kernel, op: steps.Sliding, image: Value, y: Value, x: Value, pixels: int) -> None:
    down, across = op.spans
    top, left = origin(k, down, y), origin(k, across, x)
    (first_row, last_row), (first, last) = taps_inside(k, down, top), taps_inside(k, across, left)
    channels, step = k.size(op.shape[-1]), k.size(op.a.strides[2])
    terms = down.taps * across.taps * op.group
    dtype = "float64" if op.kind == "sum" and may_be_long(terms) else "float32"
    for j in k.vectors(channels):
        totals = [k.accumulator(-math.inf if op.kind == "max" else 0, dtype) for _ in range(pixels)]
        with k.loop(last_row, start=first_row) as row:
            line = k.pointer(op.a, [image, top + row * down.dilation, left, j.start])
            unrolled = pixels > 1 and across.taps <= _MOST_UNROLLED_TAPS
            # LLVM loads once what the unrolled taps of neighbouring pixels share.
            for tap in range(across.taps) if unrolled else k.each(last, start=first):
                offsets = (
                    (tap * across.dilation + i * across.stride) * step for i in range(pixels)
                )
                values = [(line + offset).load(j.mask).cast(dtype) for offset in offsets]
                if op.weights:
                    place = (row * across.taps + tap) * op.group * channels + j.start
                    _add_products(k, op, totals, values, k.pointer(op.weights) + place, j.mask)
                    continue
                for total, value in zip(totals, values, strict=True):
                    total.value = (
                        maximum(total.value, value) if op.kind == "max" else total.value + value
                    )
        for i, total in enumerate(totals):
            pixel = [image, y, x + i]
            k.write(op.out, pixel, j, k.compute(op.epilogue, pixel, j, total.value.cast("float32")))


def _add_products(
    k: Kernel,
    op: steps.Sliding,
    totals: Sequence[Variable],
    values: Sequence[Value],
    weights: Pointer,
    mask: Value | None,
) -> None:
    """Of one tap. Each channel of a group is spread over that group's lanes in turn."""
    for member in range(op.group):
        weight = (weights + member * k.size(op.shape[-1])).load(mask).cast(values[0].dtype)
        picks = [lane - lane % op.group + member for lane in range(k.lanes)]
        for total, value in zip(totals, values, strict=True):
            spread = value.shuffle(value, picks) if op.group > 1 else value
            total.value = k.fma(spread, weight, total.value)
