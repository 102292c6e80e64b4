"""What can be wrong with a model, in the user's terms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """`node` and `operator` are empty where the fault is the whole model's.

    A warning leaves the model valid, but the user should know of it.
    """

    node: str
    operator: str
    cause: str
    remedy: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"node {self.node!r} ({self.operator}): {self.cause}" if self.node else self.cause
