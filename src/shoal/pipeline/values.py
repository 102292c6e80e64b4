"""Turns the columns that a job would write into NumPy arrays and lists."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shoal.tables.arrays import is_list, leaf_type, to_tensor
from shoal.tables.source import is_number


def as_values(column: pa.Array, sizes: Sequence[int | None] = (), *, ragged: bool = False) -> Any:
    """Numbers, and tensors of one shape, are an array in which NaN stands for a null.

    `sizes` are a row's, as far as they are known. Tensors of several shapes, as `ragged` ones may
    be, are a list of arrays.
    """
    if not is_number(leaf_type(column.type)):
        return column.to_pylist()
    if not ragged and (whole := to_tensor(column, sizes)) is not None:
        return whole
    if not is_list(column.type):
        return column.to_pylist()
    rows = (to_tensor(cell.values) if cell.is_valid else None for cell in column)
    return [cell.as_py() if row is None else row for row, cell in zip(rows, column, strict=True)]
