"""Attention whose scores never leave the cache."""

from collections.abc import Iterator
from dataclasses import replace

from shoal.backends.cpu.kernels.attention.masks import Visible
from shoal.backends.cpu.kernels.attention.products import InPlace, Packed, RowScratch, expect
from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.products.matmul import Tile, matrix
from shoal.backends.cpu.kernels.rowwise import exponentiate, normalizer, store_scores
from shoal.backends.cpu.language import Lanes, Value
from shoal.base.sizes import product
from shoal.ir import steps

# Up to this many rows, packing the keys and values would cost more than it saves.
_FEW_ROWS = 8
# Keys and values of more floats outgrow the second-level cache, so several tiles share each read.
_MOST_RESIDENT = 64 << 10
_MOST_TILES = 4


def attention(k: Kernel, op: steps.Attention, tile: Tile) -> None:
    """A task is one head of keys, or a share of its rows where heads are too few for the threads.

    Its rows are the queries of all the heads that share those keys.

    unless the rows are few: pack the keys and values into panels
    for each block of rows:
        p = q @ keys                          # all keys that the mask lets any of them see
        p = exp(scores(p) − max), row by row
        out = (p @ values) / sum(p)
    """
    op, group = _with_a_group(op)
    *heads, _, queries, keys = op.shape
    count, key_count = k.size(queries * group), k.size(keys)
    is_few = k.value(k.size(queries) <= max(1, _FEW_ROWS // group), "bool") & InPlace.suits(k, op)

    head_count = k.size(product(heads))
    shares = k.ceil_divide(k.where(is_few, k.threads, k.threads * 4 - 4), head_count)
    least = k.where(is_few, 1, tile.rows)
    share = k.ceil_divide(count, k.max(shares, 1) * least) * least
    each = k.ceil_divide(count, share)
    task = k.task(each * head_count)
    head, following = (k.unravel(task % head_count + i, tuple(heads)) for i in (0, 1))
    # Under a causal mask the last rows are the most work, so they go first.
    start = (each - 1 - task // head_count) * share
    stop = k.min(start + share, count)

    block = RowScratch(k, op, _MOST_TILES * tile.rows, tile.vectors * k.lanes)
    matrices = matrix(k, op.k, head), matrix(k, op.v, head)
    packed, in_place = Packed(k, op, block, tile, *matrices), InPlace(k, op, block, *matrices)
    visible, scales = Visible(k, op, block, packed), k.scratch(block.most_rows)

    def methods() -> Iterator[Packed | InPlace]:
        """LLVM would drop a method that fixed sizes rule out, but only after reading it."""
        if InPlace.can_read(op) and not (isinstance(queries, int) and queries > _FEW_ROWS):
            with k.when(is_few):
                yield in_place
        with k.when(~is_few):
            yield packed

    with k.when(~is_few):
        packed.pack()
    is_resident = k.value(k.size(keys * (op.depth + op.width))) <= _MOST_RESIDENT
    height = k.where(is_resident & ~is_few, tile.rows, block.most_rows)
    with k.loop(stop, start=start, step=height) as top:
        rows = k.min(stop - top, height)

        def index(i: Value, head: list[Value] = head) -> list[Value]:
            return [*head, (top + i) % group, (top + i) // group]

        with k.loop(rows) as i:
            for j in k.vectors(k.size(op.depth)):
                x = k.read(k.pointer(op.q, [*index(i), j.start]), op.q.strides[-1], j.mask)
                (block.q.start + (i * k.size(block.q.down) + j.start)).store(j.keep(x, 0.0))
        first, length = visible.span(rows, index, ~is_few) if visible.may_skip else (0, key_count)
        for method in methods():
            method.scores(rows, first, length)
        # A loop for each phase lets the processor overlap the rows' long chains of latency.
        with k.loop(rows) as i:
            line, row = block.scores_of(i), index(i)

            def score(j: Lanes) -> Value:
                key = Lanes(j.start + first, j.mask)
                return k.compute(op.scores, row, key, (line + j.start).load())

            scales[i] = store_scores(k, line, length, score, op.zeros)
        with k.loop(rows) as i:
            line = block.scores_of(i)
            _prefetch_row(k, op, index(i, following))
            sums = exponentiate(k, line, length, scales[i])
            scales[i] = normalizer(k, line, length, sums, op.zeros)
        for method in methods():
            method.sums(rows, first, length)
        with k.loop(rows) as i:
            for j in k.vectors(k.size(op.width)):
                y = (block.out.start + (i * k.size(block.out.down) + j.start)).load()
                k.write(op.out, index(i), j, y * scales[i])


def _with_a_group(op: steps.Attention) -> tuple[steps.Attention, int]:
    """With a last axis of heads along which the keys and values stay the same, and its size."""
    size = op.shape[-3]
    if isinstance(size, int) and op.k.strides[-3] == op.v.strides[-3] == 0:
        return op, size

    def widened(access: steps.Access) -> steps.Access:
        return replace(access, strides=(*access.strides[:-2], 0, *access.strides[-2:]))

    return replace(steps.with_accesses(op, widened), shape=(*op.shape[:-2], 1, *op.shape[-2:])), 1


def _prefetch_row(k: Kernel, op: steps.Attention, index: list[Value]) -> None:
    """Of the next head, while this one's arithmetic hides the wait."""
    for access, place, length in (
        (op.q, index, op.depth),
        (op.k, [*index[:-1], k.value(0), index[-1]], op.depth),
        (op.v, index, op.width),
        (op.out, index, op.width),
    ):
        expect(k.pointer(access, place), length, level=2)
