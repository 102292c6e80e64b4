"""Decides where a model's work runs: small requests together, and each large one on a thread.

Preparing one row costs almost as much as preparing fifty, so small requests are joined before they
become a table. None waits for company: a group is whatever came while the last one ran. A hand-off
to a thread costs more than a light model does, so a group that is known to be quick runs in place.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from shoal.base.recent import Recent

T = TypeVar("T")
# Gives a result or an error for each item. Items whose work is equal may share a group.
Work = Callable[[list[Any]], list[Any]]

# A request is small up to these.
SMALL_BYTES, SMALL_ROWS = 8 << 10, 32
_GROUP_BYTES = 64 << 10
_QUICK_SECONDS = 0.008
# Twice the sequences that a decoder steps at once.
_MOST_THREADS = 64


class _Waiting(NamedTuple):
    item: Any
    size: int
    answer: asyncio.Future[Any]


class RequestLanes:
    """Only a model that `is_steady` is ever known to be quick: its time follows from its shapes."""

    def __init__(self, *, is_steady: bool) -> None:
        self._is_steady = is_steady
        self._gathered = ThreadPoolExecutor(1, "shoal-gathered")
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "shoal-request")
        # The work whose turn is next comes first.
        self._waiting: dict[Work, deque[_Waiting]] = {}
        # For each work, the bytes of the largest group that was quick.
        self._quick = Recent[int]()
        self._on_threads: set[object] = set()
        self._is_busy = False

    def together(self, work: Work, item: Any, size: int) -> asyncio.Future[Any]:
        """`size` is the request's in bytes. Cancelling drops the item, unless it is running."""
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._waiting.setdefault(work, deque()).append(_Waiting(item, size, answer))
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._next)
        return answer

    async def alone(self, work: Callable[[Callable[[], bool]], T]) -> T:
        """`work` is given a way to ask whether anybody still waits for it."""
        is_wanted = True
        running = self._threads.submit(work, lambda: is_wanted)
        self._on_threads.add(running)
        running.add_done_callback(self._on_threads.discard)
        try:
            return await asyncio.wrap_future(running)
        finally:
            is_wanted = False

    def close(self) -> None:
        self._gathered.shutdown(cancel_futures=True)
        self._threads.shutdown(cancel_futures=True)

    def _next(self) -> None:
        if not self._waiting:
            self._is_busy = False
            return
        work = next(iter(self._waiting))
        waiting, group, size = self._waiting.pop(work), [], 0
        while waiting and size < _GROUP_BYTES:
            if not (each := waiting.popleft()).answer.cancelled():
                group.append(each)
                size += each.size
        if waiting:
            self._waiting[work] = waiting
        # With work on a thread, it might have to wait for the model.
        is_quick = self._is_steady and size <= self._quick.get(work, 0) and not self._on_threads
        if is_quick or not group:
            self._deliver(group, self._run(work, group, size))
        else:
            loop = asyncio.get_running_loop()
            running = loop.run_in_executor(self._gathered, self._run, work, group, size)
            running.add_done_callback(lambda _: self._deliver(group, running.result()))

    def _run(self, work: Work, group: list[_Waiting], size: int) -> list[Any]:
        start = time.perf_counter()
        results = _isolated(work, [each.item for each in group]) if group else []
        seconds, quick = time.perf_counter() - start, self._quick.get(work, 0)
        if seconds > 2 * _QUICK_SECONDS:
            self._quick.put(work, min(quick, size // 2))
        # A refusal may have been quick only because nothing ran.
        elif seconds < _QUICK_SECONDS and not any(isinstance(x, Exception) for x in results):
            self._quick.put(work, max(quick, size))
        return results

    def _deliver(self, group: list[_Waiting], results: list[Any]) -> None:
        for (_, _, answer), result in zip(group, results, strict=True):
            if not answer.cancelled():
                (answer.set_exception if isinstance(result, Exception) else answer.set_result)(
                    result
                )
        asyncio.get_running_loop().call_soon(self._next)


def _isolated(work: Work, items: list[Any]) -> list[Any]:
    """If they fail together, halves are tried until the fault is one item's."""
    try:
        return work(items)
    except Exception as error:
        if len(items) == 1:
            return [error]
    half = len(items) // 2
    return _isolated(work, items[:half]) + _isolated(work, items[half:])
