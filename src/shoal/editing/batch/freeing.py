"""Frees a batch of fixed size: repairs what baked it in, and proves that rows stay apart."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from shoal.analysis.rows import prove
from shoal.editing import graphs
from shoal.editing.batch.layouts import FixedBatch, RowLayout
from shoal.editing.batch.repairs import Repair, RepairContext, loosen
from shoal.editing.batch.walk import Remedy, rows_to_try, walk
from shoal.editing.dimensions import DeclaredAxis, restate_nested, set_size
from shoal.editing.samples import Feed, Samples, Style
from shoal.model.graph.nodes import constant_tensor, fed_inputs, op_of
from shoal.model.graph.opsets import imports
from shoal.model.graph.value_types import dims_of
from shoal.model.graph.view import OnnxGraph
from shoal.model.graph.writer import Names, NodeWriter


def free_batch(
    model: onnx.ModelProto, batch: FixedBatch, style: Style, tolerance: float, folder: Path
) -> tuple[dict[str, RowLayout], Counter[str]]:
    """Where the batch lies in each value that has it, and how many of each operator changed."""
    for name, axis in batch.axes.items():
        set_size(DeclaredAxis(name, axis).of(model), batch.name)
    _sort(model)
    setting = RepairContext(batch, imports(model).get("", 1), Names(model), folder)
    feed = Samples(model).feed(style, sizes={batch.name: rows_to_try(batch)})
    steps = walk(model, feed, setting, tolerance)
    repaired = Counter(
        node.op_type
        for node, step in zip(model.graph.node, steps, strict=True)
        if step.repair or step.loosens
    )
    layouts = {name: RowLayout(axis) for name, axis in batch.axes.items()}
    for step in steps:
        layouts |= step.layouts
    _apply(model, steps, setting)
    for value in (*model.graph.output, *model.graph.value_info):
        layout, dims = layouts.get(value.name), dims_of(value.type)
        if layout and layout.axis < len(dims):
            dim = dims[layout.axis]
            # Another open size may be among the factors that the run measured.
            merged = f"{layout.per_row}*{batch.name}" if dim.dim_value > 0 else None
            set_size(dim, batch.name if layout.per_row == 1 else merged)
    restate_nested(model)
    for name, proof in prove(_batch_first(model, batch, layouts, feed)).items():
        if proof.mixes_rows:
            raise batch.refusal(f"rows may mix in output {name!r}: {proof.mixes_rows}")
    return layouts, repaired


def _sort(model: onnx.ModelProto) -> None:
    """ONNX Runtime takes nodes in any order. Those that are in a valid one stay as they are."""
    nodes = OnnxGraph(model).nodes
    if any(node.position != i for i, node in enumerate(nodes)):
        ordered = [deepcopy(node.proto) for node in nodes]
        del model.graph.node[:]
        model.graph.node.extend(ordered)


def _apply(model: onnx.ModelProto, steps: Sequence[Remedy], setting: RepairContext) -> None:
    graph, once_read = model.graph, graphs.reads(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if op_of(node) == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    private = {name: tensor for name, tensor in constants.items() if once_read[name] == 1}
    repairs, made = {}, dict[bytes, str]()
    for index, step in enumerate(steps):
        if step.loosens:
            loosen(model, graph.node[index], setting)
        if step.repair:
            repair = _in_place(graph.node[index], step.repair, private)
            repairs[index] = _without_repeats(repair, made)
    for index in reversed(repairs):
        graphs.splice(graph, index, repairs[index])
    graphs.drop_orphans(model, once_read)


def _in_place(
    node: onnx.NodeProto,
    repair: Repair,
    private: Mapping[str, onnx.TensorProto],
) -> Repair:
    """Write new sizes into the old constant, where no other node reads that."""
    *before, new = repair
    old = private.get(node.input[-1])
    value = constant_tensor(before[0]) if len(before) == 1 else None
    if not old or not value or old.dims != value.dims or new.input[-1] != before[0].output[0]:
        return repair
    for field in ("int32_data", "int64_data", "external_data", "data_location"):
        old.ClearField(field)
    old.raw_data, new.input[-1] = value.raw_data, node.input[-1]
    return [new]


def _without_repeats(repair: Repair, made: dict[bytes, str]) -> Repair:
    """Leave out what an earlier repair computes too, such as the number of rows."""
    renamed: dict[str, str] = {}
    for node in repair:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        bare = onnx.NodeProto(op_type=node.op_type, input=node.input, attribute=node.attribute)
        renamed[node.output[0]] = made.setdefault(bare.SerializeToString(), node.output[0])
    return [node for node in repair[:-1] if renamed[node.output[0]] in node.output] + repair[-1:]


def _batch_first(
    model: onnx.ModelProto, batch: FixedBatch, layouts: Mapping[str, RowLayout], feed: Feed
) -> onnx.ModelProto:
    """The model as the proof wants it: with one row for each entry of every value's first axis."""
    model, names = deepcopy(model), Names(model)
    graph, opset = model.graph, imports(model).get("", 1)
    graph.ClearField("value_info")
    for value in fed_inputs(graph):
        axis, dims = batch.axes.get(value.name), value.type.tensor_type.shape.dim
        if axis is None and value.type.HasField("tensor_type"):  # All rows share it.
            graph.initializer.append(numpy_helper.from_array(feed[value.name], value.name))
            graph.input.remove(value)
        elif axis and dims:
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims))]
            outer = names.fresh(value.name)
            graph.node.insert(0, helper.make_node("Transpose", [outer], [value.name], perm=order))
            value.name = outer
            dims.insert(0, deepcopy(dims.pop(axis)))
    for value in list(graph.output):
        layout, rank = layouts.get(value.name), len(value.type.tensor_type.shape.dim)
        if layout is None:
            graph.output.remove(value)
        elif layout != RowLayout(0) and rank:
            new = NodeWriter(names.under(value.name), opset)
            # Zeros copy the sizes before the batch's axis, and the rest become one.
            source, axis = next(iter(batch.axes.items()))
            rows = new.add("Gather", new.add("Shape", source), [axis])
            sizes = new.add("Concat", [*[0] * layout.axis, layout.outer], rows, [-1], axis=0)
            order = [layout.axis + 1, *range(layout.axis + 1), layout.axis + 2]
            if layout.per_row == 1:
                order = [layout.axis, *(i for i in range(rank) if i != layout.axis)]
            apart = value.name if layout.per_row == 1 else new.add("Reshape", value.name, sizes)
            value.name = new.add("Transpose", apart, perm=order)
            value.type.tensor_type.ClearField("shape")
            graph.node.extend(new.nodes)
    return model
