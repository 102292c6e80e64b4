"""Reads NumPy's .npy: a row for each entry of the first axis. Nothing is ever unpickled."""

import math
from collections.abc import Iterator, Sequence
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from shoal.errors import DataError
from shoal.tables.arrays import from_numbers
from shoal.tables.readers.arrow_source import TypedSource, read_as
from shoal.tables.readers.text import MAX_RECORD_BYTES
from shoal.tables.source import BATCH_BYTES
from shoal.tables.storage.files import File, Spool

_MAX_HEADER_BYTES = 1 << 17


class _Array(NamedTuple):
    """What a header says, and the byte at which the values `start`."""

    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]
    start: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class NpySource(TypedSource):
    """A plain array is the one column `values`, and a structured array has one for each field.

    Arrays that were saved one after another to the same file are one table.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        self._arrays: list[_Array] = []
        try:
            with file.open() as raw, file.explained():
                while not self._arrays or raw.tell() < raw.size():
                    self._add(_next_array(raw))
            first = self._arrays[0]
            empty = _batch(np.zeros((0, *first.shape[1:]), first.dtype))
        except (ValueError, SyntaxError, TokenError, RecursionError, pa.ArrowException) as error:
            raise DataError(
                f"cannot read {file.name} as a NumPy array: {error}",
                hint="save an array of numbers or text with `numpy.save(..., allow_pickle=False)`",
            ) from error
        super().__init__(file.name, empty.schema)
        self.files = file.paths
        self._rows = sum(array.shape[0] for array in self._arrays)

    def estimate_rows(self) -> int:
        return self._rows

    def fingerprint(self) -> str:
        return self._file.stamp()

    def landmarks(self) -> Sequence[int]:
        return () if isinstance(self._file, Spool) else range(self._rows + 1)

    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        rows = max(1, min(rows, BATCH_BYTES // self._arrays[0].row_bytes))
        with self._file.open() as raw, read_as("NumPy", self._file):
            for array in self._arrays:
                for first in range(skip, array.shape[0], rows):
                    yield _batch(_values(raw, array, first, min(rows, array.shape[0] - first)))
                skip = max(0, skip - array.shape[0])

    def _add(self, array: _Array) -> None:
        first = self._arrays[0] if self._arrays else array
        if (array.dtype, array.shape[1:]) != (first.dtype, first.shape[1:]):
            raise DataError(
                f"{self._file.name} holds arrays with different rows: {first.dtype} of shape "
                f"{first.shape}, and {array.dtype} of shape {array.shape}",
                hint="save each array to a file of its own",
            )
        self._arrays.append(array)


def _next_array(raw: pa.NativeFile) -> _Array:
    """Reads a header, and moves past its values."""
    if (at := raw.tell()) and raw.read(6) != npy.MAGIC_PREFIX:
        raise ValueError(f"what follows its values, from byte {at:,}, is no array")
    raw.seek(at)
    major, _ = npy.read_magic(raw)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    array = _Array(*read(raw, _MAX_HEADER_BYTES), raw.tell())
    if array.dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which could run code when read")
    if major > 2:
        raise ValueError("the names of its fields are not Latin-1")
    if not array.shape or min(array.shape) < 0 or not array.row_bytes:
        raise ValueError(f"an array of shape {array.shape} has no rows of values")
    if array.row_bytes > MAX_RECORD_BYTES:
        raise ValueError(f"a row is larger than {MAX_RECORD_BYTES >> 20} MiB")
    if (end := array.start + array.shape[0] * array.row_bytes) > raw.size():
        raise ValueError(f"it is too short for its shape {array.shape}")
    raw.seek(end)
    return array


def _values(raw: pa.NativeFile, array: _Array, first: int, count: int) -> NDArray[Any]:
    total, *inner = array.shape
    # In Fortran's order, each place in a row has a run of its own in the file.
    runs = math.prod(inner) if array.by_column else 1
    step = array.row_bytes // runs
    data = b"".join(
        raw.read_at(count * step, array.start + (run * total + first) * step) for run in range(runs)
    )
    values = np.frombuffer(data, array.dtype)
    return values.reshape(count, *inner, order="F" if array.by_column else "C")


def _batch(values: NDArray[Any]) -> pa.RecordBatch:
    names = values.dtype.names
    columns = {name: values[name] for name in names} if names else {"values": values}
    return pa.RecordBatch.from_arrays(list(map(as_column, columns.values())), list(columns))


def as_column(values: NDArray[Any]) -> pa.Array:
    """A row for each entry of the first axis."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1)
    if flat.dtype.kind in "fiu":
        array = from_numbers(flat)
    elif flat.dtype.kind in "SU":  # From NumPy's own buffer, Arrow would cut a text at a zero.
        array = pa.array(flat.tolist(), pa.string())
    else:
        array = pa.array(flat)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
