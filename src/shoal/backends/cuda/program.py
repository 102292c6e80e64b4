"""A compiled region on a GPU: one block of memory, and a CUDA graph for each range of sizes."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cuda import float16_checks
from shoal.backends.cuda.candidates import Candidates, CudaCandidate
from shoal.backends.cuda.lowering import ALIGNMENT, aligned, lower
from shoal.backends.cuda.rules import CudnnRules
from shoal.base.cache import Cache, key_of
from shoal.base.sizes import evaluate, product
from shoal.errors import InputError, UnsupportedError
from shoal.ir.parts import parts_of
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import OutsidePlan, Term
from shoal.tuning.logs.records import Record, Result

if TYPE_CHECKING:
    from shoal.backends.cuda.device import Call, Device

Sizes = Mapping[str, int]

MOST_GRAPHS = 32
# cuDNN may compile for seconds at each new size, which a stream of new sizes cannot afford.
MOST_UNTUNED_RANGES = 4
# Another range gets cuDNN once it has run for about as long as that may take.
PATIENCE_SECONDS = 5.0
_MOST_FAILED_CAPTURES = 3


class IndexFault(Exception):
    """A gather's index was out of range."""


class Float16Failure(Exception):
    """One of the `float16_checks` failed, so the feed has to be run in float32."""


@contextmanager
def needing_memory(purpose: str) -> Iterator[None]:
    """For memory that a smaller batch would not save."""
    try:
        yield
    except MemoryError:
        raise UnsupportedError(
            f"there is not enough CUDA memory for {purpose}",
            hint="stop other programs that use the GPU, or leave out the device",
        ) from None


@dataclass(frozen=True)
class CudaMachine:
    """What all programs of one session share."""

    device: Device
    rules: CudnnRules
    cache: Cache

    def record(
        self, name: str, sizes: Sizes, count: int, results: Sequence[Result], winner: int | None
    ) -> Record:
        gpu, compiler = self.device.gpu, self.device.compiler
        place = gpu.cudnn_version, gpu.capability, gpu.pci_bus_id
        return Record(name, dict(sizes), gpu.name, compiler, count, tuple(results), winner, *place)


class Launch:
    """The region at one range's sizes, with a candidate for each problem.

    Its memory is the words for faults and for alarms, then the buffers, then the scratch.
    It is made again, with cuDNN, when its replays have used up the seconds of `patience`.
    """

    def __init__(self, program: CudaProgram, sizes: Sizes, picks: Sequence[CudaCandidate]) -> None:
        self.sizes, self.picks, self._program = sizes, picks, program
        self._starts, self._end = program.lowered.places(sizes)
        self.bytes = ALIGNMENT + self._end + aligned(max(p.result.scratch_bytes for p in picks))
        self._base: int | None = None
        self._graph: Call | None = None
        self._failed_captures, self.patience = 0, math.inf
        self.has_alarms = program.lowered.has_halves or any(pick.mask for pick in picks)

    def address(self, base: int, buffer: int) -> int:
        constant = self._program.constants.get(buffer)
        return base + ALIGNMENT + self._starts[buffer] if constant is None else int(constant.ptr)

    def calls(self, base: int) -> list[Call]:
        """One for each step."""
        scratch = base + ALIGNMENT + self._end
        return [
            self.picks[step.operation].bind(
                [self.address(base, i) for i in step.operands], scratch, base
            )
            for step in self._program.lowered.steps
        ]

    @property
    def is_warm(self) -> bool:
        return self._graph is not None or not self.is_capturable

    @property
    def is_capturable(self) -> bool:
        return self._failed_captures < _MOST_FAILED_CAPTURES

    def run(self, base: int) -> None:
        """Step by step the first time, which loads the kernels, and from then on as one graph."""
        if base != self._base:
            self._base, self._graph = base, None
        elif not self._graph and self.is_capturable:
            self._graph = self._program.machine.device.capture(list(self._guarded(base)))
            self._failed_captures += not self._graph
        for call in [self._graph] if self._graph else self._guarded(base):
            call()

    def _guarded(self, base: int) -> Iterator[Call]:
        """The steps, and the alarms."""
        device, lowered, alarm = self._program.machine.device, self._program.lowered, base + 4
        seen = set()
        for step, call in zip(lowered.steps, self.calls(base), strict=True):
            yield call
            if mask := self.picks[step.operation].mask:
                buffer = step.operands[mask.buffer or 0]
                if (view := (buffer, mask.offset, mask.dims, mask.strides)) not in seen:
                    seen.add(view)
                    yield float16_checks.if_all_masked(
                        device, self.address(base, buffer), mask, alarm
                    )
        for i, x in enumerate(lowered.buffers if lowered.has_halves else ()):
            if x.kind == "output" and "float" in x.dtype:
                count = evaluate(product(x.shape), self.sizes)
                yield float16_checks.if_not_finite(
                    device, self.address(base, i), x.dtype, count, alarm
                )


class CudaProgram:
    """`read` gives a constant's bytes by name."""

    def __init__(
        self, region: CompiledRegion, machine: CudaMachine, read: Callable[[str], NDArray[np.uint8]]
    ) -> None:
        self.region, self.machine, self.lowered = region, machine, lower(region)
        self._key = key_of(machine.device.gpu.kind, self.lowered.problems)
        self._gathers = any(term.gathers for term in parts_of(region.operations, Term))
        shapes = [x.shape for x in region.buffers] + [x.shape for x in region.operations]
        self._extents = {dim for shape in shapes for dim in shape}
        self._edges = [
            (i, b) for i, b in enumerate(self.lowered.buffers) if b.kind in ("input", "output")
        ]
        self.launches = OrderedDict[tuple[tuple[str, int], ...], Launch]()
        self._with_cudnn: set[object] = set()
        self._memory: Any = None
        self._bytes, self._most_rows = 0, 0
        device, held = machine.device, {}
        with needing_memory("the model's weights"), device.turn():
            for constant in dict.fromkeys(self.lowered.constants.values()):
                packed = constant.pack(read(constant.name))
                held[constant] = device.allocate(packed.nbytes)
                device.write(held[constant].ptr, packed)
        self.constants = {i: held[constant] for i, constant in self.lowered.constants.items()}

    def run(
        self, inputs: Mapping[str, Any], sizes: Sizes, *, alone: bool = False
    ) -> dict[str, Any]:
        """The outputs stay on the GPU if the inputs are there. Where memory is short, fewer rows
        run at a time, and the outputs come to the host."""
        batch = self.region.batch
        rows = sizes[batch] if batch else 1
        while not 0 < self._most_rows < rows:
            try:
                with self.machine.device.turn():
                    return self.run_launch(self._launch(self.range_of(sizes)), inputs, sizes)
            except MemoryError:
                if rows == 1:
                    raise InputError(
                        "there is not enough CUDA memory for this feed",
                        hint="give smaller inputs, or stop other programs that use the GPU",
                    ) from None
                self._most_rows = rows // 2
        assert batch
        get, step, pieces = self.machine.device.get, self._most_rows, []
        for start in range(0, rows, step):
            piece = {t.name: inputs[t.name][start : start + step] for t in self.region.inputs}
            outputs = self.run(piece, {**sizes, batch: min(step, rows - start)})
            pieces.append({name: get(x) for name, x in outputs.items()})
        return {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}

    def range_of(self, sizes: Sizes) -> dict[str, int]:
        """The sizes that serve these. Independent rows are rounded up, by a quarter at most."""
        if not all(evaluate(dim, sizes) for dim in self._extents):
            raise OutsidePlan("the GPU's kernels take no empty tensor")
        if batch := self.region.batch:
            step = 1 << max(0, sizes[batch].bit_length() - 3)
            rounded = {**sizes, batch: -(-sizes[batch] // step) * step}
            if all(guard.holds(rounded) for guard in self.region.guards):
                return rounded
        return dict(sizes)

    def run_launch(self, launch: Launch, inputs: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
        """Call within a turn. The work is done when it returns."""
        device, base, keep = self.machine.device, self.memory_for(launch), False
        for i, buffer in self._edges:
            if buffer.kind == "input":
                array, address = inputs[buffer.name], launch.address(base, i)
                keep |= not isinstance(array, np.ndarray)
                device.write(address, array)
                # Rows that fill the range repeat the first ones, so their indices are valid.
                if spare := evaluate(buffer.bytes, launch.sizes) - array.nbytes:
                    device.copy(address + array.nbytes, address, spare)
        if is_watched := self._gathers or launch.has_alarms:
            device.fill(base, 0, 8)
        is_warm, start = launch.is_warm, time.monotonic()
        launch.run(base)
        addresses = {b.name: launch.address(base, i) for i, b in self._edges if b.kind == "output"}
        outputs = {
            t.name: device.read(
                addresses[t.name], [evaluate(dim, sizes) for dim in t.shape], t.dtype, keep=keep
            )
            for t in self.region.outputs
        }
        fault, alarm = device.read(base, [2], "int32") if is_watched else (0, 0)
        device.wait()
        if is_warm:
            launch.patience -= time.monotonic() - start
        if fault or alarm:
            raise IndexFault if fault else Float16Failure
        return outputs

    def memory_for(self, launch: Launch) -> int:
        """The address of a block that holds the launch. All launches take turns in it."""
        if launch.bytes > self._bytes:
            self.release()
            self._memory, self._bytes = self.machine.device.allocate(launch.bytes), launch.bytes
        return int(self._memory.ptr)

    def release(self) -> None:
        self._memory, self._bytes = None, 0
        self.machine.device.trim()

    def candidates(self, sizes: Sizes) -> list[Candidates]:
        """For each problem, with what tuning chose for these sizes in front."""
        operands = {step.operation: step.operands for step in self.lowered.steps}
        make = partial(Candidates, self.machine.device, self.machine.rules)
        stored, found = self.tuned(sizes), []
        for number, problem in enumerate(self.lowered.problems):
            own = enumerate(operands[number])
            constants = {at: self.constants[i].ptr for at, i in own if i in self.constants}
            found.append(make(problem, sizes, constants, stored[number] if stored else None))
        return found

    def tuned(self, sizes: Sizes) -> list[dict[str, Any]] | None:
        """The config of each problem's winner. Timings decide nothing in deterministic mode."""
        if self.machine.rules.deterministic:
            return None
        stored: list[dict[str, Any]] | None = self.machine.cache.get_json(*self._entry(sizes))
        return stored

    def remember(self, launch: Launch) -> None:
        if not self.machine.rules.deterministic:
            configs = [pick.result.config for pick in launch.picks]
            self.machine.cache.put_json(*self._entry(launch.sizes), configs)
        self._keep(launch)

    def _entry(self, sizes: Sizes) -> tuple[str, str]:
        return "tuning", key_of(self._key, sorted(sizes.items()))

    def _launch(self, sizes: Sizes) -> Launch:
        key = tuple(sizes.items())
        if key in self.launches:
            self.launches.move_to_end(key)
            if self.launches[key].patience > 0:
                return self.launches[key]
            self._with_cudnn.add(key)
        is_tuned = self.tuned(sizes) is not None
        if not is_tuned and len(self._with_cudnn) < MOST_UNTUNED_RANGES:
            self._with_cudnn.add(key)
        with_cudnn = is_tuned or key in self._with_cudnn or self.machine.rules.deterministic
        picks = [each.first() if with_cudnn else each.generated for each in self.candidates(sizes)]
        self.machine.device.trim()
        launch = Launch(self, sizes, picks)
        if not with_cudnn:
            launch.patience = PATIENCE_SECONDS
        return self._keep(launch)

    def _keep(self, launch: Launch) -> Launch:
        self.launches[tuple(launch.sizes.items())] = launch
        if len(self.launches) > MOST_GRAPHS:
            self.launches.popitem(last=False)
        return launch
