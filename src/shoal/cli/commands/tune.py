"""`shoal tune`: choose kernels for this machine, and remember them."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from shoal.base.options import NO_OPTIONS, Options
from shoal.base.plurals import counted
from shoal.cli import options
from shoal.cli.commands.log import show_records, spelled_time
from shoal.cli.data_flags import with_data_flags
from shoal.cli.display import duration, note, printable, say
from shoal.tables.table_options import AS_SAVED, TableOptions
from shoal.tuning.logs.records import WHOLE_MODEL, Record


@with_data_flags()
def tune(
    model: options.Model,
    data: options.OptionalData = None,
    shape: options.Shape = None,
    budget: Annotated[
        float,
        typer.Option("--budget", metavar="SECONDS", min=0, help="Loading and compiling count too."),
    ] = 30,
    log: Annotated[
        Path | None,
        typer.Option(
            "--log",
            metavar="FILE",
            readable=False,
            help="Record every candidate as AutotuningLog messages; as text for .textproto.",
        ),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show every kernel's candidates.")
    ] = False,
    task_options: Options = NO_OPTIONS,
    table: TableOptions = AS_SAVED,
    tolerance: options.Tolerance = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    cache_dir: options.CacheDir = None,
) -> None:
    """Choose the fastest kernels for this machine.

    The samples are rows of DATA, or else made up. Later runs find the choices in the cache.
    """
    start = time.monotonic()
    if not math.isfinite(budget):
        raise typer.BadParameter("it must be a number of seconds", param_hint="--budget")
    options.check_arithmetic(device, tolerance)
    shapes = options.parse_shapes(shape, data)
    from shoal.base.cache import Cache
    from shoal.cli.samples import load
    from shoal.job import Job
    from shoal.tuning.logs.writer import check_log_path, write_log

    if log:
        check_log_path(log)
    Cache(cache_dir).require_writable()
    job = Job(
        model,
        data,
        None,
        options=task_options,
        threads=threads,
        cache_dir=cache_dir,
        tolerance=tolerance,
        device=device,
        table=table,
    )
    engine, feeds = load(job, shapes, log)
    left = max(0.0, start + budget - time.monotonic())
    say(f"tuning for up to {duration(left)}")
    records: list[Record] = []
    try:
        engine.tune(feeds, left, records)
    finally:  # A signal or an error leaves the log of what was done.
        if log:
            write_log(log, records)
    for line in _gains(engine.explain(), records):
        print(printable(line))
    if verbose:
        print()
        show_records(records)
    if (plan := engine.batching.plan) and not plan.regions:
        note(f"there is nothing to tune, as no part is compiled: {'; '.join(plan.notes)}")
    if not all(map(engine.is_tuned, feeds)):
        note("not every sample was tuned for, so the defaults serve those; try a larger --budget")
    tried = sum(len(record.results) for record in records)
    say(f"tried {counted(tried, 'candidate')} in {duration(time.monotonic() - start)}")


def _gains(explanation: str, records: Sequence[Record]) -> Iterator[str]:
    """Before and after, for each sample. The two were timed in turns."""
    for record in records:
        sample = record.name.removeprefix(WHOLE_MODEL)
        if sample == record.name or record.winner is None:
            continue
        default, winner = record.results[0], record.results[record.winner]
        if not (default.seconds and winner.seconds):
            continue
        if winner is default:
            yield f"{spelled_time(default.seconds)}, and nothing beat the defaults: {sample}"
        else:
            times = f"{spelled_time(default.seconds)} before, {spelled_time(winner.seconds)} after"
            where = " on ONNX Runtime" if winner.backend == "onnxruntime" else ""
            yield f"{times}{where} ({default.seconds / winner.seconds:.2f}×): {sample}"
    # Kernels are tuned within the arithmetic that was chosen, so its gain is in both times.
    yield from (line for line in explanation.splitlines() if line.startswith("tolerance "))
