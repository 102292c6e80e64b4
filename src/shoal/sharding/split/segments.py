"""Cuts a member's graph between its exchanges into ordinary models.

Each exchange comes as early as it can, and each node as late as it can. Then few values outlive a
segment, and a bias, a residual and a norm stay together where a kernel can fuse them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx
from onnx import helper

from shoal.base.cache import digest
from shoal.base.sizes import Size, terms_of
from shoal.model import types
from shoal.model.inference.dimensions import published
from shoal.model.reading import tensors
from shoal.model.reading.limits import FILE_BYTES
from shoal.model.reading.skeleton import LARGE_BYTES
from shoal.sharding.split.member_graph import MemberGraph, MemberNode
from shoal.sharding.split.program import Exchange, Intake, Segment

# What a segment's nodes may need beside its weights.
_MOST_WEIGHT_BYTES = FILE_BYTES - (16 << 20)


@dataclass
class _Draft:
    """A segment's graph, which lacks the data of the `weights`."""

    graph: onnx.GraphProto
    weights: list[str] = field(default_factory=list)
    intakes: list[Intake] = field(default_factory=list)


class Segments:
    def __init__(self, own: MemberGraph) -> None:
        self._own, self._graph = own, own.unsplit
        self._drafts: dict[int, _Draft] = {}
        self._declared = {value.name: value for value in self._graph.model.graph.output}
        exchanges, self._stages = _subdivide(own, *_schedule(own.steps, self._graph.outputs))
        self.steps: list[Segment | Exchange] = []
        wanted, last = set(self._graph.outputs), len(exchanges) - 1
        for stage in reversed(range(len(exchanges))):
            mine = [x for x in exchanges[stage] if x.kind != "send" or x.root == own.rank]
            results = [x.source for x in mine] + (self._graph.outputs if stage == last else [])
            wanted.update(results)
            outputs = sorted(name for name in wanted if self._stages.get(name) == stage)
            outputs += [name for name in dict.fromkeys(results) if own.is_repeated(name)]
            self.steps += reversed(exchanges[stage])
            if outputs:
                self.steps.append(segment := self._segment(stage, outputs))
                wanted.update(intake.value for intake in segment.inputs)
        self.steps.reverse()

    def model(self, number: int) -> bytes:
        draft, own, whole = self._drafts[number], self._own, self._graph.model
        model = onnx.ModelProto(
            ir_version=whole.ir_version, opset_import=whole.opset_import, graph=draft.graph
        )
        for name in draft.weights:
            weight, cut = own.weights[name]
            stored, tensor = self._graph.weights[weight], model.graph.initializer.add()
            if cut or tensors.is_external(stored):
                tensor.name, tensor.data_type = name, stored.data_type
                tensor.dims.extend(own.fact(name).shape or ())
                tensor.raw_data = self._graph.weight(weight, cut, own.rank)
            else:
                tensor.CopyFrom(stored)
        return bytes(model.SerializeToString())

    def _segment(self, stage: int, outputs: Sequence[str]) -> Segment:
        own = self._own
        draft = self._drafts[stage] = _Draft(onnx.GraphProto(name=f"segment {stage}"))
        seen: set[str] = set()
        # A node is added once all that it reads has been.
        stack: list[str | onnx.NodeProto] = [*reversed(outputs)]
        while stack:
            name = stack.pop()
            if not isinstance(name, str):
                draft.graph.node.append(name)
                continue
            if name in seen:
                continue
            seen.add(name)
            maker = own.makers.get(name)
            if maker and (maker.repeats or self._stages[name] == stage):
                seen.update(maker.makes)
                stack += [maker.proto, *reversed(maker.reads)]
            elif name in own.constants:
                draft.graph.initializer.append(own.constants[name])
            elif name in own.weights:
                draft.weights.append(name)
            else:
                stack += self._take_in(name, draft)
        for name in outputs:
            element = types.element_of(own.fact(name).type)
            bare = helper.make_tensor_value_info(name, element, None)
            draft.graph.output.append(bare if element else self._declared.get(name, bare))
        size = sum(map(own.bytes, draft.weights))
        if size > _MOST_WEIGHT_BYTES:
            raise self._graph.refusal(
                f"one member's part of a layer has {size:,} bytes, past the limit of 2 GiB"
            )
        kind = [
            [node.op_type for node in draft.graph.node],
            [own.fact(name).shape for name in draft.weights],
            [str(value.type) for value in draft.graph.input],
        ]
        return Segment(stage, draft.intakes, list(outputs), size, digest(repr(kind).encode()))

    def _take_in(self, name: str, draft: _Draft) -> list[str | onnx.NodeProto]:
        """Declare an input. Returns what else has to be added for it."""
        graph, fact = self._graph, self._own.fact(name)
        if name in graph.fed:
            draft.graph.input.append(graph.fed[name])
            draft.intakes.append(Intake(name, name))
            return []
        if not (element := types.element_of(fact.type)):
            kind = fact.type or "of unknown type"
            raise graph.refusal(f"{name!r} is {kind}, but only tensors can outlast an exchange")
        shape = fact.shape
        factors = [_factors(size) if graph.is_polynomial(size) else None for size in shape or ()]
        if shape is None or not all(factors) or sum(len(x or ()) for x in factors) == len(shape):
            dims = None if shape is None else [_dimension(size) for size in shape]
            draft.graph.input.append(helper.make_tensor_value_info(name, element, dims))
            draft.intakes.append(Intake(name, name))
            return []
        # The planner cannot see that a size called "batch*length" is a product, unless it is shown.
        intake = Intake(f"{name}#unfolded", name, [x for each in factors for x in each or ()])
        draft.graph.input.append(helper.make_tensor_value_info(intake.name, element, intake.sizes))
        draft.intakes.append(intake)
        folded = self._own.vector(shape)
        return [helper.make_node("Reshape", [intake.name, folded], [name]), folded]


def _schedule(
    steps: Sequence[MemberNode | Exchange], outputs: Sequence[str]
) -> tuple[list[list[Exchange]], dict[str, int]]:
    """The exchanges that follow each stage, and the stage of each value that is made just once."""
    earliest: dict[str, int] = {}
    for step in steps:
        if isinstance(step, Exchange):
            earliest[step.target] = earliest.get(step.source, 0) + 1
        else:
            stage = max((earliest.get(name, 0) for name in step.reads), default=0)
            earliest |= dict.fromkeys(step.makes, stage)
    last = max(earliest.get(name, 0) for name in outputs)
    exchanges: list[list[Exchange]] = [[] for _ in range(last + 1)]
    needed, stages = dict.fromkeys(outputs, last), dict[str, int]()
    for step in reversed(steps):
        if isinstance(step, Exchange):
            if step.target not in needed:
                continue
            stage, reads = earliest[step.target] - 1, [step.source]
            exchanges[stage].insert(0, step)
        elif uses := [needed[name] for name in step.makes if name in needed]:
            stage, reads = min(uses), step.reads
            stages |= {} if step.repeats else dict.fromkeys(step.makes, stage)
        else:
            continue
        for name in reads:
            needed[name] = min(stage, needed.get(name, stage))
    return exchanges, stages


def _subdivide(
    own: MemberGraph, exchanges: list[list[Exchange]], stages: dict[str, int]
) -> tuple[list[list[Exchange]], dict[str, int]]:
    """The same, with a stage that has too many weights as several that no exchange parts."""
    behind = {name: own.bytes(name) for name in own.weights}
    by_stage: list[list[MemberNode]] = [[] for _ in exchanges]
    for node in (step for step in own.steps if isinstance(step, MemberNode)):
        if node.repeats:
            size = max((behind.get(name, 0) for name in node.reads), default=0)
            behind |= dict.fromkeys(node.makes, size)
        elif node.makes[0] in stages:
            by_stage[stages[node.makes[0]]].append(node)
    # From the end, so that what prepares a product stays with it.
    backwards: list[list[Exchange]] = []
    from_end: dict[str, int] = {}
    for following, nodes in zip(exchanges[::-1], by_stage[::-1], strict=True):
        backwards.append(following)
        held = 0
        for node in reversed(nodes):
            size = sum(behind.get(name, 0) for name in node.reads)
            if held + size > own.segment_bytes and min(held, size) >= LARGE_BYTES:
                backwards.append([])
                held = 0
            held += size
            from_end |= dict.fromkeys(node.makes, len(backwards))
    return backwards[::-1], {name: len(backwards) - count for name, count in from_end.items()}


def _factors(size: Size) -> list[int | str] | None:
    (monomial, factor), *others = terms_of(size)
    names = [atom.args[0] for atom in monomial]
    if others or factor < 0:
        return None
    return names if names and factor == 1 else [*names, int(factor)]


def _dimension(size: Size) -> int | str:
    """Equal sizes get equal names. Those that are unknown are numbered anew in every process."""
    return size if isinstance(size, int) else published(size) or repr(size)
