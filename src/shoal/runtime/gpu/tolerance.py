"""The choice of arithmetic on a GPU."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shoal.backends.cpu.execution import program as on_cpu
from shoal.backends.cuda.candidates import GENERATED
from shoal.backends.cuda.lowering import NARROW_ARITHMETICS
from shoal.backends.cuda.program import CudaMachine, Float16Failure, IndexFault
from shoal.errors import ShoalError
from shoal.ir.regions import Plan
from shoal.ir.steps import OutsidePlan
from shoal.plan.narrowed import float_products
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.execution.execution import Execution, Loader
from shoal.runtime.gpu.runner import GpuRunner, obstacles
from shoal.runtime.info import ModelInfo
from shoal.runtime.tolerance.precision import Change, Precision, Precisions, worst_error
from shoal.runtime.tolerance.tolerance import Tolerance
from shoal.tuning.logs.records import Record, Result

# The share of the tolerance that the samples' worst row may use.
_USABLE = 0.7


class GpuTolerance(Tolerance):
    """All products on the GPU share one arithmetic: the fastest that the samples can afford."""

    runner: GpuRunner

    def __init__(
        self,
        bound: float,
        plan: Plan,
        machine: on_cpu.Machine,
        info: ModelInfo,
        load: Loader,
        gpu: CudaMachine,
    ) -> None:
        super().__init__(0, plan, machine, info, load)
        self._gpu, left_out = gpu, obstacles(plan)
        self._layers = [layer for layer in float_products(plan) if layer[0] not in left_out]
        self.bound, self.applies = bound, bool(bound and self._layers)
        self._stored = Precisions(machine, [*info.digests, *gpu.device.gpu.kind], bound)
        self.precision = self._stored.read() if self.applies else None
        narrowed = (self.precision or Precision()).applied_to(plan)
        self.runner = GpuRunner(narrowed, self.runner, gpu, bound)

    def choose(self, feeds: Sequence[Feed], deadline: float) -> list[Record]:
        samples = []
        for feed in feeds:
            if time.monotonic() < deadline:
                with suppress(OutsidePlan):
                    samples.append((feed, self._run(self.runner.cpu.loaded, feed)))
        if not samples:
            return []
        # Labels alone tell nothing of how near they came to changing.
        if not any("float" in str(getattr(x, "dtype", "")) for _, each in samples for x in each):
            self.adopt(Precision())
            return []
        results = []
        for name in NARROW_ARITHMETICS:
            changes = tuple(Change(*layer, name, 0.0) for layer in self._layers)
            runner, error = self._tried(Precision(changes), samples)
            if error <= _USABLE * self.bound:
                self.runner = runner
                self.adopt(Precision(changes, error))
                break
            message = f"relative error {error:.1e}"
            results.append(
                Result(GENERATED, {"arithmetic": name}, None, 0, "disqualified", message)
            )
        else:
            name = "float32"
            self.adopt(Precision())
        results.append(Result(GENERATED, {"arithmetic": name}, None))
        return [self._gpu.record("arithmetic", {}, len(self._layers), results, len(results) - 1)]

    def tighten(self, feeds: Sequence[Feed], *, has_erred: bool) -> None:
        self.adopt(Precision())

    def _tried(
        self, precision: Precision, samples: Sequence[tuple[Feed, list[Any]]]
    ) -> tuple[GpuRunner, float]:
        try:
            runner = self.runner.of(precision.applied_to(self._plan))
            execution = runner.unchecked()
            return runner, max(worst_error(self._run(execution, x), y) for x, y in samples)
        except (OutsidePlan, Float16Failure, IndexFault, ShoalError):
            return self.runner, math.inf

    def _run(self, execution: Execution, feed: Feed) -> list[Any]:
        values = execution.run(feed)
        return [values[name] for name in self._outputs]
