"""What can be wrong with a model, in the user's terms."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

EXPORT_AGAIN = "export the model again"


@dataclass(frozen=True)
class Fault:
    """`node` and `operator` are empty where no one node is at fault.

    A warning does not stop the model from running, but the user should know of it.
    """

    node: str
    operator: str
    cause: str
    remedy: str
    is_warning: bool = False


@dataclass(frozen=True)
class Place:
    """Where faults are found. `within` names the subgraph or function, if there is one."""

    node: str = ""
    operator: str = ""
    within: str = ""

    @classmethod
    def of(cls, node: "onnx.NodeProto", within: str = "") -> "Place":
        """A node without a name goes by that of its first output."""
        return cls(node.name or next(filter(None, node.output), ""), node.op_type, within)

    def fault(self, cause: str, remedy: str = EXPORT_AGAIN, is_warning: bool = False) -> Fault:
        cause = f"{cause} (in {self.within})" if self.within else cause
        return Fault(self.node, self.operator, cause, remedy, is_warning)

    def warning(self, cause: str, remedy: str = EXPORT_AGAIN) -> Fault:
        return self.fault(cause, remedy, is_warning=True)


def listed(items: Iterable[str], joint: str = "and", most: int = 8) -> str:
    """As in `a, b and c`."""
    words = list(items)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return f"{', '.join(words[:-1])} {joint} {words[-1]}" if len(words) > 1 else "".join(words)
