"""Rows that finished ahead of their window.

A slow model takes many seconds over a window, and not in the rows' order. Such rows are saved by
number, so they serve however a later run cuts its windows and feeds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.tables.arrays import from_numbers, to_numbers
from shoal.tasks.feeder import Reject


@dataclass(frozen=True)
class PartialResults:
    """The results of some `rows`, counted from 1. Those among the `rejects` are null.

    Which rows are `with_nan` is not saved, as remarks cover one run only.
    """

    rows: NDArray[np.int64]
    columns: list[pa.Array]
    rejects: list[Reject]
    with_nan: Sequence[int] = ()

    @classmethod
    def from_batch(
        cls, batch: pa.RecordBatch, rejects: list[Reject], with_nan: Sequence[int] = ()
    ) -> "PartialResults":
        rows, *columns = batch.columns
        return cls(to_numbers(rows), columns, rejects, with_nan)

    def as_batch(self, schema: pa.Schema) -> pa.RecordBatch:
        """The rows' numbers, then their results under the names that they have in the output."""
        names = ["row", *schema.names[-len(self.columns) :]]
        return pa.RecordBatch.from_arrays([from_numbers(self.rows), *self.columns], names)

    def only(self, places: NDArray[np.intp]) -> "PartialResults":
        if len(places) == len(self.rows):
            return self
        rows = set(self.rows[places].tolist())
        return PartialResults(
            self.rows[places],
            [column.take(from_numbers(places)) for column in self.columns],
            [reject for reject in self.rejects if reject.row in rows],
            [row for row in self.with_nan if row in rows],
        )

    def within(self, first: int, size: int) -> NDArray[np.intp]:
        """Which of the rows lie in this window."""
        return np.flatnonzero((self.rows >= first) & (self.rows < first + size))


def count_after(skip: int, saved: Sequence[PartialResults]) -> int:
    return sum(int((each.rows > skip).sum()) for each in saved)


def merged(columns: list[pa.Array], first: int, saved: Sequence[PartialResults]) -> list[pa.Array]:
    """A window's results, with those of its saved rows put in their places."""
    size = offset = len(columns[0])
    order = np.arange(size)
    for each in saved:
        own = each.within(first, size)
        order[each.rows[own] - first] = offset + own
        offset += len(each.rows)
    return [
        pa.concat_arrays([column, *(e.columns[i] for e in saved)]).take(from_numbers(order))
        for i, column in enumerate(columns)
    ]
