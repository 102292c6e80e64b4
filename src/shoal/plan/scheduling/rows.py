"""Proves that the rows of a batch never meet, from the addresses that the steps use.

A buffer either has one equal block per row or is shared by all. Rows are independent when each
step has one axis for the batch, along which it moves one block in the former and stays put in
the latter, and the batch size appears nowhere else.
"""

from collections.abc import Sequence
from dataclasses import replace

from shoal.base.sizes import divide, name_of, product, symbol, symbols_of
from shoal.ir.graph import replaced
from shoal.ir.guards import Guard
from shoal.ir.parts import parts_of, symbols_in
from shoal.ir.steps import Access, Buffer, Operation, Random, Tensor


def batch_symbol(
    edges: Sequence[Tensor],
    guards: tuple[Guard, ...],
    calls: Sequence[Operation],
    buffers: Sequence[Buffer],
) -> str | None:
    """The symbol that leads every input and output, if its rows are independent."""
    name = leading_symbol(edges)
    # With random numbers, a row's result does not follow from the row.
    if name is None or any(isinstance(call, Random) for call in calls):
        return None
    if name in symbols_in(tuple(x for x in guards if not _holds_for_chunks(x, name))):
        return None
    return name if all(keeps_rows_apart(call, name, buffers) for call in calls) else None


def _holds_for_chunks(guard: Guard, name: str) -> bool:
    """Whether it says that the batch has a row, or at most so many."""
    batch = symbol(name)
    is_limit = guard.left == batch and isinstance(guard.right, int)
    return guard.relation == "<=" and (is_limit or (guard.left, guard.right) == (1, batch))


def leading_symbol(tensors: Sequence[Tensor]) -> str | None:
    """The symbol that is axis 0 of every tensor, and part of no other axis."""
    leading = {name_of(tensor.shape[0]) if tensor.shape else None for tensor in tensors}
    name = leading.pop() if len(leading) == 1 else None
    return None if name in symbols_in(tuple(tensor.shape[1:] for tensor in tensors)) else name


def keeps_rows_apart(call: Operation, name: str, buffers: Sequence[Buffer]) -> bool:
    axes = [axis for axis, dim in enumerate(call.shape) if name in symbols_of(dim)]
    sizes = {
        access: 1 if access.buffer is None else product(buffers[access.buffer].shape)
        for access in parts_of(call, Access)
    }
    if not axes:
        return name not in symbols_in((call, *sizes.values()))
    if call.extremes:  # Every row has a say in them.
        return False
    axis, batch = axes[0], symbol(name)
    per_row = divide(call.shape[axis], batch)
    if per_row is None or axis >= len(call.shape) - call.core:
        return False
    if name in symbols_in(replace(call, shape=replaced(call.shape, axis, per_row))):
        return False
    return all(
        access.strides[axis] * per_row * batch == size
        if name in symbols_of(size)
        else access.strides[axis] == 0
        for access, size in sizes.items()
    )
