"""Checks a way to run a step against the generated kernel, between redzones.

The inputs are random, since a feed may be all zeros or otherwise hide a fault. They are made and
compared on the GPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cuda.kernels import generate
from shoal.backends.cuda.lowering import Problem
from shoal.base.sizes import evaluate, product, symbol
from shoal.ir import steps
from shoal.ir.steps import Access, Formula, Term
from shoal.plan.scheduling import formulas
from shoal.tuning.logs.records import Failure

if TYPE_CHECKING:
    from shoal.backends.cuda.device import Call, Device

# From the addresses of a step's buffers, its scratch and the word for faults, what queues it.
Binder = Callable[[Sequence[int], int, int], "Call"]

_REDZONE_BYTES = 1 << 20
_POISON = 0xFF  # NaN as a float, so reading past a buffer spoils the answer too.
# A prime, so that the pattern never repeats in step with a tensor's rows.
_PATTERN = 65521
_MASKED_EVERY = 7
_WIDTHS = 2**6 * 3 * 5 * 7


def generated(device: Device, op: steps.Operation, dtypes: Sequence[str], sizes: Any) -> Binder:
    kernel = generate(op, dtypes)
    threads, given = evaluate(kernel.threads, sizes), [evaluate(n, sizes) for n in kernel.sizes]
    return lambda buffers, _, fault: device.kernel(
        kernel.source, threads, [*buffers, fault, *given]
    )


class _Guarded:
    """Poisoned memory at `address`, between two redzones."""

    def __init__(self, device: Device, size: int) -> None:
        self._device, self.size = device, size
        self._whole = device.allocate(size + 2 * _REDZONE_BYTES)
        self.address: int = self._whole.ptr + _REDZONE_BYTES
        device.fill(self._whole.ptr, _POISON, size + 2 * _REDZONE_BYTES)

    def is_intact(self) -> bool:
        starts = (self._whole.ptr, self.address + self.size)
        return all(self._device.read(x, [_REDZONE_BYTES], "uint8").min() == _POISON for x in starts)


class CudaTrial:
    """`constants` are the addresses of the problem's constants, by their position."""

    def __init__(
        self,
        device: Device,
        problem: Problem,
        sizes: Mapping[str, int],
        constants: Mapping[int, int],
    ) -> None:
        self._device, self._problem, self._constants = device, problem, constants
        self._out = problem.op.out.buffer or 0
        self._counts = [evaluate(product(shape), sizes) for shape in problem.shapes]
        self._fault = device.allocate(4)
        variable = (i for i in range(len(self._counts)) if i != self._out and i not in constants)
        self._inputs = {i: self._random(i) for i in variable}
        self._prints = self._fingerprints()
        self._expected = self._guarded(self._out)
        self._run(generated(device, problem.op, problem.dtypes, sizes), self._expected, 0)

    def check(
        self, bind: Binder, scratch_bytes: int, tolerance: float
    ) -> tuple[Failure, str] | None:
        """What is wrong, if anything. After a failure the trial may be spoilt."""
        out, scratch = self._guarded(self._out), _Guarded(self._device, scratch_bytes)
        self._run(bind, out, scratch.address)
        if not all(block.is_intact() for block in (out, scratch, *self._inputs.values())):
            return "redzone_modified", "wrote outside its buffers"
        if self._fingerprints() != self._prints:
            return "redzone_modified", "wrote to an input"
        wrong = self._squares(self._out, out, self._expected).sum(dtype=np.float64)
        whole = self._squares(self._out, self._expected).sum(dtype=np.float64)
        if math.isfinite(wrong) and wrong <= tolerance**2 * whole:
            return None
        return "wrong_result", f"relative error {math.sqrt(wrong / whole) if whole else wrong:.1e}"

    def _run(self, bind: Binder, out: _Guarded, scratch: int) -> None:
        own = {i: block.address for i, block in (self._inputs | {self._out: out}).items()}
        addresses = [x for _, x in sorted({**self._constants, **own}.items())]
        bind(addresses, scratch, self._fault.ptr)()

    def _guarded(self, i: int) -> _Guarded:
        return _Guarded(self._device, self._counts[i] * np.dtype(self._problem.dtypes[i]).itemsize)

    def _random(self, i: int) -> _Guarded:
        op, dtype, block = self._problem.op, self._problem.dtypes[i], self._guarded(i)
        count = min(_PATTERN, self._counts[i])
        values = np.random.default_rng(i).standard_normal(count).astype(dtype)
        if isinstance(op, steps.Attention) and i not in (op.q.buffer, op.k.buffer, op.v.buffer):
            values[1::_MASKED_EVERY] = np.finfo(dtype).min
        self._device.write(block.address, values)
        done = values.nbytes
        while done < block.size:
            self._device.copy(block.address + done, block.address, min(done, block.size - done))
            done *= 2
        return block

    def _fingerprints(self) -> list[bytes]:
        return [self._squares(i, block).tobytes() for i, block in self._inputs.items()]

    def _squares(self, i: int, *blocks: _Guarded) -> NDArray[np.float32]:
        """Piece by piece, the sums of the squares of one block, or of two blocks' difference."""
        width = math.gcd(self._counts[i], _WIDTHS)
        sizes = {"rows": self._counts[i] // width, "width": width}
        shape = (symbol("rows"), symbol("width"))
        x, *others = (
            formulas.load(formulas.contiguous(n, shape), "float32")
            for n in range(1, len(blocks) + 1)
        )
        value: Formula = formulas.apply(Term("sub", "float32"), [x, *others]) if others else x
        square = formulas.apply(Term("mul", "float32"), [value, value])
        op = steps.Reduce(shape, Access(0, 0, (1, 0)), square, "sum")
        dtypes = ("float32", *[self._problem.dtypes[i]] * len(blocks))
        sums = self._device.allocate(4 * sizes["rows"])
        addresses = [sums.ptr, *(block.address for block in blocks)]
        generated(self._device, op, dtypes, sizes)(addresses, 0, self._fault.ptr)()
        found: NDArray[np.float32] = self._device.read(sums.ptr, [sizes["rows"]], "float32")
        return found
