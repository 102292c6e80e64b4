"""Whether a model may give another result each time."""

import onnx

from shoal import operators
from shoal.model.reading.proto import all_nodes
from shoal.operators.registry import Trait


def draws_random_numbers(model: onnx.ModelProto) -> bool:
    """A Dropout does only if it can be told to train."""
    return any(
        operators.has(node, Trait.RANDOM) and (node.op_type != "Dropout" or node.input[2:])
        for node in all_nodes(model)
    )
