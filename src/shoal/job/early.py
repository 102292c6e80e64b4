"""Rows that finished ahead of their window.

A slow model takes many seconds over a window, and not in the rows' order. Such rows are saved by
number, so they serve however a later run cuts its windows and feeds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.data.arrays import from_numbers
from shoal.data.feeder import Reject


@dataclass(frozen=True)
class Early:
    """The results of some `rows`, counted from 1. Those among the `rejects` are null."""

    rows: NDArray[np.int64]
    columns: list[pa.Array]
    rejects: list[Reject]

    def within(self, first: int, size: int) -> NDArray[np.intp]:
        """Which of the rows lie in this window."""
        return np.flatnonzero((self.rows >= first) & (self.rows < first + size))


def merged(columns: list[pa.Array], first: int, early: Sequence[Early]) -> list[pa.Array]:
    """A window's results, with those of its early rows put in their places."""
    size = offset = len(columns[0])
    order = np.arange(size)
    for each in early:
        own = each.within(first, size)
        order[each.rows[own] - first] = offset + own
        offset += len(each.rows)
    return [
        pa.concat_arrays([column, *(e.columns[i] for e in early)]).take(from_numbers(order))
        for i, column in enumerate(columns)
    ]
