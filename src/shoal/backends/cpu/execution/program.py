"""A compiled region: its kernels and weights loaded, run by one native call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu import frame, kernels
from shoal.backends.cpu.execution import chunks, noise_totals
from shoal.backends.cpu.execution.prepared import PreparedJob
from shoal.backends.cpu.language import Cpu, compiler_version
from shoal.backends.cpu.loading.objects import KernelLoader, load_functions
from shoal.backends.cpu.loading.weights import Weights
from shoal.backends.cpu.threads import runtime
from shoal.backends.cpu.threads.pool import ThreadPool
from shoal.base.cache import Cache
from shoal.base.memory import Recycler, address_of, allocate
from shoal.base.recent import Recent
from shoal.base.sizes import Dim, Dims, Shape, evaluate, name_of
from shoal.errors import InputError
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Buffer, GaveUp, Product, Step, Tensor
from shoal.plan.narrowed import metered_steps, takes_lengths
from shoal.tuning.logs.records import Record, Result

Array = NDArray[Any]

# What one unusually large feed needed is given back by the next small one.
_MOST_IDLE_BYTES = 64 << 20


@dataclass(frozen=True)
class Choices:
    """A config for each operation, and the size of a chunk (see `chunks`)."""

    configs: tuple[kernels.Config, ...]
    chunk: int = chunks.CHUNKS[0]

    @classmethod
    def default(cls, region: CompiledRegion, cpu: Cpu) -> Choices:
        return cls(tuple(kernels.candidates(operation, cpu)[0] for operation in region.operations))


@dataclass(frozen=True)
class Machine:
    """What all programs of one session share."""

    cpu: Cpu
    cache: Cache
    pool: ThreadPool

    @cached_property
    def kernels(self) -> KernelLoader:
        return KernelLoader(self.cpu, self.cache)

    @cached_property
    def bookkeepers(self) -> dict[str, int]:
        """The addresses of the steps of `noise_totals`."""
        return load_functions(["clear", "judge"], noise_totals.functions, self.cpu, self.cache)

    def record(
        self,
        name: str,
        sizes: Mapping[str, int],
        count: int,
        results: Sequence[Result],
        winner: int | None,
    ) -> Record:
        device = f"{self.cpu}, threads={self.pool.threads}"
        return Record(name, dict(sizes), device, compiler_version(), count, tuple(results), winner)


@dataclass(frozen=True)
class _Launch:
    """All of a run that follows from its sizes. `job` lacks only the addresses of memory.

    `frames` are where each frame starts in the job, and `edges` the words of each for its edges.
    """

    job: NDArray[np.int64]
    frames: range
    edges: NDArray[np.int64]
    shapes: list[list[int]]
    workspace_bytes: int

    @cached_property
    def has_large_outputs(self) -> bool:
        return any(4 * math.prod(shape) >= Recycler.LEAST_BYTES for shape in self.shapes)

    threads: int


class Program:
    def __init__(
        self, region: CompiledRegion, choices: Choices, machine: Machine, weights: Weights
    ) -> None:
        self.region, self.choices, self.machine, self.weights = region, choices, machine, weights
        with machine.kernels.compiling(zip(region.operations, choices.configs, strict=True)):
            self.constants = weights.of(region, choices.configs, machine.cpu)
        self.kernels = list(map(machine.kernels.load, region.operations, choices.configs))
        self._workspaces = machine.pool.workspaces()
        self._launches, self._recycler = Recent[_Launch](), Recycler()

        # A buffer has the same word in any arithmetic, so all that may get a page have room for it.
        operations = [region.operations[step.operation] for step in region.steps]
        pages = sum(isinstance(op, Product) or takes_lengths(op) for op in operations)
        no_page = frame.HEADER + len(region.slots) + pages
        first_buffer = no_page + 1
        first_symbol = first_buffer + len(region.buffers)
        self.words = [
            frame.HEADER + buffer.slot if buffer.kind == "temporary" else first_buffer + i
            for i, buffer in enumerate(region.buffers)
        ]
        needs = [_given(step, self.kernels[step.operation].sizes) for step in region.steps]
        word_of = {dim: i for i, dim in enumerate(dict.fromkeys(chain(*needs)), first_symbol)}
        self.sizes: dict[int, Dim] = {i: x for x, i in word_of.items() if not isinstance(x, int)}
        self._edges = [
            (word, b)
            for word, b in zip(self.words, region.buffers, strict=True)
            if b.kind in ("input", "output")
        ]
        self._blank = np.zeros(first_symbol + len(word_of), np.int64)
        self._blank[first_symbol:] = [dim if isinstance(dim, int) else 0 for dim in word_of]
        for i, array in self.constants.items():
            self._blank[self.words[i]] = address_of(array)
        calls = [
            (
                self.kernels[step.operation].address,
                [*(self.words[i] for i in step.operands), *(word_of[dim] for dim in dims)],
            )
            for step, dims in zip(region.steps, needs, strict=True)
        ]
        self._slots, self._first_step = region.slots, 0
        metered = metered_steps(region)
        for number, op in enumerate(operations):
            if takes_lengths(op) and number not in metered:
                calls[number][1].append(no_page)
        if metered:
            calls = self._with_noise_totals(calls)
        self._operands = [np.array(words, np.int64) for _, words in calls]
        addresses = zip(
            (kernel for kernel, _ in calls), map(address_of, self._operands), strict=True
        )
        self.table = np.array(list(addresses), np.int64)
        self._index_edges_and_sizes()

    def _index_edges_and_sizes(self) -> None:
        """Whatever spares a call some work: a decoder brings dozens of tensors, and a new size."""
        tensors: list[Buffer | Tensor] = [self._noise_totals.result] if self._first_step else []
        tensors += self.region.outputs
        shapes: dict[Shape, int] = {}
        self._results = [
            (t.name, shapes.setdefault(t.shape, len(shapes)), np.dtype(t.dtype)) for t in tensors
        ]
        self._shapes = list(shapes)
        self._edge_names = [(b.name, b.kind == "input") for _, b in self._edges]
        self._edge_words = np.array([word for word, _ in self._edges], np.int64)
        self._size_words = np.array(list(self.sizes), np.int64)
        self._size_dims, self._slot_dims = Dims(self.sizes.values()), Dims(self._slots)
        self._scratch_dims = list({kernel.scratch_bytes for kernel in self.kernels})

    def _with_noise_totals(self, calls: list[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
        """Make room for what narrowed steps note, and add the steps that total it."""
        machine, first = self.machine, len(self._blank)
        self._noise_totals = own = noise_totals.NoiseTotals(
            self.region, self.choices.configs, machine.cpu, first
        )
        self._blank = np.append(self._blank, own.words)
        self._slots, self._first_step = self._slots + own.slots, 1
        self.sizes |= own.sizes
        self._edges.append((first, own.result))
        for number, words in own.further_operands().items():
            calls[number][1].extend(words)
        operands, keepers = own.operands(self.words), machine.bookkeepers
        return [(keepers["clear"], operands), *calls, (keepers["judge"], operands)]

    def under(self, choices: Choices, region: CompiledRegion | None = None) -> Program:
        """Under other choices, and perhaps for the region in another arithmetic."""
        region = region or self.region
        if choices == self.choices and region is self.region:
            return self
        return Program(region, choices, self.machine, self.weights)

    def run(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], *, alone: bool = False
    ) -> dict[str, Array]:
        """Inputs are contiguous, aligned, and of the shapes that the plan gives at `sizes`."""
        threads = 1 if alone else self.machine.pool.threads
        launch = self._launch(sizes, threads)
        outputs = self._outputs(launch)
        workspace = self._workspace(launch.workspace_bytes)
        try:
            job = self._job(launch, inputs, outputs, workspace[1])
            self.machine.pool.run(address_of(job), launch.threads)
        finally:
            self._workspaces.append(workspace)
        self.complain(job, launch.frames)
        return outputs

    def prepare(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], *, alone: bool = False
    ) -> PreparedJob:
        """A run on these very arrays, in one piece, which is cheap to repeat."""
        pool = self.machine.pool
        threads = 1 if alone else pool.threads
        launch = self._launch(sizes, threads, whole=True)
        # Scratch has room for any size, and a small run touches little of it.
        outputs, workspace = self._outputs(launch), allocate(launch.workspace_bytes, dense=False)
        job = self._job(launch, inputs, outputs, address_of(workspace))
        complain = partial(self.complain, job, launch.frames)
        keep = (workspace, [inputs[tensor.name] for tensor in self.region.inputs])
        words = job[launch.frames.start :]
        places = {buffer.name: words[word : word + 1] for word, buffer in self._edges}
        return PreparedJob(job, words, places, outputs, pool, launch.threads, complain, keep)

    def is_small(self, sizes: Mapping[str, int], most_bytes: int) -> bool:
        """Whether a run is not cut into chunks, and its temporaries fit in so much memory."""
        launch = self._launch(sizes, self.machine.pool.threads)
        return len(launch.frames) == 1 and bool(launch.job[runtime.SCRATCH] <= most_bytes)

    def cuts(self, sizes: Mapping[str, int], threads: int) -> list[int] | None:
        return chunks.cuts(self.region, self.choices.chunk, sizes, threads)

    def frame(self, sizes: Mapping[str, int], threads: int) -> NDArray[np.int64]:
        """A frame that lacks only the addresses of inputs, outputs and slots."""
        words = self._blank.copy()
        words[frame.THREADS] = threads
        words[self._size_words] = self._size_dims.at(sizes)
        return words

    def scratch_bytes(self, sizes: Mapping[str, int]) -> int:
        return whole_lines(max([evaluate(dim, sizes) for dim in self._scratch_dims]))

    def step_job(
        self, number: int, frames: NDArray[np.int64], scratch: NDArray[np.uint8]
    ) -> NDArray[np.int64]:
        """A job of one step, on frames that have all their memory. The threads divide `scratch`."""
        job = runtime.job(self.table[self._first_step + number][None], frames)
        job[runtime.WORKSPACE] = address_of(scratch)
        job[runtime.THREAD_BYTES] = len(scratch) // self.machine.pool.threads
        return job

    def _launch(self, sizes: Mapping[str, int], threads: int, *, whole: bool = False) -> _Launch:
        key = (threads, whole, *sizes.items())
        if found := self._launches.get(key):
            return found
        threads = 1 if chunks.is_light(self.region, sizes) else threads
        cuts = None if whole else self.cuts(sizes, threads)
        return self._launches.put(key, self._new_launch(sizes, threads, cuts))

    def _outputs(self, launch: _Launch) -> dict[str, Array]:
        shapes = launch.shapes
        empty = self._recycler.empty if launch.has_large_outputs else np.empty
        return {name: empty(shapes[i], dtype) for name, i, dtype in self._results}

    def _job(
        self,
        launch: _Launch,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        workspace: int,
    ) -> NDArray[np.int64]:
        """The job with every address filled in."""
        job = launch.job.copy()
        job[runtime.WORKSPACE] = workspace
        addresses = [
            address_of(inputs[name] if is_input else outputs[name])
            for name, is_input in self._edge_names
        ]
        if len(launch.frames) == 1:
            job[launch.edges] = addresses
        else:  # Each frame holds how far into the edges its chunk starts.
            job[launch.edges] += addresses * len(launch.frames)
        return job

    def _new_launch(
        self, sizes: Mapping[str, int], threads: int, cuts: list[int] | None
    ) -> _Launch:
        shapes = [[evaluate(dim, sizes) for dim in shape] for shape in self._shapes]
        batch = self.region.batch
        if batch is None or cuts is None:
            frames = self.frame(sizes, threads)[None]
        else:
            pieces = [{**sizes, batch: rows} for rows in np.diff(cuts).tolist()]
            frames, sizes = np.stack([self.frame(piece, 1) for piece in pieces]), pieces[0]
            for word, buffer in self._edges:
                frames[:, word] = np.array(cuts[:-1]) * evaluate(buffer.bytes, {**sizes, batch: 1})
        slots = map(whole_lines, self._slot_dims.at(sizes))
        *offsets, slot_bytes = accumulate(slots, initial=0)
        frames[:, frame.HEADER : frame.HEADER + len(offsets)] = offsets
        # With chunks each thread has slots of its own; otherwise only its scratch.
        thread_bytes = self.scratch_bytes(sizes) + (slot_bytes if cuts else 0)
        job = runtime.job(self.table, frames)
        job[runtime.SLOTS], job[runtime.SCRATCH] = len(offsets), slot_bytes
        job[runtime.THREAD_BYTES] = thread_bytes
        starts = range(len(job) - frames.size, len(job), len(self._blank))
        edges = np.add.outer(starts, self._edge_words).ravel()
        workspace_bytes = thread_bytes * threads + (0 if cuts else slot_bytes)
        return _Launch(job, starts, edges, shapes, workspace_bytes, threads)

    def _workspace(self, size: int) -> tuple[NDArray[np.uint8], int]:
        """Memory and its address."""
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            pass
        else:
            if size <= len(workspace[0]) <= max(16 * size, _MOST_IDLE_BYTES):
                return workspace
        # Untouched pages cost nothing, and room to spare saves growing for every longer row.
        memory = allocate(size + size // 4)
        return memory, address_of(memory)

    def complain(self, job: NDArray[np.int64], frames: range) -> None:
        for start in frames:
            if job[start + frame.FAULTS]:
                raise self._index_error(job[start:])
        for start in frames:
            if job[start + frame.GAVE_UP]:
                raise GaveUp("it leads to NaN, or to values that a kernel does not take")

    def _index_error(self, words: NDArray[np.int64]) -> InputError:
        number = list(self.table[self._first_step :, 1]).index(words[frame.FAULT_STEP])
        step = self.region.steps[number]
        buffers = (self.region.buffers[i] for i in step.operands)
        names = ", ".join(repr(buffer.name) for buffer in buffers if buffer.kind == "input")
        index, size = words[frame.FAULT_INDEX], words[frame.FAULT_SIZE]
        return InputError(
            f"index {index} is out of range for a table of {size} entries"
            + (f", in a lookup that reads {names}" if names else ""),
            hint=f"keep indices below {size}; for text, use the model's own tokenizer",
        )


def _given(step: Step, sizes: Shape) -> Shape:
    """With the step's own values for the symbols that its operation leaves to it."""
    own = dict[str | None, Dim](step.sizes)
    return tuple(own.get(name_of(dim), dim) for dim in sizes) if own else sizes


def whole_lines(size: int) -> int:
    """Rounded up with a spare line, so that neighbours neither share a line nor alias in cache."""
    return (size + 127) // 64 * 64
