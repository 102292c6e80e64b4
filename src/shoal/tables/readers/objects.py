"""Reads rows that a program holds: lists, dicts of columns, arrays, series and data sets.

Other libraries are recognised only once they are imported, which they are if the rows are theirs.
"""

import io
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.errors import DataError, InputError
from shoal.tables.arrays import from_strings, is_text
from shoal.tables.readers.arrow_source import TableSource, open_frame
from shoal.tables.readers.npy_source import as_column
from shoal.tables.source import BATCH_BYTES, BATCH_ROWS, Form, Source, Wanted, listed

# The names of columns that come without any. transformers calls a pair so.
_PAIR = ("text", "text_pair")
_IMAGE, _AUDIO, _VALUES = "image", "audio", "values"
_LAZY_ROWS = 1 << 14
_PNG_MODES = ("1", "LA", "P", "RGBA", "I;16")


def open_objects(data: Any, wanted: Wanted, name: str = "the table") -> Source:
    try:
        source = _opened(data, wanted)
    except (pa.ArrowException, ValueError, TypeError, OverflowError, OSError) as error:
        if isinstance(error, InputError):
            raise
        raise DataError(
            f"cannot read {name}: {error}",
            hint="give each column one type, and all the same number of rows",
        ) from error
    source.path = name
    return source


def is_one_row(data: Any) -> bool:
    """A text, an image, or a dict of single values."""
    if isinstance(data, dict):
        return bool(data) and all(_is_cell(each) for each in data.values())
    if isinstance(data, list):
        return False
    return isinstance(data, str | bytes) or is_instance(data, "PIL.Image", "Image")


def is_instance(data: Any, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return any(isinstance(data, getattr(loaded, name, ())) for name in classes)


class _Texts(Source):
    """A few short texts, which are not worth the checks that a table needs."""

    def __init__(self, name: str, texts: Sequence[str]) -> None:
        super().__init__(name)
        self.names, self._column = [name], from_strings(texts)

    def estimate_rows(self) -> int:
        return len(self._column)

    def fingerprint(self) -> str:
        return self._as_table().fingerprint()

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        if skip or any(x.name != self.names[0] or x.type != self._column.type for x in fields):
            return self._as_table().batches(fields, skip)
        return iter([[self._column] * len(fields)])

    def _as_table(self) -> TableSource:
        return TableSource(_table({self.names[0]: self._column}), self.path)


class NoRows(TableSource):
    """No rows, and so any columns."""

    def __init__(self, name: str = "") -> None:
        super().__init__(_table({}), name)
        self.is_blank = True

    def field(self, name: str, form: Form) -> pa.Field:
        return pa.field(name, pa.string())

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        return iter(())


def _opened(data: Any, wanted: Wanted) -> Source:
    if isinstance(data, list | tuple):
        return _from_rows(data, wanted)
    if is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise InputError("the data set has splits", hint=f"give one of {listed(list(data))}")
    if is_instance(data, "datasets", "Dataset"):
        if data.format["type"] == "custom":  # Only its rows show what a transform makes.
            return _from_rows(list(data), wanted)
        return open_frame(data.with_format("arrow", data.format["columns"])[:])
    if is_instance(data, "polars", "LazyFrame"):
        return open_frame(_streamed(data))
    if isinstance(data, Mapping):
        return open_frame(_table({str(name): _column(each) for name, each in data.items()}))
    if _is_series(data):
        return _from_series(data, wanted)
    if is_instance(data, "pandas", "DataFrame") or hasattr(data, "__arrow_c_stream__"):
        return open_frame(data)
    if hasattr(data, "__array__") and (array := np.asarray(data)).ndim:
        return _from_array(array, wanted)
    if isinstance(data, Iterable) and not isinstance(data, Set | bytes | np.ndarray):
        return _from_rows(list(data), wanted)
    raise InputError(
        f"cannot read rows from a {type(data).__name__}",
        hint="give a path, a list, a dict of columns, an array, an Arrow table or a data frame",
    )


def _streamed(query: Any) -> Any:
    """Batches of one size give a job that resumes the same fingerprint."""
    if not hasattr(query, "collect_batches"):  # It came in Polars 1.34.
        return query.collect()
    tables = (frame.rechunk().to_arrow() for frame in query.collect_batches(chunk_size=_LAZY_ROWS))
    schema = query.clear().collect().to_arrow().schema
    return pa.RecordBatchReader.from_batches(schema, (x for t in tables for x in t.to_batches()))


def _is_series(data: Any) -> bool:
    is_arrow = isinstance(data, pa.Array | pa.ChunkedArray)
    is_pandas = is_instance(data, "pandas", "Series", "Index")
    return is_arrow or is_pandas or is_instance(data, "polars", "Series")


def _from_series(series: Any, wanted: Wanted) -> Source:
    name = getattr(series, "name", None)
    if getattr(series, "dtype", None) is np.dtype(object):
        rows = [None if is_null else x for x, is_null in zip(series, series.isna(), strict=True)]
        return _from_rows(rows, wanted, name)
    column = _column(series)
    usual = _PAIR[0] if is_text(column.type) else _VALUES
    return open_frame(_table({_lone_name(wanted, name, usual): column}))


def _from_array(array: np.ndarray[Any, Any], wanted: Wanted) -> Source:
    if array.dtype.names:
        return open_frame(_table({name: as_column(array[name]) for name in array.dtype.names}))
    if array.dtype.kind in "OUT":
        return _from_rows(array.tolist(), wanted)
    if len(array) and _is_pixels(array[0]) and wanted.images():
        return _from_rows(list(array), wanted)
    return open_frame(_table({_VALUES: as_column(array)}))


def _from_rows(rows: Sequence[Any], wanted: Wanted, name: object = None) -> Source:
    if not rows:
        return NoRows()
    are_texts = len(rows) <= BATCH_ROWS and all(type(row) is str for row in rows)
    if are_texts and sum(map(len, rows)) <= BATCH_BYTES:
        return _Texts(_lone_name(wanted, name, _PAIR[0]), rows)
    first = next((row for row in rows if row is not None), "")
    if isinstance(first, Mapping) and first.keys() != {"bytes", "path"}:
        if not all(isinstance(row, Mapping) for row in rows):
            raise ValueError("only some of its rows are dicts")
        keys = dict.fromkeys(key for row in rows for key in row)
        columns = {str(key): _column([row.get(key) for row in rows]) for key in keys}
    elif isinstance(first, list | tuple) and any(isinstance(cell, str) for cell in first):
        if not all(isinstance(row, list | tuple) and len(row) == len(first) for row in rows):
            raise ValueError(f"only some of its rows have {len(first)} values")
        names = next((n for n in (wanted.names, _PAIR) if len(n) == len(first)), range(len(first)))
        columns = {str(n): _column([row[at] for row in rows]) for at, n in enumerate(names)}
    else:
        if _is_pixels(first) and wanted.images():
            from PIL import Image

            rows = [Image.fromarray(row) if _is_pixels(row) else row for row in rows]
        column = _column(rows)
        usual = {pa.string(): _PAIR[0], _file_type(): _IMAGE}.get(column.type, _VALUES)
        columns = {_lone_name(wanted, name, usual): column}
    return open_frame(_table(columns))


def _lone_name(wanted: Wanted, own: object, usual: str) -> str:
    if len(wanted.names) == 1:
        return wanted.names[0]
    usual = _AUDIO if wanted.audio and usual != _VALUES else usual
    return usual if own in (None, "") else str(own)


def _table(columns: Mapping[str, Any]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def _column(cells: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if is_instance(cells, "polars", "Series"):
        return cells.to_arrow()
    if is_instance(cells, "pandas", "Series", "Index"):
        return pa.array(cells)
    if _is_cell(cells) or isinstance(cells, Set | Mapping):
        raise ValueError(f"a column is a {type(cells).__name__}, where a list was expected")
    if hasattr(cells, "__array__") and (array := np.asarray(cells)).dtype.kind not in "OT":
        return as_column(array)
    cells = list(cells)
    if any(isinstance(cell, str) for cell in cells):  # pandas has NaN for a missing text.
        cells = [None if isinstance(x, float) and math.isnan(x) else x for x in cells]
    if all(cell is None or isinstance(cell, str) for cell in cells):
        starts = range(0, len(cells), BATCH_ROWS)
        return pa.chunked_array([from_strings(cells[a : a + BATCH_ROWS]) for a in starts], "string")
    is_mixed = {str, bytes} <= set(map(type, cells))  # Paths, and the content of files.
    if is_mixed or any(
        isinstance(x, os.PathLike) or is_instance(x, "PIL.Image", "Image") for x in cells
    ):
        return pa.array(map(_stored_file, cells), _file_type())
    if all(isinstance(x, np.ndarray) and x.shape == cells[0].shape for x in cells):
        return as_column(np.stack(cells))
    # Arrow takes only flat arrays.
    return pa.array([x.tolist() if isinstance(x, np.ndarray) and x.ndim > 1 else x for x in cells])


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def _is_pixels(row: Any) -> bool:
    return isinstance(row, np.ndarray) and row.dtype == np.uint8 and row.shape[2:] in ((3,), (4,))


def _file_type() -> pa.DataType:
    return pa.struct({"bytes": pa.large_binary(), "path": pa.string()})


def _stored_file(image: Any) -> Any:
    """As the datasets library stores one. Pixels go into a format that loses nothing."""
    if isinstance(image, str | os.PathLike):
        return {"path": os.fspath(image)}
    if not is_instance(image, "PIL.Image", "Image"):
        return {"bytes": image} if isinstance(image, bytes) else image
    from PIL import ImageOps

    kind = "PPM" if image.mode in ("RGB", "L") else "PNG" if image.mode in _PNG_MODES else "TIFF"
    upright = ImageOps.exif_transpose(image)
    assert upright
    upright.save(file := io.BytesIO(), kind, compress_level=0)
    return {"bytes": file.getvalue()}
