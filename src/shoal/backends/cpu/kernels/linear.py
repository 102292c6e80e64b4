"""A matrix product over weights that were packed beforehand, with its epilogue."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.matmul import Matrix, Tile, multiply, tile_lanes, tiles
from shoal.backends.cpu.language import Cpu, Value
from shoal.plan import steps
from shoal.plan.dims import evaluate, product

# The part of a panel in use, and the next, fit any current second-level cache.
_PANEL_BYTES = 192 << 10
# Each task starts with weights that nobody has prefetched, so it should not be much shorter.
_TASK_PRODUCTS = 4 << 20
# Less than this is done before another thread has seen it.
_LEAST_SHARED_PRODUCTS = 1 << 15


@dataclass(frozen=True)
class Blocking(Tile):
    """How a product is cut up for the caches and the threads."""

    block_rows: int = 204  # rows of the left matrix that meet each panel
    block_depth: int = 0  # rows of a panel that meet those at a time; a divisor of the depth
    shares: int = 4  # tasks for each thread, where there is work enough
    prefetches: int = 1  # lines of the next panel asked for in each pass of the tile's loop
    level: int = 2


def blockings(op: steps.Linear, cpu: Cpu) -> Iterator[Blocking]:
    """The default, then changes to it. Those that keep the weights' layout come in runs."""

    def plain(tile: Tile, panel_bytes: int = _PANEL_BYTES) -> Blocking:
        most = panel_bytes // (4 * tile.vectors * cpu.lanes)
        # With three tiles of rows, this many lines a pass fetch all that comes next.
        lines = -(-tile.unroll * tile.vectors * cpu.lanes // (3 * LINE))
        fitting = (d for d in range(most, most // 3, -1) if op.depth % d == 0)
        depth = next(fitting, op.depth) if op.depth > most else op.depth
        return Blocking(tile.rows, tile.vectors, tile.unroll, block_depth=depth, prefetches=lines)

    first, second, *others = tiles(cpu)
    default, rival = plain(first), plain(second)
    yield from dict.fromkeys(
        [
            default,
            replace(default, block_rows=96),
            replace(default, shares=1),
            rival,
            replace(rival, block_rows=96),
            replace(rival, shares=1, level=1),
            replace(default, level=1),
            replace(default, unroll=2 * default.unroll, prefetches=2 * default.prefetches),
            replace(default, block_rows=528),
            plain(first, _PANEL_BYTES // 8),
            replace(default, prefetches=0),
            replace(default, shares=12),
            *map(plain, others),
        ]
    )


def effect(
    op: steps.Linear, blocking: Blocking, sizes: Mapping[str, int], threads: int
) -> Blocking:
    """The blocking with every setting that these sizes leave idle at its limit."""
    work = evaluate(product(op.shape), sizes) * op.depth
    shares = max(1, work // (threads * _TASK_PRODUCTS)) if threads > 1 else 1
    rows = evaluate(product(op.shape[:-1]), sizes)
    return replace(
        blocking, block_rows=min(blocking.block_rows, rows), shares=min(blocking.shares, shares)
    )


def linear(k: Kernel, op: steps.Linear, blocking: Blocking) -> None:
    """A task is a block of rows times a range of panels.

    for each panel:
        for each block of the depth:
            for each tile of rows:
                multiply, while asking for a share of the weights that come next
                after the last block: out = epilogue(tile)
    """
    *leading, columns = op.shape
    rows, width = k.size(product(leading)), blocking.vectors * k.lanes
    panels, depth = -(-k.size(columns) // width), blocking.block_depth
    pitch = op.a.strides[-2]
    sums = k.scratch((blocking.block_rows + blocking.rows) * width)

    # Blocks of nearly equal size, so that none is left with a sliver.
    even = k.ceil_divide(rows, k.ceil_divide(rows, blocking.block_rows))
    block = k.ceil_divide(even, blocking.rows) * blocking.rows
    blocks = k.ceil_divide(rows, block)
    work = k.value(rows) * (k.size(columns) * op.depth)
    shares = k.max(k.min(work // (k.threads * _TASK_PRODUCTS), blocking.shares), 1)
    wanted = k.min(k.ceil_divide(shares, blocks) * k.threads, panels)
    ranges = k.where((k.threads > 1) & (work > _LEAST_SHARED_PRODUCTS), wanted, 1)
    task = k.task(blocks * ranges)
    first, part = task // ranges * block, task % ranges
    height = k.min(rows - first, block)

    # The tiles of a block share the fetching of the next weights evenly between them.
    passes = max(1, depth // blocking.unroll)
    stride = k.ceil_divide(depth * width, k.ceil_divide(height, blocking.rows) * passes)
    with k.loop((part + 1) * panels // ranges, start=part * panels // ranges) as panel:
        with k.loop(op.depth, step=depth) as p:
            weights = k.pointer(op.weights) + (panel * op.depth + p) * width
            with k.loop(height, step=blocking.rows) as top:
                upcoming = weights + (depth * width + top // blocking.rows * passes * stride)

                def prefetch(number: Value) -> None:
                    for line in range(blocking.prefetches):
                        (upcoming + (number * stride + line * LINE)).prefetch(level=blocking.level)

                a = Matrix(k.pointer(op.a) + ((first + top) * k.size(pitch) + p), pitch, 1)
                c = sums + top * width if depth < op.depth else sums
                resume = p > 0 if depth < op.depth else None
                multiply(
                    k,
                    blocking,
                    height - top,
                    depth,
                    a,
                    weights,
                    Matrix(c, width, 1),
                    resume=resume,
                    each_pass=prefetch,
                )
                with (
                    k.when(p.equals(op.depth - depth)),
                    k.loop(k.min(height - top, blocking.rows)) as i,
                ):
                    row = k.unravel(first + top + i, tuple(leading))
                    for place, j in tile_lanes(k, panel * width, width, columns):
                        result = (c + (i * width + place)).load()
                        k.write(op.out, row, j, k.compute(op.epilogue, row, j, result))
