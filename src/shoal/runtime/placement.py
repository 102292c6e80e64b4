"""What runs where, and for how long once it is tuned, without compiling anything."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shoal.backends.cpu.execution.program import Machine
from shoal.backends.cpu.language import host
from shoal.backends.cpu.threads.pool import shared_pool
from shoal.backends.mixed import General, MixedSession
from shoal.backends.ort import OrtSettings
from shoal.base.cache import Cache
from shoal.base.threads import available_threads
from shoal.ir.regions import CompiledRegion, OrtRegion
from shoal.model.graph.nodes import label_of
from shoal.model.reading import proto
from shoal.model.reading.source import ModelSource
from shoal.plan.explain import purpose, title
from shoal.runtime.execution.variants import Variants
from shoal.runtime.loading.loaded import Loaded, load
from shoal.runtime.tuning.mismatches import KnownMismatches

GENERATED, ORT, EXECUTOR = "generated kernels", "ONNX Runtime", "executor"


@dataclass(frozen=True)
class PlacedStep:
    """`after` lists the steps whose results this one reads."""

    kernel: int
    title: str
    nodes: tuple[str, ...]
    seconds: float | None
    after: tuple[int, ...]


@dataclass(frozen=True)
class PlacedRegion:
    """`purpose` describes what the executor does by itself, such as a branch or a loop."""

    backend: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...]
    seconds: float | None = None
    steps: tuple[PlacedStep, ...] = ()
    purpose: str | None = None


@dataclass(frozen=True)
class Placement:
    """`tuned_for` describes the sample whose times are given: the largest that was tuned."""

    regions: tuple[PlacedRegion, ...]
    notes: tuple[str, ...]
    tuned_for: str | None


def placement(source: ModelSource, threads: int | None, cache_dir: Path | None) -> Placement:
    count = threads or available_threads()
    return load(source, Cache(cache_dir), OrtSettings(count), partial(_placement, count))


def _placement(threads: int, loaded: Loaded) -> Placement:
    plan, cache, notes = loaded.plan, loaded.constants.cache, list(loaded.plan.notes)
    notes += [edge.note for edge in loaded.edges]

    def divided(session: General, region: PlacedRegion) -> list[PlacedRegion]:
        parts = session.load().parts if isinstance(session, MixedSession) else []
        notes.extend(reason for part in parts for reason in part.reasons)
        # A region is timed whole, so its time is a part's only where it has just one.
        seconds = region.seconds if len(parts) == 1 else None
        return [PlacedRegion(p.backend, p.inputs, p.outputs, p.nodes, seconds) for p in parts] or [
            region
        ]

    if not plan.regions:
        return Placement(tuple(divided(loaded.general, _unplanned(loaded))), tuple(notes), None)
    machine = Machine(host(), cache, shared_pool(threads, cache))
    variants, mismatch = Variants(plan, machine), KnownMismatches(machine, loaded.digests).of_plan
    tuned = variants.tuned[max(variants.tuned)] if variants.tuned else None
    step_seconds, regions = iter(tuned.step_seconds if tuned else ()), []
    for number, region in enumerate(plan.regions):
        seconds = tuned.seconds[number] if tuned else None
        if isinstance(region, CompiledRegion):
            regions.append(_compiled(region, seconds, next(step_seconds, [])))
        elif not isinstance(region, OrtRegion):
            names = region.inputs, region.outputs, region.nodes
            regions.append(PlacedRegion(EXECUTOR, *names, seconds, purpose=purpose(region)))
        else:
            on_ort = PlacedRegion(ORT, region.inputs, region.outputs, region.nodes, seconds)
            regions += divided(loaded.session_of(region, threads), on_ort)
    moved = [
        f"tuning moved feeds like {v.sample} to {ORT}" for v in variants.tuned.values() if v.on_ort
    ]
    moved += [mismatch] if mismatch else []
    return Placement(tuple(regions), (*notes, *moved), tuned.sample if tuned else None)


def _unplanned(loaded: Loaded) -> PlacedRegion:
    signature = loaded.signature
    inputs, outputs = (tuple(a.name for a in x) for x in (signature.inputs, signature.outputs))
    return PlacedRegion(
        ORT, inputs, outputs, tuple(map(label_of, proto.load(loaded.source).graph.node))
    )


def _compiled(
    region: CompiledRegion, seconds: float | None, by_kernel: list[float]
) -> PlacedRegion:
    """Steps were timed one by one, perhaps on part of the batch, so they only divide `seconds`."""
    total = sum(by_kernel[step.operation] for step in region.steps) if by_kernel else 0.0
    writers: dict[int, list[int]] = {}
    steps = []
    for number, step in enumerate(region.steps):
        operation = region.operations[step.operation]
        out = step.operands[operation.out.buffer or 0]
        after = sorted({w for i in step.operands if i != out for w in writers.get(i, ())})
        writers.setdefault(out, []).append(number)
        share = seconds * by_kernel[step.operation] / total if seconds and total else None
        steps.append(PlacedStep(step.operation, title(operation), step.nodes, share, tuple(after)))
    inputs, outputs = (tuple(t.name for t in x) for x in (region.inputs, region.outputs))
    nodes = tuple(node for step in region.steps for node in step.nodes)
    return PlacedRegion(GENERATED, inputs, outputs, nodes, seconds, tuple(steps))
