"""Runs a task on a `Batcher`: reads its rows, keeps it fed, and sees to progress and tuning."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from shoal.batching.answers import Finished
from shoal.batching.batcher import Batcher
from shoal.batching.feed_timer import CAUTIOUS_WORK, FeedTimer
from shoal.batching.partial_results import PartialResults
from shoal.batching.refusals import Refusals
from shoal.batching.windows import Window
from shoal.errors import InputError, ShoalError
from shoal.job.options import Reporter
from shoal.job.setup import Setup
from shoal.job.tuning_budget import Throughput, tuning_budget
from shoal.tasks.feeder import Tensors
from shoal.tasks.task import Answer, Draft, Minibatch, Refusal

if TYPE_CHECKING:
    from shoal.runtime.model import Model

# The longest that a finished feed waits to be saved.
SAVE_SECONDS = 1.0
# Windows with nothing to feed would otherwise pile up behind one that is still running.
_MOST_IDLE_WINDOWS = 4
# So would long kept cells, a few windows of them for each of the engine's threads.
_MOST_KEPT_BYTES = 48 << 20


def new_batcher(setup: Setup) -> Batcher:
    names, batching = [result.output for result in setup.layout.results], setup.engine.batching

    def run_alone(feed: Tensors) -> list[Any]:
        waiting = iter([Minibatch(feed)])
        steps = setup.task.run(lambda: next(waiting, None), names)
        [answer] = (step for step in steps if not isinstance(step, list))
        if isinstance(answer, Refusal):
            raise InputError(answer.reason)
        return answer.outputs

    # Compiled kernels are chosen by the first feed, so it has to be of the usual size.
    timer = FeedTimer(batching.feeds_at_once, math.inf if batching.is_compiled else CAUTIOUS_WORK)
    refusals = Refusals(run_alone, setup.feeder, setup.feed_limits)
    return Batcher(setup.layout, setup.feed_limits, refusals, timer)


def steps(
    setup: Setup, batcher: Batcher, take: Callable[[], Minibatch | None]
) -> Generator[list[Draft] | None, None, None]:
    """Run the task until it is dry or a feed is refused, with a pause whenever rows advance."""
    taken = batcher.taken
    try:
        for step in setup.task.run(take, [result.output for result in setup.layout.results]):
            if isinstance(step, Answer):
                batcher.accept(step, time.monotonic())
            elif isinstance(step, Refusal):
                batcher.refuse(step)
            yield step if isinstance(step, list) else None
    except InputError:
        if batcher.running_for():
            yield from batcher.isolate()
        elif batcher.taken == taken:  # Otherwise the bad row may have been withdrawn.
            raise


class Stream:
    """Turns windows into finished ones, and now and then gives the finished rows of a slow one.

    The engine gets one unbroken run of feeds, so that no core waits at a window's end. Only
    tuning, a refused feed, very long kept cells or many rows with nothing to feed let it run dry.

    Progress counts from `skip` rows and `saved` more to about `total`. Without a `total` there is
    no telling whether tuning would pay, and there is none.
    """

    def __init__(
        self,
        setup: Setup,
        reporter: Reporter,
        *,
        total: int | None = None,
        skip: int = 0,
        saved: int = 0,
    ) -> None:
        self._setup, self._engine, self._batcher = setup, setup.engine, new_batcher(setup)
        self._batcher.rows_done = saved
        self._reporter, self._skip, self._total = reporter, skip, total or 0
        self._gauge = Throughput()
        self._budget: float | None = 0.0 if total is None else None
        self._samples: list[Tensors] = []

    def run(self, windows: Iterator[Window]) -> Generator[Finished | PartialResults, None, None]:
        """Windows finish in the order given. Whatever an earlier run left is forgotten."""
        batcher, self._windows = self._batcher, windows
        self._exhausted = False
        self._unreadable: ShoalError | None = None
        self._saved_at = time.monotonic()
        batcher.withdraw()
        self._show_progress()
        while batcher.oldest() or not self._exhausted:
            for _ in steps(self._setup, batcher, self._take):
                self._note_result()
                yield from self._due()
            yield from self._due()
            if self._samples:
                samples, self._samples = self._samples, []
                tune(self._engine, samples, self._budget or 0.0, self._reporter.note)
        if self._unreadable:
            raise self._unreadable

    def _take(self) -> Minibatch | None:
        batcher = self._batcher
        if self._samples:
            return None
        while not batcher.has_waiting() and not self._exhausted:
            if batcher.held_back() >= _MOST_IDLE_WINDOWS or batcher.kept_bytes() > _MOST_KEPT_BYTES:
                break
            self._read()
        return batcher.take(time.monotonic())

    def _read(self) -> None:
        try:
            window = next(self._windows, None)
        except ShoalError as error:  # The rows before it are finished and saved first.
            window, self._unreadable = None, error
        if window is None:
            self._exhausted = True
        else:
            self._batcher.add(window)

    def _due(self) -> Iterator[Finished | PartialResults]:
        while self._engine.report.notes:
            self._reporter.note(self._engine.report.notes.pop(0))
        for answers in self._batcher.finished():
            self._show_progress()
            finished = answers.finished()
            self._setup.task.count_finished(finished.columns)
            yield finished
            self._saved_at = time.monotonic()
        is_due = time.monotonic() - self._saved_at >= SAVE_SECONDS
        if is_due and (rows := self._batcher.partial_results()):
            yield rows
            self._saved_at = time.monotonic()

    @property
    def _done(self) -> float:
        return self._skip + self._batcher.rows_done

    def _show_progress(self) -> None:
        estimate = 0 if self._exhausted else self._total
        self._total = max(estimate, self._skip + self._batcher.rows_added)
        self._reporter.advance(min(self._done, self._total), self._total)

    def _note_result(self) -> None:
        """Show the progress, and decide on tuning once the rate is known."""
        self._show_progress()
        if self._budget is not None:
            return
        gauge = self._gauge
        gauge.note_result(time.monotonic(), self._done)
        self._budget = tuning_budget(gauge.seconds, gauge.done, self._total - self._done)
        if self._budget and not self._exhausted and (window := self._batcher.oldest()):
            samples = window.samples()
            if not all(map(self._engine.is_tuned, samples)):
                self._samples = samples


def tune(
    engine: Model, samples: Sequence[Tensors], budget: float, note: Callable[[str], None]
) -> None:
    note(f"tuning for {budget:.0f} s, which a job of this length repays")
    try:
        engine.tune(samples, budget)
    except ShoalError as error:
        note(f"going on untuned: {error.message}")
