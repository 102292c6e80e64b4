"""Writes Parquet, one small row group at a time."""

from contextlib import suppress
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.data.sink import Sink

_ROW_GROUP_BYTES = 2 << 20
# A column that outgrows this, as ids do, is quicker and smaller without a dictionary.
_DICTIONARY_BYTES = 64 << 10


class ParquetSink(Sink):
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        # Dictionaries and statistics gain nothing on vectors, and take most of the time.
        flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
        # Scores seldom repeat.
        coded = [name for name in flat if not pa.types.is_floating(schema.field(name).type)]
        self._writer = pq.ParquetWriter(
            file,
            schema,
            use_dictionary=coded,
            write_statistics=flat,
            dictionary_pagesize_limit=_DICTIONARY_BYTES,
        )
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
