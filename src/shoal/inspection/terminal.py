"""A report as lines of plain text."""

import textwrap
from collections.abc import Iterator, Sequence

from shoal.inspection import wording
from shoal.inspection.report import ModelReport
from shoal.inspection.wording import Row, visible
from shoal.runtime.placement import Placement

_WIDTH = 100
_WIDEST_LABEL = 32


def as_text(report: ModelReport) -> str:
    sections = wording.sections(report)
    if refusal := report.cannot_run:
        sections["Cannot run"] = [("cause", refusal.cause), ("remedy", refusal.remedy)]
    blocks = [[heading, *_table(rows)] for heading, rows in sections.items()]
    if report.plan:
        blocks.append(["Plan", *(f"  {visible(line)}" for line in _plan(report.plan))])
    return "\n\n".join(map("\n".join, blocks))


def _plan(plan: Placement) -> Iterator[str]:
    total = wording.total_seconds(plan)
    for number, region in enumerate(plan.regions):
        summary = f"region {number}: {wording.heading(region)}, {wording.contents(region)}"
        if region.seconds:
            summary += f", {wording.duration(region.seconds)}"
            summary += f", {wording.percent(region.seconds / total)}"
        yield summary
        for kernel in wording.kernels(region.steps):
            share = f"{wording.percent(kernel.seconds / total):>6} " if kernel.seconds else ""
            yield f" {share}{kernel.steps:>3} × {kernel.title}"
        if not region.steps:
            yield from (
                f"  {line}" for line in textwrap.wrap(wording.operators(region), _WIDTH - 4)
            )
    for note in plan.notes:
        yield f"note: {note}"
    if timing := wording.timing(plan):
        yield timing


def _table(rows: Sequence[Row]) -> Iterator[str]:
    rows = [(visible(label), visible(text)) for label, text in rows]
    width = max((len(label) for label, _ in rows if len(label) <= _WIDEST_LABEL), default=0)
    margin = " " * (width + 4)
    for label, text in rows:
        if len(label) > width:
            yield f"  {label}"
            label = ""
        head = f"  {label:{width}}  "
        lines = textwrap.wrap(
            text,
            _WIDTH,
            initial_indent=head,
            subsequent_indent=margin,
            break_long_words=False,
            break_on_hyphens=False,
        )
        yield from lines or [head.rstrip()]
