"""Kernels that pass over memory a row at a time: scatters, reductions, norms and softmax."""

import math
from collections.abc import Callable
from itertools import takewhile

import numpy as np

from shoal.backends.cpu.kernels.kernel import LINE, Kernel, swapped
from shoal.backends.cpu.kernels.products.noise_meter import note_length
from shoal.backends.cpu.kernels.scalar import ELEMENTWISE, exp_nonpositive, maximum, minimum
from shoal.backends.cpu.kernels.sums import may_be_long, runs, vectors_in_runs
from shoal.backends.cpu.language import Lanes, Operand, Pointer, Value
from shoal.base.sizes import floor_divide, product
from shoal.ir import steps
from shoal.ir.attributes import LONGEST_SUM

_REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (Value.__add__, 0),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
_PIECE = 4096
_LOWEST = -3.4028234663852886e38


def _reduction(op: steps.Reduce) -> tuple[Callable[[Value, Value], Value], float]:
    """How two terms combine, and the result for none."""
    (combine, identity), dtype = _REDUCTIONS[op.kind], op.formula[-1].dtype
    if identity and "int" in dtype:
        return combine, np.iinfo(dtype).max if identity > 0 else np.iinfo(dtype).min
    return combine, identity


def scatter(k: Kernel, op: steps.Scatter, _: None) -> None:
    """Threads share only the leading axes along which no two updates can meet."""
    *rows, width = op.shape
    apart = len(list(takewhile(bool, op.out.strides[:-1])))
    inner, dtype, step = tuple(rows[apart:]), op.formula[-1].dtype, op.out.strides[-1]
    shifts, values = (k.scratch(2 * k.lanes).view(kind) for kind in ("int64", dtype))

    def combined(old: Value, new: Value) -> Value:
        return new if op.combine == "none" else ELEMENTWISE[op.combine](old, new)

    with (
        k.parallel(tuple(rows[:apart]), k.size(product(inner) * width)) as outer,
        k.loop(k.size(product(inner))) as i,
    ):
        row = [*outer, *k.unravel(i, inner)]
        for j in k.vectors(k.size(width)):
            shift, y = k.compute(op.shift, row, j), k.compute(op.formula, row, j)
            start = k.pointer(op.out, [*row, j.start], dtype)
            if shift.lanes == 1 and step == 1:
                (start + shift).store(combined((start + shift).load(j.mask), y), j.mask)
                continue
            shifts.store(shift + k.lane_numbers() * k.size(step))
            values.store(y)
            with k.loop(k.min(k.size(width) - j.start, k.lanes)) as lane:
                start[shifts[lane]] = combined(start[shifts[lane]], values[lane])


def reduce_rows(k: Kernel, op: steps.Reduce, _: None) -> None:
    combine, identity = _reduction(op)
    width, dtype = k.size(op.shape[-1]), op.formula[-1].dtype
    with k.parallel(op.shape[:-1], width) as row:
        total = k.accumulator(identity, dtype)
        sums = [total] if op.kind == "sum" else []
        for j in vectors_in_runs(k, width, *sums):
            total.value = combine(total.value, j.keep(k.compute(op.formula, row, j), identity))
        k.pointer(op.out, row, dtype)[0] = result = k.across(combine, total.value)
        note_length(k, op, row, result)


def reduce_columns(k: Kernel, op: steps.ReduceColumns, _: None) -> None:
    """A strip's vectors go down side by side, so that each line of memory is read once."""
    *outer, height, width = op.shape
    strip = 4 * k.lanes
    strips = floor_divide(width + strip - 1, strip)
    with k.parallel((*outer, strips), k.size(height) * strip) as (*row, column):
        first = column * strip
        count = k.min(k.size(width) - first, strip)
        if not isinstance(width, int) or width >= strip:
            with k.when(count.equals(strip)):
                _reduce_down(k, op, row, [Lanes(first + j) for j in range(0, strip, k.lanes)])
        if not isinstance(width, int) or width % strip:
            for j in k.vectors(count % strip):
                _reduce_down(k, op, row, [Lanes(first + j.start, j.mask)])


def _reduce_down(k: Kernel, op: steps.ReduceColumns, row: list[Value], strip: list[Lanes]) -> None:
    combine, identity = _reduction(op)
    dtype, piece = op.formula[-1].dtype, _PIECE // k.lanes
    totals = [k.accumulator(identity, dtype) for _ in strip]
    with (
        runs(k, k.size(op.shape[-2]), *totals * (op.kind == "sum")) as (first, count),
        k.loop(first + count, start=first, step=piece) as start,
    ):
        parts = [k.accumulator(identity, dtype) for _ in strip]
        with k.loop(k.min(start + piece, first + count), start=start) as i:
            for part, j in zip(parts, strip, strict=True):
                part.value = combine(part.value, k.compute(op.formula, [*row, i], j))
        for total, part in zip(totals, parts, strict=True):
            total.value = combine(total.value, part.value)
    for total, j in zip(totals, strip, strict=True):
        k.write(op.out, [*row, 0], j, total.value)


def cumulative_sum(k: Kernel, op: steps.CumSum, _: None) -> None:
    if op.out.strides[-1] not in (0, 1):
        _cumulative_columns(k, swapped(swapped(op, op.out.strides.index(1), -2), -2, -1))
        return
    width, dtype = k.size(op.shape[-1]), op.formula[-1].dtype
    with k.parallel(op.shape[:-1], width) as row:
        for j in k.vectors(width):
            k.write(op.out, row, j, k.compute(op.formula, row, j))
        y = k.pointer(op.out, row, dtype)
        is_long = (k.value(width) > LONGEST_SUM) & (dtype == "float32")
        with k.when(~is_long), k.loop(width, start=1) as i:
            y[i] = y[i - 1] + y[i]
        if dtype == "float32":
            total = k.variable(y[0].cast("float64"))
            with k.when(is_long), k.loop(width, start=1) as i:
                total.value += y[i].cast("float64")
                y[i] = total.value


def _cumulative_columns(k: Kernel, op: steps.CumSum) -> None:
    """Along the last axis but one. A task takes a strip of columns, row after row."""
    *outer, height, width = op.shape
    dtype, strip = op.formula[-1].dtype, 16 * LINE
    wide = "float64" if dtype == "float32" and may_be_long(k.size(height)) else dtype
    totals = k.scratch(2 * strip).view(wide)
    strips = floor_divide(width + strip - 1, strip)
    with k.parallel((*outer, strips), k.size(height) * strip) as (*row, column):
        first = column * strip
        with k.loop(k.size(height)) as i:
            for j in k.vectors(k.min(k.size(width) - first, strip)):
                total, j = totals + j.start, Lanes(first + j.start, j.mask)
                term = k.compute(op.formula, [*row, i], j).cast(wide)
                total.store(running := k.where(i > 0, total.load() + term, term))
                k.write(op.out, [*row, i], j, running.cast(dtype))


def norm(k: Kernel, op: steps.Norm, _: None) -> None:
    """The mean comes off before squaring, so a large offset costs no accuracy."""
    width = k.size(op.shape[-1])
    count = k.value(width).cast("float32")
    x = k.scratch(op.shape[-1] + k.lanes)
    with k.parallel(op.shape[:-1], width) as row:
        total = k.accumulator()
        for j in vectors_in_runs(k, width, total):
            value = k.compute(op.formula, row, j)
            (x + j.start).store(value)
            total.value += j.keep(value, 0.0)
        mean = k.sum(total.value) / count if op.center else k.constant(0, "float32")
        if op.center and may_be_long(width):
            mean = _recentred(k, x, width, mean)
        squares = k.accumulator()
        for j in vectors_in_runs(k, width, squares):
            deviation = j.keep((x + j.start).load() - mean, 0.0)
            squares.value = k.fma(deviation, deviation, squares.value)
        variance = k.sum(squares.value) / count + op.epsilon
        note_length(k, op, row, variance)
        scale = 1 / k.math("sqrt", variance)
        for j in k.vectors(width):
            y = ((x + j.start).load() - mean) * scale
            k.write(op.out, row, j, k.compute(op.epilogue, row, j, y))


def _recentred(k: Kernel, x: Pointer, width: Operand, mean: Value) -> Value:
    """Take the mean off a long row, and return what its own rounding has left there."""
    rest = k.variable(mean)
    with k.when(k.value(width) > LONGEST_SUM):
        total = k.accumulator()
        for j in vectors_in_runs(k, width, total):
            deviation = (x + j.start).load() - mean
            (x + j.start).store(deviation)
            total.value += j.keep(deviation, 0.0)
        rest.value = k.sum(total.value) / k.value(width).cast("float32")
    return rest.value


def softmax(k: Kernel, op: steps.Softmax, _: None) -> None:
    width = k.size(op.shape[-1])
    p = k.scratch(op.shape[-1] + k.lanes)
    with k.parallel(op.shape[:-1], width) as row:
        peak = store_scores(k, p, width, lambda j: k.compute(op.formula, row, j), op.zeros)
        scale = normalizer(k, p, width, exponentiate(k, p, width, peak), op.zeros)
        for j in k.vectors(width):
            y = (p + j.start).load() * scale
            k.write(op.out, row, j, k.compute(op.epilogue, row, j, y))


def store_scores(
    k: Kernel, p: Pointer, width: Operand, score: Callable[[Lanes], Value], zeros: str
) -> Value:
    """Fill whole vectors of `p` with scores, −∞ past the end, and return the largest."""
    peaks = k.accumulator(_LOWEST if zeros == "masked" else -math.inf)
    for j in k.vectors(width):
        x = j.keep(score(j), -math.inf)
        (p + j.start).store(x)
        peaks.value = k.max(x, peaks.value)
    return k.across(k.max, peaks.value)


def exponentiate(k: Kernel, p: Pointer, width: Operand, peak: Value) -> Value:
    """p = exp(p − peak). Returns the sums, lane by lane."""
    sums = k.accumulator()
    with (
        runs(k, width, sums) as (start, count),
        k.loop(start + count, start=start, step=k.lanes) as i,
    ):
        power = exp_nonpositive((p + i).load() - peak)
        (p + i).store(power)
        sums.value += power
    return sums.value


def normalizer(k: Kernel, p: Pointer, width: Operand, sums: Value, zeros: str) -> Value:
    """What scales `p` to sum to 1. A row that `zeros` covers is cleared instead."""
    total = k.sum(sums)
    if zeros == "never":
        return k.where(k.value(width) > 0, 1 / total, 0.0)
    empty = ~(total > 0) if zeros == "nan" else total.equals(0)
    with k.when(empty), k.loop(width, step=k.lanes) as i:
        (p + i).store(k.constant(0, "float32"))
    return k.where(empty, 1.0, 1 / total)
