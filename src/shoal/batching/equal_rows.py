"""Finds the rows whose cells equal an earlier row's, bit for bit.

Each column splits the groups of rows that are equal so far, and rows that stand alone drop out.
So a table without copies usually costs one look at its first column.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.tables.arrays import from_numbers, is_list, null_places, to_numbers
from shoal.tables.source import is_number

_SPELLED = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def copies_among(cells: Sequence[pa.Array], wanted: NDArray[np.bool_]) -> dict[int, list[int]]:
    """For the first of each group of equal rows, the others. Only `wanted` rows count."""
    rows = np.flatnonzero(wanted)
    groups = np.zeros(len(rows), np.int64)
    for column in cells:
        for is_exact in (False, True) if is_list(column.type) else (True,):
            if len(rows) < 2:
                return {}
            own = column if len(rows) == len(column) else column.take(from_numbers(rows))
            for keys in _keys(own) if is_exact else _sums(own):
                codes = np.unique(keys, return_inverse=True)[1]
                groups = np.unique(groups * len(rows) + codes, return_inverse=True)[1]
            is_shared = np.bincount(groups)[groups] > 1
            rows, groups = rows[is_shared], groups[is_shared]
    members: dict[int, list[int]] = {}
    for row, group in zip(rows.tolist(), groups.tolist(), strict=True):
        members.setdefault(group, []).append(row)
    return {first: others for first, *others in members.values() if cells}


def _keys(column: pa.Array) -> Iterator[NDArray[Any]]:
    """Vectors of integers, which all agree at two rows only if their cells are the same."""
    kind = column.type
    if column.null_count:
        yield np.isin(np.arange(len(column)), null_places(column))
    if is_number(kind):
        yield _bits(column)
    elif kind in _SPELLED:
        yield _numbered(column.to_pylist())
    elif pa.types.is_dictionary(kind):
        yield from _keys(column.indices)
    elif pa.types.is_struct(kind):
        for member in column.flatten():
            yield from _keys(member)
    elif is_list(kind) and not column.null_count:
        starts = _lengths(column).cumsum()[:-1]
        for keys in _keys(column.flatten()):
            yield _numbered([each.tobytes() for each in np.split(keys, starts)])
    else:  # Other cells are taken to differ.
        yield np.arange(len(column))


def _sums(column: pa.Array) -> Iterator[NDArray[Any]]:
    """Tells most long lists apart, in less time than it takes to compare them."""
    if is_number(column.type.value_type) and not column.null_count:
        lengths = _lengths(column)
        if lengths.all():
            bits = _bits(column.flatten())
            yield np.add.reduceat(bits, lengths.cumsum() - lengths, dtype=bits.dtype)


def _lengths(column: pa.Array) -> NDArray[Any]:
    return to_numbers(column.value_lengths())


def _bits(column: pa.Array) -> NDArray[Any]:
    values = to_numbers(column)
    return values.view(f"u{values.itemsize}")


def _numbered(values: list[Any]) -> NDArray[np.int64]:
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)
