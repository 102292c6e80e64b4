"""A compiled region as the GPU runs it: in which types and layouts its buffers are stored.

A product in "float16" keeps its operands and its result in that type, and still sums in float32.
One in "tf32" keeps float32, which cuDNN may round for the tensor cores.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cuda.expressions import C_TYPES
from shoal.backends.cuda.kernels import has_kernel
from shoal.base.sizes import Shape, evaluate
from shoal.ir import steps
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Access, Buffer, Step, Term
from shoal.ir.storage import storages_of, widened
from shoal.plan.explain import title
from shoal.plan.scheduling import formulas
from shoal.plan.scheduling.templates import filled

# The fastest first.
NARROW_ARITHMETICS = ("float16", "tf32")
ALIGNMENT = 256
# Tensor cores want channels in eights.
_CHANNELS = 8


@dataclass(frozen=True)
class Problem:
    """An operation on buffers of these types and shapes."""

    op: steps.Operation
    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Constant:
    """A product's weights, which have a `depth`, are stored with that last.

    Zeros widen each tap from `channels[0]` to `channels[1]`.
    """

    name: str
    storage: str = ""
    is_halved: bool = False
    depth: int = 0
    channels: tuple[int, int] = (1, 1)

    def pack(self, content: NDArray[np.uint8]) -> NDArray[Any]:
        content = widened(content, self.storage).view(np.uint8)
        if not self.is_halved and not self.depth:
            return content
        values = content.view(np.float32)
        if self.depth:
            have, want = self.channels
            taps = values.reshape(self.depth // have, have, -1).transpose(2, 0, 1)
            values = np.pad(taps, ((0, 0), (0, 0), (0, want - have)))
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values, np.float16 if self.is_halved else np.float32)


@dataclass(frozen=True)
class CudaRegion:
    """The steps' operations are positions in `problems`. `constants` are by buffer."""

    problems: tuple[Problem, ...]
    steps: tuple[Step, ...]
    buffers: tuple[Buffer, ...]
    constants: dict[int, Constant]

    @property
    def has_halves(self) -> bool:
        ops = (problem.op for problem in self.problems)
        return any(isinstance(op, steps.Product) and op.arithmetic == "float16" for op in ops)

    def places(self, sizes: Mapping[str, int]) -> tuple[dict[int, int], int]:
        """Where each buffer but the constants starts in one block of memory, and that block's size.

        A temporary takes the first gap that holds it. The inputs survive, so a run can be repeated.
        """
        last_use = {i: number for number, step in enumerate(self.steps) for i in step.operands}
        edges = [i for i, buffer in enumerate(self.buffers) if buffer.kind in ("input", "output")]
        starts: dict[int, int] = {}
        ends: dict[int, int] = {}  # Of those that are alive.
        total = 0
        for number, step in enumerate(self.steps):
            for i in (*edges, *step.operands):
                if i in starts or i in self.constants:
                    continue
                size, start = aligned(evaluate(self.buffers[i].bytes, sizes)), 0
                for other in sorted(ends, key=starts.__getitem__):
                    if starts[other] - start >= size:
                        break
                    start = max(start, ends[other])
                starts[i], ends[i], total = start, start + size, max(total, start + size)
            ends = {i: end for i, end in ends.items() if i in edges or last_use[i] > number}
        return starts, total


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def obstacle(region: CompiledRegion) -> str | None:
    """Why a region in the model's own types cannot run on the GPU."""
    for step in region.steps:
        op = filled(region.operations[step.operation], step.sizes)
        if not has_kernel(op):
            return f"there is no GPU kernel for {title(op)}"
    for buffer in region.buffers:
        if buffer.dtype not in C_TYPES:
            return f"there are no GPU kernels for {buffer.dtype}"
    return None


def lower(region: CompiledRegion) -> CudaRegion:
    buffers = list(region.buffers)
    constants = {i: Constant(b.name) for i, b in enumerate(buffers) if b.kind == "constant"}
    for i, storage in storages_of(region).items():
        constants[i] = replace(constants[i], storage=storage)
    calls: list[tuple[steps.Operation, Step]] = []
    for step in region.steps:
        op = filled(region.operations[step.operation], step.sizes)
        if isinstance(op, steps.Product):
            weights = _operand(step, op.weights)
            constants[weights] = replace(constants[weights], depth=op.depth)
            if op.arithmetic == "float16" and _needs_staging(op, buffers[_operand(step, op.a)]):
                copy, staged = _staged(op, len(step.operands))
                buffers.append(Buffer("temporary", "", "float32", copy.shape))
                calls.append((copy, Step(0, (len(buffers) - 1, _operand(step, op.a)), ())))
                if isinstance(op, steps.Conv) and isinstance(staged, steps.Conv):
                    channels = op.channels, staged.channels
                    constants[weights] = replace(constants[weights], channels=channels)
                op, step = staged, replace(step, operands=(*step.operands, len(buffers) - 1))
        calls.append((op, step))
    for i in _halves(calls, buffers):
        buffers[i] = replace(buffers[i], dtype="float16")
        if i in constants:
            constants[i] = replace(constants[i], is_halved=True)
    problems: dict[Problem, int] = {}
    lowered = []
    for op, step in calls:
        own = [buffers[i] for i in step.operands]
        problem = Problem(op, tuple(b.dtype for b in own), tuple(b.shape for b in own))
        lowered.append(replace(step, operation=problems.setdefault(problem, len(problems))))
    return CudaRegion(tuple(problems), tuple(lowered), tuple(buffers), constants)


def _operand(step: Step, access: Access) -> int:
    assert access.buffer is not None
    return step.operands[access.buffer]


def _needs_staging(op: steps.Product, a: Buffer) -> bool:
    """The region's own inputs and outputs stay float32."""
    is_awkward = isinstance(op, steps.Conv) and op.groups == 1 and op.channels % _CHANNELS != 0
    return is_awkward or a.kind != "temporary"


def _staged(op: steps.Product, position: int) -> tuple[steps.Map, steps.Product]:
    """A copy of `a` with its channels last and padded, and the product of that copy."""
    source = replace(op.a, buffer=1)
    shape, formula = (*op.shape[:-1], op.depth), formulas.load(source, "float32")
    if isinstance(op, steps.Conv):
        have = op.channels * op.groups
        want = have + (-have % _CHANNELS if op.groups == 1 else 0)
        shape = (op.shape[0], op.spans[0].size, op.spans[1].size, want)
        op = replace(op, depth=op.depth * want // have)
        if want > have:
            pixel = replace(source, strides=(*source.strides[:3], 0))
            formula = (
                *formulas.index(0, (0, 0, 0, 1)),
                Term("literal", "int64", value=str(have - 1)),
                Term("min", "int64", (0, 1)),
                Term("load", "float32", (2,), access=pixel, gathers=((source.strides[3], have),)),
                Term("le", "bool", (0, 1)),
                Term("literal", "float32", value="0.0"),
                Term("where", "float32", (4, 3, 5)),
            )
    copy = steps.Map(shape, formulas.contiguous(0, shape), formula)
    return copy, replace(op, a=formulas.contiguous(position, shape))


def _halves(calls: Sequence[tuple[steps.Operation, Step]], buffers: Sequence[Buffer]) -> set[int]:
    """What float16 products read and write. Masks and the like keep their range."""
    found: set[int] = set()
    for op, step in calls:
        if isinstance(op, steps.Product) and op.arithmetic == "float16":
            addends = (
                formulas.plain(op.epilogue[arg : arg + 1])
                for term in op.epilogue
                if term.op == "add"
                for arg in term.args
            )
            found |= {_operand(step, x) for x in (op.a, op.weights, op.out, *addends) if x}
    return {
        i
        for i in found
        if buffers[i].dtype == "float32" and buffers[i].kind in ("temporary", "constant")
    }
