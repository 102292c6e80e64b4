"""A plan loaded on a GPU."""

from __future__ import annotations

from functools import partial
from typing import Any

from shoal.backends.cpu import program as on_cpu
from shoal.backends.cuda.checked import Checked
from shoal.backends.cuda.lowering import obstacle
from shoal.backends.cuda.program import Machine, Program
from shoal.ir.regions import CompiledRegion, Plan
from shoal.ir.steps import Term, parts_of
from shoal.runtime.execution.execution import Execution
from shoal.runtime.execution.replays import Replays
from shoal.runtime.execution.runner import Runner
from shoal.runtime.feeds import Feed
from shoal.runtime.tolerance.precision import worst_error
from shoal.tuning.checks import EXACT

# How far a model's own roundings to float16 may move an output by falling the other way.
_FLOAT16_MODEL = 1e-2


class GpuRunner(Runner):
    """`cpu` has the plan in the model's own types. `on_gpu` and `obstacles` are by region."""

    def __init__(self, plan: Plan, cpu: Runner, gpu: Machine, tolerance: float) -> None:
        self.plan, self.variants, self.cpu = plan, cpu.variants, cpu
        self._gpu, self._tolerance = gpu, tolerance
        self.replays, self.obstacles = Replays(), obstacles(cpu.plan)
        self.on_gpu = {
            i: _checked(region, cpu.loaded.programs[i], gpu, tolerance)
            for i, region in enumerate(plan.regions)
            if isinstance(region, CompiledRegion) and i not in self.obstacles
        }
        self._executions = {None: self._with(self.on_gpu)} if plan.regions else {}

    def of(self, plan: Plan) -> GpuRunner:
        return self if plan == self.plan else GpuRunner(plan, self.cpu, self._gpu, self._tolerance)

    def execution_for(self, feed: Feed) -> Execution | None:
        return self._executions.get(None)

    def unchecked(self) -> Execution:
        return self._with({i: program.gpu for i, program in self.on_gpu.items()})

    def _with(self, programs: dict[int, Any]) -> Execution:
        return Execution(self.plan, self.cpu.loaded.programs | programs, self.cpu.loaded.sessions)


def _checked(
    region: CompiledRegion, cpu: on_cpu.Program, gpu: Machine, tolerance: float
) -> Checked:
    program = Program(region, gpu, cpu.weights.read)
    rounds = any(term.dtype == "float16" for term in parts_of(region.operations, Term))
    bound = _FLOAT16_MODEL if rounds else EXACT
    if region == cpu.region:
        return Checked(program, cpu, worst_error, bound)
    stricter = partial(_checked, cpu.region, cpu, gpu, tolerance)
    return Checked(program, cpu, worst_error, max(tolerance, bound), stricter)


def obstacles(plan: Plan) -> dict[int, str]:
    """Why compiled regions stay on the CPU."""
    compiled = ((i, r) for i, r in enumerate(plan.regions) if isinstance(r, CompiledRegion))
    return {i: reason for i, region in compiled if (reason := obstacle(region))}
