"""`shoal check`: list all that is wrong with a model."""

import dataclasses
import json
from typing import Annotated

import typer

from shoal.base.plurals import counted
from shoal.cli.display import printable
from shoal.cli.options import Model
from shoal.errors import ModelError
from shoal.model.faults import Fault

_JSON_VERSION = 1


def check(
    model: Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """List a model's faults, with their remedies. Warnings alone leave the exit status at 0."""
    from shoal.analysis.check import fault_of, faults_in
    from shoal.model.reading import proto
    from shoal.model.reading.source import ModelSource

    try:
        source = ModelSource(model)
        parsed = proto.parse(source)
        found = faults_in(parsed, source)
    except ModelError as error:
        if as_json:
            print(_json([fault_of(error)]))
        raise
    faults = sum(not fault.is_warning for fault in found)
    tally = f"{counted(faults, 'fault')}, {counted(len(found) - faults, 'warning')}"
    # An error on stderr would overtake results that wait in a pipe's buffer.
    print(_json(found) if as_json else "\n\n".join([*map(_text, found), tally]), flush=True)
    if parsed.defects:
        raise parsed.defects[0]
    if faults:
        raise ModelError(
            f"{source.name} has {counted(faults, 'fault')}",
            hint="apply the remedy that is listed with each, and check it again",
        )


def _text(fault: Fault) -> str:
    place = f"node {fault.node!r} ({fault.operator}): " if fault.node or fault.operator else ""
    lines = (
        f"{'warning' if fault.is_warning else 'fault'}: {place}{fault.cause}",
        f"  remedy: {fault.remedy}",
    )
    # A name from the model must not be able to start a line of its own.
    return "\n".join(printable(line).replace("\n", r"\n") for line in lines)


def _json(found: list[Fault]) -> str:
    report: dict[str, list[dict[str, str | None]]] = {"faults": [], "warnings": []}
    for fault in found:
        entry = dataclasses.asdict(fault)
        group = report["warnings" if entry.pop("is_warning") else "faults"]
        group.append({key: text or None for key, text in entry.items()})
    return json.dumps({"version": _JSON_VERSION} | report, indent=2)
