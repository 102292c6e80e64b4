"""Sums of any length.

Each float32 addition rounds by a share of the total so far, and equal terms all round the same
way. So a long sum is cut into runs that start from 0, and the runs are added in float64.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.language import Lanes, Operand, Pointer, Value, Variable
from shoal.ir.attributes import LONGEST_SUM

_RUN = 1024


def may_be_long(count: Operand) -> bool:
    return isinstance(count, Value) or count > LONGEST_SUM


@contextmanager
def cut(k: Kernel, count: Operand) -> Iterator[tuple[Value, Operand]]:
    """Loop over the start and length of each run of `count` terms. A short sum is one run."""
    if not may_be_long(count):
        yield k.value(0), count
        return
    most = k.where(k.value(count) > LONGEST_SUM, _RUN, LONGEST_SUM)
    with k.loop(k.max(count, 1), step=most) as start:
        yield start, k.min(-start + count, most)


def carry(part: Pointer, total: Pointer, has_earlier: Value) -> None:
    """Add a vector of a run's sums to their totals in float64, and leave those in its place."""
    total.store(part.k.where(has_earlier, total.load(), 0.0) + part.load().cast("float64"))
    part.store(total.load())


@contextmanager
def runs(k: Kernel, count: Operand, *sums: Variable) -> Iterator[tuple[Value, Operand]]:
    """`cut`, for a body that adds to `sums`. They end with the total of all runs."""
    floats = [part for part in sums if part.value.dtype == "float32"]
    if not (floats and may_be_long(count)):
        yield k.value(0), count
        return
    totals = [k.accumulator(0.0, "float64") for _ in floats]
    with cut(k, count) as (start, length):
        yield start, length
        with k.when(k.value(count) > LONGEST_SUM):
            for total, part in zip(totals, floats, strict=True):
                total.value += part.value.cast("float64")
                part.value = k.where(start + length < count, 0.0, total.value.cast("float32"))


def vectors_in_runs(k: Kernel, count: Operand, *sums: Variable) -> Iterator[Lanes]:
    with runs(k, count, *sums) as (start, length):
        for j in k.vectors(length):
            yield Lanes(start + j.start, j.mask)
