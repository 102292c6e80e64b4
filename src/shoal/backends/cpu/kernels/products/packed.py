"""A product over weights of a few bits, which stay packed in memory. See `ir.packing`."""

import math
from collections.abc import Iterator
from itertools import chain

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.blocking import Blocking, Share, most_rows, share_of
from shoal.backends.cpu.kernels.products.matmul import Matrix, Tile, multiply, tile_lanes
from shoal.backends.cpu.kernels.products.number_formats import ROUNDER
from shoal.backends.cpu.kernels.sums import runs
from shoal.backends.cpu.language import Cpu, Operand, Pointer, Value, dots
from shoal.base.sizes import product
from shoal.ir import steps
from shoal.ir.attributes import Packing

_VECTORS = 2
_GROUP = Packing.GROUP
# Up to this many rows, unpacking the weights anew for each beats storing them as floats.
_FEW_ROWS = 2
# A task's rows stay in the second-level cache.
_BLOCK_BYTES = 384 << 10
_LINES_AHEAD = 32


def tiles(op: steps.PackedLinear, cpu: Cpu) -> list[Tile]:
    heights = (4, 2) if op.rounds_rows else (6, 4)
    return [Tile(rows * cpu.vector_registers // 16, _VECTORS) for rows in heights]


class _Panel:
    """Some vectors of columns. Those past the table's end repeat its last."""

    def __init__(self, k: Kernel, op: steps.PackedLinear, column: Value) -> None:
        self._k, self._packing = k, op.packing
        last = k.ceil_divide(k.size(op.shape[-1]), _GROUP) * _GROUP - k.lanes
        columns = (k.min(column + j * k.lanes, last) for j in range(_VECTORS))
        table, size = k.pointer(op.table, (), "int32"), op.blocks * op.packing.lines * _GROUP
        self._starts = [table + (c // _GROUP * size + c % _GROUP) for c in columns]

    def _line(self, block: Value, line: Operand, j: int) -> Value:
        return (self._starts[j] + (block * self._packing.lines + line) * _GROUP).load()

    def expect(self, block: Value) -> None:
        """Ask for what comes some blocks later. One core's prefetcher would not keep up."""
        for start in self._starts[:: max(1, _GROUP // self._k.lanes)]:
            for line in range(self._packing.lines):
                (start + ((block * self._packing.lines + line + _LINES_AHEAD) * _GROUP)).prefetch()

    def expect_start(self) -> None:
        with self._k.loop(_LINES_AHEAD * _GROUP, step=_GROUP) as line:
            (self._starts[0] + line).prefetch()

    def scale(self, block: Value, j: int) -> Value:
        return self._line(block, 0, j).reinterpret("float32")

    def zero(self, block: Value, j: int) -> Value:
        if self._packing.has_zeros:
            return self._line(block, 1, j).reinterpret("float32")
        return self._k.constant(1 << self._packing.bits - 1, "float32")

    def word(self, block: Value, number: Operand, j: int) -> Value:
        return self._line(block, number + 1 + self._packing.has_zeros, j)

    def centred(self, block: Value) -> Iterator[tuple[Value, int, int, Value]]:
        """Loop over a block: the depth of a word, the depth within it, a vector and its levels."""
        k, bits = self._k, self._packing.bits
        zeros = [self.zero(block, j) for j in range(_VECTORS)]
        with k.loop(self._packing.block * bits // 32) as number:
            words = [self.word(block, number, j) for j in range(_VECTORS)]
            depth = block * self._packing.block + number * (32 // bits)
            for p in range(32 // bits):
                for j, word in enumerate(words):
                    level = word >> p % 4 * 8 + p // 4 * bits & (1 << bits) - 1
                    yield depth, p, j, level.cast("float32") - zeros[j]


def packed_linear(k: Kernel, op: steps.PackedLinear, tile: Tile) -> None:
    """A task is a block of rows times a range of panels.

    copy the rows, padded with zeros to whole blocks, and round them to bytes if that is allowed
    for each panel, for each tile of rows:
        out = epilogue(rows @ panel)
    """
    depth, width, columns = op.blocks * op.packing.block, _VECTORS * k.lanes, k.size(op.shape[-1])
    words = depth // 4 + 2 * op.blocks if op.rounds_rows else depth
    pitch = (words // LINE + 2 | 1) * LINE
    blocking = Blocking(
        tile.rows, _VECTORS, block_rows=min(192, max(72, _BLOCK_BYTES // 4 // pitch))
    )
    share = share_of(k, blocking, k.size(product(op.shape[:-1])), columns, op.depth)
    _Panel(k, op, share.start * width).expect_start()
    a = _staged(k, op, share, most_rows(blocking), pitch)
    c, floats = k.scratch(tile.rows * width), k.scratch(0 if op.rounds_rows else depth * width)

    def finish(top: Value, count: Operand, column: Value) -> None:
        with k.loop(count) as i:
            row = k.unravel(share.first + top + i, op.shape[:-1])
            for place, j in tile_lanes(k, column, width, columns):
                result = (c + (i * width + place)).load()
                k.write(op.out, row, j, k.compute(op.epilogue, row, j, result))

    is_short = (share.height <= _FEW_ROWS) & (not op.rounds_rows)
    if not op.rounds_rows:
        with k.when(is_short), k.loop(share.stop, start=share.start) as number:
            with k.loop(share.height) as i:
                _floats_times_panel(k, op, a + i * pitch, _Panel(k, op, number * width), c)
                finish(i, 1, number * width)
    with k.when(~is_short), k.loop(share.stop, start=share.start) as number:
        panel = _Panel(k, op, number * width)
        if not op.rounds_rows:
            _unpack(k, op, panel, floats)
        with k.loop(share.height, step=tile.rows) as top:
            left, count = a + top * pitch, k.min(share.height - top, tile.rows)
            if op.rounds_rows:
                _bytes_times_panel(k, op, left, pitch, count, tile.rows, panel, c)
            else:
                multiply(k, tile, count, depth, Matrix(left, pitch, 1), floats, Matrix(c, width, 1))
            finish(top, count, number * width)


def _staged(k: Kernel, op: steps.PackedLinear, share: Share, rows: int, pitch: int) -> Pointer:
    depth = op.blocks * op.packing.block
    block, line = k.scratch(rows * pitch), k.scratch(depth)
    with k.loop(share.height) as i:
        index = k.unravel(share.first + i, op.shape[:-1])
        target = line if op.rounds_rows else block + i * pitch
        with k.loop(depth, start=op.depth // k.lanes * k.lanes, step=k.lanes) as p:
            (target + p).store(k.constant(0, "float32"))
        for j in k.vectors(op.depth):
            (target + j.start).store(j.keep(k.compute(op.source, index, j), 0.0))
        if op.rounds_rows:
            _round_blocks(k, op, line, block + i * pitch)
    return block


def _round_blocks(k: Kernel, op: steps.PackedLinear, line: Pointer, row: Pointer) -> None:
    """Signed bytes, and after them each block's step, and its sum negated."""
    size, notes = op.packing.block, row + op.blocks * op.packing.block // 4

    def vectors_of(block: Value) -> Iterator[Operand]:
        return (block * size + i * k.lanes for i in k.repeat(size // k.lanes))

    # A loop for each phase lets the processor overlap the blocks' long chains of latency.
    largest = k.variable(0.0)
    with k.loop(op.blocks) as block:
        peak = k.accumulator(0, "int32")
        for p in vectors_of(block):
            peak.value = k.max(peak.value, abs((line + p).load()).reinterpret("int32"))
        notes[2 * block] = k.max(1e-37, k.across(k.max, peak.value).reinterpret("float32") / 127)
        largest.value += notes[2 * block]
    k.give_up_unless(largest.value < math.inf)
    with k.loop(op.blocks) as block:
        step, total = notes[2 * block], k.accumulator(0, "int32")
        for p in vectors_of(block):
            # No level can pass ±127, so the low bits of the sum are the rounded quotient.
            rounded = ((line + p).load() / step + ROUNDER).reinterpret("int32")
            (row.view("int8") + p).store(rounded)
            total.value += rounded << 16 >> 16
        notes[2 * block + 1] = -k.sum(total.value).cast("float32")


def _unpack(k: Kernel, op: steps.PackedLinear, panel: _Panel, floats: Pointer) -> None:
    with k.loop(op.blocks) as block:
        scales = [panel.scale(block, j) for j in range(_VECTORS)]
        for depth, p, j, level in panel.centred(block):
            (floats + ((depth + p) * _VECTORS + j) * k.lanes).store(level * scales[j])


def _floats_times_panel(
    k: Kernel, op: steps.PackedLinear, row: Pointer, panel: _Panel, c: Pointer
) -> None:
    totals = [k.accumulator() for _ in range(_VECTORS)]
    with runs(k, op.blocks, *totals) as (start, count), k.loop(start + count, start=start) as block:
        panel.expect(block)
        # Two sums for each vector, or each product would wait for the last.
        sums = [(k.accumulator(), k.accumulator()) for _ in totals]
        for depth, p, j, level in panel.centred(block):
            sums[j][p % 2].value = k.fma(row[depth + p], level, sums[j][p % 2].value)
        for j, (total, (even, odd)) in enumerate(zip(totals, sums, strict=True)):
            total.value = k.fma(even.value + odd.value, panel.scale(block, j), total.value)
    for j, total in enumerate(totals):
        (c + j * k.lanes).store(total.value)


def _bytes_times_panel(
    k: Kernel,
    op: steps.PackedLinear,
    a: Pointer,
    pitch: int,
    count: Value,
    most: int,
    panel: _Panel,
    c: Pointer,
) -> None:
    """A short tile goes row by row. Within a block the sums are exact integers."""

    def compute(top: Operand, height: int) -> None:
        rows = [a + (top + i) * pitch for i in range(height)]
        totals = [[k.accumulator() for _ in range(_VECTORS)] for _ in rows]
        with (
            runs(k, op.blocks, *chain(*totals)) as (start, length),
            k.loop(start + length, start=start) as block,
        ):
            panel.expect(block)
            sums = _block_sums(k, op.packing, rows, panel, block)
            for row, own, exacts in zip(rows, totals, sums, strict=True):
                notes = row + (op.blocks * op.packing.block // 4 + 2 * block)
                for j, (total, exact) in enumerate(zip(own, exacts, strict=True)):
                    centred = k.fma(panel.zero(block, j), notes[1], exact.cast("float32"))
                    total.value = k.fma(centred, panel.scale(block, j) * notes[0], total.value)
        for i, own in enumerate(totals):
            for j, total in enumerate(own):
                (c + ((top + i) * _VECTORS + j) * k.lanes).store(total.value)

    with k.when(count.equals(most)):
        compute(0, most)
    with k.when(count < most), k.loop(count) as i:
        compute(i, 1)


def _block_sums(
    k: Kernel, packing: Packing, rows: list[Pointer], panel: _Panel, block: Value
) -> list[list[Value]]:
    """Levels of 8 bits would saturate a product of bytes, so they go as two halves."""
    bits, run = min(packing.bits, 4), min(packing.block, 4 * dots.MOST_NIBBLE_WORDS)
    planes, mask = 8 // packing.bits, ((1 << bits) - 1) * 0x01010101
    count = run // 4 // planes
    sums = [[k.accumulator(0, "int32") for _ in range(_VECTORS)] for _ in rows]

    def levels(first: Value, half: int) -> Iterator[list[Value]]:
        for i in range(count):
            words = [panel.word(block, first + i, j) for j in range(_VECTORS)]
            yield from ([word >> half + s * bits & mask for word in words] for s in range(planes))

    with k.loop(packing.block // run) as part:
        words_of = [row.view("int32") + (block * packing.block + part * run) // 4 for row in rows]
        for half in range(0, packing.bits, 4):
            found = dots.dot_nibbles(levels(part * count, half), words_of)
            for total, more in zip(chain(*sums), chain(*found), strict=True):
                total.value += more << half
    return [[total.value for total in own] for own in sums]
