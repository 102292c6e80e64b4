"""Starts native threads and hands them jobs. Sessions with equal thread counts share a pool."""

import ctypes
import os
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.language import Function, host
from shoal.backends.cpu.loading.objects import load_functions
from shoal.backends.cpu.threads import runtime
from shoal.base.cache import Cache

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_Run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_Repeat = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
# A thread that has slept costs the next call a quarter of a millisecond. This many pauses span the
# pooling and tokenising between two calls in a loop.
_IDLE_SPINS = 4 * Function.SPINS


class Workspaces(list[tuple[NDArray[np.uint8], int]]):
    """Idle working memory, and its addresses: a block for each caller that has run at once."""


class ThreadPool:
    """The caller and `threads - 1` others, which start with the first job and sleep when idle."""

    def __init__(self, addresses: dict[str, int], threads: int) -> None:
        self.threads = threads
        self._serve = addresses["serve"]
        self._run = _Run(addresses["run"])  # ctypes releases the GIL around the call.
        self._repeat = _Repeat(addresses["repeat"])
        self._workspaces = weakref.ref(Workspaces())
        self._idle_spins = _IDLE_SPINS
        self.forget_threads()

    def share_cores(self) -> None:
        """Sleep sooner from now on, as ONNX Runtime's threads will run between the jobs."""
        self._idle_spins = Function.SPINS
        if self._state:
            self._set_idle_spins(self._state)

    def _set_idle_spins(self, state: int) -> None:
        ctypes.c_int64.from_address(state + 8 * runtime.IDLE_SPINS).value = self._idle_spins

    def workspaces(self) -> Workspaces:
        """Shared by the pool's programs, and freed with the last of them."""
        if (found := self._workspaces()) is None:
            found = Workspaces()
            self._workspaces = weakref.ref(found)
        return found

    def forget_threads(self) -> None:
        self._starting = threading.Lock()
        self._state: int = 0

    def run(self, job: int, threads: int, loop: int = 0) -> None:
        """With `threads` 1, or while another caller has the pool, the caller works alone."""
        if threads > 1 and not self._state:
            with self._starting:
                if not self._state:
                    self._start()
        state = self._state if threads > 1 else None
        if loop:
            self._repeat(state, job, loop)
        else:
            self._run(state, job)

    def _start(self) -> None:
        # Never freed, because the threads last as long as the process.
        state = _libc.calloc(runtime.POOL_WORDS, 8)
        _libc.pthread_mutex_init(ctypes.c_void_p(state + 8 * runtime.MUTEX), None)
        _libc.pthread_cond_init(ctypes.c_void_p(state + 8 * runtime.CONDITION), None)
        self._set_idle_spins(state)
        self._state = state
        entry = ctypes.c_void_p(self._serve)
        for _ in range(self.threads - 1):
            # If the system refuses a thread, the others draw its tasks.
            _libc.pthread_create(
                ctypes.byref(ctypes.c_void_p()), None, entry, ctypes.c_void_p(state)
            )


_pools: dict[int, ThreadPool] = {}


def shared_pool(threads: int, cache: Cache) -> ThreadPool:
    addresses = load_functions(["run", "repeat", "serve"], runtime.functions, host(), cache)
    if threads not in _pools:
        _pools.setdefault(threads, ThreadPool(addresses, threads))
    return _pools[threads]


def _after_fork() -> None:
    for pool in _pools.values():
        pool.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
