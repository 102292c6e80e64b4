"""From an ONNX model to a plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal.analysis.workarounds.summing import inexact_sums, with_exact_sums
from shoal.ir.graph import Graph, Node, NoKernel, require
from shoal.ir.regions import CompiledRegion, OrtRegion, Plan
from shoal.ir.steps import Tensor, symbols_in
from shoal.model.graph.view import OnnxGraph, read_from_outside
from shoal.operators.spatial.exact_resize import with_exact_resizes
from shoal.plan.partition import partition, summarise
from shoal.plan.rounding import discerned_products, mark_rounding
from shoal.plan.scheduling.rows import leading_symbol
from shoal.plan.scheduling.schedule import schedule
from shoal.plan.survey import Survey

# Keeps some bytes for the plan, and returns the name to find them by.
Store = Callable[[memoryview], str]

_MOST_PROTOBUF_BYTES = 2**31 - 2**24


def make_plan(model: onnx.ModelProto, store: Store) -> Plan:
    """The model must be valid, with its functions inlined and its external data read."""
    try:
        require(not model.graph.sparse_initializer, "the model has sparse weights")
        graph = OnnxGraph(model).pruned()
        require(all(name in graph.producer for name in graph.outputs), "an output is not computed")
        return _Planner(*partition(graph), store).plan()
    except NoKernel as reason:
        return Plan((), (), (str(reason),))


class _Planner:
    def __init__(self, survey: Survey, stages: Sequence[int], store: Store) -> None:
        self._survey, self._graph, self._store = survey, survey.graph, store
        self._discerned = discerned_products(survey.graph)
        self._members: dict[int, list[int]] = {}
        for i in sorted(set(range(len(stages))) - survey.folded, key=lambda i: (stages[i], i)):
            self._members.setdefault(stages[i], []).append(i)
        for stage, members in self._members.items():
            if stage % 2 == 0:
                members[:] = self._with_size_arithmetic(members)
        self._reads = {stage: read_from_outside(self._protos(stage)) for stage in self._members}

    def plan(self) -> Plan:
        expected = self._survey.expected
        inputs = tuple(expected[v.name] for v in self._graph.inputs if v.name in expected)
        wanted = {*self._graph.outputs, *expected}
        for stage, names in self._reads.items():
            wanted |= {name for name in names if stage % 2 == 0 or not self._is_constant(name)}
        bound = set(symbols_in(inputs))
        regions: list[CompiledRegion | OrtRegion] = []
        for stage, members in self._members.items():
            own = (i for i in members if i not in self._survey.folded)
            outputs = [name for i in own for name in self._graph.nodes[i].outputs if name in wanted]
            if stage % 2 == 0:
                regions.append(region := self._ort_region(stage, outputs))
                bound |= set(symbols_in(region.expected))
            elif outputs:  # Otherwise only their shapes were needed.
                regions.append(self._compiled_region(stage, outputs, bound))
        compiled = [region for region in regions if isinstance(region, CompiledRegion)]
        require(compiled, summarise(self._survey))
        checked = {guard for region in compiled for guard in region.guards}
        # Sizes folded into ONNX Runtime's regions need their guards too, and it checks none.
        require(checked.issuperset(self._survey.g.guards.values()), "a size cannot be checked")
        if len(regions) == 1 and compiled[0].batch != leading_symbol(inputs):
            # An input of which only the shape is read is no edge of the region.
            regions = [replace(compiled[0], batch=None)]
        notes = (summarise(self._survey),) * bool(self._survey.foreign)
        return Plan(inputs, tuple(regions), notes, self._survey.is_quantised)

    def _compiled_region(
        self, stage: int, outputs: Sequence[str], bound: set[str]
    ) -> CompiledRegion:
        g, members = Graph(), self._members[stage]
        # Sizes folded in the survey are right only under its guards.
        guards = self._survey.g.guards.items()
        g.guards = {key: guard for key, guard in guards if bound.issuperset(symbols_in(guard))}
        values: dict[str, Node] = {}
        inputs = []
        for name in self._reads[stage]:
            x = self._survey.values[name]
            if self._is_constant(name):
                values[name] = x if "quantised" in x.attributes else g.const(x.known(), x.dtype)
            else:
                values[name] = g.node("input", (), x.shape, x.dtype, name=name)
                inputs.append(Tensor(name, x.dtype, x.shape))
        for i in members:
            arguments = [values[name] if name else None for name in self._graph.nodes[i].inputs]
            for name, node in self._survey.lowering.lower(
                g, self._graph.nodes[i], arguments
            ).items():
                require(node.shape == self._survey.values[name].shape, "a shape is in doubt")
                node.origins.add(i)
                values[name] = node
        return schedule(
            g,
            inputs,
            mark_rounding(g, {name: values[name] for name in outputs}, self._discerned),
            lambda array: self._store(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data),
            partial(self._nodes_of_steps, members),
        )

    def _nodes_of_steps(
        self, members: Sequence[int], origins: Sequence[frozenset[int]]
    ) -> list[tuple[str, ...]]:
        """A node that a pattern or a view absorbed goes with the first step that uses it."""
        home = {i: step for step, nodes in reversed(list(enumerate(origins))) for i in nodes}
        first_use: dict[int, int] = {}
        for i in reversed(members):
            home.setdefault(i, first_use.get(i, len(origins) - 1))
            for name in self._graph.nodes[i].reads:
                source = self._graph.producer.get(name, -1)
                first_use[source] = min(home[i], first_use.get(source, home[i]))
        labels: list[list[str]] = [[] for _ in origins]
        for i in members:
            labels[home[i]].append(self._graph.nodes[i].label)
        return [tuple(names) for names in labels]

    def _ort_region(self, stage: int, outputs: Sequence[str]) -> OrtRegion:
        reads = self._reads[stage]
        inputs = {name: self._edge(name) for name in reads if not self._is_constant(name)}
        model = self._graph.cut(self._protos(stage), inputs, outputs, f"stage {stage}")
        for name in reads:
            if name not in inputs and name not in self._graph.weights:
                array = np.asarray(self._survey.values[name].known())
                model.graph.initializer.append(numpy_helper.from_array(array, name))
        size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
        require(size < _MOST_PROTOBUF_BYTES, "the nodes without kernels have over 2 GiB of weights")
        model = with_exact_resizes(with_exact_sums(model, self._inexact_sums))
        expected = self._survey.expected
        return OrtRegion(
            tuple(inputs),
            tuple(outputs),
            tuple(expected[name] for name in outputs if name in expected),
            tuple(self._graph.nodes[i].label for i in self._members[stage]),
            self._store(memoryview(model.SerializeToString())),
        )

    @cached_property
    def _inexact_sums(self) -> set[str]:
        return inexact_sums(self._graph.model)

    def _edge(self, name: str) -> onnx.TypeProto:
        """A tensor's type and rank. ONNX Runtime would optimise on sizes that are only guesses."""
        kind = self._survey.type_of(name)
        tensor = kind.tensor_type if kind is not None else onnx.TypeProto.Tensor()
        require(tensor.elem_type, f"the type of {name!r} is unknown, or no tensor")
        shape = [None] * len(tensor.shape.dim) if tensor.HasField("shape") else None
        return helper.make_tensor_type_proto(tensor.elem_type, shape)

    def _with_size_arithmetic(self, members: Sequence[int]) -> list[int]:
        """Add the folded nodes whose symbolic results these need, for ONNX Runtime to repeat."""
        found, waiting = set(members), list(members)
        while waiting:
            for name in self._graph.nodes[waiting.pop()].reads:
                i = self._graph.producer.get(name, -1)
                is_new = i in self._survey.folded and i not in found
                if is_new and np.asarray(self._survey.values[name].known()).dtype == object:
                    found.add(i)
                    waiting.append(i)
        return sorted(found)

    def _protos(self, stage: int) -> list[onnx.NodeProto]:
        return [self._graph.nodes[i].proto for i in self._members[stage]]

    def _is_constant(self, name: str) -> bool:
        return name in self._graph.weights or self._graph.producer.get(name) in self._survey.folded
