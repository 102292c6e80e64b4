"""Attention whose scores never leave the first-level cache."""

from dataclasses import replace

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.matmul import (
    Matrix,
    Tile,
    matrix,
    multiply,
    pack,
    tile_lanes,
)
from shoal.backends.cpu.kernels.rowwise import exponentiate, normalizer, store_scores
from shoal.backends.cpu.language import Lanes, Value
from shoal.base.sizes import floor_divide, product
from shoal.ir import steps

_LONGEST_PREFETCH = 256


def attention(k: Kernel, op: steps.Attention, tile: Tile) -> None:
    """A task is one head, or a share of its queries where heads are too few for the threads.

    pack the head's keys and values into panels
    for each tile of queries:
        p = q @ keys                          # a few rows, all keys
        p = exp(scores(p) − max), row by row
        out = (p @ values) / sum(p)
    """
    *heads, queries, keys = op.shape
    narrow = isinstance(op.width, int) and op.width < tile.vectors * k.lanes
    out_tile = replace(tile, vectors=-(-k.size(op.width) // k.lanes)) if narrow else tile
    key_step, value_step = tile.vectors * k.lanes, out_tile.vectors * k.lanes
    # An odd number of lines keeps the rows of p in different sets of the cache.
    pitch = floor_divide(keys + key_step + 2 * LINE, 2 * LINE) * 2 * LINE + LINE
    key_panels = k.scratch((keys + key_step) * op.depth)
    value_panels = k.scratch(keys * (op.width + value_step))
    p, scales, c = (k.scratch(tile.rows * size) for size in (pitch, 1, value_step))
    key_count, depth, width = k.size(keys), k.size(op.depth), k.size(op.width)

    head_count = k.size(product(heads))
    shares = k.ceil_divide(k.threads * 4 - 4, head_count)
    block = k.ceil_divide(k.size(queries), k.max(shares, 1) * tile.rows) * tile.rows
    blocks = k.ceil_divide(k.size(queries), block)
    task = k.task(blocks * head_count)
    head, first = k.unravel(task // blocks, tuple(heads)), task % blocks * block
    following = k.unravel(task // blocks + 1, tuple(heads))
    stop = k.min(first + block, k.size(queries))

    with k.loop(key_count, step=key_step) as j:
        pack(k, matrix(k, op.k, head), op.depth, j, key_count, tile.vectors, key_panels + j * depth)
    with k.loop(width, step=value_step) as j:
        pack(
            k, matrix(k, op.v, head), keys, j, width, out_tile.vectors, value_panels + j * key_count
        )
    with k.loop(stop, start=first, step=tile.rows) as top:
        rows, q = k.min(stop - top, tile.rows), matrix(k, op.q, [*head, top])
        with k.loop(key_count, step=key_step) as j:
            multiply(k, tile, rows, depth, q, key_panels + j * depth, Matrix(p + j, pitch, 1))
        # A loop for each phase lets the processor overlap the rows' long chains of latency.
        with k.loop(rows) as i:
            line, row = p + i * k.size(pitch), [*head, top + i]

            def score(j: Lanes) -> Value:
                return k.compute(op.scores, row, j, (line + j.start).load())

            scales[i] = store_scores(k, line, key_count, score, op.zeros)
        with k.loop(rows) as i:
            line = p + i * k.size(pitch)
            _prefetch_row(k, op, following, top + i)
            sums = exponentiate(k, line, key_count, scales[i])
            scales[i] = normalizer(k, line, key_count, sums, op.zeros)
        with k.loop(width, step=value_step) as j:
            panel = value_panels + j * key_count
            multiply(
                k, out_tile, rows, key_count, Matrix(p, pitch, 1), panel, Matrix(c, value_step, 1)
            )
            with k.loop(rows) as i:
                for place, lanes in tile_lanes(k, j, value_step, op.width):
                    y = (c + (i * value_step + place)).load() * scales[i]
                    k.write(op.out, [*head, top + i], lanes, y)


def _prefetch_row(k: Kernel, op: steps.Attention, head: list[Value], row: Value) -> None:
    """A head's rows lie too far apart for the processor to see that the next one is coming."""
    for access, index, length in (
        (op.q, [row], op.depth),
        (op.k, [k.value(0), row], op.depth),
        (op.v, [row], op.width),
        (op.out, [row], op.width),
    ):
        if isinstance(length, int) and length <= _LONGEST_PREFETCH:
            start = k.pointer(access, [*head, *index])
            for offset in range(0, length, LINE):
                (start + offset).prefetch(level=2)
