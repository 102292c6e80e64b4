"""A plan with its regions loaded, under one set of choices."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from shoal.backends.cpu.execution.prepared import Array, PreparedLoop
from shoal.backends.cpu.execution.program import Choices, Machine, Program
from shoal.backends.cpu.loading.weights import Weights
from shoal.base.recent import Recent
from shoal.ir.regions import CompiledRegion, Knowns, Loop, OrtRegion, Plan
from shoal.plan.narrowed import NarrowedPlan
from shoal.runtime.boundary.feeds import Feed, bind
from shoal.runtime.execution.replay import Replay
from shoal.runtime.execution.walk import Parts, Sizes, Values, Walk, check
from shoal.runtime.loading.loaded import Loaded

T = TypeVar("T")


class Visit(NamedTuple):
    """What a compiled region is given."""

    values: Values
    sizes: Sizes


class Execution:
    """`programs` and `sessions` are the compiled regions and ONNX Runtime's, by position."""

    def __init__(self, parts: Parts) -> None:
        self.plan, self.programs, self.sessions = parts.plan, parts.programs, parts.sessions
        self._parts, self._main = parts, parts.plan.main
        self._is_one_region = len(self.plan.regions) == len(self.programs) == 1
        self._sizes = Recent[Sizes]()

    @classmethod
    def load(
        cls, loaded: Loaded, machine: Machine, plan: Plan, choices: Sequence[Choices]
    ) -> Execution:
        programs, sessions, constants, remaining = {}, {}, dict[str, Array](), iter(choices)
        weights = Weights(loaded.constants.read)
        for i, region in enumerate(plan.regions):
            if isinstance(region, CompiledRegion):
                programs[i] = Program(region, next(remaining), machine, weights)
            elif isinstance(region, OrtRegion):
                sessions[i] = loaded.session_of(region, machine.pool.threads)
                sessions[i].load()
            elif isinstance(region, Knowns):
                constants |= {x.digest: weights.read(x.digest) for x in region.values if x.digest}
        weights.read = loaded.reread
        return cls(Parts(plan, programs, sessions, constants))

    @property
    def choices(self) -> tuple[Choices, ...]:
        return tuple(program.choices for program in self.programs.values())

    def under(self, plan: Plan, choices: Sequence[Choices]) -> Execution:
        """Under other choices, and perhaps in other arithmetic, sharing all the memory it can."""
        regions = (region for region in plan.regions if isinstance(region, CompiledRegion))
        programs = {
            i: program.under(chosen, region)
            for (i, program), chosen, region in zip(
                self.programs.items(), choices, regions, strict=True
            )
        }
        return self.with_programs(plan, programs)

    def with_programs(self, plan: Plan, programs: Mapping[int, Any]) -> Execution:
        """With these in place of its own, which may be another device's."""
        return Execution(replace(self._parts, plan=plan, programs={**self.programs, **programs}))

    def run(self, feed: Feed, *, alone: bool = False) -> dict[str, Any]:
        """All that the outermost regions put out. Raises `OutsidePlan` if an assumption fails."""
        if self._is_one_region:  # The feed's shapes decide all.
            shapes = tuple([feed[tensor.name].shape for tensor in self.plan.inputs])
            known = self._sizes.get(shapes) or self._sizes.put(shapes, self._checked_sizes(feed))
            return self.programs[0].run(feed, known, alone=alone)
        values = dict(feed)
        Walk(self._parts, alone).through(self._main, values, {})
        return values

    def replay(self, feed: Feed, outputs: Sequence[str]) -> Replay | None:
        """A cheaper way to run small feeds of these shapes, if there is one."""
        # Only a region that sees all the narrowed layers can tell by itself when to doubt a row.
        needs_weighing = isinstance(self.plan, NarrowedPlan) and not self._is_one_region
        is_native = all(region.is_steady for region in self.plan.regions if type(region) is Loop)
        on_cpu = all(isinstance(program, Program) for program in self.programs.values())
        if needs_weighing or not (is_native and on_cpu):
            return None
        return Replay.of(self._parts, feed, outputs)

    def visits(self, feed: Feed) -> dict[int, Visit]:
        """For each compiled region that the feed reaches, what it is given the first time."""
        if self._is_one_region:
            return {0: Visit(dict(feed), self._checked_sizes(feed))}
        return self._watch(feed).visits

    def profile(self, feed: Feed) -> list[float]:
        """The seconds of each region in one run. Those of an If or a Loop go to what it holds."""
        return self._watch(feed).seconds

    def _watch(self, feed: Feed) -> _Watcher:
        watcher = _Watcher(self._parts)
        watcher.through(self._main, dict(feed), {})
        return watcher

    def _checked_sizes(self, feed: Feed) -> Sizes:
        sizes: Sizes = {}
        bind(self.plan.inputs, feed, sizes)
        region = self.plan.regions[0]
        assert isinstance(region, CompiledRegion)
        check((*region.guards, *self.plan.guards), sizes)
        return sizes


class _Watcher(Walk):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.visits, self.seconds = dict[int, Visit](), [0.0] * len(parts.plan.regions)
        self._body = 0

    def compiled(self, i: int, values: Values, sizes: Sizes) -> Mapping[str, Array]:
        self.visits.setdefault(i, Visit(dict(values), dict(sizes)))
        return self._timed(i, super().compiled, i, values, sizes)

    def foreign(self, i: int, region: OrtRegion, values: Values) -> list[Any]:
        return self._timed(i, super().foreign, i, region, values)

    def before_loop(self, i: int, values: Values, sizes: Sizes) -> None:
        inputs = self.parts.programs[i].region.inputs  # The loop will write over some of them.
        first = {tensor.name: values[tensor.name].copy() for tensor in inputs}
        self.visits.setdefault(i, Visit(first, dict(sizes)))
        self._body = i

    def repeat(self, prepare: Callable[[], PreparedLoop]) -> list[Array]:
        return self._timed(self._body, super().repeat, prepare)

    def _timed(self, i: int, run: Callable[..., T], *arguments: Any) -> T:
        start = time.perf_counter()
        result = run(*arguments)
        self.seconds[i] += time.perf_counter() - start
        return result


# Gives a plan's execution under some choices.
Loader = Callable[[Plan, Sequence[Choices]], Execution]
