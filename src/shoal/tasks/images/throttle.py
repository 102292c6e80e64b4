"""Keeps decoding and inference together within a number of threads.

Each has that many threads of its own, since either may be nearly all of the work. Where the
machine has more CPUs than that, decoding waits whenever the process has had more than its share
of CPU time, and so the model in turn waits for images.
"""

import threading
import time
from collections.abc import Callable

# How many seconds of unused allowance may be spent later.
_MOST_SAVED = 0.1
# After so long, either the model dwarfs the decoding, or other threads are spending the time.
_PATIENCE = 3.0
_SHORTEST_WAIT = 0.002


class CpuThrottle:
    def __init__(
        self,
        threads: int,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.process_time,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._threads = threads
        self._clock, self._cpu_clock, self._sleep = clock, cpu_clock, sleep
        self._lock = threading.Lock()
        self._settled = self._balance()
        self._applies = True

    def wait(self) -> None:
        """Return once the process is within its allowance."""
        with self._lock:
            start = self._clock()
            self._settled = max(self._settled, self._balance() - _MOST_SAVED)
            while self._applies and (owed := self._settled - self._balance()) > 0:
                self._sleep(min(max(owed, _SHORTEST_WAIT), _MOST_SAVED))
                self._applies &= self._clock() - start < _PATIENCE

    def lift(self) -> None:
        self._applies = False

    def _balance(self) -> float:
        return self._clock() - self._cpu_clock() / self._threads
