"""What every kernel shares: its arguments, its tasks, and the formulas fused into it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from shoal.backends.cpu import frame
from shoal.backends.cpu.kernels.scalar import ELEMENTWISE, quantise
from shoal.backends.cpu.language import Cpu, Function, Lanes, Operand, Pointer, Value
from shoal.base.sizes import FUNCTIONS, Dim, Shape, evaluate, product
from shoal.ir.parts import parts_of, symbols_in
from shoal.ir.steps import Access, Formula, Op, Operation, Term, with_axes

LINE = 16  # floats in a cache line


class Kernel(Function):
    """A function with the signature that `frame` describes."""

    def __init__(self, operation: Operation, cpu: Cpu) -> None:
        super().__init__("kernel", 4, cpu)
        operands, words, self._task, scratch = self.arguments
        self._operands, self._frame = operands.as_pointer("int64"), words.as_pointer("int64")
        self._scratch = scratch.as_pointer("float32")
        self.scratch_floats: Dim = 0
        self.threads = self._frame[frame.THREADS]
        buffers = len({access.buffer for access in parts_of(operation, Access)} - {None})
        symbols = symbols_in(operation)
        given = [self._frame[self._operands[i]] for i in range(buffers + len(symbols))]
        self._buffers, self._sizes = (
            given[:buffers],
            dict(zip(symbols, given[buffers:], strict=True)),
        )
        self._extremes = operation.extremes
        # As unsigned integers negative floats are in order, and as signed ones positive floats.
        bounds = (("umax", -(2**31)), ("smax", 0)) if self._extremes else ()
        self._bounds = {kind: self.accumulator(zero, "int32") for kind, zero in bounds}

    def finish(self) -> None:
        """Merge the extremes of what this task wrote with those of the other tasks."""
        for i, (kind, bound) in enumerate(self._bounds.items()):
            assert self._extremes
            bits = self.across(partial(self.math, kind), bound.value)
            self.give_up_unless(abs(bits.reinterpret("float32")) < math.inf)
            (self.pointer(self._extremes, (), "int32") + i).atomic(kind.removeprefix("s"), bits)

    def further_operand(self, i: int) -> Value:
        """One that the program adds after the operation's buffers and symbols."""
        return self._frame[self._operands[len(self._buffers) + len(self._sizes) + i]]

    def size(self, dim: Dim) -> Any:
        """An int where the size is fixed, so that the kernel can be built around it."""
        least, greatest = (lambda *x: reduce(self.min, x)), (lambda *x: reduce(self.max, x))
        return evaluate(dim, self._sizes, {**FUNCTIONS, "Min": least, "Max": greatest})

    def scratch(self, floats: Dim) -> Pointer:
        """Memory of this thread's own, starting on a cache line. `floats` is an upper bound."""
        start = self.ceil_divide(self.size(self.scratch_floats), LINE) * LINE
        self.scratch_floats += floats + LINE
        return self._scratch + start

    def task(self, count: Operand) -> Value:
        """Declare how many tasks there are, and return which of them this call is."""
        with self.when(self._task < 0):
            self.leave(count)
        return self._task

    def give_up_unless(self, sound: Value) -> None:
        """Unless every lane is true, have the caller run this feed some other way."""
        with self.when((~sound).count() > 0 if sound.lanes > 1 else ~sound, is_rare=True):
            self._frame[frame.GAVE_UP] = 1

    @contextmanager
    def parallel(self, shape: Shape, cost: Operand) -> Iterator[list[Value]]:
        """Loop over the indices of `shape` on all threads, each index worth `cost` elements."""
        total = self.size(product(shape))
        # Waking another core costs more than a few thousand elements do.
        least = self.ceil_divide(4096, self.max(cost, 1))
        each = self.max(self.ceil_divide(total, self.threads * 4), least)
        first = self.task(self.ceil_divide(total, each)) * each
        with self.loop(self.min(first + each, total), start=first) as i:
            yield self.unravel(i, shape)

    def unravel(self, i: Value, shape: Shape) -> list[Value]:
        index = []
        for dim in shape[:0:-1]:
            index.append(i % self.size(dim))
            i //= self.size(dim)
        return [i, *index[::-1]] if shape else []

    def offset(self, access: Access, index: Sequence[Operand]) -> Value:
        total = self.value(self.size(access.offset))
        for i, stride in zip(index, access.strides, strict=False):
            total += self.value(i) * self.size(stride)
        return total

    def pointer(
        self, access: Access, index: Sequence[Operand] = (), dtype: str = "float32"
    ) -> Pointer:
        """The address of an element. Axes left out are at 0."""
        assert access.buffer is not None
        return self._buffers[access.buffer].as_pointer(dtype) + self.offset(access, index)

    def read(self, pointer: Pointer, stride: Dim, mask: Value | None) -> Value:
        """A vector of elements `stride` apart; a scalar if they are all the same one."""
        if stride in (0, 1):
            return pointer.load(mask) if stride else pointer[0]
        return pointer.gather(self.lane_numbers() * self.size(stride), mask)

    def write(self, out: Access, row: Sequence[Operand], j: Lanes, value: Value) -> None:
        for kind, bound in self._bounds.items():
            bound.value = self.math(kind, bound.value, j.keep(value, 0.0).reinterpret("int32"))
        pointer = self.pointer(out, [*row, j.start], value.dtype)
        if out.strides[-1] == 1:
            pointer.store(value, j.mask)
        else:
            pointer.scatter(self.lane_numbers() * self.size(out.strides[-1]), value, j.mask)

    def compute(
        self, formula: Formula, row: Sequence[Operand], j: Lanes, result: Value | None = None
    ) -> Value:
        """The formula for one vector along the last axis. What no lane changes stays scalar."""
        values: list[Value] = []
        for term in formula:
            args = [values[arg] for arg in term.args]
            if term.access:
                value = self._fetch(term, term.access, [*row, j.start], args, j.mask)
            elif term.op == "literal":
                number = term.value == "True" if term.dtype == "bool" else term.value
                value = self.constant((float if "float" in term.dtype else int)(number), term.dtype)
            elif term.op == "result":
                assert result is not None
                value = result
            elif term.op == "div" and "float" not in term.dtype and args[1].lanes > 1:
                # Lanes past the end load as 0, and the processor traps on that divisor.
                value = args[0] / j.keep(args[1], 1)
            elif term.op == "insist":
                (value,) = args
                self.give_up_unless(j.keep(value, True))
            elif term.op == "quantise":  # Narrowed only at the end, as floats often follow.
                value = quantise(*args)
            else:
                value = ELEMENTWISE[term.op](*args).cast(term.dtype)
            values.append(value)
        return values[-1].cast(formula[-1].dtype)

    def _fetch(
        self,
        term: Term,
        access: Access,
        index: list[Operand],
        args: list[Value],
        mask: Value | None,
    ) -> Value:
        stride = access.strides[-1]
        if term.op == "given":
            bits = self.offset(access, ())
            return bits if term.dtype == "int64" else bits.cast("int32").reinterpret(term.dtype)
        moved = self.value(0)
        for arg, (step, size) in zip(args, term.gathers, strict=True):
            moved += self._checked(arg.cast("int64"), self.size(size), mask) * self.size(step)
        if term.op == "index":
            position = self.offset(access, index) + moved
            return position + self.lane_numbers() * self.size(stride) if stride else position
        is_bfloat16 = access.storage == "bfloat16"
        pointer = self.pointer(
            access, index, "int16" if is_bfloat16 else access.storage or term.dtype
        )
        if moved.lanes == 1:
            found = self.read(pointer + moved, stride, mask)
        else:
            found = pointer.gather(moved + self.lane_numbers() * self.size(stride), mask)
        if is_bfloat16:
            return (found.cast("int32") << 16).reinterpret("float32")
        return found.cast(term.dtype)

    def _checked(self, index: Value, size: Operand, mask: Value | None) -> Value:
        """A gather's index as a position. One out of range is reported, and reads position 0."""
        if mask is not None and index.lanes > 1:
            index = self.where(mask, index, 0)
        position = self.where(index < 0, index + size, index)
        wild = (position < 0) | (position >= size)
        with self.when(self.across(Value.__or__, wild), is_rare=True):
            with self.when((self._frame + frame.FAULTS).atomic("add", 1).equals(0)):
                self._frame[frame.FAULT_STEP] = self._operands.address()
                self._frame[frame.FAULT_INDEX] = self.across(
                    self.max, self.where(wild, index, -(2**63))
                )
                self._frame[frame.FAULT_SIZE] = size
        return self.where(wild, 0, position)


def swapped(op: Op, a: int, b: int) -> Op:
    """With two axes in each other's place."""
    order = list(range(len(op.shape)))
    order[a], order[b] = order[b], order[a]
    return with_axes(op, order)
