"""One member's part of a model: an engine for each of its segments, and the exchanges between."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shoal.base.plurals import counted
from shoal.group import Group
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.model import Model
from shoal.sharding.split.program import Exchange, MemberProgram, Segment
from shoal.sharding.stored import StoredModel

# By segment: its feed, and the seconds that it took.
Trace = dict[int, tuple[Feed, float]]
# Of a tuning's time. The rest is for giving the choices to the segments of the same kinds.
_SEARCH_SHARE = 0.9
_EXCHANGES = {
    "sum": "all_reduce:",
    "join": "all_gather:",
    "send": "broadcast from rank {root}:",
    "take": "keep this member's part:",
}


class ModelPart:
    """`make_engine` loads a model with the member's settings."""

    def __init__(
        self,
        model: StoredModel,
        program: MemberProgram,
        place: tuple[int, int],
        make_engine: Callable[[Any], Model],
    ) -> None:
        self.program, self.place = program, place
        self._model, self._make_engine = model, make_engine
        self._engines: dict[int, Model] = {}
        # The largest first, since loading takes several times a segment's size for a moment.
        for segment in sorted(program.segments, key=lambda segment: -segment.bytes):
            self._load(segment)
        self._kinds: dict[str, list[Segment]] = {}
        for segment in program.segments:
            self._kinds.setdefault(segment.kind, []).append(segment)
        last_use = {name: at for at, step in enumerate(program.steps) for name in _reads(step)}
        self._spent: list[list[str]] = [[] for _ in program.steps]
        for name in last_use.keys() - set(model.boundary.names):
            self._spent[last_use[name]].append(name)

    def run(self, group: Group, feed: Feed, trace: Trace | None = None) -> list[Any]:
        """All outputs of the model's core."""
        values, sizes = dict(feed), self._model.sizes(feed)
        for step, spent in zip(self.program.steps, self._spent, strict=True):
            if isinstance(step, Exchange):
                values[step.target] = _exchange(group, step, values.get(step.source))
            else:
                own, start = _feed_of(step, values, sizes), time.perf_counter()
                values.update(zip(step.outputs, self._engines[step.number].run(own), strict=True))
                if trace is not None and step is self._kinds[step.kind][0]:
                    trace[step.number] = own, time.perf_counter() - start
            for name in spent:
                values.pop(name, None)
        return [values[name] for name in self._model.boundary.names]

    def is_tuned(self, trace: Trace) -> bool:
        return all(self._engines[number].is_tuned(feed) for number, (feed, _) in trace.items())

    def tune(self, traces: Sequence[Trace], deadline: float) -> None:
        """Tune one segment of each kind, for a time in proportion to its kind's work."""
        work = {
            kind: len(alike) * sum(trace[alike[0].number][1] for trace in traces)
            for kind, alike in self._kinds.items()
        }
        for kind in sorted(work, key=work.__getitem__):
            budget = (deadline - time.monotonic()) * _SEARCH_SHARE * work[kind] / sum(work.values())
            del work[kind]
            first, *others = self._kinds[kind]
            engine, feeds = self._engines[first.number], [x[first.number][0] for x in traces]
            if budget > 0 and engine.tune(feeds, budget):
                for segment in others:
                    self._load(segment)  # Which finds the choices in the cache.

    def explain(self) -> Iterator[str]:
        for step in self.program.steps:
            if isinstance(step, Exchange):
                yield f"{_EXCHANGES[step.kind].format(root=step.root)} {step.target}"
                continue
            first = self._kinds[step.kind][0]
            heading = f"segment {step.number}, with {counted(step.bytes, 'byte')} of weights"
            if step is not first:
                yield f"{heading}: as segment {first.number}"
            else:
                yield f"{heading}:"
                yield from (f"  {x}" for x in self._engines[step.number].explain().splitlines())

    def _load(self, segment: Segment) -> None:
        recipe = self._model.segment(*self.place, segment.number)
        self._engines[segment.number] = self._make_engine(recipe)
        self._model.forget_segment()


def _reads(step: Segment | Exchange) -> list[str]:
    return [step.source] if isinstance(step, Exchange) else [x.value for x in step.inputs]


def _feed_of(segment: Segment, values: Feed, sizes: dict[str, int]) -> Feed:
    feed = {}
    for intake in segment.inputs:
        value: Any = values.get(intake.value)
        if intake.sizes:
            value = np.reshape(value, [x if isinstance(x, int) else sizes[x] for x in intake.sizes])
        feed[intake.name] = value
    return feed


def _exchange(group: Group, step: Exchange, value: Any) -> Any:
    if step.cut is None:
        return group.broadcast(value, step.root)
    if step.kind == "take":
        return step.cut.take(value, group.rank)
    if step.kind == "join":
        return step.cut.join(group.all_gather(value))
    return group.all_reduce(value if step.cut.is_first_holder(group.rank) else np.zeros_like(value))
