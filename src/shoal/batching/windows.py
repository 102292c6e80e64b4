"""Cuts a table into windows of neighbouring rows, and each window into feeds.

Within a window, segments of the same length share feeds, so none is padded unless the model's
sizes call for it. A window is written, in order, once all of its feeds are done.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.batching.equal_rows import copies_among
from shoal.batching.partial_results import PartialResults
from shoal.tables.source import Source
from shoal.tasks.feeder import Feeder, Prepared, Reject, Tensors, own_columns, prepare_all
from shoal.tasks.limits import FeedLimits
from shoal.tasks.outputs.results import ResultColumn

WINDOW_BYTES = 4 << 20


@dataclass(frozen=True)
class Part:
    """A window's segments for one feed, as `Prepared` numbers them. `size` counts filler too."""

    segments: NDArray[np.intp]
    size: int
    work: int

    @property
    def width(self) -> int:
        """The work of each segment. For text, that is its length with any padding."""
        return self.work // self.size


@dataclass(frozen=True)
class Window:
    """`size` rows from `start` on, of those `prepared` from the `cells`. The data calls it `first`.

    Three kinds of row are in no part. `rejects` are in row order, one for each row at most.
    `saved` rows were finished by an earlier run. `copies` lists the rows that equal a given one,
    all counted within the window. Unless it is `tolerant`, it is given up at a rejected row.
    """

    prepared: Prepared
    cells: Sequence[pa.Array]
    start: int
    size: int
    first: int
    parts: Sequence[Part] = ()
    kept: Sequence[pa.Array] = ()
    rejects: Sequence[Reject] = ()
    saved: Sequence[PartialResults] = ()
    copies: Mapping[int, list[int]] = field(default_factory=dict)
    tolerant: bool = False

    def part_of(self, segments: NDArray[np.intp], limits: FeedLimits) -> Part:
        """For some of a part's segments. They are padded to their own longest, not to its."""
        size = limits.rows or len(segments)
        return Part(segments, size, size * max(1, int(self.prepared.work[segments].max())))

    def feed(self, part: Part) -> Tensors:
        # Copies of real rows make a filler that the model is sure to take.
        is_full = part.size == len(part.segments)
        return self.prepared.feed(part.segments if is_full else np.resize(part.segments, part.size))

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
    results: Sequence[ResultColumn],
    limits: FeedLimits,
    skip: int = 0,
    saved: Sequence[PartialResults] = (),
) -> Iterator[Window]:
    """The windows of all rows but the first `skip`. They are prepared only as they are taken."""
    first_row = skip + 1
    batches = source.batches([*kept, *feeder.reads], skip)
    for columns, prepared in prepare_all(feeder, batches, first_row, trim=limits.trims):
        rejects = {reject.row: reject for reject in prepared.rejects}
        if source.bad_rows:  # Their nulls must not pass for missing values.
            for row in source.bad_rows.keys() & range(first_row, first_row + prepared.rows):
                rejects[row] = Reject(row, "", None, source.bad_rows[row])
        for start, stop in _extents(prepared, results, limits):
            first, size = first_row + start, stop - start
            rejected = sorted(row for row in rejects if first <= row < first + size)
            window = Window(
                prepared,
                own_columns(feeder, columns),
                start,
                size,
                first,
                kept=[column[start:stop] for column in columns[: len(kept)]],
                rejects=[rejects[row] for row in rejected],
                saved=[each for each in saved if len(each.within(first, size))],
                tolerant=source.tolerant,
            )
            yield with_parts(window, limits)
        first_row += prepared.rows
        saved = [each for each in saved if each.rows.max() >= first_row]


def with_parts(window: Window, limits: FeedLimits) -> Window:
    """The window, with feeds for those of its rows that need to run."""
    prepared, start, stop = window.prepared, window.start, window.start + window.size
    wanted = np.ones(window.size, bool)
    wanted[[reject.row - window.first for reject in window.rejects]] = False
    for each in window.saved:
        wanted[each.rows[each.within(window.first, window.size)] - window.first] = False
    copies = {}
    if limits.skips_copies:
        copies = copies_among([column[start:stop] for column in window.cells], wanted)
        wanted[[row for rows in copies.values() for row in rows]] = False
    if prepared.counts is not None:
        wanted = wanted.repeat(prepared.counts[start:stop])
    own = prepared.segments_of(start, stop)
    parts = group(prepared.kind[own] * wanted, prepared.work[own], limits, own.start)
    return replace(window, parts=parts, copies=copies)


def group(
    kinds: NDArray[np.int64], work: NDArray[np.int64], limits: FeedLimits, first: int = 0
) -> list[Part]:
    """Divide the segments that may share a feed evenly among the fewest feeds that hold them.

    Long ones go first, so that the cores finish together on short ones.
    """
    order = np.argsort(-kinds, kind="stable")
    parts = []
    for start, stop in runs(kinds[order].clip(max=1) if limits.pads else kinds[order]):
        if kinds[order[start]]:
            most = limits.rows or max(1, limits.tokens // int(work[order[start]]))
            feeds = -(-(stop - start) // most)
            edges = [start + (stop - start) * feed // feeds for feed in range(feeds + 1)]
            for a, b in pairwise(edges):
                size = limits.rows or b - a
                parts.append(Part(order[a:b] + first, size, size * int(work[order[a]])))
    return parts


def runs(values: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Where each run of equal values starts and stops."""
    changes = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist() if len(values) > 1 else []
    return pairwise([0, *changes, len(values)] if len(values) else [])


def _extents(
    prepared: Prepared, results: Sequence[ResultColumn], limits: FeedLimits
) -> Iterator[tuple[int, int]]:
    """Wide outputs, such as a vector for each token, make for shorter windows."""
    sizes = sum((each.row_bytes(prepared.work) for each in results), np.zeros_like(prepared.work))
    before = np.concatenate([[0], sizes.cumsum()])
    numbers = (before if prepared.counts is None else before[prepared.edges])[:-1] // WINDOW_BYTES
    if limits.rows:  # Windows of whole batches need less filler.
        numbers = numbers[np.arange(len(numbers)) // limits.rows * limits.rows]
    return runs(numbers)
