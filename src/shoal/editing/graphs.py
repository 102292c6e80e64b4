"""Finding and replacing the parts of a model, without rebuilding the parts around them."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from shoal.model.graph.nodes import constant_tensor

Body = onnx.GraphProto | onnx.FunctionProto
Array = NDArray[Any]
M = TypeVar("M", bound=Message)

# A tensor with more elements than this is data, and never a shape or a list of axes.
SMALL = 64


def parts(message: Message, kind: type[M]) -> Iterator[M]:
    """Every message of this kind, at any depth, in the order of the file."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from parts(child, kind)


def described(node: onnx.NodeProto) -> str:
    return f"node {node.name or next(iter(node.output), '')!r} ({node.op_type})"


def small_constants(body: Body, folder: Path) -> dict[str, Array]:
    """Those that the body itself defines. `folder` holds the external data."""
    tensors = {n.output[0]: t for n in body.node if (t := constant_tensor(n)) is not None}
    if isinstance(body, onnx.GraphProto):
        tensors |= {tensor.name: tensor for tensor in body.initializer}
    return {
        name: numpy_helper.to_array(deepcopy(tensor), str(folder))
        for name, tensor in tensors.items()
        if math.prod(tensor.dims) <= SMALL
    }


def reads(scope: Message) -> Counter[str]:
    """How often each name is an operand, or part of a graph's signature."""
    count = Counter(name for node in parts(scope, onnx.NodeProto) for name in node.input)
    for graph in parts(scope, onnx.GraphProto):
        count.update(value.name for value in (*graph.input, *graph.output))
    count.update(name for function in parts(scope, onnx.FunctionProto) for name in function.output)
    return count


def rewrite(node: onnx.NodeProto, like: onnx.NodeProto) -> None:
    """Make a node compute what another does, keeping its name, notes and unknown fields."""
    node.op_type = like.op_type
    node.input[:], node.output[:] = list(like.input), list(like.output)
    wanted = {attribute.name: attribute for attribute in like.attribute}
    for i, own in reversed(list(enumerate(node.attribute))):
        if own.name in wanted and _meaning(own) == _meaning(wanted[own.name]):
            del wanted[own.name]
        else:
            del node.attribute[i]
    node.attribute.extend(wanted.values())


def computes_alike(a: onnx.NodeProto, b: onnx.NodeProto) -> bool:
    settings = [{x.name: _meaning(x) for x in node.attribute} for node in (a, b)]
    return (a.op_type, a.input, a.output, settings[0]) == (
        b.op_type,
        b.input,
        b.output,
        settings[1],
    )


def _meaning(attribute: onnx.AttributeProto) -> Any:
    return attribute.type, attribute.ref_attr_name or helper.get_attribute_value(attribute)


def splice(body: Body, index: int, nodes: Sequence[onnx.NodeProto]) -> None:
    """Put these nodes in the place of one, which lives on as the one most like it."""
    old = body.node[index]
    heir = max(range(len(nodes)), key=lambda i: (nodes[i].op_type == old.op_type, i))
    annotated = deepcopy(old) if old.device_configurations else None
    rewrite(old, nodes[heir])
    for i, node in enumerate(nodes):
        if i != heir:
            body.node.insert(index + i, node)
        if annotated:
            _annotate(body.node[index + i], annotated)


def _annotate(node: onnx.NodeProto, original: onnx.NodeProto) -> None:
    """A sharding must name one of its node's own tensors, so each goes where its tensor went."""
    del node.device_configurations[:]
    node.device_configurations.extend(original.device_configurations)
    for configuration in node.device_configurations:
        for i, spec in reversed(list(enumerate(configuration.sharding_spec))):
            if spec.tensor_name not in (*node.input, *node.output):
                del configuration.sharding_spec[i]


def drop_orphans(model: onnx.ModelProto, once_read: Container[str]) -> None:
    """Remove what an edit has left unread. What was unread before it stays."""
    # A subgraph comes before the graphs around it, whose values it may have been the last to read.
    for graph in reversed(list(parts(model, onnx.GraphProto))):
        _drop_orphans(graph, once_read)
    for function in model.functions:
        _drop_orphans(function, once_read)


def _drop_orphans(body: Body, once_read: Container[str]) -> None:
    count, gone = reads(body), set[str]()

    def is_orphan(names: Sequence[str]) -> bool:
        return any(x in once_read for x in names) and not any(count[x] for x in names if x)

    for i, node in reversed(list(enumerate(body.node))):
        if is_orphan(node.output):
            gone.update(node.output)
            count.subtract(reads(node))
            del body.node[i]
    weights = body.initializer if isinstance(body, onnx.GraphProto) else []
    for i in reversed(range(len(weights))):
        if is_orphan([weights[i].name]):
            gone.add(weights[i].name)
            del weights[i]
    for i in reversed(range(len(body.value_info))):
        if body.value_info[i].name in gone:
            del body.value_info[i]
