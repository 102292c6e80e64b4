"""Lets calls from many threads share one task's minibatches.

There is no thread of its own. Whichever caller finds the task idle leads: it runs the task for
everybody until there is news for itself, and then leaves it, in mid-run, to the next. So a lone
call is never handed to another thread. Only the leader touches the batcher or the feeder.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from shoal.batching.answers import Answers
from shoal.batching.windows import Window
from shoal.job.setup import Setup
from shoal.job.stream import new_batcher, steps
from shoal.pipeline.turns import Turns
from shoal.tasks.task import Draft, Minibatch

T = TypeVar("T")
# Gives a call's windows, for all its rows but the first so many.
ReadWindows = Callable[[int], Iterator[Window]]


@dataclass(eq=False)
class _Call:
    """`windows` is None once all have been read. The last of its `news` is None or an error."""

    read: ReadWindows
    windows: Iterator[Window] | None
    is_wanted: Callable[[], bool]
    news: deque[Answers | Draft | Exception | None] = field(default_factory=deque)
    rows_answered: int = 0
    is_withdrawn: bool = False


class LiveQueue:
    """The task runs while it has the `turn`, which it gives up after a feed if another waits.

    `watch` is told how many rows each pass of the model had, or each step of a decoding loop.
    """

    def __init__(self, setup: Setup, turn: Turns) -> None:
        self._setup, self._turn, self._batcher = setup, turn, new_batcher(setup)
        self._changed = threading.Condition(threading.Lock())
        self.watch: Callable[[int], None] | None = None
        self._is_led = False
        self._calls: dict[_Call, None] = {}
        self._steps: Generator[list[Draft] | None, None, None] | None = None

    def follow(
        self, read: ReadWindows, is_wanted: Callable[[], bool] = lambda: True
    ) -> Generator[Answers | Draft, None, None]:
        """The answers for each window in order, and any drafts. Closing it withdraws the rest.

        Another thread cannot close it, but can end it after any step, through `is_wanted`.
        """
        call = _Call(read, read(0), is_wanted)
        self._calls[call] = None
        try:
            while (item := self._next(call)) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            if call in self._calls:
                self._withdraw(call)

    def if_idle(self, work: Callable[[], T]) -> T | None:
        """Do this as the leader, unless there are other calls. Those that come wait for it."""
        with self._changed:
            if self._is_led or self._calls:
                return None
            self._is_led = True
        try:
            with self._turn:
                return work()
        finally:
            self._resign()

    def _next(self, call: _Call) -> Answers | Draft | Exception | None:
        with self._changed:
            while self._is_led and not call.news:
                self._changed.wait()
            if call.news:
                return call.news.popleft()
            self._is_led = True
        try:
            while not call.news:
                self._step()
        finally:
            self._resign()
        return call.news.popleft()

    def _withdraw(self, call: _Call) -> None:
        with self._changed:
            call.is_withdrawn = True
            if self._is_led:  # The leader will see to it.
                return
            self._is_led = True
        self._resign()

    def _resign(self) -> None:
        try:
            if self._calls:
                self._deliver()
            if self._steps and not self._calls:
                self._stop()
        finally:
            with self._changed:
                self._is_led = False
                self._changed.notify_all()
        for call in list(self._calls):
            if call.is_withdrawn:  # It was just too late to be seen above.
                self._withdraw(call)

    def _step(self) -> None:
        self._steps = self._steps or self._run()
        drafts = None
        try:
            drafts = next(self._steps)
        except StopIteration:
            self._steps = None
        except Exception as error:  # No one row is known to be at fault.
            for call in self._batcher.running_for() or list(self._calls):
                assert isinstance(call, _Call)
                self._end(call, error)
            self._stop()
        except BaseException:  # The leader was interrupted, which is no concern of the others.
            self._stop()
            raise
        if self.watch and drafts is not None and (rows := self._batcher.rows_in()):
            self.watch(rows)
        for draft in drafts or ():
            for call in self._batcher.running_for(draft.batch):
                assert isinstance(call, _Call)
                call.news.append(draft)
        self._deliver()

    def _run(self) -> Generator[list[Draft] | None, None, None]:
        def take() -> Minibatch | None:
            has_had_share = self._turn.is_awaited and self._batcher.taken > taken
            return None if has_had_share else self._take()

        with self._turn:
            taken = self._batcher.taken
            yield from steps(self._setup, self._batcher, take)

    def _stop(self) -> None:
        running, self._steps = self._steps, None
        if running:
            running.close()
        self._batcher.put_back()

    def _take(self) -> Minibatch | None:
        for call in list(self._calls):
            while call.windows and not (call.is_withdrawn or self._batcher.has_waiting(call)):
                self._read(call, call.windows)
        batch = self._batcher.take(time.monotonic())
        if batch and self.watch and self._setup.task.is_one_pass:
            self.watch(self._batcher.rows_in(batch))
        return batch

    def _read(self, call: _Call, windows: Iterator[Window]) -> None:
        try:
            if (window := next(windows, None)) is None:
                call.windows = None
            else:
                self._batcher.add(window, call)
        except Exception as error:
            self._end(call, error)
        except BaseException:  # An interrupted iterator is spent, so the rest is read afresh.
            self._batcher.withdraw(call)
            call.windows = call.read(call.rows_answered)
            raise

    def _deliver(self) -> None:
        calls, has_news = list(self._calls), False
        for call in calls:
            for answers in self._batcher.finished(call):
                call.rows_answered += answers.window.size
                call.news.append(answers)
            has_more = call.windows or self._batcher.oldest(call)
            if call.is_withdrawn or not (has_more and call.is_wanted()):
                self._end(call, None)
            has_news |= bool(call.news)
        if has_news and len(calls) > 1:
            self._wake()

    def _end(self, call: _Call, error: Exception | None) -> None:
        self._batcher.withdraw(call)
        self._calls.pop(call, None)
        call.windows = None
        call.news.append(error)
        if error:
            self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
