"""Narrows a product's rows, and notes the noise that this adds to each, and its result's size.

The notes go to the product's page of the `noise_totals`: every row's noise, then every row's sum of
squares. The kernel's two further operands are that page, which may be 0, and its channels' scales.
"""

import math
from collections.abc import Sequence

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.products.blocking import Blocking, Share, most_rows
from shoal.backends.cpu.kernels.products.number_formats import Arithmetic
from shoal.backends.cpu.language import Lanes, Operand, Pointer, Value
from shoal.base.sizes import product
from shoal.ir import steps
from shoal.plan.narrowed import is_narrowed, takes_lengths


class NoiseMeter:
    """Serves one task. For a product in the model's own types it adds nothing to the kernel."""

    def __init__(self, k: Kernel, op: steps.Product, blocking: Blocking, share: Share) -> None:
        self._k, self._op, self._share, self._is_on = k, op, share, is_narrowed(op)
        self._panels = -(-op.columns // (blocking.vectors * k.lanes))
        if self._is_on:
            self._noises = k.scratch(most_rows(blocking))
            self._sizes = k.scratch(most_rows(blocking) * k.lanes)
            self._squares = k.accumulator()
            with k.loop(share.height) as i:
                self._noises[i] = 0.0
                (self._sizes + i * k.lanes).store(k.constant(0, "float32"))

    def narrow(
        self, arithmetic: Arithmetic, i: Value, source: Pointer, depth: int, row: Pointer
    ) -> None:
        """Write floats that belong to the task's row `i` in the arithmetic's format."""
        if not self._is_on:
            arithmetic.write(self._k, source, depth, row)
            return
        scales = self._k.further_operand(1).as_pointer("float32") + self._share.group * depth

        def scaled(start: Value, mask: Value | None) -> Value:
            return (source + start).load(mask) * (scales + start).load(mask)

        self._noises[i] += arithmetic.narrow(self._k, scaled, depth, row)

    def see(self, index: Sequence[Operand], j: Lanes, result: Value) -> None:
        """Count a vector of results, which `credit` then gives to a row."""
        if self._is_on:
            x = j.keep(self._k.compute(_before_activation(self._op.epilogue), index, j, result), 0)
            self._squares.value = self._k.fma(x, x, self._squares.value)

    def credit(self, i: Value) -> None:
        if self._is_on:
            size = self._sizes + i * self._k.lanes
            size.store(size.load() + self._squares.value)
            self._squares.value = 0.0

    def doubt_unless(self, i: Value, is_sound: Value) -> None:
        if self._is_on:
            with self._k.when(~is_sound):
                self._noises[i] = math.inf

    def report(self, rows: Operand) -> None:
        """`rows` are those of all the tasks."""
        if not self._is_on:
            return
        k, share, page = self._k, self._share, self._k.further_operand(0)
        noises = page.as_pointer("float32") + share.first
        is_alone = (share.stop - share.start).equals(self._panels) & (self._op.groups == 1)
        with k.when(~page.equals(0)), k.loop(share.height) as i:
            noise, size = self._noises[i], k.sum((self._sizes + i * k.lanes).load())
            with k.when(is_alone):
                noises[i], noises[i + rows] = noise, size
            with k.when(~is_alone):
                is_news = share.start.equals(0) | noise.equals(math.inf)
                (noises + i).atomic("fadd", k.where(is_news, noise, 0.0))
                (noises + (i + rows)).atomic("fadd", size)


def note_length(k: Kernel, op: steps.Operation, row: Sequence[Value], square: Value) -> None:
    """A norm magnifies the noise in a short row, which nothing else may have shown to be short."""
    if takes_lengths(op):
        page, lines = k.further_operand(0), op.shape[:-1]
        with k.when(~page.equals(0)):
            line = page.as_pointer("float32")
            for axis, i in enumerate(row):
                line += i * k.size(product(lines[axis + 1 :]))
            # A row of zeros, such as padding, has no noise in it either.
            line[0], line[k.size(product(lines))] = k.where(square > 0, 1 / square, 0.0), 1.0


def _before_activation(epilogue: steps.Formula) -> steps.Formula:
    """Up to the last thing that is added to the result, or to a multiple of it.

    A bias or a residual can cancel a row's result. What ReLU leaves of it is small by mere chance.
    """
    last = next((i for i, term in enumerate(epilogue) if term.op == "result"), len(epilogue))
    derived, latest = {last}, last
    for i, term in enumerate(epilogue):
        if used := [arg for arg in term.args if arg in derived]:
            derived.add(i)
            if used == [latest] and term.op in ("add", "sub", "mul"):
                latest, last = i, last if term.op == "mul" else i
    return epilogue[: last + 1]
