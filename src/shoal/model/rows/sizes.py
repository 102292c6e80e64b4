"""Sizes as products, which is all that following an axis through a reshape needs."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Size(NamedTuple):
    """`number` times each of `atoms`: symbols, or expressions that are not taken apart."""

    number: int
    atoms: tuple[str, ...] = ()

    def times(self, other: Size) -> Size:
        number = self.number * other.number
        return Size(number, tuple(sorted(self.atoms + other.atoms)) if number else ())

    def over(self, other: Size) -> Size | None:
        """The quotient, if it is a whole number whatever the symbols are."""
        rest = Counter(self.atoms)
        rest.subtract(other.atoms)
        if not other.number or self.number % other.number or min(rest.values(), default=0) < 0:
            return None
        return Size(self.number // other.number, tuple(sorted(rest.elements())))

    def mentions(self, other: Size) -> bool:
        """Whether this changes with the symbols of `other`."""
        return any(name in _words(atom) for name in other.atoms for atom in self.atoms)

    @property
    def known(self) -> bool:
        return not any(atom.startswith("?") for atom in self.atoms)


ONE = Size(1)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(Size.times, sizes, ONE)


def unknown(value: str, place: int) -> Size:
    """A size that equals no other."""
    return Size(1, (f"?{value.encode().hex()}_{place}",))


@functools.lru_cache(4096)
def parse(size: int | str) -> Size | None:
    if isinstance(size, int):
        return Size(size)
    try:
        terms = _terms(ast.parse(size, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        return None
    if len(terms) == 1:
        return terms[0]
    # B*L + B is B times (L + 1).
    atoms = functools.reduce(Counter.__and__, (Counter(term.atoms) for term in terms))
    common = Size(math.gcd(*(term.number for term in terms)), tuple(sorted(atoms.elements())))
    rests = sorted(term.over(common) or term for term in terms)
    text = " + ".join("*".join([str(rest.number), *rest.atoms]) for rest in rests)
    return common.times(Size(1, (f"({text})",)))


def _terms(node: ast.expr) -> list[Size]:
    match node:
        case ast.Constant(int(number)):
            return [Size(number)]
        case ast.UnaryOp(ast.USub(), operand):
            return [term.times(Size(-1)) for term in _terms(operand)]
        case ast.BinOp(left, ast.Add(), right):
            return _terms(left) + _terms(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _terms(left) + _terms(ast.UnaryOp(ast.USub(), right))
        case ast.BinOp(left, ast.Mult(), right):
            return [_factor(left).times(_factor(right))]
        # A slice of a table of positions. The proofs hold for lengths that the table covers.
        case ast.Call(ast.Name("Min"), [ast.Constant(), ast.Name("L") as length]):
            return _terms(length)
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if 0 < power < 8:
            return [product([_factor(left)] * power)]
    text = ast.unparse(node)
    # Elsewhere in a formula that slice is not taken for the length, so the two cannot be compared.
    return [Size(1, ("?" + text if re.search(r"Min\(\d+, L\)", text) else text,))]


def _factor(node: ast.expr) -> Size:
    text = ast.unparse(node)
    return parse(text) or Size(1, (text,))


@functools.lru_cache(4096)
def _words(atom: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", atom))
