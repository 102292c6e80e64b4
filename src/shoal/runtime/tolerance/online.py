"""Chooses the arithmetic on a stream's first feeds, and again whenever its data drifts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from shoal.base.memory import release_freed
from shoal.errors import InputError
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.execution.execution import Execution
from shoal.runtime.model import RunReport
from shoal.runtime.tolerance.monitor import DriftMonitor
from shoal.runtime.tolerance.tolerance import Tolerance

_FIRST_SECONDS = 20.0
_FIRST_FEEDS = 8


class OnlineCalibration:
    def __init__(self, tolerance: Tolerance, report: RunReport) -> None:
        self._tolerance, self._report = tolerance, report
        # The feeds that the arithmetic was chosen on.
        self._samples: list[Feed] = []
        self.has_started = False

    def run(
        self,
        feeds: Iterator[Feed],
        side_by_side: Callable[..., Iterator[Any]],
        run_alone: Callable[[Execution, Feed], list[Any]],
    ) -> Iterator[list[Any]]:
        """The results of `side_by_side`, which takes the feeds and perhaps the monitor's task."""
        tolerance, report, self.has_started = self._tolerance, self._report, True
        if tolerance.precision is None and (first := list(islice(feeds, _FIRST_FEEDS))):
            self._choose(first)
            feeds = chain(first, feeds)
        report.error_seen = report.error_seen or 0.0
        if not tolerance.is_narrowed:
            yield from side_by_side(feeds)
            return
        run_exactly = partial(run_alone, tolerance.exact.loaded)
        monitor = DriftMonitor(tolerance.bound, tolerance.runner.plan, run_exactly, self._tighten)
        for results in monitor.over(partial(side_by_side, feeds)):
            report.error_seen = max(report.error_seen, monitor.error_seen)
            report.rows_redone += getattr(results, "redone", 0)
            yield results

    def _choose(self, feeds: list[Feed]) -> None:
        with suppress(InputError):  # The bad feed will raise again in its turn.
            self._tolerance.choose(feeds, time.monotonic() + _FIRST_SECONDS)
            self._samples = feeds
            self._report.notes.append(f"within the tolerance: {self._tolerance.summary()}")
            release_freed()

    def _tighten(self, feeds: Sequence[Feed], reason: str, has_erred: bool) -> None:
        # The earlier kind of rows may well come back.
        self._samples = [*feeds, *self._samples][: 2 * _FIRST_FEEDS]
        self._tolerance.tighten(feeds if has_erred else self._samples, has_erred=has_erred)
        self._report.notes.append(
            f"the data has drifted: {reason}, and the rest get {self._tolerance.summary()}"
        )
