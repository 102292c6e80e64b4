"""Times rival engines fairly in one process."""

import statistics
import time
from collections.abc import Callable, Sequence

_TURN_SECONDS = 0.2
# Long enough for the last engine's threads to stop spinning.
_REST_SECONDS = 0.1


def median_seconds(runs: Sequence[Callable[[], object]], rounds: int = 5) -> list[float]:
    """Each takes `rounds` turns: a rest, a call to warm up, then calls for a fifth of a second."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, seconds in zip(runs, times, strict=True):
            time.sleep(_REST_SECONDS)
            run()
            now = time.perf_counter()
            stop = now + _TURN_SECONDS
            while now < stop:
                start = now
                run()
                now = time.perf_counter()
                seconds.append(now - start)
    return [statistics.median(seconds) for seconds in times]
