"""Keeps feeds short in time, since a job that is stopped loses those that are running.

Yet they must be long enough to outweigh their handling.
"""

import math
from collections import deque
from dataclasses import replace

from shoal.data.feeder import reads_images
from shoal.data.text_feeder import TextFeeder
from shoal.job.batching import Batching
from shoal.job.setup import Setup

FEED_SECONDS = 1.0
# In tokens, for a model that has not been timed yet.
CAUTIOUS_WORK = 128
# With fewer bytes of weights, a usual feed of numbers is computed sooner than it is handled.
_LIGHT_BYTES = 256 << 10
# Choices that were tuned on the usual feeds still serve these.
_LIGHT_GROWTH = 4


def filling(setup: Setup) -> Batching:
    """The set-up's batching, with larger feeds for a small compiled network."""
    engine, feeder, batching = setup.engine, setup.feeder, setup.batching
    if not engine.rows_independent or feeder.classical or batching.trims:
        return batching
    if isinstance(feeder, TextFeeder) or reads_images(feeder):
        return batching
    from shoal.plan.dims import evaluate
    from shoal.plan.steps import CompiledRegion

    regions = (each for each in engine.plan.regions if isinstance(each, CompiledRegion))
    weights = (each for region in regions for each in region.buffers if each.kind == "constant")
    is_light = sum(evaluate(each.bytes, {}) for each in weights) < _LIGHT_BYTES
    return replace(batching, tokens=batching.tokens * _LIGHT_GROWTH) if is_light else batching


class Pace:
    """`most_work` is what a feed may hold. Feeds finish in the order in which they start."""

    def __init__(self, threads: int, most_work: float = math.inf) -> None:
        self.most_work = most_work
        self._threads = threads
        self._running: deque[tuple[float, int, float]] = deque()

    def start(self, now: float, work: int) -> None:
        # A feed first waits for those ahead of it, which is not its own time.
        turns = max(1, (len(self._running) + 1) / self._threads)
        self._running.append((now, work, turns))

    def finish(self, now: float) -> None:
        start, work, turns = self._running.popleft()
        seconds = max((now - start) / turns, 1e-9)
        fitting = 0.8 * work * FEED_SECONDS / seconds
        # A small feed's time is mostly overhead, so only a feed that was slow lowers the limit.
        self.most_work = fitting if seconds > FEED_SECONDS else max(self.most_work, fitting)

    def forget_running(self) -> None:
        self._running.clear()
