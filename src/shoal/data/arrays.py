"""Builds Arrow arrays straight from buffers.

`pyarrow.array` imports pandas wherever that is installed, which costs more than a small job.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# Some rows' numbers, and a tensor whose first axis holds those rows' values.
Piece = tuple[NDArray[np.intp], NDArray[Any]]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def from_strings(texts: Sequence[str | None]) -> pa.Array:
    encoded = [text.encode() if text else b"" for text in texts]
    offsets = _offsets(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    present = _bits(np.array([text is not None for text in texts])) if None in texts else None
    buffers = [present, offsets, pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def tensor_type(dtype: np.dtype[Any], rank: int) -> pa.DataType:
    """The type of a column that holds a tensor of this rank in each row."""
    kind = pa.string() if dtype.kind == "O" else pa.from_numpy_dtype(dtype)
    for _ in range(rank):
        kind = pa.list_(kind)
    return kind


def from_pieces(pieces: Sequence[Piece], count: int, dtype: np.dtype[Any], rank: int) -> pa.Array:
    """Put pieces of any shapes in row order, as nested lists. Rows in no piece are null."""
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

    if dtype.kind == "O":
        # Unfilled places hold the number 0.
        array = from_strings([text if isinstance(text, str) else None for text in flat])
    else:
        values = _bits(flat) if dtype.kind == "b" else pa.py_buffer(flat)
        buffers = [None if rank else _bits(present), values]
        array = pa.Array.from_buffers(tensor_type(dtype, 0), len(flat), buffers)
    for axis in reversed(range(rank)):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        buffers = [None if axis else _bits(present), _offsets(lengths)]
        array = pa.Array.from_buffers(pa.list_(array.type), len(lengths), buffers, children=[array])
    return array


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(lengths: NDArray[np.int64]) -> pa.Buffer:
    ends = np.concatenate([[0], lengths.cumsum()])
    assert ends[-1] < 2**31, "batches are bounded well below Arrow's 32-bit offsets"
    return pa.py_buffer(ends.astype(np.int32))
