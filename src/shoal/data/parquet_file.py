"""Reads and writes Parquet, a few pages or one small row group at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.data.arrays import is_text
from shoal.data.sink import Sink
from shoal.data.source import BATCH_BYTES, BATCH_ROWS, Form, Source
from shoal.errors import DataError

_ROW_GROUP_BYTES = 2 << 20


class ParquetSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as file:
            self._schema = file.schema_arrow
            self._metadata = file.metadata
        self.names = self._schema.names

    def count_rows(self) -> int:
        return int(self._metadata.num_rows)

    def field(self, name: str, form: Form) -> pa.Field:
        self.require(name)
        field = self._schema.field(name)
        if form != "text" or is_text(field.type):
            return field
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if is_text(kind) or pa.types.is_integer(kind) or kind in (pa.null(), pa.binary()):
            return pa.field(name, pa.string())
        raise DataError(
            f"column {name!r} of {self.path} is {field.type}, not text",
            hint=f"name a column of text; {self.describe_columns()}",
        )

    def batches(self, fields: Sequence[pa.Field]) -> Iterator[list[pa.Array]]:
        names = list(dict.fromkeys(field.name for field in fields))
        with self._open() as file:
            for batch in file.iter_batches(self._batch_rows(), columns=names, use_threads=False):
                yield [_as_field(batch.column(field.name), field) for field in fields]

    def _batch_rows(self) -> int:
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        widths = [group.total_byte_size // group.num_rows for group in groups if group.num_rows]
        return int(max(1, min(BATCH_ROWS, BATCH_BYTES // max([1, *widths]))))

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            # Without a buffer Arrow reads a whole row group's column, which may be the whole file.
            with (
                pa.OSFile(str(self.path)) as raw,
                pq.ParquetFile(raw, buffer_size=1 << 18, pre_buffer=False) as file,
            ):
                yield file
        except (pa.ArrowException, OSError) as error:
            raise DataError(
                f"cannot read {self.path} as Parquet: {str(error).strip()}",
                hint="check that it is a whole Parquet file, and that its text is UTF-8",
            ) from error


class ParquetSink(Sink):
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        # Dictionaries and statistics gain nothing on vectors, and take most of the time.
        flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
        self._writer = pq.ParquetWriter(file, schema, use_dictionary=flat, write_statistics=flat)
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0

    def write(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        self._held_bytes += batch.nbytes
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def abandon(self) -> None:
        # Left open, the writer would try to finish the file when collected, and complain.
        with suppress(pa.ArrowException, OSError):
            self._writer.close()
        self._writer.is_open = False

    def _flush(self) -> None:
        if self._held:
            self._writer.write_table(pa.Table.from_batches(self._held))
        self._held, self._held_bytes = [], 0


def _as_field(array: pa.Array, field: pa.Field) -> pa.Array:
    if is_text(array.type):
        array.validate(full=True)  # The reader does not check that text is UTF-8.
    return array if array.type == field.type else array.cast(field.type)
