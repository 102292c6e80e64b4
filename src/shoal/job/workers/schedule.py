"""Decides which worker runs which rows. Time is an argument, and there is no I/O.

A part is a run of neighbouring rows. It is open from when it is cut until it is written, and only
so many are open at once, which bounds the driver's memory. A worker holds a part until it answers
for it or is lost. The first result for a part counts, so a part may safely be given twice.

A part that was with two workers when they were lost is a suspect. It is cut smaller, and each piece
runs alone on a worker, until the losses stop or a single row has had its three chances.
"""

import math
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Protocol

CHANCES = 3
# A part should take this long, to make the driver's share of it small.
_PART_SECONDS = 1.0
# At the end parts shrink, so that the workers finish together, down to this.
_LEAST_SECONDS = 0.15
_LEAST_UNTIMED_ROWS = 16
_TAPER = 0.7
# A part may be stretched so far in time, and in size, if its worker can then read it for itself.
_STRETCHED_SECONDS = 4.0
_MOST_STRETCH = 8
# A worker gets its next part this long before it needs it.
_LEAD_SECONDS = 1.0
_OPEN_PARTS_EACH = 4
# Workers speak every second, so one that has not for this long is in trouble.
_QUIET_SECONDS = 3.0
_UNTIMED_PATIENCE_SECONDS = 10.0
_MOST_HOLDERS = 3
# Each round of the search for a row costs a worker, so there should be few.
_PIECES = 32


class RowRange(NamedTuple):
    """Rows from `start` up to `stop`, counted from 0."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Supply(Protocol):
    """The rows that are in no part yet."""

    def left(self, near: int) -> float:
        """How many there are. Any figure above `near` will do if there are more than that."""

    def cut(self, rows: int, most: int, worker: int) -> RowRange | None:
        """The next rows: about so many, or up to `most` if the worker can then read them."""


class Given(NamedTuple):
    worker: int
    span: RowRange
    is_repeat: bool


class Lost(NamedTuple):
    """What a worker's loss did to one of its parts: it became `pieces`, or its row is at fault."""

    span: RowRange
    pieces: list[RowRange]
    is_at_fault: bool


@dataclass
class _Part:
    holders: list[int] = field(default_factory=list)
    losses: int = 0
    is_suspect: bool = False
    was_given: bool = False
    is_done: bool = False


@dataclass
class _Worker:
    """It has been on the first of its `parts` `since` then. `rows` and `seconds` fade with age."""

    heard: float
    since: float
    parts: list[RowRange] = field(default_factory=list)
    rows: float = 0.0
    seconds: float = 0.0

    @property
    def rate(self) -> float | None:
        return self.rows / self.seconds if self.seconds else None


class Schedule:
    """Parts have `usual` rows or more, but at most `most`, except near the end."""

    def __init__(self, supply: Supply, usual: int, most: int) -> None:
        self.most = most
        self._usual = usual
        self._supply = supply
        self._parts: dict[RowRange, _Part] = {}
        self._workers: dict[int, _Worker] = {}
        self._typical: float | None = None

    @property
    def is_over(self) -> bool:
        return not self._parts and not self._supply.left(0)

    def join(self, worker: int, now: float) -> None:
        self._workers[worker] = _Worker(now, now)

    def hear(self, worker: int, now: float) -> None:
        if worker in self._workers:
            self._workers[worker].heard = now

    def is_wanted(self, span: RowRange) -> bool:
        return span in self._parts and not self._parts[span].is_done

    def hand_out(self, now: float, available: Collection[int], expected: int) -> Iterator[Given]:
        """Work for those of the `available` who need it. `expected` workers are here or coming."""
        for depth in (0, 1):
            for number in available:
                worker = self._workers[number]
                if len(worker.parts) != depth or (depth and not self._needs_next(worker, now)):
                    continue
                span = self._waiting(alone=not depth) or self._new(number, now, expected)
                if span := span or (None if depth else self._late(now)):
                    part = self._parts[span]
                    worker.since = worker.since if depth else now
                    worker.parts.append(span)
                    part.holders.append(number)
                    is_repeat, part.was_given = part.was_given, True
                    yield Given(number, span, is_repeat)

    def finish(self, number: int, span: RowRange, now: float) -> list[int]:
        """Take a worker's result. Returns the other workers, who should now drop the part."""
        worker = self._workers[number]
        worker.rows = worker.rows / 2 + span.size
        worker.seconds = worker.seconds / 2 + max(now - worker.since, 1e-6)
        self._typical = statistics.median_high(w.rate for w in self._workers.values() if w.rate)
        self.drop(number, span, now)
        if not self.is_wanted(span):
            return []
        self._parts[span].is_done = True
        return list(self._parts[span].holders)

    def drop(self, number: int, span: RowRange, now: float) -> None:
        worker = self._workers[number]
        if worker.parts[0] == span:
            worker.since = now
        worker.parts.remove(span)
        if part := self._parts.get(span):
            part.holders.remove(number)
            part.was_given = bool(part.holders)  # A part that was given back was not begun.

    def lose(self, number: int) -> list[Lost]:
        worker, outcomes = self._workers.pop(number, None), []
        for span in filter(self._parts.__contains__, worker.parts if worker else ()):
            part = self._parts[span]
            part.holders.remove(number)
            part.losses += 1
            if part.is_done or part.holders or not (part.is_suspect or part.losses > 1):
                continue
            if span.size > 1 or not part.is_suspect:
                outcomes.append(Lost(span, self._split(span), False))
            elif part.losses >= CHANCES:
                part.is_done = True
                outcomes.append(Lost(span, [], True))
        return outcomes

    def take_done(self) -> Iterator[RowRange]:
        """The parts whose turn has come to be written."""
        while self._parts and self._parts[first := next(iter(self._parts))].is_done:
            del self._parts[first]
            yield first

    def _split(self, span: RowRange) -> list[RowRange]:
        count = min(_PIECES, span.size)
        edges = [span.start + span.size * at // count for at in range(count + 1)]
        pieces = [RowRange(*pair) for pair in pairwise(edges)]
        del self._parts[span]
        self._parts |= {piece: _Part(is_suspect=True, was_given=True) for piece in pieces}
        self._parts = dict(sorted(self._parts.items()))
        return pieces

    def _needs_next(self, worker: _Worker, now: float) -> bool:
        [span] = worker.parts
        if not worker.rate or not self.is_wanted(span) or self._parts[span].is_suspect:
            return False
        is_near = self._rows_left(worker, now) <= worker.rate * _LEAD_SECONDS
        return is_near and not self._is_late(worker, now)

    def _waiting(self, *, alone: bool) -> RowRange | None:
        for span, part in self._parts.items():
            if not (part.is_done or part.holders) and (alone or not part.is_suspect):
                return span
        return None

    def _new(self, number: int, now: float, expected: int) -> RowRange | None:
        if len(self._parts) >= _OPEN_PARTS_EACH * len(self._workers) + 2:
            return None
        worker = self._workers[number]
        rate = worker.rate or self._typical or 0.0
        rows = min(max(self._usual, round(rate * _PART_SECONDS)), self.most)
        most = min(max(rows, round(rate * _STRETCHED_SECONDS)), self.most * _MOST_STRETCH)
        if not (left := self._supply.left(2 * expected * rows)):
            return None
        if expected > 1 and left < 2 * expected * most:
            least = max(1.0, rate * _LEAST_SECONDS) if rate else _LEAST_UNTIMED_ROWS
            share = self._share(worker, left, now, expected) if rate else left / expected
            if worker.parts and share < least / 2:
                return None  # Another worker will be free sooner.
            rows = min(rows, math.ceil(max(least, share * _TAPER)))
            most = min(most, math.ceil(max(least, share)))
        if span := self._supply.cut(rows, most, number):
            self._parts[span] = _Part()
        return span

    def _share(self, worker: _Worker, left: float, now: float, expected: int) -> float:
        """The rows with which this worker would finish as all the others do."""
        assert self._typical
        working = [w for w in self._workers.values() if w is worker or not self._is_late(w, now)]
        rows = left + sum(self._rows_left(each, now) for each in working)
        # Some rows are left for workers that are starting, but they may never get a machine.
        coming = min(expected - len(self._workers), len(self._workers))
        seconds = rows / (sum(w.rate or self._typical for w in working) + coming * self._typical)
        return seconds * (worker.rate or self._typical) - self._rows_left(worker, now)

    def _rows_left(self, worker: _Worker, now: float) -> float:
        done = (worker.rate or self._typical or 0.0) * (now - worker.since)
        first, *queued = [span.size for span in worker.parts] or [0]
        return max(0.0, first - done) + sum(queued)

    def _late(self, now: float) -> RowRange | None:
        for span, part in self._parts.items():
            if not part.is_done and 0 < len(part.holders) < _MOST_HOLDERS:
                holders = (self._workers[number] for number in part.holders)
                if all(self._is_late(holder, now) for holder in holders):
                    return span
        return None

    def _is_late(self, worker: _Worker, now: float) -> bool:
        if not worker.parts:
            return False
        patience = _UNTIMED_PATIENCE_SECONDS
        if self._typical:
            patience = 2 * worker.parts[0].size / self._typical + _PART_SECONDS
        return now - worker.heard > _QUIET_SECONDS or now - worker.since > patience
