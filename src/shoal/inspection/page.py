"""A report as one HTML page. It has no script and loads nothing."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from shoal.base.plurals import counted
from shoal.inspection import wording
from shoal.inspection.lanes import draw_lanes
from shoal.inspection.markup import Child, tag
from shoal.inspection.report import ModelReport, Port
from shoal.inspection.wording import Row, duration, percent, rounded
from shoal.runtime.placement import PlacedRegion, PlacedStep, Placement

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# Classes of page.css, by the first word of a back end's name and of a step's title.
_BACKENDS = {"reference": "reference", "ONNX": "ort"}
_KINDS = {
    **dict.fromkeys(("linear", "mat", "forest", "LSTM", "GRU", "RNN"), "product"),
    **dict.fromkeys(("layer", "RMS", "softmax", "reduce"), "norm"),
    "attention": "attention",
}
_MOST_NODES_SHOWN = 12


def as_page(report: ModelReport, name: str) -> str:
    style = Element("style")
    style.text = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{name} · shoal inspect"),
        style,
    )
    facts = (_facts(heading, rows) for heading, rows in wording.sections(report).items())
    body = tag(
        "body",
        tag("header", tag("p.quiet", "shoal inspect"), tag("h1", name), _figures(report)),
        tag("main", tag("section.plan", _plan(report)), tag("aside", facts)),
    )
    html = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!DOCTYPE html>\n{html}\n"


def _figures(report: ModelReport) -> Element:
    nodes = sum(sum(counts.values()) for counts in report.operators.values())
    figures = {
        "parameters": rounded(report.parameters.count),
        "weights": rounded(report.parameters.bytes, "B"),
        "nodes": f"{nodes:,}",
    }
    if plan := report.plan:
        figures["regions"] = f"{len(plan.regions):,}"
        if total := wording.total_seconds(plan):
            figures["one call"] = duration(total)
    return tag("dl.figures", (tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items()))


def _facts(heading: str, rows: Sequence[Row]) -> Element:
    cells = ([tag("dt", label) if label else None, tag("dd", text)] for label, text in rows)
    return tag("section.card", tag("h2", heading), tag("dl", *cells))


def _plan(report: ModelReport) -> Iterator[Child]:
    yield tag("h2", "Plan")
    regions = []
    if plan := report.plan:
        total = wording.total_seconds(plan)
        yield tag("p.quiet", wording.timing(plan))
        yield _shares(plan, total) if total else None
        yield (
            tag("ul.notes", (tag("li", f"Note: {note}") for note in plan.notes))
            if plan.notes
            else None
        )
        slowest = max((s.seconds or 0 for region in plan.regions for s in region.steps), default=0)
        regions = [_region(i, region, slowest, total) for i, region in enumerate(plan.regions)]
    if refusal := report.cannot_run:
        reasons = tag("p", refusal.cause), tag("p.quiet", refusal.remedy)
        regions = [tag("article.card.refusal", tag("h3", "This model cannot run"), reasons)]
    yield tag("div.flow", _ports(report.inputs), regions, _ports(report.outputs))


def _ports(ports: Sequence[Port]) -> Element:
    pills = (tag("li", tag("b", port.name), " ", wording.signature(port)) for port in ports)
    return tag("ul.ports", pills)


def _shares(plan: Placement, total: float) -> Element:
    """One bar, in which each region is as wide as its share of the time."""
    parts = (
        tag(
            f"a.{_colour(region)}",
            tag("span", tag("span", f"region {number} · "), percent(region.seconds / total)),
            href=f"#region-{number}",
            style=f"flex-grow: {100 * region.seconds / total:.3f}",
            title=f"region {number}, {wording.heading(region)}: {percent(region.seconds / total)}",
        )
        for number, region in enumerate(plan.regions)
        if region.seconds
    )
    return tag("nav.shares", parts)


def _region(number: int, region: PlacedRegion, slowest: float, total: float) -> Element:
    heading = tag(
        "header",
        tag("h3", f"Region {number}"),
        tag("span.backend", wording.heading(region)),
        tag("span.quiet", wording.contents(region)),
        tag(
            "span.share",
            f"{duration(region.seconds)} · ",
            tag("b", percent(region.seconds / total)),
        )
        if region.seconds
        else None,
    )
    return tag(
        f"article.card.region.{_colour(region)}",
        heading,
        _names("reads", region.inputs),
        _steps(region.steps, slowest, total) if region.steps else _nodes(region),
        _names("writes", region.outputs),
        id=f"region-{number}",
    )


def _names(verb: str, names: Sequence[str]) -> Element:
    return tag("p.names", tag("span.quiet", verb), (tag("code", name) for name in names))


def _steps(steps: Sequence[PlacedStep], slowest: float, total: float) -> Iterator[Element]:
    """A full bar is the `slowest` step of the whole plan, so bars compare across regions."""
    kernels = wording.kernels(steps)
    # Where layers repeat, the sums say more than the long list does.
    if len(kernels) * 2 <= len(steps):
        longest = max(kernel.seconds or 0 for kernel in kernels)
        rows = (
            tag(
                f"li.row.{_kind(k.title)}", _row(f"{k.steps} ×", k.title, k.seconds, longest, total)
            )
            for k in kernels
        )
        yield tag("h4", counted(len(kernels), "kind") + " of step")
        yield tag("ul.kernels", rows)
    yield tag("h4", "Steps in order · open one for its nodes")
    pictures, width = draw_lanes(steps)
    items = (
        tag(
            f"li.{_kind(step.title)}",
            picture,
            tag(
                "details",
                tag("summary.row", _row(str(i), step.title, step.seconds, slowest, total)),
                tag("p.quiet", _about(step)),
                _labels(step.nodes),
            ),
        )
        for i, (step, picture) in enumerate(zip(steps, pictures, strict=True))
    )
    yield tag("ol.steps", items, style=f"--lanes: {width}px")


def _row(
    number: str, title: str, seconds: float | None, longest: float, total: float
) -> Iterator[Element]:
    work, _, fused = title.partition(", with ")
    yield tag("span.number", number)
    yield tag("span.title", work, tag("span.quiet", f" + {fused}") if fused else None, title=title)
    if seconds:
        yield tag("span.bar", tag("i", style=f"width: {seconds / longest:.1%}"))
        yield tag("span.time", percent(seconds / total), title=duration(seconds))


def _about(step: PlacedStep) -> str:
    facts = [f"kernel {step.kernel}: {step.title}"]
    if step.after:
        noun = "steps" if len(step.after) > 1 else "step"
        facts.append(f"reads {noun} {', '.join(map(str, step.after))}")
    if step.seconds:
        facts.append(duration(step.seconds))
    return " · ".join(facts)


def _nodes(region: PlacedRegion) -> Iterator[Element]:
    if len(region.nodes) <= _MOST_NODES_SHOWN:
        yield _labels(region.nodes)
    else:
        yield tag("p", wording.operators(region))
        yield tag("details.more", tag("summary", "Every node"), _labels(region.nodes))


def _labels(labels: Sequence[str]) -> Element:
    parts = (label.partition(" ") for label in labels)
    return tag("ul.nodes", (tag("li", tag("b", op), " ", name) for op, _, name in parts))


def _colour(region: PlacedRegion) -> str:
    return _BACKENDS.get(region.backend.split()[0], "generated")


def _kind(title: str) -> str:
    return _KINDS.get(title.partition(" ")[0], "other")
