"""Keeps a job within its tolerance, by computing a few of its rows exactly as well.

Results are held back until a check on the newest of them has passed. So when the data drifts, the
rows that came since the last good check are still here to be computed again. Rare rows are not
found this way, but by their doubts, which these checks keep honest.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shoal.errors import InputError
from shoal.ir.regions import Plan
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.tolerance.precision import rows_of, worst_error
from shoal.runtime.tolerance.tolerance import Results, rows_in

# Of the rows, and of the feeds where a feed's rows cannot be run apart.
_SHARE_CHECKED = 0.02
# Of the tolerance. Past this, some of the rows that were not checked are likely to be past all.
_ALARM = 0.85
_MOST_HELD_SECONDS = 1.0
_MOST_HELD_BYTES = 32 << 20
# Choosing again pays once this many feeds' worth of rows, and this share of all, have been redone.
_PATIENCE, _MOST_REDONE = 8, 0.05

Run = Callable[[Feed], list[Any]]


class OffPlan(list[Any]):
    """Results that did not come from the plan, and so say nothing about its arithmetic."""


@dataclass
class Monitored:
    """A feed on its way. `checks` of its rows are to be computed exactly too."""

    feed: Feed
    number: int
    checks: int
    generation: int
    results: list[Any]
    error: float | None = None


Task = Callable[[Run, Feed], Callable[[], Monitored]]


class DriftMonitor:
    """`tighten` is given feeds that the choices do not suit, why, and whether a result was off."""

    def __init__(
        self,
        tolerance: float,
        plan: Plan,
        run_exactly: Run,
        tighten: Callable[[Sequence[Feed], str, bool], None],
    ) -> None:
        self._tolerance, self._run_exactly, self._tighten = tolerance, run_exactly, tighten
        self._plan, self._most_doubt = plan, 0.0
        # The feeds' worth of rows redone since a feed of some number, and the last with any.
        self._wasted, self._counted_from, self._admitted = 0.0, 0, 0
        self._doubted, self._patience = deque[Feed](maxlen=_PATIENCE // 2), _PATIENCE
        self._held: list[Monitored] = []
        # Choices are numbered, since feeds that started under the last ones may still be running.
        self._generation = 0
        self._credit, self._checked_at, self._unchecked_bytes = 1.0, time.monotonic(), 0
        self.error_seen = 0.0

    def over(self, side_by_side: Callable[[Task], Iterator[Monitored]]) -> Iterator[list[Any]]:
        """The results of feeds that `side_by_side` runs through the task that it is given."""
        try:
            for item in side_by_side(lambda run, feed: partial(self._run, self._admit(feed), run)):
                yield from self._settle(item)
        except InputError:  # The feeds before the bad one are good.
            yield from self._flush()
            raise
        yield from self._flush()

    def _admit(self, feed: Feed) -> Monitored:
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
        self._admitted += 1
        return Monitored(feed, self._admitted - 1, checks, self._generation, [])

    def _run(self, item: Monitored, run: Run) -> Monitored:
        """Any thread may call this."""
        item.results = run(item.feed)
        # The row most likely to be the job's worst is always among those checked.
        if isinstance(item.results, Results):
            doubt = item.results.doubts.max(initial=0)
            if doubt > self._most_doubt:
                self._most_doubt, item.checks = doubt, max(1, item.checks)
        if item.checks:
            item.error = self._error(item)
        return item

    def _settle(self, item: Monitored) -> Iterator[list[Any]]:
        """Take the feeds in order, and give whatever results are now sure."""
        if item.generation < self._generation:
            yield self._redone(item.feed)
            return
        self._held.append(item)
        if item.error is None:
            return
        held, self._held = self._held, []
        error = item.error
        if not self._is_narrowed(item):
            item = next((x for x in reversed(held) if self._is_narrowed(x)), item)
            item.checks = max(1, item.checks)
            error = self._error(item)
        if error <= _ALARM * self._tolerance:
            self.error_seen = max(self.error_seen, error)
            yield from (each.results for each in held)
            for each in held:
                self._count_doubted(each)
            return
        self._generation += 1
        reason = (
            f"a row's error reached {error:.1e}. The rows since the last check are redone exactly"
        )
        self._tighten([item.feed], reason, True)
        self._most_doubt = 0.0
        yield from (self._redone(each.feed) for each in held)

    def _is_narrowed(self, item: Monitored) -> bool:
        if isinstance(item.results, Results):
            return bool(item.results.doubts.size)
        return not isinstance(item.results, OffPlan)

    def _redone(self, feed: Feed) -> Results:
        results = Results(self._run_exactly(feed))
        results.redone = rows_in(self._plan, feed)
        return results

    def _count_doubted(self, item: Monitored) -> None:
        """Choose again once doubtful rows are no longer rare, and wait longer each time."""
        if item.number < self._counted_from or not (redone := getattr(item.results, "redone", 0)):
            return
        self._doubted.append(item.feed)
        self._wasted += redone / rows_in(self._plan, item.feed)
        if self._wasted < self._patience:
            return
        share = self._wasted / (item.number + 1 - self._counted_from)
        self._wasted, self._counted_from = 0.0, self._admitted
        if share > _MOST_REDONE:
            reason = f"{share:.0%} of the latest rows were doubtful. They were redone exactly"
            self._tighten(list(self._doubted), reason, False)
            self._patience, self._most_doubt = 2 * self._patience, 0.0

    def _flush(self) -> Iterator[list[Any]]:
        if self._held:
            newest = self._held.pop()
            newest.checks = 1
            newest.error = self._error(newest)
            yield from self._settle(newest)

    def _rows(self, feed: Feed) -> int:
        return rows_in(self._plan, feed) if self._plan.rows_independent else 1

    def _error(self, item: Monitored) -> float:
        if not self._is_narrowed(item):
            return 0.0
        if item.checks == self._rows(item.feed):
            return worst_error(item.results, self._run_exactly(item.feed))
        rows = self._sample(item)
        feed = rows_of(self._plan, item.feed, rows)
        return worst_error([x[rows] for x in item.results], self._run_exactly(feed), item.results)

    def _sample(self, item: Monitored) -> list[int]:
        """Rows at even steps up to the last, and the likeliest to be off."""
        total, count = self._rows(item.feed), item.checks
        rows = {total - 1 - i * total // count for i in range(count)}
        if isinstance(item.results, Results):
            return sorted(rows | {int(item.results.doubts.argmax())})
        for x in (item.feed[tensor.name] for tensor in self._plan.inputs):
            if x.dtype.kind == "f" and x.size and count > 1:
                rows.add(int(np.abs(x).argmax()) * total // x.size)
        return sorted(rows)
