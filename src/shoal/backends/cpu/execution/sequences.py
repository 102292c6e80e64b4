"""Runs one region for several sequences in one native call.

Each sequence has a frame of its own, with its sizes, its place in every slot, and its state. A step
that they share runs once, on a frame whose sizes are the sums of theirs. Any other step has all the
tasks that it would have for each of them, and the threads draw these like any others.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu import frame
from shoal.backends.cpu.execution.program import Array, Program, whole_lines
from shoal.backends.cpu.language import Cpu, Function
from shoal.backends.cpu.loading.objects import load_functions
from shoal.backends.cpu.threads import runtime
from shoal.base.memory import address_of, allocate
from shoal.base.sizes import Dims
from shoal.plan.decoding.sharing import is_shared
from shoal.plan.narrowed import metered_steps

# The operands of a step that is not shared. `ends` has where each sequence's tasks stop.
_KERNEL, _OPERANDS, _FRAMES, _FRAME_WORDS, _COUNT, _ENDS = range(6)


def _for_each(cpu: Cpu) -> Function:
    """A kernel that stands for another, on each sequence's frame."""
    k = Function("for_each", 4, cpu)
    own, _, task, scratch = k.arguments
    words = own.as_pointer("int64")
    count, ends = words[_COUNT].as_pointer("int64")[0], words[_ENDS].as_pointer("int64")
    low, high = k.variable(0), k.variable(count)
    with k.when(task < 0):
        with k.loop(count) as i:
            its_frame = words[_FRAMES] + i * words[_FRAME_WORDS] * 8
            ends[i + 1] = ends[i] + k.invoke(words[_KERNEL], words[_OPERANDS], its_frame, -1, 0)
        k.leave(ends[count])
    with k.while_(lambda: high.value - low.value > 1):
        middle = (low.value + high.value) // 2
        is_later = task >= ends[middle]
        low.value = k.where(is_later, middle, low.value)
        high.value = k.where(is_later, high.value, middle)
    its_frame = words[_FRAMES] + low.value * words[_FRAME_WORDS] * 8
    k.invoke(words[_KERNEL], words[_OPERANDS], its_frame, task - ends[low.value], scratch)
    return k


class SequenceProgram:
    """The region's slots must be equal (see `sharing`), and its symbols `counts` count tokens.

    The inputs named in `states` lie wherever each sequence has them, and steps may write to them.
    The other inputs, and the one output, are all the sequences' end to end.
    """

    def __init__(self, program: Program, counts: Collection[str], states: Sequence[str]) -> None:
        region, machine = program.region, program.machine
        self.program, self.counts = program, counts
        self.is_shared = [is_shared(region, step, counts) for step in region.steps]
        # Without the steps of `noise_totals`, narrowed products get no page and note nothing.
        self.table = program.table[1:-1] if metered_steps(region) else program.table
        found = load_functions(["for_each"], lambda x: [_for_each(x)], machine.cpu, machine.cache)
        self.for_each = found["for_each"]
        edges = {
            buffer.name: (word, buffer)
            for word, buffer in zip(program.words, region.buffers, strict=True)
            if buffer.kind in ("input", "output")
        }
        self.state_words = np.array([edges.pop(name)[0] for name in states], np.int64)
        # What lies end to end: the edges first, then the slots.
        self.edges = [buffer for _, buffer in edges.values()]
        slots = range(frame.HEADER, frame.HEADER + len(region.slots))
        self.joined_words = np.array([*(word for word, _ in edges.values()), *slots], np.int64)
        self.size_words = np.array(list(program.sizes), np.int64)
        joined = [*(buffer.bytes for buffer in self.edges), *region.slots]
        self.dims = Dims([*joined, *program.sizes.values()])


class SequenceRunner:
    """One caller's memory for a `SequenceProgram`."""

    def __init__(self, shared: SequenceProgram) -> None:
        self._shared, self._program = shared, shared.program
        self._threads = self._program.machine.pool.threads
        self._count = np.zeros(1, np.int64)
        self._memory = self._scratch = allocate(0)
        self._limits: dict[str, int] = {}
        self._make_frames(1)

    def run(
        self,
        sizes: Sequence[Mapping[str, int]],
        states: Sequence[NDArray[np.int64]],
        inputs: Mapping[str, Sequence[int]],
    ) -> Array:
        """Given each sequence's sizes and the addresses of its states. The output is flat.

        It lasts until the next run.
        """
        shared, count, joined = self._shared, len(sizes), len(self._shared.joined_words)
        if count > len(self._frames):
            self._make_frames(2 * count)
        frames, whole = self._frames[:count], self._whole
        values = np.array([shared.dims.at(each) for each in sizes], np.int64)
        ends = values[:, :joined].cumsum(0)
        lengths = ends[-1].tolist()
        *starts, needed = accumulate(map(whole_lines, lengths), initial=0)
        if needed > len(self._memory):
            self._memory = allocate(needed + needed // 4)
        places = np.add(starts, address_of(self._memory))
        frames[:, shared.joined_words] = ends - values[:, :joined] + places
        frames[:, shared.size_words] = values[:, joined:]
        frames[:, shared.state_words] = states
        together = self._together(sizes)
        whole[shared.joined_words] = places
        whole[shared.size_words] = shared.dims.at(together)[joined:]
        self._make_scratch(together)
        for buffer, start, length in zip(shared.edges, starts, lengths, strict=False):
            array = self._memory[start : start + length].view(buffer.dtype)
            if buffer.kind == "input":
                array[:] = inputs[buffer.name]
            else:
                output = array
        self._count[0] = count
        self._program.machine.pool.run(address_of(self._job), self._threads)
        self._complain(frames)
        return output

    def _together(self, sizes: Sequence[Mapping[str, int]]) -> Mapping[str, int]:
        """The sum of each count, and the greatest of every other size."""
        if len(sizes) == 1:
            return sizes[0]
        counts = self._shared.counts
        return {x: (sum if x in counts else max)([each[x] for each in sizes]) for x in sizes[0]}

    def _make_frames(self, count: int) -> None:
        shared, program = self._shared, self._program
        blank = program.frame(defaultdict(lambda: 1), self._threads)
        self._frames = np.tile(blank, (count, 1))
        apart = np.flatnonzero(np.logical_not(shared.is_shared))
        self._ends = np.zeros((len(apart), count + 1), np.int64)
        self._operands = operands = np.empty((len(apart), _ENDS + 1), np.int64)
        operands[:, : _OPERANDS + 1] = shared.table[apart]
        operands[:, _FRAMES:_ENDS] = address_of(self._frames), len(blank), address_of(self._count)
        operands[:, _ENDS] = _rows_of(self._ends)
        self._table = shared.table.copy()
        self._table[apart, 0], self._table[apart, 1] = shared.for_each, _rows_of(operands)
        self._job = runtime.job(self._table, blank[None])
        self._whole = self._job[-len(blank) :]
        self._limits = {}

    def _make_scratch(self, sizes: Mapping[str, int]) -> None:
        """With room to spare, so that it is seldom worked out again."""
        if all(size <= self._limits.get(name, -1) for name, size in sizes.items()):
            return
        self._limits = {x: max(2 * size, self._limits.get(x, 0)) for x, size in sizes.items()}
        each = self._program.scratch_bytes(self._limits)
        if each * self._threads > len(self._scratch):
            self._scratch = allocate(each * self._threads, dense=False)
        self._job[runtime.WORKSPACE] = address_of(self._scratch)
        self._job[runtime.THREAD_BYTES] = each

    def _complain(self, frames: NDArray[np.int64]) -> None:
        flags = slice(frame.FAULTS, frame.GAVE_UP + 1)
        if self._whole[flags].any() or frames[:, flags].any():
            words = np.concatenate([self._whole, frames.ravel()])
            self._whole[flags] = frames[:, flags] = 0
            self._program.complain(words, range(0, len(words), len(self._whole)))


def _rows_of(matrix: NDArray[np.int64]) -> NDArray[np.int64]:
    """The address of each."""
    return address_of(matrix) + matrix.strides[0] * np.arange(len(matrix))
