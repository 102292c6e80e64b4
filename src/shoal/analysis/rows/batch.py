"""Proves that each row of a batch gets the result that it would get anywhere in any batch.

A value has at most one track. The part of it that belongs to a row is then one function of that
row's inputs, whatever the row's position, the other rows and their number.
"""

from __future__ import annotations

import math

from shoal.analysis.rows.follow import Follower, Tracks
from shoal.model.rows.flow import Flow, Track
from shoal.model.rows.graph import FlatGraph
from shoal.model.rows.outline import Unproven
from shoal.operators.control.loops import LOOPS


class RowFollower(Follower):
    measure = "the size of the batch"

    def __init__(self, graph: FlatGraph, flows: dict[str, Flow]) -> None:
        super().__init__(graph, flows, graph.batch)
        self._alike: dict[tuple[str, Track], bool] = {}
        if graph.batch != 1:
            self.follow(graph.batched, axis=0)

    def verdict(self, output: str) -> str | None:
        if self.extent == 1:  # There is no other row.
            return None
        if reason := self.reason(output):
            return reason
        first = (self.graph.shape(output) or ())[:1]
        if first != (self.extent,) or not self._has(output, Track(0)):
            maker = f", from {self.flows[output].node}," if output in self.flows else ""
            return f"the output{maker} does not have the rows as its first axis"
        return None

    def carry(self, flow: Flow) -> Tracks:
        tracks = set()
        for operand in flow.operands:
            for track in self.tracks[operand.name]:
                moved = flow.forward(operand, track, self.extent)
                if moved is None:
                    verb = "rearranges" if flow.copies else "computes across"
                    raise Unproven(f"{flow.node} {verb} the rows of the batch")
                tracks.add(moved)
        return Tracks(tracks)

    def admit(self, flow: Flow, tracks: Tracks) -> None:
        if len(tracks) > 1:
            raise Unproven(f"{flow.node} pairs each row with the others")
        for track in tracks:
            if track.axis in flow.ordered:
                raise Unproven(f"{flow.node} depends on each row's position in the batch")
            for operand in flow.operands:
                for needed in flow.backward(operand, track, self.extent):
                    if needed is None:
                        raise Unproven(
                            f"{flow.node} takes {operand.name!r}, made for one batch size"
                        )
                    if not self._has(operand.name, needed):
                        raise Unproven(
                            f"{flow.node} gives each row another part of {operand.name!r}"
                        )

    def _has(self, name: str, track: Track) -> bool:
        tracks = self.tracks[name]
        return track in tracks if tracks else self._is_alike(name, track)

    def _is_alike(self, name: str, track: Track) -> bool:
        """Whether a value that no row affects is the same for every row of a fixed batch."""
        stack = [(name, track)]
        while stack:
            key = stack[-1]
            parts = [] if key in self._alike else self._depends_on(*key)
            if waiting := [part for part in parts or () if part not in self._alike]:
                stack += waiting
                continue
            alike = parts is not None and all(self._alike[part] for part in parts)
            self._alike.setdefault(stack.pop(), alike)
        return self._alike[name, track]

    def _depends_on(self, name: str, track: Track) -> list[tuple[str, Track]] | None:
        """What else must be alike for this to be. None if it is not."""
        count = self.extent
        if not isinstance(count, int) or name in self.reasons or self.tracks.get(name) != Tracks():
            return None
        if (array := self.graph.array(name)) is not None:
            if not isinstance(track.outer, int) or not array.size:
                return None
            rows = array.reshape(math.prod(array.shape[: track.axis]) * track.outer, count, -1)
            return [] if (rows == rows[:, :1]).all() else None
        flow = self.flows.get(name)
        if flow is None or flow.node.op in LOOPS:  # Only the first turn is known.
            return None
        if track.axis in flow.ordered or not flow.maps_along(track, self.extent):
            return None
        parts = [(o.name, t) for o in flow.operands for t in flow.backward(o, track, self.extent)]
        found = [(operand, needed) for operand, needed in parts if needed]
        return found if len(found) == len(parts) else None
