"""A model parsed by onnx. Importing that is slow, so only planning does."""

from collections.abc import Iterator

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from shoal.errors import ModelError
from shoal.model.source import ModelSource


def load(source: ModelSource) -> onnx.ModelProto:
    """The parsed model, without its external data."""
    try:
        model = onnx.ModelProto.FromString(source.read())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise ModelError(f"{source.name} is not an ONNX model", hint="export it to ONNX first")
    return model


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of subgraphs and functions too, in no particular order."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        yield (node := nodes.pop())
        for graph in subgraphs(node):
            nodes += graph.node


def external_files(source: ModelSource) -> list[str] | None:
    """None if this is no ONNX protobuf. It may yet be in ONNX Runtime's own format."""
    try:
        model = onnx.ModelProto.FromString(source.read())
    except DecodeError:
        return None
    files = {_external(t).get("location", "") for t in _tensors(model) if _external(t)}
    return sorted(files) if model.HasField("graph") else None


def self_contained(source: ModelSource) -> onnx.ModelProto:
    """The model with its local functions inlined and its external data read."""
    model = onnx.ModelProto.FromString(source.read())
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for tensor in _tensors(model):
        if place := _external(tensor):
            tensor.raw_data = _read(place, tensor, source)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the values from outside that its subgraphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def _external(tensor: onnx.TensorProto) -> dict[str, str]:
    entries = tensor.external_data if uses_external_data(tensor) else []
    return {entry.key: entry.value for entry in entries}


def _read(place: dict[str, str], tensor: onnx.TensorProto, source: ModelSource) -> bytes:
    path = source.neighbour(place.get("location", ""))
    try:
        with path.open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            return file.read(int(place.get("length", -1)))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"cannot read the tensor {tensor.name!r} from {str(path)!r}: {error}",
            hint="copy the model and its external data again",
        ) from error


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        node = nodes.pop()
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer
            nodes += graph.node
