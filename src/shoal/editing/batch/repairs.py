"""Other ways to write a node, in case its constants bake in the size of the batch.

Each is only a guess. The caller runs it, and keeps it if every row gets the original's result.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from shoal.editing.batch.layouts import FixedBatch, RowLayout, shape_of
from shoal.editing.graphs import Array, Body, small_constants
from shoal.model.graph.nodes import attributes_of, op_of
from shoal.model.graph.writer import Names, NodeWriter
from shoal.model.reading.proto import subgraphs

Repair = list[onnx.NodeProto]

# Which operand gives the sizes of the result.
_SIZES_OPERAND = {"Expand": 1, "Resize": 3, "MaxUnpool": 2, "AffineGrid": 1, "CenterCropPad": 1}
# Weights come before these, and have an axis for directions that could pass for a batch.
_FIRST_STATE = dict.fromkeys(("RNN", "GRU", "LSTM"), 4)
_MOST_COMBINATIONS = 64


@dataclass(frozen=True)
class SampledOperand:
    """`alone` is its value in the original model. With no `layout`, it does not grow."""

    alone: Any
    layout: RowLayout | None = None
    is_literal: bool = False


@dataclass(frozen=True)
class RepairContext:
    """What every repair in one model needs. `folder` holds its external data."""

    batch: FixedBatch
    opset: int
    names: Names
    folder: Path

    @property
    def source(self) -> tuple[str, int]:
        """The input, and its axis, from which the number of rows is read."""
        return next(iter(self.batch.axes.items()))


class RepairDraft(NodeWriter):
    """A copy of a node, and new nodes that compute its operands."""

    def __init__(self, node: onnx.NodeProto, setting: RepairContext) -> None:
        super().__init__(setting.names.under(node.output[0]), setting.opset)
        self.node, self._setting = deepcopy(node), setting

    def done(self, index: int, operand: Any) -> Repair:
        self.node.input[index] = self.name_of(operand)
        return [*self.nodes, self.node]

    def batch(self, factor: int = 1) -> str:
        """A multiple of the number of rows, as a vector of one element."""
        source, axis = self._setting.source
        size = self.add("Gather", self.add("Shape", source), [axis])
        return size if factor == 1 else self.add("Mul", size, [factor])

    def vector(self, sizes: Sequence[int], index: int, size: str) -> str:
        pieces = (list(sizes[:index]), size, list(sizes[index + 1 :]))
        return self.add("Concat", *filter(None, pieces), axis=0)

    def grown(self, name: str, sizes: SampledOperand, index: int, size: int) -> str:
        """A vector of sizes, with the entry that was `size` in proportion to the rows."""
        per_row = size // self._setting.batch.fixed
        if sizes.is_literal and sizes.alone[index] > 0:
            return self.vector(sizes.alone.tolist(), index, self.batch(per_row))
        entry = self.batch(per_row)
        if per_row > 1 and sizes.alone[index] > 0:  # Another open size may be a factor of it.
            old = self.add("Div", self.slice(name, index, index + 1), [self._setting.batch.fixed])
            entry = self.add("Mul", old, self.batch())
        before = [self.slice(name, 0, index)] if index else []
        count = len(sizes.alone)
        after = [self.slice(name, index + 1, count)] if index + 1 < count else []
        return self.add("Concat", *before, entry, *after, axis=0)


def reshaped_axes(data: SampledOperand, result: Sequence[int], fixed: int) -> list[int]:
    """The axes of a Reshape's result that could hold the batch, the likeliest first.

    There can be several only for a batch of 1, which fits between any two axes.
    """
    assert data.layout
    position = math.prod(shape_of(data.alone)[: data.layout.axis]) * data.layout.outer
    starts = [math.prod(result[:axis]) for axis in range(len(result) + 1)]
    fitting = [
        axis
        for axis in range(len(result))
        if starts[axis + 1] and position
        if position % starts[axis] == 0 and starts[axis + 1] % (position * fixed) == 0
    ]
    last = len(result) - 1
    return sorted(fitting, key=lambda a: (result[a] != fixed, a == last, starts[a] != position))


def reshapes(
    node: onnx.NodeProto,
    data: SampledOperand,
    target: SampledOperand,
    axis: int,
    size: int,
    setting: RepairContext,
) -> Iterator[Repair]:
    """Ways to make a Reshape put the batch on an axis that had this size."""
    draft = RepairDraft(node, setting)
    if target.is_literal:
        sizes = target.alone.copy()
        sizes[axis] = -1
        if (sizes == -1).sum() == 1:
            yield draft.done(1, sizes)
        elif data.layout and data.layout.axis == axis and not attributes_of(node).get("allowzero"):
            sizes[axis] = 0
            yield draft.done(1, sizes)
    draft = RepairDraft(node, setting)
    yield draft.done(1, draft.grown(node.input[1], target, axis, size))


def repairs(
    node: onnx.NodeProto, operands: Sequence[SampledOperand | None], setting: RepairContext
) -> Iterator[Repair]:
    """For any node. `operands` has None for one that is left out."""
    if data := operands[0] if operands else None:
        yield from _sizes(node, operands, setting)
        if data.layout and isinstance(data.alone, np.ndarray):
            yield from _whole_batch_slice(node, operands, data.layout, setting)
            yield from _lookup_by_row(node, operands, data.layout, setting)
    yield from _repeated_operands(node, operands, setting)


def _sizes(
    node: onnx.NodeProto, operands: Sequence[SampledOperand | None], setting: RepairContext
) -> Iterator[Repair]:
    index = _SIZES_OPERAND.get(op_of(node), len(operands))
    sizes = operands[index] if index < len(operands) else None
    if sizes is None:
        return
    for entry, size in enumerate(sizes.alone.tolist()):
        if size <= 0 or size % setting.batch.fixed:
            continue
        if op_of(node) == "Expand" and sizes.is_literal:  # It broadcasts both ways.
            broadcasting = sizes.alone.copy()
            broadcasting[entry] = 1
            yield RepairDraft(node, setting).done(index, broadcasting)
        draft = RepairDraft(node, setting)
        yield draft.done(index, draft.grown(node.input[index], sizes, entry, size))


def _whole_batch_slice(
    node: onnx.NodeProto,
    operands: Sequence[SampledOperand | None],
    layout: RowLayout,
    setting: RepairContext,
) -> Iterator[Repair]:
    """Some exporters give an end for every axis. A Slice of the batch alone picks rows."""
    ends = operands[2] if op_of(node) == "Slice" and len(operands) > 2 else None
    if ends and ends.is_literal and len(ends.alone) > 1:
        for entry in np.flatnonzero(ends.alone == setting.batch.fixed * layout.per_row):
            open_ended = ends.alone.copy()
            open_ended[entry] = np.iinfo(open_ended.dtype).max
            yield RepairDraft(node, setting).done(2, open_ended)


def _lookup_by_row(
    node: onnx.NodeProto,
    operands: Sequence[SampledOperand | None],
    layout: RowLayout,
    setting: RepairContext,
) -> Iterator[Repair]:
    """`mask[rows, columns]` with its row numbers spelled out: look up in every row at once."""
    if op_of(node) not in ("Gather", "GatherND") or layout.axis:
        return
    data, indices = operands
    assert data and indices
    shape = shape_of(indices.alone)
    if indices.layout or len(shape) < 2 or shape[0] != setting.batch.fixed:
        return
    draft = RepairDraft(node, setting)
    table, is_flat = node.input[0], op_of(node) == "Gather"
    if layout.inner == 1 if is_flat else shape[-1] != 2:
        return
    if is_flat:
        sizes = draft.vector([0, -1, *shape_of(data.alone)[1:]], 0, draft.batch())
        table = draft.add("Reshape", table, sizes)
    if indices.is_literal:
        columns = draft.constant(indices.alone[0, ...] if is_flat else indices.alone[0, ..., 1])
    else:
        columns = draft.add("Gather", node.input[1], 0)
        columns = columns if is_flat else draft.add("Gather", columns, 1, axis=-1)
    draft.add("Gather", table, columns, into=node.output[0], axis=1)
    yield draft.nodes


def _repeated_operands(
    node: onnx.NodeProto, operands: Sequence[SampledOperand | None], setting: RepairContext
) -> Iterator[Repair]:
    """A constant with the same content for each row: a class token, a mask, an initial state."""
    layouts = [x.layout for x in operands if x and x.layout]
    if not layouts and setting.batch.fixed == 1:
        layouts = [RowLayout(0)]
    options = {
        index: found
        for index, x in enumerate(operands)
        if x and index >= _FIRST_STATE.get(op_of(node), 0)
        if (found := _repeating_layouts(x, layouts, setting.batch.fixed))
    }
    alike = [
        {index: layout for index in options if layout in options[index]}
        for layout in dict.fromkeys(itertools.chain(layouts, *options.values()))
    ]
    mixtures = (
        {index: layout for index, layout in zip(options, chosen, strict=True) if layout}
        for chosen in itertools.product(*([None, *found] for found in options.values()))
    )
    for choice in filter(None, [*alike, *itertools.islice(mixtures, _MOST_COMBINATIONS)]):
        for may_broadcast in (False,) if setting.batch.fixed == 1 else (True, False):
            draft = RepairDraft(node, setting)
            for index, layout in choice.items():
                operand = operands[index]
                assert operand
                name = _one_row(draft, node.input[index], operand, layout, setting.batch.fixed)
                if not may_broadcast:
                    name = _every_row(draft, name, operand.alone.shape, layout)
                draft.node.input[index] = name
            yield [*draft.nodes, draft.node]


def _repeating_layouts(
    operand: SampledOperand, others: Sequence[RowLayout], fixed: int
) -> list[RowLayout]:
    value = operand.alone
    if operand.layout or not isinstance(value, np.ndarray) or not value.size:
        return []
    inners = dict.fromkeys([1, *(x.inner for x in others if x.outer == 1)])
    return [
        layout
        for axis, inner in itertools.product(range(value.ndim), inners)
        if value.shape[axis] == fixed * inner
        if np.array_equal((layout := RowLayout(axis, 1, inner)).take(value, [0] * fixed), value)
    ]


def _one_row(
    draft: RepairDraft, name: str, operand: SampledOperand, layout: RowLayout, fixed: int
) -> str:
    if fixed == 1:
        return name
    if operand.is_literal:
        return draft.constant(layout.take(operand.alone, [0]))
    return draft.slice(name, 0, layout.inner, layout.axis)


def _every_row(draft: RepairDraft, name: str, shape: Sequence[int], layout: RowLayout) -> str:
    axis = layout.axis
    if layout.inner == 1:
        return draft.add("Expand", name, draft.vector([1] * len(shape), axis, draft.batch()))
    # A Tile would do, but with the rows on an axis of their own it is plain that they are equal.
    apart = draft.add("Reshape", name, [*shape[:axis], 1, layout.inner, *shape[axis + 1 :]])
    rows = draft.add("Expand", apart, draft.vector([1] * (len(shape) + 1), axis, draft.batch()))
    return draft.add("Reshape", rows, [*shape[:axis], -1, *shape[axis + 1 :]])


def loosen(model: onnx.ModelProto, node: onnx.NodeProto, setting: RepairContext) -> bool:
    """In a node's subgraphs and functions, let each Reshape that starts with the batch infer it."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    pending: list[tuple[Body, Mapping[str, Array]]] = []

    def enter(node: onnx.NodeProto, constants: Mapping[str, Array]) -> None:
        pending.extend((graph, constants) for graph in subgraphs(node))
        if function := functions.pop((node.domain, node.op_type, node.overload), None):
            pending.append((function, {}))

    enter(node, small_constants(model.graph, setting.folder))
    changed = False
    while pending:
        body, outer = pending.pop()
        constants = {**outer, **small_constants(body, setting.folder)}
        for index, inner in reversed(list(enumerate(body.node))):
            enter(inner, constants)
            if op_of(inner) != "Reshape" or inner.input[0] in constants:
                continue
            target = constants.get(inner.input[-1], np.empty(0))
            if target.size and target[0] == setting.batch.fixed:
                new = NodeWriter(setting.names.under(inner.output[0]), setting.opset)
                inner.input[1] = new.name_of([0 if -1 in target else -1, *target[1:]])
                body.node.insert(index, new.nodes[0])
                changed = True
    return changed
