"""Takes maps off a model's edges, leaving a core that deals only in tensors.

Dicts cost more than most models' arithmetic, and ONNX Runtime takes few kinds of them, one at a
time. So they are made and read outside the model, and only for callers who want them.
"""

from collections import Counter
from typing import Any

import onnx
from onnx import TensorProto, helper

from shoal.model.reading.proto import names_read
from shoal.model.signature import Edge
from shoal.model.types import spell

_CAST_TO = {
    b"TO_FLOAT": TensorProto.FLOAT,
    b"TO_STRING": TensorProto.STRING,
    b"TO_INT64": TensorProto.INT64,
}


def strip_maps(model: onnx.ModelProto) -> list[Edge]:
    """Change the model in place. Its inputs and outputs keep their names."""
    graph = model.graph
    inputs, outputs = (
        {value.name: value for value in part} for part in (graph.input, graph.output)
    )
    readers = Counter([*outputs, *(name for node in graph.node for name in names_read(node))])
    copies = {
        n.input[0]: n.output[0]
        for n in graph.node
        if n.op_type == "Identity" and n.input and n.output
    }

    def final_output(name: str) -> onnx.ValueInfoProto | None:
        """The output that is this value's only use."""
        while readers[name] == 1 and name in copies:
            name = copies.pop(name)
        return outputs.get(name) if readers[name] == 1 else None

    edges = []
    for node in graph.node:
        if node.domain != "ai.onnx.ml" or len(node.input) != 1 or not node.output:
            continue
        edge = None
        if node.op_type in ("DictVectorizer", "CastMap"):
            value = inputs.get(node.input[0]) if readers[node.input[0]] == 1 else None
            edge = _map_input(node, value) if value and value.type.HasField("map_type") else None
        elif node.op_type == "ZipMap" and (value := final_output(node.output[0])):
            edge = _map_output(node, value)
        edges += [edge] if edge else []
    if edges:
        del graph.value_info[:]
    if any(edge.name in inputs for edge in edges):  # A map is one row, but the core takes many.
        for value in graph.output:
            for dim in value.type.tensor_type.shape.dim[:1]:
                dim.ClearField("value")
    return edges


def _map_input(node: onnx.NodeProto, value: onnx.ValueInfoProto) -> Edge | None:
    attributes, kind = _attributes(node), value.type.map_type
    element = kind.value_type.tensor_type.elem_type
    has_words = kind.key_type == TensorProto.STRING
    if node.op_type == "DictVectorizer":
        keys = _listed(attributes, "string_vocabulary" if has_words else "int64_vocabulary")
        width: int | None = len(keys)
    else:
        is_sparse = attributes.get("map_form") == b"SPARSE"
        keys, width = [], attributes.get("max_map", 1) if is_sparse else None
        element = 0 if has_words else _CAST_TO.get(attributes.get("cast_to", b"TO_FLOAT"), 0)
    if not element or (width is not None and width < 1):
        return None
    edge = Edge(value.name, node.op_type, spell(value.type), keys, width)
    value.type.CopyFrom(helper.make_tensor_type_proto(element, [None, width]))
    _make_identity(node)
    return edge


def _map_output(node: onnx.NodeProto, value: onnx.ValueInfoProto) -> Edge | None:
    attributes = _attributes(node)
    keys = _listed(attributes, "classlabels_strings") or _listed(attributes, "classlabels_int64s")
    if not keys:
        return None
    key = "string" if isinstance(keys[0], str) else "int64"
    value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    _make_identity(node)
    return Edge(value.name, "ZipMap", f"seq(map({key},tensor(float)))", keys)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    kinds = (
        onnx.AttributeProto.STRING,
        onnx.AttributeProto.STRINGS,
        onnx.AttributeProto.INT,
        onnx.AttributeProto.INTS,
    )
    return {a.name: helper.get_attribute_value(a) for a in node.attribute if a.type in kinds}


def _listed(attributes: dict[str, Any], name: str) -> list[Any]:
    values = attributes.get(name)
    items = values if isinstance(values, list) else []
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]


def _make_identity(node: onnx.NodeProto) -> None:
    node.op_type, node.domain = "Identity", ""
    del node.attribute[:]
