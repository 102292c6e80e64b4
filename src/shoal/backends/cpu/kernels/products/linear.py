"""A product over weights that were packed beforehand, with its epilogue.

A convolution is the same product, over rows that are gathered from windows of the image.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.blocking import (
    PANEL_BYTES,
    TASK_PRODUCTS,
    Blocking,
    Sweep,
    blocking_for,
    most_rows,
    share_of,
)
from shoal.backends.cpu.kernels.products.integers import arithmetic_of
from shoal.backends.cpu.kernels.products.matmul import Matrix, Tile, tiles_for
from shoal.backends.cpu.kernels.products.noise_meter import NoiseMeter
from shoal.backends.cpu.kernels.products.pairs import ROWS, PairedRows
from shoal.backends.cpu.kernels.products.panels import storage_of
from shoal.backends.cpu.kernels.products.sparse import multiply_sparse, terms_per_row, threshold_for
from shoal.backends.cpu.kernels.products.staging import is_staged, staged
from shoal.backends.cpu.kernels.products.streaming import few_rows, stream, streams_for
from shoal.backends.cpu.language import Cpu, Lanes, Operand, Value, dots
from shoal.base.sizes import at_most, evaluate, product
from shoal.ir import steps
from shoal.ir.attributes import PERIOD
from shoal.ir.parts import parts_of
from shoal.plan.narrowed import is_narrowed
from shoal.plan.scheduling.formulas import merged

# Weights of this size stay in the second-level cache, while a few rows at a time stream past.
_RESIDENT_BYTES = 256 << 10
_STREAMED_ROWS = 24
# With very few weights, a task takes more rows, or drawing it would cost as much as doing it.
_STREAMED_PRODUCTS, _MOST_STREAMED_ROWS = 1 << 21, 384
# The default with AVX-512, whose wider panels leave less of that cache to the rows.
_WIDE_BLOCK_ROWS = 108
# Up to this many words deep, storing a tile and reading it back is a fair part of the work.
_SHALLOW = 256
_LONGEST_DIRECT_EPILOGUE = 16
_POLYNOMIALS = ("exp", "tanh", "erf", "sigmoid", "gelu", "gelu_tanh")


def blockings(op: steps.Product, cpu: Cpu) -> Iterator[Blocking]:
    """The default, then changes to it. Those that keep the weights' layout come in runs."""
    arithmetic = arithmetic_of(op, cpu)
    words = arithmetic.words(op.depth)
    is_resident = 4 * words * op.columns <= _RESIDENT_BYTES
    is_direct = words <= _SHALLOW and len(op.epilogue) <= _LONGEST_DIRECT_EPILOGUE
    is_wide, storage = cpu.lanes >= 16, storage_of(op)

    def plain(tile: Tile, panel_bytes: int = PANEL_BYTES) -> Blocking:
        blocking = replace(
            blocking_for(tile, words, cpu, panel_bytes, arithmetic.span),
            direct=int(is_direct and not _waits(op)),
            together=_waits(op),
            # Elsewhere, widening in every tile would take turns with the products.
            widens=int(bool(storage) and not cpu.has_idle_adders),
            streams=streams_for(op, tile, cpu),
        )
        if sparse := threshold_for(op, blocking):  # That reads panels side by side too.
            blocking = replace(blocking, sparse=sparse, streams=0)
        if is_wide:
            blocking = replace(blocking, block_rows=_WIDE_BLOCK_ROWS, ahead=int(not is_staged(op)))
        if is_resident:
            rows = 96 if blocking.sparse else blocking.block_rows if is_wide else _streamed_rows(op)
            # With one panel, each row is read only once, and too soon for the processor to foresee.
            ahead = blocking.ahead or int(
                op.columns <= tile.vectors * cpu.lanes and not is_staged(op)
            )
            return replace(blocking, block_rows=rows, prefetches=0, ahead=ahead)
        # Every task copies its rows, so fewer tasks copy less.
        return replace(blocking, shares=1) if is_staged(op) or blocking.sparse else blocking

    tiles = tiles_for(cpu, arithmetic, op.columns)
    first, second, *others = (t for t in tiles if t.vectors % 2 == 0 or storage != "bfloat16")
    default, rival = plain(first), plain(second)
    unrolled = replace(default, unroll=2 * default.unroll, prefetches=2 * default.prefetches)
    other_rows = 204 if is_wide else 96
    paired = _paired(op, cpu)
    yield from dict.fromkeys(
        [
            *paired[: len(paired) * (cpu.has_idle_adders and not default.sparse)],
            default,
            *paired[:1],
            replace(default, sparse=0, streams=streams_for(op, first, cpu)),
            *[unrolled] * is_wide,
            *[replace(default, widens=1 - default.widens)] * bool(storage),
            replace(default, block_rows=other_rows),
            replace(default, shares=2 if default.shares == 1 else 1),
            rival,
            replace(rival, block_rows=other_rows),
            replace(rival, shares=1, level=1),
            replace(default, level=1),
            unrolled,
            replace(default, ahead=1 - default.ahead),
            replace(default, block_rows=first.rows if is_resident else 528),
            plain(first, PANEL_BYTES // 8),
            replace(default, prefetches=0),
            replace(default, shares=12),
            replace(default, streams=default.streams // 2),
            *map(plain, others),
        ]
    )


def _waits(op: steps.Product) -> int:
    """Whether the epilogue is a long chain that may be computed for several rows at once.

    A meter would count the repeated rows of a short tile.
    """
    is_long = any(term.op in _POLYNOMIALS for term in op.epilogue)
    return int(is_long and not is_narrowed(op))


def _streamed_rows(op: steps.Product) -> int:
    rows = _STREAMED_PRODUCTS // (op.depth * op.columns) if op.arithmetic == "float32" else 0
    return max(1, min(rows, _MOST_STREAMED_ROWS) // _STREAMED_ROWS) * _STREAMED_ROWS


def _paired(op: steps.Product, cpu: Cpu) -> list[Blocking]:
    """The blockings for Winograd's inner product, if it applies."""
    has_table = isinstance(op, steps.Linear) and op.pairing and op.arithmetic == "float32"
    # Candidates are checked on the same extremes, which its rounding would move.
    if not (has_table and dots.has_pairs(cpu)) or op.extremes:
        return []
    tile = Tile(ROWS, cpu.vector_registers // 8, PERIOD)
    first = replace(
        blocking_for(tile, op.depth, cpu, span=PERIOD),
        pairs=1,
        together=_waits(op),
        # Each block may end in two short tiles, but its rows should stay in the cache.
        block_rows=200 if op.depth <= 400 else 100,
        shares=1,
        streams=streams_for(op, tile, cpu),
    )
    return [
        first,
        replace(first, block_rows=100 if first.block_rows == 200 else 200),
        replace(first, prefetches=1),
        replace(first, shares=2),
    ]


def effect(
    op: steps.Product, blocking: Blocking, sizes: Mapping[str, int], threads: int
) -> Blocking:
    """The blocking with every setting that these sizes leave idle at its limit."""
    work = evaluate(product(op.shape), sizes) * op.depth
    shares = max(1, work // (threads * TASK_PRODUCTS)) if threads > 1 else 1
    rows = evaluate(product(op.shape[:-1]), sizes)
    return replace(
        blocking,
        block_rows=min(blocking.block_rows, rows),
        shares=min(blocking.shares, shares),
        level=blocking.level if blocking.prefetches else 0,
        streams=blocking.streams if rows <= few_rows(op) else 0,
    )


def linear(k: Kernel, op: steps.Product, blocking: Blocking) -> None:
    """A task is a block of rows times a range of panels.

    unless the rows can be read where they lie: gather them, in the product's number format
    for each panel, or for several at once if the rows are few or mostly zeros:
        out = epilogue(rows @ panel)
    """
    arithmetic, columns = arithmetic_of(op, k.cpu), op.columns
    sweep = Sweep(k, blocking, arithmetic, op.depth, columns)
    share = share_of(k, blocking, k.size(product(op.shape[:-1])), columns, op.depth, op.groups)
    meter = NoiseMeter(k, op, blocking, share)
    paired = None
    if is_staged(op):
        a = Matrix(staged(k, op, share, most_rows(blocking), meter), arithmetic.pitch(op.depth), 1)
    else:
        a = Matrix(k.pointer(op.a) + share.first * k.size(op.a.strides[-2]), op.a.strides[-2], 1)
    if blocking.pairs:
        assert isinstance(op, steps.Linear)
        paired = PairedRows.copied(k, op, a.start, share.height, most_rows(blocking))
        a = paired.plain
    index_of, width = _row_index(k, op), sweep.width
    panels, offset = -(-columns // width), share.group * columns
    # The rows of the output and of a residual lie too far apart for the processor to foresee.
    loads = [term.access for term in op.epilogue if term.op == "load" and not term.gathers]
    scattered = [x for x in (op.out, *loads) if x and x.strides[-1] == 1 and x.strides[-2] != 0]

    def finish(rows: Sequence[Value], j: Lanes, sums: Sequence[Value]) -> None:
        if paired:
            sums = [paired.corrected(k, i, j, x) for i, x in zip(rows, sums, strict=True)]
            rows = [paired.number(i) for i in rows]
        indices, j = [index_of(share.first + i) for i in rows], Lanes(j.start + offset, j.mask)
        for i, index, result in zip(rows, indices, sums, strict=True):
            meter.see(index, j, result)
            meter.credit(i)
        each = zip(indices, sums, strict=True)
        results = k.interleaved(k.compute(op.epilogue, index, j, x) for index, x in each)
        for index, result in zip(indices, results, strict=True):
            k.write(op.out, index, j, result)

    table = k.pointer(op.weights, (), storage_of(op, blocking.pairs) or "float32")
    table += share.group * panels * sweep.panel_words

    def expect(top: Value, column: Value, rows: int, span: int) -> None:
        for access in scattered:
            start = k.pointer(access, [*index_of(share.first + top), column + offset])
            for i in range(rows):
                for line in range(0, span, LINE):
                    (start + (k.size(access.strides[-2]) * i + line)).prefetch()

    is_dense = k.constant(True, "bool")
    if blocking.sparse:
        terms = terms_per_row(k, op, a, share.height)
        is_dense = (terms * 100 >= op.depth * blocking.sparse) & (share.height > 1)
        with k.when(~is_dense):
            multiply_sparse(k, op, blocking, share, a, terms, table, finish, expect)
    # Where the rows are always few, LLVM drops the sweep before it spends any time on it.
    is_always_few = at_most(product(op.shape[:-1]), few_rows(op))
    is_few = ((share.height <= few_rows(op)) | is_always_few) & bool(blocking.streams)
    if blocking.streams:
        with k.when(is_dense & is_few):
            stream(k, op, blocking, share, a, table, finish, paired)
    with k.when(is_dense & ~is_few), k.loop(share.stop, start=share.start) as panel:
        weights = table + panel * sweep.panel_words
        sweep(a.start, a.down, share.height, weights, panel * width, finish, expect, paired)
    meter.report(k.size(product(op.shape[:-1])))


def _row_index(k: Kernel, op: steps.Product) -> Callable[[Value], list[Operand]]:
    """From a row's number to its index. Evenly spaced rows need no division."""
    leading = op.shape[:-1]
    accesses = parts_of((op.out, op.epilogue), steps.Access)
    if leading[-1] != 1 and all(
        len(merged(list(zip(leading, x.strides, strict=False)))) == 1 for x in accesses
    ):
        return lambda row: [*[0] * (len(leading) - 1), row]
    return lambda row: [*k.unravel(row, leading)]
