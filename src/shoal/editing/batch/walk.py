"""Finds the nodes that bake in a batch's size, and for each the repair that works.

The model is run a node at a time, in two ways at once: *alone*, on a few groups of as many rows as
it was made for, and *together*, on a larger number of those same rows. A node is right when its
result together holds its results alone, row for row. That test needs no rule for any operator,
shows where the batch lies in each value, and finds the first node that mixes rows.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal.editing.batch import repairs
from shoal.editing.batch.layouts import FixedBatch, RowLayout, layout_of, possible_layouts, shape_of
from shoal.editing.batch.repairs import Repair, RepairContext, SampledOperand
from shoal.editing.graphs import described, parts
from shoal.editing.running import Snapshot
from shoal.editing.samples import Feed
from shoal.errors import InputError, ModelError
from shoal.model.graph.nodes import op_of
from shoal.model.graph.opsets import normalise
from shoal.model.graph.value_types import dims_of, value_types, weightless
from shoal.model.graph.view import OnnxGraph, OnnxNode

# A wrong guess at a Reshape shows within a few nodes, so only the latest guesses are revisited.
_GUESSES_KEPT, _MOST_RETRIES = 6, 48
# Of the operands past these, an operator takes only the shape or the type.
_CONTENTS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}


@dataclass(frozen=True)
class Remedy:
    """What to do with a node, and where the batch then lies in its results."""

    repair: Repair | None
    loosens: bool
    layouts: Mapping[str, RowLayout]


@dataclass(frozen=True)
class _Results:
    """`alone` has an entry for each group, or just one if the rows' content plays no part."""

    alone: Sequence[Any]
    together: Any
    layout: RowLayout | None = None

    @property
    def has_rows(self) -> bool:
        return len(self.alone) > 1


_Values = dict[str, _Results]
_Outcome = tuple[Remedy, _Values]


def rows_to_try(batch: FixedBatch) -> int:
    """Two rows could pass for two heads, and a multiple would let rows mix within a group."""
    return max(3, batch.fixed + 1)


def walk(
    model: onnx.ModelProto, feed: Feed, setting: RepairContext, tolerance: float
) -> list[Remedy]:
    """A step for each node of the main graph. The feed has `rows_to_try` rows."""
    batch, bench = setting.batch, _Bench(model, setting, tolerance)
    groups, nodes = batch.groups(feed, bench.rows), bench.graph.nodes
    values = {name: _Results([value], value) for name, value in feed.items()}
    for name, axis in batch.axes.items():
        values[name] = _Results([group[name] for group in groups], feed[name], RowLayout(axis))
    steps: list[Remedy] = []
    guesses: deque[tuple[int, _Values, Iterator[_Outcome]]] = deque(maxlen=_GUESSES_KEPT)
    furthest, objection, retries = -1, "", 0
    while (index := len(steps)) < len(nodes):
        trial = _Trial(bench, nodes[index], values)
        outcomes = trial.outcomes()
        while (outcome := next(outcomes, None)) is None:
            if index > furthest:
                furthest, objection, retries = index, trial.objection, 0
            if not guesses or retries > _MOST_RETRIES:
                raise batch.refusal(objection)
            index, values, outcomes = guesses.pop()
            retries += 1
        if index < len(steps) or trial.is_a_guess:
            guesses.append((index, values, outcomes))
        steps[index:] = [outcome[0]]
        values = {x: v for x, v in (values | outcome[1]).items() if bench.last_read[x] > index}
    return steps


class _Bench:
    """Runs a few nodes as a model of their own."""

    def __init__(self, model: onnx.ModelProto, setting: RepairContext, tolerance: float) -> None:
        light = weightless(model)
        for value in parts(light, onnx.ValueInfoProto):
            for dim in dims_of(value.type):
                dim.Clear()  # The sizes that a subgraph declares would keep it from running.
        normalise(light)
        self.graph = graph = OnnxGraph(light)
        graph.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.setting, self.tolerance, self.rows = setting, tolerance, rows_to_try(setting.batch)
        self.last_read = {value.name: -1 for value in graph.inputs}
        self.last_read |= {name: readers[-1] for name, readers in graph.readers.items()}
        self.last_read |= dict.fromkeys(graph.outputs, len(graph.nodes))
        self._types = value_types(light)

    def runner(
        self, nodes: Sequence[onnx.NodeProto], feed: Feed, outputs: Sequence[str], loosens: bool
    ) -> Snapshot | None:
        """None if there is nothing to loosen."""
        inputs = {name: self._type(name, value) for name, value in feed.items()}
        model = self.graph.cut(nodes, inputs, outputs, "trial")
        if loosens and not repairs.loosen(model, model.graph.node[0], self.setting):
            return None
        return Snapshot(model, self.setting.folder, "it")

    def _type(self, name: str, value: Any) -> onnx.TypeProto:
        if isinstance(value, np.ndarray) and not self._is_optional(name):
            return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)
        return self._types.get(name, onnx.TypeProto())

    def _is_optional(self, name: str) -> bool:
        return name in self._types and self._types[name].HasField("optional_type")


class _Trial:
    """One node, given what the nodes before it have made."""

    def __init__(self, bench: _Bench, node: OnnxNode, values: _Values) -> None:
        self._bench, self._node, self._batch = bench, node.proto, bench.setting.batch
        self._values = {name: values[name] for name in node.reads if name in values}
        self._outputs = [name for name in node.outputs if name in bench.last_read]
        self._alone: dict[str, Sequence[Any]] = {}
        self.is_a_guess, self.objection = False, ""

    def outcomes(self) -> Iterator[_Outcome]:
        """Each way to run the node that gives every row its own result, the likeliest first."""
        node, setting = self._node, self._bench.setting
        if not self._outputs:
            yield Remedy(None, False, {}), {}
            return
        original = self._run_alone()
        if all(value.together is value.alone[0] for value in self._values.values()):
            yield Remedy(None, False, {}), {x: _Results(v, v[0]) for x, v in self._alone.items()}
            return
        unchanged = self._judge(original)
        data = self._values.get(node.input[0]) if op_of(node) == "Reshape" else None
        if data and data.layout and len(node.input) == 2 and data.together.size:
            yield from self._reshaped(unchanged)
            return
        # A body that merges the batch into another axis has probably hidden a `[1, -1]`.
        if unchanged is None or any(x.per_row > 1 for x in unchanged[0].layouts.values()):
            yield from filter(None, [self._attempt(None, loosens=True)])
        yield from filter(None, [unchanged])
        operands = [self._operand(name) for name in node.input]
        yield from filter(None, map(self._attempt, repairs.repairs(node, operands, setting)))

    def _reshaped(self, unchanged: _Outcome | None) -> Iterator[_Outcome]:
        node, name = self._node, self._node.output[0]
        data, target = map(self._operand, node.input)
        assert data and target
        shape = shape_of(self._alone[name][0])
        axes = repairs.reshaped_axes(data, shape, self._batch.fixed)
        self.is_a_guess = len(axes) > 1
        for axis in axes:
            ways = repairs.reshapes(node, data, target, axis, shape[axis], self._bench.setting)
            for outcome in filter(None, itertools.chain([unchanged], map(self._attempt, ways))):
                if (layout := outcome[0].layouts.get(name)) and layout.axis == axis:
                    yield outcome
                    break
        self.objection = self.objection or f"{described(node)} splits the batch between axes"

    def _run_alone(self) -> Snapshot:
        node = self._node
        read = (
            node.input[: _CONTENTS_READ[op_of(node)]]
            if op_of(node) in _CONTENTS_READ
            else self._values
        )
        count = max((len(v.alone) for x, v in self._values.items() if x in read), default=1)
        feeds = [
            {x: v.alone[i if v.has_rows else 0] for x, v in self._values.items()}
            for i in range(count)
        ]
        runner = self._bench.runner([node], feeds[0], self._outputs, loosens=False)
        assert runner
        try:
            results = [runner(feed) for feed in feeds]
        except (InputError, ModelError) as error:
            reason = f"{described(node)} cannot be run by itself: {error.message}"
            raise self._batch.refusal(reason) from error
        self._alone = dict(zip(self._outputs, zip(*results, strict=True), strict=True))
        return runner

    def _attempt(self, repair: Repair | None, loosens: bool = False) -> _Outcome | None:
        runner = self._bench.runner(
            repair or [self._node], self._feed(repair), self._outputs, loosens
        )
        return self._judge(runner, repair, loosens) if runner else None

    def _feed(self, repair: Repair | None) -> Feed:
        feed = {name: value.together for name, value in self._values.items()}
        if repair:  # It may ask the input for the number of rows, and for nothing else.
            source, axis = self._bench.setting.source
            feed.setdefault(source, np.zeros([*[1] * axis, self._bench.rows], bool))
        return feed

    def _judge(
        self, runner: Snapshot, repair: Repair | None = None, loosens: bool = False
    ) -> _Outcome | None:
        fixed, rows, values = self._batch.fixed, self._bench.rows, {}
        try:
            results = runner(self._feed(repair))
        except (InputError, ModelError) as error:
            cause = error.message.partition(": ")[2]
            self.objection = self.objection or (
                f"{described(self._node)} needs a batch of {fixed}, and has no repair that keeps "
                f"rows apart; with {rows} rows it fails: {cause}"
            )
            return None
        for (name, alone), together in zip(self._alone.items(), results, strict=True):
            if len(alone) == 1:
                layout = next(possible_layouts(alone[0], together, fixed, rows), None)
            elif layout := layout_of(alone, together, fixed, rows, self._bench.tolerance):
                # Exact copies keep rounding errors from adding up along the model.
                together = layout.join(alone, range(rows))
            else:
                self.objection = self.objection or (
                    f"rows would mix, since what {described(self._node)} gives for a row "
                    "depends on the other rows of its batch"
                )
                return None
            values[name] = _Results(alone, together, layout)
        layouts = {name: value.layout for name, value in values.items() if value.layout}
        return Remedy(repair, loosens, layouts), values

    def _operand(self, name: str) -> SampledOperand | None:
        if value := self._values.get(name):
            maker = self._bench.graph.value(name).node
            return SampledOperand(
                value.alone[0], value.layout, bool(maker and maker.op == "Constant")
            )
        if tensor := self._bench.graph.weights.get(name):
            folder = str(self._bench.setting.folder)
            return SampledOperand(numpy_helper.to_array(deepcopy(tensor), folder), is_literal=True)
        return None
