"""A report's facts in words, which the terminal and the page share."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shoal.analysis.rows.padding import NO_SEQUENCE
from shoal.base.plurals import counted
from shoal.inspection.counting import WorkPerRow, WorkTerm
from shoal.inspection.parameters import ParameterCount
from shoal.inspection.report import Finding, ModelReport, Output, Port
from shoal.model.costs import TREES
from shoal.runtime.placement import PlacedRegion, PlacedStep, Placement

UNTUNED = "Not tuned for this machine and thread count. Times appear after shoal tune."

_LONGEST_VALUE = 300
_MOST_FINDINGS = 10
_POWERS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")

# A label, and what is said of it. An empty label continues the row above.
Row = tuple[str, str]


@dataclass(frozen=True)
class StepGroup:
    """All the steps of a region that do the same work."""

    title: str
    steps: int
    seconds: float | None


def sections(report: ModelReport) -> dict[str, list[Row]]:
    """By heading, without the plan."""
    found = {
        "Model": _model(report),
        "Inputs": ((port.name, signature(port)) for port in report.inputs),
        "Outputs": (row for port in report.outputs for row in _output(port)),
        "Operator sets": _operator_sets(report),
        "Parameters": _parameters(report.parameters),
        "Arithmetic per row": _arithmetic(report.arithmetic),
        "Metadata": ((key, _brief(value)) for key, value in report.model.metadata.items()),
        "Faults": _findings(report.faults),
        "Warnings": _findings(report.warnings),
    }
    return {heading: rows for heading, lazy in found.items() if (rows := list(lazy))}


def signature(port: Port) -> str:
    words = [port.type or "unknown type"]
    if port.shape is not None:
        sizes = ("?" if size is None else str(size) for size in port.shape)
        meanings = (*port.denotations, *[""] * len(port.shape))
        axes = (f"{s}: {m}" if m else s for s, m in zip(sizes, meanings, strict=False))
        words.append(f"[{', '.join(axes)}]")
    elif port.type.startswith("tensor"):
        words.append("of unknown rank")
    return " ".join([*words, port.denotation]).rstrip()


def formula(terms: Sequence[WorkTerm]) -> str:
    return " + ".join(map(_term, terms))


def kernels(steps: Sequence[PlacedStep]) -> list[StepGroup]:
    """The slowest first, or else in the order of their first use."""
    by_title = defaultdict(list)
    for step in steps:
        by_title[step.title].append(step.seconds or 0.0)
    found = [StepGroup(title, len(times), sum(times) or None) for title, times in by_title.items()]
    return sorted(found, key=lambda kernel: -(kernel.seconds or 0))


def heading(region: PlacedRegion) -> str:
    return region.purpose or region.backend


def contents(region: PlacedRegion) -> str:
    nodes = counted(len(region.nodes), "node")
    return f"{nodes} in {counted(len(region.steps), 'step')}" if region.steps else nodes


def operators(region: PlacedRegion) -> str:
    return _tally(dict(Counter(label.partition(" ")[0] for label in region.nodes).most_common()))


def total_seconds(plan: Placement) -> float:
    return sum(region.seconds or 0 for region in plan.regions)


def timing(plan: Placement) -> str:
    if not (total := total_seconds(plan)):
        return UNTUNED if any(region.steps for region in plan.regions) else ""
    some = "" if all(region.seconds for region in plan.regions) else ", in the regions with a time"
    return f"Tuned for feeds like {plan.tuned_for}: {duration(total)} a call{some}."


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def rounded(number: float, unit: str = "") -> str:
    """Three digits and a decimal prefix: `22.6 M`, `90.3 MB`."""
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5:
            return f"{number:.3g} {prefix}{unit}".rstrip()
        number /= 1000
    return f"{number:.3g} P{unit}"


def visible(text: str) -> str:
    """A model's own text must not move the cursor, break a line or reverse it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _model(report: ModelReport) -> Iterator[Row]:
    about = report.model
    facts = {
        "producer": about.producer,
        "IR version": about.ir_version,
        "domain": about.domain,
        "version": about.version,
        "description": _brief(about.description),
    }
    return ((label, str(fact)) for label, fact in facts.items() if fact)


def _output(port: Output) -> Iterator[Row]:
    yield port.name, signature(port)
    if port.mixes_rows is None:
        yield "", "rows: independent of each other"
    else:
        yield "", f"rows: may mix, since {port.mixes_rows}"
    if port.reads_padding is None:
        yield "", "padding: has no effect on unmasked positions"
    elif port.reads_padding != NO_SEQUENCE:
        yield "", f"padding: may matter, since {port.reads_padding}"


def _operator_sets(report: ModelReport) -> Iterator[Row]:
    for domain in report.opsets | dict.fromkeys(report.operators):
        used = _tally(report.operators.get(domain, {}))
        yield f"{domain} {report.opsets.get(domain, '(not imported)')}", used or "not used"


def _parameters(parameters: ParameterCount) -> Iterator[Row]:
    size = rounded(parameters.bytes, "B")
    if parameters.external_bytes:
        size += f", {rounded(parameters.external_bytes, 'B')} of it in external data"
    yield "total", f"{parameters.count:,} in {size}"
    for element, count in parameters.count_by_type.items():
        yield element, f"{count:,}"


def _arithmetic(arithmetic: WorkPerRow) -> Iterator[Row]:
    for kind, terms in arithmetic.counts.items():
        unit = "comparisons at most" if kind == TREES else "multiply-adds"
        yield kind, f"{formula(terms)} {unit}"
    if arithmetic.counts and isinstance(arithmetic.batch, int) and arithmetic.batch > 1:
        yield "a row is", f"one of the {arithmetic.batch:,} in the model's fixed batch"
    yield "not counted", "elementwise work, norms, pooling, reductions and moving data"
    for left in arithmetic.uncounted:
        yield "", f"{left.operator}×{left.nodes:,}: {left.reason}"


def _findings(findings: Sequence[Finding]) -> Iterator[Row]:
    for found in findings[:_MOST_FINDINGS]:
        yield f"{found.operator or ''} {found.node or ''}".strip() or "model", found.cause
        yield "", f"remedy: {found.remedy}"
    if len(findings) > _MOST_FINDINGS:
        yield "and more", f"`shoal check` lists all {len(findings):,}"


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}×{count:,}" for name, count in counts.items())


def _term(term: WorkTerm) -> str:
    factors = [] if term.factor == 1 and term.sizes else [f"{term.factor:,}"]
    for size in dict.fromkeys(term.sizes):
        power = term.sizes.count(size)
        base = f"({size})" if any(sign in size for sign in " +-*/%") else size
        factors.append(base + str(power).translate(_POWERS) if power > 1 else base)
    return "·".join(factors)


def _brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}… (see --json)"
