"""Checks and times a region's products in each narrow arithmetic."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Array, Choices, Program
from shoal.backends.cpu.kernels.products.number_formats import MOST_NARROW_DEPTH, Arithmetic
from shoal.backends.cpu.tuning.smoothing import shifts_for
from shoal.backends.cpu.tuning.workload import BACKEND, RegionWorkload
from shoal.base.sizes import evaluate
from shoal.ir.steps import Product
from shoal.ir.storage import widened
from shoal.plan.narrowed import NarrowedRegion, computed_in
from shoal.tuning.logs.records import Result

# A kernel with less of the time than this is not worth compiling again.
_LEAST_SHARE = 0.003
# Passes of some microseconds are noisy, and cheap to repeat.
_LEAST_PASSES, _MOST_PASSES, _TIMING_SECONDS = 3, 60, 0.02
# A row is judged by a layer's notes outside its kernel. That can outweigh a small layer's gain.
_JUDGING_SECONDS = 35e-9


class FormatTrials:
    """`program` is exact, and has its default choices."""

    def __init__(
        self, program: Program, inputs: Mapping[str, Array], sizes: Mapping[str, int]
    ) -> None:
        self._program, self._workload = (
            program,
            RegionWorkload(program, inputs, sizes, strict=False),
        )
        self.sizes = self._workload.sizes
        operations = program.region.operations
        self._results: list[dict[str, Result]] = [{} for _ in operations]
        self._seconds = [sum(steps) for steps in self._workload.timed_pass(program)]
        self.seconds = sum(self._seconds)
        # Their packed weights stay for the trials of the whole model that follow.
        self._programs: list[Program] = []
        self.shifts = dict(self._evened())

    def _evened(self) -> Iterator[tuple[int, bytes]]:
        region = self._program.region
        for number, memory in enumerate(self._workload.before_steps()):
            step = region.steps[number]
            if isinstance(op := region.operations[step.operation], Product) and not op.is_integer:
                a, weights = (step.operands[x.buffer or 0] for x in (op.a, op.weights))
                stored = self._program.weights.read(region.buffers[weights].name)
                content = widened(stored, op.weights.storage)
                own = {name: evaluate(dim, self.sizes) for name, dim in step.sizes}
                yield number, shifts_for(op, memory[a], content, self.sizes | own)

    def time(self, arithmetic: Arithmetic, steps: Iterable[int], deadline: float) -> None:
        """Try the products of these steps, the heaviest first, for as long as there is time."""
        exact, machine = self._program, self._program.machine
        operations, total = list(exact.region.operations), self.seconds
        # Packing, checking and timing come after the compiling, as do the trials of the whole.
        deadline -= max(0.0, deadline - time.monotonic()) * 0.3
        narrowed = []
        wanted = {exact.region.steps[number].operation for number in steps}
        for i in sorted(wanted, key=lambda i: -self._seconds[i]):
            op = operations[i]
            if not isinstance(op, Product) or op.depth > MOST_NARROW_DEPTH:
                continue
            if self._seconds[i] < _LEAST_SHARE * total or time.monotonic() > deadline:
                break
            operations[i] = computed_in(arithmetic.name, op)
            machine.kernels.load(operations[i], kernels.candidates(operations[i], machine.cpu)[0])
            narrowed.append(i)
        if not narrowed:
            return
        region = NarrowedRegion(**vars(exact.region), shifts=self.shifts)
        region = replace(region, operations=tuple(operations))
        with np.errstate(all="ignore"):  # Weights that are not finite fail the check instead.
            program = exact.under(Choices.default(region, machine.cpu), region)
        # How far one layer may err is for the outputs to say. This finds NaN and stray writes.
        checked = {i: self._workload.verify(program, i, math.inf) for i in narrowed}
        for i in (i for i, result in checked.items() if result.failure):
            operations[i] = exact.region.operations[i]
        region = replace(region, operations=tuple(operations))
        self._programs.append(
            program := program.under(Choices.default(region, machine.cpu), region)
        )
        count = max(_LEAST_PASSES, min(_MOST_PASSES, int(_TIMING_SECONDS / total)))
        passes = [[self._workload.timed_pass(p) for p in (exact, program)] for _ in range(count)]
        judging = _JUDGING_SECONDS * (self.sizes[region.batch] if region.batch else 1)
        for i, result in checked.items():
            before, after = np.min([[each[i] for each in pair] for pair in passes], 0).mean(1)
            plain = Result(BACKEND, kernels.describe(exact.choices.configs[i]), float(before))
            first = self._results[i].setdefault("float32", plain).seconds or 0.0
            # Each format is timed beside float32, so a machine that drifts favours none.
            seconds = None if result.failure else float(first * (after + judging) / before)
            self._results[i][arithmetic.name] = replace(result, seconds=seconds)

    def results_of(self, step: int) -> dict[str, Result]:
        """By arithmetic."""
        found = self._results[self._program.region.steps[step].operation]
        return {
            name: replace(result, config={"arithmetic": name, **result.config})
            for name, result in (found or {"float32": Result(BACKEND, {}, None)}).items()
        }

    def seconds_of(self, step: int) -> dict[str, float]:
        return {name: r.seconds for name, r in self.results_of(step).items() if r.seconds}
