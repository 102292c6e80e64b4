"""A compiled region on sample inputs, run a step at a time so that candidates can be compared."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu import frame, kernels
from shoal.backends.cpu.execution.program import Array, Choices, Program
from shoal.base.memory import address_of, allocate
from shoal.base.sizes import evaluate
from shoal.tuning.checks import Guarded, difference
from shoal.tuning.logs.records import Result
from shoal.tuning.search import Pass

BACKEND = "shoal-cpu"
# Candidates differ only in the order of their sums, or by Winograd's transforms.
_TOLERANCE = 2e-5


class RegionWorkload:
    """The `Workload` whose problems are the region's operations.

    Where the threads would take chunks of the batch, each runs one chunk. Results are
    checked against those of the plainest kernels if `strict`, and otherwise the program's own.
    """

    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, Array],
        sizes: Mapping[str, int],
        *,
        strict: bool = True,
    ) -> None:
        self._program, self._region = program, program.region
        threads = program.machine.pool.threads
        self.sizes = dict(sizes)
        cuts = program.cuts(sizes, threads)
        if cuts and self._region.batch:
            self.sizes[self._region.batch] = cuts[1]
            inputs = {tensor.name: inputs[tensor.name][: cuts[1]] for tensor in self._region.inputs}
        self._threads_per_frame = 1 if cuts else threads
        self._memories = [self._memory(inputs) for _ in range(threads if cuts else 1)]
        self._configs = [
            kernels.distinct_candidates(
                op, program.machine.cpu, self.sizes, self._threads_per_frame
            )
            for op in self._region.operations
        ]
        self.candidate_counts = [len(configs) for configs in self._configs]
        # The latest program, from which the next takes whatever it has in common.
        trusted = (kernels.trusted(op, program.machine.cpu) for op in self._region.operations)
        self._latest = program.under(Choices(tuple(trusted))) if strict else program
        self._samples = self._sample_steps(self._latest)

    def choices(self, picks: Sequence[int]) -> Choices:
        return Choices(tuple(options[i] for options, i in zip(self._configs, picks, strict=True)))

    def check(self, problem: int, candidate: int) -> Result:
        config = self._configs[problem][candidate]
        configs = list(self._latest.choices.configs)
        configs[problem] = config
        try:
            self._latest = self._latest.under(Choices(tuple(configs)))
            return self.verify(self._latest, problem)
        except (MemoryError, RuntimeError) as error:  # LLVM reports its failures as RuntimeError.
            if isinstance(error, MemoryError) and not candidate:
                raise  # A default that fails is replaced for good, and this one is not at fault.
            message = "out of memory" if isinstance(error, MemoryError) else str(error)
            return Result(BACKEND, kernels.describe(config), None, 0, "disqualified", message)

    def load(self, picks: Sequence[int]) -> Pass:
        program = (self._latest if any(picks) else self._program).under(self.choices(picks))
        return partial(self.timed_pass, program)

    def timed_pass(self, program: Program) -> list[list[float]]:
        """The seconds of each step of each operation."""
        seconds: list[list[float]] = [[] for _ in self._region.operations]
        frames, scratch = self._frames(program, self._memories), self._scratch(program)
        for number, step in enumerate(self._region.steps):
            seconds[step.operation].append(_run_step(program, number, frames, scratch))
        return seconds

    def before_steps(self) -> Iterator[Mapping[int, Array]]:
        """The bytes of every buffer, by its number, as each step in turn finds them."""
        program, memory = self._program, self._memories[0]
        frames, scratch = self._frames(program, self._memories), self._scratch(program)
        buffers = {i: memory[word] for i, word in enumerate(program.words) if word in memory}
        for number in range(len(self._region.steps)):
            yield buffers | program.constants
            _run_step(program, number, frames, scratch)

    def verify(self, program: Program, problem: int, tolerance: float = _TOLERANCE) -> Result:
        """Run one of the program's kernels between redzones, and compare with the trusted one."""
        each = evaluate(program.kernels[problem].scratch_bytes, self.sizes)
        config = kernels.describe(program.choices.configs[problem])
        result = Result(BACKEND, config, None, each * program.machine.pool.threads)
        if problem not in self._samples:
            return result
        number, before, expected = self._samples[problem]
        out = self._out(number)
        guarded = {i: Guarded(len(content)) for i, content in (before | {out: expected}).items()}
        for i, content in before.items():
            guarded[i].content[:] = content
        memory = {program.words[i]: block.content for i, block in guarded.items()}
        scratch = Guarded(result.scratch_bytes)
        _run_step(program, number, self._frames(program, [memory]), scratch.content)
        if not all(block.is_intact() for block in (*guarded.values(), scratch)):
            return replace(result, failure="redzone_modified", message="wrote outside its buffers")
        if not all(np.array_equal(guarded[i].content, content) for i, content in before.items()):
            return replace(result, failure="redzone_modified", message="wrote to an input")
        dtype = self._region.buffers[out].dtype
        message = difference(guarded[out].content.view(dtype), expected.view(dtype), tolerance)
        return replace(result, failure="wrong_result" if message else None, message=message)

    def _sample_steps(
        self, program: Program
    ) -> dict[int, tuple[int, dict[int, NDArray[np.uint8]], NDArray[np.uint8]]]:
        """For each operation with a choice: its first step, that step's inputs and its result."""
        memory = self._memories[0]
        frames, scratch = self._frames(program, self._memories), self._scratch(program)
        samples = {}
        for number, step in enumerate(self._region.steps):
            _run_step(program, number, frames, scratch)
            if step.operation not in samples and self.candidate_counts[step.operation] > 1:
                variable = (i for i in step.operands if i not in program.constants)
                copies = {i: memory[program.words[i]][: self._bytes(i)].copy() for i in variable}
                expected = copies.pop(self._out(number))
                samples[step.operation] = (number, copies, expected)
        return samples

    def _out(self, number: int) -> int:
        step = self._region.steps[number]
        return step.operands[self._region.operations[step.operation].out.buffer or 0]

    def _bytes(self, i: int) -> int:
        return int(evaluate(self._region.buffers[i].bytes, self.sizes))

    def _memory(self, inputs: Mapping[str, Array]) -> dict[int, NDArray[np.uint8]]:
        """Every buffer but the constants, by its word in the frame."""
        slots = enumerate(self._region.slots, frame.HEADER)
        memory = {word: allocate(evaluate(size, self.sizes)) for word, size in slots}
        for i, buffer in enumerate(self._region.buffers):
            if buffer.kind == "input":
                memory[self._program.words[i]] = inputs[buffer.name].reshape(-1).view(np.uint8)
            elif buffer.kind == "output":
                memory[self._program.words[i]] = allocate(self._bytes(i))
        return memory

    def _frames(
        self, program: Program, memories: Sequence[Mapping[int, Array]]
    ) -> NDArray[np.int64]:
        frames = np.stack([program.frame(self.sizes, self._threads_per_frame) for _ in memories])
        for words, memory in zip(frames, memories, strict=True):
            words[list(memory)] = [address_of(array) for array in memory.values()]
        return frames

    def _scratch(self, program: Program) -> NDArray[np.uint8]:
        scratch = allocate(program.scratch_bytes(self.sizes) * program.machine.pool.threads)
        scratch[:] = 0  # Page faults are not the candidate's doing.
        return scratch


def _run_step(
    program: Program, number: int, frames: NDArray[np.int64], scratch: NDArray[np.uint8]
) -> float:
    """Run one step, and return its seconds."""
    job, pool = program.step_job(number, frames, scratch), program.machine.pool
    address = address_of(job)
    start = time.perf_counter()
    pool.run(address, pool.threads)
    return time.perf_counter() - start
