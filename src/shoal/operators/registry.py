"""What shoal knows of each operator. The modules of this package register it on import."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
# The versions of an operator that a lowering implements, unless it says otherwise. A later one may
# mean something new.
CHECKED = range(1, 29)

Lowering = Callable[[Graph, Call], Node | list[Node]]


@dataclass(frozen=True)
class Operator:
    """Every rule is optional. A stage that finds none assumes nothing about the operator."""

    lowering: Lowering | None = None
    versions: Container[int] = CHECKED


# By domain, which is "" for ONNX's own, and name.
OPERATORS: dict[tuple[str, str], Operator] = {}
_UNKNOWN = Operator()


def find(domain: str, name: str) -> Operator:
    return OPERATORS.get((domain, name), _UNKNOWN)


def define(*names: str, domain: str = "", **rules: Any) -> None:
    """Gives operators some of `Operator`'s fields."""
    for name in names:
        OPERATORS[domain, name] = replace(find(domain, name), **rules)


def lowers(
    *names: str, domain: str = "", versions: Container[int] = CHECKED
) -> Callable[[Lowering], Lowering]:
    def register(rule: Lowering) -> Lowering:
        define(*names, domain=domain, lowering=rule, versions=versions)
        return rule

    return register
