"""Copies a task's rows of a product into scratch, where they cannot be read as they lie."""

from shoal.backends.cpu.kernels.kernel import LINE, Kernel
from shoal.backends.cpu.kernels.products.blocking import Share
from shoal.backends.cpu.kernels.products.integers import Exact, arithmetic_of
from shoal.backends.cpu.kernels.products.noise_meter import NoiseMeter
from shoal.backends.cpu.kernels.products.number_formats import FLOAT32
from shoal.backends.cpu.kernels.windows import copy_bytes, gather_bytes, gather_window
from shoal.backends.cpu.language import Pointer
from shoal.ir import steps
from shoal.plan.scheduling.formulas import plain


def is_staged(op: steps.Product) -> bool:
    return isinstance(op, steps.Conv) or op.arithmetic != FLOAT32.name


def staged(k: Kernel, op: steps.Product, share: Share, rows: int, meter: NoiseMeter) -> Pointer:
    """The task's rows, copied into scratch."""
    arithmetic = arithmetic_of(op, k.cpu)
    if isinstance(arithmetic, Exact):
        return _staged_bytes(k, op, share, rows, arithmetic)
    block, window = k.scratch(rows * arithmetic.pitch(op.depth)), k.scratch(op.depth + LINE)
    with k.loop(share.height) as i:
        row = block + i * arithmetic.pitch(op.depth)
        if isinstance(op, steps.Conv):
            source = row if arithmetic is FLOAT32 else window
            gather_window(k, op, k.unravel(share.first + i, op.shape[:-1]), share.group, source)
        else:
            source = k.pointer(op.a) + (share.first + i) * k.size(op.a.strides[-2])
        if source is not row:
            meter.narrow(arithmetic, i, source, op.depth, row)
    return block


def _staged_bytes(
    k: Kernel, op: steps.Product, share: Share, rows: int, arithmetic: Exact
) -> Pointer:
    """Whatever follows a row in its last word meets weights of 0."""
    pitch, stored = arithmetic.pitch(op.depth), plain(op.source)
    block = k.scratch(rows * pitch)
    with k.loop(share.height) as i:
        row = (block + i * pitch).view(arithmetic.element)
        index = k.unravel(share.first + i, op.shape[:-1])
        if isinstance(op, steps.Conv):
            gather_bytes(k, op, index, share.group, row)
        elif stored and stored.strides[-1] == 1:
            copy_bytes(k, k.pointer(stored, index, "uint8"), op.depth, row)
        else:
            for j in k.vectors(op.depth):
                (row + j.start).store(k.compute(op.source, index, j))
        arithmetic.note(k, row, op.depth)
    return block
