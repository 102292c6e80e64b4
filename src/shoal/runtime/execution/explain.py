"""Which back end and kernel runs which nodes, and what tuning chose."""

from collections.abc import Iterator, Mapping, Sequence

from shoal.backends.cpu.execution.program import Machine
from shoal.backends.cpu.kernels import describe
from shoal.backends.mixed import General, MixedSession
from shoal.base.plurals import counted
from shoal.ir.regions import CompiledRegion, OrtRegion, Plan
from shoal.plan.explain import compiled_lines, listing, uncompiled_lines
from shoal.runtime.execution.variants import Variant, Variants


def explain(
    plan: Plan, variants: Variants, machine: Machine, sessions: Mapping[int, General]
) -> list[str]:
    """`sessions` run the regions that are not compiled, or else the whole model."""
    lines = [f"{machine.cpu}, {counted(machine.pool.threads, 'thread')}"]
    lines += [f"not compiled: {note}" for note in plan.notes]
    if not plan.regions:
        lines += general_lines("the whole model", sessions[0], ())
    for number, region in enumerate(plan.regions):
        if isinstance(region, CompiledRegion):
            lines += [f"region {number}: generated CPU kernels", *compiled_lines(region)]
        elif isinstance(region, OrtRegion):
            lines += general_lines(f"region {number}", sessions[number], region.nodes)
        else:
            lines += uncompiled_lines(f"region {number}", region)
    if plan.regions:
        lines += ["defaults:", *_choices(plan, variants.default)]
        for _, variant in sorted(variants.tuned.items()):
            lines += [f"tuned for feeds like {variant.sample}:", *_choices(plan, variant)]
    return lines


def general_lines(name: str, session: General, nodes: Sequence[str]) -> Iterator[str]:
    if not isinstance(session, MixedSession):
        yield f"{name}: ONNX Runtime"
        yield from listing("  nodes", nodes) if nodes else ()
        return
    for number, part in enumerate(session.load().parts):
        yield f"{name}, part {number}: {part.backend}"
        yield from (f"  for {reason}" for reason in part.reasons)
        yield from listing("  nodes", part.nodes)


def _choices(plan: Plan, variant: Variant) -> Iterator[str]:
    if variant.on_ort:
        yield "  the whole model on ONNX Runtime, which was faster"
        return
    numbers = (i for i, region in enumerate(plan.regions) if isinstance(region, CompiledRegion))
    for region, choices in zip(numbers, variant.choices, strict=True):
        yield f"  region {region}: chunk={choices.chunk}"
        for kernel, config in enumerate(choices.configs):
            if settings := " ".join(f"{name}={value}" for name, value in describe(config).items()):
                yield f"  region {region}, kernel {kernel}: {settings}"
