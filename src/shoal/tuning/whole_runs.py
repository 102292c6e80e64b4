"""Confirms a choice where it counts: whole runs of the model, checked first and timed in turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.errors import lacks_memory
from shoal.tuning.checks import EXACT, difference
from shoal.tuning.logs.records import Failure, Result

_MOST_ROUNDS = 9
_BURST_SECONDS = 0.03
# One that is this much slower than the leader need not run again.
_HOPELESS = 1.15


@dataclass(frozen=True)
class Contender:
    """It replaces an earlier one if it takes less than `margin` times as long."""

    backend: str
    config: dict[str, Any]
    run: Callable[[], Any]
    margin: float = 0.99
    may_win: bool = True


def compare_runs(
    contenders: Sequence[Contender],
    expected: Any,
    deadline: float,
    clock: Callable[[], float] = time.monotonic,
    tolerance: float = EXACT,
) -> tuple[list[Result], int | None]:
    """Each contender's result, and the winner: None if there was no time to check any."""
    times: list[list[float]] = [[] for _ in contenders]
    failed: dict[int, tuple[Failure, str]] = {}
    running, longest = list(range(len(contenders))), 0.0
    for _ in range(_MOST_ROUNDS):
        for i in running:
            if clock() + longest > deadline:
                break
            start = clock()
            try:
                outputs = contenders[i].run()
            except Exception as error:
                if not lacks_memory(error):
                    raise
                failed[i], times[i] = ("disqualified", "out of memory"), []
                continue
            seconds = clock() - start
            if not times[i] and (message := difference(outputs, expected, tolerance)):
                failed[i] = "wrong_result", message
                continue
            # A short run is repeated, because the first finds the caches full of another's data.
            burst = min(50, int(_BURST_SECONDS / (seconds + 1e-9)))
            repeated = [_timed(contenders[i].run, clock) for _ in range(burst)]
            times[i].append(statistics.median(repeated or [seconds]))
            longest = max(longest, clock() - start)
        best = min((min(each) for each in times if each), default=0.0)
        running = [
            i
            for i in running
            if times[i] and (len(times[i]) < 2 or min(times[i]) <= _HOPELESS * best)
        ]
        if len(running) < 2:
            break
    winner = None
    for i in (i for i, each in enumerate(times) if each and contenders[i].may_win):
        if winner is None or min(times[i]) < contenders[i].margin * min(times[winner]):
            winner = i
    results = [
        Result(c.backend, c.config, min(each, default=None), 0, *failed.get(i, (None, "")))
        for i, (c, each) in enumerate(zip(contenders, times, strict=True))
    ]
    return results, winner


def _timed(run: Callable[[], Any], clock: Callable[[], float]) -> float:
    start = clock()
    run()
    return clock() - start
