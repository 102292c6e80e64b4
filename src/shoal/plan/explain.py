"""A plan in words."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from shoal.base.sizes import Shape, product
from shoal.ir import regions, steps
from shoal.ir.attributes import Span
from shoal.ir.parts import parts_of

_WIDTH = 100


def title(operation: steps.Operation) -> str:
    """What an operation computes, on one line."""
    name = re.sub(r"(?<!^)(?=[A-Z])", " ", type(operation).__name__).lower()
    shape = _times(operation.shape)
    if isinstance(operation, steps.Linear | steps.PackedLinear):
        shape = _times((product(operation.shape[:-1]), operation.depth, operation.shape[-1]))
    elif isinstance(operation, steps.Conv):
        shape += f", {_window(operation.spans)} of {operation.channels} channels"
        if operation.groups > 1:
            shape += f" in each of {operation.groups} groups"
    elif isinstance(operation, steps.Sliding):
        name = "depthwise conv" if operation.weights else f"{operation.kind} pool"
        shape += f", {_window(operation.spans)}"
        if operation.group > 1:
            name, shape = "conv", f"{shape} in groups of {operation.group} channels"
    elif isinstance(operation, steps.Attention):
        shape += f", depth {operation.depth}"
    elif isinstance(operation, steps.Forest):
        shape += f", {operation.layout.trees} trees up to {operation.layout.depth} deep"
    elif isinstance(operation, steps.Recurrent):
        name = operation.cell.split()[0].upper()
    elif isinstance(operation, steps.Norm):
        name = "layer norm" if operation.center else "RMS norm"
    elif isinstance(operation, steps.Reduce):
        name += f" ({operation.kind})"
    if isinstance(operation, steps.Product) and operation.arithmetic != "float32":
        name = f"{operation.arithmetic} {name}"
    if isinstance(operation, steps.PackedLinear):
        name = f"{operation.packing.bits}-bit linear" + (
            " on bytes" if operation.rounds_rows else ""
        )
    fused = dict.fromkeys(
        "gather" if term.gathers else term.op
        for term in parts_of(operation, steps.Term)
        if term.args
    )
    return f"{name} {shape}" + (f", with {' '.join(fused)}" if fused else "")


def compiled_lines(region: regions.CompiledRegion) -> Iterator[str]:
    for number, operation in enumerate(region.operations):
        yield f"  kernel {number}: {title(operation)}"
    temporaries = sum(buffer.kind == "temporary" for buffer in region.buffers)
    yield f"  memory: {temporaries} temporary tensors share {len(region.slots)} buffers"
    if region.batch:
        yield f"  rows along {region.batch!r} are independent"
    for guard in region.guards:
        yield f"  assumes {guard}"
    for number, step in enumerate(region.steps):
        yield from listing(f"  step {number}, kernel {step.operation}", step.nodes)


def purpose(region: regions.UncompiledRegion) -> str:
    """What a region does that needs neither kernels nor ONNX Runtime."""
    match region:
        case regions.Branch(test=test):
            condition = repr(test) if isinstance(test, str) else test
            return f"if {condition}, {_listed(region.then)}; otherwise {_listed(region.otherwise)}"
        case regions.Loop():
            return f"repeats {_listed(region.body)}" + (
                " in native code" if region.is_steady else ""
            )
        case regions.Reading():
            return f"reads {', '.join(region.symbols)} from the data"
        case regions.Renaming():
            return f"hands {region.inputs[0]!r} on"
        case regions.Selection():
            return f"{region.operator} by NumPy"
    return f"puts out {', '.join(region.outputs)}, known from planning"


def uncompiled_lines(name: str, region: regions.UncompiledRegion) -> Iterator[str]:
    yield f"{name}: {purpose(region)}"
    yield from listing("  nodes", region.nodes) if region.nodes else ()


def _listed(block: regions.Block) -> str:
    noun = "regions" if len(block.regions) > 1 else "region"
    return f"{noun} {', '.join(map(str, block.regions))}"


def listing(head: str, nodes: Sequence[str]) -> list[str]:
    """Node labels after a heading, wrapped between labels only."""
    labels = ", ".join(label.replace(" ", "\0") for label in nodes)
    lines = textwrap.wrap(
        f"{head}: {labels}" if nodes else head,
        _WIDTH,
        subsequent_indent=" " * 6,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def _window(spans: Sequence[Span]) -> str:
    text = f"windows {_times(tuple(span.taps for span in spans))}"
    for name in ("stride", "dilation"):
        sizes = tuple(getattr(span, name) for span in spans)
        if max(sizes) > 1:
            text += f" {name} {_times(sizes)}"
    return text


def _times(shape: Shape) -> str:
    return " × ".join(f"({dim})" if " " in str(dim) else str(dim) for dim in shape)
