"""A product of very few rows, whose time goes into reading the weights.

One core reads memory fastest from several places at once, since its prefetcher then follows each.
Reading panels side by side also gives a single row enough sums to hide the latency of each.
"""

from dataclasses import replace

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.products.blocking import Blocking, Finish, Share
from shoal.backends.cpu.kernels.products.integers import arithmetic_of
from shoal.backends.cpu.kernels.products.matmul import Matrix, Tile, multiply
from shoal.backends.cpu.kernels.products.pairs import PairedRows, either
from shoal.backends.cpu.kernels.products.panels import storage_of
from shoal.backends.cpu.kernels.sums import may_be_long
from shoal.backends.cpu.language import Cpu, Lanes, Pointer
from shoal.base.sizes import evaluate, product
from shoal.ir import steps
from shoal.ir.attributes import PERIOD
from shoal.ir.parts import symbols_in

_FEW_ROWS = 3
_STREAMS = 4
# With fewer weights, the time saved is not worth the further code.
_LEAST_WEIGHTS = 1 << 14


def few_rows(op: steps.Product) -> int:
    """Each row widens bfloat16 anew, which for a second one costs more than the streams save."""
    return 1 if storage_of(op) == "bfloat16" else _FEW_ROWS


def streams_for(op: steps.Product, tile: Tile, cpu: Cpu) -> int:
    """How many panels to read side by side, or 0 if the rows are never few."""
    fewest = evaluate(product(op.shape[:-1]), dict.fromkeys(symbols_in(op), 1))
    is_small = op.depth * op.columns < _LEAST_WEIGHTS or op.columns <= tile.vectors * cpu.lanes
    if isinstance(op, steps.Conv) or fewest > few_rows(op) or is_small:
        return 0
    return min(_STREAMS, cpu.vector_registers // 2 // tile.vectors)


def stream(
    k: Kernel,
    op: steps.Product,
    blocking: Blocking,
    share: Share,
    a: Matrix,
    table: Pointer,
    finish: Finish,
    paired: PairedRows | None,
) -> None:
    """Each stream is an equal part of the task's panels. The sums are those of `Sweep`, to the bit.

    for each panel of a part:
        for each row:
            multiply it by that panel of every part, and finish
    """
    arithmetic, depth = arithmetic_of(op, k.cpu), blocking.block_depth
    words, width = arithmetic.words(op.depth), blocking.vectors * k.lanes
    tile, span = Tile(1, blocking.vectors, 2), blocking.streams * width
    panel_words = (words + arithmetic.notes) * width
    sums = k.scratch(span).view(arithmetic.sums)
    is_long = arithmetic.sums == "float32" and may_be_long(words)
    totals = k.scratch(2 * span).view("float64") if is_long else None
    part = k.ceil_divide(share.stop - share.start, blocking.streams)
    with k.loop(share.start + part, start=share.start) as first, k.loop(share.height) as i:
        row = a.start + i * k.size(a.down)
        # A stream that has run out repeats the first, whose weights are at hand.
        numbers = (first + part * n for n in range(blocking.streams))
        panels = [table + k.where(n < share.stop, n, first) * panel_words for n in numbers]
        with k.loop(words, step=depth) as p:
            for chosen, left in either(k, arithmetic, replace(a, start=row + p), paired, i, p):
                multiply(
                    k,
                    tile if chosen is arithmetic else replace(tile, unroll=PERIOD),
                    k.value(1),
                    depth,
                    left,
                    [panel + p * width for panel in panels],
                    Matrix(sums, span, 1),
                    arithmetic=chosen,
                    resume=p > 0 if depth < words else None,
                    totals=totals,
                )
        with k.loop(span, step=k.lanes) as place:
            number, within = first + place // width * part, place % width
            column = number * width + within
            with k.when((number < share.stop) & (column < op.columns)):
                row_notes = row + (arithmetic.pitch(op.depth) - arithmetic.notes)
                notes = table + (number * panel_words + words * width + within)
                (total,) = arithmetic.complete([(sums + place).load()], [row_notes], notes, width)
                mask = k.first_lanes(-column + op.columns) if op.columns % k.lanes else None
                finish([i], Lanes(column, mask), [arithmetic.widen(total, row_notes, notes, width)])
