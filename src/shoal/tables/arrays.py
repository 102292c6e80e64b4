"""Builds and reads Arrow arrays straight through their buffers.

`pyarrow.array` and `to_numpy` import pandas wherever that is installed, which costs more than a
small job.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# Some rows' numbers, and a tensor whose first axis holds those rows' values.
Piece = tuple[NDArray[np.intp], NDArray[Any]]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def leaf_type(kind: pa.DataType) -> pa.DataType:
    """What lists hold at their deepest."""
    return leaf_type(kind.value_type) if is_list(kind) else kind


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def from_strings(texts: Sequence[str | None]) -> pa.Array:
    encoded = [text.encode() if text else b"" for text in texts]
    ends = accumulate(map(len, encoded), initial=0)
    offsets = pa.py_buffer(struct.pack(f"{len(encoded) + 1}i", *ends))
    present = _bits(np.array([text is not None for text in texts])) if None in texts else None
    buffers = [present, offsets, pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def from_numbers(values: NDArray[Any], present: NDArray[np.bool_] | None = None) -> pa.Array:
    """From a contiguous vector of numbers or booleans."""
    content = _bits(values) if values.dtype.kind == "b" else pa.py_buffer(values)
    buffers = [None if present is None else _bits(present), content]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_cells(cells: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """From Python's values. Only texts and whole numbers are spared the import."""
    if kind == pa.string():
        return from_strings(cells)
    if kind == pa.int64():
        present = np.array([cell is not None for cell in cells], bool)
        return from_numbers(np.array([cell or 0 for cell in cells], np.int64), present)
    return pa.array(cells, kind)


def to_numbers(array: pa.Array) -> NDArray[Any]:
    """The values of an array of numbers or booleans, to read only. A null's is arbitrary."""
    kind, content = array.type, array.buffers()[1] or b""
    if pa.types.is_boolean(kind):
        return _flags(content, array)
    letter = "u" if pa.types.is_unsigned_integer(kind) else "i"
    letter = "f" if pa.types.is_floating(kind) else letter
    stop = array.offset + len(array) if len(array) else 0
    return np.frombuffer(content, f"{letter}{kind.byte_width}", stop)[array.offset :]


def to_tensor(column: pa.Array, sizes: Sequence[int | None] = ()) -> NDArray[Any] | None:
    """Numbers, or lists of them that have one shape, with NaN for a null. None if that cannot be.

    `sizes` stand in for a row's where there is no row.
    """
    if not is_list(column.type):
        values = to_numbers(column).copy()
    elif column.null_count:
        if (present := to_tensor(column.drop_null(), sizes)) is None:
            return None
        values = np.zeros((len(column), *present.shape[1:]), present.dtype)
        values[to_numbers(column.is_valid())] = present
    else:
        if pa.types.is_fixed_size_list(column.type):
            widths = {column.type.list_size}
        else:
            widths = set(np.diff(to_numbers(column.offsets)).tolist()) or {*sizes[:1]} or {0}
        if len(widths) > 1 or (flat := to_tensor(column.flatten(), sizes[1:])) is None:
            return None
        return flat.reshape(len(column), widths.pop() or 0, *flat.shape[1:])
    if column.null_count:
        if values.dtype.kind != "f":
            return None
        values[null_places(column)] = np.nan
    return values


def null_places(array: pa.Array) -> NDArray[np.intp]:
    if array.null_count in (0, len(array)):
        return np.arange(array.null_count)
    return np.flatnonzero(~_flags(array.buffers()[0], array))


def tensor_type(dtype: np.dtype[Any], rank: int) -> pa.DataType:
    """The type of a column that holds a tensor of this rank in each row."""
    kind = pa.string() if dtype.kind == "O" else pa.from_numpy_dtype(dtype)
    for _ in range(rank):
        kind = pa.list_(kind)
    return kind


def from_pieces(pieces: Sequence[Piece], count: int, dtype: np.dtype[Any], rank: int) -> pa.Array:
    """Put pieces of any shapes in row order, as nested lists. Rows in no piece are null."""
    if not rank:
        return _from_scalars(pieces, count, dtype)
    shapes = np.zeros((count, rank), np.int64)
    present = np.zeros(count, bool)
    for rows, tensor in pieces:
        shapes[rows] = tensor.shape[1:]
        present[rows] = True
    sizes = shapes.prod(axis=1)
    starts = sizes.cumsum() - sizes
    flat = np.zeros(sizes.sum(), dtype)
    for rows, tensor in pieces:
        size = sizes[rows[0]]
        flat[starts[rows, None] + np.arange(size)] = tensor.reshape(len(rows), size)

    array = _from_objects(flat.tolist()) if dtype.kind == "O" else from_numbers(flat)
    for axis in reversed(range(rank)):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        buffers = [None if axis else _bits(present), _offsets(lengths)]
        array = pa.Array.from_buffers(pa.list_(array.type), len(lengths), buffers, children=[array])
    return array


def fixed_from_pieces(
    pieces: Sequence[Piece], count: int, dtype: np.dtype[Any], width: int
) -> pa.Array:
    """As `from_pieces`, for vectors that all have one size."""
    values, present = np.zeros((count, width), dtype), np.zeros(count, bool)
    for rows, tensor in pieces:
        values[rows], present[rows] = tensor, True
    flat = from_numbers(values.reshape(-1))
    kind = pa.list_(flat.type, width)
    return pa.Array.from_buffers(kind, count, [_bits(present)], children=[flat])


def exploded(
    others: Sequence[pa.Array], lists: Sequence[pa.Array]
) -> tuple[list[pa.Array], list[pa.Array], list[int]]:
    """A row for each element of a row's `lists`, which are equally long. An empty one is a null.

    Last comes how many rows each has given.
    """
    lengths = np.diff(to_numbers(lists[0].offsets))
    rows = np.arange(len(lengths)).repeat(counts := lengths.clip(min=1))
    present = lengths[rows] > 0
    elements = from_numbers((present.cumsum() - 1).clip(min=0), present)
    repeated = [column.take(from_numbers(rows)) for column in others]
    return repeated, [column.flatten().take(elements) for column in lists], counts.tolist()


def _from_scalars(pieces: Sequence[Piece], count: int, dtype: np.dtype[Any]) -> pa.Array:
    values = np.full(count, None) if dtype.kind == "O" else np.zeros(count, dtype)
    present = np.zeros(count, bool)
    for rows, tensor in pieces:
        values[rows], present[rows] = tensor, True
    if dtype.kind == "O":
        return _from_objects(values.tolist())
    return from_numbers(values, None if present.all() else present)


def _from_objects(texts: list[str | None]) -> pa.Array:
    """Labels repeat, so each is encoded once."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    codes = np.fromiter(map(places.__getitem__, texts), np.int32, len(texts))
    return from_strings(list(places)).take(from_numbers(codes))


def _flags(bits: pa.Buffer, array: pa.Array) -> NDArray[np.bool_]:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(bits, np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(lengths: NDArray[np.int64]) -> pa.Buffer:
    ends = np.concatenate([[0], lengths.cumsum()])
    assert ends[-1] < 2**31, "batches are bounded well below Arrow's 32-bit offsets"
    return pa.py_buffer(ends.astype(np.int32))
