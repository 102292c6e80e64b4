"""Turns the graph that takes a past and gives a present into a region whose cache is state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from shoal.base.sizes import Dim, greatest, least, symbols_of
from shoal.ir.graph import Graph, Node, replaced, require
from shoal.ir.parts import symbols_in
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Tensor
from shoal.ir.walks import in_order, rewrite
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.reading.tensors import MappedData
from shoal.plan import control
from shoal.plan.decoding.ranges import RangeByToken
from shoal.plan.partition import partition, summarise
from shoal.plan.planner import Store, keep
from shoal.plan.rounding import discerned_products, mark_rounding
from shoal.plan.scheduling.schedule import schedule
from shoal.plan.survey import Setting, Survey


class Lowered:
    """A whole model as primitives, over the nodes that are `given` for its inputs.

    `tokens` is how many new ones they bring. Raises `NoKernel` if any part of what is asked of it
    has no primitives.
    """

    def __init__(
        self, model: onnx.ModelProto, external: MappedData, given: Mapping[str, Node], tokens: Dim
    ) -> None:
        graph = OnnxGraph(model).pruned()
        survey = Survey(Setting(graph, RangeByToken(graph, external, tokens), parameters=given))
        survey.run(_host)
        self._survey, self._given, self._external, self.g = survey, given, external, survey.g
        for name, i in survey.producer.items():
            if name in survey.values:
                survey.values[name].origins.add(i)

    def output(self, name: str) -> Node:
        survey = self._survey
        require(name in survey.values and name not in survey.guesses.types, self._lacks())
        return survey.values[name]

    def region(self, outputs: Mapping[str, Node], store: Store) -> CompiledRegion:
        survey, nodes = self._survey, in_order(outputs.values())
        sources = [x for x in nodes if x.op == "input"]
        inputs = [Tensor(x.attributes["name"], x.dtype, x.shape) for x in sources]
        require(all(tensor.name in self._given for tensor in inputs), self._lacks())
        require(all(x.op != "random" for x in nodes), "it draws random numbers")

        def kept(array: NDArray[Any]) -> str:
            self._external.release()  # So only one matrix at a time is in memory.
            return keep(array, store)

        region = schedule(
            self.g,
            inputs,
            mark_rounding(self.g, outputs, discerned_products(survey.nodes, set())),
            kept,
            lambda steps: [tuple(survey.nodes[i].label for i in sorted(x)) for x in steps],
        )
        known = {name for x in self._given.values() for name in _symbols_under(x)}
        known |= {name for x in outputs.values() for name in symbols_in(x.shape)}
        require(known.issuperset(symbols_in((region.operations, region.guards))), self._lacks())
        return replace(region, batch=None)

    def _lacks(self) -> str:
        return summarise([self._survey]) or "its sizes or its branches depend on the data"


def _host(survey: Survey, node: OnnxNode) -> bool:
    """Tables that an If picks by the sequence's length lie end to end, and it picks a place."""
    test = node.op == "If" and control.as_comparison(survey.value(node.inputs[0]), node.label)
    if not test:
        return control.host(survey, node, partition)
    g, reason = survey.g, f"a branch on whether {test}"
    require(test.relation == "<=", reason)
    holds = least(1, greatest(0, test.right - test.left + 1))
    branches = node.graphs["else_branch"], node.graphs["then_branch"]
    for i, name in enumerate(node.outputs):
        tensors = [x.value(x.outputs[i]).tensor for x in branches]
        tables = [survey.setting.lowering.array(x) for x in tensors if x and x.dims]
        require(len(tables) == 2 and tables[0].shape[1:] == tables[1].shape[1:], reason)
        first, second = map(len, tables)
        both = g.const(np.concatenate(tables))
        survey.values[name] = g.slice(both, 0, holds * first, first + holds * (second - first))
    survey.add(node)
    return True


def _symbols_under(node: Node) -> set[str]:
    return {name for x in in_order([node]) for dim in x.shape for name in symbols_of(dim)}


def past_in(g: Graph, tensor: Tensor, axis: int, length: Dim) -> Node:
    """The first entries of an input that has room for more."""
    state = g.node("input", (), tensor.shape, tensor.dtype, name=tensor.name)
    return g.slice(state, axis, 0, length)


def unrounded(x: Node) -> Node:
    """The float32 that it was before any conversions to float16 and back, if it was one."""
    source = x
    while source.op in ("cast", "halve") and source.inputs[0].dtype in ("float16", "float32"):
        source = source.inputs[0]
    return source if source.dtype == "float32" and x.dtype in ("float16", "float32") else x


def grown_in_place(g: Graph, logits: Node, cache: Sequence[tuple[Node, Node]]) -> Node:
    """With each present, which must be a concat of its past and more, written behind that past.

    The pasts are from `past_in`. Whatever is read in place is not rounded to float16 on the way,
    which would take a copy of it in every step.
    """
    cache = [(unrounded(past), unrounded(present)) for past, present in cache]
    presents = {present for _, present in cache}
    for past, present in cache:
        is_longer = present.op == "concat" and [*map(unrounded, present.inputs[:-1])] == [past]
        require(
            is_longer and present.attributes["axis"] == past.attributes["axis"],
            "its cache does not just grow",
        )
    written: set[Node] = set()

    def visit(old: Node, inputs: list[Node]) -> Node:
        if old in presents:
            written.add(old)
            state, axis = unrounded(inputs[0]).inputs[0], old.attributes["axis"]
            assert old.shape == replaced(state.shape, axis, old.shape[axis])
            return g.node("append", [state, inputs[1]], old.shape, old.dtype, axis=axis)
        new = g.rebuild(old, inputs)
        is_in_place = new.dtype == "float32" and unrounded(new).op in ("input", "append")
        return unrounded(new) if is_in_place else new

    [logits] = rewrite([logits], visit)
    require(written == presents, "a part of its cache is not read")
    # Tokens of one sequence that share a step see each other only once they have been written.
    states = {past.inputs[0] for past, _ in cache}
    readers = (x for x in in_order([logits]) if not states.isdisjoint(x.inputs))
    require(all(x.op == "append" for x in readers), "it reads its past apart from its present")
    return logits
