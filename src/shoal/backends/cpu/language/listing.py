"""A function's instructions, each computed once and outside the loops that do not change it.

LLVM could see to both, but those passes take as long as generating the code does.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_NAME = re.compile(r"%\w+")


@dataclass
class Scope:
    """A loop or a branch that is being built. `known` has the names of its pure expressions."""

    is_loop: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)


class Listing:
    def __init__(self) -> None:
        self._scopes = [Scope()]
        self._numbers = itertools.count()
        self._depths: dict[str, int] = {}

    @property
    def lines(self) -> list[str]:
        """Those of the innermost scope."""
        return self._scopes[-1].lines

    def name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    @contextmanager
    def scope(self, *, is_loop: bool = False) -> Iterator[list[str]]:
        """Collects lines for the caller to add afterwards, behind those that were moved out."""
        self._scopes.append(Scope(is_loop))
        yield self.lines
        self._scopes.pop()

    def define(self, expression: str) -> str:
        """A name for its result, which is computed here."""
        return self._define(expression, len(self._scopes) - 1)

    def share(self, expression: str, *, may_trap: bool = False) -> str:
        """A name for a result that depends only on the operands, and so may be computed earlier."""
        scopes = self._scopes
        for scope in reversed(scopes):
            if name := scope.known.get(expression):
                return name
        depth = len(scopes) - 1
        if not may_trap:
            least = max([self._depths.get(x, 0) for x in _NAME.findall(expression)], default=0)
            depth = next((i for i in range(least, depth) if scopes[i + 1].is_loop), depth)
        name = scopes[depth].known[expression] = self._define(expression, depth)
        return name

    def _define(self, expression: str, depth: int) -> str:
        name = self.name("%v")
        self._scopes[depth].lines.append(f"{name} = {expression}")
        self._depths[name] = depth
        return name
