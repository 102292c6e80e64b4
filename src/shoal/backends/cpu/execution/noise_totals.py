"""Sums up, for each row of a batch, what the narrowed products of a region noted about it.

Each product has a page of notes (see `products.noise_meter`), on which a row of the batch may
have many lines: its tokens or its pixels. A step before the region's own clears the pages, and one
after them reduces each page to four measures of each row:

    noise   the mean variance that rounding added to a line
    peak    the largest such variance
    ratio   the largest of any line beside its own result
    size    the mean square of a line's result

A norm has a page too, on which its magnification stands for noise.

A region that has `weights` goes on to weigh these into one doubt for each row, as `weigh` says.
Its float outputs then count as further pages, with a size and no noise.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shoal.backends.cpu import frame
from shoal.backends.cpu.kernels import Config
from shoal.backends.cpu.kernels.products.winograd import Winograd
from shoal.backends.cpu.language import Cpu, Function, Operand, Pointer, Value, Variable
from shoal.backends.cpu.loading.weights import channel_scales
from shoal.base.memory import address_of
from shoal.base.sizes import Dim, divide, floor_divide, product, symbol
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Buffer, Operation
from shoal.plan.narrowed import NarrowedRegion, is_narrowed, metered_steps, notes_of

MEASURES = 4
# The operands of both steps. The frame's word for each page's address follows. After the word for
# the number of rows, the frame has four numbers for each page.
_LAYERS, _PAGES, _ROWS, _RESULT, _WEIGHTS, _FIRST_PAGE = range(6)
_TASK_ROWS = 512
_FLOATS = ("float32", "float16")


def weigh(
    greater: Callable[[Any, Any], Any], carried: Any, doubt: Any, measures: Any, weights: Any
) -> tuple[Any, Any]:
    """Take a row past one more page. `greater` passes over a NaN in its first argument.

    The noise that the row carries is the most that any layer has added. It counts by itself, as it
    does before an exponential, and beside every later size, since the signal may cancel.
    """
    noise, peak, ratio, size = measures
    carried = greater(noise * weights[0], greater(peak * weights[1], carried))
    doubt = greater(ratio * weights[2], greater(carried, doubt))
    return carried, greater(carried / size * weights[3], doubt)


class NoiseTotals:
    """What a program adds to its region's frames: `slots`, and `words` from `first` on."""

    def __init__(
        self, region: CompiledRegion, configs: Sequence[Config], cpu: Cpu, first: int
    ) -> None:
        self._region, self._layers = region, metered_steps(region)
        weights = region.weights if isinstance(region, NarrowedRegion) else ()
        self._weights = np.array(weights, np.float32)
        chosen = {number: configs[region.steps[number].operation] for number in self._layers}
        lines = [_lines(op, chosen[number]) for number, op in self._layers.items()]
        self.slots = tuple(8 * count for count in lines)
        self._scales = [
            channel_scales(region, configs, number, cpu) if is_narrowed(op) else np.empty(0)
            for number, op in self._layers.items()
        ]
        floats = (b for b in region.buffers if b.kind == "output" and b.dtype in _FLOATS)
        self._outputs = sorted(floats, key=lambda b: b.name) if self._weights.size else []
        lines += [(buffer.shape or (1,))[0] for buffer in self._outputs]

        rows = symbol(region.batch) if region.batch else 1
        shape = (rows,) if self._weights.size else (rows, len(self._layers), MEASURES)
        self.result = Buffer("output", notes_of(region), "float32", shape)
        self.first, self._first_size = first, first + 1 + len(self._layers)
        kinds: list[tuple[Dim, int]] = [(1, 0)] * len(self._layers)
        kinds += [(product(b.shape[1:]), _FLOATS.index(b.dtype)) for b in self._outputs]
        # All rows share the lines of a product that the batch has no part in.
        pages = [(n, divide(n, rows) or n, *kind) for n, kind in zip(lines, kinds, strict=True)]
        self.sizes = dict(enumerate([rows, *(x for page in pages for x in page)], self._first_size))
        self.words = [0, *map(address_of, self._scales), *[0] * len(self.sizes)]

    def further_operands(self) -> dict[int, tuple[int, int]]:
        """By step."""
        slot = frame.HEADER + len(self._region.slots)
        return {number: (slot + i, self.first + 1 + i) for i, number in enumerate(self._layers)}

    def operands(self, words: Sequence[int]) -> list[int]:
        """Those of its own two steps. `words` are the region's buffers'."""
        pages = [page for page, _ in self.further_operands().values()]
        pages += [words[self._region.buffers.index(buffer)] for buffer in self._outputs]
        weights = address_of(self._weights) if self._weights.size else 0
        return [len(self._layers), len(pages), self._first_size, self.first, weights, *pages]


def _lines(op: Operation, config: Config) -> Dim:
    if not isinstance(config, Winograd):
        return product(op.shape[:-1])
    m = config.winograd
    return op.shape[0] * product(floor_divide(size + m - 1, m) for size in op.shape[1:3])


class _Step(Function):
    """A function with the signature that `frame` describes."""

    def __init__(self, name: str, cpu: Cpu) -> None:
        super().__init__(name, 4, cpu)
        self.operands, self.frame = (x.as_pointer("int64") for x in self.arguments[:2])
        self.sizes, self.task = self.frame + self.operands[_ROWS], self.arguments[2]

    def page(self, i: Value) -> tuple[Pointer, Value, Value, Value, Value]:
        """Where it is, its lines, those of one row, and an output's width and type."""
        sizes = self.sizes + (4 * i + 1)
        start = self.frame[self.operands[i + _FIRST_PAGE]].as_pointer("float32")
        return start, sizes[0], sizes[1], sizes[2], sizes[3]


def functions(cpu: Cpu) -> list[Function]:
    return [_clear(_Step("clear", cpu)), _judge(_Step("judge", cpu))]


def _clear(k: _Step) -> Function:
    with k.when(k.task < 0):
        k.leave(1)
    with k.loop(k.operands[_LAYERS]) as i:
        start, lines, *_ = k.page(i)
        # A slot ends in a spare line.
        with k.loop(2 * lines, step=k.lanes) as j:
            (start + j).store(k.constant(0, "float32"))
    return k


def _judge(k: _Step) -> Function:
    rows, layers, pages = k.sizes[0], k.operands[_LAYERS], k.operands[_PAGES]
    with k.when(k.task < 0):
        k.leave(k.ceil_divide(rows, _TASK_ROWS))
    result = k.frame[k.operands[_RESULT]].as_pointer("float32")
    weights, weighs = k.operands[_WEIGHTS].as_pointer("float32"), ~k.operands[_WEIGHTS].equals(0)
    stop = k.min((k.task + 1) * _TASK_ROWS, rows)
    with k.loop(stop, start=k.task * _TASK_ROWS, step=k.lanes) as first:
        count, mask = k.min(stop - first, k.lanes), k.first_lanes(stop - first)
        carried, doubt = k.accumulator(), k.accumulator()

        def take(i: Value, measures: Sequence[Operand]) -> None:
            own = weights + i * MEASURES
            carried.value, doubt.value = weigh(k.max, carried.value, doubt.value, measures, own)

        with k.loop(layers) as i:
            measures = _measure_layer(k, i, first, count)
            with k.when(weighs):
                take(i, measures)
            with k.when(~weighs):
                places = ((k.lane_numbers() + first) * layers + i) * MEASURES
                for place, measure in enumerate(measures):
                    result.scatter(places + place, measure, mask)
        with k.loop(pages, start=layers) as i:
            take(i, [0.0, 0.0, 0.0, _output_sizes(k, i, first, count)])
        with k.when(weighs):
            (result + first).store(doubt.value, mask)
            with k.when(((doubt.value > 1) & mask).count() > 0):
                k.frame[frame.DOUBTED] = 1
    return k


def _insert(vector: Variable, lane: Value, x: Value) -> None:
    vector.value = x.k.where(x.k.lane_numbers("int32").equals(lane.cast("int32")), x, vector.value)


def _measure_layer(k: _Step, i: Value, first: Value, count: Value) -> list[Value]:
    """With a lane for each of `count` rows. Those past them read into the slot's spare line."""
    start, lines, each, *_ = k.page(i)
    measures = [k.accumulator() for _ in range(MEASURES)]
    has_a_line_each = each.equals(1) & lines.equals(k.sizes[0])
    with k.when(has_a_line_each):
        noise, size = (start + first).load(), (start + (first + lines)).load()
        for measure, x in zip(measures, (noise, noise, noise / size, size), strict=True):
            measure.value = x
    with k.when(~has_a_line_each), k.loop(count) as lane:
        own = start + k.min((first + lane) * each, lines - each)
        noises, peak, ratio, sizes = (k.accumulator() for _ in range(MEASURES))
        for j in k.vectors(each):
            noise, size = (own + j.start).load(j.mask), (own + (j.start + lines)).load(j.mask)
            noises.value, sizes.value = noises.value + noise, sizes.value + size
            peak.value, ratio.value = k.max(noise, peak.value), k.max(noise / size, ratio.value)
        mean_noise, mean_size = (k.sum(x.value) / each.cast("float32") for x in (noises, sizes))
        peaks = (k.across(k.max, x.value) for x in (peak, ratio))
        for measure, x in zip(measures, (mean_noise, *peaks, mean_size), strict=True):
            _insert(measure, lane, x)
    return [measure.value for measure in measures]


def _output_sizes(k: _Step, i: Value, first: Value, count: Value) -> Value:
    """Where the region proves no batch, the one row takes the least of all the output's."""
    start, _, each, width, kind = k.page(i)
    sizes = k.accumulator()
    for number in k.cases(kind, range(len(_FLOATS))):
        with k.loop(count) as lane:
            least = k.variable(math.inf)
            with k.loop((first + lane + 1) * each, start=(first + lane) * each) as line:
                row, squares = start.view(_FLOATS[number]) + line * width, k.accumulator()
                for j in k.vectors(width):
                    x = (row + j.start).load(j.mask).cast("float32")
                    squares.value = k.fma(x, x, squares.value)
                least.value = k.min(k.sum(squares.value), least.value)
            _insert(sizes, lane, least.value)
    return sizes.value / width.cast("float32")
