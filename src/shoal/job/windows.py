"""Cuts a table into windows of neighbouring rows, and each window into feeds.

Within a window, rows of the same length share feeds, so none is padded and each gets the
answer that it would get alone. A window is written, in order, once all of its feeds are done.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.data.feeder import Feeder, Prepared, Tensors
from shoal.data.source import Source
from shoal.job.results import Result

# One core runs a whole feed: this fills its matrix products and stays within its cache.
FEED_TOKENS = 512
WINDOW_BYTES = 4 << 20


@dataclass(frozen=True)
class Part:
    """The rows of one feed, numbered within their window."""

    rows: NDArray[np.intp]
    kind: int
    work: int


@dataclass(frozen=True)
class Window:
    prepared: Prepared
    start: int
    size: int
    kept: list[pa.Array]
    parts: list[Part]

    def feed(self, part: Part) -> Tensors:
        return self.prepared.feed(part.rows + self.start)

    def samples(self, count: int = 3) -> list[Tensors]:
        """Feeds of the sizes that most of the work goes to."""
        if not self.parts:
            return []
        work = np.cumsum([part.work for part in self.parts])
        marks = work[-1] * (np.arange(count) + 0.5) / count
        return [self.feed(self.parts[i]) for i in sorted(set(np.searchsorted(work, marks)))]


def read_windows(
    source: Source,
    kept: Sequence[pa.Field],
    feeder: Feeder,
    results: Sequence[Result],
    one_at_a_time: bool,
) -> Iterator[Window]:
    first_row = 1
    for columns in source.batches([*kept, *feeder.reads]):
        prepared = feeder.prepare(columns[len(kept) :], first_row)
        first_row += len(prepared.kind)
        # Wide outputs, such as a vector for each token, make for shorter windows.
        sizes = sum((r.row_bytes(prepared.work) for r in results), np.zeros_like(prepared.work))
        for start, stop in _runs((sizes.cumsum() - sizes) // WINDOW_BYTES):
            kinds, work = prepared.kind[start:stop], prepared.work[start:stop]
            parts = group(kinds, work, 1 if one_at_a_time else FEED_TOKENS)
            kept_columns = [column[start:stop] for column in columns[: len(kept)]]
            yield Window(prepared, start, stop - start, kept_columns, parts)


def group(kinds: NDArray[np.int64], work: NDArray[np.int64], feed_work: int) -> list[Part]:
    """Divide the rows of each kind evenly among the fewest feeds of at most `feed_work`.

    Long rows go first, so that the cores finish together on short ones.
    """
    order = np.argsort(-kinds, kind="stable")
    parts = []
    for start, stop in _runs(kinds[order]):
        kind, each = int(kinds[order[start]]), int(work[order[start]])
        if kind:
            feeds = -(-(stop - start) // max(1, feed_work // each))
            edges = [start + (stop - start) * feed // feeds for feed in range(feeds + 1)]
            parts += [Part(order[a:b], kind, each * (b - a)) for a, b in pairwise(edges)]
    return parts


def _runs(values: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Where each run of equal values starts and stops."""
    changes = (np.flatnonzero(np.diff(values)) + 1).tolist()
    return pairwise([0, *changes, len(values)] if len(values) else [])
