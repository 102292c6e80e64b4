"""Surveys a graph until it is settled which nodes get kernels, and which would not repay them."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from shoal import operators
from shoal.base.sizes import Dim, name_of
from shoal.ir.graph import NoKernel, require
from shoal.ir.regions import Loop
from shoal.model.graph.view import OnnxNode
from shoal.operators.registry import ML, Trait
from shoal.plan import control
from shoal.plan.stages import grouped, stage_numbers, stages
from shoal.plan.survey import Hosted, Key, Setting, Survey

_MOST_ROUNDS = 4
# Up to this many, a kernel or a handover for each costs too little to matter.
_FEW_TENSORS = 16
# Reading this many weights takes far longer than starting a region from Python does.
_WEIGHTS_PER_REGION = 1 << 20


def partition(setting: Setting) -> Survey:
    """The final survey. Raises `NoKernel` if compiling part of a model would not pay."""
    try:
        return _settled(setting)
    except control.NeedsVersions as question:
        return _in_versions(setting, question)


def summarise(surveys: Iterable[Survey]) -> str:
    """Which operators stay on ONNX Runtime, and why."""
    reasons: dict[str, dict[str, None]] = {}
    for each in surveys:
        for i, reason in each.foreign.items():
            reasons.setdefault(reason, {})[each.nodes[i].op_type] = None
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in reasons.items())


def _settled(setting: Setting) -> Survey:
    def surveyed(declined: set[Key], spared: set[Key], same: dict[str, Dim]) -> Survey:
        survey = Survey(setting, declined, same).run(_host)
        if not setting.outer:
            _require_gain(list(survey.with_nested()), spared)
        return survey

    survey = surveyed(set(), set(), {})
    # Exporters leave each input's batch unnamed. Under one name, what is done to each is alike.
    same = {} if setting.outer else _equal_batches(survey)
    joining = _keys(survey, _before_many_crossings(survey))
    has_columns = len(same) > _FEW_TENSORS or any(node.domain == ML for node in survey.nodes)
    same, declined = same if has_columns else {}, set(joining)
    for attempt in range(_MOST_ROUNDS):
        if attempt or same or declined:
            survey = surveyed(declined, joining, same)
        if not (idle := _keys(survey, _idle(survey))):
            break
        declined |= idle
    return survey


def _in_versions(setting: Setting, question: control.NeedsVersions) -> Survey:
    """Exporters guard a Squeeze with an If, though what follows makes sense for only one answer.

    So a version that alone leaves some node without a kernel is dropped, with the feeds it serves.
    """
    versions, failure = [], None
    for answer in (question.test, question.test.opposite()):
        try:
            versions.append(partition(replace(setting, assumed=(*setting.assumed, answer))))
        except NoKernel as reason:
            failure = reason
    if failure:
        if not versions:
            raise failure
        return versions[0]
    yes, no = versions
    if _spoils(yes, no) != _spoils(no, yes):
        return no if _spoils(yes, no) else yes
    return control.between(setting, question, versions)


def _spoils(version: Survey, other: Survey) -> bool:
    """Whether it leaves to ONNX Runtime a node that the other version does not."""

    def foreign(survey: Survey) -> set[Key]:
        return {key for each in survey.with_nested() for key in _keys(each, each.foreign)}

    shared = {tuple(node.outputs) for each in other.with_nested() for node in each.nodes}
    return not shared.isdisjoint(foreign(version) - foreign(other))


def _host(survey: Survey, node: OnnxNode) -> bool:
    """An If or a Loop stays whole on ONNX Runtime, unless its kernels repay its regions."""
    if node.graphs:
        survey.setting.lowering.count_visit(node)
    count = len(survey.nodes)
    is_taken = control.host(survey, node, partition)
    if hosted := survey.hosted.get(count):
        _require_gain(list(_nested(hosted)), ())
        if isinstance(hosted.region, Loop) and not hosted.region.is_steady:
            regions = sum(len(stages(each)) for each in _nested(hosted))
            work = sum(_weights(each, i) for each in _nested(hosted) for i in _heavy(each))
            require(work >= regions * _WEIGHTS_PER_REGION, "too little work in each turn")
    return is_taken


def _require_gain(surveys: list[Survey], spared: Collection[Key]) -> None:
    """Leaving ONNX Runtime breaks up its fusions and layouts, which only heavy work repays."""
    if any(each.foreign for each in surveys):
        ours = sum(_weights(each, i) for each in surveys for i in _heavy(each))
        foreign = ((each, i) for each in surveys for i in each.foreign)
        theirs = sum(_weights(x, i) for x, i in foreign if tuple(x.nodes[i].outputs) not in spared)
        require(ours > theirs, summarise(surveys))


def _nested(hosted: Hosted) -> Iterator[Survey]:
    return (each for body in hosted.bodies for each in body.with_nested())


def _keys(survey: Survey, members: Collection[int]) -> set[Key]:
    return {tuple(survey.nodes[i].outputs) for i in members}


def _own(survey: Survey) -> set[int]:
    others = survey.foreign.keys() | survey.hosted.keys() | survey.folded
    return set(range(len(survey.nodes))) - others


def _heavy(survey: Survey) -> list[int]:
    return [i for i in _own(survey) if operators.has(survey.nodes[i], Trait.HEAVY)]


def _idle(survey: Survey) -> set[int]:
    """The nodes of light stages that lie next to one of ONNX Runtime's, or to another such."""
    if not survey.foreign:
        return set()
    paying, idle = set(_heavy(survey)), set[int]()
    for i, hosted in survey.hosted.items():
        if isinstance(hosted.region, Loop) or any(map(_heavy, _nested(hosted))):
            paying.add(i)
    unfolded = set(range(len(survey.nodes))) - survey.folded
    by_stage = grouped(unfolded, stage_numbers(survey))
    for is_light, run in groupby(by_stage.values(), paying.isdisjoint):
        members = {i for stage in run for i in stage}
        if is_light and not members.isdisjoint(survey.foreign):
            idle |= members - survey.foreign.keys()
    return idle


def _equal_batches(survey: Survey) -> dict[str, Dim]:
    """One symbol for the inputs' first axes that are assumed equal, by their own symbols."""
    groups = {dim: [dim] for x in survey.given() for dim in x.shape[:1] if name_of(dim)}
    for left, relation, right in survey.g.guards:
        if relation == "==" and left in groups and right in groups:
            small, large = sorted((groups[right], groups[left]), key=len)
            if small is not large:
                large += small
                groups |= dict.fromkeys(small, large)
    return {str(dim): group[0] for dim, group in groups.items() if dim != group[0]}


def _before_many_crossings(survey: Survey) -> set[int]:
    """Where kernels would read many tensors from ONNX Runtime, the light nodes that join them.

    Each costs more to hand over than a column's arithmetic does, so these are better left there.
    """
    early, crossing = set[int](), set[str]()
    for i, node in enumerate(survey.nodes):
        sources = {name: survey.producer[name] for name in node.reads if name in survey.producer}
        is_light = not (operators.has(node, Trait.HEAVY) or i in survey.hosted)
        if is_light and early.issuperset(sources.values()):
            early.add(i)
            if i not in survey.foreign and i not in survey.folded:
                crossing |= {name for name, j in sources.items() if j in survey.foreign}
    return early & _own(survey) if len(crossing) > _FEW_TENSORS else set()


def _weights(survey: Survey, i: int) -> int:
    """How many constant numbers a node reads, counting those in its attributes by their bytes."""
    total = survey.nodes[i].proto.ByteSize() // 4
    for name in survey.nodes[i].reads:
        if name in survey.weights:
            total += math.prod(survey.weights[name].dims)
        elif name in survey.values and (array := survey.values[name].array) is not None:
            total += array.size
    return total
