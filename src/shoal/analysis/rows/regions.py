"""Bounds on a part of a value, such as "the scores of real queries for padded keys".

Questions are answered on demand, by asking the same of the operands, and each only once.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from shoal import operators
from shoal.analysis.rows import result_bounds
from shoal.analysis.rows.follow import Tracks
from shoal.base.sizes import Dim, Shape
from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import EITHER, NOT_NEGATIVE, ORDINARY, UNIT, ZERO, Bounds, Interval
from shoal.model.rows.flow import Flow, Operand, Track
from shoal.model.rows.graph import FlatGraph
from shoal.model.rows.ramps import Ramp, Ramps
from shoal.operators.control.loops import LOOPS
from shoal.operators.elementwise.logic import SIGN_TESTS
from shoal.operators.registry import Trait

ATTENTIONS = {"Attention", "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"}
_POSITIVE = Interval(1, 1, above=True)


class At(enum.Enum):
    """A set of positions. Padding follows the tokens, of which a row has at least one."""

    PADDING = enum.auto()
    TOKENS = enum.auto()
    FIRST = enum.auto()
    # Any token, but the same one on each track that says so.
    DIAGONAL = enum.auto()


Region = Mapping[Track, At]
Question = tuple[str, Region]
Inquiry = Generator[Sequence[Question], list[Bounds], Bounds]
_Key = tuple[str, frozenset[tuple[Track, At]]]


def witnesses(keys: Track, region: Region) -> list[Region]:
    """Regions with one real key for each place in `region`: the first, and the query's own."""
    queries = [track for track, at in region.items() if at is At.TOKENS]
    own = ({**region, query: At.DIAGONAL, keys: At.DIAGONAL} for query in queries)
    return [{**region, keys: At.FIRST}, *(() if At.DIAGONAL in region.values() else own)]


def has_window(attention: Flow) -> bool:
    """A window may hide the very key that a mask leaves in view."""
    return any(attention.node.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))


class Regions:
    def __init__(
        self,
        graph: FlatGraph,
        flows: Mapping[str, Flow],
        ramps: Ramps,
        tracks: Mapping[str, Tracks],
    ) -> None:
        self._graph, self._flows, self._ramps, self._tracks = graph, flows, ramps, tracks
        self._answers: dict[_Key, Bounds] = {}

    def bounds(self, name: str, region: Region) -> Bounds:
        """Works through a stack of its own, since graphs are deeper than Python's."""
        goal = (name, frozenset(region.items()))
        stack: list[tuple[_Key, Inquiry | None, list[_Key]]] = [(goal, None, [])]
        while stack:
            key, inquiry, asked = stack.pop()
            try:
                if inquiry:
                    questions = inquiry.send([self._answers[each] for each in asked])
                elif key in self._answers:
                    continue
                else:
                    self._answers[key] = None  # What a graph with a cycle gets.
                    inquiry = self._inquire(key[0], dict(key[1]))
                    questions = next(inquiry)
            except StopIteration as done:
                self._answers[key] = b.stored_as(self._graph.element(key[0]), done.value)
                continue
            asked = [(operand, frozenset(part.items())) for operand, part in questions]
            stack += [(key, inquiry, asked), *((each, None, []) for each in asked)]
        return self._answers[goal]

    def within(self, flow: Flow, operand: Operand, region: Region) -> dict[Track, At]:
        """The part of an operand that a region of the output is computed from."""
        found: dict[Track, At] = {}
        for track, at in region.items():
            if track.axis not in flow.ordered or flow.node.op in ATTENTIONS | {"Trilu"}:
                moved = flow.backward(operand, track, self._graph.length)
                found |= {own: at for own in moved if own}
            elif flow.node.op == "Slice" and operand.lanes and self._is_whole(track, flow.shape):
                found[Track(track.axis, longer=True)] = at
        return found

    def _inquire(self, name: str, region: Region) -> Inquiry:
        graph, flow = self._graph, self._flows.get(name)
        places = self._places(region, graph.shape(name) or ())
        if name in graph.masks:
            return EITHER if 1 not in places else ZERO if places[1] is At.PADDING else UNIT
        if (array := graph.array(name)) is not None:
            return b.of_array(_select(array, places))
        if ramp := self._ramps.of(name):
            return _of_ramp(ramp, places)
        if contents := graph.contents(name):
            return b.hull(map(_of_size, contents))
        if flow is None or graph.is_constant(name):
            return ORDINARY
        node = flow.node
        if operators.has(node.proto, Trait.MEASURES):
            return NOT_NEGATIVE
        if flow.obstacle or node.op in LOOPS:
            return None
        if node.op == "ConstantOfShape":
            value = node.get("value")
            return ZERO if value is None else b.of_array(numpy_helper.to_array(value))
        if node.op in SIGN_TESTS and (ramp := self._ramps.difference(flow)):
            return b.sign_test(_of_ramp(ramp, places), SIGN_TESTS[node.op])
        parts = [(operand.name, self.within(flow, operand, region)) for operand in flow.operands]
        if node.op == "Softmax":
            return (yield from self._softmax(flow, region, parts[0][1]))
        if node.op in ATTENTIONS:
            return (yield from self._attention(flow, parts))
        values = yield parts
        if node.op == "Trilu":
            return _triangle(flow, values, places)
        if node.op == "Where" and values[2] is None and self._replaces_nan(flow):
            return b.hull([values[1], EITHER])
        found = result_bounds.result(flow, values)
        if node.op == "ReduceSum" and found == NOT_NEGATIVE:
            # A count of tokens is at least one, and so may be divided by.
            firsts = dict.fromkeys(self._consumed(flow), At.FIRST)
            (first,) = yield [(parts[0][0], {**parts[0][1], **firsts})]
            return b.add(found, first and b.exactly(first.least))
        return found

    def _consumed(self, flow: Flow) -> list[Track]:
        """The tracks of the first operand that do not reach the output."""
        operand = flow.operands[0]
        tracks = self._tracks.get(operand.name, ())
        return [t for t in tracks if not flow.forward(operand, t, self._graph.length)]

    def _softmax(self, flow: Flow, region: Region, lanes: Region) -> Inquiry:
        name, consumed = flow.operands[0].name, self._consumed(flow)
        (whole,) = yield [(name, lanes)]
        if not whole or whole.high == math.inf:
            return None
        if len(consumed) != 1:
            return EITHER if whole.finite else None
        (keys,) = consumed
        padding, *reals = yield [
            (name, part) for part in ({**lanes, keys: At.PADDING}, *witnesses(keys, lanes))
        ]
        if not any(part and part.finite for part in (whole, *reals)):
            return None  # Every score may be minus infinity.
        hidden = region.get(keys) is At.PADDING and any(b.is_far_below(padding, x) for x in reals)
        return ZERO if hidden else EITHER

    def _attention(self, flow: Flow, parts: Sequence[Question]) -> Inquiry:
        values = yield parts
        for operand, (name, part), value in zip(flow.operands, parts, values, strict=True):
            is_flags = self._graph.element(name) == "bool"
            if value and (value.ordinary if not is_flags else value == UNIT):
                continue
            keys = [Track(axis) for axis, letter in operand.letters.items() if letter == "k"]
            if not operand.broadcasts or not keys or not value or value.high >= b.LARGE:
                return None
            # A query that may see no key at all may get NaN.
            if has_window(flow):
                return None
            reals = yield [(name, each) for each in witnesses(keys[0], part)]
            if not any(x == UNIT if is_flags else x and x.finite for x in (value, *reals)):
                return None
        return ORDINARY if flow.output == flow.node.outputs[0] else None

    def _replaces_nan(self, flow: Flow) -> bool:
        """Whether this is Where(IsNaN(weights), ..., weights), after a softmax."""
        test, weights = (self._flows.get(flow.node.inputs[place]) for place in (0, 2))
        if not test or not weights:
            return False
        found = (test.node.op, test.node.inputs, weights.node.op)
        return found == ("IsNaN", [weights.output], "Softmax")

    def _places(self, region: Region, shape: Shape) -> dict[int, At]:
        return {track.axis: at for track, at in region.items() if self._is_whole(track, shape)}

    def _is_whole(self, track: Track, shape: Shape) -> bool:
        """Whether a place on the track's axis is a position, with nothing merged into it."""
        return track.longer or shape[track.axis : track.axis + 1] == (self._graph.length,)


def _select(array: NDArray[Any], places: Mapping[int, At]) -> NDArray[Any]:
    if not places:
        return array
    index = np.indices(array.shape, sparse=True)
    chosen = np.ones(array.shape, bool)
    for axis, at in places.items():
        if at in (At.FIRST, At.PADDING):
            chosen &= (index[axis] == 0) == (at is At.FIRST)
    for (one, first), (other, second) in itertools.permutations(places.items(), 2):
        if first is At.PADDING and second is not At.PADDING:
            chosen &= index[one] > index[other]
        elif first is second is At.DIAGONAL:
            chosen &= index[one] == index[other]
    selected: NDArray[Any] = array[chosen]
    return selected


def _of_size(size: Dim) -> Interval:
    if isinstance(size, int):
        return b.exactly(size)
    (atoms, factor), *others = size.terms
    is_product = not others and all(atom.kind == "symbol" for atom in atoms)
    return NOT_NEGATIVE if is_product and factor > 0 else ORDINARY


def _of_ramp(ramp: Ramp, places: Mapping[int, At]) -> Bounds:
    terms: Iterable[tuple[Dim, Bounds]]
    match list(ramp.steps.items()):
        case [(one, step), (other, back)] if back == -step:
            terms = [(step, _distance(places.get(one), places.get(other)))]
        case steps:
            terms = [(step, _distance(places.get(axis), At.FIRST)) for axis, step in steps]
    total: Bounds = b.exactly(ramp.start)
    for step, distance in terms:
        total = b.add(total, b.multiply(_of_size(step), distance))
    return total


def _distance(one: At | None, other: At | None) -> Bounds:
    """One position less another."""
    if one is other:
        return ZERO if one in (At.FIRST, At.DIAGONAL) else ORDINARY
    if one is At.PADDING and other:
        return _POSITIVE
    if other is At.FIRST:
        return NOT_NEGATIVE
    if one is At.FIRST or (one and other is At.PADDING):
        return b.negate(_distance(other, one))
    return ORDINARY


def _triangle(flow: Flow, values: list[Bounds], places: Mapping[int, At]) -> Bounds:
    rank, shift = len(flow.shape), values[1] if values[1:] else ZERO
    above = _of_ramp(Ramp(0, {rank - 1: 1, rank - 2: -1}), places)
    test = SIGN_TESTS["GreaterOrEqual" if flow.node.get("upper", 1) else "LessOrEqual"]
    kept = b.sign_test(b.add(above, b.negate(shift)), test)
    return b.select(kept, values[0], ZERO)
