"""The formats of exact products of bytes, and which of them a CPU needs for given weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.products.number_formats import (
    ARITHMETICS,
    ROUNDER,
    Arithmetic,
    Floats,
    Int8,
    Int16,
)
from shoal.backends.cpu.language import Cpu, Pointer, Value, dots
from shoal.ir import steps
from shoal.plan.scheduling import saturation


class Exact(Arithmetic):
    """Rows are written as numbers of type `element`, and the sums stay integers."""

    element, notes, roundoff = "uint8", 0, 0.0

    def note(self, k: Kernel, row: Pointer, depth: int) -> None:
        """Add the notes to a row that has been written."""

    def widen(self, sums: Value, row_notes: Pointer, column_notes: Pointer, width: int) -> Value:
        return sums


class Bytes(Exact, Int8):
    """For weights that the CPU's product of bytes takes as they are."""

    def columns(self, weights: NDArray[Any], cpu: Cpu) -> Floats:
        return self._in_words(weights.astype(np.int8, copy=False))


class CentredBytes(Bytes):
    """Each column is moved to lie around 0, and the row's sum makes up for that."""

    notes = 1

    def columns(self, weights: NDArray[Any], cpu: Cpu) -> Floats:
        middle = (weights.min(-2, keepdims=True) + weights.max(-2, keepdims=True) + 1) // 2
        words = self._in_words((weights - middle).astype(np.int8))
        words.view(np.int32)[..., -1:, :] = middle
        return words

    def note(self, k: Kernel, row: Pointer, depth: int) -> None:
        total = k.accumulator(0, "int32")
        for j in k.vectors(depth):
            total.value += j.keep((row.view("uint8") + j.start).load().cast("int32"), 0)
        row.view("int32")[self.pitch(depth) - 1] = k.sum(total.value)

    def widen(self, sums: Value, row_notes: Pointer, column_notes: Pointer, width: int) -> Value:
        return sums + column_notes.view("int32").load() * row_notes.view("int32")[0]


class WidenedBytes(Exact, Int16):
    """In 16 bits, for weights that would saturate the CPU's product of bytes."""

    element = "int16"

    def columns(self, weights: NDArray[Any], cpu: Cpu) -> Floats:
        return self._in_words(weights.astype(np.int16, copy=False))

    def write(self, k: Kernel, source: Pointer, depth: int, row: Pointer) -> None:
        """From floats that are whole numbers."""
        for j in k.vectors(depth):
            bits = ((source + j.start).load(j.mask) + ROUNDER).reinterpret("int32")
            (row.view("int16") + j.start).store(bits)


class SpillingBytes(Bytes):
    """Short sums in 16 bits, without the weights that could overflow them. See `saturation`.

    The notes of a vector of columns are its number of spills, where in a row each one's word lies
    (four to a line), and the spills.
    """

    has_remainder = True

    def __init__(self, span: int, room: int) -> None:
        self.span, self._room, self.notes = span, room, 1 + room // 4 + room

    def spare_registers(self, cpu: Cpu) -> int:
        return 2 * self.span

    def dots(self, a: Sequence[Value], b: Sequence[Value], sums: Value) -> Value:
        return dots.dot_short_sums(a, b, sums)

    def columns(self, weights: NDArray[Any], cpu: Cpu) -> Floats:
        (matrix,), lanes = weights, cpu.lanes
        taken = saturation.spills(matrix, self.span)
        spills = taken.reshape(-1, matrix.shape[1])[: len(matrix)]
        words, count = self._in_words(matrix - spills).view(np.int32), len(taken)
        notes = words[count:].reshape(self.notes, -1, lanes)
        used = saturation.spilt_words(taken, lanes)
        word, vector = np.nonzero(used)
        number = used.cumsum(0)[word, vector] - 1
        notes[0, :, 0] = used.sum(0)
        notes[1 + number // 4, vector, number % 4] = word - (self.pitch(len(matrix)) - self.notes)
        in_words = self._in_words(spills).view(np.int32).reshape(len(words), -1, lanes)
        notes[1 + self._room // 4 + number, vector] = in_words[word, vector]
        return words.view(np.float32)[None]

    def complete(
        self, sums: list[Value], row_notes: Sequence[Pointer], column_notes: Pointer, width: int
    ) -> list[Value]:
        k, notes = sums[0].k, column_notes.view("int32")
        totals = [k.variable(each) for each in sums]
        with k.loop(notes[0].cast("int64")) as i:
            word = notes[((i >> 2) + 1) * width + (i & 3)].cast("int64")
            spill = (notes + (i + (1 + self._room // 4)) * width).load()
            for total, row in zip(totals, row_notes, strict=True):
                total.value = self.dot(row[word].vector(), spill, total.value)
        return [total.value for total in totals]


@functools.cache
def _format(kind: Callable[..., Exact], *arguments: int) -> Exact:
    """Layouts of weights are told apart by their format, so equal ones are one object."""
    return kind(*arguments)


def arithmetic_of(op: steps.Product, cpu: Cpu, *, winograd: bool = False) -> Arithmetic:
    """For integer weights, the fastest format in which this CPU's sums are exact."""
    if not op.is_integer:
        return ARITHMETICS[op.arithmetic]
    levels, largest = steps.INTEGER_WEIGHTS[op.arithmetic], dots.largest_byte(cpu)
    if op.spills and largest < 128 and cpu.lanes <= saturation.COLUMNS and not winograd:
        return _format(SpillingBytes, saturation.words_in_a_sum(op.arithmetic), op.spills)
    if levels.reach > largest or winograd:
        return _format(WidenedBytes)
    return _format(Bytes if levels.dtype == "int8" else CentredBytes)
