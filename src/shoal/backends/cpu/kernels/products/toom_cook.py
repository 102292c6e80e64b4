"""A convolution along one axis in fewer multiplications, by Toom-Cook (see `points`).

A patch is m outputs that lie a dilation apart, so a dilated filter costs no more than a plain one.
A long filter is cut into sections, whose transformed pixels lie side by side in the depth of each
point's product. With a stride, each section takes the taps of one phase. As in `winograd`, a patch
whose products dwarf one of its outputs is redone the direct way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products import points
from shoal.backends.cpu.kernels.products.blocking import Blocking, Share, most_rows, share_of
from shoal.backends.cpu.kernels.products.matmul import Matrix, Tile, multiply, tiles_for
from shoal.backends.cpu.kernels.products.number_formats import FLOAT32
from shoal.backends.cpu.kernels.products.winograd import LEAST_CHANNELS
from shoal.backends.cpu.kernels.windows import gather_window, is_inside, origin
from shoal.backends.cpu.language import Cpu, Lanes, Operand, Pointer, Value
from shoal.base.sizes import Dim, Shape, floor_divide, product
from shoal.ir import steps
from shoal.ir.attributes import LONGEST_SUM, Span
from shoal.ir.parts import with_parts

_POINTS = (6, 8, 10)
# The transform, and then each two more points, must save this share of the work to be worth their
# weights and their rounding.
_LEAST_SAVING = 0.18
# With fewer outputs than this, the time goes into reading the larger weights. Where the length is
# open, layers with more weights than that for each tap and stride are taken to be the short ones.
_LEAST_OUTPUTS, _MOST_WEIGHTS = 96, 1 << 17
# Columns whose products stay in the cache until they are interpolated.
_BAND = 128
# How many times an output's largest result in a panel the terms that make it may add up to. With
# ten points, noise reaches about 30.
_MOST_CANCELLATION = 128


@dataclass(frozen=True)
class ToomCook(Blocking):
    """The blocking of the products, whose rows are patches."""

    points: int = 6


@dataclass(frozen=True)
class Scheme:
    """The filter is `sections` of `taps` each, which lie `stride` apart, filled up with zeros."""

    points: int
    sections: int
    taps: int
    stride: int
    channels: int
    depth: int  # of the plain filter

    @classmethod
    def of(cls, op: steps.Conv, count: int) -> "Scheme":
        span = op.spans[_axis(op)]
        given = span.stride, op.channels, op.depth
        ways = (
            cls(count, -(-span.taps // (each * span.stride)) * span.stride, each, *given)
            for each in range(2, count - 1)
        )
        return min(ways, key=lambda way: way.cost)

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def cost(self) -> float:
        """Multiplications for each output."""
        return self.points * self.sections / self.outputs

    @property
    def words(self) -> int:
        """A panel's rows: each point's, then the plain taps for the patches that are redone."""
        return self.points * self.sections * self.channels + self.depth

    def transformed(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """From depth × columns to `words` × columns."""
        missing = self.sections * self.taps * self.channels - self.depth
        sections = np.pad(weights, ((0, missing), (0, 0)))
        sections = sections.reshape(self.sections // self.stride, self.taps, -1)
        # Not `@`, whose threads would go on spinning.
        rows = np.einsum("pt,stz->psz", points.filter_transform(self.points, self.taps), sections)
        return np.concatenate([rows.reshape(-1, weights.shape[1]), weights])


def sizes(op: steps.Conv) -> list[int]:
    """The numbers of points that apply, the most promising first. 0 is the direct way."""
    along, other = op.spans[_axis(op)], op.spans[1 - _axis(op)]
    is_line = other.taps == 1 and along.taps > along.stride and 1 in (along.stride, along.dilation)
    is_line &= op.arithmetic == "float32"
    if not is_line or min(op.channels, op.columns) < LEAST_CHANNELS or op.rounding_shows:
        return [0]
    best, *others = (Scheme.of(op, count) for count in _POINTS)
    if best.sections * op.channels > LONGEST_SUM:
        return [0]
    for scheme in others:
        best = scheme if scheme.cost < best.cost * (1 - _LEAST_SAVING) else best
    length, pixels = op.shape[1 + _axis(op)], product(op.shape[1:3])
    is_light = op.channels * op.columns <= _MOST_WEIGHTS * along.stride
    pays = pixels >= _LEAST_OUTPUTS if isinstance(pixels, int) else is_light
    cost = best.cost
    if isinstance(length, int):  # Patches that overhang the end are wasted.
        reach = best.outputs * along.dilation
        cost *= -(-length // reach) * reach / max(length, 1)
    pays &= cost < along.taps * (1 - _LEAST_SAVING)
    return list(dict.fromkeys([*[best.points] * pays, 0, best.points, *_POINTS]))


def _axis(op: steps.Conv) -> int:
    return int(op.spans[0].taps == 1)


def blockings(op: steps.Conv, count: int, cpu: Cpu) -> Iterator[ToomCook]:
    default, rival = (
        ToomCook(**vars(tile), block_rows=48, points=count)
        for tile in tiles_for(cpu, FLOAT32, op.columns)[:2]
    )
    yield from (default, replace(default, block_rows=24), replace(default, block_rows=96), rival)


def opened(op: steps.Operation, symbol_for: Callable[[Dim, str], Dim]) -> steps.Operation:
    """Layers that differ in these share a kernel, as a patch's place serves many products."""

    def open_span(span: Span) -> Span:
        names = ("dilation", "pad") if span.taps > 1 and isinstance(span.pad, int) else ()
        given: dict[str, Any] = {name: symbol_for(getattr(span, name), name) for name in names}
        return replace(span, **given)

    return with_parts(op, Span, open_span)


def toom_cook(k: Kernel, op: steps.Conv, config: ToomCook) -> None:
    """A task is a block of patches times a range of panels.

    transform each patch, into a row of the left matrix of each point
    for each band of panels:
        for each point and panel:
            products[point] = left[point] @ weights[panel][point]
        for each patch:
            for each panel:
                results = the inverse transform of its products
                if rounding would show: results = its windows @ taps[panel]
            out = epilogue(results)
    """
    _Convolution(k, op, config).emit()


class _Convolution:
    def __init__(self, k: Kernel, op: steps.Conv, config: ToomCook) -> None:
        self.k, self.op, self.config = k, op, config
        self.scheme, self.axis = Scheme.of(op, config.points), _axis(op)
        self.span, self.width = op.spans[self.axis], config.vectors * k.lanes
        self.depth, self.panels = self.scheme.sections * op.channels, -(-op.columns // self.width)
        self.panel_words = self.scheme.words * self.width
        self.band = min(self.panels, max(1, _BAND // self.width))
        # An odd number of lines between the points keeps them in different sets of the cache.
        rows, self.pitch = most_rows(config), FLOAT32.pitch(self.depth)
        self.matrix = (rows * self.pitch // LINE | 1) * LINE
        self.line = (-(-self.band * self.width // LINE) | 1) * LINE
        self.patch_words = (config.points * self.line // LINE | 1) * LINE
        self.left = k.scratch(config.points * self.matrix)
        self.products = k.scratch(rows * self.patch_words)
        self.dilation = k.size(self.span.dilation)
        reach = self.scheme.outputs * self.span.dilation
        runs = floor_divide(op.shape[1 + self.axis] + reach - 1, reach)
        self.grid: Shape = (op.shape[0], op.shape[2 - self.axis], runs, self.span.dilation)

    def emit(self) -> None:
        k, op, config = self.k, self.op, self.config
        patches = k.size(product(self.grid))
        share = share_of(k, config, patches, op.columns, self.depth * config.points, op.groups)
        places = k.scratch(2 * 3 * most_rows(config)).view("int64")
        self._forward(share, places)
        with k.loop(share.stop, start=share.start, step=self.band) as first:
            count = k.min(share.stop - first, self.band)
            weights = k.pointer(op.weights) + (share.group * self.panels + first) * self.panel_words
            self._multiply(share.height, weights, count)
            with k.loop(share.height) as i:
                patch = [places[i * 3 + n] for n in range(3)]
                results = self.products + i * self.patch_words
                rest = k.max(-patch[2] + k.size(op.shape[1 + self.axis]), 0)
                outputs = k.min(k.ceil_divide(rest, self.dilation), self.scheme.outputs)
                with k.loop(count) as panel:
                    part = results + panel * self.width
                    with k.when(~self._inverse(part, outputs), is_rare=True):
                        taps = weights + panel * self.panel_words
                        self._redo(patch, share.group, taps, part)
                columns = k.min(count * self.width, -first * self.width + op.columns)
                start = share.group * op.columns + first * self.width
                self._finish(patch, outputs, results, start, columns)

    def _pixel(self, patch: Sequence[Value], output: Operand) -> list[Value]:
        image, other, first = patch
        along = first + self.k.value(output) * self.dilation
        return [image, other, along] if self.axis else [image, along, other]

    def _forward(self, share: Share, places: Pointer) -> None:
        """Notes each patch's place too. The last is repeated, so that every tile is whole."""
        k, op, scheme, span = self.k, self.op, self.scheme, self.span
        zeros, across = k.scratch(op.channels + k.lanes), op.spans[1 - self.axis]
        with k.loop(op.channels, step=k.lanes) as c:
            (zeros + c).store(k.constant(0, "float32"))
        with k.loop(k.ceil_divide(share.height, self.config.rows) * self.config.rows) as i:
            number = share.first + k.min(i, share.height - 1)
            image, other, run, phase = k.unravel(number, self.grid)
            first = run * scheme.outputs * self.dilation + phase
            for n, value in enumerate((image, other, first)):
                places[i * 3 + n] = value
            other = origin(k, across, other)
            with k.loop(scheme.sections) as section:
                tap = section // span.stride * (scheme.taps * span.stride) + section % span.stride
                start = [image, other, origin(k, span, first)]
                sources = []
                for n in range(scheme.points):
                    pixel = self._pixel(start, tap + n * span.stride)
                    inside = is_inside(k, span, pixel[1 + self.axis]) & is_inside(k, across, other)
                    address = k.pointer(op.a, [*pixel, share.group * op.channels]).address()
                    sources.append(k.where(inside, address, zeros.address()).as_pointer("float32"))
                target = self.left + (i * self.pitch + section * op.channels)
                for j in k.vectors(op.channels):
                    pixels = [(source + j.start).load(j.mask) for source in sources]
                    for n, value in enumerate(points.evaluate(pixels)):
                        (target + (j.start + n * self.matrix)).store(value)

    def _multiply(self, height: Value, weights: Pointer, panels: Value) -> None:
        k, config, width = self.k, self.config, self.width
        passes, block = max(1, self.depth // config.unroll), self.depth * width
        with k.loop(config.points) as point, k.loop(panels) as panel:
            right = weights + (panel * self.panel_words + point * block)
            wrapped = -panel * self.panel_words + block
            upcoming = right + k.where(panel + 1 < panels, self.panel_words, wrapped)
            with k.loop(height, step=config.rows) as top:

                def prefetch(number: Value) -> None:
                    line = k.min(top // config.rows * passes, block // LINE) + number
                    (upcoming + line * LINE).prefetch(level=config.level)

                a = Matrix(self.left + (point * self.matrix + top * self.pitch), self.pitch, 1)
                place = top * self.patch_words + point * self.line + panel * width
                c, rows = Matrix(self.products + place, self.patch_words, 1), k.value(config.rows)
                multiply(
                    k,
                    config,
                    rows,
                    self.depth,
                    a,
                    right,
                    c,
                    each_pass=prefetch,
                    heights=[config.rows],
                )

    def _inverse(self, products: Pointer, outputs: Value) -> Value:
        """Interpolates a panel in place. Returns whether every output stands clear of rounding."""
        k, scheme = self.k, self.scheme
        gains, total = points.gains(scheme.points, scheme.outputs), k.accumulator()
        peaks = [k.accumulator() for _ in range(scheme.outputs)]
        with k.loop(self.width, step=k.lanes) as c:
            places = [products + (c + n * self.line) for n in range(scheme.points)]
            values = [place.load() for place in places]
            total.value += points.weighted(gains, [abs(value) for value in values])
            results = points.interpolate(values, scheme.outputs)
            for place, peak, value in zip(places, peaks, results, strict=False):
                place.store(value)
                peak.value = k.max(abs(value), peak.value)
        # No result exceeds the floor that a NaN or an infinity gives.
        floor = k.sum(total.value) * (1 / (self.width * _MOST_CANCELLATION))
        is_sound = k.constant(True, "bool")
        for n, peak in enumerate(peaks):
            is_sound &= ((peak.value > floor).count() > 0) | (outputs <= n)
        return is_sound | floor.equals(0)

    def _redo(self, patch: Sequence[Value], group: Value, panel: Pointer, results: Pointer) -> None:
        """One patch's results in one panel, by the plain sum."""
        k, op, m = self.k, self.op, self.scheme.outputs
        pitch, tile = FLOAT32.pitch(op.depth), Tile(m, self.config.vectors, 1)
        windows = k.scratch(m * pitch)
        with k.loop(m) as n:
            gather_window(k, op, self._pixel(patch, n), group, windows + n * pitch)
        a, c = Matrix(windows, pitch, 1), Matrix(results, self.line, 1)
        taps = panel + self.scheme.points * self.depth * self.width
        multiply(k, tile, k.value(m), op.depth, a, taps, c, heights=[m])

    def _finish(
        self, patch: Sequence[Value], outputs: Value, results: Pointer, start: Value, columns: Value
    ) -> None:
        k, op = self.k, self.op
        with k.loop(outputs) as n:
            pixel = self._pixel(patch, n)
            for lanes in k.vectors(columns, tail=op.columns % k.lanes):
                j = Lanes(start + lanes.start, lanes.mask)
                result = (results + (n * self.line + lanes.start)).load()
                k.write(op.out, pixel, j, k.compute(op.epilogue, pixel, j, result))
