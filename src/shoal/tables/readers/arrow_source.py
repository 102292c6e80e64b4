"""Reads tables whose columns have types already: Arrow files, tables and data frames."""

import io
import re
import struct
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shoal.errors import DataError, InputError
from shoal.tables.arrays import from_numbers, is_text
from shoal.tables.conversions import (
    by_leaves,
    cast,
    compacted,
    decoded,
    decoded_type,
    without_views,
)
from shoal.tables.readers.levels import merged_levels, with_enough_codes
from shoal.tables.readers.numbers import Notation
from shoal.tables.sizes import in_small_slices
from shoal.tables.source import (
    BATCH_BYTES,
    NUMERIC_BATCH_ROWS,
    Form,
    Source,
    batch_rows,
    in_even_slices,
    is_number,
    listed,
)
from shoal.tables.storage.files import File, Spool

_FILE_MAGIC, _MESSAGE_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"


class TypedSource(Source):
    def __init__(self, path: str, schema: pa.Schema) -> None:
        super().__init__(path)
        self.schema = schema
        self.names = schema.names
        try:
            pandas = schema.pandas_metadata or {}
            indices = list(pandas.get("index_columns", []))
            categorical = (
                c for c in pandas.get("columns", []) if c["pandas_type"] == "categorical"
            )
            self._categorical = {
                c.get("field_name", c["name"]): (c.get("metadata") or {}).get("num_categories")
                for c in categorical
            }
        except (ValueError, TypeError, AttributeError, KeyError):
            indices, self._categorical = [], {}
        self.index_columns = [n for n in self.names if n in indices or n == "Unnamed: 0"]

    @abstractmethod
    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        """Batches with at least these columns, best of `rows` rows, after the first `skip`."""

    def field(self, name: str, form: Form) -> pa.Field:
        self.require(name)
        field = self.schema.field(name)
        kind = decoded_type(field.type)
        if kind == pa.string_view():  # Few of Arrow's functions take views, or runs.
            return pa.field(name, pa.string())
        if pa.types.is_run_end_encoded(field.type):
            field = field.with_type(kind)
        if form == "typed":
            return field.with_type(without_views(field.type))
        if form == "exact":
            return with_enough_codes(field, self)
        if form != "text" or is_text(field.type):
            return field
        if is_text(kind) or pa.types.is_integer(kind) or kind in (pa.null(), pa.binary()):
            return pa.field(name, pa.string())
        raise DataError(
            f"column {name!r} of {self.path} is {field.type}, not text",
            hint=f"name a column of text; {self.describe_columns()}",
        )

    def levels(self, name: str) -> pa.Array | None:
        self.require(name)
        kind = self.schema.field(name).type
        is_coded = pa.types.is_dictionary(kind)
        # Parquet has dictionaries of text only. Of other categories it keeps the values in use.
        if not (is_coded or name in self._categorical):
            return None
        columns = (batch.column(name) for batch in self.read([name], 0, 16 * NUMERIC_BATCH_ROWS))
        with self._explained(name, kind):
            found = (each.dictionary if is_coded else each.unique() for each in columns)
            levels = merged_levels(found, self.field(name, "typed").type)
        if is_coded:
            return levels
        levels, count = levels.sort(), self._categorical[name]
        # pandas notes their count. Between 0 and the last code, the unused can only be codes too.
        is_whole = pa.types.is_integer(levels.type) and len(levels)
        if is_whole and (levels[0].as_py(), levels[-1].as_py() + 1) == (0, count):
            return from_numbers(np.arange(levels[-1].as_py() + 1)).cast(levels.type)
        return levels

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        names = list(dict.fromkeys(field.name for field in fields))
        for name in names:
            self.require(name)
        most = batch_rows(fields)
        for batch in self.read(names, skip, most):
            columns = [batch.column(field.name) for field in fields]
            for field, column in zip(fields, columns, strict=True):
                with self._explained(field.name, field.type):
                    # Readers check neither offsets nor that text is UTF-8.
                    column.validate(full=True)
            for run in in_even_slices(columns, 0, most):
                for part in in_small_slices(run, 2 * BATCH_BYTES):
                    yield list(map(self._as_field, part, fields))

    def convert(self, array: pa.Array, field: pa.Field) -> pa.Array:
        """A column that was read as another type than the field's."""
        return _converted(array, field.type)

    def _as_field(self, array: pa.Array, field: pa.Field) -> pa.Array:
        if array.type == field.type and pa.types.is_primitive(field.type):
            return array
        with self._explained(field.name, field.type):
            return compacted(array if array.type == field.type else self.convert(array, field))

    @contextmanager
    def _explained(self, name: str, kind: pa.DataType) -> Iterator[None]:
        try:
            yield
        except pa.ArrowException as error:
            raise DataError(
                f"cannot read column {name!r} of {self.path} as {kind}: {error}",
                hint="check that the file is whole, and that its text is UTF-8",
            ) from error


class TableSource(TypedSource):
    def __init__(self, table: pa.Table, name: str) -> None:
        super().__init__(name, table.schema)
        self._table = table

    def estimate_rows(self) -> int:
        return int(self._table.num_rows)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for block in _serialised(self.schema, iter(self._table.to_batches(1 << 16))):
            digest.update(block)
        return digest.hexdigest()

    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        yield from self._table.select(names).slice(skip).to_batches(rows)


class ArrowSource(TypedSource):
    """Arrow's file format, which is also Feather's, or any number of Arrow's streams."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._is_file = file.head(6) == _FILE_MAGIC
        with file.open() as raw, read_as("Arrow", file):
            opener = pa.ipc.open_file if self._is_file else pa.ipc.open_stream
            super().__init__(file.name, opener(raw).schema)
            if self._is_file:
                refuse_joined(file, _unexplained_bytes(raw), _FILE_MAGIC * 2)
        self.files = file.paths

    def estimate_rows(self) -> int:
        return self._rows

    def fingerprint(self) -> str:
        return self._file.stamp()

    @cached_property
    def _rows(self) -> int:
        return sum(batch.num_rows for batch in self.read(self.names[:1], 0, 0))

    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        columns = list(map(self.schema.get_field_index, names))
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
        with self._file.open() as raw, read_as("Arrow", self._file):
            for batch in (_file_batches if self._is_file else self._stream_batches)(raw, options):
                batch.validate()
                if skip < batch.num_rows:
                    yield batch.slice(skip)
                skip = max(0, skip - batch.num_rows)

    def _stream_batches(self, raw: pa.NativeFile, options: Any) -> Iterator[pa.RecordBatch]:
        while (start := raw.tell()) < raw.size():
            if start and raw.read(4) != _MESSAGE_MAGIC:
                raise OSError(f"what follows its stream, from byte {start:,}, is no stream")
            raw.seek(start)
            schema = pa.ipc.open_stream(raw).schema
            if (schema.names, schema.types) != (self.schema.names, self.schema.types):
                raise DataError(
                    f"{self.path} holds streams with different columns: "
                    f"first {_described(self.schema)}, and later {_described(schema)}",
                    hint="save each stream as a file of its own",
                )
            raw.seek(start)
            yield from pa.ipc.open_stream(raw, options=options)


def open_frame(frame: Any) -> Source:
    """A table in memory, or a stream of batches, which is kept on disk to be read again."""
    name = "the table"
    try:
        if isinstance(frame, pa.Table):
            return TableSource(frame, name)
        if type(frame).__module__.startswith("pandas") and hasattr(frame, "columns"):
            return TableSource(_from_pandas(frame), name)
        if hasattr(frame, "__arrow_c_stream__"):
            reader = pa.RecordBatchReader.from_stream(frame)
            if hasattr(type(frame), "__len__"):
                return TableSource(reader.read_all(), name)
            return ArrowSource(Spool(name, _serialised(reader.schema, reader)))
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise DataError(
            f"cannot read the table: {'; '.join(map(str, error.args))}",
            hint="give each column one type and a name of its own",
        ) from error
    raise InputError(
        f"cannot read a table from a {type(frame).__name__}",
        hint="give a path, a pyarrow Table, or a pandas or polars DataFrame",
    )


@contextmanager
def read_as(kind: str, file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"cannot read {file.name} as {kind}: {str(error).strip()}",
            hint=f"check that it is a whole {kind} file, and that its text is UTF-8",
        ) from error


def refuse_joined(file: File, unexplained: int, seam: bytes) -> None:
    """Fail if files were joined end to end, as the last footer would point into the first file.

    It then leaves as many bytes unexplained as come before the last file, or more. So the `seam`,
    a pattern of up to 16 bytes, is within that many of the start.
    """
    with file.open() as raw:
        for start in range(0, unexplained, 1 << 20):
            if re.search(seam, raw.read_at(min(1 << 20, unexplained - start) + 16, start), re.S):
                raise DataError(
                    f"{file.name} is several files joined end to end, which its format cannot be",
                    hint="put the files in one folder, and give the folder",
                )


def _from_pandas(frame: Any) -> pa.Table:
    table = pa.Table.from_pandas(frame, nthreads=1)
    for at, field in enumerate(list(table.schema)[: frame.shape[1]]):
        # If a date comes first, Arrow drops the times of those that follow.
        cells = frame.iloc[:, at].dropna() if field.type == pa.date32() else ()
        if any(isinstance(cell, datetime) for cell in cells):
            times = pa.array(frame.iloc[:, at].astype("datetime64[us]"))
            table = table.set_column(at, field.name, times)
    return table


def _file_batches(raw: pa.NativeFile, options: Any) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(raw, options=options)
    return map(reader.get_batch, range(reader.num_record_batches))


def _unexplained_bytes(raw: pa.NativeFile) -> int:
    """How many lie between a file's last batch and its footer, which Arrow has checked."""
    size = int.from_bytes(raw.read_at(4, raw.size() - 10), "little")
    footer = raw.read_at(size, start := raw.size() - 10 - size)

    def number(layout: str, at: int) -> int:
        return int(struct.unpack_from(layout, footer, at)[0])

    # A flatbuffer's table, whose fourth field lists where each batch is, and its two sizes.
    table = number("<I", 0)
    fields = table - number("<i", table)
    if number("<H", fields) < 12 or not (place := number("<H", fields + 10)):
        return int(start)
    blocks = table + place + number("<I", table + place)
    entries = footer[blocks + 4 : blocks + 4 + 24 * number("<I", blocks)]
    return int(start - max(map(sum, struct.iter_unpack("<qi4xq", entries)), default=0))


def _described(schema: pa.Schema) -> str:
    return listed([f"{field.name}: {field.type}" for field in schema])


def _converted(array: pa.Array, kind: pa.DataType) -> pa.Array:
    array = array if pa.types.is_dictionary(kind) else decoded(array)
    if not is_number(kind):
        return by_leaves(array, kind, cast)
    if is_text(array.type):
        return Notation().read(array.cast(pa.string()), kind)[0]
    # A cast would also make numbers of dates, and truth of any number.
    is_numeric = is_number(array.type) or pa.types.is_decimal(array.type)
    if array.type == pa.null() or (is_numeric and kind != pa.bool_()):
        try:
            return cast(array, kind)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
    return array if array.type == kind else array.cast(pa.string())


def _serialised(schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
    """Batches in Arrow's stream format, which unlike a lone batch holds their dictionaries."""
    buffer = io.BytesIO()
    with pa.ipc.new_stream(buffer, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()
