"""Collects what comes back for a window, in any order, and puts it in the order of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.batching.partial_results import PartialResults, merged
from shoal.batching.windows import Part, Window, runs
from shoal.tables.arrays import exploded
from shoal.tasks.feeder import Reject
from shoal.tasks.outputs.layout import Layout

# Some rows, and for each column a tensor whose first axis holds their values.
Rows = tuple[NDArray[np.intp], list[NDArray[Any]]]


@dataclass(frozen=True)
class Finished:
    """The output's columns for `rows` rows of the data, and those of them that were rejected.

    `nan_rows` of them have a NaN among their results. Where a row gives several, `counts` says how
    many.
    """

    rows: int
    columns: list[pa.Array]
    rejects: list[Reject]
    nan_rows: int = 0
    counts: Sequence[int] = ()


class Answers:
    """Rows are counted within the window, except in rejects, which have the data's numbers."""

    def __init__(self, window: Window, layout: Layout) -> None:
        self.window, self._layout = window, layout
        self._done: list[Rows] = []
        self._refused: dict[int, Reject] = {}
        self._with_nan: set[int] = set()
        # The values of rows that wait for more of their segments.
        self._segments: dict[int, dict[int, list[NDArray[Any]]]] = {}
        self._done_saved = self._refused_saved = 0

    @property
    def rejects(self) -> list[Reject]:
        window = self.window
        rows = range(window.first, window.first + window.size)
        saved = (reject for each in window.saved for reject in each.rejects if reject.row in rows)
        return sorted([*window.rejects, *self._refused.values(), *saved], key=lambda r: r.row)

    @property
    def has_refusals(self) -> bool:
        return bool(self._refused)

    def collect(self, part: Part, tensors: Sequence[NDArray[Any]], width: int) -> None:
        """Take a tensor for each result, from a feed whose rows had `width` tokens."""
        prepared = self.window.prepared
        lengths = prepared.kind[part.segments]
        for a, b in runs(lengths):
            values = [
                result.reduce(x[a:b], int(lengths[a]) if x.shape[1:2] == (width,) else None)
                for result, x in zip(self._layout.results, tensors, strict=True)
            ]
            segments = part.segments[a:b]
            rows = prepared.rows_of(segments) - self.window.start
            for each in values:
                if each.dtype.kind == "f" and (is_nan := np.isnan(each)).any():
                    self._with_nan.update(rows[is_nan.reshape(b - a, -1).any(axis=1)].tolist())
            if prepared.combine:
                for at, (row, segment) in enumerate(np.stack([rows, segments], 1).tolist()):
                    self._take_segment(row, segment, [each[at] for each in values])
            else:
                self._keep(rows, values)

    def refuse(self, reject: Reject) -> None:
        row = reject.row - self.window.first
        for each in (row, *self.window.copies.get(row, ())):
            self._refused.setdefault(each, replace(reject, row=self.window.first + each))

    def partial_results(self) -> PartialResults | None:
        """The rows that have finished since the last call."""
        done, refused = self._done[self._done_saved :], list(self._refused)[self._refused_saved :]
        if not done and not refused:
            return None
        self._done_saved, self._refused_saved = len(self._done), len(self._refused)
        rows = np.concatenate([*(own for own, _ in done), np.array(refused, np.int64)])
        places = np.split(np.arange(len(rows)), np.cumsum([len(own) for own, _ in done], dtype=int))
        packed = [(at, values) for at, (_, values) in zip(places, done, strict=False)]
        first, with_nan = self.window.first, self._rows_with_nan().intersection(rows.tolist())
        return PartialResults(
            rows + first,
            self._layout.columns(packed, len(rows)),
            [self._refused[row] for row in refused],
            sorted(row + first for row in with_nan),
        )

    def finished(self) -> Finished:
        window, with_nan = self.window, self._rows_with_nan()
        kept, columns = list(window.kept), self._layout.columns(self._done, window.size)
        self._done.clear()
        if window.saved:
            columns = merged(columns, window.first, window.saved)
            saved = (row - window.first for each in window.saved for row in each.with_nan)
            with_nan.update(row for row in saved if 0 <= row < window.size)
        counts: list[int] = []
        if self._layout.splits_rows:
            kept, columns, counts = exploded(kept, columns)
        return Finished(window.size, [*kept, *columns], self.rejects, len(with_nan), counts)

    def _take_segment(self, row: int, segment: int, values: list[NDArray[Any]]) -> None:
        prepared, at = self.window.prepared, self.window.start + row
        assert prepared.combine
        own, wanted = self._segments.setdefault(row, {}), prepared.segments_of(at, at + 1)
        own[segment] = values
        if len(own) == wanted.stop - wanted.start:
            by_result = zip(*map(self._segments.pop(row).get, sorted(own)), strict=True)
            cells = prepared.combine(at, list(map(list, by_result)))
            self._keep(np.array([row]), [np.fromiter([cell], object, 1) for cell in cells])

    def _keep(self, rows: NDArray[np.intp], values: list[NDArray[Any]]) -> None:
        self._done.append((rows, values))
        if copies := self.window.copies:
            own = enumerate(rows.tolist())
            if pairs := [(at, copy) for at, row in own for copy in copies.get(row, ())]:
                places, others = np.array(pairs).T
                self._done.append((others, [each[places] for each in values]))

    def _rows_with_nan(self) -> set[int]:
        copies = self.window.copies
        return {each for row in self._with_nan for each in (row, *copies.get(row, ()))}
