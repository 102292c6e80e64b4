"""Decides where a model's work runs: small requests together, and each large one on a thread.

Preparing one row costs almost as much as preparing fifty, so small requests run in groups. None
waits for company: a group is drawn from whatever came while the last one ran. A hand-off to a
thread costs more than a light model does, so a group that is known to be quick runs in place.

A group has all of the model's threads, which then idle while requests are read and answered. So
work that can do with one thread runs a group on each, once there is enough of it.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import msgspec

from shoal.base.recent import Recent

T = TypeVar("T")

# A request is small up to these.
SMALL_BYTES, SMALL_ROWS = 8 << 10, 32
_GROUP_BYTES = 64 << 10
_QUICK_SECONDS = 0.008
# One group's time is trusted to tell that of a group so many times its size.
_MOST_GROWTH = 4
# Twice the sequences that a decoder steps at once.
_MOST_THREADS = 64


class Work(msgspec.Struct, frozen=True):
    """What is to be done for a small request's item. Items whose work is equal may share it."""

    can_run_beside: ClassVar[bool] = False

    def group_among(self, items: list[Any]) -> Collection[int]:
        """The places of the first item, and of those that are to run with it."""
        return range(len(items))

    def run(self, items: list[Any], *, is_beside: bool) -> list[Any]:
        """A result or an error for each. If it `is_beside` others, it has only this thread."""
        raise NotImplementedError


class _Waiting(msgspec.Struct):
    item: Any
    size: int
    answer: asyncio.Future[Any]


class RequestLanes:
    """Only a model that `is_steady` is ever known to be quick: its time follows from its shapes.

    Up to `width` groups run side by side.
    """

    def __init__(self, width: int, *, is_steady: bool) -> None:
        self._width = self._free = width
        self._is_steady = is_steady
        self._gathered = ThreadPoolExecutor(width, "shoal-gathered")
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "shoal-request")
        # The work whose turn is next comes first.
        self._waiting: dict[Work, list[_Waiting]] = {}
        # For each work, the bytes of the largest group that would be quick.
        self._quick = Recent[float]()
        self._on_threads: set[object] = set()
        self._is_due = False

    def together(self, work: Work, item: Any, size: int) -> asyncio.Future[Any]:
        """`size` is the request's in bytes. Cancelling drops the item, unless it is running."""
        answer: asyncio.Future[Any] = asyncio.Future()
        self._waiting.setdefault(work, []).append(_Waiting(item, size, answer))
        self._start_soon()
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

    def _start_soon(self) -> None:
        """After the requests that have come by now are read."""
        if self._waiting and self._free and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._start)

    def _start(self) -> None:
        self._is_due, work = False, next(iter(self._waiting))
        is_idle = self._free == self._width
        if not (is_idle or work.can_run_beside):
            return
        waiting = [each for each in self._waiting.pop(work) if not each.answer.cancelled()]
        # With work on a thread, it might have to wait for the model.
        is_quick = is_idle and not self._on_threads and _size(waiting) <= self._quick.get(work, 0)
        group, rest = _divided(work, waiting)
        if rest:
            self._waiting[work] = rest
        if is_quick and group:
            self._deliver(group, self._run(work, group, False))
        elif group:
            has_neighbours = not is_idle or (bool(rest) and self._width > 1)
            self._hand_off(work, group, work.can_run_beside and has_neighbours)
        self._start_soon()

    def _hand_off(self, work: Work, group: list[_Waiting], is_beside: bool) -> None:
        def finish(running: asyncio.Future[list[Any]]) -> None:
            self._free += lanes
            self._start_soon()  # First, so that the model works while these are answered.
            self._deliver(group, running.result())

        lanes = 1 if is_beside else self._width
        self._free -= lanes
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._gathered, self._run, work, group, is_beside)
        running.add_done_callback(finish)

    def _run(self, work: Work, group: list[_Waiting], is_beside: bool) -> list[Any]:
        start = time.perf_counter()
        results = _isolated(work, [each.item for each in group], is_beside)
        seconds, size, quick = time.perf_counter() - start, _size(group), self._quick.get(work, 0)
        if seconds > 2 * _QUICK_SECONDS and not is_beside:
            self._quick.put(work, min(quick, size / 2))
        # A refusal may have been quick only because nothing ran.
        elif seconds < _QUICK_SECONDS and self._is_steady and all(map(_is_answer, results)):
            self._quick.put(work, max(quick, size * min(_QUICK_SECONDS / seconds, _MOST_GROWTH)))
        return results

    def _deliver(self, group: list[_Waiting], results: list[Any]) -> None:
        for each, result in zip(group, results, strict=True):
            if each.answer.cancelled():
                continue
            if isinstance(result, Exception):
                each.answer.set_exception(result)
            else:
                each.answer.set_result(result)


def _size(group: list[_Waiting]) -> int:
    return sum([each.size for each in group])


def _is_answer(result: object) -> bool:
    return result is not None and not isinstance(result, Exception)


def _divided(work: Work, waiting: list[_Waiting]) -> tuple[list[_Waiting], list[_Waiting]]:
    """The next group, and those that go on waiting."""
    places = work.group_among([each.item for each in waiting]) if waiting else ()
    group, rest, size = [], [], 0
    for place, each in enumerate(waiting):
        if place in places and size < _GROUP_BYTES:
            group.append(each)
            size += each.size
        else:
            rest.append(each)
    return group, rest


def _isolated(work: Work, items: list[Any], is_beside: bool) -> list[Any]:
    """If they fail together, halves are tried until the fault is one item's."""
    try:
        return work.run(items, is_beside=is_beside)
    except Exception as error:
        if len(items) == 1:
            return [error]
    half = len(items) // 2
    return _isolated(work, items[:half], is_beside) + _isolated(work, items[half:], is_beside)
