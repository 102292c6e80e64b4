"""Writes NumPy's .npy: a plain array for one column, and a structured one for several."""

from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from shoal.errors import UnsupportedError
from shoal.tables.arrays import is_list, leaf_type, to_tensor
from shoal.tables.source import is_number
from shoal.tables.writers.sink import Sink

_OTHER_FORMATS = "write .parquet, .jsonl or .csv"


class NpySink(Sink):
    """A null is NaN. A list's size is that of its first row, so rows wait until there is one."""

    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        for field in schema:
            if not is_number(leaf_type(field.type)):
                raise UnsupportedError(
                    f"the column {field.name!r} is {field.type}, and a .npy holds only numbers",
                    hint=f"{_OTHER_FORMATS}, or leave it out with --keep, --outputs or --task raw",
                )
        self._rows = 0
        self._row_type: np.dtype[Any] | None = None
        self._held: list[pa.RecordBatch] = []

    def write(self, batch: pa.RecordBatch) -> None:
        self._held.append(batch)
        is_open = (is_list(x.type) and x.null_count == len(x) for x in batch.columns)
        if self._row_type or not any(is_open):
            self._flush(batch.columns)

    def close(self) -> None:
        self._flush([pa.nulls(0, kind) for kind in self.schema.types])
        self.file.seek(0)
        self._write_header()  # NumPy leaves room in it for any number of rows.

    def _flush(self, example: list[pa.Array]) -> None:
        names = self.schema.names
        if self._row_type is None:
            tensors = zip(names, map(self._tensor, names, example), strict=True)
            self._row_type = np.dtype([(name, x.dtype, x.shape[1:]) for name, x in tensors])
            self._write_header()
        for batch in self._held:
            rows = np.empty(batch.num_rows, self._row_type)
            for name, column in zip(names, batch.columns, strict=True):
                rows[name] = self._tensor(name, column, rows[name].shape[1:])
            self.file.write(rows.tobytes())
            self._rows += len(rows)
        self._held.clear()

    def _tensor(self, name: str, column: pa.Array, sizes: tuple[int, ...] | None = None) -> Any:
        tensor = to_tensor(column, sizes or ())
        if tensor is None or sizes not in (None, tensor.shape[1:]):
            raise UnsupportedError(
                f"the column {name!r} has rows of different shapes, or nulls among integers, "
                "which a .npy file cannot hold",
                hint=f"{_OTHER_FORMATS}; for a text's vectors, --pool mean gives one a row",
            )
        return tensor

    def _write_header(self) -> None:
        assert self._row_type
        row = self._row_type if len(self.schema) > 1 else self._row_type[0]
        descr, shape = npy.dtype_to_descr(row.base), (self._rows, *row.shape)
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        try:
            npy.write_array_header_1_0(self.file, header)
        except ValueError as error:
            raise UnsupportedError(
                "the columns' names are too many for a .npy file, or are not Latin-1",
                hint=_OTHER_FORMATS,
            ) from error
