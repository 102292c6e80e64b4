"""What runs on the GPU and by which kernel, and what stays on the CPU and why."""

import json
from collections.abc import Iterator, Mapping

from shoal.backends.cuda.checked import Checked
from shoal.backends.cuda.program import CudaMachine
from shoal.backends.mixed import General
from shoal.ir.regions import CompiledRegion, OrtRegion
from shoal.plan.explain import compiled_lines, listing, title, uncompiled_lines
from shoal.runtime.execution.explain import general_lines
from shoal.runtime.gpu.runner import GpuRunner


def explain(
    runner: GpuRunner, machine: CudaMachine, sessions: Mapping[int, General]
) -> Iterator[str]:
    gpu, plan = machine.device.gpu, runner.plan
    mode = ", deterministic" if machine.rules.deterministic else ""
    yield (
        f"cuda:{gpu.number}, {gpu.name}, compute capability {gpu.capability}, "
        f"cuDNN {gpu.cudnn_version}{mode}"
    )
    yield from (f"not compiled: {note}" for note in plan.notes)
    if not plan.regions:
        yield from general_lines("the whole model, on the CPU", sessions[0], ())
    for i, region in enumerate(plan.regions):
        if isinstance(region, OrtRegion):
            yield from general_lines(f"region {i}, on the CPU", sessions[i], region.nodes)
        elif not isinstance(region, CompiledRegion):
            yield from uncompiled_lines(f"region {i}, on the CPU", region)
        elif i in runner.obstacles:
            yield f"region {i}, on the CPU: generated kernels, since {runner.obstacles[i]}"
            yield from compiled_lines(region)
        else:
            yield f"region {i}, on the GPU"
            yield from _on_gpu(runner.on_gpu[i])


def _on_gpu(checked: Checked) -> Iterator[str]:
    program, lowered = checked.gpu, checked.gpu.lowered
    if checked.distrust:
        yield f"  not in use: {checked.distrust}"
    for number, problem in enumerate(lowered.problems):
        yield f"  kernel {number}: {title(problem.op)}"
    for number, step in enumerate(lowered.steps):
        yield from listing(f"  step {number}, kernel {step.operation}", step.nodes)
    for launch in list(program.launches.values()):
        sizes = ", ".join(f"{name}={size}" for name, size in launch.sizes.items()) or "all feeds"
        state = "tuned" if program.tuned(launch.sizes) else "untuned"
        form = "CUDA graph" if launch.is_capturable else "separate launches, since capture fails,"
        yield f"  {form} for {sizes}, {state}, in {launch.bytes:,} bytes:"
        for number, pick in enumerate(launch.picks):
            config = pick.result.config
            kind = f"cuDNN {json.dumps(config)}" if config else "generated"
            excuse = f", since cuDNN failed: {pick.excuse}" if pick.excuse else ""
            yield f"    kernel {number}: {kind}{excuse}"
