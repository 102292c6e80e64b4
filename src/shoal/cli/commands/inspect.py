"""`shoal inspect`: describe a model, and how shoal would run it."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cli import options
from shoal.cli.display import say
from shoal.errors import DataError, ModelError, ShoalError

if TYPE_CHECKING:
    from shoal.inspection.report import ModelReport


def inspect(
    model: options.Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(
            "--html", metavar="FILE", readable=False, help="Also write a page that draws the plan."
        ),
    ] = None,
    threads: options.Threads = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Show a model's inputs, outputs, parameters and arithmetic, and what runs where."""
    from shoal.inspection.page import as_page
    from shoal.inspection.report import make_report
    from shoal.inspection.terminal import as_text
    from shoal.model.reading import proto, tensors
    from shoal.model.reading.source import ModelSource
    from shoal.runtime.decoding.files import named_graph

    try:
        source = ModelSource(model)
    except ModelError:  # An encoder-decoder has no one file, and is shown by its decoder.
        source = ModelSource(named_graph(model))
    parsed, path = proto.parse(source), source.path or Path(model)
    files = [path, *{path.parent / tensors.location(tensor) for tensor in parsed.external}]
    report = make_report(parsed, source, threads, cache_dir)
    if html:
        _write(html, as_page(report, model if "://" in model else path.name), files)
    text = json.dumps(dataclasses.asdict(report), indent=2) if as_json else as_text(report)
    if not as_json and report.inputs and not (report.cannot_run or parsed.defects):
        text += f"\n\n{_how_to_run(model, report)}"
    encoding = sys.stdout.encoding or "utf-8"
    # Flushed, or what follows on stderr would overtake it in a pipe.
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if html:
        say(f"wrote {html}")
    if parsed.defects:
        raise parsed.defects[0]


def _how_to_run(model: str, report: "ModelReport") -> str:
    from shoal.inspection.wording import visible
    from shoal.model.signature import NodeArg
    from shoal.tasks import suggest_run

    inputs, outputs = (
        [NodeArg(port.name, port.type, list(port.shape or ())) for port in ports]
        for ports in (report.inputs, report.outputs)
    )
    try:
        if suggestion := suggest_run(model, inputs, outputs):
            lines = [suggestion.remark, f"shoal run {shlex.quote(model)} {suggestion.arguments}"]
        else:
            feed = ", ".join(f"{arg.name!r}: ..." for arg in inputs)
            lines = [
                "Its inputs do not all have an axis of rows, so call it from Python.",
                f"shoal.InferenceSession({model!r}).run(None, {{{feed}}})",
            ]
    except ShoalError as error:
        lines = [error.message, f"hint: {error.hint}"]
    return "\n  ".join(["Run", *map(visible, filter(None, lines))])


def _write(path: Path, page: str, model_files: list[Path]) -> None:
    from shoal.tables.writers.sink import replacing, writing

    try:
        with replacing(path, model_files) as file, writing(path):
            file.write(page.encode())
    except DataError as error:
        hint = "give --html another name, in a folder that you may write to"
        raise DataError(error.message, hint) from error
