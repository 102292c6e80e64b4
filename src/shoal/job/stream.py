"""Keeps the engine fed across windows, and gives their results back in order."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shoal.data.arrays import Piece, from_pieces
from shoal.data.feeder import Reject, Tensors
from shoal.errors import InputError, ShoalError
from shoal.job.early import Early, merged
from shoal.job.options import Reporter
from shoal.job.pace import CAUTIOUS_WORK, Pace
from shoal.job.payback import tuning_budget
from shoal.job.refusals import Cells, Recording, Refusals
from shoal.job.results import Result
from shoal.job.windows import Part, Window

if TYPE_CHECKING:
    from shoal.engine import Engine

# The longest that a finished feed waits to be saved.
SAVE_SECONDS = 1.0
# Windows with nothing to feed would otherwise pile up behind one that is still running.
_MOST_IDLE_WINDOWS = 4
# A job that stops at a refused row looks this far for a row to compare it with.
_MOST_UNEXPLAINED = 200


@dataclass(frozen=True)
class Finished:
    """A window's columns, kept ones first, and its rejected rows in order."""

    columns: list[pa.Array]
    rejects: list[Reject]


class _Open:
    """A window that has not been written yet. `fed` of its remaining `parts` are running."""

    def __init__(self, window: Window, first: int, cells: Cells, results: int) -> None:
        self.window = window
        self.first = first
        self.cells = cells
        self.parts = deque(window.parts)
        self.fed = 0
        self.rows_for_work = window.size / max(1, sum(part.work for part in window.parts))
        self.pieces: list[list[Piece]] = [[] for _ in range(results)]
        self.early: list[Early] = []
        self.refused: list[Reject] = []
        self.unexplained: list[tuple[int, str]] = []
        self.saved_pieces = self.saved_refused = 0


class Stream:
    """Iterates over finished windows, and now and then over the early rows of a slow one.

    The engine gets one unbroken run of feeds, so that no core waits at a window's end. Only
    tuning, a refused feed or a long stretch of rows with nothing to feed lets it run dry.

    The `windows` start after `skip` rows, and are prepared by `feeder` only as they are taken.
    Unless `tolerant`, a window with a rejected row is given up, and comes unfinished.
    """

    def __init__(
        self,
        engine: Engine,
        feeder: Recording,
        results: Sequence[Result],
        windows: Iterator[Window],
        reporter: Reporter,
        *,
        total: int,
        skip: int,
        early: Sequence[Early],
        tolerant: bool,
    ) -> None:
        # How many of the rows that were run here have a NaN among their results.
        self.nan_rows = 0
        self._engine = engine
        self._feeder = feeder
        self._results = results
        self._names = [result.output for result in results]
        self._refusals = Refusals(engine, feeder.feeder, self._names)
        # Compiled kernels are chosen by the first feed, so it has to be of the usual size.
        self._pace = Pace(engine.threads, math.inf if engine.plan.regions else CAUTIOUS_WORK)
        self._windows = windows
        self._reporter = reporter
        self._total = total
        self._read = skip
        self._early = early
        self._tolerant = tolerant
        self._open: deque[_Open] = deque()
        self._exhausted = False
        self._unreadable: ShoalError | None = None
        self._done = float(skip + sum((each.rows > skip).sum() for each in early))
        self._saved_at = time.monotonic()
        self._first_result: tuple[float, float] | None = None
        self._budget: float | None = None
        self._samples: list[Tensors] = []

    def __iter__(self) -> Generator[Finished | Early, None, None]:
        self._advance(0)
        while self._open or not self._exhausted:
            try:
                for outputs in self._engine.run_batches(self._feeds(), self._names):
                    self._pace.finish(time.monotonic())
                    # Windows with nothing to feed may be ahead of the one that this belongs to.
                    yield from self._due()
                    self._open[0].fed -= 1
                    self._accept(self._open[0].parts.popleft(), outputs)
                    yield from self._due()
            except InputError:
                yield from self._due()
                if not self._open:
                    raise
                yield from self._run_in_halves()
            yield from self._due()
            if self._samples:
                self._tune()
        if self._unreadable:
            raise self._unreadable

    def _feeds(self) -> Iterator[Tensors]:
        idle = 0
        while not self._samples and idle < _MOST_IDLE_WINDOWS:
            if waiting := next((each for each in self._open if each.fed < len(each.parts)), None):
                part = self._next_part(waiting)
                feed = waiting.window.feed(part)
                self._pace.start(time.monotonic(), part.work)
                yield feed
            elif self._open_next():
                idle = 0 if self._open[-1].parts else idle + 1
            else:
                return

    def _next_part(self, each: _Open) -> Part:
        """If the part would take too long, some of its rows are left for the next feed."""
        part = each.parts[each.fed]
        shares = min(math.ceil(part.work / self._pace.most_work), len(part.rows))
        if shares > 1:
            now, later = np.split(part.rows, [len(part.rows) // shares])
            first, rest = self._refusals.only(part, now), self._refusals.only(part, later)
            if first.size < part.size:  # A fixed batch would only be filled up again.
                each.parts[each.fed] = part = first
                each.parts.insert(each.fed + 1, rest)
        each.fed += 1
        return part

    def _open_next(self) -> bool:
        try:
            window = next(self._windows, None)
        except ShoalError as error:  # The rows before it are finished and saved first.
            window, self._unreadable = None, error
        if window is None:
            self._exhausted = True
            return False
        new = _Open(window, self._read + 1, self._feeder.cells, len(self._results))
        self._read += window.size
        self._open.append(new)
        if window.rejects and not self._tolerant:
            new.parts.clear()
        if self._early:
            self._leave_out_early(new)
        return True

    def _leave_out_early(self, new: _Open) -> None:
        size = new.window.size
        wanted = np.ones(size, bool)
        for each in self._early:
            if len(own := each.within(new.first, size)):
                wanted[each.rows[own] - new.first] = False
                new.early.append(each)
        self._early = [each for each in self._early if each.rows.max() > self._read]
        left = ((part, part.rows[wanted[part.rows]]) for part in new.parts)
        new.parts = deque(self._refusals.only(part, rows) for part, rows in left if len(rows))
        new.rows_for_work = int(wanted.sum()) / max(1, sum(part.work for part in new.parts))

    def _accept(self, part: Part, outputs: list[Any]) -> None:
        first = self._open[0]
        with_nan: set[int] = set()
        for result, tensor, pieces in zip(self._results, outputs, first.pieces, strict=True):
            for rows, values in first.window.pieces(part, result, tensor):
                pieces.append((rows, values))
                if values.dtype.kind == "f" and (is_nan := np.isnan(values)).any():
                    with_nan.update(rows[is_nan.reshape(len(rows), -1).any(axis=1)].tolist())
        self.nan_rows += len(with_nan)
        if not self._refusals.has_example:
            self._refusals.take_example(first.cells, first.window.start + int(part.rows[0]))
        self._advance(part.work * first.rows_for_work)
        if self._budget is None:
            self._consider_tuning(first.window)

    def _run_in_halves(self) -> Iterator[Early]:
        """Run the oldest feed alone. If a later one was refused, its turn will come."""
        for each in self._open:
            each.fed = 0
        self._pace.forget_running()
        first = self._open[0]
        for part, result in self._refusals.bisect(first.window, first.parts.popleft(), first.cells):
            if isinstance(result, InputError):
                first.unexplained.append((int(part.rows[0]), result.message))
                self._advance(part.work * first.rows_for_work)
            else:
                self._accept(part, result)
            if self._refusals.can_explain:
                self._explain(first)
            if not self._tolerant and (first.refused or len(first.unexplained) > _MOST_UNEXPLAINED):
                first.parts.clear()
                return
            yield from self._early_rows(first)

    def _explain(self, each: _Open) -> None:
        for row, message in each.unexplained:
            at = each.window.start + row
            each.refused.append(self._refusals.explain(each.first + row, each.cells, at, message))
        each.unexplained.clear()

    def _due(self) -> Iterator[Finished | Early]:
        while self._open and not self._open[0].parts:
            first = self._open.popleft()
            size = first.window.size
            columns = self._columns(first.pieces, size)
            first.pieces.clear()
            self._explain(first)
            rejects = [*first.window.rejects, *first.refused]
            if first.early:
                columns = merged(columns, first.first, first.early)
                rows = range(first.first, first.first + size)
                rejects += [r for each in first.early for r in each.rejects if r.row in rows]
            self._advance(0, least=first.first + size - 1)
            yield Finished(
                [*first.window.kept, *columns], sorted(rejects, key=lambda each: each.row)
            )
            self._saved_at = time.monotonic()
        if self._open:
            yield from self._early_rows(self._open[0])

    def _early_rows(self, first: _Open) -> Iterator[Early]:
        if time.monotonic() - self._saved_at < SAVE_SECONDS:
            return
        # Every result has a piece for the same rows.
        fresh = [pieces[first.saved_pieces :] for pieces in first.pieces]
        refused = first.refused[first.saved_refused :]
        if not fresh[0] and not refused:
            return
        first.saved_pieces, first.saved_refused = len(first.pieces[0]), len(first.refused)
        numbers = [rows + first.first for rows, _ in fresh[0]]
        rows = np.concatenate([*numbers, np.array([each.row for each in refused], np.int64)])
        places = np.split(np.arange(len(rows)), np.cumsum(list(map(len, numbers)), dtype=np.intp))
        packed = [[(at, x) for at, (_, x) in zip(places, each, strict=False)] for each in fresh]
        yield Early(rows, self._columns(packed, len(rows)), refused)
        self._saved_at = time.monotonic()

    def _columns(self, pieces: Sequence[Sequence[Piece]], size: int) -> list[pa.Array]:
        return [
            from_pieces(own, size, result.dtype, len(result.sizes))
            for own, result in zip(pieces, self._results, strict=True)
        ]

    def _advance(self, rows: float, least: int = 0) -> None:
        self._done = max(self._done + rows, least)
        # The total may be an estimate.
        self._total = max(self._total * (not self._exhausted), self._read)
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
