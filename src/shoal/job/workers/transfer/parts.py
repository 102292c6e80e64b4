"""Cuts the table into parts. The driver reads only those that workers cannot read themselves."""

import math
import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shoal.base.cache import digest
from shoal.errors import ShoalError
from shoal.job.options import is_path
from shoal.job.workers.schedule import RowRange
from shoal.tables.formats import open_source
from shoal.tables.sizes import spelled_bytes
from shoal.tables.source import Source

PART_BYTES = 8 << 20
# A worker holds the kept columns of a whole part, and cuts no row group short.
_MOST_KEPT_BYTES = 4 * PART_BYTES

Columns = list[pa.Array]


class PartSupply:
    """The schedule's supply. `readers` are the workers that have opened the same table.

    Rows after one that cannot be read count as absent, and `unreadable` says why.
    """

    def __init__(
        self, source: Source, fields: Sequence[pa.Field], skip: int, kept: Sequence[str] = ()
    ) -> None:
        self.readers: set[int] = set()
        self.unreadable: ShoalError | None = None
        self._source, self._fields, self._kept = source, fields, kept
        self._landmarks = source.landmarks()
        self._estimate = source.estimate_rows()
        self._at = self._read_to = skip
        self._batches: Iterator[Columns] | None = None
        self._ahead: deque[Columns] = deque()
        self._is_exhausted = False
        self._held: dict[RowRange, list[Columns]] = {}

    @property
    def total(self) -> int:
        """An estimate, until the end has been read."""
        return self._read_to if self._is_exhausted else max(self._estimate, self._read_to)

    def address(self, data: Any) -> dict[str, str] | None:
        """What `open_shared` needs, if the table is of a kind that workers can read."""
        if not (self._landmarks and is_path(data)):
            return None
        name = os.fsdecode(data)
        is_remote = name.startswith("s3:/")
        address = name if is_remote else os.path.join(os.getcwd(), name)
        return {"address": address, "stamp": _stamp(self._source)}

    def left(self, near: int) -> float:
        if self._landmarks:
            return max(0, self.total - self._at)
        # An estimate is good enough to tell when to go looking for the end.
        wanted = near if self._estimate - self._at < 2 * near else 0
        while self._read_to - self._at <= wanted and self._read():
            pass
        return self._read_to - self._at if self._is_exhausted else math.inf

    def cut(self, rows: int, most: int, worker: int) -> RowRange | None:
        start = self._at
        stop = self._landmark(start + rows, start + most) if worker in self.readers else None
        if stop and self._source.most_bytes(self._kept, start, stop) <= _MOST_KEPT_BYTES:
            self._at = self._read_to = stop
            self._batches = None
            self._ahead.clear()
            return RowRange(start, stop)
        batches: list[Columns] = []
        size = 0
        while self._at < start + rows and size < PART_BYTES and (self._ahead or self._read()):
            batch, wanted = self._ahead.popleft(), start + rows - self._at
            # A scrap of a batch would make a window of its own, with few rows to a feed.
            if batches and wanted < len(batch[0]):
                self._ahead.appendleft(batch)
                break
            if wanted < len(batch[0]):
                self._ahead.appendleft([column[wanted:] for column in batch])
                batch = [column[:wanted] for column in batch]
            batches.append(batch)
            self._at += len(batch[0])
            size += spelled_bytes(batch)
        if not batches:
            return None
        self._held[span := RowRange(start, self._at)] = batches
        return span

    def cells(self, span: RowRange) -> list[Columns]:
        if span in self._held:
            return self._held[span]
        return list(read_span(self._source, self._fields, span))

    def cells_for(self, worker: int, span: RowRange) -> list[Columns]:
        """Empty if the worker is to read them."""
        return [] if worker in self.readers and span not in self._held else self.cells(span)

    def bad_rows(self, span: RowRange) -> list[tuple[int, str]]:
        listed = self._source.bad_rows.items()
        return [(row, why) for row, why in listed if span.start < row <= span.stop]

    def split(self, span: RowRange, pieces: Sequence[RowRange]) -> None:
        if (batches := self._held.pop(span, None)) is not None:
            for piece in pieces:
                self._held[piece] = list(_within(iter(batches), span.start, piece))

    def forget(self, span: RowRange) -> None:
        self._held.pop(span, None)

    def _landmark(self, wanted: int, furthest: int) -> int | None:
        """The last one up to `wanted`, or failing that the next one up to `furthest`."""
        after = bisect_right(self._landmarks, wanted)
        near = self._landmarks[after - 1 : after + 1]
        return next((each for each in near if self._at < each <= max(wanted, furthest)), None)

    def _read(self) -> bool:
        if self._is_exhausted:
            return False
        self._batches = self._batches or self._source.batches(self._fields, self._read_to)
        try:
            batch = next(self._batches, None)
        except ShoalError as error:
            batch, self.unreadable = None, error
        if batch is None:
            self._is_exhausted = True
            return False
        self._ahead.append(batch)
        self._read_to += len(batch[0])
        return True


def open_shared(address: str, stamp: str, threads: int | None) -> Source | None:
    """The driver's table, if this process finds the very same files at its address."""
    with suppress(ShoalError):
        source = open_source(address, threads)
        return source if _stamp(source) == stamp else None
    return None


def read_span(source: Source, fields: Sequence[pa.Field], span: RowRange) -> Iterator[Columns]:
    return _within(source.batches(fields, span.start), span.start, span)


def _within(batches: Iterator[Columns], at: int, span: RowRange) -> Iterator[Columns]:
    """Those rows that are in the span, of batches that start after `at` rows."""
    for batch in batches:
        start, at = at, at + len(batch[0])
        if at > span.start:
            yield [column[max(0, span.start - start) : span.stop - start] for column in batch]
        if at >= span.stop:
            return
    raise ShoalError("the data has lost rows since the job began", hint="run the job again")


def _stamp(source: Source) -> str:
    return digest(ascii(source.stamps()).encode())
