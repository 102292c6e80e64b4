"""Runs a job: everything that can be checked cheaply first, then the model."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from shoal.base.notes import Omission, reworded
from shoal.base.plurals import counted
from shoal.batching.answers import Finished
from shoal.batching.partial_results import PartialResults, count_after
from shoal.errors import DataError
from shoal.job.destinations import check_against_findings, check_against_options, destinations_of
from shoal.job.options import Job, Reporter, Summary, is_path
from shoal.job.output import FileOutput, PackedRows, TableOutput, clear_parts, parts_folder
from shoal.job.rejects import Listing, Stopping
from shoal.job.resume.checkpoint import Checkpoint, locked_checkpoint
from shoal.job.resume.corrections import corrected_since
from shoal.job.resume.identity import identify
from shoal.job.setup import Setup, open_data, set_up
from shoal.job.stream import Stream
from shoal.tables.formats import format_of
from shoal.tables.source import Source
from shoal.tables.writers.sink import is_standard_output, replacing

if TYPE_CHECKING:
    from shoal.job.workers.pool import WorkerPool


class Rows(Protocol):
    """What runs the rows: this process, or its workers. The rest is for after the last row."""

    def __iter__(self) -> Generator[Finished | PartialResults | PackedRows, None, None]: ...

    @property
    def error_seen(self) -> float | None: ...

    @property
    def rows_redone(self) -> int: ...

    def remarks_on_rows(self) -> list[str]: ...

    def remarks_on_workers(self) -> list[str]: ...


class _Here:
    def __init__(
        self, setup: Setup, reporter: Reporter, skip: int, saved: Sequence[PartialResults]
    ) -> None:
        self._setup, self._windows = setup, setup.windows(skip, saved)
        total, ahead = setup.source.estimate_rows(), count_after(skip, saved)
        self._stream = Stream(setup, reporter, total=total, skip=skip, saved=ahead)

    def __iter__(self) -> Generator[Finished | PartialResults, None, None]:
        return self._stream.run(self._windows)

    @property
    def error_seen(self) -> float | None:
        return self._setup.engine.report.error_seen

    @property
    def rows_redone(self) -> int:
        return self._setup.engine.report.rows_redone

    def remarks_on_rows(self) -> list[str]:
        return [remark.note for remark in self._setup.feeder.remarks()]

    def remarks_on_workers(self) -> list[str]:
        return []


def run_job(job: Job, reporter: Reporter) -> Summary:
    """Write one row of outputs for each row of the data. A failure leaves only the checkpoint."""
    if job.output:
        format_of(job.output)
    check_against_options(destinations_of(job), job)
    file = None if job.output and is_standard_output(job.output) else job.output
    with locked_checkpoint(file) if file else nullcontext() as checkpoint:
        if job.output and checkpoint:
            clear_parts(job.output)
        try:
            return _run(job, checkpoint, reporter)
        except BaseException:
            if checkpoint and checkpoint.has_grown and checkpoint.is_worth_keeping:
                reporter.note(f"the finished rows are kept in {checkpoint.path}, for the next run")
            raise


def _run(job: Job, checkpoint: Checkpoint | None, reporter: Reporter) -> Summary:
    # With workers, --threads is each of theirs, and the driver reads for them all.
    source = open_data(replace(job, threads=None) if _has_workers(job) else job, reporter.note)
    told = len(source.notes)
    source.tolerant = job.rejects is not None
    fingerprint = source.fingerprint() if checkpoint else ""
    lock = str(checkpoint.path) if checkpoint else None
    with ExitStack() as files, ExitStack() as listed, ExitStack() as running:
        file = job.output and files.enter_context(replacing(job.output, lock=lock))
        listing = None
        if job.rejects:
            list_file = listed.enter_context(replacing(job.rejects, lock=lock))
            listing = listed.enter_context(closing(Listing(source, job.rejects, list_file)))
        pool = _start_pool(job, checkpoint, running) if _has_workers(job) else None
        # A driver needs the model only to bind and describe it, which needs no special device.
        own = replace(pool.job, device="cpu", tolerance=None) if pool else job
        setup = set_up(own, source, reporter.note)
        loaded = running.enter_context(ExitStack())
        loaded.callback(setup.engine.close)
        check_against_findings(destinations_of(job), job, setup.engine, setup.task)
        keep, schema = [field.name for field in setup.kept], setup.schema
        rejects = listing or Stopping(source, setup.task.remedy)

        output: FileOutput | TableOutput = TableOutput(schema)
        saved = []
        if job.output and file:
            output = FileOutput(job.output, file, schema, checkpoint, joins=bool(pool))
            files.enter_context(closing(output))
            identity = identify(job, setup.task, fingerprint, keep)
            saved = output.resume(
                identity, partial(corrected_since, job=job, setup=setup), rejects.add, reporter.note
            )
        setup.task.start_at(output.started)
        resumed = output.rows
        rows: Rows
        if pool:
            from shoal.job.workers.driver import Driver

            rows = Driver(pool, setup, reporter, resumed, saved)
            loaded.close()
            del setup
        else:
            rows = _Here(setup, reporter, resumed, saved)
        with closing(iter(rows)) as items:
            nan_rows = _drain(items, output, rejects)
        running.close()

        if checkpoint and is_path(job.data) and source.fingerprint() != fingerprint:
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
        *_on_rows(rows, job.tolerance, resumed, nan_rows),
        *_on_files(source, output.guarded_cells),
        *rows.remarks_on_workers(),
    ]
    if listing and listing.count:
        remarks.append(listing.summary())
    origins = output.origins if isinstance(output, TableOutput) else None
    return Summary(output.written, resumed, keep, remarks, table, origins or None)


def _has_workers(job: Job) -> bool:
    """A job that has only shards runs in this process, and its engine sees to them."""
    return bool(job.workers or (job.ray is not None and not job.shards))


def _start_pool(job: Job, checkpoint: Checkpoint | None, running: ExitStack) -> WorkerPool:
    from shoal.job.workers.pool import started_pool

    # Without the output's lock, nobody could safely clear up after a killed job.
    folder = running.enter_context(parts_folder(job.output)) if job.output and checkpoint else None
    return running.enter_context(started_pool(job, folder))


def _drain(
    items: Iterable[Finished | PartialResults | PackedRows],
    output: FileOutput | TableOutput,
    rejects: Listing | Stopping,
) -> int:
    """Returns the number of rows with a NaN."""
    nan_rows = 0
    for item in items:
        if isinstance(item, PartialResults):
            output.save_partial(item)
            continue
        rejects.add(item.rejects)
        nan_rows += item.nan_rows
        if isinstance(item, PackedRows):
            assert isinstance(output, FileOutput)
            output.write_packed(item)
        else:
            output.write(item)
    return nan_rows


def _on_rows(rows: Rows, tolerance: float | None, resumed: int, nan_rows: int) -> list[str]:
    remarks = [*rows.remarks_on_rows()]
    if nan_rows:
        remarks.append(f"the model gave NaN for {counted(nan_rows, 'row')}")
    if tolerance and rows.error_seen is not None:
        remarks.append(
            "the largest error seen in a sample of rows recomputed exactly "
            f"was {rows.error_seen:.1e}, "
            f"{'within' if rows.error_seen <= tolerance else 'past'} "
            f"--tolerance {np.format_float_scientific(tolerance, trim='-')}"
        )
        if rows.rows_redone:
            redone = counted(rows.rows_redone, "doubtful row")
            remarks.append(f"{redone} redone exactly, to be sure of the tolerance")
    if resumed:
        since = f"after row {resumed:,}, where the job resumed"
        return [reworded(each, f"{since}: {each}") for each in remarks]
    return remarks


def _on_files(source: Source, guarded_cells: int) -> list[str]:
    remarks: list[str] = []
    if source.blank_lines:
        remarks.append(Omission(f"{counted(source.blank_lines, 'blank line')} skipped"))
    if guarded_cells:
        remarks.append(
            f"{counted(guarded_cells, 'cell')} given a leading ' so that spreadsheets see "
            "text, not a formula; Parquet and JSON Lines keep them as they were"
        )
    return remarks
