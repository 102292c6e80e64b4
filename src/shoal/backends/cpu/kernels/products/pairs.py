"""Winograd's inner product, which gives a quarter of the multiplications to a CPU's idle adders.

`scheduling.pairing` has the identity. It is accurate only if a row is as large as the weights,
so each is scaled by a power of two as it is copied. A row that would still lose some gets the plain
sum. That depends on the row alone, and so does its result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.products.matmul import Matrix
from shoal.backends.cpu.kernels.products.number_formats import FLOAT32, Arithmetic
from shoal.backends.cpu.kernels.products.panels import storage_of
from shoal.backends.cpu.language import Lanes, Pointer, Value, dots
from shoal.ir import steps
from shoal.ir.attributes import PERIOD, SIGNS

# Of a tile. Two steps' weights and two values of a row take the other registers.
ROWS = 5
# A row must have about this many terms that matter. With fewer, the plain sum is nearly exact.
_LEAST_TERMS = 5
# Its squares, weighed by those of each channel's weights, must keep this share of their sum.
_LEAST_WEIGHED = 1 / 16
# What the identity adds to its sums must stay below this share of its sum of squares.
_MOST_CORRECTION = 1 / 6
_LEAST_SQUARES, _MOST_SQUARES = 1e-20, 1e20
_EXPONENT = 0x7F800000
# A row's notes: its corrections by phase, then these.
_UNSCALE, _COLUMN_FACTOR, _NUMBER, _NOTES = range(2, 6)


class _Pairs(Arithmetic):
    span = 2

    def row_dots(
        self, a: Sequence[Value], b: Sequence[Sequence[Value]], sums: Sequence[Value], step: int
    ) -> list[Value]:
        """A column's phase is its vector's number, so one of every two vectors is paired."""
        if len(a) < 2:  # The loop for what is left of the depth, which is nothing.
            return list(sums)
        signs, added = [signs[step % PERIOD // 2] for signs in SIGNS], list(sums)
        for first in range(0, len(sums), 2):
            i, j = first + signs.index(0), first + 1 - signs.index(0)
            added[i], added[j] = dots.dot_pair(a, b[i], b[j], (sums[i], sums[j]), sum(signs))
        return added


@dataclass(frozen=True)
class PairedRows:
    """A task's rows in scratch. The first `count` take the identity, and the others follow.

    The former lie by tiles, whose rows take turns a period at a time, so that a tile reads one
    stream. The latter are rows of `plain`.
    """

    op: steps.Linear
    tiles: Pointer
    plain: Matrix
    notes: Pointer
    count: Value

    @classmethod
    def copied(
        cls, k: Kernel, op: steps.Linear, source: Pointer, height: Value, room: int
    ) -> "PairedRows":
        pitch, count = FLOAT32.pitch(op.depth), k.variable(0)
        tiles, all_notes = k.scratch((room + ROWS) * pitch), k.scratch(room * _NOTES)
        plain, gain = tiles + ROWS * pitch, _gain(k, op)
        with k.loop(height) as i:
            line = source + i * k.size(op.a.strides[-2])
            is_paired, scale, corrections = _measure(k, op, line, gain)
            place = k.where(is_paired, count.value, height - 1 - i + count.value)
            count.value += is_paired.cast("int64")
            row = tiles + k.where(is_paired, _start_of(op, place), (place + ROWS) * pitch)
            with k.loop(op.depth, step=PERIOD) as p:
                scaled = (line + p).load(lanes=PERIOD) * scale
                (row + p * k.where(is_paired, ROWS, 1)).store(scaled)
            notes = all_notes + place * _NOTES
            for phase, correction in enumerate(corrections):
                notes[phase] = k.where(is_paired, correction * scale * scale, 0.0)
            notes[_UNSCALE] = 1 / (scale * gain)
            notes[_COLUMN_FACTOR] = k.where(is_paired, gain * gain, 0.0)
            notes.view("int32")[_NUMBER] = i
        return cls(op, tiles, Matrix(plain, pitch, 1), all_notes, count.value)

    def number(self, i: Value) -> Value:
        """Which of the task's rows lies at place i."""
        return self.notes.view("int32")[i * _NOTES + _NUMBER].cast("int64")

    def corrected(self, k: Kernel, i: Value, j: Lanes, sums: Value) -> Value:
        op, notes, phase = self.op, self.notes + i * _NOTES, j.start // k.lanes & 1
        assert op.pairing
        columns = k.pointer(op.pairing) + (phase * op.columns + j.start + op.depth)
        correction = k.fma(columns.load(j.mask), notes[_COLUMN_FACTOR], notes[phase])
        return (sums - correction) * notes[_UNSCALE]


def either(
    k: Kernel, arithmetic: Arithmetic, left: Matrix, paired: PairedRows | None, top: Value, p: Value
) -> Iterator[tuple[Arithmetic, Matrix]]:
    """Build the body for the rows from `top` and the depth from `p`, which is where `left` starts.

    If some rows are `paired`, build it for those too.
    """
    if paired is None:
        yield arithmetic, left
        return
    tile = Matrix(paired.tiles + (_start_of(paired.op, top) + p * ROWS), PERIOD, ROWS, PERIOD)
    for case in k.cases((top < paired.count).cast("int64"), (1, 0)):
        yield (_Pairs(), tile) if case else (arithmetic, left)


def _start_of(op: steps.Linear, place: Value) -> Value:
    return place // ROWS * (ROWS * FLOAT32.pitch(op.depth)) + place % ROWS * PERIOD


def _gain(k: Kernel, op: steps.Linear) -> Value:
    """How many times larger than the model's weights those in the panels are."""
    assert op.pairing
    if storage_of(op) != "bfloat16":
        return k.constant(1, "float32")
    return k.pointer(op.pairing)[op.depth + 2 * op.columns + 1]


def _measure(
    k: Kernel, op: steps.Linear, row: Pointer, gain: Value
) -> tuple[Value, Value, list[Value]]:
    """Whether a row suits the identity, its scale, and by phase its sum of ±a₁a₂."""
    assert op.pairing
    table = k.pointer(op.pairing)
    # Two sets of sums, or each would wait for the last.
    ways = 2 if op.depth % (2 * k.lanes) == 0 else 1
    sums = [[k.accumulator() for _ in range(4)] for _ in range(ways)]
    for j in k.vectors(op.depth // ways):
        (row + (j.start * ways + k.size(op.a.strides[-2]))).prefetch()
        for way, (squares, weighed, sizes, differences) in enumerate(sums):
            start = j.start * ways + way * k.lanes
            x = (row + start).load(j.mask)
            squares.value += x * x
            weighed.value = k.fma(x * x, (table + start).load(j.mask), weighed.value)
            sizes.value += abs(x)
            # Pairs of opposite signs lie half a period apart, and cancel before they can pile up.
            products = x * _swapped(x, 1)
            differences.value += products - _swapped(products, PERIOD // 2)
    *others, difference = (
        reduce(Value.__add__, (each.value for each in kind)) for kind in zip(*sums, strict=True)
    )
    square, weighed_square, size = map(k.sum, others)
    # A row with a NaN or an infinity fails these too.
    suits = (square > _LEAST_SQUARES) & (square < _MOST_SQUARES)
    suits &= size * size >= square * _LEAST_TERMS
    suits &= weighed_square >= square * _LEAST_WEIGHED
    corrections = []
    for signs in SIGNS:
        is_first = (k.lane_numbers("int32") & PERIOD - 1).equals(2 * signs.index(1))
        corrections.append(k.sum(k.where(is_first, difference, 0.0)))
        suits &= abs(corrections[-1]) <= square * _MOST_CORRECTION
    ratio = table[op.depth + 2 * op.columns] * gain * k.math("sqrt", (2 * op.depth) / square)
    scale = (ratio.reinterpret("int32") & _EXPONENT).reinterpret("float32")
    # With the gain, a plain sum could overflow. Without it, a tiny row could underflow.
    return suits, k.where(suits, scale, k.where(square > 1, 1 / gain, 1.0)), corrections


def _swapped(x: Value, distance: int) -> Value:
    return x.shuffle(x, [i ^ distance for i in range(x.lanes)])
