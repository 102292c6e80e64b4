"""Polynomials over sizes, in a canonical form, so that equal sizes compare equal.

SymPy would do, but it takes exponential time on the nested floors and maxima that a chain of
slices makes, and longer to import than a whole check needs.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Literal, TypeAlias

# An int, a Fraction or an Expression.
Size: TypeAlias = Any
Kind: TypeAlias = Literal["named", "anonymous", "unknown", "lost", "floor", "Min", "Max"]

# Repeated arithmetic can double an expression at each node.
HEAVIEST = 100
_serials = itertools.count()


class Atom:
    """A symbol, or a function of sizes. `floor` has a dividend and a divisor.

    `low` and `high` bound its value. `weight` counts its parts.
    """

    __slots__ = ("args", "high", "key", "kind", "kinds", "low", "text", "weight")

    def __init__(self, kind: Kind, *args: Any, low: float = 0, high: float = math.inf) -> None:
        self.kind, self.args, self.low, self.high = kind, args, low, high
        inner = [arg for arg in args if isinstance(arg, Expression)]
        self.weight: int = HEAVIEST + 1 if kind == "lost" else 1 + sum(x.weight for x in inner)
        self.kinds: frozenset[Kind] = frozenset([kind]).union(*(x.kinds for x in inner))
        self.key: str = f"~{kind}({', '.join(map(key_of, args))})"
        self.text: str = f"{kind}({', '.join(map(str, args))})"
        if kind == "named":
            [name] = args
            self.key, self.text = repr(name), name if name.isidentifier() else f"({name})"
        elif kind == "floor":
            self.text = f"floor({'/'.join(map(_operand, args))})"
        elif not args:
            self.key, self.text = f"?{next(_serials):012}", "?"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int | Fraction]


class Expression:
    """A sum of monomials with rational factors, never a constant. The highest term is first."""

    __slots__ = ("key", "kinds", "terms", "weight")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        atoms = [atom for monomial, _ in terms for atom in monomial]
        self.weight: int = len(terms) - 1 + sum(atom.weight for atom in atoms)
        self.kinds: frozenset[Kind] = frozenset().union(*(atom.kinds for atom in atoms))
        self.key: str = "+".join(f"{c}{''.join(f'*{x.key}' for x in m)}" for m, c in terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Size) -> Size:
        return collect((*self.terms, *terms_of(other)))

    def __mul__(self, other: Size) -> Size:
        others = terms_of(other)
        if len(self.terms) * len(others) > HEAVIEST:
            return lost()
        return collect((m + n, a * b) for m, a in self.terms for n, b in others)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        text = ""
        for monomial, factor in sorted(self.terms, key=lambda term: term[1] < 0):
            number = [str(abs(factor))] * (abs(factor) != 1 or not monomial)
            sign = (" - " if text else "-") if factor < 0 else " + " * bool(text)
            text += sign + "*".join([*number, *(atom.text for atom in monomial)])
        return text


def of_atom(atom: Atom) -> Expression:
    return Expression((((atom,), 1),))


def lost() -> Expression:
    """Stands for a result that is too large to keep."""
    return of_atom(Atom("lost", low=-math.inf))


def atom_of(size: Size) -> Atom | None:
    """If the size is nothing but one atom."""
    match terms_of(size):
        case (((atom,), 1),):
            return atom
    return None


def terms_of(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Expression) else (((), size),)


def key_of(size: Size) -> str:
    return size.key if isinstance(size, Expression) else str(size)


def collect(terms: Iterable[Term]) -> Size:
    sums: dict[Monomial, int | Fraction] = {}
    for monomial, factor in terms:
        ordered = tuple(sorted(monomial, key=lambda atom: atom.key))
        sums[ordered] = sums.get(ordered, 0) + factor
    kept = [(m, int(c) if c.denominator == 1 else c) for m, c in sums.items() if c]
    if not any(monomial for monomial, _ in kept):
        return kept[0][1] if kept else 0
    if len(kept) > HEAVIEST or any(max(abs(c.numerator), c.denominator) >> 63 for _, c in kept):
        return lost()
    # Graded lexicographic order, which `divide` needs in order to end.
    return Expression(tuple(sorted(kept, key=lambda t: (-len(t[0]), [x.key for x in t[0]]))))


def divide(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, with rational factors. None if the divisor's symbols do not cancel."""
    leading, scale = terms_of(divisor)[0]
    if not leading:
        return collect((m, Fraction(c, scale)) for m, c in terms_of(dividend)) if scale else None
    quotient: Size = 0
    for _ in range(HEAVIEST):
        if dividend == 0:
            return quotient
        monomial, factor = terms_of(dividend)[0]
        if Counter(leading) - Counter(monomial):
            break
        rest = tuple((Counter(monomial) - Counter(leading)).elements())
        term = collect([(rest, Fraction(factor, scale))])
        quotient, dividend = quotient + term, dividend - term * divisor
    return None


def floor(size: Size) -> Size:
    """Whole parts move out of the floor, and a floor of a floor becomes one."""
    whole = collect((m, math.floor(c)) for m, c in terms_of(size))
    rest = size - whole
    if not isinstance(rest, Expression):
        return whole
    divisor = math.lcm(*(factor.denominator for _, factor in rest.terms))
    dividend = rest * divisor
    for monomial, factor in terms_of(dividend):
        inner = monomial[0] if len(monomial) == 1 and factor == 1 else None
        if inner and inner.kind == "floor" and isinstance(inner.args[1], int):
            merged = inner.args[0] + (dividend - of_atom(inner)) * inner.args[1]
            return whole + floor(divide(merged, divisor * inner.args[1]))
    low, high = (x // divisor if math.isfinite(x) else x for x in bounds(dividend))
    return whole + (0 if high == 0 == low else floor_atom(dividend, divisor, low, high))


def floor_atom(dividend: Size, divisor: Size, low: float, high: float = math.inf) -> Size:
    return of_atom(Atom("floor", dividend, divisor, low=low, high=high))


def bounds(size: Size) -> tuple[float, float]:
    low = high = 0.0
    for monomial, factor in terms_of(size):
        ends = [float(factor)] * 2
        for atom in monomial:
            products = [x * y if x and y else 0 for x in ends for y in (atom.low, atom.high)]
            ends = [min(products), max(products)]
        low, high = low + ends[0], high + ends[1]
    return low, high


def _operand(size: Size) -> str:
    return str(size) if isinstance(size, int) or atom_of(size) else f"({size})"
