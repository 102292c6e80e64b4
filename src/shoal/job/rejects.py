"""What becomes of rows that cannot be scored: they stop the job, or go to a file of reasons."""

from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from shoal.base.notes import Omission
from shoal.base.plurals import counted
from shoal.errors import DataError
from shoal.tables.arrays import from_numbers, from_strings
from shoal.tables.formats import format_of
from shoal.tables.media import MEDIA
from shoal.tables.source import Source, brief
from shoal.tables.writers.sink import Sink, spelled, writing
from shoal.tasks.feeder import Reject

_TEXTS = ("place", "column", "value", "reason")
_SCHEMA = pa.schema([("row", pa.int64()), *((name, pa.string()) for name in _TEXTS)])
_LONGEST_VALUE = 1000


class Stopping:
    """Makes the first rejected row an error."""

    count = 0

    def __init__(self, source: Source, remedy: str) -> None:
        self._source = source
        self._hint = f"{remedy}, or add --rejects FILE to go on and list such rows"

    def add(self, rejects: list[Reject]) -> None:
        if rejects:
            raise DataError(describe(rejects[0], self._source), self._hint)


class Listing:
    """Writes rejected rows, which come in ascending order, to an open file."""

    def __init__(self, source: Source, path: Path, file: BinaryIO) -> None:
        self.count = 0
        self._source = source
        self._path = path
        self._first = ""
        self._is_finished = False
        with writing(path):
            self._sink = _sink_for(path)(file, _SCHEMA)

    def add(self, rejects: list[Reject]) -> None:
        if not rejects:
            return
        self._first = self._first or describe(rejects[0], self._source)
        self.count += len(rejects)
        rows, *texts = zip(*map(as_list, rejects), strict=True)
        places = self._source.places(rows)
        for row in rows:  # Memory must not grow with the number of bad records.
            self._source.bad_rows.pop(row, None)
        columns = [from_numbers(np.array(rows, np.int64)), *map(from_strings, [places, *texts])]
        with writing(self._path):
            self._sink.write(pa.RecordBatch.from_arrays(columns, schema=_SCHEMA))

    def finish(self) -> None:
        with writing(self._path):
            self._sink.close()
        self._is_finished = True

    def close(self) -> None:
        if not self._is_finished:
            self._sink.abandon()

    def summary(self) -> str:
        rows = counted(self.count, "row")
        return Omission(f"{rows} rejected, with empty outputs; {spelled(self._path)} says why")

    def all_rejected(self) -> DataError:
        return DataError(
            f"every row was rejected, starting with {self._first}",
            hint=f"{spelled(self._path)} lists them all; "
            "check that the model is meant for these columns",
        )


def describe(reject: Reject, source: Source) -> str:
    place = source.place(reject.row)
    if not reject.column or reject.value == place:
        return f"{place}: {reject.reason}"
    # A file's name is at the end of its path, which is therefore not cut short.
    text = reject.value or ""
    is_path = len(text) < _LONGEST_VALUE and any(medium.has_suffix(text) for medium in MEDIA)
    value = (
        "no value"
        if reject.value is None
        else f"value {(repr if is_path else brief)(reject.value)}"
    )
    return f"{place}, column {brief(reject.column)}, {value}: {reject.reason}"


def as_list(reject: Reject) -> list[Any]:
    value = reject.value
    if value and len(value) > _LONGEST_VALUE:
        value = f"{value[: _LONGEST_VALUE - 3]}..."
    return [reject.row, reject.column, value, reject.reason]


def _sink_for(path: Path) -> type[Sink]:
    """CSV, unless the extension names another format."""
    with suppress(DataError):
        if path.suffix.lower() != ".npy":
            return format_of(path).sink
    return format_of(Path("rejects.csv")).sink
