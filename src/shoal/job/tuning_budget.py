"""Whether tuning in the middle of a job repays its cost."""

import heapq

# The rate is unsteady before this.
MEASURE_SECONDS = 3.0
_EXPECTED_GAIN = 0.05
_LEAST_BUDGET = 10.0
_MOST_BUDGET = 60.0
# One mishap may make two pauses: as a member is lost, and as its replacement joins.
_STALLS = 2


class Throughput:
    """The rows `done` since the first result, which waited for compilation, and their `seconds`.

    The longest pauses between results count as the next longest, since they may be stalls.
    """

    def __init__(self) -> None:
        self.seconds = self.done = 0.0
        self._first: tuple[float, float] | None = None
        self._last = 0.0
        self._longest = [0.0] * (_STALLS + 1)

    def note_result(self, now: float, done: float) -> None:
        if self._first:
            heapq.heappushpop(self._longest, now - self._last)
        start, done_then = self._first = self._first or (now, done)
        stalled = sum(pause - self._longest[0] for pause in self._longest)
        self.seconds, self.done, self._last = now - start - stalled, done - done_then, now


def tuning_budget(seconds: float, done: float, left: float) -> float | None:
    """Seconds to tune for, given the rows done in `seconds` and the rows left.

    0 means that tuning would not repay itself, and None that it is too early to tell.
    """
    if seconds < MEASURE_SECONDS or done <= 0:
        return None
    saving = _EXPECTED_GAIN * left * seconds / done
    if saving < _LEAST_BUDGET:
        return 0.0
    # A longer search finds little more, so a long job keeps most of its saving.
    return min(max(saving / 4, _LEAST_BUDGET), _MOST_BUDGET)
