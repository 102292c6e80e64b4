"""The nodes of one graph as they are planned, which is not quite as they are written.

An If whose condition is known gives way to the nodes of its branch. A nested graph gets an Identity
for each output that it only hands on, so that whatever a block puts out is an array of its own.
"""

from collections import deque
from collections.abc import Iterable, Sequence

import onnx

from shoal.ir.graph import require
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.reading.proto import rename


class Scope:
    """`nodes` have been taken from `waiting`, or were made on the way. `producer` has their places.

    `renamed` gives the original names of the values that an inlined branch could not keep.
    """

    def __init__(self, graph: OnnxGraph) -> None:
        require(not graph.sparse_weights, "the model has sparse weights")
        self.graph, self.waiting = graph, deque(graph.nodes)
        self.nodes: list[OnnxNode] = []
        self.producer: dict[str, int] = {}
        self.weights, self.types = dict(graph.weights), dict(graph.types)
        self.renamed: dict[str, str] = {}
        self._names = {*graph.values, *graph.captured}
        self.outputs: list[str] = []
        for name in graph.outputs:
            is_handed_on = name not in graph.producer or name in self.outputs
            if is_handed_on and graph.proto is not graph.model.graph:
                self.outputs.append(copy := self.new_name(name))
                self.waiting.append(made_node("Identity", [name], [copy]))
            else:
                self.outputs.append(name)

    def add(self, node: OnnxNode) -> int:
        self.producer |= {name: len(self.nodes) for name in node.outputs if name}
        self.nodes.append(node)
        return len(self.nodes) - 1

    def keep_first(self, count: int) -> None:
        for node in self.nodes[count:]:
            for name in node.outputs:
                self.producer.pop(name, None)
        del self.nodes[count:]

    def inline(self, node: OnnxNode, branch: OnnxGraph) -> None:
        """Have the branch's nodes come next, in place of the If that holds it."""
        require(not branch.sparse_weights, "the model has sparse weights")
        require(len(branch.outputs) == len(node.outputs), "a branch has too few or many outputs")
        if taken := self._names & (branch.values.keys() - branch.captured):
            new_names = {name: self.new_name(name) for name in sorted(taken)}
            proto = onnx.GraphProto()
            proto.CopyFrom(branch.proto)
            rename(proto, new_names)
            branch = OnnxGraph(branch.model, proto, branch.values)
            self.renamed |= {new: self.renamed.get(old, old) for old, new in new_names.items()}
        self._names |= branch.values.keys()
        self.weights |= branch.weights
        self.types = branch.types | self.types
        pairs = zip(branch.outputs, node.outputs, strict=True)
        copies = [made_node("Identity", [inner], [outer]) for inner, outer in pairs if outer]
        self.waiting.extendleft(reversed([*branch.pruned().nodes, *copies]))

    def new_name(self, name: str) -> str:
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def read_by(self, members: Iterable[int]) -> list[str]:
        """What these nodes read and do not make."""
        inside = dict.fromkeys(members)
        names = dict.fromkeys(name for i in inside for name in self.nodes[i].reads)
        return [name for name in names if self.producer.get(name) not in inside]


def made_node(op_type: str, inputs: Sequence[str], outputs: Sequence[str]) -> OnnxNode:
    return OnnxNode(onnx.helper.make_node(op_type, inputs, outputs))


def rewired(node: OnnxNode, inputs: Sequence[str], outputs: Sequence[str]) -> OnnxNode:
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.input[:], proto.output[:] = inputs, outputs
    return OnnxNode(proto)
