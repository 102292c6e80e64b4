"""Copies a task's rows of a product into scratch, where they cannot be read as they lie."""

from shoal.backends.cpu.kernels.arithmetic import ARITHMETICS, FLOAT32
from shoal.backends.cpu.kernels.blocking import Share
from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.windows import gather_window
from shoal.backends.cpu.language import Pointer
from shoal.plan import steps


def is_staged(op: steps.Product) -> bool:
    return isinstance(op, steps.Conv) or op.arithmetic != FLOAT32.name


def staged(k: Kernel, op: steps.Product, share: Share, rows: int) -> Pointer:
    """The task's rows, copied into scratch."""
    arithmetic = ARITHMETICS[op.arithmetic]
    block, window = k.scratch(rows * arithmetic.pitch(op.depth)), k.scratch(op.depth + LINE)
    with k.loop(share.height) as i:
        row = block + i * arithmetic.pitch(op.depth)
        if isinstance(op, steps.Conv):
            source = row if arithmetic is FLOAT32 else window
            gather_window(k, op, k.unravel(share.first + i, op.shape[:-1]), share.group, source)
        else:
            source = k.pointer(op.a) + (share.first + i) * k.size(op.a.strides[-2])
        if source is not row:
            arithmetic.narrow(k, source, op.depth, row)
    return block
