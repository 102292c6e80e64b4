"""Times rival engines fairly in one process."""

import statistics
import time
from collections.abc import Callable, Sequence

_TURN_SECONDS = 0.2
_LONG_SECONDS = 2.0
# Long enough for the last engine's threads to stop spinning.
_REST_SECONDS = 0.1


def in_turns(runs: Sequence[Callable[[], object]], rounds: int = 5) -> list[list[float]]:
    """For each of them, the median seconds of a call in each round."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, seconds in zip(runs, times, strict=True):
            seconds.append(_turn(run))
    return times


def _turn(run: Callable[[], object]) -> float:
    """A rest, a call to warm up, then calls for a fifth of a second. A long call needs no other."""
    time.sleep(_REST_SECONDS)
    start = time.perf_counter()
    run()
    if (first := time.perf_counter() - start) > _LONG_SECONDS:
        return first
    seconds, now = [], time.perf_counter()
    stop = now + _TURN_SECONDS
    while now < stop:
        start = now
        run()
        now = time.perf_counter()
        seconds.append(now - start)
    return statistics.median(seconds)
