"""A 3 × 3 convolution in fewer multiplications, by Winograd's F(m × m, 3 × 3).

A patch of (m + 2)² pixels and the filter are each evaluated as polynomials at m + 2 points along
each axis. One matrix product for each pair of points then gives m × m outputs, where the direct
way takes 9 m² products. `points` has the transforms.

A patch's outputs all share the rounding error of its products. Where those dwarf some output pixel,
as beside a no-data value, an infinity or a window of zeros, the patch is redone the direct way.

With m = 2 and the filter times 4, every transform is whole, so a product of bytes stays exact.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.blocking import (
    Blocking,
    Sweep,
    blocking_for,
    most_rows,
    share_of,
)
from shoal.backends.cpu.kernels.products.integers import arithmetic_of
from shoal.backends.cpu.kernels.products.matmul import Matrix, Tile, multiply, tile_lanes, tiles_for
from shoal.backends.cpu.kernels.products.noise_meter import NoiseMeter
from shoal.backends.cpu.kernels.products.number_formats import FLOAT32, Arithmetic
from shoal.backends.cpu.kernels.products.points import evaluate, filter_transform, interpolate
from shoal.backends.cpu.kernels.windows import gather_window, is_inside, padding
from shoal.backends.cpu.language import Cpu, Lanes, Pointer, Value, dots
from shoal.base.sizes import Shape, floor_divide, product
from shoal.ir import steps

# Below this, the transforms cost more than they save.
LEAST_CHANNELS = 16
# With fewer patches than this, the time goes into reading the larger weights.
_LEAST_PATCHES = 12
_BLOCK_BYTES = 384 << 10
# Four times a sum of this many products of bytes fits 31 bits.
_MOST_INTEGER_DEPTH = 8192
# With fewer pixels, the little time saved is not worth the larger weights unless tuning shows it.
_LEAST_PIXELS = 100
# How many times a pixel's largest result in a panel its patch's mean product may be. ResNet-50
# reaches 1.3. Narrower numbers have a tolerance, and have the whole image redone.
_MOST_CANCELLATION, _MOST_NARROW_CANCELLATION = 4, 32


@dataclass(frozen=True)
class Winograd(Blocking):
    """The blocking of the products, whose rows are patches. `winograd` is m."""

    winograd: int = 4


def sizes(op: steps.Conv) -> list[int]:
    """The values of m that apply, the most promising first. 0 is the direct way."""
    is_plain = all((s.taps, s.stride, s.dilation) == (3, 1, 1) for s in op.spans)
    is_narrow = min(op.channels, op.columns) < LEAST_CHANNELS
    if not is_plain or is_narrow or op.groups > 1 or op.rounding_shows:
        return [0]
    pixels = [size if isinstance(size, int) else 64 for size in op.shape[1:3]]
    paying = [m for m in (4, 2) if math.prod(-(-size // m) for size in pixels) >= _LEAST_PATCHES]
    is_small = op.arithmetic == "float32" and math.prod(pixels) < _LEAST_PIXELS
    return list(dict.fromkeys([*[0] * is_small, *paying, 0, 4, 2]))


def integer_sizes(op: steps.Conv, cpu: Cpu) -> list[int]:
    """It multiplies in 16 bits, which pays only where the CPU cannot take whole bytes."""
    if 2 not in sizes(op) or op.depth > _MOST_INTEGER_DEPTH or dots.largest_byte(cpu) == 128:
        return [0]
    pixels = math.prod(size if isinstance(size, int) else 64 for size in op.shape[1:3])
    return [2, 0] if pixels >= _LEAST_PIXELS else [0, 2]


def blockings(op: steps.Conv, m: int, cpu: Cpu) -> Iterator[Winograd]:
    arithmetic = arithmetic_of(op, cpu, winograd=True)
    words = arithmetic.words(op.channels)
    rows = min(96, max(48, _BLOCK_BYTES // (4 * words * (m + 2) ** 2)))
    default, rival = (
        Winograd(
            **vars(blocking_for(tile, words, cpu)) | {"block_rows": rows, "shares": 1, "direct": 1},
            winograd=m,
        )
        for tile in tiles_for(cpu, arithmetic, op.columns)[:2]
    )
    yield from (default, replace(default, block_rows=rows // 2), rival)


def matrices(m: int, arithmetic: Arithmetic) -> int:
    """One for each point. In float32 the nine taps follow, for the patches that are redone."""
    return (m + 2) ** 2 + 9 * (arithmetic is FLOAT32)


def transformed_filter(
    weights: NDArray[np.float32], m: int, arithmetic: Arithmetic
) -> NDArray[np.float32]:
    """From (3 · 3 · channels) × columns to `matrices` × channels × columns."""
    along = filter_transform(m + 2, 3)
    # Not `@`, whose threads would go on spinning.
    taps = np.einsum("ay,yz->az", along, weights.reshape(3, -1)).reshape(m + 2, 3, -1)
    both: NDArray[np.float32] = np.einsum("bx,axz->abz", along, taps)
    if weights.dtype.kind == "i":
        both *= 4
    both = both.reshape(-1, weights.shape[-1])
    both = np.concatenate([both, weights]) if arithmetic is FLOAT32 else both
    return both.reshape(matrices(m, arithmetic), -1, weights.shape[-1])


def winograd(k: Kernel, op: steps.Conv, config: Winograd) -> None:
    """A task is a block of patches times a range of panels.

    transform each patch, into a row of the left matrix of each point
    for each panel:
        for each point:
            products[point] = left[point] @ weights[panel][point]
        for each patch:
            out = epilogue(the inverse transform of its products)
            if rounding would show: out = epilogue(its windows @ taps[panel])
    """
    m, arithmetic, columns = config.winograd, arithmetic_of(op, k.cpu, winograd=True), op.columns
    points, pitch, rows = (m + 2) ** 2, arithmetic.pitch(op.channels), most_rows(config)
    grid = (op.shape[0], *(floor_divide(size + m - 1, m) for size in op.shape[1:3]))
    sweep = Sweep(k, config, arithmetic, op.channels, columns)
    # An odd number of lines between the points keeps them in different sets of the cache.
    matrix, width = (rows * pitch // LINE | 1) * LINE, sweep.width
    patch_words = points * width + LINE
    left, products = k.scratch(points * matrix), k.scratch(rows * patch_words)
    products = products.view("int32") if op.is_integer else products
    share = share_of(k, config, k.size(product(grid)), columns, op.channels * points)
    meter = NoiseMeter(k, op, config, share)
    _forward(k, op, m, grid, share.first, share.height, left, matrix, meter)
    with k.loop(share.stop, start=share.start) as panel:
        weights = k.pointer(op.weights) + panel * (matrices(m, arithmetic) * sweep.panel_words)
        with k.loop(points) as point:

            def keep(rows: Sequence[Value], j: Lanes, results: Sequence[Value]) -> None:
                for i, result in zip(rows, results, strict=True):
                    place = i * patch_words + point * width + j.start - panel * width
                    (products + place).store(result)

            right = weights + point * sweep.panel_words
            sweep(left + point * matrix, pitch, share.height, right, panel * width, keep)
        with k.loop(share.height) as i:
            patch = k.unravel(share.first + i, grid)
            is_sound = _inverse(
                k, op, m, patch, products + i * patch_words, panel * width, width, meter
            )
            if arithmetic is FLOAT32:
                with k.when(~is_sound, is_rare=True):
                    taps = weights + points * sweep.panel_words
                    _redo(k, op, Tile(m, config.vectors, 1), patch, taps, panel * width)
            elif not op.is_integer:
                meter.doubt_unless(i, is_sound)
            meter.credit(i)
    meter.report(k.size(product(grid)))


def _forward(
    k: Kernel,
    op: steps.Conv,
    m: int,
    grid: Shape,
    first: Value,
    count: Value,
    left: Pointer,
    matrix: int,
    meter: NoiseMeter,
) -> None:
    """Transform `count` patches, down their columns and then along their rows."""
    arithmetic, channels, side = arithmetic_of(op, k.cpu, winograd=True), op.channels, m + 2
    (down, across), floats = op.spans, FLOAT32.pitch(channels)
    half, line, zeros = (k.scratch(floats * n) for n in (side * side, side, 1))
    zero = padding(k, op) if op.is_integer else k.constant(0, "float32")
    with k.loop(channels, step=k.lanes) as c:
        (zeros.view(zero.dtype) + c).store(zero)
    with k.loop(count) as i:
        image, y, x = k.unravel(first + i, grid)
        y, x = y * m - k.size(down.pad), x * m - k.size(across.pad)
        with k.loop(side) as column:
            sources = [
                k.where(
                    is_inside(k, down, y + row) & is_inside(k, across, x + column),
                    k.pointer(op.a, [image, y + row, x + column], zero.dtype).address(),
                    zeros.address(),
                ).as_pointer(zero.dtype)
                for row in range(side)
            ]
            for j in k.vectors(channels):
                pixels = [(source + j.start).load(j.mask).cast("float32") for source in sources]
                for row, value in enumerate(evaluate(pixels)):
                    (half + ((column + row * side) * floats + j.start)).store(value)
        with k.loop(side) as a:
            target = left + (a * side * matrix + i * arithmetic.pitch(channels))
            floats_at, apart = (target, matrix) if arithmetic is FLOAT32 else (line, floats)
            with k.loop(channels, step=k.lanes) as c:
                values = [(half + ((a * side + b) * floats + c)).load() for b in range(side)]
                for b, value in enumerate(evaluate(values)):
                    (floats_at + (c + b * apart)).store(value)
            if arithmetic is not FLOAT32:
                with k.loop(side) as point:
                    source = line + point * floats
                    meter.narrow(arithmetic, i, source, channels, target + point * matrix)


def _inverse(
    k: Kernel,
    op: steps.Conv,
    m: int,
    patch: Sequence[Value],
    products: Pointer,
    column: Value,
    width: int,
    meter: NoiseMeter,
) -> Value:
    """Interpolate one patch's products in place, down and then across, and finish its pixels.

    Returns whether every pixel stands clear of the rounding error, which only floats need to ask.
    """
    (image, y, x), side = patch, m + 2
    count = width if op.columns % width == 0 else k.min(-column + op.columns, width)
    total, is_sound = k.accumulator(), k.variable(k.constant(True, "bool"))
    with k.loop(side) as b, k.loop(count, step=k.lanes) as c:
        places = [products + ((b + a * side) * width + c) for a in range(side)]
        values = [place.load() for place in places]
        total.value += reduce(Value.__add__, map(abs, values)).cast("float32")
        for place, value in zip(places, interpolate(values, m), strict=False):
            place.store(value)
    # No result exceeds the floor that a NaN or an infinity gives.
    most = _MOST_CANCELLATION if op.arithmetic == "float32" else _MOST_NARROW_CANCELLATION
    floor = k.sum(total.value) * (1 / (k.value(count).cast("float32") * (side**2 * most)))
    with k.loop(k.min(-y * m + k.size(op.shape[1]), m)) as a:
        peaks = [k.accumulator() for _ in range(m)]
        for lanes in k.vectors(count, tail=op.columns % k.lanes):
            j = Lanes(column + lanes.start, lanes.mask)
            row = products + (a * side * width + lanes.start)
            values = interpolate([(row + i * width).load() for i in range(side)], m)
            if op.is_integer:
                values = [value >> 2 for value in values]
            for i, value in enumerate(values):
                peaks[i].value = k.max(abs(value).cast("float32"), peaks[i].value)
                pixel = [image, y * m + a, x * m + i]
                with k.when(pixel[2] < k.size(op.shape[2])):
                    meter.see(pixel, j, value)
                    k.write(op.out, pixel, j, k.compute(op.epilogue, pixel, j, value))
        for i, peak in enumerate(peaks):
            is_outside = x * m + i >= k.size(op.shape[2])
            is_sound.value &= ((peak.value > floor).count() > 0) | is_outside
    return is_sound.value | floor.equals(0)


def _redo(
    k: Kernel, op: steps.Conv, tile: Tile, patch: Sequence[Value], taps: Pointer, column: Value
) -> None:
    """One patch's pixels by the plain sum, a row of them at a time."""
    (image, y, x), m, width = patch, tile.rows, tile.vectors * k.lanes
    pitch = FLOAT32.pitch(op.depth)
    windows, sums = k.scratch(m * pitch), k.scratch(m * width)
    count = k.min(-x * m + k.size(op.shape[2]), m)
    with k.loop(k.min((y + 1) * m, k.size(op.shape[1])), start=y * m) as row:
        with k.loop(count) as i:
            gather_window(k, op, [image, row, x * m + i], k.value(0), windows + i * pitch)
        multiply(k, tile, count, op.depth, Matrix(windows, pitch, 1), taps, Matrix(sums, width, 1))
        with k.loop(count) as i:
            pixel = [image, row, x * m + i]
            for place, j in tile_lanes(k, column, width, op.columns):
                result = (sums + (i * width + place)).load()
                k.write(op.out, pixel, j, k.compute(op.epilogue, pixel, j, result))
