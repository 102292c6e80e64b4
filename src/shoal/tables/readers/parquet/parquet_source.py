"""Reads Parquet a few pages at a time."""

import io
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.errors import DataError
from shoal.tables import parquet_footer
from shoal.tables.conversions import by_leaves, cast, leaf_types
from shoal.tables.readers.arrow_source import TypedSource, read_as, refuse_joined
from shoal.tables.readers.parquet import int96
from shoal.tables.readers.parquet.parquet_sizes import STEP_BYTES, fixed_width, group_size
from shoal.tables.source import BATCH_BYTES, Form
from shoal.tables.storage.files import File, Spool

# The end of one file's footer, its size, and the start of the next file.
_SEAM = rb"\0...\0PAR1PAR1\x15"
_BUFFER_BYTES = 1 << 18
# Shared among the columns. Each filling is a request.
_REMOTE_BUFFER_BYTES = 32 << 20


class ParquetSource(TypedSource):
    def __init__(self, file: File) -> None:
        self.file = file
        self._metadata: pq.FileMetaData | None = None
        with self._open() as reader:
            super().__init__(file.name, reader.schema_arrow)
            metadata = reader.metadata
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            # Parquet's own columns, under the name of the table's column that they are part of.
            self._leaves: dict[str, list[int]] = defaultdict(list)
            self._int96: set[str] = set()
            for at, (name, *_) in enumerate(reader.reader.column_paths):
                self._leaves[name].append(at)
                if reader.schema.column(at).physical_type == "INT96":
                    self._int96.add(name)
            refuse_joined(file, _unexplained_bytes(metadata, file.size), _SEAM)
            if self._int96:
                self._metadata = _with_int96_as_bytes(metadata)
        self._edges = [0, *accumulate(group.num_rows for group in groups)]
        widths = [group.total_byte_size // group.num_rows for group in groups if group.num_rows]
        self._most_rows = max(1, BATCH_BYTES // max([1, *widths]))
        self._exact_types: dict[str, pa.DataType] = {}
        self.files = file.paths

    def estimate_rows(self) -> int:
        return self._edges[-1]

    def fingerprint(self) -> str:
        return self.file.stamp()

    def landmarks(self) -> Sequence[int]:
        return () if isinstance(self.file, Spool) else sorted(set(self._edges))

    def most_bytes(self, names: Sequence[str], start: int, stop: int) -> float:
        groups = range(bisect_right(self._edges, start) - 1, bisect_left(self._edges, stop))
        leaves = [at for name in names for at in self._leaves[name]]
        with self._open() as reader:
            return sum(group_size(self.file, reader, at, leaves).most for at in groups)

    def field(self, name: str, form: Form) -> pa.Field:
        field = super().field(name, form)
        if name not in self._int96:
            return field
        if form == "typed":  # Not worth a pass over the column, as no model takes timestamps.
            with self._open(coerce_int96_timestamp_unit="us", metadata=None) as reader:
                return reader.schema_arrow.field(name)
        if name not in self._exact_types:
            self._exact_types[name] = (
                field.type if self._unit(field) == "ns" else self.field(name, "typed").type
            )
        return field.with_type(self._exact_types[name])

    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        rows = min(rows, self._most_rows)
        first = bisect_right(self._edges, skip) - 1
        groups, done = range(first, len(self._edges) - 1), self._edges[first]
        share = _REMOTE_BUFFER_BYTES // max(1, sum(len(self._leaves[name]) for name in names))
        buffer_size = max(_BUFFER_BYTES, share) if self.file.is_remote else _BUFFER_BYTES
        with self._open(buffer_size=buffer_size) as reader:
            for batch in self._batches(reader, names, groups, rows) if groups and names else ():
                if skip < done + batch.num_rows:
                    yield batch.slice(max(0, skip - done))
                done += batch.num_rows
            if names and done != self._edges[-1]:
                raise OSError(f"it has {done:,} rows, but its footer counts {self._edges[-1]:,}")

    def convert(self, array: pa.Array, field: pa.Field) -> pa.Array:
        def leaf(values: pa.Array, kind: pa.DataType) -> pa.Array:
            is_int96 = values.type == int96.BYTES and pa.types.is_timestamp(kind)
            return (int96.as_timestamps if is_int96 else cast)(values, kind)

        if field.name in self._int96:
            return by_leaves(array, field.type, leaf)
        return super().convert(array, field)

    def _batches(
        self, reader: pq.ParquetFile, names: list[str], groups: range, rows: int
    ) -> Iterator[pa.RecordBatch]:
        leaves = sorted(at for name in names for at in self._leaves[name])
        kinds = {name: self.schema.field(name).type for name in names}
        widths = {name: fixed_width(kind) for name, kind in kinds.items()}
        varying = [at for name in names if not widths[name] for at in self._leaves[name]]
        rows = max(1, min(rows, STEP_BYTES // max(1, sum(widths.values()))))

        def steps(group: int) -> Iterator[pa.RecordBatch]:
            step = min(rows, group_size(self.file, reader, group, varying).step)
            yield from reader.reader.iter_batches(step, [group], leaves, use_threads=False)

        if not varying:
            yield from reader.reader.iter_batches(rows, groups, leaves, use_threads=False)
        elif any(pa.types.is_dictionary(leaf) for k in kinds.values() for leaf in leaf_types(k)):
            for group in groups:  # Each has dictionaries of its own.
                yield from _gathered(steps(group), rows)
        else:
            yield from _gathered(chain.from_iterable(map(steps, groups)), rows)

    def _unit(self, field: pa.Field) -> str:
        """Nanoseconds if they hold all of a column of INT96, and otherwise microseconds."""
        units = {"ns", "us"}

        def look(values: pa.Array, kind: pa.DataType) -> pa.Array:
            if values.type == int96.BYTES and pa.types.is_timestamp(kind):
                units.intersection_update(int96.units(values))
                return int96.as_timestamps(values, kind)
            return cast(values, kind)

        for batch in self.read([field.name], 0, self._most_rows):
            by_leaves(batch.column(0), field.type, look)
        if not units:
            raise DataError(
                f"column {field.name!r} of {self.path} has both nanoseconds and dates outside "
                "the years 1677 to 2262, and no type of timestamp holds both",
                hint="leave it out of --keep, or save it as microseconds or as text",
            )
        return min(units)

    @contextmanager
    def _open(self, **options: object) -> Iterator[pq.ParquetFile]:
        # Without a buffer Arrow reads a whole row group's column, which may be the whole file.
        options = {"buffer_size": _BUFFER_BYTES, "metadata": self._metadata, **options}
        with self.file.open() as raw, read_as("Parquet", self.file):
            yield pq.ParquetFile(raw, pre_buffer=False, page_checksum_verification=True, **options)


def _gathered(pieces: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Small pieces joined into batches of up to `rows` rows."""
    held: list[pa.RecordBatch] = []
    count = size = 0
    for piece in pieces:
        if held and count + piece.num_rows > rows:
            yield _joined(held)
            held, count, size = [], 0, 0
        held.append(piece)
        count, size = count + piece.num_rows, size + piece.get_total_buffer_size()
        if count == rows or size > 2 * BATCH_BYTES:
            yield _joined(held)
            held, count, size = [], 0, 0
    if held:
        yield _joined(held)


def _joined(pieces: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.concat_batches(pieces) if len(pieces) > 1 else pieces[0]


def _unexplained_bytes(metadata: pq.FileMetaData, size: int) -> int:
    """How many lie between the last row group and the footer. Indexes of pages may."""
    end = len(b"PAR1")
    if metadata.num_row_groups:
        group = metadata.row_group(metadata.num_row_groups - 1)
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            end = max(end, start + chunk.total_compressed_size)
    return int(size - 8 - metadata.serialized_size - end)


def _with_int96_as_bytes(metadata: pq.FileMetaData) -> pq.FileMetaData:
    metadata.write_metadata_file(file := io.BytesIO())
    footer = parquet_footer.with_int96_as_bytes(file.getvalue()[4:-8])
    return pq.read_metadata(pa.BufferReader(b"PAR1" + parquet_footer.with_ending(footer)))
