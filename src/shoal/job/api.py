"""The job as one function."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import pyarrow as pa

from shoal.errors import InputError
from shoal.job.image_options import image_options
from shoal.job.names import spell_columns
from shoal.job.options import Job, Pool, TextOptions
from shoal.job.run import run_job

_log = logging.getLogger("shoal")
File = str | os.PathLike[str]
Columns = str | Sequence[str]
Size = int | Sequence[int]


def run(
    model: Any,
    data: Any,
    output: File | None = None,
    *,
    keep: Columns = (),
    bind: Mapping[str, Columns] | None = None,
    rejects: File | None = None,
    text: str | None = None,
    pool: Pool | None = None,
    normalize: bool = False,
    max_length: int | None = None,
    tokenizer: File | None = None,
    threads: int | None = None,
    cache_dir: File | None = None,
    tolerance: float | None = None,
    device: str = "cpu",
    workers: int | None = None,
    ray: str | None = None,
    shards: int | None = None,
    image: str | None = None,
    preprocessor: File | None = None,
    resize: Size | None = None,
    crop: Size | None = None,
    resample: str | None = None,
    channels: str | None = None,
    layout: str | None = None,
    pixel_range: Sequence[float] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    top: int | None = None,
    labels: File | None = None,
) -> Any:
    """Run a model over every row or image, as `shoal run` does with flags of the same names.

    `model` is what `InferenceSession` takes, and `data` is what the command takes, an Arrow table,
    or a pandas or Polars data frame. `bind` maps an input's name to its columns.

    With `output`, the rows go to that file, the job resumes if it was stopped, and the number of
    rows is returned. Without, they come back as a data frame for a data frame, and otherwise as
    an Arrow table. Notes go to the logger "shoal".
    """
    counts = {"threads": threads, "max_length": max_length, "workers": workers, "shards": shards}
    for name, value in {**counts, "top": top}.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"{name} is {value!r}", hint="give a whole number from 1 up, or None")
    if not isinstance(bind, Mapping | None):
        raise InputError(f"bind is {bind!r}", hint="give a dict, such as {'x': ['age', 'spend']}")
    job = Job(
        model,
        os.fspath(data) if isinstance(data, os.PathLike) else data,
        _path(output),
        _names(keep),
        _text_options(text, pool, normalize, max_length, _path(tokenizer)),
        threads,
        _path(cache_dir),
        tuple(_binding(name, columns) for name, columns in (bind or {}).items()),
        _path(rejects),
        tolerance=tolerance,
        device=device,
        workers=workers,
        ray=ray,
        shards=shards,
        images=image_options(
            image, preprocessor, resize, crop, resample, channels, layout, pixel_range, mean, std
        ),
        top=top or (1 if labels else None),
        labels=_path(labels),
    )
    summary = run_job(job, _Logged())
    for remark in summary.remarks:
        _log.info("%s", remark)
    if summary.rejected:
        _log.warning("%s", summary.rejected)
    return summary.rows if summary.table is None else _like(data, summary.table, summary.kept)


class _Logged:
    def note(self, message: str) -> None:
        _log.info("%s", message)

    def advance(self, done: float, total: int) -> None:
        """A library draws no progress."""


def _path(file: File | None) -> Path | None:
    return None if file is None else Path(file)


def _names(columns: Columns) -> tuple[str, ...]:
    """A data frame's columns may be numbers."""
    return (columns,) if isinstance(columns, str) else tuple(map(str, columns))


def _binding(name: str, columns: Columns) -> str:
    """As --bind spells it. A lone string is passed on as it is, and so may list several."""
    return f"{name}={columns if isinstance(columns, str) else spell_columns(_names(columns))}"


def _text_options(
    column: str | None, pool: Pool | None, normalize: bool, limit: int | None, file: Path | None
) -> TextOptions | None:
    if pool not in (None, *get_args(Pool)):
        raise InputError(f"pool is {pool!r}", hint="give 'mean', 'cls' or 'none'")
    if column is not None:
        return TextOptions(column, pool, normalize, limit, file)
    if pool or normalize or limit or file:
        raise InputError(
            "pool, normalize, max_length and tokenizer apply to a column of text",
            hint="name that column with text=",
        )
    return None


def _like(data: Any, table: pa.Table, kept: Sequence[str]) -> Any:
    """The results as the kind of frame that the data is. Its library is loaded already."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if polars and isinstance(data, polars.DataFrame):
        return polars.from_arrow(table)
    if not (pandas and isinstance(data, pandas.DataFrame)):
        return table
    frame = table.to_pandas()
    frame.index = data.index
    for position, name in enumerate(map(str, data.columns)):
        if name in kept:  # Some of pandas' types would not survive the way through Arrow.
            frame[name] = data.iloc[:, position].array
    return frame
