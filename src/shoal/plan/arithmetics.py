"""The same plan, with some of its products computed in narrower numbers."""

from collections.abc import Mapping
from dataclasses import replace

from shoal.plan.steps import CompiledRegion, Operation, Plan, Product

# A region's position in the plan, and a step's in that region.
Layer = tuple[int, int]


def float_products(plan: Plan) -> dict[Layer, Product]:
    return {
        (i, number): op
        for i, region in enumerate(plan.regions)
        if isinstance(region, CompiledRegion)
        for number, step in enumerate(region.steps)
        if isinstance(op := region.operations[step.operation], Product)
        and op.arithmetic == "float32"
    }


def with_arithmetics(plan: Plan, arithmetics: Mapping[Layer, str]) -> Plan:
    """Equal layers share an operation only while their arithmetic is equal too."""
    regions = list(plan.regions)
    for i in {i for i, _ in arithmetics}:
        region = regions[i]
        assert isinstance(region, CompiledRegion)
        numbers: dict[tuple[int, str | None], int] = {}
        keys = ((step.operation, arithmetics.get((i, n))) for n, step in enumerate(region.steps))
        steps = tuple(
            replace(step, operation=numbers.setdefault(key, len(numbers)))
            for step, key in zip(region.steps, keys, strict=True)
        )
        operations = tuple(computed_in(name, region.operations[old]) for old, name in numbers)
        regions[i] = replace(region, operations=operations, steps=steps)
    return replace(plan, regions=tuple(regions))


def computed_in(arithmetic: str | None, op: Operation) -> Operation:
    return replace(op, arithmetic=arithmetic) if arithmetic and isinstance(op, Product) else op
