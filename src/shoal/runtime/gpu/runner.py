"""A plan loaded on a GPU."""

from __future__ import annotations

from functools import partial
from typing import Any

from shoal.backends.cpu.execution import program as on_cpu
from shoal.backends.cuda.checked import Checked
from shoal.backends.cuda.lowering import obstacle
from shoal.backends.cuda.program import CudaMachine, CudaProgram
from shoal.ir.parts import parts_of
from shoal.ir.regions import CompiledRegion, Loop, Plan
from shoal.ir.steps import Term
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.execution.execution import Execution
from shoal.runtime.execution.replays import Replays
from shoal.runtime.execution.runner import Runner
from shoal.runtime.tolerance.precision import worst_error
from shoal.tuning.checks import EXACT

# How far a model's own roundings to float16 may move an output by falling the other way.
_FLOAT16_MODEL = 1e-2


class GpuRunner(Runner):
    """`cpu` has the plan in the model's own types. `on_gpu` and `obstacles` are by region."""

    def __init__(self, plan: Plan, cpu: Runner, gpu: CudaMachine, tolerance: float) -> None:
        self.plan, self.variants, self.cpu = plan, cpu.variants, cpu
        self._gpu, self._tolerance = gpu, tolerance
        self.replays, self.obstacles = Replays(cpu.plan), obstacles(cpu.plan)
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
        return self.cpu.loaded.with_programs(self.plan, programs)


def _checked(
    region: CompiledRegion, cpu: on_cpu.Program, gpu: CudaMachine, tolerance: float
) -> Checked:
    program = CudaProgram(region, gpu, cpu.weights.read)
    rounds = any(term.dtype == "float16" for term in parts_of(region.operations, Term))
    bound = _FLOAT16_MODEL if rounds else EXACT
    if region == cpu.region:
        return Checked(program, cpu, worst_error, bound)
    stricter = partial(_checked, cpu.region, cpu, gpu, tolerance)
    return Checked(program, cpu, worst_error, max(tolerance, bound), stricter)


def obstacles(plan: Plan) -> dict[int, str]:
    """Why compiled regions stay on the CPU."""
    compiled = ((i, r) for i, r in enumerate(plan.regions) if isinstance(r, CompiledRegion))
    steady = (r.body.regions[0] for r in plan.regions if isinstance(r, Loop) and r.is_steady)
    in_loops = dict.fromkeys(steady, "a loop repeats it in the CPU's own code")
    return in_loops | {i: reason for i, region in compiled if (reason := obstacle(region))}
