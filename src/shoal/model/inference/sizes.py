"""Sizes: numbers, or SymPy expressions over the inputs' dimensions and over unknowns.

A name from a model only ever labels a symbol. It is never parsed.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any, TypeAlias

import sympy

# An int or a `sympy.Expr`, which has no type annotations.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

# Repeated arithmetic can double an expression at each node.
_MOST_TERMS = 120
_remembered = lru_cache(maxsize=4096)


def named(name: str) -> Size:
    return sympy.Symbol(name, integer=True, positive=True)


def anonymous() -> Size:
    """An input's dimension that has no name."""
    return sympy.Dummy(integer=True, positive=True)


def unknown() -> Size:
    """A size that depends on data, and so may be 0."""
    return sympy.Dummy(integer=True, nonnegative=True)


def is_symbol(size: Size) -> bool:
    return type(size) is sympy.Symbol


@_remembered
def settled(size: Size) -> Size | None:
    """An int where it can be one. None if it is too large to be kept."""
    if isinstance(size, int) or size.is_Integer:
        return int(size) if -(2**63) <= size < 2**63 else None
    parts = list(islice(sympy.preorder_traversal(size), _MOST_TERMS))
    numbers = (part for part in parts if part.is_Number or part.is_infinite)
    is_tame = all(n.is_Rational and max(abs(n.p), n.q) < 2**63 for n in numbers)
    is_tame &= all(abs(part.exp) <= 64 for part in parts if part.is_Pow)
    return size if is_tame and len(parts) < _MOST_TERMS and not size.is_number else None


def product(sizes: Iterable[Size]) -> Size:
    return plain(sympy.Mul(*sizes))


def plain(size: Size) -> Size:
    return int(size) if isinstance(size, int) or size.is_Integer else size


@_remembered
def quotient(dividend: Size, divisor: Size) -> Size:
    """With common factors cancelled. It is a SymPy number or expression, and may be a fraction."""
    ratio = sympy.sympify(dividend, strict=True) / divisor
    if ratio.is_number or ratio.is_integer or not ratio.has(sympy.Add):
        return ratio
    # Only a sum's numeric factor hides, as in (2n + 2) / (n + 1). Expanding could take for ever.
    content, rest = ratio.as_content_primitive()
    return content * rest


def floor(size: Size) -> Size:
    return plain(sympy.floor(size))


def ceiling(size: Size) -> Size:
    return plain(sympy.ceiling(size))


@_remembered
def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b for certain."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return bool(
        a == b
        or (isinstance(a, sympy.Min) and any(at_most(x, b) for x in a.args))
        or (isinstance(b, sympy.Max) and any(at_most(a, x) for x in b.args))
        or (isinstance(a, sympy.Max) and all(at_most(x, b) for x in a.args))
        or (isinstance(b, sympy.Min) and all(at_most(a, x) for x in b.args))
        or (b - a).is_nonnegative
    )


def least(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme(sympy.Min, a, b)


def greatest(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme(sympy.Max, a, b)


def _extreme(kind: Any, *sizes: Size) -> Size:
    # SymPy's own simplification takes milliseconds.
    parts = {part for size in sizes for part in (size.args if isinstance(size, kind) else [size])}
    return kind(*parts, evaluate=False)


def differ(a: Size, b: Size) -> bool:
    """Whether the two are unequal whatever the inputs' sizes are."""
    gap = 0 if a == b else plain(a - b)
    return isinstance(gap, int) and gap != 0


def may_be_empty(size: Size) -> bool:
    return not isinstance(size, int) and not all(s.is_positive for s in size.free_symbols)


@_remembered
def sign(size: Size) -> int | None:
    """1 or -1 if that is the sign even where an input is empty, as a cache is at first."""
    if not isinstance(size, int | float):
        size = size.xreplace({symbol: unknown() for symbol in size.free_symbols})
        return 1 if size.is_positive else -1 if size.is_negative else None
    return (size > 0) - (size < 0)


@_remembered
def published(size: Size) -> int | str | None:
    """The size in terms of the inputs' names, or None if it cannot be put so."""
    if size is None or isinstance(size, int):
        return size
    return text(size) if all(map(is_symbol, size.free_symbols)) else None


def text(size: Size) -> str:
    if isinstance(size, int | float) or is_symbol(size):
        return str(getattr(size, "name", size))
    labels = {symbol: sympy.Symbol(_label(symbol)) for symbol in size.free_symbols}
    with sympy.evaluate(False):
        return str(size.xreplace(labels))


def shape_text(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(text, shape))}]"


def _label(symbol: Size) -> str:
    name: str = symbol.name
    return "?" if not is_symbol(symbol) else name if name.isidentifier() else f"({name})"
