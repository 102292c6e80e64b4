"""Bounds what some columns of a row group take in memory, before they are read.

Arrow reads a number of rows whatever their size, and the sizes in a file count a repeated text
only once. A file of a kilobyte can hold gigabytes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shoal.tables.sizes import row_sizes
from shoal.tables.storage.files import File

STEP_BYTES = 4 << 20
# Where a few long rows could hide among many short ones. Fewer would slow the short ones.
_CAUTIOUS_ROWS = 128
# A number, or the place of a text, with the levels that say where it belongs.
_VALUE_BYTES = 12


class GroupSize(NamedTuple):
    """The `most` bytes that all rows take, and how many rows to read in one `step`."""

    most: float
    step: int


def fixed_width(kind: pa.DataType) -> int:
    """The bytes that each row is read as, or 0 if rows differ."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * fixed_width(kind.value_type)
    if pa.types.is_primitive(kind) or pa.types.is_dictionary(kind) or pa.types.is_decimal(kind):
        return max(1, int(kind.bit_width) // 8) if kind != pa.null() else 1
    return 0


def group_size(file: File, reader: pq.ParquetFile, index: int, leaves: Sequence[int]) -> GroupSize:
    group = reader.metadata.row_group(index)
    # All bytes, and those of them that may belong to a few rows.
    total = uneven = 0
    is_unbounded = False
    for at in leaves:
        column, chunk = reader.schema.column(at), group.column(at)
        width, stored = _VALUE_BYTES + max(0, column.length), 0
        if column.physical_type == "BYTE_ARRAY":
            longest: int | None = (stored := chunk.total_uncompressed_size)
            if chunk.num_values * stored > STEP_BYTES // len(leaves):
                if "DELTA_BYTE_ARRAY" in chunk.encodings:  # A text may repeat the one before it.
                    longest = None
                elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
                    longest = _longest_in_dictionary(file, reader, index, at)
                else:
                    longest = 0
            is_unbounded |= longest is None
            width += longest or 0
        total += stored + chunk.num_values * width
        uneven += stored + (chunk.num_values * width if column.max_repetition_level else 0)
    step = max(1, STEP_BYTES * group.num_rows // max(1, total))
    if is_unbounded or uneven > 4 * STEP_BYTES:
        step = min(step, _CAUTIOUS_ROWS)
    return GroupSize(math.inf if is_unbounded else total, step)


def _longest_in_dictionary(file: File, reader: pq.ParquetFile, index: int, leaf: int) -> int | None:
    """Read as a dictionary, the first value comes with all of it. None if Arrow will not."""
    with file.open() as raw:
        coded = pq.ParquetFile(
            raw,
            metadata=reader.metadata,
            read_dictionary=[leaf],
            buffer_size=1 << 16,
            pre_buffer=False,
        )
        for batch in coded.reader.iter_batches(16, [index], [leaf], use_threads=False):
            array = batch.column(0)
            while array.type.num_fields:
                array = array.field(0) if pa.types.is_struct(array.type) else array.values
            if not pa.types.is_dictionary(array.type):
                return None
            if len(array.dictionary):
                return int(np.max(row_sizes(array.dictionary)))
    return 0
