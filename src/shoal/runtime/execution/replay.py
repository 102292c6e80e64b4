"""A small run, prepared once. Copying its data in and out is cheaper than preparing it again.

A replay is a tree. Each stretch of it runs prepared jobs, and then looks at the numbers that decide
what follows: an If's condition, a size, or the shapes that a region of ONNX Runtime's gives. The
first call to go a new way records the next stretch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shoal.backends.cpu.execution.prepared import Array, PreparedLoop
from shoal.errors import ShoalError
from shoal.ir.regions import Loop, OrtRegion, Plan
from shoal.ir.steps import OutsidePlan
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.execution.walk import Parts, Sizes, Values, Walk

T = TypeVar("T")

_MOST_COPIED = 64 << 10
# Preparing a loop takes as long as copying this much does.
_MOST_COPIED_FOR_LOOP = 1 << 20
_MOST_KEPT = 2 << 20
_MOST_STRETCHES = 64


def most_copied(plan: Plan) -> int:
    """The bytes of inputs and outputs up to which a replay pays."""
    has_loop = any(isinstance(region, Loop) for region in plan.regions)
    return _MOST_COPIED_FOR_LOOP if has_loop else _MOST_COPIED


class _Undecided(Exception):
    """What follows depends on numbers that the new stretch has yet to compute."""


class _TooLarge(Exception):
    """Such a run gains too little for the memory that it would keep."""


@dataclass(slots=True)
class _Stretch:
    """Each of the `jobs` returns something true if its results need more care.

    It ends in `outputs`, or else in a `decision`, whose value picks the stretch that comes `after`.
    `made` is what recording it gave the walk, for when a later stretch is recorded.
    """

    before: tuple[list[Any], ...]
    jobs: list[Callable[[], object]] = field(default_factory=list)
    made: list[Any] = field(default_factory=list)
    decision: Callable[[], Hashable] | None = None
    after: dict[Hashable, _Stretch] = field(default_factory=dict)
    outputs: list[Array] = field(default_factory=list)


class Replay:
    """Serves one caller at a time."""

    def __init__(self, parts: Parts, inputs: Mapping[str, Array], outputs: Sequence[str]) -> None:
        self._parts, self._outputs = parts, outputs
        self._inputs = [(name, np.empty(x.shape, x.dtype)) for name, x in inputs.items()]
        self._copied = sum(x.nbytes for x in inputs.values())
        self._room, self._stretches = _MOST_KEPT, 0
        self._first: _Stretch | None = self._record(())

    @classmethod
    def of(cls, parts: Parts, feed: Feed, outputs: Sequence[str]) -> Replay | None:
        """For feeds of these shapes, unless they are too large to matter."""
        foreign = (x for r in parts.plan.regions if isinstance(r, OrtRegion) for x in r.inputs)
        inputs = {name: feed[name] for name in (*parts.plan.bound, *foreign) if name in feed}
        if not all(type(x) is np.ndarray and x.dtype.kind != "O" for x in inputs.values()):
            return None  # Each string needs its check.
        with suppress(OutsidePlan, _TooLarge):
            if sum(x.nbytes for x in inputs.values()) <= most_copied(parts.plan):
                return cls(parts, inputs, outputs)
        return None

    def run(self, feed: Feed) -> list[Any] | None:
        """The feed has the prepared shapes and types, in any layout. None if it needs more care."""
        stretch = self._first
        for name, array in self._inputs:
            array[...] = feed[name]
        while stretch:
            for job in stretch.jobs:
                if job():
                    return None
            if stretch.decision is None:
                return [array.copy() for array in stretch.outputs]
            outcome = stretch.decision()
            stretch = stretch.after.get(outcome) or self._extend(stretch, outcome)
        return None

    def _extend(self, stretch: _Stretch, outcome: Hashable) -> _Stretch | None:
        try:
            return stretch.after.setdefault(outcome, self._record((*stretch.before, stretch.made)))
        except _TooLarge:  # Otherwise every later call might do its first part twice.
            self._first, self._inputs = None, []
        except OutsidePlan:
            pass
        return None

    def _record(self, before: tuple[list[Any], ...]) -> _Stretch:
        stretch, values = _Stretch(before), dict(self._inputs)
        recorder = _Recorder(self._parts, stretch, self._room)
        with suppress(_Undecided):
            recorder.through(self._parts.plan.main, values, {})
            stretch.outputs = [values[name] for name in self._outputs]
        self._room, self._stretches = recorder.room, self._stretches + 1
        copied = self._copied + sum(x.nbytes for x in stretch.outputs)
        if copied > most_copied(self._parts.plan) or self._stretches > _MOST_STRETCHES:
            raise _TooLarge
        return stretch


class _Recorder(Walk):
    """Runs nothing. It retraces the stretches that have just run, and then fills in the new one."""

    def __init__(self, parts: Parts, stretch: _Stretch, room: int) -> None:
        super().__init__(parts)
        self.room, self._stretch = room, stretch
        self._earlier = [iter(made) for made in stretch.before]

    def compiled(self, i: int, values: Values, sizes: Sizes) -> Mapping[str, Array]:
        def prepare() -> Mapping[str, Array]:
            program = self.parts.programs[i]
            if not program.is_small(sizes, self.room):
                raise _TooLarge
            prepared = program.prepare(values, sizes)
            self._add(prepared.run, prepared.bytes)
            return prepared.outputs

        return self._once(prepare)

    def foreign(self, i: int, region: OrtRegion, values: Values) -> list[Any]:
        latest: list[Any] = self._once(list)
        session, feed = self.parts.sessions[i], {name: values[name] for name in region.inputs}

        def outcome() -> Hashable:
            try:
                latest[:] = session.run(region.outputs, feed)
                return tuple([(x.shape, x.dtype) for x in latest])
            except ShoalError:
                latest.clear()
                return None
            except AttributeError:
                return ()

        def prepare() -> list[Array]:
            if not latest:
                raise OutsidePlan("ONNX Runtime refuses what its region is given")
            if not all(type(x) is np.ndarray for x in latest):
                raise _TooLarge  # A sequence or a map may be of any size.
            targets = [np.empty(x.shape, x.dtype) for x in latest]

            def fill() -> None:
                for place, target in enumerate(targets):
                    target[...] = latest[place]

            self._add(fill, 2 * sum(x.nbytes for x in targets))
            return targets

        self._decide(outcome)
        return self._once(prepare)

    def read(self, array: Array) -> list[Any]:
        self._decide(array.tobytes)
        return super().read(array)

    def copy(self, array: Array) -> Array:
        def prepare() -> Array:
            target = np.empty(array.shape, array.dtype)
            self._add(partial(target.__setitem__, ..., array), target.nbytes)
            return target

        return self._once(prepare)

    def select(self, compute: Callable[[], Array]) -> Array:
        latest: list[Array] = self._once(list)

        def shape() -> tuple[int, ...]:
            latest[:] = [compute()]
            return latest[0].shape

        def prepare() -> Array:
            target = np.empty_like(latest[0])
            self._add(lambda: np.copyto(target, latest[0]), target.nbytes)
            return target

        self._decide(shape)
        return self._once(prepare)

    def repeat(self, prepare: Callable[[], PreparedLoop]) -> list[Array]:
        def added() -> PreparedLoop:
            loop = prepare()
            self._add(loop.run, loop.bytes)
            return loop

        loop = self._once(added)
        self._decide(loop.outcome)
        return loop.stacks()

    def _once(self, make: Callable[[], T]) -> T:
        if self._earlier:
            made: T = next(self._earlier[0])
            return made
        self._stretch.made.append(made := make())
        return made

    def _decide(self, decision: Callable[[], Hashable]) -> None:
        if not self._earlier:
            self._stretch.decision = decision
            raise _Undecided
        del self._earlier[0]

    def _add(self, job: Callable[[], object], size: int) -> None:
        self._stretch.jobs.append(job)
        self.room -= size
        if self.room < 0:
            raise _TooLarge
