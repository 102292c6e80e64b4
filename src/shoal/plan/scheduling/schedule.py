"""From the primitives of a region to its steps, kernels and memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from shoal.base.sizes import Dim, at_most, product
from shoal.ir.graph import Graph, Node
from shoal.ir.parts import parts_of
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Access, Buffer, Map, Operation, Step, Tensor, with_accesses
from shoal.plan.passes.categories import look_up_categories
from shoal.plan.passes.layouts import sink_transposes
from shoal.plan.passes.narrowing import narrow
from shoal.plan.passes.patterns import recognise, share_heads
from shoal.plan.passes.scales import fold_scales
from shoal.plan.passes.siblings import join_concats, join_integer_projections, join_projections
from shoal.plan.scheduling.constants import Constants
from shoal.plan.scheduling.fusion import MAX_TERMS, fused
from shoal.plan.scheduling.rows import batch_symbol
from shoal.plan.scheduling.templates import templates_of

_MOST_SLOTS_TRIED = 32
_MOST_LONG_KERNELS = 24


def schedule(
    g: Graph,
    inputs: Sequence[Tensor],
    outputs: Mapping[str, Node],
    store: Callable[[NDArray[Any]], str],
    describe: Callable[[Sequence[frozenset[int]]], Sequence[tuple[str, ...]]],
) -> CompiledRegion:
    """`store` keeps a constant and names it; `describe` names the ONNX nodes of each step."""
    nodes = list(outputs.values())
    joins = (join_concats, join_projections, join_integer_projections)
    for improve in (
        look_up_categories,
        sink_transposes,
        fold_scales,
        recognise,
        share_heads,
        narrow,
        *joins,
    ):
        nodes = improve(g, nodes)
    # A long run of nodes is cut into long formulas, which are slow to compile and seldom alike.
    # Where they would be many, every node gets a step of its own instead, and those share kernels.
    for most_terms in (MAX_TERMS, 1):
        constants = Constants()
        fusion = fused(dict(zip(outputs, nodes, strict=True)), constants.hold, most_terms)
        calls, named = constants.store([call for call, _ in fusion.calls], fusion.buffers, store)
        numbered = [_by_position(_with_fewest_axes(call)) for call in calls]
        cut = {op for op, _ in numbered if isinstance(op, Map) and len(op.formula) > MAX_TERMS}
        if len(cut) <= _MOST_LONG_KERNELS:
            break
    templates = templates_of([operation for operation, _ in numbered])
    used = {buffer for _, operands in numbered for buffer in operands}
    renumbered = {
        old: new for new, old in enumerate(i for i in range(len(fusion.buffers)) if i in used)
    }
    operations: dict[Operation, int] = {}
    steps = []
    names = describe([origins for _, origins in fusion.calls])
    for (operation, sizes), (_, operands), covered in zip(templates, numbered, names, strict=True):
        number = operations.setdefault(operation, len(operations))
        steps.append(Step(number, tuple(renumbered[i] for i in operands), covered, sizes))
    buffers, slots = _share_memory([named[i] for i in renumbered], steps)
    tensors = tuple(Tensor(name, node.dtype, node.shape) for name, node in outputs.items())
    guards = tuple(g.guards.values())
    batch = batch_symbol((*inputs, *tensors), guards, calls, fusion.buffers)
    return CompiledRegion(
        tuple(inputs), tensors, guards, tuple(operations), tuple(steps), buffers, slots, batch
    )


def _with_fewest_axes(operation: Operation) -> Operation:
    """Join the leading axes that every access steps through evenly, and keep at least one."""
    leading = len(operation.shape) - operation.core
    accesses = list(parts_of(operation, Access))
    groups: list[list[int]] = []
    for axis, dim in enumerate(operation.shape[:leading]):
        if dim == 1:
            continue
        if groups and all(a.strides[groups[-1][-1]] == dim * a.strides[axis] for a in accesses):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    dims = [product(operation.shape[axis] for axis in group) for group in groups] or [1]

    def join(access: Access) -> Access:
        strides = [access.strides[group[-1]] for group in groups] or [0]
        return replace(access, strides=(*strides, *access.strides[leading:]))

    return with_accesses(replace(operation, shape=(*dims, *operation.shape[leading:])), join)


def _by_position(operation: Operation) -> tuple[Operation, list[int]]:
    """Number buffers by first use, so that equal layers come out as one operation."""
    positions: dict[int, int] = {}

    def renumber(access: Access) -> Access:
        if access.buffer is None:
            return access
        return replace(access, buffer=positions.setdefault(access.buffer, len(positions)))

    return with_accesses(operation, renumber), list(positions)


def _share_memory(
    buffers: list[Buffer], steps: Sequence[Step]
) -> tuple[tuple[Buffer, ...], tuple[Dim, ...]]:
    """Give each temporary the smallest free slot that certainly holds it, else grow or add one."""
    last_use = {operand: i for i, step in enumerate(steps) for operand in step.operands}
    slots: list[Dim] = []
    free: list[int] = []
    for i, step in enumerate(steps):
        temporaries = [operand for operand in step.operands if buffers[operand].kind == "temporary"]
        for operand in temporaries:
            buffer = buffers[operand]
            if buffer.slot < 0:
                buffers[operand] = replace(buffer, slot=_claim(buffer.bytes, slots, free))
        free += [buffers[operand].slot for operand in temporaries if last_use[operand] == i]
    return tuple(buffers), tuple(slots)


def _claim(size: Dim, slots: list[Dim], free: list[int]) -> int:
    # The latest to be freed is the likeliest to be in cache.
    best, latest = None, free[-_MOST_SLOTS_TRIED:][::-1]
    for slot in latest:
        if at_most(size, slots[slot]) and (best is None or not at_most(slots[best], slots[slot])):
            best = slot
    if best is None:
        best = next((slot for slot in latest if at_most(slots[slot], size)), None)
        if best is None:
            slots.append(size)
            return len(slots) - 1
        slots[best] = size
    free.remove(best)
    return best
