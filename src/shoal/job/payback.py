"""Whether tuning in the middle of a job repays its cost."""

# The rate is unsteady before this.
MEASURE_SECONDS = 3.0
_EXPECTED_GAIN = 0.05
_LEAST_BUDGET = 10.0
_MOST_BUDGET = 60.0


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
