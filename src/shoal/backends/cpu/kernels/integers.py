"""The formats of exact products of bytes, and which of them a CPU needs for given weights."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels.arithmetic import ARITHMETICS, Arithmetic, Floats, Int8, Int16
from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.language import Cpu, Pointer, Value, dots
from shoal.plan import steps

T = TypeVar("T", bound=steps.Operation)


class Exact(Arithmetic):
    """Rows are written as numbers of type `element`, and the sums stay integers."""

    element, notes, roundoff = "uint8", 0, 0.0

    def note(self, k: Kernel, row: Pointer, depth: int) -> None:
        """Add the notes to a row that has been written."""

    def widen(self, sums: Value, row_notes: Pointer, column_notes: Pointer, width: int) -> Value:
        return sums


class Bytes(Exact, Int8):
    """For weights that the CPU's product of bytes takes as they are."""

    name = "bytes"

    def columns(self, weights: NDArray[Any], cpu: Cpu) -> Floats:
        return self._in_words(weights.astype(np.int8, copy=False))


class CentredBytes(Bytes):
    """Each column is moved to lie around 0, and the row's sum makes up for that."""

    name, notes = "centred bytes", 1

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

    name, element = "widened bytes", "int16"

    def columns(self, weights: NDArray[Any], cpu: Cpu) -> Floats:
        return self._in_words(weights.astype(np.int16, copy=False))


ARITHMETICS.update({each.name: each for each in (Bytes(), CentredBytes(), WidenedBytes())})


def for_cpu(op: T, cpu: Cpu) -> T:
    """The operation, with what the plan knows of integer weights turned into a format."""
    if not (isinstance(op, steps.Product) and op.is_integer):
        return op
    levels = steps.INTEGER_WEIGHTS[op.arithmetic]
    if levels.reach > dots.largest_byte(cpu):
        return replace(op, arithmetic=WidenedBytes.name)
    return replace(op, arithmetic=Bytes.name if levels.dtype == "int8" else CentredBytes.name)
