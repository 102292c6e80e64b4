"""A compiled region: its kernels and weights loaded, run by one native call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu import frame, kernels, runtime
from shoal.backends.cpu.language import Cpu
from shoal.backends.cpu.objects import CompiledKernel, load_kernel
from shoal.backends.cpu.pool import Pool
from shoal.backends.cpu.weights import Packed, pack_all
from shoal.cache import Cache
from shoal.errors import InputError
from shoal.memory import address_of, allocate
from shoal.plan.dims import evaluate, product
from shoal.plan.graph import static
from shoal.plan.steps import Buffer, CompiledRegion, Linear, symbols_in

Array = NDArray[Any]

# Below this many rows of a matrix product, reading all weights on every thread costs too much.
_LEAST_CHUNK = 96
_MOST_IMBALANCE = 1.04
# The default first.
CHUNKS = (512, 0, 256, 1024)


@dataclass(frozen=True)
class Choices:
    """A config for each operation, and how many rows of a product a thread takes at a time.

    With `chunk` 0 the threads always share each step, and never take whole rows of the batch.
    """

    configs: tuple[kernels.Config, ...]
    chunk: int = CHUNKS[0]

    @classmethod
    def default(cls, region: CompiledRegion, cpu: Cpu) -> Choices:
        return cls(tuple(kernels.candidates(operation, cpu)[0] for operation in region.operations))


@dataclass(frozen=True)
class Machine:
    """What all programs of one session share."""

    cpu: Cpu
    cache: Cache
    pool: Pool


class Program:
    """`source` gives the constants: a reader of their bytes by name, or another program."""

    def __init__(
        self,
        region: CompiledRegion,
        choices: Choices,
        machine: Machine,
        source: Callable[[str], NDArray[np.uint8]] | Program,
    ) -> None:
        self.region, self.choices, self.machine = region, choices, machine
        self.kernels = [self._kernel(i, source) for i in range(len(region.operations))]
        self._load_constants(source)
        # Idle working memory. There is one block for each caller that has run at the same time.
        self._workspaces: list[NDArray[np.uint8]] = (
            source._workspaces if isinstance(source, Program) else []
        )

        first_buffer = frame.HEADER + len(region.slots)
        self.words = [
            frame.HEADER + buffer.slot if buffer.kind == "temporary" else first_buffer + i
            for i, buffer in enumerate(region.buffers)
        ]
        symbols = symbols_in(region.operations)
        self._symbols = {
            name: first_buffer + len(region.buffers) + i for i, name in enumerate(symbols)
        }
        self._edges = [
            (i, b) for i, b in enumerate(region.buffers) if b.kind in ("input", "output")
        ]
        self._template = np.zeros(first_buffer + len(region.buffers) + len(symbols), np.int64)
        for i, array in self.constants.items():
            self._template[self.words[i]] = address_of(array)
        needs = [[self._symbols[name] for name in symbols_in(op)] for op in region.operations]
        self._operands = [
            np.array([*(self.words[i] for i in step.operands), *needs[step.operation]], np.int64)
            for step in region.steps
        ]
        calls = zip(region.steps, self._operands, strict=True)
        self._table = np.array(
            [(self.kernels[step.operation].address, address_of(words)) for step, words in calls],
            np.int64,
        )
        self._scratch = {kernel.scratch_bytes for kernel in self.kernels}
        self._product_rows = {
            product(op.shape[:-1]) for op in region.operations if isinstance(op, Linear)
        }

    def under(self, choices: Choices) -> Program:
        return (
            self if choices == self.choices else Program(self.region, choices, self.machine, self)
        )

    def run(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], *, alone: bool = False
    ) -> dict[str, Array]:
        """Inputs are contiguous, aligned, and of the shapes that the plan gives at `sizes`."""
        outputs = {
            tensor.name: np.empty([evaluate(dim, sizes) for dim in tensor.shape], tensor.dtype)
            for tensor in self.region.outputs
        }
        pool = self.machine.pool
        # While another caller has the pool, this one works on its own thread.
        alone = alone or pool.threads == 1 or not pool.turn.acquire(blocking=False)
        try:
            self._launch({"input": inputs, "output": outputs}, sizes, 1 if alone else pool.threads)
        finally:
            if not alone:
                pool.turn.release()
        return outputs

    def cuts(self, sizes: Mapping[str, int], threads: int) -> list[int] | None:
        """Where to cut the batch into chunks for the threads, or None to run it in one piece."""
        batch, chunk = self.region.batch, self.choices.chunk
        if batch is None or not chunk or sizes[batch] < max(2, threads):
            return None
        rows = sizes[batch]
        work = max((evaluate(dim, sizes) for dim in self._product_rows), default=0)
        uneven = -(-rows // threads) * threads > rows * _MOST_IMBALANCE
        count = min(rows, max(1, round(work / (chunk * threads))) * threads)
        if uneven or count == 1 or work < _LEAST_CHUNK * threads:
            return None
        # The longer chunks come first, so that each thread draws its share of them.
        each, longer = divmod(rows, count)
        return [i * each + min(i, longer) for i in range(count + 1)]

    def frame(self, sizes: Mapping[str, int], threads: int) -> NDArray[np.int64]:
        """A frame that lacks only the addresses of inputs, outputs and slots."""
        words = self._template.copy()
        words[frame.THREADS] = threads
        for name, word in self._symbols.items():
            words[word] = sizes[name]
        return words

    def scratch_bytes(self, sizes: Mapping[str, int]) -> int:
        return _whole_lines(max(evaluate(dim, sizes) for dim in self._scratch))

    def run_step(self, number: int, frames: NDArray[np.int64], scratch: NDArray[np.uint8]) -> None:
        """Run one step on frames whose memory is all their own. The threads divide `scratch`."""
        pool = self.machine.pool
        with pool.turn:
            each = len(scratch) // pool.threads
            self._execute(
                range(number, number + 1), frames, 0, address_of(scratch), each, pool.threads
            )

    def _execute(
        self,
        steps: range,
        frames: NDArray[np.int64],
        slots: int,
        scratch: int,
        thread_bytes: int,
        threads: int,
    ) -> None:
        """Each thread's scratch, and its first `slots` slots, lie `thread_bytes` further on."""
        job = np.zeros(runtime.JOB_WORDS + len(steps) + 1, np.int64)
        start = address_of(job)
        job[runtime.PROGRAM] = address_of(self._table) + 16 * steps.start
        job[runtime.STEPS], job[runtime.ENDS] = len(steps), start + 8 * runtime.JOB_WORDS
        job[runtime.FRAMES], job[runtime.SLOTS] = address_of(frames), slots
        job[runtime.FRAME_COUNT], job[runtime.FRAME_WORDS] = frames.shape
        job[runtime.SCRATCH], job[runtime.THREAD_BYTES] = scratch, thread_bytes
        self.machine.pool.run(start, alone=threads == 1)
        if frames[:, frame.FAULTS].any():
            raise self._index_error(frames[frames[:, frame.FAULTS].argmax()])

    def _launch(
        self, edges: Mapping[str, Mapping[str, Array]], sizes: Mapping[str, int], threads: int
    ) -> None:
        batch, cuts = self.region.batch, self.cuts(sizes, threads)
        if batch is None or cuts is None:
            frames = self.frame(sizes, threads)[None]
        else:
            pieces = [{**sizes, batch: rows} for rows in np.diff(cuts).tolist()]
            frames, sizes = np.stack([self.frame(piece, 1) for piece in pieces]), pieces[0]
        for i, buffer in self._edges:
            array = edges[buffer.kind][buffer.name]
            frames[:, self.words[i]] = address_of(array)
            if cuts:
                frames[:, self.words[i]] += np.array(cuts[:-1]) * (array.nbytes // len(array))
        offsets = [0]
        for dim in self.region.slots:
            offsets.append(offsets[-1] + _whole_lines(evaluate(dim, sizes)))
        slot_bytes = offsets.pop()
        thread_bytes = self.scratch_bytes(sizes) + (slot_bytes if cuts else 0)
        workspace = self._workspace(thread_bytes * threads + (0 if cuts else slot_bytes))
        try:
            start = address_of(workspace)
            frames[:, frame.HEADER : frame.HEADER + len(offsets)] = [start + at for at in offsets]
            self._execute(
                range(len(self._table)),
                frames,
                len(offsets),
                start + slot_bytes,
                thread_bytes,
                threads,
            )
        finally:
            self._workspaces.append(workspace)

    def _workspace(self, size: int) -> NDArray[np.uint8]:
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            return allocate(size)
        # Untouched pages cost nothing, and room to spare saves growing for every longer row.
        return workspace if len(workspace) >= size else allocate(size + size // 4)

    def _kernel(self, i: int, source: object) -> CompiledKernel:
        config = self.choices.configs[i]
        if isinstance(source, Program) and source.choices.configs[i] == config:
            return source.kernels[i]
        return load_kernel(self.region.operations[i], config, self.machine.cpu, self.machine.cache)

    def _load_constants(self, source: Callable[[str], NDArray[np.uint8]] | Program) -> None:
        """Fill `constants`, by buffer, sharing with `source` whatever is laid out alike."""
        buffers = self.region.buffers
        self._packed: dict[int, Packed] = {}
        for number, (op, config) in enumerate(
            zip(self.region.operations, self.choices.configs, strict=True)
        ):
            if isinstance(op, Linear) and config and op.weights.buffer is not None:
                steps = (step for step in self.region.steps if step.operation == number)
                self._pack(
                    [step.operands[op.weights.buffer] for step in steps], config.vectors, source
                )
        self.constants: dict[int, Array] = {i: packed.panels for i, packed in self._packed.items()}
        for i, buffer in enumerate(buffers):
            if buffer.kind == "constant" and i not in self.constants:
                self.constants[i] = (
                    source.constants[i] if isinstance(source, Program) else _typed(source, buffer)
                )

    def _pack(
        self,
        indices: Sequence[int],
        vectors: int,
        source: Callable[[str], NDArray[np.uint8]] | Program,
    ) -> None:
        width, buffers = vectors * self.machine.cpu.lanes, self.region.buffers
        if isinstance(source, Program) and source._packed[indices[0]].panels.shape[-1] == width:
            self._packed |= {i: source._packed[i] for i in indices}
            return
        by_name = {buffers[i].name: i for i in indices}  # Layers may share their weights.

        def read(name: str) -> Array:
            i = by_name[name]
            return (
                source._packed[i].unpacked()
                if isinstance(source, Program)
                else _typed(source, buffers[i])
            )

        depth, columns = static(buffers[indices[0]].shape)
        packed = pack_all(list(by_name), (depth, columns), width, read)
        self._packed |= {i: packed[buffers[i].name] for i in indices}

    def _index_error(self, words: NDArray[np.int64]) -> InputError:
        step = self.region.steps[list(self._table[:, 1]).index(words[frame.FAULT_STEP])]
        buffers = (self.region.buffers[i] for i in step.operands)
        names = ", ".join(repr(buffer.name) for buffer in buffers if buffer.kind == "input")
        index, size = words[frame.FAULT_INDEX], words[frame.FAULT_SIZE]
        return InputError(
            f"index {index} is out of range for a table of {size} entries"
            + (f", in a lookup that reads {names}" if names else ""),
            hint=f"keep indices below {size}; for text, use the model's own tokenizer",
        )


def _typed(read: Callable[[str], NDArray[np.uint8]], buffer: Buffer) -> Array:
    return read(buffer.name).view(buffer.dtype).reshape(static(buffer.shape))


def _whole_lines(size: int) -> int:
    """Rounded up with a spare line, so that neighbours neither share a line nor alias in cache."""
    return (size + 127) // 64 * 64
