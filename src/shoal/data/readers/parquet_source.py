"""Reads Parquet a few pages at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.data.readers.arrow_source import TypedSource, read_as
from shoal.data.readers.files import File, Spool
from shoal.data.source import BATCH_BYTES, is_number


class ParquetSource(TypedSource):
    def __init__(self, file: File) -> None:
        self._file = file
        with self._open() as reader:
            super().__init__(file.name, reader.schema_arrow)
            self._rows = int(reader.metadata.num_rows)
        self.files = file.paths

    def estimate_rows(self) -> int:
        return self._rows

    def fingerprint(self) -> str:
        return self._file.stamp()

    def landmarks(self) -> Sequence[int]:
        if isinstance(self._file, Spool):
            return ()
        with self._open() as reader:
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            return [0, *accumulate(group.num_rows for group in groups if group.num_rows)]

    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        with self._open() as reader:
            groups = list(map(reader.metadata.row_group, range(reader.num_row_groups)))
            widths = [group.total_byte_size // group.num_rows for group in groups if group.num_rows]
            rows = max(1, min(rows, BATCH_BYTES // max([1, *widths])))
            first = 0
            while first < len(groups) and groups[first].num_rows <= skip:
                skip -= groups[first].num_rows
                first += 1
            if first == len(groups):
                return
            left = range(first, len(groups))
            # The sizes in the file count a repeated text only once.
            if not all(is_number(self.schema.field(name).type) for name in names):
                for probe in islice(reader.iter_batches(16, left, names, use_threads=False), 1):
                    rows = max(1, min(rows, 64 * BATCH_BYTES // max(1, probe.nbytes)))
            for batch in reader.iter_batches(rows, left, names, use_threads=False):
                if skip < batch.num_rows:
                    yield batch.slice(skip)
                skip = max(0, skip - batch.num_rows)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._file.open() as raw, read_as("Parquet", self._file):
            # Without a buffer Arrow reads a whole row group's column, which may be the whole file.
            yield pq.ParquetFile(raw, buffer_size=1 << 18, pre_buffer=False)
