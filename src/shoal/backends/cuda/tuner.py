"""Tunes a region on the GPU for one sample: first each problem, then the region as a whole."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shoal.backends.cuda.candidates import GENERATED, MOST_SCRATCH, CudaCandidate
from shoal.backends.cuda.program import CudaProgram, Launch, Sizes
from shoal.plan.explain import title
from shoal.tuning.logs.records import CUDNN, Record, Result
from shoal.tuning.search import Pass, Standing, search
from shoal.tuning.whole_runs import Contender, compare_runs

# On ResNet-50, the best of 8 plans is as fast as the best of 60.
_MOST_ENGINES = 8
_CONTEST_SECONDS = 1.0


@dataclass(frozen=True)
class _Unfetched:
    """An output that comes to the host only if NumPy looks at it."""

    fetch: Callable[[], Any]

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        return self.fetch()


class _GpuWorkload:
    """The `Workload` of a region. Only candidates that have passed their checks get a number.

    So one that failed never runs again, and the generated kernel always has a place.
    """

    def __init__(self, program: CudaProgram, sizes: Sizes) -> None:
        self._program, self._sizes = program, sizes
        self.sources = program.candidates(sizes)
        firsts = [(each.first(), each.generated) for each in self.sources]
        self.sound = [[a] if a.result == b.result else [a, b] for a, b in firsts]
        self.candidate_counts = [1 + _MOST_ENGINES if each.graphs else 1 for each in self.sources]

    def check(self, problem: int, candidate: int) -> Result:
        sound = self.sound[problem]
        while len(sound) <= candidate and (found := self.sources[problem].next_engine()):
            sound.append(found)
        if candidate < len(sound):
            return sound[candidate].result
        return Result(CUDNN, {}, None, failure="disqualified")

    def launch(self, picks: Sequence[int]) -> Launch:
        chosen: list[CudaCandidate] = [each[i] for each, i in zip(self.sound, picks, strict=True)]
        return Launch(self._program, self._sizes, chosen)

    def load(self, picks: Sequence[int]) -> Pass:
        return partial(self._timed_pass, self.launch(picks))

    def _timed_pass(self, launch: Launch) -> list[list[float]]:
        program, seconds = self._program, [list[float]() for _ in self.sound]
        times = program.machine.device.timed(launch.calls(program.memory_for(launch)))
        for step, each in zip(program.lowered.steps, times, strict=True):
            seconds[step.operation].append(each)
        return seconds


def tune(
    program: CudaProgram,
    inputs: Mapping[str, Any],
    sizes: Sizes,
    expected: Mapping[str, Any],
    tolerance: float,
    deadline: float,
) -> list[Record]:
    """`expected` are the CPU's outputs. Nothing is remembered unless the GPU's agree with them."""
    machine, rounded = program.machine, program.range_of(sizes)
    device = machine.device
    with device.turn():
        workload = _GpuWorkload(program, rounded)
        default = workload.launch([0] * len(workload.sound))
        # With room for any candidate's scratch the memory stays put, and the sample in it.
        default.bytes += MOST_SCRATCH
        program.run_launch(default, inputs, sizes)
        standings = [Standing({0: each[0].result}) for each in workload.sound]
        if not machine.rules.deterministic:
            standings = search(workload, deadline - _CONTEST_SECONDS)
        picks = [[0] * len(standings), [standing.winner() for standing in standings]]
        launches = [workload.launch(each) for each in picks[: 1 + any(picks[1])]]
        # The time of copying from the host would drown the difference.
        resident = {t.name: device.put(inputs[t.name]) for t in program.region.inputs}

        def run(launch: Launch) -> list[_Unfetched]:
            outputs = program.run_launch(launch, resident, sizes).values()
            return [_Unfetched(partial(device.get, x)) for x in outputs]

        contenders = [
            Contender(GENERATED, {"kernels": name}, partial(run, launch))
            for name, launch in zip(("default", "tuned"), launches, strict=False)
        ]
        for launch in launches:
            run(launch)
        finish = max(deadline, time.monotonic() + _CONTEST_SECONDS / 4)
        results, winner = compare_runs(
            contenders,
            [expected[t.name] for t in program.region.outputs],
            finish,
            tolerance=tolerance,
        )
        if winner is not None:
            program.remember(launches[winner])
        program.release()
    records = []
    for number, (problem, standing) in enumerate(
        zip(program.lowered.problems, standings, strict=True)
    ):
        sound = [standing.results.get(i, c.result) for i, c in enumerate(workload.sound[number])]
        count = sum(step.operation == number for step in program.lowered.steps)
        tried = [*sound, *workload.sources[number].failures]
        records.append(
            machine.record(title(problem.op), rounded, count, tried, picks[winner or 0][number])
        )
    return [*records, machine.record("whole region", rounded, 1, results, winner)]
