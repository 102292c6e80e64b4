"""Threads for work that releases the GIL, beside the thread that loads a model."""

import resource
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from shoal.base.threads import available_threads


@contextmanager
def side_threads(most: int) -> Iterator[Executor]:
    """At the end it waits for the work that has begun, and drops the rest.

    Under a limit on memory the caller does the work itself, since threads would take each other's,
    and LLVM aborts where it finds none.
    """
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    threads = min(most, available_threads())
    executor = _AtOnce() if is_limited else ThreadPoolExecutor(threads, "shoal-load")
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


class _AtOnce(Executor):
    def submit(self, work: Callable[..., Any], /, *args: Any, **keywords: Any) -> Future[Any]:
        done = Future[Any]()
        done.set_result(work(*args, **keywords))
        return done
