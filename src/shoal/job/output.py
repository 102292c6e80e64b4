"""Takes a job's finished rows to its output, by way of the checkpoint.

The unfinished output is never trusted: a job that resumes writes it again from the checkpoint.
Text is slow to spell, so the checkpoint holds it as it was written, and resuming only copies it.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from shoal.data.arrays import from_numbers, to_numbers
from shoal.data.feeder import Reject
from shoal.data.formats import format_of
from shoal.data.sink import writing
from shoal.job.checkpoint import Checkpoint, Head, from_arrow, to_arrow
from shoal.job.early import Early
from shoal.job.identity import Identity, differences
from shoal.job.rejects import as_list
from shoal.plurals import counted


class TableOutput:
    """Rows gathered in memory, with nothing to resume from."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.rows = self.guarded_cells = 0
        self._batches: list[pa.RecordBatch] = []

    def write(self, batch: pa.RecordBatch, rejects: list[Reject]) -> None:
        self._batches.append(batch)
        self.rows += batch.num_rows

    def save_early(self, early: Early) -> None:
        """They will come again with their window."""

    def finish(self) -> pa.Table:
        return pa.Table.from_batches(self._batches, self.schema)


class FileOutput:
    """`rows` counts the rows written, including those of earlier runs."""

    def __init__(
        self, path: Path, file: BinaryIO, schema: pa.Schema, checkpoint: Checkpoint | None
    ) -> None:
        self.schema = schema
        self.rows = 0
        self._path = path
        self._file = file
        self._checkpoint = checkpoint
        self._is_finished = False
        written = format_of(path)
        # Such a sink passes each batch straight on to its file, as whole lines.
        self._is_text = written.keeps == "verbatim"
        with writing(path):
            self._sink = written.sink(file, schema)

    @property
    def guarded_cells(self) -> int:
        return self._sink.guarded_cells

    def resume(
        self,
        identity: Identity,
        reject: Callable[[list[Reject]], None],
        note: Callable[[str], None],
    ) -> list[Early]:
        """Write the rows that this job has saved, and return those that finished early."""
        checkpoint = self._checkpoint
        if checkpoint is None:
            note(f"files beside {self._path} cannot be locked, so this job will not resume")
            return []
        records = checkpoint.records()
        first = next(records, None)
        changes = self._changes(*first, identity) if first else []
        if not first or changes:
            if changes or checkpoint.is_damaged:
                cause = f"{' and '.join(changes)} changed" if changes else "it is damaged"
                note(f"starting again without the earlier checkpoint, as {cause}")
            columns = [pa.nulls(0, field.type) for field in self.schema]
            empty = pa.RecordBatch.from_arrays(columns, schema=self.schema)
            checkpoint.restart({"kind": "job", "job": identity}, to_arrow(empty))
            return []
        early: list[Early] = []
        for head, body in records:
            rejects = [Reject(*each) for each in head["rejects"]]
            if head["kind"] == "early":
                rows, *columns = from_arrow(body).columns
                early.append(Early(to_numbers(rows), columns, rejects))
            else:
                reject(rejects)
                self._restore(head, body)
                early = [each for each in early if each.rows.max() > self.rows]
        if checkpoint.is_damaged:
            note("the checkpoint's end is torn or damaged, so those rows are run again")
        if done := self.rows + sum(int((each.rows > self.rows).sum()) for each in early):
            note(f"resuming with {counted(done, 'row')} done")
        return early

    def write(self, batch: pa.RecordBatch, rejects: list[Reject]) -> None:
        head = {"rows": batch.num_rows, "rejects": list(map(as_list, rejects))}
        with writing(self._path):
            if self._is_text:
                guarded, self._sink.file = self.guarded_cells, (text := io.BytesIO())
                self._sink.write(batch)
                self._sink.file, guarded = self._file, self.guarded_cells - guarded
                self._save({"kind": "text", **head, "guarded": guarded}, text.getbuffer)
                self._file.write(text.getbuffer())
            else:
                self._save({"kind": "arrow", **head}, lambda: to_arrow(batch))
                self._sink.write(batch)
        self.rows += batch.num_rows

    def save_early(self, early: Early) -> None:
        names = ["row", *self.schema.names[-len(early.columns) :]]
        batch = pa.RecordBatch.from_arrays([from_numbers(early.rows), *early.columns], names)
        head = {"kind": "early", "rejects": list(map(as_list, early.rejects))}
        self._save(head, lambda: to_arrow(batch))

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

    def _changes(self, head: Head, body: bytes, identity: Identity) -> list[str]:
        changes = differences(head["job"], identity)
        return changes or ["the output's columns"] * (from_arrow(body).schema != self.schema)

    def _restore(self, head: Head, body: bytes) -> None:
        with writing(self._path):
            if head["kind"] == "text":
                self._file.write(body)
                self._sink.guarded_cells += head["guarded"]
            else:
                columns = from_arrow(body).columns
                self._sink.write(pa.RecordBatch.from_arrays(columns, schema=self.schema))
        self.rows += head["rows"]
