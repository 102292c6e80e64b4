"""A product that skips the zeros in its rows, which after a ReLU are often most of them.

The weights are finite, and the other terms are added in their order. So the sums are the plain
ones to the bit, and each task may go by a glance at its own rows.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.blocking import Blocking, Expect, Finish, Share, most_rows
from shoal.backends.cpu.kernels.products.matmul import Matrix
from shoal.backends.cpu.kernels.products.panels import per_line, row_of
from shoal.backends.cpu.kernels.sums import carry, may_be_long
from shoal.backends.cpu.language import Lanes, Pointer, Value
from shoal.ir import steps
from shoal.ir.attributes import LONGEST_SUM

# Values are tested a word of bits at a time.
_WORD = 64
# Enough sums to hide the latency of each.
_VECTORS = 8
_SAMPLED_ROWS = 4
# A row should have about this many terms in a block, to pay for fetching its sums.
_TERMS_IN_BLOCK = 16
_ROWS_AHEAD = 3
_LISTED_AT_ONCE = 8
# A term costs more here than in a tile. Listing it costs as much as some further columns do.
_MOST_PER_CENT, _LISTING_COLUMNS = 62, 40

# Loops over the blocks of the depth and then the rows: a block's start and stop, and a row.
_Visits = Callable[[], AbstractContextManager[tuple[Value, Value, Value]]]


def threshold_for(op: steps.Product, blocking: Blocking) -> int:
    """The per cent of values other than 0 below which skipping pays, or 0 if it never does."""
    run, may_skip = _run(op, blocking), op.skips_zeros and op.arithmetic == "float32"
    is_deep = 2 * _WORD <= run <= LONGEST_SUM
    if not (may_skip and is_deep and op.columns >= 64):
        return 0
    return _MOST_PER_CENT * op.columns // (op.columns + _LISTING_COLUMNS)


def _run(op: steps.Product, blocking: Blocking) -> int:
    """How many terms `Sweep` adds in float32, before it goes on in float64."""
    return blocking.block_depth if may_be_long(op.depth) else op.depth


def terms_per_row(k: Kernel, op: steps.Product, a: Matrix, height: Value) -> Value:
    """How many values are not 0, in the mean over a few rows."""
    total, rows = k.accumulator(0, "int32"), k.min(height, _SAMPLED_ROWS)
    with k.loop(rows) as i, k.loop(op.depth // k.lanes * k.lanes, step=k.lanes) as p:
        row = a.start + (2 * i + 1) * height // (2 * rows) * k.size(a.down)
        total.value += (row + p).load().cast("bool").cast("int32")
    return k.sum(total.value).cast("int64") // rows


@dataclass(frozen=True)
class _Terms:
    """By block of the depth and then by row: each term's value, and where its weights lie."""

    values: Pointer
    offsets: Pointer
    ends: Pointer  # of each row's terms in each block


def multiply_sparse(
    k: Kernel,
    op: steps.Product,
    blocking: Blocking,
    share: Share,
    a: Matrix,
    terms: Value,
    table: Pointer,
    finish: Finish,
    expect: Expect,
) -> None:
    """`terms` is `terms_per_row`. A block of the weights stays in the cache for all the rows.

    list the terms
    for each group of panels:
        for each block of the depth, for each row, for each of its terms there:
            sums[row] += value * weights[term]
        finish each row
    """
    width, count = blocking.vectors * k.lanes, max(1, _VECTORS // blocking.vectors)
    span, panel_size = count * width, op.depth * width
    words = k.ceil_divide(_TERMS_IN_BLOCK * op.depth // _WORD, k.max(terms, 1))
    run, room, step = _run(op, blocking), most_rows(blocking), per_line(table)
    block = k.min(words * _WORD, run)

    @contextmanager
    def visits() -> Iterator[tuple[Value, Value, Value]]:
        with k.loop(op.depth, step=run) as first, k.loop(first + run, start=first, step=block) as p:
            with k.loop(share.height) as i:
                yield p, k.min(p + block, first + run), i

    listed = _listed(k, a, visits, room * op.depth, width)
    sums = k.scratch(room * span)
    long_sums = k.scratch(2 * room * span).view("float64") if run < op.depth else None
    # The rows share the fetching of the next block, unless they would leave most of it unread.
    lines = k.ceil_divide(block * width, share.height * step)
    lines = k.where(terms * share.height > op.depth, lines, 0)
    with k.loop(share.stop, start=share.start, step=count) as first:
        panels = [table + k.min(first + n, share.stop - 1) * panel_size for n in range(count)]
        position, visit = k.variable(0), k.variable(0)
        with visits() as (p, stop, i):
            is_last = stop.equals(op.depth)
            upcoming = k.where(is_last, count * panel_size, stop * width) + i * lines * step
            with k.loop(lines) as line:
                for panel in panels:
                    (panel + (upcoming + line * step)).prefetch(level=2)
            with k.when(is_last):
                expect(i, first * width, 1, span)
            places = [sums + (i * span + j) for j in range(0, span, k.lanes)]
            totals = [k.accumulator() for _ in places]
            with k.when(p % run > 0):
                for total, place in zip(totals, places, strict=True):
                    total.value = place.load()
            end = listed.ends[visit.value]
            with k.loop(end, start=position.value) as term:
                value, offset = listed.values[term], listed.offsets[term].cast("int64")
                weights = (x for panel in panels for x in row_of(panel + offset, blocking.vectors))
                for total, weight in zip(totals, weights, strict=True):
                    total.value = k.fma(value, weight, total.value)
            position.value, visit.value = end, visit.value + 1
            for total, place in zip(totals, places, strict=True):
                place.store(total.value)
            if long_sums:
                with k.when((stop % run).equals(0)):
                    with k.loop((i + 1) * span, start=i * span, step=k.lanes) as n:
                        carry(sums + n, long_sums + n, stop > run)
        columns = k.min(k.min(first + count, share.stop) * width, op.columns) - first * width
        with k.loop(share.height) as i:
            for j in k.vectors(columns, tail=op.columns % k.lanes):
                result = (sums + (i * span + j.start)).load()
                finish([i], Lanes(first * width + j.start, j.mask), [result])


def _listed(k: Kernel, a: Matrix, visits: _Visits, room: int, width: int) -> _Terms:
    values, offsets = k.scratch(room), k.scratch(room).view("int32")
    ends = k.scratch(4 * room // _WORD).view("int64")
    count, visit = k.variable(0), k.variable(0)
    with visits() as (p, stop, i):
        row = a.start + i * k.size(a.down)
        with k.loop(stop, start=p, step=_WORD) as start:
            for line in range(0, _WORD, LINE):
                (row + (start + (k.size(a.down) * _ROWS_AHEAD + line))).prefetch()
            # The last word of a run overlaps the one before it.
            first = k.min(start, stop - _WORD)
            word = (row + first).load(lanes=_WORD).cast("bool").bits()
            bits = k.variable(word & k.value(-1) << start - first)
            end = count.value + k.math("ctpop", bits.value)
            # Several at a time make the loop's end easier to foresee. Any excess is overwritten.
            with k.loop(end, start=count.value, step=_LISTED_AT_ONCE) as term:
                for n in range(_LISTED_AT_ONCE):
                    place = first + (bits.value | -(2**63)).trailing_zeros()
                    values[term + n], offsets[term + n] = row[place], place * width
                    bits.value &= bits.value - 1
            count.value = end
        ends[visit.value] = count.value
        visit.value += 1
    return _Terms(values, offsets, ends)
