"""Reads NumPy's .npy: a row for each entry of the first axis. Nothing is ever unpickled."""

import io
import math
from collections.abc import Iterator, Sequence
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from shoal.data.readers.arrow_source import TypedSource, read_as
from shoal.data.readers.files import File, Spool
from shoal.data.readers.text import MAX_RECORD_BYTES
from shoal.data.source import BATCH_BYTES
from shoal.errors import DataError

_MAX_HEADER_BYTES = 1 << 17


class NpySource(TypedSource):
    """A plain array is the one column `values`, and a structured array has one for each field."""

    def __init__(self, file: File) -> None:
        self._file = file
        header = io.BytesIO(file.head(_MAX_HEADER_BYTES))
        try:
            major, _ = npy.read_magic(header)
            read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            self._shape, self._by_column, self._dtype = read(header, _MAX_HEADER_BYTES)
            self._start = header.tell()
            self._row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
            self._check(major)
            empty = self._batch(np.zeros((0, *self._shape[1:]), self._dtype))
        except (ValueError, SyntaxError, TokenError, RecursionError, pa.ArrowException) as error:
            raise DataError(
                f"cannot read {file.name} as a NumPy array: {error}",
                hint="save an array of numbers or text with `numpy.save(..., allow_pickle=False)`",
            ) from error
        super().__init__(file.name, empty.schema)
        self.files = file.paths

    def estimate_rows(self) -> int:
        return int(self._shape[0])

    def fingerprint(self) -> str:
        return self._file.stamp()

    def landmarks(self) -> Sequence[int]:
        return () if isinstance(self._file, Spool) else range(self._shape[0] + 1)

    def read(self, names: list[str], skip: int, rows: int) -> Iterator[pa.RecordBatch]:
        total, *inner = self._shape
        rows = max(1, min(rows, BATCH_BYTES // self._row_bytes))
        # In Fortran's order, each place in a row has a run of its own in the file.
        runs = math.prod(inner) if self._by_column else 1
        step = self._row_bytes // runs
        with self._file.open() as raw, read_as("NumPy", self._file):
            for first in range(skip, total, rows):
                count = min(rows, total - first)
                data = b"".join(
                    raw.read_at(count * step, self._start + (run * total + first) * step)
                    for run in range(runs)
                )
                values = np.frombuffer(data, self._dtype)
                yield self._batch(
                    values.reshape(count, *inner, order="F" if self._by_column else "C")
                )

    def _check(self, major: int) -> None:
        if self._dtype.hasobject:
            raise ValueError("it holds pickled Python objects, which could run code when read")
        if major > 2:
            raise ValueError("the names of its fields are not Latin-1")
        if not self._shape or min(self._shape) < 0 or not self._row_bytes:
            raise ValueError(f"an array of shape {self._shape} has no rows of values")
        if self._row_bytes > MAX_RECORD_BYTES:
            raise ValueError(f"a row is larger than {MAX_RECORD_BYTES >> 20} MiB")
        if self._start + self._shape[0] * self._row_bytes > self._file.size:
            raise ValueError(f"it is too short for its shape {self._shape}")

    def _batch(self, values: NDArray[Any]) -> pa.RecordBatch:
        names = self._dtype.names
        columns = {name: values[name] for name in names} if names else {"values": values}
        return pa.RecordBatch.from_arrays(list(map(as_column, columns.values())), list(columns))


def as_column(values: NDArray[Any]) -> pa.Array:
    """A row for each entry of the first axis."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1)
    if flat.dtype.kind in "fiu":
        kind = pa.from_numpy_dtype(flat.dtype)
        array = pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(flat)])
    else:
        array = pa.array(flat, pa.string() if flat.dtype.kind in "SU" else None)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
