"""Finds the steps that several sequences can share, from the addresses that they use.

Every tensor of one sequence lies right before the same tensor of the next. A step that treats each
token alone, and knows nothing of its place, then serves all sequences as if they were one.
"""

from collections.abc import Collection
from dataclasses import replace

from shoal.base.sizes import Dim, divide, symbol
from shoal.ir.parts import symbols_in
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Step
from shoal.plan.scheduling.rows import keeps_rows_apart
from shoal.plan.scheduling.templates import filled


def is_shared(region: CompiledRegion, step: Step, counts: Collection[str]) -> bool:
    """`counts` are the symbols that count tokens."""
    operation = filled(region.operations[step.operation], step.sizes)
    buffers, names = [region.buffers[i] for i in step.operands], symbols_in(operation)
    if len(names) != 1 or names[0] not in counts:
        return False
    # Anything else, however small, may differ from one sequence to the next.
    per_token = (divide(x.bytes, symbol(names[0])) for x in buffers if x.kind != "constant")
    is_by_token = all(isinstance(size, int) for size in per_token)
    return is_by_token and keeps_rows_apart(operation, names[0], buffers)


def with_equal_slots(region: CompiledRegion) -> CompiledRegion:
    """Temporaries share a slot only if their sizes are equal, so a sequence has one place in it."""
    last_use = {operand: i for i, step in enumerate(region.steps) for operand in step.operands}
    slots: list[Dim] = []
    slot_of: dict[int, int] = {}
    free: dict[Dim, list[int]] = {}
    for i, step in enumerate(region.steps):
        temporaries = [x for x in step.operands if region.buffers[x].kind == "temporary"]
        for operand in (x for x in temporaries if x not in slot_of):
            size = region.buffers[operand].bytes
            if not free.setdefault(size, []):
                free[size].append(len(slots))
                slots.append(size)
            slot_of[operand] = free[size].pop()
        for operand in (x for x in temporaries if last_use[x] == i):
            free[slots[slot_of[operand]]].append(slot_of[operand])
    buffers = (replace(x, slot=slot_of.get(i, -1)) for i, x in enumerate(region.buffers))
    return replace(region, buffers=tuple(buffers), slots=tuple(slots))
