"""`shoal log`: show an autotuning log. Heavy imports wait, so other commands start quickly."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.tuning.logs.changes import LogChange, compare, winner_of
from shoal.tuning.logs.records import Record, Result
from shoal.tuning.logs.summary import ProblemSummary, summarise

if TYPE_CHECKING:
    from shoal.tuning.logs.reader import Log

JSON_VERSION = 1
RUNNERS_UP = 4
_LONGEST_LINE = 320

# A line of text and its style.
_Line = tuple[str, str]


def log(
    file: Annotated[
        Path, typer.Argument(help="A log or results file, binary or text.", readable=False)
    ],
    newer: Annotated[
        Path | None,
        typer.Argument(help="A later log, to show what has changed since FILE.", readable=False),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every candidate as JSON.")] = False,
) -> None:
    """Show an autotuning log from shoal, TensorFlow or XLA, or compare two."""
    from shoal.tuning.logs.reader import read_log

    contents = read_log(file)
    if newer:
        _show_changes(contents, read_log(newer), as_json)
        return
    if as_json:
        print(json.dumps({"version": JSON_VERSION} | dataclasses.asdict(contents), indent=2))
        return
    count = len(contents.records)
    heading = f"{count} record{'' if count == 1 else 's'} ({contents.format})"
    if any(record.winner_is == "fastest" for record in contents.records):
        heading += "; the file marks no winners, so each is the fastest that did not fail"
    notes = [(f"note: {note}", "yellow") for note in contents.notes]
    _print([(heading, ""), *notes, *_report(contents.records)])


def show_records(records: Iterable[Record]) -> None:
    """Print the tuner's records on stdout as `shoal log` would."""
    _print(_report(map(summarise, records)))


def _show_changes(old: "Log", new: "Log", as_json: bool) -> None:
    changes, notes = compare(old.records, new.records), [*old.notes, *new.notes]
    if as_json:
        rows = [dataclasses.asdict(change) for change in changes]
        print(json.dumps({"version": JSON_VERSION, "notes": notes, "changes": rows}, indent=2))
        return
    lines = [
        (f"{age}: {machine}", "")
        for age, contents in (("old", old), ("new", new))
        for machine in dict.fromkeys(map(_machine, contents.records))
    ]
    lines += [(f"note: {note}", "yellow") for note in notes]
    for change in changes:
        lines += _change(change) if change.kinds else ()
    same = sum(not change.kinds for change in changes)
    _print([*lines, ("", ""), (f"{len(changes) - same} changed, {same} unchanged", "")])


def _change(change: LogChange) -> Iterator[_Line]:
    yield "", ""
    yield f"{change.name}: {', '.join(change.kinds)}", "bold"
    before = None
    for age, summary in (("old", change.old), ("new", change.new)):
        if winner := winner_of(summary):
            yield from _rows(age, winner, before, "")
            before = winner.seconds
        elif summary:
            yield f"  {age:<9} no winner", "yellow"
    for result in change.now_failing:
        yield from _rows("now fails", result, None, "red")
    for result in change.now_passing:
        yield from _rows("now works", result, None, "green")


def _report(summaries: Iterable[ProblemSummary]) -> Iterator[_Line]:
    previous = None
    for summary in summaries:
        machine = _machine(summary)
        if machine != previous:
            if previous:
                yield "", ""
            yield machine, ""
        previous = machine
        uses = f"  (used {summary.count} times)" if summary.count not in (None, 1) else ""
        yield "", ""
        yield summary.name + uses, "bold"
        yield from _candidates(summary)


def _machine(summary: ProblemSummary) -> str:
    facts = {
        "device": summary.device or "not recorded",
        "PCI bus": summary.pci_bus_id if summary.pci_bus_id != summary.device else None,
        "compute capability": summary.compute_capability,
        # shoal's CPU records name a compiler, and have no cuDNN to miss.
        "cuDNN": summary.cudnn_version or (None if summary.compiler else "not recorded"),
        "BLAS": summary.blas_version,
        "compiler": summary.compiler,
    }
    return "; ".join(f"{name}: {value}" for name, value in facts.items() if value)


def _candidates(summary: ProblemSummary) -> Iterator[_Line]:
    best = None
    if summary.winner is None:
        yield "  no winner" if summary.results else "  no candidates", "yellow"
    else:
        winner = summary.results[summary.winner]
        best = winner.seconds
        yield from _rows("winner", winner, None, "green")
    others = [result for i, result in enumerate(summary.results) if i != summary.winner]
    passed = [result for result in others if not result.failure]
    passed.sort(key=lambda result: (result.seconds is None, result.seconds))
    for result in passed[:RUNNERS_UP]:
        yield from _rows("runner-up", result, best, "")
    if len(passed) > RUNNERS_UP:
        yield f"{'':13}and {len(passed) - RUNNERS_UP} more", "dim"
    for result in others:
        if result.failure:
            yield from _rows("failed", result, None, "red")


def _rows(role: str, result: Result, best: float | None, style: str) -> Iterator[_Line]:
    ratio = f"{result.seconds / best:.2f}×" if best and result.seconds else ""
    scratch = f"  scratch {result.scratch_bytes:,} B" if result.scratch_bytes else ""
    what = f"{result.backend} {_settings(result.config)}".rstrip()
    yield f"  {role:<9} {spelled_time(result.seconds):>10} {ratio:>6}  {what}{scratch}", style
    if reason := ": ".join(filter(None, ((result.failure or "").upper(), result.message))):
        yield f"{'':13}{reason}", style


def _settings(config: dict[str, Any]) -> str:
    return " ".join(f"{key}={_setting(value)}" for key, value in config.items())


def _setting(value: Any) -> str:
    if isinstance(value, dict):
        # A payload that the file spelled out reads best as it was written.
        spelled = value.keys() == {"type", "text"}
        return f"{{{value['text'] if spelled else _settings(value)}}}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def spelled_time(seconds: float | None) -> str:
    if seconds is None:
        return "not timed"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} µs"


def _print(lines: Iterable[_Line]) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for line, style in lines:
        short = line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."
        # The file's own text must not move the cursor, break the line or reverse it.
        inert = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in short)
        encodable = inert.encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style))
