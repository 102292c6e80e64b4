"""Keeps feeds short in time, since a job that is stopped loses those that are running."""

import math
from collections.abc import Hashable

FEED_SECONDS = 1.0
# In tokens, for a model that has not been timed yet.
CAUTIOUS_WORK = 128


class FeedTimer:
    """`most_work` is what a feed may hold."""

    def __init__(self, threads: int, most_work: float = math.inf) -> None:
        self.most_work = most_work
        self._threads = threads
        self._running: dict[Hashable, tuple[float, int, float]] = {}

    def start(self, feed: Hashable, now: float, work: int) -> None:
        # A feed first waits for those ahead of it, which is not its own time.
        turns = max(1, (len(self._running) + 1) / self._threads)
        self._running[feed] = now, work, turns

    def finish(self, feed: Hashable, now: float) -> None:
        start, work, turns = self._running.pop(feed)
        seconds = max((now - start) / turns, 1e-9)
        fitting = 0.8 * work * FEED_SECONDS / seconds
        # A small feed's time is mostly overhead, so only a feed that was slow lowers the limit.
        self.most_work = fitting if seconds > FEED_SECONDS else max(self.most_work, fitting)

    def forget(self, feed: Hashable) -> None:
        self._running.pop(feed, None)
