"""Gives one kernel to operations that differ only in offsets, table sizes and literals.

A graph that treats each column of a table on its own has hundreds of such operations. What
differs among them becomes a symbol, and each step gives its value.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from shoal.base.sizes import Dim, name_of, symbol
from shoal.ir.steps import Access, Operation, Product, Term

Sizes: TypeAlias = tuple[tuple[str, Dim], ...]

# Numbers that are compiled in make for slightly faster code, so a few kernels more are worth it.
_LEAST_SAVED = 24
_BITS = {"float32": "int32", "int32": "int32", "int64": "int64"}
# No model's own symbol is likely to start so.
_PREFIX = "\0"


def templates_of(operations: Sequence[Operation]) -> list[tuple[Operation, Sizes]]:
    """For each operation, one that serves for it, and the values of that one's new symbols."""
    alike: dict[Operation, dict[Operation, list[Dim]]] = {}
    for operation in dict.fromkeys(operations):
        blank, numbers = _blanked(operation)
        alike.setdefault(blank, {})[operation] = numbers
    if sum(len(group) - 1 for group in alike.values()) < _LEAST_SAVED:
        return [(operation, ()) for operation in operations]
    found = {old: new for group in alike.values() for old, new in _shared(group).items()}
    return [found[operation] for operation in operations]


def filled(template: Operation, sizes: Sizes) -> Operation:
    """The operation that a template stands for in one step."""
    given: dict[str | None, Dim] = {**dict(sizes)}
    return _with_numbers(template, lambda dim: given.get(name_of(dim), dim)) if sizes else template


def _blanked(operation: Operation) -> tuple[Operation, list[Dim]]:
    """The operation with 0 for each number that a step could give, and those numbers."""
    numbers: list[Dim] = []

    def take(dim: Dim) -> Dim:
        numbers.append(dim)
        return 0

    # Each layer of a quantised network has its own scales, and runs too long for sharing to pay.
    is_integer = isinstance(operation, Product) and operation.is_integer
    return operation if is_integer else _with_numbers(operation, take), numbers


def _shared(group: dict[Operation, list[Dim]]) -> dict[Operation, tuple[Operation, Sizes]]:
    first, columns = next(iter(group)), list(zip(*group.values(), strict=True))
    names = {i: f"{_PREFIX}{i}" for i, column in enumerate(columns) if len(set(column)) > 1}
    dims = (
        symbol(names[i], low=-math.inf) if i in names else column[0]
        for i, column in enumerate(columns)
    )
    template = _with_numbers(first, lambda _: next(dims)) if names else first
    return {
        operation: (template, tuple((name, numbers[i]) for i, name in names.items()))
        for operation, numbers in group.items()
    }


def _with_numbers(operation: Operation, change: Callable[[Dim], Dim]) -> Operation:
    """Changes each offset, each size of a gather's table, and each literal's bits, in one order."""

    def visit(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if isinstance(value, Access):
            return replace(value, offset=change(value.offset))
        if not isinstance(value, Term):
            return value
        if value.op in ("literal", "given") and value.dtype in _BITS:
            return _term_of(change(_bits_of(value)), value.dtype, len(operation.shape))
        if value.access is None:
            return value
        gathers = tuple((stride, change(size)) for stride, size in value.gathers)
        return replace(value, access=visit(value.access), gathers=gathers)

    return type(operation)(**{name: visit(part) for name, part in vars(operation).items()})


def _bits_of(term: Term) -> Dim:
    if term.access:
        return term.access.offset
    return int(np.dtype(term.dtype).type(term.value).view(_BITS[term.dtype]))


def _term_of(bits: Dim, dtype: str, rank: int) -> Term:
    if isinstance(bits, int):
        return Term("literal", dtype, value=str(np.array(bits, _BITS[dtype]).view(dtype).item()))
    return Term("given", dtype, access=Access(None, bits, (0,) * rank))
