"""What a plan assumes about sizes.

A symbol may be 0, and a step with nothing to write has no tasks. Whatever else a rule assumes,
such as that an axis has a first element, is a `Guard`, checked before a run.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from shoal.base.sizes import Dim, Polynomial, at_most, atoms_in, divide, evaluate, of_atom, terms_of

_RELATIONS = {"==": operator.eq, "!=": operator.ne, "<=": operator.le}


@dataclass(frozen=True)
class Guard:
    """An assumption about sizes, and the part of the model that it comes from."""

    left: Dim
    relation: Literal["==", "!=", "<="]
    right: Dim
    reason: str

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return bool(_RELATIONS[self.relation](left, right))

    def opposite(self) -> "Guard":
        if self.relation == "<=":
            return Guard(self.right + 1, "<=", self.left, self.reason)
        return Guard(self.left, "!=" if self.relation == "==" else "==", self.right, self.reason)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right} ({self.reason})"


def factors_of(size: Dim) -> list[Dim]:
    """Sizes that are all positive exactly when this one is."""
    for atom in terms_of(size)[0][0]:
        rest = divide(size, of_atom(atom))
        if rest is not None and atom.low >= 0:
            return [of_atom(atom), *factors_of(rest)]
    return [] if at_most(1, size) else [size]


def is_signed(size: Dim) -> bool:
    """Whether it has a number in it that was read from the data, and may be anything."""
    return any(atom.kind == "symbol" and atom.low < 0 for atom in atoms_in(size))


def is_modest(dim: Dim, depth: int = 6) -> bool:
    """Whether `dim` is cheap to reason about, and far from overflowing 64 bits at usual sizes."""
    if not isinstance(dim, Polynomial):
        return -(2**63) <= dim < 2**63
    atoms = (x for monomial, _ in dim.terms for x in monomial if x.kind != "symbol")
    return (
        len(dim.terms) <= 64
        and all(len(monomial) <= 8 and -(2**31) < factor < 2**31 for monomial, factor in dim.terms)
        and all(depth and is_modest(arg, depth - 1) for atom in atoms for arg in atom.args)
    )
