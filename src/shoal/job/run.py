"""Runs a job: everything that can be checked cheaply first, then the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import pyarrow as pa

from shoal.data.feeder import Feeder
from shoal.data.formats import format_of, open_source
from shoal.data.sink import check_replaceable, replacing
from shoal.data.source import Source
from shoal.data.text_feeder import TextFeeder
from shoal.errors import DataError, InputError
from shoal.job.batching import Batching, choose_batching
from shoal.job.binding import Binder, check_tokenizer
from shoal.job.checkpoint import Checkpoint, locked_checkpoint
from shoal.job.early import Early
from shoal.job.identity import identify
from shoal.job.options import Job, Reporter, Summary, TextOptions
from shoal.job.output import FileOutput, TableOutput
from shoal.job.refusals import Recording
from shoal.job.rejects import Listing, Stopping, describe
from shoal.job.results import EMBEDDING, Result, choose_results
from shoal.job.stream import Finished, Stream
from shoal.job.windows import read_windows
from shoal.model.hub import locate
from shoal.plurals import counted
from shoal.threads import available_threads

if TYPE_CHECKING:
    from pathlib import Path

    from shoal.engine import Engine, Feed


@dataclass(frozen=True)
class _Setup:
    """What follows from a job's data and model, before any row is run."""

    source: Source
    kept: list[pa.Field]
    engine: Engine
    feeder: Feeder
    results: list[Result]
    batching: Batching


def run_job(job: Job, reporter: Reporter) -> Summary:
    """Write one row of outputs for each row of the data. A failure leaves only the checkpoint."""
    _check_destinations(job, [job.data])
    with locked_checkpoint(job.output) if job.output else nullcontext() as checkpoint:
        try:
            return _run(job, checkpoint, reporter)
        except BaseException:
            if checkpoint and checkpoint.has_grown and checkpoint.is_worth_keeping:
                reporter.note(f"the finished rows are kept in {checkpoint.path}, for the next run")
            raise


def _run(job: Job, checkpoint: Checkpoint | None, reporter: Reporter) -> Summary:
    source = _open(job, reporter.note)
    told = len(source.notes)
    source.tolerant = job.rejects is not None
    _check_destinations(job, source.files)
    fingerprint = source.fingerprint() if checkpoint else ""
    lock = str(checkpoint.path) if checkpoint else None
    with ExitStack() as files, ExitStack() as listed:
        file = job.output and files.enter_context(replacing(job.output, lock=lock))
        listing = None
        if job.rejects:
            list_file = listed.enter_context(replacing(job.rejects, lock=lock))
            listing = listed.enter_context(closing(Listing(source, job.rejects, list_file)))
        setup = _set_up(job, source, reporter.note)
        keep = [field.name for field in setup.kept]
        schema = pa.schema([*setup.kept, *(result.field for result in setup.results)])
        rejects = listing or Stopping(source, _remedy(setup.feeder))

        output: FileOutput | TableOutput = TableOutput(schema)
        early = []
        if job.output and file:
            output = files.enter_context(closing(FileOutput(job.output, file, schema, checkpoint)))
            identity = identify(job, setup.engine, setup.feeder, fingerprint, keep)
            early = output.resume(identity, rejects.add, reporter.note)
        resumed = output.rows
        stream = _stream(setup, resumed, early, reporter)
        with closing(iter(stream)) as items:
            _drain(items, output, rejects)

        if checkpoint and _is_path(job.data) and source.fingerprint() != fingerprint:
            checkpoint.is_worth_keeping = False
            raise DataError(
                f"{source.path} changed while the job was reading it",
                hint="run the job again once nothing is writing to the data",
            )
        table = output.finish()
        if listing:
            listing.finish()
            listed.close()  # The list is put in place even if the output is not.
            if 0 < listing.count == output.rows:
                if checkpoint:
                    checkpoint.is_worth_keeping = False
                raise listing.all_rejected()
    remarks = [
        *source.notes[told:],
        *_remarks(setup, resumed, stream.nan_rows, output.guarded_cells),
    ]
    rejected = listing.summary() if listing and listing.count else None
    return Summary(output.rows, resumed, keep, remarks, rejected, table)


def sample_feeds(
    model: Any,
    data: Any,
    text: TextOptions | None,
    threads: int | None,
    cache_dir: Path | None,
    note: Callable[[str], None],
    bind: Sequence[str] = (),
) -> tuple[Engine, list[Feed]]:
    """The model, and up to three feeds like those that a job on this data would run."""
    job = Job(model, data, None, (), text, threads, cache_dir, tuple(bind))
    source = _open(job, note)
    engine, feeder = _load(job, source, [], note)
    # Samples are of use for outputs that a job cannot write, too.
    results = choose_results(engine, feeder, text, lambda _: None, only_tensors=True)
    batching = choose_batching(engine, feeder, results, note)
    for window in read_windows(source, [], feeder, [], batching):
        if window.parts:
            return engine, list(window.samples())
        if window.rejects:
            hint = "check that the model is meant for these columns"
            raise DataError(describe(window.rejects[0], source), hint)
    raise DataError(
        f"{source.path} has no rows to take samples from", hint="give a file with some rows"
    )


def _open(job: Job, note: Callable[[str], None]) -> Source:
    source = open_source(job.data, job.threads)
    for detected in source.notes:
        note(detected)
    return source


def _set_up(job: Job, source: Source, note: Callable[[str], None]) -> _Setup:
    keep = _kept_names(job.keep, source.names)
    form = format_of(job.output).keeps if job.output else "typed"
    kept = [source.field(name, form) for name in keep]
    _check_collisions(keep, [EMBEDDING] if job.text and job.text.pools else [])
    engine, feeder = _load(job, source, keep, note)
    results = choose_results(engine, feeder, job.text, note)
    _check_collisions(keep, [result.name for result in results])
    batching = choose_batching(engine, feeder, results, note)
    return _Setup(source, kept, engine, feeder, results, batching)


def _load(
    job: Job, source: Source, keep: Sequence[str], note: Callable[[str], None]
) -> tuple[Engine, Feeder]:
    is_named = _is_path(job.model)
    if job.text:
        source.field(job.text.column, "text")
        check_tokenizer(job.text.tokenizer)
        if not is_named:
            raise InputError(
                "a job on text reads the tokenizer's settings from beside the model",
                hint="give the model's path",
            )
    model = locate(job.model) if is_named else job.model
    binder = Binder(job.model, source, job.text, job.threads or available_threads(), job.bind)
    # Imported late, so that the tokenizer loads meanwhile.
    from shoal.engine import Engine

    engine = Engine(model, threads=job.threads, cache_dir=job.cache_dir)
    return engine, binder.bind(engine, note, keep)


def _stream(setup: _Setup, skip: int, early: Sequence[Early], reporter: Reporter) -> Stream:
    source, feeder, results = setup.source, Recording(setup.feeder), setup.results
    windows = read_windows(source, setup.kept, feeder, results, setup.batching, skip)
    return Stream(
        setup.engine,
        feeder,
        results,
        windows,
        reporter,
        total=source.estimate_rows(),
        skip=skip,
        early=early,
        tolerant=source.tolerant,
    )


def _drain(
    stream: Iterable[Finished | Early],
    output: FileOutput | TableOutput,
    rejects: Listing | Stopping,
) -> None:
    for item in stream:
        if isinstance(item, Early):
            output.save_early(item)
        else:
            rejects.add(item.rejects)
            batch = pa.RecordBatch.from_arrays(item.columns, schema=output.schema)
            output.write(batch, item.rejects)


def _remedy(feeder: Feeder) -> str:
    if isinstance(feeder, TextFeeder):
        return (
            "check that the tokenizer is the model's own "
            "and that --max-length is no more than the model takes"
        )
    return "correct the row"


def _remarks(setup: _Setup, resumed: int, nan_rows: int, guarded_cells: int) -> list[str]:
    remarks = setup.feeder.remarks()
    if nan_rows:
        remarks = [*remarks, f"the model gave NaN for {counted(nan_rows, 'row')}"]
    if resumed:
        remarks = [f"after row {resumed:,}, where the job resumed: {each}" for each in remarks]
    if setup.source.blank_lines:
        remarks.append(f"{counted(setup.source.blank_lines, 'blank line')} skipped")
    if guarded_cells:
        remarks.append(
            f"{counted(guarded_cells, 'cell')} given a leading ' so that spreadsheets see "
            "text, not a formula; Parquet and JSON Lines keep them as they were"
        )
    return remarks


def _check_destinations(job: Job, data: Sequence[object]) -> None:
    named = (job.model, job.text and job.text.tokenizer, *data)
    inputs = [os.fspath(each) for each in named if _is_path(each)]
    if job.output:
        format_of(job.output)
        check_replaceable(job.output, inputs)
    if job.rejects:
        check_replaceable(job.rejects, inputs, "--rejects")
    if job.output and job.rejects and os.path.realpath(job.output) == os.path.realpath(job.rejects):
        raise DataError(
            f"{job.output} is named for both the output and the rejects",
            hint="choose another name with --rejects",
        )


def _is_path(given: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(given, str | os.PathLike)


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
