"""Reads tables whose columns have types already: Arrow files, tables and data frames."""

import io
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from shoal.data.arrays import is_text
from shoal.data.readers.files import File, Spool
from shoal.data.readers.numbers import Notation
from shoal.data.source import BATCH_BYTES, Form, Source, batch_rows, in_even_slices, is_number
from shoal.errors import DataError, InputError


class TypedSource(Source):
    def __init__(self, path: str, schema: pa.Schema) -> None:
        super().__init__(path)
        self.schema = schema
        self.names = schema.names
        try:
            indices = list((schema.pandas_metadata or {}).get("index_columns", []))
        except (ValueError, TypeError, AttributeError):
            indices = []
        self.index_columns = [n for n in self.names if n in indices or n == "Unnamed: 0"]

    @abstractmethod
    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        """Batches with at least these columns, best of `rows` rows, after the first `skip`."""

    def field(self, name: str, form: Form) -> pa.Field:
        self.require(name)
        field = self.schema.field(name)
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if kind == pa.string_view():  # Few of Arrow's functions take views.
            return pa.field(name, pa.string())
        if form != "text" or is_text(field.type):
            return field
        if is_text(kind) or pa.types.is_integer(kind) or kind in (pa.null(), pa.binary()):
            return pa.field(name, pa.string())
        raise DataError(
            f"column {name!r} of {self.path} is {field.type}, not text",
            hint=f"name a column of text; {self.describe_columns()}",
        )

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        names = list(dict.fromkeys(field.name for field in fields))
        for name in names:
            self.require(name)
        most = batch_rows(fields)
        for batch in self.read(names, skip, most):
            columns = [batch.column(field.name) for field in fields]
            size = sum(column.nbytes for column in columns)
            rows = max(1, min(most, 2 * BATCH_BYTES * batch.num_rows // max(1, size)))
            for part in in_even_slices(columns, 0, rows):
                yield list(map(self._as_field, part, fields))

    def _as_field(self, array: pa.Array, field: pa.Field) -> pa.Array:
        try:
            array.validate(full=True)  # Readers check neither offsets nor that text is UTF-8.
            return array if array.type == field.type else _converted(array, field.type)
        except pa.ArrowException as error:
            raise DataError(
                f"cannot read column {field.name!r} of {self.path} as {field.type}: {error}",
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
    """Arrow's file format, which is also Feather's, or its stream format."""

    def __init__(self, file: File) -> None:
        self._file = file
        with self._open() as reader:
            super().__init__(file.name, reader.schema)
        self.files = file.paths

    def estimate_rows(self) -> int:
        return self._rows

    def fingerprint(self) -> str:
        return self._file.stamp()

    @cached_property
    def _rows(self) -> int:
        return sum(batch.num_rows for batch in self.read(self.names[:1], 0, 0))

    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        with self._open([self.names.index(name) for name in names]) as reader:
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            for batch in (
                map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
            ):
                batch.validate()
                if skip < batch.num_rows:
                    yield batch.slice(skip)
                skip = max(0, skip - batch.num_rows)

    @contextmanager
    def _open(self, columns: list[int] | None = None) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=columns)
        opener = pa.ipc.open_file if self._file.head(6) == b"ARROW1" else pa.ipc.open_stream
        with self._file.open() as raw, read_as("Arrow", self._file):
            yield opener(raw, options=options)


def open_frame(frame: Any) -> Source:
    """A table in memory, or a stream of batches, which is kept on disk to be read again."""
    name = "the table"
    try:
        if isinstance(frame, pa.Table):
            return TableSource(frame, name)
        if type(frame).__module__.startswith("pandas") and hasattr(frame, "columns"):
            return TableSource(pa.Table.from_pandas(frame, nthreads=1), name)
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


def _converted(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(array.type) and not pa.types.is_dictionary(kind):
        values = array.dictionary
        values = values.cast(pa.string()) if values.type == pa.string_view() else values
        array = values.take(array.indices)
    if not is_number(kind):
        return array.cast(kind)
    if is_text(array.type):
        return Notation().read(array.cast(pa.string()), kind)[0]
    # A cast would also make numbers of dates, and truth of any number.
    is_numeric = is_number(array.type) or pa.types.is_decimal(array.type)
    if array.type == pa.null() or (is_numeric and kind != pa.bool_()):
        try:
            # Rounding is expected of a float, but an integer must be exact.
            return array.cast(kind, safe=not pa.types.is_floating(kind))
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
