"""`shoal run`: a model over the rows of a table, or a folder of files."""

import time
from pathlib import Path
from typing import Annotated

import typer

from shoal.base.notes import Omission
from shoal.base.options import NO_OPTIONS, Options
from shoal.cli import options
from shoal.cli.data_flags import with_data_flags
from shoal.cli.display import Progress, duration, note, rate, say
from shoal.tables.table_options import AS_SAVED, TableOptions
from shoal.tasks.outputs.label_options import LabelOptions
from shoal.tasks.outputs.output_options import OutputOptions


@with_data_flags(OutputOptions, LabelOptions)
def run(
    model: options.Model,
    data: options.Data,
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            metavar="OUT",
            readable=False,
            help="The .parquet, .csv, .jsonl or .npy file to write, here or at s3://BUCKET/KEY. "
            "For standard output, - gives JSON Lines and -.csv gives CSV.",
        ),
    ],
    keep: options.Keep = None,
    task_options: Options = NO_OPTIONS,
    table: TableOptions = AS_SAVED,
    rejects: Annotated[
        Path | None,
        typer.Option(
            "--rejects",
            metavar="FILE",
            readable=False,
            help="Go on past rows that cannot be scored, and list them here with the reasons.",
        ),
    ] = None,
    tolerance: options.Tolerance = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    workers: Annotated[
        int | None,
        typer.Option("--workers", metavar="N", min=1, help="Share the rows among N processes."),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            "--ray",
            metavar="ADDRESS",
            help="Run the workers or shards on this Ray cluster; `local` starts a private one.",
        ),
    ] = None,
    shards: options.Shards = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Run a model over tables, texts, images or recordings.

    It predicts, embeds, classifies, reranks, generates text or transcribes, as suits the model.

    OUT gets one row for each row of DATA, in the same order, and appears only when it is whole.
    If the job is stopped, the same command carries on where it left off.
    """
    start = time.monotonic()
    options.check_arithmetic(device, tolerance)
    from shoal.base.plurals import counted
    from shoal.job import Job, run_job
    from shoal.tables.writers.sink import spelled

    kept = tuple(keep or ())
    job = Job(
        model,
        data,
        output,
        kept,
        task_options,
        threads,
        cache_dir,
        rejects,
        tolerance=tolerance,
        device=device,
        table=table,
        workers=workers,
        ray=ray,
        shards=shards,
    )
    progress = Progress()
    try:
        summary = run_job(job, progress)
    finally:
        progress.clear()
    seconds = time.monotonic() - start
    for remark in summary.remarks:
        (note if isinstance(remark, Omission) else say)(remark)
    rows, speed = counted(summary.rows, "row"), rate(summary.rows - summary.resumed, seconds)
    say(f"wrote {rows} to {spelled(output)} in {duration(seconds)} ({speed})")
