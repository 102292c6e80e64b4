"""The same plan, with some of its products computed in narrower numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shoal.ir.parts import symbols_in
from shoal.ir.regions import CompiledRegion, Plan
from shoal.ir.steps import Norm, Operation, Product, Reduce

# A region's position in the plan, and a step's in that region.
Layer = tuple[int, int]


@dataclass(frozen=True)
class NarrowedRegion(CompiledRegion):
    """By step, `shifts` has a signed byte for each channel that a product reads.

    The channel is multiplied by that power of two, and its weights are divided by it. `weights`
    turn what the products note about a row into a doubt (see `noise_totals`).
    """

    shifts: Mapping[int, bytes] = field(default_factory=dict, hash=False)
    weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class NarrowedPlan(Plan):
    """`weights` serve all its regions together. If `rows_apart`, some rows can be run alone."""

    weights: tuple[float, ...] = ()
    rows_apart: bool = False


def is_narrowed(op: Operation) -> bool:
    return isinstance(op, Product) and not op.is_integer and op.arithmetic != "float32"


def takes_lengths(op: Operation) -> bool:
    """Whether it is a norm, or the sum of squares that one is made of."""
    if type(op) is Reduce and op.kind == "sum":
        last = op.formula[-1]
        return (last.op, last.dtype, len(set(last.args))) == ("mul", "float32", 1)
    return isinstance(op, Norm)


def metered_steps(region: CompiledRegion) -> dict[int, Operation]:
    """Narrowed products, and the norms after one whose lines lie in the order of the rows."""
    found: dict[int, Operation] = {}
    for number, step in enumerate(region.steps):
        op = region.operations[step.operation]
        if is_narrowed(op) or (
            found and takes_lengths(op) and region.batch not in symbols_in(op.shape[1:])
        ):
            found[number] = op
    return found


def notes_of(region: CompiledRegion) -> str:
    """The name under which a region with narrowed steps puts out what they noted."""
    return f"\0{region.outputs[0].name}"


def float_products(plan: Plan) -> dict[Layer, Product]:
    """Those that every run passes exactly once. What a sample shows of others proves nothing."""
    return {
        (i, number): op
        for i in plan.main.regions
        if isinstance(region := plan.regions[i], CompiledRegion)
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
