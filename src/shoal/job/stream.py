"""Keeps the engine fed across windows, and gives their results back in order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shoal.data.arrays import Piece, from_pieces
from shoal.data.feeder import Tensors
from shoal.errors import ShoalError
from shoal.job.options import Reporter
from shoal.job.payback import tuning_budget
from shoal.job.results import Result
from shoal.job.windows import Window

if TYPE_CHECKING:
    from shoal.engine import Engine

# Windows with nothing to feed would otherwise pile up behind one that is still running.
_MOST_IDLE_WINDOWS = 4


class _Open:
    """A window that has not been written yet."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.work = sum(part.work for part in window.parts)
        self.fed = 0
        self.finished: list[list[list[Piece]]] = []


class Stream:
    """Iterates over each window's columns, kept ones first.

    The engine gets one unbroken run of feeds, so that no core waits at a window's end. Only
    tuning, or a long stretch of rows with nothing to feed, lets it run dry.
    """

    def __init__(
        self,
        engine: Engine,
        windows: Iterator[Window],
        results: Sequence[Result],
        total: int,
        reporter: Reporter,
    ) -> None:
        self._engine = engine
        self._windows = windows
        self._results = results
        self._total = total
        self._reporter = reporter
        self._open: deque[_Open] = deque()
        self._exhausted = False
        self._done = 0.0
        self._first_result: tuple[float, float] | None = None
        self._budget: float | None = None
        self._samples: list[Tensors] = []

    def __iter__(self) -> Iterator[list[pa.Array]]:
        names = [result.output for result in self._results]
        while not self._exhausted:
            for outputs in self._engine.run_batches(self._feeds(), names):
                # Windows with nothing to feed may be ahead of the one that this belongs to.
                yield from self._complete_windows()
                self._accept(outputs)
            yield from self._complete_windows()
            if self._samples:
                self._tune()

    def _feeds(self) -> Iterator[Tensors]:
        idle = 0
        while not self._samples and idle < _MOST_IDLE_WINDOWS:
            last = self._open[-1] if self._open else None
            if last and last.fed < len(last.window.parts):
                last.fed += 1
                yield last.window.feed(last.window.parts[last.fed - 1])
            elif window := next(self._windows, None):
                self._open.append(_Open(window))
                idle = 0 if window.parts else idle + 1
            else:
                self._exhausted = True
                return

    def _accept(self, outputs: list[Any]) -> None:
        first = self._open[0]
        part = first.window.parts[len(first.finished)]
        first.finished.append(
            [
                first.window.pieces(part, result, tensor)
                for result, tensor in zip(self._results, outputs, strict=True)
            ]
        )
        self._advance(first.window.size * part.work / first.work)
        if self._budget is None:
            self._consider_tuning(first.window)

    def _complete_windows(self) -> Iterator[list[pa.Array]]:
        while self._open and len(self._open[0].finished) == len(self._open[0].window.parts):
            first = self._open.popleft()
            window = first.window
            if not window.parts:
                self._advance(window.size)
            columns = [
                from_pieces(
                    [piece for part in first.finished for piece in part[i]],
                    window.size,
                    r.dtype,
                    len(r.sizes),
                )
                for i, r in enumerate(self._results)
            ]
            first.finished.clear()
            yield [*window.kept, *columns]

    def _advance(self, rows: float) -> None:
        self._done += rows
        self._reporter.advance(min(self._done, self._total), self._total)

    def _consider_tuning(self, window: Window) -> None:
        # The first result may have waited for compilation, so the rate is measured from it.
        now = time.monotonic()
        start, done_then = self._first_result = self._first_result or (now, self._done)
        self._budget = tuning_budget(now - start, self._done - done_then, self._total - self._done)
        if self._budget and not self._exhausted:
            samples = window.samples()
            if not all(map(self._engine.is_tuned, samples)):
                self._samples = samples

    def _tune(self) -> None:
        samples, self._samples = self._samples, []
        assert self._budget
        self._reporter.note(f"tuning for {self._budget:.0f} s, which a job of this length repays")
        try:
            self._engine.tune(samples, self._budget)
        except ShoalError as error:
            self._reporter.note(f"going on untuned: {error.message}")
