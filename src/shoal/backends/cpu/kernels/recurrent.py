"""LSTM, GRU and RNN layers. The products of their inputs come from a linear kernel before them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.scalar import ELEMENTWISE, maximum, minimum
from shoal.backends.cpu.language import Lanes, Operand, Pointer, Value
from shoal.ir import steps

_GROUP = steps.Recurrent.GROUP
_TILE_ROWS = 6
# More rows than this gain little from sharing the weights, and their states leave the cache.
_MOST_ROWS = 24
# Independent sums that hide the latency of a multiply-add.
_LEAST_SUMS = 8


def recurrent(k: Kernel, op: steps.Recurrent, _: None) -> None:
    """A task takes some rows in one direction through all of time.

        for each time:
            for each group of units, and each tile of rows:
                sums = state @ that group's weights        # all its gates, in registers
                state = cell(inputs + sums)

    Where that would leave threads idle and the weights are large, a task instead takes one time
    and a share of the units, and first waits for all the tasks of the time before.
    """
    batch, slots, directions, units = map(k.size, op.shape)
    layer = _Layer(k, op, slots - op.STATES)
    rows = k.max(k.min(k.ceil_divide(batch * directions, k.threads), _MOST_ROWS), 1)
    rows = k.min(rows, k.max(batch, 1))
    chains, groups = k.ceil_divide(batch, rows) * directions, units // _GROUP
    shares = k.max(k.threads // k.max(chains, 1), 1) if op.progress else k.value(1)
    # The first turn only sets the states.
    turns, is_shared, at_once = layer.times + 1, shares > 1, chains * shares
    task = k.task(k.where(is_shared, turns, 1) * at_once)
    first_turn, chain, share = task // at_once, task % at_once // shares, task % shares
    first = chain // directions * rows
    block = _Block(
        chain % directions,
        first,
        k.min(first + rows, batch),
        groups * share // shares,
        groups * (share + 1) // shares,
    )
    if op.progress:
        done = k.pointer(op.progress, (), "int64")
        k.spin_while(lambda: done.atomic_load() < first_turn * at_once)
    with k.loop(k.where(is_shared, first_turn + 1, turns), start=first_turn) as turn:
        with k.when(turn.equals(0)):
            layer.start(block)
        with k.when(turn > 0):
            layer.advance(block, turn)
    if op.progress:
        done.atomic("add", 1)


@dataclass(frozen=True)
class _Block:
    """A task's direction, rows and groups of units."""

    direction: Value
    first_row: Value
    stop_row: Value
    first_group: Value
    stop_group: Value


def _group(units: Pointer) -> Value:
    """As one wide vector, whose parts take turns and so hide each other's latency."""
    return units.load(lanes=_GROUP)


class _Layer:
    def __init__(self, k: Kernel, op: steps.Recurrent, times: Operand) -> None:
        self.k, self.op, self.times = k, op, k.value(times)
        self._units: int = k.size(op.shape[-1])
        self._sums = k.scratch(_TILE_ROWS * op.gates * _GROUP)
        # A gate that waits for a second pass over the units, and a plain GRU's reset state.
        self._gate, self._reset = (k.scratch(_MOST_ROWS * self._units) for _ in range(2))

    def start(self, block: _Block) -> None:
        k = self.k
        with k.loop(block.stop_row, start=block.first_row) as row:
            length = self._length(row)
            k.give_up_unless((length >= 0) & (length <= self.times))
            with k.loop(
                block.stop_group * _GROUP, start=block.first_group * _GROUP, step=k.lanes
            ) as j:
                slots = self._state_slot(0), self.times + 2
                for slot, formula in zip(slots, self.op.initial, strict=False):
                    given = k.compute(formula, [row, 0, block.direction], Lanes(j))
                    # A row of no length ends with zeros, as on ONNX Runtime.
                    (self._out(block, row, slot) + j).store(
                        k.where(length > 0, given.vector(), 0.0)
                    )

    def advance(self, block: _Block, turn: Value) -> None:
        k, op = self.k, self.op
        is_backward = block.direction.equals(1) if len(op.backward) == 2 else None
        if is_backward is None:
            time = self.times - turn if op.backward[0] else turn - 1
        else:
            time = k.where(is_backward, self.times - turn, turn - 1)
        before, after = self._state_slot(turn - 1), self._state_slot(turn)
        states, pitch = self._out(block, block.first_row, before), k.size(op.out.strides[0])

        def inputs(row: Value, unit: Value) -> list[Pointer]:
            start = k.pointer(op.inputs, [row, time, block.direction]) + unit
            return [start + gate * self._units for gate in range(op.gates)]

        def in_scratch(scratch: Pointer, row: Value, unit: Value) -> Pointer:
            return scratch + ((row - block.first_row) * self._units + unit)

        def put(row: Value, unit: Value, new: Value) -> None:
            is_active, old = time < self._length(row), _group(self._out(block, row, before) + unit)
            (self._out(block, row, after) + unit).store(k.where(is_active, new, old))
            (self._out(block, row, time) + unit).store(k.where(is_active, new, 0.0))

        gates = range(op.gates)
        if op.cell == "gru":  # Its last gate's product needs the other two for every unit.
            for row, unit, x, sums in self._products(block, states, pitch, range(2), inputs):
                update, reset = (self._activate(0, x[i] + sums[i]) for i in range(2))
                in_scratch(self._gate, row, unit).store(update)
                state = _group(self._out(block, row, before) + unit)
                in_scratch(self._reset, row, unit).store(reset * state)
            states, pitch, gates = self._reset, self._units, range(2, 3)
        for row, unit, x, sums in self._products(block, states, pitch, gates, inputs):
            if op.cell == "lstm":
                memory = self._out(block, row, self.times + 2) + unit
                entry, output, keep, fresh = k.interleaved(
                    self._activate(i // 3, x[i] + sums[i]) for i in range(4)
                )
                cell = k.fma(keep, _group(memory), entry * fresh)
                memory.store(k.where(time < self._length(row), cell, _group(memory)))
                in_scratch(self._gate, row, unit).store(output)
            elif op.cell == "rnn":
                put(row, unit, self._activate(0, x[0] + sums[0]))
            else:
                if op.cell == "gru":
                    update, recalled = _group(in_scratch(self._gate, row, unit)), sums[0]
                else:
                    update, reset = (self._activate(0, x[i] + sums[i]) for i in range(2))
                    recalled = reset * sums[2]
                old, fresh = _group(self._out(block, row, before) + unit), x[2] + recalled
                put(row, unit, k.fma(update, old, (1 - update) * self._activate(1, fresh)))
        if op.cell == "lstm":  # In the loop above, this would only wait for the cell.
            with k.loop(block.stop_row, start=block.first_row) as row:
                with k.loop(block.stop_group, start=block.first_group) as group:
                    unit = group * _GROUP
                    cell = _group(self._out(block, row, self.times + 2) + unit)
                    output = _group(in_scratch(self._gate, row, unit))
                    put(row, unit, output * self._activate(2, cell))

    def _products(
        self,
        block: _Block,
        states: Pointer,
        pitch: Operand,
        gates: range,
        inputs: Callable[[Value, Value], list[Pointer]],
    ) -> Iterator[tuple[Value, Value, list[Value], list[Value]]]:
        """Builds its caller's loop body once: for a row, a group's first unit, inputs and sums."""
        k, op = self.k, self.op
        panel, width = (op.hidden + 1) * _GROUP, len(gates) * _GROUP
        with k.loop(block.stop_group, start=block.first_group) as group:
            number, unit = block.direction * (self._units // _GROUP) + group, group * _GROUP
            panels = k.pointer(op.table) + (number * op.gates + gates.start) * panel
            with self._tiles(block) as (top, rows):
                with k.loop(top + rows, start=top) as row:
                    for line in inputs(row, unit):
                        line.prefetch()
                left = states + (top - block.first_row) * pitch
                most = min(_TILE_ROWS, op.shape[0]) if isinstance(op.shape[0], int) else _TILE_ROWS
                for count in k.cases(rows, range(most, 0, -1)):
                    self._multiply([left + i * pitch for i in range(count)], panels, width)
                with k.loop(rows) as i:
                    sums = [_group(self._sums + (i * width + j)) for j in range(0, width, _GROUP)]
                    yield top + i, unit, [*map(_group, inputs(top + i, unit))], sums

    @contextmanager
    def _tiles(self, block: _Block) -> Iterator[tuple[Value, Value]]:
        """Even ones, since a last tile of one row would take half as long as a full one."""
        k, rows = self.k, block.stop_row - block.first_row
        each = k.ceil_divide(rows, k.ceil_divide(rows, _TILE_ROWS))
        with k.loop(block.stop_row, start=block.first_row, step=each) as top:
            yield top, k.min(block.stop_row - top, each)

    def _multiply(self, rows: Sequence[Pointer], panels: Pointer, width: int) -> None:
        """The fewer the rows, the more columns are summed at once."""
        k, depth = self.k, self.op.hidden
        per_panel, panel = _GROUP // k.lanes, (depth + 1) * _GROUP
        fit = k.cpu.vector_registers * 3 // 4 // len(rows)
        options = [n for n in range(1, fit + 1) if width // k.lanes % n == 0]
        vectors = max(n for n in options if n % per_panel == 0 or per_panel % n == 0)
        unroll = math.gcd(depth, 4)
        ways = math.gcd(unroll, max(1, _LEAST_SUMS // (len(rows) * vectors)))
        offsets = [j // per_panel * panel + j % per_panel * k.lanes for j in range(vectors)]
        with k.loop(width, step=vectors * k.lanes) as column:
            right = panels + (column // _GROUP * panel + column % _GROUP)
            sums = [[[k.accumulator() for _ in range(ways)] for _ in offsets] for _ in rows]
            with k.loop(depth, step=unroll) as p:
                for step in range(unroll):
                    weights = [(right + ((p + step) * _GROUP + at)).load() for at in offsets]
                    for row, line in zip(rows, sums, strict=True):
                        state = row[p + step].vector()
                        for weight, parts in zip(weights, line, strict=True):
                            part = parts[step % ways]
                            part.value = k.fma(state, weight, part.value)
            for i, line in enumerate(sums):
                for j, parts in enumerate(line):
                    bias = (right + (depth * _GROUP + offsets[j])).load()
                    total = sum((part.value for part in parts), bias)
                    (self._sums + (column + (i * width + j * k.lanes))).store(total)

    def _activate(self, which: int, x: Value) -> Value:
        name, slope, offset = self.op.activations[which]
        if name == "hardsigmoid":
            x = minimum(x * slope + offset, self.k.constant(1, "float32"))
        if name in ("relu", "hardsigmoid"):
            return maximum(x, self.k.constant(0, "float32"))
        return ELEMENTWISE[name](x)

    def _length(self, row: Value) -> Value:
        if not self.op.lengths:
            return self.times
        return self.k.compute(self.op.lengths, [row, 0, 0], Lanes(self.k.value(0))).cast("int64")

    def _state_slot(self, turn: Operand) -> Value:
        """Two take turns, so that a time can be read while the next is written."""
        return self.times + ((self.times - turn) & 1)

    def _out(self, block: _Block, row: Value, slot: Value) -> Pointer:
        return self.k.pointer(self.op.out, [row, slot, block.direction])
