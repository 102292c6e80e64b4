"""Divides a model into as few stages as possible: even ones on ONNX Runtime, odd ones compiled."""

import math
from collections.abc import Collection

from shoal import operators
from shoal.ir.graph import require
from shoal.model.graph.view import OnnxGraph
from shoal.operators.registry import Trait
from shoal.plan.survey import Lowering, Survey

_MOST_ROUNDS = 4
# Up to this many, a kernel or a handover for each costs too little to matter.
_FEW_TENSORS = 16


def partition(graph: OnnxGraph) -> tuple[Survey, list[int]]:
    """The survey, and each node's stage. Raises `NoKernel` if compiling part would not pay."""
    lowering = Lowering(graph.opsets)
    survey = Survey(graph, lowering, (), {})
    _require_gain(survey, ())
    # Exporters leave each input's batch unnamed. Under one name, what is done to each is alike.
    same, joining = survey.equal_batches(), _before_many_crossings(survey)
    same, declined = same if len(same) > _FEW_TENSORS else {}, set(joining)
    for attempt in range(_MOST_ROUNDS):
        if attempt or same or declined:
            survey = Survey(graph, lowering, declined, same)
            _require_gain(survey, joining)
        stages = _stages(survey)
        paying = {stages[i] for i in _heavy(survey)}
        idle = {i for i in _own(survey) if stages[i] not in paying}
        if not (idle and survey.foreign):
            break
        declined |= idle
    return survey, stages


def _require_gain(survey: Survey, uncounted: Collection[int]) -> None:
    """Leaving ONNX Runtime breaks up its fusions and layouts, which only heavy work repays."""
    if survey.foreign:
        parts = _heavy(survey), survey.foreign.keys() - uncounted
        ours, theirs = (sum(_weights(survey, i) for i in part) for part in parts)
        require(ours > theirs, summarise(survey))


def _own(survey: Survey) -> set[int]:
    return set(range(len(survey.graph.nodes))) - survey.foreign.keys() - survey.folded


def _heavy(survey: Survey) -> list[int]:
    return [i for i in _own(survey) if operators.has(survey.graph.nodes[i], Trait.HEAVY)]


def summarise(survey: Survey) -> str:
    """Which operators stay on ONNX Runtime, and why."""
    operators: dict[str, dict[str, None]] = {}
    for i, reason in survey.foreign.items():
        operators.setdefault(reason, {})[survey.graph.nodes[i].op_type] = None
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in operators.items())


def _before_many_crossings(survey: Survey) -> set[int]:
    """Where kernels would read many tensors from ONNX Runtime, the light nodes that join them.

    Each costs more to hand over than a column's arithmetic does, so these are better left there.
    """
    graph, early, crossing = survey.graph, set[int](), set[str]()
    for i, node in enumerate(graph.nodes):
        sources = {name: graph.producer[name] for name in node.reads if name in graph.producer}
        if not operators.has(node, Trait.HEAVY) and early.issuperset(sources.values()):
            early.add(i)
            if i not in survey.foreign and i not in survey.folded:
                crossing |= {name for name, j in sources.items() if j in survey.foreign}
    return early & _own(survey) if len(crossing) > _FEW_TENSORS else set()


def _stages(survey: Survey) -> list[int]:
    graph = survey.graph
    stages: list[int] = []
    for i, node in enumerate(graph.nodes):
        stage = max(
            (stages[graph.producer[x]] for x in node.reads if x in graph.producer), default=0
        )
        if i not in survey.folded and stage % 2 == (i in survey.foreign):
            stage += 1
        stages.append(stage)
    return stages


def _weights(survey: Survey, i: int) -> int:
    """How many constant numbers a node reads, counting those in its attributes by their bytes."""
    graph = survey.graph
    total = graph.nodes[i].proto.ByteSize() // 4
    for name in graph.nodes[i].reads:
        if name in graph.weights:
            total += math.prod(graph.weights[name].dims)
        elif name in survey.values and (array := survey.values[name].array) is not None:
            total += array.size
    return total
