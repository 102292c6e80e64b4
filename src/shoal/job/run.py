"""Runs a job: everything that can be checked cheaply first, then the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from shoal.data.feeder import count
from shoal.data.formats import format_of, open_source
from shoal.data.sink import Sink, replacing, writing
from shoal.data.text_feeder import TextFeeder
from shoal.errors import DataError, InputError, ModelError
from shoal.job.batching import choose_batching
from shoal.job.binding import Binder, Model, check_tokenizer
from shoal.job.options import Job, Reporter, Summary, TextOptions
from shoal.job.results import EMBEDDING, choose_results
from shoal.job.stream import Stream
from shoal.job.windows import read_windows
from shoal.model.hub import locate
from shoal.threads import available_threads

if TYPE_CHECKING:
    from pathlib import Path

    from shoal.engine import Engine, Feed

_SLOW_TO_CHECK_BYTES = 200 << 20


def run_job(job: Job, reporter: Reporter) -> Summary:
    """Write one row of outputs for each row of the data. On any failure, write nothing."""
    text = job.text
    output_format = format_of(job.output)
    inputs: list[str | Path] = [
        job.data,
        job.model,
        *([text.tokenizer] if text and text.tokenizer else []),
    ]
    with replacing(job.output, inputs) as file:
        if os.path.isfile(job.data) and os.path.getsize(job.data) > _SLOW_TO_CHECK_BYTES:
            reporter.note(f"checking {job.data} before starting")
        source = open_source(job.data)
        keep = _kept_names(job.keep, source.names)
        kept = [source.field(name, output_format.keeps) for name in keep]
        if text:
            source.field(text.column, "text")
            check_tokenizer(text.tokenizer)
            _check_collisions(keep, [EMBEDDING] if text.pools else [])
        total = source.count_rows()

        path = locate(job.model)
        binder = Binder(job.model, source, text, job.threads or available_threads())
        engine = _load_engine(path, job.threads, job.cache_dir)
        feeder = binder.bind(engine.inputs, reporter.note)
        results = choose_results(engine, feeder, text, reporter.note)
        _check_collisions(keep, [result.name for result in results])
        batching = choose_batching(engine, feeder, results, reporter.note)

        windows = read_windows(source, kept, feeder, results, batching)
        with writing(job.output):
            sink = output_format.sink(file, pa.schema([*kept, *(r.field for r in results)]))
        reporter.advance(0, total)
        try:
            rows = _drain(Stream(engine, windows, results, total, reporter), sink, job.output)
        except (InputError, ModelError) as error:
            if not isinstance(feeder, TextFeeder):
                raise
            # The engine's hint is about feeds, which the user did not make.
            raise type(error)(
                error.message,
                hint="check that the tokenizer is the model's own, "
                "and that --max-length is no more than the model takes",
            ) from error

    remarks = feeder.remarks()
    if source.blank_lines:
        remarks.append(f"{count(source.blank_lines, 'blank line')} skipped")
    if sink.guarded_cells:
        remarks.append(
            f"{count(sink.guarded_cells, 'cell')} given a leading ' so that spreadsheets see "
            "text, not a formula; Parquet and JSON Lines keep them as they were"
        )
    return Summary(rows, remarks)


def sample_feeds(
    model: Model,
    data: Path,
    text: TextOptions | None,
    threads: int | None,
    cache_dir: Path | None,
    note: Callable[[str], None],
) -> tuple[Engine, list[Feed]]:
    """The model, and up to three feeds like those that a job on this data would run."""
    source = open_source(data)
    if text:
        source.field(text.column, "text")
        check_tokenizer(text.tokenizer)
    path = locate(model)
    binder = Binder(model, source, text, threads or available_threads())
    engine = _load_engine(path, threads, cache_dir)
    feeder = binder.bind(engine.inputs, note)
    # Samples are of use for outputs that a job cannot write yet, too.
    results = choose_results(engine, feeder, text, lambda _: None, only_tensors=True)
    for window in read_windows(
        source, [], feeder, [], choose_batching(engine, feeder, results, note)
    ):
        if window.parts:
            return engine, list(window.samples())
    raise DataError(f"{data} has no rows to take samples from", hint="give a file with some rows")


def _load_engine(path: Path, threads: int | None, cache_dir: Path | None) -> Engine:
    # Imported late, so that the tokenizer loads meanwhile.
    from shoal.engine import Engine

    return Engine(path, threads=threads, cache_dir=cache_dir)


def _drain(stream: Iterable[list[pa.Array]], sink: Sink, output: Path) -> int:
    rows = 0
    try:
        for columns in stream:
            rows += len(columns[0])
            with writing(output):
                sink.write(pa.RecordBatch.from_arrays(columns, schema=sink.schema))
        with writing(output):
            sink.close()
    except BaseException:
        sink.abandon()
        raise
    return rows


def _kept_names(keep: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Split lists such as "id,name", unless the comma is part of a column's name."""
    names: list[str] = []
    for entry in keep:
        parts = [entry] if entry in columns else entry.split(",")
        names += [part if part in columns else part.strip() for part in parts]
    return list(dict.fromkeys(names))


def _check_collisions(keep: Sequence[str], outputs: Sequence[str]) -> None:
    for name in keep:
        if name in outputs:
            raise InputError(
                f"the kept column {name!r} has the same name as an output",
                hint="leave it out of --keep, or rename it in the data",
            )
