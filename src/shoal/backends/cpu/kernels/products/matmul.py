"""The register tile that all matrix products share, and the product of two computed matrices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.products.number_formats import FLOAT32, Arithmetic
from shoal.backends.cpu.kernels.products.panels import row_of
from shoal.backends.cpu.kernels.sums import carry, cut, may_be_long, runs
from shoal.backends.cpu.language import Cpu, Lanes, Operand, Pointer, Value
from shoal.base.sizes import Dim, floor_divide
from shoal.ir import steps
from shoal.ir.attributes import LONGEST_SUM

Cell = tuple[int, int]

# A tile with fewer sums only waits for each, and takes as long.
_BUSY_SUMS = 8


@dataclass(frozen=True)
class Tile:
    """The block of the result that stays in registers, and the steps in one pass of its loop."""

    rows: int
    vectors: int
    unroll: int = 4


def tiles(cpu: Cpu) -> list[Tile]:
    """Each leaves registers for a row of the right matrix and for one element of the left."""
    if cpu.vector_registers < 32:
        return [Tile(6, 2), Tile(4, 3), Tile(5, 2), Tile(4, 2)]
    return [Tile(6, 4, 2), Tile(8, 3, 2), Tile(12, 2, 2), Tile(8, 2), Tile(4, 4)]


def tiles_for(cpu: Cpu, arithmetic: Arithmetic, columns: int) -> list[Tile]:
    """For a known number of columns, those first that waste the least of their last panel."""
    free = cpu.vector_registers - 1 - arithmetic.spare_registers(cpu)
    options = [replace(t, rows=min(t.rows, free // t.vectors - 1)) for t in tiles(cpu)]
    options += [Tile(8, 1)] * (columns % (2 * cpu.lanes) != 0)

    def cost(tile: Tile) -> float:
        width = tile.vectors * cpu.lanes
        # A lone vector needs a load for each product, and later tiles are a little slower.
        speed = (0.7 if tile.vectors == 1 else 1) - 0.02 * options.index(tile)
        return -(-columns // width) * width / speed

    return sorted(dict.fromkeys(options), key=cost)


@dataclass(frozen=True)
class Matrix:
    """Floats at `start + i·down + j·across`. Each `run` of a row lies together from there."""

    start: Pointer
    down: Dim
    across: Dim
    run: int = 1


def matrix(k: Kernel, access: steps.Access, index: Sequence[Operand]) -> Matrix:
    return Matrix(k.pointer(access, index), access.strides[-2], access.strides[-1])


def multiply(
    k: Kernel,
    tile: Tile,
    rows: Value,
    depth: Operand,
    a: Matrix,
    panel: Pointer | Sequence[Pointer],
    c: Matrix,
    *,
    arithmetic: Arithmetic = FLOAT32,
    resume: Value | None = None,
    totals: Pointer | None = None,
    each_pass: Callable[[Value], None] | None = None,
    heights: Sequence[int] = (),
) -> None:
    """c = a @ panel for up to `tile.rows` rows, added to what c holds if `resume`.

    Several panels count as one, side by side. A long sum is kept in `totals`, a tile of float64.
    A caller that resumes one provides them. There is a copy of the code for each of the rising
    `heights`, and a shorter tile repeats its last row.
    """
    panels = [panel] if isinstance(panel, Pointer) else panel
    rows, each = k.min(rows, tile.rows), tile.vectors * k.lanes
    width, least = each * len(panels), -(-_BUSY_SUMS // tile.vectors)
    heights = heights or (*range(least, tile.rows, least), tile.rows)
    if arithmetic.sums != "float32" or not (totals or may_be_long(depth)):
        _multiply_run(k, tile, rows, heights, depth, a, panels, c, arithmetic, resume, each_pass)
        return
    is_long = (k.value(depth) > LONGEST_SUM) | (totals is not None)
    totals = totals or k.scratch(2 * tile.rows * width).view("float64")
    with cut(k, depth) as (start, length):

        def each_pass_of_run(number: Value) -> None:
            if each_pass:
                each_pass(start // tile.unroll + number)

        left = replace(a, start=a.start + start * k.size(a.across))
        right = [panel + start * each for panel in panels]
        _multiply_run(
            k, tile, rows, heights, length, left, right, c, arithmetic, None, each_pass_of_run
        )
        has_earlier = (start > 0) | (False if resume is None else resume)
        with k.when(is_long), k.loop(rows) as i, k.loop(width, step=k.lanes) as j:
            carry(c.start + (i * k.size(c.down) + j), totals + (i * width + j), has_earlier)


def _multiply_run(
    k: Kernel,
    tile: Tile,
    rows: Value,
    heights: Sequence[int],
    depth: Operand,
    a: Matrix,
    panels: Sequence[Pointer],
    c: Matrix,
    arithmetic: Arithmetic,
    resume: Value | None,
    each_pass: Callable[[Value], None] | None,
) -> None:
    height = reduce(lambda x, n: k.where(rows <= n, n, x), heights[::-1], k.value(tile.rows))
    for count in k.cases(height, heights[::-1]):
        certain = max((n for n in heights if n < count), default=0)
        lines = [i if i <= certain else k.min(rows - 1, i) for i in range(count)]
        cells = [(i, j) for i in range(count) for j in range(tile.vectors * len(panels))]
        places = {(i, j): c.start + (lines[i] * k.size(c.down) + j * k.lanes) for i, j in cells}
        part, earlier = replace(tile, rows=count), None if resume is None else (resume, places)
        sums = accumulate(k, part, depth, a, panels, arithmetic, earlier, each_pass, lines)
        for cell in cells:
            places[cell].store(sums[cell])


def accumulate(
    k: Kernel,
    tile: Tile,
    depth: Operand,
    a: Matrix,
    panels: Sequence[Pointer],
    arithmetic: Arithmetic,
    earlier: tuple[Value, Mapping[Cell, Pointer]] | None,
    each_pass: Callable[[Value], None] | None,
    rows: Sequence[Operand] = (),
) -> dict[Cell, Value]:
    """a @ panels, in registers. `earlier` says whether there are sums to start from, and where.

    `rows` are those of a, unless they are its first. A panel is `depth` rows of `tile.vectors`
    vectors each, with no gaps.

        for p in range(depth):
            for i in range(rows):          # unrolled
                for j in range(vectors):   # unrolled
                    sums[i, j] += a[i, p] * panel[p, j]
    """
    width, vectors = tile.vectors * k.lanes, tile.vectors * len(panels)
    cells = [(i, j) for i in range(tile.rows) for j in range(vectors)]
    sums = {cell: k.accumulator(0, arithmetic.sums) for cell in cells}
    if earlier:
        with k.when(earlier[0]):
            for cell in cells:
                sums[cell].value = earlier[1][cell].load()
    a, panels = replace(a, start=a.start.opaque()), [panel.opaque() for panel in panels]
    across = k.size(a.across)
    offsets = [i * k.size(a.down) for i in rows or range(tile.rows)]

    def add_steps(first: Value, count: int) -> None:
        # Fixed offsets from one address for each pass keep the code short, and quick to compile.
        left, right = a.start + first * across, [panel + first * width for panel in panels]
        lines = [left + offset for offset in offsets]
        totals = {cell: sums[cell].value for cell in cells}
        for start, n in product(range(0, count, arithmetic.span), range(len(panels))):
            words = range(start, min(start + arithmetic.span, count))
            b = [*zip(*(row_of(right[n] + p * width, tile.vectors) for p in words), strict=True)]
            for i in range(tile.rows):
                elements = [lines[i][(p - p % a.run) * across + p % a.run].vector() for p in words]
                row = [(i, n * tile.vectors + j) for j in range(tile.vectors)]
                added = arithmetic.row_dots(elements, b, [totals[cell] for cell in row], start)
                totals.update(zip(row, added, strict=True))
        for cell in cells:
            sums[cell].value = totals[cell]

    with k.loop(depth // tile.unroll) as number:
        if each_pass:
            each_pass(number)
        add_steps(number * tile.unroll, tile.unroll)
    if tile.unroll > 1 and (isinstance(depth, Value) or depth % tile.unroll):
        with k.loop(depth, start=depth // tile.unroll * tile.unroll) as p:
            add_steps(p, 1)
    return {cell: total.value for cell, total in sums.items()}


def pack(
    k: Kernel, b: Matrix, depth: Dim, first: Value, stop: Operand, vectors: int, panel: Pointer
) -> None:
    """Copy the columns of b from `first` into a panel. Columns from `stop` on get any value."""
    width = vectors * k.lanes
    with k.loop(width, step=k.lanes) as j:
        column = first + j
        if b.down == 1 and isinstance(depth, int) and depth % k.lanes == 0:
            # Keys lie the other way round, so they are turned a square at a time.
            lines = [k.min(column + i, stop - 1) * k.size(b.across) for i in range(k.lanes)]
            with k.loop(depth, step=k.lanes) as p:
                square = k.transpose([(b.start + (line + p)).load() for line in lines])
                for i, vector in enumerate(square):
                    (panel + ((p + i) * width + j)).store(vector)
        else:
            mask = k.first_lanes(stop - column)
            with k.loop(k.size(depth)) as p:
                source = b.start + (p * k.size(b.down) + column * k.size(b.across))
                (panel + (p * width + j)).store(k.read(source, b.across, mask))


def tile_lanes(
    k: Kernel, first: Value, width: int, columns: Dim, is_rolled: bool = False
) -> Iterator[tuple[Value, Lanes]]:
    """The vectors of a tile's row that exist: each one's place in the tile, and in the result."""
    if isinstance(columns, int) and columns % width == 0 and not is_rolled:
        for j in range(0, width, k.lanes):
            yield k.value(j), Lanes(first + j)
    else:
        tail = columns % k.lanes if isinstance(columns, int) else None
        for lanes in k.vectors(k.min(k.size(columns) - first, width), tail=tail):
            yield lanes.start, Lanes(first + lanes.start, lanes.mask)


def matmul(k: Kernel, op: steps.MatMul, tile: Tile) -> None:
    """A task packs one panel of b, and multiplies a block of a's rows by it."""
    *batch, rows, columns = op.shape
    if rows == 1 and op.b.strides[-1] == 1:
        _one_row(k, op)
        return
    width, block = tile.vectors * k.lanes, 32 * tile.rows
    panel, c = k.scratch(op.depth * width), k.scratch(tile.rows * width)
    grid = (*batch, floor_divide(rows + block - 1, block), floor_divide(columns + width - 1, width))
    cost = k.min(k.size(rows), block) * k.size(op.depth) * tile.vectors
    with k.parallel(grid, cost) as (*index, down, across):
        first, stop = across * width, k.min((down + 1) * block, k.size(rows))
        pack(k, matrix(k, op.b, index), op.depth, first, k.size(columns), tile.vectors, panel)
        with k.loop(stop, start=down * block, step=tile.rows) as top:
            a = matrix(k, op.a, [*index, top])
            multiply(k, tile, stop - top, k.size(op.depth), a, panel, Matrix(c, width, 1))
            with k.loop(k.min(stop - top, tile.rows)) as i:
                row = [*index, top + i]
                for place, j in tile_lanes(k, first, width, columns):
                    result = (c + (i * width + place)).load()
                    k.write(op.out, row, j, k.compute(op.epilogue, row, j, result))


def _one_row(k: Kernel, op: steps.MatMul) -> None:
    """Each element of b is used once, so a task reads a strip of it where it lies."""
    *batch, _, columns = op.shape
    width = _BUSY_SUMS * k.lanes
    is_whole = isinstance(columns, int) and columns % width == 0
    offsets = range(0, min(width, columns) if isinstance(columns, int) else width, k.lanes)
    c = k.scratch(width)
    grid = (*batch, floor_divide(columns + width - 1, width))
    with k.parallel(grid, k.size(op.depth) * len(offsets)) as (*index, strip):
        first, row = strip * width, [*index, k.value(0)]
        a, b = matrix(k, op.a, row), matrix(k, op.b, index)
        masks = [None if is_whole else k.first_lanes(k.size(columns) - first - j) for j in offsets]
        sums = [k.accumulator() for _ in offsets]
        with runs(k, k.size(op.depth), *sums) as (start, length):
            with k.loop(start + length, start=start) as p:
                x, line = a.start[p * k.size(a.across)], b.start + (p * k.size(b.down) + first)
                for j, mask, total in zip(offsets, masks, sums, strict=True):
                    total.value = k.fma(x, (line + j).load(mask), total.value)
        for j, total in zip(offsets, sums, strict=True):
            (c + j).store(total.value)
        for place, lanes in tile_lanes(k, first, width, columns, is_rolled=True):
            k.write(op.out, row, lanes, k.compute(op.epilogue, row, lanes, (c + place).load()))
