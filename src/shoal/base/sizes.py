"""Sizes that are known only when a model runs.

A size is an int or a polynomial, in a canonical form so that equal sizes compare equal. A symbol
may be 0. Whoever knows better, or checks it, says so with `low` when making the symbol.

SymPy would do, but it takes exponential time on the nested floors and maxima that a chain of
slices makes, and longer to import than a whole warm start needs.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from fractions import Fraction

Kind: TypeAlias = Literal["symbol", "unknown", "floor", "Min", "Max"]
Functions: TypeAlias = Mapping[Kind, Callable[..., Any]]

FUNCTIONS: Functions = {"floor": operator.floordiv, "Min": min, "Max": max}
_LONGEST_DIVISION = 100
_serials = itertools.count()
_key = operator.attrgetter("key")


class Atom:
    """What polynomials are made of. `args` are a name, a dividend and divisor, or any sizes.

    `low` and `high` are what is known of its value, and play no part in whether two are equal.
    """

    __slots__ = ("args", "high", "key", "kind", "low")

    def __init__(self, kind: Kind, args: tuple[Any, ...], low: float, high: float) -> None:
        self.kind, self.args, self.low, self.high = kind, args, low, high
        # Keys sort symbols first, then unknowns, then functions.
        if kind == "symbol":
            self.key = repr(args[0])
        elif kind == "unknown":
            self.key = f"?{next(_serials):012}"
        else:
            self.key = f"~{kind}({', '.join(map(repr, args))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        match self.kind, self.args:
            case "symbol", [name]:
                return str(name)
            case "floor", [dividend, int(divisor)]:
                return f"({dividend})//{divisor}"
        return f"{self.kind}({', '.join(map(str, self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, "int | Fraction"]


class Polynomial:
    """A sum of monomials with rational factors, never a constant. The highest term is first."""

    __slots__ = ("key", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self.key = "+".join(["*".join([str(n), *map(_key, atoms)]) for atoms, n in terms])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        result: Dim = _collect((*self.terms, *terms_of(other)))
        return result

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        result: Dim = _collect((m + n, a * b) for m, a in self.terms for n, b in terms_of(other))
        return result

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        """Keys of the cache are made from it, so it differs wherever the sizes do."""
        return self.key

    def __str__(self) -> str:
        products = (
            "·".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]
# A Dim, or a Fraction on the way to one.
Size: TypeAlias = Any


def symbol(name: str, low: float = 0) -> Polynomial:
    """The name is only a label, and is never parsed."""
    return of_atom(Atom("symbol", (name,), low, math.inf))


def unknown(low: float = 0) -> Polynomial:
    """A size that equals no other."""
    return of_atom(Atom("unknown", (), low, math.inf))


def of_atom(atom: Atom) -> Polynomial:
    return Polynomial((((atom,), 1),))


def terms_of(size: Size) -> tuple[Term, ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), int(size) if getattr(size, "denominator", 1) == 1 else size),)


def atom_of(size: Size) -> Atom | None:
    """The atom, if the size is nothing more."""
    if not isinstance(size, Polynomial) or len(size.terms) > 1:
        return None
    atoms, factor = size.terms[0]
    return atoms[0] if factor == 1 and len(atoms) == 1 else None


def name_of(size: Size) -> str | None:
    """The symbol's name, if the size is nothing but a symbol."""
    atom = atom_of(size)
    return atom.args[0] if atom and atom.kind == "symbol" else None


def atoms_in(size: Size) -> Iterator[Atom]:
    """Those inside other atoms too."""
    if isinstance(size, Polynomial):
        for atom in (atom for monomial, _ in size.terms for atom in monomial):
            yield atom
            for arg in atom.args:
                yield from atoms_in(arg)


@lru_cache(maxsize=4096)
def symbols_of(size: Size) -> frozenset[str]:
    return frozenset(atom.args[0] for atom in atoms_in(size) if atom.kind == "symbol")


def is_whole(size: Size) -> bool:
    return all(isinstance(factor, int) for _, factor in terms_of(size))


def evaluate(size: Dim, sizes: Mapping[str, Any], functions: Functions = FUNCTIONS) -> Any:
    """The value of `size`, where the symbols are ints, or values that the `functions` take."""
    if not isinstance(size, Polynomial):
        return size
    value: Any = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if atom.kind == "symbol":
                term = sizes[atom.args[0]] * term
            else:
                arguments = [evaluate(arg, sizes, functions) for arg in atom.args]
                term = functions[atom.kind](*arguments) * term
        value = value + term
    return value


def with_atoms(size: Size, change: Callable[[Atom], Size]) -> Size:
    """With other sizes in the place of its outermost atoms."""
    return total(math.prod(map(change, atoms), start=factor) for atoms, factor in terms_of(size))


def substituted(size: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """With these in the place of its symbols."""

    def change(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return sizes[atom.args[0]]
        args = [substituted(arg, sizes) for arg in atom.args]
        if atom.kind == "floor":
            return floor_divide(args[0], args[1])
        return reduce(least if atom.kind == "Min" else greatest, args)

    result: Dim = with_atoms(size, change)
    return result


class Dims:
    """Many sizes, of which few differ, as in equal layers. Each of those is evaluated once."""

    def __init__(self, dims: Iterable[Dim]) -> None:
        places: dict[Dim, int] = {}
        self._places = [places.setdefault(dim, len(places)) for dim in dims]
        self._distinct = list(places)

    def at(self, sizes: Mapping[str, int]) -> list[int]:
        values = [evaluate(dim, sizes) for dim in self._distinct]
        return [values[place] for place in self._places]


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms_of(size))


def product(sizes: Iterable[Dim]) -> Dim:
    multiply: Callable[..., Dim] = math.prod
    return multiply(sizes)


def fraction(dividend: Size, divisor: Size) -> Size:
    """The quotient, with rational factors. None if the divisor is 0 or does not cancel."""
    leading, scale = terms_of(divisor)[0]
    if not leading:
        return _collect((m, _ratio(c, scale)) for m, c in terms_of(dividend)) if scale else None
    quotient: Size = 0
    for _ in range(_LONGEST_DIVISION):
        if dividend == 0:
            return quotient
        if dividend == divisor:
            return quotient + 1
        monomial, factor = terms_of(dividend)[0]
        rest = list(monomial)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        term = _collect([(tuple(rest), _ratio(factor, scale))])
        quotient, dividend = quotient + term, dividend - term * divisor
    return None


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is a whole number whatever the symbols are."""
    if divisor == 1 and isinstance(dividend, Polynomial):
        return dividend
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and not dividend % divisor else None
    quotient: Dim | None = fraction(dividend, divisor)
    return quotient if quotient is not None and is_whole(quotient) else None


def floor_divide(dividend: Dim, divisor: Dim, low: float = 0, high: float = math.inf) -> Dim:
    """The floor quotient, which the caller knows to lie within the bounds.

    A quotient of a quotient becomes one, so that a chain of strides leaves a size as plain as one.
    """
    if not isinstance(dividend, Polynomial) and not isinstance(divisor, Polynomial):
        return dividend // divisor
    if (exact := divide(dividend, divisor)) is not None:
        return exact
    offset = sum(factor for monomial, factor in terms_of(dividend) if not monomial)
    inner = atom_of(total([dividend, -offset]))
    if inner and inner.kind == "floor" and all(map(_is_positive, (divisor, inner.args[1]))):
        dividend, divisor = inner.args[0] + offset * inner.args[1], divisor * inner.args[1]
    return of_atom(Atom("floor", (dividend, divisor), low, high))


def _is_positive(size: Size) -> bool:
    return isinstance(size, int) and size > 0


def floor(size: Size) -> Size:
    """Whole parts move out of the floor, and a floor of a floor becomes one."""
    whole = _collect((m, math.floor(c)) for m, c in terms_of(size))
    rest = size - whole
    if not isinstance(rest, Polynomial):
        return whole
    divisor = math.lcm(*(factor.denominator for _, factor in rest.terms))
    dividend = rest * divisor
    for monomial, factor in terms_of(dividend):
        inner = monomial[0] if len(monomial) == 1 and factor == 1 else None
        if inner and inner.kind == "floor" and isinstance(inner.args[1], int):
            merged = inner.args[0] + (dividend - of_atom(inner)) * inner.args[1]
            return whole + floor(fraction(merged, divisor * inner.args[1]))
    low, high = (x if abs(x) == math.inf else x // divisor for x in bounds(dividend))
    return whole + (0 if high == 0 == low else floor_divide(dividend, divisor, low, high))


def ceiling(size: Size) -> Size:
    steps = math.lcm(*(factor.denominator for _, factor in terms_of(size)))
    return floor(size + _ratio(steps - 1, steps))


def bounds(size: Size) -> tuple[float, float]:
    """The size is never below the first, nor above the second."""
    low: Any = 0
    high: Any = 0
    try:
        for monomial, factor in terms_of(size):
            ends: list[Any] = [factor, factor]
            for atom in monomial:
                products = [x * y if x and y else 0 for x in ends for y in (atom.low, atom.high)]
                ends = [min(products), max(products)]
            low, high = low + ends[0], high + ends[1]
    except OverflowError:  # Infinity met an int that no float holds.
        return -math.inf, math.inf
    return low, high


def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b for certain."""
    if not isinstance(a, Polynomial) and not isinstance(b, Polynomial):
        return bool(a <= b)
    return (
        a == b
        or bounds(b - a)[0] >= 0
        or any(at_most(x, b) for x in _parts(a, "Min") if x != a)
        or any(at_most(a, x) for x in _parts(b, "Max") if x != b)
    )


def differ(a: Size, b: Size) -> bool:
    """Whether the two are unequal whatever the symbols are."""
    return a != b and isinstance(a - b, int)


def least(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme("Min", a, b)


def greatest(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme("Max", a, b)


def _parts(size: Size, kind: Kind) -> tuple[Size, ...]:
    atom = atom_of(size)
    return atom.args if atom and atom.kind == kind else (size,)


def _extreme(kind: Literal["Min", "Max"], a: Size, b: Size) -> Polynomial:
    if not is_whole(a) or not is_whole(b):  # `floor` takes every atom for a whole number.
        return unknown(low=-math.inf)
    choose = min if kind == "Min" else max
    parts = {*_parts(a, kind), *_parts(b, kind)}
    numbers = [part for part in parts if isinstance(part, int)]
    args = [choose(numbers)] if numbers else []
    args += sorted(parts.difference(numbers), key=repr)
    low, high = map(choose, zip(*map(bounds, args), strict=True))
    return of_atom(Atom(kind, tuple(args), low, high))


def _ratio(a: int | Fraction, b: int | Fraction) -> int | Fraction:
    if a % b == 0:
        return a // b
    from fractions import Fraction  # A warm start has no use for it, and it loads `decimal`.

    return Fraction(a, b)


def _collect(terms: Iterable[Term]) -> Size:
    sums: dict[Monomial, int | Fraction] = {}
    for monomial, factor in terms:
        ordered = tuple(sorted(monomial, key=_key)) if len(monomial) > 1 else monomial
        sums[ordered] = sums.get(ordered, 0) + factor
    kept = [(m, int(c) if c.denominator == 1 else c) for m, c in sums.items() if c]
    if not any(monomial for monomial, _ in kept):
        return kept[0][1] if kept else 0
    # Graded lexicographic order, which `fraction` needs in order to end.
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), list(map(_key, term[0]))))
    return Polynomial(tuple(kept))
