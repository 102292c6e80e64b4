"""Makes a classifier return its scores as a tensor, instead of one map for each row."""

import json
from collections.abc import Sequence

import onnx
from onnx import helper

from shoal.analysis.inference import analyse
from shoal.editing.dimensions import set_size
from shoal.editing.graphs import described, parts, reads, rewrite
from shoal.errors import UnsupportedError
from shoal.model.graph.nodes import attributes_of, op_of
from shoal.model.graph.opsets import imports, normalise

Labels = Sequence[int | str]

_ZIPMAP = "ai.onnx.ml.ZipMap"


def replace_zipmaps(model: onnx.ModelProto) -> dict[str, Labels]:
    """The labels of the columns of each output that became a tensor, under its old name."""
    graph = model.graph
    everywhere = [node for node in parts(model, onnx.NodeProto) if op_of(node) == _ZIPMAP]
    nodes = [node for node in graph.node if op_of(node) == _ZIPMAP]
    if not everywhere:
        raise UnsupportedError("the model has no ZipMap", hint="leave out --replace-zipmap")
    if len(nodes) < len(everywhere):
        raise UnsupportedError(
            "cannot replace a ZipMap that is inside a subgraph or a function",
            hint="export the model again without it, as with skl2onnx's `zipmap=False`",
        )
    maps = {node.output[0] for node in nodes}
    for reader in graph.node:
        if not maps.isdisjoint(reads(reader)):
            raise UnsupportedError(
                f"cannot replace the ZipMap: {described(reader)} reads its maps",
                hint="only a ZipMap whose maps are simply returned can be replaced",
            )
    values, labelled = analyse(model).values, {node.output[0]: _labels(node) for node in nodes}
    for node in nodes:
        labels = labelled[node.output[0]]
        scores = values[node.input[0]].written_shape if node.input[0] in values else None
        shape = [*(scores[:-1] if scores else [None]), len(labels)]
        for value in (*graph.output, *graph.value_info):
            if value.name in node.output:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
                for size in shape:
                    set_size(value.type.tensor_type.shape.dim.add(), size)
        rewrite(node, helper.make_node("Identity", node.input, node.output))
        node.domain = ""
    for name, labels in labelled.items():
        key = f"{name}.labels"
        entry = next((x for x in model.metadata_props if x.key == key), None)
        (entry or model.metadata_props.add(key=key)).value = json.dumps(labels, ensure_ascii=False)
    if "" not in imports(model):
        bare = onnx.ModelProto(ir_version=3, functions=model.functions)
        normalise(bare)
        model.opset_import.add(domain="", version=imports(bare)[""])
    return labelled


def _labels(node: onnx.NodeProto) -> Labels:
    given = attributes_of(node)
    words = [label.decode(errors="replace") for label in given.get("classlabels_strings", ())]
    return words or list(given.get("classlabels_int64s", ()))
