"""The number formats in which a product over weights can be computed.

Everything is counted in 32-bit words, which hold one, two or four numbers along the depth. A
narrow format scales each row of the left matrix as it arrives, and each column of the weights
beforehand, so that no value can overflow. Each row and column carries the numbers that undo that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.language import Cpu, Operand, Pointer, Value, dots

Floats = NDArray[np.float32]
# Gives a vector of a row's floats, from where it starts and its mask.
Row = Callable[[Value, Value | None], Value]

# Adding this rounds to an integer, and leaves it in the low bits.
ROUNDER = 1.5 * 2**23
# Outside this range of magnitudes, a row's squares would underflow or overflow.
_LEAST, _MOST = 1e-15, 1e15


class Arithmetic:
    """Plain float32, and what the narrow formats override.

    `notes` are the words that end each row and column. `roundoff` is roughly the relative error
    of one product.
    """

    name, per_word, sums, notes, roundoff = "float32", 1, "float32", 0, 5e-7
    span = 1  # How many words `dots` takes at most. They start at a multiple of this.
    has_remainder = False  # Whether `complete` does anything.

    def words(self, depth: int) -> int:
        return -(-depth // self.per_word)

    def pitch(self, depth: int) -> int:
        """Room for a row, a vector's overrun and its notes. Odd lines spread over the cache."""
        return (-(-(self.words(depth) + LINE) // LINE) | 1) * LINE

    def spare_registers(self, cpu: Cpu) -> int:
        """How many more vectors `dot` needs than its operands and its sums."""
        return 0

    def dot(self, a: Value, b: Value, sums: Value) -> Value:
        return sums.k.fma(a, b, sums)

    def dots(self, a: Sequence[Value], b: Sequence[Value], sums: Value) -> Value:
        return self.dot(a[0], b[0], sums)

    def row_dots(
        self, a: Sequence[Value], b: Sequence[Sequence[Value]], sums: Sequence[Value], step: int
    ) -> list[Value]:
        """`dots` for each vector of a tile's row. The words start at that step of a pass."""
        return [self.dots(a, column, total) for column, total in zip(b, sums, strict=True)]

    def columns(self, weights: Floats, cpu: Cpu) -> Floats:
        """From ... × depth × columns to ... × (words + notes) × columns."""
        return weights

    def write(self, k: Kernel, source: Pointer, depth: int, row: Pointer) -> None:
        """Write a row of floats that this format holds exactly."""
        for j in k.vectors(depth):
            (row + j.start).store((source + j.start).load(j.mask))

    def narrow(self, k: Kernel, source: Row, depth: int, row: Pointer) -> Value:
        """Round a row of floats to this format, and give the noise that its products will have.

        That is their variance, but for a factor that is the same for all of a layer's rows. It is
        infinite for a row that the format cannot hold.
        """
        raise NotImplementedError

    def complete(
        self, sums: list[Value], row_notes: Sequence[Pointer], column_notes: Pointer, width: int
    ) -> list[Value]:
        """One vector of sums for each row of a tile, with any products that `dots` left out."""
        return sums

    def widen(self, sums: Value, row_notes: Pointer, column_notes: Pointer, width: int) -> Value:
        """A vector of sums as floats. A column's notes lie `width` apart."""
        return sums

    def _in_words(self, numbers: NDArray[Any], *notes: NDArray[Any]) -> Floats:
        *outer, depth, columns = numbers.shape
        words = self.words(depth)
        packed = np.zeros((*outer, words + self.notes, columns), np.float32)
        places = packed.view(numbers.dtype).reshape(*packed.shape, self.per_word)
        for i in range(self.per_word):
            part = numbers[..., i :: self.per_word, :]
            places[..., : part.shape[-2], :, i] = part
        for i, note in enumerate(notes, words):
            packed[..., i : i + 1, :] = note
        return packed


class Int16(Arithmetic):
    """Rows and columns are scaled to a length whose square fits 31 bits, so no sum overflows."""

    name, per_word, sums, notes, roundoff = "int16", 2, "int32", 1, 3e-4

    def spare_registers(self, cpu: Cpu) -> int:
        return 0 if dots.has_vnni(cpu) else 1

    def dot(self, a: Value, b: Value, sums: Value) -> Value:
        return dots.dot_int16(a.reinterpret("int32"), b.reinterpret("int32"), sums)

    def columns(self, weights: Floats, cpu: Cpu) -> Floats:
        peak = _peak(weights)
        unit = weights / peak
        length = np.sqrt(np.einsum("...ij,...ij->...j", unit, unit))[..., None, :]
        scale = np.minimum(32767, self._length(weights.shape[-2]) / length.clip(min=1))
        unit *= scale
        return self._in_words(np.rint(unit, out=unit).astype(np.int16), peak / scale)

    def narrow(self, k: Kernel, source: Row, depth: int, row: Pointer) -> Value:
        squares, _, peak = _measure(k, source, depth, is_signed=False)
        step = k.max(k.math("sqrt", squares) * (1 / self._length(depth)), _LEAST / 32767)
        step = k.max(peak * (1 / 32767), step)
        _round(k, source, depth, 1 / step, ROUNDER, row.view("int16"))
        row[self.pitch(depth) - 1] = step
        return squares

    def widen(self, sums: Value, row_notes: Pointer, column_notes: Pointer, width: int) -> Value:
        return sums.cast("float32") * column_notes.load() * row_notes[0]

    @staticmethod
    def _length(depth: int) -> float:
        """√2³¹, less what rounding can add to a vector's length, and to the float sum for it."""
        return 46340 * (0.999 - depth * 2**-24) - math.sqrt(depth) / 2


class Int8(Arithmetic):
    """A row's range is spread over an unsigned byte, and a column's largest weight fills one."""

    name, per_word, sums, notes, roundoff = "int8", 4, "int32", 2, 1.5e-2

    def spare_registers(self, cpu: Cpu) -> int:
        return 0 if dots.has_vnni(cpu) else 2

    def dot(self, a: Value, b: Value, sums: Value) -> Value:
        return dots.dot_int8(a.reinterpret("int32"), b.reinterpret("int32"), sums)

    def columns(self, weights: Floats, cpu: Cpu) -> Floats:
        step = _peak(weights) / min(127, dots.largest_byte(cpu))
        numbers = np.rint(weights / step).astype(np.int8)
        return self._in_words(numbers, step, numbers.sum(-2, np.int32, keepdims=True))

    def narrow(self, k: Kernel, source: Row, depth: int, row: Pointer) -> Value:
        squares, low, high = _measure(k, source, depth)
        # 0 stays exact, which can cost one of the 255 steps.
        step = k.max((high - low) * (1 / 254), _LEAST / 254)
        scale = 1 / step
        zero = k.fma(-low, scale, ROUNDER)
        _round(k, source, depth, scale, zero, row.view("uint8"))
        notes = row + (self.pitch(depth) - 2)
        notes[0], notes[1] = step, ROUNDER - zero
        # The row's steps meet the weights, and theirs, about 3 deviations over the levels, the row.
        levels = min(127, dots.largest_byte(k.cpu))
        return k.fma(high - low, (high - low) * (depth * (levels / 3 / 254) ** 2), squares)

    def widen(self, sums: Value, row_notes: Pointer, column_notes: Pointer, width: int) -> Value:
        centred = sums.k.fma(row_notes[1], (column_notes + width).load(), sums.cast("float32"))
        return centred * column_notes.load() * row_notes[0]


class Bfloat16(Arithmetic):
    """The upper halves of floats, rounded. Their range needs no scaling."""

    name, per_word, sums, notes, roundoff = "bfloat16", 2, "float32", 0, 2e-3

    def dot(self, a: Value, b: Value, sums: Value) -> Value:
        return dots.dot_bfloat16(a.reinterpret("int32"), b.reinterpret("int32"), sums)

    def columns(self, weights: Floats, cpu: Cpu) -> Floats:
        bits = np.ascontiguousarray(weights).view(np.uint32)
        return self._in_words((bits + 0x8000 >> 16).astype(np.uint16))

    def narrow(self, k: Kernel, source: Row, depth: int, row: Pointer) -> Value:
        squares = k.accumulator()
        for j in k.vectors(depth):
            x = source(j.start, j.mask)
            squares.value = k.fma(x, x, squares.value)
            (row.view("int16") + j.start).store(x.reinterpret("int32") + 0x8000 >> 16)
        return k.min(k.sum(squares.value), math.inf)


ARITHMETICS = {each.name: each for each in (Arithmetic(), Int16(), Bfloat16(), Int8())}
FLOAT32 = ARITHMETICS["float32"]
# Sums of this many bytes' products still fit 31 bits.
MOST_NARROW_DEPTH = 1 << 16


def narrow_formats(cpu: Cpu) -> list[Arithmetic]:
    """Those that this CPU may compute faster than float32, the most accurate first."""
    names = ["int16", *["bfloat16"] * cpu.has("avx512bf16"), "int8"]
    return [ARITHMETICS[name] for name in names]


def _peak(weights: Floats) -> Floats:
    """Each column's largest magnitude, and never 0."""
    peak: Floats = np.maximum(weights.max(-2, keepdims=True), -weights.min(-2, keepdims=True))
    return peak.clip(min=np.float32(1e-30))


def _measure(
    k: Kernel, source: Row, depth: int, *, is_signed: bool = True
) -> tuple[Value, Value, Value]:
    """A row's sum of squares, infinite out of range, and its least and greatest value with 0.

    Unless `is_signed`, those are of its magnitudes.
    """
    # Four sums at a time, or each would wait for the last.
    ways = max(n for n in (1, 2, 4) if n == 1 or depth % (n * k.lanes) == 0)
    squares = [k.accumulator() for _ in range(ways)]
    lows, highs = k.accumulator(), k.accumulator()
    for j in k.vectors(depth // ways):
        for way, total in enumerate(squares):
            x = source(j.start * ways + way * k.lanes, j.mask)
            total.value = k.fma(x, x, total.value)
            highs.value = k.max(highs.value, x if is_signed else abs(x))
            if is_signed:
                lows.value = k.min(lows.value, x)
    square = k.sum(sum((each.value for each in squares[1:]), squares[0].value))
    low, high = k.across(k.min, lows.value), k.across(k.max, highs.value)
    is_in_range = (square < _MOST**2) & ((high - low >= _LEAST) | high.equals(low))
    return k.where(is_in_range, square, math.inf), low, high


def _round(k: Kernel, source: Row, depth: int, scale: Value, offset: Operand, row: Pointer) -> None:
    for j in k.vectors(depth):
        rounded = k.fma(source(j.start, j.mask), scale, offset)
        (row + j.start).store(rounded.reinterpret("int32"))
