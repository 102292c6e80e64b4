"""A plan with its regions loaded, under one set of choices."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shoal.backends.cpu.program import Choices, Machine, Program
from shoal.backends.cpu.replay import Replay
from shoal.backends.cpu.weights import Weights
from shoal.backends.mixed import General
from shoal.base.recent import Recent
from shoal.errors import ShoalError
from shoal.ir.regions import CompiledRegion, OrtRegion, Plan
from shoal.ir.steps import OutsidePlan
from shoal.runtime.feeds import Feed, bind
from shoal.runtime.loading.loaded import Loaded


class Execution:
    """`programs` and `sessions` are the compiled regions and ONNX Runtime's, by position."""

    def __init__(
        self, plan: Plan, programs: dict[int, Program], sessions: dict[int, General]
    ) -> None:
        self.plan, self.programs, self.sessions = plan, programs, sessions
        self._sizes = Recent[dict[str, int]]()

    @classmethod
    def load(
        cls, loaded: Loaded, machine: Machine, plan: Plan, choices: Sequence[Choices]
    ) -> Execution:
        programs, sessions, remaining = {}, {}, iter(choices)
        weights = Weights(loaded.constants.read)
        for i, region in enumerate(plan.regions):
            if isinstance(region, CompiledRegion):
                programs[i] = Program(region, next(remaining), machine, weights)
            else:
                sessions[i] = loaded.session_of(region, machine.pool.threads)
                sessions[i].load()
        weights.read = loaded.reread
        return cls(plan, programs, sessions)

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
        return Execution(plan, programs, self.sessions)

    def run(self, feed: Feed, *, alone: bool = False) -> dict[str, Any]:
        """Every value that a region puts out. Raises `OutsidePlan` if an assumption fails."""
        if not self.sessions:  # One region, so the feed's shapes decide all.
            shapes = tuple([feed[tensor.name].shape for tensor in self.plan.inputs])
            known = self._sizes.get(shapes) or self._sizes.put(shapes, self._checked_sizes(feed))
            return self.programs[0].run(feed, known, alone=alone)
        values, sizes = dict(feed), dict[str, int]()
        for i in self.walk(values, sizes):
            values |= self.programs[i].run(values, sizes, alone=alone)
        return values

    def replay(self, feed: Feed, outputs: Sequence[str]) -> Replay | None:
        """A cheaper way to run small feeds of these shapes, if there is one."""
        try:
            sizes = None if self.sessions else self._checked_sizes(feed)
        except OutsidePlan:
            return None
        return None if sizes is None else self.programs[0].replay(sizes, outputs)

    def profile(self, feed: Feed) -> list[float]:
        """The seconds of each region in one run."""
        values, sizes = dict(feed), dict[str, int]()
        bind(self.plan.inputs, values, sizes)
        seconds = []
        for i in range(len(self.plan.regions)):
            start = time.perf_counter()
            if self._reach(i, values, sizes):
                values |= self.programs[i].run(values, sizes)
            seconds.append(time.perf_counter() - start)
        return seconds

    def walk(self, values: dict[str, Any], sizes: dict[str, int]) -> Iterator[int]:
        """Run ONNX Runtime's regions, and yield each compiled one once it is safe to run."""
        bind(self.plan.inputs, values, sizes)
        return (i for i in range(len(self.plan.regions)) if self._reach(i, values, sizes))

    def _reach(self, i: int, values: dict[str, Any], sizes: dict[str, int]) -> bool:
        """Run a region of ONNX Runtime's, or check a compiled one's guards and return True."""
        region = self.plan.regions[i]
        if isinstance(region, OrtRegion):
            values |= self._run_foreign(region, self.sessions[i], values)
            bind(region.expected, values, sizes)
            return False
        for guard in region.guards:
            if not guard.holds(sizes):
                given = ", ".join(f"{name} is {size}" for name, size in sizes.items())
                raise OutsidePlan(f"the model needs {guard}, but {given}")
        return True

    def _checked_sizes(self, feed: Feed) -> dict[str, int]:
        sizes: dict[str, int] = {}
        next(self.walk(dict(feed), sizes))
        return sizes

    @staticmethod
    def _run_foreign(region: OrtRegion, session: General, values: Feed) -> dict[str, Any]:
        try:
            results = session.run(region.outputs, {name: values[name] for name in region.inputs})
        except ShoalError as error:  # A guessed type or rank may be the cause.
            raise OutsidePlan(error.message) from error
        outputs = dict(zip(region.outputs, results, strict=True))
        return outputs | {t.name: np.asarray(outputs[t.name], order="C") for t in region.expected}


# Gives a plan's execution under some choices.
Loader = Callable[[Plan, Sequence[Choices]], Execution]
