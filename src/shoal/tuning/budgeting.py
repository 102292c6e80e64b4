"""Spends an allowance of error on the changes that save the most time for it.

Errors from different layers are nearly independent, so their squares add up. That only orders the
changes: whatever is returned has been measured as a whole.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

Change = TypeVar("Change")


def affordable(
    gains: Mapping[Change, float],
    error: Callable[[Sequence[Change]], float],
    quick_error: Callable[[Change], float],
    limit: float,
    deadline: float,
) -> list[Change]:
    """Changes whose `error` together is within `limit`. `quick_error` gauges one alone."""
    changes = sorted(gains, key=lambda change: -gains[change])
    start = time.monotonic()
    if not changes or error(changes) <= limit:
        return changes
    trial_seconds = time.monotonic() - start
    bisection_seconds = trial_seconds * math.ceil(math.log2(len(changes) + 1))
    # A change that there was no time to gauge goes last.
    costs = dict.fromkeys(changes, math.inf)
    for change in changes:
        if time.monotonic() + bisection_seconds > deadline:
            break
        costs[change] = quick_error(change) ** 2 / gains[change]
    changes.sort(key=costs.__getitem__)
    fits, fails = 0, len(changes)
    while fails - fits > 1 and time.monotonic() + trial_seconds < deadline:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if error(changes[:middle]) <= limit else (fits, middle)
    return changes[:fits]
