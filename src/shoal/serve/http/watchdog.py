"""Ends waits for a reason, such as a client that has left, at no cost to those that are brief.

A timer or a task for each wait would cost more than a light model does. So one timer looks at all
waits now and then, and starts the guards of those that have lasted.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")
# Returns only when the wait must end, with the reason.
Guard = Callable[[], Awaitable[Exception]]

_BRIEF_SECONDS = 0.02


class Watchdog:
    def __init__(self) -> None:
        self._unguarded: dict[asyncio.Task[Any], tuple[Guard, float]] = {}
        self._guards: dict[asyncio.Task[Any], asyncio.Task[Exception]] = {}
        self._is_due = False

    async def over(self, task: asyncio.Task[Any], wait: Awaitable[T], guard: Guard) -> T:
        """`task` is the current one. If the guard returns first, its reason is raised."""
        self._unguarded[task] = guard, time.monotonic()
        if not self._is_due:
            self._look_later()
        try:
            return await wait
        except asyncio.CancelledError:
            running = self._guards.get(task)
            if running and running.done() and not running.cancelled() and not task.uncancel():
                raise running.result() from None
            raise
        finally:
            if not self._unguarded.pop(task, None):
                self._guards.pop(task).cancel()

    def _look_later(self) -> None:
        self._is_due = True
        asyncio.get_running_loop().call_later(_BRIEF_SECONDS, self._look)

    def _look(self) -> None:
        self._is_due, now = False, time.monotonic()
        for task, (guard, start) in list(self._unguarded.items()):
            if now - start >= _BRIEF_SECONDS:
                del self._unguarded[task]
                self._guards[task] = asyncio.create_task(_interrupt(task, guard))
        if self._unguarded:
            self._look_later()


async def _interrupt(task: asyncio.Task[Any], guard: Guard) -> Exception:
    reason = await guard()
    task.cancel()
    return reason
