"""ONNX Runtime ends the whole process on an LSTM or GRU without rows, or a GRU without times.

Such a layer's input goes through a Reshape that fails in those cases, which is an ordinary error.
"""

import onnx

from shoal.model.graph.writer import NodeWriter
from shoal.model.spelling import Occurrence, spell_out

# The least sizes of the input's axes: times, rows and features.
_LEAST = {"LSTM": (0, 1, 0), "GRU": (1, 1, 0)}


def aborting_layers(model: onnx.ModelProto) -> list[Occurrence]:
    """Those whose sizes may be too small. Before opset 9, integers cannot be compared."""

    def may_abort(use: Occurrence) -> bool:
        sizes = use.shape(use.node.inputs[0]) or [None] * 3
        pairs = zip(sizes, _LEAST[use.node.op_type], strict=False)
        return any(least and not (isinstance(size, int) and size > 0) for size, least in pairs)

    layers = Occurrence.all_in(model, lambda node: node.op_type in _LEAST and not node.domain)
    return [use for use in layers if use.node.opset >= 9 and use.node.outputs and may_abort(use)]


def without_aborts(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes the model, which has no functions, and returns it."""
    return spell_out(model, aborting_layers(model), _checked)


def _checked(w: NodeWriter, use: Occurrence) -> None:
    x, *others = use.node.inputs
    shape = w("Shape", x)
    # Every axis grows, or another empty one would let the Reshape succeed.
    lack = w.summed(shape.at_least(list(_LEAST[use.node.op_type])) - shape, 0, keep=True)
    same = w("Reshape", x, shape + lack)
    w.nodes[-1].name = f"{same.name}: the {use.node.op_type} cannot take an empty input"
    w.like(use.node, same, *others)
    w.nodes[-1].output.extend(use.node.outputs[1:])
