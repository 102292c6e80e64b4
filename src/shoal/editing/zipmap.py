"""Makes a classifier return its scores as a tensor, instead of one map for each row."""

import json
from collections.abc import Sequence

import onnx
from onnx import helper

from shoal.editing.dimensions import set_size
from shoal.editing.graphs import attributes_of, described, operator, parts, reads, rewrite
from shoal.errors import UnsupportedError
from shoal.model.analysis import analyse
from shoal.model.opsets import imports, normalise

Labels = Sequence[int | str]

_ZIPMAP = "ai.onnx.ml.ZipMap"


def replace_zipmaps(model: onnx.ModelProto) -> dict[str, Labels]:
    """The labels of the columns of each output that became a tensor, under its old name."""
    graph = model.graph
    everywhere = [node for node in parts(model, onnx.NodeProto) if operator(node) == _ZIPMAP]
    nodes = [node for node in graph.node if operator(node) == _ZIPMAP]
    if not everywhere:
        raise UnsupportedError("the model has no ZipMap", hint="leave out --replace-zipmap")
    if len(nodes) < len(everywhere):
        raise UnsupportedError(
            "cannot replace a ZipMap that is inside a subgraph or a function",
            hint="export the model again without it, as with skl2onnx's `zipmap=False`",
        )
    values, labelled = analyse(model).values, dict[str, Labels]()
    for node in nodes:
        labels, names = _labels(node), _aliases(graph, node)
        scores = values.get(node.input[0])
        shape = [*(scores.shape[:-1] if scores and scores.shape else [None]), len(labels)]
        for value in (*graph.output, *graph.value_info):
            if value.name in names:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
                for size in shape:
                    set_size(value.type.tensor_type.shape.dim.add(), size)
        labelled |= {value.name: labels for value in graph.output if value.name in names}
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


def _aliases(graph: onnx.GraphProto, zipmap: onnx.NodeProto) -> set[str]:
    """The names under which its maps are passed on."""
    names = set(zipmap.output)
    for node in graph.node:
        if names.isdisjoint(reads(node)):
            continue
        if operator(node) != "Identity":
            raise UnsupportedError(
                f"cannot replace {described(zipmap)}: {described(node)} reads its maps",
                hint="only a ZipMap whose maps are simply returned can be replaced",
            )
        names.update(node.output)
    return names
