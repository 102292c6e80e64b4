"""Follows the rows, or the tokens, from the inputs to the outputs in one pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

import onnx

from shoal import operators
from shoal.base.sizes import Dim, divide, symbols_of
from shoal.model.graph.view import OnnxNode
from shoal.model.rows.flow import Flow, Operand, Track
from shoal.model.rows.graph import FlatGraph, NoRule, is_comparable
from shoal.model.rows.outline import Unproven
from shoal.model.rows.ramps import Ramps
from shoal.model.rows.rules import OutputSite
from shoal.operators.registry import Trait

_STANDARD = ("", "ai.onnx.ml")
# What a rule runs into on a node that is not valid.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError)

Tracks = frozenset[Track]


def describe(graph: FlatGraph) -> tuple[dict[str, Flow], Ramps]:
    """The flow of every value that a node makes, in the graph's order."""
    flows: dict[str, Flow] = {}
    ramps = Ramps(graph)
    for node in graph.nodes:
        read, rule = None, operators.of(node.proto).rows
        for place, output in enumerate(node.outputs):
            if not output:
                continue
            try:
                if rule is None:
                    raise NoRule("is of an operator for which there is no rule")
                flow = rule(OutputSite(node, place, flows, ramps))
                ramps.learn(flow)
            except (NoRule, *_MALFORMED) as error:
                why = str(error) if isinstance(error, NoRule) else "is not valid"
                read = read or [Operand(name) for name in node.reads]
                flow = Flow(node, output, graph.shape(output) or (), read, obstacle=why)
            flows[output] = flow
    return flows, ramps


class Follower(ABC):
    """Gives each value either its tracks, or the reason why it has none that can be trusted.

    A value with no tracks depends on neither the contents nor the size of what is followed. A
    value with tracks has a shape that depends on that size only there.
    """

    # Such as "the size of the batch".
    measure: str

    def __init__(self, graph: FlatGraph, flows: dict[str, Flow], extent: Dim) -> None:
        self.graph, self.flows, self.extent = graph, flows, extent
        self.tracks: dict[str, Tracks] = dict.fromkeys(graph.sources, Tracks())
        self.reasons: dict[str, str] = {}

    def follow(self, inputs: Iterable[str], axis: int) -> None:
        for name in inputs:
            self.tracks[name] = Tracks([Track(axis)])
        for name in self.graph.sources:
            if self._untracked_axes(self.graph.shape(name) or (), self.tracks[name]):
                self.reasons[name] = f"another axis of the input {name!r} has {self.measure}"
        for name, flow in self.flows.items():
            try:
                self.tracks[name] = self._step(flow)
            except Unproven as reason:
                self.reasons[name] = str(reason)
            except _MALFORMED:
                self.reasons[name] = f"{flow.node} is not valid"

    def reason(self, name: str) -> str | None:
        if name in self.tracks or name in self.reasons:
            return self.reasons.get(name)
        return f"no earlier node makes {name!r}"

    @abstractmethod
    def carry(self, flow: Flow) -> Tracks:
        """The output's tracks that come from its operands."""

    @abstractmethod
    def admit(self, flow: Flow, tracks: Tracks) -> None:
        """Raise `Unproven` unless the output may have these tracks."""

    def _step(self, flow: Flow) -> Tracks:
        node, contents = flow.node, self.graph.contents(flow.output)
        if contents is not None and not any(map(self._varies, contents)):
            return Tracks()
        for operand in flow.operands:
            if reason := self.reason(operand.name):
                raise Unproven(reason)
        for before, after in flow.invariants:
            if reason := self.reason(before) or self.reason(after):
                raise Unproven(reason)
            if self.tracks[before] != self.tracks[after]:
                raise Unproven(f"{node} carries a value whose axes change their meaning")
        loose = [name for name in flow.sizes if self.reason(name) or self.tracks[name]]
        if not loose and not any(self.tracks[operand.name] for operand in flow.operands):
            if flow.obstacle and not all(map(_is_repeatable, node.with_nested())):
                raise Unproven(f"{node} may give another result each time")
            return Tracks()
        if operators.has(node.proto, Trait.MEASURES):
            return self._measured(flow)
        if flow.obstacle:
            raise Unproven(f"{node} {flow.obstacle}")
        if loose and not all(map(is_comparable, flow.shape)):
            raise Unproven(f"{node} gives a shape that may depend on {self.measure}")
        tracks = self.carry(flow)
        for axis in self._untracked_axes(flow.shape, tracks):
            rest = divide(flow.shape[axis], self.extent)
            is_free = all(track.axis != axis for track in tracks)
            fresh = is_free and flow.maps_along(Track(axis), self.extent)
            if not fresh or rest is None or self._varies(rest):
                raise Unproven(f"{node} gives a shape that depends on {self.measure}")
            tracks |= {Track(axis)}
        self.admit(flow, tracks)
        return tracks

    def _measured(self, flow: Flow) -> Tracks:
        node = flow.node
        axes = range(len(self.graph.shape(node.inputs[0]) or ()))
        measured = axes[node.get("start", 0) : node.get("end")]
        is_fixed = isinstance(self.extent, int)
        if not is_fixed and any(t.axis in measured for t in self.tracks[node.inputs[0]]):
            raise Unproven(f"{node} brings {self.measure} into the result")
        return Tracks()

    def _untracked_axes(self, shape: Iterable[Dim], tracks: Tracks) -> list[int]:
        """The axes that grow with the extent by more than their tracks explain."""
        rests: list[Dim | None] = list(shape)
        for track in tracks:
            rest = rests[track.axis]
            rests[track.axis] = None if rest is None else divide(rest, self.extent)
        return [axis for axis, n in enumerate(rests) if n is None or self._varies(n)]

    def _varies(self, size: Dim) -> bool:
        """Whether a size changes with the extent."""
        return not symbols_of(size).isdisjoint(symbols_of(self.extent))


def _is_repeatable(node: OnnxNode) -> bool:
    known = node.domain in _STANDARD and onnx.defs.has(node.op_type, node.domain)
    has_rule = bool(node.domain and operators.of(node).rows)
    return (known or has_rule) and not operators.has(node, Trait.RANDOM)
