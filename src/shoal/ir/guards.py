"""What a plan assumes about sizes.

No tensor of a plan is empty: a feed with an empty one is refused when its sizes are bound. So the
planner makes its symbols with `low=1`. Whatever else it assumes is a `Guard`, checked before a run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from shoal.base.sizes import Dim, Polynomial, evaluate


@dataclass(frozen=True)
class Guard:
    """An assumption about sizes, and the part of the model that it comes from."""

    left: Dim
    relation: Literal["==", "<="]
    right: Dim
    reason: str

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return bool(left == right if self.relation == "==" else left <= right)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right} ({self.reason})"


def is_modest(dim: Dim, depth: int = 6) -> bool:
    """Whether `dim` is cheap to reason about, and far from overflowing 64 bits at usual sizes."""
    if not isinstance(dim, Polynomial):
        return -(2**63) <= dim < 2**63
    dividends = (x.args[0] for monomial, _ in dim.terms for x in monomial if x.kind == "floor")
    return (
        len(dim.terms) <= 64
        and all(len(monomial) <= 8 and -(2**31) < factor < 2**31 for monomial, factor in dim.terms)
        and all(depth and is_modest(dividend, depth - 1) for dividend in dividends)
    )
