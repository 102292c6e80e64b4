"""Proves that results at real tokens depend on neither the amount nor the contents of padding.

Padding follows a row's tokens, and the mask is 1 on those and 0 on it. A value may have several
tracks, as scores have for queries and keys. Where all of them are at tokens, it holds what it
would hold without padding; elsewhere it may hold anything. So a node that consumes a track must
be shown to ignore the padded places: they add zero to a sum, or lie far below a maximum.
"""

from __future__ import annotations

from shoal.analysis.rows.batch import RowFollower
from shoal.analysis.rows.follow import Follower, Tracks
from shoal.analysis.rows.regions import ATTENTIONS, At, Region, Regions, has_window, witnesses
from shoal.analysis.rows.result_bounds import PRODUCTS, SUMS
from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import UNIT, ZERO, Bounds
from shoal.model.rows.flow import Flow, Operand, Track
from shoal.model.rows.graph import FlatGraph, NoRule
from shoal.model.rows.outline import Unproven
from shoal.model.rows.ramps import Ramps
from shoal.operators.movement.slice import slices

NO_SEQUENCE = "no input is a sequence that could be padded"
_SOFTMAXES = {"Softmax", "LogSoftmax"}
_RECURRENT = {"RNN", "GRU", "LSTM"}
_HIGHEST = {"ReduceMax", "ArgMax", "ReduceLogSumExp"}
# More would make for exponentially many regions.
_MOST_TRACKS = 4


class Padding(Follower):
    measure = "the padded length"

    def __init__(self, graph: FlatGraph, flows: dict[str, Flow], ramps: Ramps) -> None:
        super().__init__(graph, flows, graph.length)
        self._regions = Regions(graph, flows, ramps, self.tracks)
        if graph.padded:
            self.follow(graph.padded, axis=1)

    def verdict(self, output: str, rows: RowFollower) -> str | None:
        if not self.graph.padded:
            return NO_SEQUENCE
        if reason := self.reason(output):
            return reason
        # Each row has its own mask, which says nothing about the padding of the others.
        if reason := rows.reasons.get(output):
            return reason
        shape = self.graph.shape(output) or ()
        if any(shape[track.axis] != self.extent for track in self.tracks[output]):
            return f"{self.flows[output].node} merges padded positions into another axis"
        return None

    def carry(self, flow: Flow) -> Tracks:
        tracks, consumed = set(), []
        for operand in flow.operands:
            for track in self.tracks[operand.name]:
                if moved := flow.forward(operand, track, self.extent):
                    tracks.add(moved)
                else:
                    consumed.append((operand, track))
        real = dict.fromkeys(tracks, At.TOKENS)
        for operand, track in consumed:
            if not self._ignores_padding(flow, operand, track, real):
                raise Unproven(f"{flow.node} reads padded positions that are not masked")
            steps = flow.node.op in _RECURRENT and flow.output == flow.node.outputs[0]
            if steps or flow.node.op in _SOFTMAXES:
                tracks.add(track)
        return Tracks(tracks)

    def admit(self, flow: Flow, tracks: Tracks) -> None:
        if len(tracks) > _MOST_TRACKS:
            raise Unproven(f"{flow.node} has more than {_MOST_TRACKS} axes of positions")
        for track in tracks:
            # Along a merged axis, an earlier place may be padding, and may move with the length.
            if track.axis in flow.ordered and flow.shape[track.axis] != self.extent:
                raise Unproven(f"{flow.node} runs along positions merged with another axis")
            for operand in flow.operands:
                if track.axis in flow.ordered and flow.node.op == "Slice":
                    continue
                for needed in flow.backward(operand, track, self.extent):
                    if needed is None:
                        raise Unproven(f"{flow.node} takes {operand.name!r}, made for one length")

    def _ignores_padding(self, flow: Flow, operand: Operand, track: Track, real: Region) -> bool:
        op = flow.node.op
        if any(track.axis in own for own, _ in operand.lanes):  # Its lane cuts it up.
            return op == "Slice" and self._selects_token(flow, operand, track)
        region = self._regions.within(flow, operand, real)
        if op in ATTENTIONS:
            return self._attends_to_tokens(flow, operand, track, real)
        if op in PRODUCTS | SUMS:
            return self._adds_zeros(flow, operand.letters.get(track.axis), track, real)
        if operand is not flow.operands[0]:
            return False
        if op == "com.microsoft.EmbedLayerNormalization":
            return self._is_mask(operand, track.axis)
        if op in _RECURRENT:
            is_time = (
                operand.letters.get(track.axis) == "t" and operand.shape[track.axis] == self.extent
            )
            return is_time and flow.node.has(4) and self._counts_tokens(flow.node.inputs[4])
        if op in _SOFTMAXES | _HIGHEST | {"ReduceMin", "ArgMin"}:
            if op.startswith("Arg") and operand.shape[track.axis] != self.extent:
                return False
            padding, reals = self._split(operand.name, track, region)
            if op.endswith("Min"):
                padding, reals = b.negate(padding), [*map(b.negate, reals)]
            return any(b.is_far_below(padding, each) for each in reals)
        return self._selects_token(flow, operand, track)

    def _split(self, name: str, keys: Track, region: Region) -> tuple[Bounds, list[Bounds]]:
        """The bounds at padded keys, and at real keys that every query has."""
        bounds = self._regions.bounds
        reals = [bounds(name, witness) for witness in witnesses(keys, region)]
        return bounds(name, {**region, keys: At.PADDING}), reals

    def _at_padding(
        self, flow: Flow, letter: str | None, track: Track, real: Region
    ) -> list[tuple[Operand, Bounds]]:
        """Each operand's bounds where the summed axis with this letter is at padding."""
        found = []
        for operand in flow.operands:
            region = self._regions.within(flow, operand, real)
            for axis, own in operand.letters.items():
                if own == letter and operand.shape[axis] != 1:
                    region[Track(axis, track.outer)] = At.PADDING
            found.append((operand, self._regions.bounds(operand.name, region)))
        return found

    def _adds_zeros(self, flow: Flow, letter: str | None, track: Track, real: Region) -> bool:
        factors = self._at_padding(flow, letter, track, real)
        factors = factors[: 1 if flow.node.op in SUMS else 2 if flow.node.op == "Gemm" else None]
        values = [value for _, value in factors]
        return letter is not None and ZERO in values and all(x and x.finite for x in values)

    def _attends_to_tokens(self, flow: Flow, operand: Operand, track: Track, real: Region) -> bool:
        node = flow.node
        pasts = {"Attention": (4, 5, 6), "com.microsoft.Attention": (4,)}.get(node.op, (6, 7))
        if flow.output != node.outputs[0] or any(map(node.has, pasts)) or node.get("softcap"):
            return False
        if operand.letters.get(track.axis) != "k" or operand.shape[track.axis] != self.extent:
            return False
        if node.get("mask_filter_value", -b.LARGE) > -b.LARGE:
            return False
        # A key's weight of zero does not cancel a NaN in its score or its value.
        padded = self._at_padding(flow, "k", track, real)
        if not all(
            x and (x.high < b.LARGE if each.broadcasts else x.ordinary) for each, x in padded
        ):
            return False
        queries = Track(len(flow.shape) - 2)
        # Each must leave a real key in view, or padding would be no further down than the rest.
        if masks := self._key_masks(flow):
            return not has_window(flow) and all(self._hides(flow, mask, real) for mask in masks)
        return queries in real and bool(node.get("is_causal") or node.get("unidirectional"))

    def _key_masks(self, flow: Flow) -> list[Operand]:
        """The operands of an attention that may hide keys."""
        node = flow.node
        places = {"Attention": (3,), "com.microsoft.Attention": (3, 5)}.get(node.op, (4, 5))
        names = [node.inputs[place] for place in places if node.has(place)]
        found = [operand for operand in flow.operands if operand.name in names]
        biases = [each for each in found if "float" in self.graph.element(each.name)]
        bounds = {each.name: self._regions.bounds(each.name, {}) for each in biases}
        return [each for each in found if not ((x := bounds.get(each.name)) and x.ordinary)]

    def _hides(self, flow: Flow, mask: Operand, real: Region) -> bool:
        keys = [axis for axis, letter in mask.letters.items() if letter == "k"]
        if not keys:
            return flow.node.op != "Attention" and self._counts_tokens(mask.name)
        if mask.shape[keys[0]] != self.extent:
            return False
        region = self._regions.within(flow, mask, real)
        padding, reals = self._split(mask.name, Track(keys[0]), region)
        element = self.graph.element(mask.name)
        if element == "bool" or ("int" in element and flow.node.op != "Attention"):
            return padding == ZERO and UNIT in reals
        return any(b.is_far_below(padding, each) for each in reals)

    def _selects_token(self, flow: Flow, data: Operand, track: Track) -> bool:
        """Whether the node takes only the first token, or only the last."""
        node = flow.node
        if data.shape[track.axis] != self.extent:
            return False
        if node.op == "Slice":
            try:
                return slices(node).get(track.axis) == (0, 1, 1)
            except NoRule:
                return False
        if node.op not in ("Gather", "GatherElements", "GatherND"):
            return False
        indices = [
            x.name for x in flow.operands[1:] if x.letters.get(-1) in (None, str(track.axis))
        ]
        return bool(indices) and all(
            self._regions.bounds(name, {}) == ZERO or self._is_last_token(name) for name in indices
        )

    def _is_last_token(self, name: str) -> bool:
        flow = self._origin(name)
        if flow is None or flow.node.op not in ("Add", "Sub"):
            return False
        count, step = flow.node.inputs
        one_less = b.exactly(1 if flow.node.op == "Sub" else -1)
        return self._regions.bounds(step, {}) == one_less and self._counts_tokens(count)

    def _counts_tokens(self, name: str) -> bool:
        flow = self._origin(name)
        if flow is None or name in self.reasons or not flow.operands:
            return False
        mask = flow.operands[0]
        if flow.node.op == "com.microsoft.EmbedLayerNormalization":
            return flow.node.outputs[1:2] == [flow.output] and self._is_mask(mask, 1)
        summed = [axis for axis in mask.letters if mask.shape[axis] != 1]
        return flow.node.op == "ReduceSum" and len(summed) == 1 and self._is_mask(mask, summed[0])

    def _is_mask(self, mask: Operand, axis: int) -> bool:
        parts = (
            self._regions.bounds(mask.name, {Track(axis): at}) for at in (At.TOKENS, At.PADDING)
        )
        return mask.shape[axis : axis + 1] == (self.extent,) and list(parts) == [UNIT, ZERO]

    def _origin(self, name: str) -> Flow | None:
        """The flow that computed a value's elements, before any moves and widening casts."""
        flow = self.flows.get(name)
        while flow and not flow.obstacle and flow.output not in self.reasons:
            is_cast = flow.node.op == "Cast" and self.graph.element(flow.output) in (
                "int32",
                "int64",
            )
            if flow.copies != 1 and not is_cast:
                return flow
            flow = self.flows.get(flow.operands[0].name)
        return None
