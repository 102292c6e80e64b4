"""From an ONNX model to a plan."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from shoal.analysis.workarounds.aborts import without_aborts
from shoal.analysis.workarounds.summing import inexact_sums, with_exact_sums
from shoal.base.sizes import name_of, symbols_of
from shoal.ir.folding import MAX_SIZES
from shoal.ir.graph import Graph, Node, NoKernel, require, static
from shoal.ir.parts import symbols_in
from shoal.ir.regions import (
    Block,
    Branch,
    CompiledRegion,
    Known,
    Knowns,
    Loop,
    OrtRegion,
    Plan,
    Reading,
    Region,
)
from shoal.ir.steps import Tensor
from shoal.model.graph.view import OnnxGraph
from shoal.model.reading.tensors import ExternalData
from shoal.operators.spatial.exact_resize import with_exact_resizes
from shoal.plan.lowering import Lowering
from shoal.plan.partition import partition, summarise
from shoal.plan.rounding import discerned_products, mark_rounding
from shoal.plan.scheduling.rows import leading_symbol
from shoal.plan.scheduling.schedule import schedule
from shoal.plan.stages import COMPILED, FOREIGN, KINDS, stages
from shoal.plan.survey import Setting, Survey

# Keeps some bytes for the plan, and returns the name to find them by.
Store = Callable[[memoryview], str]

_MOST_PROTOBUF_BYTES = 2**31 - 2**24
_QUANTISED = re.compile("Quantize|QLinear|QGemm|QAttention|Integer|NBits")


def make_plan(model: onnx.ModelProto, store: Store, external: ExternalData | None = None) -> Plan:
    """The model must be valid, with its functions inlined.

    Only weights of its main graph, with whole bytes for each element, may be left `external`.
    """
    try:
        graph = OnnxGraph(model).pruned()
        require(all(name in graph.producer for name in graph.outputs), "an output is not computed")
        return _plan(
            partition(Setting(graph, Lowering(graph, external))), _Table(model, store, external)
        )
    except NoKernel as reason:
        return Plan((), (), (str(reason),))


def keep(array: NDArray[Any], store: Store) -> str:
    return store(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


@dataclass
class _Table:
    """The plan's regions so far, and what all its blocks share."""

    model: onnx.ModelProto
    store: Store
    external: ExternalData | None
    regions: list[Region] = field(default_factory=list)

    def keep(self, array: NDArray[Any]) -> str:
        return keep(array, self.store)

    @cached_property
    def inexact_sums(self) -> set[str]:
        return inexact_sums(self.model)


def _plan(survey: Survey, table: _Table) -> Plan:
    main, regions = _Planner(survey, table, set(), set()).block(), table.regions
    note = summarise(survey.with_nested())
    is_compiled = any(isinstance(region, CompiledRegion) for region in regions)
    require(is_compiled, note or "nothing is left for kernels to compute")
    only = regions[0] if len(regions) == 1 else None
    if isinstance(only, CompiledRegion) and only.batch != leading_symbol(main.inputs):
        # An input of which only the shape is read is no edge of the region.
        regions = [replace(only, batch=None)]
    is_quantised = any(map(_is_quantised, survey.with_nested()))
    return Plan(main.inputs, tuple(regions), (note,) if note else (), is_quantised, main.guards)


def _is_quantised(survey: Survey) -> bool:
    """Quantised weights alone count too, since ONNX Runtime may then round the activations."""
    nodes, values = survey.nodes, survey.values
    computed = (name for i, x in enumerate(nodes) if i not in survey.folded for name in x.outputs)
    has_halves = any(values[x].dtype == "float16" for x in computed if x in values)
    return has_halves or any(_QUANTISED.search(node.op_type) for node in nodes)


class _Planner:
    """Plans one graph, around which the symbols in `bound` have their sizes.

    The outputs that are `discerned` reach a comparison or the like (see `rounding`).
    """

    def __init__(self, survey: Survey, table: _Table, bound: set[str], discerned: set[str]) -> None:
        self._survey, self._table, self._bound = survey, table, set(bound)
        self._discerned_values = discerned
        self._discerned = discerned_products(survey.nodes, discerned)
        self._stages = stages(survey)
        self._own: list[int] = []
        self._wanted = {*survey.outputs, *survey.expected}
        for members in self._stages.values():
            self._wanted.update(x for x in survey.read_by(members) if not survey.is_constant(x))

    def block(self) -> Block:
        survey, inputs = self._survey, self._survey.given()
        self._bind(inputs)
        for stage, members in self._stages.items():
            if stage % KINDS == COMPILED:
                self._add(self._compiled_region(members))
            elif stage % KINDS == FOREIGN:
                self._add(self._ort_region(members, stage))
            else:
                for i in members:
                    self._add_hosted(i)
        regions = (self._table.regions[i] for i in self._own)
        checked = {x for each in regions if isinstance(each, CompiledRegion) for x in each.guards}
        # Sizes that were folded into other regions need their guards too.
        own = (guard for key, guard in survey.g.guards.items() if key not in survey.inherited)
        guards = tuple(guard for guard in own if guard not in checked)
        require(self._bound.issuperset(symbols_in(guards)), "a size cannot be checked")
        return Block(inputs, tuple(self._own), tuple(survey.outputs), guards)

    def _add(self, region: Region) -> int:
        self._own.append(len(self._table.regions))
        self._table.regions.append(region)
        return self._own[-1]

    def _bind(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        for dim in (dim for tensor in tensors for dim in tensor.shape):
            self._bound.update(symbols_of(dim) if name_of(dim) else ())
            require(self._bound >= symbols_of(dim), "a size cannot be checked")
        return tensors

    def _expected(self, outputs: Iterable[str]) -> tuple[Tensor, ...]:
        expected = self._survey.expected
        return self._bind(tuple(expected[name] for name in outputs if name in expected))

    def _outputs(self, members: Sequence[int]) -> list[str]:
        return [x for i in members for x in self._survey.nodes[i].outputs if x in self._wanted]

    def _add_hosted(self, i: int) -> None:
        node, hosted = self._survey.nodes[i], self._survey.hosted[i]
        region = hosted.region
        if not isinstance(region, Branch):
            self._add_knowns(name for name in node.inputs if self._survey.is_constant(name))
        place, blocks = self._add(region), []
        for body in hosted.bodies:
            pairs = zip(body.outputs, node.outputs, strict=False)
            seen = {inner for inner, outer in pairs if outer in self._discerned_values}
            # What a loop carries may reach anything in a later turn.
            seen = set(body.outputs) if isinstance(region, Loop) else seen
            blocks.append(_Planner(body, self._table, self._bound, seen).block())
        if isinstance(region, Branch):
            region = replace(region, then=blocks[0], otherwise=blocks[1])
        elif isinstance(region, Loop):
            outputs = tuple(blocks[0].outputs[each] for each in hosted.places)
            region = replace(region, body=replace(blocks[0], outputs=outputs))
        elif isinstance(region, Reading):
            self._bound.update(region.symbols)
        self._table.regions[place] = replace(region, expected=self._expected(region.outputs))

    def _add_knowns(self, names: Iterable[str]) -> None:
        """A graph's outputs are there already."""
        names = [name for name in dict.fromkeys(names) if name not in self._survey.outputs]
        if names:
            self._add(Knowns((), tuple(names), (), (), tuple(map(self._known, names))))

    def _known(self, name: str) -> Known:
        x = self._survey.value(name)
        array = np.asarray(x.known())
        if array.dtype == object or (array.dtype.kind != "f" and array.size <= MAX_SIZES):
            return Known(x.dtype, static(x.shape), sizes=tuple(array.ravel().tolist()))
        return Known(x.dtype, static(x.shape), digest=self._table.keep(array))

    def _compiled_region(self, members: Sequence[int]) -> CompiledRegion:
        g, survey = Graph(), self._survey
        # Sizes folded in the survey are right only under its guards.
        guards = survey.g.guards.items()
        g.guards = {
            key: guard for key, guard in guards if self._bound.issuperset(symbols_in(guard))
        }
        values: dict[str, Node] = {}
        inputs = []
        for name in survey.read_by(members):
            x = survey.values[name]
            if survey.is_constant(name):
                values[name] = x if "quantised" in x.attributes else g.const(x.known(), x.dtype)
            else:
                values[name] = g.node("input", (), x.shape, x.dtype, name=name)
                inputs.append(Tensor(name, x.dtype, x.shape))
        for i in members:
            arguments = [values[name] if name else None for name in survey.nodes[i].inputs]
            for name, node in survey.setting.lowering.lower(g, survey.nodes[i], arguments).items():
                require(node.shape == survey.values[name].shape, "a shape is in doubt")
                node.origins.add(i)
                values[name] = node
        outputs = {name: values[name] for name in self._outputs(members)}
        return schedule(
            g,
            inputs,
            mark_rounding(g, outputs, self._discerned),
            self._table.keep,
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
            for name in self._survey.nodes[i].reads:
                source = self._survey.producer.get(name, -1)
                first_use[source] = min(home[i], first_use.get(source, home[i]))
        labels: list[list[str]] = [[] for _ in origins]
        for i in members:
            labels[home[i]].append(self._survey.nodes[i].label)
        return [tuple(names) for names in labels]

    def _ort_region(self, members: Sequence[int], stage: int) -> OrtRegion:
        survey, outputs = self._survey, self._outputs(members)
        inputs, constants, sizes = {}, [], []
        for name in survey.read_by(members):
            if not survey.is_constant(name):
                inputs[name] = self._edge(name)
            elif name in survey.weights:
                if name not in survey.graph.weights:
                    constants.append(survey.weights[name])
            elif (array := np.asarray(survey.values[name].known())).dtype != object:
                constants.append(numpy_helper.from_array(array, name))
            else:
                inputs[name] = self._edge(name)
                sizes.append(name)
        self._add_knowns(sizes)
        nodes = [survey.nodes[i] for i in members]
        model = survey.graph.cut([x.proto for x in nodes], inputs, outputs, f"stage {stage}")
        model.graph.initializer.extend(constants)
        if self._table.external:
            self._table.external.embed(model.graph.initializer)
        size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
        require(size < _MOST_PROTOBUF_BYTES, "the nodes without kernels have over 2 GiB of weights")
        sums = self._table.inexact_sums
        sums = sums | {new for new, old in survey.renamed.items() if old in sums}
        model = with_exact_resizes(with_exact_sums(without_aborts(model), sums))
        return OrtRegion(
            tuple(inputs),
            tuple(outputs),
            self._expected(outputs),
            tuple(node.label for node in nodes),
            self._table.store(memoryview(model.SerializeToString())),
        )

    def _edge(self, name: str) -> onnx.TypeProto:
        """A tensor's type and rank. ONNX Runtime would optimise on sizes that are only guesses."""
        kind = self._survey.type_of(name)
        tensor = kind.tensor_type if kind is not None else onnx.TypeProto.Tensor()
        require(tensor.elem_type, f"the type of {name!r} is unknown, or no tensor")
        shape = [None] * len(tensor.shape.dim) if tensor.HasField("shape") else None
        return helper.make_tensor_type_proto(tensor.elem_type, shape)
