"""Takes a job's finished rows to its output, by way of the checkpoint.

The unfinished output is never trusted: a job that resumes writes it again from the checkpoint.
Text is slow to spell, so the checkpoint holds it as it was written, and resuming only copies it.
"""

import io
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from shoal.base.plurals import counted
from shoal.batching.answers import Finished
from shoal.batching.partial_results import PartialResults, count_after
from shoal.job.rejects import as_list
from shoal.job.resume.checkpoint import Checkpoint, Head, framed, from_arrow, to_arrow
from shoal.job.resume.corrections import REVISION
from shoal.job.resume.identity import differences
from shoal.tables.formats import format_of
from shoal.tables.writers.byte_range import ByteRange
from shoal.tables.writers.sink import Sink, hidden_beside, is_standard_output, writing
from shoal.tasks.feeder import Reject
from shoal.tasks.task import Identity

# What checkpoints call a record of `PartialResults`.
_PARTIAL = "early"


@dataclass(frozen=True)
class PackedRows:
    """Rows that another process has made ready, so that they need only be copied.

    `rows` of the data gave `written` of the output. `records` are for the checkpoint,
    and `content` is for the output.
    """

    rows: int
    written: int
    rejects: list[Reject]
    nan_rows: int
    guarded_cells: int
    records: ByteRange
    content: ByteRange


@dataclass(frozen=True)
class PackedBytes:
    """Bytes whose first `records` are a `PackedRows`'s, and whose content starts at `content`."""

    pieces: list[Any]
    guarded_cells: int
    records: int
    content: int


def pack(path: Path, schema: pa.Schema, windows: Sequence[Finished]) -> PackedBytes:
    """Do the work of writing these rows to an output of this name, short of the writing."""
    written, file = format_of(path), io.BytesIO()
    sink = written.sink(file, schema)
    batches = [pa.RecordBatch.from_arrays(window.columns, schema=schema) for window in windows]
    if written.keeps == "verbatim":
        rows, rejects = sum(w.rows for w in windows), [r for w in windows for r in w.rejects]
        head, text = _text_record(sink, batches, rows, rejects)
        frame = framed(head, text)
        return PackedBytes([frame, text], head["guarded"], len(frame) + len(text), len(frame))
    records = []
    for batch, window in zip(batches, windows, strict=True):
        body = to_arrow(batch)
        records += [framed(_head("arrow", window.rows, batch.num_rows, window.rejects), body), body]
        sink.write(batch)
    sink.close()
    size = sum(map(len, records))
    return PackedBytes([*records, file.getbuffer()], 0, size, size)


def clear_parts(output: Path) -> None:
    """Remove what workers have left beside the output. The caller holds the output's lock."""
    folder = hidden_beside(output, "parts")
    for _ in range(3):  # A worker whose driver was killed may just be adding a file.
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def parts_folder(output: Path) -> Iterator[Path | None]:
    """A place that workers can write to only if they share the driver's storage."""
    folder = hidden_beside(output, "parts") / os.urandom(8).hex()
    try:
        with suppress(OSError):
            folder.parent.mkdir(0o700)
            folder.mkdir()
        yield folder if folder.is_dir() else None
    finally:
        clear_parts(output)


class TableOutput:
    """Rows gathered in memory, with nothing to resume from."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.rows = self.written = self.guarded_cells = 0
        self.started = datetime.now().isoformat()
        self.origins: list[int] = []
        self._batches: list[pa.RecordBatch] = []

    def write(self, finished: Finished) -> None:
        self._batches.append(
            batch := pa.RecordBatch.from_arrays(finished.columns, schema=self.schema)
        )
        self.origins += [row for row, n in enumerate(finished.counts, self.rows) for _ in range(n)]
        self.rows += finished.rows
        self.written += batch.num_rows

    def save_partial(self, saved: PartialResults) -> None:
        """They will come again with their window."""

    def finish(self) -> pa.Table:
        return pa.Table.from_batches(self._batches, self.schema)


class FileOutput:
    """`rows` of the data have given `written` of the output, in this run and earlier ones.

    The first of those runs `started` at this local time. Only an output that `joins` takes rows
    that are `PackedRows`.
    """

    def __init__(
        self,
        path: Path,
        file: BinaryIO,
        schema: pa.Schema,
        checkpoint: Checkpoint | None,
        *,
        joins: bool = False,
    ) -> None:
        self.schema = schema
        self.rows = self.written = 0
        self.started = datetime.now().isoformat()
        self._path = path
        self._file = file
        self._checkpoint = checkpoint
        self._is_finished = False
        written = format_of(path)
        # Such a sink passes each batch straight on to its file, as whole lines.
        self._is_text = written.keeps == "verbatim"
        with writing(path):
            self._sink = (written.sink.joining() if joins else written.sink)(file, schema)

    @property
    def guarded_cells(self) -> int:
        return self._sink.guarded_cells

    def resume(
        self,
        identity: Identity,
        corrected_since: Callable[[int], str | None],
        reject: Callable[[list[Reject]], None],
        note: Callable[[str], None],
    ) -> list[PartialResults]:
        """Write the rows that this job has saved, and return those that finished out of order."""
        checkpoint = self._checkpoint
        if checkpoint is None:
            if not is_standard_output(self._path):
                note(f"files beside {self._path} cannot be locked, so this job will not resume")
            return []
        records = checkpoint.records()
        first = next(records, None)
        cause = self._why_stale(*first, identity, corrected_since) if first else None
        if not first or cause:
            if cause or checkpoint.is_damaged:
                cause = cause or "it is damaged"
                note(f"starting again without the earlier checkpoint, as {cause}")
            columns = [pa.nulls(0, field.type) for field in self.schema]
            empty = pa.RecordBatch.from_arrays(columns, schema=self.schema)
            head: Head = {"kind": "job", "job": identity, "revision": REVISION}
            checkpoint.restart(head | {"started": self.started}, to_arrow(empty))
            return []
        self.started = first[0].get("started", self.started)
        saved: list[PartialResults] = []
        for head, body in records:
            rejects = [Reject(*each) for each in head["rejects"]]
            if head["kind"] == _PARTIAL:
                saved.append(PartialResults.from_batch(from_arrow(body), rejects))
            else:
                reject(rejects)
                self._restore(head, body)
                saved = [each for each in saved if each.rows.max() > self.rows]
        if checkpoint.is_damaged:
            note("the checkpoint's end is torn or damaged, so those rows are run again")
        if done := self.rows + count_after(self.rows, saved):
            note(f"resuming with {counted(done, 'row')} done")
        return saved

    def write(self, finished: Finished) -> None:
        batch = pa.RecordBatch.from_arrays(finished.columns, schema=self.schema)
        rows, rejects = finished.rows, finished.rejects
        with writing(self._path):
            if self._is_text:
                head, text = _text_record(self._sink, [batch], rows, rejects)
                self._save(head, lambda: text)
                self._file.write(text)
                self._file.flush()
            else:
                self._save(_head("arrow", rows, batch.num_rows, rejects), lambda: to_arrow(batch))
                self._sink.write(batch)
        self.rows += rows
        self.written += batch.num_rows

    def write_packed(self, packed: PackedRows) -> None:
        if self._checkpoint:
            self._checkpoint.extend(packed.records)
        with writing(self._path):
            self._sink.join(packed.content)
        self._sink.guarded_cells += packed.guarded_cells
        self.rows += packed.rows
        self.written += packed.written

    def save_partial(self, saved: PartialResults) -> None:
        head = {"kind": _PARTIAL, "rejects": list(map(as_list, saved.rejects))}
        self._save(head, lambda: to_arrow(saved.as_batch(self.schema)))

    def finish(self) -> None:
        with writing(self._path):
            self._sink.close()
        self._is_finished = True

    def close(self) -> None:
        if not self._is_finished:
            self._sink.abandon()

    def _save(self, head: Head, body: Callable[[], object]) -> None:
        if self._checkpoint:
            self._checkpoint.append(head, body())

    def _why_stale(
        self,
        head: Head,
        body: bytes,
        identity: Identity,
        corrected_since: Callable[[int], str | None],
    ) -> str | None:
        changes, revision = differences(head["job"], identity), head.get("revision", 0)
        # A workbook's fingerprint is of its cells as they are read.
        if changes == ["the data"] and revision < REVISION:
            return "the data changed, or this release of shoal corrects how it is read"
        if changes:
            return f"{' and '.join(changes)} changed"
        if revision > REVISION:
            return "a newer shoal made it, whose results may differ"
        if revision < REVISION and (corrected := corrected_since(revision)):
            return f"this release of shoal corrects {corrected}"
        if from_arrow(body).schema != self.schema:
            return "the types or names of the output's columns changed"
        return None

    def _restore(self, head: Head, body: bytes) -> None:
        with writing(self._path):
            if head["kind"] == "text":
                self._file.write(body)
                self._sink.guarded_cells += head["guarded"]
            else:
                columns = from_arrow(body).columns
                self._sink.write(pa.RecordBatch.from_arrays(columns, schema=self.schema))
        self.rows += head["rows"]
        self.written += head.get("written") or head["rows"]


def _head(kind: str, rows: int, written: int, rejects: list[Reject]) -> Head:
    head = {"kind": kind, "rows": rows, "rejects": list(map(as_list, rejects))}
    return head if written == rows else head | {"written": written}


def _text_record(
    sink: Sink, batches: Sequence[pa.RecordBatch], rows: int, rejects: list[Reject]
) -> tuple[Head, memoryview]:
    """The lines that a sink of text would write."""
    file, guarded, sink.file = sink.file, sink.guarded_cells, (text := io.BytesIO())
    for batch in batches:
        sink.write(batch)
    sink.file = file
    head = _head("text", rows, sum(batch.num_rows for batch in batches), rejects)
    return head | {"guarded": sink.guarded_cells - guarded}, text.getbuffer()
