"""Attention's two products, on packed keys and values or on those that lie in place.

Both take `length` keys from `first`, which is a whole number of panels.
"""

from dataclasses import dataclass, replace
from functools import reduce

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.matmul import Matrix, Tile, multiply, pack
from shoal.backends.cpu.language import Operand, Pointer, Value
from shoal.base.sizes import Dim, floor_divide
from shoal.ir import steps
from shoal.ir.attributes import LONGEST_SUM

# So many keys' values stay in the first-level cache while each row sums them.
_RUN = 64
# So many sums hide the latency of a multiplication.
_STRIP = 8
# How many keys ahead memory is asked for.
_AHEAD = 24
_LONGEST_PREFETCH = 256


class RowScratch:
    """Scratch for some rows' queries, scores and results. Each row has `room` to spare."""

    def __init__(self, k: Kernel, op: steps.Attention, most_rows: int, room: int) -> None:
        self._k, self.most_rows = k, most_rows

        def rows_of(length: Dim) -> Matrix:
            # An odd number of lines keeps the rows in different sets of the cache.
            pitch = floor_divide(length + room + 2 * LINE - 1, 2 * LINE) * 2 * LINE + LINE
            return Matrix(k.scratch(most_rows * pitch), pitch, 1)

        self.q, self.p, self.out = map(rows_of, (op.depth, op.shape[-1], op.width))

    def scores_of(self, row: Value) -> Pointer:
        return _from(self._k, self.p, row).start


def expect(row: Pointer, floats: Dim, level: int = 1) -> None:
    """Asks for a short row. The processor foresees none that lies far off, or in another page."""
    if isinstance(floats, int) and floats <= _LONGEST_PREFETCH:
        for offset in range(0, floats, LINE):
            (row + offset).prefetch(level=level)


def _from(k: Kernel, m: Matrix, row: Operand, column: Operand = 0) -> Matrix:
    offset = k.value(row) * k.size(m.down) + k.value(column) * k.size(m.across)
    return replace(m, start=m.start + offset)


class Packed:
    """For many rows: the register tile of any other product."""

    def __init__(
        self,
        k: Kernel,
        op: steps.Attention,
        block: RowScratch,
        tile: Tile,
        keys: Matrix,
        values: Matrix,
    ) -> None:
        self._k, self._op, self._block, self._keys, self._values = k, op, block, keys, values
        narrow = isinstance(op.width, int) and op.width < tile.vectors * k.lanes
        self._tile = tile
        self._out_tile = replace(tile, vectors=-(-k.size(op.width) // k.lanes)) if narrow else tile
        self.key_step, self._step = tile.vectors * k.lanes, self._out_tile.vectors * k.lanes
        count = op.shape[-1]
        self._count: Operand = k.size(count)
        # Each with the floats that it holds.
        self.panels = [
            (k.scratch(floats), floats)
            for floats in (
                floor_divide(count + self.key_step - 1, self.key_step) * self.key_step * op.depth,
                floor_divide(op.width + self._step - 1, self._step) * self._step * count,
            )
        ]

    def pack(self) -> None:
        k, op, count = self._k, self._op, self._count
        with k.loop(count, step=self.key_step) as j:
            pack(k, self._keys, op.depth, j, count, self._tile.vectors, self._key_panel(j))
        # A row at a time, since rows that lie far apart would not stay in the cache.
        with k.loop(count) as key:
            row = _from(k, self._values, key)
            with k.loop(k.size(op.width), step=self._step) as j:
                panel = self._value_panel(j) + key * self._step
                pack(k, row, 1, j, k.size(op.width), self._out_tile.vectors, panel)

    def scores(self, rows: Value, first: Operand, length: Operand) -> None:
        k, block, depth = self._k, self._block, self._k.size(self._op.depth)
        with k.loop(length, step=self.key_step) as j, k.loop(rows, step=self._tile.rows) as i:
            q, p = _from(k, block.q, i), _from(k, block.p, i, j)
            multiply(k, self._tile, rows - i, depth, q, self._key_panel(j + first), p)

    def sums(self, rows: Value, first: Operand, length: Operand) -> None:
        k, block, tile = self._k, self._block, self._out_tile
        with (
            k.loop(k.size(self._op.width), step=self._step) as j,
            k.loop(rows, step=tile.rows) as i,
        ):
            p, panel = _from(k, block.p, i), self._value_panel(j) + first * self._step
            multiply(k, tile, rows - i, length, p, panel, _from(k, block.out, i, j))

    def _key_panel(self, key: Value) -> Pointer:
        return self.panels[0][0] + self._k.value(key * self._k.size(self._op.depth))

    def _value_panel(self, column: Value) -> Pointer:
        return self.panels[1][0] + column * self._count


@dataclass(frozen=True)
class InPlace:
    """For a decoder's step: each key and value is read once, where it lies, for all the rows."""

    k: Kernel
    op: steps.Attention
    block: RowScratch
    keys: Matrix
    values: Matrix

    @staticmethod
    def can_read(op: steps.Attention) -> bool:
        are_short = all(isinstance(n, int) and n <= LONGEST_SUM for n in (op.depth, op.width))
        return are_short and op.k.strides[-2] == op.v.strides[-1] == 1

    @staticmethod
    def suits(k: Kernel, op: steps.Attention) -> Value:
        """Its runs are added in float32, so they must not be too many."""
        keys = k.value(k.size(op.shape[-1]))
        return (keys <= _RUN * LONGEST_SUM // 2) & InPlace.can_read(op)

    def scores(self, rows: Value, first: Operand, length: Operand) -> None:
        """A vector of keys at a time: a sum for each, and one transpose to add up their lanes."""
        k = self.k
        with k.loop(length, step=k.lanes) as j:
            places = (k.min(j + i, k.value(length) - 1) + first for i in range(k.lanes))
            keys = [_from(k, self.keys, 0, place).start for place in places]
            for key in keys:
                expect(key + _AHEAD * k.size(self.keys.across), self.op.depth)
            with k.loop(rows) as i:
                q, sums = _from(k, self.block.q, i).start, [k.accumulator() for _ in keys]
                for d in k.vectors(k.size(self.op.depth)):
                    x = (q + d.start).load()
                    for key, total in zip(keys, sums, strict=True):
                        total.value = k.fma(x, (key + d.start).load(d.mask), total.value)
                columns = k.transpose([total.value for total in sums])
                (self.block.scores_of(i) + j).store(reduce(Value.__add__, columns))

    def sums(self, rows: Value, first: Operand, length: Operand) -> None:
        k, width, strip = self.k, self.k.size(self.op.width), _STRIP * self.k.lanes
        with k.loop(k.max(length, 1), step=_RUN) as start, k.loop(rows) as i:
            run = start, k.min(start + _RUN, length)
            with k.loop(width // strip * strip, step=strip) as column:
                self._add_run(i, first, run, column, strip)
            if width % strip:
                self._add_run(i, first, run, width // strip * strip, width % strip)

    def _add_run(
        self, row: Value, first: Operand, run: tuple[Value, Value], column: Operand, width: int
    ) -> None:
        k, (start, stop) = self.k, run
        sums = {j: k.accumulator() for j in range(0, width, k.lanes)}
        with k.loop(stop, start=start) as key:
            weight = self.block.scores_of(row)[key]
            values = _from(k, self.values, key + first, column).start
            expect(values + _AHEAD * k.size(self.values.down), width)
            for j, total in sums.items():
                mask = k.first_lanes(width - j) if width - j < k.lanes else None
                total.value = k.fma(weight, (values + j).load(mask), total.value)
        out = _from(k, self.block.out, row, column).start
        for j, total in sums.items():
            (out + j).store(k.where(start > 0, (out + j).load(), 0.0) + total.value)
