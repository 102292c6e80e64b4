"""Runs a job: everything that can be checked cheaply first, then the model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import TYPE_CHECKING

import pyarrow as pa

from shoal.data.sink import replacing
from shoal.errors import DataError
from shoal.job.checkpoint import Checkpoint, locked_checkpoint
from shoal.job.early import Early
from shoal.job.identity import identify
from shoal.job.options import Job, Reporter, Summary
from shoal.job.output import FileOutput, TableOutput
from shoal.job.refusals import Recording
from shoal.job.rejects import Listing, Stopping
from shoal.job.setup import Setup, check_destinations, is_path, open_data, remedy, set_up
from shoal.job.stream import Finished, Stream
from shoal.job.windows import read_windows
from shoal.plurals import counted

if TYPE_CHECKING:
    pass


def run_job(job: Job, reporter: Reporter) -> Summary:
    """Write one row of outputs for each row of the data. A failure leaves only the checkpoint."""
    check_destinations(job, [job.data])
    with locked_checkpoint(job.output) if job.output else nullcontext() as checkpoint:
        try:
            return _run(job, checkpoint, reporter)
        except BaseException:
            if checkpoint and checkpoint.has_grown and checkpoint.is_worth_keeping:
                reporter.note(f"the finished rows are kept in {checkpoint.path}, for the next run")
            raise


def _run(job: Job, checkpoint: Checkpoint | None, reporter: Reporter) -> Summary:
    source = open_data(job, reporter.note)
    told = len(source.notes)
    source.tolerant = job.rejects is not None
    check_destinations(job, source.files)
    fingerprint = source.fingerprint() if checkpoint else ""
    lock = str(checkpoint.path) if checkpoint else None
    with ExitStack() as files, ExitStack() as listed:
        file = job.output and files.enter_context(replacing(job.output, lock=lock))
        listing = None
        if job.rejects:
            list_file = listed.enter_context(replacing(job.rejects, lock=lock))
            listing = listed.enter_context(closing(Listing(source, job.rejects, list_file)))
        setup = set_up(job, source, reporter.note)
        keep = [field.name for field in setup.kept]
        schema = pa.schema([*setup.kept, *(result.field for result in setup.results)])
        rejects = listing or Stopping(source, remedy(setup.feeder))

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
        *_remarks(setup, resumed, stream.nan_rows, output.guarded_cells),
    ]
    rejected = listing.summary() if listing and listing.count else None
    return Summary(output.rows, resumed, keep, remarks, rejected, table)


def _stream(setup: Setup, skip: int, early: Sequence[Early], reporter: Reporter) -> Stream:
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


def _remarks(setup: Setup, resumed: int, nan_rows: int, guarded_cells: int) -> list[str]:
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
