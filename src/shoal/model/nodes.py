"""Naming and ordering a graph's nodes."""

from collections.abc import Sequence

import onnx

from shoal.errors import ModelError
from shoal.model.faults import EXPORT_AGAIN
from shoal.model.proto import names_read


def label_of(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output), '')}"


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, inputs first. ONNX Runtime accepts them in any order."""
    producer = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    done: dict[int, None] = {}
    stack = [producer[name] for name in reversed(outputs) if name in producer]
    entered: set[int] = set()
    while stack:
        sources = (producer.get(name) for name in names_read(nodes[stack[-1]]))
        waiting = [i for i in sources if i is not None and i not in done]
        entered.add(stack[-1])
        if not entered.isdisjoint(waiting):
            raise ModelError(f"{label_of(nodes[stack[-1]])} depends on itself", EXPORT_AGAIN)
        stack += sorted(waiting, reverse=True)
        if not waiting:
            done.setdefault(stack.pop())
    return [nodes[i] for i in done]
