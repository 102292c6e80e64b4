"""The job as one function."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shoal.base.options import as_names
from shoal.job.keywords import (
    Columns,
    File,
    Logged,
    as_path,
    check_counts,
    lists_options,
    task_options,
)
from shoal.job.options import Job
from shoal.job.run import run_job
from shoal.tables.readers.objects import is_instance
from shoal.tables.table_options import TableOptions


@lists_options(TableOptions)
def run(
    model: Any,
    data: Any,
    output: File | None = None,
    *,
    keep: Columns = (),
    rejects: File | None = None,
    threads: int | None = None,
    cache_dir: File | None = None,
    tolerance: float | None = None,
    device: str = "cpu",
    workers: int | None = None,
    ray: str | None = None,
    shards: int | None = None,
    **options: Any,
) -> Any:
    """Run a model over every row or image, as `shoal run` does with flags of the same names.

    `model` is what `InferenceSession` takes, and `data` is what the command takes; a table,
    data frame, series or Hugging Face data set; a dict of columns; an array; or a list of texts,
    pairs, images or dicts. The `options` are the other flags, with underscores, such as `text`
    and `max_length`. `bind` maps an input's name to its columns.

    With `output`, the rows go to that file, the job resumes if it was stopped, and the number of
    rows is returned. Without, they come back as a data frame for a data frame, and otherwise as
    an Arrow table. Notes go to the logger "shoal", as warnings if they tell of data left out.
    """
    check_counts(threads=threads, workers=workers, shards=shards)
    job = Job(
        model,
        os.fspath(data) if isinstance(data, os.PathLike) else data,
        as_path(output),
        as_names(keep),
        task_options("run", options, TableOptions),
        threads=threads,
        cache_dir=as_path(cache_dir),
        rejects=as_path(rejects),
        tolerance=tolerance,
        device=device,
        workers=workers,
        ray=ray,
        shards=shards,
        table=TableOptions.from_keywords(options),
    )
    reporter = Logged()
    summary = run_job(job, reporter)
    for remark in summary.remarks:
        reporter.note(remark)
    if summary.table is None:
        return summary.rows
    return _like(data, summary.table, summary.kept, summary.origins)


def _like(data: Any, table: pa.Table, kept: Sequence[str], origins: Sequence[int] | None) -> Any:
    """The results as a frame of the data's own library, which is loaded already."""
    if is_instance(data, "polars", "DataFrame", "LazyFrame", "Series"):
        return sys.modules["polars"].from_arrow(table)
    if not is_instance(data, "pandas", "DataFrame", "Series"):
        return table
    frame, data = table.to_pandas(), sys.modules["pandas"].DataFrame(data)
    data = data if origins is None else data.iloc[origins]
    frame.index = data.index
    for position, name in enumerate(map(str, data.columns)):
        if name in kept:  # Some of pandas' types would not survive the way through Arrow.
            frame[name] = data.iloc[:, position].array
    return frame
