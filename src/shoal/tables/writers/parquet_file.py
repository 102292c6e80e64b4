"""Writes Parquet, one small row group at a time."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.base.memory import release_freed
from shoal.errors import UnsupportedError
from shoal.tables import parquet_footer
from shoal.tables.parquet_footer import ENDING, MAGIC
from shoal.tables.writers.byte_range import ByteRange
from shoal.tables.writers.sink import Sink

_ROW_GROUP_BYTES = 2 << 20
# What the writer keeps of each row group strands freed memory around it.
_GROUPS_BETWEEN_RELEASES = 32
# A column that outgrows this, as ids do, is quicker and smaller without a dictionary.
_DICTIONARY_BYTES = 64 << 10


class ParquetSink(Sink):
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        # Dictionaries and statistics gain nothing on vectors, and take most of the time.
        flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
        # Scores seldom repeat.
        coded = [name for name in flat if not pa.types.is_floating(schema.field(name).type)]
        with _supported():
            self._writer = pq.ParquetWriter(
                file,
                schema,
                use_dictionary=coded,
                write_statistics=flat,
                dictionary_pagesize_limit=_DICTIONARY_BYTES,
                write_page_checksum=True,
                write_page_index=False,  # It holds positions, which joining would have to move.
            )
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._groups = 0

    @classmethod
    def joining(cls) -> type[Sink]:
        return JoiningParquetSink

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
            with _supported():
                self._writer.write_table(pa.Table.from_batches(self._held))
            self._groups += 1
            if not self._groups % _GROUPS_BETWEEN_RELEASES:
                release_freed()
        self._held, self._held_bytes = [], 0


class JoiningParquetSink(Sink):
    """Makes one file of many. Their row groups are copied as they are, under a new footer."""

    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        self._size = file.write(MAGIC)
        self._row_groups: list[bytes] = []
        self._rows = 0
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0

    def write(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        self._held_bytes += batch.nbytes
        if self._held_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def join(self, written: ByteRange) -> None:
        self._flush()
        pages, footer = _taken_apart(written)
        row_groups, rows = parquet_footer.row_groups(footer, self._size - len(MAGIC))
        super().join(pages)
        self._row_groups += row_groups
        self._rows += rows
        self._size += pages.size

    def close(self) -> None:
        self._flush()
        _, empty = _taken_apart(self._as_file([]))
        footer = parquet_footer.with_row_groups(empty, self._row_groups, self._rows)
        self.file.write(parquet_footer.with_ending(footer))

    def _flush(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if held:
            self.join(self._as_file(held))

    def _as_file(self, batches: list[pa.RecordBatch]) -> ByteRange:
        sink = ParquetSink(file := io.BytesIO(), self.schema)
        for batch in batches:
            sink.write(batch)
        sink.close()
        return ByteRange.of(file.getbuffer())


@contextmanager
def _supported() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise UnsupportedError(
            f"a column cannot be written as Parquet: {error}",
            hint="leave it out of --keep, or give it another type",
        ) from error


def _taken_apart(file: ByteRange) -> tuple[ByteRange, bytes]:
    """A file's pages, and its footer."""
    end = file.size - ENDING.size
    size, magic = ENDING.unpack(file.cut(end, file.size).read())
    if magic != MAGIC:
        raise OSError("a part of it came damaged")
    return file.cut(len(MAGIC), end - size), file.cut(end - size, end).read()
