"""Writes a formula's values, in an order that suits the memory which it reads."""

from shoal.backends.cpu.kernels.kernel import LINE, Kernel, swapped
from shoal.backends.cpu.language import Lanes, Value
from shoal.base.sizes import at_most, floor_divide
from shoal.ir import steps

# Long rows are cut into pieces, so that a tensor of one row still uses every thread.
_PIECE = 4096
_SHORT_ROW = 4
# The columns of a block that is turned in the first-level cache.
_TURNED_PIECE = 256


def elementwise(k: Kernel, op: steps.Map, _: None) -> None:
    *rows, width = op.shape
    if rows and at_most(width, _SHORT_ROW) and not at_most(rows[-1], 2 * _SHORT_ROW):
        return _by_rows(k, swapped(op, -2, -1), together=True)
    for i, term in enumerate(op.formula):
        if (axis := _axis_to_turn(op, term)) is not None:
            return _by_blocks(k, swapped(op, axis, -2), i)
    return _by_rows(k, op, together=False)


def _by_rows(k: Kernel, op: steps.Map, *, together: bool) -> None:
    """If `together`, a task takes all of the last axis but one, whose values share lines."""
    *rows, width = op.shape
    lines = k.size(rows.pop()) if together else 1
    pieces = floor_divide(width + _PIECE - 1, _PIECE)
    with k.parallel((*rows, pieces), k.min(k.size(width), _PIECE) * lines) as (*outer, piece):
        start = piece * _PIECE
        count = k.size(width) if pieces == 1 else k.min(k.size(width) - start, _PIECE)
        for row in ([*outer, line] for line in k.each(lines)) if together else [outer]:
            for j in k.vectors(count):
                j = Lanes(start + j.start, j.mask)
                k.write(op.out, row, j, k.compute(op.formula, row, j))


def _axis_to_turn(op: steps.Map, term: steps.Term) -> int | None:
    """For a load of floats that lie along another axis than the last, that axis."""
    access = term.access
    if term.op != "load" or term.dtype != "float32" or term.gathers or not access or access.storage:
        return None
    if access.strides[-1] in (0, 1) or 1 not in access.strides:
        return None
    axis = access.strides.index(1)
    return None if at_most(op.shape[axis], _SHORT_ROW) else axis


def _by_blocks(k: Kernel, op: steps.Map, turned: int) -> None:
    """Term `turned` reads across the rows, so a line's worth of rows is transposed beforehand.

    for each block of rows and columns:
        block = the term's values, a square of vectors at a time
        for each row: out = formula, with that term read from the block
    """
    *outer, height, width = op.shape
    source, block = op.formula[turned].access, k.scratch(LINE * _TURNED_PIECE)
    formula = (*op.formula[:turned], steps.Term("result", "float32"), *op.formula[turned + 1 :])
    assert source
    grid = (
        floor_divide(width + _TURNED_PIECE - 1, _TURNED_PIECE),
        floor_divide(height + LINE - 1, LINE),
    )
    cost = k.min(k.size(width), _TURNED_PIECE) * LINE
    with k.parallel((*outer, *grid), cost) as (*place, piece, band):
        top, left = band * LINE, piece * _TURNED_PIECE
        rows = k.min(k.size(height) - top, LINE)
        columns = k.min(k.size(width) - left, _TURNED_PIECE)

        def column(i: Lanes, j: Value) -> Value:
            index = [*place, top + i.start, left + k.min(j, columns - 1)]
            return k.pointer(source, index).load(i.mask)

        with k.loop(columns, step=k.lanes) as first:
            for i in k.vectors(rows):
                square = k.transpose([column(i, first + n) for n in range(k.lanes)])
                for n, vector in enumerate(square):
                    (block + ((i.start + n) * _TURNED_PIECE + first)).store(vector)
        with k.loop(rows) as line:
            row = [*place, top + line]
            for j in k.vectors(columns):
                value = (block + (line * _TURNED_PIECE + j.start)).load(j.mask)
                j = Lanes(left + j.start, j.mask)
                k.write(op.out, row, j, k.compute(formula, row, j, value))
