"""How a product over packed weights is cut into tasks, and one panel's sweep over a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.matmul import (
    Matrix,
    Tile,
    accumulate,
    multiply,
    tile_lanes,
)
from shoal.backends.cpu.kernels.products.number_formats import Arithmetic
from shoal.backends.cpu.kernels.products.pairs import PairedRows, either
from shoal.backends.cpu.kernels.products.panels import per_line, row_of
from shoal.backends.cpu.kernels.sums import may_be_long
from shoal.backends.cpu.language import Cpu, Lanes, Operand, Pointer, Value
from shoal.base.sizes import Dim

# The part of a panel in use, and the next, fit any current second-level cache.
PANEL_BYTES = 192 << 10
# Each task starts with weights that nobody has prefetched, so it should not be much shorter.
TASK_PRODUCTS = 4 << 20
# Less than this is done before another thread has seen it.
_LEAST_SHARED_PRODUCTS = 1 << 15
_RARE_UNROLL = 2


# Takes some rows' numbers, a vector of columns, and each row's values there.
Finish = Callable[[Sequence[Value], Lanes, Sequence[Value]], None]
# Asks for what `Finish` will need: from a row and a column, that many rows and columns.
Expect = Callable[[Value, Value, int, int], None]


@dataclass(frozen=True)
class Blocking(Tile):
    """How a product is cut up for the caches and the threads."""

    block_rows: int = 204  # rows of the left matrix that meet each panel
    block_depth: int = 0  # words of a panel's depth that meet those at a time; a divisor of it
    shares: int = 4  # tasks for each thread, where there is work enough
    prefetches: int = 1  # the most lines of the next panel asked for in a pass of the tile's loop
    level: int = 2
    ahead: int = 0  # 1 also asks for the next tile of the left matrix
    direct: int = 0  # 1 finishes whole tiles straight from their registers, in more code
    widens: int = 0  # 1 widens a panel of 16-bit weights once for all tiles, not in each one
    streams: int = 0  # panels that are read side by side where there are only a few rows
    together: int = (
        0  # 1 finishes a tile's rows side by side, which hides a long epilogue's latency
    )
    sparse: int = 0  # zeros are skipped where under this per cent of the rows' values are others
    pairs: int = 0  # 1 takes Winograd's inner product (see `pairs`)


def blocking_for(
    tile: Tile, words: int, cpu: Cpu, panel_bytes: int = PANEL_BYTES, span: int = 1
) -> Blocking:
    most = panel_bytes // (4 * tile.vectors * cpu.lanes)
    # Even for one tile of rows, this many lines a pass fetch all that comes next.
    lines = -(-tile.unroll * tile.vectors * cpu.lanes // LINE)
    fitting = (d for d in range(most, most // 3, -1) if words % d == 0 == d % span)
    depth = next(fitting, words) if words > most else words
    return Blocking(tile.rows, tile.vectors, tile.unroll, block_depth=depth, prefetches=lines)


@dataclass(frozen=True)
class Share:
    """One task: `height` rows from `first`, times a range of one group's panels."""

    first: Value
    height: Value
    group: Value
    start: Value
    stop: Value


def share_of(
    k: Kernel, blocking: Blocking, rows: Operand, columns: int, depth: int, groups: int = 1
) -> Share:
    """Declare the tasks. The threads divide the larger matrix, and each reads all the other."""
    panels = -(-columns // (blocking.vectors * k.lanes))
    work, tiles = k.value(rows) * (columns * depth * groups), k.ceil_divide(rows, blocking.rows)
    threads = k.where(work > _LEAST_SHARED_PRODUCTS, k.threads, 1)
    shares = k.max(k.min(work // (threads * TASK_PRODUCTS), blocking.shares), 1)
    least = k.ceil_divide(tiles, most_tiles(blocking))
    by_rows = (k.value(rows) >= columns) | (threads > panels)
    even = k.min(k.max(k.ceil_divide(least, threads), shares) * threads, tiles)
    blocks = k.where(by_rows & (threads > 1), even, least)
    wanted = k.min(k.ceil_divide(shares, blocks) * threads, panels)
    ranges = k.where(by_rows | threads.equals(1), 1, wanted)
    task = k.task(blocks * ranges * groups)
    block, part = task // groups // ranges, task // groups % ranges
    first, last = (_boundary(k, block + i, tiles, blocks) * blocking.rows for i in (0, 1))
    start, stop = (_boundary(k, part + i, k.value(panels), ranges) for i in (0, 1))
    return Share(first, k.min(last, rows) - first, task % groups, start, stop)


def _boundary(k: Kernel, part: Value, total: Value, parts: Value) -> Value:
    """The longer parts come first. Were they to alternate, one thread would draw them all."""
    return part * (total // parts) + k.min(part, total % parts)


def most_tiles(blocking: Blocking) -> int:
    return -(-blocking.block_rows // blocking.rows)


def most_rows(blocking: Blocking) -> int:
    return most_tiles(blocking) * blocking.rows


class Sweep:
    """Multiplies a block of rows by a panel, for products of one depth and `columns` in all."""

    def __init__(
        self, k: Kernel, blocking: Blocking, arithmetic: Arithmetic, depth: int, columns: int
    ) -> None:
        self._k, self._blocking, self._arithmetic = k, blocking, arithmetic
        self._words, self._columns = arithmetic.words(depth), columns
        self._row_notes = arithmetic.pitch(depth) - arithmetic.notes
        self.width = blocking.vectors * k.lanes
        self.panel_words = (self._words + arithmetic.notes) * self.width
        in_blocks = blocking.block_depth < self._words
        rows = most_rows(blocking) if in_blocks else blocking.rows
        self._sums = k.scratch(rows * self.width).view(arithmetic.sums)
        is_long = arithmetic.sums == "float32" and may_be_long(self._words)
        self._totals = k.scratch(2 * rows * self.width).view("float64") if is_long else None

    @contextmanager
    def _blocks(self, panel: Pointer) -> Iterator[tuple[Value, Pointer]]:
        """Loop over the blocks of the depth: where each starts, and its weights."""
        k, blocking, width = self._k, self._blocking, self.width
        with k.loop(self._words, step=blocking.block_depth) as p:
            weights = panel + p * width
            if blocking.widens:
                weights, halves = k.scratch(blocking.block_depth * width), weights
                with k.loop(blocking.block_depth * width, step=width) as row:
                    for j, vector in enumerate(row_of(halves + row, blocking.vectors)):
                        (weights + (row + j * k.lanes)).store(vector)
            yield p, weights

    @contextmanager
    def _tiles(
        self, height: Value, paired: PairedRows | None
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over each tile's number, first row and height. None has rows of both kinds."""
        k, rows = self._k, self._blocking.rows
        top, tile = k.variable(0), k.variable(0)
        with k.while_(lambda: top.value < height):
            first = top.value
            stop = height if paired is None else k.where(first < paired.count, paired.count, height)
            count = k.min(stop - first, rows)
            yield tile.value, first, count
            tile.value += 1
            top.value = first + (rows if paired is None else count)

    def __call__(
        self,
        a: Pointer,
        pitch: Dim,
        height: Value,
        panel: Pointer,
        column: Value,
        finish: Finish,
        expect: Expect | None = None,
        paired: PairedRows | None = None,
    ) -> None:
        """`finish` gets every row's values, for each vector from `column` on.

        The first rows may be `paired`.

        for each block of the depth:
            for each tile of rows:
                `expect` the tile
                multiply, while asking for a share of the weights that come next
                after the last block: finish
        """
        k, blocking, arithmetic, width = self._k, self._blocking, self._arithmetic, self.width
        depth, in_blocks = blocking.block_depth, blocking.block_depth < self._words
        # The tiles of a block share the fetching of the next weights evenly between them.
        passes, step = max(1, depth // blocking.unroll), per_line(panel)
        kinds = (paired.count, height - paired.count) if paired else (height,)
        tiles = sum(k.ceil_divide(rows, blocking.rows) for rows in kinds)
        stride = k.ceil_divide(depth * width, tiles * passes)

        def row_notes(i: Value) -> Pointer:
            return a + (i * k.value(k.size(pitch)) + self._row_notes)

        def column_notes(place: Operand) -> Pointer:
            return panel + (k.value(place) + self._words * width)

        def completed(top: Value, place: int, sums: list[Value]) -> list[Value]:
            rows = [row_notes(top + i) for i in range(blocking.rows)]
            return arithmetic.complete(sums, rows, column_notes(place), width)

        def deliver(rows: list[Value], place: Operand, j: Lanes, sums: list[Value]) -> None:
            notes, each = column_notes(place), zip(rows, sums, strict=True)
            finish(rows, j, [arithmetic.widen(x, row_notes(i), notes, width) for i, x in each])

        with self._blocks(panel) as (p, weights), self._tiles(height, paired) as (nth, top, count):
            left = Matrix(a + (top * k.size(pitch) + p), pitch, 1)
            upcoming = panel + ((p + depth) * width + nth * passes * stride)
            is_last = p.equals(self._words - depth)

            def prefetch(number: Value) -> None:
                # Many tiles need few lines each, and a prefetch costs more than skipping it.
                with ExitStack() as only_if:
                    for line in range(0, blocking.prefetches * step, step):
                        if line in (step, 2 * step):
                            only_if.enter_context(k.when(stride > line))
                        (upcoming + (number * stride + line)).prefetch(level=blocking.level)
                if blocking.ahead and not in_blocks and isinstance(pitch, int):
                    tile_words = blocking.rows * pitch
                    each = -(-tile_words // passes)
                    for line in range(0, min(each, 2 * LINE), LINE):
                        (left.start + (number * each + (tile_words + line))).prefetch()

            def prefetch_in_short_passes(number: Value) -> None:
                start = upcoming + number * _RARE_UNROLL * stride // blocking.unroll
                for line in range(0, _RARE_UNROLL * width, step):
                    (start + line).prefetch(level=blocking.level)

            if expect:
                with k.when(is_last):
                    expect(top, column, blocking.rows, width)
            is_whole, tile = k.constant(False, "bool"), blocking
            is_plain = not (in_blocks or self._totals or blocking.pairs)
            if blocking.direct and is_plain:
                used = min(width, self._columns)
                is_whole = count.equals(blocking.rows) & (column + used <= self._columns)
                with k.when(is_whole):
                    sums = accumulate(k, tile, depth, left, [weights], arithmetic, None, prefetch)
                    for j in range(blocking.vectors if arithmetic.has_remainder else 0):
                        cells = [(i, j) for i in range(blocking.rows)]
                        whole = completed(top, j * k.lanes, [sums[cell] for cell in cells])
                        sums.update(zip(cells, whole, strict=True))
                    for (i, j), value in sums.items():
                        if (rest := used - j * k.lanes) > 0:
                            mask = k.first_lanes(rest) if rest < k.lanes else None
                            lanes = Lanes(column + j * k.lanes, mask)
                            deliver([top + i], j * k.lanes, lanes, [value])
                tile = replace(blocking, unroll=1)
            with k.when(~is_whole):
                first = top * width if in_blocks else 0
                c = self._sums + first
                for chosen, rows_read in either(k, arithmetic, left, paired, top, p):
                    # Beside the identity the plain sum is seldom needed, and gets little code.
                    is_rare = bool(blocking.pairs) and chosen is arithmetic
                    each_pass = prefetch_in_short_passes if is_rare else prefetch
                    multiply(
                        k,
                        replace(tile, unroll=_RARE_UNROLL) if is_rare else tile,
                        count,
                        depth,
                        rows_read,
                        weights,
                        Matrix(c, width, 1),
                        arithmetic=chosen,
                        resume=p > 0 if in_blocks else None,
                        totals=self._totals + first if self._totals else None,
                        each_pass=each_pass if tile is blocking else None,
                        heights=(2, tile.rows)[is_rare:] if blocking.pairs else (),
                    )
                # Rows past the block's end lie in scratch too, and are never delivered.
                for start in range(0, width if arithmetic.has_remainder else 0, k.lanes):
                    with k.when(is_last):
                        places = [c + (i * width + start) for i in range(blocking.rows)]
                        whole = completed(top, start, [each.load() for each in places])
                        for each, value in zip(places, whole, strict=True):
                            each.store(value)
                together = blocking.rows if blocking.together else 1
                with k.when(is_last), k.loop(count, step=together) as row:
                    rows = [row, *(k.min(row + i, count - 1) for i in range(1, together))]
                    for place, lanes in tile_lanes(k, column, width, self._columns, together > 1):
                        values = [(c + (i * width + place)).load() for i in rows]
                        deliver([top + i for i in rows], place, lanes, values)
