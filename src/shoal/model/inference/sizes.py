"""Sizes: numbers, or expressions over the inputs' dimensions and over unknowns.

A name from a model only ever labels a symbol. It is never parsed.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import Literal, TypeAlias

from shoal.model.inference import expressions
from shoal.model.inference.expressions import Atom, Expression, atom_of, bounds, of_atom, terms_of
from shoal.model.inference.expressions import Size as Size
from shoal.model.inference.expressions import floor as floor

Shape: TypeAlias = tuple[Size, ...]


def named(name: str) -> Size:
    return of_atom(Atom("named", name, low=1))


def anonymous() -> Size:
    """An input's dimension that has no name."""
    return of_atom(Atom("anonymous", low=1))


def unknown() -> Size:
    """A size that depends on data, and so may be 0."""
    return of_atom(Atom("unknown"))


def name_of(size: Size) -> str | None:
    atom = atom_of(size)
    return atom.args[0] if atom and atom.kind == "named" else None


def is_dimension(size: Size) -> bool:
    """Whether it is an input's dimension as it stands."""
    atom = atom_of(size)
    return atom is not None and atom.kind in ("named", "anonymous")


def is_whole(size: Size) -> bool:
    return all(isinstance(factor, int) for _, factor in terms_of(size))


def may_be_empty(size: Size) -> bool:
    return isinstance(size, Expression) and "unknown" in size.kinds


def settled(size: Size) -> Size | None:
    """None if it is too large to be kept."""
    if isinstance(size, Expression):
        return size if size.weight <= expressions.HEAVIEST else None
    return size if -(2**63) <= size < 2**63 else None


def total(sizes: Iterable[Size]) -> Size:
    return expressions.collect(term for size in sizes for term in terms_of(size))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = math.prod(sizes)
    return result if settled(result) is not None else expressions.lost()


def fraction(size: Size, divisor: int) -> Size:
    return expressions.divide(size, divisor)


def ceiling(size: Size) -> Size:
    steps = math.lcm(*(factor.denominator for _, factor in terms_of(size)))
    return floor(size + Fraction(steps - 1, steps))


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """Of sizes that are not negative."""
    ratio = expressions.divide(dividend, divisor)
    return expressions.floor_atom(dividend, divisor, low=0) if ratio is None else floor(ratio)


@lru_cache(maxsize=4096)
def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b for certain."""
    if not isinstance(a, Expression) and not isinstance(b, Expression):
        return bool(a <= b)
    return (
        bounds(b - a)[0] >= 0
        or any(at_most(x, b) for x in _parts(a, "Min") if x != a)
        or any(at_most(a, x) for x in _parts(b, "Max") if x != b)
    )


def least(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme("Min", a, b)


def greatest(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme("Max", a, b)


def _parts(size: Size, kind: str) -> Shape:
    atom = atom_of(size)
    return atom.args if atom and atom.kind == kind else (size,)


def _extreme(kind: Literal["Min", "Max"], a: Size, b: Size) -> Size:
    if not is_whole(a) or not is_whole(b):
        return expressions.lost()
    choose = min if kind == "Min" else max
    parts = {*_parts(a, kind), *_parts(b, kind)}
    numbers = [part for part in parts if isinstance(part, int)]
    args = [choose(numbers)] if numbers else []
    args += sorted(parts.difference(numbers), key=expressions.key_of)
    low, high = map(choose, zip(*map(bounds, args), strict=True))
    return of_atom(Atom(kind, *args, low=low, high=high))


def differ(a: Size, b: Size) -> bool:
    """Whether the two are unequal whatever the inputs' sizes are."""
    return a != b and isinstance(a - b, int)


def sign(size: Size) -> int | None:
    """1, 0 or -1, if that is the sign even where an input is empty, as a cache is at first."""
    terms = terms_of(size)
    constant = 0 if terms[-1][0] else terms[-1][1]
    if all(factor * constant > 0 and all(x.low >= 0 for x in m) for m, factor in terms):
        return 1 if constant > 0 else -1
    return 0 if size == 0 else None


def published(size: Size | None) -> int | str | None:
    """The size in terms of the inputs' names, or None if it cannot be put so."""
    if not isinstance(size, Expression):
        return size
    return None if size.kinds & {"anonymous", "unknown", "lost"} else text(size)


@lru_cache(maxsize=4096)
def text(size: Size) -> str:
    return name_of(size) or str(size)


def shape_text(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(text, shape))}]"
