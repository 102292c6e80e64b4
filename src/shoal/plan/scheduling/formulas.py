"""Builds formulas, and moves views into the addresses that they read."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shoal.base.sizes import Dim, Shape, divide, product
from shoal.ir.graph import Node, replaced
from shoal.ir.guards import is_modest
from shoal.ir.steps import Access, Formula, Term

RESULT: Formula = (Term("result", "float32"),)
SUMS: Formula = (Term("result", "int32"),)


def contiguous(buffer: int | None, shape: Shape) -> Access:
    strides = (0 if dim == 1 else product(shape[i + 1 :]) for i, dim in enumerate(shape))
    return Access(buffer, 0, tuple(strides))


def laid_out(buffer: int | None, shape: Shape, order: Sequence[int]) -> Access:
    """Without gaps, and with the axes in this order."""
    strides = contiguous(None, tuple(shape[axis] for axis in order)).strides
    return Access(buffer, 0, tuple(strides[order.index(axis)] for axis in range(len(shape))))


def load(access: Access, dtype: str) -> Formula:
    return (Term("load", dtype, access=access),)


def index(offset: Dim, strides: Shape) -> Formula:
    return (Term("index", "int64", access=Access(None, offset, strides)),)


def plain(formula: Formula, op: str = "load") -> Access | None:
    """The access of a formula that is nothing but a load, or an index."""
    return formula[0].access if len(formula) == 1 and formula[0].op == op else None


def apply(last: Term, operands: Sequence[Formula]) -> Formula:
    """`last` applied to the operands, with what they share computed once."""
    terms: dict[Term, int] = {}
    values = []
    for formula in operands:
        moved: list[int] = []
        for term in formula:
            term = replace(term, args=tuple(moved[arg] for arg in term.args))
            moved.append(terms.setdefault(term, len(terms)))
        values.append(moved[-1])
    return (*terms, replace(last, args=tuple(values)))


def up_to(formula: Formula, last: Term) -> Formula:
    """The part of a formula that one of its terms needs."""
    lines: list[Formula] = []
    for term in formula[: formula.index(last) + 1]:
        lines.append(apply(term, [lines[arg] for arg in term.args]))
    return lines[-1]


def affine(op: str, operands: Sequence[Formula], rank: int) -> Formula | None:
    """Sums and multiples of indices are indices, so a gather by them can become a view."""
    forms = [plain(formula, "index") for formula in operands]
    if op not in ("add", "mul") or forms == [None, None]:
        return None
    for i, formula in enumerate(operands):
        if len(formula) == 1 and formula[0].op == "literal":
            forms[i] = Access(None, int(formula[0].value), (0,) * rank)
    a, b = forms
    if a is None or b is None:
        return None
    if op == "add":
        offset = a.offset + b.offset
        strides = tuple(x + y for x, y in zip(a.strides, b.strides, strict=True))
    else:
        a, b = (b, a) if any(b.strides) else (a, b)
        if any(b.strides):
            return None
        offset, strides = a.offset * b.offset, tuple(stride * b.offset for stride in a.strides)
    return index(offset, strides) if all(map(is_modest, (offset, *strides))) else None


def through(view: Node) -> Callable[[Access], Access]:
    """How a transpose, expand or slice changes an access to its input."""

    def change(access: Access) -> Access:
        offset, strides = access.offset, access.strides
        if view.op == "transpose":
            strides = tuple(strides[axis] for axis in view.attributes["perm"])
        elif view.op == "slice":
            axis = view.attributes["axis"]
            offset += view.attributes["start"] * strides[axis]
            step = 0 if view.shape[axis] == 1 else view.attributes["step"]
            strides = replaced(strides, axis, strides[axis] * step)
        # An axis of size 1 always has stride 0, so expand changes nothing.
        return Access(access.buffer, offset, strides)

    return change


def reshaped(access: Access, old: Shape, new: Shape) -> Access | None:
    """The same elements in the same order under another shape, if strides can express that."""
    runs = merged([(dim, stride) for dim, stride in zip(old, access.strides, strict=True)])
    strides: list[Dim] = []
    for dim in reversed(new):
        if dim == 1:
            strides.append(0)
            continue
        rest = divide(runs[-1][0], dim) if runs else None
        if rest is None:
            # A guard has made the sizes equal, though they are spelled differently.
            return (
                replace(contiguous(access.buffer, new), offset=access.offset)
                if _dense(access, old)
                else None
            )
        _, stride = runs.pop()
        strides.append(stride)
        if rest != 1:
            runs.append((rest, stride * dim))
    return Access(access.buffer, access.offset, tuple(strides[::-1]))


def merged(axes: Sequence[tuple[Dim, Dim]]) -> list[tuple[Dim, Dim]]:
    """(size, stride) pairs with evenly spaced neighbours joined, and sizes of 1 dropped."""
    runs: list[tuple[Dim, Dim]] = []
    for dim, stride in axes:
        if runs and dim != 1 and runs[-1][1] == dim * stride:
            runs[-1] = (runs[-1][0] * dim, stride)
        elif dim != 1:
            runs.append((dim, stride))
    return runs


def _dense(access: Access, shape: Shape) -> bool:
    return access.strides == contiguous(None, shape).strides
