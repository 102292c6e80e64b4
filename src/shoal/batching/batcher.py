"""The queue between those who bring rows and the task that runs them.

It reads nothing, writes nothing, and has no clock or thread. Its driver does this, in any order:

    add(window, caller)     rows have come
    take(now)               the model has room: gives whatever waits, so no row waits for company
    accept(answer, now)     a running minibatch is done
    refuse(refusal)         the task gives up on a running minibatch
    isolate()               the model refused a feed, and all running ones were given up
    withdraw(caller)        nobody waits for these rows any more
    finished(caller)        gives the windows that are complete, in the order in which they came

Callers take turns, so a large call holds up no small one. A feed with room to spare is filled from
the other windows that wait, whoever brought them. A job is a single caller.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shoal.batching import joining
from shoal.batching.answers import Answers
from shoal.batching.feed_timer import FeedTimer
from shoal.batching.partial_results import PartialResults
from shoal.batching.refusals import Refusals
from shoal.batching.windows import Part, Window
from shoal.errors import InputError
from shoal.tables.sizes import spelled_bytes
from shoal.tasks.feeder import Reject
from shoal.tasks.limits import FeedLimits
from shoal.tasks.outputs.layout import Layout
from shoal.tasks.task import Answer, Minibatch, Refusal

# A window that is given up at a refused row looks this far for a row to compare it with.
_MOST_UNEXPLAINED = 200


class _Open:
    """A window that has not been given back yet. Its `parts` wait, and `running` more do not."""

    def __init__(self, window: Window, caller: Hashable, layout: Layout) -> None:
        self.window, self.caller, self.answers = window, caller, Answers(window, layout)
        self.parts = deque(window.parts if window.tolerant or not window.rejects else ())
        self.running = 0
        self.is_withdrawn = False
        # Refused rows, as `Prepared` numbers them, with the model's messages.
        self.unexplained: list[tuple[int, str]] = []
        saved = sum(len(each.within(window.first, window.size)) for each in window.saved)
        self.rows_for_work = (window.size - saved) / max(1, sum(x.work for x in self.parts))

    @cached_property
    def kept_bytes(self) -> int:
        return spelled_bytes(self.window.kept) if self.window.kept else 0

    @property
    def is_complete(self) -> bool:
        return not (self.parts or self.running)


_Share = tuple[_Open, Part]


class Batcher:
    """Rows finish out of order, so `rows_done` is their share of the work, in rows.

    `taken` counts minibatches.
    """

    def __init__(
        self, layout: Layout, limits: FeedLimits, refusals: Refusals, timer: FeedTimer
    ) -> None:
        self._layout, self._limits, self._refusals, self._timer = layout, limits, refusals, timer
        # The caller whose turn is next comes first.
        self._open: dict[Hashable, deque[_Open]] = {}
        self._running: dict[Minibatch, list[_Share]] = {}
        self.taken = self.rows_added = self._rows_finished = 0
        self.rows_done = 0.0

    def add(self, window: Window, caller: Hashable = None) -> None:
        self.rows_added += window.size
        self._open.setdefault(caller, deque()).append(_Open(window, caller, self._layout))

    def take(self, now: float) -> Minibatch | None:
        waiting = [each for own in self._open.values() for each in own if each.parts]
        if not waiting:
            return None
        first, *others = waiting
        self._open[first.caller] = self._open.pop(first.caller)
        self._shorten(first)
        feeds = [first.window.feed(first.parts[0])]
        shares = [(first, first.parts[0])]
        for each in others:
            part, parts = each.parts[0], [part for _, part in shares]
            if joining.is_worth_joining(parts, part, self._limits, self._timer.most_work):
                feed = each.window.feed(part)
                if joining.are_alike(feeds[0], feed, pads=part.width != parts[0].width):
                    feeds.append(feed)
                    shares.append((each, part))
        batch = Minibatch(joining.joined(feeds))
        for each, _ in shares:
            each.parts.popleft()
            each.running += 1
        self._running[batch] = shares
        self.taken += 1
        self._timer.start(batch, now, sum(part.work for _, part in shares))
        return batch

    def accept(self, answer: Answer, now: float) -> None:
        if shares := self._running.get(answer.batch):
            self._timer.finish(answer.batch, now)
            self._collect(shares, answer.outputs)
            for each, _ in self._running.pop(answer.batch):
                each.running -= 1

    def refuse(self, refusal: Refusal) -> None:
        self._timer.forget(refusal.batch)
        for each, part in self._running.pop(refusal.batch, ()):
            window = each.window
            for row in window.prepared.rows_of(part.segments).tolist():
                number = window.first + row - window.start
                each.answers.refuse(Reject(number, "", None, refusal.reason))
            each.running -= 1
            self.rows_done += part.work * each.rows_for_work
            if not window.tolerant:
                each.parts.clear()

    def isolate(self) -> Iterator[None]:
        """Try each part of the oldest feed alone, and then its halves, with a pause after each.

        If it was a later feed that the model refused, its turn will come.
        """
        oldest = next(iter(self._running.values()))
        self.put_back()
        for each, _ in oldest:
            if each.parts and not each.is_withdrawn:
                each.running += 1
                part = each.parts.popleft()
                try:
                    yield from self._bisect(each, part)
                except BaseException:
                    each.parts.appendleft(part)
                    raise
                finally:
                    each.running -= 1

    def put_back(self) -> None:
        """Have the rows of all running feeds wait again, ahead of the others."""
        while self._running:
            batch, shares = self._running.popitem()
            self._timer.forget(batch)
            for each, part in shares:
                each.running -= 1
                each.parts.appendleft(part)

    def withdraw(self, caller: Hashable = None) -> None:
        for each in self._open.pop(caller, ()):
            each.is_withdrawn = True
        for batch, shares in list(self._running.items()):
            if all(each.is_withdrawn for each, _ in shares):
                batch.is_withdrawn = True
                del self._running[batch]
                self._timer.forget(batch)

    def finished(self, caller: Hashable = None) -> Iterator[Answers]:
        """A window that is not tolerant comes unfinished, at its first rejected row."""
        while (own := self._open.get(caller)) and own[0].is_complete:
            first = own.popleft()
            if not own:
                del self._open[caller]
            self._explain(first)
            self._rows_finished += first.window.size
            self.rows_done = max(self.rows_done, self._rows_finished)
            yield first.answers

    def partial_results(self, caller: Hashable = None) -> PartialResults | None:
        """The rows of the caller's oldest window that have finished since the last call."""
        own = self._open.get(caller)
        return own[0].answers.partial_results() if own else None

    def oldest(self, caller: Hashable = None) -> Window | None:
        own = self._open.get(caller)
        return own[0].window if own else None

    def has_waiting(self, caller: Hashable = None) -> bool:
        return any(each.parts for each in self._open.get(caller, ()))

    def held_back(self, caller: Hashable = None) -> int:
        """How many of the caller's windows are complete, and have not been given back."""
        return sum(each.is_complete for each in self._open.get(caller, ()))

    def kept_bytes(self, caller: Hashable = None) -> int:
        return sum(each.kept_bytes for each in self._open.get(caller, ()))

    def running_for(self, batch: Minibatch | None = None) -> list[Hashable]:
        """The callers with rows in this minibatch, or in any that is running."""
        shares = [self._running.get(batch, [])] if batch else self._running.values()
        return list({each.caller: 0 for own in shares for each, _ in own if not each.is_withdrawn})

    def rows_in(self, batch: Minibatch | None = None) -> int:
        """The segments in this minibatch, or in all that are running."""
        shares = [self._running[batch]] if batch else self._running.values()
        return sum(len(part.segments) for own in shares for _, part in own)

    def _shorten(self, each: _Open) -> None:
        """If the next part would take too long, some of its rows are left for the one after."""
        part = each.parts[0]
        shares = min(math.ceil(part.work / self._timer.most_work), len(part.segments))
        if shares > 1:
            now, later = np.split(part.segments, [len(part.segments) // shares])
            first, rest = (each.window.part_of(x, self._limits) for x in (now, later))
            if first.size < part.size:  # A fixed batch would only be filled up again.
                each.parts[0] = rest
                each.parts.appendleft(first)

    def _bisect(self, each: _Open, whole: Part) -> Iterator[None]:
        window = each.window
        for part, result in self._refusals.bisect(window, whole):
            if isinstance(result, InputError):
                row = int(window.prepared.rows_of(part.segments)[0])
                each.unexplained.append((row, result.message))
                self.rows_done += part.work * each.rows_for_work
            else:
                self._collect([(each, part)], result)
            if self._refusals.can_explain:
                self._explain(each)
            is_hopeless = each.answers.has_refusals or len(each.unexplained) > _MOST_UNEXPLAINED
            if each.is_withdrawn or (is_hopeless and not window.tolerant):
                each.parts.clear()
                return
            yield

    def _collect(self, shares: Sequence[_Share], outputs: list[Any]) -> None:
        size, width = sum(part.size for _, part in shares), max(part.width for _, part in shares)
        results = zip(self._layout.results, outputs, strict=True)
        tensors = [result.by_rows(output, size) for result, output in results]
        start = 0
        for each, part in shares:
            if not each.is_withdrawn:
                each.answers.collect(part, [x[start : start + part.size] for x in tensors], width)
                self.rows_done += part.work * each.rows_for_work
            start += part.size
        if not self._refusals.can_explain:
            window = each.window
            self._refusals.take_example(window.cells, window.prepared.rows_of(part.segments)[0])

    def _explain(self, each: _Open) -> None:
        window = each.window
        for row, message in each.unexplained:
            number = window.first + row - window.start
            each.answers.refuse(self._refusals.explain(number, window.cells, row, message))
        each.unexplained.clear()
