"""Keeps a job within its tolerance, by computing a few of its rows exactly as well.

Results are held back until a check on the newest of them has passed. So when the data drifts, the
rows that came since the last good check are still here to be computed again.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shoal.engine.feeds import Feed
from shoal.engine.precision import worst_error
from shoal.errors import InputError

# Of the rows, and of the feeds where a feed's rows cannot be run apart.
_SHARE_CHECKED = 0.02
# Of the tolerance. Past this, some of the rows that were not checked are likely to be past all.
_ALARM = 0.85
_MOST_HELD_SECONDS = 1.0
_MOST_HELD_BYTES = 32 << 20

Run = Callable[[Feed], list[Any]]


class OffPlan(list[Any]):
    """Results that did not come from the plan, and so say nothing about its arithmetic."""


@dataclass
class Watched:
    """A feed on its way. `checks` of its rows are to be computed exactly too."""

    feed: Feed
    checks: int
    generation: int
    results: list[Any]
    error: float | None = None


Task = Callable[[Feed, Run], Callable[[], Watched]]


class Watch:
    """`tighten` is given a feed that was near or past the tolerance, and its error."""

    def __init__(
        self,
        tolerance: float,
        run_exactly: Run,
        tighten: Callable[[Feed, float], None],
        batch_inputs: list[str],
    ) -> None:
        """`batch_inputs` are those whose rows may be run apart; none if the rows may mix."""
        self._tolerance, self._run_exactly, self._tighten = tolerance, run_exactly, tighten
        self._batch_inputs = batch_inputs
        self._held: list[Watched] = []
        # Choices are numbered, since feeds that started under the last ones may still be running.
        self._generation = 0
        self._credit, self._checked_at, self._unchecked_bytes = 1.0, time.monotonic(), 0
        self.error_seen = 0.0

    def over(self, side_by_side: Callable[[Task], Iterator[Watched]]) -> Iterator[list[Any]]:
        """The results of feeds that `side_by_side` runs through the task that it is given."""
        try:
            for item in side_by_side(lambda feed, run: partial(self._run, self._admit(feed), run)):
                yield from self._settle(item)
        except InputError:  # The feeds before the bad one are good.
            yield from self._flush()
            raise
        yield from self._flush()

    def _admit(self, feed: Feed) -> Watched:
        self._credit += _SHARE_CHECKED * self._rows(feed)
        self._unchecked_bytes += sum(getattr(x, "nbytes", 0) for x in feed.values())
        is_overdue = (
            time.monotonic() - self._checked_at > _MOST_HELD_SECONDS
            or self._unchecked_bytes > _MOST_HELD_BYTES
        )
        checks = min(self._rows(feed), max(int(self._credit), is_overdue))
        if checks:
            self._credit = max(0.0, self._credit - checks)
            self._checked_at, self._unchecked_bytes = time.monotonic(), 0
        return Watched(feed, checks, self._generation, [])

    def _run(self, item: Watched, run: Run) -> Watched:
        """Any thread may call this."""
        item.results = run(item.feed)
        if item.checks:
            item.error = self._error(item)
        return item

    def _settle(self, item: Watched) -> Iterator[list[Any]]:
        """Take the feeds in order, and give whatever results are now sure."""
        if item.generation < self._generation:
            yield self._run_exactly(item.feed)
            return
        self._held.append(item)
        if item.error is None:
            return
        held, self._held = self._held, []
        error = item.error
        if isinstance(item.results, OffPlan):
            item = next((x for x in reversed(held) if not isinstance(x.results, OffPlan)), item)
            item.checks = max(1, item.checks)
            error = self._error(item)
        if error <= _ALARM * self._tolerance:
            self.error_seen = max(self.error_seen, error)
            yield from (each.results for each in held)
            return
        self._generation += 1
        self._tighten(item.feed, error)
        yield from (self._run_exactly(each.feed) for each in held)

    def _flush(self) -> Iterator[list[Any]]:
        if self._held:
            newest = self._held.pop()
            newest.checks = 1
            newest.error = self._error(newest)
            yield from self._settle(newest)

    def _rows(self, feed: Feed) -> int:
        return len(feed[self._batch_inputs[0]]) if self._batch_inputs else 1

    def _error(self, item: Watched) -> float:
        if item.checks == self._rows(item.feed):
            return worst_error(item.results, self._run_exactly(item.feed))
        rows = self._sample(item.feed, item.checks)
        feed = {**item.feed, **{name: item.feed[name][rows] for name in self._batch_inputs}}
        return worst_error([x[rows] for x in item.results], self._run_exactly(feed), item.results)

    def _sample(self, feed: Feed, count: int) -> list[int]:
        """Rows at even steps up to the last, and that with the largest value of each input."""
        total = self._rows(feed)
        rows = {total - 1 - i * total // count for i in range(count)}
        for x in (feed[name] for name in self._batch_inputs):
            if x.dtype.kind == "f" and x.size and count > 1:
                rows.add(int(np.abs(x).argmax()) * total // x.size)
        return sorted(rows)
